"""The learning rate: the user's scheduler or a recipe's curves, and a multiplier that stands outside it.

Between updates the optimizer's groups hold the scheduler's own values, so a schedule that builds on its last value
never sees the multiplier.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from wlab.recipe.optimizer_choice import schedule_of
from wlab.storage.codec import fill_opaque
from wlab.surgery.transaction import Transaction


class Schedule:
    def __init__(
        self, optimizer: Callable[[], Optimizer], scheduler: Any, interval: str, *, external: bool = False
    ) -> None:
        """`optimizer` gives the one in use, which an edit may replace. With `external`, an own loop steps it."""
        self._get_optimizer, self._own, self._external = optimizer, optimizer(), external
        self.scheduler = scheduler
        self.interval = "evaluation" if isinstance(scheduler, ReduceLROnPlateau) else interval
        self.peak = self._peak()  # the rate that the file gives
        # The multiplier as a fraction, so that the rate in use is the very number that was asked for.
        self.ratio = (1.0, 1.0)
        self.ended = False  # the scheduler raised, as OneCycleLR does past its last step
        self.rising = scheduler is not None and self.scheduled < self.peak
        self._held: list[Any] | None = None

    @property
    def optimizer(self) -> Optimizer:
        return self._get_optimizer()

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @property
    def lead(self) -> dict[str, Any]:
        """The group whose rate is the run's: the first that trains anything."""
        groups = self.optimizer.param_groups
        return next((group for group in groups if group["params"]), groups[0])

    def _peak(self) -> float:
        curve, group = schedule_of(self.lead), self.lead
        return curve.peak if curve else float(group.get("max_lr", group.get("initial_lr", group["lr"])))

    @property
    def scheduled(self) -> float:
        """The lead group's rate, before the multiplier."""
        return float(self.lead["lr"])

    @property
    def own_trains(self) -> bool:
        """Whether the model file's optimizer has any parameters left. Its scheduler waits while it has none."""
        return any(group["params"] for group in self._own.param_groups)

    @property
    def constant(self) -> bool:
        return not self._external and schedule_of(self.lead) is None and (self.scheduler is None or not self.own_trains)

    def effective(self, group: dict[str, Any]) -> float:
        return self.ratio[0] * (float(group["lr"]) / self.ratio[1])

    def regroup(self, tx: Transaction, step: int, *, whole: bool) -> None:
        """After a change of optimizer. A new one for the `whole` model starts without a multiplier."""
        curve = schedule_of(self.lead)
        tx.set_attribute(self, "peak", self._peak())
        tx.set_attribute(self, "ratio", (1.0, 1.0) if whole else self.ratio)
        tx.set_attribute(self, "rising", curve(step + 1) > curve(step) if curve else self.rising and not self.constant)

    def follow(self, step: int) -> None:
        """Set the groups that have a curve to their rate after this many updates."""
        if self.optimizer is not self._own:
            for group in self.optimizer.param_groups:
                if curve := schedule_of(group):
                    group["lr"] = curve(step)
                    self.rising = curve(step + 1) > group["lr"] if group is self.lead else self.rising

    @property
    def scale(self) -> float:
        return self.ratio[0] / self.ratio[1]

    @property
    def rate(self) -> float:
        return self.effective(self.lead)

    def scale_groups(self) -> None:
        wanted, reference = self.ratio
        if wanted != reference:
            self._held = [group["lr"] for group in self.optimizer.param_groups]
            for group in self.optimizer.param_groups:
                group["lr"] = wanted * (group["lr"] / reference)

    def unscale_groups(self) -> None:
        held, self._held = self._held, None
        for group, rate in zip(self.optimizer.param_groups, held or ()):
            group["lr"] = rate

    def advance(self, interval: str, *measure: float) -> None:
        """Step the scheduler, if this is its interval."""
        if self.scheduler is not None and interval == self.interval and not self.ended and self.own_trains:
            before, self.ended = self.scheduled, True
            self.scheduler.step(*measure)
            self.ended, self.rising = False, self.scheduled > before

    def plateau_measure(self, metrics: dict[str, float]) -> float:
        """The evaluation's loss; for a scheduler with mode="max", its accuracy or else the user's first metric."""
        better_high = [value for name, value in metrics.items() if name != "eval-loss"]
        if self.scheduler.mode == "min":
            return metrics["eval-loss"]
        return better_high[0] if better_high else -metrics["eval-loss"]

    def state_dict(self) -> dict[str, Any]:
        scheduler = None if self.scheduler is None else self.scheduler.state_dict()
        return {
            "scheduler": scheduler,
            "ratio": self.ratio,
            "ended": self.ended,
            "rising": self.rising,
            "peak": self.peak,
        }

    def load_state_dict(self, state: dict[str, Any], tx: Transaction) -> None:
        tx.preserve_attributes(self)
        self.ratio, self.ended, self.rising = state["ratio"], state["ended"], state["rising"]
        self.peak = state["peak"]
        if self.scheduler is not None:
            live = self.scheduler.state_dict()
            tx.on_rollback(partial(self.scheduler.load_state_dict, copy.copy(live)))
            self.scheduler.load_state_dict(copy.copy(fill_opaque(state["scheduler"], live)))
