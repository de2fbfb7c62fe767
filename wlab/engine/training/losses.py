"""A model file's loss: the default one, its name, and its value for each sample."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from wlab.errors import Refused


def threshold_of(loss: Any) -> float | None:
    """For a binary loss, the output above which class 1 is predicted. None for any other loss."""
    kind = getattr(loss, "func", loss)
    kind = type(kind) if isinstance(kind, nn.Module) else kind
    if kind in (nn.BCEWithLogitsLoss, F.binary_cross_entropy_with_logits, _binary_loss):
        return 0.0
    return 0.5 if kind in (nn.BCELoss, F.binary_cross_entropy, _probability_loss) else None


def name_of(loss: Any) -> str:
    loss = getattr(loss, "func", loss)
    return str(getattr(loss, "__name__", type(loss).__name__))


def is_torchs(loss: Any) -> bool:
    """Whether the loss is one of torch's, or a default from this module, and so runs no user code."""
    module = getattr(getattr(loss, "func", loss), "__module__", None) or ""
    return module.startswith("torch.nn.") or module == __name__


def unreduced(loss: Any) -> Callable[..., Tensor] | None:
    """The same loss with reduction="none", if it has that option."""
    if isinstance(loss, nn.Module):
        if not isinstance(getattr(loss, "reduction", None), str):
            return None
        per_sample = copy.copy(loss)
        per_sample.reduction = "none"  # type: ignore[assignment]
        return per_sample
    try:
        return partial(loss, reduction="none") if "reduction" in inspect.signature(loss).parameters else None
    except ValueError:  # a built-in without a signature
        return None


def _binary_loss(scores: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return F.binary_cross_entropy_with_logits(scores, target.to(scores.dtype).view_as(scores), reduction=reduction)


def _probability_loss(scores: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return F.binary_cross_entropy(scores, target.to(scores.dtype).view_as(scores), reduction=reduction)


def _ends_in_sigmoid(scores: Tensor) -> bool:
    node: Any = scores.grad_fn
    while node is not None and node.name().startswith(("Squeeze", "View", "Select")):
        node = node.next_functions[0][0]
    return node is not None and bool(node.name().startswith("Sigmoid"))


def _squared_error(scores: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return F.mse_loss(scores, target.to(scores.dtype).view_as(scores), reduction=reduction)


def _class_loss(scores: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return F.cross_entropy(scores, target.long(), reduction=reduction)


def default_loss(scores: Tensor | None, target: Any) -> tuple[Callable[..., Tensor], str]:
    if scores is not None and isinstance(target, Tensor):
        if scores.numel() == target.numel():
            if _ends_in_sigmoid(scores) and ((target == 0) | (target == 1)).all():
                return _probability_loss, "binary cross-entropy (default)"
            if target.is_floating_point() or target.max() > 1 or target.min() < 0:
                return _squared_error, "mean squared error (default)"
            return _binary_loss, "binary cross-entropy (default)"
        if not target.is_floating_point() and scores.shape[:1] + scores.shape[2:] == target.shape:
            return _class_loss, "cross-entropy (default)"
    shapes = [f"{t.dtype} {list(t.shape)}" if isinstance(t, Tensor) else type(t).__name__ for t in (scores, target)]
    raise Refused(
        f"No default loss fits outputs of {shapes[0]} and targets of {shapes[1]}. Define `loss` in the file.",
        code="invalid_model_file",
    )
