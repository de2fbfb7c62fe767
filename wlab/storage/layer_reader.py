"""Reads the per-layer statistics of a run's current branch, live or from its folder."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from wlab.storage.database import entry_is_on
from wlab.storage.layer_log import LayerRow, LayerTable, Module, modules_of
from wlab.storage.metrics_log import MetricsReader, Point


class LayerReader:
    def __init__(self, log: MetricsReader) -> None:
        self._log, self._lock = log, threading.Lock()
        self._lineage, self._cursor, self._table = "", 0, LayerTable()
        self._modules: list[Module] = []

    @contextmanager
    def table(self) -> Iterator[LayerTable]:
        """It reads only the rows that are new since the last time."""
        with self._lock, self._log.reader.decoding("layers"):
            lineage = self._log.lineage
            if lineage.name != self._lineage:
                self._lineage, self._cursor, self._table = lineage.name, 0, LayerTable()
            while rows := [LayerRow(*row) for row in self._log.layer_rows_after(self._cursor)]:
                self._cursor = rows[-1].id
                for row in rows:
                    self._modules = modules_of(row) or self._modules
                    if lineage.holds(Point(row.last_point, row.branch, row.step, 0, "", 0)):
                        self._table.add(row, self._modules)
            yield self._table

    def is_outdated(self, row: LayerRow) -> bool:
        """Whether the weights have been edited since."""
        path = self._log.lineage.path
        edits = (edit for edit in self._log.weight_edits if entry_is_on(path, edit.branch, edit.entry))
        return any(edit.last_point >= row.last_point for edit in edits)
