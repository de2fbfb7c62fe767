"""Works out a removal, a growth or a reordering: one list of old indices for each axis that it touches."""

from dataclasses import dataclass, field

import numpy as np

from wlab.errors import Refused
from wlab.surgery.graph import Graph, Slot
from wlab.surgery.layers import Ints, Layer
from wlab.surgery.network import Network
from wlab.surgery.rates import Floats
from wlab.surgery.trace import OUTPUT


@dataclass
class Move:
    slot: Slot
    index: Ints  # for each new position, the old one that it is taken from
    copy: Ints  # 0 for what was there; k for the k-th new unit


@dataclass
class Plan:
    units: Ints
    moves: dict[int, Move] = field(default_factory=dict)  # by the slot's start
    removes: bool = False
    renormalises: bool = False  # it grows an axis that a mean or a variance is taken over

    def add(self, slot: Slot, index: Ints, copy: Ints | None = None) -> None:
        self.moves[slot.start] = Move(slot, index, np.zeros_like(index) if copy is None else copy)

    def of(self, slot: Slot | None) -> Move | None:
        return self.moves.get(slot.start) if slot else None


def why_fixed(graph: Graph, layer: Layer, neurons: Ints | None = None) -> str | None:
    """Why these neurons cannot be removed, copied or moved. With None: why none of the layer's can."""
    if layer.kind in ("attention", "recurrent"):
        return f"wlab cannot change the shape of {layer.kind} layers"
    slot = graph.neuron_slot(layer)
    if slot is None:
        return layer.unsupported or "its weight is not a floating-point parameter"
    if layer.id not in graph.ran:
        return "the layer is not called in the forward pass, so what reads it is unknown"
    units = graph.units(slot)
    if neurons is None:
        return graph.pin_reason(units) if graph.pinned(units).all() else None
    return graph.pin_reason(units[neurons])


def _units(network: Network, layer: Layer, neurons: Ints, verb: str) -> Ints:
    graph = network.graph
    if reason := why_fixed(graph, layer, neurons):
        way_out = "Edit a hidden layer instead" if reason == OUTPUT else "The other operations still work on it"
        raise Refused(f"Cannot {verb} {layer}: {reason}. {way_out}.")
    slot = graph.neuron_slot(layer)
    assert slot
    units = graph.units(slot)[neurons]
    # The widths at which these neurons are read: their own, and after any flatten or concatenation.
    widths = {len(read.labels) for read in graph.reads.values() if np.isin(graph.unit[read.labels], units).any()}
    for other in network.layers:
        if other.id not in graph.ran and other.inputs in widths | {layer.neurons} and graph.read_by(other) is None:
            raise Refused(
                f"Cannot {verb} {layer}: {other} has inputs that would fit, but was not called in the traced "
                "forward pass, so wlab cannot tell whether it reads this layer. Delete it if it is unused."
            )
    return units


def removal(network: Network, targets: list[tuple[Layer, Ints]]) -> Plan:
    units = np.concatenate([_units(network, layer, neurons, "remove neurons from") for layer, neurons in targets])
    plan = Plan(units, removes=True)
    for slot in network.graph.slots:
        gone = np.isin(network.graph.units(slot), units)
        if gone.all():
            raise Refused(f"That would leave {slot.name} with no neurons at all. Keep at least one.")
        if gone.any():
            plan.add(slot, np.flatnonzero(~gone))
    return plan


def growth(network: Network, layer: Layer, wanted: int) -> Plan:
    """Append copies of the layer's last unit, as many as give at least `wanted` neurons."""
    graph = network.graph
    units = _units(network, layer, np.array([layer.neurons - 1]), "add neurons to")
    own = graph.neuron_slot(layer)
    assert own
    copies = -(-wanted // int((graph.units(own) == units[0]).sum()))
    plan = Plan(units, renormalises=graph.is_normalised(units))
    for slot in graph.slots:
        member = graph.units(slot) == units[0]
        if member.any():
            # Each run of the unit is followed by its copies: after a flatten, a run is all of a channel's columns.
            edges = np.flatnonzero(np.diff(member, prepend=False, append=False)).reshape(-1, 2)
            after = np.repeat(edges[:, 1], copies * (edges[:, 1] - edges[:, 0]))
            source = np.concatenate([np.tile(np.arange(a, b), copies) for a, b in edges])
            number = np.concatenate([np.repeat(np.arange(1, copies + 1), b - a) for a, b in edges])
            old = np.arange(slot.size, dtype=np.int64)
            plan.add(slot, np.insert(old, after, source), np.insert(np.zeros_like(old), after, number))
    return plan


def falling_order(network: Network, layer: Layer, statistic: Floats) -> Ints:
    """The layer's neurons by falling statistic, unmeasured ones last. Neurons of one unit go by their mean."""
    units = _units(network, layer, network.neuron_ids(layer, None), "sort")
    _, first, unit = np.unique(units, return_index=True, return_inverse=True)
    means = np.bincount(unit, weights=statistic) / np.bincount(unit)
    ranked = np.lexsort((first, -means))
    return _exchange(units, units[np.sort(first)], units[first[ranked]], layer)


def permutation(network: Network, layer: Layer, order: Ints) -> Plan:
    """Move the neuron at `order[i]` to position `i`."""
    units = _units(network, layer, network.neuron_ids(layer, None), "sort")
    places, first = np.unique(units, return_index=True)
    plan = Plan(places)
    for slot in network.graph.slots:
        if np.isin(network.graph.units(slot), places).any():
            plan.add(slot, _exchange(network.graph.units(slot), places, units[order[first]], layer))
    return plan


def _exchange(units: Ints, places: Ints, comers: Ints, layer: Layer) -> Ints:
    """The index along one axis by which each unit in `comers` takes the entries of the one in `places`."""
    by_unit = np.argsort(units, kind="stable")
    (to, to_end), (start, end) = (
        (np.searchsorted(units[by_unit], u, "left"), np.searchsorted(units[by_unit], u, "right"))
        for u in (places, comers)
    )
    sizes = end - start
    if not np.array_equal(sizes, to_end - to):
        raise Refused(f"Cannot sort {layer}: its neurons are coupled to different layers, so they cannot swap places.")
    within = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    index = np.arange(len(units), dtype=np.int64)
    index[by_unit[np.repeat(to, sizes) + within]] = by_unit[np.repeat(start, sizes) + within]
    return index
