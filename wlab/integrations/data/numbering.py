"""The run's sample ids for the indices that a loader's sampler gives."""

from functools import cached_property

import numpy as np

from wlab.engine.api import DataSource, LoadFailure
from wlab.integrations.data.loaders import TrackedLoader
from wlab.surgery.layers import Ints
from wlab.surgery.rng import fork_rng
from wlab.surgery.tracing.tracer import tensors_in

_FEW = 256  # indices, which Python checks in less time than NumPy takes to start
_MAX_UNEXPLAINED = 3  # short batches whose missing samples cannot be found, before wlab stops looking


class Numbering:
    """Turns the indices of one loader's dataset into the run's sample ids."""

    def __init__(self, tracked: TrackedLoader, table: Ints | None, size: int) -> None:
        """Without a table, the two are the same."""
        self._loader, self.table, self._size = tracked.loader, table, size
        self._dropped: set[int] = set()
        self._unexplained = 0

    @cached_property
    def source(self) -> DataSource:
        return DataSource.of_script(self._loader)

    def ids(self, indices: Ints) -> Ints:
        size = self._size if self.table is None else len(self.table)
        if 0 < len(indices) <= _FEW and min(values := indices.tolist()) >= 0 and max(values) < size:
            return indices if self.table is None else self.table[indices]
        inside = indices.view(np.uint64) < size  # a dataset may grow
        return np.where(inside, indices if self.table is None else self.table[indices * inside], -1)

    def ids_of_rows(self, indices: Ints, rows: int) -> Ints:
        """Without the samples that the collate_fn has dropped, which are found by loading each by itself."""
        if rows < len(indices) and self._unexplained < _MAX_UNEXPLAINED:
            if sum(i not in self._dropped for i in indices.tolist()) != rows:
                self._dropped.update(filter(self._is_dropped, indices.tolist()))
            kept = indices[[i not in self._dropped for i in indices.tolist()]]
            if len(kept) == rows:
                return self.ids(kept)
            self._unexplained += 1
        return self.ids(indices)

    def _is_dropped(self, index: int) -> bool:
        try:
            with fork_rng():
                return not any(t.numel() for t in tensors_in(self.source.load(np.array([index]), 0)))
        except LoadFailure:  # as when default_collate gets an empty list
            return True
