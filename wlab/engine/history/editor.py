"""Applies an edit and writes it to the journal, as one step: if either fails, nothing has changed."""

from contextlib import AbstractContextManager, nullcontext

from wlab.engine.edits import changes, recipe
from wlab.engine.edits.changes import Change
from wlab.engine.edits.reply import Reply
from wlab.engine.edits.requests import Edit, Firing, SkipBatch
from wlab.engine.edits.skip import DroppedUpdate
from wlab.engine.history.run_history import RunHistory
from wlab.errors import Refused
from wlab.storage import queries
from wlab.storage.checkpoint_files import StagedCheckpoint, StateCopy
from wlab.storage.database import WriteFailed
from wlab.text import Note

Before = StateCopy | StagedCheckpoint | None


def apply_edit(history: RunHistory, edit: Edit, change: Change | None = None) -> Reply:
    """Apply an edit and journal it. A dry run applies it too, and then rolls it back.

    `change` is given if the caller has resolved the edit itself.
    """
    change = change or changes.resolve(history.state, edit.request)
    snapshot = not edit.dry_run and needs_snapshot(history, change)
    try:
        return _apply(history, edit, change, snapshot=snapshot)
    except Refused as error:
        # A script must stay steerable when there is no room for a copy of its model.
        only_for_undo = history.state.task.observed and not change.row.destroys_values and snapshot
        if not (
            only_for_undo and error.code in ("write_failed", "out_of_memory") and history.checkpoints.can_recover()
        ):
            raise
        reply = _apply(history, edit, change, snapshot=False)
        reply.notes.append(Note(f"This edit cannot be undone, since its snapshot failed. {error}", "no_snapshot"))
        return reply


def _apply(history: RunHistory, edit: Edit, change: Change, *, snapshot: bool) -> Reply:
    state = history.state
    going_back = nullcontext() if edit.dry_run else _state_for_going_back(history, snapshot=snapshot)
    with going_back as before, history.transaction() as tx:
        reply = history.stamp(changes.apply(state, tx, change))
        if isinstance(change, recipe.RecipeChange) and reply.changed:
            recipe.rehearse(state)
        if edit.dry_run or not reply.changed:
            tx.rollback()
            return history.stamp(reply.as_dry_run() if edit.dry_run else reply)
        record_edit(history, change, reply, edit, before=before, snapshot=snapshot, eval_due=state.eval_due)
    return reply


def record_edit(
    history: RunHistory, change: Change, reply: Reply, edit: Edit, *, before: Before, snapshot: bool, eval_due: bool
) -> None:
    """Write the snapshot, if there is to be one, and the journal entry.

    `before` is the state that the edit found. It is None if a checkpoint holds that, or if it is too large to keep.
    """
    checkpoints = history.checkpoints
    if snapshot:
        reply.checkpoint = checkpoints.save_copy(before, "snapshot") if before else _held(history)
    metrics = before.metrics if before else history.state.stored_metrics
    history.append(change, reply, edit, eval_due=eval_due, metrics=metrics)
    history.log_edit(edit, reply, (before or history.state).age)
    if before and snapshot:
        checkpoints.remove_old(spare=reply.checkpoint)
    elif isinstance(before, StateCopy) and history.exact:
        history.before_edits.add(history.journal.last, before)


def _held(history: RunHistory) -> int:
    if holding := history.checkpoints.holding():
        return holding[-1]
    raise WriteFailed("The run's last checkpoint was deleted during the edit, so nothing was changed. Repeat it.")


def needs_snapshot(history: RunHistory, change: Change) -> bool:
    """In a run that is not exact, an undo cannot train its way back, so every edit that can be undone needs one.

    So does an edit of a run whose checkpoints were deleted, since the journal alone could not bring it back.
    """
    if change.row.destroys_values or not history.checkpoints.can_recover():
        return True
    if history.exact or not history.state.has("network"):
        return False
    is_setting = change.row.kind == "settings" and not queries.undoable("settings", change.to_dict())
    return not is_setting or history.state.can_repeat_steps  # which would otherwise retrain to it after a crash


def _state_for_going_back(history: RunHistory, *, snapshot: bool) -> AbstractContextManager[Before]:
    checkpoints = history.checkpoints
    if snapshot:
        return nullcontext() if checkpoints.holding() else checkpoints.state_for_snapshot()
    return nullcontext(checkpoints.copy_state() if history.before_edits.has_room and not checkpoints.is_saved else None)


def record_dropped_update(history: RunHistory, firing: Firing | None) -> None:
    state, change = history.state, DroppedUpdate(undoable=firing is not None and history.exact)
    reply = history.stamp(Reply(f"Step {state.step + 1:,} made no update, and the script went on with its next batch."))
    if error := _record(history, change, reply, firing):
        history.log("warning", f"{error} So retraining across step {state.step + 1:,} may not give the same run.")


def record_firing(history: RunHistory, firing: Firing, action: str) -> None:
    """For a rule whose action is no edit. `action` says what it has done."""
    if error := _record(history, None, history.stamp(Reply(action)), firing):
        history.log("warning", f"{error} So the journal lacks that firing.")


def _record(history: RunHistory, change: Change | None, reply: Reply, firing: Firing | None) -> Refused | None:
    """What has happened already is logged even if it cannot be journalled."""
    state, edit = history.state, Edit(SkipBatch(), firing=firing)
    if firing:
        history.log_edit(edit, reply, state.age)
    try:
        history.append(change, reply, edit, eval_due=state.eval_due, metrics=state.stored_metrics)
    except Refused as error:
        return error
    return None
