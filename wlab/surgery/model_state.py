"""Saves and loads a model's own part of a checkpoint: its tensors, sizes, plain attributes and extra state."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from wlab.surgery.copies.following import Followers
from wlab.surgery.reshaping.sizes import is_size, plain_attributes, stored_sizes
from wlab.surgery.rollback.transaction import ABSENT, Transaction
from wlab.surgery.stored_tensors import loaded, read


class ModelState:
    """Attributes are stored only where they differ from those that the model has when this is created."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        self._device = device
        self.first_attributes = plain_attributes(model)
        self._first_paths = {path for path, _ in model.named_modules()}

    def resized_attributes(self) -> dict[tuple[str, str], Any]:
        """The integer attributes of the user's modules that have changed since the model was built."""
        first, now = self.first_attributes, plain_attributes(self._model)
        return {k: v for k, v in now.items() if is_size(v) and is_size(first.get(k)) and first[k] != v}

    def state_dict(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        modules = dict(self._model.named_modules())
        first, now = self.first_attributes, plain_attributes(self._model)
        return {
            "attributes": {k: v for k, v in now.items() if k not in first or first[k] is not v},
            "tensors": tensors,
            "sizes": {name: sizes for name, m in modules.items() if (sizes := stored_sizes(m))},
            "extra": {name: m.get_extra_state() for name, m in modules.items() if _has_extra_state(m)},
        }

    def load(
        self, tx: Transaction, state: dict[str, Any], live: dict[str, Tensor], followers: Followers, *, own_loop: bool
    ) -> bool:
        """Returns whether a shape has changed. What a resumed script has yet to add to its model is left out."""
        modules = dict(self._model.named_modules())
        reshaped = any(name in live and live[name].shape != t.shape for name, t in state["tensors"].items())
        for name, values in state["tensors"].items():
            tensor = live.get(name)
            if tensor is None or tensor.ndim != values.ndim:  # a buffer that the forward pass assigns
                path, _, leaf = name.rpartition(".")
                if path in modules and (hasattr(modules[path], leaf) or not own_loop):
                    tx.set_attribute(modules[path], leaf, loaded(values, self._device))
            elif tensor.shape != values.shape:
                followers.of(tensor)  # refuses if a copy could not follow
                tx.resize(tensor, values)
            elif tensor.layout == torch.strided and 0 not in tensor.stride():
                tx.writable(tensor).copy_(read(values))
                tx.set_attribute(tensor, "grad", None)
        for path in state["sizes"].keys() & modules.keys():
            for attribute, size in state["sizes"][path].items():
                tx.set_attribute(modules[path], attribute, size)
        wanted = self.first_attributes | state["attributes"]
        stored = (self._first_paths | {path for path, _ in wanted}) & modules.keys()
        for path, name in wanted.keys() | plain_attributes(self._model).keys():
            if path in stored:
                tx.set_item(vars(modules[path]), name, wanted.get((path, name), ABSENT))
        for path, extra in state["extra"].items():
            if path in modules:
                tx.on_rollback(partial(modules[path].set_extra_state, modules[path].get_extra_state()))
                modules[path].set_extra_state(extra)
        return reshaped


def _has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state
