"""Finds a model's Transformers models, and reads and writes the sizes in their configs. Never imports the library."""

import re
import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from wlab.surgery.reshaping.sizes import is_size
from wlab.surgery.rollback.transaction import ABSENT, Transaction

Fields = dict[str, Any]  # by name, which is dotted inside a nested config, as in "vision_config.hidden_size"

# Many models read this field if it is there, though their config class does not declare it.
HEAD_DIM = "head_dim"
_SIZE = re.compile(r"dim|size|width|emb|inner|hid|head|chan|feat|filters|units|ffn|^d_|_rank|mlp_ratio|expan")
_NO_SIZE = re.compile(r"^_|vocab|_ids?$|batch|chunk|image|patch|kernel|window|position|layers$|drop|prob|eps")


def transformers_models(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost Transformers models, by their paths."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    found: dict[str, nn.Module] = {}
    for path, module in model.named_modules() if base else ():
        is_inner = any(not outer or path.startswith(f"{outer}.") for outer in found)
        if not is_inner and base in type(module).__mro__ and config_of(module) is not None:
            found[path] = module
    return found


def config_of(module: nn.Module) -> Any:
    """None unless the module itself holds a Transformers config."""
    config = vars(module).get("config")
    return config if _is_config(config) else None


def _is_config(value: object) -> bool:
    library = sys.modules.get("transformers.configuration_utils")
    if library is None:
        return False
    return isinstance(value, getattr(library, "PreTrainedConfig", None) or library.PretrainedConfig)


def size_fields(config: Any) -> Fields:
    """The fields that may hold a width or a number of heads. None stands for a size that the model derives."""
    fields: Fields = {}
    for name, value in vars(config).items():
        is_number = value is None or is_size(value) or (isinstance(value, float) and name.endswith("ratio"))
        if _is_config(value):
            fields |= {f"{name}.{inner}": size for inner, size in size_fields(value).items()}
        elif is_number and _SIZE.search(name) and not _NO_SIZE.search(name):
            fields[name] = list(value) if isinstance(value, list) else value
    return fields


def set_fields(tx: Transaction, config: Any, fields: Mapping[str, Any]) -> None:
    """ABSENT deletes a field."""
    for dotted, value in fields.items():
        *path, name = dotted.split(".")
        owner = config
        for part in path:
            owner = getattr(owner, part, None)
        if owner is not None:
            tx.set_item(vars(owner), name, list(value) if isinstance(value, list) else value)


def changes_between(old: Fields, new: Fields) -> Fields:
    """What `set_fields` needs to turn the one into the other."""
    added = [name for name in old.keys() - new.keys() if name.rpartition(".")[2] == HEAD_DIM]
    return {name: value for name, value in new.items() if old.get(name, ABSENT) != value} | dict.fromkeys(added, ABSENT)
