"""Edits that remove, add or sort neurons, and the replies that describe what changed."""

from dataclasses import replace
from functools import partial

import numpy as np

from wlab.engine.edits.removed_neurons import Removed, describe
from wlab.engine.edits.reply import LayerChange, Reply, TensorChange
from wlab.engine.edits.weight_change import Implementation, Selection, WeightChange
from wlab.engine.training.state import State
from wlab.surgery.freezing import NEW
from wlab.surgery.layers import Ints, Layer
from wlab.surgery.network import Network
from wlab.surgery.reshaping import plan
from wlab.surgery.reshaping.reshape import LayerMove, Reshaped, reshape
from wlab.surgery.reshaping.saving_notes import NEEDS_LOAD_INTO, saving_notes
from wlab.surgery.rng import derive_seed
from wlab.surgery.rollback.transaction import Transaction
from wlab.text import Note, code_of, count, ranges, ranges_to_end


def prune(state: State, tx: Transaction, change: WeightChange, selection: Selection) -> Reply:
    network = state.network
    targets = [(part.layer, part.neurons) for part in selection.layers]
    reasons = {layer: _why_grouped(network, layer, ids) for layer, ids in targets}
    heads = {layer: network.graph.heads_of(layer) for layer in network.layers}
    reply = reshape_layers(state, tx, "prune", plan.removal(network, targets), [layer for layer, _ in targets])
    changed = [(network.layers[entry.layer], entry) for entry in reply.layers if entry.neurons]
    removed = {layer: Removed.of(layer, entry, heads[layer]) for layer, entry in changed}
    grouped = [layer for layer, ids in targets if layer in removed and len(ids) < len(removed[layer].neurons)]
    for layer in grouped:
        reply.notes.insert(0, _grouped_note(layer, removed[layer].neurons, reasons[layer]))
    asked = [removed.pop(layer) for layer, _ in targets if layer in removed]
    what = describe(asked) if asked and (grouped or change.heads) else selection.description
    what += _and_coupled(len(removed))
    if with_heads := [part for part in removed.values() if part.heads]:
        what += f"{':' if len(with_heads) == len(removed) else ', including'} {describe(with_heads)}"
    return reply.describe("Removed", "remove", f"{what}.")


def grow(state: State, tx: Transaction, change: WeightChange, selection: Selection) -> Reply:
    network, layer = state.network, selection.layers[0].layer
    plans = plan.growth(network, layer, change.count)
    reason = _why_grouped(network, layer, np.array([layer.neurons - 1]))
    reply = reshape_layers(state, tx, "grow", plans, [layer], change.seed)
    added = reply.layers[0].neurons
    others = sum(entry.neurons_before != entry.neurons_after for entry in reply.layers[1:])
    what = f"{count(len(added), 'neuron')} ({ranges(added)}) to {layer}{_and_coupled(others)}."
    reply.describe("Added", "add", what)
    if len(added) > change.count:
        reply.notes.insert(0, _grouped_note(layer, added, reason))
    return reply


def sort(state: State, tx: Transaction, change: WeightChange, selection: Selection) -> Reply:
    layer, order, _ = selection.layers[0]
    network = state.network
    slot = network.graph.neuron_slot(layer)
    sets = len(np.unique(plan.swap_groups(network, layer)))
    assert slot
    notes = []
    if len(np.unique(network.graph.units(slot))) < layer.neurons:
        notes.append("These neurons move in groups, so the groups were sorted by their mean.")
    if sets > 1:
        notes.append(f"These neurons fall into {sets:,} sets that cannot swap places. Each set was sorted on its own.")
    what = f"{layer} by {change.statistic}, highest first."
    if (order == np.arange(len(order))).all():
        return Reply(f"Already sorted: {what} Nothing changed.", changed=False, notes=notes)
    reply = reshape_layers(state, tx, "sort", plan.permutation(network, layer, order), [layer])
    reply.describe("Sorted", "sort", what)
    reply.notes[:0] = notes
    return reply


def _and_coupled(others: int) -> str:
    return f", and the coupled neurons of {count(others, 'other layer')}" if others else ""


def _why_grouped(network: Network, layer: Layer, neurons: Ints) -> str | None:
    slot = network.graph.neuron_slot(layer)
    return network.graph.why_grouped(slot.labels[neurons]) if slot else None


def _grouped_note(layer: Layer, changed: list[int], reason: str | None) -> str:
    why = f", because of {reason}" if reason else ""
    return f"The neurons of {layer} come in groups{why}. So {len(changed):,} changed: {ranges_to_end(changed)}"


def reshape_layers(
    state: State, tx: Transaction, operation: str, plans: list[plan.Plan], asked: list[Layer], seed: int = 0
) -> Reply:
    """Apply the first plan that works. The reply has no message yet, and lists the `asked` layers first."""
    network = state.network
    reply = Reply("", values={"parameters_before": network.count_parameters(), "flops_before": network.count_flops()})
    result = reshape(network, tx, plans, seed)
    reply.values |= {"parameters": network.count_parameters(), "flops": network.count_flops()}
    reply.tensors = [TensorChange(name, *shapes) for name, shapes in result.tensors.items()]
    moves = {move.layer.id: move for move in result.layers if move.layer.id >= 0}
    for move in result.layers:
        if move.layer.id < 0:  # attention heads. List their module, even if its own neurons have not changed
            moves.setdefault(~move.layer.id, move._replace(layer=network.layers[~move.layer.id], neurons=None))
    for move in sorted(moves.values(), key=lambda move: (move.layer not in asked, move.layer.id)):
        reply.layers.append(_record_move(state, tx, operation, move))
    reply.notes = _notes(network, operation, result, asked) + saving_notes(network, result)
    return reply


def _record_move(state: State, tx: Transaction, operation: str, move: LayerMove) -> LayerChange:
    """Move the layer's statistics along with its neurons, and return its entry for the reply."""
    layer = move.layer
    origins = np.arange(move.neurons_before) if move.neurons is None else move.neurons
    state.neurons.follow(tx, layer, move.neurons, state.age)
    state.neurons.move_keys(tx, layer, origins)
    if operation == "prune":
        changed = np.setdiff1d(np.arange(move.neurons_before), origins).tolist()
    elif operation == "grow":
        changed = np.flatnonzero(origins == NEW).tolist()
    else:
        changed = [] if move.neurons is None else origins.tolist()
    return LayerChange(
        layer=layer.id,
        name=layer.name,
        neurons=changed,
        neurons_before=move.neurons_before,
        neurons_after=layer.neurons,
        inputs_before=move.inputs_before,
        inputs_after=layer.inputs,
    )


def _notes(network: Network, operation: str, result: Reshaped, asked: list[Layer]) -> list[str]:
    notes = []
    if result.obstacle:
        notes.append(
            f"Attention must stay as wide as its input, because of {result.obstacle}. So removing a head also removes "
            "as many features from that input, and a head from every other block that reads it."
        )
    coupled = [m.layer for m in result.layers if m.neurons is not None and m.layer.id >= 0 and m.layer not in asked]
    if coupled:
        who = coupled[0] if len(coupled) == 1 else f"layers {ranges((layer.id for layer in coupled), 40)}"
        notes.append(f"The neurons of {who} are coupled to these, and changed with them.")
    if operation == "grow":
        readers = [move.layer for move in result.layers if move.columns is not None]
        for layer in readers:
            if not layer.weight.requires_grad or network.rates[layer.id].frozen.all():
                text = f"The new neurons cannot learn while {layer}, which reads them, is frozen."
                notes.append(Note(text, "new_neurons_cannot_learn"))
    settings = [f"{path}.{name} {old} -> {new}".lstrip(".") for (path, name), (old, new) in result.attributes.items()]
    if settings:
        notes.append(f"These attributes were updated: {'; '.join(settings)}.")
    if result.left:
        names = ", ".join(list(dict.fromkeys(result.left))[:8])
        notes.append(f"These were left unchanged, because the forward pass works without changing them: {names}.")
    if result.drift is not None:
        outputs = "the remaining neurons' outputs" if operation == "prune" else "the outputs"
        notes.append(
            f"A normalisation layer spans these neurons, so {outputs} changed, "
            f"by up to {result.drift:.3g} on an example batch."
        )
    return list(dict.fromkeys(notes))


def _layer_by_layer(
    edit: Implementation, state: State, tx: Transaction, change: WeightChange, all_: Selection
) -> Reply:
    """A layer that has changed along with an earlier one, to which it is coupled, is not changed again."""
    if len(all_.layers) == 1:
        return edit(state, tx, change, all_)
    replies: list[Reply] = []
    for part in all_.layers:
        if not any(done.layer == part.layer.id and done.neurons for reply in replies for done in reply.layers):
            own = replace(change, seed=derive_seed(change.seed, part.layer.id))
            replies.append(edit(state, tx, own, all_._replace(layers=[part])))
    if not (changed := [reply for reply in replies if reply.changed]):
        return Reply("These layers are sorted already. Nothing changed.", changed=False)
    for reply in changed[:-1] if change.operation == "grow" else ():  # only the last sizes count
        reply.notes = [note for note in reply.notes if code_of(note) != NEEDS_LOAD_INTO]
    whole = Reply(notes=list(dict.fromkeys(note for reply in replies for note in reply.notes)))
    whole.values = changed[-1].values | {k: v for k, v in changed[0].values.items() if k.endswith("_before")}
    layers: dict[int, LayerChange] = {}
    tensors: dict[str, TensorChange] = {}
    for reply in changed:
        for new in reply.layers:
            old = layers.get(new.layer, new)
            before = {"neurons_before": old.neurons_before, "inputs_before": old.inputs_before}
            layers[new.layer] = new._replace(neurons=old.neurons or new.neurons, **before)  # type: ignore[arg-type]
        for tensor in reply.tensors:
            tensors[tensor.name] = TensorChange(tensor.name, tensors.get(tensor.name, tensor)[1], tensor[2])
    whole.layers, whole.tensors = [layers[number] for number in sorted(layers)], list(tensors.values())
    which = f"layers {ranges(part.layer.id for part in all_.layers)}"
    if change.operation == "grow":
        return whole.describe("Added", "add", f"{count(change.count, 'neuron')} to each of {which}.")
    return whole.describe("Sorted", "sort", f"{which} by {change.statistic}, highest first.")


IMPLEMENTATIONS: dict[str, Implementation] = {
    "prune": prune,
    "grow": partial(_layer_by_layer, grow),
    "sort": partial(_layer_by_layer, sort),
}
