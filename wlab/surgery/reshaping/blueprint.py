"""Builds a Transformers model on the meta device, to learn which shapes and numbers a config gives it."""

import copy
import json
import logging
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from wlab.surgery.isolation import own_attributes
from wlab.surgery.reshaping.config_fields import Fields, config_of, set_fields
from wlab.surgery.reshaping.sizes import Setting, is_size
from wlab.surgery.rng import fork_rng
from wlab.surgery.rollback.transaction import Transaction

# The parts of a path that PEFT, torch.compile and activation checkpointing add.
_WRAPPERS = frozenset(("base_layer", "original_module", "_orig_mod", "_checkpoint_wrapped_module"))
_CACHED = 64
_cache: OrderedDict[tuple[type, str, bool], "Blueprint | None"] = OrderedDict()


class Blueprint(NamedTuple):
    shapes: dict[str, tuple[int, ...]]  # of the parameters and buffers
    numbers: dict[Setting, Any]  # the modules' numeric attributes, and their buffers that are a single number

    @classmethod
    def of(cls, model: nn.Module) -> "Blueprint":
        shapes, numbers = {}, {}
        for wrapped_path, module in model.named_modules(remove_duplicate=False):
            path = unwrapped(wrapped_path)
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    shapes[f"{path}.{name}"] = tuple(tensor.shape)
                    if not tensor.ndim and tensor.is_floating_point() and name in module._buffers:
                        numbers[path, name] = None if tensor.is_meta else float(tensor)
            for name in own_attributes(module):
                if is_size(value := vars(module)[name]) or isinstance(value, float):
                    numbers[path, name] = value
        return cls(shapes, numbers)

    def mismatches(self, live: "Blueprint") -> list[tuple[int, int]]:
        """This size and the live one, for each axis that differs. The live model may lack a part, like a pooler."""
        return [
            (size, live_size)
            for name, shape in self.shapes.items()
            for size, live_size in zip(shape, live.shapes.get(name, shape))
            if size != live_size
        ]


def unwrapped(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)


def build(model: nn.Module, fields: Fields, *, reloaded: bool = False) -> Blueprint | None:
    """What the model's class builds from its config with these fields changed. None if it rejects them.

    With `reloaded`, the config goes through JSON and the library's validation, as in `from_pretrained`.
    """
    try:
        config = copy.deepcopy(config_of(model))
        with Transaction() as tx:
            set_fields(tx, config, fields)
        key = (type(model), repr(config.to_dict()), reloaded)
    except Exception:  # the user's config. The edit's reply then warns that no config fits
        return None
    if key not in _cache:
        _cache[key] = _build(type(model), config, reloaded)
        if len(_cache) > _CACHED:
            _cache.popitem(last=False)
    _cache.move_to_end(key)
    return _cache[key]


def _build(kind: type[nn.Module], config: Any, reloaded: bool) -> Blueprint | None:
    try:
        with fork_rng(), _quietly():
            if reloaded:
                config = type(config).from_dict(json.loads(config.to_json_string()))
            with torch.device("meta"), _NumbersOnHost():
                return Blueprint.of(kind(config))
    except Exception:  # the library's validation, or the model's constructor. That is the answer that was asked for
        return None


@contextmanager
def _quietly() -> Iterator[None]:
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


class _NumbersOnHost(TorchFunctionMode):
    """Keeps the values of a scale factor in a buffer, and of drop rates that a constructor reads back."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_number = func is torch.tensor and args and isinstance(args[0], int | float)
        if is_number or func is torch.linspace:
            kwargs = (kwargs or {}) | {"device": "cpu"}
        return func(*args, **(kwargs or {}))
