"""What the dashboard has heard of a run: its curves and its events."""

import time
from collections import deque
from collections.abc import Iterable

from wlab.client.results import Event
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.tui.curve import FIRST, LAST, Curve

MAX_EVENTS = 5000


class RunLog:
    def __init__(self) -> None:
        self.curves: dict[str, Curve] = {}
        self.abandoned: dict[int, dict[str, Curve]] = {}  # by branch, as far as they have been asked for
        self.events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self.history, self.sequence = "", 0  # where the metric stream goes on after a break
        self.heard = 0.0  # when the last points came
        self.version = 0  # rises with every change
        self._branches: dict[int, int] = {}
        self._marks: dict[int, Event] | None = None

    def add_points(self, batch: pb.MetricBatch) -> None:
        if batch.reset:
            self.curves, self._branches, self._marks = {}, dict(batch.branches), None
        for series in batch.series:
            if series.digests:
                self.curves[series.name] = Curve(list(series.digests))
            self.curves.setdefault(series.name, Curve()).extend(list(series.steps), list(series.values))
        self.history, self.sequence, self.heard = batch.history, batch.sequence, time.monotonic()
        self.version += 1

    def add_events(self, events: list[Event], *, anew: bool) -> None:
        if anew:
            self.events.clear()
        self.events.extend(events)
        self._marks = None
        self.version += 1

    def steps(self, branches: Iterable[int] = ()) -> tuple[float, float]:
        """The first and the last step of the current curves and those of these branches; never the same."""
        owns = [self.curves, *(self.abandoned.get(branch, {}) for branch in branches)]
        tables = [curve.table for own in owns for curve in own.values() if curve.table.size]
        first = min((float(table[FIRST, 0]) for table in tables), default=0.0)
        return first, max([first + 1, *(float(table[LAST, -1]) for table in tables)])

    def marks(self) -> dict[int, Event]:
        """By step: the checkpoints, edits and faults on the way to the current head. An edit hides its snapshot."""
        if self._marks is None:
            self._marks = {}
            for kind in ("checkpoint", "fault", "edit"):
                for event in self.events:
                    last = self._branches.get(event.branch or 0, -2) if self._branches else -1
                    if event.kind == kind and event.step is not None and (last == -1 or event.step <= last):
                        self._marks[event.step] = event
        return self._marks
