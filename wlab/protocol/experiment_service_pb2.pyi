from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class WeightOperationType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ZEROFY: _ClassVar[WeightOperationType]
    REINITIALIZE: _ClassVar[WeightOperationType]
    FREEZE: _ClassVar[WeightOperationType]
    UNFREEZE: _ClassVar[WeightOperationType]
    FREEZE_BIAS: _ClassVar[WeightOperationType]
    FREEZE_INCOMING: _ClassVar[WeightOperationType]
    OVERRIDE_WEIGHTS: _ClassVar[WeightOperationType]
    OVERIIDE_BIASSES: _ClassVar[WeightOperationType]
    CHANGE_LEARNING_RATE: _ClassVar[WeightOperationType]
    SORT_BY_STAT: _ClassVar[WeightOperationType]
    REMOVE_NEURONS: _ClassVar[WeightOperationType]
    ADD_NEURONS: _ClassVar[WeightOperationType]
ZEROFY: WeightOperationType
REINITIALIZE: WeightOperationType
FREEZE: WeightOperationType
UNFREEZE: WeightOperationType
FREEZE_BIAS: WeightOperationType
FREEZE_INCOMING: WeightOperationType
OVERRIDE_WEIGHTS: WeightOperationType
OVERIIDE_BIASSES: WeightOperationType
CHANGE_LEARNING_RATE: WeightOperationType
SORT_BY_STAT: WeightOperationType
REMOVE_NEURONS: WeightOperationType
ADD_NEURONS: WeightOperationType

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class NeuronId(_message.Message):
    __slots__ = ("layer_id", "neuron_id")
    LAYER_ID_FIELD_NUMBER: _ClassVar[int]
    NEURON_ID_FIELD_NUMBER: _ClassVar[int]
    layer_id: int
    neuron_id: int
    def __init__(self, layer_id: _Optional[int] = ..., neuron_id: _Optional[int] = ...) -> None: ...

class WeightOperation(_message.Message):
    __slots__ = ("op_type", "layer_id", "neuron_ids", "incoming_neuron_id", "override_values", "individual_learning_rate", "sorting_statistic_name", "neurons_to_add")
    OP_TYPE_FIELD_NUMBER: _ClassVar[int]
    LAYER_ID_FIELD_NUMBER: _ClassVar[int]
    NEURON_IDS_FIELD_NUMBER: _ClassVar[int]
    INCOMING_NEURON_ID_FIELD_NUMBER: _ClassVar[int]
    OVERRIDE_VALUES_FIELD_NUMBER: _ClassVar[int]
    INDIVIDUAL_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    SORTING_STATISTIC_NAME_FIELD_NUMBER: _ClassVar[int]
    NEURONS_TO_ADD_FIELD_NUMBER: _ClassVar[int]
    op_type: WeightOperationType
    layer_id: int
    neuron_ids: _containers.RepeatedCompositeFieldContainer[NeuronId]
    incoming_neuron_id: NeuronId
    override_values: _containers.RepeatedScalarFieldContainer[float]
    individual_learning_rate: float
    sorting_statistic_name: str
    neurons_to_add: int
    def __init__(self, op_type: _Optional[_Union[WeightOperationType, str]] = ..., layer_id: _Optional[int] = ..., neuron_ids: _Optional[_Iterable[_Union[NeuronId, _Mapping]]] = ..., incoming_neuron_id: _Optional[_Union[NeuronId, _Mapping]] = ..., override_values: _Optional[_Iterable[float]] = ..., individual_learning_rate: _Optional[float] = ..., sorting_statistic_name: _Optional[str] = ..., neurons_to_add: _Optional[int] = ...) -> None: ...

class WeightsOperationRequest(_message.Message):
    __slots__ = ("weight_operation",)
    WEIGHT_OPERATION_FIELD_NUMBER: _ClassVar[int]
    weight_operation: WeightOperation
    def __init__(self, weight_operation: _Optional[_Union[WeightOperation, _Mapping]] = ...) -> None: ...

class WeightsOperationResponse(_message.Message):
    __slots__ = ("success", "message")
    SUCCESS_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    success: bool
    message: str
    def __init__(self, success: bool = ..., message: _Optional[str] = ...) -> None: ...

class HyperParameters(_message.Message):
    __slots__ = ("experiment_name", "training_steps_to_do", "learning_rate", "batch_size", "full_eval_frequency", "checkpont_frequency", "is_training")
    EXPERIMENT_NAME_FIELD_NUMBER: _ClassVar[int]
    TRAINING_STEPS_TO_DO_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    FULL_EVAL_FREQUENCY_FIELD_NUMBER: _ClassVar[int]
    CHECKPONT_FREQUENCY_FIELD_NUMBER: _ClassVar[int]
    IS_TRAINING_FIELD_NUMBER: _ClassVar[int]
    experiment_name: str
    training_steps_to_do: int
    learning_rate: float
    batch_size: int
    full_eval_frequency: int
    checkpont_frequency: int
    is_training: bool
    def __init__(self, experiment_name: _Optional[str] = ..., training_steps_to_do: _Optional[int] = ..., learning_rate: _Optional[float] = ..., batch_size: _Optional[int] = ..., full_eval_frequency: _Optional[int] = ..., checkpont_frequency: _Optional[int] = ..., is_training: bool = ...) -> None: ...

class MetricsStatus(_message.Message):
    __slots__ = ("name", "value")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: float
    def __init__(self, name: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...

class AnnotatStatus(_message.Message):
    __slots__ = ("name", "metadata")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    name: str
    metadata: _containers.ScalarMap[str, float]
    def __init__(self, name: _Optional[str] = ..., metadata: _Optional[_Mapping[str, float]] = ...) -> None: ...

class TrainingStatusEx(_message.Message):
    __slots__ = ("timestamp", "experiment_name", "model_age", "metrics_status", "annotat_status")
    TIMESTAMP_FIELD_NUMBER: _ClassVar[int]
    EXPERIMENT_NAME_FIELD_NUMBER: _ClassVar[int]
    MODEL_AGE_FIELD_NUMBER: _ClassVar[int]
    METRICS_STATUS_FIELD_NUMBER: _ClassVar[int]
    ANNOTAT_STATUS_FIELD_NUMBER: _ClassVar[int]
    timestamp: str
    experiment_name: str
    model_age: int
    metrics_status: MetricsStatus
    annotat_status: AnnotatStatus
    def __init__(self, timestamp: _Optional[str] = ..., experiment_name: _Optional[str] = ..., model_age: _Optional[int] = ..., metrics_status: _Optional[_Union[MetricsStatus, _Mapping]] = ..., annotat_status: _Optional[_Union[AnnotatStatus, _Mapping]] = ...) -> None: ...

class HyperParameterCommand(_message.Message):
    __slots__ = ("hyper_parameters",)
    HYPER_PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    hyper_parameters: HyperParameters
    def __init__(self, hyper_parameters: _Optional[_Union[HyperParameters, _Mapping]] = ...) -> None: ...

class DenySamplesOperation(_message.Message):
    __slots__ = ("sample_ids",)
    SAMPLE_IDS_FIELD_NUMBER: _ClassVar[int]
    sample_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, sample_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class LoadCheckpointOperation(_message.Message):
    __slots__ = ("checkpoint_id",)
    CHECKPOINT_ID_FIELD_NUMBER: _ClassVar[int]
    checkpoint_id: int
    def __init__(self, checkpoint_id: _Optional[int] = ...) -> None: ...

class TrainerCommand(_message.Message):
    __slots__ = ("get_hyper_parameters", "get_interactive_layers", "get_data_records", "get_single_layer_info_id", "hyper_parameter_change", "deny_samples_operation", "load_checkpoint_operation")
    GET_HYPER_PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    GET_INTERACTIVE_LAYERS_FIELD_NUMBER: _ClassVar[int]
    GET_DATA_RECORDS_FIELD_NUMBER: _ClassVar[int]
    GET_SINGLE_LAYER_INFO_ID_FIELD_NUMBER: _ClassVar[int]
    HYPER_PARAMETER_CHANGE_FIELD_NUMBER: _ClassVar[int]
    DENY_SAMPLES_OPERATION_FIELD_NUMBER: _ClassVar[int]
    LOAD_CHECKPOINT_OPERATION_FIELD_NUMBER: _ClassVar[int]
    get_hyper_parameters: bool
    get_interactive_layers: bool
    get_data_records: str
    get_single_layer_info_id: int
    hyper_parameter_change: HyperParameterCommand
    deny_samples_operation: DenySamplesOperation
    load_checkpoint_operation: LoadCheckpointOperation
    def __init__(self, get_hyper_parameters: bool = ..., get_interactive_layers: bool = ..., get_data_records: _Optional[str] = ..., get_single_layer_info_id: _Optional[int] = ..., hyper_parameter_change: _Optional[_Union[HyperParameterCommand, _Mapping]] = ..., deny_samples_operation: _Optional[_Union[DenySamplesOperation, _Mapping]] = ..., load_checkpoint_operation: _Optional[_Union[LoadCheckpointOperation, _Mapping]] = ...) -> None: ...

class HyperParameterDesc(_message.Message):
    __slots__ = ("label", "name", "type", "numerical_value", "string_value")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    NUMERICAL_VALUE_FIELD_NUMBER: _ClassVar[int]
    STRING_VALUE_FIELD_NUMBER: _ClassVar[int]
    label: str
    name: str
    type: str
    numerical_value: float
    string_value: str
    def __init__(self, label: _Optional[str] = ..., name: _Optional[str] = ..., type: _Optional[str] = ..., numerical_value: _Optional[float] = ..., string_value: _Optional[str] = ...) -> None: ...

class NeuronStatistics(_message.Message):
    __slots__ = ("neuron_id", "neuron_age", "train_trigger_rate", "eval_trigger_rate", "weight_difference", "bias_difference", "learning_rate", "incoming_learning_rate")
    class IncomingLearningRateEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    NEURON_ID_FIELD_NUMBER: _ClassVar[int]
    NEURON_AGE_FIELD_NUMBER: _ClassVar[int]
    TRAIN_TRIGGER_RATE_FIELD_NUMBER: _ClassVar[int]
    EVAL_TRIGGER_RATE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DIFFERENCE_FIELD_NUMBER: _ClassVar[int]
    BIAS_DIFFERENCE_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    INCOMING_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    neuron_id: NeuronId
    neuron_age: int
    train_trigger_rate: float
    eval_trigger_rate: float
    weight_difference: float
    bias_difference: float
    learning_rate: float
    incoming_learning_rate: _containers.ScalarMap[int, float]
    def __init__(self, neuron_id: _Optional[_Union[NeuronId, _Mapping]] = ..., neuron_age: _Optional[int] = ..., train_trigger_rate: _Optional[float] = ..., eval_trigger_rate: _Optional[float] = ..., weight_difference: _Optional[float] = ..., bias_difference: _Optional[float] = ..., learning_rate: _Optional[float] = ..., incoming_learning_rate: _Optional[_Mapping[int, float]] = ...) -> None: ...

class LayerRepresentation(_message.Message):
    __slots__ = ("layer_id", "layer_name", "layer_type", "neurons_count", "incoming_neurons_count", "kernel_size", "stride", "per_neuron_learning_rates", "per_incoming_neuron_learning_rates", "neurons_statistics")
    class PerNeuronLearningRatesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    class PerIncomingNeuronLearningRatesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    LAYER_ID_FIELD_NUMBER: _ClassVar[int]
    LAYER_NAME_FIELD_NUMBER: _ClassVar[int]
    LAYER_TYPE_FIELD_NUMBER: _ClassVar[int]
    NEURONS_COUNT_FIELD_NUMBER: _ClassVar[int]
    INCOMING_NEURONS_COUNT_FIELD_NUMBER: _ClassVar[int]
    KERNEL_SIZE_FIELD_NUMBER: _ClassVar[int]
    STRIDE_FIELD_NUMBER: _ClassVar[int]
    PER_NEURON_LEARNING_RATES_FIELD_NUMBER: _ClassVar[int]
    PER_INCOMING_NEURON_LEARNING_RATES_FIELD_NUMBER: _ClassVar[int]
    NEURONS_STATISTICS_FIELD_NUMBER: _ClassVar[int]
    layer_id: int
    layer_name: str
    layer_type: str
    neurons_count: int
    incoming_neurons_count: int
    kernel_size: int
    stride: int
    per_neuron_learning_rates: _containers.ScalarMap[int, float]
    per_incoming_neuron_learning_rates: _containers.ScalarMap[int, float]
    neurons_statistics: _containers.RepeatedCompositeFieldContainer[NeuronStatistics]
    def __init__(self, layer_id: _Optional[int] = ..., layer_name: _Optional[str] = ..., layer_type: _Optional[str] = ..., neurons_count: _Optional[int] = ..., incoming_neurons_count: _Optional[int] = ..., kernel_size: _Optional[int] = ..., stride: _Optional[int] = ..., per_neuron_learning_rates: _Optional[_Mapping[int, float]] = ..., per_incoming_neuron_learning_rates: _Optional[_Mapping[int, float]] = ..., neurons_statistics: _Optional[_Iterable[_Union[NeuronStatistics, _Mapping]]] = ...) -> None: ...

class SampleStatistics(_message.Message):
    __slots__ = ("origin", "sample_count", "sample_label", "sample_prediction", "sample_last_loss", "sample_encounters", "sample_discarded")
    class SampleLabelEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    class SamplePredictionEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    class SampleLastLossEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    class SampleEncountersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    class SampleDiscardedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bool
        def __init__(self, key: _Optional[int] = ..., value: bool = ...) -> None: ...
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_COUNT_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_LABEL_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_PREDICTION_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_LAST_LOSS_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_ENCOUNTERS_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_DISCARDED_FIELD_NUMBER: _ClassVar[int]
    origin: str
    sample_count: int
    sample_label: _containers.ScalarMap[int, int]
    sample_prediction: _containers.ScalarMap[int, int]
    sample_last_loss: _containers.ScalarMap[int, float]
    sample_encounters: _containers.ScalarMap[int, int]
    sample_discarded: _containers.ScalarMap[int, bool]
    def __init__(self, origin: _Optional[str] = ..., sample_count: _Optional[int] = ..., sample_label: _Optional[_Mapping[int, int]] = ..., sample_prediction: _Optional[_Mapping[int, int]] = ..., sample_last_loss: _Optional[_Mapping[int, float]] = ..., sample_encounters: _Optional[_Mapping[int, int]] = ..., sample_discarded: _Optional[_Mapping[int, bool]] = ...) -> None: ...

class CommandResponse(_message.Message):
    __slots__ = ("success", "message", "hyper_parameters_descs", "layer_representations", "sample_statistics")
    SUCCESS_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    HYPER_PARAMETERS_DESCS_FIELD_NUMBER: _ClassVar[int]
    LAYER_REPRESENTATIONS_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_STATISTICS_FIELD_NUMBER: _ClassVar[int]
    success: bool
    message: str
    hyper_parameters_descs: _containers.RepeatedCompositeFieldContainer[HyperParameterDesc]
    layer_representations: _containers.RepeatedCompositeFieldContainer[LayerRepresentation]
    sample_statistics: SampleStatistics
    def __init__(self, success: bool = ..., message: _Optional[str] = ..., hyper_parameters_descs: _Optional[_Iterable[_Union[HyperParameterDesc, _Mapping]]] = ..., layer_representations: _Optional[_Iterable[_Union[LayerRepresentation, _Mapping]]] = ..., sample_statistics: _Optional[_Union[SampleStatistics, _Mapping]] = ...) -> None: ...

class SampleRequest(_message.Message):
    __slots__ = ("sample_id", "origin")
    SAMPLE_ID_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    sample_id: int
    origin: str
    def __init__(self, sample_id: _Optional[int] = ..., origin: _Optional[str] = ...) -> None: ...

class SampleRequestResponse(_message.Message):
    __slots__ = ("sample_id", "origin", "label", "data", "error_message")
    SAMPLE_ID_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    ERROR_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    sample_id: int
    origin: str
    label: int
    data: bytes
    error_message: str
    def __init__(self, sample_id: _Optional[int] = ..., origin: _Optional[str] = ..., label: _Optional[int] = ..., data: _Optional[bytes] = ..., error_message: _Optional[str] = ...) -> None: ...

class WeigthsRequest(_message.Message):
    __slots__ = ("neuron_id", "with_bias", "with_learning_rate", "with_incoming_learning_rates", "include_gradients")
    NEURON_ID_FIELD_NUMBER: _ClassVar[int]
    WITH_BIAS_FIELD_NUMBER: _ClassVar[int]
    WITH_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    WITH_INCOMING_LEARNING_RATES_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    neuron_id: NeuronId
    with_bias: bool
    with_learning_rate: bool
    with_incoming_learning_rates: bool
    include_gradients: bool
    def __init__(self, neuron_id: _Optional[_Union[NeuronId, _Mapping]] = ..., with_bias: bool = ..., with_learning_rate: bool = ..., with_incoming_learning_rates: bool = ..., include_gradients: bool = ...) -> None: ...

class WeightsResponse(_message.Message):
    __slots__ = ("neuron_id", "layer_name", "layer_type", "incoming", "outgoing", "kernel_size", "weights", "bias", "learning_rate", "incoming_learning_rates", "success", "error_message")
    class IncomingLearningRatesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    NEURON_ID_FIELD_NUMBER: _ClassVar[int]
    LAYER_NAME_FIELD_NUMBER: _ClassVar[int]
    LAYER_TYPE_FIELD_NUMBER: _ClassVar[int]
    INCOMING_FIELD_NUMBER: _ClassVar[int]
    OUTGOING_FIELD_NUMBER: _ClassVar[int]
    KERNEL_SIZE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    INCOMING_LEARNING_RATES_FIELD_NUMBER: _ClassVar[int]
    SUCCESS_FIELD_NUMBER: _ClassVar[int]
    ERROR_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    neuron_id: NeuronId
    layer_name: str
    layer_type: str
    incoming: int
    outgoing: int
    kernel_size: int
    weights: _containers.RepeatedScalarFieldContainer[float]
    bias: float
    learning_rate: float
    incoming_learning_rates: _containers.ScalarMap[int, float]
    success: bool
    error_message: str
    def __init__(self, neuron_id: _Optional[_Union[NeuronId, _Mapping]] = ..., layer_name: _Optional[str] = ..., layer_type: _Optional[str] = ..., incoming: _Optional[int] = ..., outgoing: _Optional[int] = ..., kernel_size: _Optional[int] = ..., weights: _Optional[_Iterable[float]] = ..., bias: _Optional[float] = ..., learning_rate: _Optional[float] = ..., incoming_learning_rates: _Optional[_Mapping[int, float]] = ..., success: bool = ..., error_message: _Optional[str] = ...) -> None: ...
