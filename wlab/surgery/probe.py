"""The model's outputs on the example batch, to compare before and after an edit."""

import operator
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from wlab.surgery.isolation import seed_streams, undisturbed
from wlab.surgery.network import Network
from wlab.surgery.rules.along import REDUCTIONS
from wlab.surgery.trace import tensors_in


class _Measured(NamedTuple):
    width: int  # elements behind each statistic
    statistics: list[Tensor]


class Statistics(TorchDispatchMode):
    """Records what each norm measures. Given an earlier record, it uses that wherever a norm's width has changed.

    A norm over the edited axis makes every output depend on the number of neurons. With its statistics held, outputs
    must match as closely as they do without a norm, and a wrong edit has nowhere to hide.
    """

    def __init__(self, earlier: "Statistics | None" = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._earlier = iter(earlier.record if earlier else ())
        self.record: list[_Measured] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        norm = name in ("native_layer_norm", "native_group_norm", "_fused_rms_norm")
        if not norm and name not in REDUCTIONS.split():
            return result
        statistics, x = tensors_in(result)[norm:], args[0]
        if not norm and (statistics[0].ndim != x.ndim or not x.is_floating_point()):
            return result
        self.record.append(_Measured(x.numel() // max(1, statistics[0].numel()), [s.clone() for s in statistics]))
        width, old = next(self._earlier, self.record[-1])
        if width == self.record[-1].width or [s.shape for s in old] != [s.shape for s in statistics]:
            return result
        old = [s.clone() for s in old]
        if norm:
            return (_normalised(name, args, old), *old)
        return old[0] if isinstance(result, Tensor) else tuple(old)


def _normalised(name: str, args: Sequence[Any], statistics: list[Tensor]) -> Tensor:
    x, grouped = args[0], name == "native_group_norm"
    *mean, scale = (statistic.reshape(-1, 1) for statistic in statistics)
    y: Tensor = ((x.reshape(len(scale), -1) - sum(mean)) * scale).view(x.shape)
    affine = args[1:3] if grouped else args[2 : 3 + len(mean)]
    for tensor, op in zip(affine, (operator.mul, operator.add)):
        if tensor is not None:
            y = op(y, tensor.view(-1, *[1] * (x.ndim - 2)) if grouped else tensor)
    return torch.empty_like(x, memory_format=torch.preserve_format if grouped else torch.contiguous_format).copy_(y)


def outputs(network: Network, statistics: Statistics | None = None) -> list[Tensor]:
    """In eval mode. Without `statistics` it takes the same fused ways as an evaluation."""
    model, returned = network.model, list[Tensor]()
    with (
        undisturbed(model, network.device),
        model.register_forward_hook(lambda _, __, output: returned.extend(tensors_in(output))),
        torch.set_grad_enabled(statistics is not None),
    ):
        model.eval()
        seed_streams(0)
        torch.clear_autocast_cache()
        with statistics or nullcontext():
            results = tensors_in(network.forward())
        torch.clear_autocast_cache()
        # The model's own, rather than a loss or a penalty, which may rightly count the neurons.
        found = [t for t in returned or results if t.is_floating_point() and t.numel()]
        return [t.detach().to("cpu", torch.float64, copy=True) for t in [t for t in found if t.ndim] or found]


def rounding(network: Network) -> float:
    """The share of the largest output by which sums in another order may differ. GPUs use TF32."""
    return max(1e-3 if network.device.type == "cpu" else 2e-2, 30 * network.graph.precision)


def distance(before: list[Tensor], after: list[Tensor]) -> float:
    return max((float((a - b).nan_to_num(0, 0, 0).abs().max()) for a, b in zip(before, after)), default=0.0)
