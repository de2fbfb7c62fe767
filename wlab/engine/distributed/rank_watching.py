"""Watchpoints on several ranks. Each rank tests its own tensors, and rank 0 hears of the hits before the update.

No rank may stop earlier than that, since the others would wait for it in a collective, which times out.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from wlab.engine.data.batches import Batch
from wlab.engine.distributed.control_group import ControlGroup, RankLost
from wlab.engine.distributed.orders import MainOrders
from wlab.engine.inspection.step_watcher import StepWatcher
from wlab.engine.inspection.tensor_capture import CapturedTensor
from wlab.engine.inspection.watchpoints import Finding, Watchpoint
from wlab.engine.training.state import State
from wlab.errors import Refused


class ShardMeasure(NamedTuple):
    """What one rank's shard of a parameter or a gradient says about a condition on the whole tensor."""

    point: Watchpoint
    name: str
    value: float
    size: int


class RankFindings(NamedTuple):
    """To rank 0, ahead of the report of each step that has watchpoints."""

    findings: list[Finding]
    shards: list[ShardMeasure] | None  # None if the step did not get through its backward pass

    @classmethod
    def of(cls, watcher: StepWatcher, early: list[Finding], *, after_error: bool = False) -> "RankFindings":
        """`early` is what the watcher has found before the backward pass."""
        if (step := watcher.step) is None:
            return cls([], None)
        findings = early + watcher.take_queued(after_error=after_error) + step.in_gradients
        if after_error:
            return cls(findings, None)
        measures = step.of_shards.take_measures()
        return cls(findings, [ShardMeasure(test.point, test.name, value, test.size) for test, value in measures])


class TensorRequest(NamedTuple):
    """From rank 0 to a waiting rank. None in its place lets that rank go on."""

    name: str
    kind: str
    slot: int
    previous: bool


class MainWatching:
    """Rank 0's end."""

    def __init__(self, control_group: ControlGroup) -> None:
        self._control_group = control_group
        self.watchpoints: list[Watchpoint] = []  # those that all ranks test in the current step
        self.orders: MainOrders | None = None  # of a sharded model, whose ranks all wait, since reads need them
        self._due = False
        self._waiting: list[int] = []

    def expect(self, watchpoints: list[Watchpoint]) -> None:
        self.watchpoints, self._due, self._waiting = watchpoints, bool(watchpoints), []

    def collect(self, own: RankFindings) -> list[Finding]:
        """The step's findings, one for each watchpoint that has hit on any rank. A second call gives none."""
        if not self._due:
            return []
        self._due, reports = False, [own]
        for rank in range(1, self._control_group.size):
            if not isinstance(report := self._control_group.receive(rank), RankFindings):
                raise RankLost(f"Rank {rank} has left the loop in the middle of a step.")
            reports.append(report)
            if report.findings or self.orders:
                self._waiting.append(rank)
        if self.orders:
            self.orders.listening = True
        return _first_of_each(reports) + _of_whole_tensors(reports)

    def tensor(self, rank: int, request: TensorRequest) -> CapturedTensor | None:
        """None if that rank is not waiting."""
        if rank not in self._waiting:
            return None
        self._control_group.send(request, rank)
        answer: CapturedTensor | tuple[str, str] = self._control_group.receive(rank)
        if isinstance(answer, CapturedTensor):
            return answer
        message, code = answer
        raise Refused(f"On rank {rank}: {message}", code=code)

    def release(self) -> None:
        """Let every rank go on to its report."""
        self.collect(RankFindings([], None))
        waiting, self._waiting = self._waiting, []
        if waiting and self.orders:
            self.orders.listening = False
        for rank in waiting:
            self._control_group.send(None, rank)


class WorkerWatching:
    """A rank other than 0. A training loop calls it as it calls the debugger."""

    def __init__(self, control_group: ControlGroup, state: State) -> None:
        self._control_group, self._is_sharded = control_group, bool(state.sharded)
        self.receive: Callable[[], Any] = partial(control_group.receive, 0)
        self._watchpoints: list[Watchpoint] = []
        self.watcher = StepWatcher(state, lambda: self._watchpoints, self._note)
        self._early: list[Finding] = []
        self._branch = 0
        self._due = self._has_records = False

    def expect(self, watchpoints: list[Watchpoint], branch: int) -> None:
        self._watchpoints, self._branch, self._due = watchpoints, branch, bool(watchpoints)

    @property
    def may_suspend(self) -> bool:
        return self._due

    def passes_over_step(self) -> bool:
        if self._has_records and not self._due:
            self.abandon()
            self.watcher.forget()
            self._has_records = False
        return not self._due

    def begin(self, batch: Batch, *, may_queue_tests: bool = True) -> None:
        if not self.passes_over_step():
            self._early, self._has_records = [], True
            self.watcher.begin(batch, self._branch, may_suspend=True, queues_tests=may_queue_tests)

    def _note(self, module: nn.Module | None, findings: list[Finding]) -> None:
        self._early += findings
        if findings and module is not None:
            self.watcher.hold_activations()

    def report(self, *, after_error: bool = False) -> None:
        """Send rank 0 the findings. If it may need this rank's tensors, answer it until the step may go on."""
        if not self._due:
            return
        own = RankFindings.of(self.watcher, self._early, after_error=after_error)
        self._due = False
        self._control_group.send(own, 0)
        while (own.findings or self._is_sharded) and (request := self.receive()):
            self._control_group.send(self._find(request), 0)
        if not after_error:
            self.watcher.finish()

    def _find(self, request: TensorRequest) -> CapturedTensor | tuple[str, str]:
        name, kind, slot, previous = request
        try:
            return self.watcher.capture.find(
                name, kind, slot, self._branch, previous=previous, in_step=True, recompute="never"
            )
        except Refused as error:
            return str(error), error.code
        except (MemoryError, RuntimeError) as error:  # a look at a tensor must not end the rank
            return f"copying the tensor raised {error}", "request_failed"

    def abandon(self) -> None:
        self.watcher.abandon()


def _first_of_each(reports: list[RankFindings]) -> list[Finding]:
    """For each watchpoint, the finding that came earliest in the step, with the samples of all ranks."""
    by_point = defaultdict(list)
    for rank, report in enumerate(reports):
        for finding in report.findings:
            by_point[finding.point.id].append(finding._replace(rank=rank))
    firsts = []
    for findings in by_point.values():
        first = min(findings, key=lambda finding: finding.position)
        samples = sorted({sample for finding in findings for sample in finding.samples})
        others = tuple(finding.rank for finding in findings if finding is not first and finding.rank is not None)
        firsts.append(first._replace(samples=samples, other_ranks=others))
    return sorted(firsts, key=lambda finding: finding.position)


def _of_whole_tensors(reports: list[RankFindings]) -> list[Finding]:
    """A condition such as `zero` or `mean > X` holds for a sharded tensor only by the measures of all its shards."""
    if any(report.shards is None for report in reports):
        return []
    by_tensor = defaultdict(list)
    for report in reports:
        for shard in report.shards or ():
            by_tensor[shard.point, shard.name].append(shard)
    findings: dict[Watchpoint, Finding] = {}
    for (point, name), shards in by_tensor.items():
        measure = point.join([shard.value for shard in shards], [shard.size for shard in shards])
        if point not in findings and (words := point.finding(measure)):
            findings[point] = Finding(point, name, 0, words, [], 0)
    return list(findings.values())
