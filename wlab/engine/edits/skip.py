"""Skipping the batch, or the evaluation, that caused a fault."""

from dataclasses import dataclass
from typing import Any

from wlab.engine.edits.reply import Reply
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.operations import OPERATIONS, Operation
from wlab.surgery.rollback.transaction import Transaction


@dataclass
class SkipChange:
    position: list[int] | None  # the epoch and position after the batch; None drops the evaluation that is due
    ids: list[int]

    def to_dict(self) -> dict[str, Any]:
        return {"position": self.position, "ids": self.ids}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "SkipChange":
        return cls(stored["position"], stored["ids"])

    @property
    def row(self) -> Operation:
        return OPERATIONS["skip"]


def resolve_skip(state: State) -> SkipChange:
    if state.eval_due:
        return SkipChange(None, [])
    spec = state.batches.upcoming(state.settings.batch_size, state.train.denied)
    if spec is None:
        raise Refused("There is no batch to skip. Allow more samples, or lower the batch size.", code="no_batches")
    return SkipChange([spec.epoch, spec.end], spec.ids.tolist())


def apply_skip(state: State, tx: Transaction, change: SkipChange) -> Reply:
    if change.position is None:
        tx.set_attribute(state, "eval_due", False)
        return Reply("Skipped this step's evaluation.")
    epoch, position = change.position
    state.batches.load_state_dict((epoch, position), tx)
    return Reply("Skipped the batch.", samples=change.ids)
