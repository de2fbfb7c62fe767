"""The learning rate: the user's scheduler or a recipe's schedule, times the run's lr-scale. Or a value that is held.

Both are applied only for the duration of an optimizer update. Between updates the parameter groups hold the
scheduler's own values, so a scheduler that builds on its last value never sees it.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import ReduceLROnPlateau

from wlab.recipe.optimizer_choice import schedule_of
from wlab.storage.codec import fill_opaque
from wlab.surgery.rollback.transaction import Transaction

_DECAYS = (
    lr_scheduler.StepLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.PolynomialLR,
    ReduceLROnPlateau,
)
_FAR_ABOVE = 10  # times the learning rate that was set


def base_lr(group: dict[str, Any]) -> float:
    """The learning rate that a group's schedule was built on."""
    if curve := schedule_of(group):
        return curve.peak
    return float(group.get("max_lr", group.get("initial_lr", group["lr"])))


class Schedule:
    def __init__(
        self, optimizer: Callable[[], Optimizer], scheduler: Any, interval: str, *, external: bool = False
    ) -> None:
        """`optimizer` returns the current one, which an edit may replace. With `external`, the user's loop sets lr."""
        self._get_optimizer, self._own, self._external = optimizer, optimizer(), external
        self.scheduler = scheduler
        self.interval = "evaluation" if isinstance(scheduler, ReduceLROnPlateau) else interval
        self.peak = base_lr(self.lead)  # the learning rate that the model file gives
        # lr-scale as a numerator and a denominator, so that the learning rate is exactly the number that was asked for.
        self.ratio = (1.0, 1.0)
        self.held: list[float] | None = None  # each group's learning rate, whatever the schedule says
        self.is_saved = not external  # a load takes the schedule back too
        self.ended = False  # the scheduler raised, as OneCycleLR does past its last step
        self.rising = scheduler is not None and self.scheduled < self.peak
        self._unscaled: list[Any] | None = None  # the groups' learning rates, during an update
        self._seen: tuple[float, float] | None = None  # in a user's own loop, the lowest and the highest scheduled one
        self._updates_seen = 0
        self._warned_of: tuple[float, float] | None = None  # a ratio

    @property
    def optimizer(self) -> Optimizer:
        return self._get_optimizer()

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @property
    def lead(self) -> dict[str, Any]:
        """The first parameter group that trains anything. Its learning rate is reported as the run's."""
        groups = self._get_optimizer().param_groups
        for group in groups:
            if group["params"]:
                return group
        return groups[0]

    @property
    def highest(self) -> float:
        """How far the schedule may yet rise, as far as can be told."""
        scheduler, lead = self.scheduler, self.lead
        if self.constant or (type(scheduler) in _DECAYS and getattr(scheduler, "gamma", 1) <= 1):
            return self.scheduled
        known = [self.scheduled, base_lr(lead), *getattr(scheduler, "max_lrs", [])[:1], *(self._seen or ())]
        stands_still = self._updates_seen > 1 and self._seen == (self.scheduled, self.scheduled)
        if self._external and "initial_lr" not in lead and not stands_still:  # a schedule that is written by hand
            known.append(self.optimizer.defaults.get("lr") or 0)
        return max(map(float, known))

    @property
    def scheduled(self) -> float:
        """The lead group's learning rate, before lr-scale."""
        return float(self.lead["lr"])

    @property
    def own_trains(self) -> bool:
        """Whether the model file's optimizer has any parameters left. Its scheduler waits while it has none."""
        return any(group["params"] for group in self._own.param_groups)

    @property
    def constant(self) -> bool:
        return not self._external and schedule_of(self.lead) is None and (self.scheduler is None or not self.own_trains)

    def effective(self, group: dict[str, Any]) -> float:
        if self.held:
            for other, lr in zip(self.groups, self.held):
                if other is group:
                    return lr
        return self.ratio[0] * (float(group["lr"]) / self.ratio[1])

    def regroup(self, tx: Transaction, step: int, *, whole: bool) -> None:
        """Call this after a change of optimizer. A new optimizer for the `whole` model resets lr-scale to 1."""
        tx.set_attribute(self, "held", None)
        curve = schedule_of(self.lead)
        tx.set_attribute(self, "peak", base_lr(self.lead))
        tx.set_attribute(self, "ratio", (1.0, 1.0) if whole else self.ratio)
        tx.set_attribute(self, "rising", curve(step + 1) > curve(step) if curve else self.rising and not self.constant)

    def follow(self, step: int) -> None:
        """Set the learning rate of each group that has a recipe's schedule to its value at this step."""
        if not self._external and self._get_optimizer() is not self._own:
            for group in self.optimizer.param_groups:
                if curve := schedule_of(group):
                    group["lr"] = curve(step)
                    if group is self.lead:
                        self.rising = curve(step + 1) > group["lr"]

    @property
    def scale(self) -> float:
        """It is 1 while the learning rate is held."""
        return self.ratio[0] / self.ratio[1]

    @property
    def rate(self) -> float:
        return self.effective(self.lead)

    def scale_groups(self) -> None:
        wanted, reference = self.ratio
        if self._external and type(now := self.lead["lr"]) is float:
            low, high = self._seen or (now, now)
            self._seen, self._updates_seen = (min(low, now), max(high, now)), self._updates_seen + 1
        if self.held:
            self._unscaled = [group["lr"] for group in self.optimizer.param_groups]
            for group, lr in zip(self.optimizer.param_groups, self.held):
                group["lr"] = 0 * group["lr"] + lr  # a tensor stays a tensor
        elif wanted != reference:
            self._unscaled = [group["lr"] for group in self.optimizer.param_groups]
            for group in self.optimizer.param_groups:
                group["lr"] = wanted * (group["lr"] / reference)

    def warning(self) -> str | None:
        """Says, once, that the schedule has taken the learning rate far above the one that `set lr` asked for."""
        wanted, reference = self.ratio
        if wanted <= reference or reference == 1 or self._warned_of == self.ratio:
            return None
        if self.scheduled <= _FAR_ABOVE * reference:
            return None
        self._warned_of = self.ratio
        return (
            f"The learning rate was set to {wanted:.3g}, and the schedule has since taken it to {self.rate:.3g}. "
            f"`wlab set lr={wanted:g} --hold` fixes it at that value."
        )

    def unscale_groups(self) -> None:
        if self._unscaled:
            for group, lr in zip(self.optimizer.param_groups, self._unscaled):
                group["lr"] = lr
            self._unscaled = None

    def advance(self, interval: str, *measure: float) -> None:
        """Step the scheduler, if this is its interval."""
        if self.scheduler is not None and interval == self.interval and not self.ended and self.own_trains:
            before = self.scheduled
            self.ended = True  # and stays so if the scheduler raises
            self.scheduler.step(*measure)
            self.ended = False
            self.rising = self.scheduled > before

    def skip_epochs(self, tx: Transaction, epochs: int) -> None:
        """A scheduler that counts epochs counts those too whose last batch was left out."""
        if epochs and self.scheduler is not None:
            self.load_state_dict(self.state_dict(), tx)  # so that a rollback takes the scheduler back
            for group in self.groups:
                tx.set_item(group, "lr", group["lr"])
            for _ in range(epochs):
                self.advance("epoch")

    def plateau_measure(self, metrics: dict[str, float]) -> float:
        """What ReduceLROnPlateau watches: the loss, or with mode="max" the accuracy or else the user's first metric."""
        if self.scheduler.mode == "min":
            return metrics["eval-loss"]
        others = [value for name, value in metrics.items() if name != "eval-loss"]
        return others[0] if others else -metrics["eval-loss"]

    def state_dict(self) -> dict[str, Any]:
        scheduler = None if self.scheduler is None else self.scheduler.state_dict()
        return {
            "scheduler": scheduler,
            "ratio": self.ratio,
            "ended": self.ended,
            "rising": self.rising,
            "peak": self.peak,
        } | ({"held": self.held} if self.held else {})

    def load_state_dict(self, state: dict[str, Any], tx: Transaction) -> None:
        tx.preserve_attributes(self)
        self.ratio, self.ended, self.rising = state["ratio"], state["ended"], state["rising"]
        self.peak, self.held = state["peak"], state.get("held")
        if self.scheduler is not None:
            live = self.scheduler.state_dict()
            tx.on_rollback(partial(self.scheduler.load_state_dict, copy.copy(live)))
            self.scheduler.load_state_dict(copy.copy(fill_opaque(state["scheduler"], live)))
