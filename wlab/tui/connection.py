"""The dashboard's side of the connection: calls and streams on threads, their results on the app's own."""

import threading
import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from wlab import frames
from wlab.client.api import Client
from wlab.client.dashboard_reads import DashboardReads
from wlab.errors import NoServer, WlabError

T = TypeVar("T")
_RETRY_SECONDS = 0.5
_REST = 10  # a repeated read waits this many times as long as it took beyond _CHEAP_SECONDS, so large ones come rarely
_CHEAP_SECONDS = 0.05
_LONGEST_REST = 10.0


class _Job(NamedTuple):
    call: Callable[[], Any]
    done: Callable[[Any], object]
    failed: Callable[[WlabError], object]


class Connection:
    """`deliver` must run a function on the app's thread, and may be called from any."""

    def __init__(self, client: Client, deliver: Callable[[Callable[[], object]], object]) -> None:
        self.client, self.reads = client, DashboardReads(client)
        self.deliver = deliver
        self._closed = threading.Event()
        self._running: dict[str, _Job] = {}
        self._waiting: dict[str, _Job] = {}
        self._rested: dict[str, float] = {}
        self._edits: SimpleQueue[_Job | None] = SimpleQueue()
        _thread(self._send_edits)

    def busy(self, key: str | None = None) -> bool:
        """Whether this read, or with None any, is under way."""
        return bool(self._running) if key is None else key in self._running

    def close(self) -> None:
        self._closed.set()
        self._edits.put(None)
        self.client.close()

    def read(
        self,
        key: str,
        call: Callable[[], T],
        done: Callable[[T], object],
        failed: Callable[[WlabError], object],
        *,
        routine: bool = False,
    ) -> bool:
        """One read for each key is under way at a time, and a newer one replaces it. A `routine` one gives way instead.

        Returns whether the read will be made.
        """
        if routine and (key in self._running or time.monotonic() < self._rested.get(key, 0)):
            return False
        if key in self._running:
            self._waiting[key] = _Job(call, done, failed)
        else:
            self._start(key, _Job(call, done, failed))
        return True

    def _start(self, key: str, job: _Job) -> None:
        self._running[key], began = job, time.monotonic()

        def finish(handle: Callable[[], object]) -> None:
            now = time.monotonic()
            self._rested[key] = now + min(_LONGEST_REST, _REST * (now - began - _CHEAP_SECONDS))
            del self._running[key]
            self._start(key, self._waiting.pop(key)) if key in self._waiting else handle()

        def work() -> None:
            handle = self._attempt(job)
            self.deliver(lambda: finish(handle))

        _thread(work)

    def send(
        self,
        call: Callable[[], T],
        done: Callable[[T], object],
        failed: Callable[[WlabError], object],
        *,
        slow: bool = False,
    ) -> None:
        """Edits go in the order given. A `slow` one, such as many steps, lets later ones pass."""
        job = _Job(call, done, failed)
        _thread(lambda: self.deliver(self._attempt(job))) if slow else self._edits.put(job)

    def _send_edits(self) -> None:
        while job := self._edits.get():
            self.deliver(self._attempt(job))

    def follow(
        self,
        stream: Callable[[], Iterator[T]],
        receive: Callable[[T, bool], object],
        failed: Callable[[WlabError], object],
    ) -> None:
        """Keep a stream open for good. `receive` is told whether an item is the first since it was opened."""

        def pump() -> None:
            for i, item in enumerate(stream()):
                taken = threading.Event()
                self.deliver(lambda item=item, i=i, taken=taken: (receive(item, i == 0), taken.set()))  # type: ignore[misc]
                while not taken.wait(1) and not self._closed.is_set():  # so that a backlog waits on the server
                    pass

        def work() -> None:
            while not self._closed.is_set():
                self.deliver(self._attempt(_Job(pump, lambda _: None, failed)))
                self._closed.wait(_RETRY_SECONDS)

        _thread(work)

    def _attempt(self, job: _Job) -> Callable[[], object]:
        try:
            result = job.call()
        except WlabError as error:
            problem = error
        except Exception as error:  # on a thread it would vanish; this way it is shown like any refusal
            closed = self._closed.is_set()
            problem = (
                NoServer("The dashboard is closing.", code="server_gone")
                if closed
                else WlabError(frames.headline(error), code="internal_error")
            )
        else:
            return lambda: job.done(result)
        return lambda: job.failed(problem)


def _thread(work: Callable[[], object]) -> None:
    threading.Thread(target=work, name="wlab-tui", daemon=True).start()
