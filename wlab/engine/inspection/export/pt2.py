"""The model as a program from `torch.export`. It is loaded again, and compared with the model."""

import io
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_map, tree_map_only

from wlab.engine.inspection.export.capturing import refuse_to_capture
from wlab.engine.inspection.export.inference import Inference
from wlab.errors import Refused
from wlab.surgery.isolation import preserve_state
from wlab.surgery.network import Network
from wlab.surgery.reshaping import output_probe
from wlab.surgery.rng import seed_rngs
from wlab.surgery.stored_tensors import dtype_name
from wlab.surgery.tracing.tracer import tensors_in


def write_pt2(network: Network, module: Inference) -> tuple[bytes, list[str]]:
    """The file, and notes on it."""
    file = io.BytesIO()
    try:
        notes = _write_program(network, module, file)
    except Exception as error:
        refuse_to_capture("torch.export", error)
    return file.getvalue(), notes


def _write_program(network: Network, module: Inference, file: io.BytesIO) -> list[str]:
    args, kwargs = module.args, module.kwargs
    with preserve_state(network.model, network.device):
        seed_rngs(0)
        expected = tensors_in(module(*args, **kwargs))
    # Which dimensions are dynamic, from most to fewest: batch size and sequence length, batch size alone, or none.
    policies: list[Callable[[Tensor, int], bool]] = [
        lambda tensor, dim: dim == 0 or not tensor.is_floating_point() or (tensor.ndim == 3 and dim == 1),
        lambda tensor, dim: dim == 0,
        lambda tensor, dim: False,
    ]
    for is_dynamic in policies:
        shapes = tree_map(partial(_dynamic_dims, is_dynamic), module.inputs)
        try:
            with preserve_state(network.model, network.device):
                program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
            break
        except Exception:  # it may work with fewer dynamic dimensions; the last error is reported
            if is_dynamic is policies[-1]:
                raise
    program._example_inputs = None  # they are training data
    if network.device.type != "cpu":  # so that the file loads on any machine
        program = move_to_device_pass(program, "cpu")
        args, kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
    torch.export.save(program, file)

    file.seek(0)
    seed_rngs(0)
    found = tensors_in(torch.export.load(file).module()(*args, **kwargs))
    before, after = ([t.cpu().double() for t in side] for side in (expected, found))
    drift = output_probe.distance(before, after)
    scale = output_probe.distance(before, [0 * t for t in before])
    tolerance = output_probe.rounding(network.device, network.graph.precision) * scale + 1e-6
    if not network.graph.random and drift > tolerance:
        raise Refused(
            f"The exported program's outputs are off by up to {drift:.3g}. Export .safetensors instead.",
            code="export_failed",
        )
    inputs = _input_tensors(program)
    notes = [f"It takes {_describe_inputs(inputs, len(args), kwargs)}, and runs in eval mode."]
    if all(_is_fixed(size) for tensor in inputs for size in tensor.shape):
        notes.append("It takes only this batch size, because the forward pass turns the size into a constant.")
    return notes


def _dynamic_dims(is_dynamic: Callable[[Tensor, int], bool], value: object) -> dict[int, Any] | None:
    if not isinstance(value, Tensor):
        return None
    return {dim: torch.export.Dim.AUTO for dim in range(value.ndim) if is_dynamic(value, dim)}


def _input_tensors(program: torch.export.ExportedProgram) -> list[Tensor]:
    """The program's inputs as fake tensors, whose dynamic sizes are symbols."""
    values = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    return [value for value in values if isinstance(value, Tensor)]


def _is_fixed(size: object) -> bool:
    return str(size).isdigit()


def _describe_inputs(inputs: list[Tensor], positional: int, kwargs: dict[str, Any]) -> str:
    described = []
    for tensor in inputs:
        sizes = ", ".join(str(size) if _is_fixed(size) else "any" for size in tensor.shape)
        described.append(f"{dtype_name(tensor.dtype)} [{sizes}]")
    if len(described) == positional + len(kwargs):  # otherwise an argument holds several tensors
        described[positional:] = [f"{name}={text}" for name, text in zip(kwargs, described[positional:])]
    return ", ".join(described)
