"""Edits of a run's settings: the learning rate, the batch size, the step limit and the rest."""

from dataclasses import dataclass, field
from typing import Any

from wlab.engine.edits.reply import Reply
from wlab.engine.edits.requests import SettingsEdit
from wlab.engine.edits.samples import require_batches
from wlab.engine.training.lr_schedule import Schedule, base_lr
from wlab.engine.training.optimizers import keep_ftrl_weights
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.operations import OPERATIONS, Operation
from wlab.recipe.config import MAX_BATCH_SIZE
from wlab.surgery.rollback.transaction import Transaction
from wlab.text import Note, ranges

MAX_STEPS = 2**53
MAX_NAME = 200
MAX_LR = 1e30
_WORTH_A_NOTE = 2  # times the learning rate that was asked for


@dataclass
class SettingsChange:
    settings: dict[str, Any]  # keys of Settings.to_dict
    ratio: list[float] | None = None  # Schedule.ratio
    base_lr: float | None = None  # for an optimizer whose learning rate is 0, which no lr-scale can raise
    tags: list[tuple[int, float]] = field(default_factory=list)  # dynamic learning rates, before lr-scale
    held: list[float] | None = None  # Schedule.held. A ratio without it ends a hold

    def to_dict(self) -> dict[str, Any]:
        stored = {"settings": self.settings, "ratio": self.ratio, "base_lr": self.base_lr, "tags": self.tags}
        return stored | ({"held": self.held} if self.held else {})

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "SettingsChange":
        return cls(stored["settings"], stored["ratio"], stored["base_lr"], stored["tags"], stored.get("held"))

    @property
    def row(self) -> Operation:
        return OPERATIONS["set"]


def resolve_settings(state: State, edit: SettingsEdit) -> SettingsChange:
    change = SettingsChange({})
    if edit.name is not None:
        if not 0 < len(edit.name.strip()) <= MAX_NAME:
            raise Refused(
                f"A run's name has 1 to {MAX_NAME} characters, not {len(edit.name.strip()):,}.", code="invalid_value"
            )
        change.settings["name"] = edit.name.strip()
    for name, low, high in (
        ("batch_size", 1, MAX_BATCH_SIZE),
        ("eval_every", 0, MAX_STEPS),
        ("checkpoint_every", 0, MAX_STEPS),
    ):
        if (value := getattr(edit, name)) is not None:
            change.settings[name] = _in_range(name, value, low, high)
    if edit.batch_size is not None and (
        state.train.source.own_batches or (state.task.observed and state.train.source.stream)
    ):
        raise Refused(
            "The batch size cannot be set: the DataLoader's batch_sampler or dataset makes the batches, or its saved "
            "position counts them.",
            code="batch_size_fixed",
        )
    if edit.eval_every:
        state.split("eval")  # refuses a run without evaluation data
    if edit.steps_left is not None:
        left = _in_range("steps_left", edit.steps_left, -1, MAX_STEPS)
        change.settings["limit"] = None if left == -1 else state.step + left
    if edit.total_steps is not None:
        change.settings["limit"] = _in_range("steps", edit.total_steps, 0, MAX_STEPS)
    change.ratio, change.base_lr = _resolve_lr(state.schedule, edit)
    if edit.hold:
        change.held = _resolve_hold(state.schedule, edit.lr)
    if edit.tags and (edit.hold or (state.schedule.held and change.ratio is None)):
        raise Refused(
            "A dynamic learning rate cannot be set during a hold. `wlab set lr-scale=1` ends the hold.",
            code="conflicting_options",
        )
    change.tags = _resolve_tags(state, edit, change.ratio)
    return change


def _resolve_hold(schedule: Schedule, lr: float | None) -> list[float]:
    """The other groups keep their proportion to the lead group."""
    if lr is None:
        raise Refused("--hold needs a learning rate, as in `wlab set lr=1e-3 --hold`.", code="missing_argument")
    lead = base_lr(schedule.lead)
    return [lr * (base_lr(group) / lead) if lead else lr for group in schedule.groups]


def _resolve_lr(schedule: Schedule, edit: SettingsEdit) -> tuple[list[float] | None, float | None]:
    """Returns the `ratio` and the `base_lr` of the change."""
    ratio = base = None
    for wanted, reference, what in (
        (edit.lr, schedule.scheduled, "The learning rate"),
        (edit.peak_lr, schedule.peak, "The learning rate"),
        (edit.lr_scale, 1.0, "lr-scale"),
    ):
        if wanted is None:
            continue
        if not 0 <= wanted <= MAX_LR:
            raise Refused(f"{what} must be a finite number, 0 or more, not {wanted:g}.", code="invalid_value")
        if ratio is not None:
            raise Refused("Set either lr or lr-scale, not both.", code="conflicting_options")
        if edit.hold:
            ratio = [1.0, 1.0]
        elif reference == 0 and schedule.constant:
            base = wanted
            ratio = [1.0, 1.0]
        elif reference == 0 and wanted > 0:
            raise Refused(
                f"The scheduled learning rate is 0 at this step, so it cannot be scaled to {wanted:g}. "
                f"`wlab set lr={wanted:g} --hold` fixes it at that value, whatever the schedule says.",
                code="zero_learning_rate",
            )
        else:
            ratio = [wanted, reference or 1.0]
    return ratio, base


def _resolve_tags(state: State, edit: SettingsEdit, new_ratio: list[float] | None) -> list[tuple[int, float]]:
    """Divide each dynamic learning rate by lr-scale, so that the optimizer uses the value that was asked for."""
    known = sorted(tagged(state))
    wanted, reference = new_ratio or state.schedule.ratio
    tags = []
    for tag, lr in sorted(edit.tags.items()):
        if tag not in known:
            hint = f"The tags are {ranges(known)}." if known else "This run has no tags, so use `wlab set lr=X`."
            raise Refused(f"No optimizer has a dynamic learning rate with the tag {tag}. {hint}", code="no_such_tag")
        if not 0 <= lr <= MAX_LR or (lr and not wanted):
            raise Refused(
                f"Cannot set lr.{tag} to {lr:g}. It must be a finite number, 0 or more, and lr-scale must be above 0.",
                code="invalid_value",
            )
        unscaled = lr * (reference / wanted) if lr else lr
        tags.append((tag, min(MAX_LR, unscaled)))
    return tags


def tagged(state: State) -> dict[int, list[dict[str, Any]]]:
    """The parameter groups of each dynamic learning rate."""
    groups = [g for g in state.optimizer.param_groups if "rule" in g and g["tag"] is not None and g["params"]]
    return {group["tag"]: [g for g in groups if g["tag"] == group["tag"]] for group in groups}


def _in_range(name: str, value: int, low: int, high: int) -> int:
    if not low <= value <= high:
        raise Refused(f"{name.replace('_', '-')} must be from {low} to {high:,}, not {value}.", code="invalid_value")
    return value


def apply_settings(state: State, tx: Transaction, change: SettingsChange) -> Reply:
    old, new = state.settings, state.settings.updated(change.settings)
    schedule = state.schedule
    groups = schedule.groups
    before = (old, [schedule.effective(group) for group in groups], schedule.scale, schedule.held)
    if new.batch_size != old.batch_size:
        require_batches(state, new.batch_size, state.train.denied)
        tx.on_commit(state.spikes.reset)
    tx.set_attribute(state, "settings", new)
    tx.set_attribute(state, "eval_due", state.eval_due and new.eval_every > 0)
    reply = Reply()
    parts = []  # of the message, such as "batch-size=32"
    if new.batch_size != old.batch_size and state.train.source.stream:
        reply.notes.append(f"The training data is {state.train.source.stream}, so it starts again from its beginning.")
    for tag, lr in change.tags:
        for group in tagged(state)[tag]:
            tx.set_item(group, "lr", lr)
    if change.ratio is not None:
        if schedule.held and not change.held:
            reply.notes.append(Note("That ends the hold, so the learning rate follows the schedule.", "lr_hold_ended"))
        tx.set_attribute(schedule, "ratio", tuple(change.ratio))
        tx.set_attribute(schedule, "held", change.held)
        if change.base_lr is not None:
            for group in groups:
                tx.set_item(group, "lr", group["lr"] or change.base_lr)
        parts.append(f"lr={schedule.rate:.6g} ({'held' if change.held else f'lr-scale={schedule.scale:.6g}'})")
        reply.values |= {"lr": schedule.rate, "lr_scale": schedule.scale}
        reply.notes += _lr_notes(schedule)
    for tag, _ in change.tags:
        reply.values[f"lr.{tag}"] = schedule.effective(tagged(state)[tag][0])
        parts.append(f"lr.{tag}={reply.values[f'lr.{tag}']:.6g}")
    for name, value in change.settings.items():
        if name == "limit":
            name = "steps_left"
            value = "none" if value is None else max(0, value - state.step)
        parts.append(f"{name.replace('_', '-')}={value}")
        if isinstance(value, int):
            reply.values[name] = value
    reply.changed = before != (new, [schedule.effective(group) for group in groups], schedule.scale, schedule.held)
    if reply.changed:
        if change.ratio or change.tags:
            reply.notes += keep_ftrl_weights(state.optimizer, tx)
        reply.describe("Set", "set", f"{', '.join(parts)}.")
    elif parts:
        reply.message = f"Already {', '.join(parts)}. Nothing changed."
    else:
        reply.message = "No setting was given, so nothing changed."
    return reply


def _lr_notes(schedule: Schedule) -> list[str]:
    if schedule.held:
        return [
            Note("It stays there until you set lr again. `wlab set lr-scale=1` returns to the schedule.", "lr_held")
        ]
    was_set_as_a_value = schedule.ratio[1] == schedule.scheduled
    may_rise_far = was_set_as_a_value and schedule.highest > _WORTH_A_NOTE * schedule.scheduled
    if schedule.scale in (0, 1) or not (schedule.rising or may_rise_far):
        return []
    peak = f"{schedule.highest * schedule.scale:.3g}"
    if not schedule.rising:
        text = (
            f"That is a multiplier on the schedule, which is at {schedule.scheduled:.3g}. If the schedule rises to "
            f"{schedule.highest:.3g}, the learning rate rises with it, to {peak}."
        )
    elif schedule.highest > schedule.scheduled:
        text = f"The schedule is warming up, so the learning rate will rise from here to about {peak}."
    else:
        text = "The schedule is warming up, so the learning rate will rise from here."
    way_out = (
        f"`wlab set lr={schedule.rate:.6g} --hold` fixes the value, and `wlab set lr-scale=1` clears the multiplier."
    )
    return [Note(f"{text} {way_out}", "lr_may_rise")]
