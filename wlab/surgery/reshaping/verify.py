"""Verifies a reshape: the model must be coupled as before, and its outputs must match. Running is not enough."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from wlab.errors import Refused
from wlab.frames import headline, out_of_memory, user_line
from wlab.surgery.layers import Ints, Mask, index_on
from wlab.surgery.network import Network
from wlab.surgery.reshaping import output_probe
from wlab.surgery.reshaping.inner_tensors import InnerTensors, change_and_limit
from wlab.surgery.reshaping.plan import Plan
from wlab.surgery.rollback.transaction import Transaction
from wlab.surgery.tracing.graph import Coupling, Graph, Mark, Slot

_ADVICE = "Nothing was changed. The forward pass probably depends on a size or a position written into the code."


class _Pass(NamedTuple):
    """What one pass over the example batch gave."""

    outputs: list[Tensor]
    shapes: list[tuple[int, ...]]  # of all outputs, integer and empty ones included
    statistics: output_probe.Statistics | None = None
    inner: InnerTensors | None = None
    training: bool = False


class Check:
    """Create this before an edit. It records the outputs with the outgoing weights of removed neurons set to zero."""

    def __init__(self, network: Network, tx: Transaction, plan: Plan, renormalises: bool) -> None:
        self._network = network
        self._plan = plan
        self._probe = output_probe.Probe(network)
        self._renormalises = renormalises
        self._moved = np.zeros(len(network.graph.unit), dtype=bool)
        with Transaction(tx.folder) as zeroed:
            for move in plan.moves.values():
                slot = move.slot
                self._moved[slot.labels] = True
                is_read = slot.axis >= 0 and slot.start in network.graph.reads
                if is_read and len(gone := np.setdiff1d(np.arange(slot.size), move.index)):
                    zeroed.zero(slot.tensor, slot.axis, index_on(slot.tensor, gone))
            self._record()
            zeroed.rollback()

    def _record(self) -> None:
        graph, probe = self._network.graph, self._probe
        self._varies = graph.varies
        if self._renormalises or not self._varies:
            self._before = probe.outputs()
            # The trace does not see a selection that is made in Python or NumPy.
            is_as_traced = probe.shapes == graph.shapes[len(graph.shapes) - len(probe.shapes) :]
            self._varies |= not is_as_traced or not self._before or any(0 in shape for shape in probe.shapes)
        if not self._varies and not self._renormalises:
            self._expected = [_Pass(self._before, probe.shapes)]
            return
        self._expected = [self._recorded(training=False)]
        if (inner := self._expected[0].inner) and inner.has_idle_layers:
            self._expected.append(self._recorded(training=True))

    def _recorded(self, *, training: bool) -> _Pass:
        network = self._network
        statistics = output_probe.Statistics() if self._renormalises else None
        inner = InnerTensors(network.graph, network.layers, self._moved) if self._varies else None
        outputs = self._probe.outputs(statistics, inner.recording() if inner else None, training=training)
        return _Pass(outputs, self._probe.shapes, statistics, inner, training)

    def passed(self) -> tuple[Graph, float | None]:
        """Return the new graph and how far norms have moved the outputs. Raises Refused if the edit is not sound."""
        try:
            # The passes come first, since they are the quickest way to fail.
            drift = self._drift() if self._renormalises else None
            found = [self._repeated(expected) for expected in self._expected]
            after = self._network.retrace()
            self._check_trace(after)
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
        for expected, actual in zip(self._expected, found):
            _check_outputs(expected, actual, self._probe.rounding, removes=self._plan.removes)
        return after, drift

    def _repeated(self, expected: _Pass) -> _Pass:
        statistics = output_probe.Statistics(expected.statistics) if expected.statistics else None
        comparing = expected.inner.comparing(self._probe.rounding) if expected.inner else None
        return _Pass(self._probe.outputs(statistics, comparing, training=expected.training), self._probe.shapes)

    def _drift(self) -> float:
        if inner := self._expected[0].inner:  # its outputs may be other detections, which cannot be compared
            self._probe.outputs(None, inner.comparing(self._probe.rounding))
            return inner.largest_change
        outputs = self._probe.outputs()
        pairs = [(old, new) for old, new in zip(self._before, outputs) if old.shape == new.shape]
        return output_probe.distance([old for old, _ in pairs], [new for _, new in pairs])

    def _check_trace(self, after: Graph) -> None:
        before = self._network.graph
        ignored = np.zeros(len(before.unit), dtype=bool)
        if self._varies:
            # The two traces may have taken different paths after a selection, so only the edited units are compared.
            ignored = ~np.isin(before.unit, before.unit[self._moved])
            for layer in self._network.layers:
                if before.ran(layer) != after.ran(layer):
                    for slot in filter(None, (before.neuron_slot(layer), before.input_slot(layer))):
                        ignored |= np.isin(before.unit, before.units(slot))
        elif after.shapes != before.shapes and not self._renormalises:
            raise _shape_refusal()
        _check_couplings(before, self._plan, after, ignored)


def _shape_refusal() -> Refused:
    return Refused(f"The shape of the model's output would change. {_ADVICE}", code="reshape_check_failed")


def _check_couplings(before: Graph, plan: Plan, after: Graph, ignored: Mask) -> None:
    """Require that old and new units correspond one to one, and that each neuron keeps its marks and pins."""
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
    table = table[:, ~ignored[table[0]]]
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


def _check_outputs(expected: _Pass, actual: _Pass, rounding: float, *, removes: bool) -> None:
    """Require matching outputs. This catches what the tracer misses, like NumPy code or a scale derived from a size."""
    should = "beyond what the removed neurons contributed" if removes else "but should stay the same"
    if expected.inner and (difference := expected.inner.difference):
        raise Refused(f"Inside the model, {difference}, {should}. {_ADVICE}", code="reshape_check_failed")
    if expected.shapes != actual.shapes:
        raise _shape_refusal()
    if expected.training:  # a loss may rightly depend on the number of neurons
        return
    if expected.inner:  # a box's coordinates would hide an error in its score
        changes = [change_and_limit(old, new, rounding) for old, new in zip(expected.outputs, actual.outputs)]
    else:
        scale = max((float(old.nan_to_num(0, 0, 0).abs().max()) for old in expected.outputs), default=0.0)
        changes = [(output_probe.distance(expected.outputs, actual.outputs), rounding * scale + 1e-6)]
    for change, limit in changes:
        if change > limit:
            raise Refused(
                f"The model's outputs would change by up to {change:.3g}, {should}. {_ADVICE}",
                code="reshape_check_failed",
            )
