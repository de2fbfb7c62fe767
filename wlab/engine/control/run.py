"""The step boundary. A training loop calls `before_step`, `before_update` and `after_step`, or `abandon_step`.

Between two steps the run answers commands, evaluates, saves and waits. Nothing else changes the model.
"""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from wlab.engine.control import capabilities
from wlab.engine.control.command_queue import Mailbox, closed_error
from wlab.engine.control.commands import Command, Read, Reply
from wlab.engine.control.debugger import Debugger, Interrupted
from wlab.engine.control.dispatcher import Clerk
from wlab.engine.control.jobs import Errand, Parts, Recovery, Route
from wlab.engine.control.run_control import Controls
from wlab.engine.control.status import Status, summary
from wlab.engine.data.batches import Batch
from wlab.engine.distributed.control_group import RankLost, Wires
from wlab.engine.distributed.rank_sync import Leader
from wlab.engine.history.editor import Keeper
from wlab.engine.training.evaluation import Evaluator
from wlab.engine.training.nan_guard import Fault
from wlab.engine.training.step_hooks import Stepper
from wlab.engine.training.task import Forward
from wlab.errors import Refused, WlabError
from wlab.text import count


class Run:
    status: Status

    def __init__(
        self,
        keeper: Keeper,
        notes: list[str],
        *,
        paused: bool = False,
        unattended: bool = False,
        wires: Wires | None = None,
    ) -> None:
        """An unattended run ends at its step limit, and at a fault."""
        self.keeper, self.state, self.history, self.notes = keeper, keeper.state, keeper.history, notes
        notes += capabilities.notes(self.state.lacks)
        self.team = Leader(wires, self.state) if wires else None
        self._between = False  # only then do the other ranks listen
        self._unattended, self._closed = unattended, False
        self._mailbox = Mailbox()
        keeper.saver.wake = self._mailbox.wake
        self._controls = Controls(keeper, self._mailbox, paused=paused)
        self.stepper = Stepper(self.state, self.history.record, self.team)
        self._evaluator = Evaluator(self.state)
        self.debugger = Debugger(keeper, self._controls, self._mailbox, self.stepper.modules, self._wait_in_step)
        self.debugger.unattended = unattended
        self._parts = Parts(keeper, self._controls, self.stepper, self._evaluator, self._mailbox, self.debugger)
        self._clerk = Clerk(self._parts)
        self.speedometer = self.stepper.speedometer
        self._publish()

    # From any thread

    def submit(self, command: Command) -> Future[Any]:
        return self._mailbox.post(command)

    def request_stop(self) -> None:
        """Safe in a signal handler. The run saves and ends at the next boundary."""
        self._controls.stopping = True
        self._mailbox.wake()

    @property
    def stopping(self) -> bool:
        return self._controls.stopping

    @property
    def errand(self) -> Errand | None:
        return self._controls.errand

    @property
    def pauses(self) -> int:
        return self._controls.pauses

    def cancel_steps(self, future: Future[Any]) -> None:
        """Whoever asked for these steps has gone: pause after the current one."""
        if (stepping := self._controls.stepping) and stepping.future is future:
            stepping.end = stepping.start
        elif self.debugger.seeking:
            self.submit(Read(lambda _: self.debugger.give_up("the request was cancelled.", future)))

    # The boundary

    def before_step(self) -> bool:
        """Returns True when it is time for a step, and False when the run is to end."""
        if stepping := self.between_steps():
            self.begin_step()
        return stepping

    def between_steps(self) -> bool:
        """The first half of `before_step`, for a loop that runs code of its own ahead of the forward pass."""
        self._between = True
        while True:
            self.keeper.saver.settle(wait=False)
            self._answer(wait=False)
            stepping = not self._controls.stopping and self._next_is_a_step()
            self._publish()
            ending = not stepping and self._controls.stopping
            if self.team:
                self.team.order_step() if stepping else self.team.dismiss() if ending else None
                if self.team.lost:
                    self._lose(self.team.lost)
                    stepping, ending = False, True
            if stepping or ending:
                self._between = False
                return stepping

    def begin_step(self) -> None:
        self.stepper.begin()

    def record(self, metrics: dict[str, float]) -> None:
        """A user's own numbers, at the present step."""
        self.stepper.emit(self.state.step, self.state.age, metrics)
        self.status = self.status._replace(metrics=self.state.metrics)

    def answer_reads(self) -> None:
        """For a user's own loop that is busy with something else than steps. Other commands go on waiting."""
        self.keeper.saver.settle(wait=False)
        self._clerk.reads_only = True
        try:
            self._answer(wait=False)
            self._mailbox.send_answers()
        finally:
            self._clerk.reads_only = False

    def next_batch(self) -> Batch:
        """From here to the update, the debugger may suspend the step, or leave it by raising Interrupted."""
        batch = self.stepper.next_batch()
        self.debugger.begin(batch, self.stepper.unmeasured)
        return batch

    def next_part(self, part: Batch) -> None:
        self.debugger.next_part(part)

    def before_update(self, batch: Batch, result: Forward | None) -> None:
        """Call after the backward pass. It raises if the loss or a gradient is not finite."""
        self.debugger.before_update()
        if self.debugger.released and self._clerk.skips:
            raise Interrupted
        self.stepper.before_update(batch, result)

    def after_step(self, batch: Batch) -> None:
        state, every = self.state, self.state.settings
        self.stepper.after_update(batch)
        self.keeper.saver.moved_on()
        self._evaluator.current = False
        state.eval_due = bool(every.eval_every) and state.step % every.eval_every == 0
        self._controls.checkpoint_due = bool(every.checkpoint_every) and state.step % every.checkpoint_every == 0
        self._advance_schedule("step")
        if batch.last:
            self._advance_schedule("epoch")

    def abandon_step(self, error: BaseException) -> None:
        """Take back a step that raised, and stop at a fault."""
        updating = self.stepper.updating
        if self.team and isinstance(error, RankLost):
            self.team.lost = error
        self.debugger.abandon()
        fault = self.stepper.abandon(error)
        if isinstance(error, RankLost):  # the next boundary ends the run
            self._controls.stopping = True
        elif isinstance(error, Interrupted):
            self._fail(error.fault) if error.fault else None
        elif updating and self._controls.errand is None:
            # Some weights may have moved already. The way back is the one that a crash would take.
            self.stepper.recorder.flush()
            self.recover(self.keeper.recover(self.state.step), lambda arrived: self._fail(fault) if arrived else None)
        else:
            self._fail(fault)

    def recover(self, route: Route, then: Callable[[bool], object] = lambda arrived: None) -> None:
        recovery = Recovery(self._parts, route, then)
        if not route.stops and route.step <= self.state.step:
            recovery.advance()
        self._publish()

    def close(self, *, save: bool = True) -> None:
        """Save, and turn away whoever is still waiting. It raises if the checkpoint cannot be written."""
        outcome: Reply | WlabError = closed_error()
        try:
            self.stepper.recorder.flush()
            self.keeper.saver.settle()
            errand = self._controls.errand
            number = self.keeper.saver.save("exit") if save and (errand is None or errand.abort()) else None
            kept = (
                f"Checkpoint {number} holds it."
                if number
                else "Not saved: it will go on from its last checkpoint or edit."
            )
            outcome = self.keeper.stamp(Reply(f"Stopped. {kept}", checkpoint=number))
            self.keeper.log("run", outcome.message)
        except WlabError as error:
            outcome = error
            raise
        finally:
            self._closed = True
            self.state.feed.close()
            self._evaluator.close()
            self._controls.interrupt_steps("the run was stopped.")
            self._clerk.close(outcome)
            self._publish()

    # Between steps

    def _lose(self, error: RankLost) -> None:
        self._controls.stopping = True
        self.stepper.recorder.flush()
        self._controls.fail(Fault(self.state.step + 1, str(error), skippable=False))

    def _publish(self) -> None:
        """Replies go out after the status, so that a read after a reply sees its effect."""
        if self.team and self._between and not self._closed:
            self.team.update()
        state, schedule, controls = self.state, self.state.schedule, self._controls
        suspension = None if self._closed else self.debugger.suspension
        if self._closed or controls.fault is not None:
            phase = "stopped" if self._closed else "fault"
        elif suspension and not controls.errand:
            phase = "suspended"
        elif controls.errand or self._evaluator.busy:
            phase = controls.errand.phase if controls.errand else "evaluating"
        else:
            phase = "paused" if controls.paused and not (controls.stepping or self.debugger.seeking) else "training"
        self.status = Status(
            *(phase, state.step, state.feed.epoch, state.age, state.settings, schedule.rate, schedule.scale),
            self.stepper.speedometer.speed if phase not in ("paused", "suspended", "fault", "stopped") else 0.0,
            *(state.metrics, state.train.denied, self.history.branch, self.keeper.journal.layout_version),
            *(controls.fault, len(state.train.relabels), suspension),
        )
        self._mailbox.send_answers()

    def _next_is_a_step(self) -> bool:
        """If it is not, do the one thing that comes first, or wait for a command."""
        state, controls = self.state, self._controls
        if controls.errand and controls.fault is None and (controls.errand.cancelled or not self._evaluator.busy):
            return controls.errand.advance()
        if self._evaluator.busy:
            self._evaluate_a_batch()
        elif controls.fault is not None:
            self._controls.stopping |= self._unattended
            self._rest()
        elif state.eval_due:
            self._start_evaluation()
        elif self._controls.checkpoint_due:
            self._checkpoint()
        elif self.debugger.seeking or self.debugger.returning:
            return True
        elif controls.stepping:
            if state.step < controls.stepping.end:
                return True
            self.stepper.recorder.flush()
            self.keeper.saver.settle()
            self.history.save(state.step, state.age)  # ahead of the reply, since `wlab history` reads the database
            controls.finish_steps(controls.stepping)
        elif controls.at_limit and not controls.paused:
            controls.paused = True
            self.keeper.log("run", f"Reached the limit of {count(state.settings.limit or 0, 'step')}.")
            if state.settings.eval_every and not self._evaluator.current:
                self._start_evaluation()
        elif controls.paused:
            self._controls.stopping |= self._unattended and controls.at_limit
            self._rest()
        else:
            return True
        return False

    def _rest(self) -> None:
        self.stepper.recorder.flush()
        self.history.save(self.state.step, self.state.age)
        self._publish()
        self._answer(wait=not self._controls.stopping)

    def _checkpoint(self) -> None:
        self._controls.checkpoint_due = False
        self.stepper.recorder.flush()

        def warn(outcome: int | Refused) -> None:
            if isinstance(outcome, Refused):
                self.keeper.log("warning", f"{outcome} Training goes on.")

        try:
            self.keeper.saver.save_meanwhile("periodic", warn)
        except Refused as error:
            warn(error)

    def _advance_schedule(self, interval: str, *measure: float) -> None:
        try:
            self.state.schedule.advance(interval, *measure)
        except Exception as error:  # the user's scheduler
            fault = Fault.of(self.state.step, f"The scheduler, after step {self.state.step:,}", error)
            if self._controls.errand is None:
                message = f"{fault.message}\nResuming trains on at the last rate."
                self._fail(replace(fault, message=message, skippable=False))

    def _fail(self, fault: Fault) -> None:
        self.stepper.recorder.flush()
        if not (self._controls.errand and self._controls.errand.absorbs(fault)):
            self._controls.fail(fault)
            self.debugger.go_on()
            self.debugger.give_up(f"the run stopped at a fault. {fault.in_full}", code="fault")

    def _start_evaluation(self) -> None:
        self.stepper.recorder.flush()
        self._evaluator.start()

    def _evaluate_a_batch(self) -> None:
        state = self.state
        outcome: Reply | WlabError
        try:
            metrics = self._evaluator.advance()
        except Exception as error:  # the user's data, model or metrics
            fault = replace(Fault.of(state.step, f"Evaluating at step {state.step:,}", error), samples=[])
            outcome = Refused(fault.in_full, code="user_code_failed")
            if (state.eval_due or self._controls.errand) and self._controls.fault is None:
                self._fail(fault)
            else:
                self.keeper.log("warning", fault.in_full)
        else:
            if metrics is None:
                return
            self.stepper.emit(state.step, state.age, metrics | {"model-params": state.network.count_parameters()})
            if self._controls.errand is None:
                self.keeper.log("eval", summary(metrics))
            if state.eval_due:  # only this kind feeds the scheduler, or asking for an evaluation would change the run
                state.eval_due = False
                self.keeper.saver.moved_on()
                if state.schedule.interval == "evaluation":
                    self._advance_schedule("evaluation", state.schedule.plateau_measure(metrics))
                    state.tell_ranks()
            outcome = self.keeper.stamp(Reply(f"Evaluated: {summary(metrics)}.", changed=False, values=metrics))
        while self._evaluator.waiters:
            self._mailbox.answer(self._evaluator.waiters.pop(), outcome)

    def _wait_in_step(self) -> bool:
        self.keeper.saver.settle(wait=False)
        self.stepper.recorder.flush()
        self._publish()
        if not (self._clerk.needs_boundary or self._controls.stopping):
            self._answer(wait=True)
        self.speedometer.begin()
        return not (self._controls.stopping or (self._clerk.needs_boundary and self.debugger.suspension))

    def _answer(self, *, wait: bool) -> None:
        for letter in self._clerk.letters(wait=wait):
            self._clerk.carry_out(*letter)
            self._publish()
