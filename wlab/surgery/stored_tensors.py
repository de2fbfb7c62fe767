"""Tensors whose values stay in a file or in host memory until they are needed, so that a load holds one at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class StoredTensor:
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device  # where it belongs
    read: Callable[[], Tensor]  # gives the values on the host. They must be neither changed nor kept
    read_block: Callable[[tuple[slice, ...]], Tensor] | None = None  # if a part can be read without the rest

    @classmethod
    def of(cls, values: Tensor, device: torch.device) -> "StoredTensor":
        return cls(values.shape, values.dtype, device, lambda: values)

    @property
    def ndim(self) -> int:
        return len(self.shape)


Values = Tensor | StoredTensor


def read(values: Values) -> Tensor:
    """The values, to copy from."""
    return values.read() if isinstance(values, StoredTensor) else values


def loaded(values: Values, device: torch.device | None = None) -> Tensor:
    """A tensor to keep, on this device or else on its own."""
    return read(values).to(device or values.device, copy=isinstance(values, StoredTensor))


def memory_order(tensor: Tensor) -> list[int]:
    """The tensor's axes, from the largest stride to the smallest."""
    return sorted(range(tensor.ndim), key=lambda d: (-tensor.stride()[d], tensor.shape[d] == 1))


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def is_ordinary(tensor: Tensor) -> bool:
    """Whether its bytes are all that there is to its values."""
    special = tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not special


def fills_its_storage(tensor: Tensor) -> bool:
    if not is_ordinary(tensor) or not tensor.permute(memory_order(tensor)).is_contiguous():
        return False
    return 0 < tensor.nbytes == tensor.untyped_storage().nbytes()


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat uint8 tensor on the host. It shares the memory of a contiguous tensor that is there already."""
    dense = tensor.detach().cpu().resolve_conj().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)  # a single value may have any stride


def dtype_name(dtype: torch.dtype) -> str:
    """Such as `float32`, which is its name in the module `torch`."""
    return str(dtype).removeprefix("torch.")
