"""What both services share: waiting for the training thread, and the cap on open streams."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

import grpc

from wlab.arrays import Columns
from wlab.engine.api import Run, State, commands, reads
from wlab.errors import Refused
from wlab.server.callers import Callers
from wlab.surgery.layers import Ints

MAX_STREAMS = 64
POLL_SECONDS = 0.1
_WAKES_PER_SECOND = 40  # for all streams together, so that many streams slow training no more than a few do
_LABEL_SECONDS = 15.0  # spent reading labels for one request. The next request continues from there
_LABEL_SLICE = 0.05  # seconds spent reading labels between two steps

T = TypeVar("T")
Context = grpc.ServicerContext


class RunHandle:
    def __init__(self, run: Run, callers: Callers) -> None:
        self.run, self._callers = run, callers
        self.closing = threading.Event()
        self._open_streams: set[object] = set()
        self._changed = threading.Condition()
        self._version = 0  # goes up whenever the streams have something new to send
        self._is_watching = False
        self._stream_slots = threading.BoundedSemaphore(MAX_STREAMS)

    def submit(self, command: commands.Command, context: Context) -> Future[Any]:
        return self.run.submit(self._callers.signed(command, context))

    def ask(self, command: commands.Command, context: Context) -> Any:
        """Submit a command and wait for its outcome. It is dropped if the caller disconnects before its turn."""
        future = self.submit(command, context)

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
        """Like `read`, but refused during a trial or a recovery, when the model is not the run's real one."""

        def checked(state: State) -> T:
            if job := self.run.job:
                raise Refused(
                    f"The run is {job.phase}, so its model is in a temporary state. Ask again when that is done.",
                    code="busy",
                )
            return function(state)

        return self.read(checked, context, runs_model=True)

    def read_labels(self, origin: str, ids: Ints | None, context: Context) -> list[str]:
        """Read the labels of samples not yet seen, in slices, so that training goes on. Returns notes."""
        deadline = time.monotonic() + _LABEL_SECONDS
        while left := self.read(lambda state: state.split(origin).read_labels(ids, _LABEL_SLICE), context):
            if time.monotonic() > deadline:
                return [f"The labels of {left:,} samples that the run has not seen yet are still unread. Ask again."]
        return []

    def sample_columns(self, origin: str, context: Context, rows: Ints | None = None) -> Columns:
        columns = reads.as_table(self.read(lambda state: reads.sample_columns(state, origin, rows), context))
        return columns if rows is None else columns | {"id": rows}

    def _log_position(self) -> object:
        log = self.run.metrics_log
        return log.last_point, log.last_event, log.lineage.name, self.closing.is_set()

    def _add_stream(self, context: Context) -> None:
        with self._changed:
            self._open_streams.add(context)
            if not self._is_watching:
                seen = self._log_position()
                threading.Thread(target=self._watch_log, args=(seen,), name="wlab-streams", daemon=True).start()
                self._is_watching = True

    def _watch_log(self, seen: object) -> None:
        """Poll for new metrics and events on one thread, so that the streams' threads can sleep until there are any.

        It ends with the last stream, since each poll takes the GIL from the training thread.
        """
        ended = False
        while not ended:
            ended = self.closing.wait(max(POLL_SECONDS, len(self._open_streams) / _WAKES_PER_SECOND))
            with self._changed:
                if (latest := self._log_position()) != seen:
                    seen = latest
                    self._version += 1
                    self._changed.notify_all()
                ended = ended or not self._open_streams
                self._is_watching = not ended

    def _wake_streams(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def polls(
        self, context: Context, *, follow: bool = True, seconds: float = 0, periodic: bool = False
    ) -> Iterator[None]:
        """Pace a stream: yield at once, then whenever there is something new, and a last time when the run ends.

        It yields at most ten times a second. If `periodic`, it does so whether or not there is something new.
        """
        if not self._stream_slots.acquire(blocking=False):  # each stream holds a thread, and commands need the rest
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"{MAX_STREAMS} streams are open already. Close one.")
        try:
            context.send_initial_metadata(())  # lets a client know that it will miss nothing from here on
            context.add_callback(self._wake_streams)
            if follow:
                self._add_stream(context)
            seen = self._version
            yield
            ended = not follow
            while not ended and context.is_active():
                if periodic or seconds > POLL_SECONDS:
                    self.closing.wait(max(POLL_SECONDS, min(seconds, 10)))
                with self._changed:
                    while not periodic and seen == self._version and context.is_active() and not self.closing.is_set():
                        self._changed.wait()
                    seen = self._version
                ended = self.closing.is_set()
                yield
        finally:
            self._open_streams.discard(context)
            self._stream_slots.release()
