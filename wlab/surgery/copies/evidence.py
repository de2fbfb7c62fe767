"""The evidence on whether some tensors are a copy of the weights: their values, and the name of their holder."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

# Words in a holder's name or class.
AVERAGE_WORDS = frozenset("ema swa avg average averaged shadow polyak target targ tgt best".split())
SLOW_WORDS = frozenset("slow lookahead".split())
COPY_WORDS = AVERAGE_WORDS | SLOW_WORDS
# These tell a copy inside the model from a frozen part of it, but only if the values agree as well.
WEAK_COPY_WORDS = frozenset("teacher momentum k key m old copy backup".split())
STATISTIC_WORDS = frozenset("grad grads gradient gradients fisher importance omega mask masks sq var exp".split())

_SAMPLED_TENSORS, _SAMPLED_VALUES = 16, 2048


class Pair(NamedTuple):
    source: Tensor  # the model's
    tensor: Tensor  # the copy's


class Likeness(NamedTuple):
    correlation: float
    scale: float  # the copy's spread, relative to the model's
    values: int  # that were compared

    @property
    def unrelated(self) -> bool:
        """Whether independent weights might correlate as much."""
        return self.correlation < min(0.99, max(0.35, 4 / math.sqrt(max(1, self.values))))

    @property
    def related(self) -> bool:
        return not self.unrelated and self.correlation >= 0.6

    @property
    def same_scale(self) -> bool:
        return 0.25 < self.scale < 4


def is_dense(value: object) -> bool:
    """Whether it is an ordinary tensor with values."""
    if not issubclass(type(value), Tensor) or type(value) not in (Tensor, nn.Parameter):
        return False
    assert isinstance(value, Tensor)
    return value.layout == torch.strided and not (value.is_meta or value.is_nested or value.is_quantized)


def memory_of(tensor: Tensor) -> tuple[object, ...]:
    """Equal for tensors that are aliases of each other."""
    return tensor.device, tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride()


def likeness(pairs: list[Pair]) -> Likeness:
    """Judged by trained matrices where there are any: norms start alike, and frozen parts may be shared."""
    usable = [pair for pair in pairs if pair.source.is_floating_point() and pair.tensor.is_floating_point()]
    usable = [pair for pair in usable if pair.source.ndim > 1] or usable
    usable = [pair for pair in usable if pair.source.requires_grad] or usable
    products, logs, total = 0.0, 0.0, 0
    for pair in usable[:: max(1, len(usable) // _SAMPLED_TENSORS)]:
        ours, theirs = _sample(pair.source), _sample(pair.tensor)
        if len(ours) < 2 or not ours.std():
            continue
        total += len(ours)
        if theirs.std():
            products += len(ours) * float(np.corrcoef(ours, theirs)[0, 1])
            logs += len(ours) * math.log(theirs.std() / ours.std())
    return Likeness(products / total, math.exp(logs / total), total) if total else Likeness(0.0, 1.0, 0)


def _sample(tensor: Tensor) -> "np.typing.NDArray[np.float64]":
    stride = (tensor.numel() // _SAMPLED_VALUES) | 1
    return tensor.detach().reshape(-1)[::stride].cpu().double().nan_to_num(0, 0, 0).clamp(-1e30, 1e30).numpy()
