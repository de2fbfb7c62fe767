"""A model's state dict as a safetensors file or a torch.save file, with its size attributes beside the tensors."""

import io
import json
from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor, nn

from wlab.surgery.layers import plain_name
from wlab.surgery.network import Network
from wlab.surgery.reshaping import sizes

Settings = dict[str, dict[str, Any]]  # the size attributes, by the path of each module
SIZES_KEY = "wlab.sizes"


class Contents(NamedTuple):
    tensors: dict[str, Tensor]  # copies on the CPU. The names of a tied weight share one
    metadata: dict[str, str]


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return {plain_name(name): t for name, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}


def host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().to("cpu", copy=True, memory_format=torch.contiguous_format)


def contents(network: Network) -> Contents:
    tensors = tensors_of(network.model)
    distinct = {id(tensor): tensor for tensor in tensors.values()}
    copies = {key: host_copy(tensor) for key, tensor in distinct.items()}
    return Contents({name: copies[id(tensor)] for name, tensor in tensors.items()}, metadata_of(network))


def metadata_of(network: Network) -> dict[str, str]:
    standard = {path: sizes.stored_sizes(module) for path, module in network.model.named_modules()}
    return metadata_for(standard, network.resized_attributes())


def metadata_for(standard: Settings, attributes: dict[tuple[str, str], Any]) -> dict[str, str]:
    """`standard` has the sizes under torch's own names, and `attributes` those that the user's modules have named."""
    settings = {plain_name(path): dict(own) for path, own in standard.items() if own}
    for (path, name), value in attributes.items():
        if sizes.is_size(value):
            settings.setdefault(plain_name(path), {})[name] = value
    return {"format": "pt", SIZES_KEY: json.dumps(settings)}


def as_safetensors(contents: Contents) -> bytes:
    """The format has no ties, so a tied weight is written under each of its names."""
    first_names = {id(tensor): name for name, tensor in contents.tensors.items()}
    untied = {name: t if first_names[id(t)] == name else t.clone() for name, t in contents.tensors.items()}
    return save(untied, contents.metadata)


def as_pt(contents: Contents) -> bytes:
    """The sizes go where torch keeps a state dict's own metadata, so that every item of the dict is a tensor."""
    state_dict = OrderedDict(contents.tensors)
    vars(state_dict)["_metadata"] = {"": {SIZES_KEY: contents.metadata[SIZES_KEY]}}
    file = io.BytesIO()
    torch.save(state_dict, file)
    return file.getvalue()
