"""Checkpoint files, their index, and which of them are kept."""

import json
import math
import os
import re
import threading
import time
import zlib
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from wlab.errors import Refused
from wlab.storage import codec, queries
from wlab.storage.database import FORMAT, Database, WriteFailed
from wlab.storage.metrics_log import MetricsLog
from wlab.storage.queries import Checkpoint
from wlab.storage.run_folder import CHECKPOINTS

KEEP_AUTOMATIC = 10
KEEP_EDITS = 20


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


class PendingCheckpoint(NamedTuple):
    """A checkpoint whose file is being written."""

    number: int
    place: tuple[int, int, int, str]  # its branch, step, journal entry and kind
    age: int
    metrics: dict[str, float]
    file: Future[tuple[int, int]]  # its size and checksum


class Damaged(Refused):
    """A checkpoint's file is missing, or is not what was written."""

    code = "checkpoint_damaged"

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem} Use another checkpoint.")
        self.problem = problem


class CheckpointFiles:
    def __init__(self, database: Database, metrics_log: MetricsLog) -> None:
        self._database, self._metrics_log = database, metrics_log
        self._folder = database.folder.path / CHECKPOINTS

    def find(self, number: int) -> Checkpoint:
        found = queries.checkpoints(self._database, "id = ?", number)
        if not found or found[0].gone:
            problem = f"Checkpoint {number} {found[0].gone}" if found else f"There is no checkpoint {number}"
            code = "checkpoint_gone" if found else "no_such_checkpoint"
            raise Refused(f"{problem}. See `wlab checkpoints` for those that can be restored.", code=code)
        return found[0]

    def begin(self, copy: StateCopy, kind: str, entry: int, *, in_background: bool) -> PendingCheckpoint:
        """Start writing the file. Only one may be under way at a time, and `finish` adds it to the index."""
        number = self._database.last_id("checkpoints") + 1
        file = Future[tuple[int, int]]()

        def write() -> None:
            try:
                file.set_result(self._write(copy, self._path(number)))
            except Exception as error:  # `finish` raises it on the training thread
                file.set_exception(error)

        if in_background:
            threading.Thread(target=write, name="wlab-checkpoint").start()
        else:
            write()
        place = (self._metrics_log.branch, copy.step, entry, kind)
        return PendingCheckpoint(number, place, copy.age, copy.metrics, file)

    def _write(self, copy: StateCopy, path: Path) -> tuple[int, int]:
        partial = path.with_suffix(".partial")
        try:
            self._folder.mkdir(exist_ok=True)
            save_file(copy.tensors, partial, {"wlab.format": str(FORMAT), "wlab.state": json.dumps(copy.tree)})
            size = partial.stat().st_size
            crc = _crc32(partial)
            _sync(partial)
            partial.replace(path)
            _sync(self._folder)
        except (OSError, SafetensorError, MemoryError) as error:
            with suppress(OSError):  # the next start removes it
                partial.unlink()
            reason = getattr(error, "strerror", None) or str(error) or "out of memory"
            raise WriteFailed(f"Cannot write the checkpoint {path}: {reason}. Older ones are intact.") from None
        return size, crc

    def finish(self, pending: PendingCheckpoint) -> int:
        """Wait until the file is complete and on disk, and only then add it to the index."""
        number = pending.number
        _, step, _, kind = pending.place
        size, crc = pending.file.result()
        row = (number, *pending.place, time.time(), size, crc, json.dumps(pending.metrics))
        with self._metrics_log.write() as db:
            db.execute("INSERT INTO checkpoints VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, NULL)", row)
        self._metrics_log.log(step, pending.age, "checkpoint", f"Saved checkpoint {number} ({kind}).", number)
        return number

    def mark_damaged(self, checkpoints: list[Checkpoint]) -> None:
        """Take them off the list of checkpoints, but leave their files for inspection."""
        with self._database.write() as db:
            db.executemany("UPDATE checkpoints SET gone = 'is damaged' WHERE id = ?", [(c.id,) for c in checkpoints])

    def trim(self, every: float = 0) -> None:
        """Delete the checkpoints that are no longer needed.

        It keeps the one at step 0, the user's own, the newest automatic ones, one automatic one per `every` seconds,
        the recent heads of branches, and the one before each recent edit.
        """
        database = self._database
        stored = queries.checkpoints(database)
        current = self._metrics_log.lineage.path
        automatic = [c for c in stored if c.kind in ("periodic", "exit")]
        keep = {c.id for c in stored if c.kind in ("start", "manual")}
        keep |= {c.id for c in automatic[-KEEP_AUTOMATIC:]}
        due = stored[0].time + every if every and stored else math.inf
        for checkpoint in automatic:
            if checkpoint.time >= due:
                keep.add(checkpoint.id)
                due = checkpoint.time + every
        # A head may be all that is left of hours of training. Heads are found through the journal, since a head that
        # had already been saved has another kind.
        leaving = queries.journal(database, "WHERE kind IN ('restore', 'undo') ORDER BY id DESC LIMIT 200")
        heads = dict.fromkeys(entry.checkpoint or 0 for entry in leaving)
        keep |= set(list(heads)[:KEEP_AUTOMATIC])
        keep |= {c.id for c in queries.on(stored, current)[-1:]}
        edits = queries.last_edits(database, KEEP_EDITS) + queries.last_edits(database, KEEP_EDITS, current)
        recent = {(entry.id, entry.branch) for entry in edits}
        paths = {branch: queries.on(stored, database.path_to(branch)) for branch in {b for _, b in recent}}
        for entry, branch in recent:
            keep |= _last_before(entry, paths[branch])
            keep |= _last_before(entry, stored)  # the head that a restore left
        if dropped := [c.id for c in stored if c.id not in keep]:
            with self._database.write() as db:
                rows = [(number,) for number in dropped]
                db.executemany("UPDATE checkpoints SET gone = 'was removed to save space' WHERE id = ?", rows)
            for number in dropped:
                self._path(number).unlink(missing_ok=True)

    def remove_leftovers(self) -> None:
        """Delete what a crash during a save has left behind: files that were never added to the index."""
        last = self._database.last_id("checkpoints")
        if not self._folder.is_dir():
            return
        for path in self._folder.iterdir():
            name = re.fullmatch(r"(\d+)\.(partial|safetensors)|\.tmp\w{6}", path.name)
            if name and (name[2] != "safetensors" or int(name[1]) == last + 1):
                path.unlink()

    def _path(self, number: int) -> Path:
        return _path(self._database.path, number)


def _last_before(entry: int, checkpoints: list[Checkpoint]) -> set[int]:
    """The id of the newest checkpoint that does not include this journal entry, if there is one."""
    earlier = [c.id for c in checkpoints if c.entry < entry]
    return set(earlier[-1:])


def _path(folder: Path, number: int) -> Path:
    return folder / CHECKPOINTS / f"{number:06d}.safetensors"


def read(folder: Path, checkpoint: Checkpoint, device: torch.device) -> dict[str, Any]:
    path = _path(folder, checkpoint.id)
    try:
        if path.stat().st_size != checkpoint.size or _crc32(path) != checkpoint.crc32:
            raise Damaged(f"Checkpoint {checkpoint.id} is damaged: {path} was cut short or altered.")
        with safe_open(path, "pt") as file:
            tree = json.loads(file.metadata()["wlab.state"])
            state: dict[str, Any] = codec.decode(tree, {k: file.get_tensor(k) for k in file.keys()}, device)  # noqa: SIM118
    except OSError as error:
        raise Damaged(f"Checkpoint {checkpoint.id} cannot be read: {path}: {error.strerror}.") from None
    return state


def _crc32(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            crc = zlib.crc32(chunk, crc)
    return crc


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
