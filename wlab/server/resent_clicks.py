"""Recognises the checkpoint click that the web client sends again each time it redraws its plots."""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

PERIOD_SECONDS = 30.0
_TOLERANCE = 1 / 15  # of the period, so two seconds
_MAX_CONNECTIONS = 256
_MAX_REQUESTS = 4096  # remembered for one connection. Hovering sends several a second


@dataclass
class _Connection:
    requests: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=_MAX_REQUESTS))  # id and time
    last_resend: float | None = None  # this tells when the client's timer ticks


class ResentClicks:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._connections: OrderedDict[str, _Connection] = OrderedDict()
        self._lock = threading.Lock()

    def is_resend(self, peer: str, checkpoint: int) -> bool:
        """Record a request to load a checkpoint, and say whether it is the timer's repeat of an earlier one."""
        with self._lock:
            now = self._clock()
            connection = self._connections.setdefault(peer, _Connection())
            self._connections.move_to_end(peer)
            if len(self._connections) > _MAX_CONNECTIONS:
                self._connections.popitem(last=False)
            earlier = [when for number, when in connection.requests if number == checkpoint]
            connection.requests.append((checkpoint, now))
            resend = any(_is_periods(now - when, 1) for when in earlier)
            if earlier and connection.last_resend is not None:
                # The timer keeps its rhythm after a new click, and a browser may slow a hidden tab to once a minute.
                resend = resend or any(_is_periods(now - connection.last_resend, periods) for periods in (1, 2))
            if resend:
                connection.last_resend = now
            return resend


def _is_periods(seconds: float, periods: int) -> bool:
    return abs(seconds / PERIOD_SECONDS - periods) <= _TOLERANCE
