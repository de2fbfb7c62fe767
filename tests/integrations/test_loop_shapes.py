"""Random loops under random edits, judged by what the script really trained on and evaluated.

WLAB_TEST_LOOPS sets the number of seeds.
"""

import copy
import itertools
import os
import random
from contextlib import suppress
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from harness import bits
from loops import ids_in
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from witnessed import (
    CLASSES,
    SIZE,
    Items,
    Witness,
    X,
    Y,
    blobs,
    check_records,
    copied,
    discovered,
    epochs,
    loader_of,
    prefetched,
    without_none,
)

import wlab

SEEDS = int(os.environ.get("WLAB_TEST_LOOPS", "3"))
HELD_OUT = TensorDataset(*blobs(40, seed=1))
HIDDEN = 2  # layers
PLAIN_STEPS = 20


def rebuilt(make):
    return itertools.chain.from_iterable(loader_of(make()) for _ in itertools.count())


def rebuilt_subsets():
    orders = itertools.chain([range(SIZE)], (torch.randperm(SIZE).tolist() for _ in itertools.count()))
    return rebuilt(lambda: Subset(TensorDataset(X, Y), next(orders)))


def each_step_anew(loader):
    return (next(iter(loader)) for _ in itertools.count())


LOADERS = {
    "usual": lambda: epochs(loader_of()),
    "short last batch": lambda: epochs(DataLoader(TensorDataset(X, Y), 14, shuffle=True)),
    "drop_last": lambda: epochs(DataLoader(TensorDataset(X, Y), 14, shuffle=True, drop_last=True)),
    "own collate": lambda: epochs(loader_of(collate_fn=without_none)),
    "with index": lambda: (batch[:2] for batch in epochs(loader_of(Items(lambda i: (X[i], Y[i], i))))),
    "shifted": lambda: ((x, y - 1) for x, y in epochs(loader_of(TensorDataset(X, Y + 1)))),
    "rebuilt": lambda: rebuilt(lambda: TensorDataset(X, Y)),
    "subsets": rebuilt_subsets,
    "cycle": lambda: itertools.cycle(loader_of()),
    "prefetcher": lambda: prefetched(epochs(loader_of())),
    "each step anew": lambda: each_step_anew(loader_of()),
}


class Shape(NamedTuple):
    loader: str
    copies: bool
    accumulation: int
    clipping: bool
    ema: str | None
    mixup: float  # the share of steps
    loss: str
    evaluation: str | None
    optimizers: int
    rule: str

    @classmethod
    def random(cls, chance):
        choices = (
            list(LOADERS),
            [False, True],
            [1, 1, 2, 3],
            [False, True],
            [None, None, "module", "dict"],
            [0, 0, 0, 0.5, 1],
            ["torch", "torch", "smoothed", "focal"],
            [None, "no_grad", "inference_mode", "inline", "ema"],
            [1, 1, 2],
            ["sgd", "adamw"],
        )
        return cls(*map(chance.choice, choices))


class Script:
    def __init__(self, shape, seed):
        self.shape, self.seed, self.chance = shape, seed, random.Random(seed)
        self.losses, self.evaluations, self.snapshot = [], {}, None

    def __call__(self, steps=None):
        shape = self.shape
        torch.manual_seed(self.seed)
        layers = [nn.Linear(8, 12), nn.LayerNorm(12) if self.seed % 4 == 0 else nn.Identity(), nn.Tanh()]
        self.model = model = nn.Sequential(*layers, nn.Linear(12, 10), nn.ReLU(), nn.Linear(10, CLASSES))
        parts = [model] if shape.optimizers == 1 else [model[:3], model[3:]]
        rule = {"sgd": lambda p: torch.optim.SGD(p, 0.05, 0.9), "adamw": lambda p: torch.optim.AdamW(p, 0.01)}
        self.optimizers = optimizers = [rule[shape.rule](part.parameters()) for part in parts]
        del parts
        self.witness = witness = Witness(optimizers[0])
        optimizers[0].register_step_post_hook(self._stepped)
        self.ema = None
        if shape.ema:
            self.ema = copy.deepcopy(model if shape.ema == "module" else model.state_dict())
        held_out = DataLoader(HELD_OUT, 16)
        batches = LOADERS[shape.loader]()
        batches = copied(batches) if shape.copies else batches
        for turn in itertools.count(1):
            self.total = 0.0
            for x, y in itertools.islice(batches, shape.accumulation):
                loss = self._loss(x, y, witness.saw) / shape.accumulation
                self.total += loss.item()
                loss.backward()
            if shape.clipping:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()
            self._update_ema()
            if shape.evaluation and turn % 3 == 0:
                self._evaluate(DataLoader(HELD_OUT, 16) if shape.evaluation == "inline" else held_out)
            if turn == PLAIN_STEPS:
                self.snapshot = self._bits()
            if turn == steps:
                return

    def _bits(self):
        averaged = {name: tensor.tolist() for name, tensor in self.averaged().items()}
        return [bits(self.model, optimizer) for optimizer in self.optimizers], averaged, torch.get_rng_state().tolist()

    def _stepped(self, *_):
        if len(self.witness.steps) > len(self.losses):
            self.losses.append(self.total)

    def _criterion(self, scores, y):
        """Returns the batch's loss, and each sample's."""
        logs = scores.log_softmax(1)
        own = logs.gather(1, y[:, None])[:, 0]
        if self.shape.loss == "torch":
            return F.cross_entropy(scores, y), -own
        losses = -0.9 * own - 0.1 * logs.mean(1) if self.shape.loss == "smoothed" else -((1 - own.exp()) ** 2) * own
        return losses.mean(), losses

    def _loss(self, x, y, saw):
        if self.chance.random() >= self.shape.mixup:
            loss, losses = self._criterion(scores := self.model(x), y)
            saw(x, y, scores, losses)
            return loss
        share, partner = self.chance.uniform(0.3, 0.7), torch.randperm(len(x))
        scores = self.model(share * x + (1 - share) * x[partner])
        saw(x, y, mixed=True)
        return share * self._criterion(scores, y)[0] + (1 - share) * self._criterion(scores, y[partner])[0]

    def averaged(self):
        return self.ema.state_dict() if isinstance(self.ema, nn.Module) else self.ema or {}

    def _update_ema(self):
        weights = self.model.state_dict()
        for name, tensor in self.averaged().items():
            tensor.lerp_(weights[name], 0.2)

    def _evaluate(self, loader):
        model = self.ema if self.shape.evaluation == "ema" and self.shape.ema == "module" else self.model
        total = right = 0
        seen = []
        model.eval()
        with torch.inference_mode() if self.shape.evaluation == "inference_mode" else torch.no_grad():
            for x, y in loader:
                scores = model(x)
                total += F.cross_entropy(scores, y).item() * len(y)
                right += int((scores.argmax(1) == y).sum())
                seen += zip(ids_in(x), y.tolist())
        model.train()
        assert seen == list(enumerate(HELD_OUT.tensors[1].tolist()))
        figures = {"eval-loss": total / len(seen), "eval-acc": 100 * right / len(seen)}
        self.evaluations.setdefault(len(self.losses), []).append(figures)

    def linear(self, layer):
        return [module for module in self.model if isinstance(module, nn.Linear)][layer]

    def outputs(self):
        """Of the model, and of its average."""
        with torch.no_grad():
            states = filter(None, (self.model.state_dict(), self.averaged()))
            return torch.cat([torch.func.functional_call(self.model, dict(state), X) for state in states])


class Steering:
    """Makes edits, and keeps what they must bring about."""

    def __init__(self, run, script, chance):
        self.run, self.script, self.chance = run, script, chance
        self.denied, self.classes, self.rate = set(), Y.clone(), None
        self.frozen = set()  # pairs of a layer and a neuron's bias, which stays with the neuron through surgery
        self.saved = None
        self.restored = False

    def _neurons(self):
        layer = self.chance.randrange(HIDDEN)
        return layer, self.chance.sample(range(self.script.linear(layer).out_features), 2)

    def _biases(self, layer, neurons=slice(None)):
        return {(layer, bias) for bias in self.script.linear(layer).bias[neurons].tolist()}

    def freeze(self):
        layer, neurons = self._neurons()
        self.run.freeze(layer, neurons)
        self.frozen |= self._biases(layer, neurons)

    def prune(self):
        layer, neurons = self._neurons()
        if (width := self.script.linear(layer).out_features) > 6:
            gone = self._biases(layer, neurons)
            self.run.prune(layer, neurons)
            self.frozen -= gone - self._biases(layer)
            assert self.script.linear(layer + 1).in_features == width - 2

    def grow(self):
        before, width = self.script.outputs(), self.script.linear(1).out_features
        self.run.grow(1, 2)
        assert self.script.linear(1).out_features == width + 2
        assert self.script.outputs().allclose(before, atol=1e-4)

    def sort(self):
        before = self.script.outputs()
        self.run.sort(self.chance.randrange(HIDDEN), "weight_norm")
        assert self.script.outputs().allclose(before, atol=1e-4)

    def deny(self):
        ids = self.chance.sample(range(SIZE), self.chance.choice([1, 8]))
        if len(self.denied) < SIZE // 3:
            self.run.deny(ids)
            self.denied |= set(ids)

    def allow(self):
        ids = self.chance.sample(sorted(self.denied), len(self.denied) // 2)
        try:
            self.run.allow(ids)
            self.denied -= set(ids)
        except wlab.Refused as error:
            assert (self.script.shape.loader, error.code) == ("cycle", "batches_unmatched")

    def relabel(self):
        sample, label = self.chance.randrange(SIZE), self.chance.randrange(CLASSES)
        try:
            self.run.relabel(sample, label)
            self.classes[sample] = label
        except wlab.Refused:  # it may take a few steps to find the labels of a hand-written loss
            assert len(self.script.losses) < (1 if self.script.shape.loss == "torch" else 12)

    def set_lr(self):
        self.rate = self.chance.choice([0, 0.003, 0.02])
        self.run.set(lr=self.rate)

    def checkpoint(self):
        self.saved = self.run.checkpoint().checkpoint, self._weights(), set(self.frozen), self.rate

    def restore(self):
        if self.saved:
            checkpoint, weights, frozen, self.rate = self.saved
            self.run.restore(checkpoint)
            self.frozen, self.restored = set(frozen), True
            assert self._weights() == weights

    def _weights(self):
        return [bits(self.script.model, optimizer) for optimizer in self.script.optimizers]

    def read(self):
        run = self.run
        run.layers()
        run.neurons(0)
        run.samples()
        run.sample(self.chance.randrange(SIZE))
        run.doctor()
        run.prune(1, [0], dry_run=True)
        with suppress(wlab.Refused):
            run.suspects(top=3)

    def step(self):
        script, start, number = self.script, len(self.script.losses), self.chance.randint(1, 5)
        first_layer = script.linear(0).weight.clone()
        frozen_rows = self._frozen_rows()
        last = self.run.step(number).step
        assert len(script.losses) == start + number
        for row in script.witness.rows(start):
            assert row.id not in self.denied and row.label == self.classes[row.id]
        assert self._frozen_rows() == frozen_rows and len(frozen_rows) >= len(self.frozen)
        if len(self._biases(0) - self.frozen) > 2:
            assert script.linear(0).weight.equal(first_layer) == (self.rate == 0)
        shown = self.run.metrics()["train-loss"]
        assert [shown[step + 1] for step in range(last - number, last)] == pytest.approx(script.losses[start:], 1e-4)

    def _frozen_rows(self):
        rows = ((layer, self.script.linear(layer)) for layer in range(HIDDEN))
        return [
            weights
            for layer, linear in rows
            for weights, bias in zip(linear.weight.tolist(), linear.bias.tolist())
            if (layer, bias) in self.frozen
        ]

    def check(self):
        run, script = self.run, self.script
        assert {record.id for record in run.samples() if record.denied} == self.denied
        assert all(record.label in (None, self.classes[record.id]) for record in run.samples())
        if self.restored:  # the records and the steps have gone back, and the script's own have not
            return
        check_records(run, script.witness, self.classes, complete=False)
        metrics = run.metrics()
        for name in ("eval-loss", "eval-acc"):
            shown = metrics.get(name, {})
            assert shown.keys() >= {step for step in script.evaluations if step < len(script.losses)}
            for step, value in shown.items():
                assert any(value == pytest.approx(true[name], 1e-4) for true in script.evaluations[step])


EDITS = ("freeze", "prune", "grow", "sort", "deny", "allow", "relabel", "set_lr", "checkpoint", "restore", "read")


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_loop(seed, tmp_path):
    chance = random.Random(seed)
    print(shape := Shape.random(chance))
    plain, script = Script(shape, seed), Script(shape, seed)
    is_left_alone = seed % 3 == 0  # for its first steps
    if is_left_alone:
        plain(PLAIN_STEPS)
    with discovered(tmp_path, script) as run:
        steering = Steering(run, script, chance)
        if is_left_alone:
            while script.snapshot is None:
                steering.read()
                steering.step()
            assert script.snapshot == plain.snapshot
            steering.check()
        for _ in range(8):
            for edit in chance.choices(EDITS, k=chance.randint(1, 3)):
                getattr(steering, edit)()
            steering.step()
        steering.check()
