"""Tags the batches of a user's DataLoaders with their sample ids, and keeps denied samples out of them."""

import copy
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, tee
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from wlab.integrations.data.fetched_batch import FetchedBatch
from wlab.integrations.variables import CallSite, call_site
from wlab.surgery.layers import Ints, Mask

_MAX_HELD = 512  # batches that a loop may fetch ahead
_MAX_KEPT = 4  # of those, that wlab keeps alive so as to recognise their copies
_SMALLEST_BATCH = 2  # that a denial leaves, since a BatchNorm cannot train on one sample
_numbers = count()


def plain_loader(loader: Any) -> Any:
    """The DataLoader inside Accelerate's wrapper."""
    return getattr(loader, "base_dataloader", loader)


def ids_of(batch: Any) -> Ints | None:
    """None unless the sampler gave whole numbers."""
    if type(batch) is list and batch and type(batch[0]) is int:
        try:
            return np.frombuffer(array("q", batch), np.int64)  # NumPy would first search the list for its type
        except (TypeError, OverflowError):
            pass
    try:
        ids = np.array(batch)
    except (ValueError, TypeError, RuntimeError):
        return None
    return ids.astype(np.int64, copy=False) if ids.ndim == 1 and ids.dtype.kind in "iu" else None


class TrackedLoader:
    """What wlab knows of one DataLoader."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.number = next(_numbers)
        self.original = weakref.ref(loader)
        # A loader that is written inline in a `for` is gone at once, and its persistent workers must end with it.
        self.loader = copy.copy(loader)
        vars(self.loader)["_iterator"] = None
        self.dataset: Any = loader.dataset
        self.has_ids = loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)
        self.has_ids &= getattr(loader, "in_order", True)
        self.drop_last = bool(getattr(loader.batch_sampler, "drop_last", False))
        self.held: deque[FetchedBatch] = deque(maxlen=_MAX_HELD)  # handed out, and not yet used
        self.ahead = 0  # how many were held when the loop last trained on one
        self.site: CallSite = ()  # where its latest pass began
        self.iterating: Callable[[], object] = lambda: None  # gives the SamplerProxy of the pass that is under way
        self.finished_a_pass = False
        # These are set once it is known to load the training data.
        self.trains = False
        self.denied: Callable[[], Callable[[Ints], Mask] | None] = lambda: None  # gives a test of its ids, if any are
        self.keeps_count = False  # an epoch must have as many batches as len(loader) says

    @property
    def in_pass(self) -> bool:
        return self.iterating() is not None


class SamplerProxy:
    """Stands between a loader's iterator and its sampler. Without denials it passes on what the sampler gives."""

    def __init__(self, tracked: TrackedLoader, sampler: Any, on_pass: Callable[[TrackedLoader], object]) -> None:
        self.tracked, self._sampler, self._on_pass = tracked, sampler, on_pass
        self.drawn: deque[Any] = deque()  # the ids of the batches that are being loaded
        self.token = object()  # of the pass
        self.fresh = True  # no batch of this pass has been handed out
        self._spare: list[Any] = []  # the latest allowed ids

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_sampler"), name)

    def __iter__(self) -> Iterator[Any]:
        self.drawn, self.fresh, self.token = deque(), True, object()
        self.tracked.site = call_site()
        self._on_pass(self.tracked)
        source: Iterator[Any] = iter(self._sampler)  # now, since a sampler may draw its seed here
        if not self.tracked.has_ids:
            return source
        batches = self._batches(source, self.drawn)
        return _StatefulBatches(batches, source) if hasattr(source, "load_state_dict") else batches

    def _batches(self, source: Iterator[Any], drawn: deque[Any]) -> Iterator[Any]:
        tracked = self.tracked
        while (batch := next(source, None)) is not None:
            if (denied := tracked.denied()) and (ids := ids_of(batch)) is not None:
                if tracked.keeps_count and not self._spare and denied(ids).all():
                    source, ahead = tee(source)
                    self._spare = next(filter(None, (_without(later, denied) for later in ahead)), [])
                if not (batch := self.allowed(batch, denied)):
                    continue
            elif tracked.keeps_count or tracked.drop_last:
                self._spare = batch
            drawn.append(batch)
            yield batch

    def allowed(self, batch: Any, denied: Callable[[Ints], Mask]) -> list[Any]:
        """Without its denied ids. Where a batch must not shrink or vanish, ids that were drawn just before fill it."""
        tracked, kept = self.tracked, _without(batch, denied)
        spare = kept + [i for i in _without(self._spare, denied) if i not in kept]
        self._spare = spare[: 2 * len(batch)]
        if not tracked.keeps_count and not kept:
            return []
        if not spare:
            return list(batch)  # its update will be left out
        size = len(batch) if tracked.drop_last or not kept else min(len(batch), max(len(kept), _SMALLEST_BATCH))
        return [spare[i % len(spare)] for i in range(size)]

    def take_ids(self) -> Ints | None:
        """Those of the batch that has just been loaded, or has failed to load."""
        return ids_of(self.drawn.popleft()) if self.drawn else None


class _StatefulBatches:
    """torchdata's StatefulDataLoader saves the state of its sampler's iterator, and must find it behind wlab's."""

    def __init__(self, batches: Iterator[Any], source: Any) -> None:
        self._batches, self._source = batches, source

    def __iter__(self) -> "_StatefulBatches":
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def state_dict(self) -> Any:
        return self._source.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._source.load_state_dict(state)


def _without(batch: Any, denied: Callable[[Ints], Mask]) -> list[Any]:
    return [i for i, is_denied in zip(batch, denied(np.asarray(batch, dtype=np.int64))) if not is_denied]


class Loaders:
    """Every loader that the script has iterated over, and every batch of which it still has a tensor."""

    def __init__(self) -> None:
        self.on_pass: Callable[[TrackedLoader], object] = lambda tracked: None
        self._by_loader: weakref.WeakKeyDictionary[DataLoader[Any], TrackedLoader] = weakref.WeakKeyDictionary()
        self._tracked: weakref.WeakSet[TrackedLoader] = weakref.WeakSet()
        self._by_tensor: dict[int, tuple[TrackedLoader, FetchedBatch]] = {}
        self._tensor_ids: dict[int, int] = {}  # by id of the weak reference
        self.newest: tuple[TrackedLoader, FetchedBatch] | None = None
        self.newest_data: Any = None
        self._kept: deque[tuple[FetchedBatch, Any]] = deque(maxlen=_MAX_KEPT)

    def __iter__(self) -> Iterator[TrackedLoader]:
        return iter(list(self._tracked))

    def track(self, loader: DataLoader[Any]) -> TrackedLoader:
        if loader not in self._by_loader:
            self._by_loader[loader] = tracked = TrackedLoader(loader)
            self._tracked.add(tracked)
            persistent = getattr(loader, "_iterator", None)
            if persistent is not None:
                sampler = persistent._index_sampler
                own = sampler._sampler if isinstance(sampler, SamplerProxy) else sampler
                persistent._index_sampler = self.proxy(loader, own)
        return self._by_loader[loader]

    def proxy(self, loader: DataLoader[Any], sampler: Any) -> SamplerProxy:
        return SamplerProxy(self.track(loader), sampler, partial(_pass_begins, weakref.ref(self)))

    def add(self, proxy: SamplerProxy, ids: Ints | None, data: Any) -> FetchedBatch:
        tracked, batch = proxy.tracked, FetchedBatch(ids, data, self._forget)
        batch.pass_token, batch.first = proxy.token, proxy.fresh
        if self.newest and (held := self.newest[0].held) and held[-1] is self.newest[1]:
            self._kept.append((self.newest[1], self.newest_data))
        elif self._kept:
            self._kept.popleft()
        if proxy.fresh:
            while len(tracked.held) > tracked.ahead:  # a prefetcher goes on into the next pass
                tracked.held.popleft()
            tracked.iterating, proxy.fresh = weakref.ref(proxy), False
        tracked.held.append(batch)
        for ref in batch.refs:
            self._tensor_ids[id(ref)] = key = id(ref())
            self._by_tensor[key] = tracked, batch
        self.newest, self.newest_data = (tracked, batch), data
        return batch

    def data_of(self, batch: FetchedBatch) -> Any:
        """None unless it is one of the last few."""
        known = [*self._kept, (self.newest[1], self.newest_data)] if self.newest else []
        return next((data for other, data in known if other is batch), None)

    def _forget(self, ref: Any) -> None:
        self._by_tensor.pop(self._tensor_ids.pop(id(ref), 0), None)

    def batches_with(self, tensors: Sequence[Tensor]) -> list[tuple[TrackedLoader, FetchedBatch]]:
        """The batches that these very tensors belong to, or are views of."""
        found = (self._by_tensor.get(id(tensor)) or self._by_tensor.get(id(tensor._base)) for tensor in tensors)
        return [pair for pair in found if pair]

    def live_batches(self) -> list[tuple[TrackedLoader, FetchedBatch]]:
        return list({id(pair[1]): pair for pair in list(self._by_tensor.values())}.values())


def _pass_begins(loaders: "weakref.ref[Loaders]", tracked: TrackedLoader) -> None:
    """A persistent iterator keeps its proxy after wlab has detached."""
    if alive := loaders():
        alive.on_pass(tracked)
