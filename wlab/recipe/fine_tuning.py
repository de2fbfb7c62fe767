"""Loads a model's initial weights from a recipe's `fine_tune_checkpoint`."""

import os
import warnings
from collections.abc import Collection, Mapping
from glob import escape, glob
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from wlab.errors import Refused
from wlab.surgery.layers import plain_name
from wlab.text import count, listed

BACKBONES = ("backbone", "feature_extractor", "features", "encoder", "trunk", "body")
_WAY_OUT = "Give another with --fine-tune FILE, or start without one: --fine-tune none."
_RUN_PREFIX = "network/tensors/"  # in a checkpoint of wlab's own


def load(model: nn.Module, path: str, scope: str, heads: Collection[str], shared: Mapping[str, Tensor]) -> list[str]:
    """Copy in the tensors that fit by name and shape, and return notes for the user.

    `scope` is a `Recipe.checkpoint_scope`. `heads` names the output layers: if no child of the model is named like a
    backbone, everything but them counts as the backbone. `shared` has what a run's checkpoint takes from other files.
    """
    saved = _read(path) | {n.removeprefix(_RUN_PREFIX): t for n, t in shared.items() if n.startswith(_RUN_PREFIX)}
    live = {plain_name(n): t for n, t in model.state_dict().items() if isinstance(t, Tensor)}
    if all(name.startswith("module.") for name in saved) and not any(name in live for name in saved):
        saved = {name.removeprefix("module."): tensor for name, tensor in saved.items()}
    children = dict(model.named_children())
    backbone = next((f"{name}." for name in BACKBONES if name in children), "")
    if scope == "all":
        wanted, where = list(live), "the model"
    elif backbone:
        wanted, where = [name for name in live if name.startswith(backbone)], f"the {backbone[:-1]}"
    else:
        wanted = [name for name in live if name.rpartition(".")[0] not in heads]
        where = "the model without its output layers"
    bare = {name: name.removeprefix(backbone) for name in wanted} if scope == "classifier" else {}
    # Names with the prefix or without it, whichever the file has more of.
    if sum(short in saved for short in bare.values()) > sum(name in saved for name in wanted):
        saved = {name: saved[short] for name, short in bare.items() if short in saved}
    absent = [name for name in wanted if name not in saved]
    wrong_shape = [name for name in wanted if name in saved and saved[name].shape != live[name].shape]
    fitting = [name for name in wanted if name in saved and name not in wrong_shape]
    if not fitting:
        raise Refused(
            f"No tensor of the fine_tune_checkpoint {path} fits {where} by name and shape. It has "
            f"{listed(list(saved))}, and the model needs {listed(wanted)}. {_WAY_OUT}",
            code="fine_tune_failed",
        )
    with torch.no_grad():
        for name in fitting:
            live[name].copy_(saved[name])
    notes = [f"Loaded {len(fitting):,} of the {count(len(wanted), 'tensor')} of {where} from {path}."]
    if absent:
        notes.append(f"Skipped, since the checkpoint lacks them: {listed(absent)}.")
    if wrong_shape:
        notes.append(f"Skipped, since their shapes differ: {listed(wrong_shape)}.")
    return notes


def _read(path: str) -> dict[str, Tensor]:
    if not os.path.isfile(path):
        if os.path.isdir(path):
            problem = "is a folder"
        elif glob(escape(path) + ".index") or glob(escape(path) + ".data-*"):
            problem = "is a TensorFlow checkpoint, but wlab reads only safetensors and torch.save files"
        else:
            problem = "does not exist"
        raise Refused(f"The fine_tune_checkpoint {path} {problem}. {_WAY_OUT}", code="fine_tune_failed")
    saved: Any
    try:
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            is_safetensors = file.read(9)[8:] == b"{"  # a JSON header follows its 8-byte length
            saved = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # torch raises many kinds for a file that is not what it expects
        raise Refused(
            f"Cannot read the fine_tune_checkpoint {path} as safetensors or as a saved state dict "
            f"({type(error).__name__}). wlab unpickles nothing but tensors. {_WAY_OUT}",
            code="fine_tune_failed",
        ) from None
    for key in ("state_dict", "model_state_dict", "model", "net"):
        if isinstance(saved, Mapping) and isinstance(saved.get(key), Mapping):
            saved = saved[key]
    found = {}
    if isinstance(saved, Mapping):
        found = {plain_name(str(n)): t for n, t in saved.items() if isinstance(t, Tensor)}
    if not found:
        raise Refused(f"The fine_tune_checkpoint {path} contains no state dict. {_WAY_OUT}", code="fine_tune_failed")
    return {n.removeprefix(_RUN_PREFIX): t for n, t in found.items() if n.startswith(_RUN_PREFIX)} or found
