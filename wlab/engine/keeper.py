"""Makes a run's changes last: it applies and journals edits, saves checkpoints, restores and recovers."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from wlab.engine import journal, run_edits, weight_edits
from wlab.engine.checkpoints import Checkpoints, Damaged, Image
from wlab.engine.commands import Edit, Reply, Restore, SampleEdit, SettingsEdit, WeightEdit
from wlab.engine.history import History
from wlab.engine.journal import Change, Entry, Journal
from wlab.engine.run_edits import RestoreChange
from wlab.engine.state import State
from wlab.engine.store import Store, WriteFailed
from wlab.engine.weight_edits import DESTROYING, RESHAPING, WeightChange
from wlab.errors import Refused
from wlab.surgery.transaction import Transaction
from wlab.text import count

MAX_REQUEST_ID = 200


@dataclass
class Recovery:
    """What is left to do after loading a checkpoint: train to each entry's step and apply it, then train to `step`."""

    entries: deque[Entry]
    step: int


class Keeper:
    def __init__(self, state: State, store: Store, *, exact: bool) -> None:
        self.state, self.store, self.exact = state, store, exact
        self.history = History(store, store.last_id("branches"))
        self.journal = Journal(store, self.history)
        self.checkpoints = Checkpoints(store, self.history)
        self._saved: list[int] = []  # checkpoints that hold the present state
        self._restored: int | None = None  # one that holds it but for the denials and settings carried over

    def moved_on(self) -> None:
        """The state is no longer that of any checkpoint."""
        self._saved, self._restored = [], None

    def log(self, kind: str, message: str) -> None:
        self.history.log(self.state.step, self.state.age, kind, message)

    def stamp(self, reply: Reply) -> Reply:
        reply.run, reply.step = self.state.settings.name, self.state.step
        reply.layout_version = reply.layout_version or self.journal.layout_version
        return reply

    def save(self, kind: str) -> int:
        """Save a checkpoint. Only the user gets a second one of the same state."""
        if kind == "manual" or not self._saved:
            self._saved.append(self.checkpoints.save(Image.of(self.state), kind, self.journal.last))
            if kind != "head":  # the checkpoint about to be restored must stay
                self._trim()
        return self._saved[-1]

    def _trim(self) -> None:
        try:
            self.checkpoints.trim()
        except (WriteFailed, OSError) as error:
            self.log("warning", f"Old checkpoints could not be removed: {error}")

    def edit(self, edit: Edit) -> Reply:
        """Apply an edit and put it on disk, or raise and change nothing."""
        if len(edit.request_id) > MAX_REQUEST_ID:
            raise Refused(f"A request id has at most {MAX_REQUEST_ID} characters, not {len(edit.request_id):,}.")
        if edit.request_id and not edit.dry_run and (earlier := self.journal.reply_to(edit.request_id)):
            return earlier
        if edit.layout_version not in (None, self.journal.layout_version):
            raise Refused(
                f"The model's layout has changed since this edit was chosen (version {edit.layout_version}, now "
                f"{self.journal.layout_version}), so its ids may mean other neurons. Look again, and repeat it."
            )
        if isinstance(edit.change, Restore):
            return self._restore(edit, edit.change)
        state, change = self.state, self._resolve(edit)
        operation = change.operation if isinstance(change, WeightChange) else None
        wants_snapshot = (operation in DESTROYING or not self.exact) and not edit.dry_run
        snapshot = Image.of(state) if wants_snapshot and not self._saved else None
        with Transaction() as tx:
            reply = journal.apply(state, tx, change)
            if edit.dry_run or not reply.changed:
                tx.rollback()
                reply.dry_run = edit.dry_run
                return self.stamp(reply)
            if snapshot is not None:
                self._saved.append(self.checkpoints.save(snapshot, "snapshot", self.journal.last))
            if wants_snapshot:
                reply.checkpoint = self._saved[-1]
            reply.layout_version = self.journal.layout_version + (operation in RESHAPING)
            self.journal.append(state, change, self.stamp(reply), edit.request_id)
        self.moved_on()
        self.log("edit", reply.message)
        if snapshot is not None:
            self._trim()
        return reply

    def _resolve(self, edit: Edit) -> Change:
        match edit.change:
            case WeightEdit():
                return weight_edits.resolve(self.state, edit.change)
            case SampleEdit():
                return run_edits.resolve_samples(self.state, edit.change)
            case SettingsEdit():
                return run_edits.resolve_settings(self.state, edit.change)
        return run_edits.resolve_skip(self.state)

    def _restore(self, edit: Edit, restore: Restore) -> Reply:
        state, target = self.state, self.checkpoints.find(restore.checkpoint)
        if target.id in self._saved or (target.id == self._restored and not restore.exact):
            message = f"The run already stands at checkpoint {target.id}. Nothing changed."
            return self.stamp(Reply(message, changed=False, dry_run=edit.dry_run))
        saved = self.checkpoints.read(target, state.network.device)
        kept = {name: value for name, value in vars(state.settings).items() if name != "batch_size"}
        denied = state.train.denied
        if restore.exact:
            kept["limit"], denied = saved["settings"]["limit"], saved["samples"]["train"]["denied"]
        if not state.feed.has_batches(saved["settings"]["batch_size"], denied):
            raise Refused(
                f"With the current denials, checkpoint {target.id} has no full batch to train on. Use --exact."
            )
        change = RestoreChange(target.id, kept, np.flatnonzero(denied).tolist())
        identical = (
            np.array_equal(denied, saved["samples"]["train"]["denied"]) and kept.items() <= saved["settings"].items()
        )

        reply = Reply(f"Restored checkpoint {target.id}: from step {state.step:,} to step {target.step:,}.")
        if not restore.exact:
            limit = "no step limit" if kept["limit"] is None else f"the limit of {count(kept['limit'], 'step')}"
            reply.notes.append(
                f"Kept the current {count(len(change.denied), 'denial')} and {limit}; --exact takes the checkpoint's."
            )
        if state.feed.source.stream:
            reply.notes.append(f"The training data is {state.feed.source.stream}, which is not rewound.")
        if edit.dry_run:
            reply.dry_run = True
            return self.stamp(reply)
        # A head that was only just restored is the same checkpoint again, and what it carried over goes along.
        reply.checkpoint = self._restored if self._restored and not restore.exact else self.save("head")
        with Transaction() as tx:
            state.load(tx, saved)
            journal.apply(state, tx, change)
            reply.layout_version = self.journal.layout_version + 1
            self.journal.append(state, change, self.stamp(reply), edit.request_id, fork=target)
        self._saved, self._restored = [target.id] if identical else [], target.id
        self.log("edit", reply.message)
        self._trim()
        return reply

    def recover(self, step: int | None = None) -> Recovery:
        """Load the newest good checkpoint. The way from there leads to the last edit, or on to `step`."""
        damaged = []
        for checkpoint in reversed(self.checkpoints.on_path(self.history.branch)):
            try:
                saved = self.checkpoints.read(checkpoint, self.state.network.device)
            except Damaged as error:
                damaged.append((checkpoint, str(error).removesuffix(" Use another.")))
                continue
            with Transaction() as tx:
                self.state.load(tx, saved)
            self.checkpoints.mark_damaged([bad for bad, _ in damaged])
            for _, problem in damaged:
                self.log("warning", f"{problem} Going on from checkpoint {checkpoint.id}.")
            entries = deque(self.journal.since(checkpoint))
            if step is None:
                step = entries[-1].step if entries else checkpoint.step
                self.history.forget_after(step)
            self._saved, self._restored = [checkpoint.id], None
            return Recovery(entries, step)
        raise Refused(
            f"No checkpoint in {self.store.folder.path} can be read. "
            f"{damaged[0][1] if damaged else ''} Put back a copy, or start again with --fresh."
        )

    def replay(self, entry: Entry) -> None:
        with Transaction() as tx:
            journal.apply(self.state, tx, entry.change)
        self.moved_on()
