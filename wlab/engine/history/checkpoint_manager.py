"""Saves and loads a run's checkpoints, and knows which of them hold its present state.

A checkpoint may be written in the background. Every method here whose result depends on it waits for it first.
"""

from collections.abc import Callable
from typing import Any

from wlab import frames
from wlab.engine.inspection.watchpoints import Watchpoints
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.storage import checkpoint_files, codec, queries
from wlab.storage.checkpoint_files import CheckpointFiles, Damaged, PendingCheckpoint, StateCopy
from wlab.storage.database import BranchPath, Database, WriteFailed
from wlab.storage.journal import Journal
from wlab.storage.metrics_log import MetricsLog
from wlab.storage.queries import Checkpoint
from wlab.surgery.transaction import Transaction


class CheckpointManager:
    def __init__(
        self, state: State, database: Database, metrics_log: MetricsLog, journal: Journal, watchpoints: Watchpoints
    ) -> None:
        self._state, self._database, self._metrics_log = state, database, metrics_log
        self._journal, self._watchpoints = journal, watchpoints
        self._files = CheckpointFiles(database, metrics_log)
        self._files.remove_leftovers()
        self._pending: tuple[PendingCheckpoint, Callable[[int | Refused], object]] | None = None
        # The checkpoints that hold one revision of the state, and the one that it was just restored from.
        self._revision: int | None = None
        self._holding: list[int] = []
        self._restored_from: int | None = None
        # Gets a function to call on the training thread, when a background write has ended.
        self.call_soon: Callable[[Callable[[], object]], object] = lambda function: None

    # Which checkpoints hold the present state

    @property
    def is_saved(self) -> bool:
        """Whether a checkpoint holds the present state, or will when it is written. This does not wait."""
        return self._revision == self._state.revision and bool(self._holding)

    def holding(self) -> list[int]:
        self.wait()
        return list(self._holding) if self._revision == self._state.revision else []

    def restored_from(self) -> int | None:
        """The checkpoint that holds the present state but for the denials and settings that a restore kept."""
        return self._restored_from if self._revision == self._state.revision else None

    def note_loaded(self, number: int, *, identical: bool, restored: bool) -> None:
        self._revision = self._state.revision
        self._holding = [number] if identical else []
        self._restored_from = number if restored else None

    def _note_saved(self, number: int, revision: int) -> None:
        if revision != self._revision:
            self._revision, self._holding, self._restored_from = revision, [], None
        self._holding.append(number)

    # Saving

    def copy_state(self) -> StateCopy:
        state = self._state
        try:
            tree, tensors = codec.encode(state.state_dict() | {"watchpoints": self._watchpoints.persistent()})
        except (MemoryError, RuntimeError) as error:
            raise Refused(
                f"The run's state could not be copied, so nothing was saved or changed: {frames.headline(error)}.",
                code="out_of_memory",
            ) from error
        return StateCopy(state.step, state.age, dict(state.metrics), tree, tensors, state.revision)

    def save(self, kind: str) -> int:
        """Returns a checkpoint that holds the present state, which is a new one only if there is none."""
        if holding := self.holding():
            return holding[-1]
        number = self.save_copy(self.copy_state(), kind)
        if kind != "head":  # otherwise this could remove the checkpoint that is about to be restored
            self.remove_old()
        return number

    def save_copy(self, copy: StateCopy, kind: str) -> int:
        self.wait()
        number = self._files.finish(self._files.begin(copy, kind, self._journal.last, in_background=False))
        self._note_saved(number, copy.revision)
        return number

    def save_in_background(self, kind: str, then: Callable[[int | Refused], object]) -> None:
        """Copy the state, and let training go on while it is written. `then` gets its number, or the error.

        Only a manual checkpoint is made of a state that is saved already.
        """
        if self.holding() and kind != "manual":
            return
        pending = self._files.begin(self.copy_state(), kind, self._journal.last, in_background=True)
        self._pending = pending, then
        self._note_saved(pending.number, self._state.revision)
        pending.file.add_done_callback(lambda _: self.call_soon(self._finish_if_written))

    def _finish_if_written(self) -> None:
        if self._pending and self._pending[0].file.done():
            self.wait()

    def wait(self) -> None:
        """Wait for the checkpoint that is being written, and add it to the index."""
        if self._pending is None:
            return
        pending, then = self._pending
        self._pending = None
        try:
            number = self._files.finish(pending)
        except Refused as error:
            self._holding = [saved for saved in self._holding if saved != pending.number]
            then(error)
        else:
            self.remove_old()
            then(number)

    def remove_old(self) -> None:
        state = self._state
        try:
            self._files.trim(state.recipe.keep_seconds if state.has("recipe") else 0)
        except (WriteFailed, OSError) as error:
            self._warn(f"Old checkpoints could not be removed: {error}")

    # Finding and loading

    def find(self, number: int) -> Checkpoint:
        self.wait()
        return self._files.find(number)

    def on_path(self, path: BranchPath) -> list[Checkpoint]:
        self.wait()
        return queries.checkpoints_on(self._database, path)

    def last_before(self, entry: int) -> Checkpoint:
        """The last one that was saved before this journal entry, whether or not its file is still there."""
        self.wait()
        return queries.checkpoints(self._database, "id = (SELECT max(id) FROM checkpoints WHERE entry < ?)", entry)[-1]

    def read(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return checkpoint_files.read(self._database.path, checkpoint, self._state.device)

    def load_newest(self, tx: Transaction, path: BranchPath) -> Checkpoint:
        """Load the newest checkpoint on the path that is not damaged."""
        damaged: list[tuple[Checkpoint, str]] = []
        for checkpoint in reversed(self.on_path(path)):
            try:
                saved = self.read(checkpoint)
            except Damaged as error:
                damaged.append((checkpoint, error.problem))
                continue
            self._state.load_state_dict(saved, tx)
            self._files.mark_damaged([bad for bad, _ in damaged])
            for _, problem in damaged:
                self._warn(f"{problem} The run goes on from checkpoint {checkpoint.id}.")
            return checkpoint
        problem = f" {damaged[0][1]}" if damaged else ""
        raise Refused(
            f"No checkpoint in {self._database.path} can be read.{problem} "
            "Put back a copy, or start again with --fresh.",
            code="checkpoint_damaged",
        )

    def _warn(self, message: str) -> None:
        self._metrics_log.log(self._state.step, self._state.age, "warning", message)
