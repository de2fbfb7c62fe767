"""Chooses the members to remove: again and again, those that cost the least loss for what they save."""

import math
from typing import NamedTuple

import numpy as np

from wlab.surgery.freezing import Floats
from wlab.surgery.layers import Ints
from wlab.surgery.shrinking.costs import Costs
from wlab.surgery.shrinking.groups import Group

Removal = list[tuple[Group, Ints]]  # for each group of a set, the places in `members` of those that go


class _Set(NamedTuple):
    """Groups that are to have the same number of members."""

    groups: list[Group]
    places: Ints  # of its groups in the arrays of `Costs`
    orders: list[Ints]  # for each group, its removable members, least important first
    losses: list[Floats]  # for each group, the summed importance of the first 0, 1, 2... of those

    def removed(self, members: int) -> list[int]:
        return [max(0, len(group.members) - members) for group in self.groups]

    def allows(self, members: int) -> bool:
        """A width of 1 cannot be told from broadcasting, so it could not be edited again."""
        fit = all(removed <= len(order) for removed, order in zip(self.removed(members), self.orders))
        return fit and members * self.groups[0].member_width > 1

    def loss(self, members: int) -> float:
        return float(sum(losses[removed] for removed, losses in zip(self.removed(members), self.losses)))

    def narrower(self, members: int, multiple: int | None) -> int:
        """The next number of members below this one whose width is a multiple."""
        width = self.groups[0].member_width
        multiple = multiple or (8 if members * width > 64 else 4 if members * width > 8 else 1)
        step = multiple // math.gcd(multiple, width)
        return (members - 1) // step * step


def choose(
    sets: list[list[Group]], costs: Costs, importance: Floats, size: float, final_size: float, multiple: int | None
) -> list[Removal]:
    """Choose until the model is no larger than `size`, or until no set can be narrowed.

    `importance` is by class. A saving counts only as far as `final_size`, so that a large one is not taken for a small
    need.
    """
    ranked = _ranked(sets, importance)
    start = [_first_width(each, multiple) for each in ranked]
    members = list(start)
    removed = np.array([gone for each, now in zip(ranked, members) for gone in each.removed(now)], dtype=np.int64)
    owners = np.repeat(np.arange(len(sets)), list(map(len, sets)))
    steps, losses, is_far = np.zeros(len(sets), np.int64), np.full(len(sets), np.inf), np.zeros(len(sets), bool)

    def offer(i: int) -> None:
        each, after = ranked[i], ranked[i].narrower(members[i], multiple)
        steps[i] = members[i] - after
        losses[i] = each.loss(after) - each.loss(members[i]) if each.allows(after) else np.inf
        is_far[i] = members[i] < start[i] and 2 * after < start[i]

    for i in range(len(sets)):
        offer(i)
    while (now := costs.size(removed)) > size:
        savings = np.minimum(steps * np.bincount(owners, costs.savings(removed), len(sets)), now - final_size)
        if not len(open_ := np.flatnonzero(np.isfinite(losses) & (savings > 0))):
            break
        # The estimate holds for small changes, so a set goes below half of its width only if no other can.
        i = open_[np.lexsort((-savings[open_], losses[open_] / savings[open_], is_far[open_]))[0]]
        members[i] -= int(steps[i])
        removed[ranked[i].places] = ranked[i].removed(members[i])
        offer(i)
    return [
        [(group, order[:gone]) for group, order, gone in zip(each.groups, each.orders, removed[each.places]) if gone]
        for each in ranked
        if removed[each.places].any()
    ]


def _ranked(sets: list[list[Group]], importance: Floats) -> list[_Set]:
    ranked, first = [], 0
    for groups in sets:
        orders, losses = [], []
        for group in groups:
            values = importance[group.members]
            removable = np.flatnonzero(group.removable & ~np.isnan(values))
            orders.append(removable[np.argsort(values[removable], kind="stable")])
            losses.append(np.concatenate([[0.0], np.cumsum(values[orders[-1]])]))
        ranked.append(_Set(groups, np.arange(first, first + len(groups)), orders, losses))
        first += len(groups)
    return ranked


def _first_width(each: _Set, multiple: int | None) -> int:
    """Whatever it costs, the groups of a set are made alike, and as wide as a multiple that the user has asked for."""
    sizes = [len(group.members) for group in each.groups]
    rounded = each.narrower(min(sizes) + 1, multiple or 1)
    return next((members for members in (rounded, min(sizes)) if each.allows(members)), max(sizes))
