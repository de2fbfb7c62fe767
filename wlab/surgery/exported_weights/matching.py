"""Finds which of a file's tensors belongs to which of the model's."""

import sys
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from wlab.errors import Refused
from wlab.surgery.exported_weights.reading import WeightsFile
from wlab.surgery.exported_weights.writing import Settings, tensors_of
from wlab.surgery.layers import plain_name
from wlab.text import listed

# A prefix of these words alone is the model's, where the file has a second set of weights, such as an EMA.
_MODEL_WORDS = frozenset("model state_dict model_state_dict model_state module net network weights state".split())


class Match(NamedTuple):
    name: str
    tensor: Tensor  # the model's
    values: Tensor  # the file's


class Matched(NamedTuple):
    matches: list[Match]  # a tied weight is there once
    sizes: Settings | None


class _Naming(NamedTuple):
    """One way in which a file may name the model's tensors."""

    tensors: dict[str, Tensor]
    required: set[int]  # the ids of those that the file must have, under any one of their names

    def misfits(self, saved: dict[str, Tensor]) -> tuple[list[str], list[str]]:
        """The names that only the file has, and those that only the model has."""
        absent = self.required - {id(self.tensors[name]) for name in saved if name in self.tensors}
        return sorted(saved.keys() - self.tensors), sorted(n for n, t in self.tensors.items() if id(t) in absent)


def match(model: nn.Module, file: WeightsFile, path: object, key: str | None = None) -> Matched:
    """`key` is the beginning of the model's keys in the file."""
    options = []
    for naming in _namings(model):
        prefixes = _prefixes(naming, file.tensors, key)
        fitting = [prefix for prefix in prefixes if not any(naming.misfits(_under(prefix, file.tensors)))]
        if fitting:
            prefix = _only(fitting, path)
            return Matched(_matches(naming, _under(prefix, file.tensors), path), _sizes_under(prefix, file.sizes))
        options += [(naming, _under(prefix, file.tensors)) for prefix in prefixes]
    if not any(saved for _, saved in options):
        first_keys = listed(sorted({name.partition(".")[0] for name in file.tensors}), 8)
        raise Refused(f"{path} has no weights under {key!r}. It has {first_keys}.", code="weights_mismatch")
    naming, saved = max(options, key=lambda option: len(option[0].tensors.keys() & option[1].keys()))
    extra, missing = naming.misfits(saved)
    problem, names = ("the model has no", extra) if extra else ("the file has no", missing)
    more = f", and {len(names) - 1:,} more like it" if len(names) > 1 else ""
    way_out = "Build the model as the run built it."
    if any(".lora_" in name for name in extra) and not hasattr(model, "peft_config"):
        way_out = "The file is an adapter, so wrap the model with `get_peft_model` first."
    raise Refused(f"{path} does not fit: {problem} {names[0]}{more}. {way_out}", code="weights_mismatch")


def _namings(model: nn.Module) -> list[_Naming]:
    persistent = tensors_of(model)
    buffers = {plain_name(name): buffer for name, buffer in model.named_buffers(remove_duplicate=False)}
    namings = [_Naming(buffers | persistent, set(map(id, persistent.values())))]
    if hasattr(model, "peft_config"):
        namings.append(_adapter_naming(persistent, _active_adapter(model)))
    elif renamed := _as_transformers_saves(model, persistent):
        namings.append(_Naming(renamed, namings[0].required))
    return namings


def _active_adapter(model: nn.Module) -> str:
    active = getattr(model, "active_adapters", None) or ["default"]
    return str((active() if callable(active) else active)[0])


def _adapter_naming(tensors: dict[str, Tensor], adapter: str) -> _Naming:
    """PEFT saves only the adapter's weights, and takes its name out of their keys."""
    own = {
        f"{name}.".replace(f".modules_to_save.{adapter}.", ".").replace(f".{adapter}.", ".")[:-1]: tensor
        for name, tensor in tensors.items()
        if adapter in name.split(".")
    }
    return _Naming(tensors | own, set(map(id, own.values())))


def _as_transformers_saves(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """For some models, `save_pretrained` writes the keys that an earlier version of Transformers had."""
    revert = getattr(sys.modules.get("transformers.core_model_loading"), "revert_weight_conversion", None)
    if revert is None or not hasattr(model, "save_pretrained"):
        return {}
    renamed: dict[str, Tensor] = revert(model, dict(tensors))
    return renamed if set(map(id, renamed.values())) == set(map(id, tensors.values())) else {}


def _prefixes(naming: _Naming, saved: dict[str, Tensor], key: str | None) -> list[str]:
    """What may stand before the model's keys, such as `model.` or `state_dict.module.`, with the likeliest first."""
    start = f"{key.rstrip('.')}." if key else ""
    found: Counter[str] = Counter({start: 0})
    for name in saved:
        for cut in (place + 1 for place, letter in enumerate(name) if letter == "."):
            if name[cut:] in naming.tensors and name[:cut].startswith(start):
                found[name[:cut]] += 1
    # A block of a larger model, such as `layers.3.`, is taken only by its key.
    usable = [p for p in found if not any(map(str.isdigit, p.removeprefix(start).split(".")[1:]))]
    usable = [p for p in usable if not p.removeprefix(start)[:1].isdigit()]
    return [start, *sorted((p for p in usable if p != start), key=lambda prefix: -found[prefix])[:16]]


def _under(prefix: str, saved: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in saved.items() if name.startswith(prefix)}


def _sizes_under(prefix: str, sizes: Settings | None) -> Settings | None:
    if sizes is None:
        return None
    return {path[len(prefix) :]: own for path, own in sizes.items() if f"{path}.".startswith(prefix)}


def _only(prefixes: list[str], path: object) -> str:
    usual = [prefix for prefix in prefixes if set(prefix.split(".")[:-1]) <= _MODEL_WORDS]
    if len(usual or prefixes) > 1:
        keys = [repr(prefix.rstrip(".")) for prefix in usual or prefixes]
        raise Refused(
            f"{path} has weights for this model under {listed(keys, 8)}. Choose, as with key={keys[0]}.",
            code="ambiguous_name",
        )
    return (usual or prefixes)[0]


def _matches(naming: _Naming, saved: dict[str, Tensor], path: object) -> list[Match]:
    matches: dict[int, Match] = {}
    for name, values in saved.items():
        tensor = naming.tensors[name]
        first = matches.setdefault(id(tensor), Match(name, tensor, values))
        if first.values is not values and not _are_equal(first.values, values):
            raise Refused(
                f"{path} does not fit: the model ties {name} to {first.name}, and they differ in the file. Build the "
                "model without that tie.",
                code="weights_mismatch",
            )
        if tensor.ndim != values.ndim and not nn.parameter.is_lazy(tensor):
            shapes = f"{list(tensor.shape)} in the model, and {list(values.shape)} in the file"
            raise Refused(
                f"{path} does not fit: {name} is {shapes}. Build the model as the run built it.",
                code="weights_mismatch",
            )
    return list(matches.values())


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b.to(a.dtype), rtol=0, atol=0, equal_nan=True)
