"""Carries out a plan, traces the model again, and refuses unless it is coupled exactly as before."""

import math
import os
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from wlab.errors import Refused
from wlab.frames import headline, user_line
from wlab.surgery.graph import Graph
from wlab.surgery.isolation import private_random
from wlab.surgery.layers import NORM_DEFAULTS, NORM_ROLES, NORMS, Ints, Layer, index_on
from wlab.surgery.network import Network
from wlab.surgery.plan import Move, Plan
from wlab.surgery.rates import NEW
from wlab.surgery.slots import initial_value, require_sliceable, state_along
from wlab.surgery.transaction import Transaction, laid_out_like

_ADVICE = "Nothing was changed. The forward pass probably depends on a size or a position written into the code."


class LayerMove(NamedTuple):
    """For each neuron and weight column, its old position or NEW; None where nothing moved."""

    layer: Layer
    neurons: Ints | None
    columns: Ints | None
    neurons_before: int
    inputs_before: int


@dataclass
class Reshaped:
    layers: list[LayerMove]
    drift: float | None  # the largest change in an output on the example batch, where a norm makes one unavoidable


def reshape(network: Network, tx: Transaction, plan: Plan, seed: int = 0) -> Reshaped:
    """Apply a plan. After a refusal the caller rolls the transaction back."""
    graph = network.graph
    moved = [
        LayerMove(layer, _origins(neurons), _origins(columns), layer.neurons, layer.inputs)
        for layer in network.layers
        for neurons, columns in [(plan.of(graph.neuron_slot(layer)), plan.of(graph.input_slot(layer)))]
        if neurons or columns
    ]
    _require_memory(network, plan)
    outputs = [] if plan.removes else network.retrace().outputs
    for move in plan.moves.values():
        require_sliceable(network.optimizer, move.slot.tensor, move.slot.name)
        _move(network, tx, move)
    _update_sizes(network, tx, plan, moved)
    if any(move.copy.any() for move in plan.moves.values()):
        _initialise(network, plan, moved, seed)
    network.forget_shapes()
    try:
        after = network.retrace()
    except Exception as error:  # the user's forward pass
        raise Refused(
            f"The model does not run with the new shape, so nothing was changed. It fails{user_line(error)} with "
            f"{headline(error)}. A size is probably written into the code; derive it from the tensor instead, as "
            "`x.flatten(1)` does."
        ) from error
    _verify_couplings(graph, plan, after)
    drift = _verify_outputs(network, plan, outputs, after.outputs)
    tx.set_attribute(network, "graph", after)
    network.set_rates(tx, {m.layer.id: network.rates[m.layer.id].moved(m.neurons, m.columns) for m in moved})
    return Reshaped(moved, drift)


def _origins(move: Move | None) -> Ints | None:
    return None if move is None else np.where(move.copy > 0, NEW, move.index)


def _require_memory(network: Network, plan: Plan) -> None:
    """An accelerator reports that it is full, but the kernel would rather end the process."""
    shapes = {id(m.slot.tensor): (m.slot.tensor, list(m.slot.tensor.shape)) for m in plan.moves.values()}
    for move in plan.moves.values():
        shapes[id(move.slot.tensor)][1][move.slot.axis] = len(move.index)
    added = sum((math.prod(shape) - t.numel()) * t.element_size() for t, shape in shapes.values())
    needed = 6 * added  # values, gradients, two slots of state, and working copies
    if network.device.type == "cpu" and hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if needed > memory / 2:
            raise Refused(f"That needs about {needed / 2**30:,.0f} GiB, over half of this machine's memory. Add fewer.")


def _move(network: Network, tx: Transaction, move: Move) -> None:
    tensor, axis = move.slot.tensor, move.slot.axis

    def select(values: Tensor, fill: float | None) -> Tensor:
        values = values.detach().index_select(axis, index_on(values, move.index))
        return values if fill is None else values.index_fill_(axis, index_on(values, np.flatnonzero(move.copy)), fill)

    states, grad = list(state_along(network.optimizer, tensor, axis)), tensor.grad
    tx.resize(tensor, select(tensor, None))
    if grad is not None and grad.layout == torch.strided:
        tensor.grad = laid_out_like(tensor, select(grad, 0.0))
    for key, state in states:
        values = select(state, initial_value(network.optimizer, tensor, key))
        tx.set_item(network.optimizer.state[tensor], key, laid_out_like(tensor, values))


def _update_sizes(network: Network, tx: Transaction, plan: Plan, moved: list[LayerMove]) -> None:
    def update(module: nn.Module, **sizes: object) -> None:
        for name, size in sizes.items():
            if name in vars(module):
                tx.set_attribute(module, name, size)

    for layer, *_ in moved:
        if layer.kind not in ("attention", "recurrent"):
            neurons, inputs = layer.weight.shape[layer.axis], layer.weight.shape[1 - layer.axis]
            groups = layer.groups
            if groups > 1 and groups == layer.inputs:
                groups = neurons * layer.inputs // layer.neurons
            update(layer.module, out_features=neurons, out_channels=neurons, embedding_dim=neurons, nf=neurons)
            update(layer.module, in_features=inputs, in_channels=inputs * groups, nx=inputs, groups=groups)
    # A norm may have no tensor to read its size from, so count what happens to its input.
    graph = network.graph
    survivors = np.ones(len(graph.unit), dtype=np.int64)
    for move in plan.moves.values():
        survivors[move.slot.labels] = np.bincount(move.index, minlength=move.slot.size)
    for norm, labels in graph.norm_inputs.items():
        if (size := int(survivors[labels].sum())) != len(labels):
            shape = (size, *getattr(norm, "normalized_shape", ())[1:])
            update(norm, num_features=size, num_channels=size, normalized_shape=shape)
    for module in network.model.modules():
        if isinstance(module, nn.PReLU):
            update(module, num_parameters=module.weight.numel())


@torch.no_grad()
def _initialise(network: Network, plan: Plan, moved: list[LayerMove], seed: int) -> None:
    """New neurons get fresh incoming and zero outgoing weights. Other values, a PReLU's slope say, stay copies."""
    graph = network.graph
    with private_random(seed):
        for layer, neurons, *_ in moved:
            if neurons is not None:
                new = torch.from_numpy(np.flatnonzero(neurons == NEW))
                for part, fresh in zip(layer.parts(), layer.fresh_parts()):
                    part.rows()[new] = fresh.rows()[new].to(part.tensor)
    defaults = {
        id(getattr(norm, name, None)): NORM_DEFAULTS[role]
        for norm in network.model.modules()
        if isinstance(norm, NORMS)
        for name, role in NORM_ROLES.items()
    }
    for start, move in plan.moves.items():
        tensor = move.slot.tensor
        if (value := 0.0 if start in graph.reads else defaults.get(id(tensor))) is not None:
            tensor.index_fill_(move.slot.axis, index_on(tensor, np.flatnonzero(move.copy)), value)


def _verify_couplings(before: Graph, plan: Plan, after: Graph) -> None:
    """A forward pass that merely runs proves nothing: each unit must map to one unit, and no two to the same."""
    if after.shapes != before.shapes:
        raise Refused(f"The shape of the model's output would change. {_ADVICE}")
    rows, lone = [], []
    for slot in before.slots:
        move, new = plan.of(slot), after.slot(slot.tensor, slot.axis)
        units = before.units(slot)[move.index] if move else before.units(slot)
        if move and len(units) == 1:  # a width of 1 cannot be told from broadcasting, so its trace may differ
            lone.append(units[0])
        if new:
            copy = move.copy if move else np.zeros_like(units)
            rows.append(np.stack([units, copy * len(before.unit) + units, after.units(new)]))
    table = np.concatenate(rows, axis=1)
    old, expected, found = table[:, ~np.isin(table[0], lone)]
    distinct = {len(np.unique(keys)) for keys in (expected, found, expected * len(after.unit) + found)}
    if len(distinct) > 1 or (before.pinned(old) != after.pinned(found)).any():
        raise Refused(f"Other neurons would end up connected differently. {_ADVICE}")


def _verify_outputs(network: Network, plan: Plan, before: list[Tensor], after: list[Tensor]) -> float | None:
    """Catches what the tracer cannot see, such as a detour through NumPy."""
    if not before or not after:
        return None
    drift = max(float((a - b).nan_to_num(0, 0, 0).abs().max()) for a, b in zip(before, after))
    if plan.renormalises:
        return drift
    scale = max(float(a.nan_to_num(0, 0, 0).abs().max()) for a in before)
    rounding = max(1e-3 if network.device.type == "cpu" else 2e-2, 30 * network.graph.precision)  # GPUs use TF32
    if drift > rounding * scale + 1e-6:
        raise Refused(f"The model's outputs would change by up to {drift:.3g}, and should stay the same. {_ADVICE}")
    return None
