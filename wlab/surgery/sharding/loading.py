"""Gives a rank its own shard of a checkpoint's tensors, however many ranks have written them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wlab.surgery.sharding.shards import block_of, is_sharded, replicated_beside, sharded_like
from wlab.surgery.stored_tensors import StoredTensor, Values, loaded, read


def own_part(values: Values, template: Tensor) -> Tensor:
    """The part of these values that this rank has of `template`, to copy from."""
    block = block_of(template)
    if isinstance(values, StoredTensor) and values.read_block:
        return values.read_block(block)
    return read(values)[block]


@dataclass(frozen=True)
class _Unplaced:
    """Passes through the optimizer's `load_state_dict` untouched, since it is no tensor."""

    values: Values


def held_back(state: Any) -> Any:
    """One parameter's optimizer state, with the tensors that `place` will load."""
    if not isinstance(state, dict):
        return state
    return {k: _Unplaced(v) if isinstance(v, Tensor | StoredTensor) and v.ndim else v for k, v in state.items()}


def place(state: dict[str, Any], parameter: Tensor | None) -> None:
    """Load the tensors that were held back, sharded like their parameter."""
    for key, value in state.items():
        if isinstance(value, _Unplaced):
            state[key] = _placed(value.values, parameter)


def _placed(values: Values, parameter: Tensor | None) -> Tensor:
    if parameter is None or not is_sharded(parameter):
        return loaded(values, None if parameter is None else parameter.device)
    if values.shape != parameter.shape:  # factored state, such as Adafactor's
        return replicated_beside(parameter, loaded(values, parameter.device))
    shard = own_part(values, parameter).to(parameter.device, copy=True, memory_format=torch.contiguous_format)
    return sharded_like(parameter, shard)
