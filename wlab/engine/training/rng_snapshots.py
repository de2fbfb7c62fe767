"""The RNG state at the start of each step of wlab's own loop.

Reading the states of NumPy and `random` takes ten times as long as setting them, and few models draw from either. So
once they have stayed the same over some steps, one number is drawn from each. If both are the expected ones, the last
snapshot still holds. A changed state passes that test with a chance of one in four billion, and each change that is
found doubles the number of steps until the test is used again.
"""

import random

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator

from wlab.surgery.rng import RNGState


class RNGSnapshots:
    def __init__(self) -> None:
        self._last: RNGState | None = None
        self._expected: tuple[int, int] | None = None  # the next draws from `_last`
        self._unchanged, self._needed = 0, 2  # steps

    def capture(self, device: torch.device) -> RNGState:
        """Gives what `RNGState.capture` does."""
        if self._last and self._expected and type(get_bit_generator()) is np.random.MT19937:
            if _draw() == self._expected:
                self._last.restore_numpy_and_python()
                state = RNGState.capture(device, only_torch=True)
                return state._replace(numpy=self._last.numpy, python=self._last.python)
            _take_back_draw()
            self._needed *= 2
        last, state = self._last, RNGState.capture(device)
        is_same = last is not None and _can_be_tested(state) and last.has_same_numpy_and_python(state)
        self._last, self._expected, self._unchanged = state, None, self._unchanged + 1 if is_same else 0
        if self._unchanged >= self._needed:
            self._expected = _draw()
            state.restore_numpy_and_python()
        return state


def _can_be_tested(state: RNGState) -> bool:
    """Normal values are made in pairs, and using up the second of a pair does not move the generator."""
    return state.python is not None and state.python[2] is None and not state.numpy["has_gauss"]


def _draw() -> tuple[int, int]:
    return get_bit_generator().random_raw(), random.getrandbits(32)


def _take_back_draw() -> None:
    """A Mersenne Twister's state is a table and a position in it. A draw of 32 bits leaves that at 1 or more."""
    state = RNGState.capture()
    assert state.python
    version, (*table, position), normal = state.python
    state.numpy["state"]["pos"] -= 1
    state._replace(python=(version, (*table, position - 1), normal)).restore_numpy_and_python()
