"""The learning rate: the user's scheduler, and a multiplier that stands outside it.

Between updates the optimizer's groups hold the scheduler's own values, so a schedule that builds on its last value
never sees the multiplier.
"""

import copy
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from wlab.engine.codec import fill_opaque


class Schedule:
    def __init__(self, optimizer: Optimizer, scheduler: Any, interval: str) -> None:
        self._optimizer = optimizer
        self.scheduler = scheduler
        self.interval = "evaluation" if isinstance(scheduler, ReduceLROnPlateau) else interval
        group = optimizer.param_groups[0]
        self.peak = float(group.get("max_lr", group.get("initial_lr", group["lr"])))  # the rate that the file gives
        # The multiplier as a fraction, so that the rate in use is the very number that was asked for.
        self.ratio = (1.0, 1.0)
        self.ended = False  # the scheduler raised, as OneCycleLR does past its last step
        self.rising = scheduler is not None and self.scheduled < self.peak
        self._held: list[Any] | None = None

    @property
    def scheduled(self) -> float:
        """The first group's rate, before the multiplier."""
        return float(self._optimizer.param_groups[0]["lr"])

    @property
    def scale(self) -> float:
        return self.ratio[0] / self.ratio[1]

    @property
    def rate(self) -> float:
        return self.ratio[0] * (self.scheduled / self.ratio[1])

    def scale_groups(self) -> None:
        wanted, reference = self.ratio
        if wanted != reference:
            self._held = [group["lr"] for group in self._optimizer.param_groups]
            for group in self._optimizer.param_groups:
                group["lr"] = wanted * (group["lr"] / reference)

    def unscale_groups(self) -> None:
        held, self._held = self._held, None
        for group, rate in zip(self._optimizer.param_groups, held or ()):
            group["lr"] = rate

    def advance(self, interval: str, *measure: float) -> None:
        """Step the scheduler, if this is its interval."""
        if self.scheduler is not None and interval == self.interval and not self.ended:
            before, self.ended = self.scheduled, True
            self.scheduler.step(*measure)
            self.ended, self.rising = False, self.scheduled > before

    def plateau_measure(self, metrics: dict[str, float]) -> float:
        """The evaluation's loss; for a scheduler with mode="max", its accuracy or else the user's first metric."""
        better_high = [value for name, value in metrics.items() if name != "eval-loss"]
        if self.scheduler.mode == "min":
            return metrics["eval-loss"]
        return better_high[0] if better_high else -metrics["eval-loss"]

    def state(self) -> dict[str, Any]:
        scheduler = None if self.scheduler is None else self.scheduler.state_dict()
        return {
            "scheduler": scheduler,
            "ratio": self.ratio,
            "ended": self.ended,
            "rising": self.rising,
            "peak": self.peak,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.ratio, self.ended, self.rising = state["ratio"], state["ended"], state["rising"]
        self.peak = state["peak"]
        if self.scheduler is not None:
            self.scheduler.load_state_dict(copy.copy(fill_opaque(state["scheduler"], self.scheduler.state_dict())))
