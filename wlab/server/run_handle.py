"""What both services share: waiting for the training thread, and the cap on open streams."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any, TypeVar

import grpc

from wlab.engine.api import Run, State, commands, reads
from wlab.errors import Refused
from wlab.surgery.layers import Ints

MAX_STREAMS = 64
POLL_SECONDS = 0.1
_WAKES_A_SECOND = 40  # of all the streams together, so that many cost training no more than a few
_LABEL_SECONDS = 15.0  # for one request; the next one goes on from there
_LABEL_SLICE = 0.05  # between two steps

T = TypeVar("T")
Context = grpc.ServicerContext


class RunHandle:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.closing = threading.Event()
        self._following: set[object] = set()
        self._news, self._round = threading.Condition(), 0
        threading.Thread(target=self._announce, name="wlab-news", daemon=True).start()
        self._streams = threading.BoundedSemaphore(MAX_STREAMS)

    def ask(self, command: commands.Command, context: Context) -> Any:
        """Wait for the outcome. A command whose caller has gone before its turn is dropped."""
        future = self.run.submit(command)

        def abandoned() -> None:
            if not future.cancel():
                self.run.cancel_steps(future)

        if not context.add_callback(abandoned):
            abandoned()
        try:
            return future.result()
        except CancelledError:
            raise Refused("The request was cancelled.", code="cancelled") from None

    def read(self, function: Callable[[State], T], context: Context, *, runs_model: bool = False) -> T:
        result: T = self.ask(commands.Read(function, runs_model), context)
        return result

    def read_head(self, function: Callable[[State], T], context: Context) -> T:
        """For what would mislead if it told of a trial's model, or of one that is being retrained."""

        def checked(state: State) -> T:
            if job := self.run.job:
                raise Refused(
                    f"The run is {job.phase}, so its model is not that of its head. Ask again after that.",
                    code="busy",
                )
            return function(state)

        return self.read(checked, context, runs_model=True)

    def read_labels(self, origin: str, ids: Ints | None, context: Context) -> list[str]:
        """Learn the labels of samples not yet seen, in slices, so that training goes on. Returns notes."""
        deadline = time.monotonic() + _LABEL_SECONDS
        while left := self.read(lambda state: state.split(origin).read_labels(ids, _LABEL_SLICE), context):
            if time.monotonic() > deadline:
                return [f"The labels of {left:,} samples that the run has not seen yet are still unread. Ask again."]
        return []

    def sample_columns(self, origin: str, context: Context, rows: Ints | None = None) -> reads.Columns:
        columns = reads.as_table(self.read(lambda state: reads.sample_columns(state, origin, rows), context))
        return columns if rows is None else columns | {"id": rows}

    def _mark(self) -> object:
        history = self.run.metrics_log
        return history.last_point, history.last_event, history.lineage.name, self.closing.is_set()

    def _announce(self) -> None:
        """One thread looks for news, so that the streams' threads sleep while there is none."""
        seen, ended = self._mark(), False
        while not ended:
            ended = self.closing.wait(max(POLL_SECONDS, len(self._following) / _WAKES_A_SECOND))
            if seen != (seen := self._mark()):
                self._round += 1
                self._rouse()

    def _rouse(self) -> None:
        with self._news:
            self._news.notify_all()

    def polls(
        self, context: Context, *, follow: bool = True, seconds: float = 0, ticking: bool = False
    ) -> Iterator[None]:
        """Yields at once, up to ten times a second on news or if `ticking`, and a last time when the run has ended."""
        if not self._streams.acquire(blocking=False):  # each stream holds a thread, and commands need the rest
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"{MAX_STREAMS} streams are open already. Close one.")
        try:
            context.send_initial_metadata(())  # lets a client know that it will miss nothing from here on
            context.add_callback(self._rouse)
            self._following.add(context)
            seen = self._round
            yield
            ended = not follow
            while not ended and context.is_active():
                if ticking or seconds > POLL_SECONDS:
                    self.closing.wait(max(POLL_SECONDS, min(seconds, 10)))
                with self._news:
                    while not ticking and seen == self._round and context.is_active() and not self.closing.is_set():
                        self._news.wait()
                    seen = self._round
                ended = self.closing.is_set()
                yield
        finally:
            self._following.discard(context)
            self._streams.release()
