"""The step boundary. A training loop calls `before_step`, `before_update` and `after_step`, or `abandon_step`.

Between two steps the run answers commands, evaluates, saves and waits. Nothing else changes the model.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from wlab import frames
from wlab.engine.control import capabilities
from wlab.engine.control.capabilities import Unsupported
from wlab.engine.control.command_queue import CommandQueue, closed_error
from wlab.engine.control.commands import Command, Read
from wlab.engine.control.components import Components
from wlab.engine.control.debugger import Debugger, Interrupted
from wlab.engine.control.dispatcher import Dispatcher
from wlab.engine.control.evaluating import EvaluationRunner
from wlab.engine.control.jobs import Job
from wlab.engine.control.recovery_job import RecoveryJob
from wlab.engine.control.rules.runner import RuleRunner
from wlab.engine.control.run_control import RunControl
from wlab.engine.control.saving import RunSaver
from wlab.engine.control.status import Status, status_of
from wlab.engine.control.step_judge import StepJudge
from wlab.engine.control.trial import Trial
from wlab.engine.data.batches import Batch
from wlab.engine.data.dataset import DataSource
from wlab.engine.data.step_samples import StepSamples
from wlab.engine.distributed.control_group import ControlGroup, RankLost
from wlab.engine.distributed.rank_sync import MainRankSync
from wlab.engine.distributed.sharded_sync import ShardedRankSync
from wlab.engine.edits.reply import Reply
from wlab.engine.history import editor, recovery
from wlab.engine.history.recovery import RecoveryPlan
from wlab.engine.history.run_history import RunHistory
from wlab.engine.inspection import nan_tracing
from wlab.engine.inspection.doctor import stats
from wlab.engine.inspection.doctor.checkup import Checkup
from wlab.engine.inspection.doctor.findings import Findings
from wlab.engine.inspection.doctor.ranks import RankChecksums
from wlab.engine.inspection.doctor.symptoms import Examination
from wlab.engine.training.evaluation import SeenEvaluation
from wlab.engine.training.evaluator import Evaluator
from wlab.engine.training.health.health_log import HealthLog
from wlab.engine.training.nan_guard import Fault, Faulted, LeftOut
from wlab.engine.training.scoring import RunBatch
from wlab.engine.training.step_hooks import HEALTH, StepHooks
from wlab.engine.training.step_metrics import StepMetrics
from wlab.engine.training.task import Forward
from wlab.engine.training.tokens.texts import Texts
from wlab.errors import NoServer, WlabError
from wlab.surgery.rng import CPU
from wlab.text import count


class Run:
    status: Status

    def __init__(
        self,
        history: RunHistory,
        notes: list[str],
        unsupported: Unsupported,
        *,
        paused: bool = False,
        unattended: bool = False,
        control_group: ControlGroup | None = None,
    ) -> None:
        """An unattended run ends at its step limit, and at a fault."""
        self.history, self.state, self.metrics_log = history, history.state, history.metrics_log
        self.notes = notes + capabilities.notes(unsupported)
        sync = ShardedRankSync if self.state.sharded else MainRankSync
        self.rank_sync = sync(control_group, self.state) if control_group else None
        self.step_hooks = StepHooks(self.state, nan_tracing.diagnose, self.rank_sync)
        self._unattended = unattended
        self._closing = self._closed = False
        self.is_temporary = False  # its folder is thrown away, so its end is not saved
        self._between_steps = False  # only then do the other ranks listen
        self._command_queue = CommandQueue()
        self._control = RunControl(history, self._command_queue, paused=paused)
        self._step_metrics = StepMetrics(self.state, self.metrics_log)
        self._health = HealthLog(self.state, self.metrics_log, control_group.size if control_group else 1)
        if self.rank_sync:
            self.rank_sync.add_health = self._health.add_shard
        self._evaluator = Evaluator(self.state)
        self.after_next_step: Callable[[], object] | None = None  # called once
        watching = self.rank_sync.watching if self.rank_sync else None
        self.debugger = Debugger(
            history, self._control, self._command_queue, self._wait_in_step, watching, unattended=unattended
        )
        self._components = Components(
            history,
            self._control,
            self.step_hooks,
            self._step_metrics,
            self._evaluator,
            self._command_queue,
            self.debugger,
        )
        self._dispatcher = Dispatcher(self._components, unsupported)
        self._shrinker = self._dispatcher.shrinker
        self._shrinker.show_progress = lambda now: setattr(self, "status", self.status._replace(shrink=now))
        self._evaluation = EvaluationRunner(self._components, self._fail, self._advance_schedule)
        self.findings = Findings(self.state, self.metrics_log)
        self.checkup = Checkup(self.state, self.step_hooks, self.findings, self._user_files)
        self.checkup.is_suspended = lambda: self.is_on_a_job
        if self.rank_sync:
            self.rank_sync.take_checksums = RankChecksums(self.state, self.step_hooks).take
            self.rank_sync.compare_checksums = partial(self.checkup.attempt, self.checkup.ranks.compare)
        self._rules = RuleRunner(self._components, self._dispatcher)
        self._judge = StepJudge(self._components, self._rules, self.findings)
        self.step_hooks.judge, self._step_metrics.recorded = self._judge.before_update, self._rules.after_metrics
        self._left_boundary_at: float | None = None
        self._saver = RunSaver(history, self._control, self._dispatcher)
        history.checkpoints.call_soon = self._call_soon
        self._publish()

    # From any thread

    def submit(self, command: Command) -> Future[Any]:
        return self._command_queue.post(command)

    def request_stop(self) -> None:
        """Safe in a signal handler. The run saves and ends at the next boundary."""
        self._saver.must_stop = self._control.stopping = True
        self._command_queue.wake()

    def request_checkpoint(self) -> None:
        """Safe in a signal handler. The run saves at the next boundary, and goes on."""
        self._control.checkpoint_due = True
        self._command_queue.wake()

    @property
    def stopping(self) -> bool:
        return self._control.stopping

    @property
    def job(self) -> Job | None:
        return self._control.job

    @property
    def is_on_a_job(self) -> bool:
        return self._control.job is not None

    @property
    def step_samples(self) -> StepSamples:
        return self._step_metrics.step_samples

    def texts(self, origin: str) -> Texts:
        return self._step_metrics.texts if origin == "train" else self._evaluator.latest.texts or Texts()

    @property
    def is_waiting(self) -> bool:
        """For a command, while it is paused."""
        return self._command_queue.waiting

    @property
    def paused(self) -> bool:
        return self._control.paused

    @property
    def needs_attention(self) -> bool:
        """A rule has given up."""
        return self._control.needs_attention

    @property
    def pauses(self) -> int:
        return self._control.pauses

    def cancel_steps(self, future: Future[Any]) -> None:
        """Whoever asked for these steps has gone: pause after the current one."""
        self._shrinker.abandon(future)
        if (stepping := self._control.stepping) and stepping.future is future:
            stepping.end = stepping.start
        elif self.debugger.running_to_node:
            self._call_soon(partial(self.debugger.cancel_run_to_node, "the request was cancelled.", future))

    def _call_soon(self, function: Callable[[], object]) -> None:
        """Have the training thread call this, unless the run has ended."""
        with suppress(NoServer):
            self.submit(Read(lambda _: function()))

    # The boundary

    def before_step(self) -> bool:
        """Returns True when it is time for a step, and False when the run is to end."""
        if stepping := self.between_steps():
            self.begin_step()
        return stepping

    def between_steps(self) -> bool:
        """The first half of `before_step`, for a loop that runs code of its own before the forward pass."""
        self._between_steps = True
        self.step_hooks.attempt(HEALTH, self._record_health, False)
        if self._left_boundary_at is not None and self._control.job is None:
            self.history.recent_states.trained_seconds += time.perf_counter() - self._left_boundary_at
        if self.rank_sync and self.rank_sync.arrive():
            if isinstance(self._control.job, Trial):  # a signal has come
                self._perform(self._control.job.abort)
            self._control.checkpoint_due = True
        if call := self.after_next_step:
            self.after_next_step = None
            call()
        if self.checkup.is_due:
            self._perform(self.checkup.between_steps)
        while True:
            self._fire_rules()  # ahead of any command, which could change the batch that a rule is to skip
            if self._answer_commands(wait=False):
                self._fire_rules()
            if self.step_hooks.fused.unconfirmed and (self.debugger.wants_step or self._next_work()):
                self._settle_fused_step()
            self._shrinker.notice_interruption()
            stepping = not self._control.stopping
            if stepping and (work := self._next_work()):
                stepping = False
                self._perform(work)  # which, while the run is paused, answers commands too
            if self._dispatcher.stop_may_be_refused and not self._saver.must_stop:
                self._perform(self._saver.save_or_refuse_stop)
            self._publish()
            ending = not stepping and self._control.stopping
            if self.rank_sync:
                if stepping:
                    judges_average = self.step_hooks.averages_later and "grad-norm" in self._rules.conditions.names
                    branch = self.metrics_log.branch
                    self.rank_sync.order_step(self.debugger.for_ranks, branch, self.is_on_a_job, judges_average)
                elif ending:
                    self.rank_sync.dismiss()
                if lost := self.rank_sync.lost:
                    self._control.stopping = True
                    self._control.fail(Fault(self.state.step + 1, str(lost), skippable=False))
                    stepping, ending = False, True
            if stepping or ending:
                self._between_steps, self._left_boundary_at = False, time.perf_counter()
                self.step_hooks.timer.begin_cycle()
                return stepping

    def begin_step(self) -> None:
        self.step_hooks.begin()

    def next_batch(self) -> Batch:
        """From here to the update, the debugger may suspend the step, or leave it by raising Interrupted."""
        batch = self.step_hooks.next_batch()
        self.debugger.begin(batch)
        return batch

    def next_micro_batch(self, micro_batch: Batch) -> None:
        self.debugger.next_micro_batch(micro_batch)

    def before_backward(self, loss: Tensor, batch: Batch) -> None:
        """In wlab's own loop."""
        if self.checkup.is_active:
            self.checkup.before_backward(loss, batch)

    def test_gradients(self, scale: Tensor | None = None, *, adds: bool = False) -> None:
        """Call this after a backward pass, if the gradients may be clipped before their update."""
        self.debugger.test_gradients(scale, adds=adds)

    def before_update(self, batch: Batch, forward: Forward | None) -> None:
        """Call this after the backward pass. It raises if the loss or a gradient is not finite."""
        hooks = self.step_hooks
        if not self._confirm_fused_step():
            raise Interrupted
        if self.checkup.is_active:
            self.checkup.before_update(self.state.optimizer)
        if self.debugger.has_step:
            self.debugger.after_backward(forward.loss.device if forward else CPU)
            hooks.before_update(batch, forward, self._stop_before_update)
        else:
            self._leave_if_skipped()
            is_judged = self._control.job or self._rules.conditions.look_at_steps
            if forward and not (forward.loss.is_cpu or is_judged) and hooks.can_skip_sync(batch, forward):
                hooks.before_fused_update(batch, forward)
            else:
                hooks.before_update(batch, forward)
        hooks.attempt(HEALTH, self._health.before_update)

    def judge_average(self) -> None:
        """Call this once the ranks' gradients are averaged, if `rank_sync.judges_average`. It may raise LeftOut."""
        assert self.rank_sync
        self.rank_sync.judge_for_all(self._judge.after_averaging)
        self.rank_sync.control_group.send(True)

    def _record_health(self, wait: bool) -> None:
        hooks = self.step_hooks
        for measured in hooks.health.take_arrived(wait=wait) if hooks.health else ():
            self._health.add(measured)
        if (self._between_steps or self._closing) and (cycle := hooks.timer.end_cycle()):
            self._health.step_ended(*cycle)

    def _stop_before_update(self) -> None:
        self.debugger.before_update()
        self._leave_if_skipped()

    def _leave_if_skipped(self) -> None:
        """An own loop's suspended step makes no update if it was let go for a skip or a stop."""
        if self.debugger.released and (self._dispatcher.skip_is_waiting or self._control.stopping):
            raise Interrupted

    def _confirm_fused_step(self) -> bool:
        """Read the flag of a step that had no sync. Returns False if the device has left its update out."""
        if self.step_hooks.fused.unconfirmed is None:
            return True
        if confirmed := self.step_hooks.confirm_fused_step():
            self._step_metrics.add(confirmed[0])
            self._judge.after_fused_step(*confirmed)
        return confirmed is not None

    def _settle_fused_step(self) -> None:
        if not self._confirm_fused_step():
            self._take_back_fused_step()

    def _take_back_fused_step(self) -> None:
        """Its fault is reported when it is taken again."""
        every = self.state.settings.checkpoint_every
        if every and self.state.step % every == 0:
            self._control.checkpoint_due = False
        self.step_hooks.fused.take_back()

    def after_step(self, batch: Batch) -> None:
        state, settings, control = self.state, self.state.settings, self._control
        if result := self.step_hooks.after_update(batch):
            self._step_metrics.add(result)
            self._judge.step_ended(self.step_hooks.figures)
        self._rules.after_step()
        self._evaluator.current = False
        state.eval_due = bool(settings.eval_every) and state.step % settings.eval_every == 0
        control.checkpoint_due = bool(settings.checkpoint_every) and state.step % settings.checkpoint_every == 0
        if control.job:
            control.job.after_step(self.step_hooks.timer.last)
        else:
            self.checkup.after_step(batch)
            if warning := state.schedule.warning():
                self.history.log("warning", warning)
        if state.schedule.scheduler is None:
            return
        self._advance_schedule("step")
        if batch.last:
            self._advance_schedule("epoch")

    def abandon_step(self, error: BaseException) -> None:
        """Take back a step that raised, and stop at a fault."""
        was_updating = self.step_hooks.updating and not isinstance(error, Faulted)  # which comes ahead of the update
        if self.rank_sync and isinstance(error, RankLost):
            self.rank_sync.lost = error
        if self.rank_sync and not self.rank_sync.lost:
            try:
                self.debugger.record_hits_of_failed_step()
            except RankLost as lost:
                self.rank_sync.lost = lost
        if isinstance(error, Exception) and not (was_updating or self.rank_sync) and self.debugger.repeats_step():
            error = Interrupted()  # a watchpoint would have hit before the error
        self.debugger.abandon()
        fault = self.step_hooks.abandon(error)
        if not self._confirm_fused_step():  # this step should not have begun
            self._take_back_fused_step()
        elif isinstance(error, RankLost):  # the next boundary ends the run
            self._control.stopping = True
        elif isinstance(error, LeftOut):
            self._judge.step_ended(None)
        elif isinstance(error, Interrupted):
            if error.fault:
                self._fail(error.fault)
        elif was_updating and self._control.job is None:
            self._perform(partial(self._recover_from_half_an_update, fault))
        else:
            self._fail(fault)

    def _recover_from_half_an_update(self, fault: Fault) -> None:
        """Some weights may have moved already, so the way back is the one that a crash would take."""

        def fail(arrived: bool) -> None:
            if arrived:
                self._fail(fault)

        self.recover(recovery.load_and_plan(self.history, self.state.step), fail)

    # For the doctor

    def examine(self) -> Examination:
        """On the training thread, between two steps."""
        self.checkup.attempt(self.checkup.look_at_loss)
        measured, waiting = stats.measure(self.state), self.step_hooks.timer.waiting
        return Examination(measured, self._control.fault, waiting, self.findings.all(), self.findings.notes())

    def _user_files(self) -> list[str]:
        return frames.user_files() if self.state.task.observed else [self.history.database.meta()["file"]]

    # For a user's own loop

    def evaluate_as(self, seen: SeenEvaluation, runner: Callable[[], RunBatch]) -> None:
        self._evaluator.seen, self._evaluator.runner_of_own_loop = seen, runner

    def evaluation_data(self) -> DataSource | None:
        """A model file's, or what an own loop has been seen to evaluate."""
        if "eval" in self.state.samples:
            return self.state.samples["eval"].source
        return self._evaluator.seen.data() if self._evaluator.seen else None

    def record(self, metrics: dict[str, float]) -> None:
        """Record the script's own numbers at the present step."""
        self._step_metrics.record_now(metrics)
        self.status = self.status._replace(metrics=self.state.metrics, old_metrics=self.state.old_metrics)

    def answer_reads(self) -> None:
        """For a loop that is busy with something other than steps. Commands that change the run go on waiting."""
        self._dispatcher.reads_only = True
        try:
            self._answer_commands(wait=False)
            self._command_queue.send_answers()
        finally:
            self._dispatcher.reads_only = False

    @property
    def has_rule_for_nan(self) -> bool:
        return any(stored.rule.trigger == "nan" for stored in self._rules.conditions.active)

    def update_dropped(self) -> None:
        """The script goes on after a step without its update."""
        self.state.count_dropped_update()
        if self.state.can_repeat_steps and self._control.job is None:
            self._perform(lambda: editor.record_dropped_update(self.history, self._rules.take_skip()))

    def save_for_signal(self, name: str, *, resume: bool, in_step: bool) -> None:
        self._perform(partial(self._saver.save_for_signal, name, in_step=in_step))
        self._command_queue.send_answers()
        if resume and not self._control.at_limit:
            self._control.resume()
            self.debugger.continue_step()
        self.history.write_metrics()

    # Starting and ending

    def resume_from_disk(self) -> None:
        """Load the newest checkpoint, and go on from there to the last edit in the journal."""
        plan = recovery.load_and_plan(self.history)
        self._rules.after_restart()
        if self.state.can_repeat_steps:
            self.history.log("run", f"Resuming from the checkpoint at step {self.state.step:,}.")
            self.recover(plan)
            return
        saved_step = self.state.step
        for edit in plan.actions:
            edit.run(self.state)
        self.state.step = plan.step
        self.history.log("run", f"Resuming with the weights of step {saved_step:,}, and every edit.")
        self.history.checkpoints.save("periodic")
        self._publish()

    def recover(self, plan: RecoveryPlan, then: Callable[[bool], object] = lambda arrived: None) -> None:
        job = RecoveryJob(self._components, plan, then)
        if job.has_arrived:
            job.advance()
        self._publish()

    def close(self, *, save: bool = True, in_step: bool = False) -> None:
        """Save, and refuse the commands that are still waiting. It raises if the checkpoint cannot be written."""
        outcome: Reply | WlabError = closed_error()
        self._closing, save = True, save and not self.is_temporary
        self.step_hooks.timer.interrupt_cycle()
        try:
            if self.rank_sync and save and not self.history.checkpoints.is_saved:
                self.rank_sync.before_closing(in_step=in_step)
            outcome = self._perform(partial(self._saver.save_at_exit, save=save))
        except WlabError as error:
            outcome = error
            raise
        finally:
            self._closed = True
            if self.rank_sync:
                self.rank_sync.close()
            if self.state.has("position"):
                self.state.batches.close()
            self._evaluator.close()
            self.history.recent_states.close()
            self._control.interrupt_steps("the run was stopped.")
            self._dispatcher.close(outcome)
            self._publish()

    # Between steps

    def _perform(self, work: Callable[[], Any]) -> Any:
        """Everything that is not a step goes through here, so that it finds the records of all earlier steps."""
        self._settle_fused_step()
        self._step_metrics.flush()
        self.step_hooks.attempt(HEALTH, self._record_health, True)
        try:
            return work()
        finally:
            self.history.checkpoints.return_memory()

    def _answer_commands(self, *, wait: bool) -> bool:
        """Returns whether there were any."""
        commands = self._dispatcher.take_ready(wait=wait)
        for command, future in commands:
            self._perform(partial(self._dispatcher.carry_out, command, future))
            self._publish()
        return bool(commands)

    def _fire_rules(self) -> None:
        while self._rules.is_due():
            self._perform(self._rules.act)
            self._publish()

    def _next_work(self) -> Callable[[], object] | None:
        """What comes next, or None if that is a step."""
        state, control, job = self.state, self._control, self._control.job
        if job and control.fault is None and (job.cancelled or not self._evaluator.busy):
            return None if job.wants_step else job.advance
        if self._evaluator.busy:
            return self._evaluation.evaluate_a_batch
        if control.fault is not None:
            return self._saver.save_periodic if control.checkpoint_due and not job else self._idle
        if state.eval_due:
            return self._evaluator.start
        if control.checkpoint_due:
            return self._saver.save_periodic
        if self._shrinker.is_due and (control.stepping or not control.paused):
            return self._shrinker.advance
        if self.history.recent_states.is_due:
            return self.history.recent_states.save
        if self.debugger.running_to_node or self.debugger.reentering:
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
        self.history.write_metrics()
        self._publish()
        self._answer_commands(wait=not control.stopping)

    def _finish_stepping(self) -> None:
        """The reply to `wlab step` promises that the run folder shows these steps."""
        self.history.checkpoints.wait()
        self.history.write_metrics()
        self._control.finish_steps()

    def _pause_at_limit(self) -> None:
        settings = self.state.settings
        self._control.paused = True
        self.history.log("run", f"Reached the limit of {count(settings.limit or 0, 'step')}.")
        if settings.eval_every and not self._evaluator.current:
            self._evaluator.start()

    def _advance_schedule(self, interval: str, *measure: float) -> None:
        try:
            self.state.schedule.advance(interval, *measure)
        except Exception as error:  # the user's scheduler
            fault = Fault.of(self.state.step, f"The scheduler, after step {self.state.step:,}", error)
            if self._control.job is None:
                message = f"{fault.message}\nIf you resume, training goes on at the last learning rate."
                self._fail(replace(fault, message=message, skippable=False))

    def _fail(self, fault: Fault) -> None:
        job = self._control.job
        if not (job.handle_fault(fault) if job else self._rules.rescues_from(fault)):
            self._control.fail(fault)
            self.debugger.continue_step()
            self.debugger.cancel_run_to_node(f"the run stopped at a fault. {fault.in_full}", code="fault")

    def _wait_in_step(self) -> bool:
        """Answer commands for a moment, inside a suspended step. Returns False if one of them needs the boundary."""
        self._perform(self._publish)
        if not (self._dispatcher.needs_boundary or self._control.stopping):
            self._answer_commands(wait=True)
        self.step_hooks.timer.begin()
        self.step_hooks.timer.interrupt_cycle()
        return not (self._control.stopping or (self._dispatcher.needs_boundary and self.debugger.suspension))

    def _publish(self) -> None:
        """Replies go out after the status, so that a read after a reply sees its effect."""
        if self.rank_sync and self._between_steps and not self._closed:
            self.rank_sync.update()
        self.status = status_of(self._components, closed=self._closed)
        self._command_queue.send_answers()
