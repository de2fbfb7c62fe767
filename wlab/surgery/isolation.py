"""Running user code without disturbing training: random streams, buffers and modes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from wlab.surgery.rng import CPU, fork_rng

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_COPIED_BYTES = 2**28  # of a larger model, only the modules known to write to their weights are copied


def is_users(module: nn.Module) -> bool:
    return not type(module).__module__.startswith("torch.")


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
        self._held: list[torch.Tensor | None] = []
        self._live: list[torch.Tensor] = []
        self._copies: list[torch.Tensor] = []

    def save(self) -> None:
        self._attributes = [(live, live.copy()) for live, _ in self._attributes]
        held = [buffers[name] for buffers, name in self._places]
        if len(held) != len(self._held) or any(a is not b for a, b in zip(held, self._held)):
            self._held = held  # a forward pass may assign a new tensor rather than write into the old one
            # Through .data, so that a graph which is still alive sees no change.
            self._live = [b.data for b in held if b is not None and b.layout == torch.strided]
            self._live = [b for b in self._live if 0 not in b.stride()]  # an expanded constant cannot be written
            self._copies = [b.clone() for b in self._live]
        elif self._live:
            torch._foreach_copy_(self._copies, self._live)

    def restore(self) -> None:
        _put_back(self._attributes)
        for (buffers, name), tensor in zip(self._places, self._held):
            buffers[name] = tensor
        if self._live:
            torch._foreach_copy_(self._live, self._copies)


def _put_back(attributes: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
    for live, saved in attributes:
        live.update(saved)
        for name in live.keys() - saved.keys():
            del live[name]


def _parameters_at_risk(model: nn.Module) -> list[nn.Parameter]:
    """A forward pass may write to weights, as max_norm does, and so may `eval()`, as LoRA's merging does."""
    parameters = list(model.parameters())
    if sum(p.nbytes for p in parameters) <= _COPIED_BYTES:
        return parameters
    suspects = (m for m in model.modules() if type(m).train is not nn.Module.train or getattr(m, "max_norm", None))
    return list({id(p): p for module in suspects for p in module.parameters()}.values())


def _unsynchronised(norm: nn.SyncBatchNorm, values: torch.Tensor) -> torch.Tensor:
    return nn.modules.batchnorm._BatchNorm.forward(norm, values)


@contextmanager
def preserve_state(model: nn.Module, device: torch.device = CPU) -> Iterator[None]:
    """Put back the random streams, the weights, the buffers and each module's attributes, its mode among them.
    Of a dict or a list in the user's own modules it puts back the items.

    Compiled code runs eagerly inside, so that hooks fire and nothing is recompiled.
    """
    buffers = BufferBackup(model)
    buffers.save()
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    values = (vars(module)[name] for module in model.modules() for name in own_attributes(module))
    containers: list[Any] = [(value, value.copy()) for value in values if type(value) in (dict, list)]
    weights = [(p, p.data, p.data.clone()) for p in _parameters_at_risk(model)]
    for norm in (module for module in model.modules() if isinstance(module, nn.SyncBatchNorm)):
        vars(norm)["forward"] = partial(_unsynchronised, norm)  # the other ranks are not in this pass
    try:
        with fork_rng(device=device), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        buffers.restore()
        _put_back(attributes)
        for live, saved in containers:
            _put_back([(live, saved)]) if type(live) is dict else live.__setitem__(slice(None), saved)
        for parameter, data, copy in weights:
            data.copy_(copy)  # through .data, so that a graph which is still alive sees no change
            if parameter.data_ptr() != data.data_ptr():
                parameter.data = data
