"""Resolves a request to shrink into its goal, and each round of that goal into a change."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor

from wlab.engine.control.shrinking import wording
from wlab.engine.control.shrinking.measurements import Measurements, figures_of
from wlab.engine.control.shrinking.rehearsal import Rehearsal
from wlab.engine.edits.reply import Reply
from wlab.engine.edits.requests import Shrink
from wlab.engine.edits.shrink import ShrinkChange, write_statistics
from wlab.engine.history.run_history import RunHistory
from wlab.engine.training.evaluation import Evaluated
from wlab.engine.training.shrink_goal import ShrinkGoal
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.surgery.owners import select
from wlab.surgery.rollback.transaction import Transaction

MAX_STEPS = 10_000_000
MAX_ROUND = 4096
_KEPT_BY_A_STAGE = 0.85  # of the size. The importance is measured again before more is removed
_STEPS_OF_A_ROUND = 16  # at least, unless --max-drop needs the finer sizes
_HALVINGS = 3  # of a stage that costs more than --max-drop allows


def check(state: State, request: Shrink) -> list[int]:
    """Refuse a request that makes no sense. Returns the ids of the layers to keep."""
    shares = [share for share in (request.flops, request.params) if share is not None]
    if len(shares) != 1:
        code = "conflicting_options" if shares else "missing_argument"
        raise Refused(
            "Say how small the model is to be with one of --flops and --params, as in --flops 50%.", code=code
        )
    limits = (
        (0 < shares[0] < 1, f"The size to reach must be above 0% and below 100%, not {100 * shares[0]:g}%."),
        (0 <= request.steps <= MAX_STEPS, f"A shrink takes 0 to {MAX_STEPS:,} steps, not {request.steps:,}."),
        (
            request.round is None or 1 <= request.round <= MAX_ROUND,
            f"--round is 1 to {MAX_ROUND:,}, not {request.round}.",
        ),
        (0 <= (request.max_drop or 0) <= 100, f"--max-drop is 0 to 100 points of accuracy, not {request.max_drop}."),
    )
    for holds, message in limits:
        if not holds:
            raise Refused(message, code="invalid_value")
    return sorted({layer.id for pattern in request.keep for layer in select(state.network, pattern)[0]})


def _round_steps(share: float, steps: int, *, checks_accuracy: bool) -> list[int]:
    """Three quarters of the steps are left for recovery. With --max-drop, every size gets the same number."""
    rounds = math.ceil(math.log(share) / math.log(_KEPT_BY_A_STAGE))
    if checks_accuracy and steps:
        return [number * steps // rounds for number in range(rounds)]
    rounds = min(rounds, 1 + steps // 4 // _STEPS_OF_A_ROUND)
    return [number * (steps // 4) // max(1, rounds - 1) for number in range(rounds)]


class Rounds:
    def __init__(
        self,
        history: RunHistory,
        measurements: Measurements,
        check: Callable[[], None],
        show: Callable[[ShrinkGoal], None],
    ) -> None:
        """`show` is called whenever the model has another size."""
        self._history, self._state, self._measurements = history, history.state, measurements
        self._check, self._show = check, show
        self.evaluated = Evaluated({})  # of the model after a shrink without steps
        self._stage = 0

    @contextmanager
    def _rehearsal(self, goal: ShrinkGoal) -> Iterator[tuple[Rehearsal, Transaction]]:
        with self._history.transaction() as tx, self._state.network.with_copies():
            yield Rehearsal(self._state, tx, goal, self._check), tx
            tx.rollback()

    def goal(self, request: Shrink) -> ShrinkGoal:
        state, network, kept = self._state, self._state.network, check(self._state, request)
        before = {"flops": network.count_flops(), "parameters": network.count_parameters()}
        share = request.flops or request.params or 1.0
        goal = ShrinkGoal(
            measure="params" if request.flops is None else "flops",
            share=share,
            start_step=state.step,
            steps=request.steps,
            round_steps=_round_steps(share, request.steps, checks_accuracy=request.max_drop is not None),
            multiple=request.round,
            kept=kept,
            max_drop=request.max_drop,
            uniform=request.uniform,
            before=before,
        )
        self._show(goal)
        before |= figures_of(self._measurements.evaluate())
        if request.max_drop is not None and "accuracy" not in before:
            why = self._measurements.notes.get("no_eval_data", "Its evaluation gives none.")
            raise Refused(f"--max-drop needs this run's accuracy. {why}", code="no_eval_data")
        before |= (measurements := self._measurements).inference_time()
        return replace(goal, batch_size=measurements.batch_size, on_training_data=measurements.on_training_data)

    def whole(self, goal: ShrinkGoal) -> ShrinkChange:
        """All of it at once. For a goal with steps, that is only an estimate of where its rounds will lead."""
        checks_accuracy = goal.max_drop is not None and not goal.steps
        with self._rehearsal(goal) as (rehearsal, tx):
            statistics: dict[str, Tensor] = {}
            is_too_costly = False
            if checks_accuracy:
                statistics, is_too_costly = self._while_accurate(rehearsal, tx)
            else:
                self._in_stages(rehearsal, goal.final_size)
            if not is_too_costly:
                self._require_reached(rehearsal)
            if not checks_accuracy:
                statistics = self._recalibrate(tx)
            after = {}
            if not goal.steps:
                self.evaluated = self._measurements.evaluate()
                after = figures_of(self.evaluated)
            after |= self._measurements.inference_time()
            report = wording.outcome(self._state, rehearsal.goal, rehearsal.size, after, too_costly=is_too_costly)
        report.notes += self._measurements.notes.values()
        return ShrinkChange(None, rehearsal.removals, statistics, True, report)

    def first(self, goal: ShrinkGoal) -> ShrinkChange:
        """Of a goal with steps. It first finds out whether the goal can be reached."""
        with self._rehearsal(goal) as (rehearsal, _):
            rehearsal.shrink_to(goal.final_size, self._measurements.importance(-1))
            self._require_reached(rehearsal)
            goal, share = rehearsal.goal, rehearsal.size / goal.start_size
        if share > goal.share:
            goal = replace(goal, share=share, round_steps=_round_steps(share, goal.steps, checks_accuracy=True))
        return self.next(goal, is_first=True)

    def next(self, goal: ShrinkGoal, *, is_first: bool = False) -> ShrinkChange:
        with self._rehearsal(goal) as (rehearsal, tx):
            self._in_stages(rehearsal, goal.next_size)
            statistics = self._recalibrate(tx) if rehearsal.removals else {}
            goal = replace(rehearsal.goal, rounds_done=goal.rounds_done + 1)
            while goal.has_rounds and goal.next_size >= rehearsal.size:
                goal = replace(goal, rounds_done=goal.rounds_done + 1)
            report = Reply(wording.round_done(goal, rehearsal.size, is_first=is_first))
        return ShrinkChange(goal, rehearsal.removals, statistics, is_first, report)

    def _in_stages(self, rehearsal: Rehearsal, size: float) -> None:
        while rehearsal.size > size:
            stages = math.ceil(math.log(size / rehearsal.size) / math.log(_KEPT_BY_A_STAGE) - 0.25)
            goal_of_stage = size if stages <= 1 else rehearsal.size * (size / rehearsal.size) ** (1 / stages)
            self._stage += 1
            # Without steps, the weights that remain keep their values.
            moments = self._measurements.input_moments(self._stage) if rehearsal.goal.steps else None
            if not rehearsal.shrink_to(goal_of_stage, self._measurements.importance(self._stage), moments):
                return
            self._show(rehearsal.goal)

    def _while_accurate(self, rehearsal: Rehearsal, tx: Transaction) -> tuple[dict[str, Tensor], bool]:
        """Returns the norms' statistics at the last size, and whether the accuracy has stopped it."""
        goal, statistics, halvings = rehearsal.goal, dict[str, Tensor](), 0
        while rehearsal.size > goal.final_size and halvings <= _HALVINGS:
            size = max(goal.final_size, rehearsal.size * (1 - (1 - _KEPT_BY_A_STAGE) / 2**halvings))
            accepted = len(rehearsal.removals)
            self._stage += 1
            try:
                with tx.attempt():
                    if not rehearsal.shrink_to(size, self._measurements.importance(self._stage)):
                        return statistics, False
                    found = self._recalibrate(tx)
                    if not goal.allows(figures_of(self._measurements.evaluate())["accuracy"]):
                        raise _TooCostly
                statistics = found
                self._show(goal)
            except _TooCostly:
                del rehearsal.removals[accepted:]
                halvings += 1
        return statistics, rehearsal.size > goal.final_size

    def _recalibrate(self, tx: Transaction) -> dict[str, Tensor]:
        statistics = self._measurements.norm_statistics(self._stage)
        write_statistics(self._state.network, tx, statistics)
        return statistics

    def _require_reached(self, rehearsal: Rehearsal) -> None:
        """With --max-drop, the size is only a lower limit."""
        goal = rehearsal.goal
        if rehearsal.size > goal.final_size and (goal.max_drop is None or not rehearsal.removals):
            raise Refused(wording.out_of_reach(self._state, goal, rehearsal.size), code="cannot_reshape")


class _TooCostly(Exception):
    """Rolls a stage back."""
