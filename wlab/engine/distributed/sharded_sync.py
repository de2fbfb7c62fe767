"""Keeps the ranks of a sharded model in step. No rank can be sent the whole state, so rank 0 gives orders instead.

The other ranks take orders from when they arrive at a boundary until they are sent on. They also arrive when the run
opens and when the script ends, since the checkpoints at those points need their shards. In a step that a
watchpoint has suspended, they take orders to read.
"""

from contextlib import suppress
from typing import Any

from wlab.engine.distributed.control_group import ControlGroup, RankLost
from wlab.engine.distributed.orders import Arrival, MainOrders, Order, WorkerOrders
from wlab.engine.distributed.rank_sync import MainRankSync, Step
from wlab.engine.distributed.sharded_stats import ShardedNeuronStats
from wlab.engine.distributed.worker_run import WorkerRun
from wlab.engine.edits.weight_change import WeightChange
from wlab.engine.inspection.watchpoints import Watchpoint
from wlab.engine.training.model_hooks import Attempt
from wlab.engine.training.state import SHARDED_PARTS, State
from wlab.errors import Refused

# How long a rank whose script has ended waits for the others. In the middle of a step it has probably failed alone.
END_SECONDS, FAILURE_SECONDS = 60, 10


class ShardedRankSync(MainRankSync):
    """Rank 0."""

    def __init__(self, control_group: ControlGroup, state: State) -> None:
        self.orders = MainOrders(control_group, state)
        super().__init__(control_group, state)
        assert state.sharded
        state.sharded.ranks = self.watching.orders = self.orders
        self.attempt: Attempt = lambda feature, function: function()
        self.orders.wait_for_arrivals()

    @property
    def lost(self) -> RankLost | None:
        return self.orders.lost

    @lost.setter
    def lost(self, error: RankLost | None) -> None:
        self.orders.lost = error

    def arrive(self) -> bool:
        wants_checkpoint = self.orders.wait_for_arrivals() or self.checkpoint_request.is_waiting
        self.checkpoint_request.take()
        if self.orders.listening and isinstance(neurons := self._state.neurons, ShardedNeuronStats):
            with suppress(RankLost):  # it is on record in `lost`, and the boundary ends the run
                self.attempt("the measurements of the weights", neurons.catch_up)
        return wants_checkpoint

    def _note_change(self, change: object) -> None:
        if not isinstance(change, WeightChange):  # every rank has applied that already
            super()._note_change(change)

    def _whole_state(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._state.parts.items() if name not in SHARDED_PARTS}

    def order_step(self, watchpoints: list[Watchpoint], branch: int, for_a_job: bool, judges_average: bool) -> None:
        super().order_step(watchpoints, branch, for_a_job, judges_average)
        self.orders.listening = False

    def dismiss(self) -> None:
        """The others stay until `close`, for the last checkpoint."""

    def send_on(self) -> None:
        """Let the other ranks go on with their script, without a step."""
        if self.orders.listening:
            self.update()
            self._broadcast(None)
        self.orders.listening = False

    def before_closing(self, *, in_step: bool) -> None:
        with suppress(Refused):  # wlab has detached on another rank
            self.orders.wait_for_arrivals(FAILURE_SECONDS if in_step else END_SECONDS)

    def close(self) -> None:
        with suppress(Refused):
            self.send_on()
        self.control_group.close()


class ShardedWorkerRun(WorkerRun):
    """A rank other than 0."""

    def __init__(self, control_group: ControlGroup, state: State) -> None:
        super().__init__(control_group, state)
        assert state.sharded
        state.sharded.ranks = self._orders = WorkerOrders(control_group, state)
        self.debugger.receive = self._after_orders
        self._dismissed = False
        self._saved_step: int | None = None  # at this rank's own request
        self._take_orders(wants_checkpoint=False)

    def _next_step_or_end(self) -> Step | None:
        request = self.rank_sync.checkpoint_request
        wants_checkpoint = request.is_waiting
        request.take()
        step = self._take_orders(wants_checkpoint=wants_checkpoint)
        self._dismissed = step is None
        self._saved_step = self.state.step if wants_checkpoint else None
        return step

    def _take_orders(self, *, wants_checkpoint: bool, seconds: float | None = None) -> Step | None:
        self.rank_sync.control_group.send(Arrival(self.state.step, wants_checkpoint), 0, seconds=seconds)
        step: Step | None = self._after_orders()
        return step

    def _after_orders(self) -> Any:
        """Rank 0's next message that is neither an order nor an update."""
        try:
            while isinstance(message := self._after_updates(), Order):
                self._orders.carry_out(message)
        finally:
            self._orders.roll_back()
        return message

    def close(self, *, in_step: bool) -> None:
        if not (self._dismissed or self.step_hooks.updating or self._saved_step == self.state.step):
            with suppress(Refused):  # rank 0 has gone, and says itself what it could not save
                self._take_orders(wants_checkpoint=True, seconds=FAILURE_SECONDS if in_step else END_SECONDS)
        self.rank_sync.control_group.close()
