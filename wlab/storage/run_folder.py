"""The run folder on disk: its lock, and moving an old run aside."""

import fcntl
import os
from itertools import count
from pathlib import Path

from wlab.errors import Refused

DATABASE = "run.db"
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
_LOCK = "run.lock"
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "9p", "afs", "fuse.")
_held: set[Path] = set()  # POSIX locks do not exclude their own process


class Folder:
    """Holds the folder's lock until `close`."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self._key = self.path.resolve()
        in_use = f"Another wlab server is using {path}. Stop it, or give another --run-dir."
        if self._key in _held:
            raise Refused(in_use, code="run_folder_in_use")
        checkpoints = self.path / CHECKPOINTS
        try:
            if not self.has_run and checkpoints.is_dir() and any(checkpoints.iterdir()):
                raise Refused(
                    f"{path} has a {CHECKPOINTS} folder but no {DATABASE}. Give another --run-dir.",
                    code="database_damaged",
                )
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise Refused(
                f"Cannot write to the run folder {path}: {error.strerror}. Give another --run-dir.", code="write_failed"
            ) from None
        try:
            # Unlike flock, this kind is not inherited by loader workers, so it ends with the server.
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(self._lock)
            if isinstance(error, BlockingIOError | PermissionError):
                raise Refused(in_use, code="run_folder_in_use") from None
            raise Refused(
                f"Cannot lock {path}: {error.strerror}. Give another --run-dir.", code="write_failed"
            ) from None
        _held.add(self._key)

    @property
    def has_run(self) -> bool:
        return (self.path / DATABASE).exists()

    @property
    def on_network(self) -> bool:
        """Whether it is on a network file system. Those lack the shared memory that SQLite's WAL mode needs."""
        try:
            mounts = [line.split()[1:3] for line in Path("/proc/mounts").read_text().splitlines()]
        except OSError:
            return False
        inside = [(len(place), kind) for place, kind in mounts if self._key.is_relative_to(place.replace("\\040", " "))]
        return bool(inside) and max(inside, key=lambda mount: mount[0])[1].startswith(_NETWORK_FILE_SYSTEMS)

    def move_aside(self) -> Path:
        """Move the run to `NAME.1`, or the next free number. Files that are not wlab's stay where they are."""
        aside = next(p for n in count(1) if not (p := self._key.with_name(f"{self._key.name}.{n}")).exists())
        try:
            aside.mkdir()
            for name in (
                CHECKPOINTS,
                TENSORBOARD,
                f"{DATABASE}-wal",
                f"{DATABASE}-shm",
                f"{DATABASE}-journal",
                DATABASE,
            ):
                if (self.path / name).exists():
                    (self.path / name).rename(aside / name)
        except OSError as error:
            raise Refused(
                f"Cannot move the old run to {aside}: {error.strerror}. Give another --run-dir.", code="write_failed"
            ) from None
        return aside

    def close(self, *, tidy: bool = False) -> None:
        """With `tidy`, a folder in which no run was ever made is removed again."""
        if self._key not in _held:
            return
        if tidy and os.listdir(self.path) == [_LOCK]:
            (self.path / _LOCK).unlink()
            if self._key != Path.cwd() and not self.path.is_symlink() and not self.path.is_mount():
                self.path.rmdir()
        os.close(self._lock)
        _held.discard(self._key)
