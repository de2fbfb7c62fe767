"""Edits to a run's samples, settings and position: from a request to its resolved form, and from that to the run."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wlab import where
from wlab.engine.control.commands import Relabel, Reply, SampleEdit, SettingsEdit
from wlab.engine.data.sample_records import columns_of
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.surgery.layers import Mask
from wlab.surgery.transaction import Transaction
from wlab.text import count, ranges, suggest

MAX_BATCH_SIZE = 2**20
MAX_STEPS = 2**53
MAX_NAME = 200
MAX_RATE = 1e30


@dataclass
class SampleChange:
    deny: bool
    ids: list[int]

    def to_dict(self) -> dict[str, Any]:
        return {"deny": self.deny, "ids": self.ids}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "SampleChange":
        return cls(stored["deny"], stored["ids"])


@dataclass
class SettingsChange:
    settings: dict[str, Any]  # keys of Settings.to_dict
    ratio: list[float] | None = None  # Schedule.ratio
    base_lr: float | None = None  # for an optimizer that was given a rate of 0, which no multiplier can lift
    tags: list[tuple[int, float]] = field(default_factory=list)  # dynamic rates, ahead of the multiplier

    def to_dict(self) -> dict[str, Any]:
        return {"settings": self.settings, "ratio": self.ratio, "base_lr": self.base_lr, "tags": self.tags}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "SettingsChange":
        return cls(stored["settings"], stored["ratio"], stored["base_lr"], stored["tags"])


@dataclass
class SkipChange:
    position: list[int] | None  # the epoch and position after the batch; None drops the evaluation that is due
    ids: list[int]

    def to_dict(self) -> dict[str, Any]:
        return {"position": self.position, "ids": self.ids}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "SkipChange":
        return cls(stored["position"], stored["ids"])


@dataclass
class RestoreChange:
    """What a restore carries over onto the checkpoint's state."""

    checkpoint: int
    settings: dict[str, Any]
    denied: list[int]
    relabels: list[list[int]] = field(default_factory=list)  # each sample's id, its label, and the dataset's

    def to_dict(self) -> dict[str, Any]:
        return {
            "checkpoint": self.checkpoint,
            "settings": self.settings,
            "denied": self.denied,
            "relabels": self.relabels,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "RestoreChange":
        return cls(stored["checkpoint"], stored["settings"], stored["denied"], stored["relabels"])


@dataclass
class UndoChange:
    """What an undo carries over onto the state before the edit."""

    entry: int
    settings: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return {"entry": self.entry, "settings": self.settings}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "UndoChange":
        return cls(stored["entry"], stored["settings"])


@dataclass
class RelabelChange:
    sample: int
    label: int
    original: int

    def to_dict(self) -> dict[str, Any]:
        return {"sample": self.sample, "label": self.label, "original": self.original}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "RelabelChange":
        return cls(stored["sample"], stored["label"], stored["original"])


def resolve_samples(state: State, edit: SampleEdit) -> SampleChange:
    samples = state.train
    if edit.where is None:
        ids = np.unique(samples.checked(edit.ids)) if len(edit.ids) else np.arange(0)
    else:
        samples.require_ids()
        if "label" in where.fields_of(where.parse(edit.where, where.SAMPLE_FIELDS)):
            samples.read_labels(None, math.inf)
        ids = where.select(columns_of(samples.state()), edit.where)
    return SampleChange(edit.deny, ids.tolist())


def apply_samples(state: State, tx: Transaction, change: SampleChange) -> Reply:
    ids, denied = np.array(change.ids, dtype=np.int64), state.train.denied.copy()
    new = ids[denied[ids] != change.deny].tolist()
    if not new:
        already = f"Already {'denied' if change.deny else 'allowed'}: {count(len(ids), 'sample')}. Nothing changed."
        return Reply(already if len(ids) else "No sample is selected, so nothing changed.", changed=False)
    denied[ids] = change.deny
    _require_batches(state, state.settings.batch_size, denied)
    tx.set_attribute(state.train, "denied", denied)
    total = int(denied.sum())
    reply = Reply(
        notes=[f"{total:,} of {len(denied):,} training samples are denied."], samples=new, values={"denied": total}
    )
    done, verb = ("Denied", "deny") if change.deny else ("Allowed", "allow")
    return reply.describe(done, verb, f"{count(len(new), 'sample')} ({ranges(new)}).")


def resolve_relabel(state: State, edit: Relabel) -> RelabelChange:
    samples, classes, text = state.train, state.task.classes, edit.label.strip()
    ids = samples.checked([edit.sample])
    samples.read_labels(ids, math.inf)
    if classes is None and not state.rewinds and not state.age:
        raise Refused(
            "wlab learns the classes from your loop's first step. Take one with `wlab step`.", code="not_enough_data"
        )
    if classes is None or samples.label[edit.sample] < 0:
        raise Refused(
            f"Sample {edit.sample} has no class label, so it cannot be relabelled. `wlab deny` leaves it out.",
            code="no_class_labels",
        )
    if not samples.in_order:
        raise Refused(
            "Samples cannot be relabelled: the collate_fn or the loop reorders or mixes those of a batch.",
            code="samples_reordered",
        )
    names = {name.strip().lower(): i for i, name in enumerate((state.class_names or [])[:classes])}
    if text.isascii() and text.removeprefix("-").isdigit():
        if len(text) > 9 or not 0 <= int(text) < classes:
            raise Refused(f"There is no class {text[:20]}: the labels are 0 to {classes - 1}.", code="no_such_class")
        label = int(text)
    elif (label := names.get(text.lower().removeprefix("name:"), -1)) < 0:
        hint = suggest(text, names) if names else f"The classes have no names; their labels are 0 to {classes - 1}."
        raise Refused(f"There is no class named {text[:80]!r}. {hint}", code="no_such_class")
    return RelabelChange(edit.sample, label, samples.relabels.get(edit.sample, (0, int(samples.label[edit.sample])))[1])


def apply_relabel(state: State, tx: Transaction, change: RelabelChange) -> Reply:
    samples, names = state.train, dict(enumerate(state.class_names or ()))
    before = samples.relabels.get(change.sample, (change.original, 0))[0]
    old, new = (f"{label} ({names[label]})" if label in names else str(label) for label in (before, change.label))
    if before == change.label:
        return Reply(f"Sample {change.sample} has the label {new} already. Nothing changed.", changed=False)
    samples.set_relabels(tx, samples.relabels | {change.sample: (change.label, change.original)})
    notes = [f"It is denied. `wlab allow {change.sample}` trains on it again."] * bool(samples.denied[change.sample])
    reply = Reply(notes=notes, samples=[change.sample], values={"label": change.label})
    return reply.describe("Relabelled", "relabel", f"sample {change.sample} from {old} to {new}, for this run.")


def _require_batches(state: State, batch_size: int, denied: Mask) -> None:
    if not state.batch_iterator.has_batches(batch_size, denied):
        if state.batch_iterator.source.drop_last and not denied.all():
            raise Refused(
                f"That leaves no full batch of {batch_size:,}, and the DataLoader has drop_last=True. "
                "Use a smaller batch size, or deny fewer samples.",
                code="no_batches",
            )
        raise Refused("That would deny every training sample. Leave at least one to train on.", code="no_batches")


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
            change.settings[name] = _whole(name, value, low, high)
    if edit.batch_size is not None and state.batch_iterator.source.own_batches:
        raise Refused(
            "The batch size cannot be set: the DataLoader's batch_sampler or dataset makes the batches.",
            code="batch_size_fixed",
        )
    if edit.eval_every:
        state.split("eval")
    if edit.steps_left is not None:
        left = _whole("steps_left", edit.steps_left, -1, MAX_STEPS)
        change.settings["limit"] = None if left == -1 else state.step + left
    if edit.total_steps is not None:
        change.settings["limit"] = _whole("steps", edit.total_steps, 0, MAX_STEPS)

    schedule = state.schedule
    rates = [
        (edit.lr, schedule.scheduled, "learning rate"),
        (edit.peak_lr, schedule.peak, "learning rate"),
        (edit.lr_scale, 1.0, "rate multiplier"),
    ]
    for wanted, reference, what in rates:
        if wanted is None:
            continue
        if not 0 <= wanted <= MAX_RATE:
            raise Refused(f"The {what} must be a finite number, 0 or more, not {wanted:g}.", code="invalid_value")
        if change.ratio is not None:
            raise Refused("Set either lr or lr-scale, not both.", code="conflicting_options")
        if reference == 0 and schedule.constant:
            change.base_lr, wanted, reference = wanted, 1.0, 1.0
        elif reference == 0 and wanted > 0:
            raise Refused(
                f"The schedule's own rate is 0 at this step, so no multiplier gives {wanted:g}. "
                "Take a step first, or use `wlab set lr-scale=X`.",
                code="zero_learning_rate",
            )
        change.ratio = [wanted, reference or 1.0]
    known, (wanted, reference) = sorted(tagged(state)), change.ratio or schedule.ratio
    for tag, rate in sorted(edit.tags.items()):
        if tag not in known:
            hint = f"The tags are {ranges(known)}." if known else "This run has none: `wlab set lr=X` sets its rate."
            raise Refused(f"No optimizer has a dynamic learning rate with the tag {tag}. {hint}", code="no_such_tag")
        if not 0 <= rate <= MAX_RATE or (rate and not wanted):
            raise Refused(
                f"lr.{tag} must be a finite number, 0 or more, under an lr-scale above 0, not {rate:g}.",
                code="invalid_value",
            )
        change.tags.append((tag, min(MAX_RATE, rate and rate * (reference / wanted))))
    return change


def tagged(state: State) -> dict[int, list[dict[str, Any]]]:
    """The parameter groups of each dynamic learning rate."""
    groups = [g for g in state.network.optimizer.param_groups if "rule" in g and g["tag"] is not None and g["params"]]
    return {group["tag"]: [g for g in groups if g["tag"] == group["tag"]] for group in groups}


def _whole(name: str, value: int, low: int, high: int) -> int:
    if not low <= value <= high:
        raise Refused(f"{name.replace('_', '-')} must be from {low} to {high:,}, not {value}.", code="invalid_value")
    return value


def apply_settings(state: State, tx: Transaction, change: SettingsChange) -> Reply:
    old, new, schedule = state.settings, state.settings.updated(change.settings), state.schedule
    groups = schedule.groups
    before = (old, [schedule.effective(group) for group in groups], schedule.scale)
    if new.batch_size != old.batch_size:
        _require_batches(state, new.batch_size, state.train.denied)
    tx.set_attribute(state, "settings", new)
    tx.set_attribute(state, "eval_due", state.eval_due and new.eval_every > 0)
    reply, parts = Reply(""), []
    if new.batch_size != old.batch_size and state.batch_iterator.source.stream:
        reply.notes.append("The training data is a stream, and starts again from its beginning.")
    for tag, rate in change.tags:
        for group in tagged(state)[tag]:
            tx.set_item(group, "lr", rate)
    if change.ratio is not None:
        tx.set_attribute(schedule, "ratio", tuple(change.ratio))
        for group in groups if change.base_lr is not None else ():
            tx.set_item(group, "lr", group["lr"] or change.base_lr)
        parts.append(f"lr={schedule.rate:.6g} (lr-scale={schedule.scale:.6g})")
        reply.values |= {"lr": schedule.rate, "lr_scale": schedule.scale}
        if schedule.rising and schedule.scale != 1:
            reply.notes.append(
                "The schedule is still warming up, so the rate will rise from here"
                + (f" to about {schedule.peak * schedule.scale:.3g}" if schedule.peak > schedule.scheduled else "")
                + ". `wlab set lr-scale=1` clears the multiplier."
            )
    for tag, _ in change.tags:
        reply.values[f"lr.{tag}"] = schedule.effective(tagged(state)[tag][0])
        parts.append(f"lr.{tag}={reply.values[f'lr.{tag}']:.6g}")
    for name, value in change.settings.items():
        if name == "limit":
            name, value = "steps_left", "none" if value is None else max(0, value - state.step)
        parts.append(f"{name.replace('_', '-')}={value}")
        if isinstance(value, int):
            reply.values[name] = value
    reply.changed = before != (new, [schedule.effective(group) for group in groups], schedule.scale)
    if reply.changed:
        reply.notes += state.optimizers.keep_weights(tx) if change.ratio or change.tags else []
        reply.describe("Set", "set", f"{', '.join(parts)}.")
    else:
        reply.message = (
            f"Already {', '.join(parts)}. Nothing changed." if parts else "No setting was given, so nothing changed."
        )
    return reply


def resolve_skip(state: State) -> SkipChange:
    if state.eval_due:
        return SkipChange(None, [])
    spec = state.batch_iterator.upcoming(state.settings.batch_size, state.train.denied)
    if spec is None:
        raise Refused("There is no batch to skip. Allow more samples, or lower the batch size.", code="no_batches")
    return SkipChange([spec.epoch, spec.end], spec.ids.tolist())


def apply_skip(state: State, tx: Transaction, change: SkipChange) -> Reply:
    if change.position is None:
        tx.set_attribute(state, "eval_due", False)
        return Reply("Skipped this step's evaluation.")
    batch_iterator, old = state.batch_iterator, (state.batch_iterator.epoch, state.batch_iterator.position)
    tx.on_rollback(lambda: batch_iterator.move_to(*old))
    batch_iterator.move_to(*change.position)
    return Reply("Skipped the batch.", samples=change.ids)


def apply_restore(state: State, tx: Transaction, change: RestoreChange) -> Reply:
    """The second half of a restore: the checkpoint's state is in place."""
    denied = np.zeros_like(state.train.denied)
    denied[change.denied] = True
    tx.set_attribute(state.train, "denied", denied)
    tx.set_attribute(state, "settings", state.settings.updated(change.settings))
    state.train.set_relabels(tx, {sample: (label, original) for sample, label, original in change.relabels})
    return Reply(f"Restored checkpoint {change.checkpoint}.")


def apply_undo(state: State, tx: Transaction, change: UndoChange) -> Reply:
    """The end of an undo: the run is back before the edit."""
    tx.set_attribute(state, "settings", state.settings.updated(change.settings))
    return Reply(f"Undid edit {change.entry}.")
