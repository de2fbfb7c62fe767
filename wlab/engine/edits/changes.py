"""The two halves of every edit.

`resolve` turns a request into a change, which holds the concrete ids, values and seed. `apply` carries out a change.
The journal stores changes, so applying one again, after a crash or in a replay, gives bit-identical results.
"""

from collections.abc import Callable
from typing import Any

from wlab.engine.edits import carry_over, fixes, recipe, samples, settings, shrink, skip, weights
from wlab.engine.edits.carry_over import RestoreChange, UndoChange
from wlab.engine.edits.fixes import FixesChange
from wlab.engine.edits.recipe import OptimizerChange, RecipeChange
from wlab.engine.edits.reply import Reply
from wlab.engine.edits.requests import Request
from wlab.engine.edits.samples import RelabelChange, SampleChange
from wlab.engine.edits.settings import SettingsChange
from wlab.engine.edits.shrink import ShrinkChange
from wlab.engine.edits.skip import DroppedUpdate, PendingSkip, SkipChange
from wlab.engine.edits.weight_change import WeightChange
from wlab.engine.training.state import State
from wlab.surgery.rollback.transaction import Transaction

Change = (
    WeightChange
    | ShrinkChange
    | SampleChange
    | RelabelChange
    | FixesChange
    | SettingsChange
    | OptimizerChange
    | RecipeChange
    | SkipChange
    | PendingSkip
    | DroppedUpdate
    | RestoreChange
    | UndoChange
)
# These three are keyed by an operation's `kind`. A restore and an undo are resolved in engine/history,
# and a shrink in engine/control.
_RESOLVE: dict[str, Callable[[State, Any], Change]] = {
    "weights": weights.resolve,
    "samples": samples.resolve_samples,
    "relabel": samples.resolve_relabel,
    "fixes": fixes.resolve,
    "settings": settings.resolve_settings,
    "optimizer": recipe.resolve_optimizer,
    "recipe": recipe.resolve_recipe,
    "skip": skip.resolve_skip,
}
_APPLY: dict[str, Callable[[State, Transaction, Any], Reply]] = {
    "weights": weights.apply,
    "shrink": shrink.apply,
    "samples": samples.apply_samples,
    "relabel": samples.apply_relabel,
    "fixes": fixes.apply,
    "settings": settings.apply_settings,
    "optimizer": recipe.apply_optimizer,
    "recipe": recipe.apply_recipe,
    "skip": skip.apply_skip,
    "dropped": skip.apply_dropped,
    "restore": carry_over.apply_restore,
    "undo": carry_over.apply_undo,
}
_CLASSES: dict[str, Any] = {
    "weights": WeightChange,
    "shrink": ShrinkChange,
    "samples": SampleChange,
    "relabel": RelabelChange,
    "fixes": FixesChange,
    "settings": SettingsChange,
    "optimizer": OptimizerChange,
    "recipe": RecipeChange,
    "skip": SkipChange,
    "dropped": DroppedUpdate,
    "restore": RestoreChange,
    "undo": UndoChange,
}


def resolve(state: State, request: Request) -> Change:
    """Check the whole request, without changing anything."""
    return _RESOLVE[request.row.kind](state, request)


def apply(state: State, tx: Transaction, change: Change) -> Reply:
    """Carry out a change. Every change reaches a run through here, whether it is new or replayed."""
    row = change.row
    if row.outdates_metrics:
        tx.on_commit(state.outdate_metrics)
    if row.kind in ("weights", "recipe") or row.writes_weights:
        tx.on_commit(state.spikes.reset)
    tx.on_commit(lambda: state.record_change(None if row.writes_weights else change))
    return _APPLY[row.kind](state, tx, change)


def from_journal(kind: str, stored: dict[str, Any]) -> Change:
    change: Change = _CLASSES[kind].from_dict(stored)
    return change
