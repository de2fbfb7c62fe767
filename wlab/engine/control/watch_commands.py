"""Adds and removes watchpoints."""

from collections.abc import Sequence
from dataclasses import replace

from wlab.engine.control.commands import Watch
from wlab.engine.edits.reply import Reply
from wlab.engine.history.run_history import RunHistory
from wlab.engine.inspection.module_graph import ROOT, parameters_of
from wlab.engine.inspection.step_watcher import StepWatcher
from wlab.engine.inspection.watchpoints import TARGETS, Watchpoint, parse_condition
from wlab.engine.training.task import has_replicas
from wlab.errors import Refused
from wlab.surgery.sharding.network import RUNNING_ALONE
from wlab.text import Note, count, suggest

_REPLICATED = (
    "nn.DataParallel gives each replica a part of the batch, so only nan, inf, nonfinite, `max >`, `min <` and "
    "`absmax >` are tested on activations. A hit suspends the step before its update."
)
_ON_RANKS = "Each rank tests its own tensors, and a hit suspends the step on all ranks before its update."


class WatchCommands:
    def __init__(self, history: RunHistory, watcher: StepWatcher, *, on_ranks: bool) -> None:
        self._history = history
        self._state = history.state
        self._watchpoints = history.watchpoints
        self._watcher = watcher
        self._on_ranks = on_ranks

    def carry_out(self, command: Watch) -> Reply:
        if command.condition is None:
            reply = self._remove(command.remove)
        else:
            reply = self._add(self._resolve(command, command.condition))
        if reply.changed:
            self._history.log("run", reply.message)
        return reply

    def _remove(self, ids: Sequence[int] | None) -> Reply:
        points = self._watchpoints.all
        known = {point.id for point in points}
        if (missing := next((i for i in ids or () if i not in known), None)) is not None:
            raise Refused(f"There is no watchpoint {missing}. See `wlab watch list`.", code="no_such_watchpoint")
        removed = [point for point in points if ids is None or point.id in ids]
        self._watchpoints.replace([point for point in points if point not in removed])
        what = str(removed[0]) if len(removed) == 1 else count(len(removed), "watchpoint")
        return Reply(f"Removed {what}.", changed=bool(removed))

    def _add(self, new: Watchpoint) -> Reply:
        if existing := next((point for point in self._watchpoints.all if replace(point, id=0) == new), None):
            reply = Reply(f"Already there: {existing}.", changed=False, values={"id": existing.id})
        else:
            added = self._watchpoints.add(new)
            reply = Reply(f"Added {added}.", values={"id": added.id})
        if self._is_replicated and new.target == "activations":
            reply.notes.append(Note(_REPLICATED, "replicated_model"))
        if self._on_ranks:
            reply.notes.append(_ON_RANKS)
        if self._state.network.compiled and new.target == "activations":
            reply.notes.append("The model is compiled, so its activations are watched in an extra, eager pass.")
        return reply

    def _resolve(self, command: Watch, condition: str) -> Watchpoint:
        target = command.target.strip().lower().removesuffix("s") + "s" if command.target else TARGETS[0]
        if target not in TARGETS:
            raise Refused(
                f"{command.target[:40]!r} cannot be watched. {suggest(target, TARGETS)}", code="invalid_value"
            )
        if target == "activations" and self._state.sharded and self._state.network.compiled:
            raise Refused(
                f"The activations of a compiled model are watched in an extra pass, and {RUNNING_ALONE}. "
                "Watch its gradients or weights.",
                code="unsupported_by_run",
            )
        parameters, modules = parameters_of(self._state.network), self._watcher.modules
        name = command.module.strip()
        if command.layer is not None:
            name = self._state.network.layer(command.layer).name or ROOT
        elif name not in parameters or target == "activations":
            name = ROOT if name in ("", "*") else modules.names[modules.find(name)]
        new = Watchpoint(0, parse_condition(condition), target, name)
        if target != "activations" and not any(map(new.covers, parameters)):
            raise Refused(
                f"{name} has no parameters, so it has no {target} to watch. Watch its activations.",
                code="invalid_value",
            )
        return new

    @property
    def _is_replicated(self) -> bool:
        return self._state.task.is_replicated or any(map(has_replicas, self._state.task.model.modules()))
