"""The model as a file for use without wlab. This runs on the training thread, and leaves the run as it was."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from functools import partial
from inspect import Parameter, Signature, signature
from typing import Any, NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.frames import headline, user_line
from wlab.surgery import exported_weights, output_probe
from wlab.surgery.isolation import preserve_state
from wlab.surgery.network import Network
from wlab.surgery.rng import seed_rngs
from wlab.surgery.tracing.tracer import tensors_in

_LABELS = ("labels", "label", "targets", "target", "y")


class Exported(NamedTuple):
    data: Callable[[], bytes]  # may be called on any thread
    notes: list[str]
    step: int


def export(state: State, kind: str) -> Exported:
    if kind == "safetensors":
        return Exported(partial(save, *exported_weights.contents(state.network)), [], state.step)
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
            cause = f"with {headline(error).splitlines()[0][:300].rstrip('.')}"
            if "DataDependent" in type(error).__name__:
                cause = "where it branches on a tensor's values (nn.Transformer does so for a mask without is_causal)"
            raise Refused(
                f"torch.export cannot capture this model. It fails{user_line(error)} {cause}. "
                "Export a .safetensors file instead.",
                code="export_failed",
            ) from error
    return Exported(file.getvalue, notes, state.step)


@contextmanager
def _quiet() -> Iterator[None]:
    """torch.export reports each failed try at length, on the server's terminal."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _portable(value: Any) -> Any:
    """Tensors in plain containers. A library's own classes, and its caches, would need it in order to load."""
    if hasattr(value, "__dataclass_fields__") and not isinstance(value, Mapping):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: kept for key, item in value.items() if (kept := _portable(item)) is not None}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(_portable, value))
    return value if isinstance(value, Tensor) else None


class _Inference(nn.Module):
    """The model under its own names, as a function of the tensors that it was seen to take."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        model, calls = network.model, []
        spy = model.register_forward_pre_hook(lambda _, *given: calls.append(given), with_kwargs=True)
        with spy, preserve_state(model, network.device):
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
            args = args[:-1] if last and last.name in _LABELS and last.default is not last.empty else args
            bare = {name: value for name, value in kwargs.items() if name not in _LABELS}
            with preserve_state(model, network.device):
                model(*args, **bare)
            kwargs = bare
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
        # torch.export reads the signature, and cannot match open sizes to *args and **kwargs.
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
    # Token ids may come at any length; for other inputs only the batch's size is left open.
    ways: list[Callable[[Tensor, int], bool]] = [
        lambda tensor, dim: dim == 0 or not tensor.is_floating_point() or (tensor.ndim == 3 and dim == 1),
        lambda tensor, dim: dim == 0,
        lambda tensor, dim: False,
    ]
    for way in ways:
        shapes = tree_map(partial(_open_sizes, way), module.inputs)
        try:
            with preserve_state(network.model, network.device):
                program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
            break
        except Exception:  # with fewer sizes open it may work; the last error is reported
            if way is ways[-1]:
                raise
    program._example_inputs = None  # they are training data
    torch.export.save(program, file)

    file.seek(0)
    seed_rngs(0)
    found = tensors_in(torch.export.load(file).module()(*args, **kwargs))
    before, after = ([t.double() for t in side] for side in (expected, found))
    drift, scale = output_probe.distance(before, after), output_probe.distance(before, [0 * t for t in before])
    if (
        not network.graph.random
        and drift > output_probe.rounding(network.device, network.graph.precision) * scale + 1e-6
    ):
        raise Refused(
            f"The exported program's outputs are off by up to {drift:.3g}. Export .safetensors instead.",
            code="export_failed",
        )
    takes = _inputs(program, len(args), kwargs)
    fixed = (
        "It takes only this batch size, since the forward pass fixes it. `len(x)` does that, and `x.size(0)` does not."
    )
    return [f"It takes {takes}, and runs in eval mode.", *[fixed] * ("any" not in takes)]


def _open_sizes(way: Callable[[Tensor, int], bool], value: object) -> dict[int, Any] | None:
    if not isinstance(value, Tensor):
        return None
    return {dim: torch.export.Dim.AUTO for dim in range(value.ndim) if way(value, dim)}


def _inputs(program: torch.export.ExportedProgram, positional: int, kwargs: dict[str, Any]) -> str:
    values = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    shapes = [
        f"{str(v.dtype).removeprefix('torch.')} [{', '.join(str(n) if str(n).isdigit() else 'any' for n in v.shape)}]"
        for v in values
        if isinstance(v, Tensor)
    ]
    names = [""] * positional + [f"{name}=" for name in kwargs]
    return ", ".join(map("".join, zip(names, shapes)) if len(names) == len(shapes) else shapes)
