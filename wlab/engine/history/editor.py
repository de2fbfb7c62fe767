"""Makes a run's changes last: it applies and journals edits, saves checkpoints, restores and recovers."""

from collections import deque
from functools import partial
from typing import Any

import numpy as np

from wlab.engine.control.commands import (
    Edit,
    OptimizerEdit,
    RecipeEdit,
    Relabel,
    Reply,
    Restore,
    SampleEdit,
    SettingsEdit,
    Undo,
    WeightEdit,
)
from wlab.engine.control.jobs import RecoveryPlan
from wlab.engine.edits import recipe_edits, run_edits, weights
from wlab.engine.edits.recipe_edits import OptimizerChange, RecipeChange
from wlab.engine.edits.run_edits import RestoreChange, UndoChange
from wlab.engine.edits.weights import DESTROYING, RESHAPING, WeightChange
from wlab.engine.history import journal
from wlab.engine.history.checkpoint_manager import CheckpointManager
from wlab.engine.history.journal import Change, Entry, Journal
from wlab.engine.inspection.watchpoints import Watchpoint, Watchpoints
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.storage import checkpoint_files, queries
from wlab.storage.checkpoint_files import KEEP_EDITS, CheckpointFiles, Damaged, StateCopy
from wlab.storage.database import BranchPath, BranchSegment, Database
from wlab.storage.metrics_log import MetricsLog
from wlab.storage.queries import Checkpoint
from wlab.surgery.transaction import Transaction
from wlab.text import Note, count

MAX_REQUEST_ID = 200
UNASKED_REWIND = 100  # steps that an undo may rewind without a confirmation
_REMEMBERED_BYTES = 2**28  # of states before recent edits, kept in memory so that undoing them needs no retraining


class Editor:
    def __init__(self, state: State, database: Database, *, exact: bool) -> None:
        self.state, self.database, self.exact = state, database, exact
        self.history = MetricsLog(database)
        self.journal = Journal(database, self.history)
        self.checkpoints = CheckpointFiles(database, self.history)
        self.watchpoints = Watchpoints(database)
        state.watching = self.watchpoints.lasting
        self.checkpoint_manager = CheckpointManager(state, self.checkpoints, self.journal, self.log)
        self._remembered: dict[int, StateCopy] = {}  # by journal entry
        self._state_bytes = sum(p.nbytes for p in state.network.model.parameters()) * 3  # as of the last copy

    def log(self, kind: str, message: str) -> None:
        self.history.log(self.state.step, self.state.age, kind, message)

    def stamp(self, reply: Reply) -> Reply:
        reply.run, reply.step = self.state.settings.name, self.state.step
        reply.layout_version = reply.layout_version or self.journal.layout_version
        return reply

    def _admit(self, edit: Edit) -> Reply | None:
        """Check the safeguards. Returns the first reply if this request has come before."""
        if len(edit.request_id) > MAX_REQUEST_ID:
            raise Refused(
                f"A request id has at most {MAX_REQUEST_ID} characters, not {len(edit.request_id):,}.",
                code="limit_exceeded",
            )
        if edit.request_id and not edit.dry_run and (earlier := self.journal.reply_to(edit.request_id)):
            return earlier
        if edit.layout_version not in (None, self.journal.layout_version):
            raise Refused(
                f"The model's layout has changed since this edit was chosen (version {edit.layout_version}, now "
                f"{self.journal.layout_version}), so its ids may mean other neurons. Look again, and repeat it.",
                code="layout_changed",
            )
        return None

    def edit(self, edit: Edit) -> Reply:
        """Apply an edit and put it on disk, or raise and change nothing."""
        if earlier := self._admit(edit):
            return earlier
        if isinstance(edit.change, Restore):
            return self._restore(edit, edit.change)
        state, change = self.state, self.resolve(edit)
        self.checkpoint_manager.settle(wait=self._needs_snapshot(change))
        worth_a_copy = self._needs_snapshot(change) or (state.rewinds and self._state_bytes <= _REMEMBERED_BYTES)
        before = (
            self.checkpoint_manager.image()
            if worth_a_copy and not edit.dry_run and not self.checkpoint_manager.holding
            else None
        )
        with Transaction() as tx:
            reply = self.stamp(journal.apply(state, tx, change))
            if isinstance(change, RecipeChange) and reply.changed:
                recipe_edits.rehearse(state)
            if edit.dry_run or not reply.changed:
                tx.rollback()
                return self.stamp(reply.as_dry_run() if edit.dry_run else reply)
            self._commit(before, state.eval_due, change, reply, edit.request_id)
        return reply

    def keep(self, before: StateCopy, eval_due: bool, change: Change, reply: Reply, request_id: str) -> None:
        """Put a trial's edit on record at the step where it was made, and then the trial's metrics."""
        points, self.history.aside = self.history.aside or [], None
        self.checkpoint_manager.moved_on()
        self._commit(before, eval_due, change, reply, request_id)
        for point in points:
            self.history.record(*point)

    def _needs_snapshot(self, change: Change) -> bool:
        destroys = isinstance(change, WeightChange) and change.operation in DESTROYING
        return (self.state.rewinds and not self.exact) or destroys or isinstance(change, OptimizerChange | RecipeChange)

    def _commit(self, before: StateCopy | None, eval_due: bool, change: Change, reply: Reply, request_id: str) -> None:
        """`before` is the state that the edit found, unless a checkpoint holds that or it is too large to copy."""
        snapshot = self._needs_snapshot(change)
        if snapshot and before:
            self.checkpoint_manager.holding.append(self.checkpoints.save(before, "snapshot", self.journal.last))
        reply.checkpoint = self.checkpoint_manager.holding[-1] if snapshot else None
        if reply.checkpoint and not self.state.rewinds:
            way_back = f"`wlab restore {reply.checkpoint}` brings back the weights from just before this."
            reply.notes.append(Note(way_back, "restore_to_go_back"))
        reshapes = isinstance(change, WeightChange) and change.operation in RESHAPING
        reply.layout_version = self.journal.layout_version + reshapes
        self.journal.append(change, reply, request_id, eval_due, (before or self.state).metrics)
        self.checkpoint_manager.moved_on()
        self.history.log(reply.step, (before or self.state).age, "edit", reply.message)
        if before and snapshot:
            self.checkpoint_manager.trim()
        elif before:
            self._state_bytes = sum(tensor.nbytes for tensor in before.tensors.values())
            self._remembered[self.journal.last] = before
            while len(self._remembered) > min(KEEP_EDITS, _REMEMBERED_BYTES // self._state_bytes):
                del self._remembered[min(self._remembered)]

    def resolve(self, edit: Edit) -> Change:
        match edit.change:
            case WeightEdit():
                return weights.resolve(self.state, edit.change)
            case SampleEdit():
                return run_edits.resolve_samples(self.state, edit.change)
            case Relabel():
                return run_edits.resolve_relabel(self.state, edit.change)
            case SettingsEdit():
                return run_edits.resolve_settings(self.state, edit.change)
            case OptimizerEdit():
                return recipe_edits.resolve_optimizer(self.state, edit.change)
            case RecipeEdit():
                return recipe_edits.resolve_recipe(self.state, edit.change)
        return run_edits.resolve_skip(self.state)

    def _restore(self, edit: Edit, restore: Restore) -> Reply:
        self.checkpoint_manager.settle()
        state, target = self.state, self.checkpoints.find(restore.checkpoint)
        if target.id in self.checkpoint_manager.holding or (
            target.id == self.checkpoint_manager.restored and not restore.exact
        ):
            message = f"The run already stands at checkpoint {target.id}. Nothing changed."
            return self.stamp(Reply(message, changed=False, dry_run=edit.dry_run))
        saved = checkpoint_files.read(self.database.path, target, state.network.device)
        kept, denied, relabels = self._kept_settings(), state.train.denied, state.train.relabels
        saved_relabels = saved["samples"]["train"].get("relabels", {})
        if restore.exact:
            kept["limit"], denied = saved["settings"]["limit"], saved["samples"]["train"]["denied"]
            relabels = saved_relabels
        if not state.batch_iterator.has_batches(saved["settings"]["batch_size"], denied):
            raise Refused(
                f"With the current denials, checkpoint {target.id} has no full batch to train on. Use --exact.",
                code="no_batches",
            )
        carried = [[sample, *labels] for sample, labels in relabels.items()]
        change = RestoreChange(target.id, kept, np.flatnonzero(denied).tolist(), carried)
        identical = np.array_equal(denied, saved["samples"]["train"]["denied"]) and relabels == saved_relabels
        identical &= kept.items() <= saved["settings"].items()

        reply = Reply().describe(
            "Restored", "restore", f"checkpoint {target.id}: from step {state.step:,} to step {target.step:,}."
        )
        if not restore.exact:
            limit = "no step limit" if kept["limit"] is None else f"the limit of {count(kept['limit'], 'step')}"
            samples = count(len(change.denied), "denial") + f", {count(len(carried), 'relabel')}" * bool(carried)
            samples += f", {count(len(self.watchpoints.all), 'watchpoint')}" * bool(self.watchpoints.all)
            reply.notes.append(f"Kept the current {samples} and {limit}.")
            reply.notes.append(Note("--exact restores those of the checkpoint too.", "restore_exact_hint"))
        if not state.rewinds:
            reply.notes.append("Your own loop goes on from where it is: its data, scheduler and epoch are not rewound.")
        elif state.batch_iterator.source.stream:
            reply.notes.append(f"The training data is {state.batch_iterator.source.stream}, which is not rewound.")
        if edit.dry_run:
            return self.stamp(reply.as_dry_run())
        # A head that was only just restored is the same checkpoint again, and what it carried over goes along.
        reply.checkpoint = (
            self.checkpoint_manager.restored
            if self.checkpoint_manager.restored and not restore.exact
            else self.checkpoint_manager.save("head")
        )
        with Transaction() as tx:
            state.load(tx, saved)
            journal.apply(state, tx, change)
            reply.layout_version = self.journal.layout_version + 1
            if restore.exact:
                listeners = [point for point in self.watchpoints.all if point.listener is not None]
                tx.on_rollback(partial(self.watchpoints.replace, self.watchpoints.all))
                self.watchpoints.replace(
                    [Watchpoint.from_dict(fields) for fields in saved.get("watchpoints", [])] + listeners
                )
            fork = BranchSegment(target.branch, target.id, target.step, target.entry)
            self.journal.append(change, self.stamp(reply), edit.request_id, state.eval_due, state.metrics, fork)
        self.checkpoint_manager.holding, self.checkpoint_manager.restored = [target.id] if identical else [], target.id
        self.log("edit", reply.message)
        self.checkpoint_manager.trim()
        return reply

    def _kept_settings(self) -> dict[str, Any]:
        """Those that are no edits, and stay as they are through a restore or an undo."""
        return {name: value for name, value in self.state.settings.to_dict().items() if name != "batch_size"}

    def undo(self, edit: Edit) -> tuple[Reply, RecoveryPlan | None]:
        """Start a branch at the moment before the last edit, and load a state on the way there."""
        if earlier := self._admit(edit):
            return earlier, None
        assert isinstance(edit.change, Undo)
        self.checkpoint_manager.settle()
        state, (last, fork) = self.state, self._last_edit(edit.change.entry)
        path, step = self.database.path_to(fork.branch) | {fork.branch: fork}, int(fork.step)
        image, rewound = self._remembered.get(last.id), state.step - step
        start = step if image else max((c.step for c in queries.checkpoints_on(self.database, path)), default=0)
        if start < step and not self.exact:
            raise Refused(
                "This run is not exact, and the snapshot before that edit is gone. Restore a checkpoint.",
                code="cannot_undo",
            )
        way = f"rewinds {count(rewound, 'step')}" if rewound >= 0 else f"goes {count(-rewound, 'step')} forward"
        reply = Reply().describe("Undid", "undo", f"edit {last.id}: {last.message} That {way}, to step {step:,}.")
        reply.values = {"entry": last.id, "steps_rewound": rewound, "steps_retrained": step - start}
        if start < step:
            reply.notes.append(
                f"The way back retrains {count(step - start, 'step')}, from the checkpoint at {start:,}."
            )
        if stream := state.batch_iterator.source.stream:
            reply.notes.append(f"The training data is {stream}, which is not rewound.")
        if edit.dry_run:
            return self.stamp(reply.as_dry_run()), None
        if rewound > UNASKED_REWIND and not edit.change.confirmed:
            raise Refused(
                f"Undoing edit {last.id} ({last.message.rstrip('.')}) {way}. Confirm that with --yes.",
                code="confirmation_needed",
            )

        change = UndoChange(last.id, self._kept_settings())
        reply.checkpoint = self.checkpoint_manager.save("head")
        with Transaction() as tx:
            if image:
                state.load(tx, image.state(state.network.device))
            entry = last.id if image else self._load_newest(tx, path).entry
            reply.run, reply.step, reply.layout_version = change.settings["name"], step, self.journal.layout_version + 1
            eval_due = last.eval_due or last.kind == "restore"
            self.journal.append(change, reply, edit.request_id, eval_due, last.metrics, fork)
        self.checkpoint_manager.moved_on()
        self._remembered.pop(last.id, None)
        self.history.log(step, state.age, "edit", reply.message)
        self.checkpoint_manager.trim()
        return reply, RecoveryPlan(
            deque(journal.since(self.database, entry, self.history.lineage.path)), step, self.replay
        )

    def _last_edit(self, expected: int | None) -> tuple[queries.JournalRow, BranchSegment]:
        """The edit that an undo takes back, and the point just before it."""
        if not (edits := queries.last_edits(self.database, 1, self.history.lineage.path)):
            raise Refused(
                "There is no edit to undo on this branch. `wlab history` shows the others.", code="nothing_to_undo"
            )
        last = edits[-1]
        if expected not in (None, last.id):
            raise Refused(
                f"The last edit is now another one: {last.message} Look again, and repeat the undo.",
                code="history_changed",
            )
        earlier = queries.checkpoints(self.database, "id = (SELECT max(id) FROM checkpoints WHERE entry < ?)", last.id)
        branch, step = last.branch, last.step
        if last.kind == "restore":  # it is on record where it led. It left the branch of the entry before it
            branch = queries.journal(self.database, "WHERE id = ?", last.id - 1)[0].branch if last.id > 1 else 1
            (head,) = queries.checkpoints(self.database, "id = ?", last.checkpoint or 0)
            step, last = head.step, last._replace(metrics=head.metrics)
        return last, BranchSegment(branch, earlier[-1].id, step, last.id - 1)

    def _load_newest(self, tx: Transaction, path: BranchPath) -> Checkpoint:
        damaged = []
        for checkpoint in reversed(queries.checkpoints_on(self.database, path)):
            try:
                saved = checkpoint_files.read(self.database.path, checkpoint, self.state.network.device)
            except Damaged as error:
                damaged.append((checkpoint, error.problem))
                continue
            self.state.load(tx, saved)
            self.checkpoints.mark_damaged([bad for bad, _ in damaged])
            for _, problem in damaged:
                self.log("warning", f"{problem} Going on from checkpoint {checkpoint.id}.")
            return checkpoint
        raise Refused(
            f"No checkpoint in {self.database.folder.path} can be read. "
            f"{damaged[0][1] if damaged else ''} Put back a copy, or start again with --fresh.",
            code="checkpoint_damaged",
        )

    def recover(self, step: int | None = None) -> RecoveryPlan:
        """Load the newest good checkpoint. The way from there leads to the last edit, or on to `step`."""
        self.checkpoint_manager.settle()
        path = self.history.lineage.path
        with Transaction() as tx:
            checkpoint = self._load_newest(tx, path)
        entries = deque(journal.since(self.database, checkpoint.entry, path))
        if step is None:
            step = entries[-1].step if entries else checkpoint.step
            self.history.forget_after(step)
        self.checkpoint_manager.holding, self.checkpoint_manager.restored = [checkpoint.id], None
        return RecoveryPlan(entries, step, self.replay)

    def replay(self, entry: Entry) -> None:
        with Transaction() as tx:
            journal.apply(self.state, tx, entry.change)
        self.state.metrics = self.state.metrics | {"model-params": self.state.network.count_parameters()}
        self.checkpoint_manager.moved_on()
