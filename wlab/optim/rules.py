"""The update rules. Each works in place on lists of weights and slots, and leaves the gradients unchanged.

`h` is the parameter group with its hyperparameters, `w` the weights and `g` the gradients. The slots follow, in the
order of `rule_settings.RULES`. docs/optimizers.md has the formulas.
"""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adadelta import adadelta as torch_adadelta
from torch.optim.adagrad import adagrad as torch_adagrad
from torch.optim.sgd import sgd as torch_sgd

Tensors = list[Tensor]
Group = dict[str, Any]  # the settings, with `step`: this update's number, from 1
RULES: dict[str, Callable[..., None]] = {}


def _rule(function: Callable[..., None]) -> Callable[..., None]:
    RULES[function.__name__] = function
    return function


def clamp_(tensors: Tensors, lower: float | None, upper: float | None) -> None:
    if lower is not None or upper is not None:
        for tensor in tensors:
            tensor.clamp_(lower, upper)


def _shrunk(tensors: Tensors, threshold: float) -> Tensors:
    return [F.softshrink(tensor, threshold) for tensor in tensors] if threshold else tensors


def _as_float32(decay: float) -> float:
    """Round a decay to float32, as TensorFlow stores it. The difference in 1 - 0.999 shows within a few steps."""
    rounded: float = struct.unpack("f", struct.pack("f", decay))[0]
    return rounded if rounded < 1 else decay


def _average_squares(average: Tensors, g: Tensors, decay: float) -> None:
    torch._foreach_mul_(average, _as_float32(decay))
    torch._foreach_addcmul_(average, g, g, 1 - _as_float32(decay))


def _root(tensors: Sequence[Tensor], *, inside: float = 0.0, outside: float = 0.0) -> Tensors:
    """New tensors of `sqrt(tensor + inside) + outside`."""
    roots = list(torch._foreach_add(list(tensors), inside) if inside else torch._foreach_sqrt(list(tensors)))
    if inside:
        torch._foreach_sqrt_(roots)
    if outside:
        torch._foreach_add_(roots, outside)
    return roots


@_rule
def stochastic_gradient_descent(h: Group, w: Tensors, g: Tensors) -> None:
    momentum(h | {"momentum": 0.0, "use_nesterov": False}, w, g, [])


@_rule
def momentum(h: Group, w: Tensors, g: Tensors, m: list[Any]) -> None:
    if m and not h["momentum"]:
        torch._foreach_copy_(m, g)
    settings = {"weight_decay": 0.0, "dampening": 0.0, "maximize": False, "nesterov": h["use_nesterov"]}
    # torch's multi-tensor form of Nesterov's method writes into the gradients.
    torch_sgd(w, g, m, foreach=not h["use_nesterov"], momentum=h["momentum"], lr=h["lr"], **settings)


@_rule
def adagrad(h: Group, w: Tensors, g: Tensors, a: Tensors) -> None:
    steps = list(torch.zeros(len(w)).unbind())  # only `lr_decay` would use these
    torch_adagrad(
        w, g, a, steps, foreach=not w[0].is_cpu, lr=h["lr"], weight_decay=0, lr_decay=0, eps=0, maximize=False
    )


@_rule
def adadelta(h: Group, w: Tensors, g: Tensors, a: Tensors, u: Tensors) -> None:
    steps = list(torch.zeros(len(w)).unbind())
    settings = {"lr": h["lr"], "rho": h["rho"], "eps": h["epsilon"]}
    torch_adadelta(w, g, a, u, steps, foreach=True, weight_decay=0, maximize=False, **settings)


@_rule
def bounded_adagrad(h: Group, w: Tensors, g: Tensors, a: Tensors) -> None:
    roots = None if h["update_accumulator_first"] else _root(a)
    torch._foreach_addcmul_(a, g, g)
    clamp_(a, None, h["max_accumulator"] or None)
    steps = list(torch._foreach_div(g, roots or _root(a)))
    if h["max_var_update"] and h["lr"]:
        bound = min(h["max_var_update"] / h["lr"], torch.finfo(w[0].dtype).max)
        clamp_(steps, -bound, bound)
    torch._foreach_add_(w, steps, alpha=-h["lr"])


def _proximal(h: Group, w: Tensors, direction: Tensors, roots: Tensors) -> None:
    """`w = shrink(w - r*direction, r*l1) / (1 + r*l2)` with `r = lr/roots`, multiplied through by `roots`."""
    lr = h["lr"]
    if not lr or not (h["l1"] or h["l2"]):
        torch._foreach_addcdiv_(w, direction, roots, -lr)
        return
    torch._foreach_mul_(w, roots)
    torch._foreach_add_(w, direction, alpha=-lr)
    if h["l2"]:
        torch._foreach_add_(roots, lr * h["l2"])
    for weight, above, below in zip(w, _shrunk(w, lr * h["l1"]), roots):
        torch.div(above, below, out=weight)


@_rule
def proximal_adagrad(h: Group, w: Tensors, g: Tensors, a: Tensors) -> None:
    torch._foreach_addcmul_(a, g, g)
    _proximal(h, w, g, _root(a))


@_rule
def adagrad_momentum(h: Group, w: Tensors, g: Tensors, a: Tensors, m: Tensors) -> None:
    if h["beta2"] == 1:
        torch._foreach_addcmul_(a, g, g)
    else:
        _average_squares(a, g, h["beta2"])
    scaled = list(torch._foreach_add(a, h["epsilon"]))
    _power_(scaled, -1 / h["exponent"])
    torch._foreach_mul_(scaled, g)
    momentum(h, w, scaled, m)


def _power_(tensors: Tensors, exponent: float) -> None:
    if abs(exponent) in (0, 0.5, 1, 2):
        torch._foreach_pow_(tensors, exponent)
    else:  # several times as fast as a general power
        torch._foreach_log_(tensors)
        torch._foreach_mul_(tensors, exponent)
        torch._foreach_exp_(tensors)


def _momentum_step(h: Group, w: Tensors, g: Tensors, mom: Tensors, roots: Tensors) -> None:
    torch._foreach_mul_(mom, h["momentum"])
    torch._foreach_addcdiv_(mom, g, roots, h["lr"])
    torch._foreach_sub_(w, mom)


@_rule
def rms_prop(h: Group, w: Tensors, g: Tensors, ms: Tensors, mom: Tensors) -> None:
    _average_squares(ms, g, h["rho"])
    _momentum_step(h, w, g, mom, _root(ms, inside=h["epsilon"]))


@_rule
def centered_rms_prop(h: Group, w: Tensors, g: Tensors, ms: Tensors, mom: Tensors, mg: Tensors) -> None:
    _average_squares(ms, g, h["rho"])
    torch._foreach_lerp_(mg, g, 1 - _as_float32(h["rho"]))
    variances = list(torch._foreach_addcmul(ms, mg, mg, -1))
    torch._foreach_clamp_min_(variances, 0)  # under a steady gradient, rounding can make it negative
    torch._foreach_add_(variances, h["epsilon"])
    torch._foreach_sqrt_(variances)
    _momentum_step(h, w, g, mom, variances)


@_rule
def adam(h: Group, w: Tensors, g: Tensors, m: Tensors, v: Tensors) -> None:
    beta1, beta2, epsilon, lr = h["beta1"], h["beta2"], h["epsilon"], h["lr"]
    if h["bias_correction"]:
        lr *= math.sqrt(1 - _as_float32(beta2) ** h["step"]) / (1 - beta1 ** h["step"])
    torch._foreach_lerp_(m, g, 1 - beta1)
    _average_squares(v, g, beta2)
    roots = _root(v, inside=epsilon**2) if h["use_sum_inside_sqrt"] else _root(v, outside=epsilon)
    torch._foreach_addcdiv_(w, m, roots, -lr)


def _yogi_average(v: Tensors, g: Tensors, beta2: float) -> None:
    squares = torch._foreach_mul(g, g)
    signs = torch._foreach_sub(squares, v)
    torch._foreach_sign_(signs)
    torch._foreach_addcmul_(v, signs, squares, 1 - _as_float32(beta2))


@_rule
def proximal_yogi(h: Group, w: Tensors, g: Tensors, v: Tensors, m: Tensors) -> None:
    torch._foreach_lerp_(m, g, 1 - h["beta1"])
    _yogi_average(v, g, h["beta2"])
    _proximal(h, w, m, _root(v, outside=h["epsilon"]))


def _follow_the_leader(
    h: Group, w: Tensors, g: Tensors, z: Tensors, accumulate: Callable[[], None], powers: Callable[[], Tensors]
) -> None:
    """FTRL, which rebuilds the weights from the linear term `z`.

    `accumulate` updates the accumulators, and `powers` returns new tensors of the accumulators raised to their power.

    With `keep_weights`, `z` is first set to the value that gives the current weights, so it only remembers how close a
    zero weight is to the L1 threshold. The result is the same unless something else has changed a weight.
    """
    lr = h["lr"]
    multiplied = h.get("multiply_linear_by_lr", False)
    if not lr and (h["keep_weights"] or not multiplied):
        accumulate()
        return
    scale, ratio = (lr, 1.0) if multiplied else (1.0, 1 / lr)
    threshold = scale * h["l1"]
    offset = h.get("beta", 0.0) + 2 * lr * h["l2"]
    if not h["keep_weights"]:
        torch._foreach_addcmul_(z, powers(), w, ratio)
    elif threshold:
        torch._foreach_add_(z, torch._foreach_sign(w), alpha=-torch.finfo(w[0].dtype).max / 2)
        clamp_(z, -threshold, threshold)
    else:
        torch._foreach_zero_(z)
    accumulate()
    denominators = powers()
    torch._foreach_add_(z, g, alpha=scale)
    if not h["keep_weights"]:
        torch._foreach_addcmul_(z, denominators, w, -ratio)
    if offset:
        torch._foreach_add_(denominators, offset)
    if h["keep_weights"]:
        torch._foreach_addcmul_(z, denominators, w, -ratio)
    zero = w[0].new_zeros(())
    for weight, above, below in zip(w, _shrunk(z, threshold), denominators):
        torch.addcdiv(zero, above, below, value=-1 / ratio, out=weight)


@_rule
def ftrl(h: Group, w: Tensors, g: Tensors, a: Tensors, z: Tensors) -> None:
    def powers() -> Tensors:
        if h["lr_power"] == -0.5:
            return _root(a)
        copies = [accumulator.clone() for accumulator in a]
        _power_(copies, -h["lr_power"])
        return copies

    _follow_the_leader(h, w, g, z, lambda: torch._foreach_addcmul_(a, g, g), powers)


@_rule
def online_yogi(h: Group, w: Tensors, g: Tensors, v: Tensors, z: Tensors) -> None:
    _follow_the_leader(h, w, g, z, lambda: _yogi_average(v, g, h["beta2"]), lambda: _root(v))


@_rule
def frequency_estimator(h: Group, w: Tensors, g: Tensors, last_hit_step: Tensors) -> None:
    for interval, last in zip(w, last_hit_step):
        gap = h["step"] - last
        capped = gap.clamp(max=h["max_delta"])
        interval.copy_(torch.where(gap >= h["outlier_threshold"] * interval, capped, interval.lerp(capped, h["tau"])))
        last.fill_(h["step"])


@_rule
def assign(h: Group, w: Tensors, g: Tensors) -> None:
    torch._foreach_copy_(w, g)
