"""Gives a model the shapes of an edited one, ahead of `fully_shard`."""

import os
from pathlib import Path

import torch
from torch import nn

from wlab.errors import Refused
from wlab.surgery.exported_weights.loading import Model, set_sizes
from wlab.surgery.exported_weights.matching import match
from wlab.surgery.exported_weights.reading import read_weights
from wlab.surgery.layers import unwrap
from wlab.surgery.rollback.transaction import Transaction
from wlab.surgery.sharding.units import units_of


def load_shapes(model: Model, path: str | os.PathLike[str]) -> Model:
    """Resize a freshly built model to match a file from `wlab export`, without reading the file's weights.

    The model may be on the meta device. A tensor that grows repeats its values, which a resumed run then replaces.

        wlab.load_shapes(model, "pruned.safetensors")
        fully_shard(model)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"load_shapes takes an nn.Module and then a path, not {type(model).__name__} first")
    if units_of(model):
        raise Refused("The model is sharded already. Call load_shapes before fully_shard.", code="weights_mismatch")
    inner = unwrap(model)
    matches, settings = match(inner, read_weights(Path(path).expanduser()), path)
    with Transaction() as tx:
        old_shapes = {}
        for _, tensor, saved in matches:
            if tensor.shape != saved.shape:
                values = tensor.detach()
                for axis, size in enumerate(saved.shape):
                    values = values.index_select(axis, torch.arange(size, device=values.device) % values.shape[axis])
                old_shapes[id(tensor)] = tuple(tensor.shape)
                tx.set_attribute(tensor, "data", values)
        set_sizes(tx, inner, settings, old_shapes)
    return model
