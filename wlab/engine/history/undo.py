"""`wlab undo`: starts a new branch at the moment before the last edit, and recovers to that point.

So no edit needs an inverse, and a crash in the middle of an undo loses nothing.
"""

from contextlib import suppress

import torch

from wlab.engine.edits.carry_over import UndoChange, kept_settings
from wlab.engine.edits.reply import Reply
from wlab.engine.edits.requests import Edit, Undo
from wlab.engine.history.recovery import RecoveryPlan, edits_since
from wlab.engine.history.restore import rehearse
from wlab.engine.history.reverted import from_an_earlier_loop, not_rewound, settings_of, sparing_best_copies
from wlab.engine.history.run_history import RunHistory
from wlab.errors import Refused
from wlab.storage import queries
from wlab.storage.database import BranchSegment
from wlab.storage.queries import JournalRow
from wlab.surgery.copies.best import ReplacedCopies
from wlab.text import Note, count

MAX_UNCONFIRMED_REWIND = 100  # steps that an undo may rewind without a confirmation


def undo(history: RunHistory, edit: Edit, request: Undo) -> tuple[Reply, RecoveryPlan | None]:
    """Load the latest saved state from before the last edit. The plan has what is left to retrain from there."""
    state, checkpoints = history.state, history.checkpoints
    last, fork = _last_edit(history, request)
    path = history.database.path_to(fork.branch) | {fork.branch: fork}
    step = int(fork.step)
    in_memory = history.before_edits.get(last.id)
    stored = checkpoints.on_path(path)
    start = step if in_memory else max((c.step for c in stored), default=0)
    if not stored or (start < step and not history.exact):
        raise _snapshot_gone(history)
    if not in_memory:
        edits_since(history.database, stored[-1].entry, path)  # refuses if one of them is lost

    rewound = state.step - step
    way = f"rewinds {count(rewound, 'step')}" if rewound >= 0 else f"goes {count(-rewound, 'step')} forward"
    reply = Reply(values={"entry": last.id, "steps_rewound": rewound, "steps_retrained": step - start})
    effect = f"That {way}, to step {step:,}." if rewound else f"The run stays at step {step:,}."
    reply.describe("Undid", "undo", f"edit {last.id}: {last.message} {effect}")
    if start < step:
        text = f"Getting there retrains {count(step - start, 'step')}, from the checkpoint at step {start:,}."
        reply.notes.append(Note(text, "retrains"))
    reply.notes += not_rewound(state)
    change = UndoChange(last.id, kept_settings(state))
    reply.notes += from_an_earlier_loop(state, start)
    if edit.dry_run:
        # The undo itself may still work, as by turning from a damaged checkpoint to an older one.
        with suppress(Refused, MemoryError, torch.OutOfMemoryError):
            saved = in_memory.state_dict(state.device) if in_memory else checkpoints.read(stored[-1])
            on_the_way = [] if in_memory else edits_since(history.database, stored[-1].entry, path)
            rehearse(history, saved, [*(entry.change for entry in on_the_way), change], reply, settings_of(state))
        return history.stamp(reply.as_dry_run()), None
    if rewound > MAX_UNCONFIRMED_REWIND and not request.confirmed:
        raise Refused(
            f"Undoing edit {last.id} ({last.message.rstrip('.')}) {way}. Confirm that with --yes.",
            code="confirmation_needed",
        )

    reply.checkpoint = checkpoints.save("head")
    reply.run, reply.step = state.settings.name, step
    with history.transaction() as tx, sparing_best_copies(state, replaced := ReplacedCopies()):
        if in_memory:
            state.load_state_dict(in_memory.state_dict(state.device), tx)
            loaded_entry = last.id
        else:
            loaded, _ = checkpoints.load_newest(tx, path)
            if loaded.step < step and not history.exact:
                raise _snapshot_gone(history)
            loaded_entry = loaded.entry
            edits_since(history.database, loaded_entry, path)
        reply.notes += replaced.notes()
        eval_due = last.eval_due or last.kind == "restore"
        history.append(change, reply, edit, eval_due=eval_due, metrics=last.metrics, fork=fork)
    history.before_edits.remove(last.id)
    history.log_edit(edit, reply, state.age)
    checkpoints.remove_old(spare=reply.checkpoint)
    return reply, RecoveryPlan(edits_since(history.database, loaded_entry, history.metrics_log.lineage.path), step)


def _snapshot_gone(history: RunHistory) -> Refused:
    why = "no earlier checkpoint is left to retrain from" if history.exact else "this run is not exact"
    if not history.state.can_repeat_steps:
        why = "wlab cannot take your script's steps again"
    return Refused(
        f"The snapshot from before that edit is gone, and {why}. Restore a checkpoint instead.", code="cannot_undo"
    )


def _last_edit(history: RunHistory, request: Undo) -> tuple[JournalRow, BranchSegment]:
    """The edit that an undo takes back, and the point just before it."""
    database, path = history.database, history.metrics_log.lineage.path
    edits = queries.last_shrink_entry(database, path) if request.last_round else queries.last_edits(database, 1, path)
    if not edits:
        raise Refused(
            "There is no edit to undo on this branch. `wlab history` shows the others.", code="nothing_to_undo"
        )
    last = edits[-1]
    if last.kind == queries.LOST:
        raise Refused("The record of the last edit is lost. Restore a checkpoint instead.", code="history_lost")
    if request.entry not in (None, last.id):
        raise Refused(
            f"The last edit is now another one: {last.message} Look again, and repeat the undo.", code="history_changed"
        )
    checkpoint = history.checkpoints.last_before(last.id)
    branch, step = last.branch, last.step
    if last.kind == "restore":  # its entry is on the branch that it started, and the run is always on the newest
        branch = last.branch - 1
        if not (heads := queries.checkpoints(database, "id = ? AND size > 0", last.checkpoint or 0)):
            raise _snapshot_gone(history)
        head = heads[0]
        checkpoint = max(checkpoint, head.id)
        step = head.step
        last = last._replace(metrics=head.metrics)
    return last, BranchSegment(branch, checkpoint, step, last.id - 1)
