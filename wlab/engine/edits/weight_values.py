"""The weight operations that write values and keep shapes: zero, reinit and override."""

from typing import NamedTuple

import numpy as np

from wlab.engine.edits.reply import Reply
from wlab.engine.edits.weight_change import Implementation, Selection, WeightChange
from wlab.engine.training.state import State
from wlab.surgery import values
from wlab.surgery.freezing import NEW
from wlab.surgery.layers import Ints, Layer, Mask, Role
from wlab.surgery.rng import derive_seed
from wlab.surgery.rollback.transaction import Transaction
from wlab.text import Note

_STAYS_DEAD = Note(
    "A zeroed neuron that feeds a ReLU stays dead. `wlab reinit` revives it.", "zeroed_neuron_stays_dead"
)
_REGROWS = Note(
    "Zeroed weights are trained again unless you freeze them with `wlab freeze --incoming`.", "zeroed_weights_regrow"
)


class Written(NamedTuple):
    """Values that an operation has written: those of whole neurons, or with `links` only some of their weights."""

    layer: Layer
    neurons: Ints
    links: Mask | None = None
    roles: tuple[Role, ...] = ("weight", "bias")


def zero(state: State, tx: Transaction, change: WeightChange, selection: Selection) -> Reply:
    written = []
    for layer, neurons, links in selection.layers:
        if links is None:
            values.zero(state.network, tx, layer, neurons)
            written.append(Written(layer, neurons))
        else:
            values.zero_links(state.network, tx, layer, links)
            written.append(Written(layer, neurons, links, ("weight",)))
    notes = [_STAYS_DEAD if change.incoming is None else _REGROWS, *after_writing(state, tx, written)]
    return Reply(notes=notes).describe("Zeroed", "zero", f"{selection.description}.")


def reinit(state: State, tx: Transaction, change: WeightChange, selection: Selection) -> Reply:
    """The layers that read the new neurons get zero weights for them, so that the model's outputs do not jump."""
    network, written, notes = state.network, [], list[str]()
    for layer, neurons, _ in selection.layers:
        values.reinitialise(network, tx, layer, neurons, derive_seed(change.seed, layer.id))
        origins = np.arange(layer.neurons)
        origins[neurons] = NEW
        state.neurons.follow(tx, layer, origins, state.age)
        written.append(Written(layer, neurons))
    for layer, neurons, _ in selection.layers:
        for reader, links in values.outgoing_links(network, layer, neurons):
            values.zero_links(network, tx, reader, links)
            rows = np.flatnonzero(links.any(axis=1))
            written.append(Written(reader, rows, links, ("weight",)))
            text = f"The weights by which {reader} reads them are now 0."
            if network.rates[reader.id].any_frozen(rows, links, ("weight",)):
                notes.append(
                    Note(f"{text} The frozen ones among them stay 0 until they are unfrozen.", "readers_frozen")
                )
            else:
                notes.append(Note(f"{text} Training will move them again.", "readers_zeroed"))
    notes = list(dict.fromkeys(notes + after_writing(state, tx, written)))
    return Reply(notes=notes).describe("Reinitialised", "reinitialise", f"{selection.description}.")


def override(state: State, tx: Transaction, change: WeightChange, selection: Selection) -> Reply:
    role: Role = "weight" if change.operation == "override_weights" else "bias"
    written, start = [], 0
    for layer, neurons, _ in selection.layers:
        end = start + len(neurons) * values.width(layer, role)
        values.override(state.network, tx, layer, role, neurons, change.values[start:end])
        written.append(Written(layer, neurons, roles=(role,)))
        start = end
    what = f"the {'weights' if role == 'weight' else 'bias'} of {selection.description}."
    return Reply(notes=after_writing(state, tx, written)).describe("Wrote", "write", what)


def after_writing(state: State, tx: Transaction, written: list[Written]) -> list[str]:
    """Bring the neurons' statistics and the freezes up to date with the new values. Returns notes for the reply."""
    network, notes = state.network, list[str]()
    for layer, neurons, links, roles in written:
        if links is None:
            state.neurons.forget_triggers(tx, layer, neurons)
        state.neurons.follow(tx, layer, None, state.age)
        if network.rates[layer.id].any_frozen(neurons, links, roles):
            text = f"This changed frozen values in {layer}. They stay frozen, at their new values."
            notes.append(Note(text, "frozen_values_changed"))
        if "weight" in roles:
            for other in network.layers:
                if other is not layer and not other.unsupported and other.weight is layer.weight:
                    state.neurons.follow(tx, other, None, state.age)
                    text = f"The weights of {other} are tied to those of {layer}, and changed with them."
                    notes.append(Note(text, "tied_weights_changed"))
    # Writing a weight restarts its step count for Adam's bias correction, which must stand still while it is frozen.
    network.set_rates(tx, {})
    return list(dict.fromkeys(notes))


IMPLEMENTATIONS: dict[str, Implementation] = {
    "zero": zero,
    "reinit": reinit,
    "override_weights": override,
    "override_biases": override,
}
