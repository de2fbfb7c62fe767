"""A batch that a DataLoader has given to the loop."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wlab.surgery.layers import Ints, Mask
from wlab.surgery.stored_tensors import is_dense
from wlab.surgery.tracing.tracer import tensors_in
from wlab.vision.images import sent_to

Key = int | str  # a place in a batch: a position in a tuple, or a key in a dict
_MANY_WRITES = 8  # a buffer that the loop reuses is written to at every step


def alike(a: Tensor, b: Tensor) -> bool:
    """Whether they hold the same values, whatever their shape, type and device."""
    if not (is_dense(a) and is_dense(b)) or a.numel() != b.numel():
        return False
    return a is b or torch.equal(sent_to(b.device, a.detach().reshape(-1).to(b.dtype)), b.detach().reshape(-1))


def items_of(data: Any) -> list[tuple[Key, Any]]:
    if isinstance(data, tuple | list):
        return list(enumerate(data))
    return list(dict(data).items()) if hasattr(data, "keys") and hasattr(data, "values") else []


def tensors_of(data: Any) -> list[Tensor]:
    items = items_of(data)
    tensors = [item for _, item in items if isinstance(item, Tensor)]
    return tensors if items and len(tensors) == len(items) else tensors_in([item for _, item in items] or data)


def _listed_images(data: Any) -> int | None:
    """The number of images in a batch that has them in a list, as a detector's does."""
    items = items_of(data)
    first = items[0][1] if items else None
    if not isinstance(first, list | tuple) or not all(isinstance(item, Tensor) and item.ndim == 3 for item in first):
        return None
    is_by_sample = all(isinstance(item, list | tuple) and len(item) == len(first) for _, item in items)
    return len(first) if is_by_sample else None


def count_rows(data: Any, tensors: Sequence[Tensor], drawn: int | None) -> int:
    """The number of samples in a batch. It is below the number that was `drawn` if the collate_fn dropped some."""
    is_first = bool(tensors) and type(data) is list and data[0] is tensors[0]
    if not is_first and (listed := _listed_images(data)) and (drawn is None or listed <= drawn):
        return listed
    if drawn and tensors and is_dense(tensors[0]) and tensors[0].shape[:1] == (drawn,):
        return drawn
    shapes = [tensor.shape for tensor in tensors if is_dense(tensor) and tensor.ndim]
    if drawn is None:
        return shapes[0][0] if shapes else 1
    if any(shape[0] == drawn for shape in shapes):
        return drawn
    lengths = {shape[0] for shape in shapes}
    if len(lengths) == 1 and min(lengths) < drawn and any(len(shape) == 1 for shape in shapes):
        return min(lengths)
    return next((shape[0] for shape in shapes if len(shape) == 1 and shape[0] < drawn), drawn)


def _row_sums(tensors: Sequence[Tensor], size: int) -> list[Tensor]:
    with_rows = [t.detach() for t in tensors if is_dense(t) and t.shape[:1] == (size,) and t.numel()]
    return [tensor.reshape(size, -1).real.sum(1, dtype=torch.float32).cpu() for tensor in with_rows]


class FetchedBatch:
    """The tensors are the script's, which may overwrite or free them. So only weak references are kept.

    `columns` has copies of those with one value per row, among which is the label.
    """

    def __init__(self, drawn: Ints | None, data: Any, on_free: Callable[[Any], object]) -> None:
        items = items_of(data)
        tensors = data if type(data) is list and {*map(type, data)} == {Tensor} else tensors_of(data)
        self.drawn = drawn  # the ids that the loader's sampler gave
        self.ids: Ints | None = None  # of its rows in the run's training data, with -1 for a sample that is not there
        self.size = count_rows(data, tensors, None if drawn is None else len(drawn))
        self.refs: list[weakref.ref[Tensor]] = []
        self._versions: list[int] = []
        for tensor in tensors:
            self.refs.append(weakref.ref(tensor, on_free))
            self._versions.append(0 if tensor.is_inference() else tensor._version)
        self._column_refs: dict[Key, weakref.ref[Tensor]] = {}
        self.columns: dict[Key, Tensor] = {}
        for key, item in items:
            if isinstance(item, Tensor) and item.numel() == self.size and is_dense(item) and item.ndim:
                self._column_refs[key] = weakref.ref(item)
                self.columns[key] = (item.detach() if item.requires_grad else item).clone()
        self.pass_token: object = None  # the same for all the batches of one pass over a loader
        self.first = False  # of its pass
        self.relabels: dict[int, tuple[int, int]] = {}  # those of the run that are written into it
        self.rows_rewritten = self.labels_rewritten = False  # since it was last trained on
        self.disobeyed = False  # by the pass that last trained on it, whose update is left out
        self._overwritten: tuple[Ints, Ints, list[Tensor]] | None = None  # rows, with the ids and values that they had

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for ref in self.refs if (tensor := ref()) is not None]

    def intact_tensors(self) -> list[Tensor | None]:
        """All of them in their order, with None for each that is gone or has been written to."""
        tensors = [ref() for ref in self.refs]
        return [
            t if t is None or t.is_inference() or t._version == v else None for t, v in zip(tensors, self._versions)
        ]

    @property
    def _inputs(self) -> list[Tensor]:
        return [own for own in self.tensors if own.numel() > self.size] or self.tensors

    def has_values_of(self, tensors: Sequence[Tensor]) -> bool:
        """Whether one of these is one of the batch's inputs, or a copy of it."""
        return any(alike(own, other) for own in self._inputs for other in tensors if own.numel() > 1)

    def has_sums_of(self, tensors: Sequence[Tensor]) -> bool:
        """Like `has_values_of`, but also if the rows have been mixed with each other, which keeps their sum."""
        for own, other in self._pairs_of_one_shape(tensors):
            if own.is_floating_point():
                ours, theirs = own.detach().to(other.device, torch.float32), other.detach().float()
                if ((ours - theirs).sum(0).abs() <= 1e-4 * ours.abs().sum(0)).all():
                    return True
        return False

    def has_shape_of(self, tensors: Sequence[Tensor]) -> bool:
        return bool(self._pairs_of_one_shape(tensors))

    def _pairs_of_one_shape(self, tensors: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        dense = [tensor for tensor in tensors if is_dense(tensor) and tensor.ndim]
        return [(own, other) for own in self._inputs if is_dense(own) for other in dense if own.shape == other.shape]

    def has_column_of(self, tensors: Sequence[Tensor]) -> bool:
        return self.size > 1 and any(alike(own, other) for own in self.columns.values() for other in tensors)

    def is_intact_in(self, tensors: Sequence[Tensor]) -> bool:
        """Like `has_values_of`, but not if the loop has written into the inputs since they were loaded."""
        for ref, version in zip(self.refs, self._versions):
            own = ref()
            if own is not None and own.numel() > self.size and not own.is_inference() and own._version != version:
                return False
        return self.has_values_of(tensors)

    def origins_of(self, tensors: Sequence[Tensor]) -> list[tuple[bool, int]]:
        """For each input among these: whether it is the batch's own, and how often it has been written to."""
        own = set(map(id, self.tensors))
        inputs = [tensor for tensor in tensors if is_dense(tensor) and tensor.numel() > self.size]
        return [(id(t) in own, 0 if t.is_inference() else min(t._version, _MANY_WRITES)) for t in inputs]

    def is_reordered_in(self, tensors: Sequence[Tensor]) -> bool:
        """Whether one of these holds the rows of one of the batch's tensors, in another order."""
        own = _row_sums([*self.tensors, *self.columns.values()], self.size)
        changed = [sums for sums in _row_sums(tensors, self.size) if not any(map(sums.equal, own))]
        return any(a.sort()[0].equal(b.sort()[0]) for a in own for b in changed)

    def overwrite_rows(self, unwanted: Mask) -> None:
        """Fill these rows with copies of the others, if all the batch's tensors are still in reach."""
        tensors = self._writable()
        if self.ids is None or tensors is None or unwanted.all() or not unwanted.any():
            return
        rows = np.flatnonzero(unwanted)
        sources = np.resize(np.flatnonzero(~unwanted), len(rows))
        self._overwritten = (rows, self.ids, [tensor.data[torch.from_numpy(rows)] for tensor in tensors])
        for tensor in tensors:
            tensor.data[torch.from_numpy(rows)] = tensor.data[torch.from_numpy(sources)]
        self.ids = self.ids.copy()
        self.ids[rows] = self.ids[sources]
        self.rows_rewritten = True

    def restore_rows(self) -> None:
        """Take back `overwrite_rows`."""
        if self._overwritten and (tensors := self._writable()):
            rows, self.ids, originals = self._overwritten
            for tensor, values in zip(tensors, originals):
                tensor.data[torch.from_numpy(rows)] = values
            self._overwritten = None
            self.rows_rewritten = True

    def _writable(self) -> list[Tensor] | None:
        tensors = self.tensors
        if len(tensors) < len(self.refs) or self.ids is None or len(self.ids) != self.size:
            return None
        if not all(is_dense(t) and t.shape[:1] == (self.size,) and t._base is None for t in tensors):
            return None  # a view may be one of the dataset itself
        return list({id(tensor): tensor for tensor in (*tensors, *self.columns.values())}.values())

    def overwrite_labels(self, key: Key, labels: dict[int, float]) -> bool:
        """`labels` has values as the dataset would give them, by row. Returns False if they cannot be written."""
        live = self._column_refs[key]() if key in self._column_refs else None
        if live is None or live._base is not None:
            return False
        values, loaded = live.data.view(-1), self.columns[key].view(-1)
        for row, label in labels.items():
            shifted_by = values[row].item() - loaded[row].item()  # the loop may have done `labels -= 1` already
            values[row] = label + shifted_by
            loaded[row] = label
        self.labels_rewritten = True
        return True
