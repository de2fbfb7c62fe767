"""Metric points and events. The training thread appends; readers poll, so a slow one costs training nothing."""

import math
import sqlite3
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from wlab.engine.store import Store, Stretch, WriteFailed

PAGE = 20_000
_SAVE_SECONDS = 1.0


class Point(NamedTuple):
    id: int
    branch: int
    step: int
    age: int
    name: str
    value: float


class Event(NamedTuple):
    id: int
    branch: int
    step: int
    age: int
    time: float
    kind: str
    message: str
    checkpoint: int | None


class Lineage(NamedTuple):
    """Which points make up the current curves. `name` changes whenever that does."""

    name: str
    path: dict[int, Stretch]

    def holds(self, point: Point) -> bool:
        return point.branch in self.path and point.step <= self.path[point.branch].step


class _Log:
    """An append-only table whose newest rows are still in memory."""

    def __init__(self, store: Store, table: str) -> None:
        self._store, self._table = store, table
        self._lock = threading.Lock()
        self.unsaved: list[Any] = []
        self.last = self._saved = store.last_id(table)

    def append(self, row: Any) -> None:
        self.unsaved.append(row)
        self.last += 1

    def insert(self, db: sqlite3.Connection) -> None:
        if self.unsaved:
            db.executemany(f"INSERT INTO {self._table} VALUES ({','.join('?' * len(self.unsaved[0]))})", self.unsaved)

    def committed(self) -> None:
        with self._lock:
            self.unsaved, self._saved = [], self.last

    def after(self, cursor: int) -> list[Any]:
        with self._lock:
            saved, unsaved = self._saved, self.unsaved[max(0, cursor - self._saved) :]
        sql = f"SELECT * FROM {self._table} WHERE id > ? AND id <= ? ORDER BY id LIMIT {PAGE}"
        rows = self._store.read(sql, (cursor, saved)) if cursor < saved else []
        return rows if len(rows) == PAGE else rows + unsaved[:PAGE]


class History:
    def __init__(self, store: Store, branch: int) -> None:
        self._store = store
        self._points, self._events = _Log(store, "metrics"), _Log(store, "events")
        self._due = 0.0
        self._failing = False
        self.muted = False  # while retraining steps that are on record already
        self.switch(branch)

    def switch(self, branch: int) -> None:
        self.branch = branch
        self.lineage = Lineage(uuid.uuid4().hex, self._store.path_to(branch))

    def forget_after(self, step: int) -> None:
        """Drop this branch's points for steps that a crash has undone."""
        with self._store.write() as db:
            db.execute("DELETE FROM metrics WHERE branch = ? AND step > ?", (self.branch, step))

    def record(self, step: int, age: int, metrics: dict[str, float]) -> None:
        if not self.muted:
            for name, value in metrics.items():
                self._points.append((self._points.last + 1, self.branch, step, age, name, value))
            if time.monotonic() > self._due:
                self.save(step, age)

    def log(self, step: int, age: int, kind: str, message: str, checkpoint: int | None = None) -> None:
        message = message.encode(errors="backslashreplace").decode()
        self._events.append((self._events.last + 1, self.branch, step, age, time.time(), kind, message, checkpoint))
        self.save(step, age)

    def save(self, step: int, age: int) -> None:
        """Write what is unsaved. If that fails, training goes on and the rows wait in memory."""
        self._due = time.monotonic() + _SAVE_SECONDS
        if not self._points.unsaved and not self._events.unsaved:
            return
        try:
            with self.write(durable=False):
                pass
            self._failing = False
        except WriteFailed as error:
            if not self._failing:
                self._failing = True
                self.log(step, age, "warning", f"{error} Metrics are kept in memory until then.")

    @contextmanager
    def write(self, *, durable: bool = True) -> Iterator[sqlite3.Connection]:
        """A transaction that also holds all that came before it, so that no curve has a hole ahead of an edit."""
        with self._store.write(durable=durable) as db:
            self._points.insert(db)
            self._events.insert(db)
            yield db
        self._points.committed()
        self._events.committed()

    @property
    def last_point(self) -> int:
        return self._points.last

    @property
    def last_event(self) -> int:
        return self._events.last

    def points_after(self, cursor: int) -> list[Point]:
        """The next page of points, of all branches. SQLite stores NaN as NULL."""
        return [Point._make(row if row[5] is not None else (*row[:5], math.nan)) for row in self._points.after(cursor)]

    def events_after(self, cursor: int) -> list[Event]:
        return [Event(*row) for row in self._events.after(cursor)]
