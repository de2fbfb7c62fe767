"""Where a batch keeps its labels, and which class each label is trained as."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wlab.integrations.data.fetched_batch import FetchedBatch, Key
from wlab.surgery.rollback.transaction import Transaction
from wlab.vision.images import TARGET_KEYS

Table = dict[float, int]  # the class of each label


class LabelColumn:
    """A script may train label 1 as class 0. wlab shows and takes classes, and writes the dataset's own labels."""

    def __init__(self) -> None:
        self.key: Key | None = None
        self.confirmed = False  # by what a step trained toward; until then the key is a guess
        self._shift: int | None = 0  # class minus label, or None if only the table tells
        self._table: Table = {}  # of the labels that have been seen
        self.on_change: Callable[[], object] = lambda: None  # called whenever `to_classes` may give another result

    @property
    def is_plain(self) -> bool:
        return self._shift == 0

    def guess(self, batch: FetchedBatch) -> None:
        """Take the one column that could hold labels, if there is just one."""
        keys = [key for key, column in candidates(batch).items() if not column.is_floating_point()]
        named = [key for key in keys if key in TARGET_KEYS]
        if len(named or keys) == 1:
            (self.key,) = named or keys

    def drop_guess(self) -> None:
        if not self.confirmed and self.key is not None:
            self.key = None
            self.on_change()

    def confirm(self, key: Key, mapping: int | Table) -> None:
        """`mapping` is a shift or a table."""
        self.key, self.confirmed = key, True
        self._shift, self._table = (mapping, {}) if isinstance(mapping, int) else (shift_of(mapping), dict(mapping))
        self.on_change()

    def learn(self, new: Table) -> None:
        """Add labels whose class has not been seen yet."""
        if not new.keys() <= self._table.keys():
            before, self._table = self._shift, self._table | new
            self._shift = shift_of(self._table)
            if self._shift is None or self._shift != before:
                self.on_change()

    def find(self, batch: FetchedBatch, classes: Tensor, *, binary: bool) -> bool:
        """Look for the column that the loop made these classes from."""
        trained = classes.reshape(-1).tolist()
        varied = len(set(trained)) > 1  # a constant target, as in a GAN, fits any column
        columns = {key: column.reshape(-1).tolist() for key, column in batch.columns.items()}
        for key, labels in columns.items():
            if labels == trained and (varied or not binary):
                self.confirm(key, 0)
                return True
        fitting = {key: table for key in candidates(batch) if varied and (table := _table_of(columns[key], trained))}
        for key, table in sorted(fitting.items(), key=lambda item: (shift_of(item[1]) is None, len(item[1]))):
            if shift_of(table) is not None or len(table) < len(trained):  # without a repeat, any column would fit
                self.confirm(key, table)
                return True
        return False

    def explains(self, batch: FetchedBatch, classes: Tensor) -> bool:
        """Whether these classes follow from the batch's labels in the same way as earlier ones did."""
        if (column := batch.columns.get(self.key)) is None:  # type: ignore[arg-type]
            return False
        labels, trained = column.reshape(-1).tolist(), classes.reshape(-1).tolist()
        if self.is_plain and labels == trained:
            return True
        new = _table_of(labels, trained)
        if new is None or any(self._table.get(label, known) != known for label, known in new.items()):
            return False
        if not self._table and shift_of(new) != self._shift:
            return False
        self.learn(new)
        return True

    def to_classes(self, labels: Tensor) -> Tensor:
        """-1 for a label whose class has not been seen yet."""
        if self._shift is not None:
            return labels + self._shift if self._shift else labels
        classes = [self._table.get(label, -1) for label in labels.reshape(-1).tolist()]
        return torch.tensor(classes, device=labels.device).view(labels.shape)

    def to_label(self, trained_as: int) -> float | None:
        if self._shift is not None:
            return trained_as - self._shift
        return next((label for label, known in self._table.items() if known == trained_as), None)

    def state_dict(self) -> dict[str, Any]:
        """A resumed run needs this to write its relabels into the first batches."""
        return {"key": self.key, "confirmed": self.confirmed, "shift": self._shift, "table": list(self._table.items())}

    def load_state_dict(self, saved: dict[str, Any] | None, tx: Transaction) -> None:
        """What this process has seen for itself stands."""
        if self.confirmed:
            if not saved or (saved["key"], saved["shift"]) != (self.key, self._shift) or self._shift is None:
                tx.on_commit(self.on_change)  # the labels that are loaded along with this are outdated
        elif saved and saved["confirmed"]:
            tx.preserve_attributes(self)
            self.key, self.confirmed, self._shift = saved["key"], True, saved["shift"]
            self._table = dict(saved["table"])


def candidates(batch: FetchedBatch) -> dict[Key, Tensor]:
    """The batch's columns, without one that holds the samples' own indices."""
    drawn = None if batch.drawn is None or batch.size < 3 else batch.drawn.tolist()
    return {key: column for key, column in batch.columns.items() if column.reshape(-1).tolist() != drawn}


def _table_of(labels: list[float], classes: list[float]) -> Table | None:
    """None if one label stands for two classes."""
    table = {label: round(trained) for label, trained in zip(labels, classes)}
    return table if [table[label] for label in labels] == [round(trained) for trained in classes] else None


def shift_of(table: Table) -> int | None:
    shifts = {trained - label for label, trained in table.items()}
    if len(shifts) == 1 and float(shift := shifts.pop()).is_integer():
        return int(shift)
    return None
