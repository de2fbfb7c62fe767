"""Writing to a run's database: without waiting for its readers, and only while it is still the run's own."""

import json
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import Any

from wlab.errors import Refused
from wlab.storage import headers
from wlab.storage.database import SCHEMA, DatabaseReader, WriteFailed, repair_hint
from wlab.storage.locks import Handle, identity
from wlab.storage.run_folder import DATABASE, DATABASE_FILES, Folder

WAIT_SECONDS = 10.0  # for another program's lock, where a reply depends on the write
# The bytes on which SQLite holds a shared lock while a database in WAL mode is open.
_IN_USE = ((DATABASE, 0x40000002, 510), (f"{DATABASE}-shm", 128, 1))


class Busy(WriteFailed):
    """Another program has the database locked."""


class FolderLost(WriteFailed):
    """The run folder, or its database, was deleted or replaced while the run was live."""

    code = "run_folder_lost"


class Database(DatabaseReader):
    """Any thread may write, one at a time. What need not be on disk at once waits for the next transaction."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._lock = threading.RLock()
        self._unsaved_lock = threading.Lock()
        self._unsaved_meta: dict[str, str] = {}
        self._guards: list[Handle] = []
        self._overwritten = self._closed = False
        self.remarks: list[str] = []  # for the event log
        try:
            if not (folder.path / DATABASE).exists():
                (folder.path / DATABASE).touch()  # SQLite would deny the group to write, whatever the umask
            super().__init__(folder.path, self._connect())
        except (sqlite3.Error, OSError) as error:
            raise Refused(
                f"Cannot open {folder.path / DATABASE}: {error}. {repair_hint(folder.path)}", code="database_damaged"
            ) from None
        self._meta = {key: json.dumps(value) for key, value in super().meta().items()}

    def _connect(self) -> sqlite3.Connection:
        """Open the connection for writing, and return one for reading."""
        self.path = self.folder.path
        address = f"{(self.path / DATABASE).as_uri()}?mode=rw"  # which makes no file if it has just been deleted
        self._writer = sqlite3.connect(address, WAIT_SECONDS, uri=True, check_same_thread=False)
        self.has_wal = not self.folder.on_network
        mode = self._writer.execute(f"PRAGMA journal_mode = {'WAL' if self.has_wal else 'DELETE'}").fetchone()[0]
        self.has_wal = mode == "wal"
        if self._writer.execute("PRAGMA user_version").fetchone()[0] == 0:
            self._writer.executescript(SCHEMA)
        # If the user's code copies the folder, SQLite's own locks are dropped. Another program would then take itself
        # for the only user of the database, and delete the WAL.
        for name, start, length in _IN_USE if self.has_wal else ():
            with suppress(OSError):
                self._guards.append(Handle(self.path / name, os.O_RDONLY))
                self._guards[-1].share(start, length)
        self._files = self._identities()
        self._note_written()
        return sqlite3.connect(address, 30, uri=True, check_same_thread=False)

    def _disconnect(self) -> None:
        # The last connection to close moves the WAL into the database, unless the guards keep it from doing so.
        connections: list[sqlite3.Connection | Handle] = [self._reader, self._writer]
        for handle in [*connections, *self._guards] if self._overwritten else [*self._guards, *connections]:
            handle.close()
        self._guards = []

    # Whether the files are still the run's own

    def _identities(self) -> list[object]:
        names = (DATABASE, f"{DATABASE}-wal", f"{DATABASE}-shm") if self.has_wal else (DATABASE,)
        return [identity(self.folder.path / name) for name in names]

    def _stamp(self) -> tuple[int, int]:
        found = (self.folder.path / DATABASE).stat()
        return found.st_size, found.st_mtime_ns

    def _content(self) -> list[Any]:
        sql = (
            "SELECT (SELECT value FROM meta WHERE key = 'id'), (SELECT max(id) FROM journal), max(id) FROM checkpoints"
        )
        return self._writer.execute(sql).fetchall()

    def _note_written(self) -> None:
        self._written = self._stamp(), self._content()

    def check(self, *, mend: bool = False) -> None:
        """Follow the folder if it was renamed. Raises FolderLost if the database is no longer there.

        With `mend`, a deleted lock file or WAL is made again. A routine check leaves that, since new files would get
        in the way of an `rm -r` that has just begun.
        """
        with self._lock:
            try:
                here = self.folder.locate(mend=mend) and (files := self._identities())[0] == self._files[0]
                here = here and not self._was_overwritten()
                if here and (self.path != self.folder.path or (mend and files != self._files)):
                    self._reopen()
            except (sqlite3.Error, OSError) as error:
                raise self._failure(error) from None
        if not here:
            raise FolderLost(
                f"The run folder {self.path}, or its {DATABASE}, was deleted or replaced, so the run is only in "
                "memory. `wlab checkpoint` saves it anew."
            )

    def _was_overwritten(self) -> bool:
        """Whether other bytes were written into the same file, as `cp` does."""
        stamp, content = self._written
        if not self._overwritten and (now := self._stamp()) != stamp:
            self._writer.execute("PRAGMA shrink_memory")  # so that it reads from the file
            try:
                self._overwritten = not now[0] or self._content() != content
            except sqlite3.Error as error:
                if _is_busy(error):
                    raise
                self._overwritten = True
        return self._overwritten

    def _reopen(self) -> None:
        """SQLite finds its journal and WAL by name, and the old names may by now be another run's."""
        if self.path != self.folder.path:
            self.remarks.append(f"The run folder was moved. The run goes on in {self.folder.path}.")
        with self._read_lock:
            self._move_wal()
            self._disconnect()
            self._overwritten = True  # it counts as lost if it cannot be opened again
            self._reader = self._connect()
            self._overwritten = False

    def save_anew(self) -> bool:
        """After FolderLost, make a new database where no other run is. Returns whether it has the old one's rows."""
        with self._lock, self._read_lock:
            old = self.folder
            folder = old if old.locate() and not os.path.lexists(old.path / DATABASE) else old.successor()
            partial = folder.path / f"{DATABASE}.partial"
            try:
                partial.touch()
                if not (copied := self._copy_to(partial)):
                    partial.write_bytes(b"")
                headers.sync(partial)
                self._disconnect()
                for name in DATABASE_FILES:
                    (folder.path / name).unlink(missing_ok=True)
                partial.rename(folder.path / DATABASE)
                self.folder, self._overwritten = folder, False
                self._reader = self._connect()
            except (sqlite3.Error, OSError) as error:
                with suppress(OSError):
                    partial.unlink()
                raise self._failure(error) from None
            finally:
                if folder is not old:
                    (old if folder is self.folder else folder).close(tidy=True)
            with self._unsaved_lock:
                self._unsaved_meta = dict(self._meta)
        return copied

    def _copy_to(self, path: os.PathLike[str]) -> bool:
        """A deleted file can still be read through the connection that has it open."""
        if self._overwritten:
            return False
        try:
            with closing(sqlite3.connect(path)) as copy:
                self._content()  # a backup would wait for ever if the database were locked
                self._writer.backup(copy)
                return bool(copy.execute("PRAGMA quick_check(1)").fetchone() == ("ok",))
        except sqlite3.Error as error:
            if "full" in str(error):  # sqlite3 has error codes only from Python 3.11 on
                raise
            return False

    # Writing

    @contextmanager
    def write(self, *, durable: bool = True, wait: bool = True) -> Iterator[sqlite3.Connection]:
        """One transaction. Every commit survives a crash of the process.

        A durable one also survives a power cut, and the loss of the WAL. Without `wait`, it raises Busy at once if
        another program has the database locked.
        """
        with self._lock:
            if self._closed:
                raise WriteFailed(f"{self.path / DATABASE} is closed.")
            self.check(mend=durable)
            with self._unsaved_lock:
                meta, rows = dict(self._unsaved_meta), dict(self.unindexed)
            db = self._writer
            try:
                db.execute(f"PRAGMA busy_timeout = {int(WAIT_SECONDS * 1000) if wait else 0}")
                db.execute(f"PRAGMA synchronous = {'NORMAL' if self.has_wal and not durable else 'FULL'}")
                with nullcontext() if self.has_wal else self._read_lock, db:
                    db.execute("BEGIN EXCLUSIVE")
                    db.executemany("REPLACE INTO meta VALUES (?, ?)", meta.items())
                    db.executemany("REPLACE INTO checkpoints VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows.values())
                    if "shared" in meta:  # the first release cannot read a checkpoint that shares tensors
                        db.execute("PRAGMA user_version = 2")
                    yield db
                    content = self._content()
            except sqlite3.Error as error:
                self.check()  # which gives the better reason if the folder has just gone
                raise self._failure(error) from None
            with self._unsaved_lock:
                self._unsaved_meta = {k: v for k, v in self._unsaved_meta.items() if meta.get(k) != v}
                self.unindexed = {k: v for k, v in self.unindexed.items() if rows.get(k) != v}
            if durable or rows:
                self._move_wal()
            self._written = self._written[0], content
            with suppress(OSError):  # the next check finds out why
                self._written = self._stamp(), content

    def _move_wal(self) -> None:
        """Move the WAL into the database, as far as open readers allow. The commit stands even if that fails."""
        if self.has_wal:
            with suppress(sqlite3.Error):
                self._writer.execute("PRAGMA busy_timeout = 0")
                self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def _failure(self, error: Exception) -> WriteFailed:
        path = self.folder.path / DATABASE
        if _is_busy(error):
            return Busy(f"Another program has {path} locked. Close it there, or end its transaction.")
        return WriteFailed(f"Cannot write to {path}: {error}. Free some space.")

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved_meta or self.unindexed)

    def flush(self, *, wait: bool = True) -> None:
        if self.has_unsaved:
            with self.write(wait=wait):
                pass

    def index_soon(self, rows: list[tuple[Any, ...]]) -> None:
        """Add or replace rows of `checkpoints` with the next transaction."""
        with self._unsaved_lock:
            self.unindexed = self.unindexed | {row[0]: row for row in rows}

    def meta(self) -> dict[str, Any]:
        return {key: json.loads(value) for key, value in self._meta.items()}

    def set_meta_soon(self, values: dict[str, Any]) -> None:
        """Set keys of `meta` with the next transaction."""
        encoded = {key: json.dumps(value) for key, value in values.items()}
        with self._unsaved_lock:
            self._unsaved_meta |= {key: value for key, value in encoded.items() if self._meta.get(key) != value}
            self._meta = self._meta | encoded

    def set_meta(self, values: dict[str, Any]) -> None:
        encoded = {key: json.dumps(value) for key, value in values.items()}
        with self._lock:
            if encoded.items() <= self._meta.items():
                return
            with self.write() as db:
                db.executemany("REPLACE INTO meta VALUES (?, ?)", encoded.items())
            with self._unsaved_lock:
                self._meta = self._meta | encoded

    def close(self) -> None:
        """Close the folder too."""
        with self._lock, self._read_lock:
            self._closed = True
            self._disconnect()
            self.folder.close()


def _is_busy(error: Exception) -> bool:
    """It goes by the text, since sqlite3 has error codes only from Python 3.11 on."""
    return isinstance(error, sqlite3.OperationalError) and "locked" in str(error)
