"""Exports an edited model's weights for a safetensors file, and loads such a file into a freshly built model."""

import json
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from wlab.errors import Refused
from wlab.surgery.layers import plain_name, unwrap
from wlab.surgery.network import Network
from wlab.surgery.reshaping import sizes
from wlab.surgery.rollback.transaction import Transaction

Model = TypeVar("Model", bound=nn.Module)
Settings = dict[str, dict[str, Any]]  # the size attributes, by the path of each module
_SIZES_KEY = "wlab.sizes"


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return {plain_name(name): t for name, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}


def contents(network: Network) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The file's tensors and metadata. The tensors are copies, and a tied one appears under each of its names."""
    tensors = {
        name: tensor.detach().to_dense().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors_of(network.model).items()
    }
    return tensors, metadata_of(network)


def metadata_of(network: Network) -> dict[str, str]:
    settings = {plain_name(path): sizes.stored_sizes(module) for path, module in network.model.named_modules()}
    for (path, name), value in network.resized_attributes().items():
        settings[plain_name(path)][name] = value
    return {"format": "pt", _SIZES_KEY: json.dumps({path: own for path, own in settings.items() if own})}


def load_into(model: Model, path: str | os.PathLike[str]) -> Model:
    """Resize a freshly built model to match a file from `wlab export`, load the weights, and return the model.

    The parameters stay the same objects, with their device and dtype. If the file does not fit, this raises
    `Refused` and leaves the model unchanged.

        model = wlab.load_into(Net(), "pruned.safetensors").eval()
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"load_into takes an nn.Module and then a path, not {type(model).__name__} first")
    saved, settings = _read(os.fspath(path), lambda file, name: file.get_tensor(name))
    inner = unwrap(model)
    live = tensors_of(inner)
    require_same_names(saved, live, path)
    with Transaction() as tx:
        set_sizes(tx, inner, settings, _load_tensors(tx, live, saved, path))
    return model


def require_same_names(saved: dict[str, Any], live: dict[str, Tensor], path: object) -> None:
    for names, problem in ((saved.keys() - live, "the model has no"), (live.keys() - saved, "the file has no")):
        if names:
            more = f", and {len(names) - 1:,} more like it" if len(names) > 1 else ""
            raise Refused(
                f"{path} does not fit: {problem} {min(names)}{more}. Build the model as the run built it.",
                code="weights_mismatch",
            )


def require_same_rank(name: str, tensor: Tensor, shape: list[int], path: object) -> None:
    if tensor.ndim != len(shape):
        shapes = f"{list(tensor.shape)} in the model, and {shape} in the file"
        raise Refused(
            f"{path} does not fit: {name} is {shapes}. Build the model as the run built it.", code="weights_mismatch"
        )


def set_sizes(tx: Transaction, model: nn.Module, settings: Settings, resized: set[int]) -> None:
    """Update the modules' size attributes. `resized` has the ids of the tensors whose shape has changed."""
    for name, module in model.named_modules():
        changed = resized & set(map(id, (*module.parameters(), *module.buffers())))
        found = settings.get(plain_name(name)) or (sizes.from_tensors(module) if changed else {})
        for attribute, value in found.items():
            old = vars(module).get(attribute)
            if (sizes.is_size(old) or isinstance(old, bool)) and isinstance(old, int) == isinstance(value, int):
                tx.set_attribute(module, attribute, type(old)(value))
        if isinstance(module, nn.RNNBase):
            tx.on_commit(module.flatten_parameters)


def _load_tensors(tx: Transaction, live: dict[str, Tensor], saved: dict[str, Tensor], path: object) -> set[int]:
    """Copy the saved values into the model's tensors. Returns the ids of those whose shape changed."""
    resized = set()
    for name, values in saved.items():
        tensor = live[name]
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise Refused(
                f"The model's {name} has no values yet. Run a lazy model once before loading, and do not build it "
                "on the 'meta' device.",
                code="weights_mismatch",
            )
        require_same_rank(name, tensor, list(values.shape), path)
        if tensor.shape != values.shape:
            tx.resize(tensor, values.to(tensor.dtype))
            resized.add(id(tensor))
        elif tensor.layout == torch.strided and 0 not in tensor.stride():
            tx.writable(tensor).copy_(values)
    return resized


def read_shapes(path: str) -> tuple[dict[str, list[int]], Settings]:
    return _read(path, lambda file, name: file.get_slice(name).get_shape())


def _read(path: str, take: Callable[[Any, str], Any]) -> tuple[dict[str, Any], Settings]:
    """`take` gets the open file and a tensor's name."""
    if path.lower().endswith(".pt2"):
        raise Refused(
            f"{path} is an exported program, not a weights file. Load it with torch.export.load(path).module(), "
            "or export a .safetensors file.",
            code="file_unreadable",
        )
    if not os.path.isfile(path):
        raise Refused(
            f"There is no file {path}. `wlab export {os.path.basename(path)}` writes one.", code="no_such_file"
        )
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if "wlab.state" in metadata:
                raise Refused(
                    f"{path} is a checkpoint of a run. Restore it there, and use `wlab export`.", code="file_unreadable"
                )
            settings = json.loads(metadata.get(_SIZES_KEY, "{}"))
            if not all(sizes.is_size(v) or isinstance(v, bool) for own in settings.values() for v in own.values()):
                raise ValueError("a size is not a whole number")
            return {name: take(file, name) for name in file.keys()}, settings  # noqa: SIM118
    except (OSError, SafetensorError, ValueError, AttributeError, RecursionError) as error:
        raise Refused(f"Cannot read {path} as safetensors: {error}. Export it again.", code="file_unreadable") from None
