"""Likely wrong labels, from margins that the run has recorded anyway (Pleiss et al., 2020).

A sample's margin is the score of its label minus the best other. A decoy margin is the same for a fixed, random,
wrong label, so it shows what a wrong label looks like. Three quarters of all wrong labels should then lie below
the decoys' upper quartile, and hardly any right one. Their median would do too, but it finds too few once the model
has begun to learn the wrong labels.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.surgery.layers import Ints

_QUANTILE = 0.75
_MAX_NOISE = 0.6  # an untrained model's labels all look like decoys


class Suspects(NamedTuple):
    ids: Ints  # most suspect first
    scores: NDArray[Any]  # minus the mean margin
    noise: float  # the estimated share of wrong labels
    judged: int
    handled: int  # how many more suspects there are that have been denied or relabelled already
    notes: list[str]  # reasons to doubt the list
    hint: str | None


def evidence(state: State) -> dict[str, NDArray[Any]]:
    """A copy of the records, for `rank` on any thread."""
    state.train.require_ids()
    if state.task.classes is None:
        raise Refused(
            "Labels can be judged only where each sample has one class, and the model a score for each class. "
            "`wlab samples --sort loss` shows the worst samples of any task.",
            code="no_class_labels",
        )
    if not state.train.in_order:
        raise Refused(
            "Labels cannot be judged: the collate_fn reorders or mixes the samples of a batch.",
            code="samples_reordered",
        )
    if state.train.why_no_results and not state.train.judged.any():
        raise Refused(f"Labels cannot be judged: {state.train.why_no_results}.", code="samples_mixed")
    handled = state.train.denied.copy()
    handled[list(state.train.relabels)] = True
    return state.train.copy_columns(evidence=True) | {"handled": handled}


def rank(records: dict[str, NDArray[Any]], top: int | None = None) -> Suspects:
    """The most suspect samples: `top` of them, or by default as many as the estimated share of wrong labels."""
    seen = np.flatnonzero(records["judged"])
    if not len(seen):
        raise Refused("No sample has been trained on yet. Let the run go on for a few epochs.", code="not_enough_data")
    margins, decoys = (records[name][seen] / records["judged"][seen] for name in ("margin_sum", "decoy_sum"))
    noise = min(1.0, float((margins < np.quantile(decoys, _QUANTILE)).mean()) / _QUANTILE)
    if noise > _MAX_NOISE and top is None:
        raise Refused(
            "The model cannot yet tell its labels from random ones. Train it further, or ask for a number with --top.",
            code="not_enough_data",
        )
    order = np.argsort(margins, kind="stable")[: None if top else round(noise * len(seen))]
    fresh = order[~records["handled"][seen[order]]][:top]
    notes = []
    hint = None
    if np.median(records["encounters"][seen]) < 3 or len(seen) < (~records["denied"]).sum():
        notes.append("It is early in training, so this list is rough. It is most accurate after 5 to 10 epochs.")
    elif (margins > 0).mean() < 0.5:
        notes.append("The model gets most samples wrong, so many of these may be merely hard.")
    elif top is None and (disputed := float((margins < 0).mean())) > noise + 0.15:
        hint = (
            "The estimate counts only clear cases. Counting narrow margins too, the model prefers another class for "
            f"{disputed:.0%} of the samples. Those may be hard samples, or labels swapped between similar classes, "
            "which the estimate cannot detect. `wlab suspects --top N` lists the worst N."
        )
    return Suspects(seen[fresh], -margins[fresh], noise, len(seen), 0 if top else len(order) - len(fresh), notes, hint)
