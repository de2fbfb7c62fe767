"""Checks a TrainConfig, and derives the settings that its fields imply."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from wlab.errors import Refused
from wlab.recipe import augmentations, optimizer_choice, patterns
from wlab.recipe.parsing import Fields, Parsed, parse
from wlab.text import suggest

MAX_BATCH_SIZE = 2**20
MAX_BOXES = 100_000
MAX_PATTERNS = 200
_RANGES = {
    "batch_size": (1, MAX_BATCH_SIZE),
    "replicas_to_aggregate": (1, MAX_BATCH_SIZE),
    "max_number_of_boxes": (1, MAX_BOXES),
    "num_batch_queue_threads": (0, 2**31),
    "batch_queue_capacity": (0, 2**31),
    "prefetch_queue_capacity": (0, 2**31),
    "bias_grad_multiplier": (-1e30, 1e30),
    "gradient_clipping_by_norm": (-1e30, 1e30),
    "startup_delay_steps": (0, 1e30),
}
_CHECKPOINT_TYPES = ("classification", "detection", "fine_tune", "full")  # "fine_tune" is CenterNet's "detection"


@dataclass(frozen=True)
class Recipe:
    """A checked TrainConfig. Index it by field name to get that field's value or default."""

    text: str
    fields: Fields
    eval_averages: bool
    other_blocks: list[str]
    optimizer: dict[str, Any] | None  # a parameter group's settings
    steps: list[augmentations.Step]

    def __getitem__(self, name: str) -> Any:
        return self.fields[name]

    @property
    def micro_batches(self) -> int:
        return int(self["replicas_to_aggregate"]) if self["sync_replicas"] else 1

    @property
    def average_decay(self) -> float | None:
        block = self["optimizer"]
        return block["moving_average_decay"] if block and block["use_moving_average"] else None

    @property
    def checkpoint_scope(self) -> Literal["classifier", "backbone", "all"]:
        """What `fine_tune_checkpoint` is, and how much of it is loaded."""
        kind = self["fine_tune_checkpoint_type"].strip().lower()
        if kind == "classification" or not (kind or self["from_detection_checkpoint"]):
            return "classifier"
        return "all" if kind == "full" or self["load_all_detection_checkpoint_vars"] else "backbone"

    def frozen(self, names: list[str]) -> tuple[list[str], list[str]]:
        """The parameter names that the recipe freezes, and a note for each pattern that matches no name."""
        remarks = []
        matched: dict[str, set[str]] = {"update_trainable_variables": set(), "freeze_variables": set()}
        for field, found in matched.items():
            for pattern in filter(None, self[field]):
                if not (these := patterns.matching(pattern, names)):
                    remarks.append(
                        f"The pattern {pattern!r} of {field} matches no parameter. {patterns.hint(pattern, names)}"
                    )
                found.update(these)
        allowed = matched["update_trainable_variables"] if any(self["update_trainable_variables"]) else set(names)
        return [name for name in names if name not in allowed or name in matched["freeze_variables"]], remarks


@lru_cache(maxsize=8)
def recipe_of(text: str, source: str = "The recipe") -> Recipe:
    parsed = parse(text, source)
    if not parsed.is_train_config:
        raise Refused(
            f"{source} is an optimizer's settings, not a TrainConfig. Use --optimizer, or `wlab optimizer set`.",
            code="invalid_recipe",
        )
    return checked(parsed, text, source)


def checked(parsed: Parsed, text: str, source: str) -> Recipe:
    fields = parsed.fields
    optimizer = optimizer_choice.from_file(parsed, source, {}).group if "optimizer" in fields else None
    try:
        _check(fields)
        steps = augmentations.checked(fields["data_augmentation_options"])
    except Refused as error:
        raise Refused(f"{source}: {error}", code=error.code) from None
    return Recipe(text, fields, parsed.eval_averages, parsed.other_blocks, optimizer, steps)


def _check(fields: Fields) -> None:
    for name, (low, high) in _RANGES.items():
        if not low <= fields[name] <= high:
            if isinstance(high, int):
                limits = f"from {low:,} to {high:,}"
            elif low == 0:
                limits = "a finite number, 0 or more"
            else:
                limits = "a finite number"
            raise Refused(f"{name} must be {limits}, not {fields[name]}.", code="invalid_recipe")
    if fields["optimizer"] and not 0 <= (decay := fields["optimizer"]["moving_average_decay"]) <= 1:
        raise Refused(f"moving_average_decay must be from 0 to 1, not {decay}.", code="invalid_recipe")
    if (kind := fields["fine_tune_checkpoint_type"].strip().lower()) not in ("", *_CHECKPOINT_TYPES):
        raise Refused(
            f"There is no fine_tune_checkpoint_type {kind[:60]!r}. {suggest(kind, _CHECKPOINT_TYPES)}",
            code="invalid_recipe",
        )
    for name in ("freeze_variables", "update_trainable_variables"):
        if len(fields[name]) > MAX_PATTERNS:
            raise Refused(
                f"{name} has {len(fields[name]):,} patterns, and the limit is {MAX_PATTERNS}.", code="limit_exceeded"
            )
        for pattern in fields[name]:
            patterns.compiled(pattern)
