"""Saves a run's checkpoints, and knows which of them hold its present state."""

from collections.abc import Callable

from wlab import frames
from wlab.engine.history.journal import Journal
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.storage.checkpoint_files import CheckpointFiles, PendingCheckpoint, StateCopy
from wlab.storage.database import WriteFailed


class CheckpointManager:
    def __init__(
        self, state: State, checkpoints: CheckpointFiles, journal: Journal, log: Callable[[str, str], None]
    ) -> None:
        self._state, self._checkpoints, self._journal, self._log = state, checkpoints, journal, log
        self.holding: list[int] = []  # checkpoints that hold the present state
        self.restored: int | None = None  # one that holds it but for the denials and settings carried over
        self._pending: tuple[PendingCheckpoint, Callable[[int | Refused], object]] | None = None
        self.wake: Callable[[], object] = lambda: None  # the training thread, when there is something to settle

    @property
    def standing(self) -> tuple[list[int], int | None]:
        """Which checkpoints hold the present state."""
        return list(self.holding), self.restored

    @standing.setter
    def standing(self, value: tuple[list[int], int | None]) -> None:
        self.holding, self.restored = value

    def moved_on(self) -> None:
        """The state is no longer that of any checkpoint."""
        self.holding, self.restored = [], None

    def save(self, kind: str) -> int:
        """Save a checkpoint. Only the user gets a second one of the same state."""
        self.settle()
        if kind == "manual" or not self.holding:
            self.holding.append(self._checkpoints.save(self.image(), kind, self._journal.last))
            if kind != "head":  # the checkpoint about to be restored must stay
                self.trim()
        return self.holding[-1]

    def save_meanwhile(self, kind: str, then: Callable[[int | Refused], object]) -> None:
        """Copy the state, and let training go on while it is written. `settle` calls `then`."""
        self.settle()
        if kind == "manual" or not self.holding:
            self._pending = self._checkpoints.begin(self.image(), kind, self._journal.last), then
            self.holding.append(self._pending[0].number)
            self._pending[0].file.add_done_callback(lambda _: self.wake())

    def settle(self, *, wait: bool = True) -> None:
        """Put the checkpoint that is being written on record. Call it before anything that relies on checkpoints."""
        if self._pending is None or not (wait or self._pending[0].file.done()):
            return
        (pending, then), self._pending = self._pending, None
        try:
            number = self._checkpoints.finish(pending)
        except Refused as error:
            self.holding = [saved for saved in self.holding if saved != pending.number]
            then(error)
        else:
            self.trim()
            then(number)

    def image(self) -> StateCopy:
        try:
            return StateCopy.of(self._state)
        except (MemoryError, RuntimeError) as error:
            raise Refused(
                f"The run's state could not be copied, so nothing was saved or changed: {frames.headline(error)}.",
                code="out_of_memory",
            ) from error

    def trim(self) -> None:
        try:
            self._checkpoints.trim(self._state.active_recipe.keep_seconds)
        except (WriteFailed, OSError) as error:
            self._log("warning", f"Old checkpoints could not be removed: {error}")
