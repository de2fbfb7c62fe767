"""The later rounds of a shrink that is being tried. They stay in memory, unless the trial is kept."""

from typing import NamedTuple

from wlab.engine.control.components import Components
from wlab.engine.edits import changes
from wlab.engine.edits.reply import Reply
from wlab.engine.edits.shrink import ShrinkChange
from wlab.storage.checkpoint_files import StateCopy

_MODEL_PARTS = ("network", "neurons", "shrink")


class TriedRound(NamedTuple):
    change: ShrinkChange
    reply: Reply
    points: int  # of the trial's metrics before it


class TriedRounds:
    def __init__(self, components: Components, *, may_go_back: bool) -> None:
        self._components, self._history, self._state = components, components.history, components.history.state
        self._may_go_back = may_go_back
        self._before_last: StateCopy | None = None
        self.rounds: list[TriedRound] = []

    def apply(self, change: ShrinkChange) -> Reply:
        history = self._history
        if self._may_go_back and change.goal:
            self._before_last = history.checkpoints.copy_state()
        with history.transaction() as tx:
            reply = history.stamp(changes.apply(self._state, tx, change))
        self.rounds.append(TriedRound(change, reply, len(history.metrics_log.aside or ())))
        self._components.evaluator.outdate()
        if not change.is_first:  # the trial records that size itself
            self._components.step_metrics.record_size()
        return reply

    def take_back_last_round(self) -> None:
        """Only the model goes back, so that both sides of the trial end at the same step."""
        assert self._before_last
        state = self._state
        with self._history.transaction() as tx:
            state.load_state_dict(self._before_last.state_dict(state.device), tx, state.parts.keys() - _MODEL_PARTS)
        self._components.evaluator.forget()
