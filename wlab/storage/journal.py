"""The journal: every edit in resolved form, with the step at which it was applied."""

import json
import time
from itertools import pairwise
from typing import Any, NamedTuple

from wlab.storage.database import BranchPath, BranchSegment, DatabaseReader, entry_is_on
from wlab.storage.metrics_log import MetricsLog
from wlab.storage.queries import FIRING, LOST, WeightEdit
from wlab.storage.writer import Database


class StoredEdit(NamedTuple):
    id: int
    step: int
    eval_due: bool  # it was applied before its step's scheduled evaluation
    kind: str
    change: dict[str, Any]
    branch: int


class Journal:
    def __init__(self, database: Database, metrics_log: MetricsLog) -> None:
        self._database, self._metrics_log = database, metrics_log
        rows = database.read("SELECT id, layout_version FROM journal ORDER BY id DESC LIMIT 1")
        self.last: int = rows[0][0] if rows else 0
        self.layout_version: int = rows[0][1] if rows else 1

    def append(
        self,
        kind: str,
        change: dict[str, Any],
        reply: dict[str, Any],
        *,
        eval_due: bool,
        request_id: str,
        fork: BranchSegment | None = None,
    ) -> None:
        """The entry is on disk when this returns. With `fork`, it starts a new branch at that point."""
        branch = self._metrics_log.branch if fork is None else self._database.last_id("branches") + 1
        row = (
            self.last + 1,
            branch,
            reply["step"],
            eval_due,
            reply["layout_version"],
            kind,
            json.dumps(change),
            time.time(),
            request_id or None,
            json.dumps(reply),
        )
        with self._metrics_log.write() as db:
            if fork is not None:
                db.execute("INSERT INTO branches VALUES (?, ?, ?, ?, ?)", (branch, *fork))
            db.execute("INSERT INTO journal VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
        self.last += 1
        self.layout_version = reply["layout_version"]
        if "last_point" in reply:
            self._metrics_log.weight_edits.append(WeightEdit(self.last, branch, reply["last_point"]))
        if fork is not None:
            self._metrics_log.switch(branch)

    def fork(self, point: BranchSegment) -> None:
        """Start a branch without an entry, for a run that cannot get back to its head."""
        branch = self._database.last_id("branches") + 1
        with self._metrics_log.write() as db:
            db.execute("INSERT INTO branches VALUES (?, ?, ?, ?, ?)", (branch, *point))
        self._metrics_log.switch(branch)

    def begin_again(self, step: int) -> None:
        """In a database that has lost its rows, write down the current branch, and that the edits are unknown."""
        path = self._metrics_log.lineage.path
        ids = sorted(path)
        with self._metrics_log.write() as db:
            rows = [(child, *path[parent]) for parent, child in pairwise(ids)]
            db.executemany("INSERT INTO branches VALUES (?, ?, ?, ?, ?)", rows)
            if self.last:
                row = lost_entry(self.last, (1, ids[-1]), step, self.layout_version, time.time())
                db.execute("INSERT INTO journal VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)

    def reply_to(self, request_id: str) -> dict[str, Any] | None:
        rows = self._database.read("SELECT reply FROM journal WHERE request_id = ?", (request_id,))
        return json.loads(rows[0][0]) if rows else None


def lost_entry(number: int, branches: tuple[int, int], step: int, layout_version: int, when: float) -> tuple[Any, ...]:
    """A row for edits that are unknown, and were on a branch within this range. Nothing is rewound across it."""
    message = f"Unknown: the record of the edits up to step {step:,}, if there were any, is lost."
    change, reply = json.dumps({"branches": branches}), json.dumps({"message": message, "checkpoint": None})
    return number, branches[1], step, False, layout_version, LOST, change, when, None, reply


def since(reader: DatabaseReader, entry: int, path: BranchPath) -> list[StoredEdit]:
    """The journal entries on `path` that change the state after `entry`, with the lost ones that may be on it."""
    sql = "SELECT id, branch, step, eval_due, kind, change FROM journal WHERE id > ? AND kind != ? ORDER BY id"
    found = []
    with reader.decoding("journal"):
        for number, branch, step, eval_due, kind, change in reader.read(sql, (entry, FIRING)):
            first = json.loads(change)["branches"][0] if kind == LOST else branch
            if any(entry_is_on(path, b, number) for b in range(first, branch + 1)):
                found.append(StoredEdit(number, step, bool(eval_due), kind, json.loads(change), branch))
    return found
