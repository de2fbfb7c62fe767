"""Work on a sharded model, which rank 0 orders and every rank does on its own shards.

Each message from rank 0 gets exactly one answer from each other rank, even from one that has failed. None of this uses
a collective, so a failure cannot leave a rank waiting.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from wlab import frames
from wlab.engine.distributed.control_group import ControlGroup, RankLost
from wlab.engine.training.state import State
from wlab.errors import Refused, WlabError
from wlab.surgery.rollback.transaction import Transaction
from wlab.surgery.sharding.ranks import RanksAway

T = TypeVar("T")


class Arrival(NamedTuple):
    """To rank 0: this rank is between two steps, and takes orders until it is sent on."""

    step: int
    wants_checkpoint: bool  # a signal has come, or its script has ended


class Read(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]


class Change(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    folder: Path | None  # for large backups


class Results(NamedTuple):
    """From rank 0, during a change: the value of each rank."""

    values: list[Any]


class Verdict(NamedTuple):
    """From rank 0: whether to keep the latest change."""

    commit: bool


class Answer(NamedTuple):
    value: Any = None
    finished: bool = True  # the order is carried out. Otherwise the rank waits for `Results`
    failure: tuple[str, str] | None = None  # its code and message


Order = Read | Change | Verdict


class MainOrders:
    """Rank 0's end."""

    rank = 0

    def __init__(self, control_group: ControlGroup, state: State) -> None:
        self._control_group, self._state = control_group, state
        self._others = range(1, control_group.size)
        self.listening = False  # the other ranks have arrived
        self.lost: RankLost | None = None
        self._changing = False
        self._answers_due = False

    def wait_for_arrivals(self, seconds: float | None = None) -> bool:
        """Returns whether a rank wants a checkpoint."""
        if self.listening or self.lost:
            return False
        try:
            arrivals = [self._control_group.receive(rank, seconds) for rank in self._others]
        except RankLost as error:
            self.lost = error
            return False
        for rank, arrival in zip(self._others, arrivals):
            if not isinstance(arrival, Arrival) or arrival.step != self._state.step:
                self.lost = RankLost(f"Rank {rank} is at another point of the loop than rank 0.")
                return False
        self.listening = True
        return any(arrival.wants_checkpoint for arrival in arrivals)

    def collect(self, read: Callable[..., T], *args: Any) -> list[T]:
        if self._changing:
            return self.exchange(read(self._state.network, *args))
        self._send(Read(read, args))
        try:
            return [read(self._state.network, *args), *self._values(finished=True)]
        finally:
            self._skip_answers()

    def exchange(self, value: T) -> list[T]:
        values = [value, *self._values(finished=False)]
        self._send(Results(values))
        return values

    def change(self, tx: Transaction, apply: Callable[..., T], *args: Any) -> T:
        self._send(Change(apply, args, tx.folder))
        tx.on_commit(partial(self._decide, commit=True))
        tx.on_rollback(partial(self._decide, commit=False))
        self._changing = True
        try:
            result = apply(self._state, tx, *args)
            self._values(finished=True)
        finally:
            self._changing = False
        return result

    def _decide(self, *, commit: bool) -> None:
        """It does not raise, since the rest of the commit or the rollback must go on."""
        self._skip_answers()
        try:
            self._send(Verdict(commit))
        except RankLost:
            return
        self._skip_answers()

    def _send(self, message: Order | Results) -> None:
        if self.lost:
            raise self.lost
        if not self.listening:
            raise RanksAway("The other ranks are not between two steps, and they have most of the model.")
        try:
            self._control_group.send(message)
        except RankLost as error:
            self.lost = error
            raise
        self._answers_due = True

    def _answers(self) -> list[Answer]:
        self._answers_due = False
        try:
            return [self._control_group.receive(rank) for rank in self._others]
        except RankLost as error:
            self.lost = error
            raise

    def _skip_answers(self) -> None:
        if self._answers_due:
            with suppress(RankLost):  # it is on record in `lost`
                self._answers()

    def _values(self, *, finished: bool) -> list[Any]:
        answers = self._answers()
        for rank, answer in zip(self._others, answers):
            if answer.failure:
                code, message = answer.failure
                raise Refused(f"That failed on rank {rank}, and nothing was changed: {message}", code=code)
            if answer.finished != finished:
                raise Refused(f"The model on rank {rank} differs from the one on rank 0.", code="ranks_differ")
        return [answer.value for answer in answers]


class _Cancelled(Exception):
    """Rank 0 has given up the change that this rank is in the middle of."""


class WorkerOrders:
    """The end of a rank other than 0."""

    def __init__(self, control_group: ControlGroup, state: State) -> None:
        self._control_group, self._state = control_group, state
        self.rank = control_group.rank
        self._undecided: list[Transaction] = []

    def carry_out(self, order: Order) -> None:
        try:
            answer = Answer(self._carry_out(order))
        except _Cancelled:
            self._carry_out(Verdict(commit=False))
            answer = Answer()
        except Exception as error:  # rank 0 reports it, and has any change rolled back
            if isinstance(error, WlabError) and error.code in ("rank_lost", "rank_detached"):
                self.roll_back()
                raise
            answer = Answer(failure=_failure(error))
        self._control_group.send(answer, 0)

    def _carry_out(self, order: Order) -> Any:
        if isinstance(order, Read):
            return order.function(self._state.network, *order.args)
        if isinstance(order, Change):
            self._undecided.append(tx := Transaction(order.folder))
            order.function(self._state, tx, *order.args)
        else:
            with self._undecided.pop() as tx:
                if not order.commit:
                    tx.rollback()
        return None

    def roll_back(self) -> None:
        """Rank 0 has gone before it decided."""
        while self._undecided:
            self._carry_out(Verdict(commit=False))

    def collect(self, read: Callable[..., T], *args: Any) -> list[T]:
        return self.exchange(read(self._state.network, *args))

    def exchange(self, value: T) -> list[T]:
        assert self._undecided
        self._control_group.send(Answer(value, finished=False), 0)
        if not isinstance(results := self._control_group.receive(0), Results):
            raise _Cancelled
        return results.values

    def change(self, tx: Transaction, apply: Callable[..., T], *args: Any) -> T:
        raise AssertionError("only rank 0 orders a change")


def _failure(error: Exception) -> tuple[str, str]:
    if isinstance(error, WlabError):
        return error.code, str(error)
    return "out_of_memory" if frames.out_of_memory(error) else "request_failed", frames.describe(error)
