"""Turns finished steps into metrics and sample records.

Small outputs are kept for a moment and judged many steps at once, which costs a fraction of doing so at each step.
"""

import math
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wlab.engine.data.sample_records import SampleResults
from wlab.engine.training.state import State
from wlab.engine.training.task import Forward, scores_of
from wlab.surgery.layers import Ints

_MOST_ELEMENTS = 2**18
_MOST_SECONDS = 0.7


class StepResult(NamedTuple):
    step: int
    age: int
    ids: Ints | None
    size: int
    metrics: dict[str, float]
    scores: Tensor | None
    target: Tensor | None
    losses: Tensor | None

    @classmethod
    def of(
        cls, step: int, age: int, ids: Ints | None, size: int, metrics: dict[str, float], result: Forward
    ) -> "StepResult":
        scores = scores_of(result.output)
        target = result.target.detach() if isinstance(result.target, Tensor) else None
        return cls(step, age, ids, size, metrics, None if scores is None else scores.detach(), target, result.losses)

    @property
    def form(self) -> list[Any]:
        """Steps of one form can be judged together."""
        shapes = [t if t is None else t.shape for t in (self.scores, self.target, self.losses)]
        return [self.ids is None, self.size, *shapes]


def accuracy(results: SampleResults) -> tuple[int, int]:
    """How many samples were right, and how many had a class."""
    (right,), (known,) = _accuracies(results, np.array([sys.maxsize]))
    return right, known


def _accuracies(results: SampleResults, ends: Ints) -> list[list[int]]:
    """The same for each stretch of rows."""
    if results.labels is None or results.predictions is None:
        return [[0] * len(ends)] * 2
    masks = (results.labels == results.predictions, results.labels >= 0)
    return [np.diff(np.searchsorted(np.flatnonzero(mask), ends), prepend=0).tolist() for mask in masks]


class StepMetrics:
    def __init__(self, state: State, record: Callable[[int, int, dict[str, float]], None]) -> None:
        """`record` gets the step, the number of samples seen, and the metrics."""
        self._state, self._task, self._samples, self._record = state, state.task, state.train, record
        self._steps: list[StepResult] = []
        self._form: list[Any] = []
        self._each = 0  # elements that a step of that form keeps alive
        self._due = 0.0

    def add(self, step: StepResult) -> None:
        form = step.form
        if () in form[2:4]:  # no row for each sample
            form = (step := step._replace(scores=None, target=None)).form
        if form != self._form:
            self.flush()
            self._form, self._each = form, sum(math.prod(shape or ()) for shape in form[2:4])
        self._steps.append(step)
        if len(self._steps) * self._each > _MOST_ELEMENTS or time.monotonic() > self._due:
            self.flush()

    def flush(self) -> None:
        steps, self._steps = self._steps, []
        self._due = time.monotonic() + _MOST_SECONDS
        if not steps:
            return
        scores, target, losses = (
            column[0] if column[0] is None or len(steps) == 1 else torch.cat(column)
            for column in zip(*((s.scores, s.target, s.losses) for s in steps))
        )
        ids = None if steps[0].ids is None else np.concatenate([s.ids for s in steps])
        results = self._task.judge(Forward(torch.empty(()), scores, target, losses), ids)
        if ids is not None:
            self._samples.record(ids, results)
        ends = np.cumsum([step.size if step.target is None else step.target.shape[0] for step in steps])
        for step, right, known in zip(steps, *_accuracies(results, ends)):
            self._publish(
                step.step, step.age, {"train-acc": 100 * right / known} | step.metrics if known else step.metrics
            )

    def record_now(self, metrics: dict[str, float]) -> None:
        """Record metrics that are not a step's own, such as an evaluation's, at the present step."""
        self._publish(self._state.step, self._state.age, metrics)

    def record_size(self, *, always: bool = False) -> None:
        """Record the number of parameters if it has changed, or `always`, as at the start of a branch."""
        parameters = self._state.count_parameters()
        if always or parameters != self._state.metrics["model-params"]:
            self.record_now({"model-params": parameters})

    def _publish(self, step: int, age: int, metrics: dict[str, float]) -> None:
        self._state.metrics = self._state.metrics | metrics  # a new dict, since a published status shares the old one
        self._record(step, age, metrics)
