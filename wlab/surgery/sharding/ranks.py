"""What a sharded network needs of the other ranks."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from wlab.errors import Refused
from wlab.surgery.rollback.transaction import Transaction

T = TypeVar("T")


class RanksAway(Refused):
    """The other ranks are running the script, so a request that needs their shards must wait for the boundary."""

    code = "busy"


class Ranks(Protocol):
    """Rank 0 calls these between two steps. The function and its arguments are pickled."""

    rank: int

    def collect(self, read: Callable[..., T], *args: Any) -> list[T]:
        """Each rank's result of `read(network, *args)`. Within `change`, every rank must make this call."""

    def exchange(self, value: T) -> list[T]:
        """Within `change`: every rank gives a value, and gets those of all."""

    def change(self, tx: Transaction, apply: Callable[..., T], *args: Any) -> T:
        """Call `apply(state, tx, *args)` on every rank. All of them keep the change if `tx` commits, or none does."""
