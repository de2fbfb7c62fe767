"""Turns finished steps into metrics and sample records.

Small outputs are buffered for a moment and processed many steps at once, which costs far less than at each step.
"""

import math
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wlab.engine.data.sample_records import SampleResults
from wlab.engine.data.step_samples import StepSamples
from wlab.engine.training.budget import Budget
from wlab.engine.training.state import State
from wlab.engine.training.task import Forward, scores_of
from wlab.engine.training.tokens.sequences import Pass, Sequences
from wlab.engine.training.tokens.texts import Texts
from wlab.health import PREFIX
from wlab.storage.metrics_log import MetricsLog, StepPoints
from wlab.surgery.layers import Ints
from wlab.vision.pixel_counter import pixel_metrics

_MAX_ELEMENTS = 2**18  # of the buffered steps' scores and targets
_NO_LOSS = torch.empty(())


class StepResult(NamedTuple):
    step: int
    age: int
    ids: Ints | None
    size: int
    metrics: dict[str, float]
    scores: Tensor | None
    target: Tensor | None
    losses: Tensor | None
    sample_loss: Callable[[Tensor, Tensor], Tensor] | None = None
    tokens: Sequence[Pass | Sequences] = ()  # of each pass
    pixels: Sequence[NDArray[np.int64]] = ()  # a segmentation's counts, which are there after the device's sync
    judged: SampleResults | None = None  # in place of scores that are too large to buffer

    @classmethod
    def of(
        cls, step: int, age: int, ids: Ints | None, size: int, metrics: dict[str, float], result: Forward
    ) -> "StepResult":
        scores, target, losses = _kept(scores_of(result.output)), _kept(result.target), _kept(result.losses)
        return cls(step, age, ids, size, metrics, scores, target, losses, result.sample_loss)

    def copied(self) -> "StepResult":
        """With tensors of its own. One that is too large to be buffered is scored before the next step anyway."""
        scores, target, losses = (
            tensor if tensor is None or tensor.numel() > _MAX_ELEMENTS else tensor.clone()
            for tensor in (self.scores, self.target, self.losses)
        )
        return self._replace(scores=scores, target=target, losses=losses)

    @property
    def signature(self) -> list[Any]:
        """Steps with the same signature can be concatenated."""
        scores, target, losses = self.scores, self.target, self.losses
        return [
            self.ids is None,
            self.size,
            None if scores is None else scores.shape,
            None if target is None else target.shape,
            None if losses is None else losses.shape,
            self.sample_loss,
            self.judged and [values is None for values in self.judged],
        ]


def arranged(state: State, step: StepResult) -> tuple[StepResult, list[Sequences]]:
    """Sort a step's tokens into samples, which gives it their losses. Call this after the device's sync."""
    passes = [each if isinstance(each, Sequences) else state.tokens.order.arrange(each) for each in step.tokens]
    losses = [found for each in passes if (found := each.sample_losses) is not None]
    if step.losses is None and losses and sum(map(len, losses)) == step.size:
        state.task.has_sample_losses = True
        step = step._replace(losses=torch.from_numpy(np.concatenate(losses)))
    return step._replace(tokens=passes), passes


def perplexity(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf if loss > 0 else math.nan


def _kept(tensor: object) -> Tensor | None:
    if tensor is None or not isinstance(tensor, Tensor):
        return None
    if not tensor.is_cpu:  # CUDA graphs reuse an output's memory
        return tensor.detach().clone()
    return tensor.detach() if tensor.requires_grad else tensor


def accuracy(results: SampleResults) -> tuple[int, int]:
    """The number of correct predictions, and the number of samples that have a class label."""
    (correct,), (labelled,) = _accuracies(results, np.array([sys.maxsize]))
    return correct, labelled


def _accuracies(results: SampleResults, ends: Ints) -> list[list[int]]:
    """The two counts of `accuracy` for consecutive ranges of rows, which end at `ends`."""
    if results.labels is None or results.predictions is None:
        return [[0] * len(ends)] * 2
    masks = (results.labels == results.predictions, results.labels >= 0)
    return [np.diff(np.searchsorted(np.flatnonzero(mask), ends), prepend=0).tolist() for mask in masks]


class StepMetrics:
    def __init__(self, state: State, metrics_log: MetricsLog) -> None:
        self._state, self._metrics_log = state, metrics_log
        self.step_samples, self.texts = StepSamples(), Texts()
        self._task, self._samples = state.task, state.train
        self._loss_is_token_mean = False  # by its value, as when a script divides a sum by the number of tokens
        self.lock = threading.RLock()  # for whoever writes records, since another thread does so during a stall
        self._steps: list[StepResult] = []
        self._signature: list[Any] = []
        self._elements_per_step = 0  # that a buffered step keeps in memory
        self._budget, self._due = Budget(0.002, shortest=0.5, longest=1.5), 0.0
        self._logged: set[str] = set()  # a script's own train-miou takes the place of wlab's
        self.recorded: Callable[[], object] = lambda: None  # called after `record_now`
        self._samples.record_buffered = self.flush

    def buffered_loss(self, step: int) -> dict[str, float]:
        """The loss of this step, if it is not recorded yet. For any thread."""
        newest = (each.metrics for each in self._steps[-2:] if each.step == step)
        return {name: value for metrics in newest for name, value in metrics.items() if name == "train-loss"}

    @property
    def is_on_host(self) -> bool:
        """Whether the buffered steps can be scored without a device."""
        tensors = (tensor for step in self._steps for tensor in (step.scores, step.target, step.losses))
        return all(tensor is None or tensor.is_cpu for tensor in tensors)

    def add(self, step: StepResult) -> None:
        with self.lock:
            self._add(step)

    def _add(self, step: StepResult) -> None:
        if step.tokens:
            step = self._with_tokens(step)
        if step.pixels:
            figures = {f"train-{name}": value for name, value in pixel_metrics(np.sum(step.pixels, axis=0)).items()}
            step = step._replace(metrics={n: v for n, v in figures.items() if n not in self._logged} | step.metrics)
        if step.scores is not None and step.scores.numel() > _MAX_ELEMENTS and self._task.classes:
            judged = self._task.judge(
                Forward(_NO_LOSS, step.scores, step.target, step.losses, step.sample_loss), step.ids
            )
            step = step._replace(scores=None, losses=None, sample_loss=None, judged=judged)
        signature = step.signature
        if () in signature[2:4]:  # the scores or the target are a scalar, with no row for each sample
            step = step._replace(scores=None, target=None)
            signature = step.signature
        if signature != self._signature:
            self.flush()
            self._signature = signature
            self._elements_per_step = sum(math.prod(shape or ()) for shape in signature[2:4])
        self._steps.append(step)
        if len(self._steps) * self._elements_per_step > _MAX_ELEMENTS or time.monotonic() > self._due:
            with self._budget.spending():
                self.flush()

    def _with_tokens(self, step: StepResult) -> StepResult:
        step, passes = arranged(self._state, step)
        self._state.tokens.count(passes)
        if self._metrics_log.aside is None:
            for each in passes:
                matched = each if self._samples.in_order else each._replace(ids=None)
                self.texts.add(self._metrics_log.branch, step.step, matched)
        if predicted := sum(each.predicted for each in passes):
            loss = sum(each.loss_sum for each in passes) / predicted
            self._loss_is_token_mean = math.isclose(step.metrics.get("train-loss", math.nan), loss, rel_tol=1e-4)
            self._metrics_log.record_health(step.step, step.age, {"train-perplexity": perplexity(loss)})
        return step._replace(tokens=())

    def flush(self) -> None:
        with self.lock:
            self._flush()

    def _flush(self) -> None:
        steps, self._steps = self._steps, []
        self._due = time.monotonic() + self._budget.interval
        if not steps:
            return
        scores, target, losses = (
            column[0] if column[0] is None or len(steps) == 1 else torch.cat(column)
            for column in zip(*((s.scores, s.target, s.losses) for s in steps))
        )
        ids = None if steps[0].ids is None else np.concatenate([s.ids for s in steps])
        if judged := [step.judged for step in steps if step.judged]:
            results = SampleResults.joined(judged)
        else:
            results = self._task.judge(Forward(_NO_LOSS, scores, target, losses, steps[0].sample_loss), ids)
        if ids is not None:
            self._samples.record(ids, results)
            sizes, known = [len(s.ids) for s in steps if s.ids is not None], results if self._samples.in_order else None
            self.step_samples.add(self._metrics_log.branch, steps[0].step, sizes, ids, known)
        ends = np.cumsum([step.size if step.target is None else step.target.shape[0] for step in steps])
        points = [
            (step.step, step.age, {"train-acc": 100 * correct / labelled} | step.metrics if labelled else step.metrics)
            for step, correct, labelled in zip(steps, *_accuracies(results, ends))
        ]
        self._publish(points)

    def record_now(self, metrics: dict[str, float]) -> None:
        """Record metrics that are not a step's own, such as an evaluation's, at the present step."""
        state = self._state
        with self.lock:
            self._logged |= metrics.keys()
            self._publish([(state.step, state.age, metrics)])
            self.recorded()
            is_mean = self._loss_is_token_mean or state.task.loss_is_cross_entropy
            if "eval-loss" in metrics and state.tokens.is_language_model and is_mean:
                self._metrics_log.record_health(
                    state.step, state.age, {"eval-perplexity": perplexity(metrics["eval-loss"])}
                )

    def record_size(self, *, always: bool = False) -> None:
        """Record the number of parameters if it has changed, or `always`, as at the start of a branch."""
        parameters = self._state.count_parameters()
        if always or parameters != self._state.metrics["model-params"]:
            self.record_now({"model-params": parameters})

    def _publish(self, steps: list[StepPoints]) -> None:
        latest = {name: value for *_, metrics in steps for name, value in metrics.items()}
        self._state.set_metrics({name: value for name, value in latest.items() if not name.startswith(PREFIX)})
        self._metrics_log.record_steps(steps)
