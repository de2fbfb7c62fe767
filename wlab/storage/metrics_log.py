"""Metric points and events. The training thread appends; readers poll, so a slow one costs training nothing."""

import math
import sqlite3
import threading
import time
import uuid
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from wlab.health import PREFIX
from wlab.storage import layer_log, metric_digests, queries
from wlab.storage.database import LAYERS, BranchPath, DatabaseReader, WriteFailed
from wlab.storage.writer import Busy, Database
from wlab.text import say

PAGE = 20_000
_LAYER_ROWS = 256  # in a page
_SAVE_SECONDS = 1.0
_BUSY_SECONDS = 30.0  # another program may hold the database for so long without a warning


StepPoints = tuple[int, int, dict[str, float]]  # a step, the samples seen by then, and values by name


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
    path: BranchPath
    # By branch: at its last step on the path, later points follow an edit that is not on it.
    last_points: dict[int, int]

    def holds(self, point: Point) -> bool:
        if (segment := self.path.get(point.branch)) is None:
            return False
        if point.step == segment.step:
            return point.id <= self.last_points.get(point.branch, point.id)
        return point.step < segment.step


class _Log:
    """An append-only table whose newest rows are still in memory."""

    def __init__(self, database: DatabaseReader, table: str) -> None:
        self._database, self._table = database, table
        self._lock = threading.Lock()
        self.unsaved: list[Any] = []
        is_older = table == "layers" and not database.has_table(table)  # any other table that is missing is damage
        self.last = self._saved = 0 if is_older else database.last_id(table)

    def append(self, *fields: Any) -> None:
        self.extend([fields])

    def extend(self, rows: list[tuple[Any, ...]]) -> None:
        with self._lock:
            self.unsaved += [(number, *fields) for number, fields in enumerate(rows, self.last + 1)]
            self.last += len(rows)

    def insert(self, db: sqlite3.Connection) -> int:
        """Returns the number of rows, since more may be appended meanwhile."""
        if rows := self.unsaved[:]:
            db.executemany(f"INSERT INTO {self._table} VALUES ({','.join('?' * len(rows[0]))})", rows)
        return len(rows)

    def committed(self, rows: int) -> None:
        with self._lock:
            self.unsaved = self.unsaved[rows:]
            self._saved += rows

    def after(self, cursor: int, page: int = PAGE, /, **only: int | str) -> list[Any]:
        with self._lock:
            saved = self._saved
            unsaved = self.unsaved[max(0, cursor - saved) :]
        fields = "".join(f" AND {name} = ?" for name in only)
        sql = f"SELECT * FROM {self._table} WHERE id > ? AND id <= ?{fields} ORDER BY id LIMIT {page}"
        rows = self._database.read(sql, (cursor, saved, *only.values())) if cursor < saved else []
        for name, value in only.items():
            place = Point._fields.index(name)
            unsaved = [row for row in unsaved if row[place] == value]
        return rows if len(rows) == page else rows + unsaved[:page]


class MetricsReader:
    """Reads metrics and events, from a live run or from the folder of a finished one."""

    def __init__(self, reader: DatabaseReader) -> None:
        self.reader = reader
        self._points, self._events = _Log(reader, "metrics"), _Log(reader, "events")
        self._layers = _Log(reader, "layers")
        self._page: tuple[object, list[Point]] = (None, [])
        self._names = metric_digests.names(reader)  # as they are stored
        self.health: dict[str, float] = {}  # of a live run, the latest point of each health curve
        self.weight_edits = queries.weight_edits(reader)
        self.switch(reader.last_id("branches"))

    def switch(self, branch: int) -> None:
        self.branch, self.health = branch, {}
        path = self.reader.path_to(branch)
        self.lineage = Lineage(uuid.uuid4().hex, path, queries.last_points(self.weight_edits, path))

    @property
    def names(self) -> set[str]:
        return set(self._names)

    def shown(self, name: str) -> str:
        """A health curve goes by its plain name, unless the script logs that name too."""
        return name if (plain := name.removeprefix(PREFIX)) in self._names else plain

    def layer_rows_after(self, cursor: int) -> list[Any]:
        return self._layers.after(cursor, _LAYER_ROWS)

    def entry_before(self, point: Point) -> int:
        """The last journal entry that changed what the model computes before this point was recorded, or 0."""
        earlier = bisect_left(self.weight_edits, point.id, key=lambda edit: edit.last_point)
        return self.weight_edits[earlier - 1].entry if earlier else 0

    @property
    def last_point(self) -> int:
        return self._points.last

    @property
    def last_event(self) -> int:
        return self._events.last

    def points_after(self, cursor: int, **only: int | str) -> list[Point]:
        """The next page of points, from all branches. Keywords such as `name=` keep only the points that match."""
        key = (cursor, self._points.last, only)
        cached_key, points = self._page  # many clients ask for the same page
        if key != cached_key:
            rows = self._points.after(cursor, **only)
            # SQLite stores NaN as NULL.
            points = [Point._make(row if row[5] is not None else (*row[:5], math.nan)) for row in rows]
            if len(points) < 1000:
                self._page = (key, points)
        return points

    def curve(self, name: str) -> dict[int, float]:
        """A metric by step, along the current branch."""
        lineage = self.lineage
        cursor = 0
        curve: dict[int, float] = {}
        while points := self.points_after(cursor, name=name):
            cursor = points[-1].id
            curve.update((point.step, point.value) for point in points if lineage.holds(point))
            if len(points) < PAGE:
                break
        return curve

    def at_step(self, step: int) -> dict[str, float]:
        """The first value that each metric got at this step of the current branch."""
        points = filter(self.lineage.holds, reversed(self.points_after(0, step=step)))
        return {point.name: point.value for point in points if not point.name.startswith(PREFIX)}

    def events_after(self, cursor: int) -> list[Event]:
        return [Event(*row) for row in self._events.after(cursor)]


class MetricsLog(MetricsReader):
    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self._database = database
        self._due = 0.0
        self._failing = False
        self._saved_at = time.monotonic()
        self._write_lock = threading.Lock()
        self._saver: threading.Thread | None = None
        self._digested = metric_digests.end(database)
        self._modules: list[layer_log.Module] | None = None  # of the last row of `layers`
        self.muted = False  # while retraining steps that are already recorded
        self.aside: list[StepPoints] | None = None  # if set, points go here and not to disk

    def forget_after(self, step: int) -> None:
        """Drop this branch's points for steps that a crash has undone."""
        undone = "FROM metrics WHERE branch = ? AND step > ?"
        ((first,),) = self._database.read(f"SELECT min(id) {undone}", (self.branch, step))
        if first is None:
            return
        with self._database.write() as db:
            db.execute(f"DELETE {undone} AND id >= ?", (self.branch, step, first))
            db.execute(LAYERS)
            db.execute("DELETE FROM layers WHERE branch = ? AND step > ?", (self.branch, step))
            db.execute("DELETE FROM digests WHERE since >= ?", (first - first % metric_digests.BLOCK,))
        self._digested = metric_digests.end(self._database)
        self._page, self._modules = (None, []), None

    def record(self, step: int, age: int, metrics: dict[str, float]) -> None:
        self.record_steps([(step, age, metrics)])

    def record_steps(self, steps: list[StepPoints], prefix: str = "") -> None:
        if self.aside is not None:
            self.aside += [(step, age, {prefix + n: v for n, v in metrics.items()}) for step, age, metrics in steps]
        elif steps and not self.muted:
            branch = self.branch
            rows = [(branch, step, age, prefix + n, v) for step, age, metrics in steps for n, v in metrics.items()]
            self._points.extend(rows)
            if not self._names.issuperset(names := {row[3] for row in rows}):
                self._add_names(names)
            if time.monotonic() > self._due:
                self._save_on_a_thread(*steps[-1][:2])

    def _add_names(self, names: Iterable[str]) -> None:
        shown = {name: self.shown(name) for name in self._names}
        self._names = self._names.union(names)
        if any(self.shown(name) != before for name, before in shown.items()):  # so that the streams start over
            self.lineage = self.lineage._replace(name=uuid.uuid4().hex)

    def record_health(self, step: int, age: int, curves: dict[str, float]) -> None:
        self.record_health_steps([(step, age, curves)])

    def record_health_steps(self, steps: list[StepPoints]) -> None:
        if self.aside is None and not self.muted:
            self.health = self.health | {name: value for *_, curves in steps for name, value in curves.items()}
        self.record_steps(steps, PREFIX)

    def record_layers(self, step: int, modules: list[layer_log.Module], values: layer_log.Values) -> None:
        if self.aside is None and not self.muted:
            row = layer_log.encoded(None if modules == self._modules else modules, values)
            self._layers.append(self.branch, step, self.last_point, *row)
            self._modules = modules

    def log(self, step: int, age: int, kind: str, message: str, checkpoint: int | None = None) -> None:
        self._add_event(step, age, kind, message, checkpoint)
        self._save_soon(step, age)

    def _add_event(self, step: int, age: int, kind: str, message: str, checkpoint: int | None = None) -> None:
        message = message.encode(errors="backslashreplace").decode()
        self._events.append(self.branch, step, age, time.time(), kind, message, checkpoint)

    def _save_soon(self, step: int, age: int) -> None:
        """With a WAL, a commit waits for neither readers nor the disk. Without one it is left to a thread."""
        if self._database.has_wal and not self._write_lock.locked() and not self._database.unindexed:
            self.save(step, age)
        else:
            self._save_on_a_thread(step, age)

    def _save_on_a_thread(self, step: int, age: int) -> None:
        self._due = time.monotonic() + _SAVE_SECONDS
        if self._saver is None or not self._saver.is_alive():
            self._saver = threading.Thread(target=self.save, args=(step, age), name="wlab-metrics", daemon=True)
            try:
                self._saver.start()
            except RuntimeError:  # the interpreter is shutting down
                self.save(step, age)

    @property
    def _has_unsaved(self) -> bool:
        return bool(self._points.unsaved or self._events.unsaved or self._layers.unsaved or self._database.has_unsaved)

    def save(self, step: int, age: int, *, durable: bool = False) -> None:
        """Write what is unsaved. If that fails, or the database is locked, the rows wait in memory."""
        try:
            if self._has_unsaved:
                with self.write(durable=durable, wait=False):
                    pass
            else:  # so that a paused run notices too if its folder has moved
                self._database.check()
            self._failing, self._saved_at = False, time.monotonic()
        except WriteFailed as error:
            brief = isinstance(error, Busy) and time.monotonic() < self._saved_at + _BUSY_SECONDS
            if not self._failing and not brief:
                self._failing = True
                self._add_event(step, age, "warning", f"{error} Metrics are kept in memory until then.")
        with suppress(IndexError):
            self._add_event(step, age, "warning", self._database.remarks.pop(0))

    def close(self) -> None:
        """Write what is left. Training is over, so this may wait for another program's lock."""
        if self._saver and self._saver.is_alive():
            self._saver.join()
        try:
            if self._has_unsaved:
                with self.write():
                    pass
        except WriteFailed as error:
            say(f"The last metrics and events were not saved. {error}")

    @contextmanager
    def write(self, *, durable: bool = True, wait: bool = True) -> Iterator[sqlite3.Connection]:
        """A transaction that first writes the unsaved points and events, so that no curve has a gap before an edit."""
        with self._write_lock:
            with self._database.write(durable=durable, wait=wait) as db:
                newest = self._points.last
                points, events = self._points.insert(db), self._events.insert(db)
                if self._layers.unsaved:
                    db.execute(LAYERS)
                layers = self._layers.insert(db)
                digested = metric_digests.extend(db, self._digested, newest)
                yield db
            self._digested = digested
            self._points.committed(points)
            self._events.committed(events)
            self._layers.committed(layers)
