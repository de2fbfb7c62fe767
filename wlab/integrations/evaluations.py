"""Reads eval-loss and eval-acc off the evaluation that a user's own loop does. It runs nothing of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from wlab.engine.api import Forward, accuracy, scores_of
from wlab.integrations.loop_task import LoopTask
from wlab.integrations.loss_ops import SUM, Loss
from wlab.integrations.sample_ids import TrackedLoader


class Evaluations:
    """It follows the first other dataset on which the model runs without gradients."""

    def __init__(self, task: LoopTask, emit: Callable[[dict[str, float]], None], in_order: Callable[[], bool]) -> None:
        self._task, self._emit, self._in_order = task, emit, in_order
        self._data: object = None
        self._tracked: TrackedLoader | None = None  # that was last fetched from
        self._scores: Tensor | None = None
        self._target: Tensor | None = None
        self._size = 1
        self._losses: list[Tensor] = []  # each a mean over the batch
        self._own_loss: Tensor | None = None  # that came with the model's output
        self._sums = np.zeros(4)  # losses and their number, right answers and their number

    def fetches(self, tracked: TrackedLoader | None) -> None:
        """With None, the pass is over."""
        self._add()
        if tracked is not self._tracked and self._sums.any():
            (loss, losses, right, known), self._sums = self._sums.tolist(), np.zeros(4)
            metrics = {"eval-loss": loss / losses} if losses else {}
            self._emit(metrics | ({"eval-acc": 100 * right / known} if known else {}))
        self._tracked = tracked

    def left(self, output: Any) -> None:
        if (tracked := self._tracked) is None or self._data not in (None, id(tracked.dataset)):
            return
        if self._scores is None and tracked.held:
            fetched = tracked.held.popleft()
            self._data, self._target, self._size = id(tracked.dataset), fetched.target, fetched.size
        elif self._scores is None:
            return
        self._scores, self._own_loss = scores_of(output), getattr(output, "loss", None)  # of the batch's last call

    def loss(self, loss: Loss, result: Tensor) -> None:
        if self._tracked and loss.reduction is not None and len(self._losses) < 2:
            self._losses.append(result / self._size if loss.reduction == SUM else result.mean())

    def _add(self) -> None:
        scores, target, losses = self._scores, self._target, self._losses
        self._scores, self._target, self._losses = None, None, []
        if scores is None:
            return
        if len(losses := [self._own_loss] if isinstance(self._own_loss, Tensor) else losses) == 1:
            self._sums[:2] += float(losses[0].mean()) * self._size, self._size
        width = 1 if self._task.classes == 2 and scores.shape[1:] != (2,) else self._task.classes
        if target is not None and self._in_order() and width and scores.numel() == width * target.numel():
            results = self._task.judge(Forward(scores, scores.reshape(-1, width), target.reshape(-1), None))
            self._sums[2:] += accuracy(results)
