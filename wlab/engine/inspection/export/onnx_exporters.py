"""Torch's two ONNX exporters. Each can capture some models that the other cannot."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit._trace import TracerWarning
from torch.utils._pytree import tree_flatten_with_path, tree_unflatten

from wlab.engine.inspection.export.dynamic_axes import Axes
from wlab.engine.inspection.export.inference import Inference, adopt
from wlab.surgery.rollback.transaction import Transaction

_TORCH = os.path.dirname(torch.__file__)
_TRACING_OPSET = 17


class FlatModel:
    """The model as ONNX has it: a function from a list of named tensors to another."""

    def __init__(self, inference: Inference) -> None:
        leaves, structure = tree_flatten_with_path(dict(zip(inference.names, inference.inputs.values())))
        places = [place for place, (_, leaf) in enumerate(leaves) if isinstance(leaf, Tensor)]
        self.example = [_as_float32(leaves[place][1].detach()) for place in places]
        self.input_names = [_name_of(leaves[place][0]) for place in places]

        def named_outputs(*tensors: Tensor) -> list[tuple[str, Tensor]]:
            given = dict(zip(places, tensors))
            values = tree_unflatten([given.get(place, leaf) for place, (_, leaf) in enumerate(leaves)], structure)
            arguments, positional = list(values.values()), len(inference.args)
            outputs = inference.forward(*arguments[:positional], **dict(zip(inference.kwargs, arguments[positional:])))
            return [(_name_of(path), leaf) for path, leaf in tree_flatten_with_path(outputs)[0] if leaf is not None]

        self.named_outputs = named_outputs
        self.module = nn.Module()
        arguments = [f"input_{i}" for i in range(len(places))]
        adopt(self.module, inference, lambda *tensors: tuple(leaf for _, leaf in named_outputs(*tensors)), arguments)

    def output_names(self) -> list[str]:
        names = [name for name, _ in self.named_outputs(*(tensor.clone() for tensor in self.example))]
        if len(names) == 1 and not names[0][:1].isalpha():
            names = ["output"]
        return [name if name[0].isalpha() and name not in self.input_names else f"output_{name}" for name in names]


def with_torch_export(model: FlatModel, inputs: list[Tensor], axes: Axes, outputs: list[str]) -> Any:
    shapes = tuple(dict.fromkeys(own, torch.export.Dim.AUTO) or None for own in axes)
    program = torch.export.export(model.module, tuple(inputs), dynamic_shapes=shapes, strict=False)
    exported = torch.onnx.export(
        program, input_names=model.input_names, output_names=outputs, dynamo=True, verbose=False
    )
    assert exported is not None
    proto = exported.model_proto
    renamed = {
        value.type.tensor_type.shape.dim[axis].dim_param: name
        for value, own in zip(proto.graph.input, axes)
        for axis, name in own.items()
    }
    for dim in _dims_in(proto.graph):
        if dim.dim_param and dim.dim_param in renamed:
            dim.dim_param = renamed[dim.dim_param]
    for node in proto.graph.node:
        node.ClearField("metadata_props")  # stack traces, with the paths of this machine
    return proto


def with_torchscript(model: FlatModel, inputs: list[Tensor], axes: Axes, outputs: list[str]) -> tuple[Any, bool]:
    """Also returns whether code outside torch has read a tensor's value, which the trace then takes for a constant."""
    import onnx

    file: Any = io.BytesIO()
    with _without_graph_dumps(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TracerWarning)
        torch.onnx.export(
            model.module,
            tuple(inputs),
            file,
            input_names=model.input_names,
            output_names=outputs,
            dynamic_axes=dict(zip(model.input_names, axes)),
            opset_version=_TRACING_OPSET,
            dynamo=False,
        )
    traced = [warning for warning in caught if warning.category is TracerWarning]
    # The tracer has one class for all its warnings, so only the text tells this one from the others.
    reads_values = any("Converting a tensor" in str(w.message) and not w.filename.startswith(_TORCH) for w in traced)
    return onnx.load_from_string(file.getvalue()), reads_values


@contextmanager
def _without_graph_dumps() -> Iterator[None]:
    """When the TorchScript exporter fails, it prints its whole graph from C++, into the script's output."""
    with Transaction() as tx:
        tx.set_attribute(torch._C, "_jit_onnx_log", lambda *parts: None)
        yield
        tx.rollback()


def _dims_in(graph: Any) -> Iterator[Any]:
    for value in (*graph.input, *graph.output, *graph.value_info):
        yield from value.type.tensor_type.shape.dim


def _name_of(path: tuple[Any, ...]) -> str:
    return "_".join(str(getattr(step, "key", getattr(step, "idx", getattr(step, "name", "")))) for step in path)


def _as_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor
