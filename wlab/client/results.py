"""What the client returns. The field names are the keys of `--json`; None is what is not known or not measured."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

Row = TypeVar("Row")
_NONE: dict[str, float] = {}  # the default of a field that a later release has added


class Fault(NamedTuple):
    step: int
    message: str
    module: str | None
    samples: list[int]
    frames: str


class Hit(NamedTuple):
    watchpoint: int
    condition: str
    target: str
    step: int
    module: str
    tensor: str
    slot: int
    samples: list[int]
    message: str
    time: float
    rank: int | None = None


class Suspension(NamedTuple):
    step: int
    node: str | None
    message: str
    hits: list[Hit]


class OptimizerGroup(NamedTuple):
    optimizer: str
    origin: str
    parameters: list[str]
    size: int
    lr: float
    schedule: str | None
    tag: int | None
    settings: dict[str, Any]


class Config(NamedTuple):
    text: str
    fields: dict[str, Any]
    notes: list[str]


class Watchpoint(NamedTuple):
    id: int
    condition: str
    target: str
    module: str
    listener: int | None


class Output(NamedTuple):
    dtype: str
    shape: list[int]


class Node(NamedTuple):
    name: str
    type: str
    layer: int | None
    inputs: list[str]
    outputs: list[Output]
    parameters: list[str]


class Tensor(NamedTuple):
    name: str
    kind: str
    step: int
    slots: int
    dtype: str
    shape: list[int]
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    nan: int
    inf: int
    zeros: int
    histogram: list[int]
    values: list[float]
    notes: list[str]
    array: Any


class ShrinkProgress(NamedTuple):
    measure: str  # "flops" or "params"
    share: float  # of the size at its start, now
    target: float
    steps_done: int
    steps: int


class Status(NamedTuple):
    run: str
    state: str | None
    step: int | None
    epoch: int | None
    samples_seen: int | None
    steps_left: int | None
    samples_per_second: float | None
    lr: float | None
    lr_scale: float | None
    batch_size: int | None
    eval_every: int | None
    checkpoint_every: int | None
    metrics: dict[str, float]
    parameters: int | None
    train_samples: int | None
    eval_samples: int | None
    denied: int | None
    branch: int | None
    layout_version: int | None
    device: str | None
    exact: bool | None
    run_dir: str | None
    fault: Fault | None
    notes: list[str]
    run_id: str | None
    relabelled: int | None
    suspension: Suspension | None
    old_metrics: dict[str, float] = _NONE
    lr_held: bool | None = None
    trials_use_script_steps: bool | None = None
    health: dict[str, float] = _NONE
    tokens_seen: int | None = None
    paused_by_rule: int | None = None
    classes: int | None = None
    shrink: ShrinkProgress | None = None


class Layer(NamedTuple):
    id: int  # -1 for a norm or another parameter, which only `layers(all=True)` lists
    name: str
    type: str
    neurons: int | None
    inputs: int | None
    incoming: int | None
    shape: list[int]
    parameters: int | None
    norm: str | None
    dead: int | None
    frozen: int | None
    fixed: str | None
    heads: int | None
    frozen_heads: list[int]
    trainable: int | None = None
    flops: float | None = None
    measured_at: int | None = None
    grad_norm: float | None = None
    weight_norm: float | None = None
    update_ratio: float | None = None
    output_rms: float | None = None
    output_max: float | None = None


class LayerHistory(NamedTuple):
    statistic: str
    names: list[str]
    steps: list[int]
    values: list[list[float | None]]  # for each name, a value for each step


class Neuron(NamedTuple):
    id: int
    age: int | None
    trigger_rate: float | None
    eval_trigger_rate: float | None
    dead: bool | None
    frozen: bool | None
    lr: float | None
    weight_norm: float | None
    weight_difference: float | None
    bias_difference: float | None
    frozen_weights: bool | None
    frozen_bias: bool | None
    frozen_inputs: int | None
    importance: float | None = None


class SampleRecord(NamedTuple):
    id: int
    label: int | None
    prediction: int | None
    loss: float | None
    margin: float | None
    encounters: int | None
    denied: bool | None
    source: str | None = None


class Page(list[Row]):
    """Rows of a table, and what they are part of."""

    total: int
    matched: int
    layout_version: int | None
    notes: list[str]


class Text(NamedTuple):
    id: int | None
    step: int | None
    loss: float | None
    text: str
    pieces: list[str]  # each token's part of the text
    losses: list[float | None]
    tokens: list[int]


class Texts(list[Text]):
    notes: list[str]


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float
    label: int | None
    name: str | None
    score: float | None  # None for a true box


class EpochLoss(NamedTuple):
    encounter: int
    loss: float


class Sample(NamedTuple):
    record: SampleRecord
    png: bytes
    input: str
    target: str
    label_name: str | None
    prediction_name: str | None
    original_label: int | None
    text: Text | None = None
    notes: Sequence[str] = ()
    boxes: Sequence[Box] = ()
    mask: bytes = b""
    predicted_mask: bytes = b""
    losses: Sequence[EpochLoss] = ()


class Weights(NamedTuple):
    layer: int
    name: str
    neurons: list[int]
    shape: list[int]
    weights: list[list[float]]  # a flattened row for each neuron
    biases: list[float]


class Checkpoint(NamedTuple):
    id: int
    step: int
    branch: int
    kind: str
    time: float
    size: int
    metrics: dict[str, float]
    entry: int
    old_metrics: dict[str, float] = _NONE


class Branch(NamedTuple):
    id: int
    parent: int | None
    start: int
    entry: int
    step: int
    metrics: dict[str, float]
    old_metrics: dict[str, float] = _NONE


class JournalEntry(NamedTuple):
    id: int
    branch: int
    step: int
    kind: str
    time: float
    message: str
    metrics: dict[str, float]
    in_force: bool
    old_metrics: dict[str, float] = _NONE
    outdates_metrics: bool = False


class History(NamedTuple):
    branch: int
    branches: list[Branch]
    checkpoints: list[Checkpoint]
    edits: list[JournalEntry]
    disk_bytes: int | None = None
    recent_steps: Sequence[int] = ()


class Suspect(NamedTuple):
    id: int
    label: int
    score: float
    likely_label: int
    label_name: str | None
    likely_name: str | None
    probability: float | None = None  # that the label is wrong
    confidence: float | None = None  # that the likely label is the right one
    source: str | None = None


class ClassCount(NamedTuple):
    label: int
    name: str | None
    samples: int
    suspects: int
    likely: int  # suspects of other classes that seem to be of this one
    allowed: int | None = None  # the samples that are not denied


class Suspects(list[Suspect]):
    noise: float
    judged: int
    handled: int
    classes: list[ClassCount]
    notes: list[str]


class Duplicate(NamedTuple):
    group: int
    origin: str
    id: int
    label: int | None
    source: str
    conflicting: bool  # the group's targets differ
    shared: bool  # the group has training and evaluation samples


class Duplicates(list[Duplicate]):
    notes: list[str]


class Fix(NamedTuple):
    source: str
    deny: bool
    label: str | None
    original_label: str | None
    id: int | None


class Finding(NamedTuple):
    kind: str
    layer: int | None
    evidence: str
    advice: str
    command: str  # empty if the fix is in your code
    file: str | None = None
    line: int | None = None
    step: int | None = None
    samples: Sequence[int] = ()


class Findings(list[Finding]):
    notes: list[str]


class Rule(NamedTuple):
    id: int
    text: str
    firings: int
    gave_up: str | None


class Firing(NamedTuple):
    entry: int
    rule: int
    text: str
    step: int
    branch: int
    time: float
    evidence: str
    action: str
    samples: list[int]


class Waited(NamedTuple):
    kind: str
    step: int | None
    message: str
    event: int | None  # its id in the log, if it is there


class Replay(NamedTuple):
    same: bool
    message: str
    steps: int
    edits: int
    checkpoints: int
    first_difference: int | None
    distance: float | None
    warnings: list[str]


class Event(NamedTuple):
    id: int
    time: float
    step: int | None
    branch: int | None
    kind: str
    message: str
    checkpoint: int | None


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


class Export(NamedTuple):
    run: str
    step: int
    path: str
    format: str
    size: int  # bytes
    notes: list[str]


class Reply(NamedTuple):
    run: str
    step: int | None
    message: str
    changed: bool
    dry_run: bool
    notes: list[str]
    layers: list[LayerChange]
    samples: list[int]
    checkpoint: int | None
    layout_version: int | None
    values: dict[str, float]
    tensors: list[TensorChange]


class Arm(NamedTuple):
    steps: int
    metrics: dict[str, float]
    parameters: int
    flops: float
    step_seconds: float | None
    fault: str | None


class Trial(NamedTuple):
    message: str
    steps: int
    kept: bool
    edit: Reply
    baseline: Arm
    edited: Arm
    notes: list[str]
    script_steps: int = 0
    same_inputs: bool | None = None
