"""Tells plain data from containers that may lead to weights. It runs none of the objects' own code.

It takes a whole level of objects at a time through the garbage collector's functions, so it needs no Python code for
each of them. Numbers, texts and arrays are not tracked by the collector, and drop out at once.
"""

import gc
from collections import deque
from itertools import chain, compress, repeat
from operator import getitem, is_
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.utils.data import DataLoader, Dataset

MAX_ITEMS = 10_000  # a longer container holds data
MAX_OPENED = 256  # of the items of one list, as in a replay buffer. The last ones are opened
CLOSED = (str, bytes, int, float, type(None), type, ModuleType, DataLoader, Dataset, ScriptModule)
_CONTAINERS = (dict, list, tuple, deque, set, frozenset)


def may_lead_to_weights(container: object, depth: int) -> bool:
    """False if no tensor and no module is within `depth` steps of it."""
    level, seen = gc.get_referents(container), {id(container)}
    if type(container) is list and not any(issubclass(kind, Tensor) for kind in set(map(type, level))):
        level = container[-MAX_OPENED:]
    for _ in range(2 * depth):  # an attribute may take two steps, by way of `__dict__`
        level = list(filter(gc.is_tracked, level))
        kinds = {kind for kind in set(map(type, level)) if not issubclass(kind, CLOSED)}
        if any(issubclass(kind, Tensor | nn.Module) for kind in kinds):
            return True
        if not kinds:
            break
        by_id = dict(zip(map(id, level), level))
        fresh = list(map(by_id.__getitem__, by_id.keys() - seen))
        seen.update(by_id)
        types, level = list(map(type, fresh)), []
        for kind in kinds:
            level += _inside(kind, list(compress(fresh, map(is_, types, repeat(kind)))))
    return False


def _inside(kind: type, objects: list[Any]) -> list[Any]:
    if kind is FunctionType:  # without its globals
        return [function.__closure__ for function in objects]
    if kind in _CONTAINERS:
        objects = list(compress(objects, map(MAX_ITEMS.__ge__, map(len, objects))))
    if kind is list:
        return list(chain.from_iterable(map(getitem, objects, repeat(slice(-MAX_OPENED, None)))))
    return gc.get_referents(*objects)
