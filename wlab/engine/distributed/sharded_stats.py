"""The neuron statistics of a sharded model. Each rank follows its own weights, and the ranks add up their sums."""

from collections.abc import Iterator
from statistics import median_low
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wlab.engine.training.neuron_stats import NeuronStats, sample_stride
from wlab.engine.training.state import State
from wlab.surgery.freezing import Floats
from wlab.surgery.layers import Layer, Part
from wlab.surgery.rollback.transaction import Transaction
from wlab.surgery.sharding.network import ShardedNetwork
from wlab.surgery.sharding.parts import ShardedPart

Samples = dict[int, dict[str, Tensor]]  # by layer, and by the key that `_pieces` gives
# The sums that are taken over each neuron's weights, from an old sample and a new one.
CHANGE_SQUARED, OLD_SQUARED, NEW_SQUARED, CHANGE, OLD = range(5)


class ShardedNeuronStats(NeuronStats):
    """Only rank 0 has the counts of activations. It orders a measurement of the weights at the next boundary."""

    _network: ShardedNetwork

    def __init__(self, network: ShardedNetwork) -> None:
        super().__init__(network)
        self._due: tuple[int, float] | None = None  # the step and its learning rate

    def wants(self, step: int) -> bool:
        """Counting in compiled code takes another forward pass, which would gather the weights again."""
        return not self._network.compiled and super().wants(step)

    def after_step(self, step: int, lr: float) -> None:
        self._due = None if self.rests_after(step, lr) else (step, lr)

    def catch_up(self) -> None:
        due, self._due = self._due, None
        if due:
            with Transaction() as tx:
                self._network.ranks.change(tx, _measure, *due)

    def _sample(self, layer: Layer) -> dict[str, Tensor]:
        return {
            key: part.rows().reshape(neurons.stop - neurons.start, -1)[:, ::stride].to(torch.float32, copy=True)
            for key, _, neurons, part, stride in _pieces(layer)
        }

    def _sums(self, old: Samples, new: Samples) -> dict[tuple[int, str], Floats]:
        """By layer and column of `wlab neurons`: (5, neurons), over all ranks."""
        own: dict[tuple[int, str], Floats] = {}
        for layer in (layer for layer in self._network.layers if layer.id in old):
            for key, column, neurons, *_ in _pieces(layer):
                before, after = old[layer.id][key], new[layer.id][key]
                change = after - before
                terms = (change.square(), before.square(), after.square(), change.abs(), before.abs())
                sums = own.setdefault((layer.id, column), np.zeros((len(terms), layer.neurons)))
                sums[:, neurons] += torch.stack([term.sum(1) for term in terms]).cpu().numpy()
        total: dict[tuple[int, str], Floats] = {}
        for of_one_rank in self._network.ranks.exchange(own):
            total |= {key: total.get(key, 0) + sums for key, sums in of_one_rank.items()}
        return total

    def _close_window(self, sampled: Samples) -> None:
        for (layer, column), sums in self._sums(self._references, sampled).items():
            scale = np.maximum(sums[OLD_SQUARED], sums[NEW_SQUARED]).clip(min=1e-60)
            self._arrays[layer][column] = np.sqrt(sums[CHANGE_SQUARED] / scale)
        self._references = dict(sampled)

    def _measure_updates(self, now: Samples, step: int, lr: float) -> None:
        before, self._before_step = self._before_step, {}
        self.updates_lr = lr
        for (layer, column), sums in self._sums(before, now).items():
            if column == "weight_difference":
                moved = (sums[CHANGE] > 0) | (not sums[CHANGE].any())  # frozen and dead neurons would dilute the mean
                self.updates[layer] = float(sums[CHANGE].sum() / max(sums[OLD][moved].sum(), 1e-30))
        if moving := [ratio for ratio in self.updates.values() if ratio]:
            self.peak_update = max(self.peak_update, (median_low(moving), lr, step))

    def state_dict(self) -> dict[str, Any]:
        """The samples of the weights belong to one way of sharding, so a load starts their window anew."""
        return super().state_dict() | {"references": {}}

    def load_state_dict(self, state: dict[str, Any], tx: Transaction) -> None:
        tx.set_attribute(self, "_due", None)
        self._network.ranks.change(tx, _load, state | {"references": {}})


def _measure(state: State, tx: Transaction, step: int, lr: float) -> None:
    tx.preserve_attributes(state.neurons)
    NeuronStats.after_step(state.neurons, step, lr)


def _load(state: State, tx: Transaction, saved: dict[str, Any]) -> None:
    NeuronStats.load_state_dict(state.neurons, saved, tx)


def _pieces(layer: Layer) -> Iterator[tuple[str, str, slice, Part, int]]:
    """This rank's weights and biases, each with a key, its column, its neurons, and the stride of its sample."""
    for place, part in enumerate([] if layer.unsupported else layer.parts()):
        if part.role not in ("weight", "bias"):
            continue
        held: list[tuple[slice, Part]] = [(slice(0, layer.neurons), part)]
        if isinstance(part, ShardedPart):
            held = [(piece.neurons, piece.part) for piece in part.pieces()]
        stride = sample_stride(layer, part)
        for number, (neurons, own) in enumerate(held):
            yield f"{place}/{number}", f"{part.role}_difference", neurons, own, stride
