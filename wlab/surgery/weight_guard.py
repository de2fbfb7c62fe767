"""Takes back what a block writes to a model's weights. `max_norm` does so in a forward pass, and LoRA in `eval()`."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from wlab.surgery.stored_tensors import is_ordinary

COPIED_BYTES = 2**22  # up to this size, copying all weights costs less than looking at every op


@contextmanager
def weights_restored(model: nn.Module) -> Iterator[None]:
    weights = [(p, p.data) for p in model.parameters()]  # through .data, so that a live autograd graph sees no change
    small = sum(p.nbytes for p, _ in weights) <= COPIED_BYTES
    guard = None if small else _CopyBeforeWrite([data for _, data in weights])
    copies = guard.copies if guard else [(data, data.clone()) for _, data in weights]
    try:
        with guard or nullcontext():
            yield
    finally:
        for data, copy in copies:
            data.copy_(copy)
        for parameter, data in weights:
            if (small or is_ordinary(data)) and parameter.data_ptr() != data.data_ptr():
                parameter.data = data


def unguarded() -> AbstractContextManager[object]:
    """Inside `weights_restored`, for code that has nothing to do with the model."""
    guarded = isinstance(_get_current_dispatch_mode(), _CopyBeforeWrite)
    return _disable_current_modes() if guarded else nullcontext()


class _CopyBeforeWrite(TorchDispatchMode):
    """Copies a weight just before an op first writes to its storage."""

    supports_higher_order_operators = True

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.copies: list[tuple[Tensor, Tensor]] = []
        self._room = max(weight.nbytes for weight in weights)  # on the device. Further copies go to the host
        self._unwritten: dict[int, list[Tensor]] = defaultdict(list)  # by storage
        for weight in filter(is_ordinary, weights):
            self._unwritten[weight.untyped_storage()._cdata].append(weight)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for place, name in _written_arguments(func):
            for tensor in tree_leaves(args[place] if place < len(args) else kwargs.get(name)):
                if isinstance(tensor, Tensor) and is_ordinary(tensor):
                    self._copy(tensor.untyped_storage()._cdata)
        return func(*args, **kwargs)

    def _copy(self, storage: int) -> None:
        for weight in self._unwritten.pop(storage, ()):
            self._room -= weight.nbytes
            self.copies.append((weight, weight.to(weight.device if self._room >= 0 else "cpu", copy=True)))


@cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    arguments = op._schema.arguments if hasattr(op, "_schema") else ()
    return [(i, a.name) for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write]
