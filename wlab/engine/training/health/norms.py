"""Norms that are reduced where the tensors are, and reach the host without a sync of their own."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from wlab.engine.training.host_copies import to_host_soon
from wlab.surgery.sharding.shards import local

_is_cpu, _dtype = attrgetter("is_cpu"), attrgetter("dtype")
_HALF = frozenset({torch.float16, torch.bfloat16})


class Norms(NamedTuple):
    """Each of `values` belongs to one of `parameters`. They can be read after the device's next sync."""

    parameters: Sequence[Tensor]
    values: Tensor | list[float]
    scale: Tensor | None = None  # a GradScaler's, by which the values are too large

    def read(self) -> list[float]:
        values: list[float] = self.values.tolist() if isinstance(self.values, Tensor) else self.values
        if self.scale is None:
            return values
        scale = self.scale.item()
        return [value / scale for value in values]

    def total(self) -> float:
        return math.hypot(*self.read())


def gradients_of(parameters: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The parameters that have a gradient, and the values of those gradients on this rank."""
    having, gradients = [], []
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            if type(gradient) is not Tensor:
                gradient = local(gradient)
            having.append(parameter)
            gradients.append(gradient.coalesce()._values() if gradient.is_sparse else gradient)
    return having, gradients


def norms_on(device: torch.device, tensors: list[Tensor]) -> Tensor | list[float]:
    """The norm of each tensor: as numbers if everything is on the CPU, and otherwise as one tensor on the device."""
    if not tensors or (device.type == "cpu" and all(map(_is_cpu, tensors))):
        return list(map(Tensor.item, _norms(tensors)))
    places = defaultdict(list)
    for place, tensor in enumerate(tensors):
        places[tensor.device].append(place)
    if len(places) == 1:
        return _moved(torch.stack(list(_norms(tensors))), device)
    found: dict[int, Tensor] = {}
    for group in places.values():
        found.update(zip(group, _moved(torch.stack(list(_norms([tensors[place] for place in group]))), device)))
    return torch.stack([found[place] for place in range(len(tensors))])


def norms_soon(device: torch.device, parameters: Sequence[Tensor], tensors: list[Tensor]) -> Norms:
    values = norms_on(device, tensors)
    return Norms(parameters, to_host_soon(values, device) if isinstance(values, Tensor) else values)


def _norms(tensors: list[Tensor]) -> Sequence[Tensor]:
    if _HALF.isdisjoint(map(_dtype, tensors)):
        return torch._foreach_norm(tensors) if tensors else ()
    # A norm in half precision would overflow, or keep only three digits.
    widened = iter(torch._foreach_norm([tensor for tensor in tensors if tensor.dtype in _HALF], 2, torch.float32))
    others = iter(_norms([tensor for tensor in tensors if tensor.dtype not in _HALF]))
    return [next(widened if tensor.dtype in _HALF else others) for tensor in tensors]


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, torch.float32, non_blocking=device.type != "cpu")
