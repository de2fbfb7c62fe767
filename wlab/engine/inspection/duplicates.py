"""Finds samples whose inputs are exactly the same, within the training data and between it and the evaluation data."""

import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import Subset

from wlab.engine.data.dataset import DataSource, LoadFailure
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.sample_sources import Sources
from wlab.surgery.rng import fork_rng
from wlab.surgery.stored_tensors import as_bytes
from wlab.text import count

MAX_SAMPLES = 5_000_000


class Split(NamedTuple):
    source: DataSource
    sources: Sources | None


class Member(NamedTuple):
    group: int
    origin: str
    id: int
    label: int | None
    source: str
    conflicting: bool
    shared: bool


class Search:
    """It goes on a little at a time, on the training thread, so that training does not stand still."""

    def __init__(self, state: State, splits: dict[str, Split]) -> None:
        if (size := sum(split.source.size for split in splits.values())) > MAX_SAMPLES:
            raise Refused(f"wlab compares at most {MAX_SAMPLES:,} samples, not {size:,}.", code="limit_exceeded")
        self._state, self._splits = state, splits
        self._unreadable = 0
        self.members: list[Member] = []
        self.notes: list[str] = [] if "eval" in splits else ["wlab knows no evaluation data to compare with."]
        self._work = self._search()

    def advance(self, seconds: float) -> bool:
        """Returns whether it is done."""
        deadline = time.monotonic() + seconds
        with fork_rng():
            return all(time.monotonic() < deadline for _ in self._work)

    def _search(self) -> Iterator[None]:
        ways = {origin: self._way_to_read(split) for origin, split in self._splits.items()}
        if len({what for what, _ in ways.values()}) > 1:  # then only what they load can be compared
            ways = {origin: self._as_loaded(split) for origin, split in self._splits.items()}
        first: dict[bytes, tuple[str, int]] = {}
        groups: dict[tuple[str, int], list[tuple[str, int]]] = defaultdict(list)
        for origin, (_, read) in ways.items():
            for sample in range(self._splits[origin].source.size):
                try:
                    digest = _digest(read(sample))
                except (OSError, LoadFailure):
                    self._unreadable += 1
                else:
                    if (earlier := first.setdefault(digest, (origin, sample))) != (origin, sample):
                        groups[earlier].append((origin, sample))
                yield
        for number, earlier in enumerate(sorted(groups, key=lambda member: (member[0] != "train", member[1])), 1):
            yield from self._add_group(number, [earlier, *groups[earlier]])
        self.notes.append(f"It compared {next(iter(ways.values()))[0]}.")
        if self._unreadable:
            self.notes.append(f"It left out {count(self._unreadable, 'sample')} that could not be read.")

    def _add_group(self, number: int, members: list[tuple[str, int]]) -> Iterator[None]:
        targets = []
        for origin, sample in members:
            targets.append(self._target(origin, sample))
            yield
        is_conflicting = len({_digest(target) for target in targets}) > 1
        is_shared = len({origin for origin, _ in members}) > 1
        for (origin, sample), target in zip(members, targets):
            labels, sources = self._state.task.labels(target), self._splits[origin].sources
            label = int(labels[0]) if labels is not None and self._state.task.classes and labels[0] >= 0 else None
            source = sources.of([sample])[0] if sources else ""
            self.members.append(Member(number, origin, sample, label, source, is_conflicting, is_shared))

    def _target(self, origin: str, sample: int) -> Any:
        """With this run's relabels."""
        ids, samples = np.array([sample]), self._state.train
        try:
            data = self._splits[origin].source.load(ids, 0)
        except LoadFailure:
            return None
        is_relabelled = origin == "train" and sample in samples.relabels
        return self._state.task.split(samples.relabelled(ids, data) if is_relabelled else data)[1]

    def _way_to_read(self, split: Split) -> tuple[str, Callable[[int], Any]]:
        """What the dataset holds is quicker to read than what it loads, and no transform has changed it."""
        paths = split.sources.values if split.sources and not split.sources.are_ids else ()
        if paths and isinstance(paths[0], str) and os.path.isfile(paths[0]) and len(set(paths)) > 0.5 * len(paths):
            return "the bytes of the files", lambda sample: Path(str(paths[sample])).read_bytes()
        dataset, rows = split.source.dataset, np.arange(split.source.size)
        while type(dataset) is Subset:
            rows = np.asarray(dataset.indices)[rows]
            dataset = dataset.dataset
        data = getattr(dataset, "data", None) if type(dataset).__module__.startswith("torchvision.") else None
        if isinstance(data, Tensor | np.ndarray) and len(data) == len(dataset):
            return "the images that the dataset holds", lambda sample: data[rows[sample]]
        return self._as_loaded(split)

    def _as_loaded(self, split: Split) -> tuple[str, Callable[[int], Any]]:
        def read(sample: int) -> Any:  # with one seed for all, so that equal inputs are augmented alike
            return self._state.task.split(split.source.load(np.array([sample]), 0))[0]

        return "the inputs as they are loaded, so a different transform hides a match", read


def _digest(value: Any) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for leaf in tree_leaves(dict(value) if hasattr(value, "keys") else value):
        if isinstance(leaf, Tensor | np.ndarray):
            digest.update(repr(tuple(leaf.shape)).encode())
        if isinstance(leaf, Tensor):
            leaf = as_bytes(leaf.to_dense()).numpy()
        digest.update(
            leaf if isinstance(leaf, bytes) else leaf.tobytes() if hasattr(leaf, "tobytes") else repr(leaf).encode()
        )
    return digest.digest()
