"""A database that is lost, or behind its checkpoint files, and `wlab repair`."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from folders import contents, file_of, warnings
from harness import MLP, ROOT, command, refused

import wlab


def with_history(serve):
    """Returns the closed run, its bits, and copies of its database and WAL from early on."""
    run = serve(MLP)
    run.step(3)
    early = {name: (run.run_dir / name).read_bytes() for name in ("run.db", "run.db-wal")}
    run.checkpoint()
    run.prune(0, [1])
    run.step(2)
    run.restore(2)
    run.freeze(0, [2])
    run.step(4)
    run.checkpoint()
    bits = run.bits()
    run.close()
    return run, bits, early


@pytest.mark.parametrize("damage", ["emptied", "deleted", "older", "stale wal", "cut", "first page"])
def test_a_lost_database_is_refused_and_repaired(serve, damage):
    run, bits, early = with_history(serve)
    database = run.run_dir / "run.db"
    whole = database.read_bytes()
    if damage == "deleted":
        database.unlink()
    elif damage == "stale wal":
        (run.run_dir / "run.db-wal").write_bytes(early["run.db-wal"])
    else:
        left = {"emptied": b"", "older": early["run.db"], "cut": whole[:-5000], "first page": bytes(99) + whole[99:]}
        database.write_bytes(left[damage])
    before = contents(run.run_dir) | contents(run.run_dir, "run.db")
    with refused("database_damaged", "wlab repair"):
        serve()
    repaired = wlab.repair(run.run_dir)
    assert (repaired.checkpoints, repaired.edits, repaired.step) == ([1, 2, 3, 4], 3, 7)
    assert before <= contents(run.run_dir, "*")
    assert not wlab.repair(run.run_dir).changed
    run = serve()
    assert run.bits() == bits and [c.kind for c in run.checkpoints()] == ["start", "manual", "head", "manual"]
    if damage in ("stale wal", "first page"):
        assert list(run.metrics()["train-loss"]) == list(range(1, 8))
    assert run.undo().step == 3 and not run.neurons(0)[2].frozen


def test_a_stale_wal_is_not_moved_into_a_newer_database(serve):
    run = serve(MLP)
    with closing(sqlite3.connect(run.run_dir / "run.db")) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM meta").fetchall()  # which keeps the edit in the WAL
        run.deny([1])
        stale = (run.run_dir / "run.db-wal").read_bytes()
    run.deny([2])
    run.close(save=False)
    (run.run_dir / "run.db-wal").write_bytes(stale)
    with refused("database_damaged", "older"):
        serve()
    assert wlab.repair(run.run_dir).edits == 2 and serve().until("paused").denied == 2


def test_a_copy_without_the_wal_has_every_checkpoint_and_edit(serve, tmp_path):
    run = serve(MLP)
    run.step(5)
    run.checkpoint()
    run.freeze(0, [1])
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("run.db-*"))
    copy = serve(folder="b")
    assert copy.until("paused").step == 5 and copy.neurons(0)[1].frozen and len(copy.metrics()["train-loss"]) == 5


def test_files_that_only_the_index_lacks_are_taken_in_and_their_numbers_are_not_used_again(serve):
    run = serve(MLP)
    early = (run.run_dir / "run.db").read_bytes()
    run.step(5)
    run.checkpoint()
    run.close()
    (run.run_dir / "run.db").write_bytes(early)
    file_of(run, 3).write_bytes(b"torn")
    run = serve()
    assert run.status().step == 5 and "000003" in warnings(run)
    assert run.checkpoint().checkpoint == 4 and file_of(run, 3).read_bytes() == b"torn"


def test_swapped_files_get_their_names_back_and_another_runs_database_is_not_believed(serve, tmp_path):
    other = serve(MLP, folder="b", seed=1)
    other.close()
    run, bits, _ = with_history(serve)
    for old, new in ((2, 9), (4, 2), (9, 4)):
        file_of(run, old).rename(file_of(run, new))
    shutil.copy(other.run_dir / "run.db", run.run_dir)
    with refused("database_damaged"):
        serve()
    document = json.loads(command("repair", run.run_dir, "--json").stdout)
    assert (document["checkpoints"], document["kept"]) == ([1, 2, 3, 4], str(run.run_dir / "before-repair-1"))
    assert serve().bits() == bits
    with refused("run_folder_in_use"):
        wlab.repair(run.run_dir)
    with refused("no_such_run"):
        wlab.repair(tmp_path / "nothing")
    assert not (tmp_path / "nothing").exists()


def test_a_folder_of_the_first_release_is_repaired_without_its_database(serve, tmp_path):
    shutil.copytree(ROOT / "tests/compatibility/stored/1", tmp_path / "a")
    assert not wlab.repair(tmp_path / "a" / "run").changed
    run = serve(eval_every=None)
    run.until("paused")
    saved = {}
    for checkpoint in run.checkpoints():
        run.restore(checkpoint.id)
        saved[checkpoint.id] = checkpoint.step, run.bits()

    shutil.copytree(ROOT / "tests/compatibility/stored/1", tmp_path / "b")
    (tmp_path / "b" / "run" / "run.db").write_bytes(b"")
    assert wlab.repair(tmp_path / "b" / "run").checkpoints == list(saved)
    with refused("run_incompatible"):
        shutil.copytree(tmp_path / "b", tmp_path / "c")
        serve("model = nn.Sequential(nn.Linear(6, 2), nn.Flatten(), nn.Linear(12, 3))", folder="c")
    run = serve(folder="b", eval_every=None)
    assert (run.until("paused").step, run.bits()) == saved[8]
    with refused("history_lost"):
        run.undo()
    assert len(run.history().checkpoints) == 8
    for number in saved:
        assert (run.restore(number).step, run.bits()) == saved[number]
    run.step(2)
    assert serve(folder="b", eval_every=None).step(1).step == saved[8][0] + 3


def test_one_unindexed_file_of_the_first_release_is_kept_and_can_be_restored(serve, tmp_path):
    shutil.copytree(ROOT / "tests/compatibility/stored/1", tmp_path / "a")
    files = tmp_path / "a" / "run" / "checkpoints"
    shutil.copy(files / "000002.safetensors", files / "000009.safetensors")
    run = serve(eval_every=None)
    assert run.until("paused").step == 14 and "wlab restore 9" in warnings(run)
    step, bits = run.restore(9).step, run.bits()
    run.close(save=False)
    run = serve(eval_every=None)
    assert (run.until("paused").step, run.bits()) == (step, bits)


@pytest.mark.parametrize("how", ["absent", "cut"])
def test_a_checkpoint_that_is_back_can_be_restored_and_does_not_mislead_a_restart(serve, how):
    run = serve(MLP)
    run.step(20)
    file, bits = file_of(run, run.checkpoint().checkpoint), run.bits()
    run.close()
    whole = file.read_bytes()
    if how == "absent":
        file.unlink()
    else:
        file.write_bytes(whole[:-1])
    run = serve()
    assert [c.id for c in run.checkpoints()] == [1]
    run.step(5)
    run.freeze(0, [1])
    file.write_bytes(whole)
    run.close(save=False)
    run = serve()
    assert run.until("paused").step == 5 and run.neurons(0)[1].frozen and len(run.metrics(branch=1)["train-loss"]) == 20
    assert 2 in [c.id for c in run.checkpoints()] and run.restore(2).step == 20 and run.bits() == bits
