"""Matches stored optimizer state by parameter name, since a script may add groups and replace its optimizers."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from wlab.surgery.optimizers.combined import parts_of, trained_by
from wlab.surgery.optimizers.loading import load_in_place, with_tensors_loaded
from wlab.surgery.optimizers.wrapped import innermost
from wlab.surgery.rollback.transaction import ABSENT, Transaction
from wlab.text import Note

Layout = list[dict[str, Any]]  # for each parameter group, its optimizer's "class" and its parameters' "names"
_NOT_LOADED = ("params", "param_names", "lr")  # the script's scheduler is not rewound, so its learning rate stays
_NUMBERED = " of optimizer "


class _Keys:
    """Gives a parameter's name the first time. For a further optimizer that has it too, a number is added."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def next_for(self, name: str) -> str:
        self._counts[name] += 1
        return name if self._counts[name] == 1 else f"{name}{_NUMBERED}{self._counts[name]}"


def name_in(key: str) -> str:
    return key.partition(_NUMBERED)[0]


class NamedOptimizerState:
    def __init__(self) -> None:
        # By key, the "class" and the "state" of stored parameters that no optimizer trains yet.
        self.waiting: dict[str, dict[str, Any]] = {}

    def load(self, tx: Transaction, optimizer: Optimizer, saved: dict[str, Any], named: dict[str, Tensor]) -> None:
        """`saved` is a network's state dict. A parameter that it has no state for starts afresh."""
        names = {tensor: name for name, tensor in named.items()}
        entries, keys = _entries(saved, optimizer, named), _Keys()
        for place, part in enumerate(_parts(optimizer)):
            own = part.state_dict()
            kind = type(part).__name__
            # State that belongs to no parameter has a key that is no number.
            source = saved["optimizer"] if place == 0 and not lost_state(optimizer, saved, named) else own
            state = {key: value for key, value in source["state"].items() if not isinstance(key, int)}
            for group, packed in zip(part.param_groups, own["param_groups"]):
                settings: dict[str, Any] = {}
                for parameter, number in zip(group["params"], packed["params"]):
                    entry = entries.pop(keys.next_for(names[parameter]), None)
                    if entry is None or entry["class"] != kind:
                        entry = {"state": {}}
                    settings = settings or entry.get("settings", {})
                    if values := entry["state"] or _first_state(part, group, parameter):
                        state[number] = values
                packed.update({k: v for k, v in settings.items() if k not in _NOT_LOADED and _is_plain(v)})
            rates = [group["lr"] for group in part.param_groups]
            load_in_place(tx, part, own | {"state": state})
            for group, lr in zip(part.param_groups, rates):
                group["lr"] = lr  # the same object, since it may be a tensor
        waiting = {
            name: {"class": entry["class"], "state": with_tensors_loaded(entry["state"])}
            for name, entry in entries.items()
            if entry["state"]
        }
        tx.set_attribute(self, "waiting", waiting)

    def hand_over(self, tx: Transaction, optimizer: Optimizer, named: dict[str, Tensor]) -> None:
        """Give the waiting state to the parameters that the optimizer has gained."""
        names, keys = {tensor: name for name, tensor in named.items()}, _Keys()
        for part in _parts(optimizer):
            for parameter in trained_by(part):
                if entry := self.waiting.get(key := keys.next_for(names[parameter])):
                    tx.set_item(self.waiting, key, ABSENT)
                    if entry["class"] == type(part).__name__ and _fits(entry["state"], parameter):
                        tx.set_item(part.state, parameter, entry["state"])


def layout_of(optimizer: Optimizer, named: dict[str, Tensor]) -> Layout:
    names = {tensor: name for name, tensor in named.items()}
    return [
        {"class": type(part).__name__, "names": [names[parameter] for parameter in group["params"]]}
        for part in _parts(optimizer)
        for group in part.param_groups
    ]


def lost_state(optimizer: Optimizer, saved: dict[str, Any], named: dict[str, Tensor]) -> list[str]:
    """A note for each class of optimizer whose stored state the script's present optimizer cannot use."""
    now, stored = _classes(layout_of(optimizer, named)), _classes(saved.get("optimizer_layout", []))
    changes = dict.fromkeys((kind, now[key]) for key, kind in stored.items() if now.get(key, kind) != kind)
    return [
        Note(
            f"The checkpoint has the state of {old}, and the script now uses {new}. "
            f"The weights come back, but the optimizer state does not: {new} starts afresh.",
            "optimizer_state_not_restored",
        )
        for old, new in changes
    ]


def _classes(layout: Layout) -> dict[str, str]:
    keys = _Keys()
    return {keys.next_for(name): group["class"] for group in layout for name in group["names"]}


def _parts(optimizer: Optimizer) -> list[Optimizer]:
    return [innermost(part) for part in parts_of(optimizer)]


def _entries(saved: dict[str, Any], optimizer: Optimizer, named: dict[str, Tensor]) -> dict[str, dict[str, Any]]:
    """The stored class, state and group settings of each parameter. Without a stored layout, they go by position."""
    groups, states = saved["optimizer"]["param_groups"], saved["optimizer"]["state"]
    entries = dict(saved.get("optimizer_waiting", {}))
    first, keys = 0, _Keys()
    for group, layout in zip(groups, saved.get("optimizer_layout") or layout_of(optimizer, named)):
        if len(layout["names"]) == len(group["params"]):
            for number, name in enumerate(layout["names"], first):
                entry = {"class": layout["class"], "state": states.get(number, {}), "settings": group}
                entries[keys.next_for(name)] = entry
        first += len(group["params"])
    return entries


def _is_plain(setting: object) -> bool:
    """A setting such as a function cannot be stored, so the group keeps its own."""
    if isinstance(setting, tuple | list):
        return all(map(_is_plain, setting))
    return isinstance(setting, int | float | str | Tensor | None)


def _fits(state: dict[str, Any], parameter: Tensor) -> bool:
    """Factored state, such as Adafactor's, does not follow a change of shape while it waits."""
    tensors = [value for value in state.values() if isinstance(value, Tensor) and value.ndim == parameter.ndim]
    return all(ours in (1, theirs) for tensor in tensors for ours, theirs in zip(tensor.shape, parameter.shape))


def _first_state(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    """Adagrad makes its state when it is built. Other optimizers make it at a parameter's first update."""
    if not isinstance(optimizer, torch.optim.Adagrad):
        return {}
    return {"step": torch.tensor(0.0), "sum": torch.full_like(parameter, group["initial_accumulator_value"])}
