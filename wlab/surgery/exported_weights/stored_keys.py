"""How the names in a checkpoint differ from the keys of the model's state dict.

A checkpoint has each tensor once, and has the buffers that are not persistent too. A run's folder records the
difference, so that a state dict can be made without the model's code.
"""

from typing import Any, NamedTuple

from wlab.surgery.layers import plain_name, tensors_by_every_name
from wlab.surgery.network import Network

META_KEY = "state_dict_keys"


class StoredKeys(NamedTuple):
    tied: dict[str, str]  # from each further name of a tensor to its name in a checkpoint
    not_persistent: list[str]
    inner_copies: dict[str, dict[str, str]]  # for each copy inside the model, from a weight's name to its copy's

    def to_dict(self) -> dict[str, Any]:
        return {"tied": self.tied, "not_persistent": self.not_persistent, "inner_copies": self.inner_copies}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "StoredKeys":
        return cls(stored.get("tied", {}), stored.get("not_persistent", []), stored.get("inner_copies", {}))


def keys_of(network: Network) -> StoredKeys:
    model = network.model
    names: dict[int, str] = {}
    tied = {}
    for name, tensor in tensors_by_every_name(model).items():
        if (first := names.setdefault(id(tensor), name)) != name:
            tied[name] = first
    not_persistent = [
        plain_name(f"{path}.{name}" if path else name)
        for path, module in model.named_modules(remove_duplicate=False)
        for name in sorted(module._non_persistent_buffers_set)
    ]
    return StoredKeys(tied, not_persistent, _inner_copies(network, names))


def _inner_copies(network: Network, names: dict[int, str]) -> dict[str, dict[str, str]]:
    if not any(map(network.is_in_a_copy, network.model.modules())):
        return {}
    with network.with_copies() as followers:
        return {
            copy.name: {names[id(pair.source)]: names[id(pair.tensor)] for pair in copy.pairs}
            for copy in followers.copies
            if copy.kind == "weights" and all(id(tensor) in names for pair in copy.pairs for tensor in pair)
        }
