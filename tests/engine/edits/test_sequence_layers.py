"""Attention and recurrent layers in a served run."""

import re

import pytest
import torch
from harness import ATTENTION, MLP, OnlyExperimentService, command, refused

import wlab
from wlab import UsageError
from wlab.text import code_of

ADAMW = "optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)"


def unchanged_rows(run, name, steps=3):
    tensor = run.model.get_parameter(name)
    before = tensor.detach().clone()
    run.step(steps)
    return (tensor == before).reshape(len(tensor), -1).all(1).nonzero().flatten().tolist()


def test_a_frozen_head_is_its_queries_keys_and_values(serve):
    run = serve(ATTENTION, ADAMW)
    run.step(2)
    assert re.search(r"\b2\b.*\b1 \(attention\)", run.freeze("attention", heads=[2]).message)
    assert unchanged_rows(run, "attention.in_proj_weight") == [*range(8, 12), *range(20, 24), *range(32, 36)]
    assert unchanged_rows(run, "attention.out_proj.weight") == []
    run.prune("attention", heads="0")
    run = serve()
    assert (run.model.attention.num_heads, run.layers()[1].frozen_heads) == (2, [1])
    assert unchanged_rows(run, "attention.in_proj_weight") == [*range(4, 8), *range(12, 16), *range(20, 24)]


def test_the_whole_attention_layer_includes_its_heads(serve):
    run = serve(ATTENTION, ADAMW)
    run.freeze("attention")
    before = {name: t for name, t in run.bits().items() if name.startswith("attention")}
    run.step(3)
    assert len(before) == 4
    assert before.items() <= run.bits().items()
    run.unfreeze("attention")
    assert unchanged_rows(run, "attention.in_proj_weight") == []


def test_zeroing_and_reinitialising_a_head(serve):
    run = serve(ATTENTION)
    run.step(2)
    attention = run.model.attention
    run.zero("attention", heads=[1])
    assert not attention.in_proj_weight.view(3, 3, -1)[:, 1].any()
    run.reinit("attention", heads=[1])
    assert attention.in_proj_weight.all()
    assert (attention.out_proj.weight == 0).all(0).nonzero().flatten().tolist() == [4, 5, 6, 7]


def test_bad_heads_are_refused(serve):
    run = serve(ATTENTION)
    with refused("no_such_head", r"\b3\b", r"1 \(attention\)"):
        run.prune(1, heads=[0, 3])
    with refused("no_such_head", r"2 \(lstm\)", r"1 \(attention\)"):
        run.freeze(2, heads=[0])
    with refused("cannot_reshape"):
        run.prune(1, heads="0-2")
    with refused("conflicting_options", kind=UsageError):
        run.freeze(1, [0], heads=[0])
    assert not run.freeze(1, heads=[]).changed
    with OnlyExperimentService(run.address) as older, wlab.connect(older.address) as client:
        with refused("unsupported_by_server"):
            client.zero(1, heads=[0])
        with refused("unsupported_by_server"):
            client.export(run.run_dir / "model.pt2")


def test_a_recurrent_layers_inputs_and_own_state(serve):
    run = serve(ATTENTION)
    run.step(2)
    lstm = run.model.lstm
    run.zero("lstm", [1], incoming=3)
    run.freeze("lstm", incoming=3)
    run.step(3)
    assert (lstm.weight_ih_l0 == 0).nonzero().tolist() == [[row, 3] for row in (1, 6, 11, 16)]
    run.reinit("lstm", [2])
    assert lstm.weight_hh_l0[:, 2].nonzero().flatten().tolist() == [2, 7, 12, 17]
    assert not run.model.out.weight[:, 2].any()


def test_statistics_count_along_the_neurons_of_a_sequence(serve):
    run = serve(ATTENTION)
    run.evaluate()
    model, x = run.model, run.module.X[80:, 0]
    with torch.no_grad():
        attended = model.attention(*[model.embed(x)] * 3)[0]
        outputs = [model.embed(x), attended, model.lstm((model.embed(x) + attended).transpose(0, 1))[0]]
    for layer, output in enumerate(outputs):
        found = [neuron.eval_trigger_rate for neuron in run.neurons(layer)]
        assert found == pytest.approx((output > 0).double().mean((0, 1)).tolist())


def test_positions_and_repeated_calls_are_not_samples(serve):
    run = serve("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.out = nn.Linear(1, 4), nn.Linear(4, 3)
                self.a.bias.data[1] = -50

            def forward(self, x):
                return self.out(self.a(x.view(-1, 1)).relu().view(len(x), 36, -1).mean(1))
    """)
    run.step(60)
    assert not run.neurons(0)[1].dead
    run.step(4)
    assert run.neurons(0)[1].dead


def test_a_layer_used_through_its_weight_is_measured_and_edited(serve):
    run = serve("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.out = nn.Linear(36, 5), nn.Linear(5, 3)
                self.a.bias.data[1] = -50

            def forward(self, x):
                return self.out(F.linear(x.flatten(1), self.a.weight, self.a.bias).relu())
    """)
    run.step(2)
    assert run.neurons(0)[1].trigger_rate == 0
    assert run.prune(0, where="trigger_rate == 0").layers[0].neurons_after < 5


def test_a_dry_run_lists_everything_and_changes_nothing(serve):
    run = serve(ATTENTION)
    run.step(2)
    before, shapes = run.bits(), {name: list(p.shape) for name, p in run.model.named_parameters()}
    shown = command("prune", "--layer", "attention", "--heads", "1", "--dry-run", "--server", run.address).stdout
    assert run.bits() == before
    reply = run.prune("attention", heads=[1])
    changed = [(n, shapes[n], list(p.shape)) for n, p in run.model.named_parameters() if shapes[n] != list(p.shape)]
    assert reply.tensors == changed
    assert all(name in shown for name, *_ in changed)
    assert re.search(r"attention\.num_heads\D+3\D+2\b", shown)
    assert re.search(r"\(embed\)\D+12\D+8\D+4-7", shown)

    def flops(width):  # 6 positions: the embedding, four projections, two products, the LSTM's gates; then the output
        return 2 * (6 * (6 * width + 4 * width**2 + 2 * 6 * width + 20 * (width + 5)) + 15)

    assert (reply.values["flops_before"], reply.values["flops"]) == (flops(12), flops(8))
    assert re.search(rf"{flops(12):,}\D+{flops(8):,}", shown)


def test_tied_weights_are_named(serve):
    run = serve(MLP, "model[3], model[5] = nn.Linear(10, 10), nn.Linear(10, 10)\nmodel[5].weight = model[3].weight")
    note = run.zero(1, [0]).notes[-1]
    assert code_of(note) == "tied_weights_changed" and "2 (5)" in note
