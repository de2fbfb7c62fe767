"""`wlab.load_into`: resizes a freshly built model to fit a file of weights, and loads them."""

import os
import warnings
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from wlab.errors import Refused
from wlab.surgery.exported_weights.inferred_sizes import infer_sizes
from wlab.surgery.exported_weights.matching import Match, match
from wlab.surgery.exported_weights.reading import read_weights
from wlab.surgery.exported_weights.resized_attention import OldShapes
from wlab.surgery.exported_weights.writing import Settings
from wlab.surgery.layers import plain_name, unwrap
from wlab.surgery.reshaping import sizes
from wlab.surgery.rollback.transaction import Transaction
from wlab.text import listed

Model = TypeVar("Model", bound=nn.Module)


def load_into(model: Model, path: str | os.PathLike[str], *, key: str | None = None) -> Model:
    """Resize a freshly built model to match a file of weights, load them, and return the model.

    `path` is a file from `wlab export`, a script's own checkpoint, or a folder from `save_pretrained`. If a checkpoint
    has several sets of weights for the model, `key` says which, as in `key="ema"`.

    The parameters stay the same objects, with their device and dtype. If the file does not fit, this raises
    `Refused` and leaves the model unchanged.

        model = wlab.load_into(Net(), "pruned.pt").eval()
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"load_into takes an nn.Module and then a path, not {type(model).__name__} first")
    inner = unwrap(model)
    matches, settings = match(inner, read_weights(Path(path).expanduser()), path, key)
    with Transaction() as tx:
        set_sizes(tx, inner, settings, _load_tensors(tx, matches))
        _require_fitting_adapters(inner, path)
    return model


def set_sizes(tx: Transaction, model: nn.Module, settings: Settings | None, old_shapes: OldShapes) -> None:
    """Update the modules' size attributes. Without `settings`, they are worked out from the shapes."""
    if settings is None:
        settings, doubts = infer_sizes(model, old_shapes) if old_shapes else ({}, [])
        if doubts:
            warnings.warn(
                f"The shapes in the file allow several values for some sizes. wlab chose {listed(doubts, 8)}. Check "
                "the model's outputs, or load a file from `wlab export`, which records the sizes.",
                stacklevel=3,
            )
    for name, module in model.named_modules():
        is_resized = any(id(tensor) in old_shapes for tensor in (*module.parameters(), *module.buffers()))
        found = settings.get(plain_name(name)) or (sizes.from_tensors(module) if is_resized else {})
        for attribute, value in found.items():
            old = vars(module).get(attribute)
            if (sizes.is_size(old) or isinstance(old, bool)) and isinstance(old, int) == isinstance(value, int):
                tx.set_attribute(module, attribute, type(old)(value))
        if isinstance(module, nn.RNNBase):
            tx.on_commit(module.flatten_parameters)


def _load_tensors(tx: Transaction, matches: list[Match]) -> OldShapes:
    old_shapes = {}
    for name, tensor, values in matches:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise Refused(
                f"The model's {name} has no values yet. Run a lazy model once before loading, and do not build it "
                "on the 'meta' device.",
                code="weights_mismatch",
            )
        if tensor.shape != values.shape:
            old_shapes[id(tensor)] = tuple(tensor.shape)
            tx.resize(tensor, values.detach().to(tensor.dtype))
        elif tensor.layout == torch.strided and 0 not in tensor.stride():
            tx.writable(tensor).copy_(values.detach())
    return old_shapes


def _require_fitting_adapters(model: nn.Module, path: object) -> None:
    """An adapter's file lacks the base model, which an edit may have resized too."""
    layer: Any
    for name, layer in model.named_modules():
        if not isinstance(getattr(layer, "lora_A", None), nn.ModuleDict) or not hasattr(layer, "base_layer"):
            continue
        base = vars(layer.base_layer)
        inputs, outputs = base.get("in_features", base.get("nx")), base.get("out_features", base.get("nf"))
        for adapter in layer.lora_A if inputs and outputs else ():
            found = layer.lora_A[adapter].weight.shape[1], layer.lora_B[adapter].weight.shape[0]
            if found != (inputs, outputs):
                raise Refused(
                    f"{path} does not fit: its adapter for {name} has {found[0]} inputs and {found[1]} outputs, and "
                    f"the base layer has {inputs} and {outputs}. The base model was edited too, and an adapter's file "
                    "does not hold it. Load the edited base model first, or a file from `wlab export`.",
                    code="weights_mismatch",
                )
