"""Writing and reading checkpoint files."""

import json
import stat
import time
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from wlab.errors import Refused
from wlab.storage import codec, headers, shared_tensors
from wlab.storage.database import WriteFailed
from wlab.storage.headers import Shared
from wlab.storage.queries import Checkpoint
from wlab.storage.shared_tensors import PATCH, Bytes
from wlab.storage.writer import Database

# A file carries the newest journal entries, within these bounds, so that a repair can bring them back.
_CARRIED_ENTRIES = 50
_CARRIED_BYTES = 2**16


class StateCopy(NamedTuple):
    """A copy of a run's state, ready to be written."""

    step: int
    age: int
    metrics: dict[str, float]
    tree: Any
    tensors: dict[str, torch.Tensor]
    revision: int  # of the state when it was copied

    def state_dict(self, device: torch.device) -> dict[str, Any]:
        saved: dict[str, Any] = codec.decode(self.tree, self.tensors, device)
        return saved


class Place(NamedTuple):
    """Where a checkpoint stands in the run's history."""

    number: int
    branch: int
    entry: int
    kind: str
    keep_seconds: float  # from the recipe, for `wlab clean`


class PendingCheckpoint(NamedTuple):
    """A checkpoint whose file is being written."""

    number: int
    revision: int
    age: int
    file: Future[Checkpoint]


class Damaged(Refused):
    """A checkpoint's file is missing, or is not what was written."""

    code = "checkpoint_damaged"

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem} Use another checkpoint.")
        self.problem = problem


def write(database: Database, copy: StateCopy, place: Place, earlier: Iterable[int]) -> Checkpoint:
    """Write the file, without the tensors that the `earlier` checkpoints have. Returns its row for the index."""
    database.check()
    folder = database.folder.anchor
    path = headers.path_of(folder, place.number)
    partial = path.with_suffix(".partial")
    row = Checkpoint(
        place.number, place.branch, copy.step, place.entry, place.kind, time.time(), 0, 0, copy.metrics, None
    )
    try:
        tensors, shared = _without_shared(folder, copy.tensors, earlier)
        metadata = {
            "wlab.format": "2" if shared else "1",
            "wlab.state": json.dumps(copy.tree),
            "wlab.index": json.dumps(_record(database, row) | {"keep_seconds": place.keep_seconds}),
        } | ({"wlab.shared": json.dumps(shared)} if shared else {})
        metadata["wlab.crc32"] = headers.content_crc(
            metadata, {name: (list(t.shape), [_bytes(t).data]) for name, t in tensors.items()}
        )
        path.parent.mkdir(exist_ok=True)
        partial.touch()
        mode = stat.S_IMODE(partial.stat().st_mode)  # by the umask. safetensors makes a file for its owner only
        save_file(tensors, partial, metadata)
        with suppress(OSError):  # not every file system has modes
            partial.chmod(mode)
        row = row._replace(size=partial.stat().st_size, crc32=headers.crc32(partial))
        headers.sync(partial)
        if path.exists():
            raise FileExistsError(0, "a file of that name has appeared")
        partial.rename(path)
        headers.sync(path.parent)
    except (OSError, SafetensorError, MemoryError) as error:
        with suppress(OSError):  # the next start removes it
            partial.unlink()
        database.check()
        reason = getattr(error, "strerror", None) or str(error) or "out of memory"
        shown = headers.path_of(database.path, place.number)
        raise WriteFailed(f"Cannot write the checkpoint {shown}: {reason}. Older ones are intact.") from None
    database.check()
    return row


def _record(database: Database, row: Checkpoint) -> dict[str, Any]:
    """What `wlab repair` needs to index the file without the database."""
    meta = {key: value for key, value in database.meta().items() if key != "shared"}
    if "watchpoints" in meta:
        meta["watchpoints"]["hits"] = []
    sql = "SELECT * FROM journal WHERE id <= ? AND id > ? AND length(change) + length(reply) < ? ORDER BY id DESC"
    entries, room = [], _CARRIED_BYTES
    for entry in database.read(sql, (row.entry, row.entry - _CARRIED_ENTRIES, _CARRIED_BYTES // 2)):
        if (room := room - len(entry[6]) - len(entry[9])) >= 0:
            entries.append(entry)
    return {
        "id": row.id,
        "branch": row.branch,
        "step": row.step,
        "entry": row.entry,
        "kind": row.kind,
        "time": row.time,
        "metrics": row.metrics,
        "meta": meta,
        "branches": database.read("SELECT * FROM branches WHERE id <= ?", (row.branch,)),
        "journal": entries,
    }


def _bytes(tensor: Tensor) -> Bytes:
    if not tensor.numel():
        return np.empty(0, np.uint8)
    flat = tensor.detach().cpu().contiguous()
    data: Bytes = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
    return data


def _without_shared(
    folder: Path, tensors: dict[str, Tensor], earlier: Iterable[int]
) -> tuple[dict[str, Tensor], dict[str, Shared]]:
    """The tensors and patches to write, and the references that stand for the other tensors."""
    data = {name: _bytes(tensor) for name, tensor in tensors.items()}
    own, shared = dict(tensors), {}
    for name, (base, patch) in shared_tensors.find(folder, data, earlier).items():
        tensor = own.pop(name)
        dtype = str(tensor.dtype).removeprefix("torch.")
        shared[name] = Shared(base, dtype, list(tensor.shape), data[name].size, zlib.crc32(data[name].data))
        if patch.size:
            own[PATCH + name] = torch.from_numpy(patch)
    return own, shared


def read(
    folder: Path, checkpoint: Checkpoint, device: torch.device, live: Callable[[], dict[str, Tensor]] = dict
) -> dict[str, Any]:
    """`live` gives the tensors in memory, which can stand in for shared ones whose file is lost."""
    path = headers.path_of(folder, checkpoint.id)
    try:
        if path.stat().st_size != checkpoint.size or headers.crc32(path) != checkpoint.crc32:
            raise Damaged(f"Checkpoint {checkpoint.id} is damaged: {path} was cut short or altered.")
        tensors = shared_with(path, live)
        with safe_open(path, "pt") as file:
            tensors |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            state: dict[str, Any] = codec.decode(json.loads(file.metadata()["wlab.state"]), tensors, device)
    except OSError as error:
        raise Damaged(f"Checkpoint {checkpoint.id} cannot be read: {path}: {error.strerror}.") from None
    except (SafetensorError, ValueError, LookupError) as error:  # a repair could not check it
        raise Damaged(f"Checkpoint {checkpoint.id} is damaged: {path}: {error}.") from None
    return state


def shared_with(path: Path, live: Callable[[], dict[str, Tensor]] = dict) -> dict[str, Tensor]:
    """The tensors that a checkpoint file takes from the files beside it. Any other file has none."""
    header, tensors = headers.read(path), {}
    in_memory: dict[str, Tensor] | None = None
    for name, shared in header.shared.items() if header else ():
        assert header
        if (data := shared_tensors.load(path, header, name)) is None:
            in_memory = live() if in_memory is None else in_memory
            data = shared_tensors.load(path, header, name, _bytes(in_memory[name])) if name in in_memory else None
        if data is None:
            base = path.with_name(f"{shared.base:06d}")
            raise Damaged(f"{path} shares {name} with {base}.safetensors or .tensors, which is missing or damaged.")
        tensors[name] = torch.from_numpy(data).view(getattr(torch, shared.dtype)).reshape(shared.shape)
    return tensors
