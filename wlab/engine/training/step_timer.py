"""Times the steps, and how long each waits for its batch."""

import time


class StepTimer:
    """Keeps decaying sums, which cover about the last second that was spent in steps."""

    def __init__(self) -> None:
        self._samples = self._seconds = self._began = self._ended = 0.0
        self._steps = self._waited = self._loaded = self.last = 0.0

    def loaded(self) -> None:
        self._loaded = time.perf_counter() - self._began

    def begin(self) -> None:
        self._began = time.perf_counter()

    def end(self, samples: int) -> None:
        self._ended = time.perf_counter()
        self.last = seconds = self._ended - self._began
        decay = 1 / (1 + seconds)
        self._samples = self._samples * decay + samples
        self._seconds = self._seconds * decay + seconds
        self._steps = self._steps * decay + 1
        self._waited = self._waited * decay + self._loaded

    def extend(self) -> None:
        """The last step has lasted until now, since other optimizers made their updates after the main one."""
        self._seconds += time.perf_counter() - self._ended

    @property
    def waiting(self) -> tuple[float, float]:
        """The seconds that a step waits for its batch, and their share of the step."""
        return (self._waited / self._steps, self._waited / self._seconds) if self._steps else (0.0, 0.0)

    @property
    def speed(self) -> float:
        """Samples per second."""
        return self._samples / self._seconds if self._seconds else 0.0
