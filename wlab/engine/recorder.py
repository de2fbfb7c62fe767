"""Turns finished steps into metrics and sample records.

Small outputs are kept for a moment and judged many steps at once, which costs a fraction of doing so at each step.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wlab.engine.samples import Samples
from wlab.engine.task import Forward, Task, Verdict, scores_of
from wlab.surgery.layers import Ints

_MOST_ELEMENTS = 2**18
_MOST_SECONDS = 0.2


class Finished(NamedTuple):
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
    ) -> "Finished":
        scores = scores_of(result.output)
        target = result.target.detach() if isinstance(result.target, Tensor) else None
        return cls(step, age, ids, size, metrics, None if scores is None else scores.detach(), target, result.losses)

    @property
    def form(self) -> list[object]:
        tensors = (self.scores, self.target, self.losses)
        return [self.ids is None, *(t if t is None else (t.shape[1:], t.shape[0] == self.size) for t in tensors)]


def accuracy(verdict: Verdict, rows: slice = slice(None)) -> tuple[int, int]:
    """How many samples were right, and how many had a class."""
    if verdict.labels is None or verdict.predictions is None:
        return 0, 0
    labels = verdict.labels[rows]
    return int(np.count_nonzero(labels == verdict.predictions[rows])), int(np.count_nonzero(labels >= 0))


class Recorder:
    def __init__(self, task: Task, samples: Samples, emit: Callable[[int, int, dict[str, float]], None]) -> None:
        self._task, self._samples, self._emit = task, samples, emit
        self._steps: list[Finished] = []
        self._elements = 0
        self._due = 0.0

    def add(self, step: Finished) -> None:
        if any(t is not None and t.ndim == 0 for t in (step.scores, step.target)):
            step = step._replace(scores=None, target=None)
        if self._steps and step.form != self._steps[0].form:
            self.flush()
        self._steps.append(step)
        self._elements += sum(t.numel() for t in (step.scores, step.target) if t is not None)
        if self._elements > _MOST_ELEMENTS or time.monotonic() > self._due:
            self.flush()

    def flush(self) -> None:
        steps, self._steps, self._elements = self._steps, [], 0
        self._due = time.monotonic() + _MOST_SECONDS
        if not steps:
            return
        scores, target, losses = (
            column[0] if column[0] is None or len(steps) == 1 else torch.cat(column)
            for column in zip(*((s.scores, s.target, s.losses) for s in steps))
        )
        ids = None if steps[0].ids is None else np.concatenate([s.ids for s in steps])
        verdict = self._task.judge(Forward(torch.empty(()), scores, target, losses), ids)
        if ids is not None:
            self._samples.record(ids, verdict)
        start = 0
        for step in steps:
            rows = step.size if step.target is None else len(step.target)
            right, known = accuracy(verdict, slice(start, start + rows))
            start += rows
            self._emit(step.step, step.age, ({"train-acc": 100 * right / known} if known else {}) | step.metrics)
