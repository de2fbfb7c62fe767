"""A model's nodes under the names that `debugger.EventListener` uses."""

import re
from collections.abc import Iterable
from typing import Any

from wlab.engine.api import module_graph
from wlab.protocol import debug_graph_pb2 as graph_pb
from wlab.protocol import debug_grpc_pb2 as pb
from wlab.protocol.debugger import data_type

Shaped = tuple[str, list[int]]  # a type and a shape


def _clean(name: str) -> str:
    return re.sub(r'[<>":/\s]', "_", name)


def _scope(module: str) -> str:
    if module == module_graph.ROOT:
        return "Default"
    return "Default/" + _clean(module).replace(".", "/")


def _type(outputs: list[Shaped]) -> dict[str, Any]:
    if len(outputs) != 1:
        return {"data_type": graph_pb.DT_TUPLE, "sequence_type": {"elem_types": [_type([one]) for one in outputs]}}
    dtype, shape = outputs[0]
    sizes = {"shape": {"dim": [{"size": size} for size in shape]}} if shape else {}
    return {"data_type": graph_pb.DT_TENSOR, "tensor_type": {"elem_type": data_type(dtype), **sizes}}


class WireGraph:
    def __init__(self, name: str, nodes: list[module_graph.Node], parameters: dict[str, Shaped]) -> None:
        ids = {node.name: str(i) for i, node in enumerate(nodes, 1)}
        self.full_names = {node.name: f"{_scope(node.name)}/{_clean(node.type)}-op{ids[node.name]}" for node in nodes}
        self._nodes = {full: name for name, full in self.full_names.items()}
        self._parameters = {_clean(name): name for name in parameters}
        owners = {parameter: node.name for node in nodes for parameter in node.parameters}
        for parameter in parameters:
            scope = _scope(owners.get(parameter, parameter.rpartition(".")[0] or module_graph.ROOT))
            self.full_names[parameter] = f"{scope}/{_clean(parameter)}"
        self.proto = graph_pb.GraphProto(name=_clean(name))
        self.proto.parameters.add(name="input")
        for parameter, shaped in parameters.items():
            self.proto.parameters.add(name=_clean(parameter), type=_type([shaped]))
        for node in nodes:
            # A module that is called twice may read a later node, but the order must be topological.
            earlier = [
                ids[source]
                for source in node.inputs
                if source != module_graph.INPUT and int(ids[source]) < int(ids[node.name])
            ]
            inputs = ["input"] if module_graph.INPUT in node.inputs else []
            inputs += earlier
            inputs += [_clean(parameter) for parameter in node.parameters if parameter in parameters]
            self.proto.node.add(
                input=[{"name": source, "type": graph_pb.InputProto.DATA_EDGE} for source in inputs],
                name=ids[node.name],
                op_type=_clean(node.type),
                scope=_scope(node.name),
                output_type=_type(node.outputs),
                full_name=self.full_names[node.name],
            )
        if nodes:
            self.proto.outputs.add(name=ids[nodes[-1].name], type=_type(nodes[-1].outputs))

    def node(self, full_name: str) -> str | None:
        return self._nodes.get(full_name)

    def parameter(self, full_name: str) -> str | None:
        return self._parameters.get(full_name.rpartition("/")[2])

    def matching(self, watched: Iterable[pb.WatchNode]) -> tuple[list[str], list[str]]:
        """The names of the nodes, and of the parameters, that a watchpoint covers."""
        names = set()
        for one in watched:
            if one.node_type == "scope":
                prefix = "" if one.node_name == "*" else one.node_name
                names |= {name for name, full in self.full_names.items() if full.startswith(prefix)}
            else:
                names |= {self.node(one.node_name) or self.parameter(one.node_name) or ""}
        return [n for n in self._nodes.values() if n in names], [p for p in self._parameters.values() if p in names]
