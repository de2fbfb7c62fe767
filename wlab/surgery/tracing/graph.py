"""The result of a trace: which indices of which tensors must change together.

- A *label* is an integer that names one index along one axis of a parameter or buffer.
- A *slot* is one such axis, with its run of consecutive labels.
- Labels that meet in the forward pass are *joined*, as a weight's row is with the column that reads its output.
- A *unit* is a class of joined labels. It can only be removed, copied or moved as a whole.
- A *pin* forbids changes to a unit. It carries the reason that the refusal gives.
- A *mark* records which piece of a slice or split a label falls in. No edit may change a label's marks.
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

# Pseudo-axes for a layer's neurons and inputs, used where no single axis of its weight corresponds to them.
NEURONS, COLUMNS = -1, -2


class Coupling(IntEnum):
    """How tightly labels are joined. The classes of each level are unions of those of the level before."""

    SAME = 0  # they are one neuron, as a row and the column that reads it
    TOGETHER = 1  # they can only move as one, as the neurons of a head
    IN_STEP = 2  # they keep two sizes equal, as the halves of a chunk; sorting ignores this
    SQUARE = 3  # a guess for when all else fails: an attention block is as wide as its input


class Slot(NamedTuple):
    """One axis of a parameter or buffer, with the labels `start` to `start + size - 1`."""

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
    """Hash each number, so that different multisets of numbers are very unlikely to have the same sum."""
    codes = numbers.astype(np.uint64) + np.uint64(1)
    for _ in range(2):
        codes *= np.uint64(0x9E3779B97F4A7C15)
        codes ^= codes >> np.uint64(29)
    return codes


class Graph:
    """Collects joins, pins and marks during a trace. After `close`, it answers questions about units."""

    def __init__(self, model: nn.Module, layers: list[Layer]) -> None:
        self.slots: list[Slot] = []
        self.reads: dict[int, Plane] = {}  # by a weight's slot (its start): the activation summed along that axis
        self.norm_inputs: dict[nn.Module, Ints] = {}
        self.normalised: list[Ints] = []  # axes that a mean or a variance is taken over
        self.heads: list[Ints] = []  # (heads, head size), for the queries, keys and values of each attention
        self.spread: list[Ints] = []  # axes that a view has split into several
        self.marks: list[Mark] = []
        self.cuts: list[int] = []  # the first label of each piece of a split
        self.carried: dict[Place, Planes] = {}  # hidden state that the forward pass stores in the modules
        self.called: set[nn.Module] = set()
        self.shapes: list[tuple[int, ...]] = []  # of the outputs, in both modes
        self.varies = False  # whether the weights decide the size of some tensor, as through a threshold
        # The labels on each layer's output, by its module, and on the inputs of each op that selects, by its call site.
        self.passing: dict[nn.Module | str, list[Ints]] = {}
        self.random = False  # whether the outputs are random even in eval mode
        self.precision = 0.0  # the epsilon of the coarsest floating-point dtype in use
        self.flops = 0  # of the products and convolutions in eval mode, for the whole example batch
        self.layer_flops: dict[int, int] = {}  # the part of that in each layer's own module, by the layer's id
        # Each op that has a part in `flops`, with the axes that its cost is proportional to.
        self.products: list[tuple[int, list[Ints]]] = []
        self._count = 0
        self._joins: list[list[tuple[Ints, Ints]]] = [[] for _ in Coupling]
        self._pins: list[tuple[Ints, str, str]] = []
        self._join_reasons: list[tuple[Ints, str]] = []
        self._joined_labels: set[int] = set()  # the first label of each side of each join
        self._mark_counts: Counter[str] = Counter()
        self._by_axis: dict[tuple[int, int], Slot] = {}
        self._label(model, layers)
        for layer in layers:
            if not layer.unsupported:
                self._label_neurons(layer)
        self._joined_labels.clear()
        self._starts = [slot.start for slot in self.slots]

    def _add(self, name: str, tensor: Tensor, axis: int, size: int) -> Slot:
        self.slots.append(Slot(name, tensor, axis, self._count, size))
        self._count += size
        return self._by_axis.setdefault((id(tensor), axis), self.slots[-1])

    def _label(self, model: nn.Module, layers: list[Layer]) -> None:
        """Make a slot for each axis of the model's floating-point parameters and persistent buffers."""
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
        """Add NEURONS and COLUMNS slots for a layer whose neurons have several weight rows each, or share rows."""
        weight, part = layer.weight, layer.parts()[0]
        first, second = self.slot(weight, 0), self.slot(weight, 1)
        if not first or not second or self.slot(weight, NEURONS):
            return
        if layer.kind in ("recurrent", "heads"):
            neurons = self._add(first.name, weight, NEURONS, layer.neurons).labels
            coupling = Coupling.TOGETHER if layer.kind == "heads" else Coupling.SAME
            self.join(first.labels.reshape(part.gates, -1), neurons, coupling)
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
        """Join two arrays of labels element by element, with broadcasting."""
        if a is not b:
            left, right = np.broadcast_arrays(a, b)
            self._joins[coupling].append((left.ravel(), right.ravel()))
            self._joined_labels.update((left.flat[0], right.flat[0]))
            if reason:
                self._join_reasons.append((left, reason))

    def pin(self, labels: Ints, reason: str, unless: str = "") -> None:
        """Forbid changes to the units of these labels. If a unit has several pins, a refusal gives the last reason.

        With `unless="sort"` they can still be sorted. With `unless="lone head"` the pin is ignored if they belong to
        attention with a single head.
        """
        self._pins.append((labels, reason, unless))

    def mark(self, labels: Ints, pieces: Ints | int, reason: str) -> None:
        self._mark_counts[reason] += 1
        key = zlib.crc32(f"{reason} {self._mark_counts[reason]}".encode(errors="replace"))
        self.marks.append(Mark(key, labels.ravel(), np.broadcast_to(pieces, labels.shape).ravel(), reason))

    def equal_pieces(self, labels: Ints, reason: str) -> None:
        """Record that each row of `labels` is a separate piece, and that all pieces must stay equally long."""
        if len(labels) > 1:
            self.mark(labels, np.arange(len(labels)).reshape(-1, *[1] * (labels.ndim - 1)), reason)
            self.join(labels, labels[0], Coupling.IN_STEP, reason)

    def fixed(self, dims: tuple[int, ...], shape: tuple[int, ...], reason: str) -> Plane:
        """Make a plane of new, pinned labels, for indices that belong to no neuron."""
        labels = self._count + np.arange(np.prod(shape), dtype=np.int64).reshape(shape)
        self._count += labels.size
        self.pin(labels, reason)
        return Plane(dims, labels, np.full(shape, MIXED))

    def close(self) -> None:
        """End the trace, and compute the classes of each coupling. A class is named by its smallest label."""
        self.classes: list[Ints] = []
        self._reasons: list[Ints] = []
        for coupling in Coupling:
            if coupling == Coupling.IN_STEP:
                self._join_split_groups()
            elif coupling == Coupling.SQUARE:
                self._guess_squares()
            start = self.classes[-1].copy() if coupling else np.arange(self._count, dtype=np.int64)
            self.classes.append(_union(start, self._joins[coupling]))
        self._joins = []
        lone = np.isin(self.unit, [self.unit[block[0, 0]] for block in self.heads if len(block) == 1])
        # For each label, the index of the last pin that forbids resizing or sorting it, or -1.
        resizing, sorting = np.full(self._count, -1), np.full(self._count, -1)
        for i, (labels, _, unless) in enumerate(self._pins):
            if unless != "lone head" or not lone[labels].all():
                resizing[labels] = i
                if unless != "sort":
                    sorting[labels] = i
        for classes, reasons in zip([self.unit, *self.classes[1:]], [sorting, resizing, resizing, resizing]):
            by_class = np.full(self._count, -1)
            np.maximum.at(by_class, classes, reasons)
            self._reasons.append(by_class[classes])
        self.mark_digests = np.zeros(self._count, dtype=np.uint64)  # for each label, a digest of its marks
        for mark in self.marks:
            self.mark_digests[mark.labels] += mark.codes()

    def _join_split_groups(self) -> None:
        """Where a view splits an axis into groups that are not units (as heads are), keep the groups equal in size."""
        for labels in self.spread:
            units = self.unit[labels]
            if all(np.ptp(units, axis=axis).any() for axis in range(units.ndim)):
                rows = labels.reshape(-1, labels.shape[-1])
                self.join(rows, rows[0], Coupling.IN_STEP, "a view that splits them into equal groups")

    def _guess_squares(self) -> None:
        """Join each attention block to its inputs if they are equally wide, since code may rely on that."""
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

    def replace_tensors(self, by_id: dict[int, Tensor]) -> None:
        """Have the slots belong to other tensors of the same shapes."""
        self.slots = [slot._replace(tensor=by_id.get(id(slot.tensor), slot.tensor)) for slot in self.slots]
        self._by_axis = {}
        for slot in self.slots:
            self._by_axis.setdefault((id(slot.tensor), slot.axis), slot)

    def slot_of(self, label: int) -> Slot:
        return self.slots[bisect_right(self._starts, label) - 1]

    def whole_slot(self, labels: Ints) -> Slot | None:
        """The slot that has exactly these labels in this order, if there is one."""
        slot = self.slot_of(int(labels.flat[0]))
        return slot if np.array_equal(slot.labels, labels) else None

    def ran(self, layer: Layer) -> bool:
        """Whether the layer took part in the pass, even without being called, as in `F.linear(x, self.qkv.weight)`."""
        slots = [] if layer.unsupported else [self.slot(layer.weight, axis) for axis in (0, 1)]
        return layer.module in self.called or any(slot and slot.start in self._joined_labels for slot in slots)

    def neuron_slot(self, layer: Layer) -> Slot | None:
        return None if layer.unsupported else self.slot(layer.weight, NEURONS) or self.slot(layer.weight, layer.axis)

    def input_slot(self, layer: Layer) -> Slot | None:
        return None if layer.unsupported else self.slot(layer.weight, 1 - layer.axis)

    def column_slot(self, layer: Layer) -> Slot | None:
        """The slot of one neuron's inputs. With groups, those are fewer than the layer's inputs."""
        if not layer.unsupported and layer.parts()[0].groups > 1:
            return self.slot(layer.weight, COLUMNS)
        return self.input_slot(layer)

    def units(self, slot: Slot, coupling: Coupling = Coupling.TOGETHER) -> Ints:
        return self.classes[coupling][slot.start : slot.start + slot.size]

    def digests(self, classes: Ints) -> NDArray[np.uint64]:
        """By class: a hash of the tensors and the pieces of them that it lies in."""
        places = np.repeat(np.arange(len(self.slots)), [slot.size for slot in self.slots])
        digests = np.zeros(len(classes), dtype=np.uint64)
        np.add.at(digests, classes[: len(places)], scrambled(scrambled(places) + self.mark_digests[: len(places)]))
        return digests

    def pinned(self, labels: Ints, coupling: Coupling | None) -> Mask:
        """For each label, whether a pin forbids resizing its class at this coupling, or with None, sorting it."""
        mask: Mask = self._reasons[coupling or 0][labels] >= 0
        return mask

    def pin_reason(self, labels: Ints, coupling: Coupling | None) -> str | None:
        last = int(self._reasons[coupling or 0][labels].max())
        return self._pins[last][1] if last >= 0 else None

    def why_grouped(self, labels: Ints) -> str | None:
        """The reason why these neurons can only be removed or added together with others, if there is one."""
        classes = self.classes[Coupling.IN_STEP]
        involved = np.isin(classes, classes[labels])
        return next((reason for joined, reason in reversed(self._join_reasons) if involved[joined].any()), None)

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
        """A row for each attention head, with the ids of its neurons in this layer. None if it has no heads."""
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


def _union(classes: Ints, joins: list[tuple[Ints, Ints]]) -> Ints:
    """Vectorised union-find: merge the classes of each joined pair, keeping the smaller label as the name."""
    if joins:
        left, right = (np.concatenate(side) for side in zip(*joins))
        while (apart := classes[left] != classes[right]).any():
            left, right = classes[left[apart]], classes[right[apart]]
            np.minimum.at(classes, np.maximum(left, right), np.minimum(left, right))
            while not np.array_equal(shorter := classes[classes], classes):
                classes = shorter
    return classes
