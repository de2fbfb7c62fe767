"""Carries out the commands in a run's mailbox, between two steps."""

from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from wlab import frames
from wlab.engine.control import capabilities
from wlab.engine.control.command_queue import QueuedCommand, closed_error
from wlab.engine.control.commands import (
    Command,
    Control,
    Edit,
    OptimizerEdit,
    Read,
    RecipeEdit,
    Reply,
    Restore,
    SettingsEdit,
    SkipBatch,
    Together,
    Try,
    Undo,
    Watch,
    WeightEdit,
)
from wlab.engine.control.jobs import Components, Recovery
from wlab.engine.control.trial import Trial
from wlab.engine.edits.weights import DESTROYING, RESHAPING
from wlab.errors import Refused, WlabError


class Dispatcher:
    def __init__(self, components: Components) -> None:
        self._components, self._editor, self._control = components, components.editor, components.control
        self._debugger = components.debugger
        self._deferred: list[QueuedCommand] = []
        self._stop_waiters: list[Future[Any]] = []
        self.reads_only = False

    def take_ready(self, *, wait: bool) -> list[QueuedCommand]:
        """Those whose turn has come. They stay in order: none that changes the run passes one that waits."""
        ready = bool(self._deferred) and not self._must_wait(self._deferred[0][0])
        earlier, self._deferred = (self._deferred, []) if ready else ([], self._deferred)
        return earlier + list(self._components.command_queue.take(wait=wait and not ready))

    @property
    def needs_boundary(self) -> bool:
        return bool(self._deferred)

    @property
    def skips(self) -> bool:
        return any(command == Control("skip") for command, _ in self._deferred)

    def _must_wait(self, command: Command) -> bool:
        job = self._control.job
        if self.reads_only:
            return True
        if self._debugger.inside:
            return not (isinstance(command, Control) and command.action in ("resume", "step", "node"))
        if isinstance(job, Trial):
            return job.cancelled
        if job:
            return self._control.fault is None
        # These change the weights under an evaluation that someone is waiting for, and go on doing so.
        rewinds = isinstance(command, Try) or (isinstance(command, Edit) and isinstance(command.change, Undo))
        return rewinds and bool(self._components.evaluator.waiters)

    def close(self, outcome: Reply | WlabError) -> None:
        """Tell whoever asked for the stop how it went, and turn away the rest."""
        command_queue = self._components.command_queue
        self._debugger.give_up("the run was stopped.")
        for future in self._stop_waiters:
            command_queue.answer(future, outcome)
        for future in self._components.evaluator.waiters + [
            future for _, future in self._deferred + command_queue.close()
        ]:
            command_queue.answer(future, closed_error())

    def carry_out(self, command: Command, future: Future[Any]) -> None:
        urgent = isinstance(command, Read | Watch) or command == Control("stop")
        urgent |= command == Control("pause") and not self._debugger.inside  # which takes a suspended step back
        urgent &= not (self.reads_only and isinstance(command, Read) and command.runs_model)
        try:
            capabilities.check(self._editor.state.unsupported, command)
        except Refused as refusal:
            return self._components.command_queue.answer(future, refusal)
        if not urgent and (self._deferred or self._must_wait(command)):
            return self._deferred.append((command, future))
        if not future.set_running_or_notify_cancel():
            return None
        outcome: Any
        try:
            self._components.step_hooks.step_metrics.flush()
            if isinstance(self._control.job, Trial) and not urgent:
                raise Refused("A `wlab try` is under way. Wait for it, or end it with `wlab pause`.", code="busy")
            if self._control.job and not urgent and command != Control("resume"):
                raise Refused(
                    "The run hit a fault while recovering. Try `wlab resume`, or start again with --fresh.",
                    code="fault",
                )
            if isinstance(command, Read):
                with (
                    self._components.step_hooks.as_at_start()
                    if command.runs_model and self._debugger.inside
                    else nullcontext()
                ):
                    outcome = command.function(self._editor.state)
            elif isinstance(command, Watch):
                outcome = self._editor.stamp(self._debugger.watch(command))
            elif (outcome := self._change(command, future)) is None:
                return None
        except WlabError as error:
            outcome = error
        except Exception as error:  # user code, or a lack of memory. Any edit is rolled back, and training goes on
            what, code = "The request failed", "request_failed"
            if frames.out_of_memory(error):
                what, code = "There is not enough memory for that", "out_of_memory"
            outcome = Refused(f"{what}, and nothing was changed:\n{frames.describe(error)}", code=code)
            self._editor.log("warning", str(outcome))
        return self._components.command_queue.answer(future, outcome)

    def _change(self, command: Edit | Control | Together | Try, future: Future[Any]) -> Reply | None:
        """The reply, or None if it comes later."""
        if isinstance(command, Try):
            Trial(self._components, command, future)
            return None
        if isinstance(command, Edit):
            return self._undo(command, future) if isinstance(command.change, Undo) else self._edit(command)
        reply = (
            self._together(command, future)
            if isinstance(command, Together)
            else self._carry_out_control(command, future)
        )
        return reply and self._editor.stamp(reply)

    def _edit(self, edit: Edit) -> Reply:
        state, control, change, entries = self._editor.state, self._control, edit.change, self._editor.journal.last
        evaluator = self._components.evaluator
        setting = (state.settings.batch_size, state.settings.eval_every, state.schedule.ratio)
        reply = self._editor.edit(edit)
        if isinstance(change, Restore) and change.pause and not edit.dry_run:
            control.pause()
        if self._editor.journal.last == entries:
            return reply
        self._components.step_hooks.refresh()
        swapped = isinstance(change, OptimizerEdit | RecipeEdit)
        retuned = swapped or (isinstance(change, SettingsEdit) and bool(change.tags))
        if swapped:  # quantization and averages change what an evaluation sees
            evaluator.outdate()
        reply.notes += filter(None, [self._debugger.taken_back()])
        if isinstance(change, Restore):
            control.leave_head("the run was restored.")
        elif retuned or setting != (state.settings.batch_size, state.settings.eval_every, state.schedule.ratio):
            control.fault = None  # if the setting was not the cause, the same fault comes straight back
            if not state.settings.eval_every and not evaluator.waiters:
                evaluator.cancel()
        if isinstance(change, Restore) or (
            isinstance(change, WeightEdit) and change.operation in DESTROYING + RESHAPING
        ):
            evaluator.outdate()
            self._components.step_hooks.note_size(always=isinstance(change, Restore))
        return reply

    def _undo(self, edit: Edit, future: Future[Any]) -> Reply | None:
        reply, plan = self._editor.undo(edit)
        if plan is None:
            return reply

        def answer(arrived: bool) -> None:
            if arrived:
                self._components.step_hooks.note_size(always=True)
            else:
                reply.notes.append("The undo is on record, but the run has not yet got back there. See `wlab status`.")
            self._components.command_queue.answer(future, reply)

        reply.notes += filter(None, [self._debugger.taken_back()])
        self._control.leave_head("an edit was undone.")
        self._components.evaluator.cancel()
        self._components.evaluator.current = False
        Recovery(self._components, plan, answer)
        return None

    def _together(self, command: Together, future: Future[Any]) -> Reply:
        for edit in command.edits if len(command.edits) > 1 else ():
            self._editor.edit(replace(edit, dry_run=True))
        replies = [self._edit(edit) for edit in command.edits]
        if command.then:
            try:
                replies += filter(None, [self._carry_out_control(command.then, future)])
            except Refused as error:
                if not replies:
                    raise
                replies[-1].notes.append(str(error))
        notes = [note for reply in replies for note in reply.notes]
        return Reply(" ".join(reply.message for reply in replies), any(reply.changed for reply in replies), notes)

    def _checkpoint(self, future: Future[Any]) -> None:
        stamped = self._editor.stamp(Reply(""))

        def answer(number: int | Refused) -> None:
            saved = isinstance(number, int) and replace(
                stamped, message=f"Saved checkpoint {number}.", checkpoint=number
            )
            self._components.command_queue.answer(future, saved or number)

        self._editor.checkpoint_manager.save_meanwhile("manual", answer)

    def _carry_out_control(self, command: Control, future: Future[Any]) -> Reply | None:
        control, evaluator = self._control, self._components.evaluator
        match command.action:
            case "pause":
                if isinstance(control.job, Trial):
                    control.job.cancel()
                    return replace(control.pause(), message="Ended the trial, and paused.", changed=True)
                seeking, note = self._debugger.seeking, self._debugger.taken_back()
                self._debugger.give_up("the run was paused.")
                reply = control.pause()
                return Reply("Paused.", notes=[*filter(None, [note])]) if note or seeking else reply
            case "resume":
                reply = control.resume()
                self._debugger.give_up("the run was resumed.")
                self._debugger.go_on()
                return reply
            case "node":
                self._debugger.seek(command.node, future, strict=command.strict)
            case "skip":
                if control.fault is None and not self._debugger.returning and not self._debugger.released:
                    raise Refused(
                        "There is no fault, so there is no batch to skip. Use `wlab resume`.", code="no_fault"
                    )
                if not self._editor.state.rewinds:  # that loop has gone past the batch already
                    return replace(control.resume(), message="Skipped the batch. Resumed.")
                skipped = self._edit(Edit(SkipBatch())) if not control.fault or control.fault.skippable else Reply("")
                skipped.notes.clear()
                return replace(skipped, message=f"{skipped.message} {control.resume().message}".strip())
            case "checkpoint":
                self._checkpoint(future)
            case "step":
                if self._debugger.seeking:
                    raise Refused("Another `step` is still under way. Wait for it, or use `wlab pause`.", code="busy")
                control.start_steps(command.steps, future)
                self._debugger.go_on()
            case "evaluate":
                if not evaluator.busy:
                    evaluator.start()
                evaluator.waiters.append(future)
            case "stop":
                self._stop_waiters.append(future)
                control.stopping = True
        return None
