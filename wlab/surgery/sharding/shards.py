"""Where a rank's shard lies in a DTensor. Nothing here communicates, and DTensor is imported only once there is one."""

from typing import Any

from torch import Tensor

Block = tuple[slice, ...]  # a range of indices for each axis


def is_sharded(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or any other tensor itself. Do not keep it, since FSDP may replace it."""
    return tensor if type(tensor) is Tensor else getattr(tensor, "_local_tensor", tensor)


def has_plain_layout(tensor: Any) -> bool:
    """Whether a DTensor of plain values is cut along one axis at most, as under FSDP without tensor parallelism."""
    cuts = [placement for placement in tensor.placements if not placement.is_replicate()]
    return [type(cut).__name__ for cut in cuts] in ([], ["Shard"]) and type(local(tensor).data) is Tensor


def block_of(tensor: Any) -> Block:
    """The part of the whole tensor that this rank has. It may be empty."""
    block = [slice(0, size) for size in tensor.shape]
    if is_sharded(tensor):
        mesh = tensor.device_mesh
        for axis, (placement, position) in enumerate(zip(tensor.placements, mesh.get_coordinate())):
            if placement.is_shard():
                size = tensor.shape[placement.dim]
                length = -(-size // mesh.size(axis))  # as in `torch.chunk`
                block[placement.dim] = slice(min(size, position * length), min(size, (position + 1) * length))
    return tuple(block)


def is_first_replica(tensor: Any) -> bool:
    """Under HSDP several ranks have the same shard, and only the first of them speaks for it."""
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate())
    return all(position == 0 for placement, position in places if placement.is_replicate())


def is_sharded_like(tensor: Any, other: Any) -> bool:
    return is_sharded(tensor) and (tensor.shape, tensor.placements) == (other.shape, other.placements)


def sharded_like(template: Any, shard: Tensor) -> Tensor:
    """A DTensor with the shape and the layout of `template`, of which this rank has `shard`."""
    from torch.distributed.tensor import DTensor

    mesh, placements = template.device_mesh, template.placements
    whole = DTensor.from_local(shard, mesh, placements, shape=template.shape, stride=template.stride())
    whole._local_tensor = shard.to(local(template).device)  # under CPU offloading, that is not the mesh's device
    return whole


def replicated_beside(template: Any, values: Tensor) -> Tensor:
    """A DTensor on the ranks of `template`, each of which has all of these values."""
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(values, template.device_mesh)
