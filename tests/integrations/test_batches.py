"""A loop over `run.batches` goes back exactly. It is judged against the same loop left alone."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import bits, refused, wait_for
from loops import data, ids_in
from rewinding import all_bits, attached, objects, update
from sampling import one_in
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import wlab
from wlab.text import code_of

X, Y = data(44).tensors


def plain(own, run, **goal):
    run.register(ema=own.ema)  # the scheduler is found without that
    for x, y in run.batches(**goal):
        update(own, x.flatten(1) + 0.001 * random.random(), y)


def accumulating(own, run, **goal):
    run.register(scheduler=own.scheduler, ema=own.ema)
    for i, (x, y) in enumerate(run.batches(**goal)):
        F.cross_entropy(own.model(x), y).backward()
        own.trained.append(ids_in(x))
        if i % 2:
            own.optimizer.step()
            own.optimizer.zero_grad()
            own.scheduler.step()
            own.ema.update_parameters(own.model)


class Stream(IterableDataset):
    """With `stateful` it knows its position. Otherwise the loader has to read up to it."""

    def __init__(self, stateful):
        self.place = 0
        if stateful:
            self.state_dict, self.load_state_dict = lambda: {"place": self.place}, vars(self).update

    def __iter__(self):
        self.place *= hasattr(self, "state_dict")
        while self.place < 44:
            self.place += 1
            yield X[self.place - 1], Y[self.place - 1]
        self.place = 0


KINDS = {
    "plain": (plain, None),
    "workers": (plain, lambda: DataLoader(data(44), 8, shuffle=True, num_workers=1)),
    "needs a first call": (plain, lambda: DataLoader(TensorDataset(X.view(-1, 2, 4), Y), 8, shuffle=True)),
    "accumulating": (accumulating, None),
    "stateful, with a length": (plain, lambda: StatefulDataLoader(data(44), 8, shuffle=True)),
    "stream": (plain, lambda: StatefulDataLoader(Stream(True), 8)),
    "stream with a worker": (plain, lambda: StatefulDataLoader(Stream(True), 8, num_workers=1)),
    "stream without state": (plain, lambda: StatefulDataLoader(Stream(False), 8)),
}


def build(kind):
    random.seed(0)
    own, (loop, make_loader) = objects(), KINDS[kind]
    own.loader = make_loader() if make_loader else own.loader
    return own, loop


def unbroken(folder, kind, steps, **options):
    own, loop = build(kind)
    with wlab.attach(own.model, own.optimizer, own.loader, port=0, run_dir=folder, **options) as run:
        loop(own, run, steps=steps)
        assert run.step == steps and len(own.trained) == steps * (2 if kind == "accumulating" else 1)
    return all_bits(own)


@pytest.mark.parametrize("kind", [*KINDS][:4] + one_in(2, [*KINDS][4:]))
def test_undo_try_restore_and_resuming_leave_no_trace(kind, tmp_path):
    expected = unbroken(tmp_path / "alone", kind, 30)
    own, loop = build(kind)
    with attached(tmp_path / "run", own, loop) as run:
        assert run.status().exact
        run.prune(0, [1])
        run.step(2)
        run.undo()
        run.step(5)
        run.freeze(0, [2])
        run.step(4)
        run.reinit(1, [0])
        run.step(3)
        assert "not_exact" not in map(code_of, run.restore(step=7).notes) and run.status().step == 7
        run.undo()
        run.undo()
        run.undo()
        trial = run.try_edit(lambda run: run.set(lr_scale=1), 8)
        assert trial.baseline.metrics == trial.edited.metrics and trial.script_steps == 0
        run.step(12)
        run.restore(back=3)
        run.step(1)
    own, loop = build(kind)
    with wlab.attach(own.model, own.optimizer, own.loader, port=0, run_dir=tmp_path / "run", resume=True) as run:
        loop(own, run, steps=30)
    assert all_bits(own) == expected and own.scheduler.last_epoch == 30


def test_epochs_the_batch_size_denials_and_skipping(tmp_path):
    def loop(own, run):
        for x, y in run.batches(epochs=3):
            own.rates.append((run.step, run.epoch))
            update(own, x, y)
        own.rates.append((run.step, run.epoch))

    own = objects()
    with attached(tmp_path, own, loop) as run:
        run.deny([3])
        run.step(2)
        run.set(batch_size=20)
        run.step(2)
        skipped = run.resume(skip_batches=1).samples
        wait_for(lambda: len(own.rates) == 10)
    assert own.rates == list(enumerate([0, 0, 0, 0, 1, 1, 2, 2, 2, 3]))
    assert list(map(len, own.trained)) == [8, 8, 20, 7, 20, 3, 20, 20, 3]
    for epoch in (own.trained[:4], [skipped, *own.trained[4:6]], own.trained[6:]):
        assert sorted(i for batch in epoch for i in batch) == [i for i in range(44) if i != 3]


@pytest.mark.parametrize("kind", ["plain", "needs a first call", "stream"])
def test_the_work_after_an_epoch_goes_back_with_the_run(kind, tmp_path):
    def loop(own, run, epochs=5):
        def after_epoch():
            own.rates.append((run.step, run.epoch))
            own.optimizer.param_groups[0]["lr"] *= 0.5 + 0.1 * torch.rand(1).item()

        plain(own, run, epochs=epochs, after_epoch=after_epoch)

    def finish(folder, epochs=5, **options):
        own, _ = build(kind)
        with wlab.attach(own.model, own.optimizer, own.loader, port=0, run_dir=tmp_path / folder, **options) as run:
            loop(own, run, epochs)
        return own

    alone = finish("alone")
    assert alone.rates == [(6, 0), (12, 1), (18, 2), (24, 3), (30, 4)]
    alone = all_bits(alone)  # wlab would take its EMA for a copy of the next model
    with attached(tmp_path / "run", build(kind)[0], loop) as run:
        run.step(6)
        run.prune(0, [1])
        run.step(8)
        notes = [*run.undo().notes]
        run.step(9)
        notes += run.restore(step=8).notes
        trial = run.try_edit(lambda run: run.set(lr_scale=1), 12)
        assert trial.baseline.metrics == trial.edited.metrics
        assert "not_exact" not in map(code_of, [*notes, *trial.notes])
        run.step(4)
    finish("run", epochs=3, resume=True)
    assert all_bits(finish("run", resume=True)) == alone


def test_an_evaluation_keeps_its_name_when_the_run_comes_to_its_step_again(tmp_path):
    def loop(own, run):
        def validate():
            own.model.eval()
            with torch.no_grad():
                own.rates += [torch.nn.functional.cross_entropy(own.model(x), y).item() for x, y in held_out]
            own.model.train()

        plain(own, run, after_epoch=validate)

    own, held_out = objects(), DataLoader([(torch.full((8,), i / 7), i % 3) for i in range(8)], 8)
    with attached(tmp_path, own, loop) as run:
        run.step(2)
        run.try_edit(lambda run: run.set(lr_scale=5), 5)
        run.set(lr_scale=2)
        run.step(5)
        assert run.metrics()["eval-loss"] == {6: pytest.approx(own.rates[-1])}
        run.undo()
        run.step(5)
        evaluations = {name: curve for name, curve in run.metrics().items() if name.startswith("eval")}
        assert evaluations.keys() == {"eval-loss", "eval-acc"}
        assert evaluations["eval-loss"] == {6: pytest.approx(own.rates[-1])}


def test_the_work_after_an_epoch_is_done_for_skipped_epochs_and_for_a_plain_stream(tmp_path):
    def loop(own, run):
        plain(own, run, epochs=4, after_epoch=lambda: own.rates.append(run.epoch))

    own = objects()
    with attached(tmp_path / "a", own, loop) as run:
        run.step(1)
        run.resume(skip_batches=13)
        wait_for(lambda: len(own.rates) == 4)
    assert own.rates == [0, 1, 2, 3] and len(own.trained) == 11
    own = objects()
    with wlab.attach(own.model, own.optimizer, DataLoader(Stream(False), 8), port=0, run_dir=tmp_path / "b") as run:
        loop(own, run)
    assert own.rates == [0, 1, 2, 3] and len(own.trained) == 24


def loop_for_each_epoch(own, run):
    while run.epoch < 5:
        plain(own, run, epochs=run.epoch + 1)
        own.optimizer.param_groups[0]["lr"] *= 0.5


def loop_for_each_counted_epoch(own, run):
    for epoch in range(5):
        plain(own, run, epochs=epoch + 1)
        own.optimizer.param_groups[0]["lr"] *= 0.5


def warnings_of(run):
    return [event.message for event in run.events() if event.kind == "warning"]


@pytest.mark.parametrize("loop", [loop_for_each_epoch, loop_for_each_counted_epoch])
def test_with_several_loops_going_back_is_exact_within_the_present_one(loop, tmp_path):
    alone, _ = build("plain")
    with wlab.attach(alone.model, alone.optimizer, alone.loader, port=0, run_dir=tmp_path / "alone") as run:
        loop(alone, run)
    own, _ = build("plain")
    with attached(tmp_path / "run", own, loop) as run:
        run.step(17)
        notes = [*run.restore(step=14).notes, *run.try_edit(lambda run: run.set(lr_scale=2), 4).notes]
        run.freeze(0, [1])
        run.step(3)
        assert "not_exact" not in map(code_of, [*notes, *run.undo().notes]) and not warnings_of(run)
        assert "not_exact" in map(code_of, run.try_edit(lambda run: run.set(lr_scale=2), 5).notes)
        run.resume()
        wait_for(lambda: own.scheduler.last_epoch == 30)
    assert all_bits(own) == all_bits(alone)


def test_going_back_or_resuming_into_another_loop_says_that_it_is_not_exact(tmp_path):
    with attached(tmp_path, objects(), loop_for_each_epoch) as run:
        run.step(6)
        run.freeze(0, [1])
        run.step(3)
        for reply in (run.undo(dry_run=True), run.restore(step=4, dry_run=True), run.restore(step=4)):
            assert "not_exact" in map(code_of, reply.notes)
        assert len(warnings_of(run)) == 1
        run.step(10)
    with attached(tmp_path, objects(), loop_for_each_epoch, resume=True) as run:
        run.step(1)
        assert ["between its loops" in warning for warning in warnings_of(run)] == [True, True]


def test_registered_generators_go_back(tmp_path):
    def loop(own, run):
        of_torch, of_python = torch.Generator(), random.Random(0)
        of_numpy, legacy = np.random.default_rng(0), np.random.RandomState(0)
        run.register(of_torch=of_torch, of_python=of_python, of_numpy=of_numpy, legacy=legacy)
        for x, y in run.batches(steps=1e4):
            draws = torch.rand(1, generator=of_torch).item(), of_python.random(), of_numpy.random(), legacy.randn()
            own.rates.append(draws)
            update(own, x, y)

    own, resumed = objects(), objects()
    with attached(tmp_path, own, loop) as run:
        run.step(5)
        run.restore(step=3)
        assert own.rates[5:] == own.rates[:3] and not warnings_of(run)
    with attached(tmp_path, resumed, loop, resume=True) as run:
        run.step(2)
    assert resumed.rates == own.rates[3:5]


def test_a_trial_says_that_it_cannot_keep_an_edit_that_changes_nothing(tmp_path):
    with attached(tmp_path, objects(), plain) as run:
        trial = run.try_edit(lambda run: run.set(lr_scale=1), 2, keep=True)
        assert not trial.kept and any("--keep" in note for note in trial.notes) and run.status().step == 0


def test_retraining_goes_through_a_fault_as_the_run_did(tmp_path):
    own = objects()
    own.scaler = torch.amp.GradScaler("cpu", enabled=False)
    own.loader = DataLoader(TensorDataset(X.index_fill(0, torch.tensor(20), torch.nan), Y), 8)
    with attached(tmp_path, own, lambda own, run: [update(own, *batch) for batch in run.batches()]) as run:
        with refused("fault"):
            run.step(5)
        run.deny([20])
        run.step(4)
        then = bits(own.model, own.optimizer), own.scheduler.last_epoch
        run.step(4)
        reply = run.restore(step=6)
        assert (bits(own.model, own.optimizer), own.scheduler.last_epoch) == then and then[1] == 7
        assert run.status().fault is None and reply.values["steps_retrained"] >= 4


def test_state_that_was_not_registered_is_noticed(tmp_path):
    def loop(own, run):
        for i, (x, y) in enumerate(run.batches()):
            update(own, x ** (1 + i), y)

    with attached(tmp_path, objects(), loop) as run:
        run.step(6)
        assert "not_exact" in map(code_of, run.restore(step=3).notes)


@pytest.mark.parametrize("ending", ["break", "error before the update", "error after the update"])
def test_a_loop_that_ends_in_a_step_resumes_to_the_same_bits(ending, tmp_path):
    def loop(own, run, end):
        run.register(ema=own.ema)
        for x, y in run.batches(steps=12):
            if run.step == end and ending == "error before the update":
                own.model(x)
                raise KeyError
            update(own, x, y)
            if run.step == end and ending == "break":
                break
            if run.step == end and ending == "error after the update":
                torch.rand(1)
                raise KeyError
        torch.rand(1)

    def start(folder, end, resume=False):
        own = objects()
        with wlab.attach(own.model, own.optimizer, own.loader, port=0, run_dir=tmp_path / folder, resume=resume) as run:
            loop(own, run, end)
        return own

    with pytest.raises(KeyError) if "error" in ending else torch.enable_grad():
        start("run", 7)
    expected, resumed = all_bits(start("alone", None)), start("run", None, resume=True)
    assert all_bits(resumed) == expected
    assert len(resumed.trained) == (12 if ending == "error after the update" else 5)


def test_the_loop_comes_to_its_end_after_wlab_has_detached(tmp_path):
    own = objects()
    run = wlab.attach(own.model, own.optimizer, own.loader, port=0, run_dir=tmp_path)
    for x, y in run.batches(steps=10):
        update(own, x, y)
        if run.step == 4:
            run.detach()
    assert len(own.trained) == 10 and sorted(i for batch in own.trained[:6] for i in batch) == list(range(44))


def test_a_plain_stream_gives_its_batches_and_says_that_it_is_not_rewound(tmp_path):
    own = objects()
    own.loader = DataLoader(Stream(False), 8)
    with attached(tmp_path, own, lambda own, run: plain(own, run, epochs=5)) as run:
        run.step(7)
        assert "not_rewound" in map(code_of, run.status().notes) and own.trained[6] == own.trained[0]
        assert run.try_edit(lambda run: run.set(lr_scale=1), 4).same_inputs


def test_wrong_arguments_are_refused(tmp_path):
    own = objects()
    with wlab.attach(own.model, own.optimizer, port=0, run_dir=tmp_path) as run:
        for goal in ({"steps": -1}, {"epochs": 1.5}, {"steps": True}):
            with refused("invalid_value", kind=wlab.UsageError):
                run.batches(**goal)
        with refused("missing_argument", "loader", kind=wlab.UsageError):
            run.batches(steps=1)
        with refused("invalid_value", "best", kind=wlab.UsageError):
            run.register(best=0.5)
    with wlab.attach(own.model, own.optimizer, own.loader, port=0, run_dir=tmp_path) as run:
        for goal in ({"after_epoch": 3}, {"steps": float("inf")}, {"steps": -1.0}):
            with refused("invalid_value", kind=wlab.UsageError):
                run.batches(**goal)


def test_watching_leaves_the_state_of_a_scripts_own_stateful_loader_whole(tmp_path):
    def rest_after_a_restart(own):
        own.loader = StatefulDataLoader(data(44), 8, shuffle=True)
        for _, (x, y) in zip(range(2), batches := iter(own.loader)):
            update(own, x, y)
        state, rest = own.loader.state_dict(), [ids_in(x) for x, _ in batches]
        again = StatefulDataLoader(data(44), 8, shuffle=True)
        again.load_state_dict(state)
        assert [ids_in(x) for x, _ in again] == rest

    own = objects()
    with wlab.attach(own.model, own.optimizer, port=0, run_dir=tmp_path):
        rest_after_a_restart(own)
