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
from wlab.engine.inspection.doctor.progress import why_loss_is_not_progress
from wlab.engine.inspection.module_graph import statistics_of
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.surgery.isolation import preserve_state
from wlab.surgery.layers import Layer
from wlab.surgery.optimizers.combined import trained_by
from wlab.surgery.reshaping.plan import why_fixed
from wlab.surgery.rng import derive_seed, fork_rng
from wlab.surgery.tracing.tracer import OUTPUT

_FAR_BELOW_ZERO = 3  # in multiples of the root mean square of the live neurons' outputs
_FLAT_BEYOND = {"tanh": 3.0, "sigmoid": 5.0}  # where the slope is a few hundredths of its largest


class LayerStats(NamedTuple):
    id: int
    title: str
    neurons: int
    dead: int
    far_below_zero: int  # dead neurons whose pre-activations are so negative that they are unlikely to recover
    saturating_activation: str | None
    saturation: NDArray[Any] | None  # for each neuron, the share of its outputs where the activation is flat
    # These are None for a layer that does not train, and until they are measured.
    gradient: float | None  # the mean magnitude
    update: float | None  # one step's mean change, over the weights' mean magnitude


class DoctorStats(NamedTuple):
    step: int
    age: int  # samples trained on
    lr: float
    accuracy: float  # on the latest training batch
    layers: list[LayerStats]
    peak_update: tuple[float, float, int]  # the largest median over the layers, with its learning rate and step
    class_names: dict[int, str]
    records: dict[str, NDArray[Any]] | None  # of the training samples, if they have classes
    weighted: bool  # the loss has class weights
    non_finite_buffers: list[str]  # running statistics that are not finite
    why_loss_is_not_progress: str | None
    sharded: bool = False  # so no batch was run to measure the activations


def measure(state: State) -> DoctorStats:
    try:
        records = suspects.evidence(state)
    except Refused:
        records = None
    layers: list[LayerStats] = []
    peak_update = (0.0, 0.0, 0)
    non_finite_buffers: list[str] = []
    if state.has("network"):
        layers = _measure_layers(state)
        peak_update = state.neurons.peak_update
        non_finite_buffers = [
            name for name, buffer in statistics_of(state.network).items() if not buffer.isfinite().all()
        ]
    return DoctorStats(
        step=state.step,
        age=state.age,
        lr=state.schedule.rate,
        accuracy=(state.old_metrics | state.metrics).get("train-acc", 0),
        layers=layers,
        peak_update=peak_update,
        class_names=dict(enumerate(state.class_names or ())),
        records=records,
        weighted=any(getattr(state.task.loss, name, None) is not None for name in ("weight", "pos_weight")),
        non_finite_buffers=non_finite_buffers,
        why_loss_is_not_progress=why_loss_is_not_progress(state),
        sharded=state.sharded is not None,
    )


def _measure_layers(state: State) -> list[LayerStats]:
    network = state.network
    saturation, far_below_zero = _activations(state)
    trained = set(map(id, trained_by(network.optimizer)))
    lr, lr_when_measured = state.schedule.rate, state.neurons.updates_lr
    layers = []
    for layer in network.layers:
        rates = network.rates[layer.id]
        learns = not layer.unsupported and layer.weight.requires_grad and id(layer.weight) in trained
        learns &= bool((rates.reported() * ~rates.frozen_weights).any()) and network.graph.ran(layer)
        dead = state.neurons.dead(layer)
        gradient = None
        if learns and (grad := layer.weight.grad) is not None:
            if state.sharded:
                grad = layer.parts()[0].read(np.arange(layer.neurons), gradients=True)
            gradient = _mean_magnitude(grad.coalesce().values() if grad.is_sparse else grad)
        # An update that was measured at a learning rate of 0 says nothing about another learning rate.
        update = state.neurons.updates.get(layer.id) if learns and (lr_when_measured or not lr) else None
        if update and lr_when_measured:
            update = update * (lr / lr_when_measured)
        layers.append(
            LayerStats(
                id=layer.id,
                title=str(layer),
                neurons=layer.neurons,
                dead=int(dead.sum()),
                far_below_zero=int((dead & far_below_zero.get(layer, False)).sum()),
                saturating_activation=layer.saturating_activation,
                saturation=saturation.get(layer),
                gradient=gradient,
                update=update,
            )
        )
    return layers


def _mean_magnitude(values: Tensor) -> float:
    """Of the values that are not 0. It divides first, since their sum may overflow."""
    count = values.count_nonzero().clamp(min=1)
    return float(values.abs().float().div_(count).sum())


def _activations(state: State) -> tuple[dict[Layer, NDArray[Any]], dict[Layer, NDArray[Any]]]:
    """Measure, on one training batch, each neuron's saturation and whether it stays far below a ReLU's zero."""
    network, source = state.network, state.train.source
    saturation: dict[Layer, NDArray[Any]] = {}
    far_below_zero: dict[Layer, NDArray[Any]] = {}
    layers = [
        layer for layer in network.layers if layer.saturating_activation and why_fixed(network.graph, layer) != OUTPUT
    ]
    layers += [layer for layer in network.layers if state.neurons.dead(layer).any()]
    if not layers or state.sharded:
        return saturation, far_below_zero

    def measure_output(layer: Layer, module: object, args: object, output: Tensor) -> None:
        axis = layer.output_axis(output) if layer.norm is None else layer.norm_axis
        values = output.movedim(axis, 0).reshape(layer.neurons, -1).float()
        if layer.saturating_activation:
            saturation[layer] = (values.abs() > _FLAT_BEYOND[layer.saturating_activation]).float().mean(1).cpu().numpy()
        elif (live := values[values.amax(1) > 0]).numel():
            far_below_zero[layer] = (values.amax(1) < -_FAR_BELOW_ZERO * live.square().mean().sqrt()).cpu().numpy()

    data = None
    if not source.stream and not source.own_batches:
        allowed = np.flatnonzero(~state.train.denied)
        ids = allowed[np.linspace(0, len(allowed) - 1, state.settings.batch_size).astype(np.int64)]
        try:
            with fork_rng():
                data = source.load(ids, derive_seed(state.seed, "doctor"))
        except LoadFailure:  # training reports that; the example batch will do
            data = None
    with ExitStack() as stack:
        for layer in layers:
            module = layer.module if layer.norm is None else layer.norm
            stack.enter_context(module.register_forward_hook(partial(measure_output, layer)))
        with preserve_state(network.model, network.device), torch.no_grad():
            if data is None:
                network.forward()
            else:
                state.task.example(data)
    return saturation, far_below_zero
