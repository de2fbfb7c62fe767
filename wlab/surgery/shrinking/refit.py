"""Lets the inputs that a layer keeps stand in for those that it is about to lose.

If a removed input is about `sum(c * kept inputs) + offset`, the layer computes nearly the same as before once the
removed input's weights have been added, times `c`, to those of the kept inputs, and times `offset` to the bias.
`input_moments.py` finds these coefficients.
"""

import base64
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from wlab.surgery.layers import Layer, Part, index_on
from wlab.surgery.network import Network
from wlab.surgery.optimizers.state import group_of
from wlab.surgery.rollback.transaction import Transaction

# Each of these applies the weight to its input as it is. A subclass with a `forward` of its own may not.
_PLAIN_FORWARDS = (nn.Linear.forward, nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward)


@dataclass
class Refit:
    """For one block of a layer's inputs, which begins at `start`."""

    layer: int
    start: int
    removed: list[int]  # counted from `start`
    coefficients: NDArray[np.float16]  # (removed inputs, kept inputs + 1). The last column is the offset

    def to_dict(self) -> dict[str, Any]:
        coefficients = base64.b64encode(self.coefficients.astype("<f2").tobytes()).decode()
        return {"layer": self.layer, "start": self.start, "removed": self.removed, "coefficients": coefficients}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Refit":
        coefficients = np.frombuffer(base64.b64decode(stored["coefficients"]), "<f2").astype(np.float16)
        return cls(
            stored["layer"], stored["start"], stored["removed"], coefficients.reshape(len(stored["removed"]), -1)
        )


def refitted_parts(layer: Layer) -> list[Part]:
    """The weight, and the bias if it is a parameter. One that a parametrisation computes cannot be written."""
    return [part for part in layer.parts() if part.role in ("weight", "bias")]


def refittable(network: Network) -> list[Layer]:
    """The layers that training changes anyway, and whose weight and bias have no other use."""
    uses: dict[Tensor, int] = defaultdict(int)
    for module in network.model.modules():
        for parameter in module.parameters(recurse=False):
            uses[parameter] += 1

    def is_plain(layer: Layer) -> bool:
        is_transformers_conv1d = layer.kind == "linear" and layer.axis == 1
        has_plain_forward = type(layer.module).forward in _PLAIN_FORWARDS or is_transformers_conv1d
        slot = network.graph.neuron_slot(layer)
        return has_plain_forward and layer.groups == 1 and slot is not None and slot.start not in network.graph.reads

    def is_free(layer: Layer) -> bool:
        return all(
            uses[part.tensor] == 1
            and part.tensor.requires_grad
            and group_of(network.optimizer, part.tensor).get("lr", 0) != 0
            and network.rates[layer.id].of_part(part)[1].all()
            for part in refitted_parts(layer)
        )

    return [layer for layer in network.layers if is_plain(layer) and is_free(layer)]


def apply(network: Network, tx: Transaction, refits: list[Refit]) -> None:
    """Call this before the removal. An EMA and the other copies of the weights are refitted from their own values."""
    by_layer: dict[int, list[Refit]] = defaultdict(list)
    for refit in refits:
        by_layer[refit.layer].append(refit)
    for number, own in by_layer.items():
        layer = network.layers[number]
        tensors = [part.tensor for part in refitted_parts(layer)]
        add = partial(_add, own, layer.axis)
        add(*map(tx.writable, tensors))
        if layer.weight in network.ema.of:
            add(*(tx.writable(network.ema.of[tensor]) for tensor in tensors if tensor in network.ema.of))
        network.followers.change(tx, tensors, add)


def _add(refits: list[Refit], neuron_axis: int, weight: Tensor, bias: Tensor | None = None) -> None:
    weight = weight.movedim(neuron_axis, 0)  # (neurons, inputs, *kernel)
    dtype = torch.promote_types(weight.dtype, torch.float32)
    for refit in refits:
        removed = refit.start + np.array(refit.removed)
        kept = np.setdiff1d(refit.start + np.arange(sum(refit.coefficients.shape) - 1), removed)
        columns = weight.index_select(1, index_on(weight, removed)).to(dtype).movedim(1, -1)
        # The product rounds by the memory order, and a replay must give the same bits.
        coefficients = torch.from_numpy(refit.coefficients).to(weight.device, dtype).contiguous()
        added = columns.new_empty(*columns.shape[:-1], len(kept) + 1)  # (neurons, *kernel, kept inputs + 1)
        torch.matmul(columns, coefficients, out=added)  # with `out`, a script's autocast does not apply
        weight.index_add_(1, index_on(weight, kept), added[..., :-1].movedim(-1, 1).to(weight.dtype))
        if bias is not None:
            bias.add_(added[..., -1].reshape(len(bias), -1).sum(1).to(bias))
