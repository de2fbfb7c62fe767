"""Stops a step in its middle: at a watchpoint's hit, or after a module. It costs nothing while it is not in use."""

from collections.abc import Callable, Iterable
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
from wlab.engine.inspection.tensor_capture import CapturedStep, CapturedTensor, TensorCapture, outputs_in
from wlab.engine.inspection.watchpoints import TARGETS, Hit, Values, Watchpoint, parse_condition
from wlab.engine.training.nan_guard import Fault
from wlab.errors import Refused
from wlab.storage.database import WriteFailed
from wlab.surgery.isolation import preserve_state
from wlab.text import Note, count, ranges, suggest

UPDATE = "update"  # as a node's name: after the backward pass


class Interrupted(BaseException):
    """Leaves the user's forward pass, so that the step can be taken back."""

    def __init__(self, fault: Fault | None = None) -> None:
        self.fault = fault


class _Goal(NamedTuple):
    module: nn.Module | str | None  # None is the next node; a string is UPDATE, or a name that never comes
    future: Future[Any]


@dataclass
class _Pass:
    """A step under the debugger."""

    batch: Batch
    record: CapturedStep
    position: int = 0  # counts the places at which it could have stopped
    fired: set[int] = field(default_factory=set)  # a watchpoint hits once in a step, at its first module
    tested: tuple[object, ...] = ()  # the last output, which the modules around it hand on


class _Aside(NamedTuple):
    """A suspended step that was taken back for a command. If that changes nothing, the run returns to it."""

    suspension: Suspension
    position: int
    fired: set[int]
    entry: int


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
        self._history, self._state, self.watchpoints = history, history.state, history.watchpoints
        self._control, self._command_queue, self._wait = control, command_queue, wait
        self._unattended = unattended
        self._hooks = ExitStack()
        self._pass: _Pass | None = None
        self._goal: _Goal | None = None
        self._aside: _Aside | None = None
        self._suspension: Suspension | None = None
        self.inside = False  # commands are being answered in the middle of a step
        self.listening = False  # a debugger is connected
        # A user's own loop cannot be left, so there a suspended step runs to its end for a command. This is that step.
        self.released: int | None = None

    @cached_property
    def modules(self) -> Modules:
        return Modules(self._state.network)

    @cached_property
    def _capture(self) -> TensorCapture:
        return TensorCapture(self._state, self.modules)

    @property
    def suspension(self) -> Suspension | None:
        return self._suspension or (self._aside.suspension if self.returning and self._aside else None)

    @property
    def returning(self) -> bool:
        return self._aside is not None and self._aside.entry == self._history.journal.last

    @property
    def closely(self) -> bool:
        """Whether the next step may be suspended."""
        return bool(self.watchpoints.all or self._goal or self.listening or self.returning)

    @property
    def seeking(self) -> bool:
        return self._goal is not None

    # Commands

    def watch(self, command: Watch) -> Reply:
        points = self.watchpoints
        if command.condition is None:
            if missing := set(command.remove or ()) - {point.id for point in points.all}:
                raise Refused(
                    f"There is no watchpoint {min(missing)}. See `wlab watch list`.", code="no_such_watchpoint"
                )
            gone = [point for point in points.all if command.remove is None or point.id in command.remove]
            points.replace([point for point in points.all if point not in gone])
            what = str(gone[0]) if len(gone) == 1 else count(len(gone), "watchpoint")
            reply = Reply(f"Removed {what}.", changed=bool(gone))
        else:
            new = self._resolve(command, command.condition)
            twin = next((point for point in points.all if replace(point, id=0) == new), None)
            added = twin or points.add(new)
            reply = Reply(f"{'Already there:' if twin else 'Added'} {added}.", twin is None, values={"id": added.id})
            if self._state.network.compiled and added.target == "activations":
                reply.notes.append("The model is compiled, so its activations are watched in an extra, eager pass.")
        if reply.changed:
            self._history.log("run", reply.message)
        return reply

    def _resolve(self, command: Watch, condition: str) -> Watchpoint:
        target = command.target.strip().lower().removesuffix("s") + "s" if command.target else TARGETS[0]
        if target not in TARGETS:
            raise Refused(
                f"{command.target[:40]!r} cannot be watched. {suggest(target, TARGETS)}", code="invalid_value"
            )
        parameters, name = parameters_of(self._state.network), command.module.strip()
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

    def seek(self, name: str, future: Future[Any], *, strict: bool = True) -> None:
        """Run until the named module has run, or with no name the next node."""
        if self._goal or self._control.stepping:
            raise Refused("Another `step` is still under way. Wait for it, or use `wlab pause`.", code="busy")
        names, goal = set(self.modules.names.values()), None
        if name and not (name not in names and (name == UPDATE or not strict)):
            goal = self.modules.find(name)
            nodes = {node.name for node in self.modules.graph()}
            if strict and not any(self.modules.names.get(inner) in nodes for inner in goal.modules()):
                raise Refused(
                    f"{name} is not called in the forward pass. `wlab graph` lists those that are.",
                    code="module_not_called",
                )
        if isinstance(goal, nn.ModuleList | nn.ModuleDict):
            raise Refused(
                f"{name} only holds modules, and is never called. Name one of those.", code="module_not_called"
            )
        self._control.paused, self._control.fault = True, None
        self.go_on()
        self._goal = _Goal(goal if goal is not None else name or None, future)

    def go_on(self) -> bool:
        """Let a suspended step continue. Returns whether there was one."""
        was, self._suspension, self._aside = self.suspension, None, None
        return was is not None

    def give_up(self, why: str, future: Future[Any] | None = None, code: str = "interrupted") -> None:
        """Stop seeking; with `future`, only if that is who asked."""
        if (goal := self._goal) and future in (None, goal.future):
            self._goal = None
            self._command_queue.answer(goal.future, Refused(f"Before that node was reached, {why}", code=code))

    def taken_back(self) -> list[str]:
        """Call this after a command has changed the run. Returns a note if a suspended step made way for it."""
        aside, released = self._aside, self.released
        self._aside = self.released = None
        if released:
            text = f"Step {released:,} was suspended, and was finished first. The run is paused after it."
            return [Note(text, "step_finished_first")]
        if aside:
            text = (
                f"Step {aside.suspension.step:,} was suspended, and was abandoned first. The run is paused before it."
            )
            return [Note(text, "step_abandoned_first")]
        return []

    def tensor(self, name: str, kind: str, slot: int, *, previous: bool, recorded: bool = False) -> CapturedTensor:
        fresh = True if self._control.fault else False if recorded else None
        return self._capture.find(
            name, kind, slot, previous, self._history.metrics_log.branch, inside=self.inside, fresh=fresh
        )

    # Within a step

    def begin(self, batch: Batch) -> None:
        control, points, state = self._control, self.watchpoints.all, self._state
        self.released = None
        closely = self.closely
        if control.job or not (closely or (control.stepping and control.stepping.end - state.step <= 2)):
            self._capture.records = []
            return
        unchanged = [p for p in points if p.condition == "unchanged" and p.target == "weights"]
        needed = {name for name in parameters_of(state.network) if any(p.covers(name) for p in unchanged)}
        if closely:
            self.modules.graph()  # now, so that no pass is needed for it in the middle of this one
        self._pass = _Pass(batch, self._capture.begin(self._history.metrics_log.branch, needed))
        self._capture.keep(INPUT, outputs_in(batch.data), needed=False)
        weights = parameters_of(state.network) | statistics_of(state.network)
        self._reached(None, "at its start", self._test_parameters("weights", weights.items()))
        if not state.network.compiled:
            self._hooks.enter_context(register_module_forward_hook(self._after))
        elif closely:  # hooks would change the compiled graph, and so its bits
            with preserve_state(state.stateful_modules(), state.device), register_module_forward_hook(self._after):
                state.task.forward(batch.data)

    def next_micro_batch(self, part: Batch) -> None:
        """Of a step with micro-batches, hits and activations are those of the one at hand."""
        if self._pass and part is not self._pass.batch and not self._state.network.compiled:
            self._capture.end_forward()
            self._pass.batch = part
            self._capture.keep(INPUT, outputs_in(part.data), needed=False)

    def before_update(self) -> None:
        if self._pass is None:
            return
        self._hooks.close()
        self._capture.end_forward()
        parameters = parameters_of(self._state.network)
        gradients = self._pass.record.gradients = {n: p.grad for n, p in parameters.items() if p.grad is not None}
        self._reached(UPDATE, "before its update", self._test_parameters("gradients", gradients.items()))
        self._pass = self._aside = None

    def abandon(self) -> None:
        self._hooks.close()
        if self._pass:
            self._pass, self._capture.records = None, self._capture.records[:-1]

    def _after(self, module: nn.Module, args: object, output: object) -> None:
        name, now = self.modules.names.get(module), self._pass
        if name is None or now is None or self.inside or torch._C._current_graph_task_id() != -1:  # a recomputation
            return
        outputs, hits = outputs_in(output), []
        points = [point for point in self.watchpoints.all if point.target == "activations" and point.covers(name)]
        self._capture.keep(name, outputs, needed=any(point.condition == "unchanged" for point in points))
        handed_on = (
            isinstance(output, Tensor)
            and module not in self.modules.nodes
            and now.tested[:1]
            and now.tested[0] is output
        )
        if not handed_on or now.tested[1] != points:
            before = self._earlier(now).activations.get(name, [])
            for slot, tensor in enumerate(outputs if points else ()):
                hits += self._test(points, name, module, slot, Values(tensor, next(iter(before[slot:]), None)))
            now.tested = (output, points)
        if hits and name not in now.record.activations:
            self._capture.keep(name, outputs, needed=True)
        self._reached(module, None, hits)

    def _earlier(self, now: _Pass) -> CapturedStep:
        return self._capture.of_step(now.record.branch, now.record.step - 1)

    def _test_parameters(self, target: str, tensors: Iterable[tuple[str, Tensor]]) -> list[Hit]:
        """In the order in which they are used: weights from the first node on, and gradients from the last."""
        points, hits = [point for point in self.watchpoints.all if point.target == target], list[Hit]()
        if points and self._pass:
            order = {name: i for i, node in enumerate(self.modules.graph()) for name in node.parameters}
            before = getattr(self._earlier(self._pass), target)
            for name, tensor in sorted(tensors, key=lambda item: order.get(item[0], -1), reverse=target == "gradients"):
                # A norm's running statistics begin at 0 and 1, so only what is not finite says anything of them.
                trained = target == "gradients" or isinstance(tensor, nn.Parameter)
                if covering := [point for point in points if point.covers(name) and (trained or point.of_flaws)]:
                    hits += self._test(covering, name, None, 0, Values(tensor, before.get(name)))
        return hits

    def _test(
        self, points: list[Watchpoint], name: str, module: nn.Module | None, slot: int, values: Values
    ) -> list[Hit]:
        now, hits = self._pass, []
        assert now
        for point in points if self._aside is None else ():
            if point.id not in now.fired and (found := point.test(values)):
                now.fired.add(point.id)
                owner = self.modules.owner(name) if module is None else module
                title = self.modules.title(owner)
                what = {"activations": f"the output of {title}", "weights": f"{name}, in {title},"}
                samples = self._samples(point, values.tensor, now)
                message = (
                    f"Watchpoint {point.id} ({point.condition}) hit at step {now.record.step:,}: "
                    f"{what.get(point.target, f'the gradient of {name}, in {title},')} {found}."
                )
                message += f" It comes from sample{'s' * (len(samples) > 1)} {ranges(samples)}." * bool(samples)
                if point.of_flaws and point.target == "gradients" and not samples:
                    message += " Going on traces it to its op and its samples."
                place = (now.record.step, self.modules.names[owner], name, slot)
                hits.append(Hit(point.id, point.condition, point.target, *place, samples, message))
        return hits

    def _samples(self, point: Watchpoint, tensor: Tensor, now: _Pass) -> list[int]:
        size, rows = now.batch.size, list[int]()
        table = nan_tracing.by_sample(tensor, size) if point.target == "activations" else None
        if table is not None and (mask := point.rows(table)) is not None:
            rows = mask.nonzero().flatten().tolist()
        if point.of_flaws and len(rows) in (0, size) and point.target != "weights":
            # A norm may have spread it. Further up it is still in the rows that brought it.
            earlier = (
                nan_tracing.bad_rows(value, size)
                for value in (*list(now.record.activations.values())[1:], now.batch.data)
            )
            rows = next((found for found in earlier if found), rows)
        return [] if len(rows) == size > 1 else nan_tracing.sample_ids(self._state, now.batch, rows)

    def _reached(self, place: nn.Module | str | None, words: str | None, hits: list[Hit]) -> None:
        now, goal, aside = self._pass, self._goal, self._aside
        assert now
        now.position += 1
        if self.released:
            return
        if aside:
            if now.position >= aside.position or place == UPDATE:
                self._aside, now.fired = None, aside.fired
                self._suspend(aside.suspension, now)
            return
        arrived = goal and (place in self.modules.nodes if goal.module is None else place == goal.module)
        if not hits and not arrived:
            return
        node = self.modules.names[place] if isinstance(place, nn.Module) else None
        where = f"after {self.modules.title(place)}" if isinstance(place, nn.Module) else words
        message = " ".join([*(hit.message for hit in hits), f"Step {now.record.step:,} is suspended {where}."])
        self._note(hits)
        if hits and self._unattended and not self.listening:
            raise Interrupted(Fault(now.record.step, hits[0].message, hits[0].module, hits[0].samples))
        reply = self._history.stamp(Reply(message, samples=[i for hit in hits for i in hit.samples]))
        self._goal, self._control.paused = None, True
        if goal:
            self._command_queue.answer(goal.future, reply)
        self._control.end_steps(reply)
        self._suspend(Suspension(now.record.step, node, message, hits), now)

    def _note(self, hits: list[Hit]) -> None:
        for hit in hits:
            self._history.metrics_log.log(hit.step, self._state.age, "hit", hit.message)
        try:
            self.watchpoints.note(hits) if hits else None
        except WriteFailed as error:
            self._history.log("warning", str(error))

    def _suspend(self, suspension: Suspension, now: _Pass) -> None:
        self._suspension, self.inside = suspension, True
        try:
            while self._suspension:
                if not self._wait():
                    if not self._state.can_repeat_steps:
                        self.released = suspension.step
                        return
                    if self._suspension and not self._control.stopping:
                        self._aside = _Aside(suspension, now.position, now.fired, self._history.journal.last)
                    raise Interrupted
        finally:
            self._suspension, self.inside = None, False
