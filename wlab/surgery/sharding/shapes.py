"""Gives a model the shapes of an edited one, ahead of `fully_shard`."""

import os

import torch
from torch import nn

from wlab.errors import Refused
from wlab.surgery import exported_weights
from wlab.surgery.exported_weights import Model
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
    shapes, settings = exported_weights.read_shapes(os.fspath(path))
    inner = unwrap(model)
    live = exported_weights.tensors_of(inner)
    exported_weights.require_same_names(shapes, live, path)
    with Transaction() as tx:
        resized = set()
        for name, shape in shapes.items():
            tensor = live[name]
            exported_weights.require_same_rank(name, tensor, shape, path)
            if list(tensor.shape) != shape:
                values = tensor.detach()
                for axis, size in enumerate(shape):
                    values = values.index_select(axis, torch.arange(size, device=values.device) % values.shape[axis])
                tx.set_attribute(tensor, "data", values)
                resized.add(id(tensor))
        exported_weights.set_sizes(tx, inner, settings, resized)
    return model
