"""Several features in one run, as in a day's work."""

import shutil
import sqlite3
from contextlib import closing, contextmanager

import pytest
import torch
import torch.nn.functional as F
from harness import CNN, MLP, command, refused
from loops import Background, parts
from torch import nn

import wlab

LENGTH, BATCH, VOCABULARY, WIDTH = 6, 10, 7, 8


@contextmanager
def own_loop(folder, model, step):
    """A loop without a DataLoader. `step` returns a loss."""
    runs, optimizer = [], torch.optim.Adam(model.parameters(), 0.01)

    def work():
        with wlab.attach(model, optimizer, port=0, run_dir=folder, paused=True) as run:
            runs.append(run)
            while True:
                optimizer.zero_grad()
                step().backward()
                optimizer.step()

    with Background(work, lambda: runs and runs[0]) as client:
        yield client


class Recurrent(nn.Module):
    def __init__(self, read, batch_first=False):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(VOCABULARY, WIDTH), nn.GRU(WIDTH, WIDTH, batch_first=batch_first)
        self.out, self.read = nn.Linear(WIDTH, VOCABULARY), read

    def forward(self, tokens):
        return self.read(self, self.embed(tokens))


def every_step(model, x):
    return model.out(model.rnn(x)[0]).flatten(0, 1)


def last_step(model, x):
    return model.out(model.rnn(x)[0][-1])


def transposed_inside(model, x):
    return every_step(model, x.transpose(0, 1))


def without_batch_first_by_mistake(model, x):
    return model.out(model.rnn(x)[0][:, -1])


def with_hidden_state(model, x):
    values, hidden = model.rnn(x)
    return model.out(values).flatten(0, 1), hidden


def loss_of(model, shape):
    def step():
        scores = model(torch.randint(VOCABULARY, shape))
        scores = scores[0] if isinstance(scores, tuple) else scores
        return F.cross_entropy(scores, torch.randint(VOCABULARY, scores.shape[:1]))

    return step


@pytest.mark.parametrize(
    ("read", "batch_first", "shape"),
    [
        (every_step, False, (LENGTH, BATCH)),
        (last_step, False, (LENGTH, BATCH)),
        (every_step, True, (BATCH, LENGTH)),
        (transposed_inside, False, (BATCH, LENGTH)),
        (without_batch_first_by_mistake, False, (BATCH, LENGTH)),
    ],
)
def test_the_batch_size_of_sequences_without_a_loader(tmp_path, read, batch_first, shape):
    model = Recurrent(read, batch_first)
    with own_loop(tmp_path, model, loss_of(model, shape)) as run:
        run.step(2)
        assert run.status().batch_size == BATCH
        positions = LENGTH if read in (every_step, transposed_inside) else 1
        assert run.layers()[-1].flops == 2 * positions * WIDTH * VOCABULARY


def test_a_shrink_names_the_hidden_layer_that_the_model_returns(tmp_path):
    model = Recurrent(with_hidden_state)
    with own_loop(tmp_path, model, loss_of(model, (LENGTH, BATCH))) as run:
        run.step(2)
        with pytest.raises(wlab.Refused, match="Neurons of layer 1 must stay: they are outputs"):
            run.shrink(flops=0.1)


def test_status_claims_no_size_for_data_that_the_script_evaluates(tmp_path):
    model, optimizer, loader = parts()
    runs = []

    def work():
        with wlab.attach(model, optimizer, loader, port=0, run_dir=tmp_path, paused=True) as run:
            runs.append(run)
            while True:
                for x, y in loader:
                    optimizer.zero_grad()
                    F.cross_entropy(model(x), y).backward()
                    optimizer.step()
                run.log({"eval-loss": 1.0})

    with Background(work, lambda: runs and runs[0]) as run:
        run.step(len(loader) + 1)
        assert "96 train\n" in command("status", "--server", run.address).stdout


def test_steps_that_a_rule_ends_say_that_it_gave_up(serve):
    run = serve(MLP)
    run.add_rule("loss > 0 => skip")
    assert "gives up" in run.step(5).message


def test_an_ended_run_is_compared_by_its_name(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = serve(MLP, folder="finished", run_dir=tmp_path / "wlab-runs" / "finished")
    run.step(3)
    run.close()
    assert [(each.step, each.state) for each in wlab.compare("finished")] == [(3, "ended")]
    with refused("no_such_run"):
        wlab.compare("unknown")


def test_a_run_killed_just_after_a_periodic_checkpoint_has_not_ended(serve, tmp_path):
    run = serve(MLP, checkpoint_every=4)
    run.step(4)
    run.close()
    killed = shutil.copytree(run.run_dir, tmp_path / "killed")
    with closing(sqlite3.connect(killed / "run.db")) as database, database:
        database.execute("DELETE FROM events WHERE kind = 'run' AND step > 0")
    with wlab.open_run(run.run_dir) as ended, wlab.open_run(killed) as other:
        assert ended.checkpoints()[-1].kind == "periodic"
        assert (ended.status().state, other.status().state) == ("ended", "killed")


def test_a_crash_during_a_shrink_among_other_edits_changes_no_bit(serve):
    def begin(folder):
        run = serve(CNN, "X[5] = torch.nan", folder=folder, checkpoint_every=7)
        run.add_rule("nan => skip")
        run.watch("absmax > 1e6")
        run.step(12)
        run.relabel(3, (run.sample(3).record.label + 1) % 3)
        run.add_rule("step > 16 => pause")
        run.freeze(0, [1])
        return run

    def shrink_until_paused(run):
        with pytest.raises(wlab.Refused, match="After 5 of 24 steps"):
            run.shrink(params=0.6, steps=24)

    run = begin("plain")
    shrink_until_paused(run)
    run.step(40 - run.status().step)
    expected = run.bits()

    run = begin("eventful")
    run.prune(2, [0, 1])
    run.step(2)
    run.undo()
    shrink_until_paused(run)
    run.close(save=False)
    run = serve(folder="eventful", checkpoint_every=7)
    run.remove_rules([2])
    run.step(40 - run.until("paused").step)
    assert run.bits() == expected
    run.close()
    assert command("replay", run.run_dir).returncode == 0


def test_the_status_pairs_each_step_with_its_own_loss_while_records_wait(tmp_path):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), {}
    with wlab.attach(model, optimizer, port=0, run_dir=tmp_path / "run") as run:
        for step in range(1, 161):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(torch.randn(BATCH, 4)), torch.randint(3, (BATCH,)))
            loss.backward()
            optimizer.step()
            losses[step] = loss.item()
            if step > 120 and step % 8 == 0:
                with wlab.connect(run.address) as client:
                    status = client.status()
                assert status.step >= step - 1
                assert status.metrics["train-loss"] == pytest.approx(losses[status.step])


def test_a_comparison_gives_the_outcome_of_a_shrink(serve):
    run = serve(MLP)
    run.shrink(params=0.5, steps=2)
    run.undo()
    reply = run.shrink(params=0.7, steps=3)
    assert wlab.compare(run.run_dir)[0].edits == [(0, reply.message)]
