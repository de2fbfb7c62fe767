"""The states that a live run keeps between its checkpoints, so that `wlab restore --back` can go to a nearby step.

An exact run needs none, since it can retrain to any step. They are in files without a name, and end with the process.
"""

import shutil
import time
from functools import partial
from typing import Any, NamedTuple

import torch

from wlab.engine.history.checkpoint_manager import CheckpointManager
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.storage import checkpoint_files, queries
from wlab.storage.checkpoint_files import StateCopy
from wlab.storage.database import BranchPath, BranchSegment
from wlab.storage.journal import Journal
from wlab.storage.metrics_log import MetricsLog
from wlab.surgery.rng import CPU
from wlab.surgery.rollback.tensor_file import TensorFile
from wlab.surgery.stored_tensors import StoredTensor

TIME_SHARE = 0.003  # of training
MAX_STATES = 12
# Together they take up to this much, or as much as so many states. But they take only a share of the free space.
DISK_BYTES, DISK_STATES, FREE_SHARE = 2**30, 3, 0.25
# The guess at the time that the first one takes.
_FIRST_SECONDS, _FIRST_BYTES_PER_SECOND = 0.003, 5e8


class RecentState(NamedTuple):
    place: BranchSegment  # in the run's history
    tree: Any
    tensors: dict[str, StoredTensor]
    file: TensorFile

    @property
    def step(self) -> int:
        return int(self.place.step)

    def is_on(self, path: BranchPath) -> bool:
        end = path.get(self.place.branch)
        return end is not None and self.step <= end.step and self.place.entry <= end.entry

    def state_dict(self, device: torch.device) -> dict[str, Any]:
        return checkpoint_files.state_to_load(self.tree, self.tensors, device)


class RecentStates:
    def __init__(
        self, state: State, checkpoints: CheckpointManager, metrics_log: MetricsLog, journal: Journal, *, exact: bool
    ) -> None:
        self._state, self._checkpoints, self._metrics_log, self._journal = state, checkpoints, metrics_log, journal
        self._wanted = not exact and state.has("network") and not state.sharded
        self._kept: list[RecentState] = []  # oldest first. Replaced, never written to, since any thread may read it
        self._bytes = 3 * sum(p.nbytes for p in state.task.model.parameters())  # with Adam's two moments
        self._cost = _FIRST_SECONDS + self._bytes / _FIRST_BYTES_PER_SECOND  # of the last one, in seconds
        self.trained_seconds = 0.0  # since then
        self._has_warned = False
        self.every: int | None = None  # steps. A rule that rewinds needs them this close, whatever they cost
        self._last_step = -1

    @property
    def is_due(self) -> bool:
        if self.every and self._wanted and self._state.step % self.every == 0 and self._state.step != self._last_step:
            return True
        affordable = self._wanted and self.trained_seconds * TIME_SHARE >= self._cost
        return affordable and self._state.settings.checkpoint_every > 0

    def on(self, path: BranchPath) -> list[RecentState]:
        return [state for state in self._kept if state.is_on(path)]

    def save(self) -> None:
        self.trained_seconds, self._last_step, began = 0.0, self._state.step, time.perf_counter()
        if self._checkpoints.is_saved:
            return
        try:
            if self._bytes <= (room := self._room()):
                self._add(self._checkpoints.copy_state(borrow=True), room)
                self._checkpoints.return_memory()
                self._cost = time.perf_counter() - began
            else:
                self.close()
                self._warn("there is no room for one within the disk budget")
        except (OSError, Refused) as error:
            self._cost = max(self._cost, time.perf_counter() - began)
            self._warn(getattr(error, "strerror", None) or str(error).rstrip("."))

    def _room(self) -> float:
        folder, used = self._metrics_log.reader.path, sum(state.file.size for state in self._kept)
        room = min(max(DISK_BYTES, DISK_STATES * self._bytes), FREE_SHARE * (shutil.disk_usage(folder).free + used))
        budget = self._checkpoints.budget
        return room if budget is None else min(room, budget - queries.disk_bytes(folder))

    def _add(self, copy: StateCopy, room: float) -> None:
        self._bytes = sum(tensor.nbytes for tensor in copy.tensors.values())
        while self._kept and (
            len(self._kept) == MAX_STATES or self._bytes + sum(s.file.size for s in self._kept) > room
        ):
            self._remove(self._least_useful())
        if self._bytes > room:
            return
        file = TensorFile(self._metrics_log.reader.path)
        try:
            tensors = {name: _stored(file, tensor) for name, tensor in copy.tensors.items()}
        except OSError:
            file.close()
            raise
        place = BranchSegment(self._metrics_log.branch, self._checkpoints.last, copy.step, self._journal.last)
        self._kept = [*self._kept, RecentState(place, copy.tree, tensors, file)]

    def _least_useful(self) -> RecentState:
        """One of a branch that was left. Otherwise the one that leaves the smallest gap for its age."""
        path, now = self._metrics_log.lineage.path, self._state.step
        if left := [state for state in self._kept if not state.is_on(path)]:
            return left[0]
        steps = [0, *(state.step for state in self._kept), now]
        gaps = [(after - before) / (now - after + 1) for before, after in zip(steps, steps[2:])]
        return self._kept[gaps.index(min(gaps))]

    def _remove(self, state: RecentState) -> None:
        self._kept = [other for other in self._kept if other is not state]
        state.file.close()

    def _warn(self, why: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"No recent state is kept for `wlab restore --back`, which can go only to checkpoints: {why}."
            self._metrics_log.log(self._state.step, self._state.age, "warning", message)

    def close(self) -> None:
        for state in self._kept:
            self._remove(state)


def _stored(file: TensorFile, tensor: torch.Tensor) -> StoredTensor:
    shape, dtype = tensor.shape, tensor.dtype
    return StoredTensor(shape, dtype, CPU, partial(_read, file, file.write(tensor), shape, dtype))


def _read(file: TensorFile, offset: int, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return file.read_into(offset, torch.empty(shape, dtype=dtype, device=CPU))
