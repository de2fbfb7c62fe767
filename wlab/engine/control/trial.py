"""`wlab try`: the same steps without an edit and with it. Nothing reaches the disk unless the edit is kept."""

from collections.abc import Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from wlab import frames
from wlab.engine.control.commands import Reply, Restore, Try, Undo
from wlab.engine.control.jobs import Errand, Parts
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


class Trial(Errand):
    phase = "trying"

    def __init__(self, parts: Parts, request: Try, future: Future[Any]) -> None:
        super().__init__(parts)
        keeper, state, edit = parts.keeper, self._state, request.edit
        if not 0 <= request.steps <= MAX_STEPS:
            raise Refused(f"A trial has 0 to {MAX_STEPS:,} steps, not {request.steps:,}.", code="invalid_value")
        if isinstance(edit.change, Restore | Undo):
            raise Refused("Only edits of weights, samples and settings can be tried.", code="cannot_try")
        if parts.controls.stepping or parts.debugger.seeking:
            raise Refused("A `step` is still under way. Wait for it, or use `wlab pause`.", code="busy")
        if request.steps and (stream := state.train.source.stream):
            raise Refused(
                f"The training data is {stream}, which cannot give the same batches twice. Use --steps 0.",
                code="cannot_try",
            )
        keeper.saver.settle()
        preview = keeper.edit(replace(edit, dry_run=True))
        if not preview.changed:
            raise Refused(f"There is nothing to try. {preview.message}", code="nothing_to_try")
        self._request, self._future = request, future
        self._change, self._start = keeper.resolve(edit), keeper.saver.image()
        self._before = (parts.controls.fault, parts.controls.checkpoint_due, keeper.saver.standing)
        self._layout_version = keeper.journal.layout_version
        self._fault: Fault | None = None
        self._work = self._both_arms()
        # No edit can name this version, so none that was chosen on the trial's model can land on the run's.
        keeper.journal.layout_version = -1
        parts.controls.errand, parts.controls.fault = self, None
        parts.evaluator.cancel()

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
        keeper, controls = self._parts.keeper, self._parts.controls
        if not (isinstance(outcome, Outcome) and outcome.kept):
            self._go_back()
            controls.fault, controls.checkpoint_due, keeper.saver.standing = self._before
            keeper.journal.layout_version = self._layout_version
        controls.errand, keeper.history.aside = None, None
        keeper.log("run", outcome.message if isinstance(outcome, Outcome) else str(outcome))
        self._parts.mailbox.answer(self._future, outcome)

    def _go_back(self) -> None:
        self._parts.stepper.recorder.flush()
        self._parts.evaluator.cancel()
        self._parts.evaluator.current = False
        with Transaction() as tx:
            self._state.load(tx, self._start.state(self._state.network.device))
        self._parts.stepper.refresh()

    def _both_arms(self) -> Generator[bool, None, Outcome]:
        parts, state, request = self._parts, self._state, self._request
        keeper, name, baseline, edited = parts.keeper, state.settings.name, Arm(), Arm()
        yield from self._train(baseline, 0)
        self._go_back()
        with Transaction() as tx:
            reply = journal.apply(state, tx, self._change)
        reply.run, reply.step, eval_due = name, state.step, state.eval_due
        parts.stepper.refresh()
        yield from self._train(edited, request.steps)

        kept, notes = request.keep and edited.fault is None, []
        if "eval" not in state.samples:
            notes.append("This run has no evaluation data, so there are no evaluation metrics to compare.")
        if not keeper.exact and request.steps:
            notes.append("The run is not exact, so part of the difference is chance.")
        if kept:
            notes += filter(None, [parts.debugger.taken_back()])
            if state.settings.limit is not None and state.step > state.settings.limit:
                notes.append(f"That is past the limit of {count(state.settings.limit, 'step')}.")
            keeper.journal.layout_version = self._layout_version
            keeper.keep(self._start, eval_due, self._change, reply, request.edit.request_id)
            parts.controls.checkpoint_due = bool(state.settings.checkpoint_every and request.steps)
            parts.controls.paused |= self._before[0] is not None
        fate = (
            f"Kept: the run is at step {state.step:,}." if kept else f"Back at step {self._start.step:,}, without it."
        )
        message = f"Tried for {count(request.steps, 'step')}: {reply.message} {fate}"
        return Outcome(reply, baseline, edited, kept, message, notes)

    def _train(self, arm: Arm, done_before: int) -> Iterator[bool]:
        parts, state, request = self._parts, self._state, self._request
        points = parts.keeper.history.aside = []
        parts.stepper.note_size()
        self._fault, seconds = None, []
        while self._fault is None:
            arm.steps = state.step - self._start.step
            request.done[0] = done_before + arm.steps
            unevaluated = arm.steps == request.steps and "eval" in state.samples and not parts.evaluator.current
            if state.eval_due or unevaluated:
                parts.stepper.recorder.flush()
                parts.evaluator.start()
                yield False
            elif arm.steps < request.steps:
                yield True
                seconds.append(parts.stepper.speedometer.last)
            else:
                break
        parts.stepper.recorder.flush()
        for name in {name for *_, metrics in points for name in metrics if name.startswith("train-")}:
            values = [metrics[name] for *_, metrics in points if name in metrics]
            arm.metrics[name] = sum(values[-_MEAN_OF:]) / len(values[-_MEAN_OF:])
        if self._fault is None:
            arm.metrics |= {name: value for name, value in state.metrics.items() if name.startswith("eval-")}
        arm.parameters, arm.flops = state.network.count_parameters(), state.network.count_flops()
        arm.step_seconds = sorted(seconds)[len(seconds) // 4] if seconds else None
        arm.fault = self._fault and self._fault.in_full
