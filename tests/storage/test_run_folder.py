"""Checkpoints, branches, and starting again on an existing folder."""

import json
import math
import os
import random
import re
import sqlite3
from collections import Counter, OrderedDict, deque
from contextlib import closing

import numpy as np
import pytest
import torch
from harness import CNN, MLP, Served, refused

from wlab.storage import codec


def test_checkpoints_have_their_own_shapes(serve):
    run = serve(CNN)
    saved = {}
    for name, edit in (("A", lambda: None), ("B", lambda: run.prune(1, [0, 2])), ("C", lambda: run.grow(0, 3))):
        edit()
        run.step(3)
        number, at = run.checkpoint().checkpoint, (run.bits(), run.layers(), run.neurons(1))
        run.step(2)
        saved[name] = number, at, run.bits()
    run = serve()
    for name in "BAC":
        number, at, later = saved[name]
        run.restore(number)
        assert (run.bits(), run.layers(), run.neurons(1)) == at
        run.step(2)
        assert run.bits() == later


def test_rewound_curves_keep_every_branch(serve):
    run = serve(MLP, checkpoint_every=50)
    run.step(300)
    first = run.metrics()["train-loss"]
    at = {c.step: c.id for c in run.checkpoints()}
    run.restore(at[100])
    run.set(lr=0.01)
    run.step(100)
    second = run.metrics()["train-loss"]
    run.restore(next(c.id for c in run.checkpoints() if (c.step, c.branch) == (150, 2)))
    assert run.metrics()["train-loss"] == {step: second[step] for step in range(1, 151)}
    assert (second[100], second[150] != first[150]) == (first[100], True)
    run.restore(at[300])
    assert (run.metrics()["train-loss"], run.status().branch) == (first, 4)
    with closing(sqlite3.connect(run.run_dir / "run.db")) as db:
        counts = db.execute("SELECT branch, count(*) FROM metrics WHERE name = 'train-loss' GROUP BY 1").fetchall()
        assert counts == [(1, 300), (2, 100)]
        assert db.execute("SELECT id, parent FROM branches").fetchall() == [(1, None), (2, 1), (3, 2), (4, 1)]


def test_restore_keeps_denials_and_the_limit_unless_exact(serve):
    run = serve(MLP)
    run.step(2)
    saved = run.checkpoint().checkpoint
    assert not run.restore(saved).changed
    run.deny([1, 2])
    run.set(steps_left=50, batch_size=5)
    run.step(3)
    head = run.bits()
    reply = run.restore(saved)
    now = run.status()
    assert (now.step, now.denied, now.steps_left, now.batch_size) == (2, 2, 50, 16)
    assert re.search(r"\b2\b", reply.notes[1])  # the denials that were kept
    assert not run.restore(saved).changed
    run.restore(saved, exact=True)
    assert (run.status().denied, run.status().steps_left) == (0, None)
    run.restore(reply.checkpoint)
    assert run.bits() == head


def test_retention_is_bounded_and_spares_what_matters(serve):
    run = serve(MLP, checkpoint_every=2)
    run.step(3)
    manual = run.checkpoint().checkpoint
    run.step(2)
    snapshot = run.zero(0, [1]).checkpoint
    run.step(60)
    kept = [c.id for c in run.checkpoints()]
    assert kept[:3] == [1, manual, snapshot]
    assert len(kept) == 13 == len(list((run.run_dir / "checkpoints").iterdir()))
    with refused("checkpoint_gone"):
        run.restore(2)
    for i in range(20):
        run.deny([i])
    run.step(2)
    assert snapshot not in [c.id for c in run.checkpoints()]

    run.step(1)
    head = run.restore(1).checkpoint
    for size in range(1, 30):  # as the web client sends each key that is typed
        run.set(batch_size=size)
    run.step(30)
    assert run.restore(head).step == 68


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_a_damaged_checkpoint_is_reported_and_an_older_one_loads(serve, damage):
    run = serve(CNN)
    run.step(2)
    run.checkpoint()
    older = run.bits()
    run.step(2)
    path = run.run_dir / "checkpoints" / f"{run.checkpoint().checkpoint:06d}.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    run.step(1)
    live = run.bits()
    with refused("checkpoint_damaged"):
        run.restore(3)
    assert run.bits() == live
    run.close(save=False)
    run = serve()
    assert run.bits() == older
    assert any(event.kind == "warning" and path.name in event.message for event in run.events())


def test_a_failed_write_leaves_the_run_untouched(serve):
    run = serve(CNN, checkpoint_every=4)
    run.step(2)
    before, obstacle = run.bits(), run.run_dir / "checkpoints" / "000002.partial"
    obstacle.mkdir()
    for request in (run.checkpoint, lambda: run.prune(0, [1]), lambda: run.restore(1)):
        with refused("write_failed"):
            request()
    assert run.bits() == before
    run.step(4)
    assert any(event.kind == "warning" and "000002" in event.message for event in run.events())
    obstacle.rmdir()
    assert run.checkpoint().checkpoint == 2


def test_an_edit_that_cannot_be_journalled_is_taken_back(serve):
    run = serve(CNN)
    run.step(2)
    run.checkpoint()
    before = run.bits(), run.status(), run.neurons(1)
    run.read(lambda _: run.run.history.database._writer.execute("PRAGMA query_only = ON"))
    for edit in (lambda: run.prune(1, [0]), lambda: run.freeze(1), lambda: run.deny([3]), lambda: run.restore(1)):
        with refused("write_failed"):
            edit()
        assert (run.bits(), run.status(), run.neurons(1)) == before
    run.step(3)
    run.read(lambda _: run.run.history.database._writer.execute("PRAGMA query_only = OFF"))
    assert list(serve().metrics()["train-loss"]) == [1, 2, 3, 4, 5]


def test_a_kill_during_a_save_loses_only_that_save(serve, spawn, tmp_path):
    torn = """
        import safetensors.torch, wlab.storage.checkpoint_files as checkpoints
        def save(tensors, path, metadata):
            safetensors.torch.save_file(tensors, path, metadata)
            if path.name.startswith("000003"):
                os.truncate(path, 500)
                os.kill(os.getpid(), 9)
        if "TEAR" in os.environ:
            checkpoints.save_file = save
    """
    run = serve(MLP, torn, checkpoint_every=5)
    run.step(5)
    expected = run.bits()
    run.close()

    killed = spawn("serve", tmp_path / "a" / "model.py", "--run-dir", run.run_dir, env=os.environ | {"TEAR": "1"})
    assert killed.end() == -9
    run = serve(checkpoint_every=5)
    assert run.bits() == expected
    assert sorted(path.name for path in (run.run_dir / "checkpoints").iterdir()) == [
        "000001.safetensors",
        "000002.safetensors",
    ]


def test_a_kill_while_an_old_checkpoint_is_removed_does_not_look_like_damage(serve, spawn, tmp_path):
    killed_after_removal = """
        import pathlib
        def unlink(path, missing_ok=False, unlink=pathlib.Path.unlink):
            unlink(path, missing_ok)
            if path.name == "000002.safetensors":
                os.kill(os.getpid(), 9)
        if "KILL" in os.environ:
            pathlib.Path.unlink = unlink
    """
    run = serve(MLP, killed_after_removal, checkpoint_every=2)
    run.close()

    killed = spawn("serve", tmp_path / "a" / "model.py", "--run-dir", run.run_dir, env=os.environ | {"KILL": "1"})
    assert killed.end() == -9
    run = serve()
    with refused("checkpoint_gone", "was removed"):
        run.restore(2)


def test_a_second_server_on_the_folder_is_refused(serve, tmp_path):
    run = serve(MLP)
    for options in ({}, {"fresh": True}):
        with refused("run_folder_in_use"):
            Served(tmp_path / "a" / "model.py", **options)
    assert run.step(1).step == 1


def test_a_changed_file_needs_resume_or_fresh(serve, tmp_path):
    serve(MLP).step(3)
    with refused("run_changed", "--fresh.*--resume"):
        serve(MLP, "# a comment")
    assert serve(resume=True).status().step == 3
    with refused("run_changed", r"seed\D+0\D+5"):
        serve(seed=5)
    with refused("run_incompatible", r"1\.weight.*\[10, 36\]") as refusal:
        serve(CNN, resume=True)
    assert "--resume" not in str(refusal.value)
    with refused("user_code_failed", "ZeroDivisionError"):
        serve("1 / 0", fresh=True)
    assert not (tmp_path / "a" / "run.1").exists()

    (tmp_path / "a" / "run" / "notes.txt").write_text("the user's own")
    assert serve(CNN, fresh=True).status().step == 0
    assert (tmp_path / "a" / "run" / "notes.txt").exists()
    assert serve(MLP, "# a comment", run_dir=tmp_path / "a" / "run.1").status().step == 3


def test_only_a_flag_that_changed_is_an_edit(serve):
    run = serve(MLP, lr=0.01, batch_size=8, steps=50)
    run.set(lr=0.5, batch_size=4)
    run = serve(lr=0.01, batch_size=32)
    run.step(1)
    now = run.status()
    assert (now.lr, now.batch_size, now.steps_left) == (0.5, 32, None)
    last_edit = [event.message for event in run.events() if event.kind == "edit"][-1]
    assert re.findall(r"[\w-]+=\w+", last_edit) == ["batch-size=32", "steps-left=none"]


def test_a_newer_or_damaged_database_is_refused(serve):
    run = serve(MLP)
    run.close()
    with closing(sqlite3.connect(run.run_dir / "run.db")) as db:
        db.execute("PRAGMA user_version = 99")
    with refused("newer_format", "99"):
        serve()
    (run.run_dir / "run.db").write_bytes(b"not a database" * 99)
    with refused("database_damaged"):
        serve()


def test_tied_sparse_and_outside_parameters_resume(serve):
    parts = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.table, self.a, self.b = nn.Embedding(9, 3, sparse=True), nn.Linear(3, 3), nn.Linear(3, 3)
                self.b.weight = self.a.weight
                self.register_buffer("mean", torch.zeros(3), persistent=False)

            def forward(self, x):
                h = self.table((x.flatten(1) * 9).long()).mean(1)
                self.mean = 0.9 * self.mean + 0.1 * h.detach().mean(0)
                return self.b(self.a(h - self.mean)) * temperature

        model, temperature = Net(), nn.Parameter(torch.ones(()))
        optimizer = torch.optim.SGD([*model.parameters(), temperature], 0.1, momentum=0.5)
    """
    ends = []
    for folder in "ab":
        run = serve(parts, folder=folder)
        run.step(4)
        run = serve(folder=folder) if folder == "b" else run
        run.step(4)
        ends.append((run.bits(), run.module.temperature.item()))
    assert ends[0] == ends[1]
    assert run.model.a.weight is run.model.b.weight


def random_value(chance, depth):
    leaves = [None, True, -(2**70), 0.1, -0.0, math.inf, "tensor", "é\0", b"\xff", np.float32(0.5), np.int64(3)]
    if depth == 0 or chance.random() < 0.3:
        return chance.choice([*leaves, np.arange(3), torch.ones(2, 3).T, torch.ones((), dtype=torch.bfloat16)])
    items = [random_value(chance, depth - 1) for _ in range(chance.randrange(4))]
    keys = chance.sample([0, "0", (1, 2), None, 2.5, "tuple"], len(items))
    mapping = dict(zip(keys, items))
    return chance.choice([items, tuple(items), deque(items, 5), mapping, OrderedDict(mapping), Counter([1, 1]), {3}])


def test_the_codec_returns_what_it_was_given():
    chance = random.Random(0)
    for _ in range(300):
        value = random_value(chance, 4)
        tree, tensors = codec.encode(value)
        back = codec.decode(json.loads(json.dumps(tree, allow_nan=False)), tensors, torch.device("cpu"))
        assert repr(back) == repr(value)


def test_the_codec_takes_numpy_values_that_are_no_numbers():
    live = {"name": np.str_("cat"), "names": np.array(["a", "b"]), "day": np.datetime64("2020-01-01")}
    tree, tensors = codec.encode(live)
    back = codec.decode(json.loads(json.dumps(tree)), tensors, torch.device("cpu"))
    assert back["name"] == "cat" and codec.fill_opaque(back, live)["names"] is live["names"]
    assert codec.unstorable(live) == "ndarray"
