"""Messages between rank 0 and the other ranks. They use a separate gloo group, whose timeout outlasts any pause."""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from wlab.errors import Refused

_FRAME_BYTES = 2**13  # most messages fit in one frame, together with their length, and so cost one send
_CHUNK_BYTES = 2**28  # the rest of a longer message is sent in chunks
_LONGEST_PAUSE = timedelta(days=3650)
_JOIN_SECONDS = 120


class RankLost(Refused):
    """Another process of the job has gone, or does not answer."""

    code = "rank_lost"


def launched_ranks() -> tuple[int, int]:
    """This process's rank and the world size, from the process group or else from torchrun's environment."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else (0, 1)


class ControlGroup:
    """Every rank must create one, at the same point in its program."""

    _made = 0

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        ControlGroup._made += 1
        store = dist.distributed_c10d._get_default_store()
        self._store, self._left_key = store, f"wlab/{self._made}/left"
        keys = [f"wlab/{self._made}/{rank}" for rank in range(self.size)]
        try:
            store.set(keys[self.rank], "")
            store.wait(keys, timedelta(seconds=_JOIN_SECONDS))
        except RuntimeError:
            raise RankLost(
                f"Not all {self.size} ranks joined wlab within {_JOIN_SECONDS} seconds. Every rank must run it."
            ) from None
        self._group = dist.new_group(backend="gloo", timeout=_LONGEST_PAUSE)
        self._frame = torch.zeros(_FRAME_BYTES, dtype=torch.uint8, device="cpu")
        self._bytes = self._frame.numpy().data

    @classmethod
    def launched(cls, device: torch.device) -> "ControlGroup":
        """Initialise the process group too, for a process that torchrun started."""
        try:
            dist.init_process_group(dist.get_default_backend_for_device(device))
        except (ValueError, RuntimeError) as error:
            raise Refused(
                f"WORLD_SIZE is set, but the ranks cannot connect: {error}. Start them with torchrun.", code="rank_lost"
            ) from None
        return cls()

    def leave(self) -> None:
        """This rank trains on without wlab. The others lose their connection to it, and can then ask why."""
        self._store.set(self._left_key, "")
        dist.destroy_process_group(self._group)
        del self._group

    def _was_left(self) -> bool:
        try:
            return bool(self._store.check([self._left_key]))
        except RuntimeError:  # the store has gone with the rank that held it
            return False

    def send(self, message: object, *ranks: int) -> None:
        """Send to these ranks, or by default to every rank but 0. Blocks until they have received it."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        head, rest = data[: _FRAME_BYTES - 8], bytearray(memoryview(data)[_FRAME_BYTES - 8 :])
        self._bytes[: 8 + len(head)] = len(rest).to_bytes(8, "little") + head
        pieces = [self._frame]
        if rest:
            pieces += torch.frombuffer(rest, dtype=torch.uint8).split(_CHUNK_BYTES)
        for rank in ranks or range(1, self.size):
            with self.reaching(rank):
                for piece in pieces:
                    self._group.send([piece], rank, 0).wait()

    def receive(self, rank: int) -> Any:
        with self.reaching(rank):
            self._group.recv([self._frame], rank, 0).wait()
            rest = bytearray(int.from_bytes(self._bytes[:8], "little"))
            if rest:
                for piece in torch.frombuffer(rest, dtype=torch.uint8).split(_CHUNK_BYTES):
                    self._group.recv([piece], rank, 0).wait()
        return pickle.loads(bytes(self._bytes[8:]) + rest)

    @contextmanager
    def reaching(self, rank: int | None = None) -> Iterator[None]:
        """Turn a failure to communicate with this rank, or with None any rank, into RankLost."""
        try:
            yield
        except RuntimeError as error:
            if self._was_left():
                raise Refused("It has detached on another rank.", code="rank_detached") from None
            # A collective may also fail for a reason of its own.
            cause = f" The collective raised: {str(error).splitlines()[0][:300]}" if rank is None else ""
            if rank is None and self.size <= 2:
                rank = 1 - self.rank
            who = "A rank" if rank is None else f"Rank {rank}"
            raise RankLost(f"{who} has gone, or does not answer.{cause}") from error
