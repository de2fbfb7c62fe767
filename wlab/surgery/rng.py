"""Captures, restores and seeds the global RNG state of torch, NumPy and `random`."""

import ctypes
import hashlib
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

CPU = torch.device("cpu")


class _NumpyRNG:
    """Reads and writes NumPy's global RNG state.

    Reading it costs a twentieth of a small training step, and few models use it. So the last reading is reused for as
    long as the generator's memory is unchanged.
    """

    _MT19937_BYTES = 625 * 4

    def __init__(self) -> None:
        self._last: tuple[bytes, Any] = (b"", None)
        self._generator: Any = None
        self._memory: Any = None

    def get(self) -> Any:
        generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if type(generator) is not np.random.MT19937:
            return np.random.get_state(legacy=False)
        if generator is not self._generator:
            self._generator, self._memory = generator, _memory_view(generator.ctypes.state_address, self._MT19937_BYTES)
        memory = self._memory.raw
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


class _PythonRNG:
    """Reads the RNG state of `random`, with the same cache. CPython keeps the state inside the generator object."""

    def __init__(self) -> None:
        self._object: Any = random.getstate.__self__  # type: ignore[attr-defined]
        self._last: tuple[object, tuple[Any, ...]] = (None, ())
        start, end = object.__basicsize__, random.Random.__bases__[0].__basicsize__
        known = sys.implementation.name == "cpython" and end - start >= 625 * 4
        self._memory = _memory_view(id(self._object) + start, end - start) if known else None

    def get(self) -> tuple[Any, ...]:
        if self._memory is None:
            return random.getstate()
        if (now := (self._memory.raw, self._object.gauss_next)) != self._last[0]:
            self._last = now, random.getstate()
        return self._last[1]


def _memory_view(address: int, size: int) -> Any:
    """A live view of raw memory. It must only be read."""
    return (ctypes.c_char * size).from_address(address)


_numpy, _python = _NumpyRNG(), _PythonRNG()


class RNGState(NamedTuple):
    torch_cpu: torch.Tensor
    numpy: Any
    python: tuple[Any, ...]
    accelerator: torch.Tensor | None

    @classmethod
    def capture(cls, device: torch.device = CPU) -> "RNGState":
        accelerator = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        return cls(torch.default_generator.get_state(), _numpy.get(), _python.get(), accelerator)

    def to_tuple(self) -> tuple[Any, ...]:
        """The state in the form that a checkpoint stores."""
        return self.torch_cpu, self.numpy, self.python, self.accelerator

    @classmethod
    def from_tuple(cls, stored: tuple[Any, ...]) -> "RNGState":
        return cls(torch_cpu=stored[0], numpy=stored[1], python=stored[2], accelerator=stored[3])

    def restore(self, device: torch.device = CPU) -> None:
        torch.default_generator.set_state(self.torch_cpu)
        _numpy.set(self.numpy)
        random.setstate(self.python)
        if self.accelerator is not None and device.type != "cpu":
            module = torch.get_device_module(device)
            # Setting CUDA's state makes cuDNN reseed the dropout of a recurrent layer, even if it is the same state.
            if not torch.equal(module.get_rng_state(device), self.accelerator):
                module.set_rng_state(self.accelerator, device)


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed that depends on nothing but the key. Stored runs resume from these, so no key may ever change."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little") >> 1


def seed_rngs(seed: int) -> None:
    """Seed torch's CPU generator, NumPy and `random`. `torch.manual_seed` would take a hundred times as long."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def built_for_accelerator() -> torch.device | None:
    try:
        return torch.accelerator.current_accelerator()
    except RuntimeError:  # a build of torch 2.6 for the CPU raises, where later ones give None
        return None


def _device_in_use() -> torch.device:
    """The accelerator if this process has begun to use it, since asking for its RNG state would initialise it."""
    device = built_for_accelerator()
    if (
        device is None
        or not getattr(torch.get_device_module(device), "is_initialized", torch.accelerator.is_available)()
    ):
        return CPU
    return device


@contextmanager
def fork_rng(seed: int | None = None, device: torch.device = CPU) -> Iterator[None]:
    """Restore the RNG state after the block. With `seed`, seed the CPU's RNGs first.

    The accelerator's is restored in any case, since a dataset may draw random numbers there.
    """
    device = _device_in_use() if device.type == "cpu" else device
    state = RNGState.capture(device)
    try:
        if seed is not None:
            seed_rngs(seed)
        yield
    finally:
        state.restore(device)
