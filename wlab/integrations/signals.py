"""Lets a step finish and the run be saved before a signal reaches the script.

wlab's handler is the real one, but the script sets and gets its own as if wlab were not there. That matters, since
Lightning installs its handler for Slurm only if it finds none.
"""

import _signal  # type: ignore[import-not-found]
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, Literal, Protocol

# How long a signal waits for a step to end, and for an update. Slurm's SIGKILL comes 30 seconds after its SIGTERM.
STEP_SECONDS, UPDATE_SECONDS = 10, 25
_RETRY_SECONDS = 0.1
_SAVING = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
_set_handler, _get_handler = _signal.signal, _signal.getsignal

# "busy" is wlab's own work. "waiting" is a pause, in which wlab's code is on the stack. "unsaved" is any
# point of a sharded run until the next boundary has made a checkpoint, which needs all ranks. It is also any
# point of a loop over `run.batches` but its boundary.
Activity = Literal["between steps", "in a step", "updating", "busy", "waiting", "unsaved"]


class Loop(Protocol):
    def activity(self) -> Activity: ...
    def save(self, number: int, *, script_goes_on: bool) -> None: ...
    def after_each_patch(self, function: Callable[[], None] | None) -> None: ...


class _Unwinding(BaseException):
    """Takes an exception of the script's handler past wlab's own code, which would take it for an error of its own."""


class Signals:
    _active: "Signals | None" = None

    def __init__(self, loop: Loop) -> None:
        """Call this on the main thread."""
        self._loop = loop
        self._handlers: dict[int, Any] = {}  # the script's
        self._pending: dict[int, float] = {}  # when each arrived
        self._resent: set[int] = set()
        self._child_handler: Any = None
        self._raised: Exception | None = None
        self._delivering = False
        Signals._active = self
        for number in (*_SAVING, signal.SIGINT):
            if (handler := _get_handler(number)) is not None:  # None is a handler that C code has installed
                self._handlers[number] = None
                self._set(number, handler)
        _signal.signal, _signal.getsignal = self._set, self._get

    def close(self) -> None:
        """A signal that is still waiting is sent again, now to the script itself."""
        if Signals._active is not self:
            return
        Signals._active = None
        _signal.signal, _signal.getsignal = _set_handler, _get_handler
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._handlers.items():
                _set_handler(number, handler)
            self._restore_child_handler()
            while self._pending:
                number, _ = self._pending.popitem()
                self._call_handler(number, sys._getframe())

    @classmethod
    def _forked(cls) -> None:
        if active := cls._active:
            active._pending.clear()
            active.close()

    def _get(self, number: int) -> Any:
        return self._handlers[number] if number in self._handlers else _get_handler(number)

    def _set(self, number: int, handler: Any) -> Any:
        if number not in self._handlers or Signals._active is not self:
            return _set_handler(number, handler)
        is_handled = callable(handler) or (handler == signal.SIG_DFL and number in _SAVING)
        _set_handler(number, self._receive if is_handled else handler)
        old, self._handlers[number] = self._handlers[number], handler
        return old

    def _receive(self, number: int, frame: FrameType | None) -> None:
        resent = number in self._resent
        self._resent.discard(number)
        if Signals._active is not self or (number == signal.SIGINT and number in self._pending and not resent):
            self._pending.pop(number, None)  # a second Ctrl-C gets out of an update that hangs
            self._call_handler(number, frame)
            return
        if not resent:
            self._pending.setdefault(number, time.monotonic())
        self._deliver(frame)
        if number in self._pending:
            self._wait(number)

    def _wait(self, number: int) -> None:
        self._loop.after_each_patch(self._after_patch)
        # The DataLoader's workers may die of the same signal, and torch would then raise in the middle of the update.
        if callable(_get_handler(signal.SIGCHLD)):
            self._child_handler = _set_handler(signal.SIGCHLD, _signal.SIG_DFL)

        def resend() -> None:
            if number in self._pending:
                self._resent.add(number)
                signal.pthread_kill(threading.main_thread().ident or 0, number)

        timer = threading.Timer(_RETRY_SECONDS, resend)
        timer.daemon = True
        timer.start()

    def _restore_child_handler(self) -> None:
        handler, self._child_handler = self._child_handler, None
        if handler is not None:
            _set_handler(signal.SIGCHLD, handler)

    def _after_patch(self) -> None:
        error, self._raised = self._raised, None
        if error:
            raise error from None
        self._deliver(sys._getframe())
        if not self._pending:
            self._loop.after_each_patch(None)

    def _deliver(self, frame: FrameType | None) -> None:
        for number, arrived in list(self._pending.items()):
            activity = self._loop.activity()
            step_seconds = 0 if number == signal.SIGINT else STEP_SECONDS
            patience = {
                "in a step": step_seconds,
                "unsaved": STEP_SECONDS,
                "updating": UPDATE_SECONDS,
                "busy": math.inf,
            }
            if self._delivering or time.monotonic() - arrived < patience.get(activity, 0):
                continue
            self._delivering = True
            try:
                # After a Ctrl-C, the run is saved when the script ends.
                if number in _SAVING and activity != "updating":
                    self._loop.save(number, script_goes_on=callable(self._handlers[number]))
            finally:
                self._delivering = False
                self._pending.pop(number, None)
                self._restore_child_handler()
            try:
                self._call_handler(number, frame)
            except Exception as error:  # the script's own
                if activity != "waiting":
                    raise
                self._raised = error
                self._loop.after_each_patch(self._after_patch)
                raise _Unwinding from None

    def _call_handler(self, number: int, frame: FrameType | None) -> None:
        if callable(handler := self._handlers[number]):
            handler(number, frame)
        elif handler == signal.SIG_DFL:
            raise SystemExit(128 + number)


os.register_at_fork(after_in_child=Signals._forked)
