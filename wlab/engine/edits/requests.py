"""Edits as the user asks for them. `row` is each one's row in the table of operations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from wlab.operations import OPERATIONS, Operation


class Target(NamedTuple):
    layer: int | str
    neurons: Sequence[int] | None = None  # None: the whole layer, or those that `where` matches


@dataclass(frozen=True)
class WeightEdit:
    operation: str  # the name of a row in wlab.operations
    targets: Sequence[Target]  # a layer may come more than once; values follow this order
    where: str | None = None
    incoming: int | None = None
    incoming_layer: int | None = None  # the layer that `incoming` counts in, if not the reader's own inputs
    values: Sequence[float] = ()
    factor: float | None = None
    statistic: str = ""
    count: int = 0
    heads: Sequence[int] | None = None  # in place of neurons
    weakest: str | None = None  # likewise: a share of them, or their number
    shape: Sequence[int] = ()  # of the array that `values` came from, if they did

    @property
    def row(self) -> Operation:
        return OPERATIONS[self.operation]


@dataclass(frozen=True)
class Shrink:
    flops: float | None = None  # the share of the present size to reach
    params: float | None = None
    steps: int = 0
    round: int | None = None
    keep: Sequence[str] = ()
    max_drop: float | None = None
    uniform: bool = False
    cancel: bool = False

    @property
    def row(self) -> Operation:
        return OPERATIONS["end_shrink" if self.cancel else "shrink"]


@dataclass(frozen=True)
class SampleEdit:
    deny: bool
    ids: Sequence[int] = ()
    where: str | None = None
    typed: bool = False  # by a person, so digits are refused where they also name another class

    @property
    def row(self) -> Operation:
        return OPERATIONS["deny" if self.deny else "allow"]


@dataclass(frozen=True)
class SettingsEdit:
    name: str | None = None
    lr: float | None = None
    hold: bool = False  # keep `lr` whatever the schedule says
    lr_scale: float | None = None
    peak_lr: float | None = None  # --lr: replaces the model file's learning rate, and the schedule scales with it
    batch_size: int | None = None
    eval_every: int | None = None
    checkpoint_every: int | None = None
    steps_left: int | None = None  # -1 lifts the limit
    total_steps: int | None = None  # --steps
    tags: Mapping[int, float] = field(default_factory=dict)  # dynamic learning rates, by tag

    @property
    def row(self) -> Operation:
        return OPERATIONS["set"]


@dataclass(frozen=True)
class OptimizerEdit:
    name: str | None = None
    text: str | None = None  # the contents of an optimizer file, in place of a name
    settings: Mapping[str, str] = field(default_factory=dict)
    match: str | None = None

    @property
    def row(self) -> Operation:
        return OPERATIONS["set_optimizer"]


@dataclass(frozen=True)
class RecipeEdit:
    text: str
    global_clip: bool | None = None  # None leaves it as it is

    @property
    def row(self) -> Operation:
        return OPERATIONS["set_config"]


@dataclass(frozen=True)
class Restore:
    checkpoint: int
    exact: bool = False
    pause: bool = False
    step: int | None = None  # in place of the checkpoint
    back: int | None = None
    skip_to: tuple[int, int] | None = None  # an epoch and a position in it. The batches before that are left out

    @property
    def row(self) -> Operation:
        return OPERATIONS["restore"]


@dataclass(frozen=True)
class Relabel:
    sample: int
    label: str  # a class's number or name
    typed: bool = False

    @property
    def row(self) -> Operation:
        return OPERATIONS["relabel"]


class Fix(NamedTuple):
    source: str
    deny: bool
    label: str | None
    original_label: str | None  # that the dataset must still have, unless it has `label` by now
    id: int | None  # counts only without a source


@dataclass(frozen=True)
class Fixes:
    fixes: Sequence[Fix]

    @property
    def row(self) -> Operation:
        return OPERATIONS["fixes"]


@dataclass(frozen=True)
class Undo:
    confirmed: bool = False  # it may rewind any number of steps
    entry: int | None = None  # refuse unless this is the edit that would be undone
    last_round: bool = False  # of the shrink that is under way, in place of the last edit

    @property
    def row(self) -> Operation:
        return OPERATIONS["undo"]


@dataclass(frozen=True)
class SkipBatch:
    """Drop the next batch, or the scheduled evaluation if one is due. With `batches`, drop so many batches."""

    batches: int | None = None

    @property
    def row(self) -> Operation:
        return OPERATIONS["skip"]


Request = (
    WeightEdit
    | Shrink
    | SampleEdit
    | SettingsEdit
    | OptimizerEdit
    | RecipeEdit
    | Relabel
    | Fixes
    | Restore
    | Undo
    | SkipBatch
)


class Firing(NamedTuple):
    """Why a rule acts."""

    rule: int
    text: str  # of the rule
    step: int  # that its condition is about
    evidence: str
    samples: Sequence[int] = ()

    def to_dict(self) -> dict[str, Any]:
        return {
            "rule": self.rule,
            "text": self.text,
            "step": self.step,
            "evidence": self.evidence,
            "samples": list(self.samples),
        }


@dataclass(frozen=True)
class Edit:
    """A request, with the safeguards that every edit takes."""

    request: Request
    request_id: str = ""
    layout_version: int | None = None
    dry_run: bool = False
    user: str = ""  # who sent it, if a client did
    firing: Firing | None = None  # if a rule did

    def signed(self, message: str) -> str:
        """The edit's line in the event log."""
        if firing := self.firing:
            return f"Rule {firing.rule} ({firing.text}) fired. {firing.evidence} {message}"
        return signed_by(self.user, message)


def signed_by(user: str, message: str) -> str:
    return f"{message} (by {user})" if user else message
