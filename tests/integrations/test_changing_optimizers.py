"""Optimizers that gain groups, are replaced, or wrap another one."""

import copy

import pytest
import torch
from harness import MLP, bits
from scripted import Lookahead, X, mlp, scripted

from wlab.storage import codec
from wlab.surgery.network import Network
from wlab.surgery.optimizers.combined import CombinedOptimizer
from wlab.surgery.rollback.transaction import Transaction
from wlab.text import code_of


def unfreezing(kind=torch.optim.Adam):
    """A script that adds its first layer to the optimizer after three steps."""
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = kind(model[1:].parameters(), 0.01)

    def after_step(step):
        if step == 3:
            optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.001})

    return model, optimizer, after_step


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adagrad])
def test_an_added_group_survives_edits_and_restores(kind, tmp_path):
    model, optimizer, after_step = unfreezing(kind)
    shared = [optimizer.state, optimizer.param_groups, optimizer.param_groups[0]]
    with scripted(tmp_path, model, optimizer, after_step) as run:
        run.step(2)
        run.freeze(0, [2])
        early, weights = run.checkpoint().checkpoint, bits(model)
        frozen, other = model[0].weight[2:4].detach().clone()
        run.step(4)
        assert [(group.lr, len(group.parameters)) for group in run.optimizers()] == [(0.01, 6), (0.001, 2)]
        assert run.optimizers()[1].parameters == ["0.weight", "0.bias"]
        run.prune(0, [0])
        run.grow(0, 2)
        run.step(2)
        assert torch.equal(model[0].weight[1], frozen) and not torch.equal(model[0].weight[2], other)
        late, everything = run.checkpoint().checkpoint, bits(model, optimizer)

        run.restore(early)
        assert bits(model) == weights and optimizer.state.get(model[0].weight, {}).get("step", 0) == 0
        run.step(2)
        run.restore(late)
        assert bits(model, optimizer) == everything
        run.step(2)
    assert all(a is b for a, b in zip(shared, [optimizer.state, optimizer.param_groups, optimizer.param_groups[0]]))


def test_state_waits_for_its_group_through_two_resumes_and_a_prune(tmp_path):
    model, optimizer, after_step = unfreezing()
    with scripted(tmp_path, model, optimizer, after_step) as run:
        run.step(6)
        run.grow(0, 1)
        run.step(2)
    moments = optimizer.state[model[0].weight]["exp_avg"]
    with scripted(tmp_path, *unfreezing(), resume=True) as run:
        run.step(1)
        run.prune(0, [0])
    model, optimizer, after_step = unfreezing()
    with scripted(tmp_path, model, optimizer, after_step, resume=True) as run:
        run.step(3)
        run.optimizers()
        assert torch.equal(optimizer.state[model[0].weight]["exp_avg"], moments[1:])
        run.step(1)
        assert optimizer.state[model[0].weight]["step"] == 6


def test_a_script_resumes_with_another_optimizer(tmp_path):
    model = mlp()
    with scripted(tmp_path, model, torch.optim.Adam(model.parameters())) as run:
        run.step(3)
    fresh = mlp()
    with scripted(tmp_path, fresh, torch.optim.SGD(fresh.parameters(), 0.1, momentum=0.9), resume=True) as run:
        assert bits(fresh) == bits(model)
        assert any("SGD" in event.message for event in run.events() if event.kind == "warning")
        run.step(2)
        assert any("Adam" in note for note in run.restore(1).notes)


def stepped(model, optimizer):
    model.zero_grad()
    model(X).square().mean().backward()
    optimizer.step()
    return optimizer


def stored(network):
    return codec.decode(*codec.encode(network.state_dict()), torch.device("cpu"))


def test_state_is_matched_by_name_among_other_optimizers():
    model = mlp()
    first, last = torch.optim.Adam(model[:2].parameters()), torch.optim.Adam(model[2:].parameters())
    network = Network(model, stepped(model, CombinedOptimizer(first, last)), lambda: model(X), variables=list)
    saved, weights, state = stored(network), bits(model), copy.deepcopy(last.state[model[3].weight])

    sgd = torch.optim.SGD(model[:2].parameters(), 0.1, momentum=0.9)
    network.change_optimizer(stepped(model, CombinedOptimizer(last, sgd)))
    later = bits(model, network.optimizer)
    with Transaction() as tx:
        network.load_state_dict(saved, tx)
        tx.rollback()
    assert bits(model, network.optimizer) == later
    with Transaction() as tx:
        network.load_state_dict(saved, tx)
    assert bits(model) == weights and not sgd.state
    torch.testing.assert_close(last.state[model[3].weight], state, rtol=0, atol=0)
    assert [code_of(note) for note in network.load_notes] == ["optimizer_state_not_restored"]


def test_a_released_state_dict_loads_by_position():
    model = mlp()
    optimizer = stepped(model, torch.optim.Adam(model.parameters()))
    saved, before = stored(Network(model, optimizer, lambda: model(X))), bits(model, optimizer)
    assert "optimizer_layout" not in saved
    with Transaction() as tx:
        Network(model, stepped(model, optimizer), lambda: model(X), variables=list).load_state_dict(saved, tx)
    assert bits(model, optimizer) == before


def test_a_followed_wrapper_keeps_sharing_its_groups():
    model = mlp()
    wrapper = Lookahead(torch.optim.Adam(model.parameters()))
    network = Network(model, stepped(model, wrapper), lambda: model(X), variables=list)
    saved = stored(network)
    stepped(model, stepped(model, wrapper))
    with Transaction() as tx:
        network.load_state_dict(saved, tx)
    assert wrapper.param_groups is wrapper.base.param_groups and wrapper.steps == 1


@pytest.mark.parametrize("own_state", [False, True])
def test_a_served_lookahead_resumes_to_the_same_bits(own_state, serve):
    wrapped = f"""
from scripted import Lookahead
optimizer = Lookahead(torch.optim.Adam(model.parameters(), 0.01), {own_state})
"""
    ends = []
    for folder in ("unbroken", "resumed"):
        served = serve(MLP, wrapped, folder=folder)
        run = served.client
        run.step(4)
        run.freeze(0, [2])
        run.prune(0, [0])
        run.grow(0, 2)
        run.zero(0, [3])
        run.freeze(0, [3])
        frozen = list(run.weights(0, [1]).weights[0])
        run.step(4)
        if folder == "resumed":
            served = serve(folder=folder)
            run = served.client
        run.step(5)
        assert list(run.weights(0, [1]).weights[0]) == frozen and not any(run.weights(0, [3]).weights[0])
        run.unfreeze(0)
        run.step(5)
        assert list(run.weights(0, [1]).weights[0]) == pytest.approx(frozen, abs=0.06)
        ends.append(served.read(lambda _, served=served: bits(served.model, served.optimizer.base)))
    assert ends[0] == ends[1]


def test_slow_weights_in_a_served_optimizer_without_a_wrapper_follow(serve):
    ranger = """
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for parameter in model.parameters():
    optimizer.state[parameter]["slow_buffer"] = parameter.detach().clone()
"""
    served = serve(MLP, ranger)
    served.client.grow(0, 2)
    served.client.prune(0, [0])
    served.client.reinit(0, [1])
    assert all(torch.equal(served.optimizer.state[p]["slow_buffer"], p) for p in served.model.parameters())
