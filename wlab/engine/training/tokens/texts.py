"""Keeps the sequences of recent steps with the loss of each token, and the worst of the older ones."""

import heapq
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wlab.engine.training.tokens.sequences import Sequences, Tokens
from wlab.storage.database import BranchPath

MAX_BYTES, MAX_PASSES, MAX_WORST = 2**25, 2000, 256
SEPARATOR = -1  # between the source and the target of a sequence-to-sequence model


class Text(NamedTuple):
    id: int | None
    step: int | None
    loss: float | None
    tokens: Tokens
    losses: NDArray[np.float32]  # NaN for a token that has none


class _Kept(NamedTuple):
    branch: int
    step: int
    sequences: Sequences
    means: NDArray[np.float32]
    usual: float  # the loss of a sample at that time

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.sequences if isinstance(array, np.ndarray))

    def only(self, row: int) -> "_Kept":
        rows = (v[row : row + 1].copy() if isinstance(v, np.ndarray) else v for v in self.sequences)
        return self._replace(sequences=Sequences._make(rows), means=self.means[row : row + 1].copy())

    def text(self, row: int) -> Text:
        ids, inputs, targets, losses, shift, *_ = self.sequences
        assert targets is not None and losses is not None
        tokens, shaded = _joined(inputs[row], targets[row], losses[row], shift)
        has_id = ids is not None and ids[row] >= 0
        return Text(int(ids[row]) if has_id else None, self.step, float(self.means[row]), tokens, shaded)  # type: ignore[index]


class Texts:
    def __init__(self) -> None:
        self._recent: deque[_Kept] = deque()
        self._worst: list[tuple[float, int, _Kept]] = []  # a heap
        self._bytes = self._added = 0
        self._usual = np.inf

    def add(self, branch: int, step: int, sequences: Sequences) -> None:
        if (means := sequences.sample_losses) is None:
            return
        finite = np.sort(means[np.isfinite(means)])  # a sample without targets says nothing about what is usual
        median = float(finite[len(finite) // 2]) if len(finite) else np.inf
        usual = min(median, self._usual)  # a whole batch may be bad
        kept = _Kept(branch, step, sequences, means, usual if np.isfinite(usual) else 0.0)
        if np.isfinite(median):
            self._usual = median if np.isinf(self._usual) else self._usual + (median - self._usual) / 16
        self._recent.append(kept)
        self._bytes += kept.size
        while len(self._recent) > MAX_PASSES or (self._bytes > MAX_BYTES and len(self._recent) > 1):
            self._retire(self._recent.popleft())

    def _retire(self, kept: _Kept) -> None:
        self._bytes -= kept.size
        excess = kept.means - kept.usual
        for row in np.flatnonzero(excess > (self._worst[0][0] if len(self._worst) == MAX_WORST else 0)).tolist():
            self._added += 1
            push = heapq.heappushpop if len(self._worst) == MAX_WORST else heapq.heappush
            push(self._worst, (float(excess[row]), self._added, kept.only(row)))

    def _newest_first(self, path: BranchPath) -> Iterator[_Kept]:
        older = (kept for _, _, kept in sorted(self._worst, key=lambda entry: -entry[1]))
        return (k for k in (*reversed(self._recent), *older) if k.branch in path and k.step <= path[k.branch].step)

    def of_sample(self, sample: int, path: BranchPath) -> Text | None:
        for kept in self._newest_first(path):
            if kept.sequences.ids is not None and len(rows := np.flatnonzero(kept.sequences.ids == sample)):
                return kept.text(int(rows[-1]))
        return None

    def worst(self, limit: int, step: int | None, path: BranchPath) -> list[Text]:
        """Those whose loss stood out most from that of their time. A sample counts by its latest step."""
        passes = [kept for kept in self._newest_first(path) if step in (None, kept.step)]
        if not passes:
            return []
        places = np.concatenate([np.full(len(kept.means), place) for place, kept in enumerate(passes)])
        rows = np.concatenate([np.arange(len(kept.means)) for kept in passes])
        excess = np.concatenate([kept.means - kept.usual for kept in passes])
        ids = np.concatenate([np.full(len(k.means), -1) if (i := k.sequences.ids) is None else i for k in passes])
        chosen = np.union1d(np.flatnonzero(ids < 0), np.unique(ids, return_index=True)[1])
        chosen = chosen[np.argsort(-excess[chosen], kind="stable")[:limit]]
        return [passes[places[i]].text(int(rows[i])) for i in chosen if excess[i] > -np.inf]


def _joined(
    inputs: Tokens, targets: Tokens, losses: NDArray[np.float32], shift: int | None
) -> tuple[Tokens, NDArray[np.float32]]:
    """One line of tokens without padding. A masked model's targets stand in place of their masks."""
    counts = targets >= 0
    if shift is None and len(inputs) == len(targets) and 2 * counts.sum() < (inputs >= 0).sum():
        shift = 0
    if shift is None:
        source = np.append(inputs[inputs >= 0], np.int32(SEPARATOR))
        unknown = np.full(len(source), np.nan, np.float32)
        return np.concatenate([source, targets[counts]]), np.concatenate([unknown, losses[counts]])
    tokens = np.full(max(len(inputs), len(targets) + shift), -1, np.int32)
    shaded, places = np.full(len(tokens), np.nan, np.float32), np.flatnonzero(counts) + shift
    tokens[: len(inputs)] = inputs
    tokens[places], shaded[places] = targets[counts], losses[counts]
    return tokens[tokens >= 0], shaded[tokens >= 0]
