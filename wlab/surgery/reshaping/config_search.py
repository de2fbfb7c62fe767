"""Looks for the config that describes a Transformers model's present sizes.

Values are proposed from the sizes that have changed. A proposal counts only if the model that is built from it has the
live model's shapes, head sizes and scale factors.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from itertools import product
from typing import Any, NamedTuple

from torch import nn

from wlab.surgery.reshaping.blueprint import Blueprint, build, unwrapped
from wlab.surgery.reshaping.config_fields import (
    HEAD_DIM,
    Fields,
    changes_between,
    config_of,
    set_fields,
    size_fields,
    transformers_models,
)
from wlab.surgery.reshaping.sizes import Setting, is_size
from wlab.surgery.rollback.transaction import Transaction

_MAX_BUILDS = 60
_HEAD_COUNT = re.compile(r"heads$|n_head|num_heads")
_HEAD_SIZE = re.compile(r"head_(dim|size)$|d_kv|d_head|dim_per_head|key_value_proj_dim")


class Proposal(NamedTuple):
    config: Any
    path: str  # of the model that has the config
    fields: Fields
    attributes: dict[Setting, Any]  # the modules' size attributes, as a model built from the new config has them


def is_described(model: nn.Module) -> bool:
    """Whether a Transformers model has the shapes that its config gives."""
    built = build(model, {})
    return built is not None and not built.mismatches(Blueprint.of(model))


def proposals(root: nn.Module) -> list[Proposal]:
    """For each config that is outdated, and that can describe all the models in `root` that share it."""
    sharing: dict[int, dict[str, nn.Module]] = defaultdict(dict)
    for path, model in transformers_models(root).items():
        sharing[id(config_of(model))][path] = model
    found = []
    for models in sharing.values():
        path, first = next(iter(models.items()))
        if (fields := _search(first)) and all(_is_proven(model, fields) for model in models.values()):
            attributes = {k: v for at, model in models.items() for k, v in _attributes(model, at, fields).items()}
            found.append(Proposal(config_of(first), path, fields, attributes))
    return found


def configs_state(root: nn.Module) -> dict[str, Fields]:
    return {path: size_fields(config_of(model)) for path, model in transformers_models(root).items()}


def load_configs(tx: Transaction, root: nn.Module, saved: dict[str, Fields] | None) -> None:
    """Call this after a load has changed shapes. A checkpoint of an earlier release has no configs."""
    if saved is None:
        for proposal in proposals(root):
            set_fields(tx, proposal.config, proposal.fields)
        return
    for path, model in transformers_models(root).items():
        if path in saved:
            config = config_of(model)
            set_fields(tx, config, changes_between(size_fields(config), saved[path]))


def _search(model: nn.Module) -> Fields | None:
    """Takes one change after another, each of which leaves fewer axes wrong."""
    live, reference, present = Blueprint.of(model), build(model, {}), size_fields(config_of(model))
    if reference is None:
        return None
    has_lists = any(isinstance(value, list | tuple) for value in present.values())
    if not has_lists and _blocks_differ(reference, live):
        return None
    fields: Fields = {}
    wrong, builds = reference.mismatches(live), 0
    while wrong:
        for change in _changes(present | fields, wrong, live):
            if (builds := builds + 1) > _MAX_BUILDS:
                return None
            built = build(model, fields | change)
            if built and _computes_alike(reference, built, live) and len(built.mismatches(live)) < len(wrong):
                fields, wrong = fields | change, built.mismatches(live)
                break
        else:
            return None
    return changes_between(present, present | fields)


def _is_proven(model: nn.Module, fields: Fields) -> bool:
    live, reference, built = Blueprint.of(model), build(model, {}), build(model, fields, reloaded=True)
    return bool(reference and built and _computes_alike(reference, built, live) and not built.mismatches(live))


def _blocks_differ(reference: Blueprint, live: Blueprint) -> bool:
    """Whether numbered blocks that the config makes alike no longer are. This saves the search."""
    shapes = defaultdict(set)
    for name in reference.shapes.keys() & live.shapes.keys():
        block = re.sub(r"\.\d+\.", ".", f".{name}", count=1)
        shapes[block, reference.shapes[name]].add(live.shapes[name])
    return any(len(found) > 1 for found in shapes.values())


def _computes_alike(reference: Blueprint, built: Blueprint, live: Blueprint) -> bool:
    """Equal shapes are not enough: the heads could be cut differently, or a scale factor be derived from a width."""
    if built.shapes.keys() != reference.shapes.keys():
        return False
    for setting, value in built.numbers.items():
        is_changed = value != reference.numbers.get(setting) and value != live.numbers.get(setting, value)
        is_head_size = _HEAD_SIZE.search(setting[1]) and setting[1] != "all_head_size"
        if is_changed and (is_head_size or (isinstance(value, float) and not setting[1].endswith("ratio"))):
            return False
    return True


def _attributes(model: nn.Module, path: str, fields: Fields) -> dict[Setting, Any]:
    """The live attributes that depend on these fields and are outdated, with their new values."""
    reference, built = build(model, {}), build(model, fields, reloaded=True)
    assert reference and built
    changed = defaultdict(list)
    for (owner, name), value in built.numbers.items():
        if is_size(value) and value != reference.numbers.get((owner, name)):
            changed[owner].append((name, value))
    return {
        (".".join(filter(None, (path, inner))), name): value
        for inner, module in model.named_modules()
        for name, value in changed.get(unwrapped(inner), ())
        if vars(module).get(name, value) != value
    }


def _changes(fields: Fields, wrong: list[tuple[int, int]], live: Blueprint) -> Iterator[Fields]:
    """Changes that may put some of the `wrong` axes right, the likeliest first."""
    pairs = [pair for pair in dict.fromkeys(wrong) if pair[0]]
    counts = {name: value for name, value in fields.items() if _HEAD_COUNT.search(name)}
    widths = {name: value for name, value in fields.items() if name not in counts and not _HEAD_SIZE.search(name)}
    head_sizes = {value for (_, name), value in live.numbers.items() if name == HEAD_DIM and type(value) is int}
    options: list[tuple[int, Fields]] = []
    for old, new in pairs:
        single = [change for name in counts for _, change in _scaled(name, counts[name], old, new)]
        together = {name: value for change in single for name, value in change.items()}
        heads = [together, *single] if single else []
        own = [option for name in widths for option in _scaled(name, widths[name], old, new)]
        own += [(1, {name: new}) for name, value in widths.items() if value is None]
        options += [*own, *((1, change) for change in heads)]
        options += [(rank + 1, width | change) for (rank, width), change in product(own, heads)]
    if len(head_sizes) == 1 and fields.get(HEAD_DIM) is None:
        options += [(rank + 1, change | {HEAD_DIM: min(head_sizes)}) for rank, change in options]
    options += [(3, {name: size}) for name in fields if _HEAD_SIZE.search(name) for size in head_sizes]
    seen = []
    for _, change in sorted(options, key=lambda option: option[0]):
        if change not in seen:
            seen.append(change)
            yield change


def _scaled(name: str, value: Any, old: int, new: int) -> list[tuple[int, Fields]]:
    """The field in proportion to an axis that went from `old` to `new`. The rank is 0 if it held that very size."""
    if isinstance(value, list | tuple):
        return [
            (rank, {name: type(value)([*value[:i], change[name], *value[i + 1 :]])})
            for i, item in enumerate(value)
            for rank, change in _scaled(name, item, old, new)
        ]
    if isinstance(value, float):
        return [(2, {name: value * new / old})]
    if not value or old % value or (scaled := Fraction(value * new, old)).denominator != 1:
        return []
    return [(0 if value == old else 2, {name: int(scaled)})]
