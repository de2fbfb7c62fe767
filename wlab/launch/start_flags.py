"""Turns the flags of `wlab serve` into edits of the run."""

from concurrent.futures import Future
from typing import Any

from wlab.engine.control.run import Run
from wlab.engine.edits import changes
from wlab.engine.edits.recipe import OptimizerChange, RecipeChange
from wlab.engine.edits.requests import Edit, OptimizerEdit, RecipeEdit, SettingsEdit
from wlab.engine.training.state import State
from wlab.launch import recipe_flags
from wlab.surgery.rollback.transaction import Transaction

# A flag, and the field of SettingsEdit that it sets.
FLAGS = {
    "lr": "peak_lr",
    "batch_size": "batch_size",
    "eval_every": "eval_every",
    "checkpoint_every": "checkpoint_every",
    "steps": "total_steps",
}
FlagEdit = RecipeEdit | OptimizerEdit | SettingsEdit


def apply_flags(state: State, tx: Transaction, edits: list[FlagEdit]) -> list[str]:
    """Apply the flags' edits. Returns notes about the recipe and the optimizer."""
    notes: list[str] = []
    for edit in edits:
        change = changes.resolve(state, edit)
        changes.apply(state, tx, change)
        if isinstance(change, OptimizerChange):
            notes += change.notes
        elif isinstance(change, RecipeChange):
            notes += state.recipe.notes()
    return notes


def submit_changed_flags(run: Run, edits: list[FlagEdit], flags: dict[str, Any]) -> None:
    """Queue the flags' edits for a resumed run, which applies them once it has recovered."""
    history = run.history

    def remember(done: Future[Any]) -> None:  # only once the edit is on disk, so that a crash before then repeats it
        if error := done.exception():
            history.log("warning", f"The changed flags were not applied. {error}")
        elif all(future.done() and not future.exception() for future in futures):
            history.database.set_meta({"flags": flags})

    futures = [run.submit(Edit(edit)) for edit in edits]
    for future in futures:
        future.add_done_callback(remember)


def flag_edits(flags: dict[str, Any], before: dict[str, Any]) -> list[FlagEdit]:
    """The edits for the flags that differ from the last start's. Leaving out a flag changes nothing, except --steps."""
    starting = recipe_flags.stored(flags)
    edits = starting.edits(recipe_flags.stored(before))
    recipe = starting.recipe
    changed: dict[str, Any] = {}
    overridden = {
        "lr": starting.optimizer or (recipe and recipe.optimizer),
        "batch_size": recipe and "batch_size" in recipe.fields,
    }
    for flag, setting in FLAGS.items():
        if flags[flag] is not None and (edits or flags[flag] != before.get(flag)):  # flags override a new recipe too
            changed[setting] = flags[flag]
        elif flags[flag] is None and not overridden.get(flag) and flags["file"].get(flag) != before["file"].get(flag):
            changed[setting] = flags["file"][flag]  # edited in the file
    if flags["steps"] is None and before.get("steps") is not None:
        changed |= {"total_steps": recipe["num_steps"]} if recipe and recipe["num_steps"] else {"steps_left": -1}
    return [*edits, SettingsEdit(**changed)]
