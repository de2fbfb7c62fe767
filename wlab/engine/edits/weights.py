"""Weight operations: checks a request, resolves it to neuron ids and values, and hands it to the operation's code."""

import numpy as np

from wlab import where
from wlab.engine.edits import freeze, shapes, weight_values
from wlab.engine.edits.reply import Reply
from wlab.engine.edits.requests import Target, WeightEdit
from wlab.engine.edits.weight_change import Selection, WeightChange
from wlab.engine.training.optimizers import keep_ftrl_weights
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.operations import Operation
from wlab.parsing import parse_share_or_count
from wlab.surgery import values
from wlab.surgery.layers import Ints, Layer, Role
from wlab.surgery.owners import Owner, select
from wlab.surgery.reshaping import plan
from wlab.surgery.rng import derive_seed
from wlab.surgery.rollback.transaction import Transaction
from wlab.surgery.sharding.network import RESHAPING
from wlab.surgery.shrinking.groups import Grouping
from wlab.text import count, suggest

# The function of each weight operation in wlab.operations.
IMPLEMENTATIONS = freeze.IMPLEMENTATIONS | weight_values.IMPLEMENTATIONS | shapes.IMPLEMENTATIONS
MAX_GROWTH = 65_536
MAX_FACTOR = 1e6
_FOR_WHOLE_BLOCKS = ("freeze", "unfreeze", "rate")
_OVERRIDDEN: dict[str, Role] = {"override_weights": "weight", "override_biases": "bias"}
_STATISTIC_ALIASES = {
    "neuron_id": "id",
    "neuron_age": "age",
    "train_trigger_rate": "trigger_rate",
    "learning_rate": "lr",
}


def resolve(state: State, edit: WeightEdit) -> WeightChange:
    """Check the whole request before anything changes."""
    network, operation = state.network, edit.operation
    _check_arguments(edit)
    _require_same_shapes_if_sharded(state, edit.row)
    change = WeightChange(operation, [], [], incoming=edit.incoming, values=list(edit.values), count=edit.count)
    selected: dict[Layer, list[int]] = {}
    mentions: list[tuple[Layer, int]] = []  # in the order of the request, with any repeats
    chosen, change.others = _expanded(state, edit)
    for target, layer in chosen:
        layer.parts()  # refuses a layer that wlab cannot edit
        if edit.heads is not None:
            ids = network.head_neurons(layer, edit.heads).tolist()
            change.heads = sorted(set(edit.heads))
            if layer.kind == "attention" and operation != "prune":
                layer = network.by_id[~layer.id]
        elif edit.where is not None:
            ids = where.select(state.neurons.columns(layer, state.age), edit.where).tolist()
        elif edit.weakest is not None:
            ids = _weakest(state, layer, edit.weakest)
        elif target.neurons is None and operation == "prune":
            raise Refused(
                f"Say which neurons to remove from {layer}: a layer cannot be removed whole.", code="missing_argument"
            )
        else:
            ids = network.neuron_ids(layer, target.neurons).tolist()
        selected.setdefault(layer, []).extend(ids)
        mentions += [(layer, i) for i in (ids if target.neurons is None else target.neurons)]
    if operation in _OVERRIDDEN:
        change.values = _grouped_by_layer(edit, mentions)
    elif not edit.row.changes_shapes and edit.incoming is None:
        for layer, ids in list(selected.items()):
            if layer.kind == "attention" and len(set(ids)) == layer.neurons:  # the whole module, so its heads too
                selected[network.by_id[~layer.id]] = ids
    for layer, ids in selected.items():
        change.layers.append(layer.id)
        change.neurons.append(list(dict.fromkeys(ids)))
    if edit.incoming is not None:
        change.features = [_features(state, layer, edit.incoming, edit.incoming_layer).tolist() for layer in selected]
    if edit.factor is not None:
        change.factor = edit.factor
    if not edit.row.selectors:
        if len(selected) > 1 and len(edit.targets) > 1:
            raise Refused(f"Cannot {operation} several layers at once. Name one layer.", code="conflicting_options")
        change.statistic = edit.statistic
    if operation == "sort":
        change.neurons = [_sorted(state, layer, edit.statistic) for layer in selected]
    if operation == "grow":
        change.neurons = [[] for _ in selected]
    if operation in ("grow", "reinit"):
        change.seed = derive_seed(state.seed, "edit", state.step, state.draws)
    return change


def _expanded(state: State, edit: WeightEdit) -> tuple[list[tuple[Target, Layer]], list[str]]:
    """Each layer that the request's targets stand for, and the norms and parameters that are edited with them."""
    network, chosen, others = state.network, list[tuple[Target, Layer]](), list[Owner]()
    for target in edit.targets:
        layers, inside = select(network, target.layer)
        if edit.heads is not None:
            layers = [layer for layer in layers if network.graph.heads_of(layer) is not None] or layers
        is_whole = target.neurons is None and (edit.where, edit.heads, edit.incoming) == (None, None, None)
        if is_whole and edit.operation in _FOR_WHOLE_BLOCKS:
            others += inside
        elif not layers:
            raise Refused(
                f"{target.layer!r} has no neurons. It can only be frozen, unfrozen or given a learning rate factor.",
                code="no_such_layer",
            )
        if is_whole and edit.operation == "rate":
            layers = _without_repeated_weights(layers)
        chosen += [(target, layer) for layer in layers]
    if edit.operation == "rate":  # a parameter that is tied to one of the layers would get the factor twice
        scaled = {parameter for _, layer in chosen for parameter in layer.module.parameters()}
        others = [owner for owner in others if not scaled.issuperset(owner.parameters)]
    for owner in others:
        if state.sharded or any(not parameter.ndim for parameter in owner.parameters):
            why = "is in no layer of a sharded model" if state.sharded else "is a single number"
            raise Refused(
                f"wlab cannot freeze {owner.name} or scale its learning rate, because it {why}. "
                "Give the ids of the layers in the block instead.",
                code="unsupported_layer",
            )
    return chosen, [owner.name for owner in others]


def _without_repeated_weights(layers: list[Layer]) -> list[Layer]:
    """A factor that is given to both of two tied layers would apply to their weight twice."""
    kept: dict[object, Layer] = {}
    for layer in layers:
        key = layer if layer.unsupported else layer.weight
        if key not in kept or len(layer.parts()) > len(kept[key].parts()):
            kept[key] = layer
    return list(kept.values())


def _require_same_shapes_if_sharded(state: State, row: Operation) -> None:
    if row.changes_shapes and state.sharded:
        raise Refused(f"This run does not offer `{row.command}`: {RESHAPING}.", code="unsupported_by_run")


def _check_arguments(edit: WeightEdit) -> None:
    operation = edit.operation
    if not edit.targets:
        raise Refused("The request names no layer and no neurons.", code="missing_argument")
    if edit.incoming is not None and not edit.row.accepts("incoming"):
        raise Refused(
            f"The operation {operation} does not take an incoming neuron. One can be given only to freeze incoming "
            "weights, to unfreeze, to zero, or to set a learning rate factor.",
            code="conflicting_options",
        )
    if not edit.row.selectors and (edit.where is not None or any(t.neurons is not None for t in edit.targets)):
        raise Refused(f"To {operation}, name a layer and no neurons.", code="conflicting_options")
    if edit.heads is not None and not edit.row.accepts("heads"):
        raise Refused(
            f"The operation {operation} does not take attention heads. They can be frozen, unfrozen, zeroed, "
            "reinitialised, pruned or given a learning rate factor.",
            code="conflicting_options",
        )
    if edit.weakest is not None and not edit.row.accepts("weakest"):
        raise Refused(
            f"The operation {operation} does not take --weakest. Only a prune does.", code="conflicting_options"
        )
    if operation == "grow" and not 1 <= edit.count <= MAX_GROWTH:
        raise Refused(f"Cannot add {edit.count} neurons. Give a count from 1 to {MAX_GROWTH:,}.", code="invalid_value")
    if operation == "rate" and (edit.factor is None or not 0 <= edit.factor <= MAX_FACTOR):
        given = "none" if edit.factor is None else f"{edit.factor:g}"
        raise Refused(
            f"A learning rate factor must be from 0 to {MAX_FACTOR:,.0f} (1 is normal), but got {given}.",
            code="invalid_value",
        )


def _grouped_by_layer(edit: WeightEdit, mentions: list[tuple[Layer, int]]) -> list[float]:
    """Reorder the request's values, which follow the order of its neurons, so that each layer's are together."""
    if len(set(mentions)) < len(mentions):
        raise Refused(
            "A neuron is listed twice, so it is unclear which values it gets. List each once.", code="invalid_value"
        )
    widths = {layer: values.width(layer, _OVERRIDDEN[edit.operation]) for layer in dict(mentions)}
    if len(edit.values) != (needed := sum(widths[layer] for layer, _ in mentions)):
        each = " and ".join(f"{width:,} for each neuron of {layer}" for layer, width in widths.items())
        given = f"{count(len(edit.values), 'value')} for {count(len(mentions), 'neuron')}"
        raise Refused(f"Got {given}, but {needed:,} are needed: {each or 'none'}.", code="wrong_value_count")
    if len(widths) == 1:
        _require_rows_of_neurons(edit, next(iter(widths)), len(mentions))
    grouped: dict[Layer, list[float]] = {layer: [] for layer in widths}
    start = 0
    for layer, _ in mentions:
        grouped[layer] += edit.values[start : start + widths[layer]]
        start += widths[layer]
    return [value for block in grouped.values() for value in block]


def _require_rows_of_neurons(edit: WeightEdit, layer: Layer, neurons: int) -> None:
    """An array with another layout has the right number of values, which would all land in the wrong places."""
    parts = [part for part in layer.parts() if part.role == _OVERRIDDEN[edit.operation]]
    flat = [neurons, sum(part.width for part in parts)]
    layouts = [[neurons, *parts[0].row_shape], flat] if len(parts) == 1 else [flat]
    given, *allowed = ([size for size in shape if size != 1] for shape in (edit.shape, *layouts))
    if len(given) > 1 and given not in allowed:
        shape, wanted = ("x".join(map(str, each)) for each in (edit.shape, layouts[0]))
        way_out = "Transpose it" if given[::-1] in allowed else "Move its axes into that order"
        raise Refused(
            f"The array has the shape {shape}, but {count(neurons, 'neuron')} of {layer} need {wanted}, with a row for "
            f"each neuron. {way_out}.",
            code="wrong_value_count",
        )


def _weakest(state: State, layer: Layer, amount: str) -> list[int]:
    """Neurons that can only go together count together, and frozen ones stay."""
    wanted = parse_share_or_count(amount, "--weakest")
    wanted = max(1, round(wanted * layer.neurons)) if isinstance(wanted, float) else wanted
    importance, grouping = state.neurons.importance(layer), Grouping(state.network, [])
    groups = [group for group in grouping.groups if layer in group.neurons]
    members = [ids for group in groups for ids in group.neurons[layer][group.removable]]
    if not members:
        why = plan.why_fixed(state.network.graph, layer) or "they are frozen, or coupled to neurons that are"
        raise Refused(f"Cannot remove neurons from {layer}: {why}.", code="cannot_reshape")
    if not (members := [ids for ids in members if not np.isnan(importance[ids]).all()]):
        raise Refused(f"The importance has not been measured for {layer}. Take a step first.", code="not_enough_data")
    chosen: list[int] = []
    for ids in sorted(members, key=lambda ids: np.nanmean(importance[ids])):
        if chosen and 2 * (wanted - len(chosen)) <= len(ids):
            break
        chosen += ids.tolist()
    return sorted(chosen)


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
    order = plan.descending_order(state.network, layer, statistic)
    if np.isnan(statistic).all():
        raise Refused(
            f"{key} has not been measured for {layer}. Take a step or evaluate first.", code="not_enough_data"
        )
    return [int(i) for i in order]


def apply(state: State, tx: Transaction, change: WeightChange) -> Reply:
    if state.sharded:
        _require_same_shapes_if_sharded(state, change.row)
        return state.sharded.ranks.change(tx, _apply, change)
    return _apply(state, tx, change)


def _apply(state: State, tx: Transaction, change: WeightChange) -> Reply:
    if state.sharded:
        state.sharded.before_edit()
    selection = Selection.of(state.network, change)
    if change.operation != "grow" and not change.others and not any(len(part.neurons) for part in selection.layers):
        of = selection.layers[0].layer if len(selection.layers) == 1 else "these layers"
        return Reply(f"No neuron of {of} is selected, so nothing changed.", changed=False)
    if change.seed:
        tx.set_attribute(state, "draws", state.draws + 1)
    with state.network.with_copies() as followers:
        reply = IMPLEMENTATIONS[change.operation](state, tx, change, selection)
    if not change.row.changes_shapes:  # otherwise the reply lists every layer that the new shape has reached
        reply.layers = selection.layer_changes()
    if reply.changed:
        reply.notes += followers.notes() + keep_ftrl_weights(state.optimizer, tx)
    return reply
