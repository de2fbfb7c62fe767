"""Passes what a script does on to the doctor's checks. On a step that is not checked, it does next to nothing."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from wlab import frames
from wlab.engine.api import DOCTOR, HELD_OUT, Call, Checkup, findings, why_loss_is_not_progress
from wlab.integrations.checks.gradients import GradientCheck
from wlab.integrations.checks.loader_order import OrderCheck, check_workers
from wlab.integrations.checks.modes import ModeCheck
from wlab.integrations.data.loaders import Loaders, SamplerProxy, TrackedLoader
from wlab.integrations.evaluation.recorder import describe_caller
from wlab.integrations.loss_ops import Loss
from wlab.integrations.notices import Notices
from wlab.integrations.steps.loop_optimizers import FollowedOptimizer
from wlab.integrations.steps.step_tracker import StepTracker
from wlab.surgery.layers import Ints

_MAX_SITES = 8  # at which the model is run without gradients, and whose inputs are compared with the training data


class LoopChecks:
    def __init__(self, loaders: Loaders, notices: Notices) -> None:
        self._loaders, self._notices = loaders, notices
        self.modes, self._order = ModeCheck(), OrderCheck()
        self._tracker: StepTracker | None = None
        self._checkup: Checkup | None = None  # None until a run is open, and on a rank other than 0
        self._gradients: GradientCheck | None = None
        self._sites: set[object] = set()
        self._looks_at_inputs = 64  # calls without gradients that are left to look at

    def _attempt(self, check: Callable[..., Any], *args: Any) -> None:
        self._notices.attempt(DOCTOR, check, *args)

    def opened(self, tracker: StepTracker) -> None:
        self._tracker, self._checkup = tracker, tracker.main_run.checkup if tracker.main_run else None
        tracker.passes.keeps_calls = lambda: self._active is not None
        if self._checkup:
            self._gradients = GradientCheck(self._checkup, tracker.optimizers, tracker.task.model)

    def closing(self) -> None:
        self._attempt(self._end_round)
        if self._gradients and self._gradients.passes_without_update > 1 and self._tracker and self._tracker.begun:
            self._attempt(self._report_no_update)
        self._tracker = self._checkup = self._gradients = None
        self.modes, self._order = ModeCheck(), OrderCheck()

    def _report_no_update(self) -> None:
        """A script that was stopped, or has failed, may have been in the middle of accumulating."""
        assert self._gradients and self._tracker
        tracked = self._tracker.batch_filter.tracked
        if tracked and tracked.finished_a_pass:
            self._gradients.report_no_update()

    @property
    def _active(self) -> Checkup | None:
        checkup = self._checkup
        return checkup if checkup and checkup.is_active and not checkup.is_suspended() else None

    # Loaders

    def fetched(self, proxy: SamplerProxy, indices: Ints | None) -> None:
        if indices is not None and (proxy.fresh or self._order.current):
            self._attempt(self._order.fetched, proxy, indices, self._checkup)

    # The model

    def enters(self, call: Call, with_gradients: bool) -> None:
        """For every call but a plain training pass."""
        self._attempt(self._enters, call, with_gradients)

    def _enters(self, call: Call, with_gradients: bool) -> None:
        newest = self._loaders.newest
        loader = newest[0] if newest and not newest[0].trains and (newest[0].in_pass or newest[0].held) else None
        self.modes.enters(call, loader, with_gradients=with_gradients)
        if self._checkup and self._looks_at_inputs and not with_gradients:
            self._looks_at_inputs -= 1
            if (site := describe_caller()[0]) not in self._sites and len(self._sites) < _MAX_SITES:
                self._sites.add(site)
                self._compare_with_training_data(self._checkup, call, loader, frames.here())

    @staticmethod
    def _compare_with_training_data(
        checkup: Checkup, call: Call, loader: TrackedLoader | None, place: frames.Place | None
    ) -> None:
        checkup.data.look_for_leaks()
        words = describe_caller()[2].lower()
        # `evaluate` alone may well be of the training data.
        is_held_out = HELD_OUT.search(words.replace("eval", "")) and "train" not in words
        if loader is None and is_held_out and (first := next(iter(call.tensors), None)) is not None:
            checkup.data.compare_batch(first, place)

    def loss(self, loss: Loss) -> None:
        if not loss.result.requires_grad:
            self.modes.loss_without_gradients()
        elif (checkup := self._active) and checkup.loss_place is None:
            checkup.loss_place = frames.here()
            if loss.name == "kl_div":
                self._attempt(_check_kl_div, checkup, loss)

    # Gradients and updates

    def before_backward(self, loss: Tensor) -> None:
        """Call this once the tracker has described the pass."""
        if self.modes.round or self.modes.found:
            self._attempt(self._end_round)
        if (checkup := self._active) and self._tracker and self._gradients and not self._tracker.passes.muted:
            new, calls = self._tracker.passes.current, self._tracker.passes.take_calls()
            checkup.before_backward(loss, new.batch if new else None, calls, bool(new and new.is_new_batch))
            self._attempt(self._gradients.before_backward, new, [tensor for call in calls for tensor in call.tensors])

    def after_backward(self) -> None:
        if self._active and self._gradients:
            self._attempt(self._gradients.after_backward)

    @property
    def is_active(self) -> bool:
        return self._checkup is not None and self._checkup.is_active

    def _end_round(self) -> None:
        self.modes.end_round()
        if self._checkup and self._tracker:
            found, self.modes.found = self.modes.found, []
            state, members = self._tracker.run.state, set(self._tracker.task.model.modules())
            for module, finding in found if why_loss_is_not_progress(state) is None else ():
                if module in members:
                    self._checkup.findings.report(finding, finding.advice)

    def before_update(self, followed: FollowedOptimizer) -> None:
        self._attempt(self.modes.before_update, followed.optimizer)
        if self.modes.found:
            self._attempt(self._end_round)
        if (checkup := self._active) and self._gradients and self._tracker:
            self._attempt(self._gradients.before_update, followed)
            if followed is not self._tracker.optimizers.main:
                checkup.before_update(followed.optimizer, is_main=False)

    def after_update(self, followed: FollowedOptimizer, was_active: bool) -> None:
        """Call this once the tracker has ended the update."""
        checkup, tracker = self._active, self._tracker
        if self._gradients and tracker and (checkup or was_active):
            if checkup:
                self._attempt(self._gradients.after_update, followed)
            else:
                self._gradients.pause()
        tracked = tracker and tracker.batch_filter.tracked
        if (
            checkup
            and checkup.steps == 2
            and tracker
            and tracked
            and followed is tracker.optimizers.main
            and not tracker.is_driven
        ):
            self._attempt(check_workers, tracked, checkup)


def _check_kl_div(checkup: Checkup, loss: Loss) -> None:
    if loss.scores.numel() and (highest := loss.scores.detach().max().item()) > 1e-3:
        evidence = f"kl_div wants log-probabilities as its input, and gets values of up to {highest:.3g}."
        advice = "Apply log_softmax to the model's output, and softmax only to the target."
        checkup.findings.report(findings.mistake("wrong_loss_input", evidence, advice, checkup.loss_place))
