"""Reads of a run's state. They run on the training thread, and return copies that any thread may use."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wlab.arrays import Columns
from wlab.engine.data import sample_records
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.surgery import values
from wlab.surgery.freezing import Floats, Rates
from wlab.surgery.layers import Ints, Layer
from wlab.surgery.reshaping import plan

MAX_WEIGHTS = 2**25  # in one reply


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


def sample_columns(state: State, origin: str, rows: Ints | None = None) -> Columns:
    """A copy of the records of these samples, or of all. `as_table` makes a table of it, on any thread."""
    samples = state.split(origin)
    samples.require_ids()
    return samples.copy_columns(slice(None) if rows is None else samples.checked(rows))


as_table = sample_records.columns_of
