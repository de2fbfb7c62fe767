"""Spaces out the work that goes by the clock, so that it takes a set share of the training time.

Whatever an edit or a rule reads is sampled by step instead, so that it is the same when a run is repeated.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Budget:
    def __init__(self, share: float, shortest: float, longest: float) -> None:
        """The interval stays between these numbers of seconds, whatever the work costs."""
        self._share, self._shortest, self._longest = share, shortest, longest
        self._cost = 0.0  # a running mean, in seconds

    @property
    def interval(self) -> float:
        """The seconds until the work is to be done again."""
        return min(max(self._cost / self._share, self._shortest), self._longest)

    @contextmanager
    def spending(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._cost += (time.perf_counter() - began - self._cost) / 4
