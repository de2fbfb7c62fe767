"""Carries an evaluation through the step boundary: a batch at a time, and then its figures and its replies."""

from collections.abc import Callable
from dataclasses import replace

from wlab.engine.control.components import Components
from wlab.engine.control.status import format_metrics
from wlab.engine.edits.reply import Reply
from wlab.engine.training.evaluation import Evaluated
from wlab.engine.training.nan_guard import Fault
from wlab.errors import Refused, WlabError


class EvaluationRunner:
    def __init__(
        self, components: Components, fail: Callable[[Fault], None], advance_schedule: Callable[[str, float], None]
    ) -> None:
        self._components, self._fail, self._advance_schedule = components, fail, advance_schedule
        self._history, self._state = components.history, components.history.state

    def evaluate_a_batch(self) -> None:
        state, control, evaluator = self._state, self._components.control, self._components.evaluator
        outcome: Reply | WlabError
        try:
            result = evaluator.advance()
        except Exception as error:  # the user's data, model or metrics
            fault = replace(Fault.of(state.step, f"Evaluating at step {state.step:,}", error), samples=[])
            outcome = Refused(fault.in_full, code="user_code_failed")
            if evaluator.origin == "train" and isinstance(error, Refused):
                outcome = error
            elif evaluator.origin == "eval" and (state.eval_due or control.job) and control.fault is None:
                self._fail(fault)
            else:
                self._history.log("warning", fault.in_full)
        else:
            if result is None:
                return
            if evaluator.origin == "eval":
                self._record(result)
            message = f"{'Evaluated' if evaluator.origin == 'eval' else 'Scored'}: {format_metrics(result.metrics)}."
            outcome = self._history.stamp(Reply(message, False, list(result.notes), values=result.metrics))
        while evaluator.waiters:
            self._components.command_queue.answer(evaluator.waiters.pop(), outcome)

    def _record(self, result: Evaluated) -> None:
        state = self._state
        self._components.step_metrics.record_now(result.charted | {"model-params": state.count_parameters()})
        if self._components.control.job is None:
            self._history.log("eval", format_metrics(result.metrics))
        if state.eval_due:  # only a scheduled one steps the scheduler, or asking for one would change the run
            state.finish_evaluation()
            if state.schedule.interval == "evaluation":
                self._advance_schedule("evaluation", state.schedule.plateau_measure(result.metrics))
                state.record_change()
