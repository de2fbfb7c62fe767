"""The step hooks that need the model's layers, which a run lacks if wlab cannot trace the model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wlab.engine.data.batches import Batch
from wlab.engine.training.health.step_health import StepHealth
from wlab.engine.training.importance_meter import ImportanceMeter
from wlab.engine.training.neuron_stats import ActivationCounter, Counts
from wlab.engine.training.state import State
from wlab.engine.training.task import Forward
from wlab.surgery.isolation import BufferBackup, preserve_state
from wlab.surgery.optimizers.combined import trained_by

STATISTICS, HEALTH = "neuron statistics", "the health curves"
Attempt = Callable[..., Any]  # given a feature's name, a function and its arguments, it calls the function


class ModelHooks:
    _modules: nn.Module
    _buffers: BufferBackup
    _other_buffers: BufferBackup | None
    parameters: list[Tensor]

    def __init__(self, state: State, attempt: Attempt, health: StepHealth | None) -> None:
        self._state, self._network, self._attempt, self._health = state, state.network, attempt, health
        self._counter = ActivationCounter(state.network, partial(attempt, STATISTICS))
        self.importance = ImportanceMeter(state)
        self.measuring = False
        self.changes_updates = True  # there is a freeze, a learning rate factor, a bias correction or an EMA
        self._cached_at: tuple[int, int] | None = None

    def begin(self, measuring: bool | None) -> None:
        state = self._state
        version = state.last_change, self._network.notice_groups()
        changed = self._cached_at != version
        if changed:  # an edit, a load or the script may have replaced buffers, or the optimizer
            self._cached_at = version
            self._modules = state.stateful_modules()
            self._buffers, self._other_buffers = BufferBackup(self._modules), None
            self.parameters = trained_by(state.optimizer)
            self._counter.clear()
        self._buffers.save()
        network = self._network
        self.changes_updates = network.has_freezes or bool(network.ema.of) or network.bias_correction.is_active
        if self.changes_updates:
            network.before_update()
        self.measuring = state.neurons.wants(state.step) if measuring is None else measuring
        if measuring is None:  # the other ranks are told, and keep no statistics
            self.importance.begin()
        if self._health:
            if self.measuring or changed:
                self._attempt(HEALTH, self._health.begin, self.measuring, changed)
            else:
                self._health.begin_plain()

    @contextmanager
    def _attached(self) -> Iterator[None]:
        with self._counter.attached(), self._health.measuring_outputs() if self._health else nullcontext():
            yield

    def take_backup(self) -> BufferBackup:
        """The buffers as they were at this step's start. They are kept until the end of the next step."""
        self._buffers, self._other_buffers = self._other_buffers or BufferBackup(self._modules), self._buffers
        return self._other_buffers

    def use_optimizer(self, optimizer: Optimizer) -> None:
        self._network.restore_frozen_buffers()
        self._network.change_optimizer(optimizer)
        self._network.before_update()
        self.changes_updates = True
        self.parameters = trained_by(self._state.optimizer)

    def measured(self) -> AbstractContextManager[None]:
        return nullcontext() if self._network.compiled else self._attached()

    def finish_counting(self, batch: Batch, forward: Forward | None) -> None:
        if self._network.compiled and batch.size:  # hooks would break the compiled graph, so it takes an eager pass
            with self._attached(), preserve_state(self._modules, self._state.device), torch.no_grad():
                for part in batch.parts or [batch]:
                    self._state.task.forward(part.data)
        if forward and not forward.loss.is_cpu:
            self._counter.start_copying(forward.loss.device)

    def take_counts(self, batch: Batch) -> Counts:
        return self._counter.take(batch.size)

    def update_statistics(self, counts: Counts) -> None:
        state = self._state
        if self.measuring:
            state.neurons.add_training(counts)
        if self.importance.is_due:
            self.importance.after_update()
        state.neurons.after_step(state.step, state.schedule.rate)

    @contextmanager
    def as_at_start(self) -> Iterator[None]:
        device = self._state.device
        with preserve_state(self._modules, device), self._counter.muted(), torch.autocast(device.type, enabled=False):
            self._buffers.restore()
            with self._health.outputs.muted() if self._health else nullcontext():
                yield

    def abandon(self) -> None:
        self._counter.clear()
        if self._health:
            self._health.abandon()
        self._network.show_frozen_gradients()
        self._buffers.restore()
