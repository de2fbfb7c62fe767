"""The copies that a script keeps of its weights follow every edit. The script's own objects are the judge."""

import copy
from types import SimpleNamespace

import pytest
import torch
from harness import bits, refused
from scripted import Lookahead, X, mlp, scripted
from torch import nn
from torch.optim.swa_utils import AveragedModel

from wlab.surgery.copies import walk
from wlab.surgery.network import Network


def adam(model):
    return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02)


def clones(model):
    return [p.detach().clone() for p in model.parameters()]


def count(model):
    return sum(p.numel() for p in model.parameters())


def outputs(model, tensors):
    """Of the model with these in place of its parameters."""
    twin = copy.deepcopy(model).eval()
    for parameter, tensor in zip(twin.parameters(), tensors, strict=True):
        assert parameter.shape == tensor.shape
        parameter.data = tensor.detach().clone()
    return twin(X)


def averaging(model, tensors):
    @torch.no_grad()
    def update(step):
        for average, parameter in zip(tensors(), model.parameters(), strict=True):
            average.lerp_(parameter, 0.1)

    return update


def as_module(model):
    held = AveragedModel(model)
    return lambda: list(held.module.parameters())


def as_state_dict(model):
    held = {"state": copy.deepcopy(model.state_dict()), "epoch": 0}
    return lambda: [held["state"][name] for name, _ in model.named_parameters()]


def as_prefixed_dict(model):
    held = {f"module.{name}": p.clone() for name, p in model.named_parameters()}  # and never detached
    return lambda: list(held.values())


def as_mangled_buffers(model):
    held = nn.Module()
    for name, parameter in model.named_parameters():
        held.register_buffer(name.replace(".", ""), parameter.detach().clone())
    return lambda: list(held.buffers())


def as_list(model):
    held = SimpleNamespace(tensors=clones(model))
    return lambda: held.tensors


def by_parameter(model):
    held = dict(zip(model.parameters(), clones(model)))
    return lambda: list(held.values())


def by_parameter_and_key(model):
    held = {p: {"kept": p.detach().clone(), "step": 0} for p in model.parameters()}
    return lambda: [state["kept"] for state in held.values()]


def by_group(model):
    held = [clones(model)]
    return lambda: held[0]


KINDS = [
    as_module,
    as_state_dict,
    as_prefixed_dict,
    as_mangled_buffers,
    as_list,
    by_parameter,
    by_parameter_and_key,
    by_group,
]


def same(ours, theirs):
    return all(torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_an_average_follows_every_edit_and_a_restore(kind, tmp_path):
    model = mlp()
    tensors = kind(model)
    with scripted(tmp_path, model, adam(model), averaging(model, tensors)) as run:
        run.step(6)
        checkpoint, saved = run.checkpoint().checkpoint, [t.detach().clone() for t in tensors()]
        run.prune(0, [1], dry_run=True)
        run.zero(0, [1], dry_run=True)
        assert same(tensors(), saved)

        before = outputs(model, tensors())
        assert "`" in run.sort(0, "trigger_rate").notes[-1]
        run.grow(1, 3)
        torch.testing.assert_close(outputs(model, tensors()), before)
        assert torch.equal(tensors()[4][10:], model[3].weight[10:]) and not torch.equal(tensors()[4], model[3].weight)

        rows = tensors()[0].detach().clone()
        run.prune(0, [0, 1])
        assert torch.equal(tensors()[0], rows[2:])
        run.zero(0, [0])
        run.reinit(0, [1])
        run.override(0, [2], weights=[0.5] * 8)
        assert torch.equal(tensors()[0][:3], model[0].weight[:3]) and torch.equal(tensors()[0][3:], rows[5:])
        assert not tensors()[4][:, 1].any()
        run.step(2)

        run.restore(checkpoint)
        assert same(tensors(), saved)
        run.step(2)


@pytest.mark.parametrize("kind", [as_module, as_list])
def test_a_resume_brings_the_average_back(kind, tmp_path):
    ended = []
    for resume in (False, True):
        model = mlp()
        tensors = kind(model)
        with scripted(tmp_path, model, adam(model), averaging(model, tensors), resume=resume) as run:
            if resume:
                run.status()
                assert same(tensors(), ended)
            run.prune(0, [1])
            run.step(3)
            ended = [t.detach().clone() for t in tensors()]


def test_a_late_copy_follows_and_is_reset_by_an_earlier_checkpoint(tmp_path):
    model, late = mlp(), []

    def after_step(step):
        if step == 3:
            late.append(copy.deepcopy(model))

    with scripted(tmp_path, model, adam(model), after_step) as run:
        run.step(5)
        run.prune(0, [1, 2])
        assert (late[0][0].out_features, late[0][1].num_features, late[0][3].in_features) == (10, 10, 10)
        run.restore(1)
        assert bits(late[0]) == bits(model) and late[0][0].out_features == 12


def test_aliases_stay_aliases_and_statistics_follow_only_shapes(tmp_path):
    model = mlp()
    with torch.inference_mode():
        twin = copy.deepcopy(model)
    held = SimpleNamespace(
        live=model.state_dict(),
        of_twin=twin.state_dict(),
        twin=twin,
        fisher={name: torch.rand_like(p) + 1 for name, p in model.named_parameters()},
    )
    with scripted(tmp_path, model, adam(model), lambda step: held) as run:
        run.step(2)
        fisher = held.fisher["0.weight"].clone()
        run.prune(0, [0])
        run.grow(0, 2)
        run.zero(0, [3])
        run.step(2)
        assert same(held.live.values(), model.state_dict().values())
        assert held.of_twin["0.weight"].data_ptr() == twin[0].weight.data_ptr() and len(twin[0].weight) == 13
        assert torch.equal(held.fisher["0.weight"], torch.cat([fisher[1:], torch.zeros(2, 8)]))


def test_masks_by_layer_follow_and_odd_objects_do_no_harm(tmp_path):
    class Proxy:
        def __getattribute__(self, name):
            raise RuntimeError(name)

    model, history = mlp(), []
    by_name, by_module = {"0": torch.ones(12, 8, dtype=torch.bool)}, {model[3]: torch.ones(10, 12)}
    odd = [
        Proxy(),
        nn.LazyLinear(3),
        nn.Linear(8, 12, device="meta"),
        torch.eye(3).to_sparse(),
        nn.Module.__new__(nn.Module),
    ]

    def after_step(step):
        history.append(model[0].weight.detach().clone())
        return by_name, by_module, odd

    with scripted(tmp_path, model, adam(model), after_step) as run:
        run.step(3)
        run.prune(0, [1])
        assert by_name["0"].shape == (11, 8) and by_module[model[3]].shape == (10, 11)
        assert [len(weight) for weight in history] == [12] * 3


@pytest.mark.parametrize("field", [None, torch.zeros(1)])
def test_many_records_do_not_hide_a_copy(field, monkeypatch):
    monkeypatch.setattr(walk, "MAX_OBJECTS", 500)
    shards = [[SimpleNamespace(tags=[i], field=field) for i in range(70)] for _ in range(70)]
    shards[-1][-1].shards = shards
    ema, best = mlp(), clones(mlp())
    history = {epoch: {"losses": [0.5]} for epoch in range(60)}
    history[7]["best"] = best
    deep = SimpleNamespace(a=SimpleNamespace(b=SimpleNamespace(c=SimpleNamespace(ema=ema))))
    found = {holder.name: holder.value for holder in walk.walk({"shards": shards, "deep": deep, "h": history}.items())}
    assert found["deep.a.b.c.ema"] is ema and found["h[7]['best']"] is best
    assert ("shards" in found) == (field is not None)


def test_other_models_are_left_alone_and_a_named_target_is_not(tmp_path):
    model, teacher, target_net, sibling = mlp(), mlp(1), mlp(2), mlp()
    held = SimpleNamespace(teacher=teacher, state=teacher.state_dict(), sibling=sibling, optimizer=adam(sibling))
    before = bits(teacher), bits(sibling)
    with scripted(tmp_path, model, adam(model), lambda step: (held, target_net)) as run:
        run.step(2)
        run.prune(0, [1])
        run.zero(1, [1])
        run.restore(1)
        run.prune(0, [1])
        assert (bits(teacher), bits(sibling)) == before and same(held.state.values(), teacher.state_dict().values())
        assert target_net[0].out_features == 11


def test_a_deeper_teacher_that_the_model_was_cut_from_is_left_alone(tmp_path):
    model = nn.Sequential(mlp(), nn.Linear(3, 3))
    teacher = nn.Sequential(copy.deepcopy(model[0]), nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)))
    before = bits(teacher)
    with scripted(tmp_path, model, adam(model), lambda step: teacher) as run:
        run.step(1)
        run.prune(0, [1])
        run.zero(1, [1])
        assert bits(teacher) == before


class Twins(nn.Module):
    def __init__(self, seeds):
        super().__init__()
        self.q1, self.q2 = map(mlp, seeds)

    def forward(self, x):
        return self.q1(x) + self.q2(x)


@pytest.mark.parametrize(("seeds", "names"), [((0, 1), ("a", "b")), ((0, 0), ("q1_target", "q2_target"))])
def test_twin_critics_each_have_their_own_target(seeds, names, tmp_path):
    model = Twins(seeds)
    held = dict(zip(names, map(copy.deepcopy, (model.q1, model.q2))))
    with scripted(tmp_path, model, adam(model), lambda step: held) as run:
        run.step(2)
        run.prune("q2.0", [1])
        assert [target[0].out_features for target in held.values()] == [12, 11]


@pytest.mark.parametrize(
    "make",
    [
        lambda model: clones(model)[::-1],
        lambda model: nn.utils.parameters_to_vector(model.parameters()).detach(),
    ],
)
def test_an_unclear_holder_is_named_and_nothing_changes(make, tmp_path):
    model = mlp()
    puzzle = make(model)
    with scripted(tmp_path, model, adam(model), lambda step: puzzle) as run:
        run.step(1)
        before = bits(model)
        with refused("unclear_copy", "puzzle"):
            run.prune(0, [1])
        assert bits(model) == before
        run.freeze(0, [1])


class WithTarget(nn.Module):
    def __init__(self, use, make=mlp):
        super().__init__()
        net = make()
        self.target, self.net, self.use = copy.deepcopy(net).requires_grad_(False), net, use

    def forward(self, x):
        if self.use == "updated" and self.training:
            for ours, theirs in zip(self.net.parameters(), self.target.parameters()):
                theirs.data = theirs.data * 0.9 + ours.data * 0.1
        return self.net(x) if self.use == "unused" else self.net(x) + 0.1 * self.target(x).detach()


@pytest.mark.parametrize("use", ["unused", "called", "updated"])
def test_a_copy_inside_the_model_is_no_layer_and_follows(use, tmp_path):
    model = WithTarget(use)
    with scripted(tmp_path, model, torch.optim.Adam(model.parameters(), 0.02)) as run:
        run.step(3)
        assert [layer.name for layer in run.layers()] == ["net.0", "net.3", "net.5"]
        assert run.status().metrics["model-params"] == count(model.net)
        before = copy.deepcopy(model.target).eval()(X)
        run.sort(0, "trigger_rate")
        run.grow(1, 2)
        torch.testing.assert_close(copy.deepcopy(model.target).eval()(X), before)
        run.prune(0, [1, 2])
        run.step(2)
        assert model.target[0].out_features == 10 and run.status().metrics["model-params"] == count(model.net)
        run.restore(1)
        assert bits(model.target) == bits(mlp())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.rnn, self.out = 12, nn.LSTM(8, 12, batch_first=True), nn.Linear(12, 3)

    def forward(self, x):
        return self.out(self.rnn(x[:, None])[0].reshape(-1, self.hidden))


def test_a_called_copy_of_a_recurrent_model_follows_with_its_size_attribute(tmp_path):
    model = WithTarget("called", Recurrent)
    with scripted(tmp_path, model, adam(model)) as run:
        run.step(1)
        run.prune(0, [1])
        run.step(1)
        assert model.target.hidden == model.target.rnn.hidden_size == 11


def test_a_copy_that_is_added_to_the_model_later(tmp_path):
    class Task(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, x):
            return self.net(x)

    for resume in (False, True):
        model = Task()

        def after_step(step, model=model):
            if step == 1:
                model.swa = AveragedModel(model.net)
            model.swa.update_parameters(model.net)

        with scripted(tmp_path, model, adam(model), after_step, resume=resume) as run:
            run.step(2)
            run.prune(0, [1])
            run.step(2)
            run.restore(1)
            run.step(1)
            run.prune(0, [1])
            run.step(1)
            assert run.status().metrics["model-params"] == count(model.net) == count(model.swa)


def test_frozen_clones_of_a_block_are_still_layers(tmp_path):
    blocks = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    blocks.layers[0].requires_grad_(False)
    model = nn.Sequential(nn.Unflatten(1, (1, 8)), blocks, nn.Flatten(), nn.Linear(8, 3))
    with scripted(tmp_path, model, adam(model)) as run:
        run.step(1)
        assert len(run.layers()) == 7 and run.status().metrics["model-params"] == count(model)


@pytest.mark.parametrize("own_state", [False, True])
def test_lookahead_neither_moves_a_frozen_neuron_nor_undoes_an_edit(own_state, tmp_path):
    model = mlp()
    base = adam(model)
    with scripted(tmp_path, model, base, stepper=Lookahead(base, own_state)) as run:
        run.step(5)
        run.freeze(0, [2])
        run.zero(0, [3])
        run.freeze(0, [3])
        frozen = model[0].weight[2].detach().clone()
        run.prune(0, [0])
        run.grow(0, 2)
        for _ in range(7):
            run.step(1)
            assert torch.equal(model[0].weight[1], frozen) and not model[0].weight[2].any()


def test_a_released_checkpoint_that_counted_the_copy_as_layers_loads(tmp_path, monkeypatch):
    model = WithTarget("unused")
    with monkeypatch.context() as released:
        released.setattr("wlab.surgery.copies.registry.CopyRegistry.find", lambda *_, **__: [])
        released.setattr(Network, "state_dict", Network.core_state)
        with scripted(tmp_path, model, adam(model)) as run:
            run.step(2)
            run.freeze(3, [1])
            run.step(1)
    frozen, model = model.net[0].weight[1].detach().clone(), WithTarget("unused")
    with scripted(tmp_path, model, adam(model), resume=True) as run:
        run.step(3)
        assert len(run.layers()) == 3 and len(run.neurons(0)) == 12 and torch.equal(model.net[0].weight[1], frozen)
