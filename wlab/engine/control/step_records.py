"""Brings the records up to date with the steps that have been taken. A step leaves most of that for later."""

from wlab.engine.control.components import Components
from wlab.engine.control.stall_watcher import StallWatcher
from wlab.engine.control.step_judge import StepJudge
from wlab.engine.training.health.health_log import HealthLog
from wlab.engine.training.model_hooks import HEALTH


class StepRecords:
    def __init__(self, components: Components, health: HealthLog, judge: StepJudge) -> None:
        self._state, self._control, self._hooks = components.history.state, components.control, components.step_hooks
        self._step_metrics, self._health, self._judge = components.step_metrics, health, judge
        self._metrics_log, self._lock = components.history.metrics_log, components.step_metrics.lock
        self._stalls = StallWatcher(lambda: self._state.step, self._catch_up)
        self._written_point = 0  # the last that `_catch_up` has had written
        self.close = self._stalls.close

    def complete(self, *, is_between_steps: bool) -> None:
        """Everything that is not a step comes after this, so that it finds the records of all earlier steps."""
        self.settle_fused_step()
        with self._lock:
            self._step_metrics.flush()
            self._hooks.attempt(HEALTH, self._record_health, True, is_between_steps)

    def record_arrived(self) -> None:
        """At a boundary. It does not wait for the device."""
        self._stalls.keep_watching()
        with self._lock:
            if self._health.has_point:
                with self._health.budget.spending():
                    self._hooks.attempt(HEALTH, self._record_health, False, True)
            else:
                self._hooks.attempt(HEALTH, self._record_health, False, True)

    def _catch_up(self) -> None:
        """On the watcher's thread, while the training thread is held up. It touches neither model nor device."""
        with self._lock:
            if self._control.job:
                return
            if self._step_metrics.is_on_host:
                self._step_metrics.flush()
            if not self._state.sharded:  # there a step's norms wait for those of the other ranks
                self._hooks.attempt(HEALTH, self._record_health, False, False)
        if self._written_point != self._metrics_log.last_point:
            self._written_point = self._metrics_log.last_point
            self._metrics_log.save(self._state.step, self._state.age)

    def _record_health(self, wait: bool, is_between_steps: bool) -> None:
        hooks = self._hooks
        if hooks.health and hooks.health.finished:
            self._health.add(hooks.health.take_arrived(wait=wait))
        if is_between_steps and hooks.timer.end_cycle():
            self._health.step_ended(hooks.timer)

    def confirm_fused_step(self) -> bool:
        """Read the flag of a step that had no sync. Returns False if the device has left its update out."""
        if self._hooks.fused.unconfirmed is None:
            return True
        if confirmed := self._hooks.confirm_fused_step():
            self._step_metrics.add(confirmed[0])
            self._judge.after_fused_step(*confirmed)
        return confirmed is not None

    def settle_fused_step(self) -> None:
        if not self.confirm_fused_step():
            self.take_back_fused_step()

    def take_back_fused_step(self) -> None:
        """Its fault is reported when it is taken again."""
        every = self._state.settings.checkpoint_every
        if every and self._state.step % every == 0:
            self._control.checkpoint_due = False
        self._hooks.fused.take_back()
