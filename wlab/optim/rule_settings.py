"""Each rule's settings with their defaults and ranges, and its slots. This module does not import torch."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from wlab.text import suggest


class OutOfRange(ValueError):
    def __init__(self, message: str, value: float = 0.0) -> None:
        super().__init__(message)
        self.value = value


class RuleSettings(NamedTuple):
    lr: float
    settings: dict[str, float]
    slots: dict[str, float]  # the initial value of each


_L1_L2: dict[str, float] = {"l1": 0.0, "l2": 0.0}
_RMS = {"rho": 0.9, "momentum": 0.0, "epsilon": 1e-10}
_ACCUMULATORS = {"accumulators": 0.1}
# Keyed by the rule's name in the oneof of OptimizationParameters.
RULES = {
    "stochastic_gradient_descent": RuleSettings(0.01, {}, {}),
    "momentum": RuleSettings(0.01, {"momentum": 0.9, "use_nesterov": False}, {"momenta": 0.0}),
    "adagrad": RuleSettings(0.001, {}, _ACCUMULATORS),
    "bounded_adagrad": RuleSettings(
        0.001, {"update_accumulator_first": True, "max_var_update": 0.0, "max_accumulator": 0.0}, _ACCUMULATORS
    ),
    "proximal_adagrad": RuleSettings(0.001, _L1_L2, _ACCUMULATORS),
    "adagrad_momentum": RuleSettings(
        0.001,
        {"momentum": 0.0, "use_nesterov": False, "exponent": 2.0, "beta2": 1.0, "epsilon": 1e-10},
        {"accumulators": 0.0, "momenta": 0.0},
    ),
    "ftrl": RuleSettings(
        0.001,
        {**_L1_L2, "lr_power": -0.5, "beta": 0.0, "multiply_linear_by_lr": False, "keep_weights": False},
        _ACCUMULATORS | {"linears": 0.0},
    ),
    "adam": RuleSettings(
        0.001,
        {
            "beta1": 0.9,
            "beta2": 0.999,
            "epsilon": 1e-7,
            "use_non_lazy_adam": False,
            "use_sum_inside_sqrt": False,
            "bias_correction": False,
        },
        {"momenta": 0.0, "velocities": 0.0},
    ),
    "rms_prop": RuleSettings(0.001, _RMS, {"ms": 1.0, "mom": 0.0}),
    "centered_rms_prop": RuleSettings(0.001, _RMS, {"ms": 1.0, "mom": 0.0, "mg": 0.0}),
    "adadelta": RuleSettings(1.0, {"rho": 0.95, "epsilon": 1e-6}, {"accumulators": 0.0, "updates": 0.0}),
    "online_yogi": RuleSettings(0.01, _L1_L2 | {"beta2": 0.999, "keep_weights": False}, {"vs": 0.1, "linears": 0.0}),
    "proximal_yogi": RuleSettings(
        0.01, _L1_L2 | {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-3}, {"v": 1e-6, "m": 0.0}
    ),
    "frequency_estimator": RuleSettings(
        1.0, {"tau": 0.1, "max_delta": 1e4, "outlier_threshold": 10.0, "weight_exponent": 1.0}, {"last_hit_step": 0.0}
    ),
    "assign": RuleSettings(1.0, {}, {}),
    "user_defined_program": RuleSettings(1.0, {}, {}),
}
COMMON: dict[str, Any] = {
    "clipping_limits": None,
    "gradient_clipping_limits": None,
    "weight_decay_factor": 0.0,
    "multiply_weight_decay_factor_by_learning_rate": False,
    "simulated_quantization": None,
    "tag": None,
    "initial_slots": None,
}
LARGEST = 1e30  # the limit on any setting, since torch converts it to float32
_BELOW_ONE = ("beta1", "beta2", "rho", "tau")
_ABOVE_ZERO = ("epsilon", "exponent", "tau", "max_delta")
# The rules that divide by their first slot, with no epsilon.
_DIVISORS = ("adagrad", "bounded_adagrad", "proximal_adagrad", "ftrl", "online_yogi")


def completed(rule: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Check a parameter group's settings, and fill in the defaults. Raises ValueError."""
    rule_settings = RULES[rule]
    defaults = {"lr": rule_settings.lr} | rule_settings.settings | COMMON
    if unknown := given.keys() - defaults.keys():
        name = next(iter(unknown))
        raise ValueError(f"{rule} has no setting {name!r}. {suggest(name, defaults)}")
    group = defaults | dict(given)
    for name, default in defaults.items():
        if isinstance(default, bool) and not isinstance(group[name], bool):
            raise ValueError(f"{name} must be true or false, not {group[name]!r}.")
        if isinstance(default, float):
            _check_number(rule, name, group[name])
    for name in ("clipping_limits", "gradient_clipping_limits"):
        if group[name] is not None:
            group[name] = _limits(name, group[name])
    if group["simulated_quantization"] is not None:
        group["simulated_quantization"] = _quantization(group["simulated_quantization"])
    if group["tag"] is not None and (type(group["tag"]) is not int or group["tag"] < 0):
        raise ValueError(f"tag must be a whole number, 0 or more, not {group['tag']!r}.")
    return group | {"rule": rule, "initial_slots": _slots(rule, group)}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= LARGEST


def _check_number(rule: str, name: str, value: Any) -> None:
    if not _is_number(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}.")
    if name == "lr_power":
        fits, words = value <= 0, "0 or less"
    elif name == "beta2" and rule == "adagrad_momentum":
        fits, words = 0 <= value <= 1, "from 0 to 1"
    else:
        fits, words = (value > 0, "above 0") if name in _ABOVE_ZERO else (value >= 0, "0 or more")
        if name in _BELOW_ONE:
            fits, words = fits and value < 1, f"{words} and below 1"
    if not fits and name != "weight_exponent":
        raise OutOfRange(f"{name} of {rule} must be {words}, not {value:g}.", value)


def _limits(name: str, value: Any) -> tuple[float | None, float | None]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"{name} must be (lower, upper), with None for an open side, not {value!r}.")
    lower, upper = (None if side == far else side for side, far in zip(value, (-math.inf, math.inf)))
    if not all(side is None or _is_number(side) for side in (lower, upper)):
        raise ValueError(f"{name} must be numbers, not {value!r}.")
    if lower is not None and upper is not None and lower > upper:
        raise ValueError(f"In {name}, the lower limit ({lower:g}) is above the upper limit ({upper:g}). Swap them.")
    return lower, upper


def _quantization(value: Any) -> tuple[float, float, int]:
    whole = isinstance(value, tuple | list) and len(value) == 3 and all(map(_is_number, value))
    if not whole or value[0] >= value[1] or value[2] < 2 or value[2] % 1:
        raise ValueError(
            f"simulated_quantization needs a lower limit, a higher upper one, and 2 or more buckets, not {value!r}."
        )
    return value[0], value[1], int(value[2])


def _slots(rule: str, group: dict[str, Any]) -> dict[str, float]:
    usual, given = RULES[rule].slots, dict(group["initial_slots"] or {})
    for name, start in given.items():
        if name not in usual and rule != "user_defined_program":
            raise ValueError(f"{rule} has no slot {name!r}. {suggest(name, usual) if usual else ''}".strip())
        if not _is_number(start):
            raise ValueError(f"The slot {name} must start at a finite number, not {start!r}.")
    slots = usual | given
    if rule in _DIVISORS:
        first = next(iter(usual))
        start = slots[first]
        if start < 0 or (start == 0 and not group.get("beta")):  # FTRL adds beta to the divisor
            raise ValueError(f"{rule} divides by its {first}, so they must start above 0, not at {start:g}.")
    return slots
