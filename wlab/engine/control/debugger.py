"""Suspends a step partway: when a watchpoint hits, or after a module has run. It costs nothing when not in use."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from wlab.engine.control.command_queue import CommandQueue
from wlab.engine.control.commands import Watch
from wlab.engine.control.run_control import RunControl
from wlab.engine.control.status import Suspension
from wlab.engine.data.batches import Batch
from wlab.engine.edits.reply import Reply
from wlab.engine.history.run_history import RunHistory
from wlab.engine.inspection import nan_tracing
from wlab.engine.inspection.module_graph import INPUT, ROOT, Modules, parameters_of, statistics_of
from wlab.engine.inspection.queued_tests import QueuedTest, QueuedTests
from wlab.engine.inspection.tensor_capture import CapturedStep, CapturedTensor, Recompute, TensorCapture, outputs_in
from wlab.engine.inspection.watchpoints import TARGETS, Hit, Values, Watchpoint, parse_condition
from wlab.engine.training.nan_guard import Fault
from wlab.engine.training.task import has_replicas
from wlab.errors import Refused
from wlab.surgery.isolation import preserve_state
from wlab.surgery.sharding.network import RUNNING_ALONE
from wlab.text import Note, count, plural, ranges, suggest

UPDATE = "update"  # the name of the stop between the backward pass and the optimizer update
_REPLICATED = (
    "nn.DataParallel gives each replica a part of the batch, so only nan, inf, nonfinite, `max >`, `min <` and "
    "`absmax >` are tested on activations. A hit suspends the step before its update."
)


class Interrupted(BaseException):
    """Raised inside the user's forward pass, so that the step can be abandoned."""

    def __init__(self, fault: Fault | None = None) -> None:
        self.fault = fault


class _Goal(NamedTuple):
    """Where a `wlab step --node` is to stop."""

    module: nn.Module | str | None  # None is the next node. A string is UPDATE, or a name that is never reached
    future: Future[Any]


@dataclass
class _DebuggedStep:
    batch: Batch
    record: CapturedStep
    queues_tests: bool  # of tensors on an accelerator, in place of a sync for each
    queued: QueuedTests = field(default_factory=QueuedTests)
    gradient_hits: list[Hit] = field(default_factory=list)
    position: int = 0  # how many possible stops it has passed
    fired: set[int] = field(default_factory=set)  # a watchpoint hits once in a step, at its first module
    # The last output that was tested, and against what. Enclosing modules often return that same tensor.
    tested_output: object = None
    tested_points: list[Watchpoint] | None = None


class _InterruptedStep(NamedTuple):
    """A suspended step that was abandoned for a command. If the command changes nothing, the run re-enters it."""

    suspension: Suspension
    position: int
    fired: set[int]
    journal_entry: int  # the last one at the time


class Debugger:
    def __init__(
        self,
        history: RunHistory,
        control: RunControl,
        command_queue: CommandQueue,
        wait: Callable[[], bool],
        *,
        unattended: bool,
    ) -> None:
        """`wait` answers commands for a moment, and returns False if one needs the step boundary."""
        self._history, self._state = history, history.state
        self.watchpoints = history.watchpoints
        self._control = control
        self._command_queue = command_queue
        self._wait = wait
        self._unattended = unattended
        self._hooks = ExitStack()
        self._step: _DebuggedStep | None = None
        self._goal: _Goal | None = None
        self._interrupted: _InterruptedStep | None = None
        self._suspension: Suspension | None = None
        self._repeated_step: int | None = None  # a queued test has hit in it, so it is taken again to stop there
        self.inside = False  # commands are being answered in the middle of a step
        self.listening = False  # a debugger is connected
        # A step of a user's own loop cannot be abandoned, so it runs to its end for a command. This is its number.
        self.released: int | None = None

    @cached_property
    def modules(self) -> Modules:
        self._require_whole_model()
        return Modules(self._state.network)

    @cached_property
    def _capture(self) -> TensorCapture:
        return TensorCapture(self._state, self.modules)

    @cached_property
    def _originals(self) -> dict[int, nn.Module]:
        """A replica of nn.DataParallel shares its dict of hooks with the module that it was made from."""
        return {id(module._forward_hooks): module for module in self.modules.names}

    @property
    def _is_replicated(self) -> bool:
        return self._state.task.is_replicated or any(map(has_replicas, self._state.task.model.modules()))

    @property
    def has_step(self) -> bool:
        return self._step is not None

    @property
    def suspension(self) -> Suspension | None:
        if self._suspension is None and self._interrupted and self.reentering:
            return self._interrupted.suspension
        return self._suspension

    @property
    def reentering(self) -> bool:
        """Whether the run is to repeat an interrupted step, up to the point where it was suspended."""
        return self._interrupted is not None and self._interrupted.journal_entry == self._history.journal.last

    @property
    def closely(self) -> bool:
        """Whether the next step may be suspended."""
        return bool(self.watchpoints.all or self._goal or self.listening or (self._interrupted and self.reentering))

    @property
    def wants_step(self) -> bool:
        """Whether the next step is captured. The last two of a `wlab step` are, for `wlab tensor`."""
        stepping = self._control.stepping
        return not self._control.job and (self.closely or bool(stepping and stepping.end - self._state.step <= 2))

    @property
    def running_to_node(self) -> bool:
        return self._goal is not None

    # Commands

    def watch(self, command: Watch) -> Reply:
        if command.condition is None:
            reply = self._remove_watchpoints(command.remove)
        else:
            reply = self._add_watchpoint(self._resolve(command, command.condition))
        if reply.changed:
            self._history.log("run", reply.message)
        return reply

    def _remove_watchpoints(self, ids: Sequence[int] | None) -> Reply:
        points = self.watchpoints.all
        known = {point.id for point in points}
        if (missing := next((i for i in ids or () if i not in known), None)) is not None:
            raise Refused(f"There is no watchpoint {missing}. See `wlab watch list`.", code="no_such_watchpoint")
        removed = [point for point in points if ids is None or point.id in ids]
        self.watchpoints.replace([point for point in points if point not in removed])
        what = str(removed[0]) if len(removed) == 1 else count(len(removed), "watchpoint")
        return Reply(f"Removed {what}.", changed=bool(removed))

    def _add_watchpoint(self, new: Watchpoint) -> Reply:
        if existing := next((point for point in self.watchpoints.all if replace(point, id=0) == new), None):
            reply = Reply(f"Already there: {existing}.", changed=False, values={"id": existing.id})
        else:
            added = self.watchpoints.add(new)
            reply = Reply(f"Added {added}.", values={"id": added.id})
        if self._is_replicated and new.target == "activations":
            reply.notes.append(Note(_REPLICATED, "replicated_model"))
        if self._state.network.compiled and new.target == "activations":
            reply.notes.append("The model is compiled, so its activations are watched in an extra, eager pass.")
        return reply

    def _resolve(self, command: Watch, condition: str) -> Watchpoint:
        target = command.target.strip().lower().removesuffix("s") + "s" if command.target else TARGETS[0]
        if target not in TARGETS:
            raise Refused(
                f"{command.target[:40]!r} cannot be watched. {suggest(target, TARGETS)}", code="invalid_value"
            )
        parameters = parameters_of(self._state.network)
        name = command.module.strip()
        if command.layer is not None:
            name = self._state.network.layer(command.layer).name or ROOT
        elif name not in parameters or target == "activations":
            name = ROOT if name in ("", "*") else self.modules.names[self.modules.find(name)]
        new = Watchpoint(0, parse_condition(condition), target, name)
        if target != "activations" and not any(map(new.covers, parameters)):
            raise Refused(
                f"{name} has no parameters, so it has no {target} to watch. Watch its activations.",
                code="invalid_value",
            )
        return new

    def run_to_node(self, name: str, future: Future[Any], *, strict: bool = True) -> None:
        """Train until the named module has run. With no name, stop after the next node."""
        if self._goal or self._control.stepping:
            raise Refused("Another `step` is still under way. Wait for it, or use `wlab pause`.", code="busy")
        goal = None
        is_module = name in self.modules.names.values()
        if name and (is_module or (strict and name != UPDATE)):
            goal = self.modules.find(name)
            nodes = {node.name for node in self.modules.graph()}
            if strict and not any(self.modules.names.get(inner) in nodes for inner in goal.modules()):
                raise Refused(
                    f"{name} is not called in the forward pass. `wlab graph` lists those that are.",
                    code="module_not_called",
                )
        if isinstance(goal, nn.ModuleList | nn.ModuleDict):
            raise Refused(
                f"{name} is a container that is never called. Name one of its modules.", code="module_not_called"
            )
        self._control.paused, self._control.fault = True, None
        self.continue_step()
        self._goal = _Goal(goal if goal is not None else name or None, future)

    def continue_step(self) -> None:
        """Let a suspended step continue."""
        self._suspension = self._interrupted = None

    def cancel_run_to_node(self, why: str, future: Future[Any] | None = None, code: str = "interrupted") -> None:
        """Refuse the `wlab step --node` that is under way. If `future` is given, only if it is that request's."""
        if (goal := self._goal) and future in (None, goal.future):
            self._goal = None
            self._command_queue.answer(goal.future, Refused(f"Before that node was reached, {why}", code=code))

    def drop_interrupted_step(self) -> list[str]:
        """Forget the step that a command interrupted, since the command changed the run. Returns a note about it."""
        interrupted, released = self._interrupted, self.released
        self._interrupted = self.released = None
        if released:
            text = f"Step {released:,} was suspended, and was finished first. The run is paused after it."
            return [Note(text, "step_finished_first")]
        if interrupted:
            step = interrupted.suspension.step
            text = f"Step {step:,} was suspended, and was abandoned first. The run is paused before it."
            return [Note(text, "step_abandoned_first")]
        return []

    def tensor(self, name: str, kind: str, slot: int, *, previous: bool, recorded: bool = False) -> CapturedTensor:
        """Look up a tensor. With `recorded`, a missing activation is not computed, unless the run is at a fault."""
        self._require_whole_model()
        recompute: Recompute = "if_missing"
        if self._control.fault:
            recompute = "always"  # the next batch is the one that failed
        elif recorded:
            recompute = "never"
        branch = self._history.metrics_log.branch
        return self._capture.find(name, kind, slot, branch, previous=previous, in_step=self.inside, recompute=recompute)

    def _require_whole_model(self) -> None:
        if self._state.sharded:
            raise Refused(f"This run does not offer that: {RUNNING_ALONE}.", code="unsupported_by_run")

    # Within a step

    def passes_over_step(self) -> bool:
        """Call this as a step begins. Returns True if the debugger has no use for it, and `begin` is not needed."""
        self.released = None
        if self.wants_step:
            return False
        self.abandon()
        self._capture.records = []
        return True

    def begin(self, batch: Batch, *, may_queue_tests: bool = True) -> None:
        if self.passes_over_step():
            return
        points, state, may_suspend = self.watchpoints.all, self._state, self.closely
        unchanged = [p for p in points if p.condition == "unchanged" and p.target == "weights"]
        needed = {name for name in parameters_of(state.network) if any(p.covers(name) for p in unchanged)}
        if may_suspend:
            self.modules.graph()  # trace it now, since that takes a forward pass of its own
        stops_at_once = self._goal or self.listening or self.reentering or self._repeated_step == state.step + 1
        self._repeated_step = None
        record = self._capture.begin(self._history.metrics_log.branch, needed, may_suspend=may_suspend)
        self._step = _DebuggedStep(batch, record, queues_tests=may_queue_tests and not stops_at_once)
        self._capture.keep(INPUT, outputs_in(batch.data), needed=False)
        weights = parameters_of(state.network) | statistics_of(state.network)
        self._reached(None, "at its start", self._test_parameters("weights", weights.items()))
        if not state.network.compiled:
            self._hooks.enter_context(register_module_forward_hook(self._forward_hook))
        elif may_suspend:  # hooks would change the compiled graph and its results, so they go on an extra pass
            with (
                preserve_state(state.stateful_modules(), state.device),
                register_module_forward_hook(self._forward_hook),
            ):
                state.task.forward(batch.data)

    def next_micro_batch(self, part: Batch) -> None:
        """In a step with micro-batches, hits and activations refer to the current one."""
        if self._step and part is not self._step.batch and not self._state.network.compiled:
            self._capture.end_forward()
            self._step.batch = part
            self._capture.keep(INPUT, outputs_in(part.data), needed=False)

    def after_backward(self, device: torch.device) -> None:
        """The caller must sync this device, and then call `before_update`."""
        step = self._step
        assert step
        self._hooks.close()
        self._capture.end_forward()
        parameters = parameters_of(self._state.network)
        gradients = self._capture.gradients_to_keep({n: p.grad for n, p in parameters.items() if p.grad is not None})
        if self._state.network.compiled:  # CUDA graphs reuse the memory of gradients
            gradients = {name: g if g.is_cpu else g.clone() for name, g in gradients.items()}
        step.record.gradients = gradients
        step.gradient_hits = self._test_parameters("gradients", gradients.items())
        step.queued.start_copying(device)

    def before_update(self) -> None:
        step = self._step
        assert step
        found = step.queued.take()
        if any(test.point.target != "gradients" for test, _ in found) and self._will_repeat(step):
            raise Interrupted
        self._reached(UPDATE, "before its update", self._queued_hits(step, found) + step.gradient_hits)
        self._step = self._interrupted = None

    def repeats_step(self) -> bool:
        """Call this when a step has raised. If a queued test has hit before that, the step is to be taken again."""
        step = self._step
        if step is None or not (step.queues_tests and self._state.can_repeat_steps):
            return False
        return bool(self._take_after_error(step)) and self._will_repeat(step)

    def _will_repeat(self, step: _DebuggedStep) -> bool:
        if not (step.queues_tests and self._state.can_repeat_steps):
            return False
        self._repeated_step = step.record.step
        return True

    def _take_after_error(self, step: _DebuggedStep) -> list[tuple[QueuedTest, str]]:
        try:
            return step.queued.take()
        except RuntimeError:  # after a failed kernel, a device refuses all work. The step's own error says that
            return []

    def _queued_hits(self, step: _DebuggedStep, found: list[tuple[QueuedTest, str]]) -> list[Hit]:
        hits = []
        for test, finding in found:
            if test.point.id in step.fired:
                continue
            step.fired.add(test.point.id)
            then = step
            if test.batch is not step.batch:  # the kept activations are those of a later micro-batch
                then = replace(step, batch=test.batch, record=CapturedStep(step.record.branch, step.record.step))
            samples = self._samples(test.point, test.tensor, then)
            hits.append(self._hit(test.point, test.name, test.module, test.slot, finding, samples))
        return hits

    def abandon(self) -> None:
        if step := self._step:
            self._hooks.close()
            if not self._state.can_repeat_steps:  # it is too late to suspend the step, but its hits are recorded
                self._record_hits(self._queued_hits(step, self._take_after_error(step)))
            self._step = None
            self._capture.records = self._capture.records[:-1]

    def _forward_hook(self, module: nn.Module, args: object, output: object) -> None:
        name, step = self.modules.names.get(module), self._step
        if step is None or self.inside:
            return
        if torch._C._current_graph_task_id() != -1:  # activation checkpointing, during the backward pass
            return
        if name is None:
            if vars(module).get("_is_replica") and (original := self._originals.get(id(module._forward_hooks))):
                self._test_replica(step, original, output)
            return
        outputs = outputs_in(output)
        points = [point for point in self.watchpoints.all if point.target == "activations" and point.covers(name)]
        earlier = step.record.activations.get(name)
        self._capture.keep(name, outputs, needed=any(point.condition == "unchanged" for point in points))
        kept = None if (now := step.record.activations.get(name)) is earlier else now
        already_tested = (
            isinstance(output, Tensor)
            and module not in self.modules.nodes
            and output is step.tested_output
            and points == step.tested_points
        )
        hits = []
        if not already_tested:
            if points:
                previous = self._previous_record(step).activations.get(name, [])
                for slot, tensor in enumerate(outputs):
                    before = previous[slot] if slot < len(previous) else None
                    hits += self._test(points, name, module, slot, Values(tensor, before), kept[slot] if kept else None)
            step.tested_output, step.tested_points = output, points
        if hits and name not in step.record.activations:
            self._capture.keep(name, outputs, needed=True)
        self._reached(module, None, hits)

    def _test_replica(self, step: _DebuggedStep, module: nn.Module, output: object) -> None:
        """It has a part of the batch and a thread of its own, where the step cannot be suspended."""
        name = self.modules.names[module]
        points = [point for point in self.watchpoints.all if point.target == "activations" and point.covers(name)]
        for slot, tensor in enumerate(outputs_in(output)):
            for point in points:
                # The other conditions are about the whole batch.
                if point.holds_for_any_part and (measure := point.measure(Values(tensor, None))) is not None:
                    step.queued.add(QueuedTest(point, name, module, slot, step.batch, None, 0), measure)

    def _previous_record(self, step: _DebuggedStep) -> CapturedStep:
        return self._capture.of_step(step.record.branch, step.record.step - 1)

    def _test_parameters(self, target: str, tensors: Iterable[tuple[str, Tensor]]) -> list[Hit]:
        """Test weights in the order of the forward pass, and gradients in the order of the backward pass."""
        points = [point for point in self.watchpoints.all if point.target == target]
        if not points or self._step is None:
            return []
        order = {name: i for i, node in enumerate(self.modules.graph()) for name in node.parameters}
        before = getattr(self._previous_record(self._step), target)
        hits = []
        for name, tensor in sorted(tensors, key=lambda item: order.get(item[0], -1), reverse=target == "gradients"):
            # A norm's running statistics begin at 0 and 1, so they are only tested for non-finite values.
            trained = target == "gradients" or isinstance(tensor, nn.Parameter)
            if covering := [point for point in points if point.covers(name) and (trained or point.tests_finiteness)]:
                hits += self._test(covering, name, None, 0, Values(tensor, before.get(name)))
        return hits

    def _test(
        self,
        points: list[Watchpoint],
        name: str,
        module: nn.Module | None,
        slot: int,
        values: Values,
        kept: Tensor | None = None,
    ) -> list[Hit]:
        """Test one tensor: an output of `module`, or if that is None a parameter or its gradient.

        `kept` is that output as the step's record has it.
        """
        step = self._step
        assert step
        if self._interrupted is not None:  # this part of the step was tested before it was interrupted
            return []
        if step.queues_tests and not values.tensor.is_cpu:
            if kept is not None and (kept.is_inference() or kept.is_sparse):
                kept = None
            for point in points:
                if (measure := point.measure(values)) is not None:
                    version = 0 if kept is None else kept._version
                    step.queued.add(QueuedTest(point, name, module, slot, step.batch, kept, version), measure)
            return []
        hits = []
        for point in points:
            if point.id not in step.fired and (finding := point.test(values)):
                step.fired.add(point.id)
                hits.append(self._hit(point, name, module, slot, finding, self._samples(point, values.tensor, step)))
        return hits

    def _hit(
        self, point: Watchpoint, name: str, module: nn.Module | None, slot: int, finding: str, samples: list[int]
    ) -> Hit:
        assert self._step
        step, owner = self._step.record.step, self.modules.owner(name) if module is None else module
        return Hit(
            watchpoint=point.id,
            condition=point.condition,
            target=point.target,
            step=step,
            module=self.modules.names[owner],
            tensor=name,
            slot=slot,
            samples=samples,
            message=_hit_message(point, step, name, self.modules.title(owner), finding, samples),
        )

    def _samples(self, point: Watchpoint, tensor: Tensor | None, step: _DebuggedStep) -> list[int]:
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

    def _reached(self, place: nn.Module | str | None, description: str | None, hits: list[Hit]) -> None:
        """Called at each possible stop. It suspends the step if there are hits, or if this is the goal."""
        step, goal, interrupted = self._step, self._goal, self._interrupted
        assert step
        step.position += 1
        if self.released:
            return
        if interrupted:
            if step.position >= interrupted.position or place == UPDATE:
                self._interrupted = None
                step.fired = interrupted.fired
                self._suspend(interrupted.suspension, step)
            return
        arrived = goal and (place in self.modules.nodes if goal.module is None else place == goal.module)
        if not hits and not arrived:
            return
        node = None
        if isinstance(place, nn.Module):
            node = self.modules.names[place]
            description = f"after {self.modules.title(place)}"
        message = " ".join([*(hit.message for hit in hits), f"Step {step.record.step:,} is suspended {description}."])
        self._record_hits(hits)
        if hits and self._unattended and not self.listening:
            raise Interrupted(Fault(step.record.step, hits[0].message, hits[0].module, hits[0].samples))
        reply = self._history.stamp(Reply(message, samples=[i for hit in hits for i in hit.samples]))
        self._goal = None
        self._control.paused = True
        if goal:
            self._command_queue.answer(goal.future, reply)
        self._control.end_steps(reply)
        self._suspend(Suspension(step.record.step, node, message, hits), step)

    def _record_hits(self, hits: list[Hit]) -> None:
        if not hits:
            return
        self.watchpoints.record_hits(hits)
        for hit in hits:
            self._history.metrics_log.log(hit.step, self._state.age, "hit", hit.message)

    def _suspend(self, suspension: Suspension, step: _DebuggedStep) -> None:
        """Answer commands until the step may continue. If one needs the step boundary, leave the step."""
        self._suspension, self.inside = suspension, True
        try:
            while self._suspension:
                if not self._wait():
                    if not self._state.can_repeat_steps:
                        self.released = suspension.step
                        return
                    if self._suspension and not self._control.stopping:
                        self._interrupted = _InterruptedStep(
                            suspension, step.position, step.fired, self._history.journal.last
                        )
                    raise Interrupted
        finally:
            self._suspension, self.inside = None, False


def _hit_message(point: Watchpoint, step: int, name: str, title: str, finding: str, samples: list[int]) -> str:
    subject = {
        "activations": f"the output of {title}",
        "weights": f"{name}, in {title},",
        "gradients": f"the gradient of {name}, in {title},",
    }[point.target]
    message = f"Watchpoint {point.id} ({point.condition}) hit at step {step:,}: {subject} {finding}."
    if samples:
        message += f" It comes from {plural(len(samples), 'sample')} {ranges(samples)}."
    elif point.tests_finiteness and point.target == "gradients":
        message += " If you resume, wlab traces it to the op and the samples that caused it."
    return message
