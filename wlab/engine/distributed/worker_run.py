"""The step boundary on a rank other than 0. It has the calls of a run, and does as rank 0 says."""

from contextlib import suppress

import safetensors.torch
import torch

from wlab.engine.data.batches import Batch
from wlab.engine.distributed.control_group import RankLost, Wires
from wlab.engine.distributed.rank_sync import Member, Step, Update
from wlab.engine.history import journal
from wlab.engine.training.nan_guard import Fault, Faulted
from wlab.engine.training.state import State
from wlab.engine.training.step_hooks import Stepper
from wlab.engine.training.task import Forward
from wlab.errors import Refused
from wlab.storage import codec
from wlab.surgery.rng import derive_seed, seed_streams
from wlab.surgery.transaction import Transaction


class Follower:
    def __init__(self, wires: Wires, state: State) -> None:
        self.state, self.team = state, Member(wires, state)
        self.stepper = Stepper(state, lambda step, age, metrics: None, self.team)
        self._order = Step(measuring=False)

    def between_steps(self) -> bool:
        while isinstance(order := self.team.wires.receive(0), Update):
            self._update(order)
            self.team.wires.send(None, 0)
        self._order = order
        self.team.expect_step()
        return order is not None

    def _update(self, update: Update) -> None:
        state, resizes = self.state, Transaction.resizes
        with Transaction() as tx:
            if update.whole:
                state.load(
                    tx, codec.decode(update.whole[0], safetensors.torch.load(update.whole[1]), state.network.device)
                )
            for change in update.changes:
                journal.apply(state, tx, change)
        if resizes != Transaction.resizes and not update.resized and not state.rewinds:
            raise Refused(
                f"Rank {self.team.wires.rank} has a model of other shapes than rank 0's.", code="ranks_differ"
            )
        self.stepper.refresh()
        if update.resized:
            self.team.after_resize()

    def begin_step(self) -> None:
        if (state := self.state).rewinds:  # dropout that differs from the other ranks', and is the same after a restart
            seed = derive_seed(state.seed, "rank", self.team.wires.rank, state.step)
            seed_streams(seed)
            if (device := state.network.device).type != "cpu":
                torch.get_device_module(device).manual_seed(seed)
        self.stepper.begin(self._order.measuring)

    def before_step(self) -> bool:
        if stepping := self.between_steps():
            self.begin_step()
        return stepping

    def next_batch(self) -> Batch:
        return self.stepper.next_batch()

    def next_part(self, part: Batch) -> None:
        pass

    def before_update(self, batch: Batch, result: Forward | None) -> None:
        self.stepper.before_update(batch, result)

    def after_step(self, batch: Batch) -> None:
        self.stepper.after_update(batch)
        with suppress(Exception):  # the user's scheduler. It raises on rank 0 too, which reports that
            self.state.schedule.advance("step")
            self.state.schedule.advance("epoch") if batch.last else None

    def abandon_step(self, error: BaseException) -> None:
        if isinstance(error, RankLost):
            raise error
        if self.stepper.updating and not isinstance(error, Faulted):  # rank 0 may have made the update
            raise Refused(
                Fault.of(self.state.step + 1, f"Rank {self.team.wires.rank}, updating", error).in_full, code="fault"
            )
        self.stepper.abandon(error)
