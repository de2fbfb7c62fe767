"""Makes the training batches of a user's own loop obey the denials and relabels."""

import weakref
from collections.abc import Callable, Sequence
from operator import length_hint
from typing import Any

import numpy as np
from torch import Tensor

from wlab.engine.api import State
from wlab.errors import Refused
from wlab.integrations.data.dataset_identity import has_moved, marks_of, translation
from wlab.integrations.data.fetched_batch import FetchedBatch, alike, count_rows, items_of
from wlab.integrations.data.loaders import Loaders, SamplerProxy, TrackedLoader
from wlab.integrations.data.numbering import Numbering
from wlab.integrations.loop_task import LoopTask
from wlab.integrations.notices import Notices
from wlab.integrations.variables import CallSite
from wlab.surgery.layers import Ints, Mask
from wlab.surgery.rng import derive_seed, fork_rng
from wlab.surgery.tracing.tracer import tensors_in
from wlab.text import Note

_TAKEN_AHEAD = 2  # stored batches that a loop may have copied by the time of an edit
_UNMATCHED = "the loop trains on batches that wlab cannot match to the samples of its first DataLoader"
_MOVED = "the script has reordered or replaced the samples within its dataset"


class BatchFilter:
    def __init__(
        self,
        state: State,
        task: LoopTask,
        loaders: Loaders,
        tracked: TrackedLoader | None,
        notices: Notices,
        *,
        counts_batches: bool,
        on_ranks: bool,
    ) -> None:
        """A framework that `counts_batches` goes by len(loader). Ranks need only the same number as each other."""
        self._state, self._samples, self._task = state, state.train, task
        self._loaders, self._notices = loaders, notices
        self._counts_batches, self._keeps_count = counts_batches, counts_batches or on_ranks
        # None for a loader of other data.
        self._numberings: weakref.WeakKeyDictionary[TrackedLoader, Numbering | None] = weakref.WeakKeyDictionary()
        self._sites: dict[CallSite, bool] = {}  # where training passes begin, and the model's mode when they did
        self._mode_at_pass: weakref.WeakKeyDictionary[TrackedLoader, bool] = weakref.WeakKeyDictionary()
        self.on_stored_batches = False  # the loop has come back to an old batch, and has loaded none since
        self.passes_in_doubt = 0  # that may still use a copy of a batch from before it was rewritten
        self._any_denied: tuple[Mask | None, bool] = (None, False)
        self._rewritten_for: tuple[object, ...] = (None, None, False)
        self.tracked = tracked
        self._own_numbering: Numbering | None = None  # that of `tracked`
        self.last_data: Any = None
        self._marks, self._has_moved = marks_of(tracked.dataset if tracked else None), False
        self._samples.out_of_reach = self._out_of_reach
        if tracked:
            if type(tracked.dataset) is list:  # the script may shuffle it in place
                state.train.source.dataset = list(tracked.dataset)
            self._numberings[tracked] = Numbering(tracked, None, state.train.source.size)
            self.adopt(tracked)
            if loaders.newest and loaders.newest[0] is tracked:
                self.last_data = loaders.newest_data

    def data_of(self, batch: FetchedBatch | None) -> Any:
        """What the loader gave for one of the last few batches, and otherwise None."""
        return None if batch is None else self._loaders.data_of(batch)

    # Loaders

    def numbering(self, tracked: TrackedLoader) -> Numbering | None:
        if self._has_moved:
            return None
        if tracked is self.tracked:
            return self._own_numbering
        if tracked not in self._numberings:
            source, table = self._samples.source, None
            if source.stream:  # there are no ids to translate
                known = type(tracked.dataset) is type(source.dataset)
            elif tracked.dataset is source.dataset:
                known = True
            else:
                table = translation(tracked.dataset, source.dataset)
                known = table is not None
            self._numberings[tracked] = Numbering(tracked, table, source.size) if known else None
        return self._numberings[tracked]

    def adopt(self, tracked: TrackedLoader) -> None:
        numbering = self._numberings[tracked]
        assert numbering

        def is_denied(indices: Ints) -> Mask:
            return self._denied_among(numbering.ids(indices))

        def denied() -> Callable[[Ints], Mask] | None:
            return is_denied if self._has_denials else None

        self.tracked, self._own_numbering = tracked, numbering
        tracked.trains, tracked.denied, tracked.keeps_count = True, denied, self._keeps_count

    def pass_begins(self, tracked: TrackedLoader) -> None:
        """A new loader is taken for the training loader if it has the same data, at the same place in the script."""
        self._mode_at_pass[tracked] = mode = self._task.model.training
        if self._has_moved or has_moved(self._samples.source.dataset, self._marks):
            self._lose_ids()
        elif tracked.trains and type(tracked.dataset) is list and (numbering := self.numbering(tracked)):
            numbering.table = translation(tracked.dataset, self._samples.source.dataset)
        elif not tracked.trains and self._sites.get(tracked.site) == mode and self.numbering(tracked):
            self.adopt(tracked)

    def note_training_site(self, tracked: TrackedLoader) -> None:
        """The loop has trained on the first batch of this loader's pass."""
        self._sites[tracked.site] = self._mode_at_pass.get(tracked, self._task.model.training)

    def _lose_ids(self) -> None:
        """An edit would now hit another sample than the one that it was made for."""
        self._has_moved = True
        for tracked in self._loaders:
            tracked.denied = lambda: None
        self._report(_MOVED)

    def report_matching(self, *, is_lost: bool) -> None:
        if not (self._samples.source.stream or self._has_moved):
            self._report(_UNMATCHED if is_lost else None)

    def _report(self, why: str | None) -> None:
        self._samples.why_unmatched = why
        if why is None:
            self._notices.note("batches", None)
            return
        message = f"Sample records stand still, and denials and relabels may not apply: {why}."
        self._notices.note("batches", Note(message, "batches_unmatched"))
        if self._has_edits:
            self._notices.warn_once(message)

    def release(self) -> None:
        for tracked in self._loaders:
            tracked.trains, tracked.denied, tracked.keeps_count = False, lambda: None, False
        for _, batch in self._loaders.live_batches():
            batch.ids = None

    # Edits

    @property
    def _has_denials(self) -> bool:
        if self._any_denied[0] is not (denied := self._samples.denied):
            self._any_denied = denied, bool(denied.any())
        return self._any_denied[1]

    @property
    def _has_edits(self) -> bool:
        if self._samples.relabels:
            return True
        denied, has_denials = self._any_denied
        return has_denials if denied is self._samples.denied else self._has_denials

    def _denied_among(self, ids: Ints) -> Mask:
        return self._samples.denied[ids] & (ids >= 0)

    def _relabels_among(self, ids: Ints) -> dict[int, tuple[int, int]]:
        relabels = self._samples.relabels
        return {i: relabels[i] for i in ids.tolist() if i in relabels} if relabels else {}

    def _out_of_reach(self, ids: Ints) -> Ints:
        """Those that a loop which lives off its stored batches has in none of them."""
        if not self.on_stored_batches or self.tracked is None or self.tracked.in_pass:
            return ids[:0]
        stored = [
            numbering.ids(batch.drawn)
            for tracked, batch in self._loaders.live_batches()
            if tracked.trains and batch.drawn is not None and (numbering := self.numbering(tracked))
        ]
        return np.setdiff1d(ids, np.concatenate(stored)) if stored else ids[:0]

    def skips(self, proxy: SamplerProxy) -> bool:
        """Whether to keep a batch from the loop, for `--skip-batches`. Otherwise its update is left out."""
        state, tracked = self._state, proxy.tracked
        if self._counts_batches or tracked.held:
            return False
        # A script may divide by the number of batches that an epoch gave it.
        if proxy.fresh and not (tracked.has_ids and state.batches_to_skip < length_hint(proxy)):
            return False
        state.batches_to_skip -= 1
        return True

    def hand_out(
        self, proxy: SamplerProxy, indices: Ints | None, data: Any, drawn_by: TrackedLoader | None = None
    ) -> tuple[Any] | None:
        """A training batch as the loop gets it. One that was loaded ahead of a denial is skipped, or loaded again.

        `drawn_by` is the loader that a trial has recorded it from.
        """
        tracked = drawn_by or proxy.tracked
        numbering, relabels = self.numbering(tracked), {}
        if numbering and indices is not None and self._has_edits:
            if (denied := tracked.denied()) and denied(indices).any():
                if not (self._keeps_count or drawn_by) or not (allowed := proxy.allowed(indices.tolist(), denied)):
                    return None
                indices = np.array(allowed, dtype=np.int64)
                with fork_rng():
                    data = numbering.source.load(indices, derive_seed("again", self._state.step))
            if self._samples.relabels:
                rows = count_rows(data, tensors_in([item for _, item in items_of(data)]), len(indices))
                ids = numbering.ids_of_rows(indices, rows)
                try:
                    data, relabels = self._samples.relabelled(ids, data), self._relabels_among(ids)
                except Refused as error:  # the batch keeps its old labels, so its update will be left out
                    self._notices.warn_once(str(error))
        batch = self._loaders.add(proxy, indices, data)
        batch.relabels = relabels
        if drawn_by:
            self.identify(drawn_by, batch)
        self.last_data, self.on_stored_batches = data, False
        return (data,)

    def identify(self, tracked: TrackedLoader, batch: FetchedBatch) -> Ints | None:
        if batch.ids is not None or batch.drawn is None or self._samples.source.stream:
            return batch.ids
        if numbering := self.numbering(tracked):
            batch.ids = numbering.ids_of_rows(batch.drawn, batch.size)
        return batch.ids

    def obeys(self, batch: FetchedBatch) -> bool:
        if batch.ids is None or not (self._has_edits or batch.relabels):
            return True
        written = {i: batch.relabels[i] for i in batch.ids.tolist() if i in batch.relabels}
        return not self._denied_among(batch.ids).any() and written == self._relabels_among(batch.ids)

    def rewrite_held(self, may_reuse: bool) -> None:
        """Write the latest edits into the batches that the loop has been given already."""
        denied, relabels, reused = self._rewritten_for
        if denied is self._samples.denied and relabels is self._samples.relabels and reused == may_reuse:
            return
        self._rewritten_for = self._samples.denied, self._samples.relabels, may_reuse
        for tracked, batch in self._loaders.live_batches():
            is_held = batch in tracked.held
            if tracked.trains and (is_held or may_reuse):
                self._rewrite(tracked, batch)
                if not is_held and (batch.rows_rewritten or batch.labels_rewritten):
                    self.passes_in_doubt = _TAKEN_AHEAD + 1

    def count_down_doubt(self) -> None:
        """After a few passes, the loop has taken its batch from its store since the rewrite, so it has no old copy."""
        self.passes_in_doubt -= 1
        for tracked, batch in () if self.passes_in_doubt else self._loaders.live_batches():
            if batch not in tracked.held:
                batch.rows_rewritten = batch.labels_rewritten = False

    def before_forward(self, inputs: Callable[[], Sequence[Tensor]]) -> None:
        """The loop may come back to a batch that it was given before an edit."""
        if self._has_edits:
            for tracked, batch in self._loaders.batches_with(inputs()):
                if tracked.trains and self.identify(tracked, batch) is not None and not self.obeys(batch):
                    self._rewrite(tracked, batch)

    def _rewrite(self, tracked: TrackedLoader, batch: FetchedBatch) -> None:
        if self.identify(tracked, batch) is None or not self._samples.in_order:
            return
        batch.restore_rows()
        assert batch.ids is not None
        wanted, column = self._relabels_among(batch.ids), self._task.label_column
        if wanted != batch.relabels and column.key is not None and len(batch.ids) == batch.size:
            classes = {i: original for i, (_, original) in batch.relabels.items()}
            classes |= {i: label for i, (label, _) in wanted.items()}
            labels = {row: column.to_label(classes[i]) for row, i in enumerate(batch.ids.tolist()) if i in classes}
            known = {row: label for row, label in labels.items() if label is not None}
            if known == labels and batch.overwrite_labels(column.key, known):
                batch.relabels = wanted
        batch.overwrite_rows(self._denied_among(batch.ids))

    def saw_the_rewrite(
        self, batch: FetchedBatch, inputs: Callable[[], Sequence[Tensor]], target: Tensor | None
    ) -> bool:
        """The loop may have made its own copies of a batch before wlab wrote into it."""
        rows, labels = batch.rows_rewritten, batch.labels_rewritten
        batch.rows_rewritten = batch.labels_rewritten = False
        if rows and not (batch.has_values_of(inputs()) or batch.has_sums_of(inputs())):
            return False
        if not (rows or labels):
            return True
        if target is None:  # its labels cannot be seen, so go by whether the loop works on copies
            has_own = any(batch is found for _, found in self._loaders.batches_with(inputs()))
            return not labels or (has_own and self._task.label_column.is_plain)
        classes = [self._task.label_column.to_classes(column) for column in batch.columns.values()]
        return any(alike(own, target) for own in (*batch.tensors, *classes))
