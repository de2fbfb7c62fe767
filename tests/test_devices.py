"""The main paths on a stand-in accelerator. It cannot be removed again, so each test has a process of its own."""

import functools
import multiprocessing
import traceback
from concurrent.futures import ThreadPoolExecutor

import forks  # noqa: F401  # it has the fork server import torch
import pytest
import stand_in_device
import torch
import torch.nn.functional as F
from harness import CNN, MLP, Served, outputs_without_wlab, write_model
from loops import Background, data, parts
from torch import nn
from torch.utils.data import DataLoader

import wlab
from wlab.server.history_service import FolderChannel

DEVICE = stand_in_device.NAME
_TESTS = {}


def _run(name, like_mps, arguments, pipe):
    try:
        stand_in_device.install(like_mps)
        _TESTS[name](**arguments)
    except BaseException:
        pipe.send(traceback.format_exc())
    else:
        pipe.send(None)


def on_device(test, like_mps=False):
    _TESTS[test.__name__] = test

    @functools.wraps(test)
    def in_its_own_process(**arguments):
        context = multiprocessing.get_context("forkserver")
        ours, theirs = context.Pipe()
        process = context.Process(target=_run, args=(test.__name__, like_mps, arguments, theirs))
        process.start()
        theirs.close()
        try:
            assert (failure := ours.recv()) is None, failure
        finally:
            process.kill()

    return in_its_own_process


on_mps = functools.partial(on_device, like_mps=True)


def served(folder, *model_parts, device=DEVICE):
    return Served(write_model(folder, *model_parts), device=device)


def syncs_per_step(run, steps=400):
    stand_in_device.syncs.clear()
    run.step(steps)
    # Moving the batch is part of a bare loop too.
    syncs = {key: n for key, n in stand_in_device.syncs.items() if not (key[0] == "to device" and "task.py" in key[1])}
    return sum(syncs.values()) / steps, syncs


@on_device
def test_a_served_run_shows_what_it_shows_on_the_cpu(tmp_path):
    results = []
    for device in ("cpu", DEVICE):
        run = served(tmp_path / device, MLP, "loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))", device=device)
        for edit in (
            lambda run: run.freeze(0, [1]),
            lambda run: run.prune(1, [0]),
            lambda run: run.zero(0, [2]),
            lambda run: run.sort(0, "weight_norm"),
            lambda run: run.deny([3]),
            lambda run: run.undo(),
            lambda run: run.evaluate(),
        ):
            run.step(9)
            edit(run)
        run.restore(run.checkpoint().checkpoint)
        rows = [(s.label, s.prediction, s.loss) for s in run.samples()]
        neurons = [(n.trigger_rate, n.weight_difference) for n in run.neurons(0)]
        results.append([*sum(rows, ()), *sum(neurons, ()), *run.metrics()["train-acc"].values()])
        run.close()
    assert results[1] == pytest.approx(results[0], rel=1e-3, abs=1e-5)


@on_mps
def test_without_float64_and_with_linear_whole(tmp_path):
    run = served(tmp_path, CNN)
    run.step(25)
    run.prune(1, [0])
    run.grow(1, 2)
    run.doctor()
    run.watch("max > 0")
    run.step(1)
    assert len(run.hits()) == 1
    run.pause()
    run.export(tmp_path / "model.pt2")
    model, x = run.run.state.task.model, run.run.state.train.source.dataset[0][0][None].repeat(2, 1, 1, 1)
    (output,) = outputs_without_wlab(tmp_path / "model.pt2", x)  # in a process that has no such device
    assert output.allclose(model.eval()(x.to(DEVICE)).cpu(), atol=1e-5)


DRAWING = """
class Drawing(torch.utils.data.Dataset):
    def __len__(self): return len(X)
    def __getitem__(self, i): return X[i] + torch.randn(X.shape[1], device="standin").cpu(), Y[i]
train_data = Drawing()
"""


@on_device
def test_loading_a_sample_leaves_the_devices_rng_alone(tmp_path):
    run = served(tmp_path, MLP, DRAWING)
    run.step(2)
    before, module = torch.standin.get_rng_state(), type(torch.standin)
    run.sample(3), run.samples(), run.doctor()
    assert torch.standin.get_rng_state().equal(before)
    module.set_rng_state = None  # cuDNN would reseed its dropout
    run.prune(0, [1], dry_run=True)


@on_device
def test_a_step_waits_for_the_device_once(tmp_path):
    run = served(tmp_path, MLP, "eval_every = 0")
    run.step(300)
    run.freeze(0, [1])
    run.lr(1, [0], factor=0.5)
    run.grow(0, 2)
    average, lines = syncs_per_step(run)
    assert 1 <= average <= 1.1, lines


def own_loop(folder, model, optimizer, loader, device_of_inputs=DEVICE):
    runs = []

    def work():
        with wlab.attach(model, optimizer, loader, port=0, run_dir=folder, paused=True) as run:
            runs.append(run)
            while True:
                for x, y in loader:
                    optimizer.zero_grad()
                    scores = model(x.to(device_of_inputs, non_blocking=True))
                    F.cross_entropy(scores, y.to(scores.device, non_blocking=True)).backward()
                    optimizer.step()
                    with torch.no_grad():
                        scores.fill_(float("nan"))  # as the next replay of a CUDA graph overwrites its outputs

    return Background(work, lambda: runs and runs[0])


@on_device
def test_steering_an_own_loop(tmp_path):
    model, optimizer, loader = parts()
    with own_loop(tmp_path, model.to(DEVICE), optimizer, loader) as run:
        run.step(1)
        run.prune(0, [1])
        run.step(300)
        assert all(row.loss < 5 for row in run.samples())
        average, lines = syncs_per_step(run)
        assert 1 <= average <= 1.25, lines


@on_device
def test_the_model_may_leave_the_device_before_the_last_checkpoint(tmp_path):
    """As Lightning's does."""
    model, optimizer, loader = parts()
    model.to(DEVICE)
    with wlab.attach(model, optimizer, loader, port=0, run_dir=tmp_path) as run, ThreadPoolExecutor() as pool:
        edit = None
        while not (edit and edit.done()):
            for x, y in loader:
                F.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE)).backward()
                optimizer.step()
                optimizer.zero_grad()
                edit = edit or pool.submit(wlab.connect(run.address).reinit, 0, [1])
        model.cpu()
    assert wlab.Client(FolderChannel(tmp_path)).checkpoints()[-1].step > edit.result().step


class OnTwoDevices(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (
            nn.Linear(8, 10),
            nn.Sequential(nn.Linear(10, 6), nn.ReLU(), nn.Linear(6, 3)).to(DEVICE),
        )

    def forward(self, x):
        return self.second(self.first(x).relu().to(DEVICE))


@on_device
def test_a_model_on_two_devices(tmp_path):
    model = OnTwoDevices()
    with own_loop(tmp_path, model, torch.optim.Adam(model.parameters()), DataLoader(data(), 8), "cpu") as run:
        run.step(55)
        assert all(0 <= neuron.trigger_rate <= 1 for layer in range(3) for neuron in run.neurons(layer))
        run.prune(0, [1])
        run.grow(1, 2)
        saved, before = run.checkpoint().checkpoint, {k: v.cpu().clone() for k, v in model.state_dict().items()}
        run.step(50)
        run.restore(saved)
        assert all(tensor.cpu().equal(before[name]) for name, tensor in model.state_dict().items())
        assert run.step(60).step == 115 and model.first.weight.is_cpu and not model.second[0].weight.is_cpu
