"""`wlab serve` on two forked ranks, with a device and with a backend that refuses some tensors."""

import os
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import stand_in_device
import torch
from forked_ranks import rank_environments
from forks import Forked
from harness import MLP, refused, write_model

WEIGHTED = """
loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 4.0]))
"""
SPARSE = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.out = nn.Embedding(400, 4, sparse=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.out(self.table((x.flatten(1)[:, :3] * 400).long()).mean(1))

model = Net()
optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
"""


def prepare(environment, on_device, refusing):
    os.environ.update(environment)
    if on_device:
        stand_in_device.install()
    all_reduce = torch.distributed.all_reduce

    def like_nccl(tensor):
        if tensor.is_sparse or refusing.exists():
            raise RuntimeError("this backend cannot reduce that")
        return all_reduce(tensor)

    torch.distributed.all_reduce = like_nccl


@pytest.fixture
def on_ranks(tmp_path):
    def start(*parts, device="cpu"):
        path = write_model(tmp_path / "ranks", *parts)
        flags = ("--paused", "--eval-every", 0, "--device", device)
        ranks = [
            stack.enter_context(Forked(path, *flags, prepare=partial(prepare, own, device != "cpu", tmp_path / "no")))
            for own in rank_environments(2)
        ]
        run = ranks[0].connect()
        assert run, ranks[0].err + ranks[1].err
        return stack.enter_context(run), ranks

    with ExitStack() as stack:
        yield start


def test_class_weights_on_a_device(on_ranks, serve):
    (two, ranks), one = on_ranks(MLP, WEIGHTED, device=stand_in_device.NAME), serve(MLP, WEIGHTED)
    for run in (one, two):
        run.set(lr=0)
        run.step(5)
    assert [row.loss for row in two.samples()] == pytest.approx([row.loss for row in one.samples()], abs=1e-5)
    assert two.stop().checkpoint
    assert [rank.end() for rank in ranks] == [0, 0]


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_gradients_and_a_collective_that_raises(on_ranks, serve, tmp_path):
    (two, ranks), one = on_ranks(SPARSE), serve(SPARSE)
    two.step(3)
    (tmp_path / "no").touch()
    with refused("fault", "this backend cannot reduce that"):
        two.step(1)
    assert two.status().step == 3
    (tmp_path / "no").unlink()
    two.step(3)
    one.step(6)
    np.testing.assert_allclose(two.weights(0).weights, one.weights(0).weights, atol=1e-5)
    two.stop()
    assert [rank.end() for rank in ranks] == [0, 0]
