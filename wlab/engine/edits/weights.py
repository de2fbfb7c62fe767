"""The twelve weight operations: from a request to its resolved form, and from that to the model."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wlab import where
from wlab.engine.control.commands import LayerChange, Operation, Reply, WeightEdit
from wlab.engine.edits import shapes
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.surgery import plan, values
from wlab.surgery.freezing import NEW, Rates
from wlab.surgery.layers import Ints, Layer, Mask, Role
from wlab.surgery.rng import derive_seed
from wlab.surgery.transaction import Transaction
from wlab.text import Note, count, ranges, suggest

MAX_GROWTH = 65_536
MAX_FACTOR = 1e6
RESHAPING: tuple[Operation, ...] = ("prune", "grow", "sort")
DESTROYING: tuple[Operation, ...] = ("prune", "zero", "reinit", "override_weights", "override_biases")
_WITH_INCOMING: tuple[Operation, ...] = ("unfreeze", "freeze_incoming", "rate", "zero")
_OVERRIDDEN: dict[Operation, Role] = {"override_weights": "weight", "override_biases": "bias"}
_STATISTIC_ALIASES = {
    "neuron_id": "id",
    "neuron_age": "age",
    "train_trigger_rate": "trigger_rate",
    "learning_rate": "lr",
}


@dataclass
class WeightChange:
    """A weight edit as the journal keeps it: it depends on no statistic and draws on no shared random stream."""

    operation: Operation
    layers: list[int]  # `~id` is the query, key and value rows of an attention module
    neurons: list[list[int]]  # for each of `layers`; for a sort, the old ids in their new order
    features: list[list[int]] | None = None  # for each of `layers`, the input features of the incoming neuron
    incoming: int | None = None
    values: list[float] = field(default_factory=list)
    factor: float = 1.0
    statistic: str = ""
    count: int = 0
    seed: int = 0
    heads: list[int] | None = None  # as they were asked for; `neurons` has their neurons

    def to_dict(self) -> dict[str, Any]:
        return {
            "operation": self.operation,
            "layers": self.layers,
            "neurons": self.neurons,
            "features": self.features,
            "incoming": self.incoming,
            "values": self.values,
            "factor": self.factor,
            "statistic": self.statistic,
            "count": self.count,
            "seed": self.seed,
            "heads": self.heads,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "WeightChange":
        return cls(
            stored["operation"],
            stored["layers"],
            stored["neurons"],
            stored["features"],
            stored["incoming"],
            stored["values"],
            stored["factor"],
            stored["statistic"],
            stored["count"],
            stored["seed"],
            stored["heads"],
        )


def resolve(state: State, edit: WeightEdit) -> WeightChange:
    """Check the whole request before anything changes."""
    network, operation = state.network, edit.operation
    _check_arguments(edit)
    change = WeightChange(operation, [], [], incoming=edit.incoming, values=list(edit.values), count=edit.count)
    listed: dict[Layer, list[int]] = {}
    mentions: list[tuple[Layer, int]] = []
    for target in edit.targets:
        layer = network.layer(target.layer)
        layer.parts()
        if edit.heads is not None:
            ids = network.head_neurons(layer, edit.heads).tolist()
            change.heads = sorted(set(edit.heads))
            if layer.kind == "attention" and operation != "prune":
                layer = network.by_id[~layer.id]
        elif edit.where is not None:
            ids = where.select(state.neurons.columns(layer, state.age), edit.where).tolist()
        elif target.neurons is None and operation == "prune":
            raise Refused(
                f"Say which neurons to remove from {layer}: a layer cannot be removed whole.", code="missing_argument"
            )
        else:
            ids = network.neuron_ids(layer, target.neurons).tolist()
        listed.setdefault(layer, []).extend(ids)
        mentions += [(layer, i) for i in (ids if target.neurons is None else target.neurons)]
    if operation in _OVERRIDDEN:
        change.values = _grouped_by_layer(edit, mentions)
    elif operation not in RESHAPING and edit.incoming is None:
        for layer, ids in list(listed.items()):
            if layer.kind == "attention" and len(set(ids)) == layer.neurons:  # the whole module, so its heads too
                listed[network.by_id[~layer.id]] = ids
    for layer, ids in listed.items():
        change.layers.append(layer.id)
        change.neurons.append(list(dict.fromkeys(ids)))
    if edit.incoming is not None:
        change.features = [_features(state, layer, edit.incoming, edit.incoming_layer).tolist() for layer in listed]
    if edit.factor is not None:
        change.factor = edit.factor
    if operation in ("grow", "sort"):
        if len(listed) > 1:
            raise Refused(f"Can {operation} only one layer at a time.", code="conflicting_options")
        (layer,) = listed
        change.statistic = edit.statistic
        change.neurons = [_sorted(state, layer, edit.statistic) if operation == "sort" else []]
    if operation in ("grow", "reinit"):
        change.seed = derive_seed(state.seed, "edit", state.step, state.draws)
    return change


def _check_arguments(edit: WeightEdit) -> None:
    operation = edit.operation
    if not edit.targets:
        raise Refused("The request names no layer and no neurons.", code="missing_argument")
    if edit.incoming is not None and operation not in _WITH_INCOMING:
        raise Refused(
            f"An incoming neuron goes only with freezing inputs, unfreezing, zeroing and rates, not {operation}.",
            code="conflicting_options",
        )
    if operation in ("grow", "sort") and (edit.where is not None or any(t.neurons is not None for t in edit.targets)):
        raise Refused(f"To {operation}, name a layer and no neurons.", code="conflicting_options")
    if edit.heads is not None and (operation in ("grow", "sort") or operation in _OVERRIDDEN):
        raise Refused(
            f"Heads can be frozen, unfrozen, zeroed, reinitialised, pruned or given a rate, not {operation}.",
            code="conflicting_options",
        )
    if operation == "grow" and not 1 <= edit.count <= MAX_GROWTH:
        raise Refused(f"Cannot add {edit.count} neurons. Give a count from 1 to {MAX_GROWTH:,}.", code="invalid_value")
    if operation == "rate" and (edit.factor is None or not 0 <= edit.factor <= MAX_FACTOR):
        given = "none was given" if edit.factor is None else f"not {edit.factor:g}"
        raise Refused(
            f"A rate factor is a number from 0 to {MAX_FACTOR:,.0f} (1 is normal), {given}.", code="invalid_value"
        )


def _grouped_by_layer(edit: WeightEdit, mentions: list[tuple[Layer, int]]) -> list[float]:
    """The values, which come in the order that the neurons were listed in, brought into the order of the layers."""
    if len(set(mentions)) < len(mentions):
        raise Refused(
            "A neuron is listed twice, so it is unclear which values it gets. List each once.", code="invalid_value"
        )
    widths = {layer: values.width(layer, _OVERRIDDEN[edit.operation]) for layer in dict(mentions)}
    if len(edit.values) != (needed := sum(widths[layer] for layer, _ in mentions)):
        each = " and ".join(f"{width:,} for each neuron of {layer}" for layer, width in widths.items())
        given = f"{count(len(edit.values), 'value')} for {count(len(mentions), 'neuron')}"
        raise Refused(f"Got {given}, but {needed:,} are needed: {each or 'none'}.", code="wrong_value_count")
    grouped: dict[Layer, list[float]] = {layer: [] for layer in widths}
    start = 0
    for layer, _ in mentions:
        grouped[layer] += edit.values[start : start + widths[layer]]
        start += widths[layer]
    return [value for block in grouped.values() for value in block]


def _features(state: State, layer: Layer, incoming: int, source_id: int | None) -> Ints:
    network = state.network
    source = None if source_id is None else network.layer(source_id)
    if source is not None and not network.feeds(source, layer):
        if source is not layer and source.id != 0:  # 0 is also what an unset id reads as
            raise Refused(f"Cannot use that incoming neuron: {layer} does not read {source}.", code="no_such_neuron")
        source = None
    return network.input_features(layer, incoming, source)


def _sorted(state: State, layer: Layer, name: str) -> list[int]:
    columns = state.neurons.columns(layer, state.age)
    key = name.strip().lower().replace("-", "_")
    key = _STATISTIC_ALIASES.get(key, key)
    if key not in columns:
        raise Refused(f"There is no statistic {name!r} to sort by. {suggest(key, columns)}", code="no_such_column")
    statistic = columns[key].astype(np.float64)
    order = plan.falling_order(state.network, layer, statistic)
    if np.isnan(statistic).all():
        raise Refused(
            f"{key} has not been measured for {layer}. Take a step or evaluate first.", code="not_enough_data"
        )
    return [int(i) for i in order]


def apply(state: State, tx: Transaction, change: WeightChange) -> Reply:
    reply = _apply(state, tx, change)
    reply.notes += state.optimizers.keep_weights(tx) if reply.changed else []
    return reply


def _apply(state: State, tx: Transaction, change: WeightChange) -> Reply:
    targets = [(state.network.by_id[i], np.array(ids, dtype=np.int64)) for i, ids in zip(change.layers, change.neurons)]
    if change.operation != "grow" and not any(len(ids) for _, ids in targets):
        return Reply(f"No neuron of {targets[0][0]} is selected, so nothing changed.", changed=False)
    if change.seed:
        tx.set_attribute(state, "draws", state.draws + 1)
    listed = [(layer, ids) for layer, ids in targets if layer.id >= 0 or ~layer.id not in change.layers]
    what = " and ".join(_neurons_of(layer, ids) for layer, ids in listed)
    if change.heads:
        what = f"head{'s' * (len(change.heads) > 1)} {ranges(change.heads)} of {targets[0][0]}"
    if change.operation == "prune":
        return shapes.prune(state, tx, targets, what)
    if change.operation == "grow":
        return shapes.grow(state, tx, targets[0][0], change.count, change.seed)
    if change.operation == "sort":
        return shapes.sort(state, tx, *targets[0], change.statistic)
    links = [
        None if change.features is None else layer.links(ids, np.array(change.features[i]))
        for i, (layer, ids) in enumerate(targets)
    ]
    if change.incoming is not None:
        what = f"the weights from incoming neuron {change.incoming} to {what}"
    act = _write if change.operation in DESTROYING else _set_rates
    reply = act(state, tx, change, [(layer, ids, mask) for (layer, ids), mask in zip(targets, links)], what)
    if act is _write:  # the weights that it has made young must not age while they are frozen
        state.network.set_rates(tx, {})
    reply.layers[:0] = [_same_shape(layer, ids) for layer, ids in listed]
    return reply


Selection = list[tuple[Layer, Ints, Mask | None]]


def _neurons_of(layer: Layer, ids: Ints) -> str:
    if len(ids) == layer.neurons > 1:
        return f"all {count(len(ids), 'neuron')} of {layer}"
    listing = ranges(ids.tolist())
    return f"neuron {listing} of {layer}" if len(ids) == 1 else f"{len(ids):,} neurons ({listing}) of {layer}"


def _same_shape(layer: Layer, ids: Ints) -> LayerChange:
    sizes = (layer.neurons, layer.neurons, layer.inputs, layer.inputs)
    return LayerChange(max(layer.id, ~layer.id), layer.name, ids.tolist() if layer.id >= 0 else [], *sizes)


def _set_rates(state: State, tx: Transaction, change: WeightChange, selection: Selection, what: str) -> Reply:
    network, operation = state.network, change.operation
    changed: dict[int, Rates] = {}
    notes = []
    for layer, ids, links in selection:
        rates = old = network.rates[layer.id]
        if operation == "rate":
            name, place = ("factor", ids) if links is None else ("link_factor", links)
            rates = rates.with_value(name, place, change.factor)
            if old.frozen[ids].any():
                notes.append("Frozen neurons stay frozen, and take this rate when they are unfrozen.")
        elif links is not None:
            rates = rates.with_value("frozen_links", links, operation != "unfreeze")
            if operation == "unfreeze" and (old.frozen | old.frozen_weights)[ids].any():
                notes.append(
                    "Some of these neurons are frozen as a whole, and stay so. Unfreeze them without an input."
                )
        elif operation == "unfreeze":
            for name in ("frozen", "frozen_weights", "frozen_bias"):
                rates = rates.with_value(name, ids, False)
            if old.frozen_links is not None:
                rates = rates.with_value("frozen_links", layer.links(ids, np.arange(layer.inputs)), False)
            if (old.factor[ids] == 0).any():
                notes.append(
                    Note(
                        "Some of these neurons have a rate factor of 0, and still do not learn. See `wlab lr`.",
                        "zero_lr_factor",
                    )
                )
        else:
            if operation == "freeze_bias":
                values.width(layer, "bias")
            name = {"freeze": "frozen", "freeze_bias": "frozen_bias", "freeze_incoming": "frozen_weights"}[operation]
            rates = rates.with_value(name, ids, True)
        if operation in ("rate", "unfreeze") and not layer.weight.requires_grad:
            notes.append(
                f"The weights of {layer} have requires_grad=False, from the model file or the recipe, and do not learn."
            )
        if rates is not old:
            changed[layer.id] = rates
    network.set_rates(tx, changed)
    if change.incoming is None and operation in ("freeze_bias", "freeze_incoming"):
        what = f"the {'bias' if operation == 'freeze_bias' else 'weights'} of {what}"
    if not changed:
        same = {"rate": f"at factor {change.factor:g}", "unfreeze": "unfrozen"}.get(operation, "frozen")
        return Reply(f"Already {same}: {what}. Nothing changed.", changed=False, notes=notes)
    if operation == "rate":
        return Reply(notes=notes).describe("Set", "set", f"the rate factor of {what} to {change.factor:g}.")
    done, verb = ("Unfroze", "unfreeze") if operation == "unfreeze" else ("Froze", "freeze")
    return Reply(notes=notes).describe(done, verb, f"{what}.")


def _write(state: State, tx: Transaction, change: WeightChange, selection: Selection, what: str) -> Reply:
    network, operation = state.network, change.operation
    reply = Reply("")
    touched: list[tuple[Layer, Ints, Mask | None, tuple[Role, ...]]] = []
    start = 0
    for layer, ids, links in selection:
        roles: tuple[Role, ...] = ("weight", "bias") if links is None else ("weight",)
        if operation in _OVERRIDDEN:
            role = _OVERRIDDEN[operation]
            end = start + len(ids) * values.width(layer, role)
            values.override(network, tx, layer, role, ids, change.values[start:end])
            start, roles = end, (role,)
            reply.describe("Wrote", "write", f"the {'weights' if role == 'weight' else 'bias'} of {what}.")
        elif operation == "reinit":
            values.reinitialise(network, tx, layer, ids, derive_seed(change.seed, layer.id))
            ages = np.arange(layer.neurons)
            ages[ids] = NEW
            state.neurons.follow(tx, layer, ages, state.age)
            reply.describe("Reinitialised", "reinitialise", f"{what}.")
        elif links is None:
            values.zero(network, tx, layer, ids)
            reply.describe("Zeroed", "zero", f"{what}.")
            reply.notes = [
                Note(
                    "A zeroed neuron that feeds a ReLU stays dead. `wlab reinit` revives it.",
                    "zeroed_neuron_stays_dead",
                )
            ]
        else:
            values.zero_links(network, tx, layer, links)
            reply.describe("Zeroed", "zero", f"{what}.")
            reply.notes = [
                Note(
                    "A zeroed connection regrows unless it is frozen: `wlab freeze --incoming`.",
                    "zeroed_weights_regrow",
                )
            ]
        if links is None:
            state.neurons.forget_triggers(tx, layer, ids)
        touched.append((layer, ids, links, roles))
    for layer, ids, _ in selection if operation == "reinit" else ():
        for reader, outgoing in values.outgoing_links(network, layer, ids):
            values.zero_links(network, tx, reader, outgoing)
            touched.append((reader, np.flatnonzero(outgoing.any(axis=1)), outgoing, ("weight",)))
            held = network.rates[reader.id].any_frozen(touched[-1][1], outgoing, ("weight",))
            fate = "The frozen ones among them pass nothing on until they are unfrozen" if held else "They will regrow"
            reply.notes.append(f"The weights by which {reader} reads them are now 0. {fate}.")
    for layer, ids, links, roles in touched:
        state.neurons.follow(tx, layer, None, state.age)
        if network.rates[layer.id].any_frozen(ids, links, roles):
            reply.notes.append(f"This changed frozen values in {layer}. They stay frozen, at their new values.")
        for other in network.layers if "weight" in roles else ():
            if other is not layer and not other.unsupported and other.weight is layer.weight:
                state.neurons.follow(tx, other, None, state.age)
                reply.notes.append(f"The weights of {other} are tied to those of {layer}, and changed with them.")
    reply.notes = list(dict.fromkeys(reply.notes))
    return reply
