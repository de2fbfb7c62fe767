"""A user's own loop under FSDP2, on gloo ranks. It is judged by the script's own shards, against one process."""

import os
import shutil
import signal
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from forked_ranks import Ranks, joined
from harness import ROOT, refused
from safetensors.numpy import load_file
from sampling import one_in

import wlab

FLAGS = ["--strict", "--paused"]
EDITS = [
    lambda run: run.freeze("block.up", [0, 6, 7, 12]),
    lambda run: run.freeze("embed", [3]),
    lambda run: run.freeze("gru", [1, 4]),
    lambda run: run.freeze("narrow", [1], bias=True),
    lambda run: run.freeze("block.down", [2, 9], incoming=5),
    lambda run: run.freeze("spread", [0, 3], incoming=1),
    lambda run: run.freeze("block.attention", heads=[1]),
    lambda run: run.lr("spread", [1, 2], factor=0.3),
    lambda run: run.lr("gru", [2], factor=2, incoming=3),
    lambda run: run.reinit("block.up", [1, 7, 11]),
    lambda run: run.reinit("gru", [0, 3]),
    lambda run: run.reinit("spread", [2]),
    lambda run: run.reinit("block.attention", heads=[0]),
    lambda run: run.zero("block.down", [4, 5], incoming=12),
    lambda run: run.zero("wide", [9]),
    lambda run: run.override("head", [10, 0], weights=np.linspace(-1, 1, 20)),
    lambda run: run.override("narrow", [1], biases=[0.25]),
    lambda run: run.unfreeze("block.up", [6]),
    lambda run: run.reinit("block.up", where="weight_norm > 1.4"),
    lambda run: run.set(lr=0.02),
]
# Makes a function fail on its nth call from now, in the process that evaluates this.
FAIL = """exec('''
from {module} import {owner} as owner
real, calls = owner.{name}, []
def failing(*args, **kwargs):
    calls.append(None)
    if len(calls) < {nth}:
        return real(*args, **kwargs)
    owner.{name} = real
    raise {error}
owner.{name} = failing
''', {{}})"""


@pytest.fixture
def start(tmp_path):
    def start(folder, count, *arguments, flags=FLAGS):
        (tmp_path / folder).mkdir(exist_ok=True)
        script = shutil.copy(ROOT / "tests" / "support" / "scripts" / "fsdp.py", tmp_path / folder / "train.py")
        return Ranks(stack, script, count, arguments, flags)

    with ExitStack() as stack:
        yield start


def fail_once(rank, target, error="MemoryError", nth=1):
    module, owner, name = target.rsplit(".", 2)
    rank.peek(FAIL.format(module=module, owner=owner, name=name, error=error, nth=nth))


def assert_close(found, expected, what=""):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-8, err_msg=f"{name} {what}")


def bits(tensors):
    return {name: values.tobytes() for name, values in tensors.items()}


def make_edits(one, sharded, edits=EDITS):
    for number, edit in enumerate(edits):
        replies = [edit(job.run) for job in (one, sharded)]
        assert len({(reply.message, reply.changed, len(reply.notes)) for reply in replies}) == 1
        for job in (one, sharded):
            job.run.step(1)
        assert_close(sharded.tensors(), one.tensors(), f"after edit {number}")


def compare_reads(one, sharded):
    for ours, theirs in zip(sharded.run.layers(all=True), one.run.layers(all=True), strict=True):
        assert ours[:-6] == theirs[:-6]
    end = sharded.run.layers()[0].measured_at  # the other ranks report a step's measurements with their next step
    for name in ("grad_norm", "weight_norm", "update_ratio") if end else ():
        ours, theirs = (job.run.layer_history(name, start=end, end=end).values for job in (sharded, one))
        assert [row[0] for row in ours] == pytest.approx([row[0] for row in theirs], rel=1e-2, abs=1e-6)
    ours, theirs = (job.run.metrics()["grad-norm"] for job in (sharded, one))
    assert len(ours) > 10 and ours == pytest.approx({step: theirs[step] for step in ours}, rel=1e-3)
    for layer in range(len(one.run.layers())):
        for ours, theirs in zip(sharded.run.neurons(layer), one.run.neurons(layer), strict=True):
            assert ours._asdict() == pytest.approx(theirs._replace(importance=None)._asdict(), abs=1e-5)
        for gradients in (False, True):
            ours, theirs = (job.run.weights(layer, [1, 0], gradients=gradients) for job in (sharded, one))
            np.testing.assert_allclose(ours.weights, theirs.weights, atol=1e-6)


def test_two_and_three_ranks_match_one_process(start, tmp_path):
    one, two = start("one", None), start("sharded", 2)
    jobs = one.connect(), two.connect()
    for job in jobs:
        job.run.step(2)
    frozen = two.tensors()["block.up.weight"][[0, 12]]
    make_edits(one, two)
    assert (two.tensors()["block.up.weight"][[0, 12]] == frozen).all()
    for job in jobs:
        job.run.step(12)
    compare_reads(one, two)
    assert [finding.kind for finding in two.run.doctor()] == [finding.kind for finding in one.run.doctor()]

    saved, numbers = two.tensors(), [job.run.checkpoint().checkpoint for job in jobs]
    two.run.export(tmp_path / "whole.safetensors")
    weights = {name: values for name, values in saved.items() if "/" not in name}
    assert bits(load_file(tmp_path / "whole.safetensors")) == bits(weights | {"head.weight": saved["embed.weight"]})
    for checkpoint in (None, numbers[1]):
        two.run.export(tmp_path / "whole.pt", checkpoint=checkpoint)
        exported = {name: tensor.numpy() for name, tensor in torch.load(tmp_path / "whole.pt").items()}
        assert bits(exported) == bits(load_file(tmp_path / "whole.safetensors"))
    for job, number in zip(jobs, numbers):
        job.run.unfreeze("gru")
        job.run.step(2)  # to the end of an epoch
        job.run.step(1)
        job.run.restore(number)
    assert bits(two.tensors()) == bits(saved)
    for job in jobs:
        job.run.step(3)
    assert_close(two.tensors(), one.tensors())

    # After a kill, the edits since the last checkpoint come from the journal.
    for job in jobs:
        job.run.reinit("block.up", [2, 8])
        job.run.freeze("wide", [4, 5])
        job.kill()
    one, three = (start(folder, count, flags=[*FLAGS, "--resume"]) for folder, count in (("one", None), ("sharded", 3)))
    jobs = one.connect(), three.connect()
    for job in jobs:
        job.run.step(3)
    assert_close(three.tensors(), one.tensors())
    three.run.restore(numbers[1])
    assert bits(three.tensors()) == bits(saved)
    for job in jobs:
        job.run.restore(1)
        job.run.step(1)
    make_edits(one, three, one_in(3, EDITS))
    for job in jobs:
        job.run.step(12)
    compare_reads(one, three)
    three.stop()


def test_what_fails_on_one_rank_changes_none(start, tmp_path):
    job = start("sharded", 3).connect()
    run, (first, _, last) = job.run, job.all
    run.step(2)
    earlier = run.checkpoint().checkpoint
    run.step(1)
    before, head = bits(job.tensors()), run.checkpoint().checkpoint
    writable, append = "wlab.surgery.rollback.transaction.Transaction.writable", "wlab.storage.journal.Journal.append"
    for rank, target, nth in ((last, writable, 2), (last, writable, 8), (first, writable, 2), (first, append, 1)):
        for request in (lambda: run.reinit("block.up", [0, 12]), lambda: run.restore(earlier)):
            fail_once(rank, target, nth=nth)
            with refused("out_of_memory"):
                request()
            assert bits(job.tensors()) == before
    run.reinit("block.up", dry_run=True)
    for request in (
        lambda: run.prune("block.up", [0]),
        lambda: run.grow("block.up", 1),
        lambda: run.sort("block.up", "weight_norm"),
        lambda: run.export(tmp_path / "model.pt2"),
        lambda: run.tensor("wide.weight"),
        run.step_node,
        run.graph,
    ):
        with refused("unsupported_by_run"):
            request()
    assert bits(job.tensors()) == before

    last.peek("spoilt.append(float('nan'))")
    with refused("fault", "rank 2"):
        run.step(1)
    assert bits(job.tensors()) == before
    run.step(1)
    before, files = bits(job.tensors()), set(os.listdir(job.folder / "checkpoints"))
    for request in (run.checkpoint, lambda: run.zero("wide", [0])):
        fail_once(last, "torch.distributed.checkpoint.FileSystemWriter.write_data", "OSError(28, 'No space')")
        with refused("write_failed"):
            request()
        assert (bits(job.tensors()), set(os.listdir(job.folder / "checkpoints"))) == (before, files)

    # The shards count as a part of their checkpoint.
    snapshot = run.zero("wide", [0]).checkpoint
    run.step(1)
    run.checkpoint()
    on_disk = sum(file.stat().st_size for file in (job.folder / "checkpoints").rglob("*") if file.is_file())
    assert sum(checkpoint.size for checkpoint in run.checkpoints()) == on_disk
    assert run.clean().values["removed"] == 1 and not list(job.folder.glob(f"checkpoints/{snapshot:06d}*"))
    shard = max(job.folder.glob(f"checkpoints/{head:06d}.shards/*.distcp"))
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-900] + bytes(900))
    with refused("checkpoint_damaged"):
        run.restore(head)
    shard.unlink()
    assert head not in [checkpoint.id for checkpoint in run.checkpoints()]
    shard.write_bytes(whole)
    run.restore(head)

    # A signal waits for a checkpoint, which needs all ranks.
    run.resume()
    for rank in reversed(job.all):
        os.kill(rank.process.pid, signal.SIGTERM)
    for rank in job.all:
        rank.process.join(100)
    newest = max(job.folder.glob("checkpoints/*.shards"))
    assert int(newest.stem) > head + 2 and job.all[0].process.exitcode is not None
    (job.folder / "run.db").unlink()
    max(newest.glob("*.distcp")).write_bytes(b"")
    usable = wlab.repair(job.folder).checkpoints
    assert head in usable and int(newest.stem) not in usable


def test_watchpoints_judge_the_whole_of_a_sharded_tensor(start):
    one, three = start("one", None), start("sharded", 3)
    jobs = one.connect(), three.connect()

    def hits(condition, module, on):
        """Those of one process and of the ranks, within two steps."""
        found = []
        for job in jobs:
            number, start = job.run.watch(condition, module, on=on).values["id"], job.run.status().step
            job.run.step(2)
            found.append([hit for hit in job.run.hits() if hit.watchpoint == number])
            job.run.unwatch()
            if left := start + 2 - job.run.status().step:
                job.run.step(left)
        assert [hit[1:7] for hit in found[0]] == [hit[1:7] for hit in found[1]], condition
        return found

    for job in jobs:
        job.run.zero("block.up", [0, 1, 2, 3, 4])  # all that rank 0 has
        job.run.freeze("block.up", [0, 1, 2, 3, 4])
        job.run.freeze("narrow")  # of which rank 2 has nothing
        job.run.override("wide", [9], biases=[50.0])
    for condition in ("zero", "unchanged", "mean < 0.01", "absmax < 0.01", "min > -0.01"):
        assert hits(condition, "block.up.weight", "weights") == [[], []]
    assert [hit.rank for hit in hits("max > 40", "wide.bias", "weights")[1]] == [2]
    first = three.run.status().step + 2
    three.run.watch("unchanged", "narrow.weight", on="weights")
    for _ in range(5):  # over an evaluation, which leaves the weights gathered
        three.run.step(2)
    assert [(hit.step, hit.rank) for hit in three.run.hits()[-5:]] == [(first + i, None) for i in range(5)]
    three.run.unwatch()
    one.run.step(three.run.step(1).step - one.run.status().step)
    for condition, on in (("mean > 0", "weights"), ("mean > 0", "gradients"), ("max < 99", "weights")):
        (whole,), (joined_up,) = hits(condition, "block.up.weight", on)
        assert whole.message.partition(":")[2] == joined_up.message.partition(":")[2]  # with the same figure
    (whole,), (on_ranks,) = hits("max > 40", "wide", "activations")
    assert on_ranks.rank == 0 and "also hit on ranks 1,2" in on_ranks.message and whole.rank is None
    assert_close(three.tensors(), one.tensors())

    three.run.watch("nan", on="gradients")
    three.all[1].peek("spoilt.append(float('nan'))")
    before = bits(three.tensors())
    three.run.step(3)
    assert [(hit.rank, hit.tensor) for hit in three.run.status().suspension.hits] == [(1, "wide.bias")]
    assert [n.weight_norm for n in three.run.neurons("wide")] == pytest.approx(
        [n.weight_norm for n in one.run.neurons("wide")], rel=1e-3
    )
    found = three.run.tensor("wide")
    assert found.shape == [4, 10] and "rank 1" in found.notes[0] and three.run.status().state == "suspended"
    with refused("unsupported_by_run"):
        three.run.tensor("wide.weight")
    assert three.run.layers() and three.run.doctor() is not None and three.run.status().state == "suspended"
    for rank in three.all:
        os.kill(rank.process.pid, signal.SIGTERM)
    for rank in three.all:
        rank.process.join(100)
    again = start("sharded", 2, flags=[*FLAGS, "--resume"]).connect()
    assert bits(again.tensors()) == before
    again.stop()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_script_that_is_left_alone_ends_with_the_same_bits_and_is_saved(start, tmp_path):
    from torch.distributed import checkpoint

    start("bare", 2, "mixed", "ends", flags=None).finish()
    job = start("attached", 2, "mixed", "ends", "attach", flags=None)
    job.finish()
    bare, attached = (
        [torch.load(tmp_path / folder / f"end{rank}.pt", weights_only=False) for rank in (0, 1)]
        for folder in ("bare", "attached")
    )
    for (shards, rng), (expected, expected_rng) in zip(attached, bare):
        assert bits(shards) == bits(expected) and rng.equal(expected_rng)
    final = joined([shards for shards, _ in bare])["block.up.weight"]
    loaded = {"network/tensors/block.up.weight": torch.empty(final.shape)}
    checkpoint.load(loaded, checkpoint_id=max(job.folder.glob("checkpoints/*.shards")))
    assert (loaded["network/tensors/block.up.weight"].numpy() == final).all()
