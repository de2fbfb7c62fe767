"""A tensor that is frozen whole needs no copy of its optimizer state, since the optimizer can be made to skip it.

The result has the same bits as updating the tensor and putting everything back.
"""

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from wlab.surgery.freezing import UpdateScaler
from wlab.surgery.layers import Part
from wlab.surgery.stored_tensors import is_ordinary

# These skip a parameter without a gradient, and share nothing between parameters. A subclass might do either.
_KNOWN = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


class WholeFreeze(UpdateScaler):
    """Call `hide_gradient` just before the update. The weights are still copied, as a forward pass may write them."""

    def __init__(self, part: Part, optimizer: Optimizer) -> None:
        neurons = len(part.rows())
        super().__init__(part, np.ones(neurons, dtype=bool), np.zeros(neurons), optimizer)
        self._optimizer = optimizer
        self._skips = False
        self._gradient: Tensor | None = None
        self._found_inf: Tensor | None = None  # if it is 1, a fused optimizer leaves the update out

    @classmethod
    def in_place_of(cls, scaler: UpdateScaler, optimizer: Optimizer) -> UpdateScaler:
        """The same scaler, unless it freezes a whole parameter of one of the known optimizers."""
        part = scaler.part
        if type(optimizer) not in _KNOWN or not isinstance(part.tensor, torch.nn.Parameter):
            return scaler
        whole = is_ordinary(part.tensor) and scaler._all_frozen and len(scaler._index) == len(part.rows())
        return cls(part, optimizer) if whole else scaler

    def save(self) -> None:
        optimizer = self._optimizer
        has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks  # they may read it
        has_state = optimizer.state.get(self.part.tensor)  # which the first update makes
        self._skips = bool(has_state) and not has_hooks
        self._values = self._gradient = None
        super().save()

    def hide_gradient(self) -> None:
        if self._skips and self.part.tensor.grad is not None:
            self._gradient, self.part.tensor.grad = self.part.tensor.grad, None
            self._found_inf = getattr(self._optimizer, "found_inf", None)

    def show_gradient(self) -> None:
        if self._gradient is not None:
            self.part.tensor.grad, self._gradient = self._gradient, None

    def apply(self) -> None:
        if self._gradient is not None and "step" in (state := self._optimizer.state[self.part.tensor]):
            state["step"] += 1 if self._found_inf is None else 1 - self._found_inf.to(state["step"]).reshape(())
        self.show_gradient()
        super().apply()

    def _frozen_state(self) -> list[tuple[Optimizer, str, Tensor]]:
        return [] if self._skips else super()._frozen_state()
