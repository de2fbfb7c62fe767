"""Watchpoint tests whose results stay on the device, so that one sync reads all those of a step."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor, nn

from wlab.engine.data.batches import Batch
from wlab.engine.inspection.watchpoints import Watchpoint
from wlab.engine.training.host_copies import to_host_soon


class QueuedTest(NamedTuple):
    point: Watchpoint
    name: str
    module: nn.Module | None  # None for a parameter or its gradient
    slot: int
    batch: Batch
    kept: Tensor | None  # the debugger's copy of an activation, or the activation itself
    version: int  # of `kept`

    @property
    def tensor(self) -> Tensor | None:
        """What was tested, if that is still to be had."""
        return self.kept if self.kept is not None and self.kept._version == self.version else None


class QueuedTests:
    def __init__(self) -> None:
        self._queued: list[tuple[QueuedTest, Tensor]] = []
        self._copies: list[tuple[list[int], Tensor]] | None = None  # positions in the queue, and their measures

    def add(self, test: QueuedTest, measure: Tensor) -> None:
        """The replicas of nn.DataParallel call this from their own threads."""
        self._queued.append((test, measure))

    def start_copying(self, device: torch.device) -> None:
        """The caller must sync this device before `take`."""
        groups = defaultdict(list)
        for position, (_, measure) in enumerate(self._queued):
            groups[measure.device, measure.dtype].append(position)
        self._copies = [
            (positions, to_host_soon(torch.stack([self._queued[i][1] for i in positions]), device))
            for positions in groups.values()
        ]

    def take(self) -> list[tuple[QueuedTest, str]]:
        """The tests whose conditions hold, in the order in which they were made, each with its finding."""
        if self._copies is None:
            self.start_copying(torch.device("cpu"))
        measures = {i: value for positions, copy in self._copies or () for i, value in zip(positions, copy.tolist())}
        queued, self._queued, self._copies = self._queued, [], None
        findings = ((test, test.point.finding(measures[i])) for i, (test, _) in enumerate(queued))
        return [(test, finding) for test, finding in findings if finding]
