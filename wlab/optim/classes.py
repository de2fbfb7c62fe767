"""The optimizers by name. Each takes `params`, `lr`, the settings that it lists, and those of `Family`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from wlab.optim.base import RuleOptimizer
from wlab.optim.rules import Group, Tensors


class SGD(RuleOptimizer):
    """Plain gradient descent."""


class Momentum(RuleOptimizer):
    """`momentum`, `use_nesterov`."""

    rule = "momentum"


class Adagrad(RuleOptimizer):
    """Without an epsilon: the accumulators start at 0.1."""

    rule = "adagrad"


class BoundedAdagrad(RuleOptimizer):
    """`update_accumulator_first`, `max_var_update`, `max_accumulator`. A bound of 0 is off."""

    rule = "bounded_adagrad"


class ProximalAdagrad(RuleOptimizer):
    """`l1`, `l2`."""

    rule = "proximal_adagrad"


class AdagradMomentum(RuleOptimizer):
    """`momentum`, `use_nesterov`, `exponent`, `beta2`, `epsilon`."""

    rule = "adagrad_momentum"


class Ftrl(RuleOptimizer):
    """`l1`, `l2`, `lr_power`, `beta`, `multiply_linear_by_lr`, `keep_weights`.

    FTRL rebuilds the weights from its slots, and so forgets their initial values unless `keep_weights` is set.

        optimizer = Ftrl(embedding.parameters(), lr=0.1, l1=0.01, keep_weights=True)
    """

    rule = "ftrl"


class Adam(RuleOptimizer):
    """`beta1`, `beta2`, `epsilon`, `use_non_lazy_adam`, `use_sum_inside_sqrt`, `bias_correction` (off by default)."""

    rule = "adam"


class RMSProp(RuleOptimizer):
    """`rho`, `momentum`, `epsilon`. Unlike in torch's, epsilon is inside the root, and the rate inside the momentum."""

    rule = "rms_prop"


class CenteredRMSProp(RuleOptimizer):
    """`rho`, `momentum`, `epsilon`."""

    rule = "centered_rms_prop"


class Adadelta(RuleOptimizer):
    """`rho`, `epsilon`."""

    rule = "adadelta"


class OnlineYogi(RuleOptimizer):
    """`l1`, `l2`, `beta2`, `keep_weights`. The rule is wlab's reading: FTRL on Yogi's second moment."""

    rule = "online_yogi"


class ProximalYogi(RuleOptimizer):
    """`l1`, `l2`, `beta1`, `beta2`, `epsilon`."""

    rule = "proximal_yogi"


class FrequencyEstimator(RuleOptimizer):
    """`tau`, `max_delta`, `outlier_threshold`, `weight_exponent`.

    It does not learn: a table of width 1 comes to hold the usual number of steps between two lookups of each row.
    """

    rule = "frequency_estimator"

    def sampling_weights(self, table: Tensor) -> Tensor:
        """`(table / max_delta) ** weight_exponent`: near 1 for rare rows."""
        for group in self.param_groups:
            if any(parameter is table for parameter in group["params"]):
                weights: Tensor = (table.detach() / group["max_delta"]) ** group["weight_exponent"]
                return weights
        raise ValueError("That table is not among this optimizer's parameters.")


class Assign(RuleOptimizer):
    """A weight becomes its gradient."""

    rule = "assign"


class UserDefined(RuleOptimizer):
    """`function(gradient, weight, *slots, lr)` is elementwise, and returns the new weight and the new slots.

    `slots` maps their names to the numbers that they start at.

        def signum(g, w, m, lr):
            m = 0.9 * m + 0.1 * g
            return w - lr * m.sign(), m

        optimizer = UserDefined(model.parameters(), signum, {"m": 0.0}, lr=1e-3)
    """

    rule = "user_defined_program"

    def __init__(
        self,
        params: Iterable[Any],
        function: Callable[..., Tensor | Sequence[Tensor]],
        slots: Mapping[str, float] | None = None,
        lr: float | None = None,
        **settings: Any,
    ) -> None:
        if not callable(function):
            raise ValueError(
                f"function must be a Python function of (gradient, weight, *slots, lr), not {function!r:.80}."
            )
        self._function = function
        super().__init__(params, lr, **{"initial_slots": slots, **settings})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_function": self._function}

    def _apply(self, group: Group, weights: Tensors, gradients: Tensors, *slots: Tensors) -> None:
        if group["rule"] != self.rule:
            return super()._apply(group, weights, gradients, *slots)
        for gradient, *stored in zip(gradients, weights, *slots):
            results = self._function(gradient, *stored, group["lr"])
            results = [results] if isinstance(results, Tensor) else results
            if not isinstance(results, tuple | list) or len(results) != len(stored):
                raise ValueError(f"The function must return {len(stored)} tensors: the new weight, and each new slot.")
            # One input may be handed back in the place of another, as where a slot keeps the last weight.
            results = [new.clone() if any(new is old for old in stored) else new for new in results]
            for old, new in zip(stored, results):
                old.copy_(new)


class Scheduler(LRScheduler):
    """Sets the rate of every group to `curve(updates made)`. Step it after each update.

    scheduler = Scheduler(optimizer, CosineDecay(0.1, total_steps=5000, warmup_steps=100))
    """

    def __init__(self, optimizer: Optimizer, curve: Callable[[int], float]) -> None:
        self._curve = curve
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", getattr(curve, "peak", group["lr"]))
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        return [self._curve(self.last_epoch) for _ in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().state_dict().items() if name != "_curve"}
