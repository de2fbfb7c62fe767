"""Simulated quantization: the forward pass sees rounded weights, and their gradients go to the stored ones."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, lower: float, upper: float, buckets: int) -> Tensor:
        quantum = (upper - lower) / (buckets - 1)
        return weight.clamp(lower, upper).sub_(lower).div_(quantum).add_(0.5).floor_().mul_(quantum).add_(lower)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0], None, None, None


@contextmanager
def quantized(model: nn.Module, groups: Iterable[dict[str, Any]]) -> Iterator[None]:
    rounded = {
        id(parameter): _Quantize.apply(parameter, *levels)  # type: ignore[no-untyped-call]
        for group in groups
        if (levels := group.get("simulated_quantization"))
        for parameter in group["params"]
    }
    places = [
        (module._parameters, name, parameter)
        for module in model.modules()
        for name, parameter in module._parameters.items()
        if id(parameter) in rounded
    ]
    try:
        for parameters, name, parameter in places:
            parameters[name] = rounded[id(parameter)]
        yield
    finally:
        for parameters, name, parameter in places:
            parameters[name] = parameter
