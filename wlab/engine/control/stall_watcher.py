"""Notices that no step has ended for a while, as in a long evaluation, a sleep or a hang."""

import threading
from collections.abc import Callable

_TICK_SECONDS = 0.5


class StallWatcher:
    def __init__(self, step: Callable[[], int], catch_up: Callable[[], object]) -> None:
        """A thread calls `catch_up` at each tick that finds the same step as the tick before."""
        self._step, self._catch_up = step, catch_up
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def keep_watching(self) -> None:
        """On the training thread. It starts the thread, and raises the error that has ended it, if one has."""
        if error := self._error:
            self._error = None
            raise error
        if self._thread is None and not self._closed.is_set():
            self._thread = threading.Thread(target=self._watch, name="wlab-stalls", daemon=True)
            self._thread.start()

    def _watch(self) -> None:
        before = None
        while not self._closed.wait(_TICK_SECONDS):
            if (step := self._step()) == before:
                try:
                    self._catch_up()
                except Exception as error:  # `keep_watching` raises it where a run deals with its errors
                    self._error = error
                    return
            before = step

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join()
