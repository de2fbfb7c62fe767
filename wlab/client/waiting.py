"""`wlab wait`: blocks until something happens in a run."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from wlab.client.results import Event, Status, Waited
from wlab.errors import NoServer, Refused, UsageError, WlabError
from wlab.text import suggest

if TYPE_CHECKING:
    from wlab.client.api import Client

KINDS = ("fault", "rule", "finding", "hit", "pause", "eval", "checkpoint", "end")
_POLL_SECONDS = 0.5


def kinds_in(wanted: str | Iterable[str]) -> set[str]:
    words = (wanted if isinstance(wanted, str) else ",".join(map(str, wanted))).lower().replace(",", " ").split()
    if (unknown := next((word for word in words or [""] if word not in KINDS), None)) is not None:
        raise UsageError(f"Cannot wait for {unknown[:40]!r}. {suggest(unknown, KINDS)}", code="invalid_value")
    return set(words)


def wait(client: Client, kinds: set[str], timeout: float | None, after: int | None) -> Waited:
    if timeout is not None and not timeout >= 0:
        raise UsageError(f"The time-out must be 0 seconds or more, not {timeout:g}.", code="invalid_value")
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    if after is None:
        after = max((event.id for event in client.events(last=1)), default=0)
    now: Status | None = client.status()
    step = now.step if now else None
    received: SimpleQueue[Event | WlabError | None] = SimpleQueue()
    done = threading.Event()
    threading.Thread(target=_follow, args=(client, after, received, done), name="wlab-wait", daemon=True).start()
    try:
        while True:
            standing = now and _standing(client, now, kinds)
            try:
                item = received.get(
                    timeout=0.05 if standing else max(0, min(_POLL_SECONDS, deadline - time.monotonic()))
                )
            except Empty:
                if standing:
                    return standing
                if time.monotonic() >= deadline:
                    raise Refused(
                        f"Nothing of the kind has happened in {timeout:g} seconds.", code="timed_out"
                    ) from None
                now = None
                with suppress(NoServer):  # the stream says so too, after its last events
                    now = client.status()
                    step = now.step
                continue
            if not isinstance(item, Event):
                return _ended(item, kinds, step)
            step, now = item.step, None
            if item.kind in kinds:
                return Waited(item.kind, item.step, item.message, item.id)
    finally:
        done.set()


def _follow(client: Client, after: int, received: SimpleQueue[Event | WlabError | None], done: threading.Event) -> None:
    try:
        for event in client.events(after=after, follow=True):
            if done.is_set():
                return
            received.put(event)
    except WlabError as error:
        received.put(error)
    else:
        received.put(None)


def _standing(client: Client, now: Status, kinds: set[str]) -> Waited | None:
    """A run that stands still for one of these reasons would keep the caller waiting for ever."""
    if now.state == "stopped":
        return _ended(None, kinds, now.step) if "end" in kinds else None
    if now.fault and "fault" in kinds:
        return Waited("fault", now.step, now.fault.message, None)
    if now.paused_by_rule and "rule" in kinds:
        message = "".join(f" {firing.evidence} {firing.action}" for firing in client.firings(1))
        return Waited("rule", now.step, f"Rule {now.paused_by_rule} has paused the run.{message}", None)
    if now.suspension and now.suspension.hits and "hit" in kinds:
        return Waited("hit", now.step, now.suspension.message, None)
    if now.state in ("paused", "suspended", "fault") and "pause" in kinds:
        cause = now.fault or now.suspension
        return Waited("pause", now.step, cause.message if cause else "The run is paused.", None)
    return None


def _ended(error: WlabError | None, kinds: set[str], step: int | None) -> Waited:
    if error and not isinstance(error, NoServer):
        raise error
    message = f"The run is gone, and did not say that it had ended. {error}" if error else "The run has ended."
    if "end" not in kinds:
        raise NoServer(f"{message} Nothing of the kind had happened.", code="run_stopped")
    return Waited("end", step, message, None)
