"""A full disk, a read-only folder, a damaged database, and too little memory."""

import ctypes
import resource
import shutil
import sqlite3
import time
from contextlib import closing

import grpc
import pytest
from forks import Forked, cap_memory
from harness import CNN, MLP, command, refused, write_model

import wlab

NO_LIMIT = resource.RLIM_INFINITY


def test_a_full_disk_refuses_edits_and_loses_nothing(tmp_path):
    path = write_model(tmp_path, CNN)
    with Forked(path, "--paused", "--checkpoint-every", 5) as server:
        run = server.connect()
        run.step(3)
        run.freeze(0, [1])
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (4096, NO_LIMIT))
        for request in (lambda: run.prune(0, [0]), lambda: run.deny([1]), run.checkpoint, run.undo):
            with refused("write_failed"):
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
        run.resume()
        with refused("write_failed", "--force"):
            run.stop()
        time.sleep(0.3)  # so that the next one finds the paused run waiting for a command
        with refused("write_failed", "--force"):
            run.stop()
        status = run.status()
        run.export(tmp_path / "weights.safetensors")
        assert status.state == "paused" and (tmp_path / "weights.safetensors").exists()
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (NO_LIMIT, NO_LIMIT))
        assert run.stop().checkpoint and server.end() == 0
    with Forked(path, "--paused") as server:
        run = server.connect()
        assert run.step(1).step == status.step + 1
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (4096, NO_LIMIT))
        assert run.stop(force=True).checkpoint is None and server.end() == 0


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
        with refused("write_failed", "Permission denied"):
            run.checkpoint()
        (server.run_dir / "checkpoints").chmod(0o755)
        run.stop()
        server.end()
    files = {file: file.read_bytes() for file in server.run_dir.rglob("*") if file.is_file()}
    for entry in (*files, server.run_dir):
        entry.chmod(0o555)
    with Forked(path, prepare=obey_permissions) as server:
        assert server.end() == 1 and "Permission denied" in server.err and "--run-dir" in server.err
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
        0.1,  # this share of the file is left
        0.5,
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
    with refused("database_damaged", r"run\.db"):
        serve()
    assert files == {file: file.read_bytes() for file in run.run_dir.glob("checkpoints/*")}
    shutil.copytree(run.run_dir.parent, run.run_dir.parent.with_name("b"))
    assert wlab.repair(run.run_dir.parent.with_name("b") / "run").changed and serve(folder="b").step(1).changed
    assert serve(fresh=True).step(1).step == 1 and (run.run_dir.with_suffix(".1") / "run.db").exists()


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
        with refused("out_of_memory"):
            run.grow(1, 60_000)
        assert run.layers()[1].neurons == 9 and run.weights(1).weights == before
        run.set(batch_size=200_000)
        with refused("fault", "batch-size"):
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
            with pytest.raises(wlab.WlabError) as refusal:
                request()
            assert refusal.value.code in ("limit_exceeded", "invalid_value")
        with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError, match="larger than max"):
            channel.unary_unary("/wlab.v1.Workbench/Edit")(bytes(2**28 + 1))
        assert run.step(1).step == 5
