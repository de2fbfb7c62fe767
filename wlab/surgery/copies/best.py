"""The best weights that a script keeps. They belong with a score in a variable that wlab cannot rewind.

So going back leaves them alone if the script has replaced them since. What an edit wrote into them is taken back.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from wlab.surgery.copies import evidence
from wlab.surgery.copies.following import Followers
from wlab.surgery.copies.walk import words_in
from wlab.surgery.stored_tensors import as_bytes, read
from wlab.text import Note, listed

Stored = dict[str, dict[str, Any]]  # as `Followers.state_dict` gives it
_UNKNOWN = -1
_FOLLOWING_WORDS = (evidence.COPY_WORDS | {"teacher", "momentum", "old"}) - {"best"}


class ReplacedCopies(dict[str, bool]):
    """For each copy that the script has replaced since the state that was loaded, whether it was left alone."""

    def notes(self) -> list[str]:
        notes: list[str] = []
        if left := [f"`{name}`" for name, is_left in self.items() if is_left]:
            text = (
                f"The script has replaced {listed(left)} since then. That stays as it is, to match the script's best "
                "score, so it may have weights from the steps that were taken back."
            )
            notes.append(Note(text, "best_copy_left"))
        if back := [f"`{name}`" for name, is_left in self.items() if not is_left]:
            text = (
                f"Going back also changes the script's {listed(back)}. If the script keeps a score for those weights, "
                "that is not rewound and no longer matches them."
            )
            notes.append(Note(text, "copy_rewound"))
        return notes


class BestCopies:
    def __init__(self) -> None:
        self._origins: dict[int, int] = {}  # by the checksum of values that wlab wrote, that of the script's own
        self._replaced: ReplacedCopies | None = None  # while the run goes back

    @contextmanager
    def going_back(self, replaced: ReplacedCopies) -> Iterator[None]:
        """Any other load, as for `--resume`, brings back every copy."""
        self._replaced = replaced
        try:
            yield
        finally:
            self._replaced = None

    @contextmanager
    def watching(self, followers: Followers, named: dict[str, Tensor], *, loads: bool) -> Iterator[None]:
        """Remember what the block writes into them."""
        if self._replaced is not None and loads:
            yield
            return
        best = {name: copy for name, copy in followers.state_dict(named).items() if "best" in words_in(name)}
        before = {name: _checksum(copy) for name, copy in best.items()}
        yield
        for name, copy in best.items():
            if (after := _checksum(copy)) != before[name]:
                self._origins.setdefault(after, _UNKNOWN if loads else self._origin(before[name]))

    def _origin(self, checksum: int) -> int:
        return self._origins.get(checksum, checksum)

    def left_alone(self, followers: Followers, saved: Stored, named: dict[str, Tensor]) -> list[str]:
        """Call this once the model is loaded. A copy whose name says nothing goes back, and is reported."""
        if self._replaced is None:
            return []
        left = []
        averaged = {copy.name for copy in followers.copies if copy.averager or copy.writes_back}
        for name, live in followers.state_dict(named).items():
            is_best = "best" in words_in(name)
            if live["kind"] != "weights" or (not is_best and (name in averaged or words_in(name) & _FOLLOWING_WORDS)):
                continue
            now, then = _checksum(live), _checksum(saved[name]) if name in saved else _UNKNOWN
            if now == then or self._origin(now) == self._origin(then) != _UNKNOWN:
                continue
            fits = all(tensor.shape == named[key].shape for key, tensor in live["tensors"].items())
            self._replaced[name] = is_best and fits and now not in self._origins
            left += [name] * self._replaced[name]
        return left


def _checksum(copy: dict[str, Any]) -> int:
    total = 0
    for name in sorted(copy["tensors"]):
        total = zlib.crc32(as_bytes(read(copy["tensors"][name])).numpy().data, total)
    return total
