"""The checks that an edit must pass. A forward pass that merely runs proves nothing."""

import numpy as np
from torch import Tensor

from wlab.errors import Refused
from wlab.surgery import probe
from wlab.surgery.graph import Bond, Graph, Mark, Slot
from wlab.surgery.layers import Ints
from wlab.surgery.network import Network
from wlab.surgery.plan import Plan

_ADVICE = "Nothing was changed. The forward pass probably depends on a size or a position written into the code."


def couplings(before: Graph, plan: Plan, after: Graph) -> None:
    """Each unit must map to one unit, no two to the same, and each neuron must take the way that it took."""
    if after.shapes != before.shapes:
        raise Refused(f"The shape of the model's output would change. {_ADVICE}")
    rows, lone = [], []
    for slot in before.slots:
        move, new = plan.of(slot), after.slot(slot.tensor, slot.axis)
        labels = slot.labels[move.index] if move else slot.labels
        if move and len(labels) == 1:  # a width of 1 cannot be told from broadcasting, so its trace may differ
            lone.append(before.unit[labels[0]])
        if new:
            rows.append(np.stack([labels, move.copy if move else np.zeros_like(labels), new.labels]))
    table = np.concatenate(rows, axis=1)
    old, copy, now = table[:, ~np.isin(before.unit[table[0]], lone)]
    if (strayed := np.flatnonzero(before.route[old] != after.route[now])).size:
        label = int(old[strayed[0]])
        raise Refused(_strayed(before.slot_of(label), _marks(before, label), _marks(after, int(now[strayed[0]]))))
    for bond in (Bond.SAME, Bond.TOGETHER):
        expected, found = copy * len(before.unit) + before.classes[bond][old], after.classes[bond][now]
        if len({len(np.unique(keys)) for keys in (expected, found, _paired(expected, found))}) > 1:
            raise Refused(f"Other neurons would end up connected differently. {_ADVICE}")
    changed = before.pinned(old, Bond.TOGETHER) != after.pinned(now, Bond.TOGETHER)
    if changed.any():
        reason = after.pin_reason(now[changed], Bond.TOGETHER) or before.pin_reason(old[changed], Bond.TOGETHER)
        raise Refused(f"The forward pass would treat these neurons differently: {reason}. {_ADVICE}")


def _paired(a: Ints, b: Ints) -> Ints:
    return np.asarray(np.unique(a, return_inverse=True)[1] * (b.max(initial=0) + 1) + b)


def _marks(graph: Graph, label: int) -> dict[int, Mark]:
    return {int(code): mark for mark in graph.marks for code in np.unique(mark.codes()[mark.labels == label])}


def _strayed(slot: Slot, old: dict[int, Mark], new: dict[int, Mark]) -> str:
    reason = next((mark.reason for code, mark in (old | new).items() if (code in old) != (code in new)), "a slice")
    return (
        f"Neurons of {slot.name} would end up in another part of {reason}, which divides them by position. "
        "Nothing was changed."
    )


def outputs(network: Network, before: list[Tensor], after: list[Tensor], *, removes: bool) -> None:
    """Catches what the tracer cannot see, such as a detour through NumPy or a scale that follows a size."""
    drift = probe.distance(before, after)
    scale = max((float(a.nan_to_num(0, 0, 0).abs().max()) for a in before), default=0.0)
    if drift > probe.rounding(network) * scale + 1e-6:
        should = "beyond what the removed neurons gave" if removes else "and should stay the same"
        raise Refused(f"The model's outputs would change by up to {drift:.3g}, {should}. {_ADVICE}")
