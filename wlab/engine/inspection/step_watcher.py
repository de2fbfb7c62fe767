"""Tests the weights, activations and gradients of a step against the watchpoints, and captures them."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from wlab.engine.data.batches import Batch
from wlab.engine.inspection import nan_tracing
from wlab.engine.inspection.module_graph import INPUT, Modules, parameters_of, statistics_of
from wlab.engine.inspection.queued_tests import QueuedTest, QueuedTests
from wlab.engine.inspection.tensor_capture import CapturedStep, TensorCapture, outputs_in
from wlab.engine.inspection.watchpoints import Finding, Values, Watchpoint
from wlab.engine.training.state import State
from wlab.surgery.isolation import preserve_state
from wlab.surgery.sharding.shards import local

# Called at the step's start, with None, and after each module. It is given what was found there.
Reached = Callable[[nn.Module | None, list[Finding]], None]


@dataclass
class WatchedStep:
    batch: Batch
    record: CapturedStep
    queues_tests: bool  # of tensors on an accelerator, in place of a sync for each
    testing: bool  # False while the step repeats a part that was tested before
    queued: QueuedTests = field(default_factory=QueuedTests)
    of_shards: QueuedTests = field(default_factory=QueuedTests)  # for conditions that need the other ranks' shards too
    in_gradients: list[Finding] = field(default_factory=list)
    has_gradients: bool = False  # they were tested after the backward pass, ahead of any clipping
    fired: set[int] = field(default_factory=set)  # a watchpoint hits once in a step, at its first module
    holding: bool = False
    held: tuple[int, dict[str, list[Tensor]]] | None = None  # the number of a forward pass, and its activations
    tests: int = 0  # how many tensors it has tested
    # The last output that was tested, and against what. Enclosing modules often return that same tensor.
    tested_output: object = None
    tested_points: list[Watchpoint] | None = None


class StepWatcher:
    def __init__(self, state: State, watchpoints: Callable[[], list[Watchpoint]], reached: Reached) -> None:
        self._state, self._watchpoints, self._reached = state, watchpoints, reached
        self._hooks = ExitStack()
        self.step: WatchedStep | None = None
        self._parameters: dict[str, Tensor] = {}  # of that step
        self.muted = False  # the model is being run for a command, in the middle of the step

    @cached_property
    def modules(self) -> Modules:
        return Modules(self._state.network)

    @cached_property
    def capture(self) -> TensorCapture:
        return TensorCapture(self._state, self.modules)

    @cached_property
    def _originals(self) -> dict[int, nn.Module]:
        """A replica of nn.DataParallel shares its dict of hooks with the module that it was made from."""
        return {id(module._forward_hooks): module for module in self.modules.names}

    def begin(self, batch: Batch, branch: int, *, may_suspend: bool, queues_tests: bool, testing: bool = True) -> None:
        state = self._state
        parameters = self._parameters = parameters_of(state.network)
        unchanged = [p for p in self._watchpoints() if p.condition == "unchanged" and p.target == "weights"]
        needed = {name for point in unchanged for name in parameters if point.covers(name)}
        if may_suspend and not state.sharded:
            self.modules.graph()  # trace it now, since that takes a forward pass of its own
        record = self.capture.begin(branch, parameters, needed, may_suspend=may_suspend)
        self.step = WatchedStep(batch, record, queues_tests, testing)
        self.capture.keep(INPUT, outputs_in(batch.data), needed=False)
        watches_weights = any(point.target == "weights" for point in self._watchpoints())
        weights = parameters | statistics_of(state.network) if watches_weights else {}
        self._reached(None, self._test_parameters("weights", weights.items()))
        if not state.network.compiled:
            self._hooks.enter_context(register_module_forward_hook(self._forward_hook))
        elif may_suspend and batch.size and not state.sharded:
            # Hooks would change the compiled graph and its results, so they go on an extra pass.
            with (
                preserve_state(state.stateful_modules(), state.device),
                register_module_forward_hook(self._forward_hook),
            ):
                state.task.forward(batch.data)

    def next_micro_batch(self, part: Batch) -> None:
        """In a step with micro-batches, hits and activations refer to the current one."""
        if self.step and part is not self.step.batch and not self._state.network.compiled:
            self.capture.end_forward()
            step, record = self.step, self.step.record
            if step.holding and step.held is None:
                step.held = record.passes, dict(record.activations)
            if record.activations.keys() - {INPUT}:
                record.passes = record.kept_pass = record.passes + 1
            step.batch = part
            self.capture.keep(INPUT, outputs_in(part.data), needed=False)

    def hold_activations(self) -> None:
        """The step will be suspended later for a hit in this forward pass, so later ones must not replace it."""
        assert self.step
        self.step.holding = True

    def after_backward(self, device: torch.device) -> None:
        """The caller must sync this device before it takes the queued tests."""
        step = self.step
        assert step
        self._hooks.close()
        self.capture.end_forward()
        if step.held:
            step.record.kept_pass, activations = step.held
            step.record.activations |= activations
        if step.has_gradients:  # the script may have spoilt them since
            points = [point for point in self._watchpoints() if point.tests_finiteness]
            step.in_gradients += self._test_parameters("gradients", self._gradients().items(), points)
        else:
            gradients = self.capture.gradients_to_keep(self._gradients())
            if self._state.network.compiled:  # CUDA graphs reuse the memory of gradients
                gradients = {name: g if g.is_cpu else g.clone() for name, g in gradients.items()}
            step.record.gradients = gradients
            step.in_gradients = self._test_parameters("gradients", gradients.items())
        step.queued.start_copying(device)
        step.of_shards.start_copying(device)

    def _gradients(self) -> dict[str, Tensor]:
        return {name: local(p.grad) for name, p in self._parameters.items() if p.grad is not None}

    def test_gradients(self, scale: Tensor | None, *, adds: bool) -> None:
        """Test and copy the gradients ahead of any clipping. Unless it `adds`, this replaces a step's earlier test."""
        step = self.step
        assert step
        if not any(point.target == "gradients" for point in self._watchpoints()):
            return
        if not adds:  # those were sums of only some of the batches
            step.fired -= {finding.point.id for finding in step.in_gradients}
            step.in_gradients = []
            for queue in (step.queued, step.of_shards):
                queue.forget("gradients")
        found = self._gradients()
        step.record.gradients = {
            name: g.clone() if scale is None else g / scale.to(g.device) for name, g in found.items()
        }
        step.has_gradients = True
        step.in_gradients += self._test_parameters("gradients", step.record.gradients.items())

    def take_queued(self, *, after_error: bool = False) -> list[Finding]:
        """What the tests that were left on the device have found."""
        step = self.step
        assert step
        try:
            found = step.queued.take()
        except RuntimeError:
            if not after_error:
                raise
            return []  # after a failed kernel, a device refuses all work. The step's own error says that
        findings = []
        for test, words in found:
            if test.point.id in step.fired:
                continue
            step.fired.add(test.point.id)
            then = step
            if test.batch is not step.batch:  # the kept activations are those of a later micro-batch
                then = replace(step, batch=test.batch, record=CapturedStep(step.record.branch, step.record.step))
            samples = self._samples(test.point, test.tensor, then)
            findings.append(Finding(test.point, test.name, test.slot, words, samples, test.position))
        return findings

    def finish(self) -> None:
        self.step = None

    def abandon(self) -> None:
        if self.step:
            self._hooks.close()
            self.step = None
            self.capture.records = self.capture.records[:-1]

    def forget(self) -> None:
        """The next step is not watched, so the tensors of earlier ones are of no more use."""
        self.capture.records = []

    def _forward_hook(self, module: nn.Module, args: object, output: object) -> None:
        name, step = self.modules.names.get(module), self.step
        if step is None or self.muted:
            return
        if torch._C._current_graph_task_id() != -1:  # activation checkpointing, during the backward pass
            return
        if name is None:
            if vars(module).get("_is_replica") and (original := self._originals.get(id(module._forward_hooks))):
                self._test_replica(step, original, output)
            return
        outputs = outputs_in(output)
        points = self._covering(name)
        earlier = step.record.activations.get(name)
        self.capture.keep(name, outputs, needed=any(point.condition == "unchanged" for point in points))
        kept = None if (now := step.record.activations.get(name)) is earlier else now
        already_tested = (
            isinstance(output, Tensor)
            and module not in self.modules.nodes
            and output is step.tested_output
            and points == step.tested_points
        )
        findings = []
        if not already_tested:
            if points:
                previous = self._previous_record(step).activations.get(name, [])
                for slot, tensor in enumerate(outputs):
                    before = previous[slot] if slot < len(previous) else None
                    findings += self._test(points, name, slot, Values(tensor, before), kept[slot] if kept else None)
            step.tested_output, step.tested_points = output, points
        if findings and name not in step.record.activations:
            self.capture.keep(name, outputs, needed=True)
        self._reached(module, findings)

    def _covering(self, module: str) -> list[Watchpoint]:
        return [point for point in self._watchpoints() if point.target == "activations" and point.covers(module)]

    def _test_replica(self, step: WatchedStep, module: nn.Module, output: object) -> None:
        """It has a part of the batch and a thread of its own, where the step cannot be suspended."""
        name = self.modules.names[module]
        for slot, tensor in enumerate(outputs_in(output)):
            for point in self._covering(name):
                # The other conditions are about the whole batch.
                if point.holds_for_any_part and (measure := point.measure(Values(tensor, None))) is not None:
                    step.queued.add(QueuedTest(point, name, slot, step.batch, step.tests), measure)

    def _previous_record(self, step: WatchedStep) -> CapturedStep:
        return self.capture.of_step(step.record.branch, step.record.step - 1)

    def _test_parameters(
        self, target: str, tensors: Iterable[tuple[str, Tensor]], points: list[Watchpoint] | None = None
    ) -> list[Finding]:
        """Test weights in the order of the forward pass, and gradients in the order of the backward pass."""
        points = [point for point in (self._watchpoints() if points is None else points) if point.target == target]
        if not points or self.step is None:
            return []
        if self._state.sharded:  # one rank cannot trace the model, so the order of definition must do
            order = {name: i for i, name in enumerate(parameters_of(self._state.network))}
        else:
            order = {name: i for i, node in enumerate(self.modules.graph()) for name in node.parameters}
        before = getattr(self._previous_record(self.step), target)
        findings = []
        for name, tensor in sorted(tensors, key=lambda item: order.get(item[0], -1), reverse=target == "gradients"):
            # A norm's running statistics begin at 0 and 1, so they are only tested for non-finite values.
            trained = target == "gradients" or isinstance(tensor, nn.Parameter)
            if covering := [point for point in points if point.covers(name) and (trained or point.tests_finiteness)]:
                findings += self._test(covering, name, 0, Values(local(tensor), before.get(name)))
        return findings

    def _test(
        self, points: list[Watchpoint], name: str, slot: int, values: Values, kept: Tensor | None = None
    ) -> list[Finding]:
        """Test one output, parameter or gradient. `kept` is that output as the step's record has it."""
        step = self.step
        assert step
        if not step.testing:
            return []
        step.tests += 1
        if kept is not None and (kept.is_inference() or kept.is_sparse):
            kept = None
        findings = []
        for point in points:
            queue = None
            if self._state.sharded and point.target != "activations" and not point.holds_for_any_part:
                queue = step.of_shards
            elif step.queues_tests and not values.tensor.is_cpu:
                queue = step.queued
            if queue is None:
                if point.id not in step.fired and (words := point.test(values)):
                    step.fired.add(point.id)
                    samples = self._samples(point, values.tensor, step)
                    findings.append(Finding(point, name, slot, words, samples, step.tests))
            elif (measure := point.measure(values)) is not None:
                version = 0 if kept is None else kept._version
                size = values.tensor.numel()
                queue.add(QueuedTest(point, name, slot, step.batch, step.tests, size, kept, version), measure)
        return findings

    def _samples(self, point: Watchpoint, tensor: Tensor | None, step: WatchedStep) -> list[int]:
        """The ids of the samples that caused a hit. It is empty if they are unknown, or are the whole batch."""
        size = step.batch.size
        rows: list[int] = []
        table = nan_tracing.by_sample(tensor, size) if point.target == "activations" and tensor is not None else None
        if table is not None and (mask := point.rows(table)) is not None:
            rows = mask.nonzero().flatten().tolist()
        if point.tests_finiteness and len(rows) in (0, size) and point.target != "weights":
            # A norm may have spread the value to every row. Before the norm, it is only in the rows that caused it.
            activations = list(step.record.activations.values())[1:]  # the first is the input
            for value in [*activations, step.batch.data]:
                if found := nan_tracing.non_finite_rows(value, size):
                    rows = found
                    break
        if size > 1 and len(rows) == size:
            return []
        return nan_tracing.sample_ids(self._state, step.batch, rows)
