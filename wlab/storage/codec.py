"""Python state as type-tagged JSON plus named tensors. Nothing is pickled.

A JSON object is always `{tag: value}`, so integer keys, tuples and non-finite numbers survive.
"""

import base64
import math
from collections import Counter, OrderedDict, deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


class Opaque:
    """Stands for what cannot be stored, such as a function. The model file builds it again."""


def encode(state: Any) -> tuple[Any, dict[str, Tensor]]:
    """Returns the JSON tree and the tensors that it names. The tensors are copies, on the CPU."""
    tensors: dict[str, Tensor] = {}

    def store(tensor: Tensor, path: str) -> str:
        name = path if path not in tensors else f"{path}#{len(tensors)}"
        tensors[name] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return name

    def walk(value: Any, path: str) -> Any:
        if isinstance(value, np.generic):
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
        if isinstance(value, np.ndarray):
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
        return {"opaque": type(value).__name__}

    return walk(state, ""), tensors


def decode(tree: Any, tensors: dict[str, Tensor], device: torch.device) -> Any:
    def walk(node: Any) -> Any:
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
            case "tensor" | "device":  # copied, since a file's tensors may be unaligned, and that can change sums
                return tensors[value].to(device if tag == "device" else "cpu", copy=True)
            case "array":
                return tensors[value].numpy().copy()
            case "sparse":
                *components, coalesced = walk(value)
                return torch.sparse_coo_tensor(*components, is_coalesced=coalesced, check_invariants=True)
            case "complex":
                return torch.view_as_complex(walk(value))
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

    return walk(tree)


def fill_opaque(saved: Any, live: Any) -> Any:
    """`saved`, with whatever could not be stored taken from the same place in `live`."""
    if isinstance(saved, Opaque):
        return live
    if type(saved) is dict and isinstance(live, dict):
        return {key: fill_opaque(value, live.get(key)) for key, value in saved.items()}
    if type(saved) in (list, tuple) and isinstance(live, list | tuple) and len(saved) == len(live):
        return type(saved)(map(fill_opaque, saved, live))
    return saved
