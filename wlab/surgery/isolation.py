"""Running user code without disturbing training: random streams, buffers and modes."""

import ctypes
import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

CPU = torch.device("cpu")
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_COPIED_BYTES = 2**28  # of a larger model, only the modules known to write to their weights are copied


class _NumpyStream:
    """NumPy's global state. Reading it costs a twentieth of a small step, and few models draw on it, so the last
    reading is reused for as long as the generator's memory is unchanged."""

    _MT19937_BYTES = 625 * 4

    def __init__(self) -> None:
        self._last: tuple[bytes, Any] = (b"", None)

    def get(self) -> Any:
        generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if type(generator) is not np.random.MT19937:
            return np.random.get_state(legacy=False)
        memory = ctypes.string_at(generator.ctypes.state_address, self._MT19937_BYTES)
        seen, state = self._last
        if memory != seen or state["has_gauss"]:  # a spare normal deviate is used up without touching that memory
            state = np.random.get_state(legacy=False)
            state["state"]["key"] = state["state"]["key"].tolist()  # NumPy takes a list back several times faster
            self._last = memory, state
        return state

    def set(self, state: Any) -> None:
        if state["has_gauss"]:
            self._last = b"", None
        np.random.set_state(state)


_numpy = _NumpyStream()


class RandomState(NamedTuple):
    torch_cpu: torch.Tensor
    numpy: Any
    python: tuple[Any, ...]
    accelerator: torch.Tensor | None

    @classmethod
    def capture(cls, device: torch.device = CPU) -> "RandomState":
        accelerator = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        return cls(torch.default_generator.get_state(), _numpy.get(), random.getstate(), accelerator)

    def restore(self, device: torch.device = CPU) -> None:
        torch.default_generator.set_state(self.torch_cpu)
        _numpy.set(self.numpy)
        random.setstate(self.python)
        if self.accelerator is not None and device.type != "cpu":
            torch.get_device_module(device).set_rng_state(self.accelerator, device)


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed that depends on nothing but the key."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little") >> 1


def seed_streams(seed: int) -> None:
    """Seed torch's CPU generator, NumPy and `random`. `torch.manual_seed` would take a hundred times as long."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def private_random(seed: int | None = None, device: torch.device = CPU) -> Iterator[None]:
    """Whatever is drawn inside is not missed outside."""
    state = RandomState.capture(device)
    try:
        if seed is not None:
            seed_streams(seed)
        yield
    finally:
        state.restore(device)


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
def undisturbed(model: nn.Module, device: torch.device = CPU) -> Iterator[None]:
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
        with private_random(device=device), torch.compiler.set_stance("force_eager"):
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
