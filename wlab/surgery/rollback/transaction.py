"""Makes an edit atomic: if any part of it fails, all of it is rolled back."""

import traceback
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wlab.surgery.rollback.backups import Backups, Kept
from wlab.surgery.rollback.waiting_for_memory import repeat_until_it_fits
from wlab.surgery.stored_tensors import Values, memory_order, read

ABSENT = object()


def laid_out_like(template: Tensor, values: Values) -> Tensor:
    """A copy of `values` with the memory order (such as channels_last) and device of `template`."""
    return _laid_out(values, memory_order(template), template.device)


def _laid_out(values: Values, order: list[int], device: torch.device) -> Tensor:
    return torch.empty_permuted(values.shape, order, dtype=values.dtype, device=device).copy_(read(values))


def _free_locals(error: BaseException | None) -> None:
    """A traceback keeps the tensors of its frames alive, and the rollback may need their memory."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__


class Transaction:
    """Records how to undo each change made through it. An exception in its `with` block rolls them all back.

    Old values leave the device before new ones take their place, and a rollback does the same in reverse. So it needs
    no more device memory than was in use before.
    """

    # Counts the resizes in this process. Even one that is rolled back drops DistributedDataParallel's gradient hook.
    resizes = 0

    def __init__(self, folder: Path | None = None) -> None:
        """With a `folder`, large backups go to a temporary file there."""
        self.folder = folder
        self.backups = Backups(folder)
        self._undo: list[Callable[[], object]] = []
        self._at_commit: list[Callable[[], object]] = []

    def __enter__(self) -> "Transaction":
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        try:
            if error is not None:
                _free_locals(error)
                self.rollback()
        finally:
            self._undo.clear()
            self.backups.close()
        for action in self._at_commit:
            action()

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """An exception in this block rolls back only the block's own changes."""
        kept = len(self._undo)
        try:
            yield
        except BaseException as error:
            _free_locals(error)
            self.rollback(kept)
            raise

    def on_commit(self, action: Callable[[], object]) -> None:
        self._at_commit.append(action)
        self.on_rollback(self._at_commit.pop)

    def on_rollback(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def rollback(self, kept: int = 0) -> None:
        with torch.no_grad():
            while len(self._undo) > kept:
                repeat_until_it_fits(self._undo.pop())

    def set_attribute(self, owner: object, name: str, value: object) -> None:
        old = getattr(owner, name)
        self.on_rollback(lambda: setattr(owner, name, old))
        setattr(owner, name, value)

    def preserve_attributes(self, owner: object) -> None:
        """A rollback gives each attribute of `owner` the value that it has now."""
        attributes = dict(vars(owner))
        self.on_rollback(lambda: vars(owner).update(attributes))

    def set_item(self, owner: MutableMapping[Any, Any], key: object, value: object) -> None:
        """Set an item, or delete it if `value` is ABSENT."""

        def put(item: object) -> None:
            if item is ABSENT:
                owner.pop(key, None)
            else:
                owner[key] = item

        old = owner.get(key, ABSENT)
        self.on_rollback(lambda: put(old))
        put(value)

    def writable(self, tensor: Tensor) -> Tensor:
        """Back up the tensor, and return its data to be changed in place."""
        put_back = self.backups.keep(tensor)
        self.on_rollback(lambda: put_back(tensor))
        return tensor.detach()

    def zero(self, tensor: Tensor, axis: int, index: Tensor) -> None:
        """Set these indices of an axis to zero. On the host, only they are backed up."""
        if not tensor.is_cpu:  # a rollback must not need memory on the device
            self.writable(tensor).index_fill_(axis, index, 0)
            return
        old = self.backups.set_aside(tensor.detach().index_select(axis, index))
        self.on_rollback(lambda: tensor.detach().index_copy_(axis, index, old()))
        tensor.detach().index_fill_(axis, index, 0)

    def replace_tensor(
        self, owner: MutableMapping[Any, Any], key: object, values: Values, like: Tensor, kept: Kept | None = None
    ) -> None:
        """Set an item to a copy of `values` that is laid out like `like`. The tensor that it had is freed first."""
        if kept is None or not owner[key].is_cpu:
            self.drop_tensor(owner, key)
            owner[key] = laid_out_like(like, values)
            return
        old, new = self.backups.set_aside_rest(owner[key], kept), laid_out_like(like, values)
        self.on_rollback(lambda: owner.__setitem__(key, old(owner[key])()))
        owner[key] = new

    def drop_tensor(self, owner: MutableMapping[Any, Any], key: object) -> None:
        """Set an item to None, and free its tensor if it has one."""
        if not isinstance(owner.get(key), Tensor):
            self.set_item(owner, key, None)
            return
        old = self.backups.set_aside(owner[key])

        def undo() -> None:
            owner[key] = None
            owner[key] = old()

        self.on_rollback(undo)
        owner[key] = None

    def resize(self, tensor: Tensor, values: Values, kept: Kept | None = None) -> None:
        """Replace a tensor's contents with values of any shape, and drop its gradient.

        `set_` keeps the Parameter object, so the optimizer and hooks still know it, and it works while the last
        loss is alive. Assigning `.data` would break the next backward pass.
        """
        order = memory_order(tensor)
        old = self.backups.set_aside_rest(tensor.detach(), kept)
        # A partial backup needs the new values, so the old ones must not go before those exist.
        new = _laid_out(values, order, tensor.device) if kept and tensor.is_cpu else None
        old_grad = None if tensor.grad is None else self.backups.set_aside(tensor.grad)

        @torch.no_grad()
        def refill(make: Callable[[], Tensor]) -> None:
            tensor.grad = None
            tensor.set_(tensor.new_empty(0))  # type: ignore[call-overload]
            tensor.set_(make())  # type: ignore[call-overload]

        def undo() -> None:
            refill(old(tensor))
            tensor.grad = old_grad() if old_grad else None

        self.on_rollback(undo)
        Transaction.resizes += 1
        refill(lambda: _laid_out(values, order, tensor.device) if new is None else new)
