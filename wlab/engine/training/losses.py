"""A model file's loss: the default one, its name, and its value for each sample."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wlab.engine.training.tokens.token_losses import saved
from wlab.errors import Refused
from wlab.vision.images import is_map_of
from wlab.vision.segmentation import channels_of

MAX_TERMS = 32
_UNLABELLED = 255  # in a mask
_TOTALS = ("loss", "total", "total_loss", "loss_total")

MANY_CLASSES = 1000


def total_of(terms: Mapping[Any, Any]) -> Any:
    """The one that is named as the total, or else the sum of all."""
    if (name := next((name for name in _TOTALS if name in terms), None)) is not None:
        return terms[name]
    tensors = [term for term in terms.values() if isinstance(term, Tensor)]
    if len({term.shape for term in tensors}) > 1:
        tensors = [term.mean() for term in tensors]
    return sum(tensors[1:], tensors[0]) if tensors else terms


def terms_of(terms: Mapping[Any, Any], *, only_scalars: bool = False) -> dict[str, Tensor] | None:
    """Each term's mean, under a name that is none of wlab's own. A dict may hold logits too."""
    most = 0 if only_scalars else 1
    named = [(name, term) for name, term in terms.items() if isinstance(term, Tensor) and term.ndim <= most]
    named = [(str(name)[:100], term) for name, term in named if name not in _TOTALS and term.is_floating_point()]
    found = {f"user-{name}" if name in ("acc", "perplexity") else name: term for name, term in named[:MAX_TERMS]}
    device = next(iter(found.values())).device if found else None
    return {name: term.detach().float().mean().to(device) for name, term in found.items()} or None


def is_only_losses(output: Any) -> bool:
    """Whether a model has returned one number, or a dict of numbers as a detector in training mode does."""
    values = list(output.values()) if isinstance(output, Mapping) else [output]
    return bool(values) and all(isinstance(value, Tensor) and not value.ndim for value in values)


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


def _pixel_loss(scores: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    target = target.reshape(len(target), *target.shape[-2:]).long()
    if scores.shape[2:] != target.shape[1:]:
        scores = F.interpolate(scores, target.shape[1:], mode="bilinear")
    ignored = torch.where(target == _UNLABELLED, -100, target) if scores.shape[1] <= _UNLABELLED else target
    return F.cross_entropy(scores, ignored, reduction=reduction)


def _are_masks_for(scores: Tensor, target: Tensor) -> bool:
    has_classes = scores.ndim == 4 and scores.shape[1] > 1 and not target.is_floating_point()
    return has_classes and is_map_of(target, scores) and channels_of(target) == 1


def _token_loss(scores: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(scores.flatten(0, -2), target.flatten().long())


def default_loss(scores: Tensor | None, target: Any) -> tuple[Callable[..., Tensor], str]:
    if scores is not None and isinstance(target, Tensor):
        if _are_masks_for(scores, target):
            return _pixel_loss, "cross-entropy (default)"
        if scores.numel() == target.numel():
            if _ends_in_sigmoid(scores) and ((target == 0) | (target == 1)).all():
                return _probability_loss, "binary cross-entropy (default)"
            if target.is_floating_point() or target.max() > 1 or target.min() < 0:
                return _squared_error, "mean squared error (default)"
            return _binary_loss, "binary cross-entropy (default)"
        if not target.is_floating_point() and scores.shape[:1] + scores.shape[2:] == target.shape:
            return _class_loss, "cross-entropy (default)"
        if not target.is_floating_point() and scores.ndim == 3 and scores.shape[:2] == target.shape:
            return _token_loss, "cross-entropy of each token (default)"
    shapes = [f"{t.dtype} {list(t.shape)}" if isinstance(t, Tensor) else type(t).__name__ for t in (scores, target)]
    raise Refused(
        f"No default loss fits outputs of {shapes[0]} and targets of {shapes[1]}. Define `loss` in the file.",
        code="invalid_model_file",
    )


def sample_losses_in(loss: Tensor) -> Tensor | None:
    """Of a plain cross-entropy with many classes, from the log-probabilities that its graph holds anyway.

    Call this ahead of the backward pass. With few classes it is cheaper to compute them later, for many steps at once.
    """
    node: Any = loss.grad_fn
    if node is None or node.name() != "NllLossBackward0" or (inputs := saved(node, "self")) is None:
        return None
    if inputs.shape[-1] < MANY_CLASSES or node._saved_weight is not None or (target := saved(node, "target")) is None:
        return None
    ignored = node._saved_ignore_index
    ignored -= 2**64 if ignored >= 2**63 else 0  # torch gives it back without its sign
    return F.nll_loss(inputs.detach(), target, ignore_index=ignored, reduction="none")
