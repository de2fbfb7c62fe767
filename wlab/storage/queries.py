"""What a run's database says of its past. It needs no torch, and any thread or process may ask."""

import json
from typing import NamedTuple

from wlab.storage.database import BranchPath, DatabaseReader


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


class JournalRow(NamedTuple):
    """A journal entry, as its reply told of it."""

    id: int
    branch: int
    step: int
    eval_due: bool
    kind: str
    time: float
    message: str
    metrics: dict[str, float]  # the latest when it landed
    checkpoint: int | None  # the one that it saved first
    undoable: bool


class Branch(NamedTuple):
    id: int
    parent: int | None
    start: int  # the step at which it leaves its parent
    entry: int  # the parent's last journal entry that it shares
    step: int  # of its head
    metrics: dict[str, float]  # at its head


def checkpoints(reader: DatabaseReader, where: str = "gone IS NULL", *values: int) -> list[Checkpoint]:
    """Oldest first; by default those that can be restored."""
    rows = reader.read(f"SELECT * FROM checkpoints WHERE {where} ORDER BY id", values)
    with reader.decoding("checkpoints"):
        return [Checkpoint(*row)._replace(metrics=json.loads(row[8])) for row in rows]


def checkpoints_on(reader: DatabaseReader, path: BranchPath) -> list[Checkpoint]:
    return on(checkpoints(reader), path)


def on(listed: list[Checkpoint], path: BranchPath) -> list[Checkpoint]:
    return [c for c in listed if c.branch in path and c.id <= path[c.branch].checkpoint]


def journal(reader: DatabaseReader, which: str = "ORDER BY id", *values: int) -> list[JournalRow]:
    # A change may list a million ids, and only a change of settings needs a look inside.
    sql = "SELECT id, branch, step, eval_due, kind, time, reply, CASE kind WHEN 'settings' THEN change ELSE '{}' END"
    with reader.decoding("journal"):
        return [
            JournalRow._make(
                (*row[:6], reply["message"], reply.get("metrics", {}), reply["checkpoint"], _undoable(row[4], row[7]))
            )
            for row in reader.read(f"{sql} FROM journal {which}", values)
            for reply in [json.loads(row[6])]
        ]


def _undoable(kind: str, text: str) -> bool:
    """A new name, frequency or step limit is on record, but is no edit."""
    if kind == "settings":
        change = json.loads(text)
        return change["ratio"] is not None or bool(change.get("tags")) or "batch_size" in change["settings"]
    return kind != "undo"


def edits_on(entries: list[JournalRow], path: BranchPath) -> list[JournalRow]:
    return [e for e in entries if e.undoable and e.branch in path and e.id <= path[e.branch].entry]


def last_edits(reader: DatabaseReader, number: int, path: BranchPath | None = None) -> list[JournalRow]:
    """Newest first. It reads no more of the journal than it must."""
    found, before = list[JournalRow](), reader.last_id("journal") + 1
    while len(found) < number and (page := journal(reader, "WHERE id < ? ORDER BY id DESC LIMIT 50", before)):
        found += [entry for entry in page if entry.undoable] if path is None else edits_on(page, path)
        before = page[-1].id
    return found[:number]


def branches(reader: DatabaseReader, entries: list[JournalRow]) -> list[Branch]:
    """A branch that was left ends in a checkpoint. For the current one, the newest points tell more."""
    known: list[JournalRow | Checkpoint] = [*entries, *checkpoints(reader, "1")]
    heads = {item.branch: (item.step, item.metrics) for item in sorted(known, key=lambda item: item.step)}
    rows = reader.read("SELECT id, parent, step, entry FROM branches ORDER BY id")
    found = [Branch._make(row + heads.get(row[0], (row[2], {}))) for row in rows]
    step, metrics = found[-1].step, dict(found[-1].metrics)
    sql = "SELECT branch, step, name, value FROM metrics ORDER BY id DESC LIMIT 20000"
    for branch, at, name, value in reversed(reader.read(sql)):
        if branch == found[-1].id and at >= found[-1].step and value is not None:
            step, metrics[name] = max(step, at), value
    return [*found[:-1], found[-1]._replace(step=step, metrics=metrics)]
