"""What a run does between two steps: it answers commands, fires rules, evaluates, saves and waits.

Most boundaries have none of that to do. A full one therefore works out whether the next ones may be *quiet*, and a
quiet one only looks at the few flags that could call for a full one again. Its steps skip the debugger too.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from wlab.engine.control.components import Components
from wlab.engine.control.dispatcher import Dispatcher
from wlab.engine.control.evaluating import EvaluationRunner
from wlab.engine.control.rules.runner import RuleRunner
from wlab.engine.control.run_control import ShrinkProgress
from wlab.engine.control.saving import RunSaver
from wlab.engine.control.status import Status, status_of
from wlab.engine.control.step_records import StepRecords
from wlab.engine.control.trial import Trial
from wlab.engine.distributed.rank_sync import MainRankSync
from wlab.engine.inspection.doctor.checkup import Checkup
from wlab.engine.training.health.health_log import HealthLog
from wlab.engine.training.nan_guard import Fault
from wlab.text import count

_QUIET_SECONDS = 1.0  # at most, between two full boundaries
_Progress = tuple[int, int, int, float]  # the step, the epoch, the samples seen and the learning rate


class Boundary:
    def __init__(
        self,
        components: Components,
        dispatcher: Dispatcher,
        rules: RuleRunner,
        records: StepRecords,
        health: HealthLog,
        checkup: Checkup,
        rank_sync: MainRankSync | None,
        *,
        unattended: bool,
    ) -> None:
        """An unattended run ends at its step limit, and at a fault."""
        self._components, self._history, self._state = components, components.history, components.history.state
        self._control, self._hooks, self._debugger = components.control, components.step_hooks, components.debugger
        self._queue, self._evaluator = components.command_queue, components.evaluator
        self._dispatcher, self._shrinker, self._rules = dispatcher, dispatcher.shrinker, rules
        self._records, self._health, self._checkup, self._rank_sync = records, health, checkup, rank_sync
        self._unattended = unattended
        self.saver = RunSaver(self._history, self._control, dispatcher)
        self._evaluation = EvaluationRunner(components, self.fail, self.advance_schedule)
        self._shrinker.show_progress = self._show_shrink
        self.after_next_step: Callable[[], object] | None = None  # called once
        self.is_closing = self.is_closed = False
        self.is_quiet = False  # the latest boundary was
        self._quiet_until = self._full_at = 0.0  # a step, and a time
        self._is_between_steps = False  # only then do the other ranks listen
        self._left_at: float | None = None
        self._published: tuple[Status, _Progress | None] = status_of(components, closed=False), None

    @property
    def status(self) -> Status:
        """For any thread."""
        status, progress = self._published
        if progress is not None:
            step, epoch, age, lr = progress
            metrics, old_metrics = self._state.metrics, self._state.old_metrics
            status = status._replace(step=step, epoch=epoch, age=age, lr=lr, metrics=metrics, old_metrics=old_metrics)
        if self._hooks.timer.is_stalled:
            status = status._replace(samples_per_second=0.0)
        return status._replace(metrics=status.metrics | self._components.step_metrics.buffered_loss(status.step))

    def between_steps(self) -> bool:
        """Returns True when it is time for a step, and False when the run is to end."""
        state, control = self._state, self._control
        self.is_quiet = state.step < self._quiet_until and not (
            self._health.has_point
            or time.perf_counter() > self._full_at
            or state.eval_due
            or control.checkpoint_due
            or control.stopping
            or self._checkup.is_due
            or self.after_next_step
            or not self._queue.is_empty()
        )
        if not self.is_quiet:
            return self._full_boundary()
        self.publish_progress()
        self._hooks.timer.end_cycle()
        self._hooks.timer.begin_cycle()
        return True

    def _full_boundary(self) -> bool:
        control, rank_sync = self._control, self._rank_sync
        self._is_between_steps = True
        self._records.record_arrived()
        if self._left_at is not None and control.job is None:
            self._history.recent_states.trained_seconds += time.perf_counter() - self._left_at
        if rank_sync and rank_sync.arrive():
            if isinstance(control.job, Trial):  # a signal has come
                self.perform(control.job.abort)
            control.checkpoint_due = True
        if call := self.after_next_step:
            self.after_next_step = None
            call()
        if self._checkup.is_due:
            self.perform(self._checkup.between_steps)
        while True:
            stepping = self._do_next()
            ending = not stepping and control.stopping
            if rank_sync:
                self._instruct_ranks(rank_sync, stepping=stepping, ending=ending)
                if rank_sync.lost:
                    control.stopping = True
                    control.fail(Fault(self._state.step + 1, str(rank_sync.lost), skippable=False))
                    stepping, ending = False, True
            if stepping or ending:
                self._is_between_steps, self._left_at = False, time.perf_counter()
                self._quiet_until = self._last_quiet_step() if stepping else 0
                self._full_at = self._left_at + _QUIET_SECONDS
                if stepping:
                    self.publish_progress()
                self._hooks.timer.begin_cycle()
                return stepping

    def _do_next(self) -> bool:
        """Returns True if what comes next is a step."""
        self._fire_rules()  # ahead of any command, which could change the batch that a rule is to skip
        if self.answer_commands(wait=False):
            self._fire_rules()
        if self._hooks.fused.unconfirmed and (self._debugger.wants_step or self._next_work()):
            self._records.settle_fused_step()
        self._shrinker.notice_interruption()
        stepping = not self._control.stopping
        if stepping and (work := self._next_work()):
            stepping = False
            self.perform(work)  # which, while the run is paused, answers commands too
        if self._dispatcher.stop_may_be_refused and not self.saver.must_stop:
            self.perform(self.saver.save_or_refuse_stop)
        self.publish()
        return stepping

    def _instruct_ranks(self, rank_sync: MainRankSync, *, stepping: bool, ending: bool) -> None:
        if stepping:
            judges_average = self._hooks.averages_later and "grad-norm" in self._rules.conditions.names
            branch, is_on_a_job = self._history.metrics_log.branch, self._control.job is not None
            rank_sync.order_step(self._debugger.for_ranks, branch, is_on_a_job, judges_average)
        elif ending:
            rank_sync.dismiss()

    def _last_quiet_step(self) -> float:
        """The boundaries before this step may be quiet. Whatever could change that goes through `perform` or `fail`."""
        state, control, debugger = self._state, self._control, self._debugger
        is_steered = control.job or control.stepping or state.shrink or self._rules.conditions.active
        is_debugged = debugger.wants_step or debugger.running_to_node or debugger.reentering
        if is_steered or is_debugged or self._rank_sync or self._dispatcher.needs_boundary:
            return 0
        return math.inf if state.settings.limit is None else state.settings.limit

    def require_full(self) -> None:
        """The next boundary is to be a full one."""
        self._quiet_until, self.is_quiet = 0, False

    def perform(self, work: Callable[[], Any]) -> Any:
        """Everything that is not a step goes through here."""
        self.require_full()
        self._records.complete(is_between_steps=self._is_between_steps or self.is_closing)
        try:
            return work()
        finally:
            self._history.checkpoints.return_memory()

    def answer_commands(self, *, wait: bool) -> bool:
        """Returns whether there were any."""
        commands = self._dispatcher.take_ready(wait=wait)
        for command, future in commands:
            self.perform(partial(self._dispatcher.carry_out, command, future))
            self.publish()
        return bool(commands)

    def _fire_rules(self) -> None:
        while self._rules.is_due():
            self.perform(self._rules.act)
            self.publish()

    def _next_work(self) -> Callable[[], object] | None:
        """What comes next, or None if that is a step."""
        state, control, job = self._state, self._control, self._control.job
        if job and control.fault is None and (job.cancelled or not self._evaluator.busy):
            return None if job.wants_step else job.advance
        if self._evaluator.busy:
            return self._evaluation.evaluate_a_batch
        if control.checkpoint_requested and not job:
            control.checkpoint_due, control.checkpoint_requested = True, False
        if control.fault is not None:
            return self.saver.save_periodic if control.checkpoint_due and not job else self._idle
        if state.eval_due:
            return self._evaluator.start
        if control.checkpoint_due:
            return self.saver.save_periodic
        if self._shrinker.is_due and (control.stepping or not control.paused):
            return self._shrinker.advance
        if self._history.recent_states.is_due:
            return self._history.recent_states.save
        if self._debugger.running_to_node or self._debugger.reentering:
            return None
        if control.stepping:
            return None if state.step < control.stepping.end else self._finish_stepping
        if control.paused:
            return self._idle
        return self._pause_at_limit if control.at_limit else None

    def _idle(self) -> None:
        control = self._control
        if self._unattended and (control.fault is not None or control.at_limit or control.needs_attention):
            control.stopping = True
        self._history.write_metrics()
        self.publish()
        self.answer_commands(wait=not control.stopping)

    def _finish_stepping(self) -> None:
        """The reply to `wlab step` promises that the run folder shows these steps."""
        self._history.checkpoints.wait()
        self._history.write_metrics()
        self._control.finish_steps()

    def _pause_at_limit(self) -> None:
        settings = self._state.settings
        self._control.paused = True
        self._history.log("run", f"Reached the limit of {count(settings.limit or 0, 'step')}.")
        if settings.eval_every and not self._evaluator.current:
            self._evaluator.start()

    def advance_schedule(self, interval: str, *measure: float) -> None:
        try:
            self._state.schedule.advance(interval, *measure)
        except Exception as error:  # the user's scheduler
            fault = Fault.of(self._state.step, f"The scheduler, after step {self._state.step:,}", error)
            if self._control.job is None:
                message = f"{fault.message}\nIf you resume, training goes on at the last learning rate."
                self.fail(replace(fault, message=message, skippable=False))

    def fail(self, fault: Fault) -> None:
        self.require_full()
        job = self._control.job
        if not (job.handle_fault(fault) if job else self._rules.rescues_from(fault)):
            self._control.fail(fault)
            self._debugger.continue_step()
            self._debugger.cancel_run_to_node(f"the run stopped at a fault. {fault.in_full}", code="fault")

    def wait_in_step(self) -> bool:
        """Answer commands for a moment, inside a suspended step. Returns False if one of them needs the boundary."""
        self._shrinker.notice_interruption()
        self.perform(self.publish)
        if not (self._dispatcher.needs_boundary or self._control.stopping):
            self.answer_commands(wait=True)
        self._hooks.timer.begin()
        self._hooks.timer.interrupt_cycle()
        return not (self._control.stopping or (self._dispatcher.needs_boundary and self._debugger.suspension))

    def publish(self) -> None:
        """Replies go out after the status, so that a read after a reply sees its effect."""
        if self._rank_sync and self._is_between_steps and not self.is_closed:
            self._rank_sync.update()
        self._published = status_of(self._components, closed=self.is_closed), None
        self._queue.send_answers()

    def publish_progress(self) -> None:
        """Until the next `publish`, the status also shows each metric as soon as it is recorded."""
        state = self._state
        step, age = state.step, state.age
        if unconfirmed := self._hooks.fused.unconfirmed:
            step, age = step - 1, age - unconfirmed.size
        self._published = self._published[0], (step, state.epoch, age, state.schedule.rate)

    def publish_metrics(self) -> None:
        """This may come in the middle of a step."""
        status, progress = self._published
        self._published = status._replace(metrics=self._state.metrics, old_metrics=self._state.old_metrics), progress

    def _show_shrink(self, progress: ShrinkProgress) -> None:
        self._published = self.status._replace(shrink=progress), None
