"""Removing, adding and sorting neurons in a run, and the account of it that the user gets."""

import numpy as np

from wlab.engine.edits.reply import LayerChange, Reply, TensorChange
from wlab.engine.edits.weight_change import Implementation, Selection, WeightChange
from wlab.engine.training.state import State
from wlab.surgery import plan
from wlab.surgery.freezing import NEW
from wlab.surgery.layers import Ints, Layer
from wlab.surgery.network import Network
from wlab.surgery.reshape import LayerMove, Reshaped, reshape
from wlab.surgery.transaction import Transaction
from wlab.text import count, ranges


def prune(state: State, tx: Transaction, change: WeightChange, selection: Selection) -> Reply:
    targets = [(part.layer, part.neurons) for part in selection.layers]
    reasons = {layer: _why_grouped(state.network, layer, ids) for layer, ids in targets}
    reply = _reshape(state, tx, "prune", plan.removal(state.network, targets), [layer for layer, _ in targets])
    reply.describe("Removed", "remove", f"{selection.description}{_along(reply, len(targets))}.")
    gone = {listed.layer: listed.neurons for listed in reply.layers}
    for layer, ids in targets:
        if len(ids) < len(gone.get(layer.id, ())):
            reply.notes.insert(0, _in_groups(layer, gone[layer.id], reasons[layer]))
    return reply


def grow(state: State, tx: Transaction, change: WeightChange, selection: Selection) -> Reply:
    network, layer = state.network, selection.layers[0].layer
    plans = plan.growth(network, layer, change.count)
    reason = _why_grouped(network, layer, np.array([layer.neurons - 1]))
    reply = _reshape(state, tx, "grow", plans, [layer], change.seed)
    added = reply.layers[0].neurons
    reply.describe("Added", "add", f"{count(len(added), 'neuron')} ({ranges(added)}) to {layer}{_along(reply, 1)}.")
    if len(added) > change.count:
        reply.notes.insert(0, _in_groups(layer, added, reason))
    return reply


def sort(state: State, tx: Transaction, change: WeightChange, selection: Selection) -> Reply:
    layer, order, _ = selection.layers[0]
    network, slot = state.network, state.network.graph.neuron_slot(layer)
    kinds = len(np.unique(plan.swap_groups(network, layer)))
    assert slot
    notes = []
    if len(np.unique(network.graph.units(slot))) < layer.neurons:
        notes.append("These neurons move in groups, so the groups were sorted by their mean.")
    if kinds > 1:
        notes.append(f"These neurons fall into {kinds:,} sets that cannot swap places. Each set was sorted on its own.")
    if (order == np.arange(len(order))).all():
        return Reply(f"Already in order of falling {change.statistic}: {layer}. Nothing changed.", False, notes)
    reply = _reshape(state, tx, "sort", plan.permutation(network, layer, order), [layer])
    reply.describe("Sorted", "sort", f"{layer} by falling {change.statistic}.")
    reply.notes[:0] = notes
    return reply


def _along(reply: Reply, asked: int) -> str:
    others = sum(change.neurons_before != change.neurons_after for change in reply.layers[asked:])
    return f", and the coupled neurons of {count(others, 'other layer')}" if others else ""


def _why_grouped(network: Network, layer: Layer, neurons: Ints) -> str | None:
    slot = network.graph.neuron_slot(layer)
    return network.graph.why_grouped(slot.labels[neurons]) if slot else None


def _in_groups(layer: Layer, changed: list[int], reason: str | None) -> str:
    why = f", because of {reason}" if reason else ""
    return f"The neurons of {layer} come in groups{why}. So {len(changed):,} changed: {ranges(changed)}."


def _reshape(
    state: State, tx: Transaction, operation: str, plans: list[plan.Plan], asked: list[Layer], seed: int = 0
) -> Reply:
    network = state.network
    reply = Reply("", values={"parameters_before": network.count_parameters(), "flops_before": network.count_flops()})
    result = reshape(network, tx, plans, seed)
    reply.values |= {"parameters": network.count_parameters(), "flops": network.count_flops()}
    reply.tensors = [TensorChange(name, *shapes) for name, shapes in result.tensors.items()]
    listed = {move.layer.id: move for move in result.layers if move.layer.id >= 0}
    for move in (move for move in result.layers if move.layer.id < 0):  # heads alone: the outputs stand still
        listed.setdefault(~move.layer.id, move._replace(layer=network.layers[~move.layer.id], neurons=None))
    for move in sorted(listed.values(), key=lambda move: (move.layer not in asked, move.layer.id)):
        reply.layers.append(_follow(state, tx, operation, move))
    reply.notes = _notes(network, operation, result, asked)
    return reply


def _follow(state: State, tx: Transaction, operation: str, move: LayerMove) -> LayerChange:
    layer, origins = move.layer, np.arange(move.neurons_before) if move.neurons is None else move.neurons
    state.neurons.follow(tx, layer, move.neurons, state.age)
    state.neurons.move_keys(tx, layer, origins)
    changed = {
        "prune": np.setdiff1d(np.arange(move.neurons_before), origins),
        "grow": np.flatnonzero(origins == NEW),
        "sort": origins[: 0 if move.neurons is None else None],
    }[operation]
    sizes = (move.neurons_before, layer.neurons, move.inputs_before, layer.inputs)
    return LayerChange(layer.id, layer.name, changed.tolist(), *sizes)


def _notes(network: Network, operation: str, result: Reshaped, asked: list[Layer]) -> list[str]:
    notes = []
    if result.obstacle:
        notes.append(
            f"Attention must stay as wide as its input, because of {result.obstacle}. So a head goes with as many "
            "features of that input, and so with a head of every other block that reads it."
        )
    coupled = [m.layer for m in result.layers if m.neurons is not None and m.layer.id >= 0 and m.layer not in asked]
    if coupled:
        who = coupled[0] if len(coupled) == 1 else f"layers {ranges((layer.id for layer in coupled), 40)}"
        notes.append(f"The neurons of {who} are coupled to these, and changed with them.")
    for layer in (move.layer for move in result.layers if operation == "grow" and move.columns is not None):
        if not layer.weight.requires_grad or network.rates[layer.id].frozen.all():
            notes.append(f"The new neurons cannot learn while {layer}, which reads them, is frozen.")
    settings = [f"{path}.{name} {old} -> {new}".lstrip(".") for (path, name), (old, new) in result.attributes.items()]
    if settings:
        notes.append(f"Attributes follow: {'; '.join(settings)}.")
    if result.left:
        names = ", ".join(list(dict.fromkeys(result.left))[:8])
        notes.append(f"Left as they were, since the forward pass does not need them to change: {names}.")
    if result.drift is not None:
        moved = "the others' outputs changed" if operation == "prune" else "the outputs changed"
        notes.append(f"A norm spans these neurons, so {moved}: by up to {result.drift:.3g} on an example batch.")
    return list(dict.fromkeys(notes))


IMPLEMENTATIONS: dict[str, Implementation] = {"prune": prune, "grow": grow, "sort": sort}
