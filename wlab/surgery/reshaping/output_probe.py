"""Computes the model's outputs on the example batch, so that they can be compared before and after an edit."""

import operator
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from wlab.frames import out_of_memory
from wlab.surgery.isolation import is_users, preserve_state
from wlab.surgery.network import Network
from wlab.surgery.rng import seed_rngs
from wlab.surgery.tracing.rules.along import REDUCTIONS
from wlab.surgery.tracing.tracer import tensors_in

_FLOAT32_PRECISION = 1e-6  # an epsilon below this means float32 or better
_CONSTANT_FOR_RANDOM_OP = dict.fromkeys("rand rand_like randn randn_like normal uniform exponential".split(), 0.5) | {
    "bernoulli": 1.0
}


class _Measurement(NamedTuple):
    width: int  # the number of elements that each statistic is taken over
    statistics: list[Tensor]


class Statistics(TorchDispatchMode):
    """Records each norm's statistics. Given an earlier record, it reuses those wherever a norm's width has changed.

    A norm over the edited axis makes every output depend on the number of neurons. With the old statistics, the outputs
    must match as closely as they do without a norm, so the norm cannot mask a wrong edit.
    """

    def __init__(self, earlier: "Statistics | None" = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._earlier = iter(earlier.record if earlier else ())
        self.record: list[_Measurement] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        norm = name in ("native_layer_norm", "native_group_norm", "_fused_rms_norm")
        if not norm and name not in REDUCTIONS.split():
            return result
        x = args[0]
        statistics = tensors_in(result)[1:] if norm else tensors_in(result)  # a norm returns its output first
        if not norm and (statistics[0].ndim != x.ndim or not x.is_floating_point()):
            return result
        self.record.append(_Measurement(x.numel() // max(1, statistics[0].numel()), [s.clone() for s in statistics]))
        width, old = next(self._earlier, self.record[-1])
        if width == self.record[-1].width or [s.shape for s in old] != [s.shape for s in statistics]:
            return result
        old = [s.clone() for s in old]
        if norm:
            return (_normalised(name, args, old), *old)
        return old[0] if isinstance(result, Tensor) else tuple(old)


def _normalised(name: str, args: Sequence[Any], statistics: list[Tensor]) -> Tensor:
    """What the norm op called `name` would return if it had measured these statistics."""
    x = args[0]
    grouped = name == "native_group_norm"
    *mean, scale = (statistic.reshape(-1, 1) for statistic in statistics)
    y: Tensor = ((x.reshape(len(scale), -1) - sum(mean)) * scale).view(x.shape)
    affine = args[1:3] if grouped else args[2 : 3 + len(mean)]
    for tensor, op in zip(affine, (operator.mul, operator.add)):
        if tensor is not None:
            y = op(y, tensor.view(-1, *[1] * (x.ndim - 2)) if grouped else tensor)
    return torch.empty_like(x, memory_format=torch.preserve_format if grouped else torch.contiguous_format).copy_(y)


class _WithoutNoise(TorchDispatchMode):
    """Replaces random values, which would change with the shapes, by constants. Notes the coarsest dtype in use."""

    precision = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__.removesuffix("_")
        if isinstance(result, Tensor) and result.is_floating_point():
            self.precision = max(self.precision, torch.finfo(result.dtype).eps)
        if name == "native_dropout":
            return args[0].clone(), result[1]
        if name == "normal" and not func._schema.is_mutable:
            return result.copy_(args[0] + 0.5 * args[1])
        return result.fill_(_CONSTANT_FOR_RANDOM_OP[name]) if name in _CONSTANT_FOR_RANDOM_OP else result


class Probe:
    """Runs the example batch repeatably, and without autocast where the model allows it."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._autocast_off = network.graph.precision > _FLOAT32_PRECISION
        self._precision = 0.0 if self._autocast_off else network.graph.precision
        self._autocast_checked = False
        self.shapes: list[tuple[int, ...]] = []  # of all that the latest pass returned

    @property
    def rounding(self) -> float:
        return rounding(self._network.device, self._precision)

    def outputs(
        self,
        statistics: Statistics | None = None,
        inside: AbstractContextManager[object] | None = None,
        *,
        training: bool = False,
    ) -> list[Tensor]:
        """The outputs in eval mode. Without `statistics`, torch takes the same fused paths as in an evaluation.

        `inside` wraps the forward pass. With `training`, the user's blocks stay in their modes, but not their layers.
        """
        if not self._autocast_checked and self._autocast_off:  # autocast's rounding could hide an error of 20%
            try:
                self._run(None)
            except Exception as error:  # the user's code has casts of its own
                if out_of_memory(error):
                    raise
                self._autocast_off = False
        self._autocast_checked = True
        return self._run(statistics, inside, training)

    def _run(
        self,
        statistics: Statistics | None,
        inside: AbstractContextManager[object] | None = None,
        training: bool = False,
    ) -> list[Tensor]:
        network, model = self._network, self._network.model
        returned: list[Tensor] = []
        without_noise = _WithoutNoise()  # type: ignore[no-untyped-call]
        kind = network.device.type

        def disable_autocast(*_: object) -> None:
            torch.set_autocast_enabled(kind, False)

        with ExitStack() as stack:
            stack.enter_context(preserve_state(model, network.device))
            stack.enter_context(model.register_forward_hook(lambda _, __, output: returned.extend(tensors_in(output))))
            stack.enter_context(torch.set_grad_enabled(statistics is not None))
            stack.callback(torch.clear_autocast_cache)
            stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            if self._autocast_off:
                for module in model.modules():
                    stack.enter_context(module.register_forward_pre_hook(disable_autocast))
            blocks = [m for m in model.modules() if training and m.training and is_users(m) and m._modules]
            model.eval()
            for block in blocks:
                block.training = True
            seed_rngs(0)
            torch.clear_autocast_cache()
            plain = not training and not network.graph.random and network.graph.precision <= _FLOAT32_PRECISION
            with nullcontext() if plain else without_noise, statistics or nullcontext(), inside or nullcontext():
                results = tensors_in(network.forward())
            self.shapes = [tuple(tensor.shape) for tensor in returned + results]
            self._precision = max(self._precision, without_noise.precision)
            # Prefer the model's own outputs, and tensors to scalars: a loss may rightly depend on the neuron count.
            found = [t for t in returned or results if t.is_floating_point() and t.numel()]
            found = [t for t in found if t.ndim] or found
            return [t.detach().to("cpu", torch.float64, copy=True) for t in found]


def rounding(device: torch.device, precision: float) -> float:
    """The error to expect from summing in another order, relative to the largest output. GPUs use TF32."""
    return max(1e-3 if device.type == "cpu" else 2e-2, 30 * precision)


def distance(before: list[Tensor], after: list[Tensor]) -> float:
    """The largest difference between two sets of outputs, ignoring values that are not finite."""
    return max((float((a - b).nan_to_num(0, 0, 0).abs().max()) for a, b in zip(before, after)), default=0.0)
