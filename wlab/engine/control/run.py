"""The step boundary. A training loop calls `before_step`, `before_update` and `after_step`, or `abandon_step`.

Between two steps the run answers commands, evaluates, saves and waits. Nothing else changes the model.
"""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from wlab.engine.control import capabilities
from wlab.engine.control.command_queue import CommandQueue, closed_error
from wlab.engine.control.commands import Command, Read, Reply
from wlab.engine.control.debugger import Debugger, Interrupted
from wlab.engine.control.dispatcher import Dispatcher
from wlab.engine.control.jobs import Components, Job, Recovery, RecoveryPlan
from wlab.engine.control.run_control import RunControl
from wlab.engine.control.status import Status, summary
from wlab.engine.data.batches import Batch
from wlab.engine.distributed.control_group import ControlGroup, RankLost
from wlab.engine.distributed.rank_sync import MainRankSync
from wlab.engine.history.editor import Editor
from wlab.engine.training.evaluation import Evaluator
from wlab.engine.training.nan_guard import Fault
from wlab.engine.training.step_hooks import StepHooks
from wlab.engine.training.task import Forward
from wlab.errors import Refused, WlabError
from wlab.text import count


class Run:
    status: Status

    def __init__(
        self,
        editor: Editor,
        notes: list[str],
        *,
        paused: bool = False,
        unattended: bool = False,
        control_group: ControlGroup | None = None,
    ) -> None:
        """An unattended run ends at its step limit, and at a fault."""
        self.editor, self.state, self.history, self.notes = editor, editor.state, editor.history, notes
        notes += capabilities.notes(self.state.unsupported)
        self.rank_sync = MainRankSync(control_group, self.state) if control_group else None
        self._between = False  # only then do the other ranks listen
        self._unattended, self._closed = unattended, False
        self._command_queue = CommandQueue()
        editor.checkpoint_manager.wake = self._command_queue.wake
        self._control = RunControl(editor, self._command_queue, paused=paused)
        self.step_hooks = StepHooks(self.state, self.history.record, self.rank_sync)
        self._evaluator = Evaluator(self.state)
        self.debugger = Debugger(
            editor, self._control, self._command_queue, self.step_hooks.modules, self._wait_in_step
        )
        self.debugger.unattended = unattended
        self._components = Components(
            editor, self._control, self.step_hooks, self._evaluator, self._command_queue, self.debugger
        )
        self._dispatcher = Dispatcher(self._components)
        self.timer = self.step_hooks.timer
        self._publish()

    # From any thread

    def submit(self, command: Command) -> Future[Any]:
        return self._command_queue.post(command)

    def request_stop(self) -> None:
        """Safe in a signal handler. The run saves and ends at the next boundary."""
        self._control.stopping = True
        self._command_queue.wake()

    @property
    def stopping(self) -> bool:
        return self._control.stopping

    @property
    def job(self) -> Job | None:
        return self._control.job

    @property
    def pauses(self) -> int:
        return self._control.pauses

    def cancel_steps(self, future: Future[Any]) -> None:
        """Whoever asked for these steps has gone: pause after the current one."""
        if (stepping := self._control.stepping) and stepping.future is future:
            stepping.end = stepping.start
        elif self.debugger.seeking:
            self.submit(Read(lambda _: self.debugger.give_up("the request was cancelled.", future)))

    # The boundary

    def before_step(self) -> bool:
        """Returns True when it is time for a step, and False when the run is to end."""
        if stepping := self.between_steps():
            self.begin_step()
        return stepping

    def between_steps(self) -> bool:
        """The first half of `before_step`, for a loop that runs code of its own ahead of the forward pass."""
        self._between = True
        while True:
            self.editor.checkpoint_manager.settle(wait=False)
            self._answer(wait=False)
            stepping = not self._control.stopping and self._next_is_a_step()
            self._publish()
            ending = not stepping and self._control.stopping
            if self.rank_sync:
                self.rank_sync.order_step() if stepping else self.rank_sync.dismiss() if ending else None
                if self.rank_sync.lost:
                    self._lose(self.rank_sync.lost)
                    stepping, ending = False, True
            if stepping or ending:
                self._between = False
                return stepping

    def begin_step(self) -> None:
        self.step_hooks.begin()

    def record(self, metrics: dict[str, float]) -> None:
        """A user's own numbers, at the present step."""
        self.step_hooks.emit(self.state.step, self.state.age, metrics)
        self.status = self.status._replace(metrics=self.state.metrics)

    def answer_reads(self) -> None:
        """For a user's own loop that is busy with something else than steps. Other commands go on waiting."""
        self.editor.checkpoint_manager.settle(wait=False)
        self._dispatcher.reads_only = True
        try:
            self._answer(wait=False)
            self._command_queue.send_answers()
        finally:
            self._dispatcher.reads_only = False

    def next_batch(self) -> Batch:
        """From here to the update, the debugger may suspend the step, or leave it by raising Interrupted."""
        batch = self.step_hooks.next_batch()
        self.debugger.begin(batch, self.step_hooks.unmeasured)
        return batch

    def next_part(self, part: Batch) -> None:
        self.debugger.next_part(part)

    def before_update(self, batch: Batch, result: Forward | None) -> None:
        """Call after the backward pass. It raises if the loss or a gradient is not finite."""
        self.debugger.before_update()
        if self.debugger.released and self._dispatcher.skips:
            raise Interrupted
        self.step_hooks.before_update(batch, result)

    def after_step(self, batch: Batch) -> None:
        state, every = self.state, self.state.settings
        self.step_hooks.after_update(batch)
        self.editor.checkpoint_manager.moved_on()
        self._evaluator.current = False
        state.eval_due = bool(every.eval_every) and state.step % every.eval_every == 0
        self._control.checkpoint_due = bool(every.checkpoint_every) and state.step % every.checkpoint_every == 0
        self._advance_schedule("step")
        if batch.last:
            self._advance_schedule("epoch")

    def abandon_step(self, error: BaseException) -> None:
        """Take back a step that raised, and stop at a fault."""
        updating = self.step_hooks.updating
        if self.rank_sync and isinstance(error, RankLost):
            self.rank_sync.lost = error
        self.debugger.abandon()
        fault = self.step_hooks.abandon(error)
        if isinstance(error, RankLost):  # the next boundary ends the run
            self._control.stopping = True
        elif isinstance(error, Interrupted):
            self._fail(error.fault) if error.fault else None
        elif updating and self._control.job is None:
            # Some weights may have moved already. The way back is the one that a crash would take.
            self.step_hooks.step_metrics.flush()
            self.recover(self.editor.recover(self.state.step), lambda arrived: self._fail(fault) if arrived else None)
        else:
            self._fail(fault)

    def recover(self, plan: RecoveryPlan, then: Callable[[bool], object] = lambda arrived: None) -> None:
        recovery = Recovery(self._components, plan, then)
        if not plan.stops and plan.step <= self.state.step:
            recovery.advance()
        self._publish()

    def close(self, *, save: bool = True) -> None:
        """Save, and turn away whoever is still waiting. It raises if the checkpoint cannot be written."""
        outcome: Reply | WlabError = closed_error()
        try:
            self.step_hooks.step_metrics.flush()
            self.editor.checkpoint_manager.settle()
            job = self._control.job
            number = self.editor.checkpoint_manager.save("exit") if save and (job is None or job.abort()) else None
            kept = (
                f"Checkpoint {number} holds it."
                if number
                else "Not saved: it will go on from its last checkpoint or edit."
            )
            outcome = self.editor.stamp(Reply(f"Stopped. {kept}", checkpoint=number))
            self.editor.log("run", outcome.message)
        except WlabError as error:
            outcome = error
            raise
        finally:
            self._closed = True
            self.state.batch_iterator.close()
            self._evaluator.close()
            self._control.interrupt_steps("the run was stopped.")
            self._dispatcher.close(outcome)
            self._publish()

    # Between steps

    def _lose(self, error: RankLost) -> None:
        self._control.stopping = True
        self.step_hooks.step_metrics.flush()
        self._control.fail(Fault(self.state.step + 1, str(error), skippable=False))

    def _publish(self) -> None:
        """Replies go out after the status, so that a read after a reply sees its effect."""
        if self.rank_sync and self._between and not self._closed:
            self.rank_sync.update()
        state, schedule, control = self.state, self.state.schedule, self._control
        suspension = None if self._closed else self.debugger.suspension
        if self._closed or control.fault is not None:
            phase = "stopped" if self._closed else "fault"
        elif suspension and not control.job:
            phase = "suspended"
        elif control.job or self._evaluator.busy:
            phase = control.job.phase if control.job else "evaluating"
        else:
            phase = "paused" if control.paused and not (control.stepping or self.debugger.seeking) else "training"
        self.status = Status(
            *(phase, state.step, state.batch_iterator.epoch, state.age, state.settings, schedule.rate, schedule.scale),
            self.step_hooks.timer.speed if phase not in ("paused", "suspended", "fault", "stopped") else 0.0,
            *(state.metrics, state.train.denied, self.history.branch, self.editor.journal.layout_version),
            *(control.fault, len(state.train.relabels), suspension),
        )
        self._command_queue.send_answers()

    def _next_is_a_step(self) -> bool:
        """If it is not, do the one thing that comes first, or wait for a command."""
        state, control = self.state, self._control
        if control.job and control.fault is None and (control.job.cancelled or not self._evaluator.busy):
            return control.job.advance()
        if self._evaluator.busy:
            self._evaluate_a_batch()
        elif control.fault is not None:
            self._control.stopping |= self._unattended
            self._rest()
        elif state.eval_due:
            self._start_evaluation()
        elif self._control.checkpoint_due:
            self._checkpoint()
        elif self.debugger.seeking or self.debugger.returning:
            return True
        elif control.stepping:
            if state.step < control.stepping.end:
                return True
            self.step_hooks.step_metrics.flush()
            self.editor.checkpoint_manager.settle()
            self.history.save(state.step, state.age)  # ahead of the reply, since `wlab history` reads the database
            control.finish_steps(control.stepping)
        elif control.at_limit and not control.paused:
            control.paused = True
            self.editor.log("run", f"Reached the limit of {count(state.settings.limit or 0, 'step')}.")
            if state.settings.eval_every and not self._evaluator.current:
                self._start_evaluation()
        elif control.paused:
            self._control.stopping |= self._unattended and control.at_limit
            self._rest()
        else:
            return True
        return False

    def _rest(self) -> None:
        self.step_hooks.step_metrics.flush()
        self.history.save(self.state.step, self.state.age)
        self._publish()
        self._answer(wait=not self._control.stopping)

    def _checkpoint(self) -> None:
        self._control.checkpoint_due = False
        self.step_hooks.step_metrics.flush()

        def warn(outcome: int | Refused) -> None:
            if isinstance(outcome, Refused):
                self.editor.log("warning", f"{outcome} Training goes on.")

        try:
            self.editor.checkpoint_manager.save_meanwhile("periodic", warn)
        except Refused as error:
            warn(error)

    def _advance_schedule(self, interval: str, *measure: float) -> None:
        try:
            self.state.schedule.advance(interval, *measure)
        except Exception as error:  # the user's scheduler
            fault = Fault.of(self.state.step, f"The scheduler, after step {self.state.step:,}", error)
            if self._control.job is None:
                message = f"{fault.message}\nResuming trains on at the last rate."
                self._fail(replace(fault, message=message, skippable=False))

    def _fail(self, fault: Fault) -> None:
        self.step_hooks.step_metrics.flush()
        if not (self._control.job and self._control.job.absorbs(fault)):
            self._control.fail(fault)
            self.debugger.go_on()
            self.debugger.give_up(f"the run stopped at a fault. {fault.in_full}", code="fault")

    def _start_evaluation(self) -> None:
        self.step_hooks.step_metrics.flush()
        self._evaluator.start()

    def _evaluate_a_batch(self) -> None:
        state = self.state
        outcome: Reply | WlabError
        try:
            metrics = self._evaluator.advance()
        except Exception as error:  # the user's data, model or metrics
            fault = replace(Fault.of(state.step, f"Evaluating at step {state.step:,}", error), samples=[])
            outcome = Refused(fault.in_full, code="user_code_failed")
            if (state.eval_due or self._control.job) and self._control.fault is None:
                self._fail(fault)
            else:
                self.editor.log("warning", fault.in_full)
        else:
            if metrics is None:
                return
            self.step_hooks.emit(state.step, state.age, metrics | {"model-params": state.network.count_parameters()})
            if self._control.job is None:
                self.editor.log("eval", summary(metrics))
            if state.eval_due:  # only this kind feeds the scheduler, or asking for an evaluation would change the run
                state.eval_due = False
                self.editor.checkpoint_manager.moved_on()
                if state.schedule.interval == "evaluation":
                    self._advance_schedule("evaluation", state.schedule.plateau_measure(metrics))
                    state.tell_ranks()
            outcome = self.editor.stamp(Reply(f"Evaluated: {summary(metrics)}.", changed=False, values=metrics))
        while self._evaluator.waiters:
            self._command_queue.answer(self._evaluator.waiters.pop(), outcome)

    def _wait_in_step(self) -> bool:
        self.editor.checkpoint_manager.settle(wait=False)
        self.step_hooks.step_metrics.flush()
        self._publish()
        if not (self._dispatcher.needs_boundary or self._control.stopping):
            self._answer(wait=True)
        self.timer.begin()
        return not (self._control.stopping or (self._dispatcher.needs_boundary and self.debugger.suspension))

    def _answer(self, *, wait: bool) -> None:
        for queued in self._dispatcher.take_ready(wait=wait):
            self._dispatcher.carry_out(*queued)
            self._publish()
