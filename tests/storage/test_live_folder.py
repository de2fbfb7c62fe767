"""What may happen to the folder of a live run: it is moved, deleted, copied, or read by another program."""

import os
import shutil
import sqlite3
import subprocess
import sys
import textwrap
import time
from contextlib import closing
from pathlib import Path

import pytest
from folders import contents, file_of, warnings
from harness import MLP, refused

from wlab.storage import mounts, writer
from wlab.storage.run_folder import Folder

# As the first release locks a folder.
OLD_LOCK = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)"


@pytest.fixture(params=["local", "network"])
def either_disk(request, monkeypatch):
    monkeypatch.setattr(mounts, "is_local", lambda path: request.param == "local")


def test_a_run_follows_its_renamed_folder_and_leaves_the_new_one_alone(serve, tmp_path, either_disk):
    other = serve(MLP, folder="b", seed=1)
    run = serve(MLP)
    run.step(3)
    moved = run.run_dir.rename(tmp_path / "moved")
    other.run_dir.rename(run.run_dir)
    theirs = contents(run.run_dir, "*")
    run.zero(0, [1])
    run.step(2)
    run.freeze(0, [2])
    bits = run.bits()
    assert run.status().run_dir == str(moved) and str(moved) in warnings(run)
    run.close(save=False)
    assert contents(run.run_dir, "*") == theirs
    run = serve(run_dir=moved)
    assert run.until("paused").step == 5 and run.bits() == bits


@pytest.mark.parametrize("loss", ["deleted", "emptied", "no database", "replaced", "overwritten"])
def test_a_run_that_has_lost_its_folder_refuses_edits_until_it_is_saved_anew(serve, either_disk, loss):
    other = serve(MLP, folder="b", seed=1)
    run = serve(MLP)
    run.step(3)
    run.deny([1])
    run.restore(1)
    run.step(4)
    if loss == "no database":
        (run.run_dir / "run.db").unlink()
    elif loss == "overwritten":
        shutil.copyfile(other.run_dir / "run.db", run.run_dir / "run.db")
    elif loss == "emptied":
        subprocess.run(["rm", "-r", *run.run_dir.iterdir()], check=True)
    else:
        shutil.rmtree(run.run_dir)
    if loss == "replaced":
        shutil.copytree(other.run_dir, run.run_dir)
    theirs, bits = contents(run.run_dir, "*[bs]"), run.bits()
    for edit in (lambda: run.freeze(0, [1]), lambda: run.zero(0, [1]), run.undo, lambda: run.restore(1)):
        with refused("run_folder_lost", "wlab checkpoint"):
            edit()
    assert run.bits() == bits and run.step(2).step == 6
    home = run.run_dir.with_name("run-rescued") if loss in ("replaced", "overwritten") else run.run_dir
    assert str(home) in run.checkpoint().notes[0]
    with refused("run_folder_in_use"):
        Folder(home)
    run.freeze(0, [1])
    bits = run.bits()
    run.close(save=False)
    assert home == run.run_dir or contents(run.run_dir, "*[bs]") == theirs  # run.db and the checkpoints
    run = serve(run_dir=home)
    assert (run.until("paused").step, run.bits(), run.neurons(0)[1].frozen) == (6, bits, True)
    assert loss == "overwritten" or list(run.metrics()["train-loss"]) == list(range(1, 7))
    assert run.undo().step == 6 and run.history().edits


def test_no_edit_or_stop_relies_on_a_deleted_checkpoint(serve):
    run = serve(MLP)
    run.step(3)
    run.checkpoint()
    shutil.rmtree(run.run_dir / "checkpoints")
    assert run.checkpoints() == []
    run.freeze(0, [1])
    run.close(save=False)
    run = serve()
    assert run.status().step == 3 and run.neurons(0)[1].frozen
    run.step(1)
    file_of(run, run.checkpoint().checkpoint).unlink()
    assert serve().status().step == 4
    shutil.rmtree(run.run_dir)
    assert serve().status().step == 4  # it was saved anew as it stopped


def test_the_locks_survive_a_copy_of_the_folder_and_the_loss_of_the_lock_file(serve, tmp_path):
    run = serve(MLP)
    shutil.copytree(run.run_dir, tmp_path / "backup")  # in the server's own process
    assert subprocess.run([sys.executable, "-c", OLD_LOCK, run.run_dir / "run.lock"], capture_output=True).returncode
    read = "import sqlite3, sys; db = sqlite3.connect(sys.argv[1]); db.execute('SELECT * FROM meta'); db.close()"
    subprocess.run([sys.executable, "-c", read, run.run_dir / "run.db"], check=True)
    assert (run.run_dir / "run.db-wal").exists()
    for name in ("run.lock", "run.db-wal", "run.db-shm"):
        (run.run_dir / name).unlink()
    with refused("run_folder_in_use"):
        Folder(run.run_dir)
    (run.run_dir / "run.lock").unlink()
    run.deny([1])
    assert subprocess.run([sys.executable, "-c", OLD_LOCK, run.run_dir / "run.lock"], capture_output=True).returncode
    run.close(save=False)
    assert serve().status().denied == 1


def test_a_forked_worker_does_not_keep_the_lock_after_a_kill(tmp_path):
    worker = f"""
        if not (child := os.fork()):
            time.sleep(60)
            os._exit(0)
        open({str(tmp_path / "pid")!r}, "w").write(str(child))
        time.sleep(0.1)
    """
    script = "import os, sys, time, pathlib, wlab.storage.run_folder as r; r.Folder(pathlib.Path(sys.argv[1]))"
    subprocess.run(
        [sys.executable, "-c", f"{script}\n{textwrap.dedent(worker)}\nos.kill(os.getpid(), 9)", tmp_path / "r"]
    )
    try:
        Folder(tmp_path / "r").close()
    finally:
        os.kill(int((tmp_path / "pid").read_text()), 9)


@pytest.mark.parametrize(("umask", "mode"), [(0o002, 0o664), (0o077, 0o600)])
def test_files_have_the_modes_of_the_umask(serve, umask, mode):
    before = os.umask(umask)
    try:
        run = serve(MLP)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in run.run_dir.rglob("*") if path.is_file()} == {mode}


def test_only_known_file_systems_are_local_and_the_last_mount_wins(monkeypatch):
    table = """/dev/sda / ext4 rw 0 0
        auto /home autofs rw 0 0
        nas:/home /home nfs4 rw 0 0
        nas:/old /a\\040b nfs rw 0 0
        /dev/sdb /a\\040b xfs rw 0 0
        /dev/sdc /hidden/disk xfs rw 0 0
        weka /hidden wekafs rw 0 0
        pan /pan panfs rw 0 0
        tmp /pan/tmp tmpfs rw 0 0
        host /vm virtiofs rw 0 0
        s3 /s3 fuse rw 0 0"""
    monkeypatch.setattr(mounts, "_mounts", lambda: mounts.parse(table.replace("\n        ", "\n")))
    places = ("/r", "/home/r", "/homely", "/a b/r", "/hidden/disk/r", "/pan/r", "/pan/tmp/r", "/vm/r", "/s3/r")
    assert [place for place in places if mounts.is_local(Path(place))] == ["/r", "/homely", "/a b/r", "/pan/tmp/r"]


def test_without_wal_an_open_reader_holds_up_only_edits(serve, monkeypatch):
    monkeypatch.setattr(mounts, "is_local", lambda path: False)
    run = serve(MLP, checkpoint_every=2, eval_every=5)
    run.watch("max > -1000", module="1")
    with closing(sqlite3.connect(run.run_dir / "run.db")) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM meta").fetchall()
        began = time.monotonic()
        run.step(1)  # to the watchpoint's hit
        monkeypatch.setattr(writer, "WAIT_SECONDS", 0.1)
        with refused("write_failed", "locked"):
            run.unwatch()
    run.unwatch()
    monkeypatch.undo()
    monkeypatch.setattr(mounts, "is_local", lambda path: False)
    with closing(sqlite3.connect(run.run_dir / "run.db")) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM meta").fetchall()
        step = run.step(40 - run.status().step).step
        manual = run.checkpoint().checkpoint
        assert time.monotonic() - began < writer.WAIT_SECONDS
        assert run.checkpoints()[-1].id == manual and len(list((run.run_dir / "checkpoints").iterdir())) == 12
        shutil.copytree(run.run_dir.parent, run.run_dir.parent.with_name("crashed"))
    run = serve(checkpoint_every=2, eval_every=5)
    assert list(run.metrics()["train-loss"]) == list(range(1, step + 1)) and len(run.checkpoints()) == 12
    assert serve(folder="crashed", checkpoint_every=2, eval_every=5).status().step == step
