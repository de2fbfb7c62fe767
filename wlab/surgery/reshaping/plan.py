"""Plans a removal, growth or reordering of neurons, as a list of old indices for each tensor axis that it touches."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from wlab.errors import Refused
from wlab.surgery.freezing import Floats
from wlab.surgery.layers import Ints, Layer, Mask
from wlab.surgery.network import Network
from wlab.surgery.tracing.graph import Coupling, Graph, Slot, scrambled
from wlab.surgery.tracing.tracer import OUTPUT


@dataclass
class Move:
    """What a plan does to one slot."""

    slot: Slot
    index: Ints  # for each new position, the old one that it is taken from
    copy: Ints  # for each new position: 0 if it existed before, or k if it belongs to the k-th new unit


@dataclass
class Plan:
    """One way to carry out an edit. An edit may have several plans, and the first that passes verification is used."""

    moves: dict[int, Move] = field(default_factory=dict)  # by the slot's start
    removes: bool = False
    guess: bool = False  # if it fails, another plan's failure is the one to report
    square: bool = False  # it keeps attention as wide as its input
    problem: str | None = None  # why it cannot even be tried

    def add(self, slot: Slot, index: Ints, copy: Ints | None = None) -> None:
        self.moves[slot.start] = Move(slot, index, np.zeros_like(index) if copy is None else copy)

    def of(self, slot: Slot | None) -> Move | None:
        return self.moves.get(slot.start) if slot else None

    def survivors(self, graph: Graph) -> Ints:
        """For each label, how many indices it becomes."""
        survivors = np.ones(len(graph.unit), dtype=np.int64)
        for move in self.moves.values():
            survivors[move.slot.labels] = np.bincount(move.index, minlength=move.slot.size)
        return survivors

    def digest(self) -> object:
        return self.problem or [(start, move.index.tobytes()) for start, move in self.moves.items()]


def why_fixed(graph: Graph, layer: Layer) -> str | None:
    """Why none of a layer's neurons can be removed or copied, or None if some can."""
    slot = graph.neuron_slot(layer)
    if slot is None:
        return layer.unsupported or "its weight is not a floating-point parameter"
    if not graph.ran(layer):
        return "the layer is not called in the forward pass, so what reads it is unknown"
    if graph.pinned(slot.labels, Coupling.IN_STEP).all():
        return graph.pin_reason(slot.labels, Coupling.IN_STEP)
    return None


def _refusal(verb: str, layer: Layer, reason: str | None) -> str:
    if reason == OUTPUT:
        way_out = "Edit a hidden layer instead"
    else:
        way_out = "You can still freeze its neurons, scale their learning rate or change their values"
    return f"Cannot {verb} {layer}: {reason}. {way_out}."


def _labels(network: Network, layer: Layer, neurons: Ints, verb: str) -> Ints:
    """The labels of these neurons. Refuses if the trace does not show everything that may read them."""
    graph = network.graph
    slot = graph.neuron_slot(layer)
    if slot is None or not graph.ran(layer):
        raise Refused(_refusal(verb, layer, why_fixed(graph, layer)), code="cannot_reshape")
    labels = slot.labels[neurons]
    if graph.pinned(labels, None).all():  # the caller refuses, with a better reason
        return labels
    # The widths at which these neurons are read: their own, and after any flatten or concatenation.
    involved = np.isin(graph.unit, graph.unit[labels])
    widths = {len(read.labels) for read in graph.reads.values() if involved[read.labels].any()}
    for other in network.layers:
        if other.kind != "embedding" and other.inputs in widths | {layer.neurons} and not graph.ran(other):
            raise Refused(
                f"Cannot {verb} {layer}: {other} has inputs that would fit, but was not called in the traced "
                "forward pass, so wlab cannot tell whether it reads this layer. Delete it if it is unused.",
                code="cannot_reshape",
            )
    return labels


def _pin_problem(graph: Graph, layer: Layer, labels: Ints, coupling: Coupling, verb: str) -> str | None:
    if not (reason := graph.pin_reason(labels, coupling)):
        return None
    if not graph.pinned(labels, Coupling.TOGETHER).any():
        reason = f"its neurons are coupled to others by {graph.why_grouped(labels)}, and those cannot change: {reason}"
    return _refusal(verb, layer, reason)


def _distinct(plans: list[Plan]) -> list[Plan]:
    found: list[Plan] = []
    for plan in plans:
        if duplicate := next((other for other in found if other.digest() == plan.digest()), None):
            duplicate.guess &= plan.guess
        else:
            found.append(plan)
    return found


def removal(network: Network, targets: list[tuple[Layer, Ints]]) -> list[Plan]:
    """Plans for removing these neurons, smallest first.

    The first removes only their own units. The second also removes what keeps the pieces of a split equal. The third
    also keeps attention as wide as its input.
    """
    graph = network.graph
    verb = "remove neurons from"
    chosen = [(layer, _labels(network, layer, neurons, verb)) for layer, neurons in targets if len(neurons)]
    labels = np.concatenate([labels for _, labels in chosen])
    plans = []
    for coupling in (Coupling.TOGETHER, Coupling.IN_STEP, Coupling.SQUARE):
        plan = Plan(removes=True, guess=coupling != Coupling.IN_STEP, square=coupling == Coupling.SQUARE)
        plans.append(plan)
        problems = (_pin_problem(graph, layer, own, coupling, verb) for layer, own in chosen)
        plan.problem = next((problem for problem in problems if problem), None)
        if plan.problem:
            continue
        removed = np.isin(graph.classes[coupling], graph.classes[coupling][labels])
        for slot in graph.slots:
            gone = removed[slot.start : slot.start + slot.size]
            if gone.all():
                plan.problem = f"That would leave {slot.name} with no neurons at all. Keep at least one."
                if all(len(own) < layer.neurons for layer, own in chosen) and (why := graph.why_grouped(labels)):
                    plan.problem = (
                        f"That would leave {slot.name} with no neurons at all. The other neurons would be removed "
                        f"too, because of {why}."
                    )
                break
            if gone.any():
                plan.add(slot, np.flatnonzero(~gone))
    return _distinct(plans)


def growth(network: Network, layer: Layer, wanted: int) -> list[Plan]:
    """Plans for appending copies of the layer's last unit, enough of them to add at least `wanted` neurons."""
    graph = network.graph
    verb = "add neurons to"
    plans: list[Plan] = []
    labels = _labels(network, layer, np.array([layer.neurons - 1]), verb)
    own = graph.neuron_slot(layer)
    assert own
    for coupling in (Coupling.IN_STEP, Coupling.SQUARE):
        copied = graph.classes[coupling] == graph.classes[coupling][labels[0]]
        copies = -(-wanted // int(copied[own.labels].sum()))  # rounded up
        for cuts in ({}, _cuts(network, copied)):
            plan = Plan(guess=bool(plans), square=coupling == Coupling.SQUARE)
            plans.append(plan)
            plan.problem = _pin_problem(graph, layer, labels, coupling, verb)
            if plan.problem:
                continue
            for slot in graph.slots:
                if (positions := np.flatnonzero(copied[slot.start : slot.start + slot.size])).size:
                    ends = (np.diff(positions) > 1) | np.isin(positions[1:], cuts.get(slot.size, []))
                    plan.add(slot, *_with_copies(slot.size, np.split(positions, np.flatnonzero(ends) + 1), copies))
    return _distinct(plans)


def _cuts(network: Network, copied: Mask) -> dict[int, list[int]]:
    """The positions where the pieces of a split begin, by the length of the axis.

    Without them, the queries, keys and values of a single head would look like one run of indices.
    """
    graph = network.graph
    cuts = defaultdict(list)
    for label in graph.cuts:
        if copied[label]:
            slot = graph.slot_of(label)
            cuts[slot.size].append(label - slot.start)
    for layer in network.by_id.values():
        if layer.kind in ("recurrent", "heads") and (own := graph.neuron_slot(layer)) and copied[own.start]:
            for pieces in (2, 3, 4):  # directions, or gates
                cuts[pieces * layer.neurons] += range(0, pieces * layer.neurons, layer.neurons)
    return cuts


def _with_copies(size: int, runs: list[Ints], copies: int) -> tuple[Ints, Ints]:
    """A Move's `index` and `copy`, with each run of consecutive indices followed by its copies.

    After a flatten, for example, a run is all the columns of one channel.
    """
    after = np.concatenate([np.full(copies * len(run), run[-1] + 1) for run in runs])
    source = np.concatenate([np.tile(run, copies) for run in runs])
    number = np.concatenate([np.repeat(np.arange(1, copies + 1), len(run)) for run in runs])
    old = np.arange(size, dtype=np.int64)
    return np.insert(old, after, source), np.insert(np.zeros_like(old), after, number)


def swap_groups(network: Network, layer: Layer) -> Ints:
    """A number for each neuron, such that only neurons with the same number can swap places.

    Two units can swap places if they lie in the same tensors and have the same marks.
    """
    graph = network.graph
    labels = _labels(network, layer, network.neuron_ids(layer, None), "sort")
    pinned = graph.pinned(labels, None)
    if pinned.all():
        raise Refused(_refusal("sort", layer, graph.pin_reason(labels, None)), code="cannot_reshape")
    units, digests = graph.unit[labels], graph.digests(graph.unit)
    found: Ints = np.unique(np.where(pinned, scrambled(units), digests[units]), return_inverse=True)[1]
    if found.max() + 1 == len(np.unique(units)) and layer.neurons > 1:
        why = graph.why_grouped(labels) or next((m.reason for m in graph.marks if np.isin(m.labels, labels).any()), "")
        raise Refused(
            _refusal(
                "sort", layer, f"no two of its neurons can swap places, because of {why or 'the layers that read them'}"
            ),
            code="cannot_reshape",
        )
    return found


def descending_order(network: Network, layer: Layer, statistic: Floats) -> Ints:
    """The order that sorts the neurons of each kind by descending statistic.

    Neurons without a value come last. The neurons of one unit move together, by their mean.
    """
    kind = swap_groups(network, layer)
    slot = network.graph.neuron_slot(layer)
    assert slot
    units = network.graph.units(slot)
    _, first, unit = np.unique(units, return_index=True, return_inverse=True)
    means = np.bincount(unit, weights=statistic) / np.bincount(unit)
    places = np.lexsort((first, kind[first]))
    arrivals = np.lexsort((first, -means, kind[first]))
    return _exchange(units, units[first[places]], units[first[arrivals]])


def permutation(network: Network, layer: Layer, order: Ints) -> list[Plan]:
    """The plan that moves the neuron at `order[i]` to position `i`."""
    graph = network.graph
    kind = swap_groups(network, layer)
    slot = graph.neuron_slot(layer)
    assert slot
    if not np.array_equal(kind, kind[order]):
        raise Refused(
            f"Cannot sort {layer}: its neurons are coupled to different layers, so they cannot swap places.",
            code="cannot_reshape",
        )
    units = graph.units(slot)
    plan = Plan()
    places, first = np.unique(units, return_index=True)
    involved = np.isin(graph.unit, units[order != np.arange(len(order))])
    for slot in graph.slots:
        if involved[slot.start : slot.start + slot.size].any():
            plan.add(slot, _exchange(graph.units(slot), places, units[order[first]]))
    return [plan]


def _exchange(units: Ints, places: Ints, arrivals: Ints) -> Ints:
    """The index along one axis that moves each unit in `arrivals` to where its counterpart in `places` is."""
    by_unit = np.argsort(units, kind="stable")
    to, start = (np.searchsorted(units[by_unit], u, "left") for u in (places, arrivals))
    sizes = np.searchsorted(units[by_unit], arrivals, "right") - start
    within = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    index = np.arange(len(units), dtype=np.int64)
    index[by_unit[np.repeat(to, sizes) + within]] = by_unit[np.repeat(start, sizes) + within]
    return index
