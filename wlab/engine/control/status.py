"""What a run publishes about itself, for any thread to read."""

import time
from typing import NamedTuple

from wlab.engine.inspection.watchpoints import Hit
from wlab.engine.training.nan_guard import Fault
from wlab.engine.training.state import Settings
from wlab.surgery.layers import Mask


class Suspension(NamedTuple):
    """Where a step stands still."""

    step: int
    node: str | None  # the module that has just run; None ahead of the first, and before the update
    message: str
    hits: list[Hit]


class Status(NamedTuple):
    """Immutable, and cheap enough to make at every step."""

    state: str
    step: int
    epoch: int
    age: int
    settings: Settings
    lr: float
    lr_scale: float
    samples_per_second: float
    metrics: dict[str, float]
    denied: Mask
    branch: int
    layout_version: int
    fault: Fault | None
    relabelled: int
    suspension: Suspension | None

    @property
    def steps_left(self) -> int | None:
        return None if self.settings.limit is None else max(0, self.settings.limit - self.step)


class StepTimer:
    """Samples a second, over about the last second spent in steps."""

    def __init__(self) -> None:
        self._samples = self._seconds = self._began = 0.0
        self._steps = self._waited = self._loaded = self.last = 0.0

    def loaded(self) -> None:
        self._loaded = time.perf_counter() - self._began

    def begin(self) -> None:
        self._began = time.perf_counter()

    def end(self, samples: int) -> None:
        self.last = seconds = time.perf_counter() - self._began
        kept = 1 / (1 + seconds)
        self._samples, self._seconds = self._samples * kept + samples, self._seconds * kept + seconds
        self._steps, self._waited = self._steps * kept + 1, self._waited * kept + self._loaded

    @property
    def waiting(self) -> tuple[float, float]:
        """The seconds that a step waits for its batch, and their share of the step."""
        return (self._waited / self._steps, self._waited / self._seconds) if self._steps else (0.0, 0.0)

    @property
    def speed(self) -> float:
        return self._samples / self._seconds if self._seconds else 0.0


def summary(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
