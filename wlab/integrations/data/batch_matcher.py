"""Finds which of the batches that a user's own loop has fetched was used by a backward pass."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from wlab.integrations.data.batch_filter import BatchFilter
from wlab.integrations.data.fetched_batch import FetchedBatch
from wlab.integrations.data.loaders import Loaders, TrackedLoader
from wlab.surgery.layers import Ints

_MAX_UNMATCHED = 8  # backward passes in a row whose batch is unknown, before wlab says so
# A loop that fetches ahead, and has used this many batches in order, is from then on checked once in so many.
_IN_ORDER, _CHECK_ORDER_EVERY = 32, 128
_Found = tuple[TrackedLoader, FetchedBatch]


class Claim(NamedTuple):
    """The batch of a backward pass."""

    batch: FetchedBatch | None
    obeys: bool  # no denied sample and no outdated label is in it
    is_new: bool  # the pass before this one had another batch
    starts_epoch: bool = False

    @property
    def ids(self) -> Ints | None:
        return self.batch.ids if self.batch else None


class BatchMatcher:
    """It also learns how the loop takes its batches: how far ahead it fetches, and whether it reuses them."""

    def __init__(self, batch_filter: BatchFilter, loaders: Loaders) -> None:
        self.batch_filter, self._loaders = batch_filter, loaders
        self.batches_per_step = 1  # the most that a step has had
        self.reuses = False  # the loop keeps its batches and comes back to them, as `itertools.cycle` does
        self.unmatched = 0  # backward passes in a row whose batch is unknown
        self._latest: FetchedBatch | None = None
        self._most_held = 0  # at a boundary
        self._in_order = (0, 0)  # how many batches the loop holds, and how often in a row it has used the oldest

    @property
    def will_fetch(self) -> bool:
        """Whether the loop will fetch its next batch after the update, and not before."""
        tracked = self.batch_filter.tracked
        return tracked is not None and self._latest is not None and not tracked.held and not self.reuses

    @property
    def held(self) -> int:
        """How many batches the loop has been given, and has not trained on."""
        return len(self.batch_filter.tracked.held) if self.batch_filter.tracked else 0

    @property
    def most_held(self) -> int:
        """Between two steps. The first boundary comes in a step, whose own batch does not count."""
        return max(self._most_held, self.held - (self._latest is None))

    def count_held(self) -> None:
        if (tracked := self.batch_filter.tracked) and tracked.held and self._latest is not None:
            self._most_held = max(self._most_held, self.held)

    def peek(self, inputs: Sequence[Tensor]) -> FetchedBatch | None:
        if (tracked := self.batch_filter.tracked) is None:
            return None
        on_device = not all(tensor.is_cpu for tensor in inputs)
        expected = self._expected(tracked, lambda: inputs) if on_device else None
        if (found := expected or self._match(tracked, inputs, [])) is None:
            return None
        self.batch_filter.identify(*found)
        return found[1]

    def claim(self, inputs: Callable[[], Sequence[Tensor]], target: Tensor | None) -> Claim:
        batch_filter = self.batch_filter
        if (tracked := batch_filter.tracked) is None:
            return Claim(None, obeys=True, is_new=True)
        if batch_filter.passes_in_doubt:
            batch_filter.count_down_doubt()
        found = self._expected(tracked, inputs) or self._match(tracked, inputs(), [] if target is None else [target])
        if len(tracked.held) > 1:
            usual, streak = self._in_order
            is_oldest = found is not None and found[1] is tracked.held[0]
            self._in_order = len(tracked.held), streak + 1 if is_oldest and len(tracked.held) == usual else 0
        if found is None:
            return self._claim_unknown(tracked)
        tracked, batch = found
        if tracked is not batch_filter.tracked:
            batch_filter.adopt(tracked)
        if batch.first:
            batch_filter.note_training_site(tracked)
        latest, self._latest = self._latest, batch
        starts_epoch = latest is not None and batch is not latest and batch.pass_token is not latest.pass_token
        if batch in tracked.held:
            while tracked.held.popleft() is not batch:  # the loop has passed over those before it
                pass
        elif batch is not latest:
            self.reuses = batch_filter.on_stored_batches = True
            starts_epoch = batch.first
        tracked.ahead = len(tracked.held)
        if self.unmatched:
            self._set_unmatched(0)
        batch_filter.identify(tracked, batch)
        obeys = batch_filter.obeys(batch) and batch_filter.saw_the_rewrite(batch, inputs, target)
        batch.disobeyed = not obeys
        return Claim(batch, obeys, batch is not latest, starts_epoch)

    def _expected(self, tracked: TrackedLoader, inputs: Callable[[], Sequence[Tensor]]) -> _Found | None:
        """The batch, where the order of the fetches tells it. To compare values on a device costs a sync."""
        held, newest = tracked.held, self._loaders.newest
        if not held or newest is None or newest[1] is not held[-1] or self.reuses:
            return None
        if len(held) == 1:
            return newest
        usual, streak = self._in_order
        if len(held) != usual or streak < _IN_ORDER or streak % _CHECK_ORDER_EVERY == 0:
            return None
        tensors = inputs()  # Accelerate's loader fetches ahead, and gives the loop copies on the device
        are_copies = not all(tensor.is_cpu for tensor in tensors) and not self._loaders.batches_with(tensors)
        return (tracked, held[0]) if are_copies else None

    def _match(self, current: TrackedLoader, inputs: Sequence[Tensor], target: list[Tensor]) -> _Found | None:
        """From the surest sign to the weakest."""
        for tracked, batch in self._loaders.batches_with([*inputs, *target]):
            if self.batch_filter.numbering(tracked):
                return tracked, batch
        held = [(current, batch) for batch in current.held]
        newest = self._loaders.newest
        if newest and newest[0] is not current and newest[0].held and self.batch_filter.numbering(newest[0]):
            held = [(newest[0], batch) for batch in newest[0].held] + held
        earlier = [(current, self._latest)] if self._latest else []
        if (self.reuses or not held) and self.unmatched < _MAX_UNMATCHED:
            live = [pair for pair in self._loaders.live_batches() if pair[0].trains]
            after = next((i + 1 for i, (_, batch) in enumerate(live) if batch is self._latest), 0)
            earlier = live[after:] + live[:after] + earlier  # a cycle goes on with the next one
        for pair in held + earlier:
            if pair[1].has_values_of(inputs):
                return pair
        for pair in held + earlier:
            if pair[1].has_sums_of(inputs):
                return pair
        for pair in held + earlier:
            if pair[1].has_column_of([*target, *inputs]):
                return pair
        return held[0] if len(held) == 1 else None

    def _claim_unknown(self, tracked: TrackedLoader) -> Claim:
        suspects = list(tracked.held)
        for batch in suspects:
            self.batch_filter.identify(tracked, batch)
        if suspects:
            tracked.held.popleft()
        self._latest = None
        self._set_unmatched(self.unmatched + 1)
        obeys = all(self.batch_filter.obeys(batch) and not batch.rows_rewritten for batch in suspects)
        return Claim(None, obeys and not self.batch_filter.passes_in_doubt, is_new=True)

    def _set_unmatched(self, passes: int) -> None:
        self.unmatched = passes
        self.batch_filter.report_matching(is_lost=passes >= _MAX_UNMATCHED)
