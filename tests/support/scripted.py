"""A user's own loop that is made of a few functions, and steered step by step."""

import itertools
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from loops import Background, data
from torch import nn
from torch.utils.data import DataLoader

import wlab

X = data(16).tensors[0]


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(8, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 10), nn.Tanh(), nn.Linear(10, 3)
    )


@contextmanager
def scripted(folder, model, optimizer, after_step=lambda step: None, stepper=None, **options):
    """Yields a client of the paused run. The script's other objects are those in the closure of `after_step`."""
    runs, loader = [], DataLoader(data(), 8)

    def work():
        with wlab.attach(model, optimizer, loader, port=0, run_dir=folder, paused=True, **options) as run:
            runs.append(run)
            steps = itertools.count(1)
            while True:
                for x, y in loader:
                    model.zero_grad()
                    F.cross_entropy(model(x), y).backward()
                    (stepper or optimizer).step()
                    after_step(next(steps))

    with Background(work, lambda: runs and runs[0]) as client:
        yield client


class Lookahead(torch.optim.Optimizer):
    """It keeps the slow weights in the base optimizer's state, or with `own_state` in its own."""

    def __init__(self, base, own_state=False):
        self.base, self.param_groups, self.defaults = base, base.param_groups, base.defaults
        self.state, self.own_state, self.steps = {}, own_state, 0

    def zero_grad(self, set_to_none=True):
        self.base.zero_grad()

    @torch.no_grad()
    def step(self, closure=None):
        self.base.step()
        self.steps += 1
        for fast in (p for group in self.param_groups for p in group["params"] if self.steps % 3 == 0):
            state = self.state.setdefault(fast, {}) if self.own_state else self.base.state[fast]
            fast.copy_(state.setdefault("slow_buffer", fast.clone()).lerp_(fast, 0.5))
