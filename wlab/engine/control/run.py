"""A run, as a training loop sees it. That calls `before_step`, `before_update` and `after_step`, or `abandon_step`.

Only these and the boundary between two steps change the model.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from wlab import frames
from wlab.engine.control import capabilities
from wlab.engine.control.boundary import Boundary
from wlab.engine.control.capabilities import Unsupported
from wlab.engine.control.command_queue import CommandQueue, closed_error
from wlab.engine.control.commands import Command, Read
from wlab.engine.control.components import Components
from wlab.engine.control.debugger import Debugger, Interrupted
from wlab.engine.control.dispatcher import Dispatcher
from wlab.engine.control.jobs import Job
from wlab.engine.control.recovery_job import RecoveryJob
from wlab.engine.control.rules.runner import RuleRunner
from wlab.engine.control.run_control import RunControl
from wlab.engine.control.status import Status
from wlab.engine.control.step_judge import StepJudge
from wlab.engine.control.step_records import StepRecords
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
from wlab.engine.training.model_hooks import HEALTH
from wlab.engine.training.nan_guard import Fault, Faulted, LeftOut
from wlab.engine.training.scoring import RunBatch
from wlab.engine.training.step_hooks import StepHooks
from wlab.engine.training.step_metrics import StepMetrics
from wlab.engine.training.task import Forward
from wlab.engine.training.tokens.texts import Texts
from wlab.errors import NoServer, WlabError
from wlab.surgery.rng import CPU


class Run:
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
        self.step_hooks = hooks = StepHooks(self.state, nan_tracing.diagnose, self.rank_sync)
        self.is_temporary = False  # its folder is thrown away, so its end is not saved
        self._command_queue = queue = CommandQueue()
        self._control = control = RunControl(history, queue, paused=paused)
        self._step_metrics, self._evaluator = StepMetrics(self.state, self.metrics_log), Evaluator(self.state)
        self._health = HealthLog(self.state, self.metrics_log, control_group.size if control_group else 1)
        watching = self.rank_sync.watching if self.rank_sync else None
        self.debugger = Debugger(
            history, control, queue, lambda: self.boundary.wait_in_step(), watching, unattended=unattended
        )
        components = Components(history, control, hooks, self._step_metrics, self._evaluator, queue, self.debugger)
        self._components, self._dispatcher = components, Dispatcher(components, unsupported)
        self.findings = Findings(self.state, self.metrics_log)
        self.checkup = Checkup(self.state, hooks, self.findings, self._user_files)
        self.checkup.is_suspended = lambda: self.is_on_a_job
        if self.rank_sync:
            self.rank_sync.add_health = self._health.add_shard
            self.rank_sync.take_checksums = RankChecksums(self.state, hooks).take
            self.rank_sync.compare_checksums = partial(self.checkup.attempt, self.checkup.ranks.compare)
        self._rules = RuleRunner(components, self._dispatcher)
        self._judge = StepJudge(components, self._rules, self.findings)
        hooks.judge, self._step_metrics.recorded = self._judge.before_update, self._rules.after_metrics
        self._records = StepRecords(components, self._health, self._judge)
        self.boundary: Boundary = Boundary(
            components,
            self._dispatcher,
            self._rules,
            self._records,
            self._health,
            self.checkup,
            self.rank_sync,
            unattended=unattended,
        )
        # A loop that runs code of its own before the forward pass calls these two in place of `before_step`.
        self.between_steps, self.begin_step = self.boundary.between_steps, hooks.begin
        history.checkpoints.call_soon = self._call_soon

    # From any thread

    @property
    def status(self) -> Status:
        return self.boundary.status

    def submit(self, command: Command) -> Future[Any]:
        return self._command_queue.post(command)

    def request_stop(self) -> None:
        """Safe in a signal handler. The run saves and ends at the next boundary."""
        self.boundary.saver.must_stop = self._control.stopping = True
        self._command_queue.wake()

    def request_checkpoint(self) -> None:
        """Safe in a signal handler. The run saves at the next boundary, or after a job, and goes on."""
        self._control.checkpoint_due = self._control.checkpoint_requested = True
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
        self._dispatcher.shrinker.abandon(future)
        if (stepping := self._control.stepping) and stepping.future is future:
            stepping.end = stepping.start
        elif self.debugger.running_to_node:
            self._call_soon(partial(self.debugger.cancel_run_to_node, "the request was cancelled.", future))

    def _call_soon(self, function: Callable[[], object]) -> None:
        """Have the training thread call this, unless the run has ended."""
        with suppress(NoServer):
            self.submit(Read(lambda _: function()))

    # A step

    def before_step(self) -> bool:
        """Returns True when it is time for a step, and False when the run is to end."""
        if stepping := self.between_steps():
            self.begin_step()
        return stepping

    @property
    def is_quiet(self) -> bool:
        """Whether the debugger has no use for the step under way."""
        return self.boundary.is_quiet

    def next_batch(self) -> Batch:
        """From here to the update, the debugger may suspend the step, or leave it by raising Interrupted."""
        batch = self.step_hooks.next_batch()
        if not self.boundary.is_quiet:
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
        if not self.boundary.is_quiet:
            self.debugger.test_gradients(scale, adds=adds)

    def before_update(self, batch: Batch, forward: Forward | None) -> None:
        """Call this after the backward pass. It raises if the loss or a gradient is not finite."""
        hooks = self.step_hooks
        if hooks.fused.unconfirmed and not self._records.confirm_fused_step():
            raise Interrupted
        if self.checkup.is_active:
            self.checkup.before_update(self.state.optimizer)
        if self.boundary.is_quiet and (forward is None or forward.loss.is_cpu):
            hooks.before_update(batch, forward)
        elif self.debugger.has_step:
            self.debugger.after_backward(forward.loss.device if forward else CPU)
            hooks.before_update(batch, forward, self._stop_before_update)
        else:
            self._leave_if_skipped()
            is_judged = self._control.job or self._rules.conditions.look_at_steps
            if forward and not (forward.loss.is_cpu or is_judged) and hooks.can_skip_sync(batch, forward):
                hooks.before_fused_update(batch, forward)
            else:
                hooks.before_update(batch, forward)
        if time.monotonic() >= self._health.next_point_at:
            hooks.attempt(HEALTH, self._health.before_update)

    def judge_average(self) -> None:
        """Call this once the ranks' gradients are averaged, if `rank_sync.judges_average`. It may raise LeftOut."""
        assert self.rank_sync
        self.rank_sync.judge_for_all(self._judge.after_averaging)
        self.rank_sync.control_group.send(True)

    def _stop_before_update(self) -> None:
        self.debugger.before_update()
        self._leave_if_skipped()

    def _leave_if_skipped(self) -> None:
        """An own loop's suspended step makes no update if it was let go for a skip or a stop."""
        if self.debugger.released and (self._dispatcher.skip_is_waiting or self._control.stopping):
            raise Interrupted

    def after_step(self, batch: Batch) -> None:
        state, settings, control = self.state, self.state.settings, self._control
        if result := self.step_hooks.after_update(batch):
            self._step_metrics.add(result)
            self._judge.step_ended(self.step_hooks.figures)
        if not self.boundary.is_quiet:
            self._rules.after_step()
        self._evaluator.current = False
        state.eval_due = bool(settings.eval_every) and state.step % settings.eval_every == 0
        if settings.checkpoint_every and state.step % settings.checkpoint_every == 0:
            control.checkpoint_due = True  # it is never cleared here, since a signal may have set it during the step
        if control.job:
            control.job.after_step(self.step_hooks.timer.last)
        else:
            self.checkup.after_step(batch)
            if not self.boundary.is_quiet and (warning := state.schedule.warning()):
                self.history.log("warning", warning)
            if state.task.observed:  # a script may take long to get to the next boundary
                self.boundary.publish_progress()
        if state.schedule.scheduler is None:
            return
        self.boundary.advance_schedule("step")
        if batch.last:
            self.boundary.advance_schedule("epoch")

    def abandon_step(self, error: BaseException) -> None:
        """Take back a step that raised, and stop at a fault."""
        self.boundary.require_full()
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
        if not self._records.confirm_fused_step():  # this step should not have begun
            self._records.take_back_fused_step()
        elif isinstance(error, RankLost):  # the next boundary ends the run
            self._control.stopping = True
        elif isinstance(error, LeftOut):
            self._judge.step_ended(None)
        elif isinstance(error, Interrupted):
            if error.fault:
                self.boundary.fail(error.fault)
        elif was_updating and self._control.job is None:
            self.boundary.perform(partial(self._recover_from_half_an_update, fault))
        else:
            self.boundary.fail(fault)

    def _recover_from_half_an_update(self, fault: Fault) -> None:
        """Some weights may have moved already, so the way back is the one that a crash would take."""

        def fail(arrived: bool) -> None:
            if arrived:
                self.boundary.fail(fault)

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
        self.boundary.publish_metrics()

    def answer_reads(self) -> None:
        """For a loop that is busy with something other than steps. Commands that change the run go on waiting."""
        self._dispatcher.reads_only = True
        try:
            self.boundary.answer_commands(wait=False)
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
            self.boundary.perform(lambda: editor.record_dropped_update(self.history, self._rules.take_skip()))

    def save_for_signal(self, name: str, *, resume: bool, in_step: bool) -> None:
        self.boundary.perform(partial(self.boundary.saver.save_for_signal, name, in_step=in_step))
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
        self.boundary.publish()

    def recover(self, plan: RecoveryPlan, then: Callable[[bool], object] = lambda arrived: None) -> None:
        self.boundary.require_full()
        job = RecoveryJob(self._components, plan, then)
        if job.has_arrived:
            job.advance()
        self.boundary.publish()

    def close(self, *, save: bool = True, in_step: bool = False) -> None:
        """Save, and refuse the commands that are still waiting. It raises if the checkpoint cannot be written."""
        outcome: Reply | WlabError = closed_error()
        self.boundary.is_closing, save = True, save and not self.is_temporary
        self.step_hooks.timer.interrupt_cycle()
        self._records.close()
        try:
            if self.rank_sync and save and not self.history.checkpoints.is_saved:
                self.rank_sync.before_closing(in_step=in_step)
            outcome = self.boundary.perform(partial(self.boundary.saver.save_at_exit, save=save))
        except WlabError as error:
            outcome = error
            raise
        finally:
            self.boundary.is_closed = True
            if self.rank_sync:
                self.rank_sync.close()
            if self.state.has("position"):
                self.state.batches.close()
            self._evaluator.close()
            self.history.recent_states.close()
            self._control.interrupt_steps("the run was stopped.")
            self._dispatcher.close(outcome)
            self.boundary.publish()
