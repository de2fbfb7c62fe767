"""Carries out the actions of the rules that have fired, at the step boundary and as ordinary commands."""

from collections import deque
from concurrent.futures import Future
from functools import partial
from typing import Any

from wlab.engine.control.commands import Command, Control
from wlab.engine.control.components import Components
from wlab.engine.control.dispatcher import Dispatcher
from wlab.engine.control.rules.conditions import Conditions, Hit
from wlab.engine.control.rules.patience import REFUSALS, Patience
from wlab.engine.edits import skip
from wlab.engine.edits.carry_over import UndoChange
from wlab.engine.edits.from_command import request_of
from wlab.engine.edits.reply import Reply
from wlab.engine.edits.requests import Edit, Firing, Restore, SkipBatch
from wlab.engine.history import editor
from wlab.engine.training.nan_guard import Fault
from wlab.storage import queries
from wlab.storage.database import entry_is_on
from wlab.text import count

MIN_STATE_SPACING = 10  # steps between the recent states that a rewind goes back to
_BUFFERED = ("train-", "tokens-")  # metrics that are recorded only once in a while, unless they are asked for


class RuleRunner:
    def __init__(self, components: Components, dispatcher: Dispatcher) -> None:
        self._components, self._dispatcher = components, dispatcher
        self._history, self._state, self._control = components.history, components.history.state, components.control
        self.conditions = Conditions(components.history)
        self._hits: deque[Hit] = deque()  # that have not been acted on
        self._patience: dict[int, Patience] = {}
        self._active: object = None  # the rules that the recent states are spaced for
        self._metrics_are_new = self._has_arrived = False
        self._rewound_to: int | None = None  # if no update has been made since
        self._state.change_listeners.append(self._changed)

    # What happens in the run

    def add(self, hits: list[Hit]) -> None:
        self._hits.extend(hits)

    def after_step(self) -> None:
        self._rewound_to = self.conditions.excused = None
        if self.conditions.active:
            self._metrics_are_new = True
            if self._control.job is None:
                self._hits.extend(self.conditions.every())

    def after_metrics(self) -> None:
        self._metrics_are_new = bool(self.conditions.active)

    def after_restart(self) -> None:
        """The process may have ended between a step and the rules that were due at it."""
        self._has_arrived = True

    def rescues_from(self, fault: Fault) -> bool:
        """Whether a rule lets the run go on after this fault."""
        hits = self.conditions.at_fault(fault) if fault.non_finite else []
        self._hits.extend(hits)
        return bool(hits) and hits[0].rule.rescues

    def take_skip(self) -> Firing | None:
        """A loop over `run.batches` has left out an update. If a rule has done that, its firing is journalled there."""
        hit = self._hits[0] if self._hits else None
        if hit is None or not (hit.left_out and self._only_skips(hit)):
            return None
        if why := self._patience_of(hit).why_exhausted(hit.firing.step, only_skips=True):
            self._give_up(self._hits.popleft(), why)
            return None
        return self._hits.popleft().firing

    def _changed(self, change: object) -> None:
        if change is None:
            self.conditions.forget_step()
            self._rewound_to = None
        elif isinstance(change, UndoChange) and queries.firings(self._history.database, "id = ?", change.entry):
            self.conditions.excused = self._state.step

    # The boundary

    def is_due(self) -> bool:
        """Whether `act` has something to do."""
        conditions = self.conditions
        conditions.refresh()
        if self._active is not conditions.active:
            self._follow_rules()
        if self._metrics_are_new:
            self._metrics_are_new = False
            if any(name.startswith(_BUFFERED) and name != "train-loss" for name in conditions.names):
                self._components.step_metrics.flush()
            hits = conditions.on_metrics()  # in a job too, so that retraining leaves the same conditions holding
            self._hits.extend(() if self._control.job else hits)
        if self._control.job:
            return False
        if self._has_arrived:
            self._has_arrived = False
            self._hits.extend(filter(self._was_missed, conditions.every()))
        return bool(self._hits)

    def _follow_rules(self) -> None:
        active = self._active = self.conditions.active
        self._patience = {s.id: self._patience[s.id] for s in active if s.id in self._patience}
        self._hits = deque(hit for hit in self._hits if hit.left_out or hit.stored in active)
        back = min((stored.rule.back for stored in active if stored.rule.back), default=None)
        self._history.recent_states.every = back and max(back, MIN_STATE_SPACING)
        self._metrics_are_new = bool(active)

    def _was_missed(self, hit: Hit) -> bool:
        step, path = self._state.step, self._history.metrics_log.lineage.path
        fired = queries.firings(self._history.database, "step = ?", step)
        on_path = (f for f in fired if entry_is_on(path, f.branch, f.entry))
        is_excused = self.conditions.excused is not None
        return step > hit.stored.added_at and not is_excused and all(f.rule != hit.stored.id for f in on_path)

    def act(self) -> None:
        hit = self._hits.popleft()
        rule, only_skips = hit.rule, self._only_skips(hit)
        if why := self._patience_of(hit).why_exhausted(hit.firing.step, only_skips=only_skips):
            self._give_up(hit, why)
        elif only_skips and self._state.task.observed:
            editor.record_firing(self._history, hit.firing, "The script went on without that update.")
        elif only_skips:
            self._send(hit, Edit(SkipBatch(1), firing=hit.firing))
        elif rule.action == "rewind":
            self._rewind(hit)
        elif rule.edit:
            self._edit(hit, Edit(request_of(rule.edit, hit.stored.file_text), firing=hit.firing))
        elif rule.action == "pause":
            self._pause(hit, "Paused.")
        elif rule.action == "stop":
            editor.record_firing(self._history, hit.firing, "Stopping.")
            self._end_steps(hit, "Stopping.")
            self._send(hit, Control("stop"))
        else:
            editor.record_firing(self._history, hit.firing, "Saving a checkpoint.")
            self._send(hit, Control("checkpoint"))

    def _patience_of(self, hit: Hit) -> Patience:
        return self._patience.setdefault(hit.stored.id, Patience(hit.rule))

    def _only_skips(self, hit: Hit) -> bool:
        """A rewind does too if there is nothing to take back: no update has been made since the last one."""
        if hit.rule.action != "rewind":
            return hit.rule.action == "skip"
        return hit.left_out and self._state.step in (self._rewound_to, self._oldest_step)

    @property
    def _oldest_step(self) -> int:
        saved = self._history.checkpoints.on_path(self._history.metrics_log.lineage.path)
        return min((checkpoint.step for checkpoint in saved), default=0)

    def _rewind(self, hit: Hit) -> None:
        state, skip_to = self._state, None
        if state.can_rewind_data:
            skip_to = state.batches.epoch, state.batches.position
            if hit.left_out and not state.task.observed:  # that batch is still the next one
                epoch, position = skip.resolve_skip(state, SkipBatch(1)).position or skip_to
                skip_to = epoch, position
        step = max(self._oldest_step, min(hit.began - 1, state.step) - hit.rule.back)
        self._edit(hit, Edit(Restore(0, step=step, skip_to=skip_to), firing=hit.firing))

    def _edit(self, hit: Hit, edit: Edit) -> None:
        """A `wlab step N` that is under way goes on to its goal, even across a rewind."""
        request, control = edit.request, self._control
        if isinstance(request, SkipBatch) and not self._state.has("position"):
            message = self._dispatcher.leave_out_batches(request.batches or 1).message
            editor.record_firing(self._history, hit.firing, message)
            return
        stepping, control.stepping = control.stepping, None
        self._send(hit, edit)
        control.stepping = stepping

    def _send(self, hit: Hit, command: Command) -> None:
        future: Future[Any] = Future()
        future.add_done_callback(partial(self._answered, hit))
        self._dispatcher.carry_out_now(command, future)

    def _answered(self, hit: Hit, future: Future[Any]) -> None:
        patience = self._patience_of(hit)
        if (error := future.exception()) is None:
            patience.refusals = 0
            if hit.rule.action == "rewind" and not self._only_skips(hit):
                self._rewound_to, self._has_arrived = self._state.step, True
        elif not self._control.stopping:
            patience.refusals += 1
            if hit.rule.rescues or patience.refusals >= REFUSALS:
                self._give_up(hit, f"Its action was refused. {error}")
            else:
                editor.record_firing(self._history, hit.firing, f"Its action was refused. {error}")

    def _give_up(self, hit: Hit, why: str) -> None:
        self._history.rules.give_up(hit.stored.id, why)
        self._control.needs_attention = True
        self._pause(hit, f"{why} So it gives up, and the run is paused. To turn it on again, add it again.")

    def _pause(self, hit: Hit, message: str) -> None:
        editor.record_firing(self._history, hit.firing, message)
        self._end_steps(hit, message)
        self._control.paused, self._control.paused_by_rule = True, hit.stored.id
        self._control.pauses += 1

    def _end_steps(self, hit: Hit, outcome: str) -> None:
        if stepping := self._control.stepping:
            taken = count(self._state.step - stepping.start, "step")
            fired = f"rule {hit.stored.id} ({hit.stored.text}) fired"
            message = f"Took {taken}, and then {fired}. {hit.firing.evidence} {outcome}"
            self._history.write_metrics()
            self._control.end_steps(self._history.stamp(Reply(message, values=dict(self._state.metrics))))
