"""What each weight operation means, on a live run."""

import math

import pytest
import torch
from harness import CNN, MLP, UNEXPECTED, refused
from sampling import amount

from wlab import Refused, UsageError
from wlab.text import code_of

OPTIMIZERS = [
    "SGD(P, 0.05, momentum=0.9, weight_decay=0.01)",
    "Adam(P, 0.01, amsgrad=True, weight_decay=0.01)",
    "AdamW(P, 0.01, weight_decay=0.1)",
    "AdamW(P, 0.01, fused=True)",
    "RMSprop(P, 0.01, momentum=0.5, centered=True)",
    "Adagrad(P, 0.05, initial_accumulator_value=0.1)",
    "Rprop(P)",
    "Adafactor(P)",
]


def rows(run, layer, ids):
    """All that belongs to these neurons, optimizer state included."""

    def read(state):
        parts = state.network.layers[layer].parts()
        slots = [t for p in parts for t in run.optimizer.state.get(p.tensor, {}).values() if t.shape == p.tensor.shape]
        return [t[ids].tolist() for t in [p.tensor for p in parts] + slots]

    return run.read(read)


def predictions(run):
    return run.evaluate().values["eval-loss"]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_freeze_does_not_leak(serve, optimizer):
    run = serve(CNN, f"P = model.parameters()\noptimizer = torch.optim.{optimizer}")
    run.step(20)
    run.freeze(1, [1, 2])
    frozen, free = rows(run, 1, [1, 2]), run.weights(1, [0, 3, 4])
    settings = [{k: v for k, v in group.items() if k != "params"} for group in run.optimizer.param_groups]
    run.step(amount(20, of=200))
    assert rows(run, 1, [1, 2]) == frozen
    assert all(new != old for new, old in zip(run.weights(1, [0, 3, 4]).weights, free.weights))
    assert [{k: v for k, v in group.items() if k != "params"} for group in run.optimizer.param_groups] == settings


def test_a_freeze_before_the_first_step_leaves_the_optimizer_state_zero(serve):
    run = serve(MLP)
    run.freeze(0, [2])
    run.step(3)
    moments = run.optimizer.state[run.model[1].weight]["exp_avg"]
    assert not moments[2].any()
    assert moments.any()


def test_the_norm_does_not_escape(serve):
    run = serve(CNN)
    run.step(5)
    run.freeze(0, [4])
    norm = run.model[1]
    before = [t.clone() for t in (norm.weight, norm.bias, norm.running_mean, norm.running_var)]
    run.module.X += 3
    run.step(10)
    for old, new in zip(before, (norm.weight, norm.bias, norm.running_mean, norm.running_var)):
        assert (old == new).tolist() == [False, False, False, False, True, False]


def test_a_learning_rate_factor_scales_the_update(serve):
    run = serve(MLP)
    run.step(10)
    saved, start = run.checkpoint().checkpoint, run.model[5].weight.detach().clone()
    run.step(1)
    normal = run.model[5].weight.detach().clone()
    run.restore(saved)
    run.lr(2, [1], factor=0.1)
    run.step(1)
    slowed = run.model[5].weight.detach()
    assert (normal[1] != start[1]).any()
    torch.testing.assert_close(slowed[1] - start[1], (normal[1] - start[1]) / 10, rtol=0, atol=5e-8)
    assert torch.equal(slowed[[0, 2]], normal[[0, 2]])


def test_repeats_change_nothing_and_unfreezing_restores_the_factor(serve):
    run = serve(MLP)
    run.lr(0, [3], factor=0.25)
    assert [run.freeze(0, [3]).changed for _ in range(2)] == [True, False]
    assert run.neurons(0)[3].lr == 0
    assert [run.unfreeze(0, [3]).changed for _ in range(2)] == [True, False]
    assert run.neurons(0, where="lr == 0.25")[0].id == 3


def test_partial_freezes_hold_only_their_part(serve):
    run = serve(CNN, "optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.5)")
    run.step(2)
    run.freeze(2, [0], bias=True)
    run.freeze(2, [1], weights=True)
    run.freeze(2, incoming=2)  # a channel of 2x2, so columns 8 to 11
    run.lr(2, [5], factor=0, incoming=0)
    layer = run.model[8]
    weight, bias = layer.weight.detach().clone(), layer.bias.detach().clone()
    run.step(10)
    held = torch.zeros(12, 20, dtype=torch.bool)
    held[1], held[:, 8:12], held[5, :4] = True, True, True
    assert torch.equal(layer.weight == weight, held)
    assert (layer.bias == bias).nonzero().flatten().tolist() == [0]

    run.prune(1, [0])
    assert [n.frozen_inputs for n in run.neurons(2)] == [4] * 12
    run.unfreeze(2, incoming=1)
    run.unfreeze(2, [0, 1])
    weight = layer.weight.detach().clone()
    run.step(2)
    assert (layer.weight != weight).all()


@pytest.mark.parametrize(
    "edit",
    [
        lambda run: run.freeze(9, [0]),
        lambda run: run.freeze("nowhere"),
        lambda run: run.freeze("name:1"),
        lambda run: run.zero(0, [-1]),
        lambda run: run.reinit(0, [0, 1, 6]),
        lambda run: run.prune(0, range(6)),
        lambda run: run.prune(0),
        lambda run: run.prune(3, [0]),
        lambda run: run.grow(3, 1),
        lambda run: run.sort(3, "weight_norm"),
        lambda run: run.sort(0, "nonsense"),
        lambda run: run.sort(0, "eval_trigger_rate"),
        lambda run: run.grow(0, 0),
        lambda run: run.grow(0, 10**9),
        lambda run: run.lr(0, factor=-1),
        lambda run: run.lr(0, factor=math.nan),
        lambda run: run.lr(0, factor=math.inf),
        lambda run: run.freeze(2, incoming=5),
        lambda run: run.override(0, [0, 1], biases=[1]),
        lambda run: run.override(0, [0, 0], biases=[1, 2]),
        lambda run: run.override(0, [0, 1], biases=[1, math.nan]),
        lambda run: run.override(0, [0], biases=[1e39]),
        lambda run: run.set(lr=0.1, batch_size=0),
        lambda run: run.set(lr=math.nan),
        lambda run: run.set(lr=-1),
        lambda run: run.deny([1, 80]),
        lambda run: run.deny("0-79"),
        lambda run: run.restore(99),
    ],
)
def test_a_bad_request_is_refused_whole(serve, edit):
    run = serve(CNN)
    run.step(2)
    before = run.bits(), run.status(), run.neurons(0), run.checkpoints()
    with pytest.raises(Refused) as refusal:
        edit(run)
    assert refusal.value.code not in UNEXPECTED
    assert (run.bits(), run.status(), run.neurons(0), run.checkpoints()) == before


def test_an_empty_selection_is_not_the_whole_layer(serve):
    run = serve(MLP)
    before = run.bits()
    replies = [run.zero(0, []), run.zero(0, ""), run.prune(0, where="dead"), run.reinit(0, where="trigger_rate < 1")]
    assert not any(reply.changed for reply in [*replies, run.deny([]), run.deny(where="loss < 9 or not loss < 9")])
    with refused("invalid_condition", kind=UsageError):
        run.zero(0, where="")
    with refused("invalid_value", kind=UsageError):
        run.zero(0, torch.ones(10, dtype=torch.bool))
    assert run.bits() == before


def test_ids_do_not_shift_within_a_request(serve):
    run = serve(MLP)
    old = run.weights(0).weights
    reply = run.prune(0, [0, 1, 2, 2, 1])
    assert run.weights(0).weights == old[3:]
    assert [(c.layer, c.neurons, c.neurons_after, c.inputs_after) for c in reply.layers] == [
        (0, [0, 1, 2], 7, 36),
        (1, [], 8, 7),
    ]
    assert run.grow(0, 5).layers[0].neurons == [7, 8, 9, 10, 11]
    assert run.weights(0).weights[:7] == old[3:]


def test_settings_and_statistics_follow_their_neurons(serve):
    run = serve(CNN, "optimizer = torch.optim.AdamW(model.parameters(), 0.01)")
    run.step(20)
    run.evaluate()
    run.freeze(1, [3])
    run.lr(1, [4], factor=0.5)
    old = [n._replace(id=0, weight_norm=0) for n in run.neurons(1)]
    run.prune(1, [0, 1])
    run.prune(0, [2])
    run.grow(1, 1)
    now = run.neurons(1)
    assert [n._replace(id=0, weight_norm=0) for n in now[:3]] == old[2:]
    assert (now[3].age, now[3].trigger_rate, now[3].lr) == (0, None, 1)

    frozen, live = rows(run, 1, [1]), rows(run, 1, [0])
    run.step(20)
    assert rows(run, 1, [1]) == frozen
    assert rows(run, 1, [0])[0] != live[0]

    before, loss = run.neurons(1), predictions(run)
    order = run.sort(1, "lr").layers[0].neurons
    assert order == [0, 3, 2, 1]
    assert [n.trigger_rate for n in run.neurons(1)] == [before[i].trigger_rate for i in order]
    assert predictions(run) == pytest.approx(loss, rel=1e-5)


def test_a_residual_edit_lists_every_coupled_layer(serve):
    run = serve("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.stem, self.block, self.out = nn.Conv2d(1, 5, 3), nn.Conv2d(5, 5, 1), nn.Linear(5, 3)

            def forward(self, x):
                x = self.stem(x).relu()
                return self.out((x + self.block(x)).mean((2, 3)))
    """)
    reply = run.prune("block", [1])
    assert {c.name: (c.neurons_after, c.inputs_after) for c in reply.layers} == {
        "stem": (4, 1),
        "block": (4, 4),
        "out": (3, 4),
    }
    assert "stem" in reply.notes[0]

    run.reinit("stem", [0])  # `out` reads the sum, of which this neuron is only one source
    assert not run.model.block.weight[:, 0].any()
    assert run.model.out.weight[:, 0].all()


def test_zero(serve):
    run = serve(CNN)
    run.step(5)
    run.freeze(1, [2])
    reply = run.zero(1, [2])
    assert [code_of(note) for note in reply.notes] == ["zeroed_neuron_stays_dead", "frozen_values_changed"]
    weight, bias, scale, shift, mean, variance, *slots = map(torch.tensor, rows(run, 1, [2]))
    assert not any(t.any() for t in (weight, bias, scale, shift, *slots))
    assert mean.all()
    assert variance.all()
    assert run.neurons(1)[2].frozen

    assert code_of(run.zero(2, [0, 1], incoming=1).notes[0]) == "zeroed_weights_regrow"
    assert (run.model[8].weight == 0).nonzero().tolist() == [[row, column] for row in (0, 1) for column in range(4, 8)]


def test_reinit(serve):
    run = serve(CNN)
    run.step(5)
    old = run.weights(1).weights
    run.reinit(1, [3])
    new = run.weights(1).weights
    assert [a == b for a, b in zip(old, new)] == [True, True, True, False, True]
    assert 0 < max(map(abs, new[3])) <= 24**-0.5  # Conv2d's own bound
    _, _, *norm_and_slots = rows(run, 1, [3])
    assert norm_and_slots[:4] == [[1], [0], [0], [1]]
    assert not any(torch.tensor(slot).any() for slot in norm_and_slots[4:])
    assert (run.model[8].weight == 0).all(0).nonzero().flatten().tolist() == [12, 13, 14, 15]
    assert [(n.age, n.trigger_rate is None) for n in run.neurons(1)][2:4] == [(80, False), (0, True)]

    run.reinit(1, [3])
    assert run.weights(1).weights[3] != new[3]
    run.reinit(1)  # zeroing here would cut the reader off
    assert run.model[8].weight[:, :12].all()


def test_override_follows_the_listed_order(serve):
    run = serve(MLP)
    run.override(2, [2, 0], weights=torch.arange(16.0).reshape(2, 8))
    run.override(2, [2, 0], biases=[0.5, -2])
    found = run.weights(2, [0, 2])
    assert (found.weights, found.biases) == ([list(range(8, 16)), list(range(8))], [-2, 0.5])


def test_safeguards(serve):
    run = serve(MLP)
    version, before = run.neurons(0).layout_version, run.bits()
    preview = run.prune(0, [1], dry_run=True)
    assert (preview.dry_run, preview.layers[0].neurons_after, run.bits()) == (True, 9, before)

    first = run.prune(0, [1], request_id="once", layout_version=version)
    assert first.layers == preview.layers
    with refused("layout_changed"):
        run.prune(0, [1], layout_version=version)
    run = serve()
    assert run.prune(0, [1], request_id="once", layout_version=version) == first
    assert run.layers()[0].neurons == 9


def test_a_destructive_edit_can_be_taken_back(serve):
    run = serve(CNN)
    run.step(3)
    before = run.bits()
    run.restore(run.prune(1, [0]).checkpoint)
    assert run.bits() == before


def test_computed_weights_are_refused_by_name_and_left_alone(serve):
    run = serve(MLP, "nn.utils.parametrizations.spectral_norm(model[3])")
    run.step(2)
    before = run.bits()
    assert len(run.neurons(1)) == len(run.layers()) + 5
    with refused("unsupported_layer"):
        run.freeze(1)
    with refused("cannot_reshape"):
        run.prune(0, [0])
    assert run.bits() == before
