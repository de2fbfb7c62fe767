"""The journal: every edit in resolved form, with the step at which it was applied."""

import json
import time
from typing import Any, NamedTuple

from wlab.storage.database import BranchPath, BranchSegment, Database, DatabaseReader
from wlab.storage.metrics_log import MetricsLog


class StoredEdit(NamedTuple):
    id: int
    step: int
    eval_due: bool  # it was applied before its step's scheduled evaluation
    kind: str
    change: dict[str, Any]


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
        if fork is not None:
            self._metrics_log.switch(branch)

    def reply_to(self, request_id: str) -> dict[str, Any] | None:
        rows = self._database.read("SELECT reply FROM journal WHERE request_id = ?", (request_id,))
        return json.loads(rows[0][0]) if rows else None


def since(reader: DatabaseReader, entry: int, path: BranchPath) -> list[StoredEdit]:
    """The journal entries on `path` that come after `entry`."""
    sql = "SELECT id, branch, step, eval_due, kind, change FROM journal WHERE id > ? ORDER BY id"
    with reader.decoding("journal"):
        return [
            StoredEdit(number, step, bool(eval_due), kind, json.loads(change))
            for number, branch, step, eval_due, kind, change in reader.read(sql, (entry,))
            if branch in path and number <= path[branch].entry
        ]
