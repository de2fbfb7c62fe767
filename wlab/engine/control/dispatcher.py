"""Carries out the commands in a run's queue, between two steps."""

from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from wlab import frames
from wlab.engine.control import capabilities
from wlab.engine.control.capabilities import Unsupported
from wlab.engine.control.command_queue import QueuedCommand, closed_error
from wlab.engine.control.commands import AddRule, Clean, Command, Control, Read, RemoveRules, Together, Try, Watch
from wlab.engine.control.components import Components
from wlab.engine.control.editing import Editing
from wlab.engine.control.rules import changing
from wlab.engine.control.script_trial import ScriptTrial
from wlab.engine.control.shrinking.shrinker import Shrinker
from wlab.engine.control.trial import Trial
from wlab.engine.edits import changes, skip
from wlab.engine.edits.reply import Reply
from wlab.engine.edits.requests import Edit, Request, Restore, Shrink, SkipBatch, Undo, signed_by
from wlab.errors import Refused, WlabError
from wlab.surgery.sharding.ranks import RanksAway

_LATER = object()  # in place of a reply that will be sent when the command's work is done


class Dispatcher:
    def __init__(self, components: Components, unsupported: Unsupported) -> None:
        self._components, self._unsupported = components, unsupported
        self._history, self._state = components.history, components.history.state
        self._control, self._debugger = components.control, components.debugger
        self._queue, self._evaluator = components.command_queue, components.evaluator
        self._editing = Editing(components)
        self.shrinker = Shrinker(components, self._editing)
        self._deferred: list[QueuedCommand] = []  # commands that cannot be carried out yet
        self._stop_waiters: list[Future[Any]] = []
        self.stop_is_forced = False
        self.reads_only = False

    def take_ready(self, *, wait: bool) -> list[QueuedCommand]:
        """The commands to look at now. None that changes the run overtakes one that is deferred."""
        if self._deferred and not self._must_wait(self._deferred[0][0]):
            ready, self._deferred = self._deferred, []
            return ready + list(self._queue.take(wait=False))
        return list(self._queue.take(wait=wait))

    @property
    def needs_boundary(self) -> bool:
        return bool(self._deferred)

    @property
    def skip_is_waiting(self) -> bool:
        return any(isinstance(c, Control) and c.action in ("skip", "skip_batches") for c, _ in self._deferred)

    @property
    def stop_may_be_refused(self) -> bool:
        return bool(self._stop_waiters) and not self.stop_is_forced

    def refuse_stop(self, refusal: Refused) -> None:
        while self._stop_waiters:
            self._queue.answer(self._stop_waiters.pop(), refusal)

    def close(self, outcome: Reply | WlabError) -> None:
        """Tell whoever asked for the stop how it went, and refuse all other commands."""
        self._debugger.cancel_run_to_node("the run was stopped.")
        self.shrinker.close()
        for future in self._stop_waiters:
            self._queue.answer(future, outcome)
        unanswered = [future for _, future in self._deferred + self._queue.close()]
        for future in self._evaluator.waiters + unanswered:
            self._queue.answer(future, closed_error())

    def carry_out(self, command: Command, future: Future[Any]) -> None:
        try:
            capabilities.check(self._unsupported, command)
        except Refused as refusal:
            self._queue.answer(future, refusal)
            return
        if not self._is_urgent(command) and (self._deferred or self._must_wait(command)):
            self._deferred.append((command, future))
        else:
            self.carry_out_now(command, future)

    def carry_out_now(self, command: Command, future: Future[Any]) -> None:
        if not future.running() and not future.set_running_or_notify_cancel():
            return
        try:
            if not self._is_urgent(command):
                self._refuse_during_a_job(command)
            outcome = self._dispatch(command, future)
        except WlabError as error:
            outcome = error
            if isinstance(error, RanksAway) and self.reads_only:
                self._deferred.append((command, future))
                return
        except Exception as error:  # user code, or a lack of memory. Any edit is rolled back, and training goes on
            what, code = "The request failed", "request_failed"
            if frames.out_of_memory(error):
                what, code = "There is not enough memory for that", "out_of_memory"
            outcome = Refused(f"{what}, and nothing was changed:\n{frames.describe(error)}", code=code)
            self._history.log("warning", str(outcome))
        if outcome is not _LATER:
            self._queue.answer(future, outcome)

    def _is_urgent(self, command: Command) -> bool:
        """Whether it is carried out at once, even during a job or inside a suspended step."""
        if isinstance(command, Read):
            return not (self.reads_only and command.runs_model)
        if command == Control("pause"):
            return not self._debugger.inside  # a pause takes a suspended step back, so it needs the boundary
        return isinstance(command, Watch) or (isinstance(command, Control) and command.action == "stop")

    def _must_wait(self, command: Command) -> bool:
        job = self._control.job
        if self.reads_only:
            return True
        if self._debugger.inside:
            if command == Control("checkpoint") and not self._state.can_leave_step:
                return False  # an own loop could reach the boundary only by making the update
            return not (isinstance(command, Control) and command.action in ("resume", "step", "node"))
        if isinstance(job, Trial):
            return job.cancelled
        if job:
            return self._control.fault is None
        if isinstance(command, Control) and command.action == "evaluate":
            return self._evaluator.busy and command.origin != self._evaluator.origin
        edit = command.edit if isinstance(command, Try) else command
        if isinstance(edit, Edit) and isinstance(edit.request, Shrink):  # it evaluates by itself
            return self._evaluator.busy and self._control.fault is None
        # A trial or an undo would keep changing the weights under an evaluation that someone is waiting for.
        starts_job = isinstance(command, Try) or (isinstance(command, Edit) and _may_retrain(command.request))
        return starts_job and bool(self._evaluator.waiters)

    def _refuse_during_a_job(self, command: Command) -> None:
        if isinstance(self._control.job, Trial):
            raise Refused("A `wlab try` is under way. Wait for it, or end it with `wlab pause`.", code="busy")
        if self._control.job and command != Control("resume"):
            raise Refused(
                "The run hit a fault while recovering. Try `wlab resume`, or start again with --fresh.", code="fault"
            )

    def as_between_steps(self) -> AbstractContextManager[None]:
        """In a suspended step, the model is for a moment as it was at the step's start."""
        return self._components.step_hooks.as_at_start() if self._debugger.inside else nullcontext()

    def _dispatch(self, command: Command, future: Future[Any]) -> Any:
        match command:
            case Read():
                if command.runs_model:
                    self._history.checkpoints.note_memory_use()
                with self.as_between_steps() if command.runs_model else nullcontext():
                    return command.function(self._state)
            case Watch():
                return self._history.stamp(self._debugger.watch(command))
            case Clean():
                return self._history.stamp(self._clean(command))
            case AddRule():
                return changing.add(self._history, self._unsupported, command)
            case RemoveRules():
                return changing.remove(self._history, command)
            case Try():
                trial = (Trial if self._state.can_repeat_steps else ScriptTrial)(
                    self._components, self.shrinker, command, future
                )
                if command.dry_run:
                    return trial.preview()
                trial.start()
                return _LATER
            case Edit(request=Restore() as request):
                return self._editing.restore(command, request, future) or _LATER
            case Edit(request=Undo() as request):
                return self._editing.undo(command, request, future) or _LATER
            case Edit(request=Shrink() as request):
                return self.shrinker.start(command, request, future) or _LATER
            case Edit():
                return self._editing.edit(command)
            case Together():
                return self._history.stamp(self._together(command, future))
        reply = self._carry_out_control(command, future)
        return self._history.stamp(reply) if reply else _LATER

    def _together(self, command: Together, future: Future[Any]) -> Reply:
        if len(command.edits) > 1:
            for edit in command.edits:
                self._editing.apply(replace(edit, dry_run=True))
        replies = [self._editing.edit(edit) for edit in command.edits]
        if command.then:
            try:
                if reply := self._carry_out_control(command.then, future):
                    replies.append(reply)
            except Refused as error:
                if not replies:
                    raise
                replies[-1].notes.append(str(error))
        notes = [note for reply in replies for note in reply.notes]
        return Reply(" ".join(reply.message for reply in replies), any(reply.changed for reply in replies), notes)

    # Pausing, stepping and the like

    def _carry_out_control(self, command: Control, future: Future[Any]) -> Reply | None:
        """Returns None if the reply is sent later."""
        match command.action:
            case "pause":
                return self._pause()
            case "resume":
                reply = self._control.resume()
                self._debugger.cancel_run_to_node("the run was resumed.")
                self._debugger.continue_step()
                return reply
            case "skip":
                return self._skip(command.user)
            case "skip_batches":
                return self._skip_batches(command.steps, command.user)
            case "node":
                self._debugger.run_to_node(command.node, future, strict=command.strict)
            case "checkpoint":
                self._checkpoint(future)
            case "step":
                self._debugger.require_no_step_command()
                self._control.start_steps(command.steps, future)
                self._debugger.continue_step()
            case "evaluate":
                if not self._evaluator.busy and command.origin == "train":
                    self._evaluator.start_scoring()
                elif not self._evaluator.busy:
                    self._evaluator.prepare()
                    self._evaluator.start()
                self._evaluator.waiters.append(future)
            case "stop":
                self._stop_waiters.append(future)
                self.stop_is_forced |= command.force
                self._control.stopping = True
        return None

    def _pause(self) -> Reply:
        if isinstance(job := self._control.job, Trial):
            job.cancel()
            return replace(self._control.pause(), message="Ended the trial, and paused.", changed=True)
        was_running_to_node = self._debugger.running_to_node
        notes = self._debugger.drop_interrupted_step()
        self._debugger.cancel_run_to_node("the run was paused.")
        reply = self._control.pause()
        return Reply("Paused.", notes=notes) if notes or was_running_to_node else reply

    def _skip(self, user: str) -> Reply:
        fault = self._control.fault
        if fault is None and not self._debugger.reentering and not self._debugger.released:
            raise Refused("There is no fault, so there is no batch to skip. Use `wlab resume`.", code="no_fault")
        if self._state.task.observed:  # an own loop has gone past the batch already
            return replace(self._control.resume(), message="Skipped the batch. Resumed.")
        skipped = self._editing.edit(Edit(SkipBatch(), user=user)) if fault is None or fault.skippable else Reply()
        return replace(skipped, message=f"{skipped.message} {self._control.resume().message}".strip(), notes=[])

    def _skip_batches(self, batches: int, user: str) -> Reply:
        skip.check_count(batches)
        self._control.require_steps_left()
        if self._state.has("position"):
            skipped = self._editing.edit(Edit(SkipBatch(batches), user=user))
        else:
            skipped = self.leave_out_batches(batches)
            self._history.log("run", signed_by(user, skipped.message))
        resumed = self._control.resume()
        return replace(skipped, message=f"{skipped.message} {resumed.message}" if resumed.changed else skipped.message)

    def leave_out_batches(self, batches: int) -> Reply:
        """Of a script that makes its batches itself."""
        with self._history.transaction() as tx:
            return changes.apply(self._state, tx, skip.PendingSkip(batches))

    def _clean(self, command: Clean) -> Reply:
        cleaned = self._history.checkpoints.clean(command.budget, dry_run=command.dry_run)
        message, changed = cleaned.message(dry_run=command.dry_run), bool(cleaned.removed or cleaned.freed)
        if changed and not command.dry_run:
            self._history.log("run", message)
            self._history.write_metrics()
        return Reply(message, changed=changed, dry_run=command.dry_run, values=cleaned.values())

    def _checkpoint(self, future: Future[Any]) -> None:
        self._history.checkpoints.wait()
        reply = self._history.stamp(Reply(notes=self._history.checkpoints.find_a_folder()))

        def answer(outcome: int | Refused) -> None:
            if isinstance(outcome, Refused):
                self._queue.answer(future, outcome)
            else:
                self._queue.answer(future, replace(reply, message=f"Saved checkpoint {outcome}.", checkpoint=outcome))

        with self.as_between_steps():
            self._history.checkpoints.save_in_background("manual", answer)


def _may_retrain(request: Request) -> bool:
    return isinstance(request, Undo) or (isinstance(request, Restore) and not request.checkpoint)
