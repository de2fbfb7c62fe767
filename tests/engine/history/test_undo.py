"""Undo, the history that it leaves, and relabelling."""

import csv
import json
import random

import pytest
import torch
from harness import CNN, MLP, NOISY, OnlyExperimentService, command, refused
from sample_edits import EDITS, SCHEDULED
from sampling import seeds

import wlab
from wlab.client import history_tree
from wlab.engine.history import run_history


@pytest.fixture(params=["from memory", "by retraining"])
def way_back(request, monkeypatch):
    if request.param == "by retraining":
        monkeypatch.setattr(run_history, "STATES_IN_MEMORY_BYTES", 0)


def test_each_edit_and_its_undo_leave_the_same_run(serve, way_back):
    run = serve(CNN, NOISY, SCHEDULED, folder="plain", eval_every=4)
    run.step(3 * len(EDITS) + 10)
    expected, curve, samples = run.bits(), run.metrics()["train-loss"], run.samples()
    run = serve(CNN, NOISY, SCHEDULED, eval_every=4)
    for name, edit in EDITS.items():
        run.step(3)
        step, before = run.status().step, run.bits()
        edit(run)
        run.step(5)
        reply = run.undo()
        assert (run.status().step, run.bits()) == (step, before), name
        assert reply.values["steps_rewound"] == (5 - step if name == "restore" else 5)
    run.step(10)
    assert (run.bits(), run.metrics()["train-loss"]) == (expected, curve)
    assert [s._replace(margin=0) for s in run.samples()] == [s._replace(margin=0) for s in samples]
    assert set(run.metrics()["model-params"].values()) == {run.status().parameters}


@pytest.mark.parametrize("seed", seeds(1, of=8))
def test_undo_after_undo_goes_back_through_every_edit(serve, way_back, seed):
    chance, stack = random.Random(seed), []
    run = serve(CNN, NOISY, checkpoint_every=7)
    for _ in range(24):
        if chance.random() < 0.7:
            run.step(chance.randint(1, 3))
        else:
            run.set(name=str(chance.random()))
        if stack and chance.random() < 0.35:
            run.undo()
            assert (run.status().step, run.bits()) == stack.pop()
        else:
            before = run.status().step, run.bits()
            name = chance.choice([name for name in EDITS if name != "prune" or run.layers()[1].neurons > 1])
            if EDITS[name](run).changed:
                stack.append(before)
    run.close(save=False)
    run = serve(checkpoint_every=7)
    run.until("paused")
    while stack:
        run.undo()
        assert (run.status().step, run.bits()) == stack.pop()
    with refused("nothing_to_undo"):
        run.undo()


def test_a_freeze_writes_no_model_and_the_abandoned_head_is_kept(serve, way_back):
    run = serve(CNN)
    run.step(5)
    run.freeze(0, [1])
    assert len(run.checkpoints()) == 1
    run.step(5)
    run.set(name="renamed", steps_left=50)
    head = run.bits()
    reply = run.undo(request_id="once")
    assert run.undo(request_id="once") == reply
    assert (run.status().run, run.status().steps_left, run.neurons(0)[1].frozen) == ("renamed", 55, False)
    run.restore(reply.checkpoint)
    assert (run.bits(), run.neurons(0)[1].frozen) == (head, True)


def test_a_head_that_was_a_periodic_checkpoint_is_kept_too(serve):
    run = serve(MLP, checkpoint_every=2)
    run.freeze(0, [1])
    run.step(4)
    head, left = run.bits(), run.undo().checkpoint
    run.step(30)
    run.restore(left)
    assert run.bits() == head


def test_a_long_rewind_needs_a_yes(serve):
    run = serve(MLP)
    run.freeze(0, [1])
    run.step(100)
    assert run.undo(dry_run=True).values["steps_rewound"] == 100
    run.step(1)
    result = command("undo", "--server", run.address)
    assert (result.returncode, run.status().step) == (1, 101)
    assert "101" in result.stderr and "--yes" in result.stderr
    with refused("history_changed"):
        run.undo(yes=True, entry=7)
    assert command("undo", "--yes", "--server", run.address).returncode == 0
    assert run.status().step == 0


def test_undo_clears_the_fault_that_an_edit_caused(serve):
    run = serve(MLP)
    run.step(3)
    before = run.bits()
    run.set(lr=1e30)
    with refused("fault"):
        run.step(20)
    run.undo()
    assert (run.status().state, run.bits()) == ("paused", before)


def test_a_crash_on_the_way_back_ends_at_the_same_place(serve, way_back):
    run = serve(CNN, NOISY)
    run.step(6)
    before = run.bits()
    run.grow(1, 2)
    run.step(4)
    run.undo()
    run.close(save=False)
    run = serve()
    assert (run.until("paused").step, run.bits()) == (6, before)


def test_the_tree_the_folder_and_the_csv(serve, tmp_path):
    run = serve(MLP, 'metrics = {"a,b\\n": lambda output, target: 0.5}')
    run.step(4)
    run.prune(0, [1])
    run.step(3)
    run.undo()
    run.step(1)
    run.restore(1)
    run.step(2)
    history = run.history()
    assert [(b.id, b.parent, b.start, b.step) for b in history.branches] == [
        (1, None, 0, 7),
        (2, 1, 4, 5),
        (3, 1, 0, 2),
    ]
    assert [(e.kind, e.in_force) for e in history.edits] == [("weights", False), ("undo", False), ("restore", True)]
    assert history.edits[0].metrics["train-loss"] == run.metrics(branch=1)["train-loss"][4]
    assert [(line.drawing, line.node.step) for line in history_tree.lines(history)] == [
        ("▲", 0),
        ("├─▲", 4),
        ("│ ├─◆", 4),
        ("│ │ ▲", 7),
        ("│ ◆", 4),
        ("│ ▲", 5),
        ("◆", 0),
        ("●", 2),
    ]
    commands = (["history", "--json"], ["checkpoints", "--json"], ["logs", "--json"], ["history", "--csv", "-"])
    live = [command(*words, "--server", run.address).stdout for words in commands]
    assert live[0] == command("history", "--json", "--run-dir", run.run_dir).stdout
    run.close(save=False)
    files = sorted(run.run_dir.rglob("*"))
    stored = [command(*words, "--run-dir", run.run_dir).stdout for words in commands]
    assert (stored[:2], stored[3], sorted(run.run_dir.rglob("*"))) == (live[:2], live[3], files)
    assert json.loads(stored[2])[:-1] == json.loads(live[2])

    command("history", "--csv", tmp_path / "all.csv", "--run-dir", run.run_dir)
    rows = list(csv.DictReader((tmp_path / "all.csv").read_text().splitlines()))
    assert [(row["branch"], row["step"]) for row in rows if row["current"] == "1" and row["train-loss"]] == [
        ("3", "1"),
        ("3", "2"),
    ]
    assert sum(row["train-a,b\\n"] == "0.5" for row in rows) == 10
    result = command("history", "--run-dir", run.run_dir.parent)
    assert (result.returncode, str(run.run_dir) in result.stderr) == (1, True)


@pytest.mark.parametrize(
    "data",
    [
        "",
        "train_data = [{'x': x, 'label': int(y)} for x, y in zip(X[:80], Y[:80])]",
        "train_data = DataLoader(list(zip(X[:80], Y[:80])), 16, num_workers=2)",
    ],
)
def test_a_relabelled_run_is_the_run_with_that_label(serve, data):
    names = "class_names = ['Ant', 'bee', 'cow']"
    run = serve(MLP, "Y[5] = (Y[5] + 1) % 3", data, names, folder="changed")
    run.step(12)
    expected, label = run.bits(), run.sample(5).record.label
    run = serve(MLP, data, names)
    original = run.module.Y.clone()
    run.relabel(5, [" ant", "BEE", "cow"][label])
    run.step(6)
    run.restore(1)
    run = serve()
    run.step(12)
    assert (run.bits(), torch.equal(run.module.Y, original)) == (expected, True)
    sample = run.sample(5)
    assert (sample.record.label, sample.original_label, run.status().relabelled) == (label, original[5], 1)
    run.restore(1, exact=True)
    assert (run.sample(5).record.label, run.status().relabelled) == (original[5], 0)


def test_bad_relabels_are_refused(serve):
    run = serve(MLP, "class_names = ['ant', 'bee', 'cow']")
    for sample, label, code, mention in (
        (80, 1, "no_such_sample", "80"),
        (1, 3, "no_such_class", r"\b0\b.*\b2\b"),
        (1, -1, "no_such_class", r"\b0\b.*\b2\b"),
        (1, "be", "no_such_class", "'bee'"),
    ):
        with refused(code, mention):
            run.relabel(sample, label)
    assert not run.relabel(1, int(run.module.Y[1])).changed
    run = serve(MLP, "train_data = TensorDataset(X, torch.rand(100, 3)); eval_data = None", folder="regression")
    with refused("no_class_labels"):
        run.relabel(1, 0)


def test_an_older_server_says_what_it_lacks(serve):
    run = serve(MLP)
    with OnlyExperimentService(run.address) as older, wlab.connect(older.address) as client:
        for call in (client.undo, client.history, client.suspects, client.doctor, lambda: client.relabel(1, 1)):
            with refused("unsupported_by_server"):
                call()
        with refused("unsupported_by_server"):
            client.try_edit(lambda run: run.freeze(0))
        assert not older.requests
