"""The twelve weight operations: from a request to its resolved form, and from that to the model."""

from dataclasses import dataclass, field

import numpy as np

from wlab import where
from wlab.engine.commands import LayerChange, Operation, Reply, WeightEdit
from wlab.engine.state import State
from wlab.errors import Refused
from wlab.surgery import plan, values
from wlab.surgery.isolation import derive_seed
from wlab.surgery.layers import Ints, Layer, Mask, Role
from wlab.surgery.rates import NEW, Rates
from wlab.surgery.reshape import reshape
from wlab.surgery.transaction import Transaction
from wlab.text import count, ranges, suggest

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
    layers: list[int]
    neurons: list[list[int]]  # for each of `layers`; for a sort, the old ids in their new order
    features: list[list[int]] | None = None  # for each of `layers`, the input features of the incoming neuron
    incoming: int | None = None
    values: list[float] = field(default_factory=list)
    factor: float = 1.0
    statistic: str = ""
    count: int = 0
    seed: int = 0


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
        if edit.where is not None:
            ids = where.select(state.neurons.columns(layer, state.age), edit.where).tolist()
        elif target.neurons is None and operation == "prune":
            raise Refused(f"Say which neurons to remove from {layer}: a layer cannot be removed whole.")
        else:
            ids = network.neuron_ids(layer, target.neurons).tolist()
        listed.setdefault(layer, []).extend(ids)
        mentions += [(layer, i) for i in (ids if target.neurons is None else target.neurons)]
    if operation in _OVERRIDDEN:
        change.values = _grouped_by_layer(edit, mentions)
    for layer, ids in listed.items():
        change.layers.append(layer.id)
        change.neurons.append(list(dict.fromkeys(ids)))
    if edit.incoming is not None:
        change.features = [_features(state, layer, edit.incoming, edit.incoming_layer).tolist() for layer in listed]
    if edit.factor is not None:
        change.factor = edit.factor
    if operation in ("grow", "sort"):
        if len(listed) > 1:
            raise Refused(f"Can {operation} only one layer at a time.")
        (layer,) = listed
        change.statistic = edit.statistic
        change.neurons = [_sorted(state, layer, edit.statistic) if operation == "sort" else []]
    if operation in ("grow", "reinit"):
        change.seed = derive_seed(state.seed, "edit", state.step, state.draws)
    return change


def _check_arguments(edit: WeightEdit) -> None:
    operation = edit.operation
    if not edit.targets:
        raise Refused("The request names no layer and no neurons.")
    if edit.incoming is not None and operation not in _WITH_INCOMING:
        raise Refused(
            f"An incoming neuron goes only with freezing inputs, unfreezing, zeroing and rates, not {operation}."
        )
    if operation in ("grow", "sort") and (edit.where is not None or any(t.neurons is not None for t in edit.targets)):
        raise Refused(f"To {operation}, name a layer and no neurons.")
    if operation == "grow" and not 1 <= edit.count <= MAX_GROWTH:
        raise Refused(f"Cannot add {edit.count} neurons. Give a count from 1 to {MAX_GROWTH:,}.")
    if operation == "rate" and (edit.factor is None or not 0 <= edit.factor <= MAX_FACTOR):
        given = "none was given" if edit.factor is None else f"not {edit.factor:g}"
        raise Refused(f"A rate factor is a number from 0 to {MAX_FACTOR:,.0f} (1 is normal), {given}.")


def _grouped_by_layer(edit: WeightEdit, mentions: list[tuple[Layer, int]]) -> list[float]:
    """The values, which come in the order that the neurons were listed in, brought into the order of the layers."""
    if len(set(mentions)) < len(mentions):
        raise Refused("A neuron is listed twice, so it is unclear which values it gets. List each once.")
    widths = {layer: values.width(layer, _OVERRIDDEN[edit.operation]) for layer in dict(mentions)}
    if len(edit.values) != (needed := sum(widths[layer] for layer, _ in mentions)):
        each = " and ".join(f"{width:,} for each neuron of {layer}" for layer, width in widths.items())
        given = f"{count(len(edit.values), 'value')} for {count(len(mentions), 'neuron')}"
        raise Refused(f"Got {given}, but {needed:,} are needed: {each or 'none'}.")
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
            raise Refused(f"Cannot use that incoming neuron: {layer} does not read {source}.")
        source = None
    return network.input_features(layer, incoming, source)


def _sorted(state: State, layer: Layer, name: str) -> list[int]:
    columns = state.neurons.columns(layer, state.age)
    key = name.strip().lower().replace("-", "_")
    key = _STATISTIC_ALIASES.get(key, key)
    if key not in columns:
        raise Refused(f"There is no statistic {name!r} to sort by. {suggest(key, columns)}")
    statistic = columns[key].astype(np.float64)
    order = plan.falling_order(state.network, layer, statistic)
    if np.isnan(statistic).all():
        raise Refused(f"{key} has not been measured for {layer}. Take a step or evaluate first.")
    return [int(i) for i in order]


def apply(state: State, tx: Transaction, change: WeightChange) -> Reply:
    targets = [
        (state.network.layers[i], np.array(ids, dtype=np.int64)) for i, ids in zip(change.layers, change.neurons)
    ]
    if change.operation != "grow" and not any(len(ids) for _, ids in targets):
        return Reply(f"No neuron of {targets[0][0]} is selected, so nothing changed.", changed=False)
    if change.seed:
        tx.set_attribute(state, "draws", state.draws + 1)
    if change.operation in RESHAPING:
        return _reshape(state, tx, change, targets)
    links = [
        None if change.features is None else layer.links(ids, np.array(change.features[i]))
        for i, (layer, ids) in enumerate(targets)
    ]
    what = " and ".join(_neurons_of(layer, ids) for layer, ids in targets)
    if change.incoming is not None:
        what = f"the weights from incoming neuron {change.incoming} to {what}"
    act = _write if change.operation in DESTROYING else _set_rates
    reply = act(state, tx, change, [(layer, ids, mask) for (layer, ids), mask in zip(targets, links)], what)
    reply.layers[:0] = [_same_shape(layer, ids) for layer, ids in targets]
    return reply


Selection = list[tuple[Layer, Ints, Mask | None]]


def _neurons_of(layer: Layer, ids: Ints) -> str:
    if len(ids) == layer.neurons > 1:
        return f"all {count(len(ids), 'neuron')} of {layer}"
    listing = ranges(ids.tolist())
    return f"neuron {listing} of {layer}" if len(ids) == 1 else f"{len(ids):,} neurons ({listing}) of {layer}"


def _same_shape(layer: Layer, ids: Ints) -> LayerChange:
    return LayerChange(layer.id, layer.name, ids.tolist(), layer.neurons, layer.neurons, layer.inputs, layer.inputs)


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
                notes.append("Some of these neurons have a rate factor of 0, and still do not learn. See `wlab lr`.")
        else:
            if operation == "freeze_bias":
                values.width(layer, "bias")
            name = {"freeze": "frozen", "freeze_bias": "frozen_bias", "freeze_incoming": "frozen_weights"}[operation]
            rates = rates.with_value(name, ids, True)
        if operation in ("rate", "unfreeze") and not layer.weight.requires_grad:
            notes.append(f"The weights of {layer} have requires_grad=False in the model file, and do not learn.")
        if rates is not old:
            changed[layer.id] = rates
    network.set_rates(tx, changed)
    if change.incoming is None and operation in ("freeze_bias", "freeze_incoming"):
        what = f"the {'bias' if operation == 'freeze_bias' else 'weights'} of {what}"
    if operation == "rate":
        done, same = f"Set the rate factor of {what} to {change.factor:g}.", f"at factor {change.factor:g}"
    else:
        done, same = (f"Unfroze {what}.", "unfrozen") if operation == "unfreeze" else (f"Froze {what}.", "frozen")
    return Reply(done if changed else f"Already {same}: {what}. Nothing changed.", bool(changed), notes)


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
            values.override(tx, layer, role, ids, change.values[start:end])
            start, roles, reply.message = (
                end,
                (role,),
                f"Wrote the {'weights' if role == 'weight' else 'bias'} of {what}.",
            )
        elif operation == "reinit":
            values.reinitialise(network, tx, layer, ids, derive_seed(change.seed, layer.id))
            ages = np.arange(layer.neurons)
            ages[ids] = NEW
            state.neurons.follow(tx, layer, ages, state.age)
            reply.message = f"Reinitialised {what}."
        elif links is None:
            values.zero(network, tx, layer, ids)
            reply.message = f"Zeroed {what}."
            reply.notes = ["A zeroed neuron that feeds a ReLU stays dead. `wlab reinit` revives it."]
        else:
            values.zero_links(network, tx, layer, links)
            reply.message = f"Zeroed {what}."
            reply.notes = ["A zeroed connection regrows unless it is frozen: `wlab freeze --incoming`."]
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
    return reply


def _reshape(state: State, tx: Transaction, change: WeightChange, targets: list[tuple[Layer, Ints]]) -> Reply:
    network, (layer, ids) = state.network, targets[0]
    parameters = network.count_parameters()
    if change.operation == "prune":
        message = f"Removed {' and '.join(_neurons_of(*target) for target in targets)}."
        edit = plan.removal(network, targets)
    elif change.operation == "grow":
        edit = plan.growth(network, layer, change.count)
    elif (ids == np.arange(len(ids))).all():
        return Reply(f"Already in order of falling {change.statistic}: {layer}. Nothing changed.", changed=False)
    else:
        message = f"Sorted {layer} by falling {change.statistic}."
        edit = plan.permutation(network, layer, ids)
    result = reshape(network, tx, edit, change.seed)

    reply, asked = Reply(""), dict(targets)
    for move in sorted(result.layers, key=lambda move: move.layer not in asked):
        other, origins = move.layer, np.arange(move.neurons_before) if move.neurons is None else move.neurons
        state.neurons.follow(tx, other, move.neurons, state.age)
        state.neurons.move_keys(tx, other, origins)
        changed = {
            "prune": np.setdiff1d(np.arange(move.neurons_before), origins),
            "grow": np.flatnonzero(origins == NEW),
            "sort": origins[: 0 if move.neurons is None else None],
        }[change.operation]
        sizes = (move.neurons_before, other.neurons, move.inputs_before, other.inputs)
        reply.layers.append(LayerChange(other.id, other.name, changed.tolist(), *sizes))
        if move.neurons is not None and other not in asked:
            reply.notes.append(f"The neurons of {other} are coupled to these, and changed with them.")
        still = not other.weight.requires_grad or network.rates[other.id].frozen.all()
        if change.operation == "grow" and move.columns is not None and still:
            reply.notes.append(f"The new neurons cannot learn while {other}, which reads them, is frozen.")
        if other is layer and change.operation == "grow":
            message = f"Added {count(len(changed), 'neuron')} ({ranges(changed.tolist())}) to {layer}."
        if other in asked and change.operation != "sort" and len(changed) > (change.count or len(asked[other])):
            reply.notes.append(
                f"The neurons of {other} come in groups, so {len(changed)} changed: {ranges(changed.tolist())}."
            )
    if change.operation == "sort" and len(edit.units) < layer.neurons:
        reply.notes.append("These neurons move in groups, so the groups were sorted by their mean.")
    if result.drift is not None:
        reply.notes.append(
            f"A norm spans these neurons, so the outputs changed: by up to {result.drift:.3g} on an example batch."
        )
    reply.message = message
    reply.values = {"parameters_before": parameters, "parameters": network.count_parameters()}
    return reply
