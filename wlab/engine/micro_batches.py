"""Cuts a collated batch into micro-batches, and joins their results."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from wlab.engine.feed import Batch
from wlab.engine.state import State
from wlab.engine.task import Forward
from wlab.errors import Refused


def of(state: State, batch: Batch) -> list[Batch]:
    """As many as the recipe asks for, if the batch has enough samples for that."""
    number, size = min(state.regimen.micro_batches, batch.size // state.feed.smallest), batch.size
    if number < 2:
        return [batch]
    parts = []
    for i in range(number):
        rows = slice(i * size // number, (i + 1) * size // number)
        data = rows_of(batch.data, rows, size, lists=state.feed.source.has_lists, strict=True)
        parts.append(Batch(data, None if batch.ids is None else batch.ids[rows], rows.stop - rows.start))
    return parts


def rows_of(data: Any, rows: slice | list[int], size: int, *, lists: bool, strict: bool = False) -> Any:
    """Some samples of a batch of this size. With `lists`, an inner list of that length has an item for each."""

    def cut(value: Any, outermost: bool = False) -> Any:
        if isinstance(value, Tensor):
            if value.shape[:1] == (size,):
                return value[rows].clone()  # a model may write into its input
            if value.shape[1:2] == (size,):  # a sequence
                return value[:, rows].clone()
            if strict and value.ndim:
                raise Refused(
                    f"The batch cannot be cut into micro-batches: a tensor of the shape {list(value.shape)} has no "
                    f"axis for its {size} samples. Turn off sync_replicas."
                )
        elif isinstance(value, Mapping):
            changed: Any = copy.copy(value)
            changed.update({key: cut(item) for key, item in value.items()})
            return changed
        elif isinstance(value, list | tuple):
            by_sample = len(value) == size and not outermost and (lists or isinstance(value[0], str | bytes))
            places = range(size)[rows] if isinstance(rows, slice) else rows
            items = [value[i] for i in places] if by_sample else [cut(item) for item in value]
            return getattr(value, "_make", type(value))(items)
        elif strict and not isinstance(value, str | int | float | None):
            raise Refused(
                f"The batch holds a {type(value).__name__}, which wlab cannot cut into micro-batches. "
                "Turn off sync_replicas."
            )
        return value

    return cut(data, outermost=True)


def joined(results: list[Forward], parts: list[Batch]) -> Forward:
    """As if from one pass over the whole batch."""
    if len(results) == 1:
        return results[0]
    sizes = [part.size for part in parts]
    losses, outputs, targets, by_sample = zip(*results)
    return Forward(*(_join(values, sizes) for values in (losses, outputs, targets, by_sample)))


def _join(values: Sequence[Any], sizes: list[int]) -> Any:
    first = values[0]
    if isinstance(first, Tensor):
        if not first.ndim:
            return torch.stack([value.detach() * (size / sum(sizes)) for value, size in zip(values, sizes)]).sum()
        for axis in range(min(2, first.ndim)):
            if [value.shape[axis] for value in values] == sizes and _alike(values, axis):
                return torch.cat([value.detach() for value in values], axis)
        return torch.cat([value.detach() for value in values]) if _alike(values, 0) else first.detach()
    if isinstance(first, Mapping):
        changed: Any = copy.copy(first)
        for key in first:
            changed[key] = _join([value[key] for value in values], sizes)
        return changed
    if isinstance(first, list) and [len(value) for value in values] == sizes:
        return [item for value in values for item in value]
    if isinstance(first, list | tuple):
        return getattr(first, "_make", type(first))([_join(items, sizes) for items in zip(*values)])
    return first


def _alike(tensors: Sequence[Tensor], axis: int) -> bool:
    return len({(*tensor.shape[:axis], *tensor.shape[axis + 1 :]) for tensor in tensors}) == 1
