"""What wlab adds to a run's memory, and what happens when it runs out. The device is the stand-in."""

import gc
import multiprocessing
import random
import tempfile
import traceback
import weakref
from functools import partial

import pytest
import stand_in_device
import torch
from device_memory import DeviceMemory
from harness import CNN, MLP, refused
from loops import data
from test_devices import DEVICE, own_loop, served
from torch import nn
from torch.utils.data import DataLoader

import wlab
from wlab.engine.history import checkpoint_manager
from wlab.engine.inspection import tensor_capture
from wlab.engine.training import neuron_stats
from wlab.storage import codec
from wlab.surgery import weight_guard
from wlab.surgery.isolation import preserve_state
from wlab.surgery.rollback import backups
from wlab.surgery.rollback.transaction import Transaction

WIDTH = 256
LARGEST = 4 * WIDTH * WIDTH
SMALL = LARGEST // 2  # for the activations of a few samples, masks and indices
DEEP = f"""
hidden = [module for _ in range(4) for module in (nn.ReLU(), nn.Linear({WIDTH}, {WIDTH}))]
model = nn.Sequential(nn.Flatten(), nn.Linear(36, {WIDTH}), *hidden, nn.ReLU(), nn.Linear({WIDTH}, 3))
optimizer = torch.optim.Adam(model.parameters())
"""
EDITS = {
    "freeze": lambda run: run.freeze(1, [1]),
    "sort": lambda run: run.sort(1, "weight_norm"),
    "prune": lambda run: run.prune(1, [0]),
    "grow": lambda run: run.grow(1, 2),
    "reinit": lambda run: run.reinit(1, [2]),
}


def as_if_large(set_attribute=setattr):
    """Take the paths of a large model, and none of the fixed allowances."""
    set_attribute(weight_guard, "COPIED_BYTES", 0)
    set_attribute(backups, "IN_MEMORY_BYTES", 0)
    set_attribute(checkpoint_manager, "LARGE_MODEL", 0)
    set_attribute(codec, "_WORTH_BORROWING", 1)
    set_attribute(tensor_capture, "STEP_BUDGET", 0)
    set_attribute(neuron_stats, "DIFFERENCE_VALUES", 0)


def _run(name, folder, pipe):
    try:
        stand_in_device.install()
        as_if_large()
        gc.disable()  # memory that only a collection would free counts as kept
        globals()[name].body(folder, DeviceMemory())
    except BaseException:
        pipe.send(traceback.format_exc())
    else:
        pipe.send(None)


def on_device(test):
    """The test gets a process of its own, and the device's memory."""

    def in_its_own_process(tmp_path):
        context = multiprocessing.get_context("forkserver")
        ours, theirs = context.Pipe()
        process = context.Process(target=_run, args=(test.__name__, tmp_path, theirs))
        process.start()
        theirs.close()
        try:
            assert (failure := ours.recv()) is None, failure
        finally:
            process.kill()

    in_its_own_process.body = test
    return in_its_own_process


def state_bits(state):
    tree, tensors = codec.encode(state.state_dict())
    return repr(tree), {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}


def gradient_bits(state):
    return [None if p.grad is None else p.grad.cpu().numpy().tobytes() for p in state.task.model.parameters()]


def check_edits(run, memory, go_back):
    for name, edit in EDITS.items():
        run.step(1)
        saved = run.checkpoint().checkpoint
        run.step(1)
        assert memory.added_by(partial(edit, run)) <= 2 * LARGEST + SMALL, name
        assert memory.added_by(partial(go_back, saved)) <= 2 * LARGEST + SMALL, name


@on_device
def test_edits_and_going_back_add_at_most_twice_the_largest_tensor(tmp_path, memory):
    run = served(tmp_path, DEEP)
    check_edits(run, memory, lambda saved: run.undo())
    run.step(1)
    for work in (run.checkpoint, run.evaluate, run.doctor, lambda: run.export(tmp_path / "model.safetensors")):
        assert memory.added_by(work) <= LARGEST + SMALL
    assert memory.added_by(lambda: run.try_edit(EDITS["prune"], 0)) <= 2 * LARGEST + SMALL
    assert memory.added_by(lambda: run.restore(run.checkpoints()[0].id)) <= 2 * LARGEST + SMALL


@on_device
def test_a_frozen_layer_costs_one_copy_of_its_weights(tmp_path, memory):
    run = served(tmp_path, DEEP)
    run.step(3)
    peak = memory.peak
    run.freeze(1)
    run.step(3)
    assert memory.peak <= peak + LARGEST + SMALL


@pytest.mark.parametrize("optimizer", ["AdamW(model.parameters())", "SGD(model.parameters(), 0.1, 0.9, 0, 0.01)"])
def test_skipping_a_frozen_tensor_gives_the_bits_of_putting_it_back(serve, optimizer):
    results = []
    for hides in (False, True):
        run = serve(CNN, f"optimizer = torch.optim.{optimizer}", folder=f"hides-{hides}")
        run.state.network.hides_gradients = hides
        for edit in (lambda run: run.freeze(0), lambda run: run.freeze(2), lambda run: run.unfreeze(2)):
            edit(run)
            run.step(3)
        results.append((run.bits(), run.read(gradient_bits)))
        run.close()
    assert results[0] == results[1]


def deep_parts():
    hidden = [module for _ in range(4) for module in (nn.ReLU(), nn.Linear(WIDTH, WIDTH))]
    model = nn.Sequential(nn.Linear(8, WIDTH), *hidden, nn.ReLU(), nn.Linear(WIDTH, 3)).to(DEVICE)
    return model, torch.optim.Adam(model.parameters()), DataLoader(data(), 8)


@on_device
def test_an_own_loop_keeps_to_the_memory_of_the_bare_one(tmp_path, memory):
    model, optimizer, loader = deep_parts()
    for _, (x, y) in zip(range(3), loader):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE)).backward()
        optimizer.step()
    bare = memory.peak
    with own_loop(tmp_path, model, optimizer, loader) as run:
        run.step(5)
        assert memory.peak <= 1.05 * bare
        check_edits(run, memory, run.restore)


def with_failure(memory, point, work):
    """Make one allocation fail. Returns the code of any refusal, and whether the work got as far as that allocation."""
    memory.failing = failing = memory.allocations + point
    try:
        work()
    except wlab.Refused as error:
        return error.code, memory.allocations >= failing
    finally:
        memory.failing = None
    return None, memory.allocations >= failing


@on_device
def test_running_out_of_memory_at_any_point_changes_nothing(tmp_path, memory):
    run = served(tmp_path, MLP, "optimizer = torch.optim.Adam(model.parameters())")
    run.step(2)
    saved = run.checkpoint().checkpoint
    work = EDITS | {
        "dry run": lambda run: run.prune(1, [0], dry_run=True),
        "undo": lambda run: run.undo(),
        "restore": lambda run: run.restore(saved),
        "try": lambda run: run.try_edit(EDITS["prune"], 0),
    }
    choices = random.Random(0)
    for name, command in work.items():
        run.step(1)
        before, gradients, point = run.read(state_bits), run.read(gradient_bits), 0
        while True:
            point += choices.randint(1, 1 + point)
            code, has_failed = with_failure(memory, point, partial(command, run))
            if not has_failed:  # the command makes fewer allocations than that, and has been carried out
                break
            # A dry run or a trial may fail on its way back, which it then repeats.
            assert code == "out_of_memory" or (code is None and name in ("dry run", "try")), (name, point, code)
            assert run.read(state_bits) == before, (name, point)
            assert name == "try" or run.read(gradient_bits) == gradients, (name, point)
        assert point > 1 and code is None and run.status().fault is None, name
    assert run.status().step + 1 == run.step(1).step


@on_device
def test_a_rollback_fits_into_a_full_device(tmp_path, memory):
    run = served(tmp_path, DEEP)
    run.step(2)
    before, gradients = run.read(state_bits), run.read(gradient_bits)
    for room in (0, 2, 4, 6):
        memory.cap = memory.live + room * LARGEST
        with refused("out_of_memory"):
            run.grow(1, WIDTH)
        memory.cap = None
        assert (run.read(state_bits), run.read(gradient_bits)) == (before, gradients)
    assert not list(run.run_dir.rglob("*.partial"))
    assert run.step(1).step == 3


def test_a_large_models_snapshot_is_a_checkpoint_only_if_the_edit_is_made(serve, monkeypatch):
    as_if_large(monkeypatch.setattr)
    run = serve(MLP)
    run.step(2)
    before, files = run.bits(), sorted(run.run_dir.glob("checkpoints/*"))
    with refused("cannot_reshape"):
        run.prune(2, [0])
    assert sorted(run.run_dir.glob("checkpoints/*")) == files
    snapshot = run.prune(0, [0]).checkpoint
    run.step(1)
    run.restore(snapshot)
    assert run.bits() == before


@pytest.mark.parametrize("has_room", [True, False])
def test_a_rollback_brings_back_values_layout_and_sharing(tmp_path, monkeypatch, has_room):
    as_if_large(monkeypatch.setattr)
    if not has_room:
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: open("/dev/full", "r+b", buffering=0))  # noqa: SIM115
    alone, shared = (nn.Parameter(torch.rand(4, 3, 2, 2).to(memory_format=torch.channels_last)) for _ in range(2))
    alias, values, stride = shared.detach(), alone.detach().clone(), alone.stride()
    with Transaction(tmp_path) as tx:
        tx.writable(alone).zero_()
        for tensor in (alone, shared):
            tx.resize(tensor, torch.ones(5, 3, 2, 2))
        tx.rollback()
    assert alone.equal(values) and alone.stride() == stride
    assert shared.data_ptr() == alias.data_ptr()
    assert not list(tmp_path.iterdir())


def test_a_large_models_weights_are_put_back_after_any_write(monkeypatch):
    as_if_large(monkeypatch.setattr)
    model = nn.Sequential(nn.Embedding(5, 4, max_norm=0.1), nn.Linear(4, 4), nn.Linear(4, 4))
    before = [parameter.detach().clone() for parameter in model.parameters()]
    with preserve_state(model), torch.no_grad():
        model(torch.arange(5))
        model[1].weight.data[0].clamp_(max=-1)
        torch.zeros(4, out=model[1].bias.data)
        torch._foreach_mul_([model[2].bias], 2)
        model[2].weight.data = torch.ones(4, 4)
    assert all(map(torch.equal, model.parameters(), before))


def test_the_copies_of_a_state_are_freed_without_a_collection():
    gc.disable()
    try:
        tree, tensors = codec.encode({"weight": torch.ones(3)})
        copy = weakref.ref(tensors["weight"])
        codec.decode(tree, tensors, torch.device("cpu"))
        del tensors
        assert copy() is None
    finally:
        gc.enable()
