"""Tells the user whether what their script saves can still be loaded after a reshape."""

from typing import Any

from wlab.surgery.network import Network
from wlab.surgery.reshaping.config_fields import transformers_models
from wlab.surgery.reshaping.config_search import is_described
from wlab.surgery.reshaping.reshape import Reshaped
from wlab.text import Note

NEEDS_LOAD_INTO = "needs_load_into"
_LOAD = "`wlab.load_into(model, path)`"


def saving_notes(network: Network, result: Reshaped) -> list[str]:
    warning = _warning(network, result)
    return [*config_notes(network, result.config), *([Note(warning, NEEDS_LOAD_INTO)] if warning else [])]


def config_notes(network: Network, changes: dict[str, tuple[Any, Any]]) -> list[str]:
    if not changes:
        return []
    fields = "; ".join(f"{name} {old} -> {new}" for name, (old, new) in changes.items())
    text = f"The Transformers config was updated to the new sizes: {fields}."
    if network.in_own_loop:
        text += f" A script that resumes by building its model from the old config needs {_LOAD}."
    return [Note(text, "config_updated")]


def _warning(network: Network, result: Reshaped) -> str | None:
    is_resized = any(old != new for old, new in result.tensors.values())
    models = transformers_models(network.model)
    has_adapter = any("peft_config" in vars(module) for module in network.model.modules())
    if has_adapter and not is_resized:
        if not any("lora_" in name or "modules_to_save" in name for name in result.tensors):
            return None
        return (
            "The base model's neurons have moved, so the PEFT adapter would give wrong outputs on its original base. "
            f"Save the whole model, as `wlab export` does, and load it with {_LOAD}."
        )
    if not is_resized:
        return None
    shapes = {name: parameter.shape for name, parameter in network.model.named_parameters()}
    differing = [name for name, shape in network.first_shapes.items() if shapes.get(name, shape) != shape]
    warnings = []
    if has_adapter and differing:
        warnings.append("The PEFT adapter no longer fits its original base model, and does not hold the edited one.")
    if not all(map(is_described, models.values())):
        warnings.append(
            "No Transformers config describes these sizes, so `from_pretrained` will fail on what `save_pretrained` "
            f"writes, and so will a resume by `load_state_dict`. Load it with {_LOAD}, or use `wlab shrink --uniform`, "
            "which keeps to sizes that a config can describe."
        )
    elif warnings:
        warnings.append(f"Save the whole model, as `wlab export` does, and load it with {_LOAD}.")
    elif network.in_own_loop:
        inside = {id(parameter) for model in models.values() for parameter in model.parameters()}
        if any(id(network.model.get_parameter(name)) not in inside for name in differing):
            warnings.append(
                f"`load_state_dict` into a freshly built model will fail on what the script saves now, so use {_LOAD}."
            )
    return " ".join(warnings) or None
