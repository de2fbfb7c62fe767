"""Whether a run is to train: pauses, `step N`, the step limit and faults."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from wlab.engine.control.command_queue import CommandQueue
from wlab.engine.control.jobs import Job
from wlab.engine.edits.reply import Reply
from wlab.engine.history.run_history import RunHistory
from wlab.engine.training.nan_guard import Fault
from wlab.engine.training.shrink_goal import ShrinkGoal
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.surgery.shrinking.costs import size_of
from wlab.text import count


@dataclass
class Stepping:
    """A `step N` that is under way."""

    future: Future[Any]
    start: int
    end: int


class ShrinkProgress(NamedTuple):
    measure: str
    share: float  # of the size at the start, now
    target: float
    steps_done: int
    steps: int

    @classmethod
    def of(cls, state: State, goal: ShrinkGoal) -> "ShrinkProgress":
        share = size_of(state.network, goal.measure) / (goal.start_size or 1)
        return cls(goal.measure, share, goal.share, min(state.step - goal.start_step, goal.steps), goal.steps)


class RunControl:
    """A fault is not a pause: when one clears, the run does what the user last asked of it."""

    def __init__(self, history: RunHistory, command_queue: CommandQueue, *, paused: bool) -> None:
        self._history, self._state, self._command_queue = history, history.state, command_queue
        self.paused = paused
        self.stepping: Stepping | None = None
        self.fault: Fault | None = None
        self.pauses = 0  # how many times a pause was requested
        self.paused_by_rule: int | None = None
        self.needs_attention = False  # a rule has given up, which ends an unattended run
        self.job: Job | None = None
        self.stopping = self.checkpoint_due = False
        self.checkpoint_requested = False  # by a signal. Unlike `checkpoint_due`, it outlasts a job
        self.kept_trial_at: tuple[int, int] | None = None  # its journal entry, and the step at which it ended

    @property
    def at_limit(self) -> bool:
        """A shrink takes its steps whatever the limit."""
        limit = self._state.settings.limit
        return limit is not None and self._state.step >= limit and self._state.shrink is None

    def pause(self) -> Reply:
        self.pauses += 1
        running = not self.paused or self.stepping is not None
        if not self.paused:
            self.paused = True
            self._history.log("run", "Paused.")
        self.interrupt_steps("the run was paused.")
        return Reply("Paused." if running else "Already paused.", changed=running)

    def require_steps_left(self) -> None:
        if self.at_limit and self.fault is None:
            raise Refused(
                f"The run is at its limit of {count(self._state.settings.limit or 0, 'step')}. "
                "Lift it with `wlab set steps-left=none`, or set a number, and then resume.",
                code="at_step_limit",
            )

    def resume(self) -> Reply:
        self.require_steps_left()
        if not self.paused and self.fault is None:
            return Reply("Already training.", changed=False)
        self.train_on()
        self.interrupt_steps("the run was resumed.")
        self._history.log("run", "Resumed.")
        return Reply("Resumed.")

    def train_on(self) -> None:
        self.paused, self.fault, self.paused_by_rule = False, None, None
        self.needs_attention = False

    def fail(self, fault: Fault) -> None:
        self.fault = fault
        self._history.log("fault", fault.in_full)
        self.interrupt_steps(f"the run stopped at a fault. {fault.in_full}", code="fault")

    def leave_head(self, why: str) -> None:
        """Call this after an undo or a restore. It clears a fault, and leaves a run that had one paused."""
        self.interrupt_steps(why)
        if self.fault is not None:
            self.paused = True
        self.fault = None
        self.checkpoint_due = False

    def enter_stepping(self) -> None:
        """A `step` command begins. The run will then stand still for that, and no longer for a fault or a rule."""
        self.paused, self.fault, self.paused_by_rule = True, None, None

    def start_steps(self, steps: int, future: Future[Any]) -> None:
        if steps < 1:
            raise Refused(f"Cannot take {steps} steps. Give 1 or more.", code="invalid_value")
        self.enter_stepping()
        self.stepping = Stepping(future, self._state.step, self._state.step + steps)

    def finish_steps(self) -> None:
        state, stepping = self._state, self.stepping
        assert stepping
        self.stepping = None
        reply = Reply(f"Took {count(state.step - stepping.start, 'step')}, and paused.", values=dict(state.metrics))
        self._command_queue.answer(stepping.future, self._history.stamp(reply))

    def end_steps(self, reply: Reply) -> None:
        """End a `step N` early with this reply, because the debugger has suspended a step. That is not an error."""
        stepping, self.stepping = self.stepping, None
        if stepping:
            self._command_queue.answer(stepping.future, reply)

    def interrupt_steps(self, why: str, code: str = "interrupted") -> None:
        stepping, self.stepping = self.stepping, None
        if stepping:
            done = f"{self._state.step - stepping.start:,} of {count(stepping.end - stepping.start, 'step')}"
            self._command_queue.answer(stepping.future, Refused(f"After {done}, {why}", code=code))
