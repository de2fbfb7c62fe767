"""A user's dataset, with the settings of its DataLoader if it came in one."""

import copy
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from wlab import frames
from wlab.engine.data.class_names import class_names_in_dataset
from wlab.engine.data.image_files import ImageFiles
from wlab.errors import Refused
from wlab.recipe.sample_transform import SampleTransform
from wlab.surgery import user_generators
from wlab.surgery.layers import Ints
from wlab.surgery.rng import fork_rng, seed_rngs
from wlab.surgery.rollback.transaction import Transaction
from wlab.surgery.tracing.tracer import tensors_in

MAX_EPOCH = 2**24  # the most samples to draw from a sampler that has no length, and so may never end
_COLLATE_SEEDS = 12  # under which a collate_fn is tried on a few samples


class Order(NamedTuple):
    ids: Ints
    ends: Ints | None = None  # where each batch ends, if the user's batch sampler decides that


class LoadFailure(Exception):
    """An error in the user's dataset, in a form that a DataLoader worker can send back."""

    def __init__(self, message: str, user_frames: str, samples: list[int]) -> None:
        super().__init__(message, user_frames, samples)
        self.message, self.user_frames, self.samples = message, user_frames, samples

    def __str__(self) -> str:
        return f"{self.user_frames}\n{self.message}".strip("\n")


class DataSource:
    def __init__(self, data: Any, name: str, *, shuffle: bool, borrowed: bool = False, has_ids: bool = True) -> None:
        """`borrowed` means that an own loop reads the dataset too. Without `has_ids`, its samples cannot be told."""
        self._borrowed = borrowed
        self.loader: DataLoader[Any] | None = data if isinstance(data, DataLoader) else None
        loader = self.loader
        dataset: Any = data if loader is None else loader.dataset
        self.dataset: Any = dataset
        self.batch_size = None if loader is None else loader.batch_size
        self.drop_last = loader is not None and loader.drop_last
        self.own_workers = 0 if loader is None else loader.num_workers
        self.transform: SampleTransform | None = None
        self.loading: dict[str, Any] = {}  # a recipe's arguments for the DataLoader
        self._collate: Any = default_collate if loader is None else loader.collate_fn
        self._shuffle = shuffle
        self.sampler: Any = None if loader is None else loader.sampler
        # Whether the user's code decides the batches, so that their size is not ours to set.
        self.own_batches = loader is not None and loader.batch_size is None
        batches = loader.batch_sampler if loader is not None and self.own_batches else None
        if type(batches) is torch_data.BatchSampler:
            self.sampler, self.batch_size, self.drop_last = batches.sampler, batches.batch_size, batches.drop_last
            self.own_batches = False
        elif batches is not None:
            self.sampler = batches
        # If the samples have no ids, this says what kind of data it is.
        self.stream: str | None = None
        if data is None:
            self.stream = "not from a DataLoader"
        elif isinstance(self.dataset, IterableDataset):
            self.stream = "an IterableDataset"
        elif self.own_batches and batches is None:
            self.stream = "a DataLoader with batch_size=None"
        elif not has_ids:
            self.stream = "a DataLoader whose batches come out of order, or without whole-number ids"
        elif not hasattr(self.dataset, "__len__"):
            raise Refused(
                f"`{name}` has no length. Give its class a __len__, or make it an IterableDataset.", code="invalid_data"
            )
        self.size = 0 if self.stream else len(dataset)
        if not self.stream and not self.size:
            raise Refused(f"`{name}` is empty. It needs at least one sample.", code="invalid_data")
        self._generators = user_generators.find(self.dataset, self._collate)
        self.own_collate = self._collate is not default_collate
        self.batched = self.own_batches and batches is None  # the dataset gives whole batches
        self.gathers = type(self.dataset) is TensorDataset and not self.own_collate

    @classmethod
    def of_script(cls, data: Any, *, has_ids: bool = True) -> "DataSource":
        """For a loader or a dataset that a user's own loop reads too."""
        return cls(data, "loader", shuffle=False, borrowed=True, has_ids=has_ids)

    @property
    def plain(self) -> bool:
        """Whole batches can be gathered at once, with no user code and so no random draws."""
        return self.gathers and self.transform is None

    @property
    def has_lists(self) -> bool:
        """Whether a list in a batch may have an item for each sample. torch's collation does that only with text."""
        return self.own_collate or (self.transform is not None and self.transform.layout.holder is not None)

    @property
    def workers(self) -> int:
        return int(self.loading.get("num_workers", self.own_workers))

    def prepare(self, tx: Transaction, transform: SampleTransform | None, loading: dict[str, Any]) -> None:
        tx.set_attribute(self, "transform", transform)
        tx.set_attribute(self, "loading", loading)

    def worker_options(self) -> dict[str, Any]:
        names = ("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor")
        return ({} if self.loader is None else {name: getattr(self.loader, name) for name in names}) | self.loading

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"loader": None, "sampler": None}  # a spawned worker needs only `load`

    def order(self, epoch: int, seed: int) -> Order:
        """One epoch's ids, from the user's sampler under a private seed."""
        generator = torch.Generator().manual_seed(seed)
        sampler = self.sampler
        if isinstance(sampler, torch_data.DistributedSampler) and sampler.num_replicas > 1:
            # wlab splits each batch among the ranks itself.
            sampler = torch_data.DistributedSampler(
                sampler.dataset, num_replicas=1, rank=0, shuffle=sampler.shuffle, seed=sampler.seed
            )
        if sampler is None or type(sampler) is torch_data.SequentialSampler:
            shuffled = sampler is None and self._shuffle
            return Order(torch.randperm(self.size, generator=generator).numpy() if shuffled else np.arange(self.size))
        with fork_rng(seed):
            if isinstance(getattr(sampler, "generator", None), torch.Generator):
                sampler = copy.copy(sampler)
                sampler.generator = generator
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            drawn = list(islice(sampler, None if hasattr(sampler, "__len__") else MAX_EPOCH))
        ends = np.cumsum([len(batch) for batch in drawn]) if self.own_batches else None
        try:
            ids = np.fromiter((i for batch in drawn for i in batch) if self.own_batches else drawn, dtype=np.int64)
        except (TypeError, ValueError):
            ids = np.array([-1])
        if not len(ids) or ids.min() < 0 or ids.max() >= self.size:
            raise Refused(
                f"The sampler {type(sampler).__name__} must yield indices from 0 to {self.size - 1}.",
                code="invalid_data",
            )
        return Order(ids, ends)

    def load(self, ids: Ints, seed: int, *, augment: bool = False) -> Any:
        """Load and collate a batch. Unless the source is `plain`, this reseeds the global RNGs."""
        if not len(ids):
            return None
        if self.plain:
            return [tensor.index_select(0, torch.from_numpy(ids).to(tensor.device)) for tensor in self.dataset.tensors]
        seed_rngs(seed)
        if not self._generators:
            return self._fetch(ids, augment)
        with user_generators.preserved(self._generators) if self._borrowed else nullcontext():
            user_generators.seed(self._generators, seed)
            return self._fetch(ids, augment)

    def _fetch(self, ids: Ints, augment: bool) -> Any:
        dataset, indices, transform = self.dataset, ids.tolist(), self.transform
        # Subset's own __getitems__ is often a plain loop, which would hide which sample failed.
        one_by_one = not getattr(dataset.dataset if type(dataset) is Subset else dataset, "__getitems__", None)
        items: list[Any] = []
        try:
            if transform:
                items.extend(transform(dataset[i], augment) for i in indices)
            elif one_by_one:
                items.extend(map(dataset.__getitem__, indices))
            else:
                items = dataset.__getitems__(indices)
            indices = []  # a failure from here on is not a single sample's
            return self._collated(items)
        except Exception as error:  # the user's dataset or collate_fn
            failed_samples = indices[len(items) : len(items) + 1] if one_by_one or transform else []
            headline = f"an error. {error}" if isinstance(error, Refused) else frames.headline(error)
            raise LoadFailure(headline, frames.user_frames(error), failed_samples) from None

    def _collated(self, items: list[Any]) -> Any:
        if self.transform and self.transform.layout.holder is not None and not self.own_collate:  # it has boxes
            return self.transform.collate(items)
        return self._collate(items)

    def _prepared(self, items: list[Any]) -> Any:
        return self._collated([self.transform(item, True) for item in items] if self.transform else items)

    def batches(self, batch_size: int, seed: int) -> Iterator[Any]:
        """One pass over data that has no sample ids."""
        generator = torch.Generator().manual_seed(seed)
        options = self.worker_options()
        size = None if self.own_batches else batch_size
        sampler = None if isinstance(self.dataset, IterableDataset) else self.sampler
        options |= {"collate_fn": self._prepared, "drop_last": self.drop_last, "generator": generator}
        return iter(DataLoader(self.dataset, size, sampler=sampler, **options))

    def keeps_order(self) -> bool:
        """Whether row i of a batch is its i-th sample. A collate_fn may sort them by length, or mix them."""
        if self._collate is default_collate or self.stream:
            return True
        ids = np.unique(np.linspace(0, self.size - 1, 16).astype(np.int64))
        try:
            with fork_rng():
                forward, backward = (self._rows(order, 0) for order in (ids, ids[::-1]))
                # It may mix only some batches, or mix each row with its mirror image.
                first, *others = (self._rows(ids[::3], seed) for seed in range(_COLLATE_SEEDS))
        except LoadFailure:  # training will report it
            return True
        rows = [(a, b) for a, b in zip(forward, backward) if not a.equal(a.flip(0))]
        is_in_order = not rows or any(a.equal(b.flip(0)) for a, b in rows)
        return is_in_order and (not first or all(any(map(torch.equal, first, other)) for other in others))

    def _rows(self, ids: Ints, seed: int) -> list[torch.Tensor]:
        """The tensors of a batch that have a row for each sample."""
        return [tensor for tensor in tensors_in(self.load(ids.copy(), seed)) if tensor.shape[:1] == ids.shape]

    def known_targets(self, position: int = -1) -> torch.Tensor | None:
        """Every sample's target, at this position of its tuple, where that is certain without loading the samples."""
        return _known_targets(self.dataset, position) if self._collate is default_collate else None

    def class_names(self) -> list[str] | None:
        return class_names_in_dataset(self.dataset)


def _known_targets(dataset: Any, position: int) -> torch.Tensor | None:
    if type(dataset) is Subset:
        targets = _known_targets(dataset.dataset, position)
        return None if targets is None else targets[torch.as_tensor(dataset.indices)]
    if type(dataset) is TensorDataset:
        return dataset.tensors[position] if len(dataset.tensors) > max(1, position) else None
    # `targets` is trusted only on classes known to return it: a subclass may well change the label.
    stock = type(dataset).__module__.startswith("torchvision.") and getattr(dataset, "target_transform", True) is None
    targets = getattr(dataset, "targets", None) if stock or type(dataset) is ImageFiles else None
    if isinstance(targets, torch.Tensor | list) and len(targets) == len(dataset) and not isinstance(targets[0], str):
        return torch.as_tensor(targets)
    return None
