"""What can be asked of a run, as plain data. Both services build these, and the training thread carries them out."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from wlab.engine.training.state import State

Operation = Literal[
    "freeze",
    "unfreeze",
    "freeze_bias",
    "freeze_incoming",
    "rate",
    "zero",
    "reinit",
    "override_weights",
    "override_biases",
    "sort",
    "prune",
    "grow",
]


class Target(NamedTuple):
    layer: int | str
    neurons: Sequence[int] | None = None  # None: the whole layer, or those that `where` matches


@dataclass(frozen=True)
class WeightEdit:
    operation: Operation
    targets: Sequence[Target]  # a layer may come more than once; values follow this order
    where: str | None = None
    incoming: int | None = None
    incoming_layer: int | None = None  # the layer that `incoming` counts in, if not the reader's own inputs
    values: Sequence[float] = ()
    factor: float | None = None
    statistic: str = ""
    count: int = 0
    heads: Sequence[int] | None = None  # in place of neurons


@dataclass(frozen=True)
class SampleEdit:
    deny: bool
    ids: Sequence[int] = ()
    where: str | None = None


@dataclass(frozen=True)
class SettingsEdit:
    name: str | None = None
    lr: float | None = None
    lr_scale: float | None = None
    peak_lr: float | None = None  # --lr: in place of the file's rate, wherever the schedule stands
    batch_size: int | None = None
    eval_every: int | None = None
    checkpoint_every: int | None = None
    steps_left: int | None = None  # -1 lifts the limit
    total_steps: int | None = None  # --steps
    tags: Mapping[int, float] = field(default_factory=dict)  # dynamic rates


@dataclass(frozen=True)
class OptimizerEdit:
    name: str | None = None
    text: str | None = None  # a file's, in place of a name
    settings: Mapping[str, str] = field(default_factory=dict)
    match: str | None = None


@dataclass(frozen=True)
class RecipeEdit:
    text: str
    global_clip: bool | None = None  # None: as it is


@dataclass(frozen=True)
class Restore:
    checkpoint: int
    exact: bool = False
    pause: bool = False


@dataclass(frozen=True)
class Relabel:
    sample: int
    label: str  # a class's number or name


@dataclass(frozen=True)
class Undo:
    confirmed: bool = False  # it may rewind any number of steps
    entry: int | None = None  # refuse unless this is the edit that would be undone


@dataclass(frozen=True)
class SkipBatch:
    """Drop the next batch, or the scheduled evaluation if one is due."""


@dataclass(frozen=True)
class Edit:
    change: WeightEdit | SampleEdit | SettingsEdit | OptimizerEdit | RecipeEdit | Relabel | Restore | Undo | SkipBatch
    request_id: str = ""
    layout_version: int | None = None
    dry_run: bool = False


@dataclass(frozen=True)
class Control:
    action: Literal["pause", "resume", "skip", "step", "evaluate", "checkpoint", "stop", "node"]
    steps: int = 0
    node: str = ""  # for "node": the module to stop after; empty is the next
    strict: bool = True  # refuse a node that there is not, rather than run on


@dataclass(frozen=True)
class Watch:
    """Add a watchpoint, if there is a condition. Otherwise remove some, or with None all."""

    condition: str | None = None
    target: str = ""
    module: str = ""
    layer: str | None = None
    remove: Sequence[int] | None = None


@dataclass(frozen=True)
class Together:
    """Several edits at one boundary, none of which is applied if one is refused; then a pause or a resume."""

    edits: Sequence[Edit]
    then: Control | None = None


@dataclass(frozen=True)
class Read:
    """Looks at the state between two steps. The result must share nothing that training writes to."""

    function: Callable[[State], Any]
    runs_model: bool = False  # inside a suspended step it is then shown the model as the step found it


@dataclass(frozen=True)
class Try:
    edit: Edit
    steps: int
    keep: bool = False
    # Shared with the asking thread: its wish to go back, and the steps done so far in both arms.
    cancelled: threading.Event = field(default_factory=threading.Event)
    done: list[int] = field(default_factory=lambda: [0])


Command = Edit | Control | Together | Read | Try | Watch


class LayerChange(NamedTuple):
    layer: int
    name: str
    neurons: list[int]
    neurons_before: int
    neurons_after: int
    inputs_before: int
    inputs_after: int


class TensorChange(NamedTuple):
    name: str
    shape_before: list[int]
    shape_after: list[int]


@dataclass
class Reply:
    message: str = ""
    changed: bool = True
    notes: list[str] = field(default_factory=list)
    layers: list[LayerChange] = field(default_factory=list)
    samples: list[int] = field(default_factory=list)
    values: dict[str, float] = field(default_factory=dict)
    checkpoint: int | None = None
    dry_run: bool = False
    run: str = ""
    step: int = 0
    layout_version: int = 0
    tensors: list[TensorChange] = field(default_factory=list)
    dry_run_message: str = ""  # `message` as what the edit would do

    def describe(self, done: str, verb: str, what: str) -> "Reply":
        """Word the reply both ways, as in "Froze neuron 3." and "Would freeze neuron 3."."""
        self.message, self.dry_run_message = f"{done} {what}", f"Would {verb} {what}"
        return self

    def as_dry_run(self) -> "Reply":
        self.dry_run, self.message = True, self.dry_run_message or self.message
        return self

    def to_dict(self) -> dict[str, Any]:
        """As the journal stores it."""
        layers = [
            [c.layer, c.name, c.neurons, c.neurons_before, c.neurons_after, c.inputs_before, c.inputs_after]
            for c in self.layers
        ]
        return {
            "message": self.message,
            "changed": self.changed,
            "notes": self.notes,
            "layers": layers,
            "samples": self.samples,
            "values": self.values,
            "checkpoint": self.checkpoint,
            "dry_run": self.dry_run,
            "run": self.run,
            "step": self.step,
            "layout_version": self.layout_version,
            "tensors": [[c.name, c.shape_before, c.shape_after] for c in self.tensors],
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Reply":
        return cls(
            message=stored["message"],
            changed=stored["changed"],
            notes=stored["notes"],
            layers=[LayerChange(*layer) for layer in stored["layers"]],
            samples=stored["samples"],
            values=stored["values"],
            checkpoint=stored["checkpoint"],
            dry_run=stored["dry_run"],
            run=stored["run"],
            step=stored["step"],
            layout_version=stored["layout_version"],
            tensors=[TensorChange(*tensor) for tensor in stored["tensors"]],
        )
