"""Messages between rank 0 and the other ranks. They use a separate gloo group, whose timeout outlasts any pause."""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from wlab import frames
from wlab.errors import Refused

_FRAME_BYTES = 2**13  # most messages fit in one frame, together with their length, and so cost one send
_CHUNK_BYTES = 2**28  # the rest of a longer message is sent in chunks
_LONGEST_PAUSE = timedelta(days=3650)
_JOIN_SECONDS = 120
_CONFIRM_SECONDS = 10


class RankLost(Refused):
    """Another process of the job has gone, or does not answer."""

    code = "rank_lost"


class CollectiveFailed(Exception):
    """A collective has raised on every rank, as when the backend does not support its tensors."""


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
        self._group: Any = dist.new_group(backend="gloo", timeout=_LONGEST_PAUSE)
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
        self.close()

    def close(self) -> None:
        """Any rank that is waiting for this one gets RankLost."""
        group, self._group = self._group, None
        if group is not None and dist.is_initialized():
            with suppress(ValueError):  # the script has destroyed all groups, and made a new default one
                dist.destroy_process_group(group)

    def _was_left(self) -> bool:
        try:
            return bool(self._store.check([self._left_key]))
        except RuntimeError:  # the store has gone with the rank that held it
            return False

    def send(self, message: object, *ranks: int, seconds: float | None = None) -> None:
        """Send to these ranks, or by default to every rank but 0. Blocks until they have received it.

        If that takes more than `seconds`, the connection is given up for good.
        """
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        head, rest = data[: _FRAME_BYTES - 8], bytearray(memoryview(data)[_FRAME_BYTES - 8 :])
        self._bytes[: 8 + len(head)] = len(rest).to_bytes(8, "little") + head
        pieces = [self._frame]
        if rest:
            pieces += torch.frombuffer(rest, dtype=torch.uint8).split(_CHUNK_BYTES)
        for rank in ranks or range(1, self.size):
            with self.reaching(rank):
                for piece in pieces:
                    _wait(self._open_group().send([piece], rank, 0), seconds)

    def receive(self, rank: int, seconds: float | None = None) -> Any:
        with self.reaching(rank):
            _wait(self._open_group().recv([self._frame], rank, 0), seconds)
            rest = bytearray(int.from_bytes(self._bytes[:8], "little"))
            if rest:
                for piece in torch.frombuffer(rest, dtype=torch.uint8).split(_CHUNK_BYTES):
                    self._group.recv([piece], rank, 0).wait()
        return pickle.loads(bytes(self._bytes[8:]) + rest)

    def all_equal(self, value: object) -> bool:
        """Whether every rank has given the same value."""
        if self.rank:
            self.send(value, 0)
            return bool(self.receive(0))
        others = [self.receive(rank) for rank in range(1, self.size)]
        self.send(equal := all(other == value for other in others))
        return equal

    def _open_group(self) -> Any:
        if self._group is None:
            raise Refused("wlab has detached from the other ranks.", code="rank_detached")
        return self._group

    @contextmanager
    def reaching(self, rank: int) -> Iterator[None]:
        """Turn a failure to communicate with this rank into RankLost."""
        try:
            yield
        except RuntimeError as error:
            if self._was_left():
                raise Refused("It has detached on another rank.", code="rank_detached") from None
            raise RankLost(f"Rank {rank} has gone, or does not answer.") from error

    @contextmanager
    def collective(self) -> Iterator[None]:
        """Tells why a collective has failed: CollectiveFailed if all ranks are there, and otherwise RankLost."""
        try:
            yield
        except RuntimeError as error:
            cause = frames.headline(error).splitlines()[0][:300]
            try:
                self._confirm_failure()
            except RankLost as lost:
                raise RankLost(f"{lost} A collective raised {cause}") from error
            raise CollectiveFailed(cause) from error

    def _confirm_failure(self) -> None:
        """A rank that is still waiting in the collective cannot answer, and counts as lost."""
        if self.rank:
            self.send(CollectiveFailed, 0, seconds=_CONFIRM_SECONDS)
            answers = {0: self.receive(0, _CONFIRM_SECONDS * self.size)}
        else:
            answers = {rank: self.receive(rank, _CONFIRM_SECONDS) for rank in range(1, self.size)}
            self.send(CollectiveFailed)
        for rank, answer in answers.items():
            if answer is not CollectiveFailed:
                raise RankLost(f"Rank {rank} has gone on alone.")


def _wait(work: Any, seconds: float | None) -> None:
    if seconds is None:
        work.wait()
    else:
        work.wait(timedelta(seconds=seconds))
