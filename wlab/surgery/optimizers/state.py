"""Finds the slices of the optimizer state that belong to single neurons."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from wlab.errors import Refused
from wlab.surgery.optimizers.wrapped import innermost

# Adafactor averages these over one axis. If the parameter has size 1 there, the shapes would match by accident.
_AVERAGED_AXIS = {"row_var": -1, "col_var": -2}


def holds_weights(key: object) -> bool:
    """Whether the optimizer state of this name is a copy of the weights, as Lookahead and SAM keep."""
    return isinstance(key, str) and ("slow" in key or key in ("cached_params", "old_p"))


def state_of(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any]:
    """The parameter's state in the optimizer that updates it, which may be inside a wrapper."""
    state: dict[str, Any] = innermost(optimizer).state.get(parameter, {})
    return state


def slow_weights(optimizer: Optimizer, parameter: Tensor) -> list[Tensor]:
    found = (value for key, value in state_of(optimizer, parameter).items() if holds_weights(key))
    return [value for value in found if isinstance(value, Tensor) and value.shape == parameter.shape]


def state_along(optimizer: Optimizer, parameter: Tensor, axis: int) -> Iterator[tuple[str, Tensor]]:
    """The state tensors that have a slice for each index on this axis.

    State that all of them share is left out, and so are copies of the weights, which `surgery/copies` looks after.
    """
    for key, value in state_of(optimizer, parameter).items():
        if (
            isinstance(value, Tensor)
            and not holds_weights(key)
            and value.layout == torch.strided
            and value.ndim == parameter.ndim
            and value.shape[axis] == parameter.shape[axis]
            and _AVERAGED_AXIS.get(key) != axis - parameter.ndim
        ):
            yield key, value


def group_of(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any]:
    return next((g for g in optimizer.param_groups if any(p is parameter for p in g["params"])), {})


def initial_value(optimizer: Optimizer, parameter: Tensor, key: str) -> float:
    """The value of this optimizer state before the first update."""
    group = group_of(optimizer, parameter)
    if key in group.get("initial_slots", ()):  # wlab.optim
        return float(group["initial_slots"][key])
    if key == "step_size":  # Rprop would never leave zero
        return float(group["lr"])
    return float(group.get("initial_accumulator_value", 0.0)) if key == "sum" else 0.0


def require_sliceable(optimizer: Optimizer, parameter: Tensor, name: str) -> None:
    """Refuse optimizer state that is not shaped like its parameter. A fused update would silently misread it."""

    def fits(value: Any) -> bool:
        if not isinstance(value, Tensor):
            return not isinstance(value, list | tuple | dict)
        alike = value.ndim == parameter.ndim and all(a in (1, b) for a, b in zip(value.shape, parameter.shape))
        return value.numel() == 1 or (alike and value.layout == torch.strided)

    if isinstance(optimizer, torch.optim.LBFGS) or not all(map(fits, state_of(optimizer, parameter).values())):
        raise Refused(
            f"{type(optimizer).__name__} keeps state for {name} that cannot be split by neuron, so this edit "
            "would corrupt it. Use an optimizer with dense, per-weight state, such as Adam.",
            code="cannot_reshape",
        )
