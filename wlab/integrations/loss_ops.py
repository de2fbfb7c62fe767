"""The ops behind `torch.nn.functional`'s losses. Every way to reach a loss, by module or by alias, ends in one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_NN = torch._C._nn
# The position of each one's `reduction`.
OPS: dict[tuple[Any, str], int] = {
    (_NN, "cross_entropy_loss"): 3,
    (_NN, "nll_loss_nd"): 3,
    (_NN, "binary_cross_entropy"): 3,
    (torch, "binary_cross_entropy_with_logits"): 4,
    (_NN, "mse_loss"): 2,
    (_NN, "l1_loss"): 2,
    (_NN, "smooth_l1_loss"): 2,
    (_NN, "huber_loss"): 2,
    (_NN, "soft_margin_loss"): 2,
    (_NN, "multi_margin_loss"): 5,
    (torch, "kl_div"): 2,
    (torch, "poisson_nll_loss"): 5,
}
NONE, MEAN, SUM = range(3)
THRESHOLDS = {"binary_cross_entropy": 0.5, "binary_cross_entropy_with_logits": 0.0}


class Loss(NamedTuple):
    """One call of such an op. Its first two arguments are the scores and the target."""

    op: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    place: int

    @property
    def reduction(self) -> int | None:
        """None for a call that did not come through `torch.nn.functional`."""
        return self.args[self.place] if len(self.args) > self.place else None

    def on(self, scores: Tensor, target: Tensor, reduction: int | None = None) -> Tensor:
        args = [scores, target, *self.args[2:]]
        args[self.place] = self.reduction if reduction is None else reduction
        return self.op(*args, **self.kwargs)

    def by_sample(self, size: int) -> Tensor | None:
        scores, target = self.args[:2]
        if scores.shape[:1] != (size,):
            return None
        losses = self.on(scores.detach(), target.detach(), NONE).detach()
        return losses.flatten(1).mean(1) if losses.ndim > 1 else losses if losses.ndim else None

    def detached(self) -> "Loss":
        return self._replace(args=tuple(a.detach() if isinstance(a, Tensor) else a for a in self.args))
