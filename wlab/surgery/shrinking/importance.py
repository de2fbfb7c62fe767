"""How much the loss depends on each neuron.

To first order, removing a neuron changes the loss by its activation times the gradient at that activation. That equals
the sum of weight times gradient over the weights that read it, so it needs no hooks and works for any loss. A neuron's
importance is the mean square of that over batches, and 1 is the mean of the model's neurons.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from wlab.surgery.freezing import Floats
from wlab.surgery.layers import Layer
from wlab.surgery.network import Network

_BLOCK = 2**20  # elements of a weight that are multiplied at once


class Importance:
    """For one trace of the model. Its arrays have a value for each label, which is that of the label's unit."""

    def __init__(self, network: Network) -> None:
        graph = self.graph = network.graph
        slots = [slot for layer in network.by_id.values() if (slot := graph.neuron_slot(layer))]
        self._neuron_units = np.concatenate([np.zeros(0, np.int64), *map(graph.units, slots)])
        is_neuron = np.zeros(len(graph.unit), dtype=bool)
        is_neuron[self._neuron_units] = True
        self._reading = [
            slot
            for slot in graph.slots
            if slot.start in graph.reads and slot.axis >= 0 and is_neuron[graph.units(slot)].any()
        ]
        self.weights = [slot.tensor for slot in self._reading]
        self._read_units = np.concatenate([np.zeros(0, np.int64), *map(graph.units, self._reading)])

    @torch.no_grad()
    def products(self, gradients: Sequence[Tensor | None], device: torch.device) -> Tensor:
        """From a gradient for each of `weights`. It stays on the device, and is NaN where there is no gradient."""
        sums = [torch.zeros(0, device=device)]
        for slot, gradient in zip(self._reading, gradients):
            if gradient is None or gradient.layout != torch.strided or gradient.shape != slot.tensor.shape:
                sums.append(torch.full((slot.size,), torch.nan, device=device))
            else:
                sums.append(_sum_of_products(slot.tensor, gradient, slot.axis).to(device))
        return torch.cat(sums)

    def of_batch(self, products: Tensor) -> Floats | None:
        """NaN where nothing that reads the unit has a gradient. None if the batch says nothing."""
        values = products.numpy().astype(np.float64)
        units, size = self._read_units[known := ~np.isnan(values)], len(self.graph.unit)
        squares = np.full(size, np.nan)
        squares[units] = np.bincount(units, values[known], size)[units] ** 2
        of_neurons = squares[self._neuron_units]
        of_neurons = of_neurons[~np.isnan(of_neurons)]
        if not len(of_neurons) or not 0 < (mean := of_neurons.mean()) < np.inf:
            return None
        # Each batch counts alike, so that neither a GradScaler nor the early steps' larger gradients weigh in.
        return np.asarray(squares[self.graph.unit] / mean)

    def of_layer(self, by_label: Floats, layer: Layer) -> Floats:
        slot = self.graph.neuron_slot(layer)
        return by_label[slot.labels] if slot else np.full(layer.neurons, np.nan)

    def from_layers(self, by_layer: dict[Layer, Floats]) -> Floats:
        by_unit = np.full(len(self.graph.unit), np.nan)
        for layer, values in by_layer.items():
            if slot := self.graph.neuron_slot(layer):
                np.fmax.at(by_unit, self.graph.units(slot), values)
        return by_unit[self.graph.unit]


def _sum_of_products(weight: Tensor, gradient: Tensor, axis: int) -> Tensor:
    """Over every axis but one, a block of rows at a time, so that no copy of a large weight is made."""
    others = [dim for dim in range(weight.ndim) if dim != axis]
    rows = max(1, _BLOCK * len(weight) // weight.numel())
    blocks = []
    for values, gradients in zip(weight.split(rows), gradient.split(rows)):
        product = values.float() * gradients.float()
        blocks.append(product.sum(others) if others else product)
    return torch.stack(blocks).sum(0) if axis else torch.cat(blocks)
