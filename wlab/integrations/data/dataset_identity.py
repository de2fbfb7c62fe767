"""Recognises a dataset by what it holds, since a script may build it anew, reorder it or take another subset of it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import Subset, TensorDataset

from wlab.engine.api import DataSource, LoadFailure, sample_keys
from wlab.surgery.layers import Ints
from wlab.surgery.rng import fork_rng

_PROBES = 8  # samples that are loaded from both datasets when nothing else can be compared


def translation(dataset: Any, reference: Any) -> Ints | None:
    """For each sample of `dataset`, its id in `reference` or else -1. None if no sample is known to be in both."""
    if not (sample_keys.has_ids(dataset) and sample_keys.has_ids(reference)):
        return None
    (base, ids), (reference_base, reference_ids) = _without_subsets(dataset), _without_subsets(reference)
    if (in_base := _match(base, reference_base)) is None:
        return None
    found = _positions(in_base[ids], reference_ids)
    return found if (found >= 0).any() else None


def share_in(dataset: Any, reference: Any) -> float:
    """The share of the dataset's samples that `reference` has too."""
    if dataset is reference:
        return 1.0
    ids = translation(dataset, reference)
    return 0.0 if ids is None else float((ids >= 0).mean())


def is_subset_of(dataset: Any, reference: Any) -> bool:
    """Whether both take their samples from the very same object."""
    if not (sample_keys.has_ids(dataset) and sample_keys.has_ids(reference)):
        return dataset is reference
    return _without_subsets(dataset)[0] is _without_subsets(reference)[0]


def marks_of(dataset: Any) -> list[Ints]:
    """For each array or list of inputs, hashes of a few entries. They change if the script shuffles it in place."""
    if not sample_keys.has_ids(dataset) or type(dataset) is list:
        return []
    base = dataset
    while type(base) is Subset and sample_keys.has_ids(base.dataset):
        base = base.dataset
    ids = [i % len(base) for i in range(_PROBES)]  # the first ones, since a dataset may grow
    attributes = base.tensors if type(base) is TensorDataset else sample_keys.entries_of(base).values()
    inputs = [entries for entries in attributes if entries[0] is not None and not _is_one_integer(entries[0])]
    return [
        sample_keys.entry_hashes([e[ids] if isinstance(e, Tensor | np.ndarray) else [e[i] for i in ids]])
        for e in inputs
    ]


def has_moved(dataset: Any, marks: list[Ints]) -> bool:
    """Whether its indices no longer stand for the samples that they did when the marks were taken."""
    now = marks_of(dataset) if marks else []
    return bool(now) and len(now) == len(marks) and all((a != b).mean() > 0.5 for a, b in zip(now, marks))


def _without_subsets(dataset: Any) -> tuple[Any, Ints]:
    ids = np.arange(len(dataset))
    while type(dataset) is Subset and hasattr(dataset.dataset, "__len__"):
        ids, dataset = np.asarray(dataset.indices, dtype=np.int64)[ids], dataset.dataset
    return dataset, ids % len(dataset)


def _positions(keys: Ints, reference: Ints) -> Ints:
    """Where each key is in `reference`, or -1. The second occurrence of a key is matched with the second, and so on."""
    order, own_order = np.argsort(reference, kind="stable"), np.argsort(keys, kind="stable")
    sorted_keys = keys[own_order]
    first, end = (np.searchsorted(reference[order], sorted_keys, side) for side in ("left", "right"))
    occurrence = np.arange(len(keys)) - np.searchsorted(sorted_keys, sorted_keys)
    found = np.empty(len(keys), dtype=np.int64)
    found[own_order] = np.where(first < end, order[np.minimum(first + occurrence, end - 1)], -1)
    return found


def _match(dataset: Any, reference: Any) -> Ints | None:
    same_order = np.arange(len(dataset))
    if dataset is reference:
        return same_order
    if type(dataset) is not type(reference):
        return None
    if type(dataset) is TensorDataset:
        return _match_rows(dataset.tensors, reference.tensors)
    if type(dataset) is Tensor:
        return _match_rows((dataset,), (reference,))
    if type(dataset) is list:  # the same items, perhaps shuffled
        keys, reference_keys = (np.array([id(item) for item in items]) for items in (dataset, reference))
        found = _positions(keys, reference_keys)
        # Python shares plain values such as small integers, so for those a partial match shows nothing.
        if found.min() >= 0 or (found.max() >= 0 and not isinstance(dataset[0], sample_keys.PLAIN)):
            return found
    ours, theirs = sample_keys.entries_of(dataset), sample_keys.entries_of(reference)
    if ours.keys() != theirs.keys():
        return None
    are_equal = len(dataset) == len(reference) and _equal(list(ours.values()), list(theirs.values()))
    if sample_keys.texts_of(dataset) != sample_keys.texts_of(reference) or all(
        _is_one_integer(entries[0]) for entries in ours.values()
    ):
        # The entries do not say which samples these are: they may be mere labels, or files in another folder.
        return same_order if are_equal and _give_same_samples(dataset, reference) else None
    if are_equal:
        return same_order
    keys, reference_keys = (sample_keys.entry_hashes(list(entries.values())) for entries in (ours, theirs))
    return _positions(keys, reference_keys) if sample_keys.are_distinct(reference_keys) else None


def _match_rows(tensors: tuple[Tensor, ...], reference: tuple[Tensor, ...]) -> Ints | None:
    if [(t.shape[1:], t.dtype) for t in tensors] != [(t.shape[1:], t.dtype) for t in reference]:
        return None
    if _equal(tensors[0], reference[0]):  # the labels may have been made anew
        return np.arange(len(tensors[0]))
    keys, reference_keys = sample_keys.row_hashes(tensors), sample_keys.row_hashes(reference)
    if len(keys) != len(reference_keys) and not sample_keys.are_distinct(reference_keys):
        return None
    return _positions(keys, reference_keys)


def _is_one_integer(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not value.ndim and not value.is_floating_point()
    return isinstance(value, int | np.integer)


def _give_same_samples(dataset: Any, reference: Any) -> bool:
    sources = [DataSource.of_script(data) for data in (dataset, reference)]
    ids = np.unique(np.linspace(0, len(dataset) - 1, _PROBES).astype(np.int64))
    try:
        with fork_rng():
            return all(_equal(*(source.load(ids[i : i + 1], 0) for source in sources)) for i in range(len(ids)))
    except LoadFailure:
        return False


def _equal(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and torch.equal(a, b.to(a))
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.dtype != object:
        return np.array_equal(a, b)
    if type(a) is not type(b):
        return False
    if isinstance(a, list | tuple | np.ndarray):
        return len(a) == len(b) and all(map(_equal, a, b))
    if isinstance(a, dict):
        return _equal(tree_leaves(dict(a)), tree_leaves(dict(b)))
    return isinstance(a, sample_keys.PLAIN) and bool(a == b)
