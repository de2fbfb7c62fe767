"""Records a real forward pass, and carries labels along with the activations."""

from collections.abc import Callable, Collection
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from wlab.surgery.isolation import preserve_state
from wlab.surgery.layers import Layer, is_norm, norm_axis
from wlab.surgery.rng import seed_rngs
from wlab.surgery.tracing import hidden_state, selections
from wlab.surgery.tracing.following_ops import FollowingOps
from wlab.surgery.tracing.graph import Graph
from wlab.surgery.tracing.planes import Plane
from wlab.surgery.tracing.rules import products, recurrent, rule_for
from wlab.surgery.tracing.rules.call import Call, Known, Rule, unknown

OUTPUT = "they are outputs of the model"
_FACTORIES = frozenset(
    """empty empty_strided zeros ones full rand randn scalar_tensor new_empty new_zeros new_ones new_full
    empty_like zeros_like ones_like full_like rand_like randn_like""".split()
)
_SHAPE_ONLY = frozenset("_nested_tensor_from_mask_left_aligned is_same_size sym_size".split())
_FILLS = frozenset("bernoulli normal uniform fill zero _to_copy detach alias clone lift_fresh".split())
# A uniform tensor (see `Known.uniform`), such as an initial hidden state, stays uniform through these ops.
_KEEPS_UNIFORM = frozenset("unsqueeze expand repeat index index_select".split())


def tensors_in(value: object) -> list[Tensor]:
    leaves = tree_leaves(value)
    fields = [v for leaf in leaves if hasattr(leaf, "__dataclass_fields__") for v in tree_leaves(vars(leaf))]
    return [leaf for leaf in leaves + fields if isinstance(leaf, Tensor)]


def trace(
    model: nn.Module,
    layers: list[Layer],
    forward: Callable[[], object],
    device: torch.device,
    follow: Collection[hidden_state.Place] = (),
) -> tuple[Graph, FollowingOps]:
    """Run `forward` in the model's training modes and in eval mode. The model is left unchanged.

    `follow` names hidden state that edits re-index along with the neurons, so its sizes pin nothing.
    """
    graph = Graph(model, layers)
    recorder = _Recorder(graph)
    kept = hidden_state.tensors(model)
    recorder.known.uniform.update(id(kept[p]) for p in follow if p in kept and id(kept[p]) not in recorder.known.planes)
    returned: list[Tensor] = []
    whole_functions = _WholeFunctions(recorder) if any(layer.kind == "recurrent" for layer in layers) else nullcontext()
    with ExitStack() as hooks:
        for layer in layers:
            if layer.kind != "heads":
                hooks.enter_context(layer.module.register_forward_pre_hook(recorder.before_layer))
                hooks.enter_context(layer.module.register_forward_hook(partial(recorder.after_layer, layer)))
        for norm in filter(is_norm, model.modules()):
            hooks.enter_context(norm.register_forward_pre_hook(recorder.before_norm))
            hooks.enter_context(norm.register_forward_hook(recorder.after_norm))
        hooks.enter_context(model.register_forward_hook(lambda _, __, output: returned.extend(tensors_in(output))))
        for evaluating in (False, True):
            # Gradients stay on: without them, torch fuses whole blocks into one op.
            with preserve_state(model, device), torch.enable_grad():
                if evaluating:
                    model.eval()
                seed_rngs(0)
                torch.clear_autocast_cache()
                graph.random = False
                graph.flops, graph.layer_flops, graph.products = 0, {}, []
                with recorder, whole_functions:
                    returned += tensors_in(forward())
                for place, tensor in hidden_state.tensors(model).items():
                    if tensor is not kept.get(place) and (planes := recorder.known.planes.get(id(tensor))):
                        graph.carried[place] = planes
                torch.clear_autocast_cache()
    for tensor in returned:
        graph.shapes.append(tuple(tensor.shape))
        recorder.used(tensor)
        recorder.following_ops.returned(tensor)
        for plane in recorder.known.planes.get(id(tensor), []):
            if plane.dims:
                graph.pin(plane.labels, OUTPUT)
    graph.close()
    return graph, recorder.following_ops


class _Recorder(TorchDispatchMode):
    """Sees every op of the forward pass, and applies its rule to the planes of its inputs."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = graph
        self.following_ops = FollowingOps()
        self.known = Known()
        self.suspended = False
        self._flops_before: dict[nn.Module, int] = {}
        self._alive: list[Tensor] = []  # tensors are known by id, which must not be reused
        self._from_weights = {id(slot.tensor) for slot in graph.slots}
        for slot in graph.slots:
            if slot.axis >= 0:
                self.known.planes.setdefault(id(slot.tensor), []).append(Plane((slot.axis,), slot.labels))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.linear.default and not self.suspended:  # MPS has a kernel for the whole of it
            with self:
                return func.decompose(*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if self.suspended:
            return result
        name = func.overloadpacket.__name__.removesuffix("_")
        uniform = self.known.uniform
        call = self.call(name, args, kwargs, result)
        inputs = call.inputs
        out = call.out if call.outputs else None
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
            self.graph.random = True
        if name in _SHAPE_ONLY:
            return result
        if name in _FACTORIES:
            uniform.add(id(out))
            return result
        if name in selections.SELECTING:
            self.note_passing(selections.call_site(name), inputs)
        if any(id(tensor) in self._from_weights for tensor in selections.deciding_inputs(name, inputs)):
            self.graph.varies = True
        self.following_ops.op(name, args, inputs, out, masked=any(id(t) in uniform for t in inputs))

        elementwise = name in _FILLS or torch.Tag.pointwise in func.tags
        if name in _KEEPS_UNIFORM:
            operands = inputs[:1]
        elif elementwise:
            operands = inputs
        else:
            operands = []
        if operands and all(id(t) in uniform or t.ndim == 0 for t in operands):
            uniform.add(id(out))
            return result
        if out is not None and (flops := products.flops(name, args, inputs, out)):
            self.add_flops(flops, products.factors(name, inputs))
        self.apply(unknown if out is None else rule_for(name, func), call)
        if not elementwise and name != "cat":  # after `z[2] = 1`, say, its indices are no longer alike
            uniform.difference_update(map(id, inputs))
        uniform.discard(id(out))
        return result

    def call(self, name: str, args: Any, kwargs: Any, result: object) -> Call:
        call = Call(name, args, kwargs or {}, tensors_in((args, kwargs)), tensors_in(result), self.graph, self.known)
        self._alive += call.outputs
        if name not in _FACTORIES and not self._from_weights.isdisjoint(map(id, call.inputs)):
            self._from_weights.update(map(id, call.outputs))
            self._from_weights.update(id(out._base) for out in call.outputs if out._base is not None)
        for tensor in call.inputs:
            self.used(tensor)
        if call.outputs and call.out.is_floating_point():
            self.graph.precision = max(self.graph.precision, torch.finfo(call.out.dtype).eps)
        return call

    def note_passing(self, place: nn.Module | str, tensors: list[Tensor]) -> None:
        planes = [plane for tensor in tensors for plane in self.known.planes.get(id(tensor), [])]
        self.graph.passing.setdefault(place, []).extend(plane.labels for plane in planes)

    def add_flops(self, flops: int, factors: list[Tensor]) -> None:
        """The op's cost is proportional to the size of each factor. The one with the most labelled axes says most."""
        planes = max((self.known.planes.get(id(factor), []) for factor in factors), key=len)
        self.graph.flops += flops
        self.graph.products.append((flops, [plane.labels.ravel() for plane in planes if plane.dims]))

    def apply(self, rule: Rule, call: Call) -> None:
        if any(map(call.planes, call.inputs)):
            planes = rule(call)
            if call.outputs:
                call.label(call.out, planes)

    def used(self, tensor: Tensor) -> None:
        for pin in self.known.pins_if_used.pop(id(tensor), ()):
            self.graph.pin(*pin)

    def before_layer(self, module: nn.Module, args: object) -> None:
        self._flops_before[module] = self.graph.flops

    def after_layer(self, layer: Layer, module: nn.Module, args: object, output: object) -> None:
        flops = self.graph.flops - self._flops_before.pop(module, self.graph.flops)
        self.graph.layer_flops[layer.id] = self.graph.layer_flops.get(layer.id, 0) + flops
        self.graph.called.add(layer.module)
        if isinstance(output, Tensor):
            self._alive.append(output)
            self.note_passing(layer.module, [output])
            self.following_ops.layer_ran(layer, output)

    def before_norm(self, norm: nn.Module, args: tuple[Tensor, ...]) -> None:
        if not args or not isinstance(args[0], Tensor):
            return
        planes = [plane for plane in self.known.planes.get(id(args[0]), []) if len(plane.dims) == 1]
        for plane in planes:
            if plane.dims == (norm_axis(norm, args[0]),):
                self.graph.norm_inputs[norm] = plane.labels
        layer = self.following_ops.direct_source(args[0])
        slot = self.graph.neuron_slot(layer) if layer else None
        own = next((plane for plane in planes if slot and self.graph.whole_slot(plane.labels) is slot), None)
        self.following_ops.enter_norm(norm, args[0], layer if own else None, own.dims[0] if own else 0)

    def after_norm(self, norm: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        if args and isinstance(args[0], Tensor):
            self.following_ops.leave_norm(norm, args[0], output)


class _WholeFunctions(TorchFunctionMode):
    """Applies the rules that cover a whole torch function, and hides that function's ops from the recorder."""

    def __init__(self, recorder: _Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = self._recorder
        if func not in recurrent.FUNCTIONS:
            return func(*args, **(kwargs or {}))
        recorder.suspended = True
        try:
            result = func(*args, **(kwargs or {}))
            call = recorder.call(func.__name__, args, kwargs, result)
            recorder.following_ops.op(call.name, args, call.inputs, call.out, masked=False)
            for flops, weight in recurrent.flops(call):
                recorder.add_flops(flops, [weight])
            recorder.apply(recurrent.FUNCTIONS[func], call)
        finally:
            recorder.suspended = False
        return result
