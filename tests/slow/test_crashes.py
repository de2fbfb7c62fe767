"""Kills at random moments. WLAB_TEST_KILLS=100 makes it longer."""

import contextlib
import json
import os
import random
import sqlite3
import threading
import uuid

import pytest
from forks import Forked
from harness import CNN, NOISY, wait_for, write_model
from sample_edits import random_edit

import wlab
from wlab.storage import codec

KILLS = int(os.environ.get("WLAB_TEST_KILLS", 10))
FLAGS = ("--checkpoint-every", 5, "--eval-every", 13)


@pytest.mark.timeout(60 + 10 * KILLS)
def test_every_acknowledged_edit_survives_and_the_run_replays(tmp_path):
    path, chance, acknowledged = write_model(tmp_path, CNN, NOISY), random.Random(0), {}
    for _ in range(KILLS):
        with Forked(path, *FLAGS) as server, contextlib.suppress(wlab.NoServer):
            early = chance.random() < 0.2  # while it starts, or recovers
            killer = threading.Timer(chance.uniform(0, 0.5 if early else 1.0), server.process.kill)
            killer.start() if early else None
            if (run := server.connect()) is None:
                assert server.end() == -9, server.err
                continue
            killer.start() if not early else None
            while True:
                with contextlib.suppress(wlab.Refused):
                    reply = random_edit(run, chance, request_id=(name := uuid.uuid4().hex))
                    acknowledged |= {name: reply.message} if reply.changed else {}
                assert run.status().fault is None
        assert "Traceback" not in server.err, server.err

    with Forked(path, *FLAGS, "--paused") as server:
        run = server.connect()
        wait_for(lambda: run.status().state == "paused")
        run.step(3)
        events = list(run.events())
        assert not [event for event in events if event.kind in ("warning", "fault")]
        recoveries = sum(event.message.startswith("Recovering") for event in events)
        end = run.stop().step
        assert server.end() == 0
    with contextlib.closing(sqlite3.connect(server.run_dir / "run.db")) as db:
        journal = {
            name: json.loads(reply)["message"] for name, reply in db.execute("SELECT request_id, reply FROM journal")
        }
        assert db.execute("PRAGMA integrity_check").fetchone() == ("ok",)
    assert acknowledged.items() <= journal.items() and len(acknowledged) > KILLS
    replayed = wlab.replay(server.run_dir)
    assert replayed.same and replayed.steps == end and "only the losses" not in replayed.message, replayed.message
    print(f"{KILLS} kills, {recoveries} recoveries, {len(acknowledged)} acknowledged edits. {replayed.message}")


@pytest.mark.parametrize("seed", range(3))
def test_a_checkpoint_after_any_edit_goes_on_to_the_same_whole_state(serve, seed):
    def whole():
        tensors = run.read(lambda state: codec.encode(state.network.state_dict())[1])
        return {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}

    run, chance = serve(CNN, NOISY), random.Random(seed)
    run.step(2)
    run.freeze(1, [1])
    run.reinit(0, [2])  # which makes weights of the frozen neuron young
    for _ in range(15):
        saved = run.checkpoint().checkpoint
        run.step(2)
        unbroken = whole()
        run.restore(saved)
        run.step(2)
        assert whole() == unbroken
        with contextlib.suppress(wlab.Refused):
            random_edit(run, chance)
