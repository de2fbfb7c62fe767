"""The run's SQLite database. docs/run-folder.md describes the format."""

import json
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from wlab.engine.folder import DATABASE, Folder
from wlab.errors import Refused

FORMAT = 1

_SCHEMA = f"""
BEGIN;
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE branches (
    id INTEGER PRIMARY KEY, parent INTEGER, checkpoint INTEGER NOT NULL, step INTEGER NOT NULL, entry INTEGER NOT NULL
);
CREATE TABLE journal (
    id INTEGER PRIMARY KEY, branch INTEGER NOT NULL, step INTEGER NOT NULL, eval_due INTEGER NOT NULL,
    layout_version INTEGER NOT NULL, kind TEXT NOT NULL, change TEXT NOT NULL,
    time REAL NOT NULL, request_id TEXT UNIQUE, reply TEXT NOT NULL
);
CREATE TABLE checkpoints (
    id INTEGER PRIMARY KEY, branch INTEGER NOT NULL, step INTEGER NOT NULL, entry INTEGER NOT NULL,
    kind TEXT NOT NULL, time REAL NOT NULL, size INTEGER NOT NULL, crc32 INTEGER NOT NULL, metrics TEXT NOT NULL,
    gone TEXT
);
CREATE TABLE metrics (
    id INTEGER PRIMARY KEY, branch INTEGER NOT NULL, step INTEGER NOT NULL, age INTEGER NOT NULL,
    name TEXT NOT NULL, value REAL
);
CREATE TABLE events (
    id INTEGER PRIMARY KEY, branch INTEGER NOT NULL, step INTEGER NOT NULL, age INTEGER NOT NULL,
    time REAL NOT NULL, kind TEXT NOT NULL, message TEXT NOT NULL, checkpoint INTEGER
);
INSERT INTO branches VALUES (1, NULL, 0, 0, 0);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class WriteFailed(Refused):
    """The run folder cannot be written. What it held before is intact."""


class Stretch(NamedTuple):
    """The part of one branch that lies on the way to another. The bounds are inclusive."""

    branch: int
    checkpoint: float = float("inf")
    step: float = float("inf")
    entry: float = float("inf")


class Store:
    """The training thread writes. Any thread may read, through a connection of its own that never holds up a write."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        path = folder.path / DATABASE
        self._read_lock = threading.Lock()
        try:
            self._writer = sqlite3.connect(path, timeout=30, check_same_thread=False)
            (version,) = self._writer.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise Refused(
                    f"{folder.path} has run-folder format {version}, and this wlab reads up to {FORMAT}. "
                    "Upgrade wlab, or give another --run-dir."
                )
            self._wal = not folder.on_network
            self._writer.execute(f"PRAGMA journal_mode = {'WAL' if self._wal else 'DELETE'}")
            if version == 0:
                self._writer.executescript(_SCHEMA)
            self._reader = sqlite3.connect(path, timeout=30, check_same_thread=False)
        except sqlite3.Error as error:
            raise Refused(
                f"Cannot open {path}: {error}. Put back a copy of it, or move the run aside with --fresh."
            ) from None

    @contextmanager
    def write(self, *, durable: bool = True) -> Iterator[sqlite3.Connection]:
        """One transaction. A durable one survives a power cut; any survives the end of the process."""
        try:
            self._writer.execute(f"PRAGMA synchronous = {'NORMAL' if self._wal and not durable else 'FULL'}")
            with self._writer:
                yield self._writer
        except sqlite3.Error as error:
            raise WriteFailed(f"Cannot write to {self.folder.path / DATABASE}: {error}. Free some space.") from None

    def read(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        try:
            with self._read_lock:
                return self._reader.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise Refused(f"Cannot read {self.folder.path / DATABASE}: {error}.") from None

    def last_id(self, table: str) -> int:
        return int(self.read(f"SELECT coalesce(max(id), 0) FROM {table}")[0][0])

    def meta(self) -> dict[str, Any]:
        return {key: json.loads(value) for key, value in self.read("SELECT key, value FROM meta")}

    def set_meta(self, **values: Any) -> None:
        with self.write() as db:
            db.executemany("REPLACE INTO meta VALUES (?, ?)", [(k, json.dumps(v)) for k, v in values.items()])

    def path_to(self, branch: int) -> dict[int, Stretch]:
        """The branch, and each ancestor up to the checkpoint at which the way leaves it."""
        rows = {row[0]: row[1:] for row in self.read("SELECT id, parent, checkpoint, step, entry FROM branches")}
        path = {branch: Stretch(branch)}
        while rows[branch][0] is not None:
            path[rows[branch][0]] = Stretch(*rows[branch])
            branch = rows[branch][0]
        return path

    def close(self) -> None:
        with self._read_lock:
            self._reader.close()
        self._writer.close()
