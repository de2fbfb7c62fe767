"""Cuts a collated batch into micro-batches, and joins their results."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from wlab.engine.data.batch_slicing import rows_of
from wlab.engine.data.batches import Batch
from wlab.engine.training.state import State
from wlab.engine.training.task import Forward


def of(state: State, batch: Batch) -> list[Batch]:
    """As many as the recipe asks for, shared out among the ranks, if the batch has enough samples for that."""
    if batch.parts:
        return list(batch.parts)
    size = batch.size
    if (number := min(-(-state.recipe.micro_batches // state.batches.ranks), size // state.batches.smallest)) < 2:
        return [batch]
    parts = []
    for i in range(number):
        rows = slice(i * size // number, (i + 1) * size // number)
        data = rows_of(batch.data, rows, size, lists=state.train.source.has_lists, strict=True)
        parts.append(Batch(data, None if batch.ids is None else batch.ids[rows], rows.stop - rows.start))
    return parts


def join_results(results: list[Forward], parts: list[Batch]) -> Forward:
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
