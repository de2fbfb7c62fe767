"""Random damages to a run folder. WLAB_TEST_DAMAGES=100 makes it longer."""

import os
import random
import shutil
from collections import Counter
from contextlib import suppress

import pytest
from folders import FROZEN_BASE, contents
from harness import MLP, Served, write_model

import wlab

DAMAGES = int(os.environ.get("WLAB_TEST_DAMAGES", 8))
OPTIONS = {"checkpoint_every": 4}
REFUSALS = ("database_damaged", "checkpoint_damaged")


def record(folder, model, seed=0):
    """Copies of a live run's folder after each command, as a crash would leave them, and every state that it had."""
    run, copies, states = Served(write_model(folder / "live", model), seed=seed, **OPTIONS), [], []
    commands = [
        lambda: run.zero(1, [1]),
        run.checkpoint,
        lambda: run.freeze(1, [0]),
        lambda: run.restore(2),
        lambda: run.zero(0, [2]),
        run.undo,
        lambda: run.deny([3]),
        run.checkpoint,
    ]
    for command in commands:
        for act in (lambda: None, command, *[lambda: run.step(1)] * 3):
            act()
            states.append((run.status().step, run.bits()))
        copies.append(shutil.copytree(run.run_dir, folder / f"copy{len(copies)}"))
    run.close()
    return [*copies, run.run_dir], states


def damage(folder, earlier, foreign, chance):
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != "run.lock")
    file = chance.choice([path for path in files if "run.db" in path.name] * 3 + files)
    name, data = file.relative_to(folder), file.read_bytes()
    kind = chance.choice(["cut", "empty", "delete", "zero", "swap", "older", "foreign", "partial copy"])
    if kind in ("cut", "empty"):
        file.write_bytes(data[: chance.randrange(len(data) + 1) if kind == "cut" else 0])
    elif kind == "delete":
        file.unlink()
    elif kind == "zero":
        start = chance.randrange(len(data) // 4096 + 1) * 4096
        file.write_bytes((data[:start] + bytes(4096) + data[start + 4096 :])[: len(data)])
    elif kind == "swap":
        other = chance.choice(files)
        file.write_bytes(other.read_bytes())
        other.write_bytes(data)
    elif kind == "partial copy":
        for lost in chance.sample(files, chance.randrange(len(files))):
            lost.unlink()
    else:
        source = chance.choice(earlier if kind == "older" else foreign)
        for copied in [name, "run.db", "run.db-wal"][: chance.randint(1, 3)]:
            with suppress(FileNotFoundError):
                shutil.copy(source / copied, folder / copied)
    return f"{kind} {name}"


def resume(model_file, folder, states):
    """The run must come back to a state that it once had, and go on. Returns the code of a refusal, if there is one."""
    before = contents(folder)
    try:
        run = Served(model_file, run_dir=folder, **OPTIONS)
    except wlab.Refused as refusal:
        assert "wlab repair" in str(refusal) or "--run-dir" in str(refusal), refusal
        assert before <= contents(folder)
        return refusal.code
    try:
        now = run.until("paused").step, run.bits()
        assert before <= contents(folder) and now in states
        assert not before or any("Resuming" in event.message for event in run.events())
        assert run.history().branches
        run.step(1)
        run.freeze(0, [5])
        run.checkpoint()
        now = run.status().step, run.bits()
    finally:
        run.close()
    run = Served(model_file, run_dir=folder, **OPTIONS)
    try:
        assert (run.until("paused").step, run.bits()) == now
        for checkpoint in run.checkpoints():
            try:
                run.restore(checkpoint.id, dry_run=True)
            except wlab.Refused as refusal:
                assert refusal.code == "checkpoint_damaged", refusal
    finally:
        run.close()
    return None


@pytest.mark.timeout(120 + 5 * DAMAGES)
def test_a_damaged_folder_resumes_or_is_refused_and_repaired(tmp_path):
    runs = [record(tmp_path / name, model) for name, model in (("small", MLP), ("shared", FROZEN_BASE))]
    outcomes = Counter()
    for seed in range(DAMAGES):
        chance = random.Random(seed)
        (copies, states), (foreign, _) = runs if seed % 2 else runs[::-1]
        model_file, age = copies[-1].parent / "model.py", chance.randrange(1, len(copies))
        folder = shutil.copytree(copies[age], tmp_path / "damaged")
        done = [damage(folder, copies[:age], foreign[:3], chance) for _ in range(chance.choice([1, 1, 2]))]
        print(seed, done)
        outcome = "resumed"
        if code := resume(model_file, folder, states):
            before = contents(folder) | contents(folder, "run.db")
            try:
                wlab.repair(folder)
            except wlab.Refused as refusal:
                assert refusal.code in ("checkpoint_damaged", "database_damaged", "no_such_run"), refusal
                outcome = "refused, with no whole checkpoint"
            else:
                outcome = "refused, then repaired"
            assert before <= contents(folder, "*")
            if outcome == "refused, then repaired":
                code = resume(model_file, folder, states)
            if code and any(what.startswith("foreign") for what in done):
                outcome = "refused, as another run's"
            else:
                assert code is None if outcome == "refused, then repaired" else code in REFUSALS
        outcomes[outcome] += 1
        shutil.rmtree(folder)
    print(dict(outcomes))
