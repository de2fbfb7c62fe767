"""Work that takes over the step boundary for a while, as a recovery does."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from wlab.engine.training.nan_guard import Fault
from wlab.errors import Refused
from wlab.text import count

if TYPE_CHECKING:
    from wlab.engine.control.command_queue import CommandQueue
    from wlab.engine.control.debugger import Debugger
    from wlab.engine.control.run_control import RunControl
    from wlab.engine.history.editor import Editor
    from wlab.engine.training.evaluation import Evaluator
    from wlab.engine.training.step_hooks import StepHooks


@dataclass(frozen=True)
class Components:
    """The parts of a run, for whatever acts on it between two steps."""

    editor: "Editor"
    control: "RunControl"
    step_hooks: "StepHooks"
    evaluator: "Evaluator"
    command_queue: "CommandQueue"
    debugger: "Debugger"


@dataclass
class RecoveryPlan:
    """What is left to do after loading a checkpoint: train to each stop and visit it, then train to `step`.

    A stop has a `step`, and `eval_due` if it comes ahead of that step's evaluation. Usually it is a journal entry.
    """

    stops: deque[Any]
    step: int
    visit: Callable[[Any], object]


class Job:
    phase: str  # for the status

    @property
    def cancelled(self) -> bool:
        return False

    def __init__(self, components: Components) -> None:
        self._components, self._state = components, components.editor.state

    def advance(self) -> bool:
        """Do the next thing. True if that is a step."""
        raise NotImplementedError

    def absorbs(self, fault: Fault) -> bool:
        """Whether this fault is the errand's own business, and not the run's."""
        return False

    def abort(self) -> bool:
        """The run is about to close. Returns whether its state is fit to be saved."""
        raise NotImplementedError


class Recovery(Job):
    """Retrains steps that are on record already."""

    phase = "recovering"

    def __init__(
        self, components: Components, plan: RecoveryPlan, then: Callable[[bool], object] = lambda arrived: None
    ) -> None:
        """`then` is called once: on arriving, or when something gets in the way."""
        super().__init__(components)
        self._plan, self._then = plan, [then]
        self._long = plan.step > self._state.step
        components.control.job, components.editor.history.muted = self, True
        components.step_hooks.refresh()
        if self._long:
            edits = count(len(plan.stops), "edit")
            components.editor.log("run", f"Recovering: retraining to step {plan.step:,}, with {edits} on the way.")

    def advance(self) -> bool:
        components, state, plan = self._components, self._state, self._plan
        stop = plan.stops[0] if plan.stops else None
        components.control.checkpoint_due = False
        if stop and stop.step == state.step and (stop.eval_due or not state.eval_due):
            components.step_hooks.step_metrics.flush()
            try:
                plan.visit(stop)
            except Refused as error:  # with --resume, the model file may have changed
                fault = Fault.of(state.step, f"Applying edit {stop.id} again", error)
                self.absorbs(fault)
                components.control.fail(replace(fault, skippable=False))
                return False
            plan.stops.popleft()
            components.step_hooks.refresh()
        elif not stop and state.step >= plan.step:
            components.step_hooks.step_metrics.flush()
            components.control.job, components.editor.history.muted = None, False
            if self._long:
                components.editor.log("run", f"Recovered to step {state.step:,}.")
            self._tell(arrived=True)
        elif state.eval_due:
            components.step_hooks.step_metrics.flush()
            components.evaluator.start()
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
