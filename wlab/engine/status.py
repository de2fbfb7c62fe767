"""What a run publishes about itself, for any thread to read."""

import time
from typing import NamedTuple

from wlab.engine.guard import Fault
from wlab.engine.state import Settings
from wlab.surgery.layers import Mask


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

    @property
    def steps_left(self) -> int | None:
        return None if self.settings.limit is None else max(0, self.settings.limit - self.step)


class Speedometer:
    """Samples a second, over about the last second spent in steps."""

    def __init__(self) -> None:
        self._samples = self._seconds = self._began = 0.0

    def begin(self) -> None:
        self._began = time.perf_counter()

    def end(self, samples: int) -> None:
        seconds = time.perf_counter() - self._began
        kept = 1 / (1 + seconds)
        self._samples, self._seconds = self._samples * kept + samples, self._seconds * kept + seconds

    @property
    def speed(self) -> float:
        return self._samples / self._seconds if self._seconds else 0.0


def summary(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
