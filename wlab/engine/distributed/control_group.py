"""Messages between rank 0 and the other ranks, on a gloo group of their own that waits for as long as a pause lasts."""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from wlab.errors import Refused

_FRAME = 2**13  # bytes. Most messages fit in one, with their length, and so cost one send
_PIECE = 2**28
_LONGEST_PAUSE = timedelta(days=3650)
_JOIN_SECONDS = 120


class RankLost(Refused):
    """Another process of the job has gone, or does not answer."""

    code = "rank_lost"


def launched_ranks() -> tuple[int, int]:
    """This process's rank and the number of ranks, as torchrun or an initialised process group has them."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else (0, 1)


class ControlGroup:
    """Every rank must make one, at the same point of its program."""

    _made = 0

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        ControlGroup._made += 1
        store, keys = dist.distributed_c10d._get_default_store(), [f"wlab/{self._made}/{r}" for r in range(self.size)]
        try:
            store.set(keys[self.rank], "")
            store.wait(keys, timedelta(seconds=_JOIN_SECONDS))
        except RuntimeError:
            raise RankLost(
                f"Not all {self.size} ranks joined wlab within {_JOIN_SECONDS} seconds. Every rank must run it."
            ) from None
        self._group = dist.new_group(backend="gloo", timeout=_LONGEST_PAUSE)
        self._frame = torch.zeros(_FRAME, dtype=torch.uint8, device="cpu")
        self._bytes = self._frame.numpy().data

    @classmethod
    def launched(cls, device: torch.device) -> "ControlGroup":
        """For a process that torchrun started."""
        try:
            dist.init_process_group(dist.get_default_backend_for_device(device))
        except (ValueError, RuntimeError) as error:
            raise Refused(
                f"WORLD_SIZE is set, but the ranks cannot meet: {error}. Start them with torchrun.", code="rank_lost"
            ) from None
        return cls()

    def send(self, message: object, *ranks: int) -> None:
        """To these ranks; without any, to all the others. It returns once they have it."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        head, rest = data[: _FRAME - 8], bytearray(memoryview(data)[_FRAME - 8 :])
        self._bytes[: 8 + len(head)] = len(rest).to_bytes(8, "little") + head
        pieces = [self._frame, *(torch.frombuffer(rest, dtype=torch.uint8).split(_PIECE) if rest else ())]
        for rank in ranks or range(1, self.size):
            with self.reaching(rank):
                for piece in pieces:
                    self._group.send([piece], rank, 0).wait()

    def receive(self, rank: int) -> Any:
        with self.reaching(rank):
            self._group.recv([self._frame], rank, 0).wait()
            rest = bytearray(int.from_bytes(self._bytes[:8], "little"))
            for piece in torch.frombuffer(rest, dtype=torch.uint8).split(_PIECE) if rest else ():
                self._group.recv([piece], rank, 0).wait()
        return pickle.loads(bytes(self._bytes[8:]) + rest)

    @contextmanager
    def reaching(self, rank: int | None = None) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            who = "A rank" if rank is None and self.size > 2 else f"Rank {1 - self.rank if rank is None else rank}"
            raise RankLost(f"{who} has gone, or does not answer.") from error
