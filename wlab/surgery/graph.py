"""Which indices of which tensors must change together.

Every index along every axis of the model's tensors has an integer label. Labels that meet in the forward pass are
joined, and a class of joined labels is a *unit*: what must be removed, copied or moved as one.
"""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from wlab.surgery.layers import NORMS, Ints, Layer, Mask

MIXED = -1


class Axis(NamedTuple):
    """The labels along one axis of a tensor in the forward pass."""

    labels: Ints
    # For each index, the label of the one neuron that produced it, or MIXED. None while it is still a parameter.
    sources: Ints | None = None


class Slot(NamedTuple):
    """One axis of a parameter or buffer. Its labels are consecutive."""

    name: str
    tensor: Tensor
    axis: int
    start: int
    size: int

    @property
    def labels(self) -> Ints:
        return np.arange(self.start, self.start + self.size, dtype=np.int64)


class Graph:
    def __init__(self, model: nn.Module, layers: list[Layer]) -> None:
        self.slots: list[Slot] = []
        self.reads: dict[int, Axis] = {}  # by a weight's slot (its start): the activation summed along that axis
        self.norm_inputs: dict[nn.Module, Ints] = {}
        self.normalised: list[Ints] = []  # axes that a mean or a variance is taken over
        self.ran: set[int] = set()  # layer ids
        self.shapes: list[tuple[int, ...]] = []  # of the outputs, in both modes
        self.outputs: list[Tensor] = []  # in eval mode; empty if they are random
        self.precision = 0.0  # the coarsest floating-point step that was computed with
        self._count = 0
        self._joins: list[tuple[Ints, Ints]] = []
        self._pins: list[tuple[Ints, str]] = []
        self._label(model, layers)
        self._starts = [slot.start for slot in self.slots]
        self._by_axis = {(id(slot.tensor), slot.axis): slot for slot in self.slots}

    def _label(self, model: nn.Module, layers: list[Layer]) -> None:
        # An axis of size 1 usually broadcasts. These are the ones that are real, and may grow.
        axes = {id(p): range(min(p.ndim, 2)) for layer in layers for p in layer.module.parameters()}
        for norm in (m for m in model.modules() if isinstance(m, NORMS)):
            axes |= {id(t): range(1) for t in (*norm.parameters(), *norm.buffers()) if t.ndim == 1}
        # Non-persistent buffers stay unlabelled: a rotary table would join every head to every other.
        persistent = {id(t) for t in model.state_dict(keep_vars=True).values()}
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if id(tensor) in persistent and tensor.is_floating_point():
                for axis in axes.get(id(tensor)) or [d for d, size in enumerate(tensor.shape) if size > 1]:
                    self.slots.append(Slot(name, tensor, axis, self._count, tensor.shape[axis]))
                    self._count += tensor.shape[axis]

    def join(self, a: Ints, b: Ints) -> None:
        if a is not b:
            left, right = np.broadcast_arrays(a, b)
            self._joins.append((left.ravel(), right.ravel()))

    def pin(self, labels: Ints, reason: str) -> None:
        """Forbid any change to these labels' units. Of several reasons, the last is the one given."""
        self._pins.append((labels, reason))

    def fixed(self, size: int, reason: str) -> Axis:
        """Labels for indices that belong to no neuron."""
        labels = np.arange(self._count, self._count + size, dtype=np.int64)
        self._count += size
        self.pin(labels, reason)
        return Axis(labels, np.full(size, MIXED))

    def close(self) -> None:
        """Work out the units. Each is named by its smallest label."""
        self.unit: Ints = np.arange(self._count, dtype=np.int64)
        if self._joins:
            left, right = (np.concatenate(side) for side in zip(*self._joins))
            while (apart := self.unit[left] != self.unit[right]).any():
                left, right = self.unit[left[apart]], self.unit[right[apart]]
                np.minimum.at(self.unit, np.maximum(left, right), np.minimum(left, right))
                while not np.array_equal(shorter := self.unit[self.unit], self.unit):
                    self.unit = shorter
        self._joins = []
        self._reason = np.full(self._count, -1)
        for i, (labels, _) in enumerate(self._pins):
            self._reason[self.unit[labels]] = i

    def slot(self, tensor: Tensor, axis: int) -> Slot | None:
        return self._by_axis.get((id(tensor), axis))

    def whole_slot(self, labels: Ints) -> Slot | None:
        """The slot that these labels are, complete and in order."""
        slot = self.slots[bisect_right(self._starts, int(labels[0])) - 1]
        return slot if np.array_equal(slot.labels, labels) else None

    def neuron_slot(self, layer: Layer) -> Slot | None:
        return None if layer.unsupported or layer.kind == "recurrent" else self.slot(layer.weight, layer.axis)

    def input_slot(self, layer: Layer) -> Slot | None:
        return None if layer.unsupported else self.slot(layer.weight, 1 - layer.axis)

    def units(self, slot: Slot) -> Ints:
        return self.unit[slot.start : slot.start + slot.size]

    def pinned(self, units: Ints) -> Mask:
        mask: Mask = self._reason[units] >= 0
        return mask

    def pin_reason(self, units: Ints) -> str | None:
        last = int(self._reason[units].max())
        return self._pins[last][1] if last >= 0 else None

    def is_normalised(self, units: Ints) -> bool:
        return any(np.isin(self.unit[labels], units).any() for labels in self.normalised)

    def read_by(self, layer: Layer) -> Axis | None:
        """The activation that a layer reads: a label for each of its input features."""
        slot = self.input_slot(layer)
        return self.reads.get(slot.start) if slot else None

    def incoming(self, layer: Layer) -> Ints:
        """For each input feature, the position of its incoming neuron. After a flatten, many features share one."""
        read = self.read_by(layer)
        if read is None or len(read.labels) != layer.inputs:
            return np.arange(layer.inputs, dtype=np.int64)
        _, first, inverse = np.unique(read.labels, return_index=True, return_inverse=True)
        positions: Ints = np.argsort(np.argsort(first))[inverse]
        return positions
