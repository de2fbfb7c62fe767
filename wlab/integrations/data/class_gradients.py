"""What the gradient at a model's class scores says about the targets, whatever the loss.

The gradient of a row of scores is lowest at the class that the row is trained toward.
"""

import math

import torch
from torch import Tensor

_STRONG_SECOND = 0.1  # of the largest entry of a row's gradient
_SURE = math.log(0.8)  # with label smoothing, a row that is surer than this may be trained away from its label


def is_probability(scores: Tensor) -> bool:
    """Whether a softmax or a sigmoid has been applied already."""
    node = scores.grad_fn
    while node is not None and node.name().startswith(("Squeeze", "View", "Reshape", "ToCopy")):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(("Softmax", "Sigmoid"))


def log_probabilities(scores: Tensor, *, probability: bool) -> Tensor:
    """With a column for each class, also where the model has one output for two classes."""
    scores = scores.detach().float().reshape(len(scores), -1)
    if scores.shape[1] == 1:
        scores = torch.cat([1 - scores if probability else torch.zeros_like(scores), scores], 1)
    return scores.log() if probability else scores.log_softmax(1)


class ClassGradient:
    """One pass's scores and their gradient, on the CPU. Labels and classes are given with one value for each row."""

    def __init__(self, scores: Tensor, gradient: Tensor) -> None:
        self._is_probability = is_probability(scores)
        both = torch.stack([tensor.detach().float().reshape(len(tensor), -1) for tensor in (scores, gradient)]).cpu()
        self._scores, raw = both[0], both[1]
        self.has_one_output = raw.shape[1] == 1
        self._gradient = torch.cat([-raw, raw], 1) if self.has_one_output else raw
        self._log_probability = log_probabilities(self._scores, probability=self._is_probability)
        self._lowest, self.lowest_class = self._gradient.min(1)
        confidence, self._predicted = self._log_probability.max(1)
        self._is_sure = confidence > _SURE
        self.classes = self._gradient.shape[1]

    def could_be_of_classes(self) -> bool:
        """False for most regressions, and for a hidden layer."""
        gradient = self._gradient
        if not gradient.isfinite().all():
            return False
        if self.has_one_output:
            return self._is_probability or not self._is_squared_error()
        signs = (
            gradient.sum(1).abs() <= 0.1 * gradient.abs().sum(1),  # the loss has a softmax, or compares the scores
            (gradient <= 0).all(1),  # the model has the softmax
            (gradient < 0).sum(1) <= 1,  # each class has a loss of its own
        )
        return any(rows.float().mean() >= 0.8 for rows in signs) or self._is_squared_error()

    def _is_squared_error(self) -> bool:
        """Toward 0 for all classes but one. With one output, toward two values."""
        if self.has_one_output:  # the rows of each target lie on a line, and both lines have the same slope
            scores, order = self._scores[:, 0].sort()
            gradient = self._gradient[order, 1]
            slopes = torch.cat([gradient[rows].diff() / scores[rows].diff() for rows in (gradient < 0, gradient > 0)])
            slopes = slopes[slopes.isfinite()]
            if len(slopes) < 2 or not (slope := slopes.median()) > 0:
                return False
            targets = scores - gradient / slope
            return bool(((targets - targets.round()).abs() < 1e-2).all() and targets.abs().max() < 1.5)
        slopes = self._gradient / self._scores
        on_line = torch.isclose(slopes, slopes.nanmedian(), rtol=0.02, atol=0).sum(1)
        return self.classes == 2 or bool((on_line >= self.classes - 1).all())

    def clear_classes(self) -> Tensor:
        """The one class that each row is trained toward, or -1 where the gradient does not tell."""
        second = self._gradient.scatter(1, self.lowest_class[:, None], torch.inf).amin(1)
        clear = (self._lowest < 0) & (second > _STRONG_SECOND * self._lowest)
        return torch.where(clear & (~self._is_sure | (self.lowest_class == self._predicted)), self.lowest_class, -1)

    def agreement(self, classes: Tensor) -> tuple[int, int]:
        """The rows that are trained toward these classes or have learnt them, and all the rows that can tell."""
        learnt = self._is_sure & (self._predicted == classes) & (not self.has_one_output)
        counted = learnt | (self._lowest < 0)
        return int((counted & (learnt | (self.lowest_class == classes))).sum()), int(counted.sum())

    def has_other_targets(self, classes: Tensor) -> bool:
        """Whether many rows are trained toward a second class, or not toward their own. Learnt rows cannot tell."""
        own, known = self._own(classes)
        unsure = (self._log_probability.gather(1, own) < math.log(0.5)) & known
        lowest_other = self._gradient.scatter(1, own, torch.inf).amin(1, keepdim=True)
        is_strong = lowest_other < _STRONG_SECOND * self._gradient.gather(1, own)
        diverted = int((unsure & (lowest_other < 0) & is_strong).sum())
        return diverted >= 2 and diverted > 0.3 * int(unsure.sum())

    def favours_a_second_class(self, classes: Tensor) -> bool:
        """This test works on learnt rows too, but distillation meets it as well.

        Under a loss with one label, smoothed or not, no wrong class is pulled up harder than the least likely one.
        """
        own, known = self._own(classes)
        least_likely = self._log_probability.scatter(1, own, torch.inf).argmin(1, keepdim=True)
        floor = self._gradient.gather(1, least_likely).clamp(max=0)
        margin = _STRONG_SECOND * self._gradient.abs().amax(1, keepdim=True)
        favoured = int((known & (self._gradient.scatter(1, own, torch.inf).amin(1, True) < floor - margin)).sum())
        return favoured >= max(2, 0.1 * len(classes))

    def _own(self, classes: Tensor) -> tuple[Tensor, Tensor]:
        """As columns: the classes within the range, and which of them were in it."""
        classes = classes.reshape(-1, 1).long().cpu()
        own = classes.clamp(0, self.classes - 1)
        return own, own == classes
