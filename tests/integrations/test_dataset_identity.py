"""Which samples two datasets have in common."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, Subset, TensorDataset

from wlab.integrations.data.dataset_identity import is_subset_of, share_in, translation

SIZE = 40
X, Y = torch.rand(SIZE, 2, 3, generator=torch.Generator().manual_seed(0)), torch.arange(SIZE) % 3
PAIRS = list(zip(X, Y))
WHOLE = TensorDataset(X, Y)


class Own(Dataset):
    def __init__(self, entries, **attributes):
        self.entries = entries
        vars(self).update(attributes)

    def __len__(self):
        return len(self.entries)

    def __getitem__(self, i):
        return torch.rand(1) + len(getattr(self, "root", ""))


KINDS = {
    "tensors": lambda ids: TensorDataset(X[ids], Y[ids]),
    "half precision": lambda ids: TensorDataset(X[ids].bfloat16().transpose(1, 2), Y[ids] > 0),
    "a tensor": lambda ids: X[ids],
    "subset": lambda ids: Subset(WHOLE, ids),
    "negative indices": lambda ids: Subset(WHOLE, torch.tensor(ids) - SIZE),
    "nested subsets": lambda ids: Subset(Subset(TensorDataset(X.flip(0), Y.flip(0)), range(SIZE)[::-1]), ids),
    "list": lambda ids: [PAIRS[i] for i in ids],
    "arrays": lambda ids: Own(X.numpy()[ids], targets=Y[ids].tolist(), transform=object()),
    "files": lambda ids: Own([(f"{i}.png", i % 3) for i in ids], root="train"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_samples_are_found_in_any_order_and_any_part(kind):
    for seed in range(20):
        chance = random.Random(seed)
        ours, theirs = (chance.sample(range(SIZE), chance.choice([5, 25, SIZE])) for _ in range(2))
        true = [theirs.index(i) if i in theirs else -1 for i in ours]
        dataset, reference = KINDS[kind](ours), KINDS[kind](theirs)
        found = translation(dataset, reference)
        assert (found is None and max(true) < 0) or found.tolist() == true
        assert share_in(dataset, reference) == np.mean([i in theirs for i in ours])


def test_equal_samples_are_matched_one_to_one():
    twice = [0, 1, 2, 0, 1, 2]
    assert sorted(translation(KINDS["tensors"](sorted(twice)), KINDS["tensors"](twice))) == list(range(6))


def test_new_labels_leave_the_samples_the_same():
    assert translation(TensorDataset(X, Y + 1), WHOLE).tolist() == list(range(SIZE))


@pytest.mark.parametrize(
    ("dataset", "reference"),
    [
        (TensorDataset(X + 1, Y), WHOLE),
        (TensorDataset(Y[:10], Y[:10]), TensorDataset(Y, Y)),
        (Own(["a", "b"], root="held out"), Own(["a", "b"], root="train")),
        (Own([0, 1], root="held out"), Own([0, 1], root="train")),
        (Own([1, 0]), Own([0, 1])),
        (Own(X, order=[*range(1, SIZE), 0]), Own(X, order=list(range(SIZE)))),
        (PAIRS, WHOLE),
        ([], PAIRS),
    ],
)
def test_other_data_is_not_taken_for_the_same(dataset, reference):
    state = torch.get_rng_state()
    assert translation(dataset, reference) is None
    assert torch.get_rng_state().equal(state)


def test_a_subset_is_of_the_very_same_object():
    assert is_subset_of(Subset(WHOLE, [1]), WHOLE) and not is_subset_of(TensorDataset(X, Y), WHOLE)
