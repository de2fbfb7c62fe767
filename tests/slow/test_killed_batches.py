"""A loop over `run.batches` that is killed at random moments. WLAB_TEST_KILLS=100 makes it longer."""

import os
import random
import shutil
import signal
import sqlite3
import threading
from contextlib import ExitStack, closing, suppress

import pytest
import torch
from forked_ranks import Ranks
from harness import ROOT, wait_for
from sample_edits import random_edit
from sampling import one_in

import wlab

KILLS = int(os.environ.get("WLAB_TEST_KILLS", 3))


def script_in(folder):
    folder.mkdir(exist_ok=True)
    return shutil.copy(ROOT / "tests" / "support" / "scripts" / "batches.py", folder / "train.py")


def ends(folder):
    return [torch.load(path) for path in sorted(folder.glob("end*.pt"))]


def has_landed(folder, request_id):
    with closing(sqlite3.connect(folder / "run" / "run.db")) as db:
        return db.execute("SELECT 1 FROM journal WHERE request_id = ?", (request_id,)).fetchone()


def edit(run, number):
    """It depends only on its number and on the run's state."""
    with suppress(wlab.Refused):
        if number % 5 == 4:
            run.restore(back=3, request_id=str(number))
        else:
            random_edit(run, random.Random(number), without=("optimizer", "restore"), request_id=str(number))


def go_to(run, step):
    now = wait_for(lambda: (now := run.status()).state == "paused" and now).step
    if now < step:
        run.step(step - now)


@pytest.mark.timeout(60 + 10 * KILLS)
@pytest.mark.parametrize(("ranks", "switches", "kills"), [(None, [], KILLS), (2, ["hidden"], 2 + KILLS // 10)])
def test_under_random_edits_it_ends_with_the_bits_of_an_unbroken_run(tmp_path, ranks, switches, kills):
    chance, arguments, steps = random.Random(0), [20 * kills, "paused", *switches], []
    with ExitStack() as stack:
        unbroken = Ranks(stack, script_in(tmp_path / "unbroken"), ranks, arguments).connect()
        unbroken.run.set(checkpoint_every=7)
        for number in range(3 * kills):
            steps.append(unbroken.run.status().step + chance.randint(1, 5))
            go_to(unbroken.run, steps[-1])
            edit(unbroken.run, number)
        unbroken.run.resume()
        unbroken.finish()

    folder, number = tmp_path / "killed", 0
    for life in range(kills + 1):
        with ExitStack() as stack, suppress(wlab.NoServer):
            job = Ranks(stack, script_in(folder), ranks, arguments).connect()
            killer = threading.Timer(chance.uniform(0, 0.1), lambda job=job: [r.process.kill() for r in job.all])
            if not life:
                job.run.set(checkpoint_every=7)
            job.run.status()
            number += bool(life and number < len(steps) and has_landed(folder, str(number)))
            last = min(len(steps), 3 * life + 4) if life < kills else len(steps)
            if life < kills and chance.random() < 0.3:  # while it recovers
                killer.start()
            while number < last:
                if life < kills and number >= 3 * life and killer.ident is None:
                    killer.start()
                go_to(job.run, steps[number])
                edit(job.run, number)
                number += 1
            if life == kills:
                wait_for(lambda job=job: job.run.status().state == "paused")
                assert not [event for event in job.run.events() if event.kind in ("warning", "fault")]
                job.run.resume()
                job.finish()
    assert ends(folder) == ends(tmp_path / "unbroken") and len(ends(folder)) == (ranks or 1)


@pytest.mark.parametrize("ranks", one_in(2, [None, 2]))
def test_signals_save_it_between_two_batches(tmp_path, ranks):
    with ExitStack() as stack:
        unbroken = Ranks(stack, script_in(tmp_path / "unbroken"), ranks, [300])
        for life in range(2):
            job = Ranks(stack, script_in(tmp_path / "stopped"), ranks, [300]).connect()
            wait_for(lambda job=job, life=life: job.run.status().step > 20 * (life + 1))
            for rank in job.all:
                os.kill(rank.process.pid, signal.SIGTERM)
            for rank in job.all:
                rank.process.join()
            assert "Exception ignored" not in job.all[0].err and "is saved in checkpoint" in job.all[0].err
            # DDP raises if the other rank has gone first. The run is then saved before the signal has its turn.
            assert ranks or ("SIGTERM" in job.all[0].err and "Traceback" not in job.all[0].err)
        Ranks(stack, script_in(tmp_path / "stopped"), ranks, [300]).finish()
        unbroken.finish()
    assert ends(tmp_path / "stopped") == ends(tmp_path / "unbroken") != []
