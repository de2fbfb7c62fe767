"""Chooses the members to remove: again and again, those that cost the least loss for what they save."""

import math

import numpy as np

from wlab.surgery.freezing import Floats
from wlab.surgery.layers import Ints
from wlab.surgery.shrinking.costs import Costs
from wlab.surgery.shrinking.groups import Group

Removal = list[tuple[Group, Ints]]  # for each group of a set, the places in `members` of those that go


class _Set:
    """Groups that are to be equally wide."""

    def __init__(self, groups: list[Group], places: Ints, importance: Floats) -> None:
        self.groups, self.places = groups, places  # of its groups, in the arrays of `Costs`
        self.orders: list[Ints] = []  # for each group, its removable members, least important first
        self._losses: list[Floats] = []  # for each group, the summed importance of the first 0, 1, 2... of those
        for group in groups:
            values = importance[group.members]
            removable = np.flatnonzero(group.removable & ~np.isnan(values))
            self.orders.append(removable[np.argsort(values[removable], kind="stable")])
            self._losses.append(np.concatenate([[0.0], np.cumsum(values[self.orders[-1]])]))
        self._widths = [(group.width, group.member_width) for group in groups]

    def removed(self, width: int) -> list[int]:
        return [max(0, own - width) // each for own, each in self._widths]

    def allows(self, width: int) -> bool:
        """A width of 1 cannot be told from broadcasting, so it could not be edited again."""
        return width > 1 and all(removed <= len(order) for removed, order in zip(self.removed(width), self.orders))

    def loss(self, width: int) -> float:
        return float(sum(losses[removed] for removed, losses in zip(self.removed(width), self._losses)))

    def narrower(self, width: int, multiple: int | None) -> int:
        """The next width below this one that is a multiple, and that every group can have."""
        multiple = multiple or (8 if width > 64 else 4 if width > 16 else 1)
        step = math.lcm(multiple, *(each for _, each in self._widths))
        return (width - 1) // step * step

    def first_width(self, multiple: int | None) -> int:
        """Whatever it costs, the groups are made alike, and as wide as a multiple that the user has asked for."""
        widths = [own for own, _ in self._widths]
        rounded = self.narrower(min(widths) + 1, multiple or 1)
        return next((width for width in (rounded, min(widths)) if self.allows(width)), max(widths))


def choose(
    sets: list[list[Group]], costs: Costs, importance: Floats, size: float, final_size: float, multiple: int | None
) -> list[Removal]:
    """Choose until the model is no larger than `size`, or until no set can be narrowed. `importance` is by class.

    It plans all the way to `final_size`, so that it takes nothing now that a later, larger saving would make needless.
    """
    places = np.split(np.arange(sum(map(len, sets))), np.cumsum([len(groups) for groups in sets], dtype=np.int64))
    ranked = [_Set(groups, own, importance) for groups, own in zip(sets, places)]
    widths = _Widths(ranked, costs, multiple)
    plan = _narrow_until(widths, final_size)
    for place, (i, before, after) in reversed(list(enumerate(plan))):
        if widths.now[i] == after:
            widths.set(i, before)
            if widths.size <= final_size:
                del plan[place]
            else:
                widths.set(i, after)
    widths = _Widths(ranked, costs, multiple)
    for i, _, after in plan:
        if widths.size > size:
            widths.set(i, after)
    removed = widths.removed
    return [
        [(group, order[:gone]) for group, order, gone in zip(each.groups, each.orders, removed[each.places]) if gone]
        for each in ranked
        if removed[each.places].any()
    ]


class _Widths:
    def __init__(self, sets: list[_Set], costs: Costs, multiple: int | None) -> None:
        self.sets, self.costs, self.multiple = sets, costs, multiple
        self.now = [each.first_width(multiple) for each in sets]
        gone = [number for each, width in zip(sets, self.now) for number in each.removed(width)]
        self.removed = np.array(gone, dtype=np.int64)  # for each group

    def set(self, i: int, width: int) -> None:
        self.now[i], self.removed[self.sets[i].places] = width, self.sets[i].removed(width)

    @property
    def size(self) -> float:
        return self.costs.size(self.removed)


def _narrow_until(widths: _Widths, size: float) -> list[tuple[int, int, int]]:
    """Returns each set that it has narrowed, with its width before and after, in order."""
    sets, now, start = widths.sets, widths.now, list(widths.now)
    owners = np.repeat(np.arange(len(sets)), [len(each.groups) for each in sets])
    member_widths = np.array([group.member_width for each in sets for group in each.groups])
    steps, losses, is_far = np.zeros(len(sets), np.int64), np.full(len(sets), np.inf), np.zeros(len(sets), bool)

    def offer(i: int) -> None:
        after = sets[i].narrower(now[i], widths.multiple)
        steps[i] = now[i] - after
        losses[i] = sets[i].loss(after) - sets[i].loss(now[i]) if sets[i].allows(after) else np.inf
        is_far[i] = now[i] < start[i] and 3 * after < start[i]

    for i in range(len(sets)):
        offer(i)
    plan = []
    while (excess := widths.size - size) > 0:
        of_a_neuron = np.bincount(owners, widths.costs.savings(widths.removed) / member_widths, len(sets))
        savings = np.minimum(steps * of_a_neuron, excess)
        if not len(offers := np.flatnonzero(np.isfinite(losses) & (savings > 0))):
            break
        # The estimate holds for small changes, so a set goes below a third of its width only if no other can.
        i = offers[np.lexsort((-savings[offers], losses[offers] / savings[offers], is_far[offers]))[0]]
        plan.append((i, now[i], now[i] - int(steps[i])))
        widths.set(i, plan[-1][2])
        offer(i)
    return plan
