"""Puts a run's history together from its checkpoint files, and from what is left of its database."""

import json
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from wlab.operations import OPERATIONS
from wlab.storage import checkpoint_index, headers
from wlab.storage.headers import Header
from wlab.storage.journal import lost_entry
from wlab.storage.queries import DAMAGED, LOST, UNPLACED, Checkpoint
from wlab.storage.salvage import Remains

Row = tuple[Any, ...]
_KINDS = {LOST, *(operation.kind for operation in OPERATIONS.values())}
_WEIGHTS = "network/tensors/"


class RebuiltIndex:
    def __init__(self, folder: Path, readings: list[Remains]) -> None:
        self._folder = folder
        paths = {number: headers.path_of(folder, number) for number in headers.numbers(folder)}
        self._sums = {n: (path.stat().st_size, headers.crc32(path)) for n, path in paths.items() if path.is_file()}
        found = {number: headers.read(path) for number, path in paths.items()}
        intact = {n: header for n, header in found.items() if header and headers.is_intact(paths[n], header)}
        self._run = self._choose_run(intact, readings)
        self.readings = [remains for remains in readings if self._is_of_this_run(remains)]
        self._files = {n: h for n, h in intact.items() if not h.record or h.record["meta"].get("id") == self._run}
        self.foreign = sorted(intact.keys() - self._files.keys())  # the files of other runs
        self.misnamed = {n: h.record["id"] for n, h in self._files.items() if h.record.get("id", n) != n}
        records = [header.record for n, header in self._files.items() if header.record and n not in self.misnamed]

        self.meta = self._meta(records)
        self.branches: dict[int, Row] = {1: (1, None, 0, 0, 0)}
        for number, row in sorted(self._rows("branches", records, lambda row: row[1] is not None).items()):
            if row[1] in self.branches and row[1] < number:
                self.branches[number] = row
        self.journal = self._rows("journal", records, self._is_entry)
        self.checkpoints = self._checkpoints()
        self._mark_lost_entries()
        self._place([number for number in paths if number not in self.checkpoints])
        if shared := {str(n): sorted(header.bases) for n, header in self._files.items() if header.has_others}:
            self.meta["shared"] = self.meta.get("shared", {}) | shared

    def _choose_run(self, files: dict[int, Header], readings: list[Remains]) -> str | None:
        """The run that most of the files belong to. The database breaks a tie."""
        votes = Counter(header.record["meta"].get("id") for header in files.values() if header.record)
        own = _meta_of(readings[0]).get("id")
        if own and (plain := sum(not files[n].record for n in self._matching(readings[0]) if n in files)):
            votes[own] += plain
        return max(votes, key=lambda run: (votes[run], run == own), default=None)

    def _matching(self, remains: Remains) -> list[int]:
        return [row[0] for row in remains.rows("checkpoints") if self._sums.get(row[0]) == row[6:8]]

    def _is_of_this_run(self, remains: Remains) -> bool:
        if self._run and (run := _meta_of(remains).get("id")):
            return bool(run == self._run)
        return bool(self._matching(remains)) or not any(remains.rows("checkpoints"))

    def _meta(self, records: list[dict[str, Any]]) -> dict[str, Any]:
        meta: dict[str, Any] = dict(records[-1]["meta"]) if records else {}
        for remains in reversed(self.readings):
            is_behind = records and max((row[0] for row in remains.rows("checkpoints")), default=0) < records[-1]["id"]
            meta = _meta_of(remains) | meta if is_behind else meta | _meta_of(remains)
        if not {"fingerprint", "flags", "environment", "file"} <= meta.keys():
            first = self._files[1].tensors if 1 in self._files else {}
            shapes = {n.removeprefix(_WEIGHTS): t["shape"] for n, t in first.items() if n.startswith(_WEIGHTS)}
            meta |= {"fingerprint": {"shapes": shapes}, "flags": {}, "environment": {}}
            meta["no_replay"] = "it was repaired, and how it was started is not known"
        return {"id": uuid.uuid4().hex} | meta

    def _rows(self, table: str, records: list[dict[str, Any]], is_valid: Callable[[Row], bool]) -> dict[int, Row]:
        """By id. The files' rows have a checksum, so they count for more than the database's."""
        sources: list[Iterable[Row]] = [remains.rows(table) for remains in reversed(self.readings)]
        sources += [map(tuple, record[table]) for record in records]
        rows = [row for source in sources for row in source if is_valid(row)]
        return {row[0]: row for row in sorted(rows, key=lambda row: LOST not in row[5:6])}

    def _is_entry(self, row: Row) -> bool:
        with suppress(ValueError, TypeError, AttributeError):
            whole = isinstance(json.loads(row[6]), dict) and {"message", "checkpoint"} <= json.loads(row[9]).keys()
            return whole and row[5] in _KINDS and row[1] in self.branches and 0 < row[0] < 2**24
        return False

    def _checkpoints(self) -> dict[int, Checkpoint]:
        rows: dict[int, Checkpoint] = {}
        for remains in reversed(self.readings):
            for row in remains.rows("checkpoints"):
                with suppress(ValueError, TypeError):
                    if row[1] in self.branches and 0 <= row[3] < 2**24 and row[0] < 2**32:
                        rows[row[0]] = Checkpoint.from_row(row)
        for number, sums in self._sums.items():
            header, known = self._files.get(number), rows.get(number)
            if header and header.record and number not in self.misnamed:
                rows[number] = checkpoint_index.row_from_record(headers.path_of(self._folder, number), header)
            elif known:
                rows[number] = known._replace(gone=None if sums == (known.size, known.crc32) else DAMAGED)
        return rows

    def _mark_lost_entries(self) -> None:
        """Each gap in the journal gets a row wherever a checkpoint or a branch must be kept apart from it."""
        journal = self.journal
        points = [(c.entry, c.branch, c.step) for c in self.checkpoints.values()]
        points += [(row[4], row[1], row[3]) for row in self.branches.values() if row[1]]
        points += [(number - 1, row[1], row[2]) for number, row in journal.items()]
        known = sorted(journal)
        for number, branch, step in sorted(point for point in points if point[0] and point[0] not in journal):
            if number not in journal:
                before = journal.get(max((n for n in known if n < number), default=0))
                first, layout = (before[1], before[4]) if before else (1, 1)
                when = max((c.time for c in self.checkpoints.values() if c.entry <= number), default=0.0)
                journal[number] = lost_entry(number, (min(first, branch), branch), step, layout + number, when)

    def _place(self, numbers: list[int]) -> None:
        """Index the files that say nothing of their place: those of the first release, and the unusable ones."""
        for number in numbers:
            header = None if number in self.misnamed else self._files.get(number)
            path = headers.path_of(self._folder, number)
            if not (row := header and checkpoint_index.row_from_state(path, header, number)):
                self.checkpoints[number] = checkpoint_index.unusable_row(number)
            elif number == 1 and row.step == 0:
                self.checkpoints[number] = row._replace(kind="start")
            elif any(other.id > number and other.size for other in self.checkpoints.values()):
                self.checkpoints[number] = row._replace(kind=UNPLACED)
            else:
                self.checkpoints[number] = self._append(row)

    def _append(self, row: Checkpoint) -> Checkpoint:
        """Put it at the end of the history, after an entry that says that the way there is unknown."""
        branch, last = max(self.branches), self.journal.get(max(self.journal, default=0))
        entry, layout = (last[0], last[4]) if last else (0, 1)
        steps = [c.step for c in self.checkpoints.values() if c.branch == branch]
        if row.step < max([self.branches[branch][3], *steps, *(e[2] for e in self.journal.values() if e[1] == branch)]):
            branch = self.fork(1, 1, 0, 0)  # the run went back, and to where is not known
        self.journal[entry + 1] = lost_entry(entry + 1, (branch, branch), row.step, layout + 1, row.time)
        return row._replace(branch=branch, entry=entry + 1)

    def fork(self, *point: int) -> int:
        branch = max(self.branches) + 1
        self.branches[branch] = (branch, *point)
        return branch


def _meta_of(remains: Remains) -> dict[str, Any]:
    meta = {}
    for key, text in remains.rows("meta"):
        with suppress(ValueError):
            if isinstance(value := json.loads(text), str if key in ("id", "file", "no_replay") else dict):
                meta[key] = value
    return meta
