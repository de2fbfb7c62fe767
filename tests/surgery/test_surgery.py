"""Removing, growing and sorting, against a float64 oracle."""

import copy

import numpy as np
import pytest
import torch
import zoo
from harness import refused
from torch import nn
from zoo import everything, grow, remove, shuffle

from wlab.surgery.reshaping import plan
from wlab.surgery.reshaping.reshape import reshape
from wlab.surgery.rollback import backups
from wlab.surgery.rollback.transaction import Transaction


def hidden(table):
    return [
        (name, i)
        for name, build in table.items()
        for i in range(len(zoo.network_of(*zoo.randomised(build)).layers) - 1)
    ]


def silenced(model, x, moved):
    """The original model's outputs when the removed neurons read as zero, found without the tracer's labels."""
    model = copy.deepcopy(model)
    for move in moved:
        if move.columns is not None:
            weight = model.get_submodule(move.layer.name).weight.detach().movedim(move.layer.axis, 0)
            weight[:, np.setdiff1d(np.arange(weight.shape[1]), move.columns)] = 0
    return zoo.outputs(model, x)


@pytest.mark.parametrize(("name", "layer"), hidden(zoo.EDITABLE))
def test_edits_match_the_oracle(name, layer):
    model, x = zoo.randomised(zoo.EDITABLE[name])
    network = zoo.network_of(model, x)
    zoo.train(network, x, 2)
    width, before = network.layers[layer].neurons, zoo.outputs(model, x)
    step = 2 if name == "grouped" else 1

    shuffle(network, layer)
    torch.testing.assert_close(zoo.outputs(model, x), before, rtol=0, atol=1e-10)
    grow(network, layer, 4)
    assert network.layers[layer].neurons == width + 4
    torch.testing.assert_close(zoo.outputs(model, x), before, rtol=0, atol=1e-10)

    original = copy.deepcopy(model)
    moved = remove(network, layer, [0, 2]).layers
    assert network.layers[layer].neurons == width + 4 - 2 * step
    torch.testing.assert_close(zoo.outputs(model, x), silenced(original, x, moved), rtol=0, atol=1e-10)
    assert zoo.train(network, x, 2).isfinite()


def test_the_oracle_sees_a_wrong_edit():
    model, x = zoo.randomised(zoo.EDITABLE["cnn"])
    network, original = zoo.network_of(model, x), copy.deepcopy(model)
    moved = remove(network, 1, [0]).layers
    model[9].weight.data.copy_(original[9].weight[:, :36])  # as if the last channel's columns had gone
    assert not torch.allclose(zoo.outputs(model, x), silenced(original, x, moved))


def test_a_channel_takes_its_own_columns_across_a_flatten():
    model, x = zoo.randomised(zoo.EDITABLE["cnn"])
    network, weight = zoo.network_of(model, x), model[9].weight.detach().clone()
    remove(network, 1, [1])
    assert torch.equal(model[9].weight, torch.cat([weight[:, :9], weight[:, 18:]], 1))
    assert (model[5].out_channels, model[6].num_features, model[9].in_features) == (4, 4, 36)


@pytest.mark.parametrize("name", zoo.NORMALISED)
def test_norms_over_the_axis_sort_exactly_and_report_the_drift_of_growth(name):
    model, x = zoo.randomised(zoo.NORMALISED[name])
    network, before = zoo.network_of(model, x), zoo.outputs(model, x)
    shuffle(network, 0)
    torch.testing.assert_close(zoo.outputs(model, x), before, rtol=0, atol=1e-10)
    drift = grow(network, 0, 2).drift
    assert drift == pytest.approx((zoo.outputs(model, x) - before)[:2].abs().max().item())
    remove(network, 0, [1])
    assert network.layers[0].neurons == (8 if name == "group_norm" else 9)
    assert zoo.train(network, x, 2).isfinite()


@pytest.mark.parametrize(("name", "layer"), [("mlp", 0), ("cnn", 0), ("cnn", 1), ("residual", 0), ("concat", 0)])
def test_a_layer_shrinks_to_one_neuron_and_grows_back(name, layer):
    model, x = zoo.randomised(zoo.EDITABLE[name])
    network = zoo.network_of(model, x)
    remove(network, layer, range(1, network.layers[layer].neurons))
    before = zoo.outputs(model, x)
    grow(network, layer, 3)
    assert network.layers[layer].neurons == 4
    torch.testing.assert_close(zoo.outputs(model, x), before, rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", zoo.OBSTACLES)
@pytest.mark.parametrize("edit", [lambda n: remove(n, 0, [1]), lambda n: grow(n, 0, 2), lambda n: shuffle(n, 0)])
def test_what_cannot_be_followed_is_refused_by_name(name, edit):
    middle, word = zoo.OBSTACLES[name]
    model, x = zoo.randomised(lambda: zoo.mlp(middle))
    network = zoo.network_of(model, x)
    zoo.train(network, x, 1)
    before = everything(network)
    expected = refused("cannot_reshape", word) if word else refused("reshape_check_failed")
    with expected:
        edit(network)
    assert everything(network) == before


def test_a_literal_width_is_refused_with_its_line():
    model, x = zoo.randomised(
        lambda: zoo.Custom(lambda m, x: m.b(m.a(x).view(-1, 144)), a=zoo.conv(2, 4), b=nn.Linear(144, 3))
    )
    network = zoo.network_of(model, x)
    zoo.train(network, x, 1)
    before = everything(network)
    for ids in ([0], [0, 1]):  # with half the channels gone, the view itself still succeeds
        with refused("reshape_check_failed", r"test_surgery\.py:\d+"):
            remove(network, 0, ids)
    assert everything(network) == before


def test_output_neurons_and_unseen_readers_are_refused():
    network = zoo.network_of(*zoo.randomised(zoo.EDITABLE["mlp_norm"]))
    with refused("cannot_reshape"):
        grow(network, 1, 1)
    model, x = zoo.randomised(lambda: zoo.mlp(torch.relu))
    model.rarely = nn.Linear(6, 3)
    with refused("cannot_reshape"):
        remove(zoo.network_of(model, x), 0, [0])


def test_an_unseen_reader_behind_a_flatten_is_refused():
    model, x = zoo.randomised(zoo.EDITABLE["concat"])
    model.rarely = nn.Linear(99, 3)
    with refused("cannot_reshape"):
        remove(zoo.network_of(model, x), 0, [0])


def test_new_neurons_learn_and_a_live_graph_does_no_harm():
    model, x = zoo.randomised(zoo.EDITABLE["mlp"])
    network = zoo.network_of(model, x)
    kept = [zoo.train(network, x, 1)]
    grow(network, 1, 2)
    new = model[4].weight[6:].detach().clone()
    assert new.abs().min() > 0
    assert not model[6].weight[:, 6:].any()
    kept.append(zoo.train(network, x, 3))
    assert (model[4].weight[6:] != new).any(1).all()
    remove(network, 1, [0])
    assert zoo.train(network, x, 1).isfinite()


@pytest.mark.parametrize("optimizer", ["Adam", "Adagrad", "RMSprop", "Rprop", "Adafactor", "NAdam"])
def test_sorting_carries_the_optimizer_state(optimizer):
    losses = []
    for sort in (False, True):
        model, x = zoo.randomised(zoo.EDITABLE["residual"])
        network = zoo.network_of(model, x, getattr(torch.optim, optimizer)(model.parameters(), 0.01))
        zoo.train(network, x, 5)
        if sort:
            shuffle(network, 0)
        losses.append(zoo.train(network, x, 10).item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-7)


def test_memory_order_survives():
    model, x = zoo.randomised(zoo.EDITABLE["channels_last"])
    network = zoo.network_of(model, x)
    zoo.train(network, x, 1)
    remove(network, 0, [1])
    for tensor in (model[2].weight, network.optimizer.state[model[2].weight]["exp_avg"]):
        assert tensor.is_contiguous(memory_format=torch.channels_last)


def test_own_norms_and_rectifiers_are_found():
    layers = zoo.network_of(*zoo.randomised(zoo.EDITABLE["residual"])).layers
    found = [(layer.norm_name, layer.rectified) for layer in layers]
    assert found == [("stem_norm", True), (None, True), ("norm", False), (None, False)]
    late = zoo.randomised(lambda: nn.Sequential(zoo.conv(2, 4), nn.ReLU(True), nn.BatchNorm2d(4), *zoo.head(4)))
    assert zoo.network_of(*late).layers[0].norm is None
    pooled = zoo.randomised(
        lambda: nn.Sequential(zoo.conv(2, 4), nn.Dropout2d(), nn.MaxPool2d(2), nn.ReLU(), *zoo.head(4))
    )
    assert zoo.network_of(*pooled).layers[0].rectified


def test_a_rollback_from_partial_backups_gives_the_same_bits(monkeypatch, tmp_path):
    monkeypatch.setattr(backups, "IN_MEMORY_BYTES", 0)
    model, x = zoo.randomised(zoo.NORMALISED["group_norm"])
    network = zoo.network_of(model.to(memory_format=torch.channels_last), x)
    zoo.train(network, x, 2)
    layer, before, strides = network.layer(0), zoo.everything(network), model[0].weight.stride()
    with Transaction(tmp_path) as tx:
        reshape(network, tx, plan.removal(network, [(layer, np.array([1]))]))
        reshape(network, tx, plan.growth(network, layer, 2))
        reshape(network, tx, plan.permutation(network, layer, plan.descending_order(network, layer, np.arange(8.0))))
        tx.rollback()
    assert zoo.everything(network) == before and model[0].weight.stride() == strides
