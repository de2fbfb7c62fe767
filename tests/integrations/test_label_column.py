"""Finding a batch's labels, and the classes that they are trained as."""

import random

import pytest
import torch

from wlab.integrations.data.fetched_batch import FetchedBatch
from wlab.integrations.data.label_column import LabelColumn
from wlab.surgery.rollback.transaction import Transaction

SIZE, CLASSES = 200, 5


def batch_of(ids, *columns):
    return FetchedBatch(ids.numpy(), [torch.zeros(len(ids), 4), *columns], lambda ref: None)


@pytest.mark.parametrize("seed", range(40))
def test_the_column_and_its_mapping_are_found_and_survive_saving(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    shift = chance.choice([0, 1, -1, 10, None])
    mapping = torch.tensor(chance.sample(range(30), CLASSES)) if shift is None else torch.arange(CLASSES) + shift
    classes = torch.randint(CLASSES, (SIZE,))
    labels = mapping[classes].to(chance.choice([torch.long, torch.int32, torch.float32]))
    columns = chance.sample([labels, torch.arange(SIZE), torch.rand(SIZE), torch.randint(2, (SIZE,))], 4)
    column = LabelColumn()
    for ids in torch.randperm(SIZE).split(10):
        batch = batch_of(ids, *(each[ids] for each in columns))
        if column.confirmed:
            assert column.explains(batch, classes[ids])
            assert column.to_classes(labels[ids]).tolist() == classes[ids].tolist()
        else:
            column.find(batch, classes[ids], binary=False)
    assert columns[column.key - 1] is labels
    assert not column.explains(batch, (classes[ids] + 1) % CLASSES)
    loaded = LabelColumn()
    with Transaction() as tx:
        loaded.load_state_dict(column.state_dict(), tx)
    for each in (column, loaded):
        assert each.to_classes(labels).tolist() == classes.tolist()
        assert [each.to_label(i) for i in range(CLASSES)] == mapping.tolist()


def test_a_label_that_has_not_been_seen_has_no_class():
    column, labels = LabelColumn(), torch.tensor([7, 3, 7, 3])
    assert column.find(batch_of(torch.arange(4), labels), torch.tensor([0, 1, 0, 1]), binary=False)
    assert column.to_classes(torch.tensor([3, 5])).tolist() == [1, -1] and column.to_label(2) is None


def test_indices_and_constant_targets_are_no_labels():
    ids, column = torch.tensor([5, 9, 2, 7]), LabelColumn()
    column.guess(batch_of(ids, ids))
    assert column.key is None
    assert not column.find(batch_of(ids, ids), torch.tensor([0, 1, 1, 0]), binary=False)
    assert not column.find(batch_of(ids, torch.ones(4)), torch.ones(4), binary=True)
