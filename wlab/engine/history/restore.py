"""`wlab restore`: goes to a checkpoint or to an earlier step, and starts a new branch there."""

from functools import partial
from typing import Any

import numpy as np

from wlab.engine.edits import changes
from wlab.engine.edits.carry_over import RestoreChange, kept_settings
from wlab.engine.edits.reply import Reply
from wlab.engine.edits.requests import Edit, Restore
from wlab.engine.history import reverted
from wlab.engine.history.recent_states import RecentState
from wlab.engine.history.recovery import JournalledEdit, RecoveryPlan, edits_since
from wlab.engine.history.restore_target import Target, asked_step, find_target, place_of
from wlab.engine.history.run_history import RunHistory
from wlab.engine.inspection.watchpoints import Watchpoint, Watchpoints
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.storage import queries
from wlab.storage.queries import Checkpoint
from wlab.surgery.copies.best import ReplacedCopies
from wlab.surgery.rollback.transaction import Transaction
from wlab.text import Note, count

_NO_SETTINGS = ("position", "random", "scalers")  # parts that a dry run need not load


def restore(history: RunHistory, edit: Edit, request: Restore) -> tuple[Reply, RecoveryPlan | None]:
    """The plan has what is left to retrain. The caller then adds the changed settings to the reply."""
    state, checkpoints = history.state, history.checkpoints
    step = asked_step(request, state.step)
    if step == state.step:
        return _nothing_to_do(history, edit, f"step {step:,}")
    target = find_target(history, request.checkpoint, step)
    source = target.source
    # If the run has only just been restored, that checkpoint still stands for its head.
    just_restored = None if request.exact else checkpoints.restored_from()
    if isinstance(source, Checkpoint) and (source.id in checkpoints.holding() or source.id == just_restored):
        return _nothing_to_do(history, edit, f"checkpoint {source.id}")

    saved = source.state_dict(state.device) if isinstance(source, RecentState) else checkpoints.read(source)
    on_the_way = _edits_on_the_way(history, target)
    change, identical = _carry_over(state, saved, request, target, on_the_way)
    reply = _describe(history, target)
    if request.skip_to:
        change.skip_to, identical = list(request.skip_to), False
        reply.message += " The batches since then are left out."
    reply.notes += _kept_notes(history, change, request, saved, dry_run=edit.dry_run) + reverted.not_rewound(state)
    reply.notes += state.network.notes_on_loading(saved["network"]) + reverted.from_an_earlier_loop(state, source.step)
    before = reverted.settings_of(state)
    if edit.dry_run:
        rehearse(history, saved, [*(entry.change for entry in on_the_way), change], reply, before)
        return history.stamp(reply.as_dry_run()), None

    reply.checkpoint = just_restored or checkpoints.save("head")
    with history.transaction() as tx:
        with reverted.sparing_best_copies(state, replaced := ReplacedCopies()):
            state.load_state_dict(saved, tx)
        reply.notes += replaced.notes()
        if request.exact:
            _load_watchpoints(history.watchpoints, saved["watchpoints"], tx)
        if not target.steps_to_retrain:
            changes.apply(state, tx, change)
            reverted.describe_changes(reply, before, reverted.settings_of(state))
        history.stamp(reply).step = target.step
        eval_due = state.eval_due and not target.steps_to_retrain
        metrics = history.metrics_log.at_step(target.step) if target.steps_to_retrain else state.stored_metrics
        history.append(change, reply, edit, eval_due=eval_due, metrics=metrics, fork=target.point)
    history.log_edit(edit, reply, state.age)
    plan = None
    if target.steps_to_retrain:
        path = history.metrics_log.lineage.path
        plan = RecoveryPlan(edits_since(history.database, int(place_of(source).entry), path), target.step)
    elif isinstance(source, Checkpoint):
        checkpoints.note_loaded(source, identical=identical, restored=not request.skip_to)
    else:
        _save_for_a_restart(history, reply)
    checkpoints.remove_old(spare=reply.checkpoint)
    return reply, plan


def _nothing_to_do(history: RunHistory, edit: Edit, where: str) -> tuple[Reply, None]:
    reply = Reply(f"The run is already at {where}. Nothing changed.", changed=False, dry_run=edit.dry_run)
    return history.stamp(reply), None


def _edits_on_the_way(history: RunHistory, target: Target) -> list[JournalledEdit]:
    if not target.steps_to_retrain:
        return []
    path = history.database.path_to(target.point.branch) | {target.point.branch: target.point}
    return edits_since(history.database, int(place_of(target.source).entry), path)


def _describe(history: RunHistory, target: Target) -> Reply:
    source, now = target.source, history.state.step
    name = f"checkpoint {source.id}" if isinstance(source, Checkpoint) else "a recent state"
    what = "the run" if target.steps_to_retrain else name
    reply = Reply(values={"to_step": target.step})
    reply.describe("Restored", "restore", f"{what}: from step {now:,} to step {target.step:,}.")
    if target.steps_to_retrain:
        reply.values["steps_retrained"] = target.steps_to_retrain
        text = f"Getting there retrains {count(target.steps_to_retrain, 'step')}, from {name} at step {source.step:,}."
        reply.notes.append(Note(text, "retrains"))
        if not history.exact:
            reply.notes.append(Note("The run is not exact, so the weights may differ from those it had.", "not_exact"))
    elif target.asked_step not in (None, target.step):
        reply.notes.append(Note(f"That is the nearest saved state before step {target.asked_step:,}.", "nearest_state"))
    return reply


def rehearse(
    history: RunHistory, saved: dict[str, Any], edits: list[changes.Change], reply: Reply, before: reverted.Settings
) -> None:
    """Find the settings that going back would change, by loading the state and taking that back."""
    state = history.state
    with history.transaction() as tx:
        with reverted.sparing_best_copies(state, replaced := ReplacedCopies()):
            state.load_state_dict(saved, tx, without=_NO_SETTINGS)
        reply.notes += replaced.notes()
        for change in edits:
            if change.row.kind not in ("skip", queries.DROPPED):
                changes.apply(state, tx, change)
        after = reverted.settings_of(state)
        tx.rollback()
    if reply.values.get("steps_retrained") and not state.schedule.constant:  # the schedule would have moved on
        after["lr"] = before["lr"]
    reverted.describe_changes(reply, before, after)


def _save_for_a_restart(history: RunHistory, reply: Reply) -> None:
    """A recent state ends with the process."""
    try:
        history.checkpoints.save("restored")
    except Refused as error:
        reply.notes.append(f"{error} Until the next checkpoint, a restart would load an older one.")


def _carry_over(
    state: State, saved: dict[str, Any], request: Restore, target: Target, on_the_way: list[JournalledEdit]
) -> tuple[RestoreChange, bool]:
    """What the restore keeps of the present state, and whether all of that is as in the saved state anyway."""
    number = int(target.point.checkpoint)
    settings, denied, relabels = kept_settings(state), state.train.denied, state.train.relabels
    saved_samples = saved["samples"]["train"]
    if request.exact and target.steps_to_retrain:  # the edits on the way decide
        del settings["limit"]
        return RestoreChange(number, settings, None), False
    if request.exact:
        settings["limit"] = saved["settings"]["limit"]
        denied, relabels = saved_samples["denied"], saved_samples["relabels"]
    batch_size = saved["settings"]["batch_size"]
    for entry in on_the_way:
        batch_size = getattr(entry.change, "settings", {}).get("batch_size", batch_size)
    if not state.has_batches(batch_size, denied):
        raise Refused(
            f"With the current denials, the run would have no full batch of {batch_size:,} to train on. Use --exact.",
            code="no_batches",
        )
    identical = (
        np.array_equal(denied, saved_samples["denied"])
        and relabels == saved_samples["relabels"]
        and settings.items() <= saved["settings"].items()
    )
    listed = [[sample, *labels] for sample, labels in relabels.items()]
    return RestoreChange(number, settings, np.flatnonzero(denied).tolist(), listed), identical


def _kept_notes(
    history: RunHistory, change: RestoreChange, request: Restore, saved: dict[str, Any], *, dry_run: bool
) -> list[str]:
    """They leave out what the run has neither now nor in the saved state."""
    if request.exact:
        return []
    samples, limit = saved["samples"]["train"], change.settings.get("limit")
    counted = (
        ("denial", len(change.denied or ()), np.any(samples["denied"])),
        ("relabel", len(change.relabels), samples["relabels"]),
        ("watchpoint", len(history.watchpoints.all), saved.get("watchpoints")),
    )
    kept = [count(now, noun) if now else f"no {noun}s" for noun, now, then in counted if now or then]
    if limit is not None or saved["settings"]["limit"] is not None:
        kept.append("no step limit" if limit is None else f"the limit of {count(limit, 'step')}")
    if not kept:
        return []
    return [
        Note(f"{'Would keep' if dry_run else 'Kept'} what the run has now: {', '.join(kept)}.", "restore_kept"),
        Note("--exact restores those too.", "restore_exact_hint"),
    ]


def _load_watchpoints(watchpoints: Watchpoints, saved: list[dict[str, Any]], tx: Transaction) -> None:
    """Replace the watchpoints with the saved ones. Those of a connected debugger stay: they belong to it."""
    of_debugger = [point for point in watchpoints.all if point.listener is not None]
    tx.on_rollback(partial(watchpoints.replace, watchpoints.all))
    watchpoints.replace([Watchpoint.from_dict(stored) for stored in saved] + of_debugger)
