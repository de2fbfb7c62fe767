"""What is known of each sample of one split: 21 bytes a sample, in arrays."""

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wlab.engine.source import LoadFailure, Source
from wlab.engine.task import Task, Verdict
from wlab.errors import Refused
from wlab.surgery.isolation import private_random
from wlab.surgery.layers import Ints, Mask

MARGIN_MEMORY = 10  # encounters. One margin is too noisy, under dropout or augmentation, to tell a wrong label by
_UNREAD = -2  # a label; -1 is a target that is not a class
_ARRAYS = ("label", "prediction", "loss", "margin", "encounters", "denied")


class Samples:
    def __init__(self, origin: str, source: Source, task: Task, labelled: bool) -> None:
        self.origin, self.source, self._task = origin, source, task
        size = source.size
        self.in_order = source.keeps_order()  # otherwise a verdict cannot be matched to its sample
        self.label = np.full(size, _UNREAD if labelled else -1, dtype=np.int32)
        self.prediction = np.full(size, -1, dtype=np.int32)
        self.loss = np.full(size, np.nan, dtype=np.float32)
        self.margin = np.full(size, np.nan, dtype=np.float32)
        self.encounters = np.zeros(size, dtype=np.int32)
        self.denied: Mask = np.zeros(size, dtype=bool)  # replaced, never written to: the feed plans ahead with it
        if labelled and (labels := task.labels(source.known_targets())) is not None:
            self.label[:] = labels

    def require_ids(self) -> None:
        if self.source.stream:
            raise Refused(
                f"The {self.origin} data is {self.source.stream}, whose samples have no ids. "
                "Use a Dataset with __getitem__ and __len__ to list or deny samples."
            )

    def checked(self, ids: Any) -> Ints:
        self.require_ids()
        array = np.asarray(ids, dtype=np.int64)
        if len(bad := array[(array < 0) | (array >= self.source.size)]):
            raise Refused(f"There is no {self.origin} sample {bad[0]}: the ids are 0 to {self.source.size - 1}.")
        return array

    def record(self, ids: Ints, verdict: Verdict) -> None:
        """Take in verdicts in the order in which they were made. An id may come more than once."""
        # NaN stands for "not measured" here, so a loss that is NaN is kept as the worst there can be.
        losses = None if verdict.losses is None else np.where(np.isnan(verdict.losses), np.inf, verdict.losses)
        labels, predictions, losses, margins = (
            values if self.in_order and values is not None and len(values) == len(ids) else None
            for values in verdict._replace(losses=losses)  # a collate_fn may reorder samples, or drop some
        )
        for column, values in ((self.label, labels), (self.prediction, predictions), (self.loss, losses)):
            if values is not None:
                column[ids] = values
        rows = np.arange(len(ids))
        while len(rows):
            once, first = np.unique(ids[rows], return_index=True)
            self.encounters[once] += 1
            if margins is not None:
                old, new = self.margin[once], margins[rows[first]]
                share = 1 / np.minimum(self.encounters[once], MARGIN_MEMORY if self.origin == "train" else 1)
                self.margin[once] = np.where(np.isfinite(old), np.nan_to_num(old) * (1 - share) + new * share, new)
            rows = np.delete(rows, first)

    def read_labels(self, ids: Ints | None, seconds: float) -> int:
        """Load samples not yet seen, to learn their labels, for about this long. Returns how many are left."""
        unread = np.flatnonzero(self.label == _UNREAD) if ids is None else ids[self.label[ids] == _UNREAD]
        deadline, done, size = time.monotonic() + seconds, 0, 4
        with private_random():
            while done < len(unread) and time.monotonic() < deadline:
                self._read(unread[done : done + size])
                done, size = done + size, min(2 * size, 256)
        return max(0, len(unread) - done)

    def _read(self, ids: Ints) -> None:
        try:
            labels = self._task.labels(self._task.split(self.source.load(ids, 0))[1])
        except LoadFailure:  # it shows as having no label; `wlab sample ID` and training report the error
            labels = None
        if labels is not None and len(labels) == len(ids) and (self.in_order or len(ids) == 1):
            self.label[ids] = labels
        elif len(ids) == 1:
            self.label[ids] = -1
        else:
            for half in np.array_split(ids, 2):
                self._read(half)

    def state(self, rows: Ints | slice = slice(None)) -> dict[str, NDArray[Any]]:
        return {name: getattr(self, name)[rows].copy() for name in _ARRAYS}

    def load_state(self, state: dict[str, NDArray[Any]]) -> None:
        for name in _ARRAYS:
            setattr(self, name, state[name].copy())


def columns_of(state: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """A table for `wlab.where`, from `Samples.state()`. Any thread may do this."""
    classes = {name: np.where(state[name] < 0, np.nan, state[name]) for name in ("label", "prediction")}
    return {"id": np.arange(len(state["label"]))} | state | classes
