"""Saves and loads a run's checkpoints, and knows which of them hold its present state.

A checkpoint may be written in the background. Every method here whose result depends on it waits for it first.
"""

import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from wlab import frames
from wlab.engine.distributed.sharded_checkpoints import with_source, write_shards
from wlab.engine.history.renumbering import Renumbering
from wlab.engine.inspection.watchpoints import Watchpoints
from wlab.engine.training.host_copies import return_freed_memory
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.storage import checkpoint_files, checkpoint_index, cleaning, codec, headers, queries
from wlab.storage.checkpoint_files import Damaged, PendingCheckpoint, Place, StagedCheckpoint, StateCopy
from wlab.storage.database import BranchPath
from wlab.storage.journal import Journal
from wlab.storage.metrics_log import MetricsLog
from wlab.storage.queries import Checkpoint
from wlab.storage.retention import Cleaned, Retention
from wlab.storage.shards import folders
from wlab.storage.writer import Database, FolderLost
from wlab.surgery.rollback.transaction import Transaction

LARGE_MODEL = 2**22  # bytes of weights


class CheckpointManager:
    def __init__(
        self, state: State, database: Database, metrics_log: MetricsLog, journal: Journal, watchpoints: Watchpoints
    ) -> None:
        self.renumbering = Renumbering(lambda: database.path)
        self._state, self._database, self._metrics_log = state, database, metrics_log
        self._journal, self._watchpoints = journal, watchpoints
        self.budget: int | None = None  # in bytes. None is the default of `Retention`
        self.warnings = checkpoint_index.catch_up(database)  # about the files that were found at the start
        checkpoint_index.remove_partial_files(database.path)
        self._last = max([database.last_id("checkpoints"), *database.unindexed])
        self._known: dict[int, Checkpoint] = {}  # those that were last saved or loaded, newest first
        self._pending: tuple[PendingCheckpoint, Callable[[int | Refused], object]] | None = None
        # The checkpoints that hold one revision of the state, and the one that it was just restored from.
        self._revision: int | None = None
        self._holding: list[int] = []
        self._memory_was_used = False  # since it was last returned to the system
        self._restored_from: int | None = None
        # Gets a function to call on the training thread, when a background write has ended.
        self.call_soon: Callable[[Callable[[], object]], object] = lambda function: None

    @property
    def last(self) -> int:
        """The number of the newest checkpoint."""
        return self._pending[0].number if self._pending else self._last

    # Which checkpoints hold the present state

    @property
    def is_saved(self) -> bool:
        """Whether a checkpoint holds the present state, or will when it is written. This does not wait."""
        return self._revision == self._state.revision and bool(self._holding)

    def holding(self) -> list[int]:
        self.wait()
        return list(filter(self._is_there, self._holding)) if self._revision == self._state.revision else []

    def _is_there(self, number: int) -> bool:
        """Files can be deleted under a live run, so none is relied on without a look."""
        return number in self._known and checkpoint_index.is_there(self._database.path, self._known[number])

    def can_recover(self, path: BranchPath | None = None) -> bool:
        """Whether a restart would find a checkpoint to apply the journal to. This does not wait."""
        found = queries.checkpoints_on(self._database, path or self._metrics_log.lineage.path)
        return any(checkpoint_index.is_there(self._database.path, checkpoint) for checkpoint in reversed(found))

    def restored_from(self) -> int | None:
        """The checkpoint that holds the present state but for the denials and settings that a restore kept."""
        number = self._restored_from if self._revision == self._state.revision else None
        return number if number and self._is_there(number) else None

    def _remember(self, checkpoint: Checkpoint) -> None:
        relied_on = {*self._holding, self._restored_from, *list(self._known)[:1]}
        self._known = {checkpoint.id: checkpoint} | {n: c for n, c in self._known.items() if n in relied_on}

    def note_loaded(self, checkpoint: Checkpoint, *, identical: bool, restored: bool) -> None:
        number = checkpoint.id
        self._remember(checkpoint)
        self._revision = self._state.revision
        self._holding = [number] if identical else []
        self._restored_from = number if restored else None

    def _note_saved(self, number: int, revision: int) -> None:
        if revision != self._revision:
            self._revision, self._holding, self._restored_from = revision, [], None
        self._holding.append(number)

    # Saving

    def copy_state(self, *, borrow: bool = False) -> StateCopy:
        """With `borrow`, tensors on the CPU are not copied, so the result is valid only until the state changes."""
        state = self._state
        self.note_memory_use()
        try:
            whole: dict[str, Any] = state.state_dict() | {"watchpoints": self._watchpoints.persistent()}
            tree, tensors = codec.encode(whole, borrow=borrow)
        except (MemoryError, RuntimeError) as error:
            raise Refused(
                f"The run's state could not be copied, so nothing was saved or changed: {frames.headline(error)}.",
                code="out_of_memory",
            ) from error
        shards = partial(write_shards, state.sharded, list(whole["network"]["youth"])) if state.sharded else None
        return StateCopy(state.step, state.age, state.stored_metrics, tree, tensors, state.revision, shards)

    @property
    def _model_is_large(self) -> bool:
        return sum(parameter.nbytes for parameter in self._state.task.model.parameters()) > LARGE_MODEL

    def note_memory_use(self) -> None:
        self._memory_was_used = True

    def return_memory(self) -> None:
        """Call this after any work that may have copied the state."""
        if self._memory_was_used and self._pending is None:
            self._memory_was_used = False
            if self._model_is_large:
                return_freed_memory()

    def save(self, kind: str) -> int:
        """Returns a checkpoint that holds the present state, which is a new one only if there is none."""
        self.wait()
        self.find_a_folder()
        if holding := self.holding():
            return holding[-1]
        number = self.save_copy(self.copy_state(borrow=True), kind)
        if kind != "head":  # otherwise this could remove the checkpoint that is about to be restored
            self.remove_old()
        return number

    @contextmanager
    def state_for_snapshot(self) -> Iterator[StateCopy | StagedCheckpoint]:
        """Keeps the present state for `save_copy` through an edit that may yet be refused. A large one is on disk."""
        if not self._model_is_large and not self._state.sharded:
            yield self.copy_state()
            return
        self.wait()
        state, place = self._state, self._next_place("snapshot")
        row = checkpoint_files.stage(self._database, self.copy_state(borrow=True), place, list(self._known)[:2])
        try:
            with ThreadPoolExecutor(1, "wlab-checkpoint") as pool:  # the disk catches up while the edit is made
                synced = pool.submit(checkpoint_files.sync, self._database, row)
                yield StagedCheckpoint(synced, state.age, state.stored_metrics, state.revision)
        finally:
            checkpoint_files.discard(self._database, row.id)

    def save_copy(self, copy: StateCopy | StagedCheckpoint, kind: str) -> int:
        self.wait()
        if isinstance(copy, StagedCheckpoint):
            checkpoint = copy.row.result()
            checkpoint_files.publish(self._database, checkpoint.id)
            self._index(checkpoint, copy.age)
        else:
            checkpoint = self._write(copy, self._next_place(kind))
        self._note_written(checkpoint, copy.age)
        self._note_saved(checkpoint.id, copy.revision)
        return checkpoint.id

    def save_in_background(self, kind: str, then: Callable[[int | Refused], object]) -> None:
        """Copy the state, and let training go on while it is written. `then` gets its number, or the error.

        Only a manual checkpoint is made of a state that is saved already.
        """
        if self.holding() and kind != "manual":
            return
        self.find_a_folder()
        if self._state.sharded:
            then(self._save_on_all_ranks(kind))
            return
        copies, place = [self.copy_state()], self._next_place(kind)
        pending = PendingCheckpoint(place.number, copies[0].revision, copies[0].age, Future())

        def write() -> None:
            try:
                checkpoint = self._write(copies.pop(), place)  # so that the copy is freed before the write is reported
                self._remove_old(place.keep_seconds, [place.number])
                pending.file.set_result(checkpoint)
            except Exception as error:  # `wait` raises it on the training thread
                pending.file.set_exception(error)

        threading.Thread(target=write, name="wlab-checkpoint").start()
        self._pending = pending, then
        self._note_saved(pending.number, self._state.revision)
        pending.file.add_done_callback(lambda _: self.call_soon(self._finish_if_written))

    def _save_on_all_ranks(self, kind: str) -> int | Refused:
        """The other ranks take orders only from the training thread, so training waits."""
        try:
            number = self.save_copy(self.copy_state(borrow=True), kind)
        except Refused as error:
            return error
        self.remove_old(spare=number)
        return number

    def find_a_folder(self) -> list[str]:
        """If the run folder is lost, make a new one for the checkpoint that follows. Returns notes."""
        database = self._database
        try:
            database.check()
        except FolderLost:
            if not database.save_anew():
                self._journal.begin_again(self._state.step)
                self._holding = []
            note = f"The run folder was deleted or replaced. The run is saved anew in {database.path}."
            self._warn(note)
            return [note]
        return []

    @property
    def _keep_seconds(self) -> float:
        return self._state.recipe.keep_seconds if self._state.has("recipe") else 0

    def _next_place(self, kind: str) -> Place:
        suffixes = (headers.WHOLE, headers.REMAINS, folders.SHARDS)
        taken = [n for suffix in suffixes for n in headers.numbers(self._database.path, suffix)]
        number = max([self._last, *taken]) + 1
        return Place(number, self._metrics_log.branch, self._journal.last, kind, self._keep_seconds)

    def _write(self, copy: StateCopy, place: Place) -> Checkpoint:
        """On any thread. The file says all that the index needs, so the checkpoint counts even if that must wait."""
        checkpoint = checkpoint_files.write(self._database, copy, place, list(self._known)[:2])
        self._index(checkpoint, copy.age)
        return checkpoint

    def _index(self, checkpoint: Checkpoint, age: int) -> None:
        checkpoint_index.add(self._database, [checkpoint])
        self._metrics_log.save(checkpoint.step, age, durable=True)

    def _note_written(self, checkpoint: Checkpoint, age: int) -> None:
        number = self._last = checkpoint.id
        self._remember(checkpoint)
        message = f"Saved checkpoint {number} ({checkpoint.kind})."
        self._metrics_log.log(checkpoint.step, age, "checkpoint", message, number)

    def _finish_if_written(self) -> None:
        if self._pending and self._pending[0].file.done():
            self.wait()

    def wait(self) -> None:
        """Wait for the checkpoint that is being written."""
        if self._pending is None:
            return
        pending, then = self._pending
        self._pending = None
        try:
            checkpoint = pending.file.result()
        except Refused as error:
            self._holding = [saved for saved in self._holding if saved != pending.number]
            then(error)
        else:
            self._note_written(checkpoint, pending.age)
            self.return_memory()
            then(checkpoint.id)

    # Removing

    def remove_old(self, spare: int | None = None) -> None:
        """`spare` is a checkpoint that the reply to an edit is about to name."""
        self.wait()
        self._remove_old(self._keep_seconds, [spare] if spare else [])

    def _remove_old(self, keep_seconds: float, spare: Collection[int]) -> None:
        try:
            Retention(self._database, self._metrics_log.lineage.path, keep_seconds, spare).trim(self.budget)
        except (Refused, OSError) as error:
            self._warn(f"Old checkpoints could not be removed: {error}")
        self._metrics_log.save(self._state.step, self._state.age)

    def clean(self, budget: int | None, *, dry_run: bool) -> Cleaned:
        self.wait()
        database = self._database
        retention = Retention(database, self._metrics_log.lineage.path, self._keep_seconds, cleaning.spared(database))
        return cleaning.clean(retention, database, budget, dry_run=dry_run)

    # Finding and loading

    def _rows(self, where: str, *values: int | str) -> list[Checkpoint]:
        self.wait()
        self._database.flush()
        return queries.checkpoints(self._database, where, *values)

    def find(self, number: int) -> Checkpoint:
        found = [checkpoint_index.revive(self._database, row) for row in self._rows("id = ?", number)]
        if not found or found[0].gone:
            problem = f"Checkpoint {number} {found[0].gone}" if found else f"There is no checkpoint {number}"
            code = "checkpoint_gone" if found else "no_such_checkpoint"
            raise Refused(f"{problem}. See `wlab checkpoints` for those that can be restored.", code=code)
        return found[0]

    def on_path(self, path: BranchPath) -> list[Checkpoint]:
        """Those whose files are there."""
        self.wait()
        return queries.on(queries.available(self._database), path)

    def last_before(self, entry: int) -> int:
        """The last one that was saved before this journal entry, whether or not its file is still there."""
        where = "id = (SELECT max(id) FROM checkpoints WHERE entry < ? AND kind != ? AND size > 0)"
        return max((row.id for row in self._rows(where, entry, queries.UNPLACED)), default=0)

    def read(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """The state dict for a load, which reads the large tensors from the file."""

        def live() -> dict[str, Tensor]:
            return self.copy_state(borrow=True).tensors

        self.note_memory_use()
        saved = checkpoint_files.read(self._database.path, checkpoint, self._state.device, live, to_load=True)
        saved["samples"] = self.renumbering.samples(checkpoint.id, saved["samples"])
        return with_source(saved, self._database.path, checkpoint) if self._state.sharded else saved

    def load_newest(self, tx: Transaction, path: BranchPath) -> tuple[Checkpoint, list[Checkpoint]]:
        """Load the newest checkpoint on the path that can be read. Returns it, and the newer ones that cannot."""
        self.wait()
        folder = self._database.path
        skipped: list[tuple[Checkpoint, str]] = []
        for checkpoint in reversed(queries.checkpoints_on(self._database, path)):
            try:
                saved = self.read(checkpoint)
            except Damaged as error:
                skipped.append((checkpoint, error.problem))
                continue
            self._state.load_state_dict(saved, tx)
            for bad, problem in skipped:
                file = headers.path_of(folder, bad.id)
                if file.exists() and not headers.matches(file, bad.size, bad.crc32):  # its file stays, for inspection
                    checkpoint_index.add(self._database, [bad._replace(gone=queries.DAMAGED)])
                self._warn(f"{problem} The run goes on from checkpoint {checkpoint.id}.")
            return checkpoint, [bad for bad, _ in skipped]
        problem = f" {skipped[0][1]}" if skipped else ""
        raise Refused(
            f"No checkpoint of this branch in {folder} can be read.{problem} "
            "Put back a copy, see what `wlab repair` can save, or start again with --fresh.",
            code="checkpoint_damaged",
        )

    def _warn(self, message: str) -> None:
        self._metrics_log.log(self._state.step, self._state.age, "warning", message)
