"""`wlab serve` on forked ranks: devices, watchpoints, buckets of gradients, and a backend that refuses some tensors."""

import os
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import pytest
import stand_in_device
import torch
from forked_ranks import rank_environments
from forks import Forked
from harness import MLP, refused, wait_for, write_model

from wlab.engine.distributed import gradient_averaging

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
# Files in the model's folder make the rank that they name go wrong. Each rank notes its passes and collectives.
SPOILABLE = """
RANK, HERE = os.environ.get("RANK", "0"), os.path.dirname(__file__)
X[:, 0, 0, 0] = torch.arange(100) / 128

def asked(what):
    return os.path.exists(f"{HERE}/{what}{RANK}")

def note(what):
    with open(f"{HERE}/notes{RANK}", "a") as file:
        print(what, file=file)

def fail_if_asked(where):
    if asked(where):
        raise ValueError(f"asked to fail in {where}")

class Spoilable(TensorDataset):
    def __getitem__(self, i):
        fail_if_asked("load")
        return super().__getitem__(i)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.twice, self.rare = nn.Linear(36, 10), nn.Linear(10, 10), nn.Linear(10, 10)
        self.out = nn.Linear(10, 3)

    def forward(self, x):
        x = x.flatten(1).clone()
        if asked("huge"):
            x[0, 1:] = 1e4
            note(f"sample {round(x[0, 0].item() * 128)}")
        x = self.first(x)
        fail_if_asked("forward")
        if x.requires_grad:
            x.register_hook(lambda _: (note("backward"), fail_if_asked("backward"), None)[2])
        for _ in range(2):
            if asked("reentrant") and x.requires_grad:
                x = torch.utils.checkpoint.checkpoint(self.twice, x, use_reentrant=True).tanh()
            else:
                x = self.twice(x).tanh()
        return self.out(x + self.rare(x) if asked("rare") else x)

import torch.utils.checkpoint
model = Net()
train_data = DataLoader(Spoilable(X[:81], Y[:81]), 16, shuffle=True)
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
if "RANK" in os.environ:
    all_reduce = torch.distributed.all_reduce
    torch.distributed.all_reduce = lambda *args, **kwargs: (note("all_reduce"), all_reduce(*args, **kwargs))[1]
"""


def prepare(environment, on_device, refusing):
    os.environ.update(environment)
    if on_device:
        stand_in_device.install()
    all_reduce = torch.distributed.all_reduce

    def like_nccl(tensor, async_op=False):
        if tensor.is_sparse or refusing.exists():
            raise RuntimeError("this backend cannot reduce that")
        return all_reduce(tensor, async_op=async_op)

    torch.distributed.all_reduce = like_nccl
    gradient_averaging.BUCKET_BYTES = 128


@pytest.fixture
def on_ranks(tmp_path):
    def start(*parts, device="cpu", count=2):
        path = write_model(tmp_path / "ranks", *parts)
        flags = ("--paused", "--eval-every", 0, "--device", device)
        ranks = [
            stack.enter_context(Forked(path, *flags, prepare=partial(prepare, own, device != "cpu", tmp_path / "no")))
            for own in rank_environments(count)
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


@contextmanager
def asking(folder, *names):
    for name in names:
        (folder / name).touch()
    yield
    for name in names:
        (folder / name).unlink()


def weights(run):
    return np.concatenate([np.ravel(run.weights(layer.id).weights) for layer in run.layers()])


def test_averaging_overlaps_the_backward_pass_and_a_fault_still_stops_all_ranks(on_ranks, serve, tmp_path):
    (three, ranks), folder = on_ranks(SPOILABLE, count=3), tmp_path / "ranks"
    one = serve(SPOILABLE.replace("os.path.dirname(__file__)", repr(str(folder))).replace("notes", "alone"))

    def step_both(steps):
        for run in (one, three):
            run.step(steps)
        np.testing.assert_allclose(weights(three), weights(one), atol=1e-5)

    step_both(2)
    (folder / "notes1").unlink()
    step_both(1)
    assert (folder / "notes1").read_text().split()[:3] == ["all_reduce", "all_reduce", "backward"]
    for name in ("load1", "forward0", "forward2", "backward0", "backward1"):
        with asking(folder, name), refused("fault", "asked to fail"):
            three.step(1)
    with asking(tmp_path, "no"), refused("fault", "this backend cannot reduce that"):
        three.step(1)
    step_both(4)  # over the batch of one sample
    with asking(folder, "rare0", "rare1", "rare2"):
        step_both(2)
    step_both(2)
    with asking(folder, "reentrant1"):
        step_both(2)

    # The first step after a restore does not overlap, and must give the same bits as one that does.
    saved = three.checkpoint().checkpoint
    three.restore(saved)
    three.step(1)
    later = three.checkpoint().checkpoint
    three.step(2)
    overlapped = weights(three)
    three.restore(later)
    three.step(2)
    assert weights(three).tobytes() == overlapped.tobytes()
    three.stop()
    assert [rank.end() for rank in ranks] == [0, 0, 0]


@pytest.mark.parametrize("device", ["cpu", stand_in_device.NAME])
def test_a_hit_names_its_rank_and_suspends_all(on_ranks, tmp_path, device):
    (run, ranks), folder = on_ranks(SPOILABLE, device=device), tmp_path / "ranks"
    run.step(3)
    unwatched = weights(run)
    run.restore(1)
    run.watch("absmax > 100")
    run.watch("unchanged", "out", on="weights")
    run.step(3)
    assert weights(run).tobytes() == unwatched.tobytes() and not run.hits()

    with asking(folder, "huge1"):
        run.step(5)
        status, sample = run.status(), (folder / "notes1").read_text().split("sample ")[-1].split()[0]
        (hit,) = status.suspension.hits
        assert (status.step, hit.step, hit.rank, hit.module, hit.samples) == (3, 4, 1, "first", [int(sample)])
        assert "on rank 1" in hit.message and run.hits() == [hit]
        run.checkpoint()  # which needs the boundary, and changes nothing
        wait_for(lambda: run.status().state == "suspended")
        found = run.tensor("first")
        assert max(found.max, -found.min) > 100 and "rank 1" in found.notes[0] and run.hits() == [hit]
        with refused("no_such_module", "rank 1"):
            run.tensor("nothing")
        run.set(lr=0.01)
        assert run.status().state == "paused" and weights(run).tobytes() == unwatched.tobytes()

        # A hit is recorded even if the step then raises, on that rank or on another.
        with asking(folder, "forward0"), refused("fault", "asked to fail"):
            run.step(1)
        with asking(folder, "forward1"):
            run.step(1)
            with refused("fault", "rank 1.*asked to fail"):
                run.step(1)
        assert [each.rank for each in run.hits()] == [1, 1, 1]
        run.step(1)
    run.resume(skip=True)
    run.pause()
    run.step(2)
    assert len(run.hits()) == 4 and run.stop().checkpoint
    assert [rank.end() for rank in ranks] == [0, 0]


def test_the_micro_batch_with_the_hit_is_the_one_that_is_shown(on_ranks, tmp_path):
    run, _ = on_ranks(MLP, "X[5, 0, 0, 0] = 1e4\ntrain_data = DataLoader(train_data, 80)")
    (recipe := tmp_path / "a.config").write_text("sync_replicas: true replicas_to_aggregate: 4")
    run.set_config(recipe)
    run.watch("absmax > 100")
    assert run.step(1).samples == [5]
    found = run.tensor("(input)")
    assert (found.shape[0], found.max) == (20, 1e4) and "pass 1" in found.notes[0]
