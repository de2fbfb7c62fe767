"""The checks that run by themselves: on a run's first steps, and then rarely. They change nothing of the run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from wlab import frames
from wlab.engine.data.batches import Batch, size_of
from wlab.engine.inspection.doctor import causality, divergence, eval_dropout, loss_graph, mixing
from wlab.engine.inspection.doctor.data import DataCheck
from wlab.engine.inspection.doctor.findings import Finding, Findings
from wlab.engine.inspection.doctor.parameters import RestingParameters
from wlab.engine.inspection.doctor.precision import PrecisionCheck
from wlab.engine.inspection.doctor.probes import ProbeFailed, Prober, SeenPass, copied
from wlab.engine.inspection.doctor.progress import why_loss_is_not_progress
from wlab.engine.inspection.doctor.ranks import RankCheck
from wlab.engine.inspection.doctor.schedule import ScheduleCheck
from wlab.engine.inspection.doctor.source import Source
from wlab.engine.training.state import State
from wlab.engine.training.step_hooks import StepHooks
from wlab.engine.training.task import Call
from wlab.frames import Place

DOCTOR = "the doctor's checks"
FIRST_STEPS = 8
_ROUND = 4  # steps. After the first steps, a round begins at 16, 64, 256 and 1,024, and then by the period
_PERIOD = 4096
_PROBE_STEPS = (2, 8, 68)  # a probe is tried again while it cannot tell, as when an output begins at zero
_MAX_PASSES, _MAX_CALLS = 4, 4  # that are looked at, of a step and of a pass
_PROBES = "mixed samples, leaks from later tokens and cuts in the graph"


def is_checked(step: int) -> bool:
    """`step` counts from 0, at the start of this process."""
    start = step - step % _ROUND
    return step < FIRST_STEPS or start in (16, 64, 256, 1024) or start % _PERIOD == 0


class Checkup:
    def __init__(self, state: State, hooks: StepHooks, findings: Findings, files: Callable[[], list[str]]) -> None:
        self._state, self._hooks, self.findings = state, hooks, findings
        self.source = source = Source(lambda: state.decoder.variables(), files, state.task.model)
        self._prober = Prober(state)
        self._parameters = RestingParameters(state, findings, source)
        self._schedule = ScheduleCheck(state, findings, source)
        self._precision, self.data = PrecisionCheck(state, findings, source), DataCheck(state, findings, source)
        self.ranks = RankCheck(state, findings, source)
        self.steps = 0  # that it has seen
        self.is_active = True  # in the current step
        self.is_due = False  # `between_steps` has work
        self.loss_place: Place | None = None
        self._passes = 0  # of the current step
        self._seen: SeenPass | None = None
        self._probes: set[str] = {"dropout", "mixing", "causality", "compiled"}  # that have not told yet
        self._is_off = False
        self.is_suspended: Callable[[], bool] = lambda: False  # the steps are those of a job
        state.change_listeners.append(self._changed)

    @property
    def _has_whole_model(self) -> bool:
        """Under FSDP the graph's parameters are not the optimizer's, and no rank can run the model alone."""
        return not (self._state.sharded or (self._hooks.has_ranks and not self._state.has("network")))

    def attempt(self, check: Callable[..., object], *args: Any) -> None:
        """An error in a check never ends the training. In a script, the hooks know what to do with one."""
        if self._state.task.observed:
            self._hooks.attempt(DOCTOR, check, *args)
        elif not self._is_off:
            try:
                check(*args)
            except Exception as error:
                self._is_off = True
                self.findings.unchecked["mistakes in the loop"] = f"its code raised {frames.headline(error)}"
                self.findings.warn(f"wlab has turned off {DOCTOR}. Its code raised {frames.headline(error)}.")

    def _changed(self, change: object) -> None:
        if change is None:
            self._parameters.forget()
            self._seen = None

    # Within a step. These are called only while `is_active`.

    def before_backward(
        self, loss: Tensor, batch: Batch | None, calls: Sequence[Call] = (), is_new: bool = True
    ) -> None:
        """`calls` are those that a script has made for this loss. `is_new` says that its batch has had no pass yet."""
        if not self.is_suspended():
            self.attempt(self._before_backward, loss, batch, calls, is_new)

    def _before_backward(self, loss: Tensor, batch: Batch | None, calls: Sequence[Call], is_new: bool) -> None:
        self._passes += 1
        if batch:
            self.data.saw_pass(batch.data, is_new_batch=is_new)
        if self._passes > _MAX_PASSES:
            return
        if self._has_whole_model:
            self._parameters.before_backward(loss, [call.module for call in calls])
        head, place = loss_graph.head_of(loss), self._place_of_loss()
        for finding in loss_graph.mistakes_in(head, self.source, place):
            self.findings.report(finding)
        if self._has_whole_model and batch and self._passes == 1 and self._wants_a_pass:
            is_counted = self._state.train.source.batch_size is not None or batch.ids is not None
            kept = [call.copied() for call in calls[-_MAX_CALLS:]]
            data = (kept[-1].args, kept[-1].kwargs, copied(batch.data[2])) if kept else copied(batch.data)
            self._seen = SeenPass(data, batch.size if is_counted else None, kept, loss_graph.targets_of(head), place)

    @property
    def _wants_a_pass(self) -> bool:
        is_probed = bool(self._probes) and self.steps + 1 in _PROBE_STEPS
        return is_probed or self._parameters.has_suspects

    def _place_of_loss(self) -> Place | None:
        if self._state.task.observed:
            return self.loss_place or frames.here()
        return self.source.assignment("loss") or self.source.assignment("step")

    def before_update(self, optimizer: Optimizer, *, is_main: bool = True) -> None:
        if not self.is_suspended():
            self.attempt(self._before_update, optimizer, is_main)

    def _before_update(self, optimizer: Optimizer, is_main: bool) -> None:
        self.loss_place = None
        if self._has_whole_model:
            self._parameters.before_update(optimizer)
        if is_main:
            self._precision.before_update(optimizer, frames.here() if self._state.task.observed else None)

    # After a step

    def after_step(self, batch: Batch) -> None:
        """Call this after every step that is no part of a job."""
        was_active, self.steps = self.is_active, self.steps + 1
        self.is_active, self._passes = is_checked(self.steps), 0
        if was_active:
            self.is_due = self._seen is not None or self.steps < FIRST_STEPS or self.steps % _ROUND == 0
            self.attempt(self._after_checked_step, batch)
        elif self.steps < 256 or self.steps % 16 == 0:
            self.attempt(self._follow_curves)

    def _after_checked_step(self, batch: Batch) -> None:
        schedule, health = self._schedule, self._hooks.health
        self._follow_curves()
        is_at_full_rate = not schedule.is_rising and self._state.schedule.scheduled > schedule.peak / 2
        self._precision.after_update(
            (health.current or health.last) if health else None, is_at_full_rate=is_at_full_rate
        )
        self.data.saw_step(batch.ids)

    def _follow_curves(self) -> None:
        self._schedule.follow()
        if self.steps % 4 == 0:
            if self.steps % 16 == 0 and self.steps < 256 and not self.is_active:
                self._schedule.look_at_schedulers()
            self.look_at_loss()

    def look_at_loss(self) -> None:
        state, spikes = self._state, self._state.spikes
        recent, first = spikes.recent_losses, spikes.first_loss
        if not recent or first is None or (abs(recent[-1]) <= 5 * abs(first) and not self.findings.has("diverged")):
            return
        should_fall = why_loss_is_not_progress(state) is None
        if finding := divergence.check(
            first, recent, state.schedule.rate, should_fall=should_fall, classes=state.task.classes
        ):
            self.findings.report(finding, again=True)
        else:
            self.findings.retract("diverged")

    def between_steps(self) -> None:
        """Call this if `is_due`, once the sample records are up to date."""
        self.is_due = False
        self.attempt(self._between_steps)

    def _between_steps(self) -> None:
        seen, self._seen = self._seen, None
        if self.steps == 1 or self.steps % _ROUND == 0:
            self._schedule.look_at_schedulers()
            self.data.look_for_leaks()
        self.data.look_at_classes()
        with self._probing():
            has_suspects = seen is not None and self._parameters.has_suspects
            self._parameters.judge(self._prober, self._smaller(seen) if seen and has_suspects else None)
        if seen and self._probes and self.steps in _PROBE_STEPS:
            with self._probing():
                self._probe(seen)

    def _smaller(self, seen: SeenPass) -> SeenPass:
        return self._prober.smaller(seen, seen.size or size_of(seen.data))

    @contextmanager
    def _probing(self) -> Iterator[None]:
        try:
            yield
        except ProbeFailed as error:
            self._probes = set()
            self._parameters.give_up()
            self.findings.unchecked[_PROBES] = f"running the model once more raised {error}"

    def _probe(self, seen: SeenPass) -> None:
        probes, self._probes = self._probes, set()
        state, prober, place = self._state, self._prober, seen.loss_place
        is_compiled = state.has("network") and state.network.compiled and state.task.repeatable
        if is_compiled and probes & {"compiled", "causality"}:
            seen = self._smaller(seen)
            head = loss_graph.head_of(prober.loss(seen))
            seen = seen._replace(targets=loss_graph.targets_of(head) or seen.targets)
            for finding in loss_graph.mistakes_in(head, self.source, place):
                self.findings.report(finding)
        for call in prober.calls_of(seen):
            if "dropout" in probes:
                self._note("dropout", eval_dropout.check(prober, call), True)
            if "mixing" in probes:
                self._note("mixing", *mixing.check(prober, call, seen.size))
            if "causality" in probes:
                self._note("causality", *causality.check(prober, call, seen.targets, place))

    def _note(self, probe: str, finding: Finding | None, could_tell: bool) -> None:
        if finding:
            self.findings.report(finding)
        if not could_tell:
            self._probes.add(probe)
