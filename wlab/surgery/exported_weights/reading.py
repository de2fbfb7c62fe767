"""Reads the tensors of a safetensors file, a torch.save file, or a folder that `save_pretrained` has written."""

import json
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from wlab.errors import Refused
from wlab.frames import headline
from wlab.surgery.exported_weights.writing import SIZES_KEY, Settings
from wlab.surgery.layers import plain_name
from wlab.surgery.reshaping import sizes

_FILES_IN_A_FOLDER = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_MAX_NESTING = 4  # of dicts around a state dict


class WeightsFile(NamedTuple):
    tensors: dict[str, Tensor]  # the keys of nested dicts are joined with dots. The values are mapped where possible
    sizes: Settings | None  # only `wlab export` writes them


def read_weights(path: Path) -> WeightsFile:
    if path.is_dir():
        path = _file_in(path)
    if path.suffix.lower() in (".pt2", ".onnx"):
        load = "onnxruntime.InferenceSession(path)" if path.suffix == ".onnx" else "torch.export.load(path).module()"
        raise Refused(
            f"{path} is an exported program, not a weights file. Load it with {load}, or export a .pt file.",
            code="file_unreadable",
        )
    if not path.name.endswith(".index.json"):
        return _read_file(path)
    try:
        shards = [path.with_name(name) for name in sorted(set(json.loads(path.read_text())["weight_map"].values()))]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Refused(f"Cannot read {path} as a list of shards: {headline(error)}.", code="file_unreadable") from None
    return WeightsFile({name: tensor for shard in shards for name, tensor in _read_file(shard).tensors.items()}, None)


def _file_in(folder: Path) -> Path:
    for name in _FILES_IN_A_FOLDER:
        if (folder / name).is_file():
            return folder / name
    raise Refused(
        f"The folder {folder} has no model.safetensors, nor any other weights from `save_pretrained`. Name the file "
        "itself. For a run's folder, `wlab export --run-dir` writes one.",
        code="no_such_file",
    )


def _read_file(path: Path) -> WeightsFile:
    if not path.is_file():
        raise Refused(f"There is no file {path}.", code="no_such_file")
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{" or path.suffix.lower() == ".safetensors"
        tensors, sizes_text = _read_safetensors(path) if is_safetensors else _read_torch_file(path)
        settings = None if sizes_text is None else _settings_in(sizes_text)
    except (OSError, SafetensorError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise Refused(f"Cannot read {path}: {error}. Save or export it again.", code="file_unreadable") from None
    if not tensors:
        raise Refused(f"{path} holds no state dict. Save `model.state_dict()`.", code="file_unreadable")
    return WeightsFile({plain_name(name): tensor for name, tensor in tensors.items()}, settings)


def _settings_in(text: str) -> Settings:
    settings: Settings = json.loads(text)
    if not all(sizes.is_size(v) or isinstance(v, bool) for own in settings.values() for v in own.values()):
        raise ValueError("a size is not a whole number")
    return settings


def _read_safetensors(path: Path) -> tuple[dict[str, Tensor], str | None]:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if "wlab.state" in metadata:
            raise Refused(
                f"{path} is a checkpoint of a run. `wlab export --run-dir DIR --checkpoint N` writes its model.",
                code="file_unreadable",
            )
        return {name: file.get_tensor(name) for name in file.keys()}, metadata.get(SIZES_KEY)  # noqa: SIM118


def _read_torch_file(path: Path) -> tuple[dict[str, Tensor], str | None]:
    is_zip = zipfile.is_zipfile(path)
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except Exception as error:  # the unpickler raises whatever a damaged file leads it to
        if is_zip and isinstance(error, pickle.UnpicklingError):
            _refuse_other_objects(path)
        raise ValueError("it is neither a safetensors file nor one that torch.load reads with weights_only") from error
    return dict(_flattened(saved, "", _MAX_NESTING)), getattr(saved, "_metadata", {}).get("", {}).get(SIZES_KEY)


def _refuse_other_objects(path: Path) -> None:
    try:
        classes = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except pickle.UnpicklingError:
        return
    if classes:
        raise Refused(
            f"{path} holds more than tensors and plain values, and loading such objects can run code. If you trust "
            f"the file, load it inside `with torch.serialization.safe_globals([{', '.join(sorted(classes))}]):`. "
            "Or save only `model.state_dict()`.",
            code="file_unreadable",
        )


def _flattened(saved: Any, prefix: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    if depth < 0 or not isinstance(saved, Mapping | list | tuple):
        return
    for key, value in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        else:
            yield from _flattened(value, f"{prefix}{key}.", depth - 1)
