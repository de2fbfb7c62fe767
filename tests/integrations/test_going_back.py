"""Undo, restore and skipping in a script that wlab cannot rewind. It is judged by the script's own objects."""

import itertools
import random
import sys
import time
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
from harness import bits, refused, wait_for
from loops import ids_in
from rewinding import all_bits, attached, epochs, objects, update
from sampling import seeds

from wlab.engine.history import recent_states
from wlab.storage import checkpoint_files
from wlab.storage.database import WriteFailed
from wlab.text import code_of

EDITS = [
    lambda run: run.prune(0, [1]),
    lambda run: run.grow(1, 2),
    lambda run: run.reinit(0, [0]),
    lambda run: run.freeze(1, [random.randrange(8)]),
    lambda run: run.deny([random.randrange(44)]),
    lambda run: run.set(lr=random.uniform(0.001, 0.01)),
    lambda run: run.set(lr=random.uniform(0.001, 0.01), hold=True),
]


def without_a_loader(own, run):
    x, y = own.data.tensors
    for step in itertools.count():
        rows = torch.arange(8 * step, 8 * step + 8) % 44
        update(own, x[rows], y[rows])


def loaderless():
    own = objects()
    own.data, own.loader = own.loader.dataset, None
    return own


@pytest.mark.parametrize("seed", seeds(1, of=6))
def test_each_undo_brings_back_the_bits_from_before_its_edit(seed, tmp_path):
    def snapshot():
        now = run.status()
        return all_bits(own), now.step, now.denied, now.lr_scale, now.lr_held, [n.frozen for n in run.neurons(1)]

    random.seed(seed)
    chance, own, before = random.Random(seed), objects(), []
    with attached(tmp_path, own) as run:
        for edit in chance.sample(EDITS, len(EDITS)):
            run.step(chance.randint(1, 4))
            then = snapshot()
            assert edit(run).changed
            before.append(then)
        run.step(3)
        batches = len(own.trained)
        for then in reversed(before):
            reply = run.undo()
            assert snapshot() == then and "not_rewound" in map(code_of, reply.notes)
        with refused("nothing_to_undo"):
            run.undo()
        run.step(1)
        assert len(own.trained) == batches + 1 and own.scheduler.last_epoch == batches + 1


def test_an_undo_works_after_a_restart_and_back_to_the_first_step(tmp_path):
    own = objects()
    with attached(tmp_path, own) as run:
        first = all_bits(own)
        run.prune(0, [1])
        run.step(5)
        before = all_bits(own)
        run.freeze(0, [0])
        run.step(5)
    own = objects()
    with attached(tmp_path, own, resume=True) as run:
        run.step(1)
        run.undo()
        assert all_bits(own) == before
        run.undo()
        assert all_bits(own) == first


def test_a_setting_lands_even_if_there_is_no_room_for_its_snapshot(tmp_path, monkeypatch):
    def full(*_):
        raise WriteFailed("The disk is full.")

    with attached(tmp_path, objects()) as run:
        run.step(2)
        with monkeypatch.context() as patch:
            patch.setattr(checkpoint_files, "stage", full)
            assert "no_snapshot" in map(code_of, run.set(lr=0.001).notes)
            with refused("write_failed"):
                run.prune(0, [1])
        run.step(1)
        with refused("cannot_undo"):
            run.undo()


def test_going_back_finds_a_recent_state_whose_distance_grows_with_its_age(tmp_path, monkeypatch):
    def digest():
        return hash(repr(all_bits(own)))  # wlab would search 200 whole states for copies of the weights, at each step

    def loop(own, run):
        while True:
            for x, y in own.loader:
                update(own, x, y)
                seen[run.step] = digest()

    monkeypatch.setattr(recent_states, "TIME_SHARE", 1e6)  # one at every step
    own, seen = objects(), {}
    with attached(tmp_path, own, loop) as run:
        run.step(200)
        steps = run.history().recent_steps
        assert len(steps) == recent_states.MAX_STATES and [c.kind for c in run.checkpoints()] == ["start"]
        for back in range(1, 200):
            assert 200 - max(step for step in (0, *steps) if step <= 200 - back) <= 3 * back
        wanted = next(step for step in range(150, 200) if step not in steps)
        nearest = max(step for step in steps if step < wanted)
        assert run.restore(step=wanted, dry_run=True).values["to_step"] == nearest and digest() == seen[200]
        reply = run.restore(back=200 - wanted)
        assert reply.step == nearest and digest() == seen[nearest] and "nearest_state" in map(code_of, reply.notes)
        assert max(run.metrics()["train-loss"]) == nearest == run.checkpoints()[-1].step
        run.undo()
        assert run.status().step == 200 and digest() == seen[200]
        for goal in ({"step": 201}, {"back": 201}, {"back": -1}):
            with refused("invalid_value", "200"):
                run.restore(**goal)


def test_recent_states_keep_to_their_share_of_the_time_and_to_the_disk_budget(tmp_path, monkeypatch):
    clock = itertools.count()  # each reading takes a second, so a step and a recent state take one each
    monkeypatch.setattr(time, "perf_counter", lambda: float(next(clock)))
    saves, save = [], recent_states.RecentStates._add
    monkeypatch.setattr(recent_states.RecentStates, "_add", lambda *args: (saves.append(None), save(*args)))
    with attached(tmp_path / "a", objects()) as run:
        run.step(100)
        assert 1 < len(saves) <= 1 + next(clock) / 100
        run.set(checkpoint_every=0)
        saves.clear()
        run.step(100)
        assert not saves
    with attached(tmp_path / "b", objects(), disk_budget=1) as run:
        run.step(50)
        assert not run.history().recent_steps
        assert ["disk budget" in event.message for event in run.events() if event.kind == "warning"] == [True]


def test_skipped_batches_never_reach_a_loop_over_a_loader_but_for_one_in_each_epoch(tmp_path, monkeypatch):
    if "lightning.pytorch" not in sys.modules:  # an import of it must change nothing
        monkeypatch.setitem(sys.modules, "lightning.pytorch", ModuleType("lightning.pytorch"))
    own = objects()
    own.loader = torch.utils.data.DataLoader(own.loader.dataset, 8)
    with attached(tmp_path, own) as run:
        run.step(1)
        run.set(steps_left=2)
        run.resume(skip_batches=7)
        wait_for(lambda: run.status().step == 3 and run.status().state == "paused")
        assert [batch[0] for batch in own.trained] == [0, 16, 24]
        assert [[row.id for row in run.samples(step=step)] for step in (1, 2, 3)] == own.trained
        run.set(steps_left=1)
        run.resume(skip_batches=9)
        wait_for(lambda: run.status().step == 4 and run.status().state == "paused")
        assert [batch[0] for batch in own.trained[3:]] == [0, 8] and run.samples(step=4)[0].id == 8
        for wrong in (0, 10**7):
            with refused("invalid_value"):
                run.resume(skip_batches=wrong)


def test_without_a_loader_skipped_batches_make_no_update(tmp_path):
    def loop(own, run):
        for step in itertools.count():
            rows = torch.arange(8 * step, 8 * step + 8) % 44
            own.optimizer.zero_grad()
            F.cross_entropy(own.model(own.data.tensors[0][rows]), own.data.tensors[1][rows]).backward()
            own.trained.append(ids_in(own.data.tensors[0][rows]))
            before = own.model[0].weight.clone()
            own.optimizer.step()
            moved.append(not torch.equal(before, own.model[0].weight))

    own, moved = loaderless(), []
    with attached(tmp_path, own, loop) as run:
        run.step(2)
        run.set(steps_left=2)
        run.resume(skip_batches=3)
        wait_for(lambda: run.status().step == 4 and run.status().state == "paused")
        assert moved == [True, True, False, False, False, True] and own.model[1].num_batches_tracked == 4


def test_a_registered_scheduler_goes_back_with_an_unchanged_loop(tmp_path):
    def loop(own, run):
        run.register(scheduler=own.scheduler, model=own.model)
        epochs(own, run)

    own = objects()
    with attached(tmp_path, own, loop) as run:
        run.step(3)
        lr, before = own.optimizer.param_groups[0]["lr"], bits(own.model)
        run.zero(0, [1])
        run.step(4)
        _, note = run.undo().notes
        assert (own.scheduler.last_epoch, own.optimizer.param_groups[0]["lr"], bits(own.model)) == (3, lr, before)
        assert "schedule" not in note
