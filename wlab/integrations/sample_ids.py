"""Tags the batches of a user's DataLoader with their sample ids, and keeps denied samples out of them."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import tee
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from wlab.engine.api import target_of
from wlab.surgery.layers import Ints, Mask
from wlab.surgery.tracing.tracer import tensors_in

_MOST_HELD = 512  # batches that a loop may fetch ahead
_SMALLEST = 2  # samples that a denial leaves in a batch, since a BatchNorm cannot train on one
_LARGEST_MARK = 2**18  # elements


def alike(a: Tensor, b: Tensor) -> bool:
    """Whether they hold the same values, whatever their shape, type and device."""
    if a.numel() != b.numel() or a.layout != torch.strided or b.layout != torch.strided or a.is_nested or b.is_nested:
        return False
    return a is b or torch.equal(a.detach().reshape(-1).to(b), b.detach().reshape(-1))


def _has_rows(tensor: Tensor, size: int) -> bool:
    return (
        tensor.layout == torch.strided and not tensor.is_nested and tensor.shape[:1] == (size,) and tensor.numel() > 0
    )


class FetchedBatch:
    """A batch that the loop has been given. Only its target is kept alive."""

    def __init__(self, ids: Ints | None, data: Any, token: object) -> None:
        self.token = token  # of its pass over the data
        flat = type(data) in (list, tuple) and all(isinstance(item, Tensor) for item in data)
        tensors = data if flat else tensors_in(dict(data) if hasattr(data, "keys") else data)
        target = target_of(data)
        self.ids, self._tensors = ids, [weakref.ref(tensor) for tensor in tensors]
        self.target = target if isinstance(target, Tensor) and target.numel() <= _LARGEST_MARK else None
        self.size = len(ids) if ids is not None else next((len(t) for t in tensors if t.ndim), 1)
        self.rewritten = False

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for ref in self._tensors if (tensor := ref()) is not None]

    def among(self, tensors: Sequence[Tensor], *, by_value: bool) -> bool:
        if by_value:
            return any(alike(own, other) for own in self.tensors for other in tensors if own.numel() > 1)
        return any(own is other or own is other._base for own in self.tensors for other in tensors)

    def reordered_in(self, tensors: Sequence[Tensor]) -> bool:
        """Whether one of these holds the rows of one of the batch's tensors, in another order."""
        sums = [
            [
                t.detach().reshape(self.size, -1).sum(1, dtype=torch.float32).cpu()
                for t in side
                if _has_rows(t, self.size)
            ]
            for side in (self.tensors, tensors)
        ]
        return any(a.sort()[0].equal(b.sort()[0]) and not any(map(b.equal, sums[0])) for a in sums[0] for b in sums[1])

    def rewrite(self, denied: Mask) -> None:
        """Overwrite its denied rows with others of its rows, where all its tensors are still in reach."""
        tensors = self.tensors
        if self.ids is None or not (bad := denied[self.ids]).any() or bad.all() or len(tensors) < len(self._tensors):
            return
        if all(tensor.shape[:1] == (self.size,) and tensor._base is None for tensor in tensors):
            rows = np.arange(self.size)
            rows[bad] = np.resize(rows[~bad], int(bad.sum()))
            for tensor in {id(t): t for t in tensors}.values():
                tensor.data.copy_(tensor.data[torch.from_numpy(rows)])
            self.ids, self.rewritten = self.ids[rows], True


class TrackedLoader:
    """What wlab knows of one DataLoader."""

    every: ClassVar["weakref.WeakKeyDictionary[DataLoader[Any], TrackedLoader]"] = weakref.WeakKeyDictionary()

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, self.dataset = weakref.ref(loader), loader.dataset
        self.has_ids = loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)
        self.has_ids &= getattr(loader, "in_order", True)
        self.drop_last = bool(getattr(loader.batch_sampler, "drop_last", False))
        self.held: deque[FetchedBatch] = deque(maxlen=_MOST_HELD)  # handed out, and not yet trained on
        self.last: Any = None  # the newest batch itself
        self.sampler_proxy: Callable[[], SamplerProxy | None] = lambda: None  # of the pass that is under way
        # Set once the loader is known to be the training data.
        self.denied: Callable[[], Mask | None] = lambda: None
        self.keeps_count = False  # an epoch must have as many batches as len(loader) says

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> "TrackedLoader":
        if loader not in cls.every:
            cls.every[loader] = cls(loader)
            if (persistent := getattr(loader, "_iterator", None)) and not isinstance(
                persistent._index_sampler, SamplerProxy
            ):
                persistent._index_sampler = SamplerProxy(cls.every[loader], persistent._index_sampler)
        return cls.every[loader]

    @property
    def loader(self) -> DataLoader[Any] | None:
        return self._loader()

    def match(self, tensors: Sequence[Tensor]) -> FetchedBatch | None:
        """The held batch that these tensors are from."""
        if len(self.held) == 1:
            return self.held[0]
        return next((h for by_value in (False, True) for h in self.held if h.among(tensors, by_value=by_value)), None)

    def claim(self, tensors: Sequence[Tensor]) -> FetchedBatch | None:
        """Take that batch off the list, with those that the loop has passed over. If none fits, the oldest goes."""
        found = self.match(tensors)
        while self.held and self.held.popleft() is not found and found:
            pass
        return found


class SamplerProxy:
    """Stands between a loader's iterator and its sampler. Without denials it passes on what the sampler gives."""

    def __init__(self, tracked: TrackedLoader, sampler: Any) -> None:
        self.tracked, self._sampler = tracked, sampler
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
        source = iter(self._sampler)  # now, since a sampler may draw its seed here
        return self._batches(source, self.drawn) if self.tracked.has_ids else source

    def _batches(self, source: Iterator[Any], drawn: deque[Any]) -> Iterator[Any]:
        while (batch := next(source, None)) is not None:
            if (denied := self.tracked.denied()) is not None:
                if self.tracked.keeps_count and not self._spare and denied[ids_of(batch)].all():
                    source, ahead = tee(source)
                    self._spare = next(filter(None, ([i for i in later if not denied[i]] for later in ahead)), [])
                if not (batch := self.allowed(batch, denied)):
                    continue
            elif self.tracked.keeps_count or self.tracked.drop_last:
                self._spare = batch
            drawn.append(batch)
            yield batch

    def allowed(self, batch: Any, denied: Mask) -> list[Any]:
        """Without its denied ids. Where a batch must not shrink or vanish, ids that were drawn just before fill it."""
        tracked, kept = self.tracked, [i for i in batch if not denied[i]]
        spare = kept + [i for i in self._spare if not denied[i] and i not in kept]
        self._spare = spare[: 2 * len(batch)]
        if not spare or not (kept or tracked.keeps_count):
            return list(batch) * tracked.keeps_count  # the update is left out
        size = len(batch) if tracked.drop_last or not kept else min(len(batch), max(len(kept), _SMALLEST))
        return [spare[i % len(spare)] for i in range(size)]


def ids_of(batch: Any) -> Any:
    """None unless they are whole numbers."""
    try:
        ids = np.asarray(batch)
    except ValueError:
        return None
    return ids.astype(np.int64) if ids.ndim == 1 and ids.dtype.kind in "iu" else None
