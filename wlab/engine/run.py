"""The step boundary. A training loop calls `before_step`, `before_update` and `after_step`, or `abandon_step`.

Between two steps the run answers commands, evaluates, saves and waits. Nothing else changes the model.
"""

from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from wlab import frames
from wlab.engine.commands import Command, Control, Edit, Read, Reply, Restore, SkipBatch, Together, WeightEdit
from wlab.engine.controls import Controls
from wlab.engine.evaluation import Evaluator
from wlab.engine.feed import Batch
from wlab.engine.guard import Fault
from wlab.engine.keeper import Keeper, Recovery
from wlab.engine.mailbox import Letter, Mailbox, closed_error
from wlab.engine.status import Speedometer, Status, summary
from wlab.engine.stepper import Stepper
from wlab.engine.task import Forward
from wlab.engine.weight_edits import DESTROYING, RESHAPING
from wlab.errors import Refused, WlabError
from wlab.text import count


class Run:
    def __init__(self, keeper: Keeper, notes: list[str], *, paused: bool = False, unattended: bool = False) -> None:
        """An unattended run ends at its step limit, and at a fault."""
        self.keeper, self.state, self.history, self.notes = keeper, keeper.state, keeper.history, notes
        self._unattended, self._stopping, self._closed = unattended, False, False
        self._mailbox = Mailbox()
        self._controls = Controls(keeper, self._mailbox, paused=paused)
        self._stepper = Stepper(self.state, self.history)
        self._evaluator = Evaluator(self.state)
        self._speedometer = Speedometer()
        self._stop_waiters: list[Future[Any]] = []
        self._checkpoint_due = False
        self._recovery: Recovery | None = None
        self._deferred: list[Letter] = []  # commands that wait for the end of a recovery
        self._fault_after_recovery: Fault | None = None
        self._publish()

    # From any thread

    def submit(self, command: Command) -> Future[Any]:
        return self._mailbox.post(command)

    def request_stop(self) -> None:
        """Safe in a signal handler. The run saves and ends at the next boundary."""
        self._stopping = True
        self._mailbox.wake()

    @property
    def stopping(self) -> bool:
        return self._stopping

    def cancel_steps(self, future: Future[Any]) -> None:
        """Whoever asked for these steps has gone: pause after the current one."""
        if (stepping := self._controls.stepping) and stepping.future is future:
            stepping.end = stepping.start

    # The boundary

    def before_step(self) -> bool:
        """Returns True when it is time for a step, and False when the run is to end."""
        while True:
            self._answer(wait=False)
            stepping = not self._stopping and self._next_is_a_step()
            self._publish()
            if stepping:
                self._speedometer.begin()
                self._stepper.begin()
                return True
            if self._stopping:
                return False

    def next_batch(self) -> Batch:
        return self._stepper.next_batch()

    def before_update(self, batch: Batch, result: Forward) -> None:
        """Call after the backward pass. It raises if the loss or a gradient is not finite."""
        self._stepper.before_update(batch, result)

    def after_step(self, batch: Batch) -> None:
        state, every = self.state, self.state.settings
        self._stepper.after_update(batch)
        self.keeper.moved_on()
        self._speedometer.end(batch.size)
        self._evaluator.current = False
        state.eval_due = bool(every.eval_every) and state.step % every.eval_every == 0
        self._checkpoint_due = bool(every.checkpoint_every) and state.step % every.checkpoint_every == 0
        self._advance_schedule("step")
        if batch.last:
            self._advance_schedule("epoch")

    def abandon_step(self, error: BaseException) -> None:
        """Take back a step that raised, and stop at a fault."""
        updating = self._stepper.updating
        fault = self._stepper.abandon(error)
        if updating and self._recovery is None:
            # Some weights may have moved already. The way back is the one that a crash would take.
            self._stepper.recorder.flush()
            self._fault_after_recovery = fault
            self.recover(self.keeper.recover(self.state.step))
        else:
            self._fail(fault)

    def recover(self, recovery: Recovery) -> None:
        self._recovery, self.history.muted = recovery, True
        self._stepper.refresh()
        if recovery.entries or recovery.step > self.state.step:
            edits = count(len(recovery.entries), "edit")
            self.keeper.log("run", f"Recovering: retraining to step {recovery.step:,}, with {edits} on the way.")
        else:
            self._end_recovery()
        self._publish()

    def close(self, *, save: bool = True) -> None:
        """Save, and turn away whoever is still waiting. It raises if the checkpoint cannot be written."""
        outcome: Reply | WlabError = closed_error()
        try:
            self._stepper.recorder.flush()
            # During a recovery the journal is ahead of the state, and already holds all that there is to keep.
            number = self.keeper.save("exit") if save and self._recovery is None else None
            kept = (
                f"Checkpoint {number} holds it."
                if number
                else "Not saved: it will go on from its last checkpoint or edit."
            )
            outcome = self.keeper.stamp(Reply(f"Stopped. {kept}", checkpoint=number))
            self.keeper.log("run", outcome.message)
        except WlabError as error:
            outcome = error
            raise
        finally:
            self._closed = True
            self.state.feed.close()
            self._evaluator.close()
            self._controls.interrupt_steps("the run was stopped.")
            for future in self._stop_waiters:
                self._mailbox.answer(future, outcome)
            for future in self._evaluator.waiters + [future for _, future in self._deferred + self._mailbox.close()]:
                self._mailbox.answer(future, closed_error())
            self._publish()

    # Between steps

    def _publish(self) -> None:
        """Replies go out after the status, so that a read after a reply sees its effect."""
        state, schedule, controls = self.state, self.state.schedule, self._controls
        if self._closed or controls.fault is not None:
            phase = "stopped" if self._closed else "fault"
        elif self._recovery is not None or self._evaluator.busy:
            phase = "evaluating" if self._recovery is None else "recovering"
        else:
            phase = "paused" if controls.paused and controls.stepping is None else "training"
        self.status = Status(
            *(phase, state.step, state.feed.epoch, state.age, state.settings, schedule.rate, schedule.scale),
            self._speedometer.speed if phase in ("training", "evaluating", "recovering") else 0.0,
            *(state.metrics, state.train.denied, self.history.branch, self.keeper.journal.layout_version),
            controls.fault,
        )
        self._mailbox.send_answers()

    def _next_is_a_step(self) -> bool:
        """If it is not, do the one thing that comes first, or wait for a command."""
        state, controls = self.state, self._controls
        if self._recovery is not None and not self._evaluator.busy and controls.fault is None:
            return self._recover(self._recovery)
        if self._evaluator.busy:
            self._evaluate_a_batch()
        elif controls.fault is not None:
            self._stopping |= self._unattended
            self._rest()
        elif state.eval_due:
            self._start_evaluation()
        elif self._checkpoint_due:
            self._checkpoint()
        elif controls.stepping:
            if state.step < controls.stepping.end:
                return True
            self._stepper.recorder.flush()
            controls.finish_steps(controls.stepping)
        elif controls.at_limit and not controls.paused:
            controls.paused = True
            self.keeper.log("run", f"Reached the limit of {count(state.settings.limit or 0, 'step')}.")
            if state.settings.eval_every and not self._evaluator.current:
                self._start_evaluation()
        elif controls.paused:
            self._stopping |= self._unattended and controls.at_limit
            self._rest()
        else:
            return True
        return False

    def _rest(self) -> None:
        self._stepper.recorder.flush()
        self.history.save(self.state.step, self.state.age)
        self._publish()
        self._answer(wait=not self._stopping)

    def _checkpoint(self) -> None:
        self._checkpoint_due = False
        self._stepper.recorder.flush()
        try:
            self.keeper.save("periodic")
        except Refused as error:
            self.keeper.log("warning", f"{error} Training goes on.")

    def _advance_schedule(self, interval: str, *measure: float) -> None:
        try:
            self.state.schedule.advance(interval, *measure)
        except Exception as error:  # the user's scheduler
            fault = Fault.of(self.state.step, f"The scheduler, after step {self.state.step:,}", error)
            if self._recovery is None:
                message = f"{fault.message}\nResuming trains on at the last rate."
                self._fail(replace(fault, message=message, skippable=False))

    def _fail(self, fault: Fault) -> None:
        self._stepper.recorder.flush()
        self._controls.fail(fault)
        self._take_up_deferred()

    def _recover(self, recovery: Recovery) -> bool:
        """Do the next thing on the way back to where the run was. True if that is a step."""
        state, entry = self.state, recovery.entries[0] if recovery.entries else None
        self._checkpoint_due = False
        if entry and entry.step == state.step and (entry.eval_due or not state.eval_due):
            self._stepper.recorder.flush()
            try:
                self.keeper.replay(entry)
            except Refused as error:  # with --resume, the model file may have changed
                self._fail(replace(Fault.of(state.step, f"Applying edit {entry.id} again", error), skippable=False))
                return False
            recovery.entries.popleft()
            self._stepper.refresh()
        elif not entry and state.step >= recovery.step:
            self.keeper.log("run", f"Recovered to step {state.step:,}.")
            self._end_recovery()
        elif state.eval_due:
            self._start_evaluation()
        else:
            return True
        return False

    def _end_recovery(self) -> None:
        self._stepper.recorder.flush()
        self._recovery, self.history.muted = None, False
        fault, self._fault_after_recovery = self._fault_after_recovery, None
        if fault:
            self._controls.fail(fault)
        self._take_up_deferred()

    def _start_evaluation(self) -> None:
        self._stepper.recorder.flush()
        self._evaluator.start()

    def _evaluate_a_batch(self) -> None:
        state = self.state
        outcome: Reply | WlabError
        try:
            metrics = self._evaluator.advance()
        except Exception as error:  # the user's data, model or metrics
            fault = replace(Fault.of(state.step, f"Evaluating at step {state.step:,}", error), samples=[])
            outcome = Refused(fault.in_full)
            if state.eval_due and self._controls.fault is None:
                self._fail(fault)
            else:
                self.keeper.log("warning", fault.in_full)
        else:
            if metrics is None:
                return
            self._stepper.emit(state.step, state.age, metrics | {"model-params": state.network.count_parameters()})
            if not self.history.muted:
                self.keeper.log("eval", summary(metrics))
            if state.eval_due:  # only this kind feeds the scheduler, or asking for an evaluation would change the run
                state.eval_due = False
                self.keeper.moved_on()
                if state.schedule.interval == "evaluation":
                    self._advance_schedule("evaluation", state.schedule.plateau_measure(metrics))
            outcome = self.keeper.stamp(Reply(f"Evaluated: {summary(metrics)}.", changed=False, values=metrics))
        while self._evaluator.waiters:
            self._mailbox.answer(self._evaluator.waiters.pop(), outcome)

    # Commands

    def _answer(self, *, wait: bool) -> None:
        for letter in self._mailbox.take(wait=wait):
            self._carry_out(*letter)

    def _take_up_deferred(self) -> None:
        deferred, self._deferred = self._deferred, []
        for letter in deferred:
            self._carry_out(*letter)

    def _carry_out(self, command: Command, future: Future[Any]) -> None:
        waits = self._recovery and not isinstance(command, Read) and command not in (Control("pause"), Control("stop"))
        if waits and self._controls.fault is None:
            self._deferred.append((command, future))
            return
        if not future.set_running_or_notify_cancel():
            return
        try:
            self._stepper.recorder.flush()
            if waits and command != Control("resume"):
                raise Refused("The run hit a fault while recovering. Try `wlab resume`, or start again with --fresh.")
            if isinstance(command, Read):
                self._mailbox.answer(future, command.function(self.state))
            elif isinstance(command, Edit):
                self._mailbox.answer(future, self._edit(command))
            elif isinstance(command, Together):
                self._mailbox.answer(future, self.keeper.stamp(self._together(command, future)))
            elif reply := self._control(command, future):
                self._mailbox.answer(future, self.keeper.stamp(reply))
        except WlabError as error:
            self._mailbox.answer(future, error)
        except Exception as error:  # user code, or a lack of memory. Any edit is rolled back, and training goes on
            message = f"The request failed, and nothing was changed:\n{frames.describe(error)}"
            self.keeper.log("warning", message)
            self._mailbox.answer(future, Refused(message))
        self._publish()

    def _edit(self, edit: Edit) -> Reply:
        state, controls, change, entries = self.state, self._controls, edit.change, self.keeper.journal.last
        setting = (state.settings.batch_size, state.settings.eval_every, state.schedule.ratio)
        reply = self.keeper.edit(edit)
        if isinstance(change, Restore) and change.pause and not edit.dry_run:
            controls.pause()
        if self.keeper.journal.last == entries:
            return reply
        self._stepper.refresh()
        if isinstance(change, Restore):
            controls.interrupt_steps("the run was restored.")
            controls.paused |= controls.fault is not None
            controls.fault, self._checkpoint_due = None, False
        elif setting != (state.settings.batch_size, state.settings.eval_every, state.schedule.ratio):
            controls.fault = None  # if the setting was not the cause, the same fault comes straight back
            if not state.settings.eval_every and not self._evaluator.waiters:
                self._evaluator.cancel()
        if isinstance(change, Restore) or (
            isinstance(change, WeightEdit) and change.operation in DESTROYING + RESHAPING
        ):
            self._evaluator.outdate()
            if (parameters := state.network.count_parameters()) != state.metrics["model-params"]:
                self._stepper.emit(state.step, state.age, {"model-params": parameters})
        return reply

    def _together(self, command: Together, future: Future[Any]) -> Reply:
        for edit in command.edits if len(command.edits) > 1 else ():
            self.keeper.edit(replace(edit, dry_run=True))
        replies = [self._edit(edit) for edit in command.edits]
        if command.then:
            try:
                replies += filter(None, [self._control(command.then, future)])
            except Refused as error:
                if not replies:
                    raise
                replies[-1].notes.append(str(error))
        notes = [note for reply in replies for note in reply.notes]
        return Reply(" ".join(reply.message for reply in replies), any(reply.changed for reply in replies), notes)

    def _control(self, command: Control, future: Future[Any]) -> Reply | None:
        """The reply, or None if it comes later."""
        controls = self._controls
        match command.action:
            case "pause":
                return controls.pause()
            case "resume":
                return controls.resume()
            case "skip":
                if controls.fault is None:
                    raise Refused("There is no fault, so there is no batch to skip. Use `wlab resume`.")
                skipped = self._edit(Edit(SkipBatch())) if controls.fault.skippable else Reply("")
                return replace(skipped, message=f"{skipped.message} {controls.resume().message}".strip())
            case "checkpoint":
                number = self.keeper.save("manual")
                return Reply(f"Saved checkpoint {number}.", checkpoint=number)
            case "step":
                controls.start_steps(command.steps, future)
            case "evaluate":
                if not self._evaluator.busy:
                    self._start_evaluation()
                self._evaluator.waiters.append(future)
            case "stop":
                self._stop_waiters.append(future)
                self._stopping = True
        return None
