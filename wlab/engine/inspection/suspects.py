"""Likely wrong labels, from what the run has recorded anyway. `label_noise.py` has the method."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wlab.arrays import Columns
from wlab.engine.data.label_evidence import LabelEvidence
from wlab.engine.inspection import label_noise
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.surgery.layers import Ints

_MAX_NOISE = 0.6  # an untrained model's labels all look wrong
# If so many suspects are overturned, the list gets a warning from the first share on, and is refused from the second.
_FEWEST_OVERTURNED, _DOUBTFUL_SHARE, _SPOILT_SHARE = 5, 0.05, 0.25


class Suspects(NamedTuple):
    ids: Ints  # most suspect first
    scores: NDArray[Any]  # minus the mean margin
    probabilities: NDArray[Any]  # that the label is wrong
    likely: Ints
    confidences: NDArray[Any]  # that the likely label is the right one
    noise: float  # the estimated share of wrong labels
    judged: int
    handled: int  # how many more suspects there are that have been denied or relabelled already
    notes: list[str]  # reasons to doubt the list


def evidence(state: State, origin: str = "train") -> Columns:
    """A copy of the records, for `rank` on any thread."""
    samples = state.split(origin)
    samples.require_ids()
    if state.task.classes is None:
        raise Refused(
            "Labels can be judged only where each sample has one class, and the model a score for each class. "
            "`wlab samples --sort loss` shows the worst samples of any task.",
            code="no_class_labels",
        )
    if not samples.in_order:
        raise Refused(
            "Labels cannot be judged: the collate_fn reorders or mixes the samples of a batch.",
            code="samples_reordered",
        )
    if samples.why_no_results and not samples.evidence.means and not samples.evidence.judged.any():
        raise Refused(f"Labels cannot be judged: {samples.why_no_results}.", code="samples_mixed")
    return records_of(samples.copy_columns(), samples.evidence, samples.relabels)


def records_of(columns: Columns, gathered: LabelEvidence, relabels: Mapping[int, tuple[int, int]]) -> Columns:
    handled, original = columns["denied"].copy(), columns["label"].copy()
    handled[list(relabels)] = True
    original[list(relabels)] = [label for _, label in relabels.values()]
    return columns | gathered.copy_columns() | {"handled": handled, "original": original}


def rank(records: Columns, top: int | None = None, origin: str = "train") -> Suspects:
    """The most suspect samples: `top` of them, or by default those whose label is more likely wrong than right."""
    judged = records["judged"]
    has_means = records["probabilities"].any(1) if "probabilities" in records else np.zeros(len(judged), dtype=bool)
    uses_means = 2 * has_means.sum() > np.count_nonzero(judged)  # a run of an earlier release may have few
    seen = np.flatnonzero((has_means if uses_means else judged > 0) & (records["original"] >= 0))
    if not len(seen):
        what = "been trained on yet. Let the run go on for a few epochs"
        what = what if origin == "train" else "been evaluated yet. Run `wlab eval`"
        raise Refused(f"No sample has {what}.", code="not_enough_data")
    is_trained = judged[seen] > 0
    mean_margins, decoys = (records[name][seen] / judged[seen].clip(1) for name in ("margin_sum", "decoy_sum"))
    margins = np.nan_to_num(np.where(is_trained, mean_margins, records["margin"][seen]))
    like_decoys = label_noise.share_like_decoys(margins[is_trained], decoys[is_trained]) if is_trained.any() else 0
    if uses_means:
        found = label_noise.estimate(_probabilities(records, seen), margins, like_decoys)
    else:
        found = label_noise.from_margins(margins, like_decoys, records["rival"][seen])
    blow_up = _blow_up(records, seen[found.log_odds > 0], may_refuse=top is None)
    if max(found.noise, like_decoys) > _MAX_NOISE and top is None:
        raise Refused(
            "The model cannot yet tell its labels from random ones. Train it further, or ask for a number with --top.",
            code="not_enough_data",
        )
    order = np.argsort(-found.log_odds, kind="stable")[: None if top else np.count_nonzero(found.log_odds > 0)]
    fresh = order[~records["handled"][seen[order]]][:top]
    probabilities = label_noise.probability(found.log_odds[fresh])
    return Suspects(
        ids=seen[fresh],
        scores=-margins[fresh],
        probabilities=probabilities,
        likely=found.likely[fresh],
        confidences=probabilities * found.confidence[fresh],
        noise=found.noise,
        judged=len(seen),
        handled=0 if top else len(order) - len(fresh),
        notes=blow_up or _doubts(records, seen, margins, is_trained=bool(is_trained.any())),
    )


def _probabilities(records: Columns, seen: Ints) -> label_noise.Probabilities:
    classes = np.column_stack([records["original"][seen], records["others"][seen]]).astype(np.int64)
    values, early = (records[name][seen].astype(np.float32) for name in ("probabilities", "early_probability"))
    return label_noise.Probabilities(classes, values, records["early_class"][seen], early)


def _blow_up(records: Columns, suspects: Ints, *, may_refuse: bool) -> list[str]:
    """A few steps with wild scores outweigh all others in a sample's mean margin."""
    overturned = np.count_nonzero(records["overturned"][suspects]) if "overturned" in records else 0
    if overturned < max(_FEWEST_OVERTURNED, _DOUBTFUL_SHARE * len(suspects)):
        return []
    message = (
        f"The model has swung between accepting and flatly rejecting {overturned:,} of the {len(suspects):,} labels "
        "that look wrong, as it does when the loss blows up. So these may well be right. Go back to before the rise "
        "with `wlab restore`, or start again, and train with a lower learning rate."
    )
    if may_refuse and overturned >= _SPOILT_SHARE * len(suspects):
        raise Refused(f"{message} --top N lists samples all the same.", code="not_enough_data")
    return [message]


def _doubts(records: Columns, seen: Ints, margins: NDArray[Any], *, is_trained: bool) -> list[str]:
    if is_trained and (np.median(records["encounters"][seen]) < 3 or len(seen) < (~records["handled"]).sum()):
        return ["It is early in training, so this list is rough. It is most accurate after 5 to 10 epochs."]
    if (margins > 0).mean() < 0.5:
        return ["The model gets most samples wrong, so many of these may be merely hard."]
    return []
