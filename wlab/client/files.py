"""Writing files to the client's own disk."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from wlab.client.results import Export
from wlab.errors import NoServer, Refused, UsageError
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.sizes import byte_size

_FORMATS = {".onnx": "onnx", ".pt2": "pt2", ".pt": "pt", ".pth": "pt", ".safetensors": "safetensors"}


def format_of(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in _FORMATS:
        raise UsageError(
            f"Cannot tell a format from {str(path)!r}. End the name in .onnx, .pt2, .pt or .safetensors.",
            code="invalid_value",
        )
    return _FORMATS[suffix]


def export_request(path: Path, checkpoint: int | None, ema: bool | str) -> pb.ExportRequest:
    if checkpoint is not None and (type(checkpoint) is not int or not 0 <= checkpoint < 2**63):
        raise UsageError(f"{checkpoint!r} is not a checkpoint's id. See `wlab checkpoints`.", code="invalid_value")
    name = ema if isinstance(ema, str) else ""
    return pb.ExportRequest(format=format_of(path), checkpoint=checkpoint, ema=bool(ema), ema_name=name)


def describe_export(file: Export) -> list[str]:
    path = repr(file.path)
    loaders = {"onnx": f"onnxruntime.InferenceSession({path})", "pt2": f"torch.export.load({path}).module()"}
    return [
        f"{file.run}, step {file.step:,}: Wrote {file.path} ({byte_size(file.size)}).",
        *file.notes,
        f"Load it with {loaders.get(file.format, f'wlab.load_into(model, {path})')}",
    ]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and then move that file to `path` atomically."""
    target = Path(os.path.realpath(path))
    if os.path.lexists(target) and not target.is_file():
        raise Refused(
            f"Cannot write {path}: something other than a file is there. Give another path.", code="file_unwritable"
        )
    try:
        with tempfile.TemporaryDirectory(prefix=".wlab-", dir=target.parent) as folder:
            partial = Path(folder) / "partial"
            yield partial
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
    except OSError as error:
        raise Refused(f"Cannot write {path}: {error.strerror}. Give another path.", code="file_unwritable") from None


def save_array(path: Path, array: Any) -> None:
    import numpy as np

    with replacing(path.expanduser()) as partial, partial.open("wb") as file:
        np.save(file, array, allow_pickle=False)


def write(path: Path, chunks: Iterable[pb.ExportChunk]) -> Export:
    """Write an export's chunks to a file. The stream is started only once the file is open."""
    first = pb.ExportChunk(size=-1)
    with replacing(path) as partial, partial.open("wb") as file:
        for chunk in chunks:
            if chunk.refusal:
                raise Refused(chunk.refusal, code=chunk.code)
            if chunk.size:
                first = chunk
            file.write(chunk.data)
        if file.tell() != first.size:
            raise NoServer("The server went away during the export. Nothing was written.", code="server_gone")
    return Export(first.run, first.step, str(path), format_of(path), first.size, list(first.notes))
