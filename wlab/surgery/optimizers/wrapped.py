"""Looks inside optimizers that wrap another one, such as Lookahead and SAM."""

from typing import Any

from torch.optim import Optimizer


def nested(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, the one that it wraps, and so on. The last one makes the update."""
    found = [optimizer]
    while inner := [value for value in vars(found[-1]).values() if _wraps(found[-1], value) and value not in found]:
        found.append(inner[0])
    return found


def innermost(optimizer: Optimizer) -> Optimizer:
    return nested(optimizer)[-1]


def _wraps(outer: Optimizer, inner: Any) -> bool:
    """One that has only some of the parameters, as in a sharded optimizer, is not wrapped."""
    if not issubclass(type(inner), Optimizer):
        return False
    return inner.param_groups is outer.param_groups or group_sizes(inner) == group_sizes(outer)


def group_sizes(optimizer: Optimizer) -> list[int]:
    return [len(group["params"]) for group in optimizer.param_groups]
