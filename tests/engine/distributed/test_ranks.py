"""Two gloo ranks on loopback, started by torchrun or forked as it would start them."""

import json
import os
import signal
import sys
import time
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from forked_ranks import TwoProcesses
from harness import MLP, ROOT, refused, wait_for, write_model
from loops import steer

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
TORCHRUN += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", "-m", "--", "wlab"]
DDP = ROOT / "tests" / "support" / "scripts" / "ddp.py"
# Batches of 16, 16, 16, 16, 16 and 1, so that the last leaves a rank with nothing. Collectives wait for 3 seconds.
SPIED = """
X[:, 0, 0, 0] = torch.arange(100) / 128
if "RANK" in os.environ:
    import datetime
    torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))

class Faulty(TensorDataset):
    def __getitem__(self, i):
        x, y = super().__getitem__(i)
        return x * float("nan") if os.path.exists("spoil") and os.environ["RANK"] == "1" else x, y

train_data = DataLoader(Faulty(X[:81], Y[:81]), 16, shuffle=True)
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)

def note(module, args, output):
    def backward(_):
        ids = (args[0][:, 0, 0, 0] * 128).round().long().tolist()
        torch.save((ids, model.state_dict(), os.getpid()), "rank" + os.environ["RANK"])
    if output.requires_grad and "RANK" in os.environ:
        output.register_hook(backward)

model.register_forward_hook(note)
"""
RECIPE = "sync_replicas: {} replicas_to_aggregate: 4 gradient_clipping_by_norm: 0.05"


@pytest.fixture
def torchrun(spawn):
    started = []

    def start(*arguments):
        started.append(spawn(*arguments, launcher=TORCHRUN))
        return started[-1]

    yield start
    for run in started:
        if run.process.poll() is None:
            run.end(signal.SIGTERM)  # which torchrun passes on


@pytest.fixture
def forked(tmp_path):
    with ExitStack() as stack:
        yield lambda *arguments: TwoProcesses(stack, *arguments, cwd=tmp_path)


def weights(run):
    return np.concatenate([np.ravel(run.weights(layer).weights) for layer in range(3)])


def test_two_ranks_stay_identical_and_match_one_process(torchrun, forked, serve, tmp_path):
    path = write_model(tmp_path, MLP, SPIED, name="spied.py")
    two, one = torchrun("serve", path, "--paused", "--eval-every", 0), serve(MLP, SPIED)
    for name, on in (("a", "false"), ("b", "true")):
        (tmp_path / name).with_suffix(".config").write_text(RECIPE.format(on))
    edits = [
        lambda run: run.step(2),
        lambda run: run.freeze(0, [1]),
        lambda run: run.freeze(1, [2], bias=True),
        lambda run: run.freeze(1, incoming=3),
        lambda run: run.lr(0, [2], factor=0.3),
        lambda run: run.unfreeze(1),
        lambda run: run.zero(1, [0]),
        lambda run: run.reinit(0, [4]),
        lambda run: run.override(1, [1], weights=[0.1] * 10),
        lambda run: run.override(1, [1], biases=[0.2]),
        lambda run: run.sort(0, "weight_norm"),
        lambda run: run.prune(0, [3, 5]),
        lambda run: run.grow(1, 3),
        lambda run: run.shrink(flops=0.7),
        lambda run: run.restore(1),
        lambda run: run.set(lr=0.02, batch_size=24),
        lambda run: run.deny("0-30"),
        lambda run: run.try_edit(lambda run: run.prune(1, [0]), 2),
        lambda run: (run.prune(1, [0]), run.step(1), run.undo()),
        lambda run: run.set_config(tmp_path / "a.config"),
        lambda run: run.set_config(tmp_path / "b.config"),
    ]
    compared = 0
    for number, edit in enumerate(edits):
        for run in (one, two):
            edit(run)
            run.step(2)
        (ids, state, _), (other_ids, other, pid) = (torch.load(tmp_path / f"rank{rank}") for rank in (0, 1))
        np.testing.assert_allclose(weights(two), weights(one), atol=1e-5, err_msg=f"edit {number}")
        if len(ids) > 1:  # otherwise it was the batch of one sample, and rank 1's file is a step older
            compared += 1
            assert all(tensor.equal(other[name]) for name, tensor in state.items()), number
            assert not set(ids) & set(other_ids)
    assert compared > len(edits) / 2 and min(ids + other_ids) > 30
    assert [row.encounters for row in two.samples()] == [row.encounters for row in one.samples()]
    for read in (
        lambda run: [n.trigger_rate for n in run.neurons(0)],
        lambda run: [s.loss or 0 for s in run.samples()],
    ):
        assert read(two) == pytest.approx(read(one), abs=1e-4)
    assert two.metrics()["train-loss"] == pytest.approx(one.metrics()["train-loss"], abs=1e-5)
    with refused("unsupported_by_run"):
        two.step_node()

    time.sleep(3.5)
    (tmp_path / "spoil").touch()
    with refused("fault", "rank 1.*nan"):
        two.step(2)
    (tmp_path / "spoil").unlink()
    for run in (one, two):
        run.step(3)
    np.testing.assert_allclose(weights(two), weights(one), atol=1e-5)

    two.resume()
    os.kill(pid, signal.SIGKILL)
    assert two.end() != 0 and json.loads(two.out.splitlines()[-1])["code"] == "rank_lost"
    two = forked("serve", path, "--paused", "--eval-every", 0)
    one.step(two.step(2).step - one.status().step)
    np.testing.assert_allclose(weights(two), weights(one), atol=1e-4)
    two.stop()
    assert two.end() == 0, two.err


def notes(folder):
    lines = [(folder / f"rank{rank}.txt").read_text().splitlines() for rank in (0, 1)]
    return [[[int(word) for word in line.split()] for line in own] for own in lines]


def settled(run, folder):
    step = run.status().step
    return wait_for(lambda: (found := notes(folder)) and len(found[1]) == len(found[0]) >= step and found)


def test_a_loop_under_distributed_data_parallel(forked, tmp_path):
    run = forked("run", "--paused", DDP)
    run.grow(1, 1)  # in the middle of its first forward pass
    steer(run, lambda: [line[1:] for pair in zip(*settled(run, tmp_path)) for line in pair], 0, 96, batches_per_step=2)
    checkpoint = run.checkpoint().checkpoint
    for edit in (
        lambda: run.prune(1, [0], dry_run=True),
        lambda: run.sort(0, "weight_norm"),
        lambda: run.reinit(1, [1]),
        lambda: (run.prune(1, [0]), run.shrink(flops=0.8, steps=2)),
        lambda: run.restore(checkpoint),
    ):
        edit()
        run.step(3)
    run.watch("max > -1", "0")
    run.step(3)
    (hit,) = run.status().suspension.hits
    assert (hit.step, hit.rank, hit.module) == (43, 0, "0") and "also hit on rank 1" in hit.message
    run.unwatch()
    run.step(2)
    run.stop()
    assert run.end() == 0, run.err
    first, second = ([line[0] for line in own] for own in notes(tmp_path))
    assert first == second and len(first) == 58
    assert len(set(first)) == 56  # every step moved the weights, but for the two at a learning rate of 0


def test_metrics_and_denials_under_fsdp(forked, tmp_path):
    run = forked("run", "--paused", DDP, "sharded")
    run.deny("0-9")
    run.set(lr=0.001)
    shown = run.step(30).values["train-loss"]
    settled(run, tmp_path)
    losses = [float((tmp_path / f"loss{rank}.txt").read_text()) for rank in (0, 1)]
    assert shown == pytest.approx(sum(losses) / 2) and run.status().lr == 0.001
    assert [(group.optimizer, group.size) for group in run.optimizers()] == [("Adam", run.status().parameters)]
    assert run.doctor().notes
    assert min(i for own in settled(run, tmp_path) for line in own for i in line[1:]) == 10
    run.stop()
    assert run.end() == 0, run.err
