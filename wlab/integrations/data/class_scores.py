"""Finds the class scores of a loop with a hand-written loss, by the gradient that reaches them.

Whatever the loss, the gradient of a row of scores is lowest at the class that the row is trained toward.
"""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wlab.integrations.data.fetched_batch import FetchedBatch, Key
from wlab.integrations.data.label_column import candidates
from wlab.surgery.tracing.tracer import tensors_in

Source = int | nn.Module  # a position among the tensors that the model returns, or a module within the model
_LAST_MODULES = 4  # whose outputs are considered
_SIGNIFICANT = 3.9  # standard deviations above the agreement that chance would give
_STRONG_SECOND = 0.1  # of the lowest entry of a gradient


class Found(NamedTuple):
    source: Source
    key: Key
    shift: int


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


def _by_class(gradient: Tensor) -> Tensor:
    gradient = gradient.detach().float().reshape(len(gradient), -1).cpu()
    return torch.cat([-gradient, gradient], 1) if gradient.shape[1] == 1 else gradient


def has_other_targets(gradient: Tensor, log_probability: Tensor, classes: Tensor) -> bool:
    """Whether many rows are trained toward a second class, or not toward their own. Learnt rows cannot tell."""
    gradient, classes = _by_class(gradient), classes.reshape(-1, 1).long().cpu()
    known = classes.clamp(0, gradient.shape[1] - 1)
    unsure = (log_probability.cpu().gather(1, known) < math.log(0.5)) & (classes == known)
    own, lowest_other = gradient.gather(1, known), gradient.scatter(1, known, torch.inf).amin(1, keepdim=True)
    diverted = int((unsure & (lowest_other < 0) & (lowest_other < _STRONG_SECOND * own)).sum())
    return diverted >= 2 and diverted > 0.3 * int(unsure.sum())


class ClassScores:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.source: Source | None = None
        self.probability = False
        self.searching = False  # among the model's modules too
        self._outputs: deque[tuple[nn.Module, Tensor]] = deque(maxlen=_LAST_MODULES)
        self._tallies: dict[Found, tuple[int, int]] = {}  # rows that agreed, and rows, over recent batches

    def capturing(self) -> AbstractContextManager[None]:
        """Wraps a forward pass. A task module may return only its loss, and then the scores are a submodule's."""
        if isinstance(self.source, nn.Module):
            return self._hooks_on([self.source])
        if self.source is None and self.searching:
            return self._hooks_on([m for m in self._model.modules() if m is not self._model and _may_be_a_head(m)])
        return nullcontext()

    @contextmanager
    def _hooks_on(self, modules: list[nn.Module]) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(module.register_forward_hook(self._keep))
            yield

    def _keep(self, module: nn.Module, args: object, output: object) -> None:
        if isinstance(output, Tensor) and output.ndim in (1, 2):
            self._outputs.append((module, output))

    def take(self, output: Any, size: int) -> dict[Source, Tensor]:
        """The tensors of the last forward pass that could be the scores, the likeliest first."""
        found: dict[Source, Tensor] = dict(enumerate(tensors_in(output)))
        while self._outputs:
            found.setdefault(*self._outputs.pop())
        if self.source is not None:
            found = {source: tensor for source, tensor in found.items() if source == self.source}
        return {
            source: tensor
            for source, tensor in found.items()
            if tensor.ndim in (1, 2) and len(tensor) == size and tensor.is_floating_point()
        }

    def forget(self) -> None:
        self._outputs.clear()

    def search(
        self, batch: FetchedBatch, scores: dict[Source, Tensor], gradients: dict[Source, Tensor]
    ) -> Found | None:
        """Compare one step's gradients with each column of its batch. It may take a few steps to be sure."""
        tallies, best, best_score = {}, None, _SIGNIFICANT
        for source, tensor in scores.items():
            if source not in gradients or not gradients[source].isfinite().all():
                continue
            gradient = _by_class(gradients[source])
            chance = 1 / gradient.shape[1]
            for guess, agreed, rows in _agreements(source, tensor, gradient, batch):
                # A regression toward 0 and 1 agrees for most rows, so one output must agree for nearly all.
                needed = 0.95 if tensor.numel() == len(tensor) else chance + 0.6 * (1 - chance)
                if rows and agreed >= needed * rows:
                    earlier_agreed, earlier_rows = self._tallies.get(guess, (0, 0))
                    agreed, rows = tallies[guess] = agreed + earlier_agreed, rows + earlier_rows
                    score = (agreed - rows * chance) / math.sqrt(rows * chance * (1 - chance))
                    if score > best_score and agreed >= 4 and (best is None or best.source == source):
                        best, best_score = guess, score
        self._tallies = tallies
        if best:
            self.source, self.probability = best.source, is_probability(scores[best.source])
        return best


def _agreements(
    source: Source, scores: Tensor, gradient: Tensor, batch: FetchedBatch
) -> Iterator[tuple[Found, int, int]]:
    """For each column and shift, the rows that are trained toward their label or have learnt it, and all rows."""
    lowest, trained_toward = gradient.min(1)
    confidence, predicted = log_probabilities(scores, probability=is_probability(scores)).cpu().max(1)
    is_sure = (confidence > math.log(0.8)) & (scores.numel() > len(scores))
    for key, column in candidates(batch).items():
        labels = column.reshape(-1).real.cpu().long()
        if not labels.to(column).equal(column.reshape(-1)):  # they are no whole numbers
            continue
        shifts = {0}
        if len(labels.unique()) > 1:
            shifts.add(int((trained_toward - labels).mode().values))
        for shift in sorted(shifts, key=abs):
            learnt = is_sure & (predicted == labels + shift)
            counted = learnt | (lowest < 0)
            agreed = counted & (learnt | (trained_toward == labels + shift))
            yield Found(source, key, shift), int(agreed.sum()), int(counted.sum())


def _may_be_a_head(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
        return False
    is_layer_or_block = isinstance(module, nn.Linear) or bool(module._modules)
    return is_layer_or_block and any(parameter.requires_grad for parameter in module.parameters())
