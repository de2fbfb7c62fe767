"""The snapshots of a step's RNG state, against a program that takes none."""

import random

import numpy as np
import pytest
import torch

from wlab.engine.training.rng_snapshots import RNGSnapshots
from wlab.surgery import rng
from wlab.surgery.rng import CPU, fork_rng, seed_rngs

DRAWS = [
    random.random,
    lambda: random.gauss(0, 1),
    lambda: random.getrandbits(32 * 624),  # a whole table, so that the position is the same again
    lambda: random.seed(7),
    np.random.rand,
    np.random.randn,
    lambda: np.random.rand(312).sum(),
    lambda: np.random.seed(7),
    lambda: torch.rand(()).item(),
]


def trained(plan, before_step):
    with fork_rng(0):
        drawn = []
        for draws in plan:
            before_step()
            drawn += [draw() for draw in draws]
        return [*drawn, random.random(), np.random.rand()]


@pytest.mark.parametrize("loads", [False, True])
def test_a_model_that_seldom_draws_gets_the_same_numbers(loads):
    chooser = random.Random(0)
    for _ in range(40):
        plan = [chooser.choices(DRAWS, k=2 * (chooser.random() < 0.1)) for _ in range(80)]

        def before_step(snapshots=RNGSnapshots()):  # noqa: B008
            state = snapshots.capture(CPU)
            if loads:
                seed_rngs(1)
                state.restore()

        assert trained(plan, before_step) == trained(plan, list)


def test_states_that_stay_the_same_are_not_read_again(monkeypatch):
    snapshots, reads, read = RNGSnapshots(), [], rng._numpy_state
    with fork_rng(0):
        monkeypatch.setattr(rng, "_numpy_state", lambda: reads.append(None) or read())
        for _ in range(50):
            snapshots.capture(CPU)
    assert len(reads) == 3


def test_another_kind_of_generator_is_left_alone():
    snapshots, usual = RNGSnapshots(), np.random.get_bit_generator()
    with fork_rng(0):
        for _ in range(5):
            snapshots.capture(CPU)
        np.random.set_bit_generator(np.random.PCG64(1))
        try:
            for _ in range(10):
                snapshots.capture(CPU)
            assert np.random.rand() == np.random.RandomState(np.random.PCG64(1)).rand()
        finally:
            np.random.set_bit_generator(usual)
