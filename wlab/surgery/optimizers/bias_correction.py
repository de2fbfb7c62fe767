"""Adam's bias correction for single weights whose optimizer state was reset by an edit.

Adam keeps one step count per tensor. It would treat a new neuron's zeroed moments as warmed up, and move the neuron by
several times the learning rate. So each reset weight gets an *age*: the number of updates since its reset. Its update
is rescaled to the one that a new Adam would make at that step, apart from where epsilon enters.

Of a sharded parameter, each rank keeps the ages of its own shard.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from wlab.surgery.freezing import UpdateScaler
from wlab.surgery.optimizers.state import group_of, state_of
from wlab.surgery.rollback.transaction import ABSENT, Transaction
from wlab.surgery.sharding.loading import own_part
from wlab.surgery.sharding.shards import local
from wlab.surgery.stored_tensors import memory_order

MATURE = 2**30  # the age of a weight that needs no correction
_NEGLIGIBLE = 0.02  # once both betas to the power of the age are below this, the correction is under 2%


def _betas(group: dict[str, Any]) -> tuple[float, float]:
    beta1, beta2 = group["betas"][:2] if "betas" in group else (group["beta1"], group["beta2"])
    return float(beta1), float(beta2)


def _has_bias_correction(optimizer: Optimizer, parameter: Tensor) -> bool:
    state, group = state_of(optimizer, parameter), group_of(optimizer, parameter)
    if "rule" in group:  # wlab.optim. A rescaled update could exceed the clipping limits
        return "step" in state and group["rule"] == "adam" and not group["clipping_limits"]
    return {"step", "exp_avg_sq"} <= state.keys() and "betas" in group and group.get("correct_bias", True)


def _factors(group: dict[str, Any], step: Any, ages: Any, needs_correction: Any) -> Tensor:
    """For each age, the update that Adam would make at that step, relative to the one that it has made."""
    ages, needed = np.maximum(ages, 1), torch.from_numpy(needs_correction)
    if isinstance(step, Tensor) and not step.is_cpu:  # a fused optimizer's count, which would take a sync to read
        step = local(step)
        ages = torch.from_numpy(ages).float().to(step.device, non_blocking=True)
        needed = needed.to(step.device, non_blocking=True)
    else:
        step = float(step)
    beta1, beta2 = _betas(group)
    # NAdam takes only this share of its step from the first moment, and the rest from the gradient.
    share = beta1 * (1 - 0.5 * 0.96 ** (step * group["momentum_decay"])) if "momentum_decay" in group else 1.0
    factors = (1 - share * beta1**step) / (1 - share * beta1**ages)
    factors *= ((1 - beta2**ages) / (1 - beta2**step)) ** 0.5
    return torch.where(needed, torch.as_tensor(factors, device=needed.device), 1.0)


class _ResetWeights:
    """The weights of one tensor that still need the correction.

    Weights that have the same age, and are all frozen or all unfrozen, form a cohort. A factor is computed per cohort.
    """

    def __init__(self, parameter: Tensor, ages: Tensor, frozen: Tensor | None, optimizer: Optimizer) -> None:
        self.parameter = parameter
        self._optimizer = optimizer
        self._order = memory_order(local(parameter))
        self._group = next(i for i, g in enumerate(optimizer.param_groups) if g is group_of(optimizer, parameter))
        ages = self._flat(ages)
        self._index = (ages < MATURE).nonzero()[:, 0]
        # A cohort's key is its age, with whether it is frozen in the lowest bit.
        keys = 2 * ages[self._index].long() + (0 if frozen is None else self._flat(frozen)[self._index])
        keys, self._cohort_of_weight = keys.unique(return_inverse=True)
        self._ages, frozen_bit = np.divmod(keys.cpu().numpy(), 2)
        self._unfrozen = frozen_bit == 0
        self._before: Tensor | None = None

    def _flat(self, tensor: Tensor) -> Tensor:
        return local(tensor).detach().permute(self._order).reshape(-1)

    def ages(self) -> Tensor:
        ages = torch.full_like(local(self.parameter), MATURE, dtype=torch.int32)
        index, cohorts = self._index.to(ages.device), self._cohort_of_weight.to(ages.device)  # the model may have moved
        self._flat(ages)[index] = torch.from_numpy(self._ages).to(ages)[cohorts]
        return ages

    def _needs_correction(self) -> Any:
        return max(_betas(self._optimizer.param_groups[self._group])) ** self._ages >= _NEGLIGIBLE

    @property
    def finished(self) -> bool:
        return not self._needs_correction().any()

    def save(self) -> None:
        due = (self._unfrozen & self._needs_correction()).any()
        self._before = self._flat(self.parameter).index_select(0, self._index) if due else None

    def apply(self) -> None:
        """Rescale the update that the optimizer has just made. Decoupled weight decay is not rescaled."""
        parameter, before, optimizer = self.parameter, self._before, self._optimizer
        if before is None or parameter.grad is None:
            return
        group = optimizer.param_groups[self._group]
        needs_correction = self._needs_correction()
        self._ages = np.where(self._unfrozen & needs_correction, self._ages + 1, self._ages)
        if group.get("weight_decay") and group.get("decoupled_weight_decay", "AdamW" in type(optimizer).__name__):
            before = before * (1 - group["lr"] * group["weight_decay"])
        elif (decay := group.get("weight_decay_factor")) and not parameter.grad.is_sparse:
            if group["multiply_weight_decay_factor_by_learning_rate"]:
                decay = decay * group["lr"]
            before = before * (1 - decay)
        by_cohort = _factors(group, state_of(optimizer, parameter)["step"], self._ages, needs_correction)
        by_cohort = by_cohort.to(before.dtype).to(before.device, non_blocking=True)
        weights = by_cohort.index_select(0, self._cohort_of_weight)
        flat = self._flat(parameter)
        flat.index_copy_(0, self._index, torch.lerp(before, flat.index_select(0, self._index), weights))


class BiasCorrection:
    """Corrects the updates of reset weights. Call `save` before the optimizer's step, and `apply` after it."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._reset: dict[int, _ResetWeights] = {}  # by id of the parameter

    @property
    def is_active(self) -> bool:
        return bool(self._reset)

    def __contains__(self, parameter: Tensor) -> bool:
        return id(parameter) in self._reset

    def ages(self, parameter: Tensor) -> Tensor | None:
        """The age of each weight, or MATURE. None if the correction does not apply to this parameter."""
        if parameter in self:
            return self._reset[id(parameter)].ages()
        corrects = _has_bias_correction(self._optimizer, parameter)
        values = local(parameter)
        dense = values.permute(memory_order(values)).is_contiguous() and values.is_floating_point()
        return torch.full_like(values, MATURE, dtype=torch.int32) if corrects and dense else None

    def set_ages(self, tx: Transaction, parameter: Tensor, ages: Tensor, frozen: Tensor | None = None) -> None:
        reset = _ResetWeights(parameter, ages, frozen, self._optimizer)
        tx.set_item(self._reset, id(parameter), ABSENT if reset.finished else reset)

    def use(self, tx: Transaction, optimizer: Optimizer) -> None:
        """Switch to another optimizer. Call `freeze` next, which finds each parameter's new group."""
        tx.set_attribute(self, "_optimizer", optimizer)
        kept = {key: reset for key, reset in self._reset.items() if _has_bias_correction(optimizer, reset.parameter)}
        tx.set_attribute(self, "_reset", kept)

    def freeze(self, tx: Transaction, scalers: list[UpdateScaler]) -> None:
        """Note which weights are frozen. They do not age, since their moments are not updated."""
        for reset in list(self._reset.values()):
            frozen = torch.zeros_like(local(reset.parameter), dtype=torch.bool)
            for scaler in scalers:
                if scaler.part.tensor is reset.parameter:
                    scaler.mark_frozen(frozen)
            self.set_ages(tx, reset.parameter, reset.ages(), frozen)

    def save(self, chosen: Callable[[Tensor], bool]) -> None:
        for reset in self._reset.values():
            if chosen(reset.parameter):
                reset.save()

    def apply(self, chosen: Callable[[Tensor], bool]) -> None:
        for key, reset in list(self._reset.items()):
            if chosen(reset.parameter):
                reset.apply()
            if reset.finished:
                del self._reset[key]

    def state(self, named: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
        """For each tensor, the flat positions of its reset weights, and their ages."""
        ages = {name: self._reset[id(tensor)].ages().flatten() for name, tensor in named.items() if tensor in self}
        return {name: ((flat < MATURE).nonzero()[:, 0], flat[flat < MATURE]) for name, flat in ages.items()}

    def load_state(self, tx: Transaction, state: dict[str, Any], named: dict[str, Tensor]) -> None:
        """An entry is one of `state`, or has the age of every weight, as a sharded model stores it."""
        tx.set_attribute(self, "_reset", {})
        for name, ages in state.items():
            if name not in named or not _has_bias_correction(self._optimizer, named[name]):
                continue  # the script has another optimizer by now, or has yet to add the parameter to it
            parameter = named[name]
            if isinstance(ages, tuple):
                positions, values = ages
                ages = values.new_full((parameter.numel(),), MATURE).index_copy_(0, positions, values)
                ages = ages.view(parameter.shape)
            self.set_ages(tx, parameter, own_part(ages, parameter).to(parameter.device))
