"""Changes of the optimizer and of the recipe: from a request to its resolved form, and from that to the run."""

import json
from dataclasses import dataclass, field
from typing import Any

import torch

from wlab import frames
from wlab.engine.data.dataset import LoadFailure
from wlab.engine.edits.reply import Reply
from wlab.engine.edits.requests import OptimizerEdit, RecipeEdit, SettingsEdit
from wlab.engine.edits.settings import SettingsChange, apply_settings, resolve_settings, tagged
from wlab.engine.training import micro_batches
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.operations import OPERATIONS, Operation
from wlab.recipe import optimizer_choice, patterns
from wlab.recipe.config import recipe_of
from wlab.recipe.parsing import in_full, parse
from wlab.surgery.isolation import preserve_state
from wlab.surgery.transaction import Transaction
from wlab.text import count, listed

MAX_SETTINGS = 100


@dataclass
class OptimizerChange:
    group: dict[str, Any] | None  # None is the model file's own
    names: list[str]
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {"group": self.group, "names": self.names, "notes": self.notes}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "OptimizerChange":
        return cls(stored["group"], stored["names"], stored["notes"])

    @property
    def row(self) -> Operation:
        return OPERATIONS["set_optimizer"]


@dataclass
class RecipeChange:
    """What is the same as in the recipe before is left as other edits have made it."""

    text: str
    global_clip: bool
    settings: dict[str, Any]  # keys of Settings.to_dict
    group: dict[str, Any] | None  # a new optimizer for the whole model

    def to_dict(self) -> dict[str, Any]:
        return {"text": self.text, "global_clip": self.global_clip, "settings": self.settings, "group": self.group}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "RecipeChange":
        return cls(stored["text"], stored["global_clip"], stored["settings"], stored["group"])

    @property
    def row(self) -> Operation:
        return OPERATIONS["set_config"]


def resolve_optimizer(state: State, edit: OptimizerEdit) -> OptimizerChange:
    if len(edit.settings) > MAX_SETTINGS:
        raise Refused(
            f"That is {len(edit.settings):,} settings, and no optimizer has over {MAX_SETTINGS}.", code="limit_exceeded"
        )
    if edit.text is None:
        group, idle = optimizer_choice.by_name(edit.name or "", edit.settings)
    else:
        group, idle = optimizer_choice.from_file(
            parse(edit.text, "The optimizer's file"), "The optimizer's file", edit.settings
        )
    names = list(state.optimizers.named)
    if edit.match is not None and not edit.match.strip():
        raise Refused("The pattern is empty. Leave it out for the whole model.", code="invalid_value")
    if edit.match is not None and not (names := patterns.matching(edit.match, every := names)):
        raise Refused(
            f"The pattern {edit.match!r} matches no parameter. {patterns.hint(edit.match, every)}", code="no_match"
        )
    notes = [f"No effect: {name}, since {why}." for name, why in idle.items()]
    if group and (sharing := tagged(state).get(group["tag"])):
        if optimizer_choice.has_lr(edit.settings) and group["lr"] != sharing[0]["lr"]:
            notes.append(
                f"The tag {group['tag']} is in use, and keeps its rate. `wlab set lr.{group['tag']}=X` changes that."
            )
        group["lr"] = float(sharing[0]["lr"])
    return OptimizerChange(group, names, notes)


def apply_optimizer(state: State, tx: Transaction, change: OptimizerChange) -> Reply:
    optimizers, schedule, group, names = state.optimizers, state.schedule, change.group, change.names
    whole = len(names) == len(optimizers.named)
    title = optimizer_choice.title(group) if group else f"the model file's {type(optimizers.own).__name__}"
    what = "all parameters" if whole else f"{count(len(names), 'tensor')} ({listed(names)})"
    if _in_force(state, change) and (schedule.scale == 1 or not (whole and group)):
        return Reply(f"The optimizer of {what} is {title} already. Nothing changed.", changed=False)
    if group:
        curve = optimizer_choice.schedule_of(group)
        group = group | ({"lr": curve(state.step)} if curve else {})
        group |= {"step": state.step} if group["rule"] == "frequency_estimator" else {}
    scheduled, stateful = (
        schedule.own_trains,
        any(state.network.optimizer.state.get(optimizers.named[n]) for n in names),
    )
    kept = optimizers.assign(tx, group, names)
    schedule.regroup(tx, state.step, whole=whole)
    rate = schedule.effective(optimizers.groups[-1] if group else optimizers.own.param_groups[0])
    reply = Reply(notes=list(change.notes), values={"lr": rate})
    reply.describe("Set", "set", f"the optimizer of {what} to {title}, at lr={rate:.6g}.")
    if group and (optimizer_choice.schedule_of(group) or group["tag"] is not None):
        reply.notes.append(f"The rate is {optimizer_choice.describe_lr(group)}.")
    if schedule.scale != 1:
        reply.notes.append(f"That is with the run's lr-scale of {schedule.scale:.6g}.")
    if stateful:
        fate = "carries over" if kept == len(names) else f"carries over for {kept:,} of them" if kept else "starts anew"
        reply.notes.append(f"Their optimizer state {fate}.")
    if schedule.scheduler is not None and scheduled and not schedule.own_trains:
        reply.notes.append(
            f"{type(schedule.scheduler).__name__} belongs to the model file's optimizer, and rests with it."
        )
    if group and group["rule"] in ("assign", "frequency_estimator"):
        reply.notes.append(f"{group['rule']} does not learn: the next step overwrites these values.")
    return reply


def _in_force(state: State, change: OptimizerChange) -> bool:
    chosen = set(change.names)
    groups = [group for group in state.optimizers.groups if chosen & set(group["names"])]
    if (new := change.group) is None:
        return not groups
    keys = (new.keys() | {"schedule"}) - ({"lr"} if "schedule" in new else set())
    same = all(json.dumps(group.get(key)) == json.dumps(new.get(key)) for group in groups for key in keys)
    return same and chosen <= {name for group in groups for name in group["names"]}


def resolve_recipe(state: State, edit: RecipeEdit) -> RecipeChange:
    new, old, wanted = recipe_of(edit.text), state.recipe.recipe, dict[str, Any]()
    source = state.train.source
    if (
        not source.own_batches
        and "batch_size" in new.fields
        and new["batch_size"] != (old and old.fields.get("batch_size"))
    ):
        wanted["batch_size"] = new["batch_size"]
    if new["num_steps"] != (old["num_steps"] if old else 0):
        wanted |= {"total_steps": new["num_steps"]} if new["num_steps"] else {"steps_left": -1}
    settings = resolve_settings(state, SettingsEdit(**wanted)).settings
    global_clip = state.recipe.global_clip if edit.global_clip is None else edit.global_clip
    return RecipeChange(
        edit.text, global_clip, settings, None if old and old.optimizer == new.optimizer else new.optimizer
    )


def apply_recipe(state: State, tx: Transaction, change: RecipeChange) -> Reply:
    active_recipe, new = state.recipe, recipe_of(change.text)
    before, after = (
        recipe and in_full(recipe.fields) | {"eval_config": recipe.eval_averages, "--global-clip": global_clip}
        for recipe, global_clip in ((active_recipe.recipe, active_recipe.global_clip), (new, change.global_clip))
    )
    assert after
    differing = (
        [name for name in after | (before or {}) if before.get(name) != after.get(name)] if before else list(new.fields)
    )
    if before and not differing and not change.settings:
        return Reply("That recipe is in force already. Nothing changed.", changed=False)
    parts = [apply_settings(state, tx, SettingsChange(change.settings))] if change.settings else []
    if change.group:
        parts.append(apply_optimizer(state, tx, OptimizerChange(change.group, list(state.optimizers.named))))
    batches = state.batches
    tx.on_rollback(batches.replan)
    active_recipe.adopt(tx, new, change.global_clip)
    batches.replan()
    notes = [line for part in parts if part.changed for line in (part.message, *part.notes)] + active_recipe.notes()
    if "fine_tune_checkpoint" in differing and new["fine_tune_checkpoint"]:
        notes.append(NOT_FINE_TUNED)
    return Reply(notes=notes).describe("Set", "set", f"the recipe: {listed(differing, 8) or 'its defaults'}.")


NOT_FINE_TUNED = "No effect: fine_tune_checkpoint, since only a new run reads it."


def rehearse(state: State) -> None:
    """Refuse a recipe under which the next batch does not get through the model."""
    if state.train.source.stream:
        return
    try:
        with preserve_state(state.stateful_modules(), state.device), torch.no_grad():
            state.task.forward(micro_batches.of(state, state.next_batch())[0].data)
    except Refused:
        raise
    except Exception as error:  # the user's model or data
        what = error if isinstance(error, LoadFailure) else frames.describe(error)
        raise Refused(
            f"Under that recipe the next batch fails, so nothing was changed:\n{what}", code="user_code_failed"
        ) from None
