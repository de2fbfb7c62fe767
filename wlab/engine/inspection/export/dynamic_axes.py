"""Finds the axes of the inputs that are the batch and the sequence, and makes inputs of other sizes along them."""

import torch
from torch import Tensor

BATCH = "batch"
Axes = list[dict[int, str]]  # for each input, the name of each dynamic axis


def batch_axes(inputs: list[Tensor], samples: int) -> Axes:
    """The batch is the first axis that is as long as the example has samples, so it may come after the sequence."""
    if not any(samples in tensor.shape[:2] for tensor in inputs):
        samples = next((len(tensor) for tensor in inputs if tensor.ndim), 0)
    return [{tensor.shape.index(samples): BATCH} if samples in tensor.shape[:2] else {} for tensor in inputs]


def with_sequence_axes(inputs: list[Tensor], batch: Axes) -> Axes:
    """Token ids and [batch, steps, features] have a sequence. So has a mask or any other input of that length."""
    names: dict[int, str] = {}  # by length
    for tensor, axes in zip(inputs, batch):
        is_sequence = tensor.ndim == 3 or (tensor.ndim == 2 and not tensor.is_floating_point())
        if axes and is_sequence and (length := tensor.shape[1 if 0 in axes else 0]) > 2:
            names.setdefault(length, f"sequence_{len(names) + 1}" if names else "sequence")
    found = []
    for tensor, axes in zip(inputs, batch):
        candidates = range(min(2, tensor.ndim)) if tensor.ndim < 4 else range(2, tensor.ndim)
        found.append({axis: names[tensor.shape[axis]] for axis in candidates if tensor.shape[axis] in names} | axes)
    return found


def with_batch_size(inputs: list[Tensor], axes: Axes, size: int) -> list[Tensor]:
    """The samples are repeated as often as it takes."""
    resized = []
    for tensor, own in zip(inputs, axes):
        for axis in (axis for axis, name in own.items() if name == BATCH):
            tensor = tensor.index_select(axis, (torch.arange(size) % tensor.shape[axis]).to(tensor.device))
        resized.append(tensor)
    return resized


def shortened(inputs: list[Tensor], axes: Axes) -> list[Tensor]:
    """Each sequence is one step shorter. A longer one might be beyond what the model takes."""
    resized = []
    for tensor, own in zip(inputs, axes):
        for axis in (axis for axis, name in own.items() if name != BATCH):
            tensor = tensor.narrow(axis, 0, tensor.shape[axis] - 1).contiguous()
        resized.append(tensor)
    return resized


def batch_size_of(inputs: list[Tensor], axes: Axes) -> int:
    sizes = (tensor.shape[axis] for tensor, own in zip(inputs, axes) for axis, name in own.items() if name == BATCH)
    return next(sizes, 0)
