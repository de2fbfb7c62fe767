"""Finds what a round is to remove, by shrinking the model inside a transaction that is then rolled back."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from wlab.engine.edits import shrink
from wlab.engine.training.shrink_goal import ShrinkGoal
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.surgery.freezing import Floats
from wlab.surgery.layers import Ints, Layer
from wlab.surgery.reshaping.configs import fits_config
from wlab.surgery.rollback.transaction import Transaction
from wlab.surgery.shrinking import choice
from wlab.surgery.shrinking.costs import Costs, size_of
from wlab.surgery.shrinking.groups import Group, Grouping, alike_in_blocks
from wlab.surgery.shrinking.importance import Importance
from wlab.surgery.shrinking.input_moments import InputMoments

_NOT_THE_GROUPS_FAULT = ("out_of_memory", "interrupted")
_NO_CONFIG = "the model's config cannot describe that size."
# For each group of a set, the keys of the neurons that go in each of its layers. Their ids move as others go.
_Chosen = list[tuple[Group, dict[Layer, Ints]]]


class Rehearsal:
    def __init__(self, state: State, tx: Transaction, goal: ShrinkGoal, check: Callable[[], None]) -> None:
        """`check` is called between two removals, and raises to interrupt."""
        self._state, self._network, self._tx, self._check = state, state.network, tx, check
        self.goal = goal  # with what has been learnt about the groups
        self.removals: list[shrink.Removal] = []
        self._moments = InputMoments(self._network)

    @property
    def size(self) -> float:
        return size_of(self._network, self.goal.measure)

    def shrink_to(self, size: float, importance: Floats, moments: InputMoments | None = None) -> bool:
        """Remove by one measurement of the importance, which is by label. Returns whether anything went.

        With `moments`, the layers that lose inputs are refitted.
        """
        state, before = self._state, self.size
        self._moments = moments or InputMoments(self._network)
        importance = self._moments.irreplaceable(importance)
        of_labels = Importance(self._network)
        by_key = {x: (state.neurons.keys(x), of_labels.of_layer(importance, x)) for x in state.layers}
        while self._remove_some(size, importance) and self.size > size:  # a group was refused, or saved less
            left = {x: values[np.isin(keys, state.neurons.keys(x))] for x, (keys, values) in by_key.items()}
            importance = Importance(self._network).from_layers(left)
        return self.size < before

    def _remove_some(self, size: float, importance: Floats) -> bool:
        """Returns False if there is nothing left to choose."""
        goal, network, keys = self.goal, self._network, self._state.neurons.keys
        grouping = self.grouping()
        groups = [group for group in grouping.groups if group.name not in goal.refused and group.removable.any()]
        sets = [[group] for group in groups]
        if goal.uniform:
            usable = set(groups)
            sets = [s for s in alike_in_blocks(network, grouping.groups) if usable >= set(s)]
        costs = Costs(network, goal.measure, grouping, sets)
        removals = choice.choose(sets, costs, grouping.importance(importance), size, goal.final_size, goal.multiple)
        chosen = [
            [(group, {x: keys(x)[ids[members].ravel()] for x, ids in group.neurons.items()}) for group, members in each]
            for each in removals
        ]
        if chosen:
            self._remove(chosen, grouping)
        return bool(chosen)

    def grouping(self) -> Grouping:
        return Grouping(self._network, [self._network.layers[i] for i in self.goal.kept], self.goal.square)

    def _remove(self, chosen: list[_Chosen], grouping: Grouping) -> None:
        """All at once if that passes verification. Otherwise each half on its own, down to the sets that do not."""
        self._check()
        going: dict[Layer, list[Ints]] = {}
        for layer, keys in (item for each in chosen for _, by_layer in each for item in by_layer.items()):
            going.setdefault(layer, []).append(keys)
        neurons = [
            (layer.id, np.flatnonzero(np.isin(self._state.neurons.keys(layer), np.concatenate(keys))).tolist())
            for layer, keys in going.items()
        ]
        try:
            plans = [plan for plan in shrink.plans_for(self._network, neurons) if not plan.problem]
            staying = self._moments.staying(plans[0]) if plans else {}
            removal = shrink.Removal(neurons, self._moments.refits(staying))
            with self._tx.attempt():
                must_fit = self.goal.uniform and fits_config(self._network)
                shrink.remove(self._state, self._tx, removal)
                if must_fit and not fits_config(self._network):
                    raise Refused(_NO_CONFIG, code="cannot_reshape")
        except Refused as refusal:
            if refusal.code in _NOT_THE_GROUPS_FAULT:
                raise
            if len(chosen) == 1:
                self._set_aside([group for group, _ in chosen[0]], grouping, str(refusal))
                return
            for half in (chosen[: len(chosen) // 2], chosen[len(chosen) // 2 :]):
                self._remove(half, grouping)
        else:
            self.removals.append(removal)
            self._moments.follow(staying)

    def _set_aside(self, groups: list[Group], grouping: Grouping, why: str) -> None:
        goal = self.goal
        if names := [g.name for g in groups if grouping.can_be_square(g) and g.name not in goal.square]:
            self.goal = replace(goal, square=goal.square + names)
        else:
            self.goal = replace(goal, refused=goal.refused | {group.name: why for group in groups})
