"""Activations that a model keeps from one forward pass to the next, such as a recurrent layer's hidden state."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from wlab.surgery.isolation import own_attributes
from wlab.surgery.rollback.transaction import Transaction

Place = tuple[str, str, int]  # a module's path, the name of an attribute or buffer, and the index of a pytree leaf


def _attributes(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    for path, module in model.named_modules():
        yield from ((path, vars(module), name) for name in own_attributes(module))
        yield from ((path, module._buffers, name) for name in module._buffers)


def _leaves(value: object) -> list[Any]:
    small = not isinstance(value, list | dict) or len(value) <= 64  # a longer one is probably a log
    return tree_flatten(value)[0] if small else []


def tensors(model: nn.Module) -> dict[Place, Tensor]:
    return {
        (path, name, i): leaf
        for path, attributes, name in _attributes(model)
        for i, leaf in enumerate(_leaves(attributes[name]))
        if isinstance(leaf, Tensor)
    }


def replace(model: nn.Module, tx: Transaction, place: Place, tensor: Tensor) -> None:
    module, (_, name, leaf) = model.get_submodule(place[0]), place
    attributes = module._buffers if name in module._buffers else vars(module)
    leaves, structure = tree_flatten(attributes[name])
    leaves[leaf] = tensor
    tx.set_item(attributes, name, tree_unflatten(leaves, structure))
