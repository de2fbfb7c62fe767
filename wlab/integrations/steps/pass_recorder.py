"""Notes the forward passes and losses of a user's own loop, and describes each backward pass by them."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wlab.engine.api import Batch, Call, Forward, State, TokenPass, scores_of, wait_for
from wlab.integrations.data.batch_matcher import BatchMatcher, Claim
from wlab.integrations.data.fetched_batch import FetchedBatch
from wlab.integrations.data.pixel_reader import compare_images, count_training_pixels, seen_pass
from wlab.integrations.data.sample_reader import Reading, SampleReader, main_loss
from wlab.integrations.evaluation.loss_terms import TrainingLoss
from wlab.integrations.loop_task import LoopTask, sum_of_losses
from wlab.integrations.loss_ops import MEAN, Loss
from wlab.integrations.notices import Notices
from wlab.integrations.steps.backward_passes import BackwardPass, PendingGraphs
from wlab.integrations.steps.loop_optimizers import LoopOptimizers
from wlab.integrations.steps.term_dicts import TermDicts
from wlab.surgery.optimizers.combined import trained_by
from wlab.surgery.tracing.tracer import tensors_in

_MAX_CALLS, _MAX_LOSSES = 16, 8  # that are remembered for one backward pass
_RECORDS, _TERMS = "per-sample records", "the terms of the loss"
_PIXELS, _PREDICTIONS = "pixel accuracy and mIoU", "the predicted masks and boxes"


class PassRecorder:
    def __init__(
        self, state: State, task: LoopTask, optimizers: LoopOptimizers, matcher: BatchMatcher, notices: Notices
    ) -> None:
        self._state, self._task, self._optimizers = state, task, optimizers
        self._matcher, self._batch_filter, self._notices = matcher, matcher.batch_filter, notices
        self.reader, self.training_loss = SampleReader(state, task, notices), TrainingLoss()
        self.graphs, self.term_dicts = PendingGraphs(), TermDicts()
        self.read_tokens: Callable[..., TokenPass | None] = lambda *args: None
        self.blind = False  # the model's call is hidden in compiled code
        self.muted = False  # the main optimizer is making its update, in which LBFGS calls its closure many times
        self._skips_batch = False  # that of the last pass
        self.has_other_inputs: Callable[[], bool] | None = None  # than its batch, since a trial has replaced them
        self.keeps_calls: Callable[[], bool] = lambda: False  # for `take_calls`
        self._described: list[Call] = []
        # Since the last backward pass.
        self.calls: deque[Call] = deque(maxlen=_MAX_CALLS)
        self._output: Any = None
        self._losses: list[Loss] = []
        self._under_way: tuple[BackwardPass, Reading | None] | None = None
        self._pixels: Tensor | None = None  # of the pass under way

    def left(self, output: Any) -> None:
        if self.calls:
            self._output = output
            if self._optimizers.several:
                self.graphs.add(self.calls[-1].module, tensors_in(output))

    def loss(self, loss: Loss) -> None:
        if loss.reduction is not None and len(self._losses) < _MAX_LOSSES and not self.muted:
            self._losses.append(loss)
            if not self.training_loss.is_whole and self.reader.checks_next and not self._is_compiled:
                self.training_loss.follower.follow(loss.result)

    @property
    def current(self) -> BackwardPass | None:
        return self._under_way[0] if self._under_way else None

    @property
    def _is_compiled(self) -> bool:
        return self.blind or not self._state.has("network") or self._state.network.compiled

    def forget(self) -> None:
        """What has run since the last backward pass is not part of a step."""
        self.calls.clear()
        self._output, self._losses, self.term_dicts.returned = None, [], None
        self.training_loss.follower.release()

    def before_backward(self, value: Tensor, *, retains_graph: bool, scaled: bool) -> None:
        several = self._optimizers.several
        self.graphs.retaining = retains_graph
        for followed in self._optimizers.followed.values():
            followed.pending.before_backward(may_be_anothers=several or not self.calls)
        loss = value.data  # it costs less than `detach`
        new = BackwardPass(Forward(loss.mean() if loss.ndim else loss.clone(), None, None, None), scaled=scaled)
        new.terms = self._notices.attempt(_TERMS, self.term_dicts.take, self._output)
        self._under_way = new, self._describe(new, value, several=several) if self.calls else None
        if self._state.batches_to_skip or self._skips_batch:
            self._skip(new)
        self._described = list(self.calls) if self.keeps_calls() else []
        self.forget()

    def take_calls(self) -> list[Call]:
        """Those of the backward pass that is under way."""
        calls, self._described = self._described, []
        return calls

    def _skip(self, new: BackwardPass) -> None:
        """With several optimizers, a batch has several passes, and a step lasts from one boundary to the next."""
        if not self._optimizers.several:
            self._skips_batch = self._skips_batch and not new.is_new_batch
        if self._state.batches_to_skip and not self._skips_batch:
            self._state.batches_to_skip -= 1
            self._skips_batch = True
        new.is_skipped = self._skips_batch

    def step_begins(self) -> None:
        self._skips_batch = False

    def _describe(self, new: BackwardPass, value: Tensor, *, several: bool) -> Reading | None:
        """Returns None if the description is complete without the gradients."""
        calls, output, losses = list(self.calls), self._output, self._losses
        call = calls[-1]

        def inputs() -> list[Tensor]:
            return [tensor for each in reversed(calls) for tensor in each.tensors]

        claim = self._matcher.claim(inputs, losses[0].args[1] if losses else None)
        if self.has_other_inputs and self.has_other_inputs():
            claim = claim._replace(batch=None)
        if claim.starts_epoch:
            self._state.observed_epoch += 1
        new.obeys = claim.obeys
        for arg in call.args:
            if isinstance(arg, Tensor):
                new.first_input = weakref.ref(arg)
                break
        batch = claim.batch
        if claim.is_new and self._state.tokens.may_be_there:
            given = next((each for each in calls if each.module is self._task.model), calls[0])
            ids = claim.ids if claim.obeys else None
            new.tokens = self.read_tokens((given.kwargs, given.args), value, ids, batch and batch.size)
        if claim.is_new and claim.obeys and self._task.classes is None:
            self._look_at_images(batch, calls, output, losses)
        is_simple = claim.is_new and claim.obeys and not several and len(losses) == 1 and losses[0].args[0] is output
        if batch and is_simple and (result := self.reader.as_usual(losses[0], batch, new.result.loss)):
            self._task.saw_again(call, losses[0])
            new.result, new.is_new_batch = result, True
            new.batch = Batch((call.args, call.kwargs, losses[0].args[1]), batch.ids, batch.size)
            new.is_batch_mean = self.training_loss.is_unscaled and losses[0].reduction == MEAN
            return None
        own = scores_of(output)
        size = _size_of(claim, call, own) if batch or not new.tokens else self._sequences_in(new.tokens)
        loss = main_loss(losses, output, size)
        training, checked = self.training_loss, self.reader.checks_next
        if checked:
            training.note(loss, value)
            if self.reader.is_among_first and (total := sum_of_losses(output)) is not None:
                self._task.sums_its_losses = bool(total.isclose(value.detach().float().to(total.device)).all())
            training.of_output = loss is not None and own is not None and loss.scores.data_ptr() == own.data_ptr()
        is_direct = loss is not None and (own is loss.scores or getattr(output, "loss", None) is not None)
        target: Any = loss and loss.target
        self._task.saw(call, loss if is_direct and len(losses) == 1 else None, repeatable=not several)
        if several:  # its passes cannot be run again, so a NaN is looked for in the batch itself
            target = claim.batch and claim.batch.tensors
        new.batch = Batch((call.args, call.kwargs, target), claim.ids, size)
        new.is_new_batch = claim.is_new and (claim.batch is not None or not several)
        new.is_batch_mean = loss is not None and training.is_unscaled and loss.reduction == MEAN
        alone = claim.is_new and (not several or call.module is self._task.model)
        reading = Reading(inputs, claim.batch, size, checked, alone, loss, len(losses), training.is_whole)
        if new.tokens and new.tokens.losses:  # which leaves the logits to the script alone
            self._task.loss_is_cross_entropy = loss is not None and training.is_whole and loss.reduction == MEAN
            reading.loss, reading.has_token_losses, output, losses = None, True, None, []
        self._notices.attempt(_RECORDS, self.reader.before_backward, reading, output, losses)
        return reading

    def before_first_boundary(self, call: Call) -> None:
        """A run that starts paused can then show predictions ahead of its first step."""
        scaling = self._task.image_scaling
        if scaling.is_looking and not scaling.is_known and self._task.classes is None:
            batch = self._matcher.peek(call.tensors)
            if batch and (data := self._batch_filter.data_of(batch)) is not None:
                self._notices.attempt(_PREDICTIONS, compare_images, self._task, batch, data, call)

    def _look_at_images(self, batch: FetchedBatch | None, calls: list[Call], output: Any, losses: list[Loss]) -> None:
        task = self._task
        if not (task.pixels.is_due or task.image_scaling.is_looking):
            return
        data, call = self._batch_filter.data_of(batch), calls[0]
        if task.image_scaling.is_looking and batch and data is not None and not self.blind:
            self._notices.attempt(_PREDICTIONS, compare_images, task, batch, data, call)
        if task.pixels.is_due:
            seen = seen_pass(data, (call.args, call.kwargs), output, losses)
            self._pixels = self._notices.attempt(_PIXELS, count_training_pixels, task, seen)

    def _sequences_in(self, tokens: TokenPass) -> int:
        """Without a DataLoader, the first passes have to show which axis is the batch's."""
        order = self._state.tokens.order
        if tokens.losses and self.reader.is_among_first:
            wait_for(self._task.device)
            order.arrange(tokens)
        return tokens.inputs.shape[order.batch_axis]

    def after_backward(self) -> BackwardPass | None:
        if self._under_way is None:
            return None
        (new, reading), self._under_way = self._under_way, None
        if reading:
            new.result = (
                self._notices.attempt(_RECORDS, self.reader.after_backward, reading, new.result.loss) or new.result
            )
        new.pixels, self._pixels = self._pixels, None
        for followed in self._optimizers.followed.values():
            followed.pending.after_backward(new)
        return new

    def skip_backward(self) -> None:
        """In place of a backward pass through a stale graph. A GradScaler insists on gradients."""
        for followed in self._optimizers.followed.values():
            for parameter in trained_by(followed.optimizer):
                if parameter.requires_grad and parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
        self.forget()

    def without_backward(self) -> BackwardPass:
        """Stands in for a backward pass, where the script has set the gradients itself."""
        new = BackwardPass(Forward(torch.zeros(()), None, None, None))
        if calls := list(self.calls):
            claim = self._matcher.claim(lambda: [tensor for call in calls for tensor in call.tensors], None)
            new.batch = Batch((calls[-1].args, calls[-1].kwargs, None), claim.ids, _size_of(claim, calls[-1], None))
            new.obeys = claim.obeys
            self._task.saw(calls[-1], None, repeatable=False)
        return new


def _size_of(claim: Claim, call: Call, scores: Tensor | None) -> int:
    if claim.batch:
        return claim.batch.size
    return scores.size(0) if scores is not None and scores.ndim else call.size
