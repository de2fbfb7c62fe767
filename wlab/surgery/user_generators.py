"""Random number generators that the user's objects hold, which seeding the global RNGs does not reach."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_DEPTH = 6
_MAX_ITEMS = 64  # a longer list is data, not transforms


def find(*roots: object) -> list[Any]:
    """Find generators among the roots' attributes, recursively, and among the globals that their code names."""
    found = []
    seen = {id(np.random.mtrand._rand), id(torch.default_generator)}
    level = list(roots)
    for _ in range(_DEPTH):
        level, current = [], level
        for value in current:
            if id(value) not in seen:
                seen.add(id(value))
                if isinstance(value, _KINDS):
                    found.append(value)
                else:
                    level += _inside(value)
    return _with_state(found)


def held_by(modules: Iterable[torch.nn.Module]) -> list[Any]:
    """Those among their own attributes, and the globals of their `forward`. This is much quicker than `find`."""
    values: list[Any] = []
    kinds = set()
    for module in modules:
        values += vars(module).values()
        kinds.add(type(module))
    values += (value for kind in kinds for value in _inside(kind.forward))
    return _with_state(values)


def _with_state(values: list[Any]) -> list[Any]:
    """The generators among them. A SystemRandom can be neither seeded nor restored."""
    return [v for v in values if issubclass(type(v), _KINDS) and not isinstance(v, random.SystemRandom)]


def _inside(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | dict):
        if len(value) > _MAX_ITEMS:
            return []
        return list(value.values() if isinstance(value, dict) else value)
    if hasattr(value, "__code__") and hasattr(value, "__globals__"):
        named = (value.__globals__.get(name) for name in value.__code__.co_names)
        return [item for item in named if isinstance(item, _KINDS)]
    if isinstance(value, type | torch.Tensor | type(random)) or not hasattr(value, "__dict__"):
        return []
    methods = [getattr(type(value), name, None) for name in ("__getitem__", "__iter__", "__call__", "forward")]
    return [*vars(value).values(), *methods]


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


@contextmanager
def preserved(generators: list[Any]) -> Iterator[None]:
    """Restore the state of these generators on leaving the block."""
    states = [_state(generator) for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif isinstance(generator, random.Random):
                generator.setstate(state)
            else:
                generator.set_state(state)


def seed(generators: list[Any], number: int) -> None:
    for i, generator in enumerate(generators, 1):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(number + i).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(number + i)
        else:
            generator.seed((number + i) % 2**32)
