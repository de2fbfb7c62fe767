"""Records what the training DataLoader gives the first side of a trial, and gives the same to the second."""

from typing import Any, NamedTuple

from wlab.engine.api import State
from wlab.integrations.data.batch_matcher import BatchMatcher
from wlab.integrations.data.fetched_batch import FetchedBatch
from wlab.integrations.data.loaders import Loaders, SamplerProxy, TrackedLoader
from wlab.integrations.data.templates import Template
from wlab.integrations.trials.tensor_store import Kept, TensorStore
from wlab.surgery.layers import Ints
from wlab.surgery.rng import RNGState


class _Batch(NamedTuple):
    loader: TrackedLoader
    drawn: Ints | None
    data: Template[Kept]
    rng_state: RNGState | None  # as the loop got it. None for a batch that the loop held before the trial


class RecordedBatches:
    def __init__(self, matcher: BatchMatcher, loaders: Loaders, store: TensorStore, state: State) -> None:
        self._matcher, self._filter = matcher, matcher.batch_filter
        self._loaders, self._store, self._device = loaders, store, state.device
        self._own_work = state.script_trials.own_work
        self._batches: list[_Batch] = []
        self._starts: list[int] = []  # for each step, the place of the first batch that it had not yet used
        self._next: int | None = None  # the place of the one to give. None while recording
        self._fillers = 0  # the loader's own batches that a lead-in gets first
        tracked = self._filter.tracked
        held = [(batch, loaders.data_of(batch)) for batch in tracked.held] if tracked else []
        # Otherwise the loop lives off batches that it has stored, and only the model's inputs can be replaced.
        self.is_possible = bool(tracked) and not matcher.reuses and all(data is not None for _, data in held)
        if tracked and self.is_possible:
            for batch, data in held:
                self._record(tracked, batch, data, None)

    def _record(self, loader: TrackedLoader, batch: FetchedBatch, data: Any, rng_state: RNGState | None) -> None:
        self._batches.append(_Batch(loader, batch.drawn, Template(data, self._store.keep), rng_state))

    def record_step(self) -> None:
        self._starts.append(len(self._batches) - self._matcher.held)

    def lead_in(self, batches: int) -> None:
        """The loop is about to use up so many batches, and the one that it fetches after those must be the first."""
        self._next, self._fillers = 0, batches - self._matcher.held

    def repeat_step(self, number: int) -> None:
        """Where an epoch's end has given the two sides' steps other numbers of batches, this lines them up again."""
        if not self._matcher.held or self._next is None:
            self._next, self._fillers = self._starts[number] if number < len(self._starts) else len(self._batches), 0

    def hand_out(self, proxy: SamplerProxy, indices: Ints | None, data: Any) -> tuple[Any] | None:
        """In place of `BatchFilter.hand_out`."""
        if self._next is None or self._fillers > 0 or self._next >= len(self._batches):
            if given := self._filter.hand_out(proxy, indices, data):
                self._fillers -= 1
                if self._next is None and self.is_possible and self._loaders.newest:
                    with self._own_work():
                        self._record(*self._loaders.newest, given[0], RNGState.capture(self._device))
            return given
        batch, self._next = self._batches[self._next], self._next + 1
        with self._own_work():
            data = batch.data.fill(Kept.copy)
        given = self._filter.hand_out(proxy, batch.drawn, data, drawn_by=batch.loader)
        if batch.rng_state:
            with self._own_work():
                batch.rng_state.restore(self._device)
        return given
