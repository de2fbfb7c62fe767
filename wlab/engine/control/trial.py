"""`wlab try`: the same steps without an edit and with it. Nothing reaches the disk unless the edit is kept."""

from collections.abc import Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from wlab import frames
from wlab.engine.control.commands import Reply, Restore, Try, Undo
from wlab.engine.control.jobs import Components, Job
from wlab.engine.history import journal
from wlab.engine.training.nan_guard import Fault
from wlab.errors import Refused, WlabError
from wlab.surgery.transaction import Transaction
from wlab.text import count

MAX_STEPS = 1_000_000
_MEAN_OF = 50  # a training metric is reported as its mean over this many last steps


@dataclass
class Arm:
    steps: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    parameters: int = 0
    flops: float = 0.0
    step_seconds: float | None = None  # the lower quartile, which other work on the machine disturbs least
    fault: str | None = None


@dataclass
class Outcome:
    edit: Reply
    baseline: Arm
    edited: Arm
    kept: bool
    message: str
    notes: list[str]


class Trial(Job):
    phase = "trying"

    def __init__(self, components: Components, request: Try, future: Future[Any]) -> None:
        super().__init__(components)
        editor, state, edit = components.editor, self._state, request.edit
        if not 0 <= request.steps <= MAX_STEPS:
            raise Refused(f"A trial has 0 to {MAX_STEPS:,} steps, not {request.steps:,}.", code="invalid_value")
        if isinstance(edit.change, Restore | Undo):
            raise Refused("Only edits of weights, samples and settings can be tried.", code="cannot_try")
        if components.control.stepping or components.debugger.seeking:
            raise Refused("A `step` is still under way. Wait for it, or use `wlab pause`.", code="busy")
        if request.steps and (stream := state.train.source.stream):
            raise Refused(
                f"The training data is {stream}, which cannot give the same batches twice. Use --steps 0.",
                code="cannot_try",
            )
        editor.checkpoint_manager.settle()
        preview = editor.edit(replace(edit, dry_run=True))
        if not preview.changed:
            raise Refused(f"There is nothing to try. {preview.message}", code="nothing_to_try")
        self._request, self._future = request, future
        self._change, self._start = editor.resolve(edit), editor.checkpoint_manager.image()
        self._before = (components.control.fault, components.control.checkpoint_due, editor.checkpoint_manager.standing)
        self._layout_version = editor.journal.layout_version
        self._fault: Fault | None = None
        self._work = self._both_arms()
        # No edit can name this version, so none that was chosen on the trial's model can land on the run's.
        editor.journal.layout_version = -1
        components.control.job, components.control.fault = self, None
        components.evaluator.cancel()

    @property
    def cancelled(self) -> bool:
        return self._request.cancelled.is_set()

    def cancel(self) -> None:
        self._request.cancelled.set()

    def advance(self) -> bool:
        outcome: Outcome | WlabError
        try:
            if self.cancelled:
                raise Refused("The trial was interrupted, and the run is back where it was.", code="interrupted")
            return next(self._work)
        except StopIteration as end:
            outcome = end.value
        except WlabError as error:
            outcome = error
        except Exception as error:  # user code, or a lack of memory
            outcome = Refused(
                f"The trial failed, and the run is back where it was:\n{frames.describe(error)}",
                code="user_code_failed",
            )
        self._end(outcome)
        return False

    def absorbs(self, fault: Fault) -> bool:
        self._fault = fault
        return True

    def abort(self) -> bool:
        self._end(Refused("The run was stopped during the trial, and saved as it was before.", code="interrupted"))
        return True

    def _end(self, outcome: Outcome | WlabError) -> None:
        editor, control = self._components.editor, self._components.control
        if not (isinstance(outcome, Outcome) and outcome.kept):
            self._go_back()
            control.fault, control.checkpoint_due, editor.checkpoint_manager.standing = self._before
            editor.journal.layout_version = self._layout_version
        control.job, editor.history.aside = None, None
        editor.log("run", outcome.message if isinstance(outcome, Outcome) else str(outcome))
        self._components.command_queue.answer(self._future, outcome)

    def _go_back(self) -> None:
        self._components.step_hooks.step_metrics.flush()
        self._components.evaluator.cancel()
        self._components.evaluator.current = False
        with Transaction() as tx:
            self._state.load(tx, self._start.state(self._state.network.device))
        self._components.step_hooks.refresh()

    def _both_arms(self) -> Generator[bool, None, Outcome]:
        components, state, request = self._components, self._state, self._request
        editor, name, baseline, edited = components.editor, state.settings.name, Arm(), Arm()
        yield from self._train(baseline, 0)
        self._go_back()
        with Transaction() as tx:
            reply = journal.apply(state, tx, self._change)
        reply.run, reply.step, eval_due = name, state.step, state.eval_due
        components.step_hooks.refresh()
        yield from self._train(edited, request.steps)

        kept, notes = request.keep and edited.fault is None, []
        if "eval" not in state.samples:
            notes.append("This run has no evaluation data, so there are no evaluation metrics to compare.")
        if not editor.exact and request.steps:
            notes.append("The run is not exact, so part of the difference is chance.")
        if kept:
            notes += filter(None, [components.debugger.taken_back()])
            if state.settings.limit is not None and state.step > state.settings.limit:
                notes.append(f"That is past the limit of {count(state.settings.limit, 'step')}.")
            editor.journal.layout_version = self._layout_version
            editor.keep(self._start, eval_due, self._change, reply, request.edit.request_id)
            components.control.checkpoint_due = bool(state.settings.checkpoint_every and request.steps)
            components.control.paused |= self._before[0] is not None
        fate = (
            f"Kept: the run is at step {state.step:,}." if kept else f"Back at step {self._start.step:,}, without it."
        )
        message = f"Tried for {count(request.steps, 'step')}: {reply.message} {fate}"
        return Outcome(reply, baseline, edited, kept, message, notes)

    def _train(self, arm: Arm, done_before: int) -> Iterator[bool]:
        components, state, request = self._components, self._state, self._request
        points = components.editor.history.aside = []
        components.step_hooks.note_size()
        self._fault, seconds = None, []
        while self._fault is None:
            arm.steps = state.step - self._start.step
            request.done[0] = done_before + arm.steps
            unevaluated = arm.steps == request.steps and "eval" in state.samples and not components.evaluator.current
            if state.eval_due or unevaluated:
                components.step_hooks.step_metrics.flush()
                components.evaluator.start()
                yield False
            elif arm.steps < request.steps:
                yield True
                seconds.append(components.step_hooks.timer.last)
            else:
                break
        components.step_hooks.step_metrics.flush()
        for name in {name for *_, metrics in points for name in metrics if name.startswith("train-")}:
            values = [metrics[name] for *_, metrics in points if name in metrics]
            arm.metrics[name] = sum(values[-_MEAN_OF:]) / len(values[-_MEAN_OF:])
        if self._fault is None:
            arm.metrics |= {name: value for name, value in state.metrics.items() if name.startswith("eval-")}
        arm.parameters, arm.flops = state.network.count_parameters(), state.network.count_flops()
        arm.step_seconds = sorted(seconds)[len(seconds) // 4] if seconds else None
        arm.fault = self._fault and self._fault.in_full
