"""Several processes, one run. Rank 0 has the run; the others hold a copy of its state, and take the steps it orders.

Whatever changes the state between two steps goes to the others as the resolved edit, or as the whole state. Ahead of
each update they report to rank 0, so that a fault on one rank stops them all.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from wlab.engine.distributed.control_group import ControlGroup, RankLost
from wlab.engine.edits.changes import Change
from wlab.engine.training.nan_guard import Fault, Faulted
from wlab.engine.training.neuron_stats import Counts
from wlab.engine.training.state import State
from wlab.engine.training.step_metrics import StepResult
from wlab.engine.training.task import Forward, Task
from wlab.storage import codec
from wlab.surgery.combined_optimizer import trained_by
from wlab.surgery.transaction import Transaction

_NONE, _DENSE, _SPARSE = range(3)  # a parameter's gradient


class Update(NamedTuple):
    """An order: what has changed between two steps."""

    changes: list[Change]
    whole: tuple[Any, bytes] | None
    resized: bool  # a parameter was given new storage, if only by an edit that was taken back


class Step(NamedTuple):
    """An order. None in its place ends the run."""

    measuring: bool


class Report(NamedTuple):
    result: StepResult | None  # with arrays for tensors; None from a rank that had no sample
    counts: Counts
    gradients: bytes


class Agreement(NamedTuple):
    size: int  # of the whole batch
    gradients: bytes


class RankSync:
    """One rank's part in a step."""

    def __init__(self, control_group: ControlGroup, state: State) -> None:
        self.control_group, self._state = control_group, state
        self.after_resize: Callable[[], object] = lambda: None
        self._agreement = Agreement(0, b"")
        self._reported = True  # for the step at hand

    def agree(self, result: StepResult | None, counts: Counts) -> tuple[StepResult | None, Counts]:
        """What to put on record for this step. It raises Faulted if a rank cannot go on."""
        raise NotImplementedError

    def cancel(self, fault: Fault) -> Fault:
        """This rank has taken the step back. Returns the fault that tells most."""
        raise NotImplementedError

    def _report(self, result: StepResult | None, counts: Counts) -> Report:
        gradients = (p.grad for p in trained_by(self._state.optimizer))
        kinds = bytes(_NONE if g is None else _SPARSE if g.is_sparse else _DENSE for g in gradients)
        return Report(result and _portable(self._state.task, result), counts, kinds)

    @torch.no_grad()
    def average(self, size: int) -> None:
        """Gradients become their mean over the whole batch, of which this rank has `size` samples; buffers rank 0's."""
        state, kinds = self._state, self._agreement.gradients
        share = 1.0 if state.task.sums else size / self._agreement.size
        by_type: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        with self.control_group.reaching():
            for parameter, kind in zip(trained_by(state.network.optimizer), kinds):
                if kind and parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                if kind == _DENSE:
                    by_type[parameter.dtype][0].append(parameter.grad)  # type: ignore[arg-type]
                elif kind and (gradient := parameter.grad) is not None:
                    parameter.grad = (gradient if gradient.is_sparse else gradient.to_sparse(1)).coalesce() * share
                    dist.all_reduce(parameter.grad)
            for buffer in state.network.model.buffers():
                if buffer.is_floating_point() and buffer.layout == torch.strided and 0 not in buffer.stride():
                    by_type[buffer.dtype][1].append(buffer)
            for gradients, buffers in by_type.values():
                tensors = gradients + buffers
                flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
                end = sum(gradient.numel() for gradient in gradients)
                flat[:end].mul_(share)
                if self.control_group.rank:
                    flat[end:].zero_()
                dist.all_reduce(flat)
                pieces = flat.split([tensor.numel() for tensor in tensors])
                torch._foreach_copy_(tensors, [piece.view(t.shape) for piece, t in zip(pieces, tensors)])


class MainRankSync(RankSync):
    def __init__(self, control_group: ControlGroup, state: State) -> None:
        super().__init__(control_group, state)
        # The edits that the other ranks lack. None stands for a change that only the whole state can convey.
        self._unsent: list[Any] = [None]
        state.change_listeners.append(lambda change: self._unsent.append(change))
        self._resizes = Transaction.resizes
        self.lost: RankLost | None = None

    def update(self) -> None:
        """Call between two steps."""
        unsent, resized = self._unsent, self._resizes != Transaction.resizes
        if not unsent and not resized:
            return
        self._unsent, self._resizes = [], Transaction.resizes
        if None in unsent:
            tree, tensors = codec.encode(self._state.state_dict())
            self._order(Update([], (tree, safetensors.torch.save(tensors)), resized))
        else:
            self._order(Update(unsent, None, resized))
        try:
            for rank in range(1, self.control_group.size * (not self.lost)):
                self.control_group.receive(rank)  # so that an edit's reply speaks for all the ranks
        except RankLost as error:
            self.lost = error
        if resized:
            self.after_resize()

    def order_step(self) -> None:
        state = self._state
        self._order(Step(measuring=state.has("neurons") and state.neurons.wants(state.step)))
        self._reported = bool(self.lost)

    def dismiss(self) -> None:
        self._order(None)

    def _order(self, order: object) -> None:
        try:
            self.control_group.send(order) if not self.lost else None
        except RankLost as error:
            self.lost = error

    def _collect(self) -> list[Any]:
        self._reported = True
        return [self.control_group.receive(rank) for rank in range(1, self.control_group.size)]

    def agree(self, result: StepResult | None, counts: Counts) -> tuple[StepResult | None, Counts]:
        reports = [self._report(result, counts), *self._collect()]
        if faults := [report for report in reports if isinstance(report, Fault)]:
            self.control_group.send(None)
            raise Faulted(_most_telling(faults))
        joined = _joined([report.result for report in reports if report.result], self._state.age)
        self._agreement = Agreement(joined.size, bytes(map(max, zip(*(report.gradients for report in reports)))))
        self.control_group.send(self._agreement)
        for report in reports[1:]:
            counts = counts | {layer: counts.get(layer, 0) + count for layer, count in report.counts.items()}
        return joined, counts

    def cancel(self, fault: Fault) -> Fault:
        if self._reported or self.lost:
            return fault
        try:
            faults = [report for report in self._collect() if isinstance(report, Fault)]
            self.control_group.send(None)
        except RankLost as error:
            self.lost, faults = error, []
        return _most_telling([fault, *faults])


class WorkerRankSync(RankSync):
    """A rank other than 0."""

    def expect_step(self) -> None:
        self._reported = False

    def agree(self, result: StepResult | None, counts: Counts) -> tuple[StepResult | None, Counts]:
        if (agreement := self._exchange(self._report(result, counts))) is None:
            raise Faulted(Fault(self._state.step + 1, "Another rank has a fault."))
        self._agreement = agreement
        return None, {}

    def cancel(self, fault: Fault) -> Fault:
        if not self._reported:
            self._exchange(replace(fault, message=f"On rank {self.control_group.rank}: {fault.message}"))
        return fault

    def _exchange(self, report: Report | Fault) -> Agreement | None:
        self._reported = True
        self.control_group.send(report, 0)
        agreement: Agreement | None = self.control_group.receive(0)
        return agreement


def _most_telling(faults: list[Fault]) -> Fault:
    best = max(faults, key=lambda fault: (bool(fault.samples), bool(fault.module)))
    return replace(best, samples=sorted({sample for fault in faults for sample in fault.samples}))


def _portable(task: Task, step: StepResult) -> StepResult:
    """Only what the sample records need: scores are left out unless they are of classes."""
    losses = step.losses
    if task.classes is None and task.has_sample_losses:
        losses = task.sample_losses(Forward(torch.empty(()), step.scores, step.target, losses))
    kept = (step.scores if task.classes else None, None if task.labels(step.target) is None else step.target, losses)
    arrays = [t if t is None else (t.float() if t.dtype == torch.bfloat16 else t).cpu().numpy() for t in kept]
    return step._replace(**dict(zip(("scores", "target", "losses"), arrays)))  # type: ignore[arg-type]


def _joined(steps: list[StepResult], age: int) -> StepResult:
    size = sum(step.size for step in steps)
    metrics = {name: sum(s.metrics.get(name, v) * s.size for s in steps) / size for name, v in steps[0].metrics.items()}

    def column(name: str) -> Any:
        parts = [getattr(step, name) for step in steps]
        alike = all(part is not None and part.shape[1:] == parts[0].shape[1:] for part in parts)
        return np.concatenate(parts) if alike else None

    tensors = (None if (a := column(name)) is None else torch.from_numpy(a) for name in ("scores", "target", "losses"))
    return StepResult(steps[0].step, age + size, column("ids"), size, metrics, *tensors)
