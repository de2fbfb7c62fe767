"""The main paths on a stand-in accelerator. It cannot be removed again, so each test has a process of its own."""

import functools
import multiprocessing
import threading
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import forks  # noqa: F401  # it has the fork server import torch
import pytest
import stand_in_device
import torch
import torch.nn.functional as F
from harness import CNN, MLP, Served, outputs_without_wlab, write_model
from loops import Background, data, ids_in, parts
from torch import nn
from torch.utils.data import DataLoader

import wlab
from wlab.engine.data import prefetch
from wlab.engine.inspection.doctor import checkup
from wlab.run_folders.opening import FolderChannel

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
    run.set(checkpoint_every=0)  # which also ends the recent states
    stand_in_device.syncs.clear()
    with mock.patch.object(checkup, "is_checked", lambda step: False):  # 4 steps of 4,096 in a long run
        run.step(steps)
    # Moving the batch is part of a bare loop too.
    syncs = {key: n for key, n in stand_in_device.syncs.items() if not (key[0] == "to device" and "task.py" in key[1])}
    at_the_pause = min(1, sum(n for key, n in syncs.items() if key[0] == "synchronize"))  # for the last measurements
    return (sum(syncs.values()) - at_the_pause) / steps, syncs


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
            lambda run: run.shrink(flops=0.8, steps=3),
            lambda run: run.deny([3]),
            lambda run: run.undo(),
            lambda run: run.evaluate(),
        ):
            run.step(9)
            edit(run)
        run.restore(run.checkpoint().checkpoint)
        rows = [(s.label, s.prediction, s.loss) for s in run.samples()]
        neurons = [(n.trigger_rate, n.weight_difference, n.importance) for n in run.neurons(0)]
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
    run.sample(3)
    run.samples()
    run.doctor()
    assert torch.standin.get_rng_state().equal(before)
    module.set_rng_state = None  # cuDNN would reseed its dropout
    run.prune(0, [1], dry_run=True)


@on_device
def test_a_step_waits_for_the_device_once(tmp_path):
    run = served(tmp_path, MLP, "eval_every = 0")
    run.step(100)
    run.freeze(0, [1])
    run.lr(1, [0], factor=0.5)
    run.grow(0, 2)
    average, lines = syncs_per_step(run, 100)
    assert 1 <= average <= 1.1, lines


LANGUAGE_MODEL = """
T = torch.randint(0, 11, (64, 7))
train_data, eval_data = TensorDataset(T[:, :-1], T[:, 1:]), None
model = nn.Sequential(nn.Embedding(11, 8), nn.LayerNorm(8), nn.Linear(8, 11))
"""


@on_device
def test_the_health_and_the_tokens_are_those_of_the_cpu_and_add_no_sync(tmp_path):
    results = []
    for device in ("cpu", DEVICE):
        run = served(tmp_path / device, LANGUAGE_MODEL, device=device)
        run.step(40)
        curves = [run.metrics()[name].values() for name in ("grad-norm", "update-ratio", "train-perplexity")]
        outputs = run.layer_history("output_rms").values
        results.append([value for values in (*curves, *outputs, run.sample(3).text.losses[1:]) for value in values])
        average, lines = syncs_per_step(run, 100)
        run.close()
    assert len(results[0]) > 90 and results[1] == pytest.approx(results[0], rel=1e-3)
    assert 1 <= average <= 1.1, lines


@on_device
def test_correcting_grown_neurons_does_not_read_a_fused_optimizers_step(tmp_path):
    weights = []
    for device in ("cpu", DEVICE):
        optimizer = "optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)"
        run = served(tmp_path / str(device), MLP, optimizer, "batch_size = 80\neval_every = 0", device=device)
        run.step(40)
        run.grow(0, 2)
        run.step(1)
        average, lines = syncs_per_step(run, 50)
        assert average <= 1.1, lines
        weights.append(torch.tensor(run.weights(1).weights))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


def own_loop(folder, model, optimizer, loader, device_of_inputs=DEVICE, loss=F.cross_entropy):
    runs = []

    def work():
        with wlab.attach(model, optimizer, loader, port=0, run_dir=folder, paused=True) as run:
            runs.append(run)
            while True:
                for x, y in loader:
                    optimizer.zero_grad()
                    scores = model(x.to(device_of_inputs, non_blocking=True))
                    (value := loss(scores, y.to(scores.device, non_blocking=True))).backward()
                    optimizer.step()
                    stand_in_device.invalidate(scores)
                    stand_in_device.invalidate(value)

    return Background(work, lambda: runs and runs[0])


@on_device
def test_steering_an_own_loop(tmp_path):
    model, optimizer, loader = parts()
    with own_loop(tmp_path, model.to(DEVICE), optimizer, loader) as run:
        run.step(1)
        run.prune(0, [1])
        assert run.shrink(flops=0.8).changed
        run.step(199)
        assert all(row.loss < 5 for row in run.samples())
        average, lines = syncs_per_step(run, 160)
        assert 1 <= average <= 1.1, lines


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


def small_parts():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 10), nn.ReLU(), nn.Linear(10, 3)).to(DEVICE)
    return model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(data(), 32, shuffle=True)


def by_hand(scores, labels):
    return -scores.log_softmax(1).gather(1, labels[:, None]).mean()


@on_device
def test_a_hand_written_loss_waits_no_more_often(tmp_path):
    model, optimizer, loader = small_parts()
    with own_loop(tmp_path, model, optimizer, loader, loss=by_hand) as run:
        run.step(50)
        assert all(row.loss < 5 and row.prediction is not None for row in run.samples())
        average, lines = syncs_per_step(run, 32)
        assert 1 <= average <= 1 + 2 / 32, lines


# Watchpoints

BAD_SAMPLE = 37


@on_device
def test_watchpoints_add_no_sync(tmp_path):
    run = served(tmp_path, MLP, "batch_size = 80")
    run.step(32)
    run.watch("nan")
    run.watch("absmax > 1e6")
    run.watch("inf", on="gradients")
    run.watch("min < -99", on="weights")
    run.step(1)
    average, lines = syncs_per_step(run, 12)
    assert 1 <= average <= 1.1 and not run.hits(), lines


REFUSES_NAN = """
def loss(scores, target):
    if scores.isnan().any():
        raise ValueError
    return F.cross_entropy(scores, target)
"""


@on_device
def test_a_watchpoint_suspends_a_served_step_where_it_does_on_the_cpu(tmp_path):
    results = []
    for device in ("cpu", DEVICE):
        run = served(tmp_path / device, MLP, REFUSES_NAN, device=device)
        stops = []
        for condition, target in (("max > 0.1", "activations"), ("mean > 0", "gradients"), ("max > 0", "weights")):
            run.watch(condition, on=target)
            run.step(3)
            stops.append(run.run.status.suspension.node)
            run.unwatch()
            run.step(1)
        run.read(lambda _, run=run: run.module.X[:80, 0, 1, 1].fill_(float("nan")))
        run.watch("nan", "3")
        run.step(3)
        assert run.status().state == "suspended"
        results.append([stops, run.status().step, [(h.step, h.module, h.tensor, h.samples) for h in run.hits()]])
        run.close()
    assert results[1] == results[0] and len(results[0][2]) == 4


@on_device
def test_a_watchpoint_suspends_an_own_loop_before_its_update(tmp_path):
    model, optimizer, loader = small_parts()
    with own_loop(tmp_path, model, optimizer, loader) as run:
        run.step(33)
        run.watch("nan")
        run.watch("absmax > 1e6")
        run.step(1)
        average, lines = syncs_per_step(run, 12)
        assert 1 <= average <= 1.1, lines
        loader.dataset.tensors[0][BAD_SAMPLE, 3] = float("nan")
        run.step(30)
        (hit,) = run.hits()
        assert (hit.module, hit.samples, hit.step) == ("0", [BAD_SAMPLE], run.status().step + 1)
        assert run.status().state == "suspended" and model[0].weight.isfinite().all()


# Fused optimizers

FUSED = """
model = nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3)).to("standin")
optimizer = torch.optim.{}
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=9999)
scheduler_interval = "step"
X, Y = X.repeat(40, 1, 1, 1), Y.repeat(40)
train_data, batch_size = TensorDataset(X, Y), 64
"""
CHECKED_AT_ONCE = "optimizer.register_step_post_hook(lambda *_: None)"


@on_device
@pytest.mark.parametrize(
    "kind", ["AdamW(model.parameters(), fused=True)", "SGD(model.parameters(), 1, 0.9, fused=True)"]
)
def test_a_fused_optimizer_needs_no_sync_and_a_nan_changes_nothing(tmp_path, kind):
    results, syncs = [], []
    for name, extra in (("at once", CHECKED_AT_ONCE), ("later", "")):
        run = served(tmp_path / name, FUSED.format(kind), extra)
        run.freeze(0, [1])
        run.step(34)
        syncs.append(sum(syncs_per_step(run, 8)[1].values()))

        def state_of_run(state, run=run):
            tensors = {name: tensor.cpu() for name, tensor in run.model.state_dict().items()}
            moments = [t.cpu().tolist() for entry in run.optimizer.state.values() for t in entry.values()]
            rest = state.step, state.age, state.batches.position, state.schedule.state_dict()
            groups = run.optimizer.state_dict()["param_groups"]
            return str(({k: t.tolist() for k, t in tensors.items()}, moments, rest, groups))

        def poison(state, run=run):
            batches = state.batches
            sample = int(batches._order(batches.seed, batches.epoch).ids[batches.position + 3 * 64])
            run.module.X[sample, 0, 1, 1] = float("nan")
            return sample

        sample = run.read(poison)
        run.resume()
        fault = run.until("fault").fault
        assert (fault.step, list(fault.samples), run.status().step) == (46, [sample], 45)
        at_fault = run.read(state_of_run)
        run.deny([sample])
        run.step(3)
        records = [(row.encounters, row.loss) for row in run.samples()]
        results.append((at_fault, run.read(state_of_run), run.metrics()["train-loss"], records))
        run.close()
    assert results[1] == results[0]
    # The debugger captures the last two steps of a `wlab step`, one measures the importance, and the pause has one.
    assert syncs == [8 + 1, 2 + 1 + 1]


# CUDA graphs


@on_device
def test_a_script_may_capture_its_whole_step(tmp_path):
    stand_in_device.emulate_graph_capture()
    model, optimizer, loader = parts()
    model.to(DEVICE)
    x, y = (tensor.to(DEVICE) for tensor in next(iter(loader)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    def capture(work):
        graph = object.__new__(torch.cuda.CUDAGraph)
        graph.capture_begin()
        work()
        graph.capture_end()

    with wlab.attach(model, optimizer, port=0, run_dir=tmp_path, strict=True) as run:
        step()
        step()
        with torch.no_grad():
            capture(lambda: model(x))  # a graph for inference is no reason to leave
        step()
        assert run.started
        capture(step)
        assert not run.started
        step()
    assert wlab.Client(FolderChannel(tmp_path)).checkpoints()[-1].step == 3


@on_device
def test_a_served_run_keeps_no_output_of_a_cuda_graph(tmp_path):
    run = served(tmp_path, MLP)
    stand_in_device.reuse_outputs(run.model)
    run.state.network.compiled = True
    run.step(6)
    run.evaluate()
    run.watch("nan")
    run.step(2)
    (tmp_path / "recipe").write_text("sync_replicas: true replicas_to_aggregate: 2")
    run.set_config(tmp_path / "recipe")
    assert run.step(3).step == 11
    assert all(row.loss < 5 for row in run.samples())


@on_device
def test_an_own_evaluation_keeps_no_output_of_a_cuda_graph(tmp_path):
    model, optimizer, loader = parts()
    model.to(DEVICE)
    right = 0
    with wlab.attach(model, optimizer, loader, port=0, run_dir=tmp_path, strict=True):
        for x, y in loader:
            F.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE)).backward()
            optimizer.step()
        stand_in_device.reuse_outputs(model.eval())
        with torch.no_grad():
            for x, y in DataLoader(torch.utils.data.TensorDataset(torch.rand(20, 8), torch.randint(3, (20,))), 10):
                right += int((model(x.to(DEVICE)).argmax(1).cpu() == y).sum())
                model(x.flip(1).to(DEVICE))
    assert wlab.Client(FolderChannel(tmp_path)).metrics()["eval-acc"] == {12: pytest.approx(5 * right)}


# Loaders and frameworks


def test_batches_are_pinned_without_workers(tmp_path, monkeypatch):
    run = served(tmp_path, MLP, "train_data = DataLoader(train_data, 16, pin_memory=True)", device="cpu")
    pinned = []
    monkeypatch.setattr(prefetch, "_can_pin", lambda: True)
    monkeypatch.setattr(prefetch, "pin_memory", lambda batch: pinned.append(batch) or batch)
    run.step(3)
    run.close()
    assert [len(x) for x, _ in pinned] == [16, 16, 16]


@on_device
def test_accelerates_loader_keeps_its_sample_ids(tmp_path):
    from accelerate.data_loader import DataLoaderShard

    model, optimizer, _ = small_parts()
    loader = DataLoaderShard(data(), DEVICE, batch_size=16, shuffle=True, _non_blocking=True)
    runs, seen = [], []

    def work():
        with wlab.attach(model, optimizer, loader, port=0, run_dir=tmp_path, paused=True, strict=True) as run:
            runs.append(run)
            while True:
                for i, (x, y) in enumerate(loader):
                    if i == 2 and 60 < len(seen) < 66:  # once wlab has come to rely on the order
                        continue
                    optimizer.zero_grad()
                    F.cross_entropy(model(x), y).backward()
                    seen.append(x)
                    optimizer.step()

    with Background(work, lambda: runs and runs[0]) as run:
        run.step(50)
        run.deny([5, 6])
        run.step(1)
        average, lines = syncs_per_step(run, 8)
        assert average <= 1.1, lines
        run.step(15)
        trained = Counter(i for x in seen for i in ids_in(x.cpu()))
        assert {row.id: row.encounters for row in run.samples() if row.encounters} == trained
        assert not {5, 6} & {i for x in seen[52:] for i in ids_in(x.cpu())}


@on_device
def test_lightning_moves_the_model_to_the_cpu_after_a_reinit(tmp_path):
    import lightning.pytorch as L

    from wlab.integrations.lightning import WlabCallback

    class Accelerator(L.accelerators.CPUAccelerator):
        def setup_device(self, device):
            pass

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.edit = parts()[0], None

        def training_step(self, batch, index):
            assert batch[0].device.type == DEVICE
            if self.global_step == 2:
                self.edit = pool.submit(wlab.connect(callback.run.address).reinit, 0, [1])
            self.trainer.should_stop = bool(self.edit and self.edit.done())
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    callback, module = WlabCallback(port=0, run_dir=tmp_path, strict=True), Module()
    strategy = L.strategies.SingleDeviceStrategy(f"{DEVICE}:0", Accelerator())
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with ThreadPoolExecutor() as pool:
        L.Trainer(strategy=strategy, callbacks=[callback], max_epochs=99, **quiet).fit(module, parts()[2])
    assert module.net[0].weight.is_cpu
    assert wlab.Client(FolderChannel(tmp_path)).checkpoints()[-1].step > module.edit.result().step


class OnThreads(nn.DataParallel):
    """What DataParallel does on two GPUs, with both replicas on the one stand-in."""

    def __init__(self, module):
        nn.Module.__init__(self)
        self.module, self.device_ids = module, [0, 1]

    def forward(self, x):
        def replica_of(module):
            replica = module._replicate_for_data_parallel()
            vars(replica).update({name: p if p is None else p.clone() for name, p in module._parameters.items()})
            replica._modules = {name: replica_of(child) for name, child in module._modules.items()}
            return replica

        def work(i, replica, part):
            outputs[i] = replica(part)

        outputs = [None, None]
        for i, part in enumerate(x.to(DEVICE, non_blocking=True).chunk(2)):
            thread = threading.Thread(target=work, args=(i, replica_of(self.module), part))
            thread.start()
            thread.join()  # the stand-in's kernels are not thread-safe
        return torch.cat(outputs)


@on_device
def test_data_parallel(tmp_path):
    model, loader = nn.Sequential(nn.Linear(8, 10), nn.ReLU(), nn.Linear(10, 3)).to(DEVICE), DataLoader(data(), 8)
    with own_loop(tmp_path, OnThreads(model), torch.optim.SGD(model.parameters(), 0.0), loader, "cpu") as run:
        run.step(12)
        positive = (model[0](loader.dataset.tensors[0].to(DEVICE)) > 0).float().mean(0).tolist()
        assert [neuron.trigger_rate for neuron in run.neurons(0)] == pytest.approx(positive, abs=0.1)
        assert all(row.encounters == 1 and row.loss < 5 for row in run.samples())
        run.prune(0, [1])
        assert [note.code for note in run.watch("nan").notes] == ["replicated_model"]
        loader.dataset.tensors[0][BAD_SAMPLE, 3] = float("nan")
        run.step(12)
        assert [(hit.step, hit.module, hit.samples) for hit in run.hits()] == [(17, "0", [BAD_SAMPLE])]
