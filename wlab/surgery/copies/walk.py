"""A bounded walk over the objects that some variables lead to. It runs none of the objects' own code."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from wlab import frames
from wlab.surgery.copies.sifting import CLOSED, MAX_ITEMS, MAX_OPENED, may_lead_to_weights

Variables = Iterable[tuple[str, object]]

MAX_OBJECTS = 100_000
MAX_DEPTH = 10  # a step from a module to its child does not count
_SIFTED_ITEMS = 8  # a longer container is left out if it leads to no weights
_LATE_ITEMS = 64  # a longer one is opened after all others, so that data does not use up MAX_OBJECTS ahead of a copy
_CONTAINERS: tuple[Any, ...] = (dict, list, tuple, deque)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


class Holder(NamedTuple):
    name: str  # an expression for it, such as `trainer.ema.shadow`
    value: Any
    parent: "Holder | None" = None
    depth: int = 0

    def words(self) -> set[str]:
        """The words in the end of its name, and in the names of its class and of its owner's."""
        steps = [step for step in re.split(r"[.\[]", self.name) if _WORD.search(step)]
        classes = [type(self.value).__name__, type(self.owner).__name__]
        return words_in(" ".join(steps[-2:] + classes))

    @property
    def owner(self) -> object:
        """The nearest object above it that is no plain container."""
        holder = self.parent
        while holder and is_a(holder.value, _CONTAINERS):
            holder = holder.parent
        return holder.value if holder else None


def words_in(text: str) -> set[str]:
    return {word.lower() for word in _WORD.findall(text)}


def is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    """`isinstance` without asking the object, since a proxy would run code or raise."""
    return issubclass(type(value), kinds)


def attributes_of(value: object) -> dict[str, Any]:
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return dict(attributes) if is_a(attributes, dict) else {}


def walk(variables: Variables) -> list[Holder]:
    """Each object once, under its shortest name that passes through no long container."""
    found: list[Holder] = []
    seen: set[int] = set()
    waiting: deque[Holder] = deque()
    late: deque[Holder] = deque()

    def add(holder: Holder) -> None:
        if id(holder.value) in seen or is_a(holder.value, CLOSED):
            return
        seen.add(id(holder.value))
        length = _length_of(holder.value)
        if not _SIFTED_ITEMS < length <= MAX_ITEMS or may_lead_to_weights(holder.value, MAX_DEPTH):
            found.append(holder)
            (late if length > _LATE_ITEMS else waiting).append(holder)

    for name, value in variables:
        add(Holder(name, value))
    while (waiting or late) and len(found) <= MAX_OBJECTS:
        holder = (waiting or late).popleft()
        if holder.depth < MAX_DEPTH and not is_a(holder.value, Tensor):
            for step, value in _inside(holder.value):
                child = is_a(holder.value, nn.Module) and is_a(value, nn.Module)
                add(Holder(holder.name + step, value, holder, holder.depth if child else holder.depth + 1))
    return found


def _length_of(value: Any) -> int:
    """0 for anything but a dict or a sequence."""
    if not is_a(value, _CONTAINERS):
        return 0
    return int(next(kind for kind in _CONTAINERS if is_a(value, kind)).__len__(value))


def items_of(value: Any) -> list[tuple[Any, Any]]:
    """The keys and items of a dict, or the positions and items of a sequence. Nothing for any other object."""
    if is_a(value, dict):
        return list(dict.items(value)) if dict.__len__(value) <= MAX_ITEMS else []
    kinds: tuple[Any, ...] = (list, tuple, deque)
    for kind in kinds:
        if is_a(value, kind) and kind.__len__(value) <= MAX_ITEMS:
            return list(enumerate(list(kind.__iter__(value))))
    return []


def _inside(value: Any) -> Iterator[tuple[str, object]]:
    items = items_of(value)
    if is_a(value, dict):
        for place, (key, item) in enumerate(items):
            yield f"[{key!r}]" if type(key) in (str, int) else f"[key {place}]", item
    else:
        yield from ((f"[{place}]", item) for place, item in items[-MAX_OPENED:])
    if type(value) is FunctionType:
        if not value.__code__.co_filename.startswith(frames.PACKAGE):  # a decorator of torch may hide the user's own
            yield from _closure(value)
    elif type(value) is MethodType:
        yield ".__self__", value.__self__
    elif type(value) is partial:
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif not _is_wlabs(type(value)):
        attributes = attributes_of(value)
        if is_a(value, nn.Module):
            attributes |= attributes.pop("_modules", {})
            attributes = {k: v for k, v in attributes.items() if k not in ("_parameters", "_buffers")}
        for name, item in attributes.items():
            if not is_a(item, dict) or dict.__len__(item):  # each module has a dozen empty dicts of hooks
                yield f".{name}", item


def _is_wlabs(kind: type) -> bool:
    module = str(kind.__module__)
    return module.startswith("wlab.") and not module.startswith("wlab.examples")


def _closure(function: FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            yield f".{name}", cell.cell_contents
        except ValueError:  # the variable has no value yet
            continue
