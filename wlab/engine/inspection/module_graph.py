"""The model as the debugger sees it: its innermost modules, in the order in which they run, and what feeds each."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from wlab.errors import Refused
from wlab.surgery.isolation import preserve_state
from wlab.surgery.layers import plain_name
from wlab.surgery.network import Network
from wlab.surgery.sharding.network import ShardedNetwork
from wlab.surgery.stored_tensors import dtype_name
from wlab.surgery.tracing.tracer import tensors_in
from wlab.text import suggest

ROOT, INPUT = "(model)", "(input)"


class Node(NamedTuple):
    name: str
    type: str
    layer: int | None
    inputs: list[str]  # nodes, or INPUT
    outputs: list[tuple[str, list[int]]]  # each one's type and shape, with -1 for the batch
    parameters: list[str]


def parameters_of(network: Network) -> dict[str, Tensor]:
    named: dict[str, Tensor] = {plain_name(name): parameter for name, parameter in network.model.named_parameters()}
    if isinstance(network, ShardedNetwork):  # after an evaluation, some modules still have their gathered weights
        return {name: network.units.sharded(parameter) for name, parameter in named.items()}
    return named


def statistics_of(network: Network) -> dict[str, Tensor]:
    """The norms' running means and variances. One huge sample can ruin them, and leave the loss finite."""
    buffers = network.model.named_buffers()
    return {plain_name(name): buffer for name, buffer in buffers if name.endswith(("running_mean", "running_var"))}


class Modules:
    """The model's modules by name. Its nodes are the layers and the other leaf modules. No edit changes either."""

    def __init__(self, network: Network) -> None:
        self._network = network
        inside = {m for layer in network.layers for m in layer.module.modules() if m is not layer.module}
        self.names: dict[nn.Module, str] = {
            module: plain_name(name) or ROOT
            for name, module in network.model.named_modules()
            if module not in inside and "_orig_mod" not in module._modules
        }
        self.layers = {layer.module: layer for layer in network.layers}
        self.nodes = {module for module in self.names if module in self.layers or not module._modules}
        self._graph: tuple[object, list[Node]] = (None, [])

    def title(self, module: nn.Module) -> str:
        """How a message names a module."""
        if layer := self.layers.get(module):
            return str(layer)
        name, kind = self.names[module], type(module).__name__
        return f"the model ({kind})" if name == ROOT else f"module {name} ({kind})"

    def find(self, text: str) -> nn.Module:
        name = text.strip().removeprefix("name:")
        for module, known in self.names.items():
            if name == known:
                return module
        raise Refused(
            f"There is no module {name[:200]!r}. {suggest(name, self.names.values())} See `wlab graph`.",
            code="no_such_module",
        )

    def named(self, name: str) -> nn.Module:
        return next(module for module, known in self.names.items() if known == name)

    def owner(self, parameter: str) -> nn.Module:
        """The innermost named module that holds a parameter."""
        by_name = {name: module for module, name in self.names.items()}
        while parameter and parameter not in by_name:
            parameter = parameter.rpartition(".")[0]
        return by_name[parameter or ROOT]

    def graph(self) -> list[Node]:
        """The nodes in call order, traced on the example batch once per layout. A module called twice is one node."""
        network = self._network
        if self._graph[0] is not network.graph:
            flow = _DataFlow(self, network)
            with (
                preserve_state(network.model, network.device),
                torch.enable_grad(),
                _without_fused_encoders(network),
                register_module_forward_pre_hook(flow.before),
                register_module_forward_hook(flow.after),
                flow,
            ):
                network.forward()
            self._graph = network.graph, list(flow.found.values())
        return self._graph[1]


@contextmanager
def _without_fused_encoders(network: Network) -> Iterator[None]:
    """A frozen TransformerEncoderLayer runs one fused kernel and calls none of its modules, unless one has a hook.

    Global hooks do not count for that, so each layer gets one that does nothing.
    """
    with ExitStack() as hooks:
        for layer in network.layers:
            hooks.enter_context(layer.module.register_forward_hook(lambda *_: None))
        yield


class _DataFlow(TorchDispatchMode):
    """Follows, through the ops between modules, which nodes each tensor was made from."""

    def __init__(self, modules: Modules, network: Network) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._modules, self._network = modules, network
        self.found: dict[str, Node] = {}
        self._sources: dict[int, tuple[Tensor, frozenset[str]]] = {}  # the tensor is kept, so that its id is not reused
        self._read: set[str] | None = None  # the sources that the running node has read; None between nodes

    def _sources_of(self, values: object) -> frozenset[str]:
        return frozenset().union(*(self._sources[id(t)][1] for t in tensors_in(values) if id(t) in self._sources))

    def _set_sources(self, values: object, sources: frozenset[str]) -> None:
        self._sources |= {id(tensor): (tensor, sources) for tensor in tensors_in(values)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        sources = self._sources_of((args, kwargs))
        if self._read is None:
            self._set_sources(result, sources)
        else:
            self._read.update(sources)
        return result

    def before(self, module: nn.Module, args: object) -> None:
        if module is self._network.model:
            self._set_sources(args, frozenset([INPUT]))
        if module in self._modules.nodes:
            self._read = set(self._sources_of(args))

    def after(self, module: nn.Module, args: object, output: object) -> None:
        if module not in self._modules.nodes:
            return
        read, self._read = self._read or set(), None
        name = self._modules.names[module]
        layer = self._modules.layers.get(module)
        prefix = "" if name == ROOT else f"{name}."
        batch = self._network.samples
        outputs = [
            (dtype_name(t.dtype), [-1 if n == batch and not d else n for d, n in enumerate(t.shape)])
            for t in tensors_in(output)
            if not t.is_nested
        ]
        parameters = [prefix + plain_name(own) for own, _ in module.named_parameters()]
        node = self.found.setdefault(
            name, Node(name, type(module).__name__, layer.id if layer else None, [], outputs, parameters)
        )
        node.inputs.extend(known for known in (INPUT, *self.found) if known in read and known not in node.inputs)
        if not node.inputs:
            node.inputs.append(INPUT)
        self._set_sources(output, frozenset([name]))
