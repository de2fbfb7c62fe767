"""Likely wrong labels, from margins that the run has recorded anyway (Pleiss et al., 2020).

A sample's margin is the score of its label minus the best other. A decoy margin is the same for a fixed, random,
wrong label, so it shows what a wrong label looks like. Half of all wrong labels should then lie below the decoys'
median, and hardly any right one.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wlab.engine.state import State
from wlab.errors import Refused
from wlab.surgery.layers import Ints

_MOST_NOISE = 0.6  # an untrained model's labels all look like decoys


class Suspects(NamedTuple):
    ids: Ints  # most suspect first
    scores: NDArray[Any]  # minus the mean margin
    noise: float  # the estimated share of wrong labels
    judged: int
    handled: int  # as many again are among the suspects, but denied or relabelled already
    notes: list[str]


def evidence(state: State) -> dict[str, NDArray[Any]]:
    """A copy of the records, for `rank` on any thread."""
    state.train.require_ids()
    if state.task.classes is None:
        raise Refused(
            "Labels can be judged only where each sample has one class, and the model a score for each class. "
            "`wlab samples --sort loss` shows the worst samples of any task."
        )
    if not state.train.in_order:
        raise Refused("Labels cannot be judged: the collate_fn reorders or mixes the samples of a batch.")
    handled = state.train.denied.copy()
    handled[list(state.train.relabels)] = True
    return state.train.state(evidence=True) | {"handled": handled}


def rank(records: dict[str, NDArray[Any]], top: int | None = None) -> Suspects:
    """As many as the estimate says, or else the `top` ones."""
    margins, decoys = records["early_margin"], records["early_decoy"]
    seen = np.flatnonzero(np.isfinite(margins) & np.isfinite(decoys) & (records["label"] >= 0))
    if not len(seen):
        raise Refused("No sample has been trained on yet. Let the run go on for a few epochs.")
    # Early margins are best, since a model learns wrong labels by heart in the end. But some runs start slowly.
    recent = np.nan_to_num(records["margin"][seen]), np.nan_to_num(records["decoy"][seen])
    margins, decoys = margins[seen], decoys[seen]
    if (margins > 0).mean() < min(0.5, (recent[0] > 0).mean() - 0.1):
        margins, decoys = recent
    noise = min(1.0, 2 * float((margins < np.median(decoys)).mean()))
    if noise > _MOST_NOISE and top is None:
        raise Refused(
            "The model cannot yet tell its labels from random ones. Train it further, or ask for a number with --top."
        )
    order = np.argsort(margins, kind="stable")[: None if top else round(noise * len(seen))]
    fresh = order[~records["handled"][seen[order]]][:top]
    notes = []
    if np.median(records["encounters"][seen]) < 3 or len(seen) < (~records["denied"]).sum():
        notes.append("The run is young, so this list is rough. It is at its best after 5 to 10 epochs.")
    elif (margins > 0).mean() < 0.5:
        notes.append("The model gets most samples wrong, so many of these may be merely hard.")
    return Suspects(seen[fresh], -margins[fresh], noise, len(seen), 0 if top else len(order) - len(fresh), notes)
