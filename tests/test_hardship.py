"""A full disk, a read-only folder, a damaged database, too little memory, and a folder from an earlier release."""

import ctypes
import resource
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import grpc
import pytest
from forks import Forked
from harness import CNN, MLP, command, wait_for, write_model

from wlab import Refused

NO_LIMIT = resource.RLIM_INFINITY


def test_a_full_disk_refuses_edits_and_loses_nothing(tmp_path):
    path = write_model(tmp_path, CNN)
    with Forked(path, "--paused", "--checkpoint-every", 5) as server:
        run = server.connect()
        run.step(3)
        run.freeze(0, [1])
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (4096, NO_LIMIT))
        for request in (lambda: run.prune(0, [0]), lambda: run.deny([1]), run.checkpoint, run.undo):
            with pytest.raises(Refused, match=r"Cannot write.*run"):
                request()
        assert run.step(10).step == 13 and run.layers()[0].neurons == 6 and not run.status().denied
        assert sum(event.kind == "warning" for event in run.events()) >= 2
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (NO_LIMIT, NO_LIMIT))
        run.prune(0, [0])
    with Forked(path, "--paused") as server:
        run = server.connect()
        assert run.step(1).step == 14 and list(run.metrics()["train-loss"]) == list(range(1, 15))
        assert [neuron.frozen for neuron in run.neurons(0)] == [True, False, False, False, False]
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (4096, NO_LIMIT))
        with pytest.raises(Refused, match="Older ones are intact"):
            run.stop()
        assert server.end() == 1


def obey_permissions():
    """Takes from root the power to write anywhere."""
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, sets) == 0


def test_a_read_only_folder(tmp_path):
    path = write_model(tmp_path, MLP)
    with Forked(path, "--paused", prepare=obey_permissions) as server:
        run = server.connect()
        run.step(2)
        (server.run_dir / "checkpoints").chmod(0o555)
        with pytest.raises(Refused, match=r"Cannot write the checkpoint.*Permission denied"):
            run.checkpoint()
        (server.run_dir / "checkpoints").chmod(0o755)
        run.stop()
        server.end()
    files = {file: file.read_bytes() for file in server.run_dir.rglob("*") if file.is_file()}
    for entry in (*files, server.run_dir):
        entry.chmod(0o555)
    with Forked(path, prepare=obey_permissions) as server:
        assert server.end() == 1 and "Permission denied. Give another --run-dir." in server.err
    assert "exit" in command("checkpoints", "--run-dir", server.run_dir).stdout
    assert files == {file: file.read_bytes() for file in server.run_dir.rglob("*") if file.is_file()}
    server.run_dir.chmod(0o755)


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE journal SET change = '{\"deny\": tr'",
        "UPDATE journal SET kind = 'other'",
        "UPDATE meta SET value = '{' WHERE key = 'fingerprint'",
        "DELETE FROM meta",
        "DELETE FROM branches",
        "UPDATE checkpoints SET metrics = 'x'",
        "DROP TABLE events",
        *(0.1, 0.5),  # this share of the file is left
    ],
)
def test_a_damaged_database_is_named_and_left_as_it_is(serve, damage):
    run = serve(MLP)
    run.step(200)
    run.deny([1])
    run.close(save=False)
    database = run.run_dir / "run.db"
    if isinstance(damage, float):
        database.write_bytes(database.read_bytes()[: int(database.stat().st_size * damage)])
    else:
        with closing(sqlite3.connect(database)) as db, db:
            db.execute(damage)
    files = {file: file.read_bytes() for file in run.run_dir.glob("checkpoints/*")}
    with pytest.raises(Refused, match=r"run\.db.*Put back a copy"):
        serve()
    assert files == {file: file.read_bytes() for file in run.run_dir.glob("checkpoints/*")}
    assert serve(fresh=True).step(1).step == 1 and (run.run_dir.with_suffix(".1") / "run.db").exists()


def cap_memory(pid, more):
    now = int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * resource.getpagesize()
    resource.prlimit(pid, resource.RLIMIT_AS, (now + more, NO_LIMIT))


def test_too_little_memory_for_more_neurons_or_a_larger_batch(tmp_path):
    wide = """
        model = nn.Sequential(nn.Flatten(), nn.Linear(36, 2000), nn.ReLU(), nn.Linear(2000, 9), nn.Linear(9, 3))
        train_data = TensorDataset(X.repeat(2000, 1, 1, 1), Y.repeat(2000))
    """
    with Forked(write_model(tmp_path, wide), "--paused") as server:
        run = server.connect()
        run.step(2)
        before = run.weights(1).weights
        cap_memory(server.process.pid, 700 * 2**20)
        with pytest.raises(Refused, match="not enough memory"):
            run.grow(1, 60_000)
        assert run.layers()[1].neurons == 9 and run.weights(1).weights == before
        run.set(batch_size=200_000)
        with pytest.raises(Refused, match=r"not enough memory.*batch-size"):
            run.step(1)
        assert run.weights(1).weights == before
        run.set(batch_size=16)
        assert run.step(2).step == 4

        for request in (
            lambda: run.grow(0, 2**31 - 1),
            lambda: run.set(batch_size=2**40),
            lambda: run.deny(where="(" * 2000 + "denied" + ")" * 2000),
            lambda: run.deny(where="denied or " * 10**5),
            lambda: run.set(name="x" * 2**20),
        ):
            with pytest.raises(Exception, match=r"limit|at most|to [\d,]+|deep") as refusal:
                request()
            assert "memory" not in str(refusal.value)
        with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError, match="larger than max"):
            channel.unary_unary("/wlab.v1.Workbench/Edit")(bytes(2**28 + 1))
        assert run.step(1).step == 5


def test_the_stored_run_folder_opens_and_goes_on(serve, tmp_path):
    """tests/stored/1 is a run of format 1, which was killed after its last edit. It is never written again."""
    shutil.copytree(Path(__file__).parent / "stored" / "1", tmp_path / "a")
    run = serve(eval_every=None)
    wait_for(lambda: run.status().state == "paused")
    now = run.status()
    assert (now.step, now.branch, now.denied, now.relabelled, now.batch_size, now.fault) == (14, 3, 2, 1, 4, None)
    assert [layer.neurons for layer in run.layers()] == [6, 3] and run.neurons(0)[0].frozen
    assert [group.optimizer for group in run.optimizers()] == ["Adam", "adagrad"] and len(run.watchpoints()) == 1
    assert list(run.metrics()["train-loss"]) == list(range(1, 15)) and len(run.history().edits) == 11
    assert run.weights(0, [0]).weights == [[0.5, 0.25, -0.125, 1.0]]
    for checkpoint in run.checkpoints():
        assert run.restore(checkpoint.id).step == checkpoint.step
        run.step(1)
    run.undo()
