"""Reads eval-loss and eval-acc off the evaluation that a user's own loop does. It runs nothing of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wlab.engine.recorder import accuracy
from wlab.engine.task import Forward, scores_of
from wlab.integrations.calls import LoopTask
from wlab.integrations.losses import Loss
from wlab.integrations.tags import Tagger


class Evaluations:
    """It follows the first other dataset on which the model runs without gradients."""

    def __init__(self, task: LoopTask, emit: Callable[[dict[str, float]], None]) -> None:
        self._task, self._emit = task, emit
        self._data: object = None
        self._tagger: Tagger | None = None  # that was last fetched from
        self._scores: Tensor | None = None
        self._target: Tensor | None = None
        self._losses: list[Tensor | None] = []
        self._sums = np.zeros(4)  # losses and their number, right answers and their number

    def fetches(self, tagger: Tagger | None) -> None:
        """With None, the pass is over."""
        self._add()
        if tagger is not self._tagger and self._sums.any():
            (loss, losses, right, known), self._sums = self._sums.tolist(), np.zeros(4)
            metrics = {"eval-loss": loss / losses} if losses else {}
            self._emit(metrics | ({"eval-acc": 100 * right / known} if known else {}))
        self._tagger = tagger

    def left(self, output: Any) -> None:
        if (tagger := self._tagger) and tagger.held and self._data in (None, id(tagger.dataset)):
            self._data, self._scores = id(tagger.dataset), scores_of(output)
            self._target = tagger.held.popleft().target

    def loss(self, loss: Loss) -> None:
        if self._tagger and loss.reduction is not None and loss.args[0].ndim and len(self._losses) < 2:
            self._losses.append(loss.by_sample(len(loss.args[0])))

    def _add(self) -> None:
        scores, target, losses = self._scores, self._target, self._losses
        self._scores, self._target, self._losses = None, None, []
        if scores is None:
            return
        if len(losses) == 1 and losses[0] is not None:
            self._sums[:2] += float(losses[0].sum(dtype=torch.float32)), len(losses[0])
        width = 1 if self._task.classes == 2 and scores.shape[1:] != (2,) else self._task.classes
        if target is not None and width and scores.numel() == width * target.numel():
            verdict = self._task.judge(Forward(scores, scores.reshape(-1, width), target.reshape(-1), None))
            self._sums[2:] += accuracy(verdict)
