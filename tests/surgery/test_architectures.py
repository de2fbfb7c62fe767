"""Attention, recurrence, gates and groups, against an oracle that knows nothing of the tracer."""

import copy
import math

import architectures
import detectors
import numpy as np
import oracle
import pytest
import torch
import torch.nn.functional as F
import zoo
from harness import refused
from sampling import one_in, pairs
from torch import nn
from zoo import everything, grow, remove, shuffle

from wlab.surgery import values
from wlab.surgery.network import Network
from wlab.surgery.reshaping import plan
from wlab.surgery.rollback.transaction import Transaction


def built(build, dtype=torch.float64):
    torch.manual_seed(0)
    model = oracle.randomise(architectures.MODELS.get(build, build)()).to(dtype)
    x = torch.randn(4, 2, 6, 6, dtype=dtype)
    return zoo.network_of(model, x), x


pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
EDITS = {"remove": lambda n, i: remove(n, i, [1]), "grow": lambda n, i: grow(n, i, 2), "sort": shuffle}


@pytest.mark.parametrize("name", architectures.MODELS)
def test_every_hidden_layer_matches_the_oracle(name):
    layers = built(name)[0].layers[:-1]
    for layer, operation in pairs(layers, ["remove"]) + pairs(layers, ["grow", "sort"]):
        network, x = built(name)
        zoo.train(network, x, 1)
        original = copy.deepcopy(network.model)
        EDITS[operation](network, layer.id)
        change = network.layers[layer.id].neurons - layer.neurons
        assert np.sign(change) == {"remove": -1, "grow": 1, "sort": 0}[operation]
        assert oracle.error(original, network.model, x, operation) < oracle.TOLERANCE, (str(layer), operation)
        oracle.trains(network.model, x)
        assert zoo.train(network, x, 2).isfinite()


@pytest.mark.parametrize("name", one_in(2, architectures.MODELS))
def test_float32_takes_other_kernels_and_works_too(name):
    network, x = built(name, torch.float32)
    for layer in network.layers[:-1]:
        for edit in ("grow", "sort", "remove"):
            EDITS[edit](network, layer.id)
    assert zoo.train(network, x, 2).isfinite()


@pytest.mark.parametrize("operation", EDITS)
def test_the_oracle_sees_a_wrong_edit(operation):
    network, x = built("packed_attention")
    original = copy.deepcopy(network.model)
    EDITS[operation](network, "attention.qkv")
    network.model.attention.temperature.data = network.model.attention.temperature.data.flip(0)
    assert oracle.error(original, network.model, x, operation) > 1e-6


@pytest.mark.parametrize(
    ("name", "layer", "heads"),
    [
        ("square_attention", "attention.qkv", "attention.n_head"),
        ("packed_attention", "attention.qkv", "attention.num_heads"),
        ("torch_attention", "attention", "attention.num_heads"),
        ("transformer", "body.encoder.layers.0.self_attn", "body.decoder.layers.0.multihead_attn.num_heads"),
    ],
)
def test_attention_shrinks_to_one_head_and_grows_back(name, layer, heads):
    network, x = built(name)
    path, attribute = heads.rsplit(".", 1)
    module = network.model.get_submodule(path)
    remove(network, layer, network.head_neurons(network.layer(layer), range(1, getattr(module, attribute))))
    assert getattr(module, attribute) == 1
    original = copy.deepcopy(network.model)
    grow(network, layer, 1)
    assert getattr(module, attribute) == len(network.graph.heads_of(network.layer(layer))) == 2
    assert oracle.error(original, network.model, x, "grow") < oracle.TOLERANCE


def test_a_head_takes_those_that_share_its_keys():
    network, _ = built("grouped_queries")
    attention, before = network.model.attention, copy.deepcopy(network.model.attention)
    remove(network, "attention.q", network.head_neurons(network.layer("attention.q"), [3]))
    assert (attention.n_heads, attention.n_kv_heads) == (4, 2)
    assert torch.equal(attention.q.weight, before.q.weight[[*range(8), *range(16, 24)]])
    assert torch.equal(attention.v.weight, before.v.weight[[*range(4), *range(8, 12)]])
    assert network.model.words.embedding_dim == 12


def test_attributes_that_only_share_a_value_stay():
    network, _ = built("square_attention")
    remove(network, "words", [0])
    model = network.model
    assert (model.attention.n_embd, model.attention.n_head) == (8, 2)
    assert (model.d_model, model.attention.block_size) == (12, 12)
    assert model.out.weight is model.words.weight


def test_a_balanced_choice_is_removed_as_it_is():
    network, _ = built("group_norm")
    weight = network.model[0].weight.detach().clone()
    remove(network, 0, [0, 5, 10])
    assert torch.equal(network.model[0].weight, weight[[1, 2, 3, 4, 6, 7, 8, 9, 11]])


def test_neurons_are_sorted_within_the_piece_that_they_are_in():
    network, _ = built("cross_stage")
    assert plan.descending_order(network, network.layers[0], np.arange(8.0)).tolist() == [3, 2, 1, 0, 7, 6, 5, 4]


class SizedScale(nn.Module):
    """The norm ahead of it would hide the change from a plain comparison of outputs."""

    def forward(self, x):
        return x / math.sqrt(x.shape[-1])


@pytest.mark.parametrize("norm", [nn.Identity, nn.LayerNorm, nn.RMSNorm, lambda n: nn.GroupNorm(2, n)])
@pytest.mark.parametrize("operation", ["remove", "grow"])
def test_a_scale_that_follows_the_width_is_refused(norm, operation):
    network, x = built(lambda: nn.Sequential(nn.Flatten(), nn.Linear(72, 8), norm(8), SizedScale(), nn.Linear(8, 3)))
    zoo.train(network, x, 1)
    before = everything(network)
    with refused("reshape_check_failed"):
        EDITS[operation](network, 0)
    assert everything(network) == before


def test_a_slice_allows_what_leaves_its_neurons_alone():
    network, x = built(lambda: zoo.mlp(lambda h: torch.cat([h[:, :3].relu(), h[:, 3:].tanh()], 1)))
    with refused("reshape_check_failed", r"`slice`.*test_architectures\.py:\d+"):
        remove(network, 0, [1])
    original = copy.deepcopy(network.model)
    remove(network, 0, [4])
    assert oracle.error(original, network.model, x, "remove") < oracle.TOLERANCE


def test_a_bias_for_each_head_that_is_no_weight_fixes_the_heads():
    def forward(m, x):
        q = m.a(x[:, 0]).unflatten(2, (-1, 4)).transpose(1, 2)
        slopes = torch.arange(q.shape[1])[:, None, None] * torch.arange(6.0).double().expand(6, 6)
        return m.b(F.scaled_dot_product_attention(q, q, q, slopes).transpose(1, 2).flatten(2))

    network, _ = built(lambda: zoo.Custom(forward, a=nn.Linear(6, 12), b=nn.Linear(12, 3)))
    for edit in EDITS.values():
        with refused("cannot_reshape", r"test_architectures\.py:\d+"):
            edit(network, 0)


@pytest.mark.parametrize("name", architectures.MODELS)
def test_a_frozen_neuron_of_any_layer_stands_still(name):
    network, x = built(name)
    network = zoo.network_of(network.model, x, torch.optim.AdamW(network.model.parameters(), 0.01, weight_decay=0.1))
    zoo.train(network, x, 2)
    for layer in (layer for layer in network.by_id.values() if layer.neurons > 1):
        with Transaction() as tx:
            network.set_rates(tx, {layer.id: network.rates[layer.id].with_value("frozen", np.array([1]), True)})
            before = values.read(layer, "weight", np.arange(layer.neurons))
            zoo.train(network, x, 1)
            still = (values.read(layer, "weight", np.arange(layer.neurons)) == before).all(1)
            assert still.nonzero().tolist() == [[1]], str(layer)
            tx.rollback()


def test_a_grouped_transposed_neuron_is_its_own_output_channel():
    network, x = built("grouped_transposed")
    with Transaction() as tx:
        values.zero(network, tx, network.layers[1], np.array([7]))
    assert (network.model[:3](x).abs().sum((0, 2, 3)) == 0).nonzero().tolist() == [[7]]


def test_flops_agree_with_torchs_counter():
    from torch.utils.flop_counter import FlopCounterMode

    for name in ("decoder", "shuffle", "packed_attention", "cells"):
        network, x = built(name)
        with FlopCounterMode(display=False) as counter:
            network.model(x[:2])
        assert network.graph.flops == counter.get_total_flops() > 0


class Stateful(nn.Module):
    def __init__(self, keep):
        super().__init__()
        self.gru, self.out = nn.GRU(6, 5, batch_first=True), nn.Linear(5, 3)
        self.keep = keep
        self.state = {"h": None}
        self.register_buffer("buffered", None)

    def forward(self, x):
        h = self.state["h"] if self.keep == "dict" else getattr(self, self.keep, None)
        y, h = self.gru(x[:, 0], h if h is not None and h.shape[1] == len(x) else None)
        if self.keep == "dict":
            self.state["h"] = h.detach()
        else:
            setattr(self, self.keep, h.detach())
        return self.out(y[:, 0])


@pytest.mark.parametrize("keep", ["plain", "buffered", "dict"])
@pytest.mark.parametrize("samples", [2, 4], ids=["the example resets it", "the example uses it"])
def test_a_hidden_state_that_is_kept_follows_its_neurons(keep, samples):
    network, x = built(lambda: Stateful(keep))
    x = x[:samples]
    for operation in ("sort", "grow", "remove"):
        zoo.train(network, x, 2)
        original = copy.deepcopy(network.model)
        EDITS[operation](network, 0)
        assert oracle.error(original, network.model, x, operation) < oracle.TOLERANCE


@pytest.mark.parametrize("noise", [lambda h: h + torch.randn_like(h), lambda h: F.dropout(h, 0.5), torch.Tensor.float])
def test_neither_noise_nor_autocast_hides_a_wrong_edit(noise):
    def build(scale):
        def forward(m, x):
            with torch.autocast("cpu", enabled=noise is torch.Tensor.float):
                return m.b(scale(noise(m.a(x.flatten(1)))))

        return built(lambda: zoo.Custom(forward, a=nn.Linear(72, 20), b=nn.Linear(20, 3)), torch.float32)[0]

    with refused("reshape_check_failed"):
        grow(build(SizedScale()), 0, 2)
    assert grow(build(nn.Identity()), 0, 2).layers


def test_new_neurons_of_a_tied_autoencoder_learn():
    network, x = built(
        lambda: zoo.Custom(lambda m, x: F.linear(m.a(x.flatten(1)).relu(), m.a.weight.t()), a=nn.Linear(72, 6))
    )
    grow(network, 0, 8)
    zoo.train(network, x, 2)
    assert network.model.a.weight[6:].any(1).all()


def test_a_head_of_square_attention_says_why_it_takes_more():
    network, _ = built("square_attention")
    assert "architectures.py:" in remove(network, "attention.qkv", [0]).obstacle
    assert remove(built("packed_attention")[0], "attention.qkv", [0]).obstacle is None


@pytest.mark.parametrize("name", ["grouped_queries", "repeated_keys"])
def test_grouped_queries_shrink_to_one_group(name):
    network, x = built(name)
    original = copy.deepcopy(network.model)
    remove(network, "attention.k", [0, 4])
    assert oracle.error(original, network.model, x, "remove") < oracle.TOLERANCE


def test_two_towers_can_be_sorted_and_say_why_not_pruned():
    network, x = built(
        lambda: zoo.Custom(lambda m, x: m.a(x[:, 0, 0]) @ m.b(x[:, 1, 0]).t(), a=nn.Linear(6, 5), b=nn.Linear(6, 5))
    )
    original = copy.deepcopy(network.model)
    shuffle(network, 0)
    assert oracle.error(original, network.model, x, "sort") < oracle.TOLERANCE
    with refused("cannot_reshape", "`mm`"):
        remove(network, 0, [1])


@pytest.mark.parametrize(
    ("kind", "threshold", "layer", "readers"),
    [
        ("faster_rcnn", 0.3, "roi_heads.box_head.fc6", ["roi_heads.box_head.fc7"]),
        ("mask_rcnn", 0.0, "backbone.0", ["backbone.2"]),
        ("mask_rcnn", 1.0, "roi_heads.mask_predictor.conv5_mask", ["roi_heads.mask_predictor.mask_fcn_logits"]),
        ("retinanet", 0.01, "head.classification_head.conv.0.0", ["head.classification_head.conv.1.0"]),
        ("ssd", 0.3, "backbone.2", [f"head.{task}_head.module_list.0" for task in ("classification", "regression")]),
        ("fcos", 0.0, "backbone.0", ["backbone.2"]),
    ],
)
def test_a_detector_detects_as_if_the_removed_neurons_were_unread(kind, threshold, layer, readers):
    pytest.importorskip("torchvision")
    images, targets = detectors.images_and_targets()
    images, model = [image.double() for image in images], detectors.build(kind, threshold).double()
    unread = copy.deepcopy(model).eval()
    for reader in readers:
        unread.get_submodule(reader).weight.data[:, :2] = 0
    network = Network(model, torch.optim.SGD(model.parameters(), 0.1), lambda: model(images, targets))
    remove(network, layer, [0, 1])
    grow(network, layer, 3)
    shuffle(network, layer)
    torch.testing.assert_close(model.eval()(images), unread(images))


def test_a_served_detector_is_pruned_through_its_region_pooling(serve):
    pytest.importorskip("torchvision")
    run = serve(
        """
        import detectors
        model = detectors.build("mask_rcnn")
        samples = list(zip(*detectors.images_and_targets()))
        train_data, eval_data = DataLoader(samples, 2, collate_fn=lambda batch: tuple(zip(*batch))), None
        del batch_size
        def step(model, batch):
            return model(list(batch[0]), list(batch[1]))
        """
    )
    run.prune("backbone.2", [0, 1])
    run.grow("roi_heads.box_head.fc6", 2)
    assert run.model.roi_heads.box_head.fc6.weight.shape == (18, 54) and run.step(1).step == 1
