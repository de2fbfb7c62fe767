"""Captures, restores and seeds the global RNG state of torch, NumPy and `random`."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

CPU = torch.device("cpu")


def _numpy_state() -> Any:
    state = np.random.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":
        state["state"]["key"] = state["state"]["key"].tolist()  # NumPy takes a list back several times faster
    return state


class RNGState(NamedTuple):
    torch_cpu: torch.Tensor
    numpy: Any  # this and the next are None if only torch's state was captured
    python: tuple[Any, ...] | None
    accelerator: torch.Tensor | None

    @classmethod
    def capture(cls, device: torch.device = CPU, *, only_torch: bool = False) -> "RNGState":
        """The states of NumPy and `random` take fifty times as long to read as torch's."""
        accelerator = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        if only_torch:
            return cls(torch.default_generator.get_state(), None, None, accelerator)
        return cls(torch.default_generator.get_state(), _numpy_state(), random.getstate(), accelerator)

    def has_same_numpy_and_python(self, later: "RNGState") -> bool:
        """Whether nothing has drawn from NumPy or from `random` in between."""
        is_comparable = self.numpy["bit_generator"] == "MT19937"  # the states of others have arrays in them
        return bool(is_comparable and self.python == later.python and self.numpy == later.numpy)

    def to_tuple(self) -> tuple[Any, ...]:
        """The state in the form that a checkpoint stores."""
        return self.torch_cpu, self.numpy, self.python, self.accelerator

    @classmethod
    def from_tuple(cls, stored: tuple[Any, ...]) -> "RNGState":
        return cls(torch_cpu=stored[0], numpy=stored[1], python=stored[2], accelerator=stored[3])

    def restore(self, device: torch.device = CPU) -> None:
        torch.default_generator.set_state(self.torch_cpu)
        self.restore_numpy_and_python()
        if self.accelerator is not None and device.type != "cpu":
            module = torch.get_device_module(device)
            # Setting CUDA's state makes cuDNN reseed the dropout of a recurrent layer, even if it is the same state.
            if not torch.equal(module.get_rng_state(device), self.accelerator):
                module.set_rng_state(self.accelerator, device)

    def restore_numpy_and_python(self) -> None:
        if self.python is not None:
            np.random.set_state(self.numpy)
            random.setstate(self.python)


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
