"""What `wlab doctor` measures on the training thread. It leaves the run as it was."""

from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wlab.engine.data.dataset import LoadFailure
from wlab.engine.inspection import suspects
from wlab.engine.inspection.module_graph import statistics_of
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.surgery.isolation import preserve_state
from wlab.surgery.layers import Layer
from wlab.surgery.plan import why_fixed
from wlab.surgery.rng import derive_seed, fork_rng
from wlab.surgery.tracing.tracer import OUTPUT

_DEEP = 3  # times the root mean square of the live neurons' outputs
_FLAT_BEYOND = {"tanh": 3.0, "sigmoid": 5.0}  # where the slope is a few hundredths of its largest


class LayerStats(NamedTuple):
    id: int
    title: str
    neurons: int
    dead: int
    buried: int  # the dead ones that lie so far below zero that no change in their inputs is likely to bring them back
    saturating_activation: str | None
    saturation: NDArray[Any] | None  # for each neuron, the share of its outputs on the flat part
    # These are None for a layer that does not train, and until they are measured.
    gradient: float | None  # the mean magnitude
    update: float | None  # one step's mean change, over the weights' mean magnitude


class DoctorStats(NamedTuple):
    step: int
    age: int  # samples trained on
    lr: float
    accuracy: float  # on the latest training batch
    layers: list[LayerStats]
    peak_update: tuple[float, float, int]  # the largest median over the layers, with its rate and step
    class_names: dict[int, str]
    records: dict[str, NDArray[Any]] | None  # of the training samples, if they have classes
    weighted: bool  # the loss has class weights
    ruined: list[str]  # running statistics that are not finite


def measure(state: State) -> DoctorStats:
    try:
        records = suspects.evidence(state)
    except Refused:
        records = None
    layers, peak_update, ruined = list[LayerStats](), (0.0, 0.0, 0), list[str]()
    if state.has("network"):
        layers, peak_update = _measure_layers(state), state.neurons.peak_update
        ruined = [name for name, buffer in statistics_of(state.network).items() if not buffer.isfinite().all()]
    return DoctorStats(
        step=state.step,
        age=state.age,
        lr=state.schedule.rate,
        accuracy=state.metrics.get("train-acc", 0),
        layers=layers,
        peak_update=peak_update,
        class_names=dict(enumerate(state.class_names or ())),
        records=records,
        weighted=any(getattr(state.task.loss, name, None) is not None for name in ("weight", "pos_weight")),
        ruined=ruined,
    )


def _measure_layers(state: State) -> list[LayerStats]:
    network = state.network
    saturation, deep = _activations(state)
    trained = {id(p) for group in network.optimizer.param_groups for p in group["params"]}
    layers, now, then = [], state.schedule.rate, state.neurons.updates_lr
    for layer in network.layers:
        rates = network.rates[layer.id]
        learns = not layer.unsupported and layer.weight.requires_grad and id(layer.weight) in trained
        learns &= bool((rates.reported() * ~rates.frozen_weights).any()) and network.graph.ran(layer)
        gradient, dead = None, state.neurons.dead(layer)
        if learns and (grad := layer.weight.grad) is not None:
            sizes = (grad.coalesce().values() if grad.is_sparse else grad).abs()
            gradient = float(sizes.sum(dtype=torch.float64) / (sizes != 0).sum().clamp(min=1))
        update = state.neurons.updates.get(layer.id) if learns and (then or not now) else None
        layers.append(
            LayerStats(
                *(
                    layer.id,
                    str(layer),
                    layer.neurons,
                    int(dead.sum()),
                    int((dead & deep.get(layer, False)).sum()),
                    layer.saturating_activation,
                ),
                *(saturation.get(layer), gradient, update and update * (now / then if then else 1)),
            )
        )
    return layers


def _activations(state: State) -> tuple[dict[Layer, NDArray[Any]], dict[Layer, NDArray[Any]]]:
    """On a batch of training samples: each neuron's saturation, and whether it lies deep below a ReLU's zero."""
    network, source = state.network, state.train.source
    saturation, deep = dict[Layer, NDArray[Any]](), dict[Layer, NDArray[Any]]()
    layers = [
        layer for layer in network.layers if layer.saturating_activation and why_fixed(network.graph, layer) != OUTPUT
    ]
    layers += [layer for layer in network.layers if state.neurons.dead(layer).any()]

    def note(layer: Layer, module: object, args: object, output: Tensor) -> None:
        axis = layer.output_axis(output) if layer.norm is None else layer.norm_axis
        values = output.movedim(axis, 0).reshape(layer.neurons, -1).float()
        if layer.saturating_activation:
            saturation[layer] = (values.abs() > _FLAT_BEYOND[layer.saturating_activation]).float().mean(1).cpu().numpy()
        elif (live := values[values.amax(1) > 0]).numel():
            deep[layer] = (values.amax(1) < -_DEEP * live.square().mean().sqrt()).cpu().numpy()

    data, allowed = None, np.flatnonzero(~state.train.denied)
    if layers and not source.stream and not source.own_batches:
        ids = allowed[np.linspace(0, len(allowed) - 1, state.settings.batch_size).astype(np.int64)]
        try:
            with fork_rng():
                data = source.load(ids, derive_seed(state.seed, "doctor"))
        except LoadFailure:  # training reports that; the example batch will do
            data = None
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(
                (layer.module if layer.norm is None else layer.norm).register_forward_hook(partial(note, layer))
            )
        if layers:
            with preserve_state(network.model, network.device), torch.no_grad():
                network.forward() if data is None else state.task.example(data)
    return saturation, deep
