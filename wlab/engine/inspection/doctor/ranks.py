"""`ranks_diverged`, and ranks that train on the same data. Every rank sends checksums with its report of a step."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from wlab.engine.inspection.doctor.changed_inputs import is_plain
from wlab.engine.inspection.doctor.findings import Findings, mistake
from wlab.engine.inspection.doctor.source import Source
from wlab.engine.training.state import State
from wlab.engine.training.step_hooks import StepHooks
from wlab.surgery.tracing.tracer import tensors_in
from wlab.text import listed

_FIRST_STEPS, _PERIOD = 32, 127  # each of the first steps is compared, and then one in a period
_DIVERGED = 8  # comparisons in a row. Local SGD lets the ranks drift, and averages them every few steps
_VALUES = 4096


class Checksums(NamedTuple):
    weights: dict[str, float]
    inputs: list[float]


def checksums(tensors: list[Tensor]) -> list[float]:
    """Of some values of each, and of their order."""
    sums = []
    for tensor in tensors:
        flat = tensor.detach().flatten()
        values = flat[:: max(1, len(flat) // _VALUES) | 1].real.float().nan_to_num(1, 2, 3)
        sums.append((values * torch.arange(1, len(values) + 1, device=values.device).sin()).sum())
    return torch.stack([total.to(sums[0].device) for total in sums]).tolist() if sums else []


def input_checksums(data: Any) -> list[float]:
    return checksums([tensor for tensor in tensors_in(data) if is_plain(tensor) and tensor.numel() > 1])


class RankChecksums:
    """On every rank. Under `wlab serve` the ranks cannot differ, since wlab distributes the training itself."""

    def __init__(self, state: State, hooks: StepHooks) -> None:
        self._state, self._hooks = state, hooks
        self._first: int | None = None

    def take(self) -> Checksums | None:
        state, batch = self._state, self._hooks.batch
        self._first = state.step if self._first is None else self._first
        if not (state.task.observed and batch) or (
            abs(state.step - self._first) >= _FIRST_STEPS and state.step % _PERIOD
        ):
            return None
        is_whole = state.has("network") and not state.sharded
        named = {n: p for n, p in state.task.model.named_parameters() if is_plain(p.data)} if is_whole else {}
        return Checksums(dict(zip(named, checksums(list(named.values())))), input_checksums(batch.data))


class RankCheck:
    def __init__(self, state: State, findings: Findings, source: Source) -> None:
        self._state, self._findings, self._source = state, findings, source
        self._diverged = 0  # comparisons in a row
        self._shared: list[list[float]] = []  # the inputs of the steps in a row in which two ranks had the same

    def compare(self, ranks: list[Checksums | None]) -> None:
        own, *others = ranks
        if own is None or None in others:
            return
        theirs = [other for other in others if other]
        different = [name for name, value in own.weights.items() if any(o.weights.get(name) != value for o in theirs)]
        self._diverged = self._diverged + 1 if different else 0
        is_shared = own.inputs and not different and any(other.inputs == own.inputs for other in theirs)
        self._shared = [*self._shared[-3:], own.inputs] if is_shared else []
        if not different:
            self._findings.retract("ranks_diverged")
        elif self._diverged >= _DIVERGED:
            self._report_weights(different, len(own.weights))
        # A sharded model has no checksums of its weights, and its ranks may share a batch on purpose.
        if len(set(map(tuple, self._shared))) == 4 and own.weights:
            evidence = "Two ranks have trained on the very same batches for 4 steps, so one of them adds nothing."
            advice = "Give the DataLoader a DistributedSampler, or seed each rank's data by its rank."
            loader = self._source.only_line(r"DataLoader\(")
            self._findings.report(mistake("data_repeats", evidence, advice, loader), "ranks")

    def _report_weights(self, different: list[str], total: int) -> None:
        names = listed([f"`{name}`" for name in different], 3)
        evidence = (
            f"{len(different):,} of the model's {total:,} tensors differ between the ranks, and stay so: {names}. "
            "So each rank trains a model of its own."
        )
        advice = (
            "Start every rank from the same weights, and make the same updates on each. Call the model through "
            "DistributedDataParallel and not its `.module`, and make a step's last backward pass outside `no_sync`."
        )
        place = self._source.only_line(r"\.module\(|\.module\.forward\(|no_sync\(")
        self._findings.report(mistake("ranks_diverged", evidence, advice, place))
