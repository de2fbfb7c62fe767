"""Builds a run's state at step 0 from a model file, trying one batch to learn what kind of task it is."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from wlab.engine.data.batches import BatchIterator, IterableBatchIterator, size_of
from wlab.engine.data.class_names import class_names_in_config
from wlab.engine.data.dataset import DataSource, LoadFailure
from wlab.engine.data.preprocessing import Preprocessing
from wlab.engine.data.sample_records import Samples
from wlab.engine.training.active_recipe import ActiveRecipe
from wlab.engine.training.lr_schedule import Schedule
from wlab.engine.training.neuron_stats import NeuronStats
from wlab.engine.training.optimizers import Optimizers
from wlab.engine.training.parts import NetworkPart, RNGPart
from wlab.engine.training.state import Settings, State
from wlab.engine.training.task import Task
from wlab.errors import Refused
from wlab.launch.model_file import ModelFile, user_code
from wlab.recipe.config import Recipe
from wlab.surgery.isolation import preserve_state
from wlab.surgery.layers import find_layers
from wlab.surgery.network import Network
from wlab.surgery.optimizers.combined import trained_by
from wlab.surgery.optimizers.wrapped import innermost
from wlab.surgery.rng import fork_rng
from wlab.surgery.rollback.transaction import Transaction

DEFAULT_BATCH_SIZE = 64
DEFAULT_CHECKPOINT_EVERY = 1000
_PROBE_SIZE = 3


def build_state(
    file: ModelFile,
    name: str,
    seed: int,
    device: torch.device,
    *,
    may_flatten: bool = False,
    recipe: Recipe | None = None,
    initialise: Callable[[Network], object] | None = None,
) -> State:
    """Build the state. `initialise` may write to the weights.

    Only the data part of `recipe` is applied here, since the model may need it to run. The rest is applied as an edit.
    """
    if file.train_data is None:
        raise Refused(
            "The model file has no training data. Define `train_data` in it, or give --data.", code="invalid_model_file"
        )
    with user_code("Reading the datasets"):
        sources = {"train": DataSource(file.train_data, "train_data", shuffle=True)}
        if file.eval_data is not None:
            sources["eval"] = DataSource(file.eval_data, "eval_data", shuffle=False)
    train = sources["train"]
    batch_size = train.batch_size or file.batch_size or (recipe["batch_size"] if recipe else DEFAULT_BATCH_SIZE)
    class_names = file.class_names or train.class_names() or class_names_in_config(file.model)
    preprocessing = Preprocessing(sources, file.box_format, class_names)
    with user_code("Reading the datasets"), Transaction() as tx:
        preprocessing.arrange(tx, recipe, batch_size)
    model = file.model.to(device)
    if isinstance(file.loss, nn.Module):
        file.loss.to(device)
    if not model.training:  # otherwise the modes are the user's own: a backbone may be kept in eval mode
        model.train()

    task = Task(file.model, device, file.loss, file.metrics, file.step)
    task.box_format = file.box_format
    example, size, smallest = _probe(task, train, batch_size, may_flatten)
    task.find_loss_modes(example)
    with user_code("Running the model on a first batch"):
        task.look_for_masks(example)
    optimizer = file.optimizer or torch.optim.Adam(model.parameters(), 1e-3)
    check_optimizer(optimizer, model)
    with user_code("Running the model on a first batch"):
        network = Network(model, optimizer, lambda: task.example(example), device, size)
    if initialise:
        initialise(network)
    optimizers = Optimizers(network)
    task.around = optimizers.quantized
    labelled = task.labels(task.split(example)[1]) is not None
    iterator_class = IterableBatchIterator if train.stream else BatchIterator
    batches = iterator_class(train, seed, smallest)
    eval_every = _default_eval_every(train, recipe.fields.get("batch_size", batch_size) if recipe else batch_size)
    samples = {origin: Samples(origin, source, task, labelled) for origin, source in sources.items()}
    settings = Settings(
        name=name,
        batch_size=batch_size,
        eval_every=eval_every if "eval" in sources else 0,
        checkpoint_every=DEFAULT_CHECKPOINT_EVERY,
        limit=None,
    )
    schedule = Schedule(lambda: network.optimizer, file.scheduler, file.scheduler_interval)
    state = State(task, schedule, samples, settings, seed, class_names)
    state.decoder.variables = lambda: [*file.variables.items(), ("train_data", file.train_data)]
    state.parts |= {
        "network": NetworkPart(network),
        "neurons": NeuronStats(network),
        "position": batches,
        "random": RNGPart(device),
        "optimizers": optimizers,
        "recipe": ActiveRecipe(task, network, preprocessing, lambda: state.settings.batch_size),
    }
    return state


def _default_eval_every(train: DataSource, batch_size: int) -> int:
    """Once an epoch, if its length is known, but at least 100 steps apart."""
    return max(100, math.ceil(train.size / batch_size)) if train.size else 1000


def check_optimizer(optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
    if set(trained_by(optimizer)).isdisjoint(model.parameters()):
        raise Refused(
            "The optimizer has none of the model's parameters. Build it from `model.parameters()`.",
            code="invalid_optimizer",
        )
    if "lr" not in optimizer.param_groups[0] or optimizer.param_groups[0]["lr"] is None:
        raise Refused(
            f"{type(optimizer).__name__} has no learning rate. wlab needs an `lr` in its parameter groups.",
            code="invalid_optimizer",
        )
    # Adagrad makes its state before the model reaches the device.
    for parameter, state in innermost(optimizer).state.items():
        state.update({k: v.to(parameter.device) for k, v in state.items() if isinstance(v, Tensor) and v.ndim})


def _trial_batches(source: DataSource, batch_size: int) -> Iterator[tuple[Any, int]]:
    """Several batches and their sizes, in case one holds a bad sample or the model insists on a full batch."""
    if source.stream:
        with fork_rng(0):
            data = next(source.batches(batch_size, 0), None)
        if data is None:
            raise Refused("`train_data` yields no batch.", code="no_batches")
        size = size_of(data)
        first_rows = tree_map_only(Tensor, lambda t: t[:_PROBE_SIZE] if t.shape[:1] == (size,) else t, data)
        yield first_rows, min(size, _PROBE_SIZE)
        yield data, size
        return
    order = source.order(0, 0)
    ids = order.ids if order.ends is None else order.ids[: order.ends[0]]
    for picked in (
        ids[:_PROBE_SIZE],
        ids[len(ids) // 2 :][:_PROBE_SIZE],
        ids[-_PROBE_SIZE:],
        ids[:batch_size],
        ids[:1],
    ):
        try:
            with fork_rng():
                data = source.load(np.ascontiguousarray(picked), 0, augment=True)
        except LoadFailure as failure:
            data = failure
        yield data, len(picked)


def _probe(task: Task, source: DataSource, batch_size: int, may_flatten: bool) -> tuple[Any, int, int]:
    """Find a batch that the model runs on. Returns it, its size, and the smallest batch size that can be trained on."""
    failures: list[Refused] = []
    with user_code("Loading a first batch"):
        for data, size in _trial_batches(source, batch_size):
            if isinstance(data, LoadFailure):
                failures.append(Refused(f"Loading a first batch failed:\n{data}", code="user_code_failed"))
                continue
            flatten_options = (False, True) if may_flatten and _takes_vectors(task, data) else (False,)
            for flatten in flatten_options:
                task.flatten = flatten
                try:
                    with user_code("Running the model on a first batch"):
                        return data, size, _try_batch(task, data, size)
                except Refused as failure:
                    failures.append(failure)
    if isinstance(data, LoadFailure) or not isinstance(task.split(data)[0], tuple | dict):
        raise failures[0]
    raise Refused(
        f"{failures[0]}\nwlab takes a sample's last item, or its label, as the target, and the rest as the model's "
        "input. Define `step(model, batch)` to do otherwise.",
        code=failures[0].code,
    ) from failures[0]


def _takes_vectors(task: Task, data: Any) -> bool:
    layers = find_layers(task.model)
    images = task.split(data)[0]
    return bool(layers) and layers[0].kind == "linear" and layers[0].inputs == images[0].numel()


def _try_batch(task: Task, data: Any, size: int) -> int:
    """Let the task adapt itself to this batch. Returns the smallest batch size that can be trained on."""
    model = task.model
    if any(nn.parameter.is_lazy(t) for t in (*model.parameters(), *model.buffers())):
        modes = [(module, module.training) for module in model.modules()]
        try:
            model.eval()
            task.example(data)  # lazy layers draw their weights from the global RNG, as in a plain loop
        finally:
            for module, training in modes:
                module.training = training

    def adapt() -> None:
        with preserve_state(task.loss, task.device) if isinstance(task.loss, nn.Module) else nullcontext():
            task.adapt(tree_map_only(Tensor, Tensor.clone, data), size)

    return _smallest_batch(model, task.device, adapt, size)


def _smallest_batch(model: nn.Module, device: torch.device, forward: Callable[[], object], size: int) -> int:
    """2 if a BatchNorm could not train on one sample, and otherwise 1. `forward` runs a batch of this size."""
    values_per_channel = [2]

    def record(norm: nn.Module, args: tuple[Tensor, ...]) -> None:
        if norm.training and args:
            values_per_channel.append(args[0][0, 0].numel() * len(args[0]) // size)

    with ExitStack() as stack:
        for norm in (m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)):
            stack.enter_context(norm.register_forward_pre_hook(record))
        stack.enter_context(preserve_state(model, device))
        forward()
    return 2 if min(values_per_channel) == 1 else 1
