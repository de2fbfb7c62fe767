"""Watching changes nothing, and resuming gives the same bits."""

import random
import runpy
import signal
import threading

import numpy as np
import pytest
import torch
from harness import CNN, MLP, NOISY, SPY, UNEXPECTED, bits, refused, wait_for, write_model
from safetensors.torch import load_file
from sampling import amount, one_in, pairs, seeds

from wlab import Refused

STEPS = amount(70, of=200)
WEIGHTED = "loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.5, 0.3]), label_smoothing=0.1)"
RANDOM_MODEL = """
class Jitter(nn.Module):
    def forward(self, x):
        return x * (1 + 0.01 * (np.random.randn() + random.random()))
model.append(Jitter())
"""
SCHEDULERS = {
    "LambdaLR": "S.LambdaLR(optimizer, lambda n: 0.97**n)",
    "MultiplicativeLR": "S.MultiplicativeLR(optimizer, lambda n: 0.95)",
    "StepLR": "S.StepLR(optimizer, 4, 0.7)",
    "MultiStepLR": "S.MultiStepLR(optimizer, [3, 12, 12, 20])",
    "ConstantLR": "S.ConstantLR(optimizer, 0.5, 15)",
    "LinearLR": "S.LinearLR(optimizer, 0.1, total_iters=20)",
    "ExponentialLR": "S.ExponentialLR(optimizer, 0.9)",
    "PolynomialLR": "S.PolynomialLR(optimizer, 30, 2)",
    "CosineAnnealingLR": "S.CosineAnnealingLR(optimizer, 17)",
    "CosineAnnealingWarmRestarts": "S.CosineAnnealingWarmRestarts(optimizer, 4, 2)",
    "CyclicLR": "S.CyclicLR(optimizer, 0.001, 0.1, 4, mode='exp_range', gamma=0.99)",
    "OneCycleLR": "S.OneCycleLR(optimizer, 0.1, total_steps=40)",
    "SequentialLR": "S.SequentialLR(optimizer, [S.LinearLR(optimizer), S.LambdaLR(optimizer, lambda n: 0.9**n)], [14])",
    "ChainedScheduler": "S.ChainedScheduler([S.ConstantLR(optimizer, 0.5, 14), S.ExponentialLR(optimizer, 0.9)])",
    "ReduceLROnPlateau": "S.ReduceLROnPlateau(optimizer, patience=1, threshold=0.5)",
    "SWALR": "torch.optim.swa_utils.SWALR(optimizer, 0.01, anneal_epochs=20)",
}
SGD = "S = torch.optim.lr_scheduler\noptimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)\n"


def plain_loop(path, batches):
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    file = runpy.run_path(str(path))
    model, scheduler = file["model"], file.get("scheduler")
    optimizer = file.get("optimizer") or torch.optim.Adam(model.parameters(), 1e-3)
    criterion = file.get("loss", torch.nn.CrossEntropyLoss())
    for x in batches:
        y = file["Y"][(x[:, 0, 0, 0] * 128).round().long()]

        def closure(x=x, y=y):
            optimizer.zero_grad()
            loss = criterion(model(x), y)
            loss.backward()
            return loss

        optimizer.step(closure)
        if scheduler:
            scheduler.step()
    return bits(model, optimizer)


@pytest.mark.parametrize(
    "parts",
    [
        [CNN],
        [CNN, WEIGHTED],
        [MLP, RANDOM_MODEL, SGD, "scheduler = S.CosineAnnealingLR(optimizer, 200)"],
        ["model = nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(3))"],
    ],
    ids=["dropout", "class weights", "numpy and scheduler", "lazy"],
)
def test_same_bits_as_a_plain_loop(serve, tmp_path, parts):
    run = serve(*parts, NOISY, SPY, eval_every=30)
    run.step(STEPS)
    served, batches = run.bits(), run.module.seen[-STEPS:]
    run.close()
    assert served == plain_loop(tmp_path / "a" / "model.py", batches)


def test_lbfgs_trains_as_in_a_plain_loop(serve, tmp_path):
    run = serve(MLP, NOISY, SPY, "optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)")
    run.step(5)
    served, seen = run.bits(), run.module.seen
    with refused("cannot_reshape", "LBFGS"):
        run.prune(0, [1])
    run.close()
    assert served == plain_loop(tmp_path / "a" / "model.py", seen[::3])


def test_watching_changes_nothing(serve):
    parts = (CNN, RANDOM_MODEL, NOISY, "metrics = {'noise': lambda output, target: torch.rand(()) + random.random()}")
    alone = serve(*parts, checkpoint_every=0)
    alone.step(STEPS)
    expected = alone.bits()

    run = serve(*parts, folder="b", eval_every=7, checkpoint_every=45)
    looks = [
        run.evaluate,
        run.layers,
        run.status,
        run.metrics,
        run.checkpoint,
        run.samples,
        lambda: run.sample(3),
        lambda: run.neurons(1),
        lambda: run.weights(2),
        lambda: run.samples("eval"),
        lambda: run.grow(1, 2, dry_run=True),
        lambda: run.reinit(0, dry_run=True),
        lambda: run.deny(1, dry_run=True),
    ]
    for look in looks:
        look()
    stepping = threading.Thread(target=run.step, args=(STEPS,))
    stepping.start()
    while stepping.is_alive():
        for look in looks:
            look()
    assert run.status().step == STEPS
    assert run.bits() == expected


def test_workers_change_nothing(serve):
    results = []
    for workers in (0, 2):
        loader = f"train_data = DataLoader(train_data, 12, shuffle=True, num_workers={workers})"
        run = serve(CNN, NOISY, loader, folder=f"w{workers}")
        run.step(9)
        run.deny("0-30")
        run.step(9)
        run.set(batch_size=7)
        run.step(9)
        results.append(run.bits())
    assert results[0] == results[1]


@pytest.mark.parametrize(("name", "ending"), pairs(one_in(2, SCHEDULERS), ["crash", "stop"]))
def test_resuming_is_exact_under_each_scheduler(serve, name, ending):
    parts = (CNN, NOISY, SGD, f"scheduler = {SCHEDULERS[name]}")
    ends = []
    for folder in ("whole", "broken"):
        run = serve(*parts, folder=folder, eval_every=2, checkpoint_every=7)
        run.step(11)
        run.set(lr_scale=0.6)
        if folder == "broken":
            run.close(save=ending == "stop")
            run = serve(folder=folder, eval_every=2, checkpoint_every=7)
        run.step(14)
        ends.append((run.bits(), run.status().lr, run.metrics()["train-loss"]))
    assert ends[0] == ends[1]


def test_every_scheduler_of_torch_is_covered():
    assert set(torch.optim.lr_scheduler.__all__) - {"LRScheduler"} <= set(SCHEDULERS)


def steer(run):
    run.step(12)
    run.checkpoint()
    run.step(3)
    run.prune(1, [0, 3])
    run.step(4)
    run.reinit(2, where="weight_norm > 0.58")
    run.step(2)
    run.deny(where="loss > 1.15")
    run.grow(0, 2)
    run.freeze(0, [1])


@pytest.mark.parametrize("snapshots", one_in(2, ["lost", "kept"]))
def test_a_killed_run_ends_with_the_same_bits(serve, spawn, tmp_path, snapshots):
    parts = (CNN, NOISY, "train_data = DataLoader(train_data, 16, shuffle=True, num_workers=2)")
    whole = serve(*parts)
    steer(whole)
    whole.step(60 - 21)
    expected = {name: data for name, (_, data) in whole.read(lambda _: bits(whole.model)).items()}
    curve = whole.metrics()["train-loss"]
    whole.close()

    line = ("serve", write_model(tmp_path, *parts), "--steps", 60, "--device", "cpu")
    first = spawn(*line, "--paused")
    steer(first)
    first.step(5)
    taken = [c.id for c in first.checkpoints() if c.kind == "snapshot"]
    assert first.end(signal.SIGKILL) == -signal.SIGKILL
    folder = tmp_path / "wlab-runs" / "model" / "checkpoints"
    if snapshots == "lost":  # then only the journal knows of the prune and the reinit
        for number in taken:
            (folder / f"{number:06d}.safetensors").write_bytes(b"torn")

    second = spawn(*line)
    wait_for(lambda: (now := second.status()).step == 60 and now.state == "paused")
    assert second.metrics()["train-loss"] == curve
    saved = load_file(folder / f"{second.stop().checkpoint:06d}.safetensors")
    assert second.end() == 0
    assert {name: saved[f"network/tensors/{name}"].numpy().tobytes() for name in expected} == expected


def test_mid_epoch_resume(serve):
    run = serve(CNN, NOISY, SPY)
    run.step(12)  # within the third epoch of five batches
    saved = run.checkpoint().checkpoint
    outcomes = []
    for attempt in ("straight on", "restored", "new start"):
        if attempt == "new start":
            run = serve()
        if attempt != "straight on":
            run.restore(saved)
        run.step(9)
        outcomes.append((run.seen_ids()[-9:], run.metrics()["train-loss"], run.bits()))
    assert outcomes[0] == outcomes[1] == outcomes[2]
    assert sorted(i for batch in outcomes[0][0][3:8] for i in batch) == list(range(80))


def random_edit(run, chance):
    layer = chance.randrange(4)
    ids = chance.sample(range(7), chance.randint(1, 3))
    return chance.choice(
        [
            lambda: run.freeze(layer, ids),
            lambda: run.freeze(layer, ids, bias=True),
            lambda: run.freeze(layer, ids, incoming=chance.randrange(4)),
            lambda: run.unfreeze(layer),
            lambda: run.lr(layer, ids, factor=chance.random(), incoming=chance.choice([None, 0])),
            lambda: run.zero(layer, ids[:1], incoming=chance.choice([None, 1])),
            lambda: run.reinit(layer, ids),
            lambda: run.override(layer, ids, biases=[chance.random() for _ in ids]),
            lambda: run.override(layer, [0], weights=[w / 2 for w in run.weights(layer, [1]).weights[0]]),
            lambda: run.prune(layer, ids),
            lambda: run.grow(layer, len(ids)),
            lambda: run.sort(layer, "weight_norm"),
            lambda: run.deny(chance.sample(range(80), 9)),
            lambda: run.allow(where="denied"),
            lambda: run.set(batch_size=chance.randint(4, 30), lr=chance.random() / 100),
            lambda: run.restore(chance.choice(run.checkpoints()).id, exact=chance.random() < 0.5),
            run.checkpoint,
        ]
    )()


@pytest.mark.parametrize("seed", seeds(1, of=12))
def test_any_sequence_of_edits_is_recovered_from_step_0(serve, seed):
    chance = random.Random(seed)
    run = serve(CNN, NOISY, "optimizer = torch.optim.AdamW(model.parameters(), 0.01)", eval_every=5)
    for _ in range(40):
        before = run.bits()
        try:
            random_edit(run, chance)
        except Refused as refusal:
            assert refusal.code not in UNEXPECTED, refusal
            assert run.bits() == before
        if chance.random() < 0.6:
            frozen = [(i, [n.id for n in run.neurons(i, where="frozen")]) for i in range(4)]
            rows = [run.weights(*selection) for selection in frozen]
            run.step(chance.randint(1, 4))
            assert [run.weights(*selection) for selection in frozen] == rows
    run.set(name="last edit")
    expected = run.bits(), run.status().denied, [[(n.age, n.lr) for n in run.neurons(i)] for i in range(4)]
    run.close(save=False)
    for path in sorted((run.run_dir / "checkpoints").iterdir())[1:]:
        path.unlink()
    run = serve(eval_every=5)
    run.until("paused")
    assert (run.bits(), run.status().denied, [[(n.age, n.lr) for n in run.neurons(i)] for i in range(4)]) == expected
