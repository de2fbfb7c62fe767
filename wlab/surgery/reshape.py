"""Carries out a plan, traces the model again, and refuses unless it is coupled exactly as before."""

import math
import os
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from wlab.errors import Refused
from wlab.frames import headline, user_line
from wlab.surgery import probe, sizes, verify
from wlab.surgery.graph import Graph
from wlab.surgery.isolation import private_random
from wlab.surgery.layers import NORM_DEFAULTS, NORM_ROLES, Ints, Layer, index_on, is_norm
from wlab.surgery.network import Network
from wlab.surgery.plan import Move, Plan
from wlab.surgery.rates import NEW
from wlab.surgery.sizes import Setting
from wlab.surgery.slots import initial_value, require_sliceable, state_along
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


def reshape(network: Network, tx: Transaction, plans: list[Plan], seed: int = 0) -> Reshaped:
    """Apply the first plan that stands."""
    refusals = []
    for plan in plans:
        try:
            with tx.attempt():
                return _apply(network, tx, plan, seed, lucky=plan.guess and plan is plans[0])
        except Refused as refusal:
            refusals += [] if plan.guess else [refusal]
    raise refusals[0]


def _apply(network: Network, tx: Transaction, plan: Plan, seed: int, *, lucky: bool) -> Reshaped:
    """A `lucky` plan stands at the first try or not at all."""
    if plan.problem:
        raise Refused(plan.problem)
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
    statistics = probe.Statistics() if renormalises else None
    plain, held = _expected(network, real, statistics)

    for move in real:
        require_sliceable(network.optimizer, move.slot.tensor, move.slot.name)
    _move(network, tx, real)
    settled = _update_sizes(network, tx, survivors, {id(tensor) for tensor, _ in shapes.values()})
    if any(move.copy.any() for move in real):
        _initialise(network, real, moved, seed, match_scale=renormalises)
    network.forget_shapes(tx)

    refusals = []
    for guess in islice(sizes.guesses(network.model, settled, *_changes(graph, survivors)), 1 if lucky else None):
        try:
            with tx.attempt():
                guessed = {setting: _set(network.model, tx, setting, value) for setting, value in guess.items()}
                after, drift = _check(network, plan, plain, held, statistics)
        except Refused as refusal:
            refusals.append(refusal)
            continue
        tx.set_attribute(network, "graph", after)
        network.set_rates(tx, {m.layer.id: network.rates[m.layer.id].moved(m.neurons, m.columns) for m in moved})
        tensors = {name: (old, list(tensor.shape)) for name, (tensor, old) in shapes.items()}
        told = {k: v for k, v in settled.items() if k[1] in ("num_heads", "embed_dim", "use_nested_tensor")}
        return Reshaped(moved, tensors, told | {k: v for k, v in guessed.items() if v[0] != v[1]}, drift)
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
            raise Refused(f"That needs about {needed / 2**30:,.0f} GiB, over half of this machine's memory. Add fewer.")


def _expected(
    network: Network, moves: list[Move], statistics: probe.Statistics | None
) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs once nothing reads the neurons that are to go: as evaluated, and while recording the norms."""
    if network.graph.random:
        return [], []
    with Transaction() as silenced:
        for slot, index in ((move.slot, move.index) for move in moves):
            if slot.start in network.graph.reads and len(gone := np.setdiff1d(np.arange(slot.size), index)):
                silenced.writable(slot.tensor).index_fill_(slot.axis, index_on(slot.tensor, gone), 0)
        found = probe.outputs(network), probe.outputs(network, statistics) if statistics else []
        silenced.rollback()
    return found


def _check(
    network: Network, plan: Plan, plain: list[Tensor], held: list[Tensor], statistics: probe.Statistics | None
) -> tuple[Graph, float | None]:
    try:
        outputs = probe.outputs(network)  # first, since it is the quickest way to fail
        after = network.retrace()
        verify.couplings(network.graph, plan, after)
        replayed = probe.outputs(network, probe.Statistics(statistics)) if held else []
    except Refused:
        raise
    except Exception as error:  # the user's forward pass
        raise Refused(
            f"The model does not run with the new shape, so nothing was changed. It fails{user_line(error)} with "
            f"{headline(error).rstrip('.')}. A size is probably written into the code; derive it from the tensor "
            "instead, as `x.flatten(1)` does."
        ) from error
    verify.outputs(network, held or plain, replayed or outputs, removes=plan.removes)
    return after, probe.distance(plain, outputs) if held else None


def _move(network: Network, tx: Transaction, moves: list[Move]) -> None:
    for move in moves:
        tensor, axis = move.slot.tensor, move.slot.axis
        states, grad = list(state_along(network.optimizer, tensor, axis)), tensor.grad
        ages = network.youth.ages(tensor) if move.copy.any() or tensor in network.youth else None
        tx.resize(tensor, _selected(move, tensor, None))
        if grad is not None and grad.layout == torch.strided:
            tensor.grad = laid_out_like(tensor, _selected(move, grad, 0.0))
        for key, state in states:
            values = _selected(move, state, initial_value(network.optimizer, tensor, key))
            tx.set_item(network.optimizer.state[tensor], key, laid_out_like(tensor, values))
        if ages is not None:
            network.youth.set_ages(tx, tensor, _selected(move, ages, 0))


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
    with private_random(seed):
        for layer, neurons, *_ in moved:
            if neurons is not None:
                new, old = (index_on(layer.weight, np.flatnonzero(side)) for side in (neurons == NEW, neurons != NEW))
                for part, fresh in zip(layer.parts(), layer.fresh_parts()):
                    rows = fresh.take(new.cpu()).to(part.tensor)
                    if match_scale and rows.any() and (others := part.take(old)).any():
                        rows *= (others.square().mean() / rows.square().mean()).sqrt().clamp(max=1)
                    part.put(new, rows)
    defaults = {
        id(getattr(norm, name, None)): NORM_DEFAULTS[role]
        for norm in filter(is_norm, network.model.modules())
        for name, role in NORM_ROLES.items()
    }
    for move in moves:
        tensor = move.slot.tensor
        if (value := 0.0 if move.slot.start in network.graph.reads else defaults.get(id(tensor))) is not None:
            tensor.index_fill_(move.slot.axis, index_on(tensor, np.flatnonzero(move.copy)), value)
