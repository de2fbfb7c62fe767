"""Times the steps, and how long each waits for its batch."""

import time
from dataclasses import dataclass

_STALL_SECONDS, _STALL_STEPS = 2.0, 5  # a stall is longer than both


@dataclass
class Cycles:
    """Sums over those that were not interrupted."""

    steps: int = 0
    seconds: float = 0.0
    waited: float | None = None  # for batches. None without a loader
    samples: int = 0


class StepTimer:
    """Keeps decaying sums, which cover about the last second that was spent in steps."""

    def __init__(self) -> None:
        self._samples = self._seconds = self._began = self._ended = 0.0
        self._steps = self._waited = self._loading = self.last = 0.0
        self._loaded: float | None = None  # the time that this step has waited for batches. None without a loader
        # A cycle lasts from one boundary to the next, so it includes what a script does after its update.
        self._cycle_began: float | None = None
        self._cycle_samples, self._cycles = 0, Cycles()

    def loading(self) -> None:
        self._loading = time.perf_counter()

    def loaded(self) -> None:
        self._loaded = (self._loaded or 0.0) + time.perf_counter() - max(self._loading, self._began)

    def begin(self) -> None:
        self._began = time.perf_counter()

    def begin_cycle(self) -> None:
        self._began = self._cycle_began = time.perf_counter()
        self._loaded, self._cycle_samples = self._loaded and 0.0, 0

    def interrupt_cycle(self) -> None:
        """Something other than training takes a part of it, such as the script's evaluation."""
        self._cycle_began = None

    def end_cycle(self) -> bool:
        """Returns whether it has made an update."""
        began, samples, self._cycle_samples = self._cycle_began, self._cycle_samples, 0
        if samples and began is not None:
            cycles = self._cycles
            cycles.steps += 1
            cycles.samples += samples
            cycles.seconds += time.perf_counter() - began
            if self._loaded is not None:
                cycles.waited = (cycles.waited or 0.0) + self._loaded
        return samples > 0

    def take_cycles(self) -> Cycles:
        cycles, self._cycles = self._cycles, Cycles()
        return cycles

    def end(self, samples: int) -> None:
        self._ended = time.perf_counter()
        self.last = seconds = self._ended - self._began
        decay = 1 / (1 + seconds)
        self._samples = self._samples * decay + samples
        self._seconds = self._seconds * decay + seconds
        self._steps = self._steps * decay + 1
        self._waited = self._waited * decay + (self._loaded or 0.0)
        self._cycle_samples += samples

    def extend(self) -> None:
        """The last step has lasted until now, since other optimizers made their updates after the main one."""
        self._seconds += time.perf_counter() - self._ended

    @property
    def waiting(self) -> tuple[float, float]:
        """The seconds that a step waits for its batch, and their share of the step."""
        return (self._waited / self._steps, self._waited / self._seconds) if self._steps else (0.0, 0.0)

    @property
    def is_stalled(self) -> bool:
        """The next step is so overdue that `speed` no longer holds. For any thread."""
        return time.perf_counter() - max(self._began, self._ended) > max(_STALL_SECONDS, _STALL_STEPS * self.last)

    @property
    def speed(self) -> float:
        """Samples per second."""
        return self._samples / self._seconds if self._seconds else 0.0
