"""Maps wlab's names to those of ExperimentService. The misspellings are the protocol's."""

from wlab.protocol import experiment_service_pb2 as pb

OPERATIONS = {
    "freeze": pb.FREEZE,
    "unfreeze": pb.UNFREEZE,
    "freeze_bias": pb.FREEZE_BIAS,
    "freeze_incoming": pb.FREEZE_INCOMING,
    "rate": pb.CHANGE_LEARNING_RATE,
    "zero": pb.ZEROFY,
    "reinit": pb.REINITIALIZE,
    "override_weights": pb.OVERRIDE_WEIGHTS,
    "override_biases": pb.OVERIIDE_BIASSES,
    "sort": pb.SORT_BY_STAT,
    "prune": pb.REMOVE_NEURONS,
    "grow": pb.ADD_NEURONS,
}
# Fields of HyperParameters.
SETTINGS = {
    "name": "experiment_name",
    "steps_left": "training_steps_to_do",
    "lr": "learning_rate",
    "batch_size": "batch_size",
    "eval_every": "full_eval_frequency",
    "checkpoint_every": "checkpont_frequency",
}
# The name and label of each HyperParameterDesc. The web client reads them by position, so there are just these six.
DESCRIPTORS = {
    "batch_size": ("batch_size", "Batch Size"),
    "checkpoint_every": ("checkpooint_frequency", "Checkpoint Frequency"),
    "eval_every": ("eval_frequency", "Eval Frequency"),
    "name": ("experiment_name", "Experiment Name"),
    "lr": ("learning_rate", "Learning Rate"),
    "steps_left": ("training_left", "Left Training Steps"),
}
# Fields of NeuronStatistics.
STATISTICS = {
    "age": "neuron_age",
    "trigger_rate": "train_trigger_rate",
    "eval_trigger_rate": "eval_trigger_rate",
    "weight_difference": "weight_difference",
    "bias_difference": "bias_difference",
    "lr": "learning_rate",
}
