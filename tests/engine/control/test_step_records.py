"""A step's records are completed later, and must be whole and true all the same."""

import threading
import time

import pytest
import torch
import torch.nn.functional as F
from harness import MLP, wait_for
from loops import parts

import wlab
from wlab.engine.control import stall_watcher
from wlab.engine.training import step_timer
from wlab.engine.training.step_metrics import StepMetrics

REUSED_BUFFER = """
labels = torch.zeros(16, dtype=torch.long)
def collate(samples):
    inputs, targets = torch.utils.data.default_collate(samples)
    return inputs, labels[: len(targets)].copy_(targets)
train_data = torch.utils.data.DataLoader(train_data, 16, collate_fn=collate)
"""


@pytest.fixture
def quick_ticks(monkeypatch):
    monkeypatch.setattr(stall_watcher, "_TICK_SECONDS", 0.02)


def steps_of(model, optimizer, loader):
    """Yields the accuracy of each step, after its update."""
    while True:
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(scores := model(x), y).backward()
            optimizer.step()
            yield 100 * (scores.argmax(1) == y).float().mean().item()


def test_a_script_that_hangs_shows_and_saves_its_last_steps(tmp_path, quick_ticks, monkeypatch):
    with wlab.attach(*(objects := parts()), port=0, run_dir=tmp_path / "run") as run:
        truth = dict(zip(range(1, 131), steps_of(*objects)))

        def saved():
            with wlab.open_run(tmp_path / "run") as folder:
                return all(130 in folder.metrics().get(name, {}) for name in ("train-acc", "grad-norm"))

        wait_for(saved, 10)
        with wlab.connect(run.address) as client:
            status, curves = client.status(), client.metrics()
            monkeypatch.setattr(step_timer, "_STALL_SECONDS", 0)
            wait_for(lambda: client.status().samples_per_second == 0, 10)
        assert (status.step, status.metrics["train-acc"]) == (130, truth[130])
        assert curves["train-acc"] == truth and curves["grad-norm"].keys() == truth.keys()
    assert "wlab-stalls" not in [thread.name for thread in threading.enumerate()]


def test_an_error_during_a_stall_is_raised_on_the_training_thread(tmp_path, quick_ticks, monkeypatch):
    failed, flush = threading.Event(), StepMetrics.flush

    def fail_on_the_watcher(self):
        if threading.current_thread().name == "wlab-stalls":
            failed.set()
            raise ZeroDivisionError
        flush(self)

    monkeypatch.setattr(StepMetrics, "flush", fail_on_the_watcher)
    with pytest.raises(ZeroDivisionError), wlab.attach(*(objects := parts()), port=0, run_dir=tmp_path / "run"):
        deadline = time.monotonic() + 10
        for _ in steps_of(*objects):
            assert failed.wait(10) and time.monotonic() < deadline


def test_a_collate_fn_may_reuse_its_buffer(serve):
    run = serve(MLP, REUSED_BUFFER, "optimizer = torch.optim.SGD(model.parameters(), 0)")
    run.step(10)
    inputs, labels = run.module.X[:80], run.module.Y[:80]
    with torch.no_grad():
        losses = F.cross_entropy(run.model(inputs), labels, reduction="none")
    assert [row.label for row in run.samples()] == labels.tolist()
    assert [row.loss for row in run.samples()] == pytest.approx(losses.tolist(), abs=1e-5)
