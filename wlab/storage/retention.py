"""Which checkpoints are kept: by their kind and age, and within a budget in bytes. This needs no torch."""

import math
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from wlab.sizes import byte_size
from wlab.storage import checkpoint_index, headers, queries, shared_tensors
from wlab.storage.database import BranchPath
from wlab.storage.headers import REMAINS, WHOLE
from wlab.storage.queries import REMOVED, Checkpoint
from wlab.storage.shards import folders
from wlab.storage.writer import Database
from wlab.text import count, ranges

KEEP_AUTOMATIC = 10
KEEP_EDITS = 20
# By default, the checkpoints that may be removed take up to this much, or as much as so many whole ones.
DEFAULT_BUDGET = 2**30
DEFAULT_WHOLE = 5
_AUTOMATIC = ("periodic", "exit", "trial", "restored")
_REMOVABLE = (*_AUTOMATIC, "snapshot", "head")
_WORTH_REWRITING = 0.75  # the remains of a checkpoint are written again if less than this share is needed


class Cleaned(NamedTuple):
    removed: list[int]
    freed: int  # bytes
    left: int

    def message(self, *, dry_run: bool) -> str:
        left = byte_size(self.left)
        if not self.removed and not self.freed:
            return f"There is nothing to remove. The checkpoints take {left}."
        which = count(len(self.removed), "checkpoint") + (f" ({ranges(self.removed)})" if self.removed else "")
        if dry_run:
            return f"Would remove {which}, and free {byte_size(self.freed)}. The rest would take {left}."
        return f"Removed {which}, and freed {byte_size(self.freed)}. The rest take {left}."

    def values(self) -> dict[str, float]:
        return {"removed": len(self.removed), "freed_bytes": self.freed, "disk_bytes": self.left}


class Retention:
    """One look at a folder's checkpoints. No checkpoint may be written while it is in use."""

    def __init__(self, database: Database, current: BranchPath, every: float, spare: Collection[int] = ()) -> None:
        """It always keeps one automatic checkpoint for each `every` seconds, and those in `spare`."""
        database.check()
        self._database, self._current, self._folder = database, current, database.folder.anchor
        self._stored = stored = queries.available(database)
        self._ids = {c.id for c in stored}
        self._sizes = {
            n: headers.size_of(headers.path_of(self._folder, n, suffix)) or 0
            for suffix in (REMAINS, WHOLE)
            for n in headers.numbers(self._folder, suffix)
        }
        self._shard_sizes = {n: folders.size_of(self._folder, n) for n in headers.numbers(self._folder, folders.SHARDS)}
        found = {n: headers.read(headers.path_of(self._folder, n)) for n in headers.numbers(self._folder)}
        self._files = set(found)
        self._shared = {number: header.shared for number, header in found.items() if header and header.shared}
        self._pinned = self._needed_by_absent()
        self._automatic = [c for c in stored if c.kind in _AUTOMATIC]
        self._fixed = {c.id for c in stored if c.kind not in _REMOVABLE} | self._spaced(every)
        whole = (c.id for c in reversed(queries.on(stored, current)) if checkpoint_index.is_there(self._folder, c))
        self._needed = self._fixed | {*spare, next(whole, 0), *(c.id for c in queries.on(stored, current)[-1:])}
        # A head may be all that is left of hours of training. Heads are found through the journal, since a head that
        # had already been saved has another kind.
        leaving = queries.journal(database, "WHERE kind IN ('restore', 'undo') ORDER BY id DESC LIMIT 200")
        self._heads = set(list(dict.fromkeys(entry.checkpoint or 0 for entry in leaving))[:KEEP_AUTOMATIC])
        # A branch without such an entry was begun because the newest checkpoint could not be read. It may be back.
        sql = "SELECT id FROM branches EXCEPT SELECT branch FROM journal WHERE kind IN ('restore', 'undo')"
        for (branch,) in database.read(sql)[-KEEP_AUTOMATIC:]:
            self._heads.update([c.id for c in stored if c.branch < branch][-1:])

    def _needed_by_absent(self) -> set[int]:
        """A file that is away or damaged cannot say which tensors it needs, so their files are kept whole."""
        pinned: set[int] = set()
        for number, bases in self._database.meta().get("shared", {}).items():
            if int(number) not in self._shared:
                rows = queries.checkpoints(self._database, "id = ?", int(number))
                pinned.update(bases if rows and rows[0].kind not in _REMOVABLE else ())
        return pinned

    def _spaced(self, every: float) -> set[int]:
        keep = set()
        due = self._stored[0].time + every if every and self._stored else math.inf
        for checkpoint in self._automatic:
            if checkpoint.time >= due:
                keep.add(checkpoint.id)
                due = checkpoint.time + every
        return keep

    def _before_edits(self, number: int) -> set[int]:
        """The last checkpoint before each of the last edits."""
        database, keep = self._database, set()
        edits = queries.last_edits(database, number) + queries.last_edits(database, number, self._current)
        edits += queries.last_shrink_entry(database, self._current)  # --max-drop may take that round back
        paths = {branch: queries.on(self._stored, database.path_to(branch)) for branch in {e.branch for e in edits}}
        for entry in edits:
            for checkpoints in (paths[entry.branch], self._stored):  # the second has the head that a restore left
                keep |= set([c.id for c in checkpoints if c.entry < entry.id][-1:])
        return keep

    def trim(self, budget: int | None) -> None:
        """Remove what the rules no longer keep, and then what exceeds the budget."""
        keep = self._needed | self._heads | self._before_edits(KEEP_EDITS)
        keep |= {c.id for c in self._automatic[-KEEP_AUTOMATIC:]}
        if budget is None:
            whole = (c.size + sum(t.size for t in self._shared.get(c.id, {}).values()) for c in self._stored[-1:])
            shards = sum(self._shard_sizes.get(c.id, 0) for c in self._stored[-1:])
            budget = self._bytes(self._fixed) + max(DEFAULT_BUDGET, DEFAULT_WHOLE * (sum(whole) + shards))
        self._keep_only(self._within(keep, budget))

    def clean(self, budget: int | None, *, dry_run: bool) -> Cleaned:
        """Without a budget, remove all that may be removed but the heads of the branches that were left."""
        keep = self._needed | self._heads if budget is None else self._within(self._ids, budget)
        before = queries.disk_bytes(self._folder)
        if dry_run:
            left = min(before, self._bytes(keep))
            return Cleaned(sorted(self._ids - keep), before - left, left)
        removed = self._keep_only(keep)
        left = queries.disk_bytes(self._folder)
        return Cleaned(removed, before - left, left)

    def _within(self, keep: set[int], budget: int) -> set[int]:
        """The oldest go first, but heads and the way back from the last edit go last."""
        keep = keep & self._ids
        if (used := self._bytes(keep)) <= budget:
            return keep
        last = self._before_edits(1)
        order = sorted(keep - self._needed, key=lambda number: (number in last, number in self._heads, number))
        while used > budget and (number := next((n for n in order if self._bytes(keep - {n}) < used), None)):
            keep.remove(number)
            used = self._bytes(keep)
        return keep

    def _wanted(self, keep: set[int]) -> dict[int, dict[str, int]]:
        """The names and sizes of the tensors that the remaining files need of those that are removed, by base."""
        staying = self._files - (self._ids - keep)
        wanted: dict[int, dict[str, int]] = defaultdict(dict, {base: {} for base in self._pinned - staying})
        for number in staying:
            for name, tensor in self._shared.get(number, {}).items():
                if tensor.base not in staying:
                    wanted[tensor.base][name] = tensor.size
        return wanted

    def _size_of_remains(self, base: int, wanted: dict[str, int]) -> int:
        size, needed = self._sizes.get(base, 0), sum(wanted.values())
        return needed if base not in self._pinned and needed < _WORTH_REWRITING * size else size

    def _bytes(self, keep: set[int]) -> int:
        staying = self._files - (self._ids - keep)
        whole = sum(self._sizes.get(number, 0) + self._shard_sizes.get(number, 0) for number in staying)
        return whole + sum(self._size_of_remains(*item) for item in self._wanted(keep).items())

    def _keep_only(self, keep: set[int]) -> list[int]:
        database, folder = self._database, self._folder
        dropped = [c for c in self._stored if c.id not in keep]
        if strange := [c for c in dropped if not _is_as_written(folder, c)]:
            checkpoint_index.add(database, [c._replace(gone=queries.DAMAGED) for c in strange])
            keep = keep | {c.id for c in strange}
            dropped = [c for c in dropped if c.id not in keep]
        wanted = self._wanted(keep)
        checkpoint_index.before_removing(database, dropped)
        for checkpoint in reversed(dropped):  # newest first, so that a crash leaves none without its tensors
            path = headers.path_of(folder, checkpoint.id)
            folders.remove(folder, checkpoint.id)
            if checkpoint.id in wanted:
                path.rename(path.with_suffix(REMAINS))
            else:
                path.unlink(missing_ok=True)
            checkpoint_index.add(database, [checkpoint._replace(gone=REMOVED)])
        removed = [c.id for c in dropped]
        if needs := database.meta().get("shared"):
            database.set_meta_soon({"shared": {n: bases for n, bases in needs.items() if int(n) not in removed}})
        for base in headers.numbers(folder, REMAINS):
            path = headers.path_of(folder, base, REMAINS)
            if base in wanted:
                if self._size_of_remains(base, wanted[base]) < self._sizes[base] and (header := headers.read(path)):
                    shared_tensors.keep_only(path, header, wanted[base])
            elif base not in self._files or base in removed:
                path.unlink()
        return removed


def _is_as_written(folder: Path, checkpoint: Checkpoint) -> bool:
    """A file that someone has put in the place of another is never deleted."""
    path = headers.path_of(folder, checkpoint.id)
    if (header := headers.read(path)) and header.record:
        return (header.record.get("id"), header.record.get("time")) == (checkpoint.id, checkpoint.time)
    return headers.matches(path, checkpoint.size, checkpoint.crc32)
