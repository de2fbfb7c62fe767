"""Exports the live model, or a checkpoint's, in the format that was asked for."""

import mmap
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from wlab.engine.inspection.export.capturing import capturing
from wlab.engine.inspection.export.inference import Inference, example_call
from wlab.engine.inspection.export.onnx_file import write_onnx
from wlab.engine.inspection.export.pt2 import write_pt2
from wlab.engine.training.host_copies import return_freed_memory
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.storage import checkpoint_files
from wlab.storage.queries import Checkpoint
from wlab.surgery.exported_weights import writing
from wlab.surgery.exported_weights.saved_model import SavedModel
from wlab.surgery.exported_weights.stored_keys import StoredKeys, keys_of
from wlab.surgery.network import Network
from wlab.surgery.sharding import export as sharded_export
from wlab.surgery.sharding.network import ShardedNetwork

_WEIGHTS = {"pt": writing.as_pt, "safetensors": writing.as_safetensors}
_PROGRAMS = {"onnx": write_onnx, "pt2": write_pt2}


class Exported(NamedTuple):
    data: Callable[[], bytes | mmap.mmap]  # may be called on any thread
    notes: list[str]
    step: int


class StoredNetwork(NamedTuple):
    step: int
    state_dict: dict[str, Any]  # its large tensors are still in the file

    @classmethod
    def read(cls, folder: Path, checkpoint: Checkpoint) -> "StoredNetwork":
        """On any thread."""
        saved = checkpoint_files.read(folder, checkpoint, torch.device("cpu"), to_load=True)
        return cls(checkpoint.step, saved["network"])


def export(
    state: State, kind: str, folder: Path | None = None, stored: StoredNetwork | None = None, ema: str | None = None
) -> Exported:
    """On the training thread. A sharded model goes through a temporary file in `folder`.

    `ema` is the name of the EMA to take, "" for the only one, or None for the model's own weights.
    """
    if kind not in _WEIGHTS | _PROGRAMS:
        raise Refused(f"There is no export format {kind!r}. Use onnx, pt, pt2 or safetensors.", code="invalid_value")
    network = state.network
    if state.sharded:
        _require_shardable(kind, ema)
    if kind in _PROGRAMS:
        saved = stored.state_dict if stored else None if ema is None else network.state_dict()
        data, notes = _program(network, kind, SavedModel.of(saved, keys_of(network), ema) if saved else None)
        return Exported(lambda: data, notes, stored.step if stored else state.step)
    if stored:
        return export_stored(stored, keys_of(network), kind, ema)
    if ema is not None:
        keys = keys_of(network)
        averaged = SavedModel.of(network.state_dict(), keys, ema)
        return Exported(partial(_file_of, kind, averaged.contents(keys)), averaged.notes, state.step)
    if state.sharded and kind == "safetensors":
        return Exported(_gather_into_file(state.sharded, folder), [], state.step)
    contents = sharded_export.contents(state.sharded) if state.sharded else writing.contents(network)
    return Exported(partial(_file_of, kind, contents), [], state.step)


def export_stored(stored: StoredNetwork, keys: StoredKeys, kind: str, ema: str | None) -> Exported:
    """A checkpoint's weights. This needs no model."""
    model = SavedModel.of(stored.state_dict, keys, ema)
    return Exported(lambda: _file_of(kind, model.contents(keys)), model.notes, stored.step)


def _file_of(kind: str, contents: writing.Contents) -> bytes:
    """This uses up the contents, which are a copy of the weights, and gives their memory back."""
    data = _WEIGHTS[kind](contents)
    contents.tensors.clear()
    return_freed_memory()
    return data


def _program(network: Network, kind: str, saved: SavedModel | None) -> tuple[bytes, list[str]]:
    call = example_call(network)
    with capturing(network, saved):
        data, notes = _PROGRAMS[kind](network, Inference(network, call))
    return data, (saved.notes if saved else []) + notes


def _require_shardable(kind: str, ema: str | None) -> None:
    if kind in _PROGRAMS:
        raise Refused(
            f"A .{kind} file needs the whole model, which no rank has under FSDP. Export a .safetensors or .pt file "
            "instead.",
            code="unsupported_by_run",
        )
    if ema is not None:
        raise Refused(
            "Under FSDP, wlab does not follow the script's copies of the weights. Save the EMA in the script.",
            code="unsupported_by_run",
        )


def _gather_into_file(network: ShardedNetwork, folder: Path | None) -> Callable[[], mmap.mmap]:
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            sharded_export.write(network, file)
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise Refused(f"Cannot write a temporary file in {folder}: {error.strerror}.", code="export_failed") from None
    return lambda: data
