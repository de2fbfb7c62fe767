"""Which indices of which tensors must change together.

Every index along every axis of the model's tensors has an integer label. Labels that meet in the forward pass are
joined, and a class of joined labels is a *unit*: what must be removed, copied or moved as one.
"""

import zlib
from bisect import bisect_right
from collections import Counter
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from wlab.surgery.layers import Ints, Layer, Mask, is_norm
from wlab.surgery.tracing.hidden_state import Place
from wlab.surgery.tracing.planes import MIXED, Plane, Planes

NEURONS, COLUMNS = -1, -2  # in place of an axis: a layer's neurons or inputs, where no axis of its weight is just that


class Coupling(IntEnum):
    """How tightly labels are joined. Each kind's classes are made of those of the kinds before it."""

    SAME = 0  # they are one neuron, as a row and the column that reads it
    TOGETHER = 1  # they can only move as one, as the neurons of a head
    IN_STEP = 2  # they keep two sizes equal, as the halves of a chunk; sorting is free of this
    SQUARE = 3  # a guess for when all else fails: an attention block is as wide as its input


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


class Mark(NamedTuple):
    """Labels that an op tells apart by position, as a slice does, and the piece that each falls in."""

    key: int  # the same in every trace
    labels: Ints
    pieces: Ints
    reason: str

    def codes(self) -> NDArray[np.uint64]:
        return scrambled(self.pieces + (self.key << 24))


def scrambled(numbers: NDArray[np.integer]) -> NDArray[np.uint64]:
    """A hash whose sums tell multisets apart."""
    codes = numbers.astype(np.uint64) + np.uint64(1)
    for _ in range(2):
        codes *= np.uint64(0x9E3779B97F4A7C15)
        codes ^= codes >> np.uint64(29)
    return codes


class Graph:
    def __init__(self, model: nn.Module, layers: list[Layer]) -> None:
        self.slots: list[Slot] = []
        self.reads: dict[int, Plane] = {}  # by a weight's slot (its start): the activation summed along that axis
        self.norm_inputs: dict[nn.Module, Ints] = {}
        self.normalised: list[Ints] = []  # axes that a mean or a variance is taken over
        self.heads: list[Ints] = []  # (heads, head size), for the queries, keys and values of each attention
        self.spread: list[Ints] = []  # axes that a view has split into several
        self.marks: list[Mark] = []
        self.cuts: list[int] = []  # the first label of each piece of a split
        self.carried: dict[Place, Planes] = {}  # what the forward pass leaves in the modules
        self.called: set[nn.Module] = set()
        self.shapes: list[tuple[int, ...]] = []  # of the outputs, in both modes
        self.random = False  # whether the outputs are random even in eval mode
        self.precision = 0.0  # the coarsest floating-point step that was computed with
        self.flops = 0  # of the products and convolutions in eval mode, for the whole example batch
        self._count = 0
        self._joins: list[list[tuple[Ints, Ints]]] = [[] for _ in Coupling]
        self._pins: list[tuple[Ints, str, str]] = []
        self._bonds: list[tuple[Ints, str]] = []
        self._met: set[int] = set()  # the first label of each side of each join
        self._marked: Counter[str] = Counter()
        self._by_axis: dict[tuple[int, int], Slot] = {}
        self._label(model, layers)
        for layer in (layer for layer in layers if not layer.unsupported):
            self._label_neurons(layer)
        self._met.clear()
        self._starts = [slot.start for slot in self.slots]

    def _add(self, name: str, tensor: Tensor, axis: int, size: int) -> Slot:
        self.slots.append(Slot(name, tensor, axis, self._count, size))
        self._count += size
        return self._by_axis.setdefault((id(tensor), axis), self.slots[-1])

    def _label(self, model: nn.Module, layers: list[Layer]) -> None:
        # An axis of size 1 usually broadcasts. These are the ones that are real, and may grow.
        axes = {
            id(p): range(p.ndim)[:2] for layer in layers for p in layer.module.parameters() if p.shape[:2] != (1, 1)
        }
        axes |= {id(layer.weight): range(2) for layer in layers if not layer.unsupported}
        for norm in filter(is_norm, model.modules()):
            axes |= {id(t): range(1) for t in (*norm.parameters(), *norm.buffers()) if t.ndim == 1}
        # Non-persistent buffers stay unlabelled: a rotary table would join every head to every other.
        persistent = {id(t) for t in model.state_dict(keep_vars=True).values()}
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if id(tensor) in persistent and tensor.is_floating_point():
                for axis in axes.get(id(tensor)) or [d for d, size in enumerate(tensor.shape) if size > 1]:
                    self._add(name.replace("_orig_mod.", ""), tensor, axis, tensor.shape[axis])

    def _label_neurons(self, layer: Layer) -> None:
        """Slots of their own for neurons that have several rows, or share one."""
        weight, part = layer.weight, layer.parts()[0]
        first, second = self.slot(weight, 0), self.slot(weight, 1)
        if not first or not second or self.slot(weight, NEURONS):
            return
        if layer.kind in ("recurrent", "heads"):
            neurons = self._add(first.name, weight, NEURONS, layer.neurons).labels
            self.join(first.labels.reshape(part.gates, -1), neurons, Coupling(layer.kind == "heads"))
        elif part.groups > 1:
            neurons = self._add(first.name, weight, NEURONS, layer.neurons).labels.reshape(part.groups, -1)
            if part.groups == layer.inputs:
                self.join(neurons, first.labels[:, None])
            else:
                self.join(neurons, second.labels)
                columns = self._add(first.name, weight, COLUMNS, first.size // part.groups)
                self.join(first.labels.reshape(part.groups, -1), columns.labels)
        if layer.kind == "heads" and (outputs := self.slot(layer.module.out_proj.weight, 0)):
            reason = f"{layer.name or layer.type}, whose inputs and outputs are as wide as its heads together"
            for side in (outputs, second):
                self.join(neurons, side.labels, Coupling.IN_STEP, reason)

    # While tracing

    def join(self, a: Ints, b: Ints, coupling: Coupling = Coupling.SAME, reason: str = "") -> None:
        if a is not b:
            left, right = np.broadcast_arrays(a, b)
            self._joins[coupling].append((left.ravel(), right.ravel()))
            self._met.update((left.flat[0], right.flat[0]))
            if reason:
                self._bonds.append((left, reason))

    def pin(self, labels: Ints, reason: str, unless: str = "") -> None:
        """Forbid changes to these labels' units, `unless` it is a "sort" or they are a "lone head".

        Of several reasons, the last is the one given.
        """
        self._pins.append((labels, reason, unless))

    def mark(self, labels: Ints, pieces: Ints | int, reason: str) -> None:
        self._marked[reason] += 1
        key = zlib.crc32(f"{reason} {self._marked[reason]}".encode(errors="replace"))
        self.marks.append(Mark(key, labels.ravel(), np.broadcast_to(pieces, labels.shape).ravel(), reason))

    def equal_pieces(self, labels: Ints, reason: str) -> None:
        """Each row of `labels` is treated apart from the others, and all must stay equally long."""
        if len(labels) > 1:
            self.mark(labels, np.arange(len(labels)).reshape(-1, *[1] * (labels.ndim - 1)), reason)
            self.join(labels, labels[0], Coupling.IN_STEP, reason)

    def fixed(self, dims: tuple[int, ...], shape: tuple[int, ...], reason: str) -> Plane:
        """Labels for indices that belong to no neuron."""
        labels = self._count + np.arange(np.prod(shape), dtype=np.int64).reshape(shape)
        self._count += labels.size
        self.pin(labels, reason)
        return Plane(dims, labels, np.full(shape, MIXED))

    def close(self) -> None:
        """Work out the classes of each bond. A class is named by its smallest label."""
        self.classes: list[Ints] = []
        self._reasons: list[Ints] = []
        for coupling in Coupling:
            if coupling == Coupling.IN_STEP:
                self._keep_views_even()
            elif coupling == Coupling.SQUARE:
                self._guess_squares()
            start = self.classes[-1].copy() if coupling else np.arange(self._count, dtype=np.int64)
            self.classes.append(_joined(start, self._joins[coupling]))
        self._joins = []
        lone = np.isin(self.unit, [self.unit[block[0, 0]] for block in self.heads if len(block) == 1])
        resizing, sorting = np.full(self._count, -1), np.full(self._count, -1)
        for i, (labels, _, unless) in enumerate(self._pins):
            if unless != "lone head" or not lone[labels].all():
                resizing[labels] = i
                if unless != "sort":
                    sorting[labels] = i
        for classes, reasons in zip([self.unit, *self.classes[1:]], [sorting] + [resizing] * 3):
            by_class = np.full(self._count, -1)
            np.maximum.at(by_class, classes, reasons)
            self._reasons.append(by_class[classes])
        self.plan = np.zeros(self._count, dtype=np.uint64)  # for each label, a digest of its marks
        for mark in self.marks:
            self.plan[mark.labels] += mark.codes()

    def _keep_views_even(self) -> None:
        """Where the rows of a split axis are not units, as heads are, it is their number that is fixed."""
        for labels in self.spread:
            units = self.unit[labels]
            if all(np.ptp(units, axis=axis).any() for axis in range(units.ndim)):
                rows = labels.reshape(-1, labels.shape[-1])
                self.join(rows, rows[0], Coupling.IN_STEP, "a view that splits them into equal groups")

    def _guess_squares(self) -> None:
        for block in self.heads:
            slot = self.slot_of(int(block[0, 0]))
            inputs = self.slot(slot.tensor, 1 - slot.axis)
            if inputs and inputs.size == block.size:
                self.join(block.ravel(), inputs.labels, Coupling.SQUARE)

    # After closing

    @property
    def unit(self) -> Ints:
        return self.classes[Coupling.TOGETHER]

    def slot(self, tensor: Tensor, axis: int) -> Slot | None:
        return self._by_axis.get((id(tensor), axis))

    def slot_of(self, label: int) -> Slot:
        return self.slots[bisect_right(self._starts, label) - 1]

    def whole_slot(self, labels: Ints) -> Slot | None:
        """The slot that these labels are, complete and in order."""
        slot = self.slot_of(int(labels.flat[0]))
        return slot if np.array_equal(slot.labels, labels) else None

    def ran(self, layer: Layer) -> bool:
        """A layer may take part without being called, as in `F.linear(x, self.qkv.weight)`."""
        slots = [] if layer.unsupported else [self.slot(layer.weight, axis) for axis in (0, 1)]
        return layer.module in self.called or any(slot and slot.start in self._met for slot in slots)

    def neuron_slot(self, layer: Layer) -> Slot | None:
        return None if layer.unsupported else self.slot(layer.weight, NEURONS) or self.slot(layer.weight, layer.axis)

    def input_slot(self, layer: Layer) -> Slot | None:
        return None if layer.unsupported else self.slot(layer.weight, 1 - layer.axis)

    def column_slot(self, layer: Layer) -> Slot | None:
        """The inputs of one neuron: fewer than the layer's, if it has groups."""
        if not layer.unsupported and layer.parts()[0].groups > 1:
            return self.slot(layer.weight, COLUMNS)
        return self.input_slot(layer)

    def units(self, slot: Slot, coupling: Coupling = Coupling.TOGETHER) -> Ints:
        return self.classes[coupling][slot.start : slot.start + slot.size]

    def pinned(self, labels: Ints, coupling: Coupling | None) -> Mask:
        """Whether the classes of this bond cannot be removed or copied; with None, whether units cannot be moved."""
        mask: Mask = self._reasons[coupling or 0][labels] >= 0
        return mask

    def pin_reason(self, labels: Ints, coupling: Coupling | None) -> str | None:
        last = int(self._reasons[coupling or 0][labels].max())
        return self._pins[last][1] if last >= 0 else None

    def why_grouped(self, labels: Ints) -> str | None:
        """What makes these neurons come and go with others."""
        classes = self.classes[Coupling.IN_STEP]
        involved = np.isin(classes, classes[labels])
        return next((reason for joined, reason in reversed(self._bonds) if involved[joined].any()), None)

    def read_by(self, layer: Layer) -> Plane | None:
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

    def heads_of(self, layer: Layer) -> Ints | None:
        """A row for each attention head, with those of the layer's neurons that make it."""
        if layer.kind in ("attention", "heads"):
            return np.arange(layer.neurons, dtype=np.int64).reshape(layer.module.num_heads, -1)
        slot = self.neuron_slot(layer)
        blocks = {
            int(block.min()): block - slot.start
            for block in self.heads
            if slot and slot.start <= block.min() and block.max() < slot.start + slot.size
        }
        if not blocks:
            return None
        count = max(map(len, blocks.values()))  # keys and values may be shared by several heads
        return np.concatenate([block[np.arange(count) * len(block) // count] for block in blocks.values()], axis=1)


def _joined(classes: Ints, joins: list[tuple[Ints, Ints]]) -> Ints:
    if joins:
        left, right = (np.concatenate(side) for side in zip(*joins))
        while (apart := classes[left] != classes[right]).any():
            left, right = classes[left[apart]], classes[right[apart]]
            np.minimum.at(classes, np.maximum(left, right), np.minimum(left, right))
            while not np.array_equal(shorter := classes[classes], classes):
                classes = shorter
    return classes
