"""Writing and reading checkpoint files."""

import json
import re
import stat
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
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
from wlab.storage.headers import Header, Shared
from wlab.storage.queries import Checkpoint
from wlab.storage.shards import folders
from wlab.storage.shards.folders import Manifest
from wlab.storage.shards.tensors import stored_in
from wlab.storage.shared_tensors import PATCH, Bytes
from wlab.storage.writer import Database
from wlab.surgery.stored_tensors import StoredTensor, Values, as_bytes, dtype_name

# A file carries the newest journal entries, within these bounds, so that a repair can bring them back.
_CARRIED_ENTRIES = 50
_CARRIED_BYTES = 2**16
# The weights, and what has a value for each of them. `Network.load_state_dict` reads these one at a time.
_LOADED_IN_PLACE = re.compile(
    r"network/(tensors|averages|youth|optimizer/state/\d+|optimizer_waiting/.+|copies/.+/tensors)/[^/]+"
)
_CPU = torch.device("cpu")


class StateCopy(NamedTuple):
    """A copy of a run's state, ready to be written."""

    step: int
    age: int
    metrics: dict[str, float]
    tree: Any
    tensors: dict[str, torch.Tensor]
    revision: int  # of the state when it was copied
    # For a sharded model: has all ranks write their live shards into a folder, so the state must not have changed.
    write_shards: Callable[[Path], Manifest] | None = None

    def state_dict(self, device: torch.device) -> dict[str, Any]:
        return state_to_load(self.tree, self.tensors, device)


def state_to_load(tree: Any, tensors: Mapping[str, Values], device: torch.device) -> dict[str, Any]:
    """A run's state dict for `State.load_state_dict`. Its large tensors are not yet on the device."""
    saved: dict[str, Any] = codec.decode(tree, tensors, device, _LOADED_IN_PLACE.fullmatch)
    return saved


class StagedCheckpoint(NamedTuple):
    """A state whose file is written, and becomes a checkpoint only if it is published."""

    row: Future[Checkpoint]  # is there once the file is on the disk
    age: int
    metrics: dict[str, float]
    revision: int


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
    row = sync(database, stage(database, copy, place, earlier))
    publish(database, row.id)
    return row


def stage(database: Database, copy: StateCopy, place: Place, earlier: Iterable[int]) -> Checkpoint:
    """The part of `write` that reads the tensors. The file has a temporary name, until `publish` or `discard`."""
    database.check()
    folder = database.folder.anchor
    path = _staged_path(database, place.number)
    row = Checkpoint(
        place.number, place.branch, copy.step, place.entry, place.kind, time.time(), 0, 0, copy.metrics, None
    )
    with _writing(database, place.number):
        tensors, shared = _without_shared(folder, copy.tensors, earlier)
        metadata = {
            "wlab.format": "2" if shared or copy.write_shards else "1",
            "wlab.state": json.dumps(copy.tree),
            "wlab.index": json.dumps(_record(database, row) | {"keep_seconds": place.keep_seconds}),
        } | ({"wlab.shared": json.dumps(shared)} if shared else {})
        if copy.write_shards:
            metadata[folders.KEY] = json.dumps(_stage_shards(database, place.number, copy.write_shards))
        metadata["wlab.crc32"] = headers.content_crc(
            metadata, {name: (list(t.shape), [_bytes(t).data]) for name, t in tensors.items()}
        )
        path.parent.mkdir(exist_ok=True)
        path.touch()
        mode = stat.S_IMODE(path.stat().st_mode)  # by the umask. safetensors makes a file for its owner only
        save_file(tensors, path, metadata)
        with suppress(OSError):  # not every file system has modes
            path.chmod(mode)
    return row


def sync(database: Database, row: Checkpoint) -> Checkpoint:
    """Wait until a staged file is on the disk. Returns its row with the file's size and checksum."""
    path = _staged_path(database, row.id)
    with _writing(database, row.id):
        headers.sync(path)
        return row._replace(size=path.stat().st_size, crc32=headers.crc32(path))


def _stage_shards(database: Database, number: int, write_shards: Callable[[Path], Manifest]) -> Manifest:
    folder = headers.path_of(database.path, number, folders.PARTIAL)  # by a path that other processes can use
    discard(database, number)
    folder.parent.mkdir(exist_ok=True)
    folder.mkdir()
    try:
        return write_shards(folder)
    except BaseException:
        discard(database, number)
        raise


def publish(database: Database, number: int) -> None:
    path = headers.path_of(database.folder.anchor, number)
    with _writing(database, number):
        if path.exists():
            raise FileExistsError(0, "a file of that name has appeared")
        if (shards := path.with_suffix(folders.PARTIAL)).exists():
            shards.rename(path.with_suffix(folders.SHARDS))
        _staged_path(database, number).rename(path)
        headers.sync(path.parent)
    database.check()


def discard(database: Database, number: int) -> None:
    """Remove a file that was staged and not published."""
    with suppress(OSError):  # the next start removes it
        _staged_path(database, number).unlink()
    folders.discard(database.folder.anchor, number)


def _staged_path(database: Database, number: int) -> Path:
    return headers.path_of(database.folder.anchor, number).with_suffix(".partial")


@contextmanager
def _writing(database: Database, number: int) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, MemoryError) as error:
        discard(database, number)
        database.check()
        reason = getattr(error, "strerror", None) or str(error) or "out of memory"
        shown = headers.path_of(database.path, number)
        raise WriteFailed(f"Cannot write the checkpoint {shown}: {reason}. Older ones are intact.") from None


def _record(database: Database, row: Checkpoint) -> dict[str, Any]:
    """What `wlab repair` needs to index the file without the database."""
    meta = {key: value for key, value in database.meta().items() if key not in ("shared", "removing")}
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
    return as_bytes(tensor).numpy()


def _without_shared(
    folder: Path, tensors: dict[str, Tensor], earlier: Iterable[int]
) -> tuple[dict[str, Tensor], dict[str, Shared]]:
    """The tensors and patches to write, and the references that stand for the other tensors."""
    data = {name: _bytes(tensor) for name, tensor in tensors.items()}
    own, shared = dict(tensors), {}
    for name, (base, patch) in shared_tensors.find(folder, data, earlier).items():
        tensor = own.pop(name)
        dtype = dtype_name(tensor.dtype)
        shared[name] = Shared(base, dtype, list(tensor.shape), data[name].size, zlib.crc32(data[name].data))
        if patch.size:
            own[PATCH + name] = torch.from_numpy(patch)
    return own, shared


def read(
    folder: Path,
    checkpoint: Checkpoint,
    device: torch.device,
    live: Callable[[], dict[str, Tensor]] = dict,
    *,
    to_load: bool = False,
    shards_are_checked: bool = False,
) -> dict[str, Any]:
    """`live` gives the tensors in memory, which can stand in for shared ones whose file is lost.

    With `to_load`, all is checked now, but the large tensors are read only when the state is loaded.
    """
    path = headers.path_of(folder, checkpoint.id)
    with _reading(path, checkpoint.id):
        if path.stat().st_size != checkpoint.size or headers.crc32(path) != checkpoint.crc32:
            raise Damaged(f"Checkpoint {checkpoint.id} is damaged: {path} was cut short or altered.")
        if (header := headers.read(path)) is None:
            raise ValueError("its header cannot be read")
        if bad := folders.first_bad_file(path, header, read=not shards_are_checked):
            raise Damaged(f"Checkpoint {checkpoint.id} is damaged: {bad} is missing, or was cut short or altered.")
        tensors = _shared(path, header, live) | _in_shards(path, header)
        with safe_open(path, "pt") as file:
            tree = json.loads(file.metadata()["wlab.state"])
            for name in file.keys():  # noqa: SIM118
                mapped = file.get_tensor(name)
                from_file = partial(_own_tensor, path, checkpoint.id, header, name, mapped.dtype)
                tensors[name] = StoredTensor(mapped.shape, mapped.dtype, _CPU, from_file)
        state: dict[str, Any] = (state_to_load if to_load else codec.decode)(tree, tensors, device)
    return state


@contextmanager
def _reading(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Damaged(f"Checkpoint {number} cannot be read: {path}: {error.strerror}.") from None
    except (SafetensorError, ValueError, LookupError) as error:  # a repair could not check it
        raise Damaged(f"Checkpoint {number} is damaged: {path}: {error}.") from None


def _own_tensor(path: Path, number: int, header: Header, name: str, dtype: torch.dtype) -> Tensor:
    with _reading(path, number):
        if (data := shared_tensors.read(path, header, name)).size != header.span(name)[1]:
            raise ValueError("it was cut short")
    return _from_bytes(data, dtype, header.tensors[name]["shape"])


def _from_bytes(data: Bytes, dtype: torch.dtype, shape: list[int]) -> Tensor:
    if not data.size:
        return torch.empty(shape, dtype=dtype, device=_CPU)
    return torch.from_numpy(data).view(dtype).reshape(shape)


def shared_with(path: Path) -> dict[str, Tensor]:
    """The tensors that a checkpoint file takes from the files beside it. Any other file has none."""
    if (header := headers.read(path)) is None:
        return {}
    if bad := folders.first_bad_file(path, header, read=True):
        raise Damaged(f"{path} has its weights in {bad}, which is missing or damaged.")
    sharded = {name: tensor.read() for name, tensor in _in_shards(path, header).items()}
    return sharded | {name: _shared_tensor(path, header, name) for name in header.shared}


def _in_shards(path: Path, header: Header) -> dict[str, StoredTensor]:
    return stored_in(folders.beside(path, header)) if folders.manifest_of(header) else {}


def _shared(path: Path, header: Header, live: Callable[[], dict[str, Tensor]]) -> dict[str, StoredTensor]:
    """Each is checked and dropped again, unless it had to be taken from memory."""
    tensors = {}
    in_memory: dict[str, Tensor] | None = None
    for name, shared in header.shared.items():
        if shared_tensors.load(path, header, name) is None:
            in_memory = live() if in_memory is None else in_memory
            tensors[name] = StoredTensor.of(_shared_tensor(path, header, name, in_memory.get(name)), _CPU)
        else:
            from_file = partial(_shared_tensor, path, header, name)
            tensors[name] = StoredTensor(torch.Size(shared.shape), getattr(torch, shared.dtype), _CPU, from_file)
    return tensors


def _shared_tensor(path: Path, header: Header, name: str, stand_in: Tensor | None = None) -> Tensor:
    shared = header.shared[name]
    if (data := shared_tensors.load(path, header, name, None if stand_in is None else _bytes(stand_in))) is None:
        base = path.with_name(f"{shared.base:06d}")
        raise Damaged(f"{path} shares {name} with {base}.safetensors or .tensors, which is missing or damaged.")
    return _from_bytes(data, getattr(torch, shared.dtype), shared.shape)
