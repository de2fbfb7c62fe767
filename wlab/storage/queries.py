"""Queries on a run's history. They need no torch, and any thread or process may run them."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from wlab.health import PREFIX
from wlab.storage import headers, old_metrics
from wlab.storage.database import BranchPath, DatabaseReader, entry_is_on
from wlab.storage.shards import folders

# Why a checkpoint is gone.
DAMAGED = "is damaged"
REMOVED = "was removed to save space"
UNPLACED = "unplaced"  # the kind of a checkpoint whose place in the history is not known. Only a restore loads it
DROPPED = "dropped"  # the kind of a journal entry for an update that a script's loop went through without making
FIRING = "firing"  # the kind of a journal entry for a rule that has fired, and has left the state as it was
SHRINK = "shrink"  # the kind of a journal entry for a round of a shrink, or for its end
LOST = "lost"  # the kind of a journal entry that stands for edits whose record is lost
_FIRING = "CASE WHEN json_valid(reply) THEN json_extract(reply, '$.firing') END"


class Checkpoint(NamedTuple):
    id: int
    branch: int
    step: int
    entry: int  # the last journal entry that it includes
    kind: str
    time: float
    size: int
    crc32: int
    metrics: dict[str, float]
    gone: str | None  # why its file is no longer there to use

    def to_row(self) -> tuple[Any, ...]:
        return (*self[:8], json.dumps(self.metrics), self.gone)

    @classmethod
    def from_row(cls, row: tuple[Any, ...]) -> "Checkpoint":
        return cls(*row)._replace(metrics=dict(json.loads(row[8])))


class JournalRow(NamedTuple):
    """A journal entry, with the details that its reply gave."""

    id: int
    branch: int
    step: int
    eval_due: bool
    kind: str
    time: float
    message: str
    metrics: dict[str, float]  # the latest values when it was applied
    checkpoint: int | None  # the checkpoint that was saved just before it
    undoable: bool
    outdates_metrics: bool


class WeightEdit(NamedTuple):
    """A journal entry that changed what the model computes."""

    entry: int
    branch: int
    last_point: int  # the id of the last metric point before it


class Firing(NamedTuple):
    entry: int
    branch: int
    time: float
    rule: int
    text: str  # of the rule
    step: int  # that its condition was about
    evidence: str
    samples: list[int]
    action: str  # what it did


class Branch(NamedTuple):
    id: int
    parent: int | None
    start: int  # the step at which it leaves its parent
    entry: int  # the parent's last journal entry that it shares
    step: int  # of its head
    metrics: dict[str, float]  # at its head


def checkpoints(reader: DatabaseReader, where: str = "", *values: int | str) -> list[Checkpoint]:
    """The checkpoints, oldest first. By default, those that are not known to be gone, even if not yet indexed."""
    unindexed = {} if where else reader.unindexed
    rows = reader.read(f"SELECT * FROM checkpoints WHERE {where or 'gone IS NULL'}", values)
    merged = sorted(({row[0]: row for row in rows} | unindexed).items())
    with reader.decoding("checkpoints"):
        return [Checkpoint.from_row(row) for _, row in merged if where or row[9] is None]


def available(reader: DatabaseReader) -> list[Checkpoint]:
    """The checkpoints whose files are there now."""
    found = [c for c in checkpoints(reader) if headers.size_of(headers.path_of(reader.path, c.id)) == c.size]
    sharded = set(headers.numbers(reader.path, folders.SHARDS)) | set(map(int, reader.meta().get("shared", {})))
    return [c for c in found if c.id not in sharded or folders.are_there(headers.path_of(reader.path, c.id))]


def listed(reader: DatabaseReader) -> list[Checkpoint]:
    """The available checkpoints as a user sees them, with their shards counted in their size."""
    return [c._replace(size=c.size + folders.size_of(reader.path, c.id)) for c in available(reader)]


def stood_at(reader: DatabaseReader, checkpoint: Checkpoint) -> bool:
    """Whether the log shows that the run paused, stopped or started at the checkpoint's step."""
    sql = "SELECT branch, step FROM events WHERE kind = 'run' ORDER BY id DESC LIMIT 1"
    return [tuple(row) for row in reader.read(sql)] == [(checkpoint.branch, checkpoint.step)]


def disk_bytes(folder: Path) -> int:
    """What the checkpoints' files take."""
    suffixes = (headers.WHOLE, headers.REMAINS)
    files = [headers.path_of(folder, n, suffix) for suffix in suffixes for n in headers.numbers(folder, suffix)]
    shards = sum(folders.size_of(folder, n) for n in headers.numbers(folder, folders.SHARDS))
    return shards + sum(headers.size_of(file) or 0 for file in files)


def checkpoints_on(reader: DatabaseReader, path: BranchPath) -> list[Checkpoint]:
    return on(checkpoints(reader), path)


def on(checkpoints: list[Checkpoint], path: BranchPath) -> list[Checkpoint]:
    found = [c for c in checkpoints if c.branch in path and c.id <= path[c.branch].checkpoint]
    return [c for c in found if c.kind != UNPLACED or c.id == path[c.branch].checkpoint]


def journal(reader: DatabaseReader, which: str = "ORDER BY id", *values: int) -> list[JournalRow]:
    # A change may list a million ids, and only these kinds need a look inside.
    change = (
        "CASE WHEN kind IN ('settings', 'dropped') THEN change "
        "WHEN kind = 'shrink' THEN json_object('undoable', json_extract(change, '$.undoable')) ELSE '{}' END"
    )
    sql = f"SELECT id, branch, step, eval_due, kind, time, reply, {change}"
    with reader.decoding("journal"):
        return [_journal_row(row) for row in reader.read(f"{sql} FROM journal {which}", values)]


def _journal_row(row: tuple[Any, ...]) -> JournalRow:
    number, branch, step, eval_due, kind, time, reply_json, change_json = row
    reply = json.loads(reply_json)
    return JournalRow(
        id=number,
        branch=branch,
        step=step,
        eval_due=eval_due,
        kind=kind,
        time=time,
        message=reply["message"],
        metrics=reply.get("metrics", {}),
        checkpoint=reply["checkpoint"],
        undoable=undoable(kind, json.loads(change_json)),
        outdates_metrics="last_point" in reply,
    )


def undoable(kind: str, change: dict[str, Any]) -> bool:
    """A change of the run's name, step limit or intervals is in the journal, but does not count as an edit.

    Nor do the rounds of a shrink after its first, so that one undo takes back all of it.
    """
    if kind == "settings":
        return change["ratio"] is not None or bool(change.get("tags")) or "batch_size" in change["settings"]
    return bool(change.get("undoable")) if kind in (DROPPED, SHRINK) else kind not in ("undo", FIRING)


def firings(reader: DatabaseReader, where: str = "1", *values: int, limit: int = -1) -> list[Firing]:
    """The journal entries that rules have made, newest first."""
    sql = f"SELECT id, branch, time, {_FIRING} FROM journal WHERE {_FIRING} IS NOT NULL AND {where} ORDER BY id DESC"
    with reader.decoding("journal"):
        return [Firing(*row[:3], **json.loads(row[3])) for row in reader.read(f"{sql} LIMIT {limit}", values)]


def firing_counts(reader: DatabaseReader) -> dict[int, int]:
    """By rule."""
    return dict(reader.read(f"SELECT json_extract({_FIRING}, '$.rule') AS r, count(*) FROM journal WHERE r GROUP BY r"))


def weight_edits(reader: DatabaseReader) -> list[WeightEdit]:
    point = "CASE WHEN json_valid(reply) THEN json_extract(reply, '$.last_point') END"
    kinds = "'weights', 'recipe', 'shrink'"
    sql = f"SELECT id, branch, {point} AS p FROM journal WHERE kind IN ({kinds}) AND typeof(p) = 'integer'"
    return [WeightEdit(*row) for row in reader.read(f"{sql} ORDER BY id")]


def last_points(edits: list[WeightEdit], path: BranchPath) -> dict[int, int]:
    """For each branch that the path leaves ahead of such an edit, the id of the last point before that edit."""
    left_out = (edit for edit in reversed(edits) if edit.branch in path and edit.entry > path[edit.branch].entry)
    return {edit.branch: edit.last_point for edit in left_out}


def edits_on(entries: list[JournalRow], path: BranchPath) -> list[JournalRow]:
    return [e for e in entries if e.undoable and entry_is_on(path, e.branch, e.id)]


def last_edits(reader: DatabaseReader, number: int, path: BranchPath | None = None) -> list[JournalRow]:
    """The last `number` edits, newest first. It reads no more of the journal than it must."""
    found: list[JournalRow] = []
    before = reader.last_id("journal") + 1
    while len(found) < number and (page := journal(reader, "WHERE id < ? ORDER BY id DESC LIMIT 50", before)):
        found += [entry for entry in page if entry.undoable] if path is None else edits_on(page, path)
        before = page[-1].id
    return found[:number]


def last_shrink_entry(reader: DatabaseReader, path: BranchPath) -> list[JournalRow]:
    """Empty if there is none."""
    entries = journal(reader, f"WHERE kind = '{SHRINK}' ORDER BY id DESC LIMIT 200")
    return [e for e in entries if entry_is_on(path, e.branch, e.id)][:1]


def branches(reader: DatabaseReader, entries: list[JournalRow]) -> list[Branch]:
    """Every branch with its head. An earlier branch ends in a checkpoint, and the current one in its newest points."""
    known = [((e.step, e.id, 0), e.branch, _metrics_after(e)) for e in entries]
    known += [((c.step, c.entry, c.id), c.branch, c.metrics) for c in checkpoints(reader, "1")]
    heads = {branch: (place[0], metrics) for place, branch, metrics in sorted(known, key=lambda item: item[0])}
    rows = reader.read("SELECT id, parent, step, entry FROM branches ORDER BY id")
    found = [Branch._make(row + heads.get(row[0], (row[2], {}))) for row in rows]
    return [*found[:-1], _with_newest_points(reader, found[-1])]


def _metrics_after(entry: JournalRow) -> dict[str, float]:
    if not entry.outdates_metrics:
        return entry.metrics
    return old_metrics.stored(*old_metrics.outdated(*old_metrics.split(entry.metrics)))


def _with_newest_points(reader: DatabaseReader, head: Branch) -> Branch:
    step, (metrics, old) = head.step, old_metrics.split(head.metrics)
    edited_at = max((edit.last_point for edit in weight_edits(reader) if edit.branch == head.id), default=0)
    sql = "SELECT id, branch, step, name, value FROM metrics ORDER BY id DESC LIMIT 20000"
    for point, branch, at, name, value in reversed(reader.read(sql)):
        if name.startswith(PREFIX):
            continue
        if branch == head.id and (at, point) > (head.step, edited_at) and value is not None:
            step = max(step, at)
            metrics[name] = value
            old.pop(name, None)
    return head._replace(step=step, metrics=old_metrics.stored(metrics, old))
