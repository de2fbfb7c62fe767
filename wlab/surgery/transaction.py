"""Makes an edit atomic: if any part of it fails, all of it is rolled back."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from types import TracebackType
from typing import Any

import torch
from torch import Tensor

ABSENT = object()


def memory_order(tensor: Tensor) -> list[int]:
    """The tensor's axes, from the largest stride to the smallest."""
    return sorted(range(tensor.ndim), key=lambda d: (-tensor.stride()[d], tensor.shape[d] == 1))


def laid_out_like(template: Tensor, values: Tensor) -> Tensor:
    """A copy of `values` with the memory order (such as channels_last) and device of `template`."""
    copy = torch.empty_permuted(values.shape, memory_order(template), dtype=values.dtype, device=template.device)
    return copy.copy_(values)


class Transaction:
    """Records how to undo each change made through it. An exception in its `with` block rolls them all back."""

    # Counts the resizes in this process. Even one that is rolled back drops DistributedDataParallel's gradient hook.
    resizes = 0

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._at_commit: list[Callable[[], object]] = []

    def __enter__(self) -> "Transaction":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None:
            self.rollback()
        for action in self._at_commit:
            action()

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """An exception in this block rolls back only the block's own changes."""
        kept = len(self._undo)
        try:
            yield
        except BaseException:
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
                self._undo.pop()()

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
        data = tensor.detach()
        old = data.clone()
        self.on_rollback(lambda: data.copy_(old))
        return data

    def resize(self, tensor: Tensor, values: Tensor) -> None:
        """Replace a tensor's contents with values of any shape, and drop its gradient.

        `set_` keeps the Parameter object, so the optimizer and hooks still know it, and it works while the last
        loss is alive. Assigning `.data` would break the next backward pass.
        """
        old, grad = tensor.detach(), tensor.grad

        def undo() -> None:
            tensor.set_(old)  # type: ignore[call-overload]
            tensor.grad = grad

        self.on_rollback(undo)
        Transaction.resizes += 1
        tensor.grad = None
        with torch.no_grad():
            tensor.set_(laid_out_like(old, values))  # type: ignore[call-overload]
