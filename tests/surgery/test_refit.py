"""Refitting the layers that lose inputs, on models whose removed neurons the others predict exactly."""

import copy

import numpy as np
import pytest
import torch
from harness import bits
from torch import nn

from wlab.surgery.network import Network
from wlab.surgery.reshaping import plan
from wlab.surgery.reshaping.reshape import reshape
from wlab.surgery.rollback.transaction import Transaction
from wlab.surgery.shrinking import refit
from wlab.surgery.shrinking.input_moments import InputMoments


class Conv1D(nn.Module):
    """A linear layer that stores its weight transposed, like the class of that name in Transformers."""

    def __init__(self, nx, nf):
        super().__init__()
        self.nx, self.nf = nx, nf
        self.weight, self.bias = nn.Parameter(torch.randn(nx, nf) / 4), nn.Parameter(torch.zeros(nf))

    def forward(self, x):
        return x @ self.weight + self.bias


class Squaring(nn.Linear):
    def forward(self, x):
        return super().forward(x * x)


class Decoding(nn.Sequential):
    def forward(self, x):
        return super().forward(x) @ self[2].weight @ self[0].weight


def network_of(model, x, **variables):
    optimizer = torch.optim.SGD([{"params": [parameter]} for parameter in model.parameters()], 0.1)
    return Network(model, optimizer, lambda: model(x[:3]), variables=lambda: list(variables.items()))


def with_twins(model, gone, kept):
    """After the ReLU, each neuron in `gone` gives twice what one in `kept` does."""
    for parameter in model[0].parameters():
        parameter.data[gone] = 2 * parameter.data[kept]
    return model


def moments_of(network, x):
    moments = InputMoments(network)
    with moments.recording(), torch.no_grad():
        for batch in x.chunk(2):
            network.model(batch)
    return moments


def remove(network, tx, moments, neurons):
    plans = plan.removal(network, [(network.layers[0], np.array(neurons))])
    staying = moments.staying(plans[0])
    stored = [each.to_dict() for each in moments.refits(staying)]
    with network.with_copies():
        refit.apply(network, tx, [refit.Refit.from_dict(each) for each in stored])
        reshape(network, tx, plans)
    moments.follow(staying)


MODELS = {
    "linear": lambda: ([nn.Linear(20, 12), nn.ReLU(), nn.Linear(12, 3)], (2000, 20)),
    "no bias, on tokens": lambda: ([nn.Linear(20, 12), nn.ReLU(), nn.Linear(12, 3, bias=False)], (40, 500, 20)),
    "transposed weight": lambda: ([nn.Linear(20, 12), nn.ReLU(), Conv1D(12, 3)], (2000, 20)),
    "convolution": lambda: ([nn.Conv2d(3, 12, 3), nn.ReLU(), nn.Conv2d(12, 3, 3, padding=1)], (100, 3, 8, 8)),
    "flattened": lambda: ([nn.Conv1d(9, 12, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 3)], (2000, 9, 5)),
    "several blocks": lambda: ([nn.Linear(300, 301), nn.ReLU(), nn.Linear(301, 3)], (8000, 300)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_outputs_stay_and_so_do_those_of_an_ema(name):
    torch.manual_seed(0)
    layers, shape = MODELS[name]()
    last = len(layers[0].bias) - 1
    model, x = with_twins(nn.Sequential(*layers), [1, last], [0, last - 1]), torch.randn(shape)
    ema = copy.deepcopy(model).requires_grad_(False)
    ema[-1].weight.mul_(0.9)
    network, before, old_bits = network_of(model, x, ema=ema), [model(x), ema(x)], [bits(model), bits(ema)]
    moments = moments_of(network, x)
    with Transaction() as tx:
        network.ema.track(tx, list(model.parameters()), 0.9)
        remove(network, tx, moments, [1])
        remove(network, tx, moments, [last - 1])
        assert len(model[0].bias) == last - 1
        for new, old in zip([model(x), ema(x)], before):
            assert (new - old).std() < 0.01 * old.std()
        assert network.ema.of[model[-1].weight].equal(model[-1].weight)
        tx.rollback()
    assert [bits(model), bits(ema)] == old_bits


def test_the_bias_takes_over_a_constant_input():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)), torch.randn(500, 4)
    model[0].bias.data[2] = 50
    network, before = network_of(model, x), model(x)
    with Transaction() as tx:
        remove(network, tx, moments_of(network, x), [2])
    assert torch.allclose(model(x), before, atol=1e-3)


def test_other_inputs_take_over_a_constant_one_if_the_bias_is_computed():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)), torch.randn(500, 4)
    model[0].bias.data[2:4] = 50
    nn.utils.parametrize.register_parametrization(model[2], "bias", nn.Tanh())
    network, before = network_of(model, x), model(x)
    with Transaction() as tx:
        remove(network, tx, moments_of(network, x), [2])
    assert torch.allclose(model(x), before, atol=1e-2)


def test_a_layer_may_be_called_in_inference_mode_first():
    model, x = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)), torch.randn(50, 4)
    network = network_of(model, x)
    moments = InputMoments(network)
    with moments.recording():
        torch.inference_mode()(model)(x)
        model(x)
    assert moments.refits({network.layers[1]: np.arange(6) > 0})


def test_only_one_of_two_equal_neurons_is_replaceable():
    torch.manual_seed(0)
    model, x = with_twins(nn.Sequential(nn.Linear(200, 6), nn.ReLU(), nn.Linear(6, 3)), 1, 0), torch.randn(2000, 200)
    network = network_of(model, x)
    labels = network.graph.neuron_slot(network.layers[0]).labels
    shares = moments_of(network, x).irreplaceable(np.ones(len(network.graph.unit)))[labels]
    assert shares[:2].min() < 0.01 and np.sort(shares)[1] > 0.9


def test_a_few_rows_predict_nothing():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(200, 100), nn.Tanh(), nn.Linear(100, 3)), torch.randn(8, 200)
    network, before = network_of(model, x), model[2].weight[:, 10:].clone()
    with Transaction() as tx:
        remove(network, tx, moments_of(network, x), range(10))
    assert (model[2].weight - before).std() < 0.02 * before.std()


@pytest.mark.parametrize("reason", [None, "requires_grad", "lr", "frozen", "own forward", "shared", "decoding", "inf"])
def test_layers_that_keep_their_weights(reason):
    torch.manual_seed(0)
    reader = (Squaring if reason == "own forward" else nn.Linear)(6, 3)
    model = (Decoding if reason == "decoding" else nn.Sequential)(nn.Linear(4, 6), nn.ReLU(), reader)
    x = torch.randn(500, 4)
    reader.weight.requires_grad_(reason != "requires_grad")
    if reason == "shared":
        model[0].register_parameter("same_bias", reader.bias)
    network, before = network_of(model, x), reader.weight[:, 1:].clone()
    if reason == "lr":
        network.optimizer.param_groups[2]["lr"] = 0
    if reason == "inf":
        x[7] = torch.inf
    with Transaction() as tx:
        if reason == "frozen":
            network.set_rates(tx, {1: network.rates[1].with_value("frozen", np.array([2]), True)})
        remove(network, tx, moments_of(network, x), [0])
    assert reader.weight.equal(before) == (reason is not None)


@pytest.mark.parametrize("removed", [2, 7, 40])
def test_stored_coefficients_give_the_same_bits_as_new_ones(removed):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 50), nn.Tanh(), nn.Linear(50, 3)), torch.randn(500, 8)
    network, results = network_of(model, x), []
    moments = moments_of(network, x)
    new = moments.refits(moments.staying(plan.removal(network, [(network.layers[0], np.arange(removed))])[0]))
    for refits in (new, [refit.Refit.from_dict(each.to_dict()) for each in new]):
        with Transaction() as tx:
            refit.apply(network, tx, refits)
            results.append(bits(model))
            tx.rollback()
    assert results[0] == results[1] != bits(model)
