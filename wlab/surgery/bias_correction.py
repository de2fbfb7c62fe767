"""Adam's bias correction for weights whose moments were reset later than their tensor's.

Adam keeps one step count for a tensor, so a new neuron's empty moments would be taken for mature ones, and it would
move by several times the rate. Here each such weight has an age of its own, and its update is rescaled to the one that
a new Adam would make, but for the place of epsilon.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from wlab.surgery.freezing import UpdateScaler
from wlab.surgery.optimizer_state import group_of
from wlab.surgery.transaction import ABSENT, Transaction, memory_order

MATURE = 2**30  # the age of a weight that needs no correction
_NEGLIGIBLE = 0.02  # once both betas to the power of the age are below this, the correction is under 2%


def _betas(group: dict[str, Any]) -> tuple[float, float]:
    first, second = group["betas"][:2] if "betas" in group else (group["beta1"], group["beta2"])
    return float(first), float(second)


def _corrects(optimizer: Optimizer, parameter: Tensor) -> bool:
    state, group = optimizer.state.get(parameter, {}), group_of(optimizer, parameter)
    if "rule" in group:  # wlab.optim. Rescaling an update would take a weight past its limits
        return "step" in state and group["rule"] == "adam" and not group["clipping_limits"]
    return {"step", "exp_avg_sq"} <= state.keys() and "betas" in group and group.get("correct_bias", True)


class _ResetWeights:
    """The young weights of one tensor. Those of one age, frozen or not, are a cohort."""

    def __init__(self, parameter: Tensor, ages: Tensor, frozen: Tensor | None, optimizer: Optimizer) -> None:
        self.parameter, self._optimizer, self._order = parameter, optimizer, memory_order(parameter)
        self._group = next(i for i, g in enumerate(optimizer.param_groups) if g is group_of(optimizer, parameter))
        ages = self._flat(ages)
        self._index = (ages < MATURE).nonzero()[:, 0]
        keys = 2 * ages[self._index].long() + (0 if frozen is None else self._flat(frozen)[self._index])
        keys, self._cohort = keys.unique(return_inverse=True)
        self._ages, still = np.divmod(keys.cpu().numpy(), 2)
        self._moving = still == 0
        self._before: Tensor | None = None

    def _flat(self, tensor: Tensor) -> Tensor:
        return tensor.detach().permute(self._order).reshape(-1)

    def ages(self) -> Tensor:
        ages = torch.full_like(self.parameter, MATURE, dtype=torch.int32)
        self._flat(ages)[self._index] = torch.from_numpy(self._ages).to(ages)[self._cohort]
        return ages

    def _unfinished(self) -> Any:
        return max(_betas(self._optimizer.param_groups[self._group])) ** self._ages >= _NEGLIGIBLE

    @property
    def grown(self) -> bool:
        return not self._unfinished().any()

    def save(self) -> None:
        due = (self._moving & self._unfinished()).any()
        self._before = self._flat(self.parameter).index_select(0, self._index) if due else None

    def apply(self) -> None:
        parameter, before, optimizer = self.parameter, self._before, self._optimizer
        if before is None or parameter.grad is None:
            return
        group, unfinished = optimizer.param_groups[self._group], self._unfinished()
        self._ages = self._ages + (self._moving & unfinished)
        step, age = float(optimizer.state[parameter]["step"]), np.maximum(self._ages, 1)
        first, second = _betas(group)
        # NAdam takes only this share of its step from the first moment, and the rest from the gradient.
        share = first * (1 - 0.5 * 0.96 ** (step * group["momentum_decay"])) if "momentum_decay" in group else 1.0
        factors = (1 - share * first**step) / (1 - share * first**age)
        factors *= np.sqrt((1 - second**age) / (1 - second**step))
        if group.get("weight_decay") and group.get("decoupled_weight_decay", "AdamW" in type(optimizer).__name__):
            before = before * (1 - group["lr"] * group["weight_decay"])
        elif (decay := group.get("weight_decay_factor")) and not parameter.grad.is_sparse:
            before = before * (
                1 - decay * (group["lr"] if group["multiply_weight_decay_factor_by_learning_rate"] else 1)
            )
        weights = torch.from_numpy(np.where(unfinished, factors, 1.0)).to(before).index_select(0, self._cohort)
        flat = self._flat(parameter)
        flat.index_copy_(0, self._index, torch.lerp(before, flat.index_select(0, self._index), weights))


class BiasCorrection:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._young: dict[int, _ResetWeights] = {}  # by id of the parameter

    def __contains__(self, parameter: Tensor) -> bool:
        return id(parameter) in self._young

    def ages(self, parameter: Tensor) -> Tensor | None:
        """The updates that each weight has had since its reset, or GROWN. None if the optimizer has no use for it."""
        if parameter in self:
            return self._young[id(parameter)].ages()
        corrects = _corrects(self._optimizer, parameter)
        dense = parameter.permute(memory_order(parameter)).is_contiguous() and parameter.is_floating_point()
        return torch.full_like(parameter, MATURE, dtype=torch.int32) if corrects and dense else None

    def set_ages(self, tx: Transaction, parameter: Tensor, ages: Tensor, frozen: Tensor | None = None) -> None:
        young = _ResetWeights(parameter, ages, frozen, self._optimizer)
        tx.set_item(self._young, id(parameter), ABSENT if young.grown else young)

    def use(self, tx: Transaction, optimizer: Optimizer) -> None:
        """Follow it with `freeze`, which ties the young weights that are left to their new groups."""
        tx.set_attribute(self, "_optimizer", optimizer)
        tx.set_attribute(self, "_young", {k: y for k, y in self._young.items() if _corrects(optimizer, y.parameter)})

    def freeze(self, tx: Transaction, holds: list[UpdateScaler]) -> None:
        """Frozen weights do not age, since their moments stand still."""
        for young in list(self._young.values()):
            frozen = torch.zeros_like(young.parameter, dtype=torch.bool)
            for hold in (hold for hold in holds if hold.part.tensor is young.parameter):
                hold.mark_frozen(frozen)
            self.set_ages(tx, young.parameter, young.ages(), frozen)

    def save(self) -> None:
        for young in self._young.values():
            young.save()

    def apply(self) -> None:
        for key, young in list(self._young.items()):
            young.apply()
            if young.grown:
                del self._young[key]

    def state(self, named: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
        """For each tensor, the flat positions of its young weights, and their ages."""
        ages = {name: self._young[id(tensor)].ages().flatten() for name, tensor in named.items() if tensor in self}
        return {name: ((flat < MATURE).nonzero()[:, 0], flat[flat < MATURE]) for name, flat in ages.items()}

    def load_state(self, tx: Transaction, state: dict[str, tuple[Tensor, Tensor]], named: dict[str, Tensor]) -> None:
        tx.set_attribute(self, "_young", {})
        for name, (positions, values) in state.items():
            ages = values.new_full((named[name].numel(),), MATURE).index_copy_(0, positions, values)
            self.set_ages(tx, named[name], ages.view(named[name].shape).to(named[name].device))
