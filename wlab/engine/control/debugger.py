"""Suspends a step partway: when a watchpoint hits, or after a module has run. It costs nothing when not in use."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import nn

from wlab.engine.control.command_queue import CommandQueue
from wlab.engine.control.commands import Watch
from wlab.engine.control.run_control import RunControl
from wlab.engine.control.watch_commands import WatchCommands
from wlab.engine.data.batches import Batch
from wlab.engine.distributed.rank_watching import MainWatching, RankFindings, TensorRequest
from wlab.engine.edits.reply import Reply
from wlab.engine.history.run_history import RunHistory
from wlab.engine.inspection.module_graph import INPUT, Modules
from wlab.engine.inspection.step_watcher import StepWatcher, WatchedStep
from wlab.engine.inspection.tensor_capture import CapturedTensor, Recompute
from wlab.engine.inspection.watchpoints import Finding, Hit, Watchpoint
from wlab.engine.training.nan_guard import Fault
from wlab.errors import Refused
from wlab.surgery.sharding.network import RUNNING_ALONE
from wlab.text import Note

UPDATE = "update"  # the name of the stop between the backward pass and the optimizer update


class Suspension(NamedTuple):
    """Where the debugger has suspended a step."""

    step: int
    node: str | None  # the module that has just run; None ahead of the first, and before the update
    message: str
    hits: list[Hit]


class Interrupted(BaseException):
    """Raised inside the user's forward pass, so that the step can be abandoned."""

    def __init__(self, fault: Fault | None = None) -> None:
        self.fault = fault


class _Goal(NamedTuple):
    """Where a `wlab step --node` is to stop."""

    module: nn.Module | str | None  # None is the next node. A string is UPDATE, or a name that is never reached
    future: Future[Any]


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
        ranks: MainWatching | None,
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
        self._ranks = ranks
        self._watcher = StepWatcher(self._state, self._tested_points, self._reached)
        self._watch_commands = WatchCommands(history, self._watcher, on_ranks=ranks is not None)
        self._position = 0  # how many possible stops the step has passed
        self._early: list[Finding] = []  # on several ranks, what this one has found before the backward pass
        self._goal: _Goal | None = None
        self._interrupted: _InterruptedStep | None = None
        self._suspension: Suspension | None = None
        self._repeated_step: int | None = None  # a queued test has hit in it, so it is taken again to stop there
        self.listening = False  # a debugger is connected
        # A step of a user's own loop cannot be abandoned, so it runs to its end for a command. This is its number.
        self.released: int | None = None

    @property
    def modules(self) -> Modules:
        if self._state.sharded:
            raise Refused(f"This run does not offer that: {RUNNING_ALONE}.", code="unsupported_by_run")
        return self._watcher.modules

    @property
    def inside(self) -> bool:
        """Whether commands are being answered in the middle of a step."""
        return self._watcher.muted

    @property
    def for_ranks(self) -> list[Watchpoint]:
        """The watchpoints that all ranks are to test in the next step."""
        return [] if self._control.job else self.watchpoints.all

    def _tested_points(self) -> list[Watchpoint]:
        return self._ranks.watchpoints if self._ranks else self.watchpoints.all

    @property
    def has_step(self) -> bool:
        return self._watcher.step is not None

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
    def may_suspend(self) -> bool:
        """Whether the next step may be suspended."""
        watched = self.watchpoints.all or self._tested_points()
        return bool(watched or self._goal or self.listening or (self._interrupted and self.reentering))

    @property
    def wants_step(self) -> bool:
        """Whether the next step is captured. The last two of a `wlab step` are, for `wlab tensor`."""
        stepping = self._control.stepping
        ends_soon = bool(stepping and stepping.end - self._state.step <= 2) and not self._state.sharded
        return not self._control.job and (self.may_suspend or ends_soon)

    @property
    def running_to_node(self) -> bool:
        return self._goal is not None

    # Commands

    def watch(self, command: Watch) -> Reply:
        return self._watch_commands.carry_out(command)

    def require_no_step_command(self) -> None:
        if self._goal or self._control.stepping:
            raise Refused("Another `step` is still under way. Wait for it, or use `wlab pause`.", code="busy")

    def run_to_node(self, name: str, future: Future[Any], *, strict: bool = True) -> None:
        """Train until the named module has run. With no name, stop after the next node."""
        self.require_no_step_command()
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
        self._control.enter_stepping()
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
        interrupted, self._interrupted = self._interrupted, None
        if interrupted:
            step = interrupted.suspension.step
            text = f"Step {step:,} was suspended, and was abandoned first. The run is paused before it."
            return [Note(text, "step_abandoned_first")]
        return self.forget_released_step()

    def forget_released_step(self) -> list[str]:
        """If an own loop's suspended step had to run on for this command, returns a note on what became of it."""
        step, self.released = self.released, None
        if step is None:
            return []
        if fault := self._control.fault:
            text = f"Step {step:,} was suspended, and went on first. It made no update, and stopped at a fault:"
            return [Note(f"{text} {fault.message}", "step_failed_first")]
        text = f"Step {step:,} was suspended, and was finished first. The run is paused after it."
        return [Note(text, "step_finished_first")]

    def tensor(self, name: str, kind: str, slot: int, *, previous: bool, recorded: bool = False) -> CapturedTensor:
        """Look up a tensor. With `recorded`, a missing activation is not computed, unless the run is at a fault."""
        if self._state.sharded and not (self.inside and name.strip() in self._outputs and not kind):
            raise Refused(
                "Under FSDP, `wlab tensor` shows only a module's output, in a step that a watchpoint has suspended. "
                "`wlab weights` shows the weights.",
                code="unsupported_by_run",
            )
        recompute: Recompute = "if_missing"
        if self._control.fault:
            recompute = "always"  # the next batch is the one that failed
        elif recorded:
            recompute = "never"
        rank = self._rank_of_hit()
        found = self._ranks.tensor(rank, TensorRequest(name, kind, slot, previous)) if self._ranks else None
        if found is None:
            rank, branch = 0, self._history.metrics_log.branch
            found = self._watcher.capture.find(
                name, kind, slot, branch, previous=previous, in_step=self.inside, recompute=recompute
            )
        if self._ranks and (rank or found.kind != "parameter"):
            found.notes.append(f"This is the tensor of rank {rank}.")
        return found

    @property
    def _outputs(self) -> set[str]:
        return {INPUT, *self._watcher.modules.names.values()}

    def _rank_of_hit(self) -> int:
        hits = self._suspension.hits if self._suspension else []
        return next((hit.rank for hit in hits if hit.rank is not None), 0)

    # Within a step

    def passes_over_step(self) -> bool:
        """Call this as a step begins. Returns True if the debugger has no use for it, and `begin` is not needed."""
        self.released = None
        if self.wants_step:
            return False
        self.abandon()
        self._watcher.forget()
        return True

    def begin(self, batch: Batch, *, may_queue_tests: bool = True) -> None:
        if self.passes_over_step():
            return
        step = self._state.step + 1
        stops_at_once = self._goal or self.listening or self.reentering or self._repeated_step == step
        self._repeated_step, self._position, self._early = None, 0, []
        self._watcher.begin(
            batch,
            self._history.metrics_log.branch,
            may_suspend=self.may_suspend,
            queues_tests=may_queue_tests and not stops_at_once,
            testing=self._interrupted is None,  # up to where it was interrupted, the step has been tested
        )

    def next_micro_batch(self, part: Batch) -> None:
        self._watcher.next_micro_batch(part)

    def test_gradients(self, scale: torch.Tensor | None, *, adds: bool) -> None:
        if self.has_step:
            self._watcher.test_gradients(scale, adds=adds)

    def after_backward(self, device: torch.device) -> None:
        """The caller must sync this device, and then call `before_update`."""
        self._watcher.after_backward(device)

    def before_update(self) -> None:
        step = self._watcher.step
        assert step
        if self._ranks:
            findings = self._ranks.collect(RankFindings.of(self._watcher, self._early))
        else:
            findings = self._watcher.take_queued()
            if any(finding.point.target != "gradients" for finding in findings) and self._will_repeat():
                raise Interrupted
            findings += step.in_gradients
        self._stop_if_due(UPDATE, findings)
        self._watcher.finish()
        self._interrupted = None

    def repeats_step(self) -> bool:
        """Call this when a step has raised. If a queued test has hit before that, the step is to be taken again."""
        return self._can_repeat() and bool(self._watcher.take_queued(after_error=True)) and self._will_repeat()

    def _can_repeat(self) -> bool:
        step = self._watcher.step
        return step is not None and step.queues_tests and self._state.can_leave_step

    def _will_repeat(self) -> bool:
        if can_repeat := self._can_repeat():
            self._repeated_step = self._state.step + 1
        return can_repeat

    def abandon(self) -> None:
        if self._watcher.step and not self._ranks and not self._state.can_leave_step:
            self._record(self._watcher.take_queued(after_error=True))  # it is too late to suspend the step
        self._watcher.abandon()

    def record_hits_of_failed_step(self) -> None:
        """Call this on several ranks, when the step has raised on this one. It is too late to suspend it."""
        assert self._ranks
        self._record(self._ranks.collect(RankFindings.of(self._watcher, self._early, after_error=True)))

    def _reached(self, module: nn.Module | None, findings: list[Finding]) -> None:
        if not self._ranks:
            self._stop_if_due(module, findings)
            return
        self._early += findings
        if findings and module is not None:
            self._watcher.hold_activations()

    def _stop_if_due(self, place: nn.Module | str | None, findings: list[Finding]) -> None:
        """Called at each possible stop. It suspends the step if there are findings, or if this is the goal."""
        step, goal, interrupted = self._watcher.step, self._goal, self._interrupted
        assert step
        self._position += 1
        if self.released:
            return
        if interrupted:
            if self._position >= interrupted.position or place == UPDATE:
                self._interrupted = None
                step.fired, step.testing = interrupted.fired, True
                self._suspend(interrupted.suspension, step)
            return
        modules = self._watcher.modules
        arrived = goal and (place in modules.nodes if goal.module is None else place == goal.module)
        if not findings and not arrived:
            return
        node = None
        if isinstance(place, nn.Module):
            node, description = modules.names[place], f"after {modules.title(place)}"
        else:
            description = "before its update" if place == UPDATE else "at its start"
        hits = self._record(findings)
        message = " ".join([*(hit.message for hit in hits), f"Step {step.record.step:,} is suspended {description}."])
        if hits and self._unattended and not self.listening:
            raise Interrupted(Fault(step.record.step, hits[0].message, hits[0].module, hits[0].samples))
        reply = self._history.stamp(Reply(message, samples=[i for hit in hits for i in hit.samples]))
        self._goal = None
        self._control.paused = True
        if goal:
            self._command_queue.answer(goal.future, reply)
        self._control.end_steps(reply)
        self._suspend(Suspension(step.record.step, node, message, hits), step)

    def _record(self, findings: list[Finding]) -> list[Hit]:
        if not findings:
            return []
        step = self._watcher.step.record.step if self._watcher.step else self._state.step + 1
        hits = [finding.as_hit(step, self._watcher.modules) for finding in findings]
        self.watchpoints.record_hits(hits)
        for hit in hits:
            self._history.metrics_log.log(hit.step, self._state.age, "hit", hit.message)
        return hits

    def _suspend(self, suspension: Suspension, step: WatchedStep) -> None:
        """Answer commands until the step may continue. If one needs the step boundary, leave the step."""
        self._suspension, self._watcher.muted = suspension, True
        try:
            while self._suspension:
                if not self._wait():
                    if not self._state.can_leave_step:
                        self.released = suspension.step
                        return
                    if self._suspension and not self._control.stopping:
                        self._interrupted = _InterruptedStep(
                            suspension, self._position, step.fired, self._history.journal.last
                        )
                    raise Interrupted
        finally:
            self._suspension, self._watcher.muted = None, False
