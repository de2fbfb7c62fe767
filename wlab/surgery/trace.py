"""Records a real forward pass, and carries labels along with the activations."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from wlab.surgery import rules
from wlab.surgery.followers import Followers
from wlab.surgery.graph import Axis, Graph
from wlab.surgery.isolation import seed_streams, undisturbed
from wlab.surgery.layers import NORMS, Layer, norm_axis

OUTPUT = "they are outputs of the model"
_FACTORIES = frozenset(
    """empty empty_strided zeros ones full rand randn scalar_tensor new_empty new_zeros new_ones new_full
    empty_like zeros_like ones_like full_like rand_like randn_like""".split()
)
_FILLS = frozenset(["bernoulli", "normal", "uniform", "fill", "zero", "_to_copy", "detach"])


def tensors_in(value: object) -> list[Tensor]:
    leaves = tree_leaves(value)
    fields = [v for leaf in leaves if hasattr(leaf, "__dataclass_fields__") for v in tree_leaves(vars(leaf))]
    return [leaf for leaf in leaves + fields if isinstance(leaf, Tensor)]


def trace(
    model: nn.Module, layers: list[Layer], forward: Callable[[], object], device: torch.device
) -> tuple[Graph, Followers]:
    """Run `forward` in the model's training modes and in eval mode. Nothing about the model is left changed."""
    graph = Graph(model, layers)
    recorder = _Recorder(graph)
    returned: list[Tensor] = []
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.module.register_forward_hook(partial(recorder.after_layer, layer)))
        for norm in (module for module in model.modules() if isinstance(module, NORMS)):
            hooks.enter_context(norm.register_forward_pre_hook(recorder.before_norm))
            hooks.enter_context(norm.register_forward_hook(recorder.after_norm))
        hooks.enter_context(model.register_forward_hook(lambda _, __, output: returned.extend(tensors_in(output))))
        for evaluating in (False, True):
            # Gradients stay on: without them, torch fuses whole blocks into one op.
            with undisturbed(model, device), torch.enable_grad():
                if evaluating:
                    model.eval()
                seed_streams(0)
                recorder.drew_random = False
                start = len(returned)
                with recorder:
                    results = tensors_in(forward())
                outputs = returned[start:] or results  # the model's own, rather than a loss with a penalty in it
                returned += results
    for tensor in returned:
        graph.shapes.append(tuple(tensor.shape))
        recorder.followers.returned(tensor)
        for axis in recorder.labels.get(id(tensor), {}).values():
            graph.pin(axis.labels, OUTPUT)
    if not recorder.drew_random:
        graph.outputs = [t.detach().cpu().double() for t in outputs if t.is_floating_point() and t.numel()]
    graph.close()
    return graph, recorder.followers


class _Recorder(TorchDispatchMode):
    def __init__(self, graph: Graph) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = graph
        self.followers = Followers()
        self.drew_random = False
        self.labels: dict[int, rules.Axes] = {}
        self._uniform: set[int] = set()
        self._alive: list[Tensor] = []  # tensors are known by id, which must not be reused
        for slot in graph.slots:
            self.labels.setdefault(id(slot.tensor), {})[slot.axis] = Axis(slot.labels)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__.removesuffix("_")
        inputs, outputs = tensors_in((args, kwargs)), tensors_in(result)
        out = outputs[0] if outputs else None
        self._alive += outputs
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
            self.drew_random = True
        if out is not None and out.is_floating_point():
            self.graph.precision = max(self.graph.precision, torch.finfo(out.dtype).eps)
        if name in _FACTORIES:
            self._uniform.add(id(out))
            return result
        self.followers.op(name, args, inputs, out, masked=any(id(t) in self._uniform for t in inputs))

        rule = rules.rule_for(name, func) if out is not None and out.numel() else rules.unknown
        elementwise = name in _FILLS or torch.Tag.pointwise in func.tags
        if inputs and elementwise and all(id(t) in self._uniform or t.ndim == 0 for t in inputs):
            self._uniform.add(id(out))
            return result
        if not elementwise and name != "cat":  # after `z[2] = 1`, say, its indices are no longer alike
            self._uniform.difference_update(map(id, inputs))
        if any(self.labels.get(id(t)) for t in inputs):
            call = rules.Call(
                name, args, inputs, inputs[0] if out is None else out, self.graph, self.labels, self._uniform
            )
            axes = rule(call)
            if out is not None:
                self.labels[id(out)] = axes
        self._uniform.discard(id(out))
        return result

    def after_layer(self, layer: Layer, module: nn.Module, args: object, output: object) -> None:
        self.graph.ran.add(layer.id)
        if isinstance(output, Tensor):
            self._alive.append(output)
            self.followers.layer_ran(layer, output)

    def before_norm(self, norm: nn.Module, args: tuple[Tensor, ...]) -> None:
        if not args:
            return
        axis = self.labels.get(id(args[0]), {}).get(norm_axis(norm, args[0]))
        if axis:
            self.graph.norm_inputs[norm] = axis.labels
        layer = self.followers.direct_source(args[0])
        slot = self.graph.neuron_slot(layer) if layer else None
        along_neurons = axis is not None and slot is not None and np.array_equal(axis.labels, slot.labels)
        self.followers.enter_norm(norm, args[0], layer if along_neurons else None)

    def after_norm(self, norm: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        if args:
            self.followers.leave_norm(args[0], output)
