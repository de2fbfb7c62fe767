"""The random number generators that the user's objects hold."""

import random
from types import SimpleNamespace

from wlab.surgery import user_generators


def test_a_generator_without_a_state_is_left_alone():
    dataset = SimpleNamespace(system=random.SystemRandom(), own=random.Random(0))
    with user_generators.preserved(user_generators.find(dataset)):
        drawn = dataset.own.random()
    assert dataset.own.random() == drawn
