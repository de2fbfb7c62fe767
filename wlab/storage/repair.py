"""`wlab repair`: makes a new database for a run folder, and keeps the old one. This needs no torch."""

import json
import os
import shutil
import sqlite3
import tempfile
import time
from contextlib import ExitStack, closing
from itertools import count as numbers
from pathlib import Path
from typing import NamedTuple

from wlab.errors import Refused
from wlab.storage import checkpoint_index, cleaning, headers, queries, salvage
from wlab.storage.database import FORMAT, SCHEMA, DatabaseReader, WriteFailed
from wlab.storage.rebuilt_index import RebuiltIndex
from wlab.storage.run_folder import DATABASE, DATABASE_FILES
from wlab.text import count, ranges_to_end


class Repaired(NamedTuple):
    changed: bool
    message: str
    checkpoints: list[int]  # that can be restored
    unusable: list[int]  # files that are damaged, or another run's. They are left where they are
    edits: int  # that are on record
    step: int  # of the checkpoint that the run resumes from
    kept: str | None  # the folder with what was replaced
    warnings: list[str]


def repair(run_dir: str | os.PathLike[str]) -> Repaired:
    """Rebuild a run folder's database from its checkpoint files, and from what is left of the old one.

    No file is deleted, and a folder that needs no repair is left as it is.

        print(wlab.repair("wlab-runs/model").message)
    """
    with closing(cleaning.take_folder(Path(run_dir), "Stop it first.")) as folder:
        try:
            with tempfile.TemporaryDirectory(prefix=".repair-", dir=folder.path) as scratch, ExitStack() as stack:
                readings = [stack.enter_context(closing(r)) for r in salvage.readings(folder.path, Path(scratch))]
                return _repair(folder.path, Path(scratch), readings)
        except (OSError, sqlite3.Error) as error:
            raise WriteFailed(f"Cannot repair {folder.path}: {error}. No file of the run is lost.") from None


def _repair(folder: Path, scratch: Path, readings: list[salvage.Remains]) -> Repaired:
    _refuse_newer_format(folder)
    index = RebuiltIndex(folder, readings)
    warnings = _give_back_names(folder, index.misnamed)
    if warnings:
        index = RebuiltIndex(folder, readings)
    _write_history(scratch / DATABASE, index)
    with closing(DatabaseReader(folder, sqlite3.connect(scratch / DATABASE))) as new:
        usable = queries.available(new)
        head = cleaning.newest_whole(folder, queries.on(usable, new.path_to(max(index.branches))))
        journal_is_same = _is_sound_and_same(folder, new, "journal")
        unchanged = bool(head) and journal_is_same and _is_sound_and_same(folder, new, "branches", "checkpoints")
    if head is None:
        if (head := cleaning.newest_whole(folder, usable)) is None:
            raise Refused(
                f"No checkpoint in {folder} is whole, so there is nothing to rebuild the run from. "
                "Put back a copy, or start again with --fresh.",
                code="checkpoint_damaged",
            )
        index.fork(head.branch, head.id, head.step, head.entry)
        warnings.append(f"No checkpoint of the last branch is whole, so a new one starts at checkpoint {head.id}.")
        (scratch / DATABASE).unlink()
        _write_history(scratch / DATABASE, index)

    usable = [checkpoint for checkpoint in usable if checkpoint_index.is_there(folder, checkpoint)]
    unusable = sorted(set(headers.numbers(folder)) - {checkpoint.id for checkpoint in usable})
    edits = sum(row[5] != queries.LOST for row in index.journal.values())
    warnings += _warnings(index, unusable, edits)
    if not journal_is_same:
        last = max((row[2] for row in index.journal.values() if row[0] > head.entry), default=head.step)
        warnings.append(f"Edits from step {last:,} on, and metrics, may be missing if only the old database had them.")
    has = f"{count(len(usable), 'checkpoint')} and {count(edits, 'edit')}"
    if unchanged:
        message, kept = f"The database of {folder} needs no repair. It has {has}.", None
    else:
        message = f"Repaired {folder}, with {has}. The run resumes from checkpoint {head.id}, at step {head.step:,}."
        _write_logs(scratch / DATABASE, index, head.step, message)
        if kept := _replace(folder, scratch / DATABASE):
            message += f" The old database is in {kept}."
    ids = [checkpoint.id for checkpoint in usable]
    return Repaired(not unchanged, message, ids, unusable, edits, head.step, kept, warnings)


def _warnings(index: RebuiltIndex, unusable: list[int], edits: int) -> list[str]:
    warnings = []
    if damaged := [number for number in unusable if number not in index.foreign]:
        warnings.append(f"Damaged, or lacking tensors that they share, and left as they are: {ranges_to_end(damaged)}")
    if index.foreign:
        warnings.append(f"Checkpoints of another run, left as they are: {ranges_to_end(index.foreign)}")
    if edits < len(index.journal):
        warnings.append("The record of some edits is lost. The checkpoints have them, but no undo or replay can.")
    if "file" not in index.meta["fingerprint"]:
        warnings.append("The run's model file, seed and flags are not known. Start it with those that it had.")
    return warnings


def _refuse_newer_format(folder: Path) -> None:
    found = (headers.read(headers.path_of(folder, number)) for number in headers.numbers(folder))
    if any(header and int(header.metadata["wlab.format"]) > FORMAT for header in found):
        raise Refused(f"A later release of wlab wrote {folder}. Upgrade wlab to repair it.", code="newer_format")
    try:
        DatabaseReader.of(folder).close()
    except Refused as error:
        if error.code == "newer_format":
            raise


def _give_back_names(folder: Path, misnamed: dict[int, int]) -> list[str]:
    """Rename files to the numbers that they carry, where those are free or only swapped."""
    taken = set(headers.numbers(folder))
    moves = {old: new for new, old in {new: old for old, new in misnamed.items()}.items()}
    while stuck := [old for old, new in moves.items() if new in taken and new not in moves]:
        del moves[stuck[0]]
    spare = dict(zip(moves, numbers(max([*taken, *moves.values()], default=0) + 1)))
    for old in moves:  # by way of free numbers, so that the next repair finds them if this one is cut short
        headers.path_of(folder, old).rename(headers.path_of(folder, spare[old]))
    for old, new in moves.items():
        headers.path_of(folder, spare[old]).rename(headers.path_of(folder, new))
    return [
        f"The file with the number {old} was checkpoint {new}, and has that name again." for old, new in moves.items()
    ]


def _write_history(path: Path, index: RebuiltIndex) -> None:
    with closing(sqlite3.connect(path)) as db:
        db.executescript(SCHEMA)
        with db:
            db.executemany("INSERT INTO meta VALUES (?, ?)", [(k, json.dumps(v)) for k, v in index.meta.items()])
            db.executemany("REPLACE INTO branches VALUES (?, ?, ?, ?, ?)", index.branches.values())
            names: set[str] = set()
            for row in index.journal.values():  # a request id is unique
                db.execute(
                    "INSERT INTO journal VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                    (*row[:8], None if row[8] in names else row[8], row[9]),
                )
                names.add(row[8])
            rows = [checkpoint.to_row() for checkpoint in index.checkpoints.values()]
            db.executemany("INSERT INTO checkpoints VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
            db.execute(f"PRAGMA user_version = {2 if 'shared' in index.meta else 1}")


def _write_logs(path: Path, index: RebuiltIndex, step: int, message: str) -> None:
    with closing(sqlite3.connect(path)) as db, db:
        for remains in index.readings:
            for table, width in (("metrics", 6), ("events", 8), ("layers", 6)):
                rows = (row for row in remains.rows(table) if row[1] in index.branches and row[0] < 2**40)
                db.executemany(f"INSERT OR IGNORE INTO {table} VALUES ({','.join('?' * width)})", rows)
        event = (max(index.branches), step, time.time(), message.encode(errors="backslashreplace").decode())
        db.execute("INSERT INTO events VALUES (NULL, ?, ?, 0, ?, 'warning', ?, NULL)", event)


def _is_sound_and_same(folder: Path, new: DatabaseReader, *tables: str) -> bool:
    try:
        checkpoint_index.examine(folder)
        with closing(DatabaseReader.of(folder)) as old:
            for table in ("metrics", "digests", "events"):
                old.read(f"SELECT * FROM {table} LIMIT 1")
            sql = [f"SELECT * FROM {table} ORDER BY id" for table in tables]
            return old.meta() == new.meta() and all(old.read(query) == new.read(query) for query in sql)
    except Refused:
        return False


def _replace(folder: Path, new: Path) -> str | None:
    """Put the new database in place. Returns the folder to which the old one's files have gone."""
    headers.sync(new)
    shutil.copymode(folder / "run.lock", new)
    kept = next(path for n in numbers(1) if not os.path.lexists(path := folder / f"before-repair-{n}"))
    if old := [name for name in DATABASE_FILES if os.path.lexists(folder / name)]:
        kept.mkdir()
        for name in reversed(old):  # without its database the folder is refused, so a crash here misleads no start
            (folder / name).rename(kept / name)
    new.rename(folder / DATABASE)
    headers.sync(folder)
    return str(kept) if old else None
