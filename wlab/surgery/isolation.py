"""Runs the user's code without disturbing training: RNG state, weights, buffers and modes are restored afterwards."""

import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from wlab.surgery import user_generators
from wlab.surgery.layers import class_of
from wlab.surgery.rng import CPU, fork_rng
from wlab.surgery.weight_guard import weights_restored

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


def is_users(module: nn.Module) -> bool:
    """Whether the module's class comes from outside torch."""
    return not class_of(module).__module__.startswith("torch.")


def own_attributes(module: nn.Module) -> list[str]:
    """The names of the plain attributes that the user's code has given a module."""
    return [name for name in vars(module) if name not in _MODULE_ATTRIBUTES] if is_users(module) else []


class BufferBackup:
    """A copy of a model's buffers, and of the attributes of the user's own modules, which may hold state too.

    It is cheap enough to take at every step, and valid until a shape changes.
    """

    def __init__(self, model: nn.Module) -> None:
        self._places = [(m._buffers, name) for m in model.modules() for name in m._buffers]
        self._attributes = [(vars(module), vars(module)) for module in model.modules() if is_users(module)]
        self._buffers: list[torch.Tensor | None] = []
        self._live: list[torch.Tensor] = []
        self._copies: list[torch.Tensor] = []

    def save(self) -> None:
        if self._attributes:
            self._attributes = [(live, live.copy()) for live, _ in self._attributes]
        if not self._places:
            return
        current = [buffers[name] for buffers, name in self._places]
        if len(current) != len(self._buffers) or not all(map(operator.is_, current, self._buffers)):
            self._buffers = current  # a forward pass may assign a new tensor rather than write into the old one
            # Through .data, so that a live autograd graph sees no change.
            self._live = [b.data for b in current if b is not None and b.layout == torch.strided]
            self._live = [b for b in self._live if 0 not in b.stride()]  # an expanded constant cannot be written
            self._copies = [b.clone() for b in self._live]
        elif self._live:
            torch._foreach_copy_(self._copies, self._live)

    def restore(self) -> None:
        _restore_dicts(self._attributes)
        for (buffers, name), tensor in zip(self._places, self._buffers):
            buffers[name] = tensor
        if self._live:
            torch._foreach_copy_(self._live, self._copies)


def _restore_dicts(attributes: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
    for live, saved in attributes:
        live.update(saved)
        for name in live.keys() - saved.keys():
            del live[name]


def _unsynchronised(norm: nn.SyncBatchNorm, values: torch.Tensor) -> torch.Tensor:
    return nn.modules.batchnorm._BatchNorm.forward(norm, values)


@contextmanager
def preserve_state(model: nn.Module, device: torch.device = CPU) -> Iterator[None]:
    """Restore the RNG state, weights, buffers and module attributes, including train or eval mode, after the block.

    The items of dicts and lists in the user's own modules are restored too. Compiled code runs eagerly inside the
    block, so that hooks fire and nothing is recompiled.
    """
    buffers = BufferBackup(model)
    buffers.save()
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    values = (vars(module)[name] for module in model.modules() for name in own_attributes(module))
    containers: list[Any] = [(value, value.copy()) for value in values if type(value) in (dict, list)]
    generators = user_generators.preserved(user_generators.held_by(filter(is_users, model.modules())))
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm):  # the other ranks do not take part in this pass
            vars(module)["forward"] = partial(_unsynchronised, module)
    try:
        with weights_restored(model), fork_rng(device=device), generators, torch.compiler.set_stance("force_eager"):
            yield
    finally:
        buffers.restore()
        _restore_dicts(attributes)
        for live, saved in containers:
            if type(live) is dict:
                _restore_dicts([(live, saved)])
            else:
                live[:] = saved


@contextmanager
def keeping_graphs_valid(model: nn.Module) -> Iterator[None]:
    """A dry run puts the weights back. A script's run may open after a forward pass, whose graph must survive that."""
    with ExitStack() as stack:
        for tensor in (*model.parameters(), *model.buffers()):
            if not tensor.is_inference():
                stack.enter_context(torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor))
        yield
