"""`wlab try`: the same steps without an edit and with it. Nothing reaches the disk unless the edit is kept."""

from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from wlab import frames
from wlab.engine.control.commands import Try
from wlab.engine.control.components import Components
from wlab.engine.control.jobs import Job
from wlab.engine.edits import changes
from wlab.engine.edits.reply import Reply
from wlab.engine.history import editor
from wlab.engine.training.nan_guard import Fault
from wlab.errors import Refused, WlabError
from wlab.surgery.rollback.waiting_for_memory import repeat_until_it_fits
from wlab.text import Note, count

MAX_STEPS = 1_000_000
_MEAN_OF = 50  # a training metric is reported as its mean over this many last steps


@dataclass
class Arm:
    """One side of a trial: without the edit, or with it."""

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
        self._components = components
        self._history, self._state = components.history, components.history.state
        self._request, self._future = request, future
        self._check()
        request.steps_total = 2 * request.steps
        history, control = self._history, components.control
        history.checkpoints.wait()  # so that none joins the index while the state is the trial's
        self._change = changes.resolve(self._state, request.edit.request)
        self._start = history.checkpoints.copy_state()
        self._start_graph = self._state.network.graph
        self._fault_before, self._checkpoint_was_due = control.fault, control.checkpoint_due
        self._layout_version = history.journal.layout_version
        self._work = self._both_arms()
        self._training = False  # an arm is under way
        self._fault: Fault | None = None  # of that arm
        self._step_seconds: list[float] = []
        # No edit can name this version, so an edit that was chosen on the trial's model is refused afterwards.
        history.journal.layout_version = -1
        control.job, control.fault = self, None
        components.evaluator.cancel()

    def _check(self) -> None:
        request, components = self._request, self._components
        if not 0 <= request.steps <= MAX_STEPS:
            raise Refused(f"A trial has 0 to {MAX_STEPS:,} steps, not {request.steps:,}.", code="invalid_value")
        if not (row := request.edit.request.row).can_be_tried:
            raise Refused(
                f"`wlab {row.command}` cannot be tried. Try an edit of weights, samples or settings.", code="cannot_try"
            )
        if components.control.stepping or components.debugger.running_to_node:
            raise Refused("A `step` is still under way. Wait for it, or use `wlab pause`.", code="busy")
        if request.steps and (stream := self._state.train.source.stream):
            raise Refused(
                f"The training data is {stream}, which cannot give the same batches twice. Use --steps 0.",
                code="cannot_try",
            )
        dry_run = replace(request.edit, dry_run=True)
        self._history.check_safeguards(dry_run)
        preview = editor.apply_edit(self._history, dry_run)
        if not preview.changed:
            raise Refused(f"There is nothing to try. {preview.message}", code="nothing_to_try")

    @property
    def cancelled(self) -> bool:
        return self._request.cancelled.is_set()

    def cancel(self) -> None:
        self._request.cancelled.set()

    @property
    def _steps_done(self) -> int:
        return self._state.step - self._start.step

    @property
    def wants_step(self) -> bool:
        if not self._training or self.cancelled or self._fault or self._state.eval_due:
            return False
        return self._steps_done < self._request.steps

    def after_step(self, seconds: float) -> None:
        self._step_seconds.append(seconds)
        self._request.steps_done += 1

    def advance(self) -> None:
        outcome: Outcome | WlabError
        try:
            if self.cancelled:
                raise Refused("The trial was interrupted, and the run is back where it was.", code="interrupted")
            next(self._work)
            return
        except StopIteration as end:
            outcome = end.value
        except WlabError as error:
            outcome = error
        except Exception as error:  # user code, or a lack of memory
            outcome = Refused(
                f"The trial failed, and the run is back where it was:\n{frames.describe(error)}",
                code="out_of_memory" if frames.out_of_memory(error) else "user_code_failed",
            )
        self._end(outcome)

    def handle_fault(self, fault: Fault) -> bool:
        self._fault = fault
        return True

    def abort(self) -> bool:
        self._end(Refused("The run was stopped during the trial, and saved as it was before.", code="interrupted"))
        return True

    def _end(self, outcome: Outcome | WlabError) -> None:
        history, control = self._history, self._components.control
        if not (isinstance(outcome, Outcome) and outcome.kept):
            self._go_back()
            control.fault, control.checkpoint_due = self._fault_before, self._checkpoint_was_due
            history.journal.layout_version = self._layout_version
        control.job = None
        self._start = self._start._replace(tensors={})  # so that their memory goes back to the system now
        history.checkpoints.note_memory_use()
        history.metrics_log.aside = None
        history.log("run", outcome.message if isinstance(outcome, Outcome) else str(outcome))
        self._components.command_queue.answer(self._future, outcome)

    def _go_back(self) -> None:
        """This must not fail for lack of memory, so it frees the gradients first and runs no forward pass."""
        self._components.evaluator.forget()
        self._state.network.model.zero_grad()
        repeat_until_it_fits(self._load_start)
        self._state.revision = self._start.revision  # a checkpoint that held the state then holds it again

    def _load_start(self) -> None:
        saved = self._start.state_dict(self._state.device)
        saved["network"]["graph"] = self._start_graph
        with self._history.transaction() as tx:
            self._state.load_state_dict(saved, tx)

    def _both_arms(self) -> Generator[None, None, Outcome]:
        state, request = self._state, self._request
        name = state.settings.name
        baseline = yield from self._train_arm()
        self._go_back()
        request.steps_done = request.steps
        with self._history.transaction() as tx:
            reply = changes.apply(state, tx, self._change)
        reply.run, reply.step = name, state.step
        eval_due = state.eval_due
        edited = yield from self._train_arm()

        notes: list[str] = []
        if "eval" not in state.samples:
            text = "This run has no evaluation data, so there are no evaluation metrics to compare."
            notes.append(Note(text, "no_eval_data"))
        if not self._history.exact and request.steps:
            notes.append(Note("The run is not exact, so part of the difference is chance.", "not_exact"))
        kept = request.keep and edited.fault is None
        if kept:
            notes += self._keep(reply, eval_due)
            ending = f"The edit is kept, and the run is at step {state.step:,}."
        else:
            ending = f"The run is back at step {self._start.step:,}, without the edit."
        message = f"Tried for {count(request.steps, 'step')}: {reply.message} {ending}"
        return Outcome(reply, baseline, edited, kept, message, notes)

    def _keep(self, reply: Reply, eval_due: bool) -> list[str]:
        """Journal the edit at the step where it was made, and record the metrics since then. Returns notes."""
        state, history, control = self._state, self._history, self._components.control
        notes = self._components.debugger.drop_interrupted_step()
        if state.settings.limit is not None and state.step > state.settings.limit:
            notes.append(f"That is past the limit of {count(state.settings.limit, 'step')}.")
        history.journal.layout_version = self._layout_version
        points = history.metrics_log.aside or []
        history.metrics_log.aside = None
        editor.record_edit(history, self._change, reply, self._request.edit, before=self._start, eval_due=eval_due)
        for point in points:
            history.metrics_log.record(*point)
        control.checkpoint_due = bool(state.settings.checkpoint_every and self._request.steps)
        if self._fault_before is not None:
            control.paused = True
        return notes

    def _train_arm(self) -> Generator[None, None, Arm]:
        """Train one arm, yielding while the run steps or evaluates. It ends with an evaluation, or at a fault."""
        state, evaluator = self._state, self._components.evaluator
        points = self._history.metrics_log.aside = []
        self._components.step_metrics.record_size()
        self._fault = None
        self._step_seconds = []
        self._training = True
        while self._fault is None:
            finished = self._steps_done >= self._request.steps
            if state.eval_due or (finished and "eval" in state.samples and not evaluator.current):
                evaluator.start()
            elif finished:
                break
            yield
        self._training = False

        arm = Arm(self._steps_done, parameters=state.count_parameters(), flops=state.network.count_flops())
        for name in {name for *_, metrics in points for name in metrics if name.startswith("train-")}:
            values = [metrics[name] for *_, metrics in points if name in metrics][-_MEAN_OF:]
            arm.metrics[name] = sum(values) / len(values)
        if self._fault:
            arm.fault = self._fault.in_full
        else:
            arm.metrics |= {name: value for name, value in state.metrics.items() if name.startswith("eval-")}
        if self._step_seconds:
            arm.step_seconds = sorted(self._step_seconds)[len(self._step_seconds) // 4]
        return arm
