"""What wlab does around one optimizer update: guard it, hold frozen rows, and take the measurements."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import nn

from wlab import frames
from wlab.engine.control.status import StepTimer
from wlab.engine.data.batches import Batch
from wlab.engine.distributed.rank_sync import RankSync
from wlab.engine.inspection import nan_tracing
from wlab.engine.inspection.module_graph import Modules
from wlab.engine.training import nan_guard
from wlab.engine.training.nan_guard import Fault, Faulted, NonFinite
from wlab.engine.training.neuron_stats import ActivationCounter
from wlab.engine.training.state import State
from wlab.engine.training.step_metrics import StepMetrics, StepResult
from wlab.engine.training.task import Forward
from wlab.surgery.combined_optimizer import trained_by
from wlab.surgery.isolation import BufferBackup, preserve_state
from wlab.surgery.rng import RNGState, fork_rng


class StepHooks:
    def __init__(
        self, state: State, record: Callable[[int, int, dict[str, float]], None], rank_sync: RankSync | None
    ) -> None:
        self._state, self._record, self._rank_sync = state, record, rank_sync
        self._counter = ActivationCounter(state.network)
        self._hooks = ExitStack()
        self._batch: Batch | None = None
        self.step_metrics = StepMetrics(state.task, state.train, self.emit)
        self.modules = Modules(state.network)
        self.unmeasured = self._counter.muted
        self.timer = StepTimer()
        self.updating = False  # past the guard, where the step can no longer be taken back
        self.refresh()

    def refresh(self) -> None:
        """Call after any change of shape."""
        self._stateful = self._state.stateful()
        self._buffers = BufferBackup(self._stateful)
        self._parameters = trained_by(self._state.network.optimizer)

    def emit(self, step: int, age: int, metrics: dict[str, float]) -> None:
        self._state.metrics = self._state.metrics | metrics  # a new dict, since a published status shares the old one
        self._record(step, age, metrics)

    def note_size(self, *, always: bool = False) -> None:
        """Put the number of parameters on record if it has changed, or `always`, as at the start of a branch."""
        state, parameters = self._state, self._state.network.count_parameters()
        if always or parameters != state.metrics["model-params"]:
            self.emit(state.step, state.age, {"model-params": parameters})

    def begin(self, measuring: bool | None = None) -> None:
        state, network = self._state, self._state.network
        if state.rewinds:  # a user's own loop has its batch already
            self.timer.begin()
        self._batch = None
        self._random = RNGState.capture(network.device)
        self._buffers.save()
        network.before_update()
        self._measuring = state.neurons.wants(state.step) if measuring is None else measuring
        if self._measuring and state.rewinds:
            self._hooks.enter_context(self.measured())

    def measured(self) -> AbstractContextManager[None]:
        """Around a forward pass of the step. A user's own loop may copy its model at any other time."""
        return self._counter.attached() if self._measuring and not self._state.network.compiled else nullcontext()

    def next_batch(self) -> Batch:
        state = self._state
        self._batch = state.next_batch()
        if not state.batch_iterator.source.plain:
            self._random.restore()  # data never draws on the model's random stream
        self.timer.loaded()
        return self._batch

    def before_update(self, batch: Batch, result: Forward | None) -> None:
        """Raises if the update must not happen. All the user code that a step runs for wlab's sake runs here."""
        state, self._batch = self._state, batch
        self._hooks.close()
        self._finished = result and self._judged(batch, result)
        self._counts = self._counter.take(batch.size) if self._measuring else {}
        if self._rank_sync:
            self._finished, self._counts = self._rank_sync.agree(self._finished, self._counts)
        self.updating = True
        for _ in range(batch.epoch - state.batch_iterator.epoch):  # an epoch whose end only this batch has shown
            state.schedule.advance("epoch")
        state.schedule.scale_groups()

    def _judged(self, batch: Batch, result: Forward) -> StepResult:
        state, task, network = self._state, self._state.task, self._state.network
        metrics = {"train-loss": nan_guard.checked_loss(result.loss, self._parameters)}
        if self._measuring and network.compiled:  # hooks would break the compiled graph, or be ignored by it
            with self._counter.attached(), preserve_state(self._stateful, network.device), torch.no_grad():
                for part in batch.parts or [batch]:
                    task.forward(part.data)
        if task.metrics or not task.pure_sample_loss:
            loss = None if task.pure_sample_loss or not isinstance(task.loss, nn.Module) else task.loss
            with fork_rng(None, network.device) if loss is None else preserve_state(loss, network.device):
                metrics |= {f"train-{k}": v for k, v in task.user_metrics(result.output, result.target).items()}
                result = result._replace(losses=task.sample_losses(result))
        return StepResult.of(state.step + 1, state.age + batch.size, batch.ids, batch.size, metrics, result)

    def after_update(self, batch: Batch) -> None:
        state, finished = self._state, self._finished
        state.network.after_update()
        state.schedule.unscale_groups()
        state.step += 1
        state.schedule.follow(state.step)
        state.batch_iterator.consume(batch)
        if finished:  # otherwise rank 0 keeps the records
            state.age = finished.age
            if self._measuring:
                state.neurons.add_training(self._counts)
            state.neurons.after_step(state.step, state.schedule.rate)
            self.step_metrics.add(finished)
            self.timer.end(finished.size)
        self.updating = False

    @contextmanager
    def as_at_start(self) -> Iterator[None]:
        """In the middle of a step: lets the model be run as the step found it, and as if from outside."""
        device = self._state.network.device
        with preserve_state(self._stateful, device), self._counter.muted(), torch.autocast(device.type, enabled=False):
            self._buffers.restore()
            yield

    def abandon(self, error: BaseException) -> Fault:
        """Put buffers and random streams back as at the step's start, and say what went wrong."""
        state = self._state
        self._hooks.close()
        self._counter.take(1)
        self.updating = False
        state.schedule.unscale_groups()
        self._buffers.restore()
        self._random.restore(state.network.device)
        fault = error.fault if isinstance(error, Faulted) else self._fault(error)
        return self._rank_sync.cancel(fault) if self._rank_sync else fault

    def _fault(self, error: BaseException) -> Fault:
        state = self._state
        fault = Fault.of(state.step + 1, f"Step {state.step + 1:,}", error)
        if isinstance(error, NonFinite) and self._batch is not None:
            try:
                return nan_tracing.diagnose(state, self.modules, self._batch, error)
            except Exception as second:  # the user's code again
                return replace(fault, message=f"{fault.message}. Tracing it raised {frames.headline(second)}")
        return fault
