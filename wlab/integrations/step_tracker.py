"""Follows a user's own loop, and calls the step boundary for it.

A step runs from a first forward pass to `optimizer.step()`, with a part for each batch that was backpropagated. The
boundary comes with the next fetch, so that the loop's scheduler and logging have run; or at once, if no fetch will
come ahead of the next forward pass.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from wlab.engine.api import (
    Batch,
    Fault,
    Faulted,
    Forward,
    Interrupted,
    RankLost,
    Run,
    WorkerRun,
    join_results,
    reordered_note,
    scores_of,
)
from wlab.integrations.batch_filter import BatchFilter
from wlab.integrations.loop_task import Call, LoopTask
from wlab.integrations.loss_ops import MEAN, Loss
from wlab.integrations.parallel_wrappers import is_sharded
from wlab.integrations.sample_ids import FetchedBatch, alike
from wlab.surgery.combined_optimizer import trained_by
from wlab.surgery.rng import fork_rng
from wlab.surgery.tracing.tracer import tensors_in
from wlab.surgery.transaction import Transaction
from wlab.text import Note

MOST_SKIPS = 20  # updates in a row that a GradScaler may leave out
_NO_SAMPLE_LOSS = Note(
    "There is no per-sample loss: no single torch loss, with a value for each sample, was seen in a step.",
    "no_sample_losses",
)


class _Part(NamedTuple):
    batch: Batch
    result: Forward  # its loss is what was backpropagated
    mean: Tensor | None  # the value of its torch loss
    fetched: FetchedBatch | None
    trusted: bool  # no denied sample is in it


class StepTracker:
    def __init__(
        self,
        run: Run | WorkerRun,
        task: LoopTask,
        optimizer: Optimizer,
        batch_filter: BatchFilter,
        stop: Callable[[], object],
    ) -> None:
        self.run, self.task, self.optimizer, self.batch_filter, self._stop = run, task, optimizer, batch_filter, stop
        self._state, self._lead = run.state, run if isinstance(run, Run) else None
        self._sharded = is_sharded(task.model)
        self.due, self.begun = True, False  # the boundary; the step
        self.blind = False  # the model's call is hidden in compiled code
        self._new_calls = self._accumulates = self._traced = False
        self.closed = False
        self._lessons = 8  # batches that may still show that the task has classes, or that the loop reorders them
        self._pass: object = None
        self._skips = 0
        self._parts: list[_Part] = []
        self._batch: Batch | None = None  # set while the update is being made
        self._call: Call | None = None
        self._output: Any = None
        self._losses: list[tuple[Loss, Tensor]] = []

    def boundary(self) -> None:
        if not self.due:
            return
        self.due, state = False, self._state
        if self._new_calls:
            self._new_calls = False
            state.network.trace_new_calls()
            with Transaction() as tx:
                state.network.set_rates(tx, {})
        if not self.run.between_steps():
            self._stop()
        self.batch_filter.rewrite_held()
        self.run.step_hooks.timer.begin()

    def new_pass(self) -> None:
        """Over the training data. Since the last forward pass the loop may have loaded other weights."""
        if not self._parts and not self._skips:
            self.begun = False
            self.run.step_hooks.timer.begin()

    def begin(self, call: Call | None = None) -> None:
        self.boundary()
        if self.closed:  # a Trainer takes one more step after a stop
            return
        if not self.begun:
            self.begun, self._traced = True, False
            self.run.begin_step()
        if call and self._lead and not self._sharded and (not self._traced or self._lead.debugger.closely):
            self._show(self._lead, call)

    def _show(self, run: Run, call: Call) -> None:
        """To the debugger."""
        fetched = self.batch_filter.peek(call) if run.debugger.closely else None
        batch = Batch((call.args, call.kwargs, None), fetched.ids if fetched else None, fetched.size if fetched else 1)
        if self._traced:
            run.next_micro_batch(batch)
        else:
            self.task.saw(call, None, direct=False)
            run.debugger.abandon()
            run.debugger.begin(batch)
        self._traced = True

    def enters(self, call: Call) -> AbstractContextManager[None]:
        """A forward pass with gradients."""
        if call.module not in self.task.examples and not self._sharded:
            self.task.learn(call, call.size)
            self._new_calls = True
        self.blind = False
        self.begin(call)
        self._call = call
        return self.run.step_hooks.measured() if call.module.training and not self.closed else nullcontext()

    def left(self, output: Any) -> None:
        self._output = output

    def forget(self) -> None:
        """What has run since the last backward pass is not part of a step."""
        self._call, self._output, self._losses = None, None, []

    def loss(self, loss: Loss, result: Tensor) -> None:
        if result.requires_grad and loss.reduction is not None and len(self._losses) < 2:
            self._losses.append((loss, result))

    def backward(self, value: Tensor) -> None:
        call, output, losses = self._call, self._output, self._losses
        self.forget()
        if call is None and self.blind and self.batch_filter.last is not None:
            call = self.task.guess(self.batch_filter.last)
        if call is None:  # another model's, or a second one through the same graph
            return
        self.begin(call if self.blind else None)
        loss, result = losses[0] if len(losses) == 1 else (None, None)
        scores, target = loss.args[:2] if loss else (scores_of(output), None)
        own = scores_of(output)
        direct = loss is not None and own is not None and (own is scores or getattr(output, "loss", None) is not None)
        self.task.saw(call, loss and loss.detached(), direct=direct)
        fetched, trusted = self.batch_filter.claim(call, target)
        if again := bool(self._parts and fetched and self._parts[-1].fetched is fetched):
            self._parts.pop()
        size = fetched.size if fetched else len(scores) if scores is not None and scores.ndim else call.size
        by_sample = loss.by_sample(size) if loss else None
        labels = target if loss else fetched.target if fetched and self._state.train.in_order else None
        if fetched and fetched.token is not self._pass:
            if self._pass is not None:
                self._state.observed_epoch += 1
            self._pass = fetched.token
        if self._lessons:
            self._lessons -= 1
            self._learn(scores, labels, loss, fetched, call)
        if self.task.classes is None or scores is None or labels is None or scores.shape[:1] != (size,):
            scores = labels = None
        batch = Batch((call.args, call.kwargs, target), fetched.ids if fetched else None, size)
        scores, labels = (t if t is None else t.detach().to(self.task.device) for t in (scores, labels))
        forward = Forward(value.detach().mean() if value.ndim else value.detach(), scores, labels, by_sample)
        mean = result.detach() if loss and result is not None and loss.reduction == MEAN and not again else None
        self._parts.append(_Part(batch, forward, mean, fetched, trusted))

    def _learn(self, scores: Any, labels: Any, loss: Loss | None, fetched: FetchedBatch | None, call: Call) -> None:
        samples = self._state.train
        if fetched and samples.in_order and fetched.reordered_in(tensors_in((call.args, call.kwargs, loss and labels))):
            samples.in_order = False
            self._lead.notes.append(reordered_note("loop")) if self._lead else None
        own = fetched is None or (fetched.target is not None and labels is not None and alike(fetched.target, labels))
        if self.task.classes is None and scores is not None and labels is not None and (own or not samples.in_order):
            self.task.classify(scores, labels, loss)

    def before_update(self) -> None:
        if self._batch or not self._parts:  # LBFGS calls its closure many times
            return
        if (overflow := getattr(self.optimizer, "found_inf", None)) is not None and overflow.item():
            return  # a fused optimizer leaves the update out by itself
        parts, self._parts, self._skips = self._parts, [], 0
        batch, result = self._joined(parts)
        try:
            if not all(part.trusted for part in parts):
                self.warn(f"Step {self._state.step + 1:,} makes no update: the loop held a batch with a denied sample.")
                raise Interrupted
            self.run.before_update(batch, result)
            self._batch = batch
        except RankLost as error:
            self._drop(error)
            self.boundary()
        except (Exception, Interrupted) as error:  # a value that is not finite: the run's fault
            self._drop(error)

    def _joined(self, parts: list[_Part]) -> tuple[Batch, Forward]:
        self._accumulates |= len(parts) > 1
        batches, results = [part.batch for part in parts], [part.result for part in parts]
        if self._accumulates:  # the loop has divided each loss by the number of parts, as a rule
            results = [p.result._replace(loss=p.result.loss * len(parts) if p.mean is None else p.mean) for p in parts]
        if len({tuple(value is None for value in result) for result in results}) > 1:
            results = [Forward(result.loss, None, None, None) for result in results]
        result, ids = join_results(results, batches), [b.ids for b in batches if b.ids is not None]
        if not self.task.has_sample_losses:
            self._note_sample_losses(result.losses is not None)
        every = None if len(ids) < len(batches) else ids[0] if len(ids) == 1 else np.concatenate(ids)
        return Batch(batches[-1].data, every, sum(b.size for b in batches), self._state.epoch, parts=batches), result

    def _note_sample_losses(self, seen: bool) -> None:
        self.task.has_sample_losses |= seen
        if self._lead and (_NO_SAMPLE_LOSS in self._lead.notes) == self.task.has_sample_losses:
            self._lead.notes.remove(_NO_SAMPLE_LOSS) if seen else self._lead.notes.append(_NO_SAMPLE_LOSS)

    def _drop(self, error: BaseException) -> None:
        """Without gradients, the update that follows changes nothing."""
        with fork_rng(device=self.task.device):
            self.run.abandon_step(error)
        for parameter in trained_by(self.optimizer):
            parameter.grad = None
        self.due, self.begun = True, False

    def after_update(self) -> None:
        if batch := self._batch:
            self.run.after_step(batch)
            self._batch, self._parts, self.due, self.begun = None, [], True, False
            self.forget()
        if not self.batch_filter.will_fetch:
            self.boundary()

    def scaler_updated(self) -> None:
        """If parts are left, the scaler has skipped their update."""
        if self._parts and not self._batch:
            self._parts, self._skips = [], self._skips + 1
            if self._skips >= MOST_SKIPS:
                step, self._skips = self._state.step + 1, 0
                words = f"Step {step:,}: the GradScaler skipped {MOST_SKIPS} updates in a row, so the gradients stay "
                self._drop(Faulted(Fault(step, words + "non-finite at any scale.")))

    def close(self) -> None:
        self.closed = True
        self.batch_filter.release()
        self._state.schedule.unscale_groups()
        if self._lead:
            self._lead.debugger.abandon()
            self._lead.close(save=not self.run.step_hooks.updating)  # otherwise some weights may have moved

    def warn(self, message: str) -> None:
        if self._lead:
            self._lead.history.log("warning", message)
