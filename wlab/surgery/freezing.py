"""Freezes and per-neuron learning rate factors.

Scaling gradients cannot do this, because momentum, weight decay and Adam's normalisation would still move the weights.
Instead, the affected rows are saved before the update and blended with the updated rows afterwards.
"""

from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from wlab.surgery.layers import NORM_ROLES, Ints, Layer, Mask, Part, index_on
from wlab.surgery.optimizers.combined import trainers_of
from wlab.surgery.optimizers.state import initial_value, slow_weights, state_along

Floats = NDArray[np.float64]
NEW = -1  # in an index of old positions: a neuron that did not exist


def carry(values: NDArray[Any], index: Ints | None, fill: float, axis: int = 0) -> NDArray[Any]:
    """Move per-neuron values to the neurons' new positions. New neurons get `fill`."""
    if index is None:
        return values
    moved = np.take(values, index, axis=axis)
    np.moveaxis(moved, axis, 0)[index == NEW] = fill
    return moved


@dataclass(frozen=True)
class Rates:
    """One layer's freezes and learning rate factors. The arrays are never modified: an edit makes new ones."""

    frozen: Mask
    frozen_weights: Mask
    frozen_bias: Mask
    factor: Floats
    # A link is the connection from one input to one neuron. These have the shape (neurons, weight columns), and are
    # None while no link has a setting of its own.
    frozen_links: Mask | None = None
    link_factor: Floats | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "frozen": self.frozen,
            "frozen_weights": self.frozen_weights,
            "frozen_bias": self.frozen_bias,
            "factor": self.factor,
            "frozen_links": self.frozen_links,
            "link_factor": self.link_factor,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Rates":
        return cls(
            stored["frozen"],
            stored["frozen_weights"],
            stored["frozen_bias"],
            stored["factor"],
            stored["frozen_links"],
            stored["link_factor"],
        )

    @classmethod
    def normal(cls, neurons: int) -> "Rates":
        none = np.zeros(neurons, dtype=bool)
        return cls(none, none, none, np.ones(neurons))

    def with_value(self, field: str, where: Ints | Mask, value: float) -> "Rates":
        """A copy with one field set for these neurons, or for this mask of links; `self` if that changes nothing."""
        old = getattr(self, field)
        if old is None:
            old = np.ones(where.shape) if field == "link_factor" else np.zeros(where.shape, dtype=bool)
        if (old[where] == value).all():
            return self
        new = old.copy()
        new[where] = value
        unused = new.ndim == 2 and (new == _default(field)).all()
        return replace(self, **{field: None if unused else new})  # type: ignore[arg-type]

    def moved(self, neurons: Ints | None, columns: Ints | None) -> "Rates":
        """The settings after a reshape. Each argument gives old positions, or is None if that axis is unchanged."""
        moved = {}
        for name in (field.name for field in fields(self)):
            if (values := getattr(self, name)) is not None:
                values = carry(values, neurons, _default(name))
                moved[name] = carry(values, columns, _default(name), axis=1) if values.ndim == 2 else values
        return Rates(**moved)

    def reported(self) -> Floats:
        """Each neuron's learning rate factor as the user sees it: 0 if the neuron is frozen."""
        return np.where(self.frozen, 0.0, self.factor)

    def reported_links(self) -> Floats | None:
        if self.frozen_links is None:
            return self.link_factor
        return np.where(self.frozen_links, 0.0, 1.0 if self.link_factor is None else self.link_factor)

    def any_frozen(self, neurons: Ints, links: Mask | None, roles: Collection[str]) -> bool:
        """Whether these neurons have a frozen value in one of these roles. `links` limits which links count."""
        frozen = self.frozen | (self.frozen_bias & ("bias" in roles)) | (self.frozen_weights & ("weight" in roles))
        if self.frozen_links is not None and "weight" in roles:
            frozen = frozen | (self.frozen_links if links is None else self.frozen_links & links).any(axis=1)
        return bool(frozen[neurons].any())

    def of_part(self, part: Part) -> tuple[Mask, Floats]:
        """The frozen mask and the learning rate factor for one tensor, by neuron or by neuron and column."""
        frozen, factor = self.frozen, self.factor
        if part.role in ("mean", "variance"):
            factor = np.ones_like(factor)
        elif part.role == "bias":
            frozen = frozen | self.frozen_bias
        elif part.role == "weight":
            frozen = frozen | self.frozen_weights
            if part.linked and (self.frozen_links is not None or self.link_factor is not None):
                frozen = frozen[:, None] | (False if self.frozen_links is None else self.frozen_links)
                factor = factor[:, None] * (1.0 if self.link_factor is None else self.link_factor)
        frozen, factor = np.broadcast_arrays(frozen, factor)
        return frozen, np.where(frozen, 0.0, factor)


def _default(field: str) -> float:
    return 1.0 if field.endswith("factor") else 0.0


class UpdateScaler:
    """Applies one tensor's freezes and learning rate factors. Call `save` before the update, and `apply` after it."""

    def __init__(self, part: Part, frozen: Mask, factor: Floats, optimizer: Optimizer) -> None:
        self.part = part
        self._optimizers = trainers_of(optimizer, part.tensor)
        ids = np.flatnonzero((factor != 1).reshape(len(factor), -1).any(axis=1))
        frozen, factor = frozen[ids], factor[ids]
        self._index = index_on(part.tensor, ids)
        self._frozen = part.spread(frozen) if frozen.any() else None
        self._all_frozen = bool(frozen.all())
        self._factor = part.spread(factor) if factor.any() else None
        self._factor_is_zero = part.spread(factor == 0)
        self._factor_is_one = part.spread(factor == 1)
        self._values: Tensor | None = None

    @property
    def held(self) -> tuple[Tensor, Tensor]:
        """The affected rows, and a mask over them of the weights that do not move at all."""
        return self._index, self._factor_is_zero

    def mark_frozen(self, mask: Tensor) -> None:
        """Set the frozen elements in a mask of the tensor's shape."""
        if self._frozen is not None:
            self.part.put(self._index, self.part.take(self._index, mask) | self._frozen, mask)

    def save(self) -> None:
        self._values = self.part.take(self._index)
        self._state = {(owner, key): self.part.take(self._index, state) for owner, key, state in self._frozen_state()}

    def apply(self) -> None:
        part, index, values = self.part, self._index, self._values
        if values is None:  # an edit has made this scaler since the step began
            return
        if self._factor is not None:
            new = part.take(index)
            blended = torch.where(self._factor_is_one, new, values + self._factor * (new - values))
            values = torch.where(self._factor_is_zero, values, blended)
        part.put(index, values)
        for slow in (slow for optimizer in self._optimizers for slow in slow_weights(optimizer, part.tensor)):
            part.put(index, torch.where(self._factor_is_zero, values.to(slow), part.take(index, slow)), slow)
        for optimizer, key, state in self._frozen_state():
            assert self._frozen is not None
            old = self._state.get((optimizer, key))
            if old is None:  # this update created the state tensor
                old = torch.full_like(part.take(index, state), initial_value(optimizer, part.tensor, key))
            if not self._all_frozen:
                frozen = self._frozen
                for axis in range(1, old.ndim):
                    if old.shape[axis] == 1:  # factored state, with one value for all of a neuron's inputs
                        frozen = frozen.all(dim=axis, keepdim=True)
                old = torch.where(frozen, old, part.take(index, state))
            part.put(index, old, state)

    def _frozen_state(self) -> list[tuple[Optimizer, str, Tensor]]:
        if self._frozen is None:
            return []
        tensor, axis = self.part.tensor, self.part.axis
        return [
            (optimizer, key, state)
            for optimizer in self._optimizers
            for key, state in state_along(optimizer, tensor, axis)
            if self.part.has_rows_in(state)
        ]


def scalers_for(layer: Layer, rates: Rates, optimizer: Optimizer) -> list[UpdateScaler]:
    if layer.unsupported:
        return []
    held = [own for part in layer.parts() for own in part.on_this_rank(*rates.of_part(part))]
    return [UpdateScaler(part, frozen, factor, optimizer) for part, (frozen, factor) in held if (factor != 1).any()]


def whole_scalers(
    tensors: dict[str, Tensor], rates: dict[str, tuple[bool, float]], optimizer: Optimizer
) -> list[UpdateScaler]:
    """`rates` has a freeze and a factor for each of some parameters, or modules such as a norm that is in no layer.

    A tied tensor is in `tensors` under each of its names. It gets one scaler, and a freeze wins over a factor.
    """
    scalers: dict[Tensor, UpdateScaler] = {}
    for name, tensor in tensors.items():
        path, _, leaf = name.rpartition(".")
        frozen, factor = rates.get(name) or rates.get(path) or (False, 1.0)
        is_trained = isinstance(tensor, torch.nn.Parameter)
        is_scaled = is_trained and tensor not in scalers
        if tensor.ndim and (is_trained or leaf in NORM_ROLES) and (frozen or (is_scaled and factor != 1)):
            part, rows = Part(tensor, NORM_ROLES.get(leaf, "weight")), len(tensor)
            scalers[tensor] = UpdateScaler(part, np.full(rows, frozen), np.full(rows, factor * (not frozen)), optimizer)
    return list(scalers.values())
