"""The model as a file for use without wlab. This runs on the training thread, and leaves the run as it was."""

import io
import logging
import mmap
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from functools import partial
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor, nn
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_map, tree_map_only

from wlab.engine.training.host_copies import return_freed_memory
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.frames import headline, out_of_memory, user_line
from wlab.surgery import exported_weights
from wlab.surgery.isolation import preserve_state
from wlab.surgery.network import Network
from wlab.surgery.reshaping import output_probe
from wlab.surgery.rng import seed_rngs
from wlab.surgery.sharding import export as sharded_export
from wlab.surgery.sharding.network import ShardedNetwork
from wlab.surgery.tracing.tracer import tensors_in

_LABELS = ("labels", "label", "targets", "target", "y")


class Exported(NamedTuple):
    data: Callable[[], bytes | mmap.mmap]  # may be called on any thread
    notes: list[str]
    step: int


def export(state: State, kind: str, folder: Path | None = None) -> Exported:
    """A sharded model goes through a temporary file in `folder`."""
    if state.sharded and kind in ("safetensors", "pt2"):
        return Exported(_gather_into_file(state.sharded, kind, folder), [], state.step)
    if kind == "safetensors":
        return Exported(partial(_file_of, *exported_weights.contents(state.network)), [], state.step)
    if kind != "pt2":
        raise Refused(f"There is no export format {kind!r}. Use pt2 or safetensors.", code="invalid_value")
    network, file = state.network, io.BytesIO()
    with preserve_state(network.model, network.device), torch.no_grad(), _quiet():
        network.model.eval()
        try:
            notes = _write_program(network, file)
        except Refused:
            raise
        except Exception as error:  # the user's forward pass, as torch.export sees it
            if out_of_memory(error):
                raise
            cause = f"with {headline(error).splitlines()[0][:300].rstrip('.')}"
            if "DataDependent" in type(error).__name__:
                cause = "where it branches on a tensor's values (nn.Transformer does so for a mask without is_causal)"
            raise Refused(
                f"torch.export cannot capture this model. It fails{user_line(error)} {cause}. "
                "Export a .safetensors file instead.",
                code="export_failed",
            ) from error
    return Exported(file.getvalue, notes, state.step)


def _file_of(tensors: dict[str, Tensor], metadata: dict[str, str]) -> bytes:
    """This uses up `tensors`, which are a copy of the weights, and gives their memory back."""
    data = save(tensors, metadata)
    tensors.clear()
    return_freed_memory()
    return data


def _gather_into_file(network: ShardedNetwork, kind: str, folder: Path | None) -> Callable[[], mmap.mmap]:
    if kind == "pt2":
        raise Refused(
            "A .pt2 file needs the whole model, which no rank has under FSDP. Export a .safetensors file instead.",
            code="unsupported_by_run",
        )
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            sharded_export.write(network, file)
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise Refused(f"Cannot write a temporary file in {folder}: {error.strerror}.", code="export_failed") from None
    return lambda: data


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence torch.export, which reports each failed attempt at length on the server's terminal."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _portable(value: Any) -> Any:
    """Keep only the tensors, in plain containers, so that the file loads without the model's library."""
    if hasattr(value, "__dataclass_fields__") and not isinstance(value, Mapping):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: kept for key, item in value.items() if (kept := _portable(item)) is not None}
    if isinstance(value, tuple | list):
        items = [_portable(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value if isinstance(value, Tensor) else None


class _Inference(nn.Module):
    """Wraps the model as a function of its input tensors, without the labels. Parameter names stay the same."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        model = network.model
        calls = []
        hook = model.register_forward_pre_hook(lambda _, *given: calls.append(given), with_kwargs=True)
        with hook, preserve_state(model, network.device):
            network.forward()
        if not calls:
            raise Refused(
                "Training never calls the model as a whole, so its inputs are unknown. Export .safetensors.",
                code="export_failed",
            )
        args, kwargs = calls[0]
        try:
            parameters = list(signature(model.forward).parameters.values())
            last = parameters[len(args) - 1] if 1 < len(args) <= len(parameters) else None
            if last and last.name in _LABELS and last.default is not last.empty:
                args = args[:-1]
            without_labels = {name: value for name, value in kwargs.items() if name not in _LABELS}
            with preserve_state(model, network.device):
                model(*args, **without_labels)
            kwargs = without_labels
        except Exception:  # it needs its labels, as a decoder does that makes its inputs from them
            args, kwargs = calls[0]
        named = {name: value for name, value in kwargs.items() if tensors_in(value)}
        places = [i for i, value in enumerate(args) if tensors_in(value)]
        lone = list(named) if len(named) == 1 and not places else []  # taken by position, like any single input

        def call(*given: Any, **by_name: Any) -> Any:
            positional = dict(enumerate(args)) | dict(zip(places, given))
            return _portable(model(*positional.values(), **kwargs | dict(zip(lone, given)) | by_name))

        self.args = (*(args[i] for i in places), *(named[name] for name in lone))
        self.kwargs = {} if lone else named
        self.inputs = {f"input_{i}": value for i, value in enumerate(self.args)} | self.kwargs
        # torch.export reads the signature, and cannot match dynamic sizes to *args and **kwargs.
        parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in self.inputs]
        call.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        self.forward = call
        self._parameters, self._buffers, self._modules = model._parameters, model._buffers, model._modules
        self._non_persistent_buffers_set = model._non_persistent_buffers_set


def _write_program(network: Network, file: io.BytesIO) -> list[str]:
    module = _Inference(network)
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
        notes.append(
            "It takes only this batch size, because the forward pass turns the size into a constant. "
            "`len(x)` does that, and `x.size(0)` does not."
        )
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
        described.append(f"{str(tensor.dtype).removeprefix('torch.')} [{sizes}]")
    if len(described) == positional + len(kwargs):  # otherwise an argument holds several tensors
        described[positional:] = [f"{name}={text}" for name, text in zip(kwargs, described[positional:])]
    return ", ".join(described)
