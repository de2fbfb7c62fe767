"""The model in a network's state dict, such as a checkpoint's, with its own weights or with their EMA."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from wlab.errors import Refused
from wlab.surgery.copies.walk import words_in
from wlab.surgery.exported_weights.stored_keys import StoredKeys
from wlab.surgery.exported_weights.writing import Contents, Settings, host_copy, metadata_for
from wlab.surgery.layers import plain_name
from wlab.surgery.network import Network
from wlab.surgery.rollback.transaction import Transaction
from wlab.surgery.stored_tensors import Values, read
from wlab.text import listed

_EMA_WORDS = frozenset("ema swa avg average averaged averager shadow polyak".split())
_RECIPES_EMA = "recipe"


class SavedModel(NamedTuple):
    tensors: dict[str, Values]
    sizes: Settings
    attributes: dict[tuple[str, str], Any]  # those that have changed since the model was built
    notes: list[str]

    @classmethod
    def of(cls, saved: dict[str, Any], keys: StoredKeys, ema: str | None) -> "SavedModel":
        """`ema` is the name of the EMA to take, "" for the only one, or None for the model's own weights."""
        tensors = {plain_name(n): values for n, values in saved["tensors"].items() if not n.startswith("optimizer:")}
        notes = []
        if ema is not None:
            copies = _copies_in(saved, keys, tensors)
            name = _choose_ema(list(copies), ema, saved.get("copies", {}))
            averaged = {key: values for key, values in copies[name].items() if key in tensors}
            source = "the recipe's EMA" if name == _RECIPES_EMA else f"the script's `{name}`"
            notes.append(f"The weights are those of {source}.")
            copied = {copy for pairs in keys.inner_copies.values() for copy in pairs.values()}
            if others := sorted(tensors.keys() - averaged.keys() - copied - set(keys.not_persistent)):
                notes.append(f"It has no average of {listed(others, 2)}, so the file has the model's values there.")
            tensors |= averaged
        return cls(tensors, saved["sizes"], saved["attributes"], notes)

    def contents(self, keys: StoredKeys) -> Contents:
        tensors = {name: host_copy(read(values)) for name, values in self.tensors.items()}
        tensors |= {alias: tensors[name] for alias, name in keys.tied.items() if name in tensors}
        persistent = {name: tensor for name, tensor in tensors.items() if name not in keys.not_persistent}
        return Contents(persistent, metadata_for(self.sizes, self.attributes))

    @contextmanager
    def swapped_in(self, network: Network) -> Iterator[None]:
        """Give the modules other tensor objects and sizes until the block ends. The run's tensors are not touched."""
        model = network.model
        live = {plain_name(name): t for name, t in (*model.named_parameters(), *model.named_buffers())}
        if missing := [name for name, t in live.items() if isinstance(t, nn.Parameter) and name not in self.tensors]:
            raise Refused(
                f"The model has {missing[0]}, and the checkpoint does not. Export a .pt or .safetensors file instead.",
                code="export_failed",
            )
        replacements = {
            id(tensor): read(self.tensors[name]).detach().to(tensor.device, tensor.dtype, copy=True)
            for name, tensor in live.items()
            if name in self.tensors
        }
        attributes = network.model_state.first_attributes | self.attributes
        attributes |= {(path, name): size for path, own in self.sizes.items() for name, size in own.items()}
        modules = dict(model.named_modules())
        with tensors_replaced(model, replacements) as tx:
            for (path, name), value in attributes.items():
                if path in modules:
                    tx.set_item(vars(modules[path]), name, value)
            yield


@contextmanager
def tensors_replaced(model: nn.Module, replacements: dict[int, Tensor]) -> Iterator[Transaction]:
    """`replacements` is keyed by the ids of the model's tensors. The transaction is always rolled back."""
    parameters = {id(p): nn.Parameter(replacements[id(p)], False) for p in model.parameters() if id(p) in replacements}
    replacements = replacements | parameters
    with Transaction() as tx:
        for module in model.modules():
            for tensors in (module._parameters, module._buffers):
                for name, tensor in list(tensors.items()):
                    if id(tensor) in replacements:
                        tx.set_item(tensors, name, replacements[id(tensor)])
            if replacements and isinstance(module, nn.RNNBase):  # it keeps a list of its weights
                tx.preserve_attributes(module)
                module._init_flat_weights()
        yield tx
        tx.rollback()


def _copies_in(saved: dict[str, Any], keys: StoredKeys, tensors: dict[str, Values]) -> dict[str, dict[str, Values]]:
    outside = {name: copy["tensors"] for name, copy in saved.get("copies", {}).items() if copy["kind"] == "weights"}
    if saved.get("averages"):
        outside[_RECIPES_EMA] = saved["averages"]
    copies = {name: {plain_name(key): values for key, values in own.items()} for name, own in outside.items()}
    for name, pairs in keys.inner_copies.items():
        copies[name] = {source: tensors[copy] for source, copy in pairs.items() if copy in tensors}
    return copies


def _choose_ema(names: list[str], wanted: str, stored: dict[str, Any]) -> str:
    """Any copy of the weights can be asked for by name. Without a name, only an average counts."""
    if wanted in names:
        return wanted
    if wanted:
        found = [name for name in names if name.startswith((f"{wanted}.", f"{wanted}[")) or name == f"model.{wanted}"]
    else:
        found = [n for n in names if n == _RECIPES_EMA or words_in(n) & _EMA_WORDS or "counters" in stored.get(n, ())]
    if len(found) == 1:
        return found[0]
    if found:
        raise Refused(
            f"The run has several averages of the weights: {_quoted(found)}. Choose one with --ema-name.",
            code="ambiguous_name",
        )
    problem = f"The run has no EMA named {wanted!r}." if wanted else "The run has no EMA of its weights."
    if names:
        way_out = f"--ema-name takes any of its copies of the weights: {_quoted(names)}."
    else:
        way_out = "A recipe keeps one with `use_moving_average: true`, and a script can keep its own copy of the model."
    raise Refused(f"{problem} {way_out}", code="unsupported_by_run")


def _quoted(names: list[str]) -> str:
    return listed([f"`{name}`" for name in names], 8)
