"""Finds what follows each layer in a forward pass: its own norm, and whether it ends in a ReLU-like function."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from wlab.surgery.layers import CHANNEL_NORMS, Layer, norm_axis
from wlab.surgery.tracing.graph import Coupling, Graph

_RECTIFIERS = frozenset("relu leaky_relu _prelu_kernel rrelu_with_noise threshold gelu silu mish hardswish".split())
_CLAMPS = ("hardtanh", "clamp", "clamp_min")  # rectifiers when their floor is 0, as in ReLU6
_VIEWS = frozenset("view _unsafe_view permute t transpose unsqueeze squeeze clone detach alias _to_copy".split())
_KEEP_SIGN = ("max_pool", "adaptive_max_pool", "native_dropout")


class _Output(NamedTuple):
    layer: Layer
    direct: bool  # nothing but its layout has changed since the layer made it


class FollowingOps:
    """Follows each layer's output through views, pooling and its norm, to the ops that use it."""

    def __init__(self) -> None:
        self._outputs: dict[int, _Output] = {}  # by id of a tensor, which the tracer keeps alive
        self._uses: dict[Layer, set[str]] = defaultdict(set)
        self._owners: dict[nn.Module, set[Layer | None]] = defaultdict(set)
        self._entered: dict[nn.Module, _Output | None] = {}
        self._axes: dict[nn.Module, int] = {}

    def layer_ran(self, layer: Layer, output: Tensor) -> None:
        self._outputs[id(output)] = _Output(layer, direct=True)

    def direct_source(self, tensor: Tensor) -> Layer | None:
        output = self._outputs.get(id(tensor))
        return output.layer if output and output.direct else None

    def enter_norm(self, norm: nn.Module, tensor: Tensor, owner: Layer | None, axis: int) -> None:
        """Note that a norm starts. `owner` is the layer that produced its input, with its neurons on `axis`."""
        usual = norm_axis(norm, tensor)
        if axis != usual and getattr(norm, "weight", None) is None:  # with a weight, `annotate` decides
            owner = None
        self._owners[norm].add(owner)
        self._axes[norm] = axis if axis < tensor.ndim - 1 or isinstance(norm, CHANNEL_NORMS) else -1
        self._entered[norm] = self._outputs.pop(id(tensor)) if owner else None

    def leave_norm(self, norm: nn.Module, tensor: Tensor, output: Tensor) -> None:
        if entered := self._entered.pop(norm, None):
            self._outputs[id(tensor)] = self._outputs[id(output)] = entered._replace(direct=False)

    def op(self, name: str, args: Sequence[Any], inputs: list[Tensor], out: Tensor | None, masked: bool) -> None:
        """Note an op. `masked` means that one of its operands is uniform, like a dropout mask."""
        for tensor in inputs:
            if (output := self._outputs.get(id(tensor))) is None:
                continue
            if name in _VIEWS or name.startswith(_KEEP_SIGN) or (name == "mul" and masked):
                self._outputs[id(out)] = output._replace(direct=output.direct and name in _VIEWS)
                continue
            rectifies = name in _RECTIFIERS or (name in _CLAMPS and isinstance(args[1], int | float) and args[1] == 0)
            self._uses[output.layer].add("relu" if rectifies else name)
            if tensor is out:
                del self._outputs[id(tensor)]

    def returned(self, tensor: Tensor) -> None:
        if output := self._outputs.get(id(tensor)):
            self._uses[output.layer].add("output")

    def annotate(self, model: nn.Module, graph: Graph) -> None:
        """Write the findings into the layers. A norm that several layers share belongs to none."""
        names = {module: name for name, module in model.named_modules()}
        for layer, uses in self._uses.items():
            layer.rectified = uses == {"relu"}
            layer.saturating_activation = next((name for name in ("tanh", "sigmoid") if uses == {name}), None)
        for norm, (owner, *others) in self._owners.items():
            if others or (owner and not _scales_neurons(norm, owner, graph)):
                for layer in filter(None, (owner, *others)):
                    # The layer's statistics are taken before the norm, so they say nothing about the activation.
                    layer.rectified, layer.saturating_activation = False, None
            elif owner and owner.norm is None:
                owner.norm, owner.norm_name, owner.norm_axis = norm, names[norm], self._axes[norm]


def _scales_neurons(norm: nn.Module, layer: Layer, graph: Graph) -> bool:
    """Whether the norm has one scale for each neuron of the layer, or no scales at all."""
    weight, neurons = getattr(norm, "weight", None), graph.neuron_slot(layer)
    if weight is None or neurons is None or (slot := graph.slot(weight, 0)) is None:
        return weight is None
    return np.array_equal(graph.units(slot, Coupling.SAME), graph.units(neurons, Coupling.SAME))
