"""Gives the second side of a trial the batches, optimizer settings and RNG state of the first, and checks that."""

import math
from collections import Counter
from dataclasses import dataclass, field
from operator import length_hint
from typing import Any

from torch import Tensor

from wlab.engine.api import Finding, State, TrialOrder, UnevenEpoch
from wlab.integrations.data.batch_matcher import BatchMatcher
from wlab.integrations.data.loaders import Loaders
from wlab.integrations.data.templates import distinct_tensors
from wlab.integrations.patches import Patches
from wlab.integrations.steps.loop_optimizers import FollowedOptimizer, LoopOptimizers
from wlab.integrations.trials.plateaus import plateaus_of
from wlab.integrations.trials.recorded_batches import RecordedBatches
from wlab.integrations.trials.recorded_inputs import RecordedInputs
from wlab.integrations.trials.tensor_store import TensorStore
from wlab.surgery.rng import RNGState

Settings = list[dict[str, Any]]  # of an optimizer's groups: the learning rate, and all else that a schedule may set
_BYTES_OF_A_STEP = 2**15  # beside its tensors, mostly for RNG states


@dataclass
class _Step:
    rng_state: RNGState
    settings: dict[tuple[str, int], Settings] = field(default_factory=dict)  # by optimizer, and by its update


class Pairing:
    """One trial, on one rank."""

    def __init__(
        self, state: State, optimizers: LoopOptimizers, matcher: BatchMatcher, loaders: Loaders, patches: Patches
    ) -> None:
        self._state, self._optimizers, self._matcher = state, optimizers, matcher
        self._store = TensorStore()
        self.batches = RecordedBatches(matcher, loaders, self._store, state)
        self.inputs = RecordedInputs(patches, self._store, state)
        self._steps: list[_Step] = []
        self.order: TrialOrder | None = None
        self._number = 0  # of the step in its side
        self._is_checked = False  # the step that is under way
        self._updates: Counter[str] = Counter()
        self._own_settings: dict[FollowedOptimizer, Settings] = {}  # the script's, during an update
        registered = getattr(state.parts.get("registered"), "objects", {})
        self._plateaus = plateaus_of(optimizers.followed, registered.values())
        self._has_put_back = False
        state.script_trials.findings = {}

    def put_schedulers_back(self) -> bool:
        """Returns whether the script has stepped one during the trial."""
        for plateau in self._plateaus:
            self._has_put_back |= plateau.put_back()
        return self._has_put_back

    def begin_step(self, order: TrialOrder, *, is_compiled: bool) -> None:
        is_new_side = self.order is None or self.order.side != order.side
        self.order, self._number, self._updates = order, 0 if is_new_side else self._number + 1, Counter()
        self._state.script_trials.own_seconds = 0.0
        for plateau in self._plateaus:
            plateau.look()
        if order.side == "lead-in":
            if is_new_side:
                self.batches.lead_in(order.lead_in_steps * self._matcher.batches_per_step)
            return
        if order.side == "first":
            self._steps.append(_Step(RNGState.capture(self._state.device)))
            self.batches.record_step()
        else:
            self.batches.repeat_step(self._number)
            if self._number < len(self._steps):
                self._steps[self._number].rng_state.restore(self._state.device)
        self._is_checked = order.compares and not is_compiled
        if self._is_checked:
            trained = (p for followed in self._optimizers.followed.values() for p in followed.parameters)
            self.inputs.begin_step(None if order.side == "first" else self._number, trained)
        else:
            self._found("unchecked")

    def end_step(self) -> None:
        for followed in list(self._own_settings):
            self.after_update(followed)
        if self._is_checked:
            self.inputs.end_step()
            self._report()
        self._is_checked = False

    def before_update(self, followed: FollowedOptimizer) -> None:
        assert self.order
        self._report()
        if self.order.side == "lead-in" or self._number >= len(self._steps) or followed in self._own_settings:
            return
        recorded, key = self._steps[self._number].settings, (followed.name, self._updates[followed.name])
        self._updates[followed.name] += 1
        groups = followed.optimizer.param_groups
        if self.order.side == "first":
            recorded[key] = [_settings_of(group) for group in groups]
        elif len(recorded.get(key, ())) == len(groups):
            self._own_settings[followed] = [{k: group[k] for k in then} for group, then in zip(groups, recorded[key])]
            for group, then in zip(groups, recorded[key]):
                group.update(then)
        else:
            self._found("differed")

    def after_update(self, followed: FollowedOptimizer) -> None:
        for group, own in zip(followed.optimizer.param_groups, self._own_settings.pop(followed, ())):
            group.update(own)

    def _report(self) -> None:
        assert self.order
        if self._is_checked and self.inputs.differed:
            self._found("differed")
        steps = len(self._steps)
        if (
            self.order.side == "first"
            and (self._store.bytes / steps + _BYTES_OF_A_STEP) * (steps + 1) > self.order.memory
        ):
            self._found("full")

    def _found(self, finding: Finding) -> None:
        self._state.script_trials.found({finding: self._number + 1})


class Pairings:
    """Follows the orders of a run's trials. `current` is None outside a trial."""

    def __init__(
        self, state: State, optimizers: LoopOptimizers, matcher: BatchMatcher, loaders: Loaders, patches: Patches
    ) -> None:
        self._state, self._matcher, self._patches = state, matcher, patches
        self._optimizers, self._loaders = optimizers, loaders
        self.current: Pairing | None = None
        state.script_trials.batches = self

    def follow(self, order: TrialOrder | None, *, is_compiled: bool) -> None:
        """Call this after a boundary."""
        current = self.current
        if current and current.order != order:  # rank 0 has done so at the end of the side
            current.put_schedulers_back()
        if order is None:
            self.current, self._state.script_trials.findings = None, {}
            return
        if current is None or current.order is None or current.order.trial != order.trial:
            current = self.current = Pairing(self._state, self._optimizers, self._matcher, self._loaders, self._patches)
        current.begin_step(order, is_compiled=is_compiled)

    def put_schedulers_back(self, trial: int) -> bool:
        current = self.current
        return bool(current and current.order and current.order.trial == trial and current.put_schedulers_back())

    def uneven_epoch(self) -> UnevenEpoch | None:
        tracked, most = self._matcher.batch_filter.tracked, self._matcher.batches_per_step
        if tracked is None or most == 1 or not tracked.has_ids or not (batches := length_hint(tracked.loader)):
            return None
        steps = self._state.script_trials.steps_per_epoch or math.ceil(batches / most)
        return None if steps * most == batches else UnevenEpoch(batches, most, steps)

    def has_replaced_inputs(self) -> bool:
        return self.current is not None and self.current.inputs.replaced

    def lead_in_steps(self, *, now: bool) -> int:
        if self._matcher.reuses or (now and not (self.current and self.current.batches.is_possible)):
            return 0
        return math.ceil((self._matcher.held if now else self._matcher.most_held) / self._matcher.batches_per_step)

    def bytes_of_a_step(self) -> int:
        tensors = distinct_tensors(self._matcher.batch_filter.last_data)
        return _BYTES_OF_A_STEP + self._matcher.batches_per_step * sum(t.numel() * t.element_size() for t in tensors)


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in group.items() if isinstance(value, float | tuple) or key == "lr"}
    return {key: value.clone() if isinstance(value, Tensor) else value for key, value in settings.items()}
