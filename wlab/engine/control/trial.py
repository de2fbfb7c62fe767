"""`wlab try`: the same steps without an edit and with it. Nothing reaches the disk unless the edit is kept."""

from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from wlab import frames
from wlab.engine.control.commands import Try
from wlab.engine.control.components import Components
from wlab.engine.control.jobs import PAST_THE_LOOP, Job
from wlab.engine.control.shrinking.shrinker import Shrinker
from wlab.engine.control.shrinking.tried_rounds import TriedRounds
from wlab.engine.data.step_samples import StepSamples
from wlab.engine.edits import changes
from wlab.engine.edits.changes import Change
from wlab.engine.edits.reply import Reply
from wlab.engine.edits.requests import Shrink
from wlab.engine.edits.shrink import ShrinkChange, Sizes
from wlab.engine.history import editor
from wlab.engine.training.nan_guard import Fault
from wlab.errors import Refused, WlabError
from wlab.storage.checkpoint_files import StateCopy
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
    steps: int  # of each side
    script_steps: int = 0
    same_inputs: bool | None = None


class Trial(Job):
    phase = "trying"

    def __init__(self, components: Components, shrinker: Shrinker, request: Try, future: Future[Any]) -> None:
        self._components, self._shrinker = components, shrinker
        self._history, self._state = components.history, components.history.state
        self._request, self._future = request, future
        self._steps = request.steps  # of each side
        self._check()
        self._change = self._resolve()
        self._preview = self._dry_run()
        shrink = self._change.goal if isinstance(self._change, ShrinkChange) else None
        self._rounds = TriedRounds(components, may_go_back=bool(shrink and shrink.max_drop is not None))
        self._shrunk: Reply | None = None  # the outcome of a shrink over steps
        self._work = self._both_arms()
        self._training = False  # an arm is under way
        self._fault: Fault | None = None  # of that arm
        self._step_seconds: list[float] = []
        self._why_no_evaluation: str | None = None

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
        if request.steps and self._state.batches_to_skip:
            raise Refused("The run is still leaving out batches. Try again after its next step.", code="busy")
        if self._state.shrink:
            raise Refused("A shrink is under way. Wait for it, or end it with `wlab shrink --cancel`.", code="busy")
        self._check_data()
        self._history.check_safeguards(replace(request.edit, dry_run=True))

    def _resolve(self) -> Change:
        trial, request = self._request, self._request.edit.request
        if not isinstance(request, Shrink):
            return changes.resolve(self._state, request)
        if request.steps > trial.steps:
            raise Refused(
                f"The shrink takes {count(request.steps, 'step')}, and the trial has {trial.steps:,}. "
                f"Give `wlab try` --steps {request.steps} or more.",
                code="cannot_try",
            )
        if request.steps and request.max_drop is not None and trial.keep:
            raise Refused(
                "A shrink with --steps and --max-drop may have to go back, so its trial cannot be kept. Try it without "
                "--keep, or run it by itself.",
                code="cannot_try",
            )
        change = self._shrinker.resolve(request, self._future)[0]
        if not change.removals:
            raise Refused(" ".join(["There is nothing to try.", *change.report.notes]), code="nothing_to_try")
        return change

    def _dry_run(self) -> Reply:
        preview = editor.apply_edit(self._history, replace(self._request.edit, dry_run=True), self._change)
        if not preview.changed and not self._state.task.observed:  # in a script, that shows how alike the sides are
            raise Refused(f"There is nothing to try. {preview.message}", code="nothing_to_try")
        return preview

    def _check_data(self) -> None:
        if self._request.steps and not self._state.can_rewind_data:
            raise Refused(
                f"The training data is {self._state.train.source.stream}, which cannot give the same batches twice. "
                "Use --steps 0.",
                code="cannot_try",
            )

    def _plan(self) -> tuple[int, str]:
        """How many of a script's steps the trial uses up, and a warning that says so."""
        return 0, ""

    def preview(self) -> Outcome:
        script_steps, warning = self._plan()
        message = f"Would try for {count(self._steps, 'step')}: {self._preview.message}"
        notes: list[str] = [Note(warning, "uses_script_steps")] if warning else []
        return Outcome(self._preview, Arm(), Arm(), False, message, notes, self._steps, script_steps)

    def start(self) -> None:
        state, history, control = self._state, self._history, self._components.control
        history.checkpoints.wait()  # so that none joins the index while the state is the trial's
        # No rank has a sharded model whole, so there the start is a checkpoint.
        self._start_checkpoint = history.checkpoints.save("snapshot") if state.sharded else None
        if self._start_checkpoint:
            self._start = StateCopy(state.step, state.age, state.stored_metrics, None, {}, state.revision)
        else:
            self._start = history.checkpoints.copy_state()
        self._start_graph = state.network.graph, len(getattr(state.task, "examples", ()))
        self._step_samples = self._components.step_metrics.step_samples
        self._fault_before, self._checkpoint_was_due = control.fault, control.checkpoint_due
        self._layout_version = history.journal.layout_version
        # No edit can name this version, so an edit that was chosen on the trial's model is refused afterwards.
        history.journal.layout_version = -1
        control.job, control.fault = self, None
        self._components.evaluator.cancel()
        if warning := self._plan()[1]:
            history.log("run", f"A trial begins. {warning}")
        self._request.warning, self._request.steps_total = warning, 2 * self._steps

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
        if not self._training or self.cancelled or self._fault or self._state.eval_due or self._shrinker.is_due:
            return False
        return self._steps_done < self._steps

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
        control.job, self._components.step_metrics.step_samples = None, self._step_samples
        self._start = self._start._replace(tensors={})  # so that their memory goes back to the system now
        history.checkpoints.note_memory_use()
        history.metrics_log.aside = None
        if isinstance(outcome, Outcome):
            outcome.notes += self._final_notes()
        history.log("run", outcome.message if isinstance(outcome, Outcome) else str(outcome))
        self._components.command_queue.answer(self._future, outcome)

    def _final_notes(self) -> list[str]:
        """What is known only when the run is back."""
        return []

    def _go_back(self) -> None:
        """This must not fail for lack of memory, so it frees the gradients first and runs no forward pass."""
        self._components.evaluator.forget()
        self._shrinker.forget_going_back()
        self._state.network.model.zero_grad()
        repeat_until_it_fits(self._load_start)
        self._state.revision = self._start.revision  # a checkpoint that held the state then holds it again

    def _load_start(self) -> None:
        checkpoints, (graph, calls) = self._history.checkpoints, self._start_graph
        if self._start_checkpoint:
            saved = checkpoints.read(checkpoints.find(self._start_checkpoint))
        else:
            saved = self._start.state_dict(self._state.device)
            if calls == len(getattr(self._state.task, "examples", ())):  # a script may have called more modules since
                saved["network"]["graph"] = graph
        with self._history.transaction() as tx:
            self._state.load_state_dict(saved, tx)

    def _first_side(self) -> Generator[None, None, Arm]:
        return (yield from self._train_arm(first=True))

    def _apply_edit(self) -> Reply:
        if isinstance(self._change, ShrinkChange):
            return self._rounds.apply(self._change)
        with self._history.transaction() as tx:
            return changes.apply(self._state, tx, self._change)

    def _conclude(self, outcome: Outcome) -> None:
        """Say how far the two sides can be compared."""
        if not self._history.exact and self._steps:
            outcome.notes.append(Note("The run is not exact, so part of the difference is chance.", "not_exact"))

    def _both_arms(self) -> Generator[None, None, Outcome]:
        state, request = self._state, self._request
        name = state.settings.name
        baseline = yield from self._first_side()
        self._go_back()
        request.steps_done = request.steps
        sizes = Sizes(state)
        reply = self._apply_edit()
        reply.run, reply.step = name, state.step
        eval_due = state.eval_due
        edited = yield from self._train_arm(first=False)

        notes: list[str] = []
        if self._why_no_evaluation:
            notes.append(Note(f"There are no evaluation metrics to compare. {self._why_no_evaluation}", "no_eval_data"))
        elif not (baseline.fault and edited.fault):
            notes += self._components.evaluator.latest.notes
        if self.passed_end_of_loop:
            notes.append(Note(f"The trial {PAST_THE_LOOP}", "not_exact"))
        if request.keep and not reply.changed:
            notes.append("--keep was ignored, since the edit changes nothing. The trial's steps are not kept either.")
        kept = request.keep and edited.fault is None and reply.changed
        if kept:
            notes += self._keep(reply, eval_due)
            ending = f"The edit is kept, and the run is at step {state.step:,}."
        else:
            ending = f"The run is back at step {self._start.step:,}, without the edit."
        if self._shrunk:
            reply = sizes.describe(replace(self._shrunk, checkpoint=reply.checkpoint))
        message = f"Tried for {count(self._steps, 'step')}: {reply.message} {ending}"
        self._conclude(outcome := Outcome(reply, baseline, edited, kept, message, notes, self._steps))
        return outcome

    def _keep(self, reply: Reply, eval_due: bool) -> list[str]:
        """Journal the edit at the step where it was made, and record the metrics since then. Returns notes."""
        state, history, control = self._state, self._history, self._components.control
        notes = self._components.debugger.drop_interrupted_step()
        if state.settings.limit is not None and state.step > state.settings.limit:
            notes.append(f"That is past the limit of {count(state.settings.limit, 'step')}.")
        history.journal.layout_version = self._layout_version
        points = history.metrics_log.aside or []
        history.metrics_log.aside = None
        reply.checkpoint = self._start_checkpoint
        snapshot = not self._start_checkpoint and editor.needs_snapshot(history, self._change)
        edit = self._request.edit
        editor.record_edit(history, self._change, reply, edit, before=self._start, snapshot=snapshot, eval_due=eval_due)
        self._step_samples.take_over(self._components.step_metrics.step_samples)
        recorded = 0
        for change, later, before in self._rounds.rounds[1:]:
            for point in points[recorded:before]:
                history.metrics_log.record(*point)
            recorded = before
            editor.record_edit(
                history, change, later, replace(edit, request_id=""), before=None, snapshot=False, eval_due=False
            )
        for point in points[recorded:]:
            history.metrics_log.record(*point)
        control.checkpoint_due = bool(state.settings.checkpoint_every and self._steps)
        control.kept_trial_at = history.journal.last, state.step
        if self._fault_before is not None:
            control.paused = True
        return notes

    def _train_arm(self, *, first: bool) -> Generator[None, None, Arm]:
        """Train one arm, yielding while the run steps or evaluates. It ends with an evaluation, or at a fault."""
        state, evaluator = self._state, self._components.evaluator
        points = self._history.metrics_log.aside = []
        self._components.step_metrics.step_samples = StepSamples()
        self._components.step_metrics.record_size()
        self._fault = None
        self._step_seconds = []
        self._training = True
        while self._fault is None and (state.eval_due or self._shrinker.is_due or self._steps_done < self._steps):
            if state.eval_due:
                evaluator.start()
            elif self._shrinker.is_due:
                self._shrunk = self._shrinker.advance_in(self._rounds)
                continue
            yield
        if first:  # only now, since a script may have done its first evaluation during this side
            try:
                evaluator.prepare()
            except Refused as refusal:
                self._why_no_evaluation = str(refusal)
        if self._fault is None and not self._why_no_evaluation and not evaluator.current:
            evaluator.start()
            yield
        self._training = False

        arm = Arm(self._steps_done, parameters=state.count_parameters(), flops=state.network.count_flops())
        for name in {name for *_, metrics in points for name in metrics if name.startswith("train-")}:
            values = [metrics[name] for *_, metrics in points if name in metrics][-_MEAN_OF:]
            arm.metrics[name] = sum(values) / len(values)
        if self._fault:
            arm.fault = self._fault.in_full
        elif not self._why_no_evaluation:
            arm.metrics |= evaluator.latest.metrics
        if self._step_seconds:
            arm.step_seconds = sorted(self._step_seconds)[len(self._step_seconds) // 4]
        return arm
