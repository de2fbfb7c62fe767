"""Finds the point that a restore goes to, and the saved state from which it gets there."""

from typing import NamedTuple

from wlab.engine.edits.requests import Restore
from wlab.engine.history.recent_states import RecentState
from wlab.engine.history.run_history import RunHistory
from wlab.errors import Refused
from wlab.storage import queries
from wlab.storage.database import BranchSegment, entry_is_on
from wlab.storage.queries import Checkpoint
from wlab.text import count

Source = Checkpoint | RecentState


class Target(NamedTuple):
    source: Source
    point: BranchSegment  # where the new branch starts. If that is after the source, the run retrains to it
    asked_step: int | None  # None if a checkpoint was asked for

    @property
    def step(self) -> int:
        return int(self.point.step)

    @property
    def steps_to_retrain(self) -> int:
        return self.step - self.source.step


def place_of(source: Source) -> BranchSegment:
    if isinstance(source, RecentState):
        return source.place
    return BranchSegment(source.branch, source.id, source.step, source.entry)


def asked_step(request: Restore, now: int) -> int | None:
    if request.back is not None:
        if not 0 <= request.back <= now:
            raise Refused(
                f"The run is at step {now:,}, so it cannot go back {count(request.back, 'step')}. Give 0 to {now:,}.",
                code="invalid_value",
            )
        return now - request.back
    if request.step is not None and not 0 <= request.step <= now:
        raise Refused(
            f"The run is at step {now:,}, so it cannot go back to step {request.step:,}. To reach a branch that it "
            "has left, restore one of the checkpoints in `wlab history`.",
            code="invalid_value",
        )
    return request.step


def find_target(history: RunHistory, checkpoint: int, step: int | None) -> Target:
    """A step stands for the moment when it had just been taken, ahead of any edit that was made there."""
    if step is None:
        found = history.checkpoints.find(checkpoint)
        return Target(found, place_of(found), None)
    path = history.metrics_log.lineage.path
    saved: list[Source] = [*history.checkpoints.on_path(path), *history.recent_states.on(path)]
    if not (earlier := [source for source in saved if source.step <= step]):
        oldest = f"The oldest is of step {min(s.step for s in saved):,}." if saved else "See `wlab history`."
        raise Refused(f"The run has no saved state at or before step {step:,}. {oldest}", code="no_such_checkpoint")
    if history.state.can_rewind_data:
        entries = queries.journal(history.database, "WHERE step < ? ORDER BY id", step)
        entry = max((e.id for e in entries if entry_is_on(path, e.branch, e.id)), default=0)
        if usable := [source for source in earlier if place_of(source).entry <= entry]:
            source = max(usable, key=lambda source: (source.step, place_of(source).entry))
            if source.step == step:
                return Target(source, place_of(source), step)
            branch = min(number for number, end in path.items() if end.step >= step)
            return Target(source, BranchSegment(branch, place_of(source).checkpoint, step, entry), step)
    source = max(earlier, key=lambda source: (source.step, -place_of(source).entry))
    return Target(source, place_of(source), step)
