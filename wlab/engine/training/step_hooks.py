"""What wlab does around one optimizer update: it checks for NaNs, keeps frozen weights frozen, and measures."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wlab import frames
from wlab.engine.data.batches import Batch
from wlab.engine.training import nan_guard
from wlab.engine.training.fused_updates import FusedUpdates
from wlab.engine.training.health.norms import Norms
from wlab.engine.training.health.step_health import StepHealth
from wlab.engine.training.host_copies import to_host_soon, wait_for
from wlab.engine.training.model_hooks import HEALTH, STATISTICS, Attempt, ModelHooks
from wlab.engine.training.nan_guard import Fault, Faulted, NonFinite
from wlab.engine.training.neuron_stats import Counts
from wlab.engine.training.rng_snapshots import RNGSnapshots
from wlab.engine.training.spikes import StepFigures
from wlab.engine.training.state import State
from wlab.engine.training.step_metrics import StepResult
from wlab.engine.training.step_timer import StepTimer
from wlab.engine.training.task import Forward, scores_of
from wlab.engine.training.tokens.sequences import Pass
from wlab.health import PREFIX
from wlab.surgery.isolation import preserve_state
from wlab.surgery.layers import Ints
from wlab.surgery.optimizers.combined import trained_by
from wlab.surgery.rng import RNGState, fork_rng

_TOKENS = "the loss of each token"
_NOTHING = nullcontext()


def _call(feature: str, function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


class Share(NamedTuple):
    """What one rank, or all of them together, have found in a step."""

    result: StepResult | None
    counts: Counts
    squared_norm: float  # of the gradients before any clipping, or NaN


class OtherRanks(Protocol):
    @property
    def rank(self) -> int: ...
    def agree(self, share: Share, judge: Callable[[Share], object]) -> Share: ...
    def cancel(self, fault: Fault) -> Fault: ...


class StepHooks:
    def __init__(
        self, state: State, trace_nan: Callable[[State, Batch, NonFinite], Fault], ranks: OtherRanks | None
    ) -> None:
        self._state, self._trace_nan, self._ranks = state, trace_nan, ranks
        self.attempt: Attempt = _call  # an own loop's turns the feature off after an error
        self._model: ModelHooks | None = None
        self.health: StepHealth | None = None
        if state.has("network"):
            rank = ranks.rank if ranks else 0
            if rank == 0 or state.sharded:
                self.health = StepHealth(state, lambda *args: self.attempt(HEALTH, *args), rank)
            self._model = ModelHooks(state, lambda *args: self.attempt(*args), self.health)
            # On several ranks, the gradients are averaged after `before_update`.
            state.network.hides_gradients = ranks is None
        self._batch: Batch | None = None
        self.last_batch: Batch | None = None  # of the latest update, until the next step begins
        self._result: StepResult | None = None
        self._counts: Counts = {}
        self._pixels: Tensor | None = None  # the step's counts, on their way to the host
        self._norms: Norms | None = None  # of the step's gradients, before any clipping
        self.figures: StepFigures | None = None  # of the latest step, on rank 0
        self.judge: Callable[[Batch, StepResult, StepFigures], object] = lambda *args: None  # it may raise Faulted
        self.tokens: list[Pass] = []  # of the step's passes
        # A script's step is never taken back, so its RNG state serves only to repeat a pass that had a NaN. The
        # measured steps show whether that takes more than torch's.
        self._draws_only_from_torch = state.task.observed
        self._rng_snapshots = RNGSnapshots()
        self.has_other_updates = False  # they may come after the main one
        self.timer, self.fused = StepTimer(), FusedUpdates(state)
        self.updating = False  # the checks have passed, and the step can no longer be taken back

    def begin(self, measuring: bool | None = None) -> None:
        """`measuring` says whether this step counts activations. By default the neuron statistics decide."""
        self._batch, self.last_batch, self.tokens, self.figures = None, None, [], None
        task = self._state.task
        task.is_in_step = True
        task.pixels.begin_step(self._state.step + 1)
        if self._model:
            self._model.begin(measuring)
        if task.observed:
            is_measured = self._model is None or self._model.measuring
            self._rng_state = RNGState.capture(task.device, only_torch=self._draws_only_from_torch and not is_measured)
        else:
            self._rng_state = self._rng_snapshots.capture(task.device)

    def measured(self) -> AbstractContextManager[None]:
        """Wraps the step's forward passes. At any other time the model has no hooks, since a script may copy it."""
        return self._model.measured() if self._model and self._model.measuring else _NOTHING

    def next_batch(self) -> Batch:
        state = self._state
        self.timer.loading()
        self._batch = state.next_batch()
        if not state.train.source.plain:
            self._rng_state.restore()  # so that loading data does not change the RNG state that the model sees
        self.timer.loaded()
        return self._batch

    def read_tokens(self, data: Any, loss: Tensor | None, ids: Ints | None, size: int | None) -> Pass | None:
        """Call this ahead of a backward pass, and put the result into `tokens` if that pass counts for the step."""
        tokens = self._state.tokens
        found: Pass | None = self.attempt(_TOKENS, tokens.read, data, loss, ids, size) if tokens.may_be_there else None
        return found

    def gradients_ready(
        self, parameters: Iterable[Tensor] | None = None, scale: Tensor | None = None, optimizer: object = None
    ) -> None:
        """Call this after a backward pass, if the gradients may change before their update."""
        if self.health and self._model:
            chosen = self._model.parameters if parameters is None else parameters
            self.attempt(HEALTH, self.health.gradients_ready, chosen, scale, optimizer)

    def gradients_changed(self) -> None:
        """Call this if they have changed since `before_update`, which takes their norms too."""
        if self.health and self._model and self.health.current:
            self.health.current.used_gradients = self.health.norms(self._model.parameters)

    def before_update(
        self, batch: Batch, forward: Forward | None, after_sync: Callable[[], object] | None = None
    ) -> None:
        """Raises if the update must not happen. Any user code that wlab needs for its records runs here.

        `after_sync` is called once the loss's device has been synced, and before the step is judged.
        """
        state, self._batch = self._state, batch
        self._take_pixels(forward)
        counter = self._model if self._model and self._model.measuring else None
        if counter:
            self.attempt(STATISTICS, counter.finish_counting, batch, forward)
            if self._draws_only_from_torch:
                self._draws_only_from_torch = self._rng_state.has_same_numpy_and_python(RNGState.capture())
        if forward and self._model and self._model.importance.is_due:
            self.attempt(STATISTICS, self._model.importance.take_gradients)
        if forward is None and after_sync:
            after_sync()
        self._norms = None
        result = forward and self._check(batch, forward, after_sync)
        counts = (counter and self.attempt(STATISTICS, counter.take_counts, batch)) or {}
        share = Share(result, counts, self._squared_norm())
        if self._ranks:
            share = self._ranks.agree(share, self._judge)
        else:
            self._judge(share)
        self._result, self._counts, _ = share
        self.updating = True
        for _ in range(batch.epoch - state.epoch):  # the end of an IterableDataset shows only with the next batch
            state.schedule.advance("epoch")
        state.schedule.scale_groups()
        if self._model and self._model.changes_updates:
            state.network.hide_frozen_gradients()

    def _take_pixels(self, forward: Forward | None) -> None:
        """The step's passes are over, so any further one is not counted."""
        self._state.task.pixels.is_due, self._pixels = False, None
        if forward and forward.pixels is not None:
            self._pixels = to_host_soon(forward.pixels.sum((0, 1)), forward.loss.device)

    def _squared_norm(self) -> float:
        if self._norms is None or not self._model:
            return math.nan
        if self._ranks and self.health and self.health.current and self._state.sharded:
            return self.health.current.layout.total(self._norms)
        return self._norms.total() ** 2

    def _figures_of(self, result: StepResult, squared_norm: float) -> StepFigures:
        norm = math.sqrt(squared_norm) if math.isfinite(squared_norm) else None
        gradients = len(self._norms.parameters) if self._norms else 0
        return StepFigures(result.metrics.get("train-loss"), norm, result.size, gradients)

    def _judge(self, share: Share) -> None:
        if share.result and self._batch:
            self.figures = self._figures_of(share.result, share.squared_norm)
            self.judge(self._batch, share.result, self.figures)

    def confirm_fused_step(self) -> tuple[StepResult, StepFigures] | None:
        """Wait for the flag of a step that had no sync. None if the device has left its update out."""
        if (result := self.fused.confirm()) is None:
            return None
        return result, self._figures_of(result, self._squared_norm())

    @property
    def batch(self) -> Batch | None:
        return self._batch

    @property
    def has_ranks(self) -> bool:
        return self._ranks is not None

    @property
    def averages_later(self) -> bool:
        """Whether the ranks' gradients are averaged only after `before_update`."""
        return self.has_ranks and not self._state.task.observed

    def averaged_norm(self) -> float | None:
        """Of the gradients once `wlab serve` has averaged them over the ranks. It costs a sync."""
        if not (self.health and self.health.current):
            return None
        wait_for(self._state.device)
        self._norms = self.health.current.gradients
        return math.sqrt(self._squared_norm())

    def can_skip_sync(self, batch: Batch, forward: Forward) -> bool:
        measuring = self._model is None or self._model.measuring or self._model.importance.is_due
        return not (measuring or self._ranks or forward.terms) and self.fused.is_exact(batch, forward.loss)

    def before_fused_update(self, batch: Batch, forward: Forward) -> None:
        """In place of `before_update`. It leaves the check to the device."""
        state, self._batch, self._counts = self._state, batch, {}
        self._take_pixels(forward)
        self._result = self._result_of(batch, {}, self._start_copying(self._without_logits(forward)))
        self.gradients_ready()
        if self.health and self.health.current:
            self._norms = self.health.current.used_gradients = self.health.current.gradients
        self.fused.hand_over_flag(self._result, forward.loss)
        self.updating = True
        state.schedule.scale_groups()
        if self._model:
            state.network.hide_frozen_gradients()

    def _check(self, batch: Batch, forward: Forward, after_sync: Callable[[], object] | None) -> StepResult:
        state, task = self._state, self._state.task
        on_host, output, target = None, forward.output, forward.target
        if self.tokens:
            forward = self._without_logits(forward)
        if self._ranks and forward.sample_loss:  # they exchange only tensors
            forward = forward._replace(losses=task.sample_losses(forward), sample_loss=None)
        is_pure = task.pure_sample_loss
        if is_pure and not forward.loss.is_cpu:
            on_host = self._start_copying(forward)  # the guard's sync, which is the step's only one, completes that
        parameters = self._model.parameters if self._model else ()
        terms = forward.terms and to_host_soon(torch.stack(list(forward.terms.values())), forward.loss.device)
        loss, norms = nan_guard.checked_loss(forward.loss, parameters, after_sync)
        if self.health:
            self.health.checked(norms)
        current = self.health and self.health.current
        self._norms = current.gradients if current and current.gradients else norms
        metrics = {"train-loss": loss} if task.has_loss else {}
        if forward.terms and isinstance(terms, Tensor):
            metrics |= {f"{PREFIX}train-{name}": value for name, value in zip(forward.terms, terms.tolist())}
        if task.metrics or not is_pure:
            isolated: AbstractContextManager[None] = fork_rng(None, state.device)
            if isinstance(task.loss, nn.Module) and not is_pure:
                isolated = preserve_state(task.loss, state.device)
            with isolated:
                metrics |= {f"train-{k}": v for k, v in task.user_metrics(output, target).items()}
                forward = forward._replace(losses=task.sample_losses(forward))
        return self._result_of(batch, metrics, on_host or forward)

    def _result_of(self, batch: Batch, metrics: dict[str, float], forward: Forward) -> StepResult:
        state = self._state
        result = StepResult.of(state.step + 1, state.age + batch.size, batch.ids, batch.size, metrics, forward)
        if forward.loss.is_cpu and not state.task.observed:  # a collate_fn or a model may reuse its buffers
            result = result.copied()
        if self._pixels is not None:
            result = result._replace(pixels=[self._pixels.numpy()])
        return result._replace(tokens=self.tokens) if self.tokens else result

    def _without_logits(self, forward: Forward) -> Forward:
        """Those of a language model are large, and its sample records do not need them."""
        if not any(each.losses for each in self.tokens):
            return forward
        return forward._replace(output=None, target=None, sample_loss=None)

    def _start_copying(self, forward: Forward) -> Forward:
        """What the sample records need. It must be copied anyway, since CUDA graphs reuse an output's memory."""
        task = self._state.task
        scores = scores_of(forward.output) if task.classes else None
        has_labels = isinstance(target := forward.target, Tensor) and target.ndim > 0 and target.numel() == len(target)
        losses = task.sample_losses(forward) if task.has_sample_losses else None
        wanted = (scores, target if has_labels else None, losses)
        scores, target, losses = (t if t is None else to_host_soon(t, forward.loss.device) for t in wanted)
        return Forward(forward.loss, scores, target, losses)

    def after_update(self, batch: Batch) -> StepResult | None:
        """Returns the step's result for the metrics log, or None on a rank other than 0 and for an unconfirmed step."""
        state, result, self.last_batch = self._state, self._result, batch
        if self._model and self._model.changes_updates:
            state.network.after_update(state.optimizer)
        state.schedule.unscale_groups()
        state.count_step()
        state.schedule.follow(state.step)
        if not state.task.observed:
            state.batches.consume(batch)
        if result:
            state.age = result.age
            if self._model:
                self.attempt(STATISTICS, self._model.update_statistics, self._counts)
            self.timer.end(result.size)
        if self.health:
            self.health.updated()
            if not self.has_other_updates:
                self.attempt(HEALTH, self.health.finish)
        self.updating = state.task.is_in_step = False
        if self._model and self.fused.is_under_way:
            self.fused.after_update(self._model.take_backup().restore, partial(self._rng_state.restore, state.device))
            return None
        return result

    # An own loop may have other optimizers beside the one whose updates are the steps.

    def check_other_update(self, batch: Batch, optimizer: Optimizer, loss: Tensor) -> None:
        """Raises if the loss or a gradient is not finite."""
        self._batch = batch
        nan_guard.checked_loss(loss, trained_by(optimizer) if self._model else ())

    def check_loss(self, batch: Batch, loss: Tensor) -> None:
        """Raises if it is not finite."""
        self._batch = batch
        nan_guard.checked_loss(loss, ())

    def before_other_update(self, optimizer: Optimizer) -> None:
        if self._model:
            self._state.network.before_update(optimizer)

    def after_other_update(self, optimizer: Optimizer) -> None:
        if self._model:
            self._state.network.after_update(optimizer)

    def after_other_updates(self, *, stepped: bool) -> None:
        """Call this ahead of the boundary. `stepped` says whether a step has ended since the last one."""
        self._state.task.is_in_step = False
        if stepped:
            self.timer.extend()
        if self._model:
            self._state.network.restore_frozen_buffers()
        if self.health:
            self.attempt(HEALTH, self.health.finish)

    def use_optimizer(self, optimizer: Optimizer) -> None:
        """The script has replaced an optimizer, or added one. This may come in the middle of a step."""
        if self._model:
            self._model.use_optimizer(optimizer)

    def as_at_start(self) -> AbstractContextManager[None]:
        """In the middle of a step, lets other code run the model as it was at the step's start, without counting."""
        return self._model.as_at_start() if self._model else nullcontext()

    def abandon(self, error: BaseException) -> Fault:
        """Put the buffers and the RNG state back as they were at the step's start, and say what went wrong."""
        self.updating = self._state.task.is_in_step = self._state.task.pixels.is_due = False
        self.fused.withdraw_flag()
        self._state.schedule.unscale_groups()
        if self._model:
            self._model.abandon()
        self._rng_state.restore(self._state.device)
        fault = error.fault if isinstance(error, Faulted) else self._fault(error)
        return self._ranks.cancel(fault) if self._ranks else fault

    def _fault(self, error: BaseException) -> Fault:
        step = self._state.step + 1
        fault = Fault.of(step, f"Step {step:,}", error)
        if isinstance(error, NonFinite) and self._batch is not None:
            try:
                return self._trace_nan(self._state, self._batch, error)
            except Exception as second:  # tracing runs the user's code again
                return replace(fault, message=f"{fault.message}. Tracing it raised {frames.headline(second)}")
        return fault
