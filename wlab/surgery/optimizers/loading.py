"""Loads optimizer state in place. Wrappers and schedulers share an optimizer's groups and state, so those must stay."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from wlab.surgery.optimizers.combined import parts_of, trained_by
from wlab.surgery.optimizers.wrapped import innermost, nested
from wlab.surgery.rollback.transaction import Transaction, laid_out_like
from wlab.surgery.stored_tensors import StoredTensor, Values, fills_its_storage, loaded, memory_order, read


def load_in_place(tx: Transaction, optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """`load_state_dict`, keeping the `param_groups` list, its dicts and the `state` dict."""
    optimizer = innermost(optimizer)
    shared = [(part, part.state, part.param_groups) for part in map(innermost, parts_of(optimizer))]
    parameters = dict(enumerate(trained_by(optimizer)))
    placed = _place_tensors(tx, optimizer, saved["state"])
    states = {key: _for_torch(state, placed.get(key, {}), parameters.get(key)) for key, state in saved["state"].items()}
    try:
        optimizer.load_state_dict(saved | {"state": states})
        for part, state, groups in shared:
            _refill(tx, state, part.state)
            for group, new in zip(groups, part.param_groups):
                _refill(tx, group, new)
    finally:
        for part, state, groups in shared:
            vars(part).update(state=state, param_groups=groups)
    # load_state_dict casts state to its parameter's dtype.
    for i, parameter in parameters.items():
        for key, value in saved["state"].get(i, {}).items():
            if key in placed.get(i, ()):
                optimizer.state[parameter][key] = placed[i][key]
            elif _is_strided(value):
                state = optimizer.state[parameter]
                state[key] = read(value).to(state[key].device, copy=True)


def _is_strided(value: object) -> bool:
    return isinstance(value, StoredTensor) or (isinstance(value, Tensor) and value.layout == torch.strided)


def _place_tensors(tx: Transaction, optimizer: Optimizer, saved: dict[Any, Any]) -> dict[int, dict[str, Tensor]]:
    """Bring the saved state that has a value for each weight to the device, in the memory of the state it replaces."""
    parameters = trained_by(optimizer)
    live = [optimizer.state.get(parameter, {}) for parameter in parameters]
    addresses = Counter(map(_address, [*parameters, *(value for state in live for value in state.values())]))
    placed: dict[int, dict[str, Tensor]] = {}
    for i, (parameter, state) in enumerate(zip(parameters, live)):
        wanted = {k: v for k, v in saved.get(i, {}).items() if _is_strided(v) and v.ndim == parameter.ndim > 0}
        placed[i] = {}
        for key in [key for key, value in state.items() if isinstance(value, Tensor) and value.ndim]:
            if key in wanted and addresses[_address(state[key])] == 1 and _can_hold(state[key], wanted[key], parameter):
                tx.writable(state[key]).copy_(read(wanted.pop(key)))
                placed[i][key] = state[key]
            else:
                tx.drop_tensor(state, key)
        placed[i] |= {key: laid_out_like(parameter, values) for key, values in wanted.items()}
    return placed


def _address(value: object) -> object:
    """None for anything but a tensor that has a storage to itself."""
    return (value.device, value.data_ptr()) if isinstance(value, Tensor) and fills_its_storage(value) else None


def _can_hold(tensor: Tensor, values: Values, parameter: Tensor) -> bool:
    if not fills_its_storage(tensor) or tensor.requires_grad or tensor.is_inference():
        return False
    alike = (tensor.shape, tensor.dtype, tensor.device) == (values.shape, values.dtype, parameter.device)
    return alike and tensor.permute(memory_order(parameter)).is_contiguous()


def _for_torch(state: Any, placed: dict[str, Tensor], parameter: Tensor | None) -> Any:
    """One parameter's state for `load_state_dict`. A tensor that it would copy to another dtype is left empty."""
    if not isinstance(state, dict):
        return state
    rest = with_tensors_loaded({key: value for key, value in state.items() if key not in placed})
    given = {key: t if parameter is None or t.dtype == parameter.dtype else t[:0] for key, t in placed.items()}
    return state | rest | given


def with_tensors_loaded(state: dict[str, Any]) -> dict[str, Any]:
    return {key: loaded(value) if isinstance(value, StoredTensor) else value for key, value in state.items()}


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
