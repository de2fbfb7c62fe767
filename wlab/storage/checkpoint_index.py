"""Keeps the index of checkpoints true to the files beside it. This needs no torch."""

import json
import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from wlab.errors import Refused
from wlab.storage import headers, queries
from wlab.storage.database import DatabaseReader, WriteFailed, damaged
from wlab.storage.headers import CHECKPOINTS, Header
from wlab.storage.queries import DAMAGED, Checkpoint
from wlab.storage.run_folder import DATABASE
from wlab.storage.shards import folders
from wlab.storage.writer import Database
from wlab.text import count, ranges


def examine(folder: Path) -> dict[str, Any]:
    """Refuse a folder whose database is damaged, or behind its files. Returns `meta`, or {} if no run was begun.

    It only reads, since a connection that can write would move a stale WAL into the database.
    """
    path, has_files = folder / DATABASE, bool(headers.numbers(folder) or headers.numbers(folder, headers.REMAINS))
    if headers.size_of(path) and headers.size_of(folder / f"{DATABASE}-journal"):
        with suppress(sqlite3.Error), closing(sqlite3.connect(path)) as db:  # takes back a write that a crash has cut
            db.execute("PRAGMA user_version")
    try:
        reader = DatabaseReader.of(folder)
    except Refused as error:
        if error.code == "no_such_run" and not has_files:
            return {}
        raise
    with closing(reader):
        if not reader.last_id("checkpoints") and not has_files:
            return {}
        reader.verify()
        if _wal_is_stale(reader):
            raise reader.damaged(f"the {DATABASE}-wal beside it is older than it is")
        _unindexed(reader, verify=False)
        return reader.meta()


def _wal_is_stale(reader: DatabaseReader) -> bool:
    address = f"{(reader.path / DATABASE).as_uri()}?immutable=1"
    with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as alone:
        for table in ("journal", "checkpoints", "events", "metrics"):
            if (alone.execute(f"SELECT max(id) FROM {table}").fetchone()[0] or 0) > reader.last_id(table):
                return True
    return False


def row_from_record(path: Path, header: Header) -> Checkpoint:
    record = header.record
    fields = (record[key] for key in ("id", "branch", "step", "entry", "kind", "time"))
    return Checkpoint._make((*fields, path.stat().st_size, headers.crc32(path), record["metrics"], None))


def row_from_state(path: Path, header: Header, number: int) -> Checkpoint | None:
    """A file of the first release tells its step and its metrics, but not its kind, branch or journal entry."""
    try:
        parts = dict(json.loads(header.metadata["wlab.state"])["dict"])
        step = int(parts["counters"]["tuple"][0])
        metrics = {name: float(v["float"] if isinstance(v, dict) else v) for name, v in parts["metrics"]["dict"]}
    except (ValueError, TypeError, LookupError):
        return None
    found = path.stat()
    return Checkpoint(number, 1, step, 0, "found", found.st_mtime, found.st_size, headers.crc32(path), metrics, None)


def unusable_row(number: int) -> Checkpoint:
    """Keeps a file's number from being used again."""
    return Checkpoint(number, 1, 0, 0, "found", 0.0, 0, 0, {}, DAMAGED)


def _unindexed(reader: DatabaseReader, *, verify: bool) -> list[Checkpoint]:
    """Rows for the files that have none. It raises if they show that the database has lost more than those rows."""
    folder, run = reader.path, reader.meta().get("id")
    indexed = {number for (number,) in reader.read("SELECT id FROM checkpoints")}
    unindexed = [number for number in headers.numbers(folder) if number not in indexed]
    branch, entry = reader.last_id("branches"), reader.last_id("journal")
    rows = []
    for number in unindexed:
        path = headers.path_of(folder, number)
        header = headers.read(path)
        if header and (record := header.record):
            fits = record.get("meta", {}).get("id") == run and record.get("id") == number
            fits = fits and record.get("entry", 0) <= entry and record.get("branch", 0) <= branch
        else:  # a crash of the first release can leave one such file
            fits = not header or (bool(indexed) and unindexed == [max(indexed) + 1])
        if not fits:
            which = f"{count(len(unindexed), 'checkpoint file')} ({ranges(unindexed)})"
            raise damaged(folder, f"it is older than {which} beside it, or is another run's")
        if not verify:
            continue
        if not header or not headers.is_intact(path, header) or folders.first_bad_file(path, header, read=True):
            rows.append(unusable_row(number))
        elif header.record:
            rows.append(row_from_record(path, header))
        elif row := row_from_state(path, header, number):
            rows.append(row._replace(branch=branch, entry=entry, kind=queries.UNPLACED))
        else:
            rows.append(unusable_row(number))
    return rows


def catch_up(database: Database) -> list[str]:
    """Index the files that a crash has kept out of the index, and those that are whole again. Returns warnings."""
    rows = _unindexed(database, verify=True)
    add(database, rows)
    for checkpoint in queries.checkpoints(database, "gone = ?", DAMAGED):
        revive(database, checkpoint)
    _note_removals(database)
    return [
        f"{headers.path_of(database.path, row.id)} was not in the index, and "
        + ("is damaged. It is left as it is." if row.gone else f"may be newer. `wlab restore {row.id}` loads it.")
        for row in rows
        if row.gone or row.kind == queries.UNPLACED
    ]


def before_removing(database: Database, checkpoints: list[Checkpoint]) -> None:
    """Their rows change only after their files have gone. If a crash comes between, this tells why they are missing."""
    if checkpoints:
        database.set_meta_soon({"removing": [checkpoint.id for checkpoint in checkpoints]})
        with suppress(WriteFailed), database.write(durable=False, wait=False):  # a full disk must not stop a removal
            pass


def _note_removals(database: Database) -> None:
    removed = set(database.meta().get("removing", ())) - set(headers.numbers(database.path))
    add(database, [c._replace(gone=queries.REMOVED) for c in queries.checkpoints(database) if c.id in removed])


def remove_partial_files(folder: Path) -> None:
    """Delete what a crash during a save has left. Those files never had a checkpoint's name."""
    for path in (folder / CHECKPOINTS).glob("*"):
        if re.fullmatch(r"\d+\.partial|\.tmp\w{6}", path.name):
            with suppress(OSError):
                path.unlink()
    for number in headers.numbers(folder, folders.PARTIAL):
        folders.discard(folder, number)


def add(database: Database, rows: list[Checkpoint]) -> None:
    """The rows are written with the next transaction. Until then, a restart would find them in the files."""
    found = {row.id: headers.read(headers.path_of(database.path, row.id)) for row in rows if not row.gone}
    if needs := {str(number): sorted(header.bases) for number, header in found.items() if header and header.has_others}:
        database.set_meta_soon({"shared": database.meta().get("shared", {}) | needs})
    database.index_soon([row.to_row() for row in rows])


def revive(database: Database, checkpoint: Checkpoint) -> Checkpoint:
    """A checkpoint that was damaged is usable again once its file is what was written."""
    path = headers.path_of(database.path, checkpoint.id)
    if checkpoint.gone and checkpoint.size and headers.matches(path, checkpoint.size, checkpoint.crc32):
        checkpoint = checkpoint._replace(gone=None)
        add(database, [checkpoint])
    return checkpoint


def is_there(folder: Path, checkpoint: Checkpoint) -> bool:
    """Whether its file, and those that it shares tensors with, are there in full. It reads only their headers."""
    path = headers.path_of(folder, checkpoint.id)
    if headers.size_of(path) != checkpoint.size or not (header := headers.read(path)):
        return False
    if not folders.are_there(path):
        return False
    holders = {base: headers.holder(path.parent, base) for base in header.bases}
    sizes = {base: headers.size_of(holder[0]) or 0 for base, holder in holders.items() if holder}
    return header.record.get("time", checkpoint.time) == checkpoint.time and all(
        (holder := holders[base]) and name in holder[1].tensors and sum(holder[1].span(name)) <= sizes[base]
        for name, (base, *_) in header.shared.items()
    )
