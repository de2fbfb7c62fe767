"""The queue by which other threads reach the training thread."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any

from wlab.engine.control.commands import Command
from wlab.errors import NoServer, WlabError

QueuedCommand = tuple[Command, Future[Any]]


def closed_error() -> NoServer:
    return NoServer("The run has stopped, and the request was not carried out.", code="run_stopped")


class CommandQueue:
    def __init__(self) -> None:
        self._queue: SimpleQueue[QueuedCommand | None] = SimpleQueue()
        self.is_empty = self._queue.empty
        self._lock = threading.Lock()
        self._closed = False
        self.waiting = False  # the training thread has nothing to do
        self._answers: list[tuple[Future[Any], Any]] = []

    def post(self, command: Command) -> Future[Any]:
        """Queue a command. Its future can be cancelled until the training thread starts on it."""
        future: Future[Any] = Future()
        with self._lock:
            if self._closed:
                raise closed_error()
            self._queue.put((command, future))
        return future

    def wake(self) -> None:
        """End a wait in `take`. This is safe in a signal handler."""
        self._queue.put(None)

    def take(self, *, wait: bool) -> Iterator[QueuedCommand]:
        """Yield only the commands that are queued now, so that a busy client cannot keep the run from training."""
        available = self._queue.qsize()
        if wait and not available:
            available = 1
        for _ in range(available):
            self.waiting = wait
            try:
                queued = self._queue.get(timeout=0.25)  # a signal that another thread took is handled on waking
            except Empty:
                return
            finally:
                self.waiting = False
            if queued is not None:
                yield queued

    def answer(self, future: Future[Any], outcome: Any) -> None:
        """Hold a result, or a WlabError, until `send_answers`."""
        self._answers.append((future, outcome))

    def send_answers(self) -> None:
        while self._answers:
            future, outcome = self._answers.pop(0)
            if future.running() or future.set_running_or_notify_cancel():
                if isinstance(outcome, WlabError):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)

    def close(self) -> list[QueuedCommand]:
        with self._lock:
            self._closed = True
        return list(self.take(wait=False))
