"""Learning rate schedules, as functions of the number of updates made so far. Bad values raise ValueError."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise


def _require_numbers(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be a finite number, 0 or more, not {value}.")


@dataclass(frozen=True)
class ExponentialDecay:
    """Multiplies the learning rate by `decay_factor` every `decay_steps`, after an optional constant burn-in."""

    initial_learning_rate: float = 0.002
    decay_steps: int = 4_000_000
    decay_factor: float = 0.95
    staircase: bool = True
    burnin_learning_rate: float = 0.0  # 0 means initial_learning_rate
    burnin_steps: int = 0
    min_learning_rate: float = 0.0

    def __post_init__(self) -> None:
        _require_numbers(**vars(self))
        if not self.decay_steps:
            raise ValueError("decay_steps must be above 0.")

    def __call__(self, step: int) -> float:
        if step < self.burnin_steps:
            return max(self.burnin_learning_rate or self.initial_learning_rate, self.min_learning_rate)
        periods = (step - self.burnin_steps) / self.decay_steps
        try:
            factor = math.pow(self.decay_factor, math.floor(periods) if self.staircase else periods)
        except OverflowError:  # a factor above 1, as in a learning rate range test
            factor = math.inf
        return max(self.initial_learning_rate * factor, self.min_learning_rate)

    @property
    def peak(self) -> float:
        return max(self(0), self(self.burnin_steps))

    def __str__(self) -> str:
        text = f"{self.initial_learning_rate:g}, times {self.decay_factor:g} every {self.decay_steps:,} steps"
        if self.burnin_steps:
            text = f"{self(0):g} for {self.burnin_steps:,} steps, then {text}"
        if self.min_learning_rate:
            text += f", down to {self.min_learning_rate:g}"
        return text


@dataclass(frozen=True)
class ManualSteps:
    """A piecewise constant learning rate. `schedule` has pairs of a step and the learning rate from that step on.

    With `warmup`, the learning rate changes linearly from its initial value to that of the first pair.
    """

    initial_learning_rate: float
    schedule: Sequence[tuple[int, float]]
    warmup: bool = False

    def __post_init__(self) -> None:
        _require_numbers(initial_learning_rate=self.initial_learning_rate)
        if not self.schedule:
            raise ValueError("A manual schedule needs at least one step. Use a constant learning rate instead.")
        for step, rate in self.schedule:
            _require_numbers(step=step, learning_rate=rate)
        for (earlier, _), (later, _) in pairwise(self.schedule):
            if later <= earlier:
                raise ValueError(f"The steps of a manual schedule must increase, but {later} follows {earlier}.")

    def __call__(self, step: int) -> float:
        initial = self.initial_learning_rate
        first, target = self.schedule[0]
        if step < first:
            return initial + (target - initial) * step / first if self.warmup else initial
        return next(rate for start, rate in reversed(self.schedule) if start <= step)

    @property
    def peak(self) -> float:
        return max(self(0), *(rate for _, rate in self.schedule))

    def __str__(self) -> str:
        later = ", ".join(f"{rate:g} at step {step:,}" for step, rate in self.schedule[:6])
        more = ", ..." if len(self.schedule) > 6 else ""
        return f"{self.initial_learning_rate:g}, {'in a line to' if self.warmup else 'then'} {later}{more}"


@dataclass(frozen=True)
class CosineDecay:
    """A linear warmup to the base learning rate, an optional hold, then cosine decay to 0 at `total_steps`."""

    learning_rate_base: float = 0.002
    total_steps: int = 4_000_000
    warmup_learning_rate: float = 0.0002
    warmup_steps: int = 10_000
    hold_base_rate_steps: int = 0

    def __post_init__(self) -> None:
        _require_numbers(**vars(self))
        if self.total_steps < self.warmup_steps:
            raise ValueError(f"total_steps ({self.total_steps}) must be at least warmup_steps ({self.warmup_steps}).")
        if self.warmup_steps and self.learning_rate_base < self.warmup_learning_rate:
            raise ValueError(
                f"learning_rate_base ({self.learning_rate_base:g}) must be at least warmup_learning_rate "
                f"({self.warmup_learning_rate:g})."
            )

    def __call__(self, step: int) -> float:
        base, low = self.learning_rate_base, self.warmup_learning_rate
        decay_start = self.warmup_steps + self.hold_base_rate_steps
        if step > self.total_steps:
            return 0.0
        if step < self.warmup_steps:
            return low + (base - low) * step / self.warmup_steps
        if step <= decay_start:
            return base
        return base / 2 * (1 + math.cos(math.pi * (step - decay_start) / (self.total_steps - decay_start)))

    @property
    def peak(self) -> float:
        return self.learning_rate_base

    def __str__(self) -> str:
        text = f"{self.learning_rate_base:g}"
        if self.warmup_steps:
            text = f"{self.warmup_learning_rate:g}, in {self.warmup_steps:,} steps up to {text}"
        if self.hold_base_rate_steps:
            text += f", held for {self.hold_base_rate_steps:,} steps"
        return f"{text}, then a cosine down to 0 at step {self.total_steps:,}"


Curve = ExponentialDecay | ManualSteps | CosineDecay
CURVES: dict[str, type[Curve]] = {
    "exponential_decay_learning_rate": ExponentialDecay,
    "manual_step_learning_rate": ManualSteps,
    "cosine_decay_learning_rate": CosineDecay,
}
