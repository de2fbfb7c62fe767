"""The journal: every edit in resolved form, with the step at which it landed."""

import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from wlab.engine.control.commands import Reply
from wlab.engine.edits import recipe_edits, run_edits, weights
from wlab.engine.edits.recipe_edits import OptimizerChange, RecipeChange
from wlab.engine.edits.run_edits import (
    RelabelChange,
    RestoreChange,
    SampleChange,
    SettingsChange,
    SkipChange,
    UndoChange,
)
from wlab.engine.edits.weights import WeightChange
from wlab.engine.training.state import State
from wlab.storage.database import BranchPath, BranchSegment, Database, DatabaseReader
from wlab.storage.metrics_log import MetricsLog
from wlab.surgery.transaction import Transaction

Change = (
    WeightChange
    | SampleChange
    | SettingsChange
    | SkipChange
    | RestoreChange
    | RelabelChange
    | UndoChange
    | OptimizerChange
    | RecipeChange
)

_KINDS: dict[str, tuple[type[Change], Callable[[State, Transaction, Any], Reply]]] = {
    "weights": (WeightChange, weights.apply),
    "samples": (SampleChange, run_edits.apply_samples),
    "settings": (SettingsChange, run_edits.apply_settings),
    "skip": (SkipChange, run_edits.apply_skip),
    "restore": (RestoreChange, run_edits.apply_restore),
    "relabel": (RelabelChange, run_edits.apply_relabel),
    "undo": (UndoChange, run_edits.apply_undo),
    "optimizer": (OptimizerChange, recipe_edits.apply_optimizer),
    "recipe": (RecipeChange, recipe_edits.apply_recipe),
}
_KIND_OF = {kind: name for name, (kind, _) in _KINDS.items()}


def apply(state: State, tx: Transaction, change: Change) -> Reply:
    """The one way in which a change reaches the run, whether it is new or replayed."""
    rewrites = isinstance(change, WeightChange) and change.operation in weights.DESTROYING + weights.RESHAPING
    tx.on_commit(lambda: state.tell_ranks(None if rewrites else change))
    return _KINDS[_KIND_OF[type(change)]][1](state, tx, change)


class Entry(NamedTuple):
    id: int
    step: int
    eval_due: bool  # it landed ahead of its step's scheduled evaluation
    change: Change


class Journal:
    def __init__(self, database: Database, history: MetricsLog) -> None:
        self._database, self._history = database, history
        rows = database.read("SELECT id, layout_version FROM journal ORDER BY id DESC LIMIT 1")
        self.last: int = rows[0][0] if rows else 0
        self.layout_version: int = rows[0][1] if rows else 1

    def append(
        self,
        change: Change,
        reply: Reply,
        request_id: str,
        eval_due: bool,
        metrics: dict[str, float],
        fork: BranchSegment | None = None,
    ) -> None:
        """On disk when this returns, at the reply's step. With `fork`, the entry starts a branch at that point."""
        branch = self._history.branch if fork is None else self._database.last_id("branches") + 1
        row = (
            *(self.last + 1, branch, reply.step, eval_due, reply.layout_version, _KIND_OF[type(change)]),
            *(json.dumps(change.to_dict()), time.time(), request_id or None),
            json.dumps(reply.to_dict() | {"metrics": metrics}),
        )
        with self._history.write() as db:
            if fork is not None:
                db.execute("INSERT INTO branches VALUES (?, ?, ?, ?, ?)", (branch, *fork))
            db.execute("INSERT INTO journal VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
        self.last, self.layout_version = self.last + 1, reply.layout_version
        if fork is not None:
            self._history.switch(branch)

    def reply_to(self, request_id: str) -> Reply | None:
        for (text,) in self._database.read("SELECT reply FROM journal WHERE request_id = ?", (request_id,)):
            return Reply.from_dict(json.loads(text))
        return None


def since(reader: DatabaseReader, entry: int, path: BranchPath) -> list[Entry]:
    """The entries on a path after this one."""
    sql = "SELECT id, branch, step, eval_due, kind, change FROM journal WHERE id > ? ORDER BY id"
    with reader.decoding("journal"):
        return [
            Entry(number, step, bool(eval_due), _KINDS[kind][0].from_dict(json.loads(change)))
            for number, branch, step, eval_due, kind, change in reader.read(sql, (entry,))
            if branch in path and number <= path[branch].entry
        ]
