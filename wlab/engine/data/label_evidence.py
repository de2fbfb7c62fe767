"""What a run has seen of each sample that tells whether its label is wrong. `inspection/suspects.py` reads it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wlab.arrays import Columns
from wlab.surgery.layers import Ints, Mask

OTHERS = 2  # classes beside its label that are kept for a sample
EARLY_ENCOUNTERS = 2  # in which a model has had next to no chance to memorise a label
# A model memorises wrong labels in the end, and a confident model does so sooner. So evidence is gathered only until
# the average sample's decoy margins add up to minus this: about ten epochs for a small model, and more for a slow one.
BUDGET = 45.0
# It also ends with an epoch in which the labels that the model had clearly disputed become this much more probable,
# if they are more than this share of all. Fewer are mostly hard samples, which it is right to learn.
_MEMORISING, _MANY_DISPUTES = 1.5, 0.02
_MAX_COUNT = 255
# A label whose margin goes from above the first to below the second, or back, is overturned. A sound run has few.
_ACCEPTED, _REJECTED = 0.5, -8.0

Floats = NDArray[np.float32]


class Observed(NamedTuple):
    """What one forward pass has said about each of its samples."""

    others: NDArray[np.int32]  # the classes that score highest, without the label
    probabilities: Floats  # of the label, and then of those classes
    decoys: Floats  # the margin of a wrong label that is fixed for each sample

    def at(self, rows: Any) -> "Observed":
        return Observed._make(values[rows] for values in self)


class LabelEvidence:
    def __init__(self, size: int) -> None:
        self._size = size
        self.judged = np.zeros(size, dtype=np.int32)  # the encounters that count
        self.margin_sum, self.decoy_sum = np.zeros(size, dtype=np.float32), np.zeros(size, dtype=np.float32)
        self.rival = np.full(size, -1, dtype=np.int32)  # the class that a majority vote favours
        self.votes = np.zeros(size, dtype=np.int16)
        self.means: Columns = {}  # made by the first observation, since many tasks have no classes
        self._budget_used = 0.0  # minus the sum of all decoy margins
        # Of this epoch: its samples, the disputed ones, and the sums of their labels' probabilities, before and now.
        self._epoch = np.zeros(4)

    def _make_means(self) -> Columns:
        self.means = self.means or {
            "count": np.zeros(self._size, dtype=np.uint8),
            "others": np.zeros((self._size, OTHERS), dtype=np.int32),
            "probabilities": np.zeros((self._size, 1 + OTHERS), dtype=np.float16),
            "early_class": np.full(self._size, -1, dtype=np.int32),  # the likeliest, by the early encounters
            "early_probability": np.zeros(self._size, dtype=np.float16),
            "overturned": np.zeros(self._size, dtype=bool),
        }
        return self.means

    def add(self, ids: Ints, labels: NDArray[np.int32], margins: Floats, observed: Observed) -> None:
        """Of samples that are about to be trained on. The ids are distinct. A sample's first result always counts."""
        wanted = np.isfinite(margins + observed.decoys + observed.probabilities.sum(1))
        if self._budget_used >= BUDGET * self._size:
            wanted &= self.judged[ids] == 0
        if not wanted.any():
            return
        ids, labels, margins, observed = ids[wanted], labels[wanted], margins[wanted], observed.at(wanted)
        self._look_for_overturning(ids, margins)
        self.judged[ids] += 1
        self.margin_sum[ids] += margins
        self.decoy_sum[ids] += observed.decoys
        # Capped, so that a few wild steps do not use up the budget.
        self._budget_used -= float(observed.decoys.clip(-BUDGET / 4, BUDGET / 4).sum())
        votes, rivals = self.votes[ids], observed.others[:, 0]  # a majority vote in constant space
        self.rival[ids] = np.where(votes == 0, rivals, self.rival[ids])
        self.votes[ids] = np.minimum(votes + np.where(self.rival[ids] == rivals, 1, -1), 3)
        means = self._make_means()
        count = means["count"][ids].astype(np.int32) + 1
        self._look_for_memorising(ids, observed.probabilities[:, 0], count > EARLY_ENCOUNTERS)
        means["count"][ids] = count.clip(max=_MAX_COUNT)
        self._blend(ids, observed, 2 / (count + 1))  # so that the nth encounter has the weight n
        if (early := count <= EARLY_ENCOUNTERS).any():
            self._keep_as_early(ids[early], labels[early])

    def replace(self, ids: Ints, labels: NDArray[np.int32], margins: Floats, observed: Observed) -> None:
        """Of samples that were only scored. It stands until one is trained on, and never replaces what that shows."""
        wanted = np.isfinite(margins + observed.probabilities.sum(1)) & (self.judged[ids] == 0)
        self._make_means()
        self._blend(ids[wanted], observed.at(wanted), np.ones(wanted.sum()))
        self._keep_as_early(ids[wanted], labels[wanted])

    def _blend(self, ids: Ints, observed: Observed, share: NDArray[Any]) -> None:
        """A class that drops out of a sample's few loses what it had."""
        others, old = self.means["others"][ids], self.means["probabilities"][ids] * (1 - share[:, None])
        new = observed.probabilities * share[:, None]
        same = others[:, :, None] == observed.others[:, None, :]
        same &= same.cumsum(1) == 1  # a class may fill several of the old places
        kept = old[:, 1:] + (same * new[:, None, 1:]).sum(2)
        classes = np.concatenate([others, observed.others], 1)
        masses = np.concatenate([kept, np.where(same.any(1), 0, new[:, 1:])], 1)
        masses[:, :OTHERS][masses[:, :OTHERS] == 0] = -1  # an empty place, whose class may be the label
        best = np.argsort(-masses, 1, kind="stable")[:, :OTHERS]
        self.means["others"][ids] = np.take_along_axis(classes, best, 1)
        chosen = np.take_along_axis(masses, best, 1).clip(min=0)
        self.means["probabilities"][ids] = np.column_stack([old[:, 0] + new[:, 0], chosen])

    def _keep_as_early(self, ids: Ints, labels: NDArray[np.int32]) -> None:
        own, other = self.means["probabilities"][ids, :2].T
        self.means["early_class"][ids] = np.where(own >= other, labels, self.means["others"][ids, 0])
        self.means["early_probability"][ids] = np.maximum(own, other)

    def _look_for_overturning(self, ids: Ints, margins: Floats) -> None:
        """The model's verdicts swing like that when the loss blows up."""
        before = self.margin_sum[ids] / self.judged[ids].clip(1)
        swung = (np.maximum(before, margins) > _ACCEPTED) & (np.minimum(before, margins) < _REJECTED)
        self._make_means()["overturned"][ids[swung]] = True

    def _look_for_memorising(self, ids: Ints, probabilities: Floats, is_known: Mask) -> None:
        own, other = self.means["probabilities"][ids, :2].T.astype(np.float64)
        disputed = is_known & (other > 2 * own) & (other > 0.5)
        self._epoch += len(ids), disputed.sum(), own[disputed].sum(), probabilities[disputed].sum(dtype=np.float64)
        seen, disputes, before, now = self._epoch
        if seen >= self._size:
            if disputes > max(10, _MANY_DISPUTES * seen) and now > _MEMORISING * before:
                self._budget_used = max(self._budget_used, 2 * BUDGET * self._size)
            self._epoch = np.zeros(4)

    def state_dict(self) -> dict[str, Any]:
        saved = {name: getattr(self, name) for name in _SUMS} | {"_gathered": self._budget_used}
        return saved | ({"means": self.means, "disputes": self._epoch.tolist()} if self.means else {})

    @classmethod
    def from_state_dict(cls, saved: dict[str, Any]) -> "LabelEvidence":
        """It copies the arrays. An earlier release has saved no means."""
        evidence = cls(len(saved["judged"]))
        for name in _SUMS:
            setattr(evidence, name, saved[name].copy())
        evidence.means = {name: values.copy() for name, values in saved.get("means", {}).items()}
        if evidence.means:
            evidence.means.setdefault("overturned", np.zeros(evidence._size, dtype=bool))
        evidence._budget_used = saved["_gathered"]
        evidence._epoch = np.array(saved.get("disputes", evidence._epoch))
        return evidence

    def copy_columns(self) -> Columns:
        return {name: values.copy() for name, values in ({n: getattr(self, n) for n in _SUMS} | self.means).items()}


_SUMS = ("judged", "margin_sum", "decoy_sum", "rival", "votes")
