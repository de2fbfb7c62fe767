"""Work that takes over the step boundary for a while, as a recovery does."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from wlab.engine.training.nan_guard import Fault
from wlab.errors import Refused
from wlab.text import count

if TYPE_CHECKING:
    from wlab.engine.control.command_queue import Mailbox
    from wlab.engine.control.debugger import Debugger
    from wlab.engine.control.run_control import Controls
    from wlab.engine.history.editor import Keeper
    from wlab.engine.training.evaluation import Evaluator
    from wlab.engine.training.step_hooks import Stepper


@dataclass(frozen=True)
class Parts:
    """The parts of a run, for whatever acts on it between two steps."""

    keeper: "Keeper"
    controls: "Controls"
    stepper: "Stepper"
    evaluator: "Evaluator"
    mailbox: "Mailbox"
    debugger: "Debugger"


@dataclass
class Route:
    """What is left to do after loading a checkpoint: train to each stop and visit it, then train to `step`.

    A stop has a `step`, and `eval_due` if it comes ahead of that step's evaluation. Usually it is a journal entry.
    """

    stops: deque[Any]
    step: int
    visit: Callable[[Any], object]


class Errand:
    phase: str  # for the status

    @property
    def cancelled(self) -> bool:
        return False

    def __init__(self, parts: Parts) -> None:
        self._parts, self._state = parts, parts.keeper.state

    def advance(self) -> bool:
        """Do the next thing. True if that is a step."""
        raise NotImplementedError

    def absorbs(self, fault: Fault) -> bool:
        """Whether this fault is the errand's own business, and not the run's."""
        return False

    def abort(self) -> bool:
        """The run is about to close. Returns whether its state is fit to be saved."""
        raise NotImplementedError


class Recovery(Errand):
    """Retrains steps that are on record already."""

    phase = "recovering"

    def __init__(self, parts: Parts, route: Route, then: Callable[[bool], object] = lambda arrived: None) -> None:
        """`then` is called once: on arriving, or when something gets in the way."""
        super().__init__(parts)
        self._route, self._then = route, [then]
        self._long = route.step > self._state.step
        parts.controls.errand, parts.keeper.history.muted = self, True
        parts.stepper.refresh()
        if self._long:
            edits = count(len(route.stops), "edit")
            parts.keeper.log("run", f"Recovering: retraining to step {route.step:,}, with {edits} on the way.")

    def advance(self) -> bool:
        parts, state, route = self._parts, self._state, self._route
        stop = route.stops[0] if route.stops else None
        parts.controls.checkpoint_due = False
        if stop and stop.step == state.step and (stop.eval_due or not state.eval_due):
            parts.stepper.recorder.flush()
            try:
                route.visit(stop)
            except Refused as error:  # with --resume, the model file may have changed
                fault = Fault.of(state.step, f"Applying edit {stop.id} again", error)
                self.absorbs(fault)
                parts.controls.fail(replace(fault, skippable=False))
                return False
            route.stops.popleft()
            parts.stepper.refresh()
        elif not stop and state.step >= route.step:
            parts.stepper.recorder.flush()
            parts.controls.errand, parts.keeper.history.muted = None, False
            if self._long:
                parts.keeper.log("run", f"Recovered to step {state.step:,}.")
            self._tell(arrived=True)
        elif state.eval_due:
            parts.stepper.recorder.flush()
            parts.evaluator.start()
        else:
            return True
        return False

    def absorbs(self, fault: Fault) -> bool:
        self._tell(arrived=False)
        return False

    def abort(self) -> bool:
        self._tell(arrived=False)
        return False  # the journal is ahead of the state, and already holds all that there is to keep

    def _tell(self, *, arrived: bool) -> None:
        if self._then:
            self._then.pop()(arrived)
