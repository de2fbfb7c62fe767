"""Shared tensors, the budget, and `wlab clean`."""

import itertools
import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
from folders import FROZEN_BASE, contents, disk_use, file_of, warnings
from harness import MLP, command, refused

import wlab
from wlab.sizes import parse_size

WIDE = "model = nn.Sequential(nn.Flatten(), nn.Linear(36, 400), nn.ReLU(), nn.Linear(400, 400), nn.Linear(400, 3))"


def format_of(run):
    with closing(sqlite3.connect(run.run_dir / "run.db")) as db:
        return db.execute("PRAGMA user_version").fetchone()[0]


def test_a_frozen_base_is_written_once_and_a_small_run_shares_nothing(serve, tmp_path):
    small = serve(MLP, folder="small")
    small.checkpoint()
    assert format_of(small) == 1 and file_of(small, 2).stat().st_size >= file_of(small, 1).stat().st_size
    run = serve(FROZEN_BASE)
    run.step(2)
    saved, bits = run.checkpoint().checkpoint, run.bits()
    run = serve()
    run.step(2)
    run.checkpoint()
    first, *later = (c.size for c in run.checkpoints())
    assert format_of(run) == 2 and all(size < first - 2**20 for size in later)
    assert run.restore(saved).changed and run.bits() == bits

    recipe = f'fine_tune_checkpoint: "{file_of(run, saved)}" load_all_detection_checkpoint_vars: true'
    (tmp_path / "r.config").write_text(recipe + ' fine_tune_checkpoint_type: "full"')
    assert serve(FROZEN_BASE, folder="tuned", seed=1, config=str(tmp_path / "r.config")).bits() == bits


def test_one_neuron_edits_cost_little_and_undo_to_the_same_bits_after_their_base_is_removed(serve):
    run = serve(WIDE)
    run.step(2)
    states = []
    for neuron in range(23):
        states.append(run.bits())
        if neuron % 3:
            run.reinit(0, [neuron % 2])
        else:
            run.zero(1, [neuron])
    whole = (run.run_dir / "checkpoints" / "000002.tensors").stat().st_size
    assert 2 not in [c.id for c in run.checkpoints()] and disk_use(run) < 6 * whole
    run = serve()
    for bits in reversed(states[-3:]):
        run.undo()
        assert run.bits() == bits


def test_a_damaged_base_spoils_no_later_checkpoint_and_the_model_file_can_stand_in(serve):
    run = serve(FROZEN_BASE)
    run.step(2)
    saved, bits = run.checkpoint().checkpoint, run.bits()
    data = bytearray(file_of(run, 1).read_bytes())
    data[len(data) // 2] ^= 1
    file_of(run, 1).write_bytes(data)
    run.step(1)
    run.checkpoint()
    run.close()
    assert wlab.repair(run.run_dir).step == 3
    file_of(run, 1).unlink()
    run = serve()
    assert run.status().step == 3 and run.restore(saved).changed and run.bits() == bits
    run.zero(0, [1])
    with refused("checkpoint_damaged", "000001"):
        run.restore(saved)


def test_the_budget_spares_manual_checkpoints_and_the_tensors_that_they_need(serve, tmp_path):
    run = serve(WIDE, checkpoint_every=2, disk_budget="1K")
    run.step(2)
    run.freeze(0, [1])
    manual, bits = run.checkpoint().checkpoint, run.bits()  # it shares nearly all with checkpoint 2
    assert file_of(run, manual).stat().st_size < 2**18
    file_of(run, manual).rename(tmp_path / "away")
    run.step(6)
    run.clean()
    (tmp_path / "away").rename(file_of(run, manual))
    run.step(2)
    assert [c.kind for c in run.checkpoints()] == ["start", "manual", "periodic"]
    assert run.restore(run.restore(manual).checkpoint).step == 10
    run.restore(manual)
    assert run.bits() == bits and not warnings(run)


def test_the_budget_holds_and_an_undo_without_its_snapshot_is_refused(serve):
    inexact = "model.generator = torch.Generator()"
    run = serve(WIDE, inexact, disk_budget="8M")
    assert not run.status().exact
    for neuron in range(5):
        run.step(1)
        run.zero(0, [neuron])
        assert disk_use(run) <= 8 * 2**20
    run.undo()
    run.clean()
    bits = run.bits()
    with refused("cannot_undo", "snapshot"):
        run.undo()
    assert run.bits() == bits


def test_clean_on_a_live_run_and_on_its_folder(serve):
    run = serve(MLP, checkpoint_every=2)
    run.step(5)
    run.checkpoint()
    run.step(4)
    head = run.restore(2).checkpoint
    run.step(6)
    before, preview = disk_use(run), run.clean(dry_run=True)
    assert disk_use(run) == before == run.history().disk_bytes and preview.dry_run
    with refused("run_folder_in_use"):
        wlab.clean(run.run_dir)
    assert run.clean(budget=before - 1).values["removed"] == 1
    run.clean()
    assert disk_use(run) == preview.values["disk_bytes"] and not run.clean().changed
    assert [c.id for c in run.checkpoints()] == [1, 4, head, head + 3]
    run.step(3)
    bits = run.bits()
    run.close()

    files = contents(run.run_dir, "*")
    assert wlab.clean(run.run_dir, budget=0, dry_run=True).changed and contents(run.run_dir, "*") == files
    assert json.loads(command("clean", run.run_dir, "--budget", "0", "--json").stdout)["values"]["removed"] == 3
    run = serve(checkpoint_every=2)
    assert [c.kind for c in run.checkpoints()] == ["start", "manual", "exit"] and run.bits() == bits


def test_clean_keeps_what_the_run_would_resume_from_and_a_file_that_is_not_what_it_wrote(serve):
    run = serve(MLP, checkpoint_every=2)
    run.step(8)
    run.close()
    for number in (2, 5):
        file_of(run, number).write_bytes(bytes(file_of(run, number).stat().st_size))
    assert wlab.clean(run.run_dir, budget=0).values["removed"] == 1
    assert file_of(run, 2).exists() and serve(checkpoint_every=2).status().step == 6


def test_sizes():
    assert [parse_size(size, "") for size in (7, "7", "1.5k", "2 MiB", "1GB")] == [7, 7, 1536, 2**21, 2**30]
    for size in (-1, "", "1X", "nan", True):
        with pytest.raises(wlab.UsageError):
            parse_size(size, "")


def test_an_own_loop_has_a_budget_too(tmp_path):
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with refused("invalid_value", kind=wlab.UsageError):
        wlab.attach(model, optimizer, disk_budget="much")
    with wlab.attach(model, optimizer, port=0, run_dir=tmp_path / "run", disk_budget=0) as attached:
        changed = None
        with ThreadPoolExecutor() as pool:
            for step in itertools.count():
                model(torch.randn(3, 4)).sum().backward()
                optimizer.step()
                if not step:
                    changed = pool.submit(wlab.connect(attached.address).set, checkpoint_every=1)
                elif changed.done() and len(list(tmp_path.glob("run/checkpoints/00000[5-9].safetensors"))):
                    break
    assert len(list(tmp_path.glob("run/checkpoints/*"))) == 2
