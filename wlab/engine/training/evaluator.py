"""Holds the evaluation pass that is under way, and the requests that wait for it."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from wlab.engine.data.prefetch import Prefetcher
from wlab.engine.data.sample_records import reordered_note
from wlab.engine.training.evaluation import Evaluated, Evaluation, EvaluationPass, SeenEvaluation
from wlab.engine.training.scoring import RunBatch, Scoring
from wlab.engine.training.state import State
from wlab.errors import Refused


class Evaluator:
    def __init__(self, state: State) -> None:
        self._state = state
        self._prefetcher: Prefetcher | None = None
        self._pass: EvaluationPass | None = None
        self.seen: SeenEvaluation | None = None  # in place of a model file's evaluation data
        self.latest = Evaluated({})
        self.waiters: list[Future[Any]] = []
        self.current = False  # whether the last pass used the current weights
        self.origin = "eval"  # of the pass that is under way, or of the last
        self.runner_of_own_loop: Callable[[], RunBatch] | None = None  # it refuses if wlab cannot call the model

    @property
    def busy(self) -> bool:
        return self._pass is not None

    def prepare(self) -> None:
        """Call this ahead of a pass that is asked for, or of two that are to be compared. It refuses without data."""
        if self.seen:
            self.seen.choose()
            self.current = False
        else:
            self._state.split("eval")

    def start_scoring(self) -> None:
        """Of the training samples."""
        state = self._state
        state.train.require_ids()
        state.train.require_matched()
        if not state.train.in_order:
            raise Refused(reordered_note("collate_fn or the loop"), code="samples_reordered")
        run_batch = self.runner_of_own_loop() if self.runner_of_own_loop else lambda data, _: state.task.forward(data)
        self._pass, self.origin = Scoring(state, run_batch), "train"

    def start(self) -> None:
        self.origin, self._pass = "eval", self.new_pass()

    def new_pass(self, *, records: bool = True) -> EvaluationPass:
        """Two passes cannot be under way at once."""
        if self.seen:
            return self.seen.start(records=records)
        self._prefetcher = self._prefetcher or Prefetcher(self._state.split("eval").source)
        return Evaluation(self._state, self._prefetcher, records=records)

    def cancel(self) -> None:
        self._pass = None

    def forget(self) -> None:
        """Discard the last pass and any that is under way, because the run has gone to another point."""
        self._pass = None
        self.current = False

    def outdate(self) -> None:
        """Call this after an edit of the weights. A pass under way restarts, so that it does not mix two models."""
        self.current = False
        if self.busy:
            (self.start if self.origin == "eval" else self.start_scoring)()

    def advance(self) -> Evaluated | None:
        """Evaluate one batch. Returns the result at the end of the pass. An exception also ends the pass."""
        under_way, self._pass = self._pass, None
        assert under_way
        result = under_way.advance()
        if self.origin == "eval":
            self.current, self.latest = result is not None, result or self.latest
        self._pass = under_way if result is None else None
        return result

    def close(self) -> None:
        if self._prefetcher:
            self._prefetcher.close()
