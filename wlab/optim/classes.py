"""The optimizer classes. Each takes `params`, `lr`, the settings that it lists, and those of `RuleOptimizer`."""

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
    """Gradient descent with momentum. Settings: `momentum`, `use_nesterov`."""

    rule = "momentum"


class Adagrad(RuleOptimizer):
    """Adagrad without an epsilon: the accumulators start at 0.1 instead."""

    rule = "adagrad"


class BoundedAdagrad(RuleOptimizer):
    """Adagrad with bounds on the update and the accumulators. A bound of 0 is off.

    Settings: `update_accumulator_first`, `max_var_update`, `max_accumulator`.
    """

    rule = "bounded_adagrad"


class ProximalAdagrad(RuleOptimizer):
    """Adagrad with a proximal step for L1 and L2 penalties. Settings: `l1`, `l2`."""

    rule = "proximal_adagrad"


class AdagradMomentum(RuleOptimizer):
    """Adagrad with momentum. Settings: `momentum`, `use_nesterov`, `exponent`, `beta2`, `epsilon`."""

    rule = "adagrad_momentum"


class Ftrl(RuleOptimizer):
    """FTRL-Proximal. Settings: `l1`, `l2`, `lr_power`, `beta`, `multiply_linear_by_lr`, `keep_weights`.

    FTRL rebuilds the weights from its slots, and so forgets their initial values unless `keep_weights` is set.

        optimizer = Ftrl(embedding.parameters(), lr=0.1, l1=0.01, keep_weights=True)
    """

    rule = "ftrl"


class Adam(RuleOptimizer):
    """Adam, with bias correction off by default.

    Settings: `beta1`, `beta2`, `epsilon`, `use_non_lazy_adam`, `use_sum_inside_sqrt`, `bias_correction`.
    """

    rule = "adam"


class RMSProp(RuleOptimizer):
    """TensorFlow's RMSProp. Settings: `rho`, `momentum`, `epsilon`.

    Unlike in torch's, epsilon is inside the square root, and the learning rate is applied before the momentum.
    """

    rule = "rms_prop"


class CenteredRMSProp(RuleOptimizer):
    """RMSProp that divides by the gradient's standard deviation. Settings: `rho`, `momentum`, `epsilon`."""

    rule = "centered_rms_prop"


class Adadelta(RuleOptimizer):
    """Adadelta. Settings: `rho`, `epsilon`."""

    rule = "adadelta"


class OnlineYogi(RuleOptimizer):
    """FTRL on Yogi's second moment, which is wlab's interpretation of the rule.

    Settings: `l1`, `l2`, `beta2`, `keep_weights`.
    """

    rule = "online_yogi"


class ProximalYogi(RuleOptimizer):
    """Yogi with a proximal step for L1 and L2 penalties. Settings: `l1`, `l2`, `beta1`, `beta2`, `epsilon`."""

    rule = "proximal_yogi"


class FrequencyEstimator(RuleOptimizer):
    """Estimates the usual number of steps between two lookups of each row, and stores it in a table of width 1.

    It ignores the gradient's values. Settings: `tau`, `max_delta`, `outlier_threshold`, `weight_exponent`.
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
    """Replaces each weight with its gradient."""

    rule = "assign"


class UserDefined(RuleOptimizer):
    """An optimizer whose update rule is a Python function.

    `function(gradient, weight, *slots, lr)` is elementwise, and returns the new weight and the new slots. `slots` maps
    the name of each tensor of optimizer state to its initial value.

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
            # The function may return one input as another's new value, such as the old weight for a slot.
            results = [new.clone() if any(new is old for old in stored) else new for new in results]
            for old, new in zip(stored, results):
                old.copy_(new)


class Scheduler(LRScheduler):
    """Sets every group's learning rate to `curve(number of updates made)`. Step it after each update.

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
