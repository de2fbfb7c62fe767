"""Applies a plan to the model, its optimizer state and its size attributes, and rolls back if verification fails."""

import math
import os
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from wlab.errors import Refused
from wlab.frames import user_line
from wlab.surgery.copies.following import Reindexing
from wlab.surgery.ema import RESTART
from wlab.surgery.freezing import NEW
from wlab.surgery.layers import NORM_DEFAULTS, NORM_ROLES, Ints, Layer, index_on, is_norm
from wlab.surgery.network import Network
from wlab.surgery.optimizers.combined import trainers_of
from wlab.surgery.optimizers.state import initial_value, require_sliceable, state_along, state_of
from wlab.surgery.reshaping import sizes, verify
from wlab.surgery.reshaping.config_search import Proposal, proposals
from wlab.surgery.reshaping.configs import update_configs
from wlab.surgery.reshaping.plan import Move, Plan
from wlab.surgery.reshaping.sizes import Setting
from wlab.surgery.rng import fork_rng
from wlab.surgery.rollback.backups import Kept
from wlab.surgery.rollback.transaction import Transaction, laid_out_like
from wlab.surgery.tracing import hidden_state
from wlab.surgery.tracing.graph import Graph


class LayerMove(NamedTuple):
    """For each neuron and weight column, its old position or NEW; None where nothing moved."""

    layer: Layer
    neurons: Ints | None
    columns: Ints | None
    neurons_before: int
    inputs_before: int


@dataclass
class Reshaped:
    """What a reshape changed."""

    layers: list[LayerMove]
    tensors: dict[str, tuple[list[int], list[int]]]  # the shape before and after, of each that changed
    attributes: dict[Setting, tuple[Any, Any]]  # the value before and after, except for sizes that `tensors` implies
    drift: float | None  # the largest change in an output on the example batch that a norm has caused
    left: list[str]  # attributes that may hold an outdated size or activation, and were left unchanged
    obstacle: str | None = None  # the code that forces attention to stay as wide as its input
    config: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # the fields of Transformers configs, likewise


def reshape(network: Network, tx: Transaction, plans: list[Plan], seed: int = 0) -> Reshaped:
    """Apply the first plan that passes verification. If none does, raise the most relevant refusal."""
    refusals: list[Refused] = []
    for plan in plans:
        try:
            with tx.attempt():
                result = _apply(network, tx, plan, seed, one_attempt=plan.guess and plan is plans[0])
                if plan.square and refusals:
                    cause = refusals[0].__cause__
                    result.obstacle = f"the code{user_line(cause) if cause else ''}"
                return result
        except Refused as refusal:
            if not plan.guess:
                refusals.append(refusal)
    raise refusals[0]


def _apply(network: Network, tx: Transaction, plan: Plan, seed: int, *, one_attempt: bool) -> Reshaped:
    """Apply one plan, trying values for the user's size attributes until it passes verification.

    With `one_attempt`, only the likeliest values are tried.
    """
    if plan.problem:
        raise Refused(plan.problem, code="cannot_reshape")
    graph = network.graph
    moved = []
    for layer in network.by_id.values():
        neurons, columns = plan.of(graph.neuron_slot(layer)), plan.of(graph.column_slot(layer))
        if neurons or columns:
            moved.append(LayerMove(layer, _origins(neurons), _origins(columns), layer.neurons, layer.inputs))
    mirrored = _mirrored(network, plan)
    tensor_moves = [move for start, move in plan.moves.items() if move.slot.axis >= 0 and start not in mirrored]
    plan = replace(plan, moves=plan.moves | mirrored)
    shapes = {move.slot.name: (move.slot.tensor, list(move.slot.tensor.shape)) for move in tensor_moves}
    _require_memory(network, tensor_moves)
    survivors = plan.survivors(graph)
    renormalises = any((survivors[labels] != 1).any() for labels in graph.normalised)
    check = verify.Check(network, tx, plan, renormalises)

    for move in tensor_moves:
        for optimizer in trainers_of(network.optimizer, move.slot.tensor):
            require_sliceable(optimizer, move.slot.tensor, move.slot.name)
    _move(network, tx, tensor_moves)
    left = _move_hidden_state(network, tx, plan)
    updated = _update_sizes(network, tx, survivors, {id(tensor) for tensor, _ in shapes.values()})
    if any(move.copy.any() for move in tensor_moves):
        _initialise(network, tensor_moves, moved, seed, match_scale=renormalises)
        for move in tensor_moves:
            network.ema.settle(move.slot.tensor)
    _move_copies(network, tx, tensor_moves)
    network.forget_shapes(tx)

    refusals = []
    guesses = sizes.guesses(network.model, updated, *_changes(graph, survivors))
    is_resized = any(old != list(tensor.shape) for tensor, old in shapes.values())
    configs = proposals(network.model) if is_resized else []
    for guess, proposed in _attempts(guesses.options[:1] if one_attempt else guesses.options, configs):
        try:
            with tx.attempt():
                config = update_configs(tx, proposed)
                guessed = {setting: _set(network.model, tx, setting, value) for setting, value in guess.items()}
                network.followers.settle(tx)
                after, drift = check.passed()
        except Refused as refusal:
            refusals.append(refusal)
            continue
        tx.set_attribute(network, "graph", after)
        network.set_rates(tx, {m.layer.id: network.rates[m.layer.id].moved(m.neurons, m.columns) for m in moved})
        tensors = {name: (old, list(tensor.shape)) for name, (tensor, old) in shapes.items()}
        reported = {k: v for k, v in updated.items() if k[1] in ("num_heads", "embed_dim", "use_nested_tensor")}
        implied = {setting for proposal in proposed for setting in proposal.attributes} - guesses.options[0].keys()
        reported |= {k: (old, new) for k, (old, new) in guessed.items() if old != new and k not in implied}
        left += [_dotted(*setting) for setting in guesses.likely if setting not in guess]
        return Reshaped(moved, tensors, reported, drift, left, config=config)
    raise refusals[0]


def _attempts(
    options: list[dict[Setting, Any]], configs: list[Proposal]
) -> list[tuple[dict[Setting, Any], list[Proposal]]]:
    """The attributes and configs to try. A forward pass may read its config, so a new one must pass the checks too."""
    implied = {setting: value for proposal in configs for setting, value in proposal.attributes.items()}
    merged = [option | implied for option in options] if configs else []
    with_configs = [(option, configs) for i, option in enumerate(merged) if option not in merged[:i]]
    return with_configs + [(option, []) for option in options]


def _mirrored(network: Network, plan: Plan) -> dict[int, Move]:
    """The same moves for the copies inside the model. The forward pass may run those, so the checks must know."""
    mirrored = {}
    for move in plan.moves.values():
        for _, tensor in network.followers.of(move.slot.tensor):
            if slot := network.graph.slot(tensor, move.slot.axis):
                mirrored[slot.start] = Move(slot, move.index, move.copy)
    return mirrored


def _move_copies(network: Network, tx: Transaction, moves: list[Move]) -> None:
    steps: dict[Tensor, list[Reindexing]] = defaultdict(list)
    for move in moves:
        steps[move.slot.tensor].append(Reindexing(move.slot.axis, move.index, np.flatnonzero(move.copy)))
    for tensor, reindexings in steps.items():
        network.followers.reindex(tx, tensor, reindexings)


def _dotted(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _origins(move: Move | None) -> Ints | None:
    return None if move is None else np.where(move.copy > 0, NEW, move.index)


def _require_memory(network: Network, moves: list[Move]) -> None:
    """Refuse growth that may not fit in RAM. A full GPU raises an error, but full RAM gets the process killed."""
    shapes = {id(m.slot.tensor): (m.slot.tensor, list(m.slot.tensor.shape)) for m in moves}
    for move in moves:
        shapes[id(move.slot.tensor)][1][move.slot.axis] = len(move.index)
    added = sum((math.prod(shape) - t.numel()) * t.element_size() for t, shape in shapes.values())
    needed = 6 * added  # values, gradients, two tensors of optimizer state, and working copies
    if network.device.type == "cpu" and hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if needed > memory / 2:
            raise Refused(
                f"That needs about {needed / 2**30:,.0f} GiB, over half of this machine's memory. Add fewer neurons.",
                code="out_of_memory",
            )


def _move(network: Network, tx: Transaction, moves: list[Move]) -> None:
    """Re-index each tensor, along with its gradient, optimizer state, EMA and bias correction."""
    for move in moves:
        tensor, axis = move.slot.tensor, move.slot.axis
        trainers = trainers_of(network.optimizer, tensor)
        # Only the keys are listed, so that each old tensor is freed as soon as it is replaced.
        keys = [(optimizer, key) for optimizer in trainers for key, _ in state_along(optimizer, tensor, axis)]
        ages = network.bias_correction.ages(tensor) if move.copy.any() or tensor in network.bias_correction else None
        ages = None if ages is None else ages.cpu()
        _move_with_gradient(tx, move)
        for optimizer, key in keys:
            state = state_of(optimizer, tensor)
            fill = initial_value(optimizer, tensor, key)
            tx.replace_tensor(state, key, _selected(move, state[key], fill), tensor, _kept(move))
        if tensor in network.ema.of:
            tx.replace_tensor(network.ema.of, tensor, _selected(move, network.ema.of[tensor], RESTART), tensor)
        if ages is not None:
            network.bias_correction.set_ages(tx, tensor, _selected(move, ages, 0).to(tensor.device))


def _kept(move: Move) -> Kept | None:
    """A removal or a sort can be rolled back from the new values, and needs a backup only of what goes."""
    return None if move.copy.any() else Kept(move.slot.axis, torch.tensor(move.index, device="cpu"))


def _move_with_gradient(tx: Transaction, move: Move) -> None:
    tensor = move.slot.tensor
    grad = None
    if tensor.grad is not None and tensor.grad.layout == torch.strided:
        grad = _selected(move, tensor.grad, 0.0).cpu()
    tx.resize(tensor, _selected(move, tensor, None), _kept(move))
    if grad is not None:
        tensor.grad = laid_out_like(tensor, grad)


def _move_hidden_state(network: Network, tx: Transaction, plan: Plan) -> list[str]:
    """Re-index the hidden state that the model keeps between passes. Returns the names of any that cannot be."""
    graph = network.graph
    live = hidden_state.tensors(network.model)
    left = []
    done = {id(move.slot.tensor) for move in plan.moves.values()}
    for place, planes in graph.carried.items():
        if (tensor := live.get(place)) is None or id(tensor) in done:
            continue
        for plane in planes:
            if not plane.dims or not plan.of(graph.slot_of(int(plane.labels.flat[0]))):
                continue
            move = plan.of(graph.whole_slot(plane.labels))
            axis = plane.dims[0]
            if move is None or tensor.shape[axis : axis + 1] != plane.labels.shape:
                left.append(_dotted(place[0], place[1]))
                continue
            fill = None if "var" in place[1] else 0.0
            tensor = _selected(Move(move.slot._replace(axis=axis), move.index, move.copy), tensor, fill)
            hidden_state.replace(network.model, tx, place, tensor)
    return left


def _selected(move: Move, values: Tensor, fill: float | None) -> Tensor:
    """`values`, re-indexed by the move. New positions get `fill`, or stay copies if it is None."""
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
    """Update the size attributes of torch's own modules. Returns the values before and after."""
    updated = {}
    for path, module in network.model.named_modules():
        tensors = (*module.parameters(), *module.buffers())
        update = sizes.from_tensors(module) if changed & set(map(id, tensors)) else {}
        labels = network.graph.norm_inputs.get(module)
        if not tensors and labels is not None and (size := int(survivors[labels].sum())) != len(labels):
            update = sizes.of_norm(module, size)
        for name, value in update.items():
            updated[path, name] = _set(network.model, tx, (path, name), value)
    return updated


def _changes(graph: Graph, survivors: Ints) -> tuple[dict[int, sizes.Changes], dict[int, list[tuple[int, int, int]]]]:
    """The `widths` and `heads` that `sizes.guesses` takes: how each tensor's axes, pieces and heads changed size."""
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
    """Give new neurons fresh incoming weights and zero outgoing weights. Other values, like PReLU slopes, stay copies.

    With `match_scale`, the fresh weights are scaled down to the layer's other weights, so that they do not dominate a
    norm's statistics.
    """
    with fork_rng(seed):
        for layer, neurons, *_ in moved:
            if neurons is not None:
                new, old = (index_on(layer.weight, np.flatnonzero(side)) for side in (neurons == NEW, neurons != NEW))
                # A tied weight is about to be zeroed, and with a negative bias a ReLU would never let the neuron start.
                tied = (slot := network.graph.neuron_slot(layer)) and slot.start in network.graph.reads
                for part, fresh in zip(layer.parts(), layer.fresh_parts()):
                    rows = fresh.take(new.cpu()).to(part.tensor)
                    if match_scale and rows.any() and part.take(old).any():
                        rows *= (part.take(old).square_().mean() / rows.square().mean()).sqrt().clamp(max=1)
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
