"""Predicts a model's FLOPs or parameters after some members of its groups have gone, without changing it."""

from typing import Literal

import numpy as np

from wlab.surgery.freezing import Floats
from wlab.surgery.layers import Ints
from wlab.surgery.network import Network
from wlab.surgery.shrinking.groups import Group, Grouping

Measure = Literal["flops", "params"]


def size_of(network: Network, measure: Measure) -> float:
    return network.count_flops() if measure == "flops" else network.count_parameters()


class Costs:
    """The size is a sum of terms, each of which is proportional to the lengths of a few axes."""

    def __init__(self, network: Network, measure: Measure, grouping: Grouping, sets: list[list[Group]]) -> None:
        """The methods take the number of members that each group has lost, in the order of `sets`."""
        groups = [group for alike in sets for group in alike]
        group_of = np.full(len(grouping.classes), len(groups))
        for number, group in enumerate(groups):
            group_of[group.members] = number
        members = np.array([len(group.members) for group in groups])
        terms = _terms(network, measure)
        # For each axis and group, the share of the axis that goes with one member. The first axis never changes.
        shares = [np.zeros(len(groups))]
        self._axes = np.zeros((len(terms), max((len(axes) for _, axes in terms), default=0)), dtype=np.int64)
        for row, (_, axes) in enumerate(terms):
            for column, labels in enumerate(axes):
                counts = np.bincount(group_of[grouping.classes[labels]], minlength=len(groups) + 1)[:-1]
                if counts.any():
                    self._axes[row, column] = len(shares)
                    shares.append(counts / members / len(labels))
        self._shares = np.array(shares)
        self._terms = np.array([size for size, _ in terms], dtype=np.float64)
        self._rest = size_of(network, measure) - self._terms.sum()

    def size(self, removed: Ints) -> float:
        return float(self._rest + self._terms @ self._left(removed).prod(axis=1))

    def savings(self, removed: Ints) -> Floats:
        """For each group, what one more member would save."""
        left = self._left(removed)
        by_axis = (self._terms * left.prod(axis=1))[:, None] / left
        return np.asarray(np.bincount(self._axes.ravel(), by_axis.ravel(), len(self._shares)) @ self._shares)

    def _left(self, removed: Ints) -> Floats:
        return np.asarray((1 - self._shares @ removed)[self._axes])


def _terms(network: Network, measure: Measure) -> list[tuple[float, list[Ints]]]:
    graph = network.graph
    if measure == "flops":
        return [(flops / network.samples, axes) for flops, axes in graph.products]
    parameters = (p for p in network.model.parameters() if not network.is_in_a_copy(p))  # type: ignore[arg-type]
    slots = ((p, (graph.slot(p, axis) for axis in range(p.ndim))) for p in parameters)
    return [(parameter.numel(), [slot.labels for slot in own if slot]) for parameter, own in slots]
