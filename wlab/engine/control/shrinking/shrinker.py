"""Carries a shrink through the step boundary. Its steps are the run's ordinary ones, so it is not a job."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from wlab import frames
from wlab.engine.control.components import Components
from wlab.engine.control.editing import Editing
from wlab.engine.control.run_control import ShrinkProgress
from wlab.engine.control.shrinking import wording
from wlab.engine.control.shrinking.later_edits import LaterEdits
from wlab.engine.control.shrinking.measurements import Measurements, figures_of
from wlab.engine.control.shrinking.rounds import Rounds
from wlab.engine.edits.reply import Reply
from wlab.engine.edits.requests import Edit, Shrink, Undo
from wlab.engine.edits.shrink import ShrinkChange, Sizes
from wlab.engine.training.evaluation import Evaluated
from wlab.engine.training.nan_guard import Fault
from wlab.engine.training.shrink_goal import ShrinkGoal
from wlab.errors import Refused
from wlab.surgery.shrinking.costs import size_of
from wlab.text import Note, count

_GOES_ON = "It goes on when the run trains. `wlab shrink --cancel` ends it, and `wlab undo` takes it back."


class Journal(Protocol):
    """Where the rounds go: to the run's history, or to a trial's."""

    def apply(self, change: ShrinkChange) -> Reply: ...

    def take_back_last_round(self) -> None: ...


@dataclass
class _Caller:
    """Whoever waits for the end of the shrink."""

    future: Future[Any]
    edit: Edit
    goal: ShrinkGoal
    sizes: Sizes
    replies: list[Reply]  # of the rounds so far
    was_paused: bool


class _GoingBack(NamedTuple):
    """The undo of a round that has cost too much accuracy."""

    undoing: Future[Any]
    later_edits: LaterEdits
    branch: int  # that it has started


class Shrinker:
    def __init__(self, components: Components, editing: Editing) -> None:
        self._components, self._editing = components, editing
        self._history, self._state, self._control = components.history, components.history.state, components.control
        self.show_progress: Callable[[ShrinkProgress], object] = lambda progress: None  # while a round is chosen
        self._caller: _Caller | None = None
        self._resolving: Future[Any] | None = None
        self._is_abandoned = False
        self._waits_at = -1  # the revision at which the accuracy was too low for the next round, or unknown
        self._went_back_from: ShrinkGoal | None = None
        self._going_back: _GoingBack | None = None

    def abandon(self, future: Future[Any]) -> None:
        """From any thread. A shrink whose caller has gone stops only if it has not changed anything yet."""
        self._is_abandoned |= future is self._resolving

    # Starting

    def start(self, edit: Edit, request: Shrink, future: Future[Any]) -> Reply | None:
        """Returns None if the reply is sent later."""
        if earlier := self._history.check_safeguards(edit):
            return earlier
        if request.cancel:
            return self._cancel(edit)
        if request.steps and self._control.stepping and not (edit.firing or edit.dry_run):
            raise Refused("A `step` is still under way. Wait for it, or use `wlab pause`.", code="busy")
        sizes = Sizes(self._state)
        change, evaluated = self.resolve(request, future, whole=edit.dry_run)
        if not change.removals:
            return self._history.stamp(replace(sizes.describe(change.report), changed=False, dry_run=edit.dry_run))
        if edit.dry_run and request.steps:
            change.report.notes.append("This is an estimate: each round chooses anew, by the importance at its step.")
        reply = self._editing.edit(edit, change)
        if change.goal is None:
            if not edit.dry_run:
                self._chart(evaluated)
            return reply
        self._caller = _Caller(future, edit, change.goal, sizes, [reply], self._control.paused and not edit.firing)
        if not edit.firing:
            self._control.train_on()
        return None

    def resolve(self, request: Shrink, future: Future[Any], *, whole: bool = False) -> tuple[ShrinkChange, Evaluated]:
        """The first round, which is the only one if there are no steps, and the evaluation after such a one."""
        if self._state.shrink or self._went_back_from:
            raise Refused(f"Another shrink is under way. {_GOES_ON}", code="busy")
        self._resolving, self._is_abandoned = future, False
        try:
            with self._rounds(None) as (rounds, _):
                goal = rounds.goal(request)
                return rounds.first(goal) if request.steps and not whole else rounds.whole(goal), rounds.evaluated
        finally:
            self._resolving, self._is_abandoned = None, False

    @contextmanager
    def _rounds(self, goal: ShrinkGoal | None) -> Iterator[tuple[Rounds, Measurements]]:
        with closing(Measurements(self._components, self._check, goal)) as measurements:
            yield Rounds(self._history, measurements, self._check, self._show), measurements

    def _check(self) -> None:
        if self._control.stopping or self._is_abandoned:
            raise Refused("The shrink was interrupted, and nothing was changed.", code="interrupted")

    def _show(self, goal: ShrinkGoal) -> None:
        self.show_progress(ShrinkProgress.of(self._state, goal))

    def _cancel(self, edit: Edit) -> Reply:
        if (goal := self._state.shrink) is None:
            return self._history.stamp(Reply("No shrink is under way.", changed=False, dry_run=edit.dry_run))
        what = f"the shrink, with the model at {wording.share_of(goal, self._size(goal))}."
        report = Reply(notes=["`wlab undo` takes it all back."]).describe("Ended", "end", what)
        reply = self._editing.edit(edit, ShrinkChange(None, report=report))
        if not edit.dry_run:
            self._release(f"it was cancelled. {reply.message}", pause=True)
        return reply

    def _size(self, goal: ShrinkGoal) -> float:
        return size_of(self._state.network, goal.measure)

    # The boundary

    @property
    def is_due(self) -> bool:
        """Whether `advance` has something to do."""
        state, goal = self._state, self._state.shrink
        if self._went_back_from:
            return True
        if goal is None:
            return False
        if (done := state.step - goal.start_step) >= goal.steps:
            return self._waits_at != state.revision
        if not goal.has_rounds or done < goal.round_steps[goal.rounds_done]:
            return False
        return goal.max_drop is None or (done in goal.round_steps and self._waits_at != state.revision)

    def notice_interruption(self) -> None:
        """Call this at each boundary and in a suspended step. It answers the caller if the run has stopped short."""
        control = self._control
        if self._going_back and self._going_back.branch != self._history.metrics_log.branch:
            self.forget_going_back()
            self._release("the run went to another point.", pause=True)
        if self._going_back and control.paused and not (control.job or control.fault or control.stopping):
            self.advance()  # what is left takes no step
        if self._caller is None or (self._went_back_from and not (control.stopping or control.fault)):
            return
        if control.fault:
            self._release(f"the run stopped at a fault. {control.fault.in_full}", code="fault")
        elif self._state.shrink is None or self._state.shrink.start_step != self._caller.goal.start_step:
            self._release("the run went back to before it.", pause=True)
        elif suspension := self._components.debugger.suspension:
            self._release(f"a step was suspended. {suspension.message} {_GOES_ON}")
        elif control.paused and not (control.stepping or self._caller.edit.firing):
            self._release(f"the run was paused. {_GOES_ON}")

    def forget_going_back(self) -> None:
        self._went_back_from, self._going_back, self._waits_at = None, None, -1

    def close(self) -> None:
        ended = (
            "the script ended" if self._state.task.observed and not self._control.stopping else "the run was stopped"
        )
        self._release(f"{ended}. It goes on if the run is resumed.")

    def _release(self, why: str, *, code: str = "interrupted", pause: bool = False) -> None:
        caller, self._caller = self._caller, None
        if caller is None:
            return
        goal = caller.goal
        done = f"{min(max(0, self._state.step - goal.start_step), goal.steps):,} of {count(goal.steps, 'step')}"
        where = f"After {done}, with the model at {wording.share_of(goal, self._size(goal))}"
        self._components.command_queue.answer(caller.future, Refused(f"{where}, the shrink stopped: {why}", code=code))
        if pause and caller.was_paused:
            self._control.pause()

    def advance(self) -> None:
        try:
            self.advance_in(self)
        except Exception as error:  # the user's data or model, or a lack of memory or disk space
            self.forget_going_back()
            if not self._control.stopping:
                fault = Fault.of(self._state.step, f"Shrinking at step {self._state.step:,}", error)
                advice = "`wlab resume` tries that again, and `wlab shrink --cancel` ends the shrink."
                if frames.out_of_memory(error):
                    fault = replace(fault, message="There is not enough memory for the next round of the shrink.")
                self._control.fail(replace(fault, message=f"{fault.message}\n{advice}", skippable=False))

    def advance_in(self, journal: Journal) -> Reply | None:
        """Take the next round, or end the shrink. Returns the outcome if it has ended."""
        state, goal = self._state, self._went_back_from or self._state.shrink
        assert goal
        notes: list[str] = []
        if self._going_back:
            going_back, self._going_back = self._going_back, None
            self._components.command_queue.send_answers()
            left = going_back.undoing.result(0).checkpoint
            text = f"The run has gone back to step {state.step:,}, where that size was last checked."
            notes = [Note(text, "shrink_went_back"), *going_back.later_edits.make_again(self._editing, left)]
        with self._rounds(goal) as (rounds, measurements):
            has_ended = state.step - goal.start_step >= goal.steps
            evaluated = Evaluated({})
            if goal.max_drop is not None or not goal.has_rounds:
                evaluated = measurements.evaluate()
            accuracy = figures_of(evaluated).get("accuracy")  # None until a resumed script has evaluated again
            if not (self._went_back_from or goal.allows(accuracy)):
                self._waits_at = state.revision
                if has_ended and accuracy is not None:
                    journal.take_back_last_round()
                    self._went_back_from = goal
                return None
            if goal.has_rounds and not self._went_back_from:
                reply = journal.apply(rounds.next(goal))
                if self._caller and journal is self:
                    self._caller.replies.append(reply)
                return None
            after = figures_of(evaluated) | measurements.inference_time()
        is_too_costly, self._went_back_from = self._went_back_from is not None, None
        report = wording.outcome(state, goal, self._size(goal), after, too_costly=is_too_costly)
        report.notes += [note for code, note in measurements.notes.items() if code == "no_eval_data"] + notes
        reply = journal.apply(ShrinkChange(None, report=report)) if state.shrink else replace(report, changed=False)
        self._chart(evaluated)
        if journal is self:
            self._answer(reply, went_back=is_too_costly)
        return reply

    def apply(self, change: ShrinkChange) -> Reply:
        return self._editing.edit(Edit(Shrink(), user=self._caller.edit.user if self._caller else ""), change)

    def take_back_last_round(self) -> None:
        future: Future[Any] = Future()
        request = Undo(confirmed=True, last_round=True)
        later_edits = LaterEdits(self._history)
        self._editing.undo(Edit(request), request, future)
        self._going_back = _GoingBack(future, later_edits, self._history.metrics_log.branch)

    def _chart(self, evaluated: Evaluated) -> None:
        if evaluated.charted:
            self._components.step_metrics.record_now(evaluated.charted)

    def _answer(self, reply: Reply, *, went_back: bool) -> None:
        caller, self._caller = self._caller, None
        if caller is None:
            return
        with_removals = [each for each in caller.replies if each.layers][: -1 if went_back else None]
        notes = reply.notes + (with_removals[-1].notes if with_removals else [])
        reply = self._history.stamp(caller.sizes.describe(replace(reply, notes=notes)))
        reply.checkpoint = caller.replies[0].checkpoint if reply.changed else None
        if caller.edit.request_id:
            self._history.completed_replies[caller.edit.request_id] = reply
        self._history.write_metrics()
        if caller.was_paused:
            self._control.pause()
        self._components.command_queue.answer(caller.future, reply)
