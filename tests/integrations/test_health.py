"""The curves and the layers' statistics, each against a value that the script computes for itself."""

import itertools
import math
import time
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from harness import MLP, refused
from loops import data
from pytest import approx
from rewinding import attached
from torch import nn
from torch.utils.data import DataLoader, Dataset

import wlab


def norm(tensors):
    return math.sqrt(sum(float(tensor.detach().double().square().sum()) for tensor in tensors))


def script(dataset=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.LayerNorm(12), nn.Linear(12, 10), nn.Tanh(), nn.Linear(10, 3))
    model[3].requires_grad_(False)
    groups = [
        {"params": model[0].parameters()},
        {"params": [*model[2].parameters(), *model[5].parameters()], "lr": 0.03},
    ]
    optimizer = torch.optim.AdamW(groups, 0.01)
    return SimpleNamespace(model=model, optimizer=optimizer, loader=DataLoader(dataset or data(), 8), truth=[])


def clipping_loop(own, run):
    model, optimizer = own.model, own.optimizer
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=3)
    trained = [p for p in model.parameters() if p.requires_grad]
    for x, y in itertools.chain.from_iterable(itertools.repeat(own.loader)):
        true = {"lr": scheduler.get_last_lr()[0], "lr-1": scheduler.get_last_lr()[1], "loss-scale": scaler.get_scale()}
        own.truth.append(true)
        outputs, hidden = [], x
        hooks = [module.register_forward_hook(lambda m, a, out: outputs.append(out.detach())) for module in model]  # noqa: B023
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(hidden), y)).backward()
        for hook in hooks:
            hook.remove()
        del outputs[: -len(model)]  # of the passes with which wlab traces the model
        scaler.unscale_(optimizer)
        gradients = {i: norm(p.grad for p in model[i].parameters()) for i in (0, 2, 5)}
        limit = 1e-3 if len(own.truth) % 2 else 1e3
        true["grad-norm"] = float(nn.utils.clip_grad_norm_(trained, limit))
        before = {p: p.detach().clone() for p in trained}
        scaler.step(optimizer)
        true["update-ratio"] = norm(p - before[p] for p in trained) / norm(before.values())
        true["layers"] = {
            str(i): {
                "grad_norm": gradients.get(i),
                "weight_norm": norm(model[i].parameters()),
                "update_ratio": None
                if i == 3
                else norm(p - before[p] for p in model[i].parameters())
                / norm(before[p] for p in model[i].parameters()),
                "output_rms": float(outputs[i].square().mean().sqrt()),
                "output_max": float(outputs[i].abs().max()),
            }
            for i in (0, 2, 3, 5)
        }
        scaler.update()
        scheduler.step()


def test_the_curves_and_the_layers_have_the_values_that_the_script_computes(tmp_path):
    own = script()
    with attached(tmp_path, own, clipping_loop) as run:
        run.step(70)
        curves = run.metrics()
        for name in ("lr", "lr-1", "loss-scale", "grad-norm"):
            assert curves[name] == approx({step: own.truth[step - 1][name] for step in range(1, 71)}, rel=1e-4)
        assert len(curves["update-ratio"]) >= 2
        for step, value in curves["update-ratio"].items():
            assert value == approx(own.truth[step - 1]["update-ratio"], rel=1e-3)
        assert sum(curves["grad-clipped"].values()) == approx(35, abs=1.5)
        assert set(curves["grad-clipped"].values()) == {0, 1}

        layers = {layer.name: layer for layer in run.layers(all=True)}
        assert [(layer.id, layer.trainable, layer.flops) for layer in layers.values()] == [
            (0, 108, 2 * 8 * 12),
            (-1, 24, None),
            (1, 0, 2 * 12 * 10),
            (2, 33, 2 * 10 * 3),
        ]
        for name, layer in layers.items():
            true = own.truth[layer.measured_at - 1]["layers"][name]
            for key, value in true.items():
                assert getattr(layer, key) == (value and approx(value, rel=1e-3))
        history = run.layer_history("output_max")
        assert history.names == list(layers) and len(history.steps) >= 2
        assert history.values[1] == approx([own.truth[step - 1]["layers"]["2"]["output_max"] for step in history.steps])
        with refused("no_such_column", "grad_norm"):
            run.layer_history("grad_nrom")

        run.zero(0)
        assert all(layer.weight_norm is None for layer in run.layers())


class Slow(Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.rand(8), index % 3


def test_the_times_and_the_memory_are_those_that_the_script_sees(tmp_path):
    """The sleeps give lower bounds, and the script's own clock an upper one."""

    def loop(own, run):
        for x, y in itertools.chain.from_iterable(itertools.repeat(own.loader)):
            own.truth.append(time.perf_counter())
            own.optimizer.zero_grad()
            F.cross_entropy(own.model(x), y).backward()
            time.sleep(0.02)
            own.optimizer.step()

    own = script(Slow())
    with attached(tmp_path, own, loop) as run:
        run.step(6)
        time.sleep(1)
        began = time.perf_counter()
        run.step(6)
        took = time.perf_counter() - began
        curves = run.metrics()
        with open("/proc/self/statm") as file:
            resident = int(file.read().split()[1]) * 4096 / 2**20
    later = [step for step in curves["step-time"] if step > 6]
    assert len(later) >= 3 and sum(curves["step-time"][step] for step in later[1:]) < took
    assert max(curves["step-time"][step] for step in later) < took + 0.5  # the pause is in no step
    for step in later:
        assert 0.016 <= curves["data-wait"][step] <= curves["step-time"][step] - 0.02
        assert curves["samples-per-second"][step] == approx(8 / curves["step-time"][step])
    assert list(curves["memory"].values())[-1] == approx(resident, rel=0.1)


def test_a_script_keeps_its_own_curve_of_the_same_name(tmp_path):
    def loop(own, run):
        for x, y in itertools.cycle(own.loader):
            F.cross_entropy(own.model(x), y).backward()
            own.optimizer.step()
            run.log({"lr": 7.0})

    with attached(tmp_path, script(), loop) as run:
        run.step(3)
        assert set(run.metrics()["lr"].values()) == {7} and set(run.metrics()["wlab/lr"].values()) == {0.01}


def test_a_dict_of_losses_shows_each_term(serve):
    terms = """
def loss(output, target):
    return {"fit": F.cross_entropy(output, target), "size": output.square().mean()}
"""
    run = serve(MLP, terms)
    run.step(3)
    curves = run.metrics()
    fit, size = (next(values for name, values in curves.items() if name.endswith(term)) for term in ("fit", "size"))
    assert curves["train-loss"] == approx({step: fit[step] + size[step] for step in (1, 2, 3)})
    assert curves["grad-norm"][3] == approx(norm(p.grad for p in run.model.parameters()), rel=1e-4)


class WithTerms(nn.Sequential):
    def forward(self, x, y):
        output = super().forward(x)
        return {"fit": F.cross_entropy(output, y), "size": output.square().mean()}


@pytest.mark.parametrize("source", ["model", "function"])
def test_a_scripts_dict_of_losses_shows_each_term(source, tmp_path):
    def terms_of(output, y):
        return {"fit": F.cross_entropy(output, y), "size": output.square().mean()}

    def loop(own, run):
        for x, y in itertools.cycle(own.loader):
            terms = own.model(x, y) if source == "model" else terms_of(own.model(x), y)
            own.truth.append({name: term.item() for name, term in terms.items()})
            sum(terms.values()).backward()
            own.optimizer.step()

    own = script()
    own.model = WithTerms(*own.model) if source == "model" else own.model
    with attached(tmp_path, own, loop) as run:
        run.step(4)
        for name in ("fit", "size"):
            assert run.metrics()[f"train-{name}"] == approx({step: own.truth[step - 1][name] for step in range(1, 5)})


@pytest.mark.parametrize("clips", [False, True])
def test_a_gradient_watchpoint_sees_the_gradients_before_clipping(clips, tmp_path):
    def loop(own, run):
        for step, (x, y) in enumerate(itertools.cycle(own.loader), 1):
            own.optimizer.zero_grad()
            (F.cross_entropy(own.model(x), y) * (1e7 if step == 3 else 1)).backward()
            if clips:
                nn.utils.clip_grad_norm_(own.model.parameters(), 1.0)
            own.optimizer.step()

    with attached(tmp_path, script(), loop) as run:
        run.watch("absmax > 1000", on="gradients")
        run.step(6)
        assert run.status().suspension.hits[0].step == 3


@pytest.mark.parametrize(
    "clip",
    [
        lambda parameters, norm: [p.grad.data.clamp_(-50, 50) for p in parameters],
        lambda parameters, norm: norm > 50 and [p.grad.data.mul_(50 / norm) for p in parameters],
        lambda parameters, norm: norm > 50 and nn.utils.clip_grad_norm_(parameters, 50),
    ],
    ids=["by value through data", "by norm through data", "only when needed"],
)
def test_grad_norm_comes_before_a_clipping_that_first_acts_at_a_late_spike(clip, tmp_path):
    own, norms = script(), {}
    trained = [p for p in own.model.parameters() if p.requires_grad]
    with wlab.attach(own.model, own.optimizer, port=0, run_dir=tmp_path / "run"):
        for step, (x, y) in zip(range(1, 151), itertools.cycle(own.loader)):
            own.optimizer.zero_grad()
            (F.cross_entropy(own.model(x), y) * (1e5 if step == 140 else 1)).backward()
            norms[step] = norm(p.grad for p in trained)
            clip(trained, norms[step])
            own.optimizer.step()
    with wlab.open_run(tmp_path / "run") as run:
        assert run.metrics()["grad-norm"] == approx(norms, rel=1e-4)
