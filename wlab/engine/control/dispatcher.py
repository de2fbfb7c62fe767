"""Carries out the commands in a run's mailbox, between two steps."""

from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from wlab import frames
from wlab.engine.control import capabilities
from wlab.engine.control.command_queue import Letter, closed_error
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
from wlab.engine.control.jobs import Parts, Recovery
from wlab.engine.control.trial import Trial
from wlab.engine.edits.weights import DESTROYING, RESHAPING
from wlab.errors import Refused, WlabError


class Clerk:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._keeper, self._controls = parts, parts.keeper, parts.controls
        self._debugger = parts.debugger
        self._deferred: list[Letter] = []
        self._stop_waiters: list[Future[Any]] = []
        self.reads_only = False

    def letters(self, *, wait: bool) -> list[Letter]:
        """Those whose turn has come. They stay in order: none that changes the run passes one that waits."""
        ready = bool(self._deferred) and not self._must_wait(self._deferred[0][0])
        earlier, self._deferred = (self._deferred, []) if ready else ([], self._deferred)
        return earlier + list(self._parts.mailbox.take(wait=wait and not ready))

    @property
    def needs_boundary(self) -> bool:
        return bool(self._deferred)

    @property
    def skips(self) -> bool:
        return any(command == Control("skip") for command, _ in self._deferred)

    def _must_wait(self, command: Command) -> bool:
        errand = self._controls.errand
        if self.reads_only:
            return True
        if self._debugger.inside:
            return not (isinstance(command, Control) and command.action in ("resume", "step", "node"))
        if isinstance(errand, Trial):
            return errand.cancelled
        if errand:
            return self._controls.fault is None
        # These change the weights under an evaluation that someone is waiting for, and go on doing so.
        rewinds = isinstance(command, Try) or (isinstance(command, Edit) and isinstance(command.change, Undo))
        return rewinds and bool(self._parts.evaluator.waiters)

    def close(self, outcome: Reply | WlabError) -> None:
        """Tell whoever asked for the stop how it went, and turn away the rest."""
        mailbox = self._parts.mailbox
        self._debugger.give_up("the run was stopped.")
        for future in self._stop_waiters:
            mailbox.answer(future, outcome)
        for future in self._parts.evaluator.waiters + [future for _, future in self._deferred + mailbox.close()]:
            mailbox.answer(future, closed_error())

    def carry_out(self, command: Command, future: Future[Any]) -> None:
        urgent = isinstance(command, Read | Watch) or command == Control("stop")
        urgent |= command == Control("pause") and not self._debugger.inside  # which takes a suspended step back
        urgent &= not (self.reads_only and isinstance(command, Read) and command.runs_model)
        try:
            capabilities.check(self._keeper.state.lacks, command)
        except Refused as refusal:
            return self._parts.mailbox.answer(future, refusal)
        if not urgent and (self._deferred or self._must_wait(command)):
            return self._deferred.append((command, future))
        if not future.set_running_or_notify_cancel():
            return None
        outcome: Any
        try:
            self._parts.stepper.recorder.flush()
            if isinstance(self._controls.errand, Trial) and not urgent:
                raise Refused("A `wlab try` is under way. Wait for it, or end it with `wlab pause`.", code="busy")
            if self._controls.errand and not urgent and command != Control("resume"):
                raise Refused(
                    "The run hit a fault while recovering. Try `wlab resume`, or start again with --fresh.",
                    code="fault",
                )
            if isinstance(command, Read):
                with (
                    self._parts.stepper.as_at_start() if command.runs_model and self._debugger.inside else nullcontext()
                ):
                    outcome = command.function(self._keeper.state)
            elif isinstance(command, Watch):
                outcome = self._keeper.stamp(self._debugger.watch(command))
            elif (outcome := self._change(command, future)) is None:
                return None
        except WlabError as error:
            outcome = error
        except Exception as error:  # user code, or a lack of memory. Any edit is rolled back, and training goes on
            what, code = "The request failed", "request_failed"
            if frames.out_of_memory(error):
                what, code = "There is not enough memory for that", "out_of_memory"
            outcome = Refused(f"{what}, and nothing was changed:\n{frames.describe(error)}", code=code)
            self._keeper.log("warning", str(outcome))
        return self._parts.mailbox.answer(future, outcome)

    def _change(self, command: Edit | Control | Together | Try, future: Future[Any]) -> Reply | None:
        """The reply, or None if it comes later."""
        if isinstance(command, Try):
            Trial(self._parts, command, future)
            return None
        if isinstance(command, Edit):
            return self._undo(command, future) if isinstance(command.change, Undo) else self._edit(command)
        reply = self._together(command, future) if isinstance(command, Together) else self._control(command, future)
        return reply and self._keeper.stamp(reply)

    def _edit(self, edit: Edit) -> Reply:
        state, controls, change, entries = self._keeper.state, self._controls, edit.change, self._keeper.journal.last
        evaluator = self._parts.evaluator
        setting = (state.settings.batch_size, state.settings.eval_every, state.schedule.ratio)
        reply = self._keeper.edit(edit)
        if isinstance(change, Restore) and change.pause and not edit.dry_run:
            controls.pause()
        if self._keeper.journal.last == entries:
            return reply
        self._parts.stepper.refresh()
        swapped = isinstance(change, OptimizerEdit | RecipeEdit)
        retuned = swapped or (isinstance(change, SettingsEdit) and bool(change.tags))
        if swapped:  # quantization and averages change what an evaluation sees
            evaluator.outdate()
        reply.notes += filter(None, [self._debugger.taken_back()])
        if isinstance(change, Restore):
            controls.leave_head("the run was restored.")
        elif retuned or setting != (state.settings.batch_size, state.settings.eval_every, state.schedule.ratio):
            controls.fault = None  # if the setting was not the cause, the same fault comes straight back
            if not state.settings.eval_every and not evaluator.waiters:
                evaluator.cancel()
        if isinstance(change, Restore) or (
            isinstance(change, WeightEdit) and change.operation in DESTROYING + RESHAPING
        ):
            evaluator.outdate()
            self._parts.stepper.note_size(always=isinstance(change, Restore))
        return reply

    def _undo(self, edit: Edit, future: Future[Any]) -> Reply | None:
        reply, route = self._keeper.undo(edit)
        if route is None:
            return reply

        def answer(arrived: bool) -> None:
            if arrived:
                self._parts.stepper.note_size(always=True)
            else:
                reply.notes.append("The undo is on record, but the run has not yet got back there. See `wlab status`.")
            self._parts.mailbox.answer(future, reply)

        reply.notes += filter(None, [self._debugger.taken_back()])
        self._controls.leave_head("an edit was undone.")
        self._parts.evaluator.cancel()
        self._parts.evaluator.current = False
        Recovery(self._parts, route, answer)
        return None

    def _together(self, command: Together, future: Future[Any]) -> Reply:
        for edit in command.edits if len(command.edits) > 1 else ():
            self._keeper.edit(replace(edit, dry_run=True))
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

    def _checkpoint(self, future: Future[Any]) -> None:
        stamped = self._keeper.stamp(Reply(""))

        def answer(number: int | Refused) -> None:
            saved = isinstance(number, int) and replace(
                stamped, message=f"Saved checkpoint {number}.", checkpoint=number
            )
            self._parts.mailbox.answer(future, saved or number)

        self._keeper.saver.save_meanwhile("manual", answer)

    def _control(self, command: Control, future: Future[Any]) -> Reply | None:
        controls, evaluator = self._controls, self._parts.evaluator
        match command.action:
            case "pause":
                if isinstance(controls.errand, Trial):
                    controls.errand.cancel()
                    return replace(controls.pause(), message="Ended the trial, and paused.", changed=True)
                seeking, note = self._debugger.seeking, self._debugger.taken_back()
                self._debugger.give_up("the run was paused.")
                reply = controls.pause()
                return Reply("Paused.", notes=[*filter(None, [note])]) if note or seeking else reply
            case "resume":
                reply = controls.resume()
                self._debugger.give_up("the run was resumed.")
                self._debugger.go_on()
                return reply
            case "node":
                self._debugger.seek(command.node, future, strict=command.strict)
            case "skip":
                if controls.fault is None and not self._debugger.returning and not self._debugger.released:
                    raise Refused(
                        "There is no fault, so there is no batch to skip. Use `wlab resume`.", code="no_fault"
                    )
                if not self._keeper.state.rewinds:  # that loop has gone past the batch already
                    return replace(controls.resume(), message="Skipped the batch. Resumed.")
                skipped = self._edit(Edit(SkipBatch())) if not controls.fault or controls.fault.skippable else Reply("")
                skipped.notes.clear()
                return replace(skipped, message=f"{skipped.message} {controls.resume().message}".strip())
            case "checkpoint":
                self._checkpoint(future)
            case "step":
                if self._debugger.seeking:
                    raise Refused("Another `step` is still under way. Wait for it, or use `wlab pause`.", code="busy")
                controls.start_steps(command.steps, future)
                self._debugger.go_on()
            case "evaluate":
                if not evaluator.busy:
                    evaluator.start()
                evaluator.waiters.append(future)
            case "stop":
                self._stop_waiters.append(future)
                controls.stopping = True
        return None
