"""Reads of a run's state. They run on the training thread, and return copies that any thread may use."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map_only

from wlab.engine.data import sample_records
from wlab.engine.data.dataset import LoadFailure
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.surgery import values
from wlab.surgery.freezing import Floats, Rates
from wlab.surgery.layers import Ints, Layer
from wlab.surgery.reshaping import plan
from wlab.surgery.rng import derive_seed, fork_rng
from wlab.surgery.tracing.tracer import tensors_in

MAX_WEIGHTS = 2**25  # in one reply

Columns = dict[str, NDArray[Any]]


class LayerView(NamedTuple):
    id: int
    name: str
    type: str
    neurons: int
    inputs: int
    groups: int
    incoming: Ints  # for each input feature, its incoming neuron
    shape: tuple[int, ...]
    parameters: int
    kernel_size: int | None
    stride: int | None
    norm: str | None
    dead: int
    rates: Rates
    fixed: str | None
    heads: int | None
    frozen_heads: list[int]

    def incoming_rates(self) -> list[dict[int, float]] | None:
        """For each neuron, its learning rate factors other than 1, by incoming neuron."""
        links = self.rates.reported_links()
        if links is None:
            return None
        by_neuron = []
        for neuron, row in enumerate(links):
            columns = np.flatnonzero(row != 1)
            first = neuron // (self.neurons // self.groups) * len(row)
            by_neuron.append(dict(zip(self.incoming[first + columns].tolist(), row[columns].tolist())))
        return by_neuron


class WeightsView(NamedTuple):
    layer: LayerView
    neurons: Ints
    shape: tuple[int, ...]  # of one row
    rows: Floats
    biases: Floats


class SampleView(NamedTuple):
    record: Columns
    input: Tensor | None  # the first tensor of the input that is more than one number
    target: Any
    original_label: int | None  # the dataset's, if the run has another


def layer_view(state: State, layer: Layer) -> LayerView:
    network, module = state.network, layer.module
    kernel, stride = (module.kernel_size[0], module.stride[0]) if layer.kind == "conv" else (None, None)
    parameters = list(module.parameters())
    if layer.norm is not None:
        parameters += layer.norm.parameters()
    heads = network.graph.heads_of(layer)
    frozen = network.rates[~layer.id if layer.kind == "attention" else layer.id].frozen
    return LayerView(
        id=layer.id,
        name=layer.name,
        type=layer.type,
        neurons=layer.neurons,
        inputs=layer.inputs,
        groups=layer.groups,
        incoming=network.graph.incoming(layer),
        shape=() if layer.unsupported else tuple(layer.weight.shape),
        parameters=sum(p.numel() for p in parameters),
        kernel_size=kernel,
        stride=stride,
        norm=layer.norm_name,
        dead=int(state.neurons.dead(layer).sum()),
        rates=network.rates[layer.id],
        fixed=plan.why_fixed(network.graph, layer),
        heads=None if heads is None else len(heads),
        frozen_heads=[] if heads is None else np.flatnonzero(frozen[heads].all(axis=1)).tolist(),
    )


def layers(state: State) -> list[LayerView]:
    return [layer_view(state, layer) for layer in state.network.layers]


def neurons(state: State, key: int | str) -> tuple[LayerView, Columns]:
    layer = state.network.layer(key)
    return layer_view(state, layer), state.neurons.columns(layer, state.age)


def weights(state: State, key: int | str, ids: Sequence[int] | None, gradients: bool) -> WeightsView:
    layer = state.network.layer(key)
    chosen, width = state.network.neuron_ids(layer, ids), values.width(layer, "weight")
    if len(chosen) * width > MAX_WEIGHTS:
        raise Refused(
            f"That is {len(chosen) * width:,} weights, and a reply holds {MAX_WEIGHTS:,}. Ask for fewer neurons.",
            code="limit_exceeded",
        )
    rows, biases = (
        values.read(layer, role, chosen, gradients=gradients).double().numpy() for role in ("weight", "bias")
    )
    shape = (width,) if layer.kind == "recurrent" else layer.parts()[0].row_shape
    return WeightsView(layer_view(state, layer), chosen, shape, rows, biases)


def sample(state: State, origin: str, number: int) -> SampleView:
    samples = state.split(origin)
    ids = samples.checked([number])
    try:
        with fork_rng():
            data = samples.source.load(ids, derive_seed(state.seed, "view", number))
    except LoadFailure as failure:
        raise Refused(f"Loading {origin} sample {number} failed:\n{failure}", code="user_code_failed") from None
    inputs, target = state.task.split(samples.relabelled(ids, data) if samples.relabels else data)
    samples.read_labels(ids, 1.0)
    tensors = [tensor for tensor in tensors_in(inputs) if tensor.ndim]
    first = min(tensors, key=lambda tensor: tensor.numel() == 1, default=None)  # a single number may be an index
    if first is not None:
        # The batch has one sample, on its first axis or, in a sequence, on its second.
        batch_axis = 1 if len(first) > 1 and first.ndim > 1 else 0
        first = first.squeeze(batch_axis).detach().to("cpu", copy=True)
    target = tree_map_only(torch.Tensor, lambda t: (t[0] if t.ndim else t).detach().to("cpu", copy=True), target)
    _, original_label = samples.relabels.get(number, (0, None))
    return SampleView(samples.copy_columns(ids) | {"id": ids}, first, target, original_label)


def sample_columns(state: State, origin: str, rows: Ints | None = None) -> Columns:
    """A copy of the records of these samples, or of all. `as_table` makes a table of it, on any thread."""
    samples = state.split(origin)
    samples.require_ids()
    return samples.copy_columns(slice(None) if rows is None else samples.checked(rows))


as_table = sample_records.columns_of
