"""Finds the class scores of a loop with a hand-written loss, by the gradient that reaches them."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wlab.integrations.data.class_gradients import ClassGradient, is_probability
from wlab.integrations.data.fetched_batch import FetchedBatch, Key
from wlab.integrations.data.label_column import Table, candidates, shift_of
from wlab.surgery.tracing.tracer import tensors_in

Source = int | nn.Module  # a position among the tensors that the model returns, or a module within the model
_LAST_MODULES = 4  # whose outputs are considered
_SIGNIFICANT = 3.9  # standard deviations above the agreement that chance would give
_SIGNIFICANT_BITS = 12  # of evidence for a table of labels, from those that came again with the same class


class Found(NamedTuple):
    source: Source
    key: Key
    mapping: int | Table  # from labels to classes: a shift, or a table


class ClassScores:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.source: Source | None = None
        self.probability = False
        self.searching = False  # among the model's modules too
        self._outputs: deque[tuple[nn.Module, Tensor]] = deque(maxlen=_LAST_MODULES)
        # Over recent batches. By shift: the rows that agreed, and all rows. And the tables, with their rows.
        self._tallies: dict[tuple[Source, Key, int], tuple[int, int]] = {}
        self._tables: dict[tuple[Source, Key], tuple[Table, int]] = {}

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

    def use(self, source: Source, scores: Tensor) -> None:
        self.source, self.probability = source, is_probability(scores)

    def search(self, batch: FetchedBatch, gradients: dict[Source, ClassGradient]) -> Found | None:
        """Compare one step's gradients with each column of its batch. It may take a few steps to be sure."""
        columns = {key: labels for key, column in candidates(batch).items() if (labels := _whole(column)) is not None}
        for source, gradient in gradients.items():
            mappings = {key: self._mapping((source, key), gradient, labels) for key, labels in columns.items()}
            if fitting := [(*mapping, key) for key, mapping in mappings.items() if mapping]:
                _, mapping, key = max(fitting, key=lambda fit: fit[0])
                return Found(source, key, mapping)
        return None

    def _mapping(
        self, place: tuple[Source, Key], gradient: ClassGradient, labels: Tensor
    ) -> tuple[float, int | Table] | None:
        """How these labels give the classes, and how sure that is. A shift is surer than any table."""
        if gradient.has_one_output and len(labels.unique()) > 2:  # a regression
            return None
        table, rows = self._extend_table(place, labels, gradient.clear_classes())
        repeats = rows - len(table)
        if len(set(table.values())) > 1 and shift_of(table) is None and repeats >= len(table):
            is_sure = repeats * math.log2(len(set(table.values()))) >= _SIGNIFICANT_BITS
            return (0.0, table) if is_sure else None
        shifts = {0, int((gradient.lowest_class - labels).mode().values)} if len(labels.unique()) > 1 else {0}
        scores = [(self._tally((*place, shift), gradient, labels + shift), shift) for shift in sorted(shifts, key=abs)]
        best = max(scores, key=lambda pair: pair[0])
        return best if best[0] > _SIGNIFICANT else None

    def _extend_table(self, place: tuple[Source, Key], labels: Tensor, classes: Tensor) -> tuple[Table, int]:
        """It starts anew whenever a label is trained as a second class."""
        table, rows = self._tables.pop(place, ({}, 0))
        pairs = [(label, trained) for label, trained in zip(labels.tolist(), classes.tolist()) if trained >= 0]
        if any(table.setdefault(label, trained) != trained for label, trained in pairs):
            return {}, 0
        self._tables[place] = table, rows + len(pairs)
        return self._tables[place]

    def _tally(self, guess: tuple[Source, Key, int], gradient: ClassGradient, classes: Tensor) -> float:
        """By how many standard deviations the agreement of an unbroken series of batches is above chance."""
        earlier_agreed, earlier_rows = self._tallies.pop(guess, (0, 0))
        agreed, rows = gradient.agreement(classes)
        chance = 1 / gradient.classes
        # A regression toward 0 and 1 agrees for most rows, so one output must agree for nearly all.
        needed = 0.95 if gradient.has_one_output else chance + 0.6 * (1 - chance)
        if not rows or agreed < needed * rows:
            return 0.0
        agreed, rows = self._tallies[guess] = agreed + earlier_agreed, rows + earlier_rows
        return (agreed - rows * chance) / math.sqrt(rows * chance * (1 - chance)) if agreed >= 4 else 0.0


def _whole(column: Tensor) -> Tensor | None:
    """None unless the column holds whole numbers."""
    labels = column.reshape(-1).real.cpu().long()
    return labels if labels.to(column).equal(column.reshape(-1)) else None


def _may_be_a_head(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
        return False
    is_layer_or_block = isinstance(module, nn.Linear) or bool(module._modules)
    return is_layer_or_block and any(parameter.requires_grad for parameter in module.parameters())
