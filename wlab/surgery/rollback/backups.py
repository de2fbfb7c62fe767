"""Keeps the old values that a rollback needs, off the device: in host memory, and beyond a few MiB in a file."""

import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from wlab.surgery.rollback.tensor_file import TensorFile
from wlab.surgery.stored_tensors import fills_its_storage, is_ordinary, memory_order

IN_MEMORY_BYTES = 2**23


class Kept(NamedTuple):
    """Says that a tensor's new values are `old.index_select(axis, positions)`, with no position repeated."""

    axis: int
    positions: Tensor


class Backups:
    def __init__(self, folder: Path | None) -> None:
        """The file is made in `folder`, and has no name. Without a folder, or room in it, all stays in host memory."""
        self._folder = folder
        self._file: TensorFile | None = None
        self._room = IN_MEMORY_BYTES

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def keep(self, tensor: Tensor) -> Callable[[Tensor], object]:
        """Copy the values. The function that is returned writes them into a tensor of the same shape."""
        if not is_ordinary(tensor):
            return partial(_copy_back, tensor.detach().clone())
        order = memory_order(tensor)  # in this order, neither copy needs a buffer on the device
        values = tensor.detach().permute(order)
        if self._stays_in_memory(tensor) or (offset := self._write(values)) is None:
            self._room -= tensor.nbytes
            put = partial(_copy_back, values.to("cpu", copy=True))
        else:
            put = partial(self._read, offset)
        return lambda target: put(target.detach().permute(order))

    def set_aside(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Copy a tensor that is about to be dropped, so that its memory can be freed. The function brings it back."""
        if not fills_its_storage(tensor) or tensor.requires_grad:
            return lambda: tensor
        if tensor.is_cpu and self._stays_in_memory(tensor):
            self._room -= tensor.nbytes
            return lambda: tensor
        return partial(_rebuilder(tensor), self.keep(tensor))

    def set_aside_rest(self, tensor: Tensor, kept: Kept | None) -> Callable[[Tensor | None], Callable[[], Tensor]]:
        """Like `set_aside`, but of a large tensor on the host this copies only what is not `kept`.

        Give the result the tensor's successor, ahead of dropping that. It returns the function that brings it back.
        """
        is_plain = tensor.is_cpu and fills_its_storage(tensor) and not tensor.requires_grad
        if kept is None or not is_plain or self._stays_in_memory(tensor):
            whole = self.set_aside(tensor)
            return lambda _: whole
        axis, positions = kept
        gone = torch.ones(tensor.shape[axis], dtype=torch.bool, device="cpu").index_fill_(0, positions, False)
        gone = gone.nonzero()[:, 0]
        rest, rebuild = self.set_aside(tensor.index_select(axis, gone)), _rebuilder(tensor)
        successors: list[Tensor | None] = []  # an undo that runs out of memory is repeated, after it has dropped that

        def fill(target: Tensor) -> None:
            assert successors[0] is not None
            target.index_copy_(axis, positions, successors[0]).index_copy_(axis, gone, rest())

        def given(successor: Tensor | None) -> Callable[[], Tensor]:
            successors.append(None if successor is None else successor.detach())
            return partial(rebuild, fill)

        return given

    def _stays_in_memory(self, tensor: Tensor) -> bool:
        return self._folder is None or tensor.nbytes <= max(0, self._room)

    def _write(self, values: Tensor) -> int | None:
        """Returns the place in the file, or None if it cannot be written."""
        assert self._folder
        try:
            self._file = self._file or TensorFile(self._folder)
            return self._file.write(values)
        except OSError:
            self._folder = None
            return None

    def _read(self, offset: int, target: Tensor) -> None:
        assert self._file
        self._file.read_into(offset, target)


def _rebuilder(tensor: Tensor) -> Callable[[Callable[[Tensor], object]], Tensor]:
    """The result makes a tensor like this one, which it does not keep alive, and has a function fill it."""
    storage = weakref.ref(tensor.untyped_storage())
    shape, stride, dtype, device = tensor.shape, tensor.stride(), tensor.dtype, tensor.device

    def rebuild(fill: Callable[[Tensor], object]) -> Tensor:
        if (alive := storage()) is not None:  # something else shares it, and must go on sharing it
            return torch.empty(0, dtype=dtype, device=device).set_(alive, 0, shape, stride)
        new = torch.empty_strided(shape, stride, dtype=dtype, device=device)
        fill(new)
        return new

    return rebuild


def _copy_back(values: Tensor, target: Tensor) -> None:
    target.detach().copy_(values)
