"""Carries out an edit, a restore or an undo, and brings the run's control up to date with it.

A method returns None if the reply is sent later, when the run has retrained to its goal.
"""

from concurrent.futures import Future
from typing import Any

from wlab.engine.control.components import Components
from wlab.engine.control.recovery_job import RecoveryJob
from wlab.engine.edits.changes import Change
from wlab.engine.edits.reply import Reply
from wlab.engine.edits.requests import Edit, Restore, SettingsEdit, Undo
from wlab.engine.history import editor, restore, reverted, undo
from wlab.engine.history.recovery import RecoveryPlan
from wlab.text import Note


class Editing:
    def __init__(self, components: Components) -> None:
        self._components, self._history, self._state = components, components.history, components.history.state
        self._control, self._debugger = components.control, components.debugger
        self._queue, self._evaluator = components.command_queue, components.evaluator

    def apply(self, edit: Edit, change: Change | None = None) -> Reply:
        if earlier := self._history.check_safeguards(edit):
            return earlier
        if isinstance(edit.request, Restore):
            return restore.restore(self._history, edit, edit.request)[0]  # to a checkpoint, which needs no retraining
        return editor.apply_edit(self._history, edit, change)

    def edit(self, edit: Edit, change: Change | None = None) -> Reply:
        """`change` is given if the caller has resolved the edit itself."""
        last_entry, tuning = self._history.journal.last, self._tuning()
        return self._after_edit(edit, self.apply(edit, change), last_entry, tuning)

    def _after_edit(self, edit: Edit, reply: Reply, last_entry: int, tuning: tuple[object, ...]) -> Reply:
        request, row = edit.request, edit.request.row
        if isinstance(request, Restore) and request.pause and not edit.dry_run:
            self._control.pause()
        if self._history.journal.last == last_entry:  # nothing has changed
            reply.notes += self._debugger.forget_released_step()
            return reply

        reply.notes += self._debugger.drop_interrupted_step()
        sets_tags = isinstance(request, SettingsEdit) and bool(request.tags)
        if isinstance(request, Restore):
            self._control.leave_head("the run was restored.")
        elif row.kind in ("optimizer", "recipe") or sets_tags or tuning != self._tuning():
            self._control.fault = None  # if the old setting was not its cause, the same fault comes straight back
            if not self._state.settings.eval_every and not self._evaluator.waiters:
                self._evaluator.cancel()
        if row.destroys_values or row.changes_shapes:
            self._evaluator.outdate()
            self._components.step_metrics.record_size(always=isinstance(request, Restore))
        return reply

    def _tuning(self) -> tuple[object, ...]:
        """The settings whose change may cure a fault."""
        settings, schedule = self._state.settings, self._state.schedule
        return settings.batch_size, settings.eval_every, schedule.ratio, schedule.held

    def restore(self, edit: Edit, request: Restore, future: Future[Any]) -> Reply | None:
        if earlier := self._history.check_safeguards(edit):
            return earlier
        last_entry, tuning, settings = self._history.journal.last, self._tuning(), reverted.settings_of(self._state)
        reply, plan = restore.restore(self._history, edit, request)
        if plan is None:
            return self._after_edit(edit, reply, last_entry, tuning)
        self._go_back(edit, plan, reply, future, "the run was restored.", settings)
        return None

    def undo(self, edit: Edit, request: Undo, future: Future[Any]) -> Reply | None:
        if earlier := self._history.check_safeguards(edit):
            return earlier
        settings = reverted.settings_of(self._state)
        reply, plan = undo.undo(self._history, edit, request)
        if plan is None:
            return reply
        self._go_back(edit, plan, reply, future, "an edit was undone.", settings)
        return None

    def _go_back(
        self, edit: Edit, plan: RecoveryPlan, reply: Reply, future: Future[Any], why: str, settings: reverted.Settings
    ) -> None:
        """Retrain by the plan, and then answer. The reply lists how the settings differ from these."""

        def answer(arrived: bool) -> None:
            if arrived:
                self._components.step_metrics.record_size(always=True)
                reply.notes += job.notes
                reverted.describe_changes(reply, settings, reverted.settings_of(self._state))
                if edit.request_id:
                    self._history.completed_replies[edit.request_id] = reply
            else:
                text = "That is on record, but the run has not yet got back there. See `wlab status`."
                reply.notes.append(Note(text, "undo_unfinished"))
            self._queue.answer(future, reply)

        reply.notes += self._debugger.drop_interrupted_step()
        self._control.leave_head(why)
        self._evaluator.forget()
        job = RecoveryJob(self._components, plan, answer)
