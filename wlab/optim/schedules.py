"""Learning rates as functions of the number of updates already made. Bad values raise ValueError."""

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
    """The rate is multiplied by `decay_factor` every `decay_steps`, after a burn-in at a rate of its own."""

    initial_learning_rate: float = 0.002
    decay_steps: int = 4_000_000
    decay_factor: float = 0.95
    staircase: bool = True
    burnin_learning_rate: float = 0.0  # 0 means the initial rate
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
        except OverflowError:  # a factor above 1, as in a search for the best rate
            factor = math.inf
        return max(self.initial_learning_rate * factor, self.min_learning_rate)

    @property
    def peak(self) -> float:
        return max(self(0), self(self.burnin_steps))

    def __str__(self) -> str:
        burnin = f"{self(0):g} for {self.burnin_steps:,} steps, then " * bool(self.burnin_steps)
        floor = f", down to {self.min_learning_rate:g}" * bool(self.min_learning_rate)
        decay = f"times {self.decay_factor:g} every {self.decay_steps:,} steps"
        return f"{burnin}{self.initial_learning_rate:g}, {decay}{floor}"


@dataclass(frozen=True)
class ManualSteps:
    """`schedule` has pairs of a step and the rate from then on. `warmup` draws a line up to the first."""

    initial_learning_rate: float
    schedule: Sequence[tuple[int, float]]
    warmup: bool = False

    def __post_init__(self) -> None:
        _require_numbers(initial_learning_rate=self.initial_learning_rate)
        if not self.schedule:
            raise ValueError("A manual schedule needs at least one step. For one rate, use a constant.")
        for step, rate in self.schedule:
            _require_numbers(step=step, learning_rate=rate)
        for (earlier, _), (later, _) in pairwise(self.schedule):
            if later <= earlier:
                raise ValueError(f"The steps of a manual schedule must rise, but {later} follows {earlier}.")

    def __call__(self, step: int) -> float:
        initial, (first, target) = self.initial_learning_rate, self.schedule[0]
        if step < first:
            return initial + (target - initial) * step / first if self.warmup else initial
        return next(rate for start, rate in reversed(self.schedule) if start <= step)

    @property
    def peak(self) -> float:
        return max(self(0), *(rate for _, rate in self.schedule))

    def __str__(self) -> str:
        later = ", ".join(f"{rate:g} at step {step:,}" for step, rate in self.schedule[:6])
        more = ", ..." * (len(self.schedule) > 6)
        return f"{self.initial_learning_rate:g}, {'in a line to' if self.warmup else 'then'} {later}{more}"


@dataclass(frozen=True)
class CosineDecay:
    """A line up to the base rate, a hold, and half a cosine down to 0 at `total_steps`."""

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
        base, low, held = (
            self.learning_rate_base,
            self.warmup_learning_rate,
            self.warmup_steps + self.hold_base_rate_steps,
        )
        if step > self.total_steps:
            return 0.0
        if step < self.warmup_steps:
            return low + (base - low) * step / self.warmup_steps
        if step <= held:
            return base
        return base / 2 * (1 + math.cos(math.pi * (step - held) / (self.total_steps - held)))

    @property
    def peak(self) -> float:
        return self.learning_rate_base

    def __str__(self) -> str:
        warmup = f"{self.warmup_learning_rate:g}, in {self.warmup_steps:,} steps up to " * bool(self.warmup_steps)
        hold = f", held for {self.hold_base_rate_steps:,} steps" * bool(self.hold_base_rate_steps)
        return f"{warmup}{self.learning_rate_base:g}{hold}, then a cosine down to 0 at step {self.total_steps:,}"


Curve = ExponentialDecay | ManualSteps | CosineDecay
CURVES: dict[str, type[Curve]] = {
    "exponential_decay_learning_rate": ExponentialDecay,
    "manual_step_learning_rate": ManualSteps,
    "cosine_decay_learning_rate": CosineDecay,
}
