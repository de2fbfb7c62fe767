from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Fault(_message.Message):
    __slots__ = ("step", "message", "module", "samples", "frames")
    STEP_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    MODULE_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    step: int
    message: str
    module: str
    samples: _containers.RepeatedScalarFieldContainer[int]
    frames: str
    def __init__(self, step: _Optional[int] = ..., message: _Optional[str] = ..., module: _Optional[str] = ..., samples: _Optional[_Iterable[int]] = ..., frames: _Optional[str] = ...) -> None: ...

class Hit(_message.Message):
    __slots__ = ("watchpoint", "condition", "target", "step", "module", "tensor", "slot", "samples", "message", "time", "rank")
    WATCHPOINT_FIELD_NUMBER: _ClassVar[int]
    CONDITION_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    MODULE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    watchpoint: int
    condition: str
    target: str
    step: int
    module: str
    tensor: str
    slot: int
    samples: _containers.RepeatedScalarFieldContainer[int]
    message: str
    time: float
    rank: int
    def __init__(self, watchpoint: _Optional[int] = ..., condition: _Optional[str] = ..., target: _Optional[str] = ..., step: _Optional[int] = ..., module: _Optional[str] = ..., tensor: _Optional[str] = ..., slot: _Optional[int] = ..., samples: _Optional[_Iterable[int]] = ..., message: _Optional[str] = ..., time: _Optional[float] = ..., rank: _Optional[int] = ...) -> None: ...

class Suspension(_message.Message):
    __slots__ = ("step", "node", "message", "hits")
    STEP_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    HITS_FIELD_NUMBER: _ClassVar[int]
    step: int
    node: str
    message: str
    hits: _containers.RepeatedCompositeFieldContainer[Hit]
    def __init__(self, step: _Optional[int] = ..., node: _Optional[str] = ..., message: _Optional[str] = ..., hits: _Optional[_Iterable[_Union[Hit, _Mapping]]] = ...) -> None: ...

class ShrinkProgress(_message.Message):
    __slots__ = ("measure", "share", "target", "steps_done", "steps")
    MEASURE_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    STEPS_DONE_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    measure: str
    share: float
    target: float
    steps_done: int
    steps: int
    def __init__(self, measure: _Optional[str] = ..., share: _Optional[float] = ..., target: _Optional[float] = ..., steps_done: _Optional[int] = ..., steps: _Optional[int] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("refusal", "code", "run", "state", "step", "epoch", "samples_seen", "steps_left", "samples_per_second", "lr", "lr_scale", "batch_size", "eval_every", "checkpoint_every", "metrics", "parameters", "train_samples", "eval_samples", "denied", "branch", "layout_version", "device", "exact", "run_dir", "fault", "notes", "run_id", "relabelled", "suspension", "note_codes", "old_metrics", "lr_held", "trials_use_script_steps", "health", "tokens_seen", "classes", "shrink", "paused_by_rule")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class OldMetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class HealthEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_SEEN_FIELD_NUMBER: _ClassVar[int]
    STEPS_LEFT_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    LR_SCALE_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    EVAL_EVERY_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_EVERY_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    TRAIN_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    EVAL_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    DENIED_FIELD_NUMBER: _ClassVar[int]
    BRANCH_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    RUN_DIR_FIELD_NUMBER: _ClassVar[int]
    FAULT_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    RELABELLED_FIELD_NUMBER: _ClassVar[int]
    SUSPENSION_FIELD_NUMBER: _ClassVar[int]
    NOTE_CODES_FIELD_NUMBER: _ClassVar[int]
    OLD_METRICS_FIELD_NUMBER: _ClassVar[int]
    LR_HELD_FIELD_NUMBER: _ClassVar[int]
    TRIALS_USE_SCRIPT_STEPS_FIELD_NUMBER: _ClassVar[int]
    HEALTH_FIELD_NUMBER: _ClassVar[int]
    TOKENS_SEEN_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    SHRINK_FIELD_NUMBER: _ClassVar[int]
    PAUSED_BY_RULE_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    code: str
    run: str
    state: str
    step: int
    epoch: int
    samples_seen: int
    steps_left: int
    samples_per_second: float
    lr: float
    lr_scale: float
    batch_size: int
    eval_every: int
    checkpoint_every: int
    metrics: _containers.ScalarMap[str, float]
    parameters: int
    train_samples: int
    eval_samples: int
    denied: int
    branch: int
    layout_version: int
    device: str
    exact: bool
    run_dir: str
    fault: Fault
    notes: _containers.RepeatedScalarFieldContainer[str]
    run_id: str
    relabelled: int
    suspension: Suspension
    note_codes: _containers.RepeatedScalarFieldContainer[str]
    old_metrics: _containers.ScalarMap[str, float]
    lr_held: bool
    trials_use_script_steps: bool
    health: _containers.ScalarMap[str, float]
    tokens_seen: int
    classes: int
    shrink: ShrinkProgress
    paused_by_rule: int
    def __init__(self, refusal: _Optional[str] = ..., code: _Optional[str] = ..., run: _Optional[str] = ..., state: _Optional[str] = ..., step: _Optional[int] = ..., epoch: _Optional[int] = ..., samples_seen: _Optional[int] = ..., steps_left: _Optional[int] = ..., samples_per_second: _Optional[float] = ..., lr: _Optional[float] = ..., lr_scale: _Optional[float] = ..., batch_size: _Optional[int] = ..., eval_every: _Optional[int] = ..., checkpoint_every: _Optional[int] = ..., metrics: _Optional[_Mapping[str, float]] = ..., parameters: _Optional[int] = ..., train_samples: _Optional[int] = ..., eval_samples: _Optional[int] = ..., denied: _Optional[int] = ..., branch: _Optional[int] = ..., layout_version: _Optional[int] = ..., device: _Optional[str] = ..., exact: bool = ..., run_dir: _Optional[str] = ..., fault: _Optional[_Union[Fault, _Mapping]] = ..., notes: _Optional[_Iterable[str]] = ..., run_id: _Optional[str] = ..., relabelled: _Optional[int] = ..., suspension: _Optional[_Union[Suspension, _Mapping]] = ..., note_codes: _Optional[_Iterable[str]] = ..., old_metrics: _Optional[_Mapping[str, float]] = ..., lr_held: bool = ..., trials_use_script_steps: bool = ..., health: _Optional[_Mapping[str, float]] = ..., tokens_seen: _Optional[int] = ..., classes: _Optional[int] = ..., shrink: _Optional[_Union[ShrinkProgress, _Mapping]] = ..., paused_by_rule: _Optional[int] = ...) -> None: ...

class LayersRequest(_message.Message):
    __slots__ = ("all", "only")
    ALL_FIELD_NUMBER: _ClassVar[int]
    ONLY_FIELD_NUMBER: _ClassVar[int]
    all: bool
    only: str
    def __init__(self, all: bool = ..., only: _Optional[str] = ...) -> None: ...

class Layer(_message.Message):
    __slots__ = ("id", "name", "type", "neurons", "inputs", "incoming", "shape", "parameters", "norm", "dead", "frozen", "fixed", "heads", "frozen_heads", "is_other", "trainable", "flops", "measured_at", "grad_norm", "weight_norm", "update_ratio", "output_rms", "output_max")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    NEURONS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    INCOMING_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    NORM_FIELD_NUMBER: _ClassVar[int]
    DEAD_FIELD_NUMBER: _ClassVar[int]
    FROZEN_FIELD_NUMBER: _ClassVar[int]
    FIXED_FIELD_NUMBER: _ClassVar[int]
    HEADS_FIELD_NUMBER: _ClassVar[int]
    FROZEN_HEADS_FIELD_NUMBER: _ClassVar[int]
    IS_OTHER_FIELD_NUMBER: _ClassVar[int]
    TRAINABLE_FIELD_NUMBER: _ClassVar[int]
    FLOPS_FIELD_NUMBER: _ClassVar[int]
    MEASURED_AT_FIELD_NUMBER: _ClassVar[int]
    GRAD_NORM_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_NORM_FIELD_NUMBER: _ClassVar[int]
    UPDATE_RATIO_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_RMS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_MAX_FIELD_NUMBER: _ClassVar[int]
    id: int
    name: str
    type: str
    neurons: int
    inputs: int
    incoming: int
    shape: _containers.RepeatedScalarFieldContainer[int]
    parameters: int
    norm: str
    dead: int
    frozen: int
    fixed: str
    heads: int
    frozen_heads: _containers.RepeatedScalarFieldContainer[int]
    is_other: bool
    trainable: int
    flops: float
    measured_at: int
    grad_norm: float
    weight_norm: float
    update_ratio: float
    output_rms: float
    output_max: float
    def __init__(self, id: _Optional[int] = ..., name: _Optional[str] = ..., type: _Optional[str] = ..., neurons: _Optional[int] = ..., inputs: _Optional[int] = ..., incoming: _Optional[int] = ..., shape: _Optional[_Iterable[int]] = ..., parameters: _Optional[int] = ..., norm: _Optional[str] = ..., dead: _Optional[int] = ..., frozen: _Optional[int] = ..., fixed: _Optional[str] = ..., heads: _Optional[int] = ..., frozen_heads: _Optional[_Iterable[int]] = ..., is_other: bool = ..., trainable: _Optional[int] = ..., flops: _Optional[float] = ..., measured_at: _Optional[int] = ..., grad_norm: _Optional[float] = ..., weight_norm: _Optional[float] = ..., update_ratio: _Optional[float] = ..., output_rms: _Optional[float] = ..., output_max: _Optional[float] = ...) -> None: ...

class Layers(_message.Message):
    __slots__ = ("refusal", "code", "layers")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    code: str
    layers: _containers.RepeatedCompositeFieldContainer[Layer]
    def __init__(self, refusal: _Optional[str] = ..., code: _Optional[str] = ..., layers: _Optional[_Iterable[_Union[Layer, _Mapping]]] = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("where", "sort", "descending", "offset", "limit", "find", "typed")
    WHERE_FIELD_NUMBER: _ClassVar[int]
    SORT_FIELD_NUMBER: _ClassVar[int]
    DESCENDING_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    FIND_FIELD_NUMBER: _ClassVar[int]
    TYPED_FIELD_NUMBER: _ClassVar[int]
    where: str
    sort: str
    descending: bool
    offset: int
    limit: int
    find: int
    typed: bool
    def __init__(self, where: _Optional[str] = ..., sort: _Optional[str] = ..., descending: bool = ..., offset: _Optional[int] = ..., limit: _Optional[int] = ..., find: _Optional[int] = ..., typed: bool = ...) -> None: ...

class NeuronsRequest(_message.Message):
    __slots__ = ("layer", "query")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    QUERY_FIELD_NUMBER: _ClassVar[int]
    layer: str
    query: Query
    def __init__(self, layer: _Optional[str] = ..., query: _Optional[_Union[Query, _Mapping]] = ...) -> None: ...

class SamplesRequest(_message.Message):
    __slots__ = ("origin", "query", "only", "step")
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    QUERY_FIELD_NUMBER: _ClassVar[int]
    ONLY_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    origin: str
    query: Query
    only: Ids
    step: int
    def __init__(self, origin: _Optional[str] = ..., query: _Optional[_Union[Query, _Mapping]] = ..., only: _Optional[_Union[Ids, _Mapping]] = ..., step: _Optional[int] = ...) -> None: ...

class Column(_message.Message):
    __slots__ = ("name", "values")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    name: str
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, name: _Optional[str] = ..., values: _Optional[_Iterable[float]] = ...) -> None: ...

class Table(_message.Message):
    __slots__ = ("refusal", "code", "columns", "total", "matched", "layout_version", "notes", "found", "sources")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    MATCHED_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_VERSION_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    FOUND_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    code: str
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    total: int
    matched: int
    layout_version: int
    notes: _containers.RepeatedScalarFieldContainer[str]
    found: int
    sources: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, refusal: _Optional[str] = ..., code: _Optional[str] = ..., columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., total: _Optional[int] = ..., matched: _Optional[int] = ..., layout_version: _Optional[int] = ..., notes: _Optional[_Iterable[str]] = ..., found: _Optional[int] = ..., sources: _Optional[_Iterable[str]] = ...) -> None: ...

class Ids(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class WeightsRequest(_message.Message):
    __slots__ = ("layer", "neurons", "gradients")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    NEURONS_FIELD_NUMBER: _ClassVar[int]
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    layer: str
    neurons: Ids
    gradients: bool
    def __init__(self, layer: _Optional[str] = ..., neurons: _Optional[_Union[Ids, _Mapping]] = ..., gradients: bool = ...) -> None: ...

class Weights(_message.Message):
    __slots__ = ("refusal", "code", "layer", "name", "neurons", "shape", "values", "biases")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NEURONS_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    BIASES_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    code: str
    layer: int
    name: str
    neurons: _containers.RepeatedScalarFieldContainer[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    biases: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, refusal: _Optional[str] = ..., code: _Optional[str] = ..., layer: _Optional[int] = ..., name: _Optional[str] = ..., neurons: _Optional[_Iterable[int]] = ..., shape: _Optional[_Iterable[int]] = ..., values: _Optional[_Iterable[float]] = ..., biases: _Optional[_Iterable[float]] = ...) -> None: ...

class LayerHistoryRequest(_message.Message):
    __slots__ = ("statistic", "start", "end", "columns")
    STATISTIC_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    statistic: str
    start: int
    end: int
    columns: int
    def __init__(self, statistic: _Optional[str] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., columns: _Optional[int] = ...) -> None: ...

class LayerHistory(_message.Message):
    __slots__ = ("refusal", "code", "statistic", "names", "steps", "values")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    STATISTIC_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    code: str
    statistic: str
    names: _containers.RepeatedScalarFieldContainer[str]
    steps: _containers.RepeatedScalarFieldContainer[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, refusal: _Optional[str] = ..., code: _Optional[str] = ..., statistic: _Optional[str] = ..., names: _Optional[_Iterable[str]] = ..., steps: _Optional[_Iterable[int]] = ..., values: _Optional[_Iterable[float]] = ...) -> None: ...

class TextsRequest(_message.Message):
    __slots__ = ("origin", "limit", "step")
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    origin: str
    limit: int
    step: int
    def __init__(self, origin: _Optional[str] = ..., limit: _Optional[int] = ..., step: _Optional[int] = ...) -> None: ...

class Text(_message.Message):
    __slots__ = ("id", "step", "loss", "pieces", "losses", "tokens")
    ID_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    LOSSES_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    id: int
    step: int
    loss: float
    pieces: _containers.RepeatedScalarFieldContainer[str]
    losses: _containers.RepeatedScalarFieldContainer[float]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, id: _Optional[int] = ..., step: _Optional[int] = ..., loss: _Optional[float] = ..., pieces: _Optional[_Iterable[str]] = ..., losses: _Optional[_Iterable[float]] = ..., tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class Texts(_message.Message):
    __slots__ = ("refusal", "code", "texts", "notes")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    code: str
    texts: _containers.RepeatedCompositeFieldContainer[Text]
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, refusal: _Optional[str] = ..., code: _Optional[str] = ..., texts: _Optional[_Iterable[_Union[Text, _Mapping]]] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...

class SampleRequest(_message.Message):
    __slots__ = ("origin", "id")
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    origin: str
    id: int
    def __init__(self, origin: _Optional[str] = ..., id: _Optional[int] = ...) -> None: ...

class Sample(_message.Message):
    __slots__ = ("refusal", "code", "record", "png", "input", "target", "label_name", "prediction_name", "original_label", "text", "notes", "boxes", "mask", "predicted_mask", "losses")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    PNG_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    LABEL_NAME_FIELD_NUMBER: _ClassVar[int]
    PREDICTION_NAME_FIELD_NUMBER: _ClassVar[int]
    ORIGINAL_LABEL_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    BOXES_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    PREDICTED_MASK_FIELD_NUMBER: _ClassVar[int]
    LOSSES_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    code: str
    record: Table
    png: bytes
    input: str
    target: str
    label_name: str
    prediction_name: str
    original_label: int
    text: Text
    notes: _containers.RepeatedScalarFieldContainer[str]
    boxes: _containers.RepeatedCompositeFieldContainer[Box]
    mask: bytes
    predicted_mask: bytes
    losses: _containers.RepeatedCompositeFieldContainer[EpochLoss]
    def __init__(self, refusal: _Optional[str] = ..., code: _Optional[str] = ..., record: _Optional[_Union[Table, _Mapping]] = ..., png: _Optional[bytes] = ..., input: _Optional[str] = ..., target: _Optional[str] = ..., label_name: _Optional[str] = ..., prediction_name: _Optional[str] = ..., original_label: _Optional[int] = ..., text: _Optional[_Union[Text, _Mapping]] = ..., notes: _Optional[_Iterable[str]] = ..., boxes: _Optional[_Iterable[_Union[Box, _Mapping]]] = ..., mask: _Optional[bytes] = ..., predicted_mask: _Optional[bytes] = ..., losses: _Optional[_Iterable[_Union[EpochLoss, _Mapping]]] = ...) -> None: ...

class Box(_message.Message):
    __slots__ = ("left", "top", "right", "bottom", "label", "name", "score")
    LEFT_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    RIGHT_FIELD_NUMBER: _ClassVar[int]
    BOTTOM_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    left: float
    top: float
    right: float
    bottom: float
    label: int
    name: str
    score: float
    def __init__(self, left: _Optional[float] = ..., top: _Optional[float] = ..., right: _Optional[float] = ..., bottom: _Optional[float] = ..., label: _Optional[int] = ..., name: _Optional[str] = ..., score: _Optional[float] = ...) -> None: ...

class EpochLoss(_message.Message):
    __slots__ = ("encounter", "loss")
    ENCOUNTER_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    encounter: int
    loss: float
    def __init__(self, encounter: _Optional[int] = ..., loss: _Optional[float] = ...) -> None: ...

class ConfusionRequest(_message.Message):
    __slots__ = ("origin",)
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    origin: str
    def __init__(self, origin: _Optional[str] = ...) -> None: ...

class Confusion(_message.Message):
    __slots__ = ("refusal", "code", "labels", "predictions", "counts", "class_names")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    PREDICTIONS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    CLASS_NAMES_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    code: str
    labels: _containers.RepeatedScalarFieldContainer[int]
    predictions: _containers.RepeatedScalarFieldContainer[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    class_names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, refusal: _Optional[str] = ..., code: _Optional[str] = ..., labels: _Optional[_Iterable[int]] = ..., predictions: _Optional[_Iterable[int]] = ..., counts: _Optional[_Iterable[int]] = ..., class_names: _Optional[_Iterable[str]] = ...) -> None: ...

class CheckpointsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Checkpoint(_message.Message):
    __slots__ = ("id", "step", "branch", "kind", "time", "size", "metrics", "entry", "old_metrics")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class OldMetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    BRANCH_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    OLD_METRICS_FIELD_NUMBER: _ClassVar[int]
    id: int
    step: int
    branch: int
    kind: str
    time: float
    size: int
    metrics: _containers.ScalarMap[str, float]
    entry: int
    old_metrics: _containers.ScalarMap[str, float]
    def __init__(self, id: _Optional[int] = ..., step: _Optional[int] = ..., branch: _Optional[int] = ..., kind: _Optional[str] = ..., time: _Optional[float] = ..., size: _Optional[int] = ..., metrics: _Optional[_Mapping[str, float]] = ..., entry: _Optional[int] = ..., old_metrics: _Optional[_Mapping[str, float]] = ...) -> None: ...

class Checkpoints(_message.Message):
    __slots__ = ("refusal", "code", "checkpoints")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    code: str
    checkpoints: _containers.RepeatedCompositeFieldContainer[Checkpoint]
    def __init__(self, refusal: _Optional[str] = ..., code: _Optional[str] = ..., checkpoints: _Optional[_Iterable[_Union[Checkpoint, _Mapping]]] = ...) -> None: ...

class CleanRequest(_message.Message):
    __slots__ = ("budget", "dry_run")
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    budget: int
    dry_run: bool
    def __init__(self, budget: _Optional[int] = ..., dry_run: bool = ...) -> None: ...

class HistoryRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Branch(_message.Message):
    __slots__ = ("id", "parent", "start", "entry", "step", "metrics", "old_metrics")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class OldMetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    OLD_METRICS_FIELD_NUMBER: _ClassVar[int]
    id: int
    parent: int
    start: int
    entry: int
    step: int
    metrics: _containers.ScalarMap[str, float]
    old_metrics: _containers.ScalarMap[str, float]
    def __init__(self, id: _Optional[int] = ..., parent: _Optional[int] = ..., start: _Optional[int] = ..., entry: _Optional[int] = ..., step: _Optional[int] = ..., metrics: _Optional[_Mapping[str, float]] = ..., old_metrics: _Optional[_Mapping[str, float]] = ...) -> None: ...

class JournalEntry(_message.Message):
    __slots__ = ("id", "branch", "step", "kind", "time", "message", "metrics", "in_force", "old_metrics", "outdates_metrics")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class OldMetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    BRANCH_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    IN_FORCE_FIELD_NUMBER: _ClassVar[int]
    OLD_METRICS_FIELD_NUMBER: _ClassVar[int]
    OUTDATES_METRICS_FIELD_NUMBER: _ClassVar[int]
    id: int
    branch: int
    step: int
    kind: str
    time: float
    message: str
    metrics: _containers.ScalarMap[str, float]
    in_force: bool
    old_metrics: _containers.ScalarMap[str, float]
    outdates_metrics: bool
    def __init__(self, id: _Optional[int] = ..., branch: _Optional[int] = ..., step: _Optional[int] = ..., kind: _Optional[str] = ..., time: _Optional[float] = ..., message: _Optional[str] = ..., metrics: _Optional[_Mapping[str, float]] = ..., in_force: bool = ..., old_metrics: _Optional[_Mapping[str, float]] = ..., outdates_metrics: bool = ...) -> None: ...

class History(_message.Message):
    __slots__ = ("refusal", "code", "branch", "branches", "checkpoints", "edits", "disk_bytes", "recent_steps")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    BRANCH_FIELD_NUMBER: _ClassVar[int]
    BRANCHES_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    EDITS_FIELD_NUMBER: _ClassVar[int]
    DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    RECENT_STEPS_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    code: str
    branch: int
    branches: _containers.RepeatedCompositeFieldContainer[Branch]
    checkpoints: _containers.RepeatedCompositeFieldContainer[Checkpoint]
    edits: _containers.RepeatedCompositeFieldContainer[JournalEntry]
    disk_bytes: int
    recent_steps: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, refusal: _Optional[str] = ..., code: _Optional[str] = ..., branch: _Optional[int] = ..., branches: _Optional[_Iterable[_Union[Branch, _Mapping]]] = ..., checkpoints: _Optional[_Iterable[_Union[Checkpoint, _Mapping]]] = ..., edits: _Optional[_Iterable[_Union[JournalEntry, _Mapping]]] = ..., disk_bytes: _Optional[int] = ..., recent_steps: _Optional[_Iterable[int]] = ...) -> None: ...

class SuspectsRequest(_message.Message):
    __slots__ = ("top", "origin")
    TOP_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    top: int
    origin: str
    def __init__(self, top: _Optional[int] = ..., origin: _Optional[str] = ...) -> None: ...

class Suspects(_message.Message):
    __slots__ = ("refusal", "code", "ids", "labels", "likely_labels", "scores", "noise", "judged", "handled", "class_sizes", "class_names", "notes", "probabilities", "confidences", "sources", "allowed_sizes")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    LIKELY_LABELS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    NOISE_FIELD_NUMBER: _ClassVar[int]
    JUDGED_FIELD_NUMBER: _ClassVar[int]
    HANDLED_FIELD_NUMBER: _ClassVar[int]
    CLASS_SIZES_FIELD_NUMBER: _ClassVar[int]
    CLASS_NAMES_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    CONFIDENCES_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_SIZES_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    code: str
    ids: _containers.RepeatedScalarFieldContainer[int]
    labels: _containers.RepeatedScalarFieldContainer[int]
    likely_labels: _containers.RepeatedScalarFieldContainer[int]
    scores: _containers.RepeatedScalarFieldContainer[float]
    noise: float
    judged: int
    handled: int
    class_sizes: _containers.RepeatedScalarFieldContainer[int]
    class_names: _containers.RepeatedScalarFieldContainer[str]
    notes: _containers.RepeatedScalarFieldContainer[str]
    probabilities: _containers.RepeatedScalarFieldContainer[float]
    confidences: _containers.RepeatedScalarFieldContainer[float]
    sources: _containers.RepeatedScalarFieldContainer[str]
    allowed_sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, refusal: _Optional[str] = ..., code: _Optional[str] = ..., ids: _Optional[_Iterable[int]] = ..., labels: _Optional[_Iterable[int]] = ..., likely_labels: _Optional[_Iterable[int]] = ..., scores: _Optional[_Iterable[float]] = ..., noise: _Optional[float] = ..., judged: _Optional[int] = ..., handled: _Optional[int] = ..., class_sizes: _Optional[_Iterable[int]] = ..., class_names: _Optional[_Iterable[str]] = ..., notes: _Optional[_Iterable[str]] = ..., probabilities: _Optional[_Iterable[float]] = ..., confidences: _Optional[_Iterable[float]] = ..., sources: _Optional[_Iterable[str]] = ..., allowed_sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class DuplicatesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Duplicates(_message.Message):
    __slots__ = ("refusal", "code", "duplicates", "notes")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    DUPLICATES_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    code: str
    duplicates: _containers.RepeatedCompositeFieldContainer[Duplicate]
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, refusal: _Optional[str] = ..., code: _Optional[str] = ..., duplicates: _Optional[_Iterable[_Union[Duplicate, _Mapping]]] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...

class Duplicate(_message.Message):
    __slots__ = ("group", "origin", "id", "label", "source", "conflicting", "shared")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    CONFLICTING_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    group: int
    origin: str
    id: int
    label: int
    source: str
    conflicting: bool
    shared: bool
    def __init__(self, group: _Optional[int] = ..., origin: _Optional[str] = ..., id: _Optional[int] = ..., label: _Optional[int] = ..., source: _Optional[str] = ..., conflicting: bool = ..., shared: bool = ...) -> None: ...

class FixesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Fixes(_message.Message):
    __slots__ = ("refusal", "code", "fixes")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    FIXES_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    code: str
    fixes: _containers.RepeatedCompositeFieldContainer[Fix]
    def __init__(self, refusal: _Optional[str] = ..., code: _Optional[str] = ..., fixes: _Optional[_Iterable[_Union[Fix, _Mapping]]] = ...) -> None: ...

class Fix(_message.Message):
    __slots__ = ("source", "deny", "label", "original_label", "id")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DENY_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    ORIGINAL_LABEL_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    source: str
    deny: bool
    label: str
    original_label: str
    id: int
    def __init__(self, source: _Optional[str] = ..., deny: bool = ..., label: _Optional[str] = ..., original_label: _Optional[str] = ..., id: _Optional[int] = ...) -> None: ...

class FixesEdit(_message.Message):
    __slots__ = ("fixes",)
    FIXES_FIELD_NUMBER: _ClassVar[int]
    fixes: _containers.RepeatedCompositeFieldContainer[Fix]
    def __init__(self, fixes: _Optional[_Iterable[_Union[Fix, _Mapping]]] = ...) -> None: ...

class FindingsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Finding(_message.Message):
    __slots__ = ("kind", "layer", "evidence", "advice", "command", "file", "line", "step", "samples")
    KIND_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_FIELD_NUMBER: _ClassVar[int]
    ADVICE_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    kind: str
    layer: int
    evidence: str
    advice: str
    command: str
    file: str
    line: int
    step: int
    samples: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, kind: _Optional[str] = ..., layer: _Optional[int] = ..., evidence: _Optional[str] = ..., advice: _Optional[str] = ..., command: _Optional[str] = ..., file: _Optional[str] = ..., line: _Optional[int] = ..., step: _Optional[int] = ..., samples: _Optional[_Iterable[int]] = ...) -> None: ...

class Findings(_message.Message):
    __slots__ = ("refusal", "code", "findings", "notes")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    FINDINGS_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    code: str
    findings: _containers.RepeatedCompositeFieldContainer[Finding]
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, refusal: _Optional[str] = ..., code: _Optional[str] = ..., findings: _Optional[_Iterable[_Union[Finding, _Mapping]]] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...

class TryRequest(_message.Message):
    __slots__ = ("edit", "steps", "keep", "memory", "dry_run")
    EDIT_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    edit: EditRequest
    steps: int
    keep: bool
    memory: int
    dry_run: bool
    def __init__(self, edit: _Optional[_Union[EditRequest, _Mapping]] = ..., steps: _Optional[int] = ..., keep: bool = ..., memory: _Optional[int] = ..., dry_run: bool = ...) -> None: ...

class Arm(_message.Message):
    __slots__ = ("steps", "metrics", "parameters", "flops", "step_seconds", "fault")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    STEPS_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    FLOPS_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FAULT_FIELD_NUMBER: _ClassVar[int]
    steps: int
    metrics: _containers.ScalarMap[str, float]
    parameters: int
    flops: float
    step_seconds: float
    fault: str
    def __init__(self, steps: _Optional[int] = ..., metrics: _Optional[_Mapping[str, float]] = ..., parameters: _Optional[int] = ..., flops: _Optional[float] = ..., step_seconds: _Optional[float] = ..., fault: _Optional[str] = ...) -> None: ...

class Trial(_message.Message):
    __slots__ = ("message", "steps", "kept", "edit", "baseline", "edited", "notes", "note_codes", "script_steps", "same_inputs")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    EDIT_FIELD_NUMBER: _ClassVar[int]
    BASELINE_FIELD_NUMBER: _ClassVar[int]
    EDITED_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    NOTE_CODES_FIELD_NUMBER: _ClassVar[int]
    SCRIPT_STEPS_FIELD_NUMBER: _ClassVar[int]
    SAME_INPUTS_FIELD_NUMBER: _ClassVar[int]
    message: str
    steps: int
    kept: bool
    edit: Reply
    baseline: Arm
    edited: Arm
    notes: _containers.RepeatedScalarFieldContainer[str]
    note_codes: _containers.RepeatedScalarFieldContainer[str]
    script_steps: int
    same_inputs: bool
    def __init__(self, message: _Optional[str] = ..., steps: _Optional[int] = ..., kept: bool = ..., edit: _Optional[_Union[Reply, _Mapping]] = ..., baseline: _Optional[_Union[Arm, _Mapping]] = ..., edited: _Optional[_Union[Arm, _Mapping]] = ..., notes: _Optional[_Iterable[str]] = ..., note_codes: _Optional[_Iterable[str]] = ..., script_steps: _Optional[int] = ..., same_inputs: bool = ...) -> None: ...

class TryUpdate(_message.Message):
    __slots__ = ("refusal", "code", "done", "total", "trial", "warning")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    TRIAL_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    code: str
    done: int
    total: int
    trial: Trial
    warning: str
    def __init__(self, refusal: _Optional[str] = ..., code: _Optional[str] = ..., done: _Optional[int] = ..., total: _Optional[int] = ..., trial: _Optional[_Union[Trial, _Mapping]] = ..., warning: _Optional[str] = ...) -> None: ...

class WeightEdit(_message.Message):
    __slots__ = ("operation", "layer", "neurons", "where", "heads", "weakest", "shape", "incoming", "values", "factor", "statistic", "count")
    class Operation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        OPERATION_UNSPECIFIED: _ClassVar[WeightEdit.Operation]
        FREEZE: _ClassVar[WeightEdit.Operation]
        UNFREEZE: _ClassVar[WeightEdit.Operation]
        FREEZE_BIAS: _ClassVar[WeightEdit.Operation]
        FREEZE_INCOMING: _ClassVar[WeightEdit.Operation]
        RATE: _ClassVar[WeightEdit.Operation]
        ZERO: _ClassVar[WeightEdit.Operation]
        REINIT: _ClassVar[WeightEdit.Operation]
        OVERRIDE_WEIGHTS: _ClassVar[WeightEdit.Operation]
        OVERRIDE_BIASES: _ClassVar[WeightEdit.Operation]
        SORT: _ClassVar[WeightEdit.Operation]
        PRUNE: _ClassVar[WeightEdit.Operation]
        GROW: _ClassVar[WeightEdit.Operation]
    OPERATION_UNSPECIFIED: WeightEdit.Operation
    FREEZE: WeightEdit.Operation
    UNFREEZE: WeightEdit.Operation
    FREEZE_BIAS: WeightEdit.Operation
    FREEZE_INCOMING: WeightEdit.Operation
    RATE: WeightEdit.Operation
    ZERO: WeightEdit.Operation
    REINIT: WeightEdit.Operation
    OVERRIDE_WEIGHTS: WeightEdit.Operation
    OVERRIDE_BIASES: WeightEdit.Operation
    SORT: WeightEdit.Operation
    PRUNE: WeightEdit.Operation
    GROW: WeightEdit.Operation
    OPERATION_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    NEURONS_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    HEADS_FIELD_NUMBER: _ClassVar[int]
    WEAKEST_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    INCOMING_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    FACTOR_FIELD_NUMBER: _ClassVar[int]
    STATISTIC_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    operation: WeightEdit.Operation
    layer: str
    neurons: Ids
    where: str
    heads: Ids
    weakest: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    incoming: int
    values: _containers.RepeatedScalarFieldContainer[float]
    factor: float
    statistic: str
    count: int
    def __init__(self, operation: _Optional[_Union[WeightEdit.Operation, str]] = ..., layer: _Optional[str] = ..., neurons: _Optional[_Union[Ids, _Mapping]] = ..., where: _Optional[str] = ..., heads: _Optional[_Union[Ids, _Mapping]] = ..., weakest: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., incoming: _Optional[int] = ..., values: _Optional[_Iterable[float]] = ..., factor: _Optional[float] = ..., statistic: _Optional[str] = ..., count: _Optional[int] = ...) -> None: ...

class Shrink(_message.Message):
    __slots__ = ("flops", "params", "steps", "round", "keep", "max_drop", "uniform", "cancel")
    FLOPS_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    MAX_DROP_FIELD_NUMBER: _ClassVar[int]
    UNIFORM_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    flops: float
    params: float
    steps: int
    round: int
    keep: _containers.RepeatedScalarFieldContainer[str]
    max_drop: float
    uniform: bool
    cancel: bool
    def __init__(self, flops: _Optional[float] = ..., params: _Optional[float] = ..., steps: _Optional[int] = ..., round: _Optional[int] = ..., keep: _Optional[_Iterable[str]] = ..., max_drop: _Optional[float] = ..., uniform: bool = ..., cancel: bool = ...) -> None: ...

class SampleEdit(_message.Message):
    __slots__ = ("deny", "typed", "samples", "where")
    DENY_FIELD_NUMBER: _ClassVar[int]
    TYPED_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    deny: bool
    typed: bool
    samples: Ids
    where: str
    def __init__(self, deny: bool = ..., typed: bool = ..., samples: _Optional[_Union[Ids, _Mapping]] = ..., where: _Optional[str] = ...) -> None: ...

class SettingsEdit(_message.Message):
    __slots__ = ("name", "lr", "lr_scale", "batch_size", "eval_every", "checkpoint_every", "steps_left", "tags", "hold")
    class TagsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    LR_SCALE_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    EVAL_EVERY_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_EVERY_FIELD_NUMBER: _ClassVar[int]
    STEPS_LEFT_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    name: str
    lr: float
    lr_scale: float
    batch_size: int
    eval_every: int
    checkpoint_every: int
    steps_left: int
    tags: _containers.ScalarMap[int, float]
    hold: bool
    def __init__(self, name: _Optional[str] = ..., lr: _Optional[float] = ..., lr_scale: _Optional[float] = ..., batch_size: _Optional[int] = ..., eval_every: _Optional[int] = ..., checkpoint_every: _Optional[int] = ..., steps_left: _Optional[int] = ..., tags: _Optional[_Mapping[int, float]] = ..., hold: bool = ...) -> None: ...

class OptimizerEdit(_message.Message):
    __slots__ = ("name", "text", "settings", "match")
    class SettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    MATCH_FIELD_NUMBER: _ClassVar[int]
    name: str
    text: str
    settings: _containers.ScalarMap[str, str]
    match: str
    def __init__(self, name: _Optional[str] = ..., text: _Optional[str] = ..., settings: _Optional[_Mapping[str, str]] = ..., match: _Optional[str] = ...) -> None: ...

class RecipeEdit(_message.Message):
    __slots__ = ("text",)
    TEXT_FIELD_NUMBER: _ClassVar[int]
    text: str
    def __init__(self, text: _Optional[str] = ...) -> None: ...

class Restore(_message.Message):
    __slots__ = ("checkpoint", "exact", "step", "back")
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    BACK_FIELD_NUMBER: _ClassVar[int]
    checkpoint: int
    exact: bool
    step: int
    back: int
    def __init__(self, checkpoint: _Optional[int] = ..., exact: bool = ..., step: _Optional[int] = ..., back: _Optional[int] = ...) -> None: ...

class Relabel(_message.Message):
    __slots__ = ("sample", "label", "typed")
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    TYPED_FIELD_NUMBER: _ClassVar[int]
    sample: int
    label: str
    typed: bool
    def __init__(self, sample: _Optional[int] = ..., label: _Optional[str] = ..., typed: bool = ...) -> None: ...

class Undo(_message.Message):
    __slots__ = ("confirmed", "entry")
    CONFIRMED_FIELD_NUMBER: _ClassVar[int]
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    confirmed: bool
    entry: int
    def __init__(self, confirmed: bool = ..., entry: _Optional[int] = ...) -> None: ...

class EditRequest(_message.Message):
    __slots__ = ("request_id", "layout_version", "dry_run", "weights", "samples", "settings", "restore", "relabel", "undo", "optimizer", "recipe", "fixes", "shrink")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_VERSION_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    RELABEL_FIELD_NUMBER: _ClassVar[int]
    UNDO_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    FIXES_FIELD_NUMBER: _ClassVar[int]
    SHRINK_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    layout_version: int
    dry_run: bool
    weights: WeightEdit
    samples: SampleEdit
    settings: SettingsEdit
    restore: Restore
    relabel: Relabel
    undo: Undo
    optimizer: OptimizerEdit
    recipe: RecipeEdit
    fixes: FixesEdit
    shrink: Shrink
    def __init__(self, request_id: _Optional[str] = ..., layout_version: _Optional[int] = ..., dry_run: bool = ..., weights: _Optional[_Union[WeightEdit, _Mapping]] = ..., samples: _Optional[_Union[SampleEdit, _Mapping]] = ..., settings: _Optional[_Union[SettingsEdit, _Mapping]] = ..., restore: _Optional[_Union[Restore, _Mapping]] = ..., relabel: _Optional[_Union[Relabel, _Mapping]] = ..., undo: _Optional[_Union[Undo, _Mapping]] = ..., optimizer: _Optional[_Union[OptimizerEdit, _Mapping]] = ..., recipe: _Optional[_Union[RecipeEdit, _Mapping]] = ..., fixes: _Optional[_Union[FixesEdit, _Mapping]] = ..., shrink: _Optional[_Union[Shrink, _Mapping]] = ...) -> None: ...

class ControlRequest(_message.Message):
    __slots__ = ("action", "steps", "node", "force", "origin")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ACTION_UNSPECIFIED: _ClassVar[ControlRequest.Action]
        PAUSE: _ClassVar[ControlRequest.Action]
        RESUME: _ClassVar[ControlRequest.Action]
        SKIP: _ClassVar[ControlRequest.Action]
        STEP: _ClassVar[ControlRequest.Action]
        EVALUATE: _ClassVar[ControlRequest.Action]
        CHECKPOINT: _ClassVar[ControlRequest.Action]
        STOP: _ClassVar[ControlRequest.Action]
        NODE: _ClassVar[ControlRequest.Action]
        SKIP_BATCHES: _ClassVar[ControlRequest.Action]
    ACTION_UNSPECIFIED: ControlRequest.Action
    PAUSE: ControlRequest.Action
    RESUME: ControlRequest.Action
    SKIP: ControlRequest.Action
    STEP: ControlRequest.Action
    EVALUATE: ControlRequest.Action
    CHECKPOINT: ControlRequest.Action
    STOP: ControlRequest.Action
    NODE: ControlRequest.Action
    SKIP_BATCHES: ControlRequest.Action
    ACTION_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    action: ControlRequest.Action
    steps: int
    node: str
    force: bool
    origin: str
    def __init__(self, action: _Optional[_Union[ControlRequest.Action, str]] = ..., steps: _Optional[int] = ..., node: _Optional[str] = ..., force: bool = ..., origin: _Optional[str] = ...) -> None: ...

class LayerChange(_message.Message):
    __slots__ = ("layer", "name", "neurons", "neurons_before", "neurons_after", "inputs_before", "inputs_after")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NEURONS_FIELD_NUMBER: _ClassVar[int]
    NEURONS_BEFORE_FIELD_NUMBER: _ClassVar[int]
    NEURONS_AFTER_FIELD_NUMBER: _ClassVar[int]
    INPUTS_BEFORE_FIELD_NUMBER: _ClassVar[int]
    INPUTS_AFTER_FIELD_NUMBER: _ClassVar[int]
    layer: int
    name: str
    neurons: _containers.RepeatedScalarFieldContainer[int]
    neurons_before: int
    neurons_after: int
    inputs_before: int
    inputs_after: int
    def __init__(self, layer: _Optional[int] = ..., name: _Optional[str] = ..., neurons: _Optional[_Iterable[int]] = ..., neurons_before: _Optional[int] = ..., neurons_after: _Optional[int] = ..., inputs_before: _Optional[int] = ..., inputs_after: _Optional[int] = ...) -> None: ...

class TensorChange(_message.Message):
    __slots__ = ("name", "shape_before", "shape_after")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_BEFORE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_AFTER_FIELD_NUMBER: _ClassVar[int]
    name: str
    shape_before: _containers.RepeatedScalarFieldContainer[int]
    shape_after: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., shape_before: _Optional[_Iterable[int]] = ..., shape_after: _Optional[_Iterable[int]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("refusal", "code", "run", "step", "message", "changed", "dry_run", "notes", "layers", "samples", "checkpoint", "layout_version", "values", "tensors", "note_codes")
    class ValuesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_VERSION_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    NOTE_CODES_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    code: str
    run: str
    step: int
    message: str
    changed: bool
    dry_run: bool
    notes: _containers.RepeatedScalarFieldContainer[str]
    layers: _containers.RepeatedCompositeFieldContainer[LayerChange]
    samples: _containers.RepeatedScalarFieldContainer[int]
    checkpoint: int
    layout_version: int
    values: _containers.ScalarMap[str, float]
    tensors: _containers.RepeatedCompositeFieldContainer[TensorChange]
    note_codes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, refusal: _Optional[str] = ..., code: _Optional[str] = ..., run: _Optional[str] = ..., step: _Optional[int] = ..., message: _Optional[str] = ..., changed: bool = ..., dry_run: bool = ..., notes: _Optional[_Iterable[str]] = ..., layers: _Optional[_Iterable[_Union[LayerChange, _Mapping]]] = ..., samples: _Optional[_Iterable[int]] = ..., checkpoint: _Optional[int] = ..., layout_version: _Optional[int] = ..., values: _Optional[_Mapping[str, float]] = ..., tensors: _Optional[_Iterable[_Union[TensorChange, _Mapping]]] = ..., note_codes: _Optional[_Iterable[str]] = ...) -> None: ...

class WatchpointsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Watchpoint(_message.Message):
    __slots__ = ("id", "condition", "target", "module", "listener")
    ID_FIELD_NUMBER: _ClassVar[int]
    CONDITION_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    MODULE_FIELD_NUMBER: _ClassVar[int]
    LISTENER_FIELD_NUMBER: _ClassVar[int]
    id: int
    condition: str
    target: str
    module: str
    listener: int
    def __init__(self, id: _Optional[int] = ..., condition: _Optional[str] = ..., target: _Optional[str] = ..., module: _Optional[str] = ..., listener: _Optional[int] = ...) -> None: ...

class Watchpoints(_message.Message):
    __slots__ = ("refusal", "code", "watchpoints", "hits")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    WATCHPOINTS_FIELD_NUMBER: _ClassVar[int]
    HITS_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    code: str
    watchpoints: _containers.RepeatedCompositeFieldContainer[Watchpoint]
    hits: _containers.RepeatedCompositeFieldContainer[Hit]
    def __init__(self, refusal: _Optional[str] = ..., code: _Optional[str] = ..., watchpoints: _Optional[_Iterable[_Union[Watchpoint, _Mapping]]] = ..., hits: _Optional[_Iterable[_Union[Hit, _Mapping]]] = ...) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ("condition", "remove", "remove_all", "target", "module", "layer")
    CONDITION_FIELD_NUMBER: _ClassVar[int]
    REMOVE_FIELD_NUMBER: _ClassVar[int]
    REMOVE_ALL_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    MODULE_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    condition: str
    remove: Ids
    remove_all: bool
    target: str
    module: str
    layer: str
    def __init__(self, condition: _Optional[str] = ..., remove: _Optional[_Union[Ids, _Mapping]] = ..., remove_all: bool = ..., target: _Optional[str] = ..., module: _Optional[str] = ..., layer: _Optional[str] = ...) -> None: ...

class RulesRequest(_message.Message):
    __slots__ = ("firings",)
    FIRINGS_FIELD_NUMBER: _ClassVar[int]
    firings: int
    def __init__(self, firings: _Optional[int] = ...) -> None: ...

class Rule(_message.Message):
    __slots__ = ("id", "text", "firings", "gave_up")
    ID_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    FIRINGS_FIELD_NUMBER: _ClassVar[int]
    GAVE_UP_FIELD_NUMBER: _ClassVar[int]
    id: int
    text: str
    firings: int
    gave_up: str
    def __init__(self, id: _Optional[int] = ..., text: _Optional[str] = ..., firings: _Optional[int] = ..., gave_up: _Optional[str] = ...) -> None: ...

class Firing(_message.Message):
    __slots__ = ("entry", "rule", "text", "step", "branch", "time", "evidence", "action", "samples")
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    BRANCH_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    entry: int
    rule: int
    text: str
    step: int
    branch: int
    time: float
    evidence: str
    action: str
    samples: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, entry: _Optional[int] = ..., rule: _Optional[int] = ..., text: _Optional[str] = ..., step: _Optional[int] = ..., branch: _Optional[int] = ..., time: _Optional[float] = ..., evidence: _Optional[str] = ..., action: _Optional[str] = ..., samples: _Optional[_Iterable[int]] = ...) -> None: ...

class Rules(_message.Message):
    __slots__ = ("refusal", "code", "rules", "firings")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    FIRINGS_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    code: str
    rules: _containers.RepeatedCompositeFieldContainer[Rule]
    firings: _containers.RepeatedCompositeFieldContainer[Firing]
    def __init__(self, refusal: _Optional[str] = ..., code: _Optional[str] = ..., rules: _Optional[_Iterable[_Union[Rule, _Mapping]]] = ..., firings: _Optional[_Iterable[_Union[Firing, _Mapping]]] = ...) -> None: ...

class RuleChange(_message.Message):
    __slots__ = ("add", "remove", "remove_all", "file_text")
    ADD_FIELD_NUMBER: _ClassVar[int]
    REMOVE_FIELD_NUMBER: _ClassVar[int]
    REMOVE_ALL_FIELD_NUMBER: _ClassVar[int]
    FILE_TEXT_FIELD_NUMBER: _ClassVar[int]
    add: str
    remove: Ids
    remove_all: bool
    file_text: str
    def __init__(self, add: _Optional[str] = ..., remove: _Optional[_Union[Ids, _Mapping]] = ..., remove_all: bool = ..., file_text: _Optional[str] = ...) -> None: ...

class GraphRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Output(_message.Message):
    __slots__ = ("dtype", "shape")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ("name", "type", "layer", "inputs", "outputs", "parameters")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    type: str
    layer: int
    inputs: _containers.RepeatedScalarFieldContainer[str]
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    parameters: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., type: _Optional[str] = ..., layer: _Optional[int] = ..., inputs: _Optional[_Iterable[str]] = ..., outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., parameters: _Optional[_Iterable[str]] = ...) -> None: ...

class Graph(_message.Message):
    __slots__ = ("refusal", "code", "nodes")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    code: str
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    def __init__(self, refusal: _Optional[str] = ..., code: _Optional[str] = ..., nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ...) -> None: ...

class TensorRequest(_message.Message):
    __slots__ = ("name", "gradient", "previous", "slot", "slice", "data")
    NAME_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    SLICE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    name: str
    gradient: bool
    previous: bool
    slot: int
    slice: str
    data: bool
    def __init__(self, name: _Optional[str] = ..., gradient: bool = ..., previous: bool = ..., slot: _Optional[int] = ..., slice: _Optional[str] = ..., data: bool = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("name", "kind", "step", "slots", "dtype", "shape", "min", "max", "mean", "std", "nan", "inf", "zeros", "histogram", "values", "notes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    MIN_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    STD_FIELD_NUMBER: _ClassVar[int]
    NAN_FIELD_NUMBER: _ClassVar[int]
    INF_FIELD_NUMBER: _ClassVar[int]
    ZEROS_FIELD_NUMBER: _ClassVar[int]
    HISTOGRAM_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: str
    step: int
    slots: int
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    min: float
    max: float
    mean: float
    std: float
    nan: int
    inf: int
    zeros: int
    histogram: _containers.RepeatedScalarFieldContainer[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., step: _Optional[int] = ..., slots: _Optional[int] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., min: _Optional[float] = ..., max: _Optional[float] = ..., mean: _Optional[float] = ..., std: _Optional[float] = ..., nan: _Optional[int] = ..., inf: _Optional[int] = ..., zeros: _Optional[int] = ..., histogram: _Optional[_Iterable[int]] = ..., values: _Optional[_Iterable[float]] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...

class TensorChunk(_message.Message):
    __slots__ = ("refusal", "code", "tensor", "data")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    code: str
    tensor: Tensor
    data: bytes
    def __init__(self, refusal: _Optional[str] = ..., code: _Optional[str] = ..., tensor: _Optional[_Union[Tensor, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class ExportRequest(_message.Message):
    __slots__ = ("format", "checkpoint", "ema", "ema_name")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    EMA_FIELD_NUMBER: _ClassVar[int]
    EMA_NAME_FIELD_NUMBER: _ClassVar[int]
    format: str
    checkpoint: int
    ema: bool
    ema_name: str
    def __init__(self, format: _Optional[str] = ..., checkpoint: _Optional[int] = ..., ema: bool = ..., ema_name: _Optional[str] = ...) -> None: ...

class ExportChunk(_message.Message):
    __slots__ = ("refusal", "code", "data", "size", "run", "step", "notes")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    code: str
    data: bytes
    size: int
    run: str
    step: int
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, refusal: _Optional[str] = ..., code: _Optional[str] = ..., data: _Optional[bytes] = ..., size: _Optional[int] = ..., run: _Optional[str] = ..., step: _Optional[int] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...

class MetricsRequest(_message.Message):
    __slots__ = ("history", "sequence", "follow", "seconds", "branch", "digests")
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    FOLLOW_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    BRANCH_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    history: str
    sequence: int
    follow: bool
    seconds: float
    branch: int
    digests: bool
    def __init__(self, history: _Optional[str] = ..., sequence: _Optional[int] = ..., follow: bool = ..., seconds: _Optional[float] = ..., branch: _Optional[int] = ..., digests: bool = ...) -> None: ...

class Series(_message.Message):
    __slots__ = ("name", "steps", "values", "digests", "entry")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    name: str
    steps: _containers.RepeatedScalarFieldContainer[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    digests: _containers.RepeatedScalarFieldContainer[float]
    entry: int
    def __init__(self, name: _Optional[str] = ..., steps: _Optional[_Iterable[int]] = ..., values: _Optional[_Iterable[float]] = ..., digests: _Optional[_Iterable[float]] = ..., entry: _Optional[int] = ...) -> None: ...

class MetricBatch(_message.Message):
    __slots__ = ("history", "sequence", "reset", "series", "branches")
    class BranchesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    RESET_FIELD_NUMBER: _ClassVar[int]
    SERIES_FIELD_NUMBER: _ClassVar[int]
    BRANCHES_FIELD_NUMBER: _ClassVar[int]
    history: str
    sequence: int
    reset: bool
    series: _containers.RepeatedCompositeFieldContainer[Series]
    branches: _containers.ScalarMap[int, int]
    def __init__(self, history: _Optional[str] = ..., sequence: _Optional[int] = ..., reset: bool = ..., series: _Optional[_Iterable[_Union[Series, _Mapping]]] = ..., branches: _Optional[_Mapping[int, int]] = ...) -> None: ...

class EventsRequest(_message.Message):
    __slots__ = ("after", "last", "follow")
    AFTER_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    FOLLOW_FIELD_NUMBER: _ClassVar[int]
    after: int
    last: int
    follow: bool
    def __init__(self, after: _Optional[int] = ..., last: _Optional[int] = ..., follow: bool = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("id", "time", "step", "branch", "kind", "message", "checkpoint")
    ID_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    BRANCH_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    id: int
    time: float
    step: int
    branch: int
    kind: str
    message: str
    checkpoint: int
    def __init__(self, id: _Optional[int] = ..., time: _Optional[float] = ..., step: _Optional[int] = ..., branch: _Optional[int] = ..., kind: _Optional[str] = ..., message: _Optional[str] = ..., checkpoint: _Optional[int] = ...) -> None: ...

class EventBatch(_message.Message):
    __slots__ = ("events",)
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedCompositeFieldContainer[Event]
    def __init__(self, events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ...) -> None: ...

class RecipeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class OptimizerGroup(_message.Message):
    __slots__ = ("optimizer", "origin", "parameters", "size", "lr", "schedule", "tag", "settings")
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    optimizer: str
    origin: str
    parameters: _containers.RepeatedScalarFieldContainer[str]
    size: int
    lr: float
    schedule: str
    tag: int
    settings: str
    def __init__(self, optimizer: _Optional[str] = ..., origin: _Optional[str] = ..., parameters: _Optional[_Iterable[str]] = ..., size: _Optional[int] = ..., lr: _Optional[float] = ..., schedule: _Optional[str] = ..., tag: _Optional[int] = ..., settings: _Optional[str] = ...) -> None: ...

class Recipe(_message.Message):
    __slots__ = ("refusal", "code", "optimizers", "text", "fields", "notes")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZERS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    code: str
    optimizers: _containers.RepeatedCompositeFieldContainer[OptimizerGroup]
    text: str
    fields: str
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, refusal: _Optional[str] = ..., code: _Optional[str] = ..., optimizers: _Optional[_Iterable[_Union[OptimizerGroup, _Mapping]]] = ..., text: _Optional[str] = ..., fields: _Optional[str] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...
