"""`wlab doctor` and `wlab suspects`, on real digits."""

import importlib
import json
import shlex
import sys
from types import SimpleNamespace

import pytest
from harness import MLP, command, refused
from sampling import one_in

from wlab import Refused
from wlab.engine.inspection.doctor.progress import why_loss_is_not_progress
from wlab.tui.panes.doctor import remedy

DIGITS = """
from wlab.examples.demo import images, labels, held_out
X, Y, V = images[~held_out], labels[~held_out].clone(), TensorDataset(images[held_out], labels[held_out])
train_data, eval_data, batch_size = TensorDataset(X, Y), V, 64

def mlp(*widths, act=nn.ReLU):
    hidden = [m for a, b in zip((64, *widths), widths) for m in (nn.Linear(a, b), act())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(widths[-1], 10))

def slowly(samples):
    time.sleep(0.1)
    return torch.utils.data.default_collate(samples)

model = mlp(64)
"""
FLIPPED = "Y[:140] = (Y[:140] + torch.randint(1, 10, (140,))) % 10\n"
HEALTHY = {
    "mlp": "model = mlp(64, 32)",
    "tanh": "model = mlp(48, act=nn.Tanh); optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)",
    "cnn": """
        model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 600)
    """,
    "regression": """
        X = torch.randn(1500, 8)
        Y = 3 * X[:, :1] * X[:, 1:2] + X[:, 2:3] + 0.1 * torch.randn(1500, 1)
        train_data, eval_data = TensorDataset(X[:1200], Y[:1200]), TensorDataset(X[1200:], Y[1200:])
        model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1))
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    """,
    "balanced by its sampler": """
        kept = (Y < 9) | (torch.arange(len(Y)) % 15 == 0)
        sampler = torch.utils.data.WeightedRandomSampler(1 / Y[kept].bincount()[Y[kept]], 1300)
        train_data = DataLoader(TensorDataset(X[kept], Y[kept]), 64, sampler=sampler)
    """,
}
# The fault, and the steps that it takes to show.
PLANTED = {
    "dead_neurons": ("model[1].bias.data[:8] = -20", 30),
    "saturated_neurons": ("model = mlp(64, act=nn.Tanh); model[1].weight.data *= 40", 30),
    "vanishing_gradients": (
        "model = mlp(*[32] * 9, act=nn.Sigmoid); optimizer = torch.optim.SGD(model.parameters(), .1)",
        30,
    ),
    "exploding_gradients": ("model = mlp(*[32] * 7)\nfor m in model[1::2]: nn.init.normal_(m.weight)", 10),
    "updates_too_large": ("optimizer = torch.optim.Adam(model.parameters(), 1.0)", 110),
    "updates_too_large again": ("optimizer = torch.optim.SGD(model.parameters(), 5)", 50),
    "updates_too_small": ("optimizer = torch.optim.Adam(model.parameters(), 1e-7)", 60),
    "plateau": ("model = mlp(16); train_data = TensorDataset(X[torch.arange(1400) % 4], Y[:1400])", 400),
    "overfitting": ("model = mlp(128); train_data = TensorDataset(X[:20], Y[:20])", 400),
    "class_imbalance": (
        "kept = (Y < 9) | (torch.arange(len(Y)) % 15 == 0); train_data = TensorDataset(X[kept], Y[kept])",
        60,
    ),
    "wrong_labels": (FLIPPED, 250),
    "waiting_on_data": ("train_data = DataLoader(train_data, 64, collate_fn=slowly)", 5),
    "non_finite": ("X[3] = float('nan')", 30),
}


@pytest.mark.parametrize("name", one_in(2, HEALTHY))
def test_a_healthy_run_has_no_findings(serve, name):
    run = serve(DIGITS, HEALTHY[name], eval_every=50)
    for steps in (20, 100, 180, 300):
        run.step(steps)
        assert run.doctor() == []


def test_a_learning_rate_that_ruins_the_model_is_not_blamed_on_the_labels(serve):
    run = serve(DIGITS)
    run.step(200)
    run.set(lr=3)
    run.step(50)
    kinds = [finding.kind for finding in run.doctor()]
    assert kinds[0] in ("updates_too_large", "diverged")
    assert not {"wrong_labels", "plateau"} & set(kinds)


@pytest.mark.parametrize("kind", PLANTED)
def test_a_planted_fault_is_found_and_its_command_works(serve, kind):
    run = serve(DIGITS, PLANTED[kind][0], eval_every=50, checkpoint_every=50)
    try:
        run.step(PLANTED[kind][1])
    except Refused:
        assert kind == "non_finite"
    kind = kind.split()[0]
    before, findings = run.bits(), {f.kind: f for f in run.doctor()}
    assert kind in findings, findings
    assert run.bits() == before
    if call := remedy(run.client, findings[kind].command):
        assert call(dry_run=True).changed
    result = command(*shlex.split(findings[kind].command)[1:], env={"WLAB_SERVER": run.address})
    assert result.returncode == 0, result.stderr
    assert not {"updates_too_small", "updates_too_large"} <= findings.keys()
    if kind in ("dead_neurons", "saturated_neurons", "updates_too_small", "class_imbalance", "wrong_labels"):
        assert kind not in [f.kind for f in run.doctor()]


@pytest.mark.parametrize("kind", ["plateau", "overfitting", "updates_too_small", "vanishing_gradients"])
def test_a_loss_that_need_not_fall_is_not_judged(serve, kind):
    run = serve(DIGITS, PLANTED[kind][0], PLANTED["dead_neurons"][0] if kind == "overfitting" else "", eval_every=50)
    run.step(PLANTED[kind][1])
    before = {f.kind for f in run.doctor()}
    run.state.task.loss_measures_progress = False
    findings = run.doctor()
    assert kind in before and {f.kind for f in findings} == before & {"dead_neurons", "saturated_neurons"}
    assert findings.notes


def test_reinforcement_learning_is_recognised_in_an_own_loop(monkeypatch):
    def recognised(name, observed=True):
        task = SimpleNamespace(observed=observed, loss_measures_progress=True)
        return why_loss_is_not_progress(SimpleNamespace(task=task, metrics={name: 1.0}, old_metrics={})) is not None

    for package in ("gym", "gymnasium"):
        monkeypatch.delitem(sys.modules, package, raising=False)
    names = ("reward", "charts/episodic_return", "rollout/ep_rew_mean", "AverageEpRet", "Train/MeanReward")
    assert all(map(recognised, names)) and not recognised("reward", observed=False)
    assert not any(map(recognised, ("train-loss", "daily_returns_mse", "deep_retrieval", "rewarded")))
    monkeypatch.setitem(sys.modules, "gymnasium", SimpleNamespace())
    assert recognised("train-loss") and not recognised("train-loss", observed=False)


def test_the_doctor_changes_no_bits(serve):
    importlib.import_module("wlab.examples.demo")  # its first import draws random numbers, which only one run would see
    found = []
    for folder in ("plain", "examined"):
        run = serve(
            DIGITS, "model = nn.Sequential(nn.Dropout(), mlp(8, act=nn.Tanh), nn.BatchNorm1d(10))", folder=folder
        )
        for _ in range(3):
            run.step(4)
            if folder == "examined":
                run.doctor()
        found.append(run.bits())
    assert found[0] == found[1]


def test_suspects_are_the_flipped_labels_even_once_they_are_memorised(serve):
    run = serve(DIGITS, FLIPPED, "model = mlp(256, 256); class_names = list('abcdefghij')")
    with refused("not_enough_data"):
        run.suspects()
    run.step(230)
    found, truth = run.suspects(), run.module.labels[~run.module.held_out]
    flipped = [s for s in found if s.id < 140]
    assert 2 * len(flipped) / (len(found) + 140) > 0.85
    assert sum(s.likely_label == truth[s.id] for s in flipped) > 0.85 * len(flipped)  # the model is no better
    assert [s.probability for s in found] == sorted((s.probability for s in found), reverse=True)
    assert sum(c.suspects for c in found.classes) == sum(c.likely for c in found.classes) == len(found)
    run.step(1500)
    assert sum(s.label == s.prediction for s in run.samples(limit=140)) > 100
    found = run.suspects()
    assert 2 * sum(s.id < 140 for s in found) / (len(found) + 140) > 0.8

    run.relabel(found[0].id, found[0].likely_name)
    listed = json.loads(command("suspects", "--deny", "--limit", 5, "--json", "--server", run.address).stdout)
    assert [(s["id"], s["label"], s["score"]) for s in listed] == [s[:3] for s in found[1:6]]
    assert (run.status().denied, run.suspects().handled, run.suspects(top=1)[0].id) == (5, 6, found[6].id)


def test_suspects_after_a_slow_start_and_with_two_classes(serve):
    two = "Y %= 2; Y[:140] ^= 1; model[-1] = nn.Linear(64, 1); eval_data = None"
    run = serve(DIGITS, two, folder="two", lr=0.005)
    run.step(230)
    assert sum(s.id < 140 for s in run.suspects(top=140)) > 105
    run = serve(DIGITS, FLIPPED, lr=0)
    run.step(250)
    with refused("not_enough_data"):
        run.suspects()
    run.set(lr=0.003)
    run.step(500)
    assert sum(s.id < 140 for s in run.suspects()) > 100


def test_suspects_need_classes(serve):
    run = serve(MLP, "train_data = TensorDataset(X, torch.rand(100, 3)); eval_data = None")
    run.step(2)
    with refused("no_class_labels", "--sort loss"):
        run.suspects()
