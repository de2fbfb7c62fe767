"""Loads optimizer state in place. Wrappers and schedulers share an optimizer's groups and state, so those must stay."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from wlab.surgery.combined_optimizer import parts_of, trained_by
from wlab.surgery.transaction import Transaction, laid_out_like
from wlab.surgery.wrapped_optimizers import innermost, nested


def load_in_place(tx: Transaction, optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """`load_state_dict`, keeping the `param_groups` list, its dicts and the `state` dict."""
    optimizer = innermost(optimizer)
    shared = [(part, part.state, part.param_groups) for part in map(innermost, parts_of(optimizer))]
    try:
        optimizer.load_state_dict(saved)
        for part, state, groups in shared:
            _refill(tx, state, part.state)
            for group, loaded in zip(groups, part.param_groups):
                _refill(tx, group, loaded)
    finally:
        for part, state, groups in shared:
            vars(part).update(state=state, param_groups=groups)
    # load_state_dict casts state to its parameter's dtype and loses its memory order.
    for i, parameter in enumerate(trained_by(optimizer)):
        for key, value in saved["state"].get(i, {}).items():
            if isinstance(value, Tensor) and value.layout == torch.strided:
                state = optimizer.state[parameter]
                alike = value.ndim == parameter.ndim > 0
                state[key] = laid_out_like(parameter, value) if alike else value.to(state[key].device, copy=True)


def wrappers_of(optimizer: Optimizer) -> list[Optimizer]:
    return [wrapper for part in parts_of(optimizer) for wrapper in nested(part)[:-1]]


def wrapper_states(optimizer: Optimizer, named: dict[str, Tensor]) -> list[dict[str, Any]]:
    """What each wrapper keeps for itself: its counters, and its state by the name of each parameter."""
    return [
        {
            "class": type(wrapper).__name__,
            "counters": {name: value for name, value in vars(wrapper).items() if type(value) is int},
            "state": {name: state[tensor] for name, tensor in named.items() if tensor in state},
        }
        for wrapper in wrappers_of(optimizer)
        for state in [own_state(wrapper)]
    ]


def load_wrapper_states(
    tx: Transaction, optimizer: Optimizer, saved: list[dict[str, Any]], named: dict[str, Tensor]
) -> None:
    left = list(saved)
    for wrapper in wrappers_of(optimizer):
        place = next((i for i, stored in enumerate(left) if stored["class"] == type(wrapper).__name__), None)
        if place is None:
            continue
        stored = left.pop(place)
        for name, value in stored["counters"].items():
            tx.set_item(vars(wrapper), name, value)
        _refill(tx, own_state(wrapper), {named[name]: s for name, s in stored["state"].items() if name in named})


def own_state(wrapper: Optimizer) -> dict[Any, Any]:
    """A wrapper's `state`, unless that is only another name for the inner optimizer's."""
    state = vars(wrapper).get("state")
    return state if isinstance(state, dict) and state is not innermost(wrapper).state else {}


def _refill(tx: Transaction, live: dict[Any, Any], items: dict[Any, Any]) -> None:
    tx.on_rollback(partial(_replace_items, live, dict(live)))
    _replace_items(live, dict(items))


def _replace_items(live: dict[Any, Any], items: dict[Any, Any]) -> None:
    live.clear()
    live.update(items)
