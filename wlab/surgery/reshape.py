"""Carries out a plan, traces the model again, and refuses unless it is coupled exactly as before."""

import math
import os
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from wlab.errors import Refused
from wlab.frames import user_line
from wlab.surgery import sizes, verify
from wlab.surgery.ema import RESTART
from wlab.surgery.freezing import NEW
from wlab.surgery.layers import NORM_DEFAULTS, NORM_ROLES, Ints, Layer, index_on, is_norm
from wlab.surgery.network import Network
from wlab.surgery.optimizer_state import initial_value, require_sliceable, state_along
from wlab.surgery.plan import Move, Plan
from wlab.surgery.rng import fork_rng
from wlab.surgery.sizes import Setting
from wlab.surgery.tracing import hidden_state
from wlab.surgery.tracing.graph import Graph
from wlab.surgery.transaction import Transaction, laid_out_like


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
    tensors: dict[str, tuple[list[int], list[int]]]  # the shape before and after, of each that changed
    attributes: dict[Setting, tuple[Any, Any]]  # likewise, but not the sizes that the tensors show anyway
    drift: float | None  # the largest change in an output on the example batch that a norm has caused
    left: list[str]  # attributes that held a size or an activation which has changed, and were left as they are
    obstacle: str | None = None  # what kept attention from changing apart from its input


def reshape(network: Network, tx: Transaction, plans: list[Plan], seed: int = 0) -> Reshaped:
    """Apply the first plan that stands."""
    refusals: list[Refused] = []
    for plan in plans:
        try:
            with tx.attempt():
                result = _apply(network, tx, plan, seed, lucky=plan.guess and plan is plans[0])
                if plan.square and refusals:
                    cause = refusals[0].__cause__
                    result.obstacle = f"the code{user_line(cause) if cause else ''}"
                return result
        except Refused as refusal:
            refusals += [] if plan.guess else [refusal]
    raise refusals[0]


def _apply(network: Network, tx: Transaction, plan: Plan, seed: int, *, lucky: bool) -> Reshaped:
    """A `lucky` plan stands at the first try or not at all."""
    if plan.problem:
        raise Refused(plan.problem, code="cannot_reshape")
    graph = network.graph
    moved = [
        LayerMove(layer, _origins(neurons), _origins(columns), layer.neurons, layer.inputs)
        for layer in network.by_id.values()
        for neurons, columns in [(plan.of(graph.neuron_slot(layer)), plan.of(graph.column_slot(layer)))]
        if neurons or columns
    ]
    real = [move for move in plan.moves.values() if move.slot.axis >= 0]
    shapes = {move.slot.name: (move.slot.tensor, list(move.slot.tensor.shape)) for move in real}
    _require_memory(network, real)
    survivors = plan.survivors(graph)
    renormalises = any((survivors[labels] != 1).any() for labels in graph.normalised)
    check = verify.Check(network, plan, real, renormalises)

    for move in real:
        require_sliceable(network.optimizer, move.slot.tensor, move.slot.name)
    _move(network, tx, real)
    left = _move_carried(network, tx, plan)
    settled = _update_sizes(network, tx, survivors, {id(tensor) for tensor, _ in shapes.values()})
    if any(move.copy.any() for move in real):
        _initialise(network, real, moved, seed, match_scale=renormalises)
        for move in real:
            network.ema.settle(move.slot.tensor)
    network.forget_shapes(tx)

    refusals, guesses = [], sizes.guesses(network.model, settled, *_changes(graph, survivors))
    for guess in guesses.options[: 1 if lucky else None]:
        try:
            with tx.attempt():
                guessed = {setting: _set(network.model, tx, setting, value) for setting, value in guess.items()}
                after, drift = check.passed()
        except Refused as refusal:
            refusals.append(refusal)
            continue
        tx.set_attribute(network, "graph", after)
        network.set_rates(tx, {m.layer.id: network.rates[m.layer.id].moved(m.neurons, m.columns) for m in moved})
        tensors = {name: (old, list(tensor.shape)) for name, (tensor, old) in shapes.items()}
        told = {k: v for k, v in settled.items() if k[1] in ("num_heads", "embed_dim", "use_nested_tensor")}
        left += [".".join(filter(None, setting)) for setting in guesses.likely if setting not in guess]
        return Reshaped(moved, tensors, told | {k: v for k, v in guessed.items() if v[0] != v[1]}, drift, left)
    raise refusals[0]


def _origins(move: Move | None) -> Ints | None:
    return None if move is None else np.where(move.copy > 0, NEW, move.index)


def _require_memory(network: Network, moves: list[Move]) -> None:
    """An accelerator reports that it is full, but the kernel would rather end the process."""
    shapes = {id(m.slot.tensor): (m.slot.tensor, list(m.slot.tensor.shape)) for m in moves}
    for move in moves:
        shapes[id(move.slot.tensor)][1][move.slot.axis] = len(move.index)
    added = sum((math.prod(shape) - t.numel()) * t.element_size() for t, shape in shapes.values())
    needed = 6 * added  # values, gradients, two slots of state, and working copies
    if network.device.type == "cpu" and hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if needed > memory / 2:
            raise Refused(
                f"That needs about {needed / 2**30:,.0f} GiB, over half of this machine's memory. Add fewer.",
                code="out_of_memory",
            )


def _move(network: Network, tx: Transaction, moves: list[Move]) -> None:
    for move in moves:
        tensor, axis = move.slot.tensor, move.slot.axis
        states, grad = list(state_along(network.optimizer, tensor, axis)), tensor.grad
        ages = network.bias_correction.ages(tensor) if move.copy.any() or tensor in network.bias_correction else None
        tx.resize(tensor, _selected(move, tensor, None))
        if grad is not None and grad.layout == torch.strided:
            tensor.grad = laid_out_like(tensor, _selected(move, grad, 0.0))
        for key, state in states:
            values = _selected(move, state, initial_value(network.optimizer, tensor, key))
            tx.set_item(network.optimizer.state[tensor], key, laid_out_like(tensor, values))
        if (average := network.ema.of.get(tensor)) is not None:
            tx.set_item(network.ema.of, tensor, laid_out_like(tensor, _selected(move, average, RESTART)))
        if ages is not None:
            network.bias_correction.set_ages(tx, tensor, _selected(move, ages, 0))


def _move_carried(network: Network, tx: Transaction, plan: Plan) -> list[str]:
    """A hidden state that the model keeps follows its neurons. Returns the names of those that cannot."""
    graph, live, left = network.graph, hidden_state.tensors(network.model), []
    done = {id(move.slot.tensor) for move in plan.moves.values()}
    for place, planes in graph.carried.items():
        if (tensor := live.get(place)) is None or id(tensor) in done:
            continue
        for plane in (plane for plane in planes if plane.dims and plan.of(graph.slot_of(int(plane.labels.flat[0])))):
            move, axis = plan.of(graph.whole_slot(plane.labels)), plane.dims[0]
            if move is None or tensor.shape[axis : axis + 1] != plane.labels.shape:
                left.append(".".join(filter(None, place[:2])))
                continue
            fill = None if "var" in place[1] else 0.0
            tensor = _selected(Move(move.slot._replace(axis=axis), move.index, move.copy), tensor, fill)
            hidden_state.replace(network.model, tx, place, tensor)
    return left


def _selected(move: Move, values: Tensor, fill: float | None) -> Tensor:
    axis = move.slot.axis
    values = values.detach().index_select(axis, index_on(values, move.index))
    return values if fill is None else values.index_fill_(axis, index_on(values, np.flatnonzero(move.copy)), fill)


def _set(model: nn.Module, tx: Transaction, setting: Setting, value: Any) -> tuple[Any, Any]:
    module, name = model.get_submodule(setting[0]), setting[1]
    old = getattr(module, name)
    tx.set_attribute(module, name, value)
    return old, value


def _update_sizes(
    network: Network, tx: Transaction, survivors: Ints, changed: set[int]
) -> dict[Setting, tuple[Any, Any]]:
    """Bring torch's own modules in line. Returns the values before and after."""
    settled = {}
    for path, module in network.model.named_modules():
        tensors = (*module.parameters(), *module.buffers())
        update = sizes.from_tensors(module) if changed & set(map(id, tensors)) else {}
        labels = network.graph.norm_inputs.get(module)
        if not tensors and labels is not None and (size := int(survivors[labels].sum())) != len(labels):
            update = sizes.of_norm(module, size)
        for name, value in update.items():
            settled[path, name] = _set(network.model, tx, (path, name), value)
    return settled


def _changes(graph: Graph, survivors: Ints) -> tuple[dict[int, sizes.Changes], dict[int, list[tuple[int, int, int]]]]:
    """By id of tensor: what became of the sizes of its axes and their pieces, and of its heads."""
    widths: dict[int, sizes.Changes] = defaultdict(lambda: defaultdict(set))
    heads = defaultdict(list)
    for labels in (*(slot.labels for slot in graph.slots), *(mark.labels for mark in graph.marks)):
        if (size := int(survivors[labels].sum())) != len(labels):
            widths[id(graph.slot_of(int(labels[0])).tensor)][len(labels)].add(size)
    for block in graph.heads:
        if (number := int(survivors[block[:, 0]].sum())) != len(block):
            heads[id(graph.slot_of(int(block[0, 0])).tensor)].append((len(block), number, block.shape[1]))
    return widths, heads


@torch.no_grad()
def _initialise(network: Network, moves: list[Move], moved: list[LayerMove], seed: int, *, match_scale: bool) -> None:
    """New neurons get fresh incoming and zero outgoing weights. Other values, a PReLU's slope say, stay copies.

    With `match_scale` the fresh weights are no larger than the layer's others, or they would swamp a norm's statistics.
    """
    with fork_rng(seed):
        for layer, neurons, *_ in moved:
            if neurons is not None:
                new, old = (index_on(layer.weight, np.flatnonzero(side)) for side in (neurons == NEW, neurons != NEW))
                # A tied weight is about to be zeroed, and with a negative bias a ReLU would never let the neuron start.
                tied = (slot := network.graph.neuron_slot(layer)) and slot.start in network.graph.reads
                for part, fresh in zip(layer.parts(), layer.fresh_parts()):
                    rows = fresh.take(new.cpu()).to(part.tensor)
                    if match_scale and rows.any() and (others := part.take(old)).any():
                        rows *= (others.square().mean() / rows.square().mean()).sqrt().clamp(max=1)
                    part.put(new, rows.abs() if tied and part.role == "bias" else rows)
    defaults = {
        id(getattr(norm, name, None)): NORM_DEFAULTS[role]
        for norm in filter(is_norm, network.model.modules())
        for name, role in NORM_ROLES.items()
    }
    for move in moves:
        tensor = move.slot.tensor
        if (value := 0.0 if move.slot.start in network.graph.reads else defaults.get(id(tensor))) is not None:
            tensor.index_fill_(move.slot.axis, index_on(tensor, np.flatnonzero(move.copy)), value)
