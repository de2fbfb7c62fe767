"""The run's SQLite database, and reading it. docs/run-folder.md describes the format."""

import json
import pathlib
import shlex
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, NamedTuple

from wlab.errors import Refused
from wlab.storage import headers
from wlab.storage.run_folder import DATABASE

FORMAT = 2  # the newest. A folder has format 1 until one of its checkpoints shares tensors with another

# A folder from before this table gets it when its run is resumed.
LAYERS = """
CREATE TABLE IF NOT EXISTS layers (
    id INTEGER PRIMARY KEY, branch INTEGER NOT NULL, step INTEGER NOT NULL, last_point INTEGER NOT NULL, modules TEXT,
    data BLOB NOT NULL
)"""
SCHEMA = f"""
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
CREATE TABLE digests (
    since INTEGER PRIMARY KEY, until INTEGER NOT NULL, branch INTEGER NOT NULL, name TEXT NOT NULL,
    first INTEGER NOT NULL, last INTEGER NOT NULL, low REAL, high REAL, total REAL NOT NULL, finite INTEGER NOT NULL,
    others INTEGER NOT NULL
);
CREATE TABLE events (
    id INTEGER PRIMARY KEY, branch INTEGER NOT NULL, step INTEGER NOT NULL, age INTEGER NOT NULL,
    time REAL NOT NULL, kind TEXT NOT NULL, message TEXT NOT NULL, checkpoint INTEGER
);
{LAYERS};
INSERT INTO branches VALUES (1, NULL, 0, 0, 0);
PRAGMA user_version = 1;
COMMIT;
"""


class WriteFailed(Refused):
    """The run folder cannot be written. What it held before is intact."""

    code = "write_failed"


def repair_hint(folder: pathlib.Path) -> str:
    return (
        f"`wlab repair {shlex.quote(str(folder))}` rebuilds it from the checkpoint files. "
        "Or put back a copy, or move the run aside with --fresh."
    )


def damaged(folder: pathlib.Path, cause: object) -> Refused:
    return Refused(f"Cannot use {folder / DATABASE}: {cause}. {repair_hint(folder)}", code="database_damaged")


class BranchSegment(NamedTuple):
    """The part of a branch that a descendant shares. The bounds are inclusive."""

    branch: int
    checkpoint: float = float("inf")
    step: float = float("inf")
    entry: float = float("inf")


BranchPath = dict[int, BranchSegment]  # by branch: the history from step 0 to some point of a run


def entry_is_on(path: BranchPath, branch: int, entry: int) -> bool:
    """Whether this journal entry of this branch is a part of that history."""
    return branch in path and entry <= path[branch].entry


class DatabaseReader:
    """Any thread may read, through a connection that never blocks a write."""

    def __init__(self, folder: pathlib.Path, connection: sqlite3.Connection) -> None:
        self.path = folder
        self._reader = connection
        self._read_lock = threading.Lock()
        self.unindexed: dict[int, tuple[Any, ...]] = {}  # rows of `checkpoints` that are yet to be written
        self.version: int = self.read("PRAGMA user_version")[0][0]
        if self.version > FORMAT:
            raise Refused(
                f"{folder} has run-folder format {self.version}, and this wlab reads up to {FORMAT}. "
                "Upgrade wlab, or give another --run-dir.",
                code="newer_format",
            )

    @classmethod
    def of(cls, folder: pathlib.Path) -> "DatabaseReader":
        """A run's database, read-only, whether or not it is being served."""
        folder = folder.expanduser().absolute()
        path = folder / DATABASE
        if not headers.size_of(path) and headers.numbers(folder):
            raise damaged(folder, "it is empty or missing, but there are checkpoint files beside it")
        empty = Refused(f"There is no run in {folder}: its {DATABASE} is empty, or is not wlab's.", code="no_such_run")
        try:
            with path.open("rb") as file:
                start = file.read(19)
            if not start:  # SQLite would delete the WAL
                raise empty
            wal_mode = start[18:] == b"\2"
            # A finished run has no WAL file. Opening it as usual would create one, which fails in a read-only folder.
            mode = "immutable=1" if wal_mode and not path.with_name(f"{DATABASE}-wal").exists() else "mode=ro"
            reader = cls(folder, sqlite3.connect(f"{path.as_uri()}?{mode}", 30, uri=True, check_same_thread=False))
        except (FileNotFoundError, NotADirectoryError):
            inside = sorted(found.parent.name for found in folder.glob(f"*/{DATABASE}"))
            hint = f"Did you mean {folder / inside[0]}?" if inside else "Runs are in wlab-runs/<file name>."
            raise Refused(f"There is no run in {folder}: it has no {DATABASE}. {hint}", code="no_such_run") from None
        except (OSError, sqlite3.Error) as error:
            raise damaged(folder, getattr(error, "strerror", error)) from None
        if not reader.version:
            reader.close()
            raise damaged(folder, "it has no tables") if headers.numbers(folder) else empty
        return reader

    def read(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        try:
            with self._read_lock:
                return self._reader.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise self.damaged(error) from None

    def damaged(self, cause: object) -> Refused:
        return damaged(self.path, cause)

    @contextmanager
    def decoding(self, table: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, LookupError):
            raise self.damaged(f"its table {table} is damaged") from None

    def verify(self) -> None:
        """Check the whole database before resuming a run, since SQLite notices damage only where it reads."""
        if (found := self.read("PRAGMA quick_check(1)")[0][0]) != "ok":
            raise self.damaged(found.splitlines()[-1])
        with self.decoding("meta"):
            itemgetter("id", "fingerprint", "flags", "environment")(self.meta())

    def has_table(self, table: str) -> bool:
        return bool(self.read("SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = ?", (table,)))

    def last_id(self, table: str) -> int:
        return int(self.read(f"SELECT coalesce(max(id), 0) FROM {table}")[0][0])

    def meta(self) -> dict[str, Any]:
        with self.decoding("meta"):
            return {key: json.loads(value) for key, value in self.read("SELECT key, value FROM meta")}

    def path_to(self, branch: int) -> BranchPath:
        """The branch, and each of its ancestors up to the point where it forks off."""
        rows = {row[0]: row[1:] for row in self.read("SELECT id, parent, checkpoint, step, entry FROM branches")}
        path = {branch: BranchSegment(branch)}
        with self.decoding("branches"):
            while (parent := rows.pop(branch))[0] is not None:
                branch = parent[0]
                path[branch] = BranchSegment(*parent)
        return path

    def close(self) -> None:
        with self._read_lock:
            self._reader.close()
