"""The step boundary on a rank other than 0. The training loop calls it as it calls a Run, and it follows rank 0."""

from contextlib import suppress
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from wlab.engine.data.batches import Batch
from wlab.engine.distributed.control_group import ControlGroup, RankLost
from wlab.engine.distributed.rank_sync import Step, Update, WorkerRankSync
from wlab.engine.edits import changes
from wlab.engine.inspection import nan_tracing
from wlab.engine.inspection.doctor.ranks import RankChecksums
from wlab.engine.training.health.health_log import squares_of
from wlab.engine.training.nan_guard import Fault, Faulted
from wlab.engine.training.state import SHARDED_PARTS, State
from wlab.engine.training.step_hooks import StepHooks
from wlab.engine.training.task import Forward
from wlab.errors import Refused
from wlab.storage import codec
from wlab.surgery.rng import CPU, derive_seed, seed_rngs
from wlab.surgery.rollback.transaction import Transaction


class WorkerRun:
    is_quiet = False

    def __init__(self, control_group: ControlGroup, state: State) -> None:
        self.state, self.rank_sync = state, WorkerRankSync(control_group, state)
        self.step_hooks = StepHooks(state, nan_tracing.diagnose, self.rank_sync)
        self.debugger = self.rank_sync.watching
        self._measuring = self.is_on_a_job = False
        self.rank_sync.take_checksums = RankChecksums(state, self.step_hooks).take
        if health := self.step_hooks.health:
            self.rank_sync.take_health = lambda: [squares_of(measured) for measured in health.take_arrived(wait=False)]

    def between_steps(self) -> bool:
        step = self._next_step_or_end()
        self._measuring = bool(step and step.measuring)
        self.is_on_a_job = bool(step and step.for_a_job)
        self.state.script_trials.order = step.trial if step else None
        self.rank_sync.expect_step(step or Step(measuring=False, watchpoints=[], branch=0))
        return step is not None

    def _next_step_or_end(self) -> Step | None:
        step: Step | None = self._after_updates()
        return step

    def _after_updates(self) -> Any:
        """Rank 0's next message that is no Update."""
        while isinstance(message := self.rank_sync.control_group.receive(0), Update):
            self._update(message)
            self.rank_sync.control_group.send(None, 0)
        return message

    def close(self, *, in_step: bool) -> None:
        """The script has ended. Only a rank of a sharded model has something left to do."""

    def _update(self, update: Update) -> None:
        state, resizes = self.state, Transaction.resizes
        self.rank_sync.averager.forget()
        with Transaction() as tx:
            if update.whole:
                tree, tensors = update.whole
                saved = codec.decode(tree, safetensors.torch.load(tensors), state.device)
                own = SHARDED_PARTS if state.sharded else ("network",) if update.keeps_weights else ()
                state.load_state_dict(saved, tx, without=own)
            for change in update.changes:
                changes.apply(state, tx, change)
        if resizes != Transaction.resizes and not update.resized and state.task.observed:
            raise Refused(
                f"The model on rank {self.rank_sync.control_group.rank} has different shapes from the one on rank 0.",
                code="ranks_differ",
            )
        if update.resized:
            self.rank_sync.after_resize()

    def begin_step(self) -> None:
        self.step_hooks.begin(self._measuring)

    def seed_step(self, run_seed: int) -> None:
        """So that dropout differs from the other ranks', and is the same after a restart."""
        seed = derive_seed(run_seed, "rank", self.rank_sync.control_group.rank, self.state.step)
        seed_rngs(seed)
        if (device := self.state.device).type != "cpu":
            torch.get_device_module(device).manual_seed(seed)

    def update_dropped(self) -> None:
        self.state.count_dropped_update()

    def before_step(self) -> bool:
        if stepping := self.between_steps():
            self.seed_step(self.state.seed)
            self.begin_step()
        return stepping

    def next_batch(self) -> Batch:
        batch = self.step_hooks.next_batch()
        self.debugger.begin(batch)
        return batch

    def next_micro_batch(self, part: Batch) -> None:
        self.debugger.watcher.next_micro_batch(part)

    def before_backward(self, loss: Tensor, batch: Batch) -> None:
        """The doctor is on rank 0."""

    def test_gradients(self, scale: Tensor | None = None, *, adds: bool = False) -> None:
        if self.debugger.watcher.step:
            self.debugger.watcher.test_gradients(scale, adds=adds)

    def before_update(self, batch: Batch, result: Forward | None) -> None:
        if self.debugger.watcher.step:
            self.debugger.watcher.after_backward(result.loss.device if result else CPU)
        self.step_hooks.before_update(batch, result, self.debugger.report)

    def judge_average(self) -> None:
        if self.rank_sync.control_group.receive(0) is None:
            raise Faulted(Fault(self.state.step + 1, "A rule has left out the update."))

    def after_step(self, batch: Batch) -> None:
        self.step_hooks.after_update(batch)
        with suppress(Exception):  # the user's scheduler. It raises on rank 0 too, which reports that
            self.state.schedule.advance("step")
            if batch.last:
                self.state.schedule.advance("epoch")

    def abandon_step(self, error: BaseException) -> None:
        if isinstance(error, RankLost):
            raise error
        if self.step_hooks.updating and not isinstance(error, Faulted):  # rank 0 may have made the update
            doing = f"Rank {self.rank_sync.control_group.rank}, during the optimizer update"
            raise Refused(Fault.of(self.state.step + 1, doing, error).in_full, code="fault")
        self.debugger.report(after_error=True)
        self.debugger.abandon()
        self.step_hooks.abandon(error)
