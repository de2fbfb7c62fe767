"""Verifies a reshape: the model must be coupled as before, and its outputs must match. Running is not enough."""

import numpy as np
from torch import Tensor

from wlab.errors import Refused
from wlab.frames import headline, out_of_memory, user_line
from wlab.surgery.layers import Ints, index_on
from wlab.surgery.network import Network
from wlab.surgery.reshaping import output_probe
from wlab.surgery.reshaping.plan import Plan
from wlab.surgery.rollback.transaction import Transaction
from wlab.surgery.tracing.graph import Coupling, Graph, Mark, Slot

_ADVICE = "Nothing was changed. The forward pass probably depends on a size or a position written into the code."


class Check:
    """Create this before an edit. It records the outputs with the outgoing weights of removed neurons set to zero."""

    def __init__(self, network: Network, tx: Transaction, plan: Plan, renormalises: bool) -> None:
        self._network = network
        self._plan = plan
        self._probe = output_probe.Probe(network)
        self._statistics = output_probe.Statistics() if renormalises else None
        with Transaction(tx.folder) as zeroed:
            for move in plan.moves.values():
                slot = move.slot
                is_read = slot.axis >= 0 and slot.start in network.graph.reads
                if is_read and len(gone := np.setdiff1d(np.arange(slot.size), move.index)):
                    zeroed.writable(slot.tensor).index_fill_(slot.axis, index_on(slot.tensor, gone), 0)
            self._before = self._probe.outputs()
            self._with_statistics = self._probe.outputs(self._statistics) if renormalises else []
            zeroed.rollback()

    def passed(self) -> tuple[Graph, float | None]:
        """Return the new graph and how far norms have moved the outputs. Raises Refused if the edit is not sound."""
        try:
            outputs = self._probe.outputs()  # first, since it is the quickest way to fail
            after = self._network.retrace()
            _check_couplings(self._network.graph, self._plan, after)
            replayed = self._probe.outputs(output_probe.Statistics(self._statistics)) if self._with_statistics else []
        except Refused:
            raise
        except Exception as error:  # the user's forward pass
            if out_of_memory(error):
                raise
            raise Refused(
                f"The model does not run with the new shape, so nothing was changed. It fails{user_line(error)} with "
                f"{headline(error).rstrip('.')}. A size is probably shared with another layer, or written into the "
                "code. Derive it from the tensor instead, as `x.flatten(1)` does.",
                code="reshape_check_failed",
            ) from error
        expected = self._with_statistics or self._before
        _check_outputs(expected, replayed or outputs, self._probe.rounding, removes=self._plan.removes)
        return after, output_probe.distance(self._before, outputs) if self._with_statistics else None


def _check_couplings(before: Graph, plan: Plan, after: Graph) -> None:
    """Require that old and new units correspond one to one, and that each neuron keeps its marks and pins."""
    if after.shapes != before.shapes:
        raise Refused(f"The shape of the model's output would change. {_ADVICE}", code="reshape_check_failed")
    # A single remaining head has no axis of its own, so its trace may differ. The check of the outputs covers it.
    survivors = plan.survivors(before)
    left = [block[survivors[block[:, 0]] > 0, 0] for block in before.heads if survivors[block[:, 0]].sum() == 1]
    rows = []
    lone = [before.unit[labels[0]] for labels in left if plan.removes]
    for slot in before.slots:
        move = plan.of(slot)
        new = after.slot(slot.tensor, slot.axis)
        labels = slot.labels[move.index] if move else slot.labels
        if move and len(labels) == 1:  # a width of 1 cannot be told from broadcasting, so its trace may differ
            lone.append(before.unit[labels[0]])
        if new:
            rows.append(np.stack([labels, move.copy if move else np.zeros_like(labels), new.labels]))
    table = np.concatenate(rows, axis=1)  # a column for each index: its old label, its copy number, its new label
    exempt = after.unit[table[2, np.isin(before.unit[table[0]], lone)]] if left and plan.removes else []
    old, copy, now = table[:, ~np.isin(before.unit[table[0]], lone) & ~np.isin(after.unit[table[2]], exempt)]
    if (misplaced := np.flatnonzero(before.mark_digests[old] != after.mark_digests[now])).size:
        label = int(old[misplaced[0]])
        raise Refused(
            _misplaced_message(before.slot_of(label), _marks(before, label), _marks(after, int(now[misplaced[0]]))),
            code="reshape_check_failed",
        )
    for coupling in (Coupling.SAME, Coupling.TOGETHER):
        expected = copy * len(before.unit) + before.classes[coupling][old]
        found = after.classes[coupling][now]
        if len({len(np.unique(keys)) for keys in (expected, found, _paired(expected, found))}) > 1:
            why = before.why_grouped(old[survivors[old] != 1])
            through = f", through {why}" if why else ""
            raise Refused(
                f"Other neurons would end up connected differently{through}. {_ADVICE}",
                code="reshape_check_failed",
            )
    changed = before.pinned(old, Coupling.TOGETHER) != after.pinned(now, Coupling.TOGETHER)
    if changed.any():
        reason = after.pin_reason(now[changed], Coupling.TOGETHER) or before.pin_reason(old[changed], Coupling.TOGETHER)
        raise Refused(
            f"The forward pass would treat these neurons differently: {reason}. {_ADVICE}", code="reshape_check_failed"
        )


def _paired(a: Ints, b: Ints) -> Ints:
    """One number for each pair (a[i], b[i]), equal only where the pairs are equal."""
    return np.asarray(np.unique(a, return_inverse=True)[1] * (b.max(initial=0) + 1) + b)


def _marks(graph: Graph, label: int) -> dict[int, Mark]:
    return {int(code): mark for mark in graph.marks for code in np.unique(mark.codes()[mark.labels == label])}


def _misplaced_message(slot: Slot, old: dict[int, Mark], new: dict[int, Mark]) -> str:
    reason = next((mark.reason for code, mark in (old | new).items() if (code in old) != (code in new)), "a slice")
    return (
        f"Neurons of {slot.name} would end up in another part of {reason}, which divides them by position. "
        "Nothing was changed."
    )


def _check_outputs(before: list[Tensor], after: list[Tensor], rounding: float, *, removes: bool) -> None:
    """Require matching outputs. This catches what the tracer misses, like NumPy code or a scale derived from a size."""
    drift = output_probe.distance(before, after)
    scale = max((float(a.nan_to_num(0, 0, 0).abs().max()) for a in before), default=0.0)
    if drift > rounding * scale + 1e-6:
        should = "beyond what the removed neurons contributed" if removes else "but should stay the same"
        raise Refused(
            f"The model's outputs would change by up to {drift:.3g}, {should}. {_ADVICE}", code="reshape_check_failed"
        )
