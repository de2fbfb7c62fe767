"""Python state as type-tagged JSON plus named tensors. Nothing is pickled.

A JSON object is always `{tag: value}`, so integer keys, tuples and non-finite numbers survive.
"""

import base64
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wlab.surgery.sharding.shards import is_sharded
from wlab.surgery.stored_tensors import StoredTensor, Values, fills_its_storage, read

_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_WORTH_BORROWING = 2**16  # bytes


class Opaque:
    """Stands for what cannot be stored, such as a function. The model file builds it again."""


def encode(state: Any, *, borrow: bool = False) -> tuple[Any, dict[str, Tensor]]:
    """Returns the JSON tree and the tensors that it names. The tensors are copies, on the CPU.

    With `borrow`, those that are on the CPU already may share the state's memory, and are valid until that changes.
    """
    encoder = _Encoder(borrow)
    return encoder.walk(state, ""), encoder.tensors


def unstorable(state: Any) -> str | None:
    """The type of the first value that would be left out, unless it is a function, which has no state."""
    encoder = _Encoder(borrow=True)
    encoder.walk(state, "")
    return next((type(value).__name__ for value in encoder.opaque if not callable(value)), None)


def sharded_tensors(state: Any) -> dict[str, Tensor]:
    """The DTensors themselves, by the names that `encode` gives them. It names them, but leaves their values out."""
    encoder = _Encoder(borrow=True)
    encoder.walk(state, "")
    return encoder.sharded


class _Encoder:
    """A class, because a recursive closure is a reference cycle, which would keep the copies alive."""

    def __init__(self, borrow: bool) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.sharded: dict[str, Tensor] = {}
        self.opaque: list[object] = []
        self._borrow = borrow
        self._borrowed: set[int] = set()  # addresses. safetensors refuses tensors that share memory

    def _store(self, tensor: Tensor, path: str) -> str:
        if is_sharded(tensor):
            self.sharded[path] = tensor
            return path
        name = path if path not in self.tensors else f"{path}#{len(self.tensors)}"
        tensor = tensor.detach()
        if self._borrow and _can_borrow(tensor) and tensor.data_ptr() not in self._borrowed:
            self._borrowed.add(tensor.data_ptr())
            # In a storage object of its own, since one that NumPy has seen can never be resized again.
            data = torch.from_dlpack(tensor.view(-1).view(torch.uint8))  # type: ignore[attr-defined]
            self.tensors[name] = data.view(tensor.dtype).view(tensor.shape)
        else:
            self.tensors[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        return name

    def walk(self, value: Any, path: str) -> Any:
        walk, store = self.walk, self._store
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            return {"scalar": [value.dtype.name, walk(value.item(), path)]}
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else {"float": repr(value)}
        if isinstance(value, Tensor):
            if value.is_sparse:
                components = [value._indices(), value._values(), tuple(value.shape), value.is_coalesced()]
                return {"sparse": walk(components, path)}
            if value.is_complex():
                return {"complex": walk(torch.view_as_real(value.detach()), path)}
            return {"tensor" if value.device.type == "cpu" else "device": store(value, path)}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return {"array": store(torch.from_numpy(value.copy()), path)}
        if isinstance(value, list):
            return [walk(item, f"{path}/{i}") for i, item in enumerate(value)]
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, deque):
            return {"deque": [walk(list(value), path), value.maxlen]}
        for tag, kind in _MAPPINGS.items():
            if isinstance(value, kind):
                return {tag: [[walk(k, path), walk(v, f"{path}/{k}".lstrip("/"))] for k, v in value.items()]}
        for tag, kind in _COLLECTIONS.items():
            if isinstance(value, kind):
                return {tag: walk(list(value), path)}
        self.opaque.append(value)
        return {"opaque": type(value).__name__}


def _can_borrow(tensor: Tensor) -> bool:
    return tensor.is_cpu and fills_its_storage(tensor) and tensor.is_contiguous() and tensor.nbytes >= _WORTH_BORROWING


def decode(
    tree: Any, tensors: Mapping[str, Values], device: torch.device, later: Callable[[str], object] = lambda name: False
) -> Any:
    """The tensors whose names `later` accepts come as `StoredTensor`s, unless they are scalars, sparse or complex."""
    return _Decoder(tensors, device, later).walk(tree)


class _Decoder:
    def __init__(self, tensors: Mapping[str, Values], device: torch.device, later: Callable[[str], object]) -> None:
        self._tensors, self._device, self._later = tensors, device, later

    def _tensor(self, name: str, device: torch.device) -> Values:
        values = self._tensors[name]
        if values.ndim and self._later(name):
            return (
                replace(values, device=device) if isinstance(values, StoredTensor) else StoredTensor.of(values, device)
            )
        return read(values).to(device, copy=True)  # a file's tensors may be unaligned, and that can change sums

    def walk(self, node: Any) -> Any:
        walk, tensors, device = self.walk, self._tensors, self._device
        if isinstance(node, list):
            return [walk(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, value),) = node.items()
        if tag in _MAPPINGS:
            return _MAPPINGS[tag]({walk(k): walk(v) for k, v in value})
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](walk(value))
        match tag:
            case "tensor" | "device":
                return self._tensor(value, device if tag == "device" else torch.device("cpu"))
            case "array":
                return read(tensors[value]).numpy().copy()
            case "sparse":
                *components, coalesced = decode(value, tensors, device)
                return torch.sparse_coo_tensor(*components, is_coalesced=coalesced, check_invariants=True)
            case "complex":
                return torch.view_as_complex(decode(value, tensors, device))
            case "scalar":
                return np.dtype(value[0]).type(walk(value[1]))
            case "float":
                return float(value)
            case "bytes":
                return base64.b64decode(value)
            case "deque":
                return deque(walk(value[0]), value[1])
            case "opaque":
                return Opaque()
        raise ValueError(f"unknown tag {tag!r}")


def fill_opaque(saved: Any, live: Any) -> Any:
    """`saved`, with whatever could not be stored taken from the same place in `live`."""
    if isinstance(saved, Opaque):
        return live
    if type(saved) is dict and isinstance(live, dict):
        return {key: fill_opaque(value, live.get(key)) for key, value in saved.items()}
    if type(saved) in (list, tuple) and isinstance(live, list | tuple) and len(saved) == len(live):
        return type(saved)(map(fill_opaque, saved, live))
    return saved
