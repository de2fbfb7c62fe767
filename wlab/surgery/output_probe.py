"""The model's outputs on the example batch, to compare before and after an edit."""

import operator
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from wlab.surgery.isolation import preserve_state
from wlab.surgery.network import Network
from wlab.surgery.rng import seed_rngs
from wlab.surgery.tracing.rules.along import REDUCTIONS
from wlab.surgery.tracing.tracer import tensors_in

_FINE = 1e-6  # the precision of float32, or better
_NOISE = dict.fromkeys("rand rand_like randn randn_like normal uniform exponential".split(), 0.5) | {"bernoulli": 1.0}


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


class _Steady(TorchDispatchMode):
    """Puts constants in the place of noise, which would change with the shapes. Notes the coarsest type in use."""

    precision = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__.removesuffix("_")
        if isinstance(result, Tensor) and result.is_floating_point():
            self.precision = max(self.precision, torch.finfo(result.dtype).eps)
        if name == "native_dropout":
            return args[0].clone(), result[1]
        if name == "normal" and not func._schema.is_mutable:
            return result.copy_(args[0] + 0.5 * args[1])
        return result.fill_(_NOISE[name]) if name in _NOISE else result


class Probe:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._autocast_off = network.graph.precision > _FINE
        self._precision = 0.0 if self._autocast_off else network.graph.precision
        self._proven = False

    @property
    def rounding(self) -> float:
        return rounding(self._network.device, self._precision)

    def outputs(self, statistics: Statistics | None = None) -> list[Tensor]:
        """In eval mode. Without `statistics` it takes the same fused ways as an evaluation."""
        if not self._proven and self._autocast_off:  # its rounding would hide an error of a fifth
            try:
                self._run(None)
            except Exception:  # the user's code has casts of its own
                self._autocast_off = False
        self._proven = True
        return self._run(statistics)

    def _run(self, statistics: Statistics | None) -> list[Tensor]:
        network, model, returned, steady = self._network, self._network.model, list[Tensor](), _Steady()  # type: ignore[no-untyped-call]
        kind = network.device.type
        with ExitStack() as stack:
            stack.enter_context(preserve_state(model, network.device))
            stack.enter_context(model.register_forward_hook(lambda _, __, output: returned.extend(tensors_in(output))))
            stack.enter_context(torch.set_grad_enabled(statistics is not None))
            stack.callback(torch.clear_autocast_cache)
            stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            for module in model.modules() if self._autocast_off else ():
                stack.enter_context(
                    module.register_forward_pre_hook(lambda *_: torch.set_autocast_enabled(kind, False))
                )
            model.eval()
            seed_rngs(0)
            torch.clear_autocast_cache()
            plain = not network.graph.random and network.graph.precision <= _FINE
            with nullcontext() if plain else steady, statistics or nullcontext():
                results = tensors_in(network.forward())
            self._precision = max(self._precision, steady.precision)
            # The model's own, rather than a loss or a penalty, which may rightly count the neurons.
            found = [t for t in returned or results if t.is_floating_point() and t.numel()]
            return [t.detach().to("cpu", torch.float64, copy=True) for t in [t for t in found if t.ndim] or found]


def rounding(device: torch.device, precision: float) -> float:
    """The share of the largest output by which sums in another order may differ. GPUs use TF32."""
    return max(1e-3 if device.type == "cpu" else 2e-2, 30 * precision)


def distance(before: list[Tensor], after: list[Tensor]) -> float:
    return max((float((a - b).nan_to_num(0, 0, 0).abs().max()) for a, b in zip(before, after)), default=0.0)
