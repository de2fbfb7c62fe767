"""The exponential moving average (EMA) of the weights. Edits move and reset it along with the weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from wlab.surgery.rollback.transaction import ABSENT, Transaction
from wlab.surgery.stored_tensors import Values

# An edit writes this into an average that should restart from the new weight, and then calls `EMA.settle`.
RESTART = torch.nan


class EMA:
    def __init__(self) -> None:
        self.of: dict[Tensor, Tensor] = {}  # each parameter's average
        self._decay = 0.0

    def track(self, tx: Transaction, parameters: list[Tensor], decay: float) -> None:
        """Keep averages of exactly these parameters. One that is already tracked keeps its average."""
        tx.set_attribute(self, "of", {p: self.of[p] if p in self.of else p.detach().clone() for p in parameters})
        tx.set_attribute(self, "_decay", decay)

    def update(self) -> None:
        if self.of:
            with torch.no_grad():
                torch._foreach_lerp_(list(self.of.values()), list(self.of), 1 - self._decay)

    def settle(self, parameter: Tensor) -> None:
        """Replace each RESTART in the parameter's average with the current weight."""
        if (average := self.of.get(parameter)) is not None:
            torch.where(average.isnan(), parameter.detach(), average, out=average)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Swap the averages in for the model's weights until the block ends.

        A forward pass may write to its weights, so use `preserve_state` inside the block.
        """
        weights = {parameter: parameter.data for parameter in self.of}
        try:
            for parameter, average in self.of.items():
                parameter.data = average
            yield
        finally:
            for parameter, data in weights.items():
                parameter.data = data

    def state(self, named: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: self.of[tensor] for name, tensor in named.items() if tensor in self.of}

    def load_state(self, tx: Transaction, saved: dict[str, Values], named: dict[str, Tensor]) -> None:
        averages = {named[name]: values for name, values in saved.items()}
        for parameter in [parameter for parameter in self.of if parameter not in averages]:
            tx.set_item(self.of, parameter, ABSENT)
        for parameter, values in averages.items():
            tx.replace_tensor(self.of, parameter, values, parameter)
