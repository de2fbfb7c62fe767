"""Statistics for each neuron: its age, how often it triggers, how fast its weights move, and its importance."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median_low
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from wlab.engine.training.host_copies import to_host, to_host_soon
from wlab.surgery.freezing import NEW, Floats, carry
from wlab.surgery.layers import Ints, Layer, Part
from wlab.surgery.network import Network
from wlab.surgery.rollback.transaction import ABSENT, Transaction

DEAD_AFTER = 1000  # samples measured; also the length of each of the two buckets that make up the recent window
DEAD_BELOW = 0.001
MEASURE_EVERY = 32  # steps, once every neuron has been measured on DEAD_AFTER samples
DIFFERENCE_WINDOW = 50  # steps
# A wide row is sampled, so that the reference is no second copy of a large model. A tensor gives about
# DIFFERENCE_VALUES values, within these bounds for each neuron.
DIFFERENCE_VALUES = 2**16
MIN_COLUMNS, MAX_COLUMNS = 16, 256
IMPORTANCE_BATCHES = 16  # in its running mean
_OUTDATED_BATCHES = 1  # what the importance from before an edit of the weights still counts for

# The last axis of a count.
POSITIVE, OUTPUTS, TRIGGERED, SAMPLES = range(4)
Counts = dict[int, Floats]  # by layer id: (neurons, 4)


class _FunctionalCalls(TorchFunctionMode):
    """Sees the outputs of layers whose weight is used without their module, as in `F.linear(x, self.qkv.weight)`."""

    def __init__(self, layers: list[Layer], count: Callable[[Layer, Any, object, Any], None]) -> None:
        self._layers = {id(layer.weight): layer for layer in layers}
        self._count = count

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if len(args) > 1 and (layer := self._layers.get(id(args[1]))):
            convolution = "conv_transpose" if layer.axis else "conv"
            expected = "linear" if layer.kind == "linear" else convolution
            if getattr(func, "__name__", "").rstrip("123d") == expected:
                self._count(layer, layer.module, args, output)
        return output


class ActivationCounter:
    """Counts outputs above zero while it is attached. Nothing leaves the device until `take`."""

    def __init__(self, network: Network, attempt: Callable[..., object] | None = None) -> None:
        """The hooks run inside the user's forward pass. `attempt` calls each, and may catch its errors."""
        graph = network.graph
        self._hook: Callable[..., Any] = partial(attempt, self._count) if attempt else self._count
        self._layers = network.layers
        self._uncalled = [
            layer
            for layer in self._layers
            if layer.kind in ("linear", "conv") and layer.module not in graph.called and graph.ran(layer)
        ]
        self._seen: list[tuple[Layer, int, int, Tensor]] = []

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in self._layers:
                module = layer.module if layer.norm is None else layer.norm
                hooks.enter_context(module.register_forward_hook(partial(self._hook, layer)))
            if self._uncalled:
                hooks.enter_context(_FunctionalCalls(self._uncalled, self._hook))
            yield

    @contextmanager
    def muted(self) -> Iterator[None]:
        kept, self._seen = self._seen, []
        try:
            yield
        finally:
            self._seen = kept

    def _count(self, layer: Layer, module: Any, args: object, output: Any) -> None:
        while isinstance(output, tuple):  # attention, recurrent layers and PackedSequence put their values first
            output = output[0]
        if not isinstance(output, Tensor) or output.is_nested or not output.is_floating_point() or not output.numel():
            return
        axis = layer.output_axis(output) if layer.norm is None else layer.norm_axis % output.ndim
        if output.shape[axis] % layer.neurons:
            return
        positive = torch.gt(output.detach(), 0, out=torch.empty_like(output, dtype=torch.float32))
        if axis == 0:
            positive, axis = positive[None], 1
        elif layer.kind in ("attention", "recurrent") and output.ndim == 3 and not module.batch_first:
            positive = positive.transpose(0, 1)
        others = [d for d in range(1, positive.ndim) if d != axis]
        by_sample = positive.sum(others) if others else positive
        if by_sample.shape[1] != layer.neurons:  # both directions of a recurrent layer
            by_sample = by_sample.unflatten(1, (-1, layer.neurons)).sum(1)
        sums = torch.stack([by_sample.sum(0), by_sample.sign().sum(0)])
        self._seen.append((layer, output.numel() // layer.neurons, len(by_sample), sums))

    def clear(self) -> None:
        self._seen = []

    def start_copying(self, device: torch.device) -> None:
        """Copy the counts on this device to the host without waiting. The caller must sync it before `take`."""
        self._seen = [(*rest, to_host_soon(sums, device)) for *rest, sums in self._seen]  # type: ignore[misc]

    def take(self, batch_size: int) -> Counts:
        seen, self._seen = self._seen, []
        counts: Counts = {}
        for (layer, outputs, samples, _), sums in zip(seen, to_host([sums for *_, sums in seen])):
            count = counts.setdefault(layer.id, np.zeros((sums.shape[1], 4)))
            count[:, POSITIVE::2] += sums.numpy().T  # POSITIVE and TRIGGERED
            count[:, OUTPUTS::2] += outputs, samples  # OUTPUTS and SAMPLES
        for count in counts.values():
            if count[0, SAMPLES] > batch_size:  # it was called several times, or on the positions of a sequence
                count[:, TRIGGERED:] *= batch_size / count[0, SAMPLES]
        return counts


def _unmeasured(neurons: int, age: int) -> dict[str, NDArray[Any]]:
    names = ("eval_trigger_rate", "weight_difference", "bias_difference", "importance")
    unknown = {name: np.full(neurons, np.nan) for name in names}
    return unknown | {"born": np.full(neurons, age), "recent": np.zeros((neurons, 2, 4))}


class NeuronStats:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._arrays = {layer.id: _unmeasured(layer.neurons, 0) for layer in network.layers}
        self._references = {layer.id: self._sample(layer) for layer in network.layers}
        self._keys = {layer.id: np.arange(layer.neurons) for layer in network.layers}
        self._warming = True  # some neuron has been measured on fewer than DEAD_AFTER samples
        self.importance_batches = 0  # that have been measured since the last edit of the weights
        self._before_step = dict(self._references)  # the weights before a step whose update is being measured
        self.updates: dict[int, float] = {}  # by layer: that step's mean change, over the weights' mean magnitude
        self.updates_lr = 0.0  # the learning rate at which they were measured
        self.peak_update = (0.0, 0.0, 0)  # the largest median of `updates` so far, with its learning rate and step

    def _sample(self, layer: Layer) -> dict[str, Tensor]:
        return _sampled(layer)

    def keys(self, layer: Layer) -> Ints:
        """For each neuron, a number that stays with it when its id changes."""
        return self._keys[layer.id]

    def move_keys(self, tx: Transaction, layer: Layer, origins: Ints) -> None:
        old = self._keys[layer.id]
        tx.set_item(self._keys, layer.id, np.where(origins == NEW, old.max() + np.cumsum(origins == NEW), old[origins]))

    def wants(self, step: int) -> bool:
        """Whether this step should count activations."""
        return self._warming or step % MEASURE_EVERY == 0

    def add_training(self, counts: Counts) -> None:
        self._warming = False
        for layer, count in counts.items():
            recent = self._arrays[layer]["recent"]
            if (full := recent[:, 0, SAMPLES] >= DEAD_AFTER).any():
                recent[full, 1], recent[full, 0] = recent[full, 0], 0
            recent[:, 0] += count
            self._warming |= bool(recent[:, :, SAMPLES].sum(axis=1).min() < DEAD_AFTER)

    @property
    def importance_is_settled(self) -> bool:
        return self.importance_batches >= IMPORTANCE_BATCHES

    def wants_importance(self, step: int) -> bool:
        """It changes fast at the start of a run, so it is measured at least 8 times while the step count doubles."""
        every = MEASURE_EVERY if step >= 8 * MEASURE_EVERY else 1 << (step // 16).bit_length()
        return self.importance_batches < IMPORTANCE_BATCHES or step % every == 0

    def add_importance(self, by_layer: dict[int, Floats]) -> None:
        self.importance_batches = min(self.importance_batches + 1, IMPORTANCE_BATCHES)
        for layer, new in by_layer.items():
            old = self._arrays[layer]["importance"]
            mean = old + (new - old) / self.importance_batches
            self._arrays[layer]["importance"] = np.where(np.isnan(mean), np.fmax(old, new), mean)

    def importance(self, layer: Layer) -> Floats:
        """The mean would take many batches to show that a neuron has died."""
        return np.where(self.dead(layer), 0.0, self._arrays[layer.id]["importance"])

    def set_evaluation(self, counts: Counts) -> None:
        for layer, count in counts.items():
            self._arrays[layer]["eval_trigger_rate"] = count[:, POSITIVE] / count[:, OUTPUTS]

    def _measures_next_update(self, step: int, lr: float) -> bool:
        """The size of an update is measured at the end of some windows, and when the learning rate has moved far."""
        if _ends_window(step + 1) and (step < 200 or (step + 1) % 200 == 0):
            return True
        return not self.updates_lr / 2 <= lr <= self.updates_lr * 2 and not self._before_step

    def rests_after(self, step: int, lr: float) -> bool:
        """Whether `after_step` has nothing to do."""
        if step > DIFFERENCE_WINDOW and 0 < step % DIFFERENCE_WINDOW < DIFFERENCE_WINDOW - 1:
            return not self._before_step and self.updates_lr / 2 <= lr <= self.updates_lr * 2
        return not (_ends_window(step) or self._before_step or self._measures_next_update(step, lr))

    def after_step(self, step: int, lr: float) -> None:
        if self.rests_after(step, lr):
            return
        window_ends, measure_next = _ends_window(step), self._measures_next_update(step, lr)
        now = {layer.id: self._sample(layer) for layer in self._network.layers}
        if window_ends:
            self._close_window(now)
        if self._before_step:
            self._measure_updates(now, step, lr)
        if measure_next:
            self._before_step = dict(now)

    def _measure_updates(self, now: dict[int, dict[str, Tensor]], step: int, lr: float) -> None:
        before, self._before_step = self._before_step, {}
        self.updates_lr = lr
        ratios = {}
        for layer, sampled in before.items():
            if (old := sampled.get("weight_difference")) is not None:
                change = (now[layer]["weight_difference"] - old).abs()
                moved = change.any(dim=1) | ~change.any()  # frozen and dead neurons would dilute the mean
                ratios[layer] = change.sum() / (old.abs().sum(1) * moved).sum().clamp(min=1e-30)
        self.updates.update(zip(ratios, map(float, to_host(list(ratios.values())))))
        if moving := [ratio for ratio in self.updates.values() if ratio]:
            self.peak_update = max(self.peak_update, (median_low(moving), lr, step))

    def _close_window(self, sampled: dict[int, dict[str, Tensor]]) -> None:
        differences = {}
        for layer in self._network.layers:
            now = sampled[layer.id]
            for name, new in now.items():
                old = self._references[layer.id][name].to(new.device)
                if old.shape != new.shape:  # an older version sampled more columns, so this window is not measured
                    continue
                scale = torch.maximum(old.norm(dim=1), new.norm(dim=1)).clamp(min=1e-30)
                differences[layer.id, name] = (new - old).norm(dim=1) / scale
            self._references[layer.id] = now
        for (layer_id, name), difference in zip(differences, to_host(list(differences.values()))):
            self._arrays[layer_id][name] = difference.numpy().astype(np.float64)

    def follow(self, tx: Transaction, layer: Layer, origins: Ints | None, age: int) -> None:
        """Update the statistics after an edit of a layer. `origins` gives each neuron's old position, or NEW."""
        if layer.kind == "heads":
            return
        if origins is not None:
            fills = {name: array.flat[0] for name, array in _unmeasured(1, age).items()}
            moved = {name: carry(array, origins, fills[name]) for name, array in self._arrays[layer.id].items()}
            tx.set_item(self._arrays, layer.id, moved)
            tx.set_attribute(self, "_warming", True)
        tx.set_attribute(self, "importance_batches", min(self.importance_batches, _OUTDATED_BATCHES))
        tx.set_item(self._references, layer.id, self._sample(layer))
        tx.set_item(self._before_step, layer.id, ABSENT)

    def forget_triggers(self, tx: Transaction, layer: Layer, neurons: Ints) -> None:
        if layer.kind == "heads":
            return
        arrays = {name: array.copy() for name, array in self._arrays[layer.id].items()}
        arrays["recent"][neurons] = 0
        arrays["eval_trigger_rate"][neurons] = arrays["importance"][neurons] = np.nan
        tx.set_item(self._arrays, layer.id, arrays)
        tx.set_attribute(self, "_warming", True)

    def dead(self, layer: Layer) -> NDArray[np.bool_]:
        count = self._arrays[layer.id]["recent"].sum(axis=1)
        silent = count[:, TRIGGERED] < DEAD_BELOW * count[:, SAMPLES]
        return np.asarray(silent & (count[:, SAMPLES] >= DEAD_AFTER) & layer.rectified)

    def columns(self, layer: Layer, age: int) -> dict[str, NDArray[Any]]:
        """The layer's table for `wlab.where`. The arrays are the caller's own."""
        arrays, rates = self._arrays[layer.id], self._network.rates[layer.id]
        ids = np.arange(layer.neurons)
        count = arrays["recent"].sum(axis=1)
        norms = np.full(len(ids), np.nan)
        if not layer.unsupported:
            norms = layer.weight_norms().numpy()
        return {
            "id": ids,
            "age": age - arrays["born"],
            "trigger_rate": count[:, POSITIVE] / np.where(count[:, OUTPUTS] > 0, count[:, OUTPUTS], np.nan),
            "eval_trigger_rate": arrays["eval_trigger_rate"].copy(),
            "dead": self.dead(layer),
            "frozen": rates.frozen,
            "lr": rates.reported(),
            "weight_norm": norms,
            "weight_difference": arrays["weight_difference"].copy(),
            "bias_difference": arrays["bias_difference"].copy(),
            "importance": self.importance(layer),
            "frozen_weights": rates.frozen_weights | rates.frozen,
            "frozen_bias": rates.frozen_bias | rates.frozen,
            "frozen_inputs": np.zeros_like(ids) if rates.frozen_links is None else rates.frozen_links.sum(axis=1),
        }

    def state_dict(self) -> dict[str, Any]:
        arrays = {layer: dict(own) for layer, own in self._arrays.items()}
        # Apart, since the first release fails on a name in "arrays" that it does not know.
        importance = {layer: own.pop("importance") for layer, own in arrays.items()}
        return {
            "arrays": arrays,
            "importance": importance,
            "references": self._references,
            "warming": self._warming,
            "keys": self._keys,
            "updates": self.updates,
            "updates_lr": self.updates_lr,
            "peak_update": self.peak_update,
            "importance_batches": self.importance_batches,
        }

    def load_state_dict(self, state: dict[str, Any], tx: Transaction) -> None:
        tx.preserve_attributes(self)
        self._arrays = {layer: _unmeasured(len(own["born"]), 0) | own for layer, own in state["arrays"].items()}
        for layer, importance in state.get("importance", {}).items():
            self._arrays[layer]["importance"] = importance
        self.importance_batches = state.get("importance_batches", 0)
        # A checkpoint of a sharded model has none.
        self._references = state["references"] or {layer.id: self._sample(layer) for layer in self._network.layers}
        self._warming = state["warming"]
        self._keys = state["keys"]
        self.updates = state.get("updates", {})
        self.updates_lr = state.get("updates_lr", 0.0)
        self.peak_update = state.get("peak_update", (0.0, 0.0, 0))
        self._before_step = {}


def _ends_window(step: int) -> bool:
    """The first windows end at powers of two, so that there is soon a weight difference to show."""
    return step % DIFFERENCE_WINDOW == 0 or (step < DIFFERENCE_WINDOW and not step & (step - 1))


def sample_stride(layer: Layer, part: Part) -> int:
    """The step between those of a neuron's values in this tensor that are sampled."""
    return math.ceil(part.width / min(MAX_COLUMNS, max(MIN_COLUMNS, DIFFERENCE_VALUES // layer.neurons)))


def _sampled(layer: Layer) -> dict[str, Tensor]:
    """A copy of the layer's weights and biases, with a row for each neuron and some of each tensor's columns."""
    if layer.unsupported:
        return {}
    found: dict[str, list[Tensor]] = {}
    for part in layer.parts():
        if part.role in ("weight", "bias"):
            rows = part.rows().reshape(layer.neurons, -1)
            rows = rows[:, :: sample_stride(layer, part)]
            found.setdefault(f"{part.role}_difference", []).append((rows.abs() if rows.is_complex() else rows).float())
    return {name: torch.cat(blocks, dim=1) for name, blocks in found.items()}
