"""Selects samples from a collated batch."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from wlab.errors import Refused


def rows_of(data: Any, rows: slice | list[int], size: int, *, lists: bool, strict: bool = False) -> Any:
    """Select these rows from a batch of `size` samples.

    With `lists`, an inner list of that length is taken to have an item for each sample. With `strict`, a value that
    cannot be cut is refused, and otherwise it is passed on whole.
    """

    def cut(value: Any, outermost: bool = False) -> Any:
        if isinstance(value, Tensor):
            if value.shape[:1] == (size,):
                return value[rows].clone()  # a model may write into its input
            if value.shape[1:2] == (size,):  # a sequence, with time as its first axis
                return value[:, rows].clone()
            if strict and value.ndim:
                raise Refused(
                    f"The batch cannot be cut into parts: a tensor of the shape {list(value.shape)} has no "
                    f"axis for its {size} samples. Use one process, without sync_replicas.",
                    code="cannot_split_batch",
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
                f"The batch holds a {type(value).__name__}, which wlab cannot cut into parts. "
                "Use one process, without sync_replicas.",
                code="cannot_split_batch",
            )
        return value

    return cut(data, outermost=True)
