"""Tensors with the whole shapes of a sharded model's parameters, which together take the memory of the largest.

They are real tensors and not meta tensors, since a forward pass may branch on values.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

_VALUE = 2**-7  # not zero, since a model may divide by the norm of a weight
_aten = torch.ops.aten


class Placeholders(TorchDispatchMode):
    """As a dispatch mode, it answers a copy of a placeholder, such as autocast makes, with another placeholder."""

    def __init__(self, size: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._size = size
        self._memory: dict[tuple[torch.dtype, torch.device], Tensor] = {}

    def _memory_for(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        if (dtype, device) not in self._memory:
            self._memory[dtype, device] = torch.full((self._size,), _VALUE, device=device).to(dtype)
        return self._memory[dtype, device]

    def like(self, parameter: Any, dtype: torch.dtype | None) -> nn.Parameter:
        """`dtype` is that of a mixed precision policy."""
        dtype = dtype if dtype and parameter.is_floating_point() else parameter.dtype
        device = torch.empty(0, device=parameter.device_mesh.device_type).device
        values = self._memory_for(dtype, device)[: parameter.numel()].view(parameter.shape)
        return nn.Parameter(values, requires_grad=parameter.requires_grad)

    def _is_placeholder(self, tensor: Tensor) -> bool:
        memory = self._memory.get((tensor.dtype, tensor.device))
        if memory is None or type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            return False
        return tensor.untyped_storage().data_ptr() == memory.data_ptr()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _aten.copy_.default and self._is_placeholder(args[0]):
            return args[0]
        if func in (_aten.clone.default, _aten._to_copy.default) and self._is_placeholder(source := args[0]):
            layout = func(torch.empty_like(source, device="meta"), **kwargs | _on_meta(func))
            memory = self._memory_for(layout.dtype, kwargs.get("device") or source.device)
            return memory.as_strided(layout.shape, layout.stride(), 0)
        return func(*args, **kwargs)


def _on_meta(func: Any) -> dict[str, Any]:
    return {"device": torch.device("meta")} if func is _aten._to_copy.default else {}
