"""Gathers a sharded model's weights for an export."""

import json
from typing import IO

import torch
from safetensors.torch import save
from torch import Tensor

from wlab.surgery.exported_weights import writing
from wlab.surgery.sharding.network import ShardedNetwork
from wlab.surgery.sharding.shards import Block, block_of, is_first_replica, is_sharded, local
from wlab.surgery.stored_tensors import as_bytes


def contents(network: ShardedNetwork) -> writing.Contents:
    """All the weights at once, in rank 0's host memory."""
    with network.units.without_fsdp():
        tensors = writing.tensors_of(network.model)
    distinct = {id(tensor): tensor for tensor in tensors.values()}
    copies = {key: gathered(network, tensor) for key, tensor in distinct.items()}
    return writing.Contents({name: copies[id(t)] for name, t in tensors.items()}, writing.metadata_of(network))


def write(network: ShardedNetwork, file: IO[bytes]) -> None:
    """Write a safetensors file. Rank 0 holds one tensor at a time."""
    with network.units.without_fsdp():
        tensors = writing.tensors_of(network.model)
    # The widest types come first, so that every tensor is aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())
    header: dict[str, object] = {"__metadata__": writing.metadata_of(network)}
    end = 0
    for name in names:
        tensor = tensors[name]
        span = [end, end := end + tensor.numel() * tensor.element_size()]
        header[name] = {"dtype": _dtype_name(tensor.dtype), "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        file.write(as_bytes(gathered(network, tensors[name])).numpy().data)
    file.flush()


def _dtype_name(dtype: torch.dtype) -> str:
    """As safetensors spells it."""
    data = save({"": torch.empty(0, dtype=dtype, device="cpu")})
    return str(json.loads(data[8:])[""]["dtype"])


def gathered(network: ShardedNetwork, tensor: Tensor) -> Tensor:
    """A whole copy on the CPU of one of the model's tensors."""
    if not is_sharded(tensor):
        return writing.host_copy(tensor)
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    for block, shard in filter(
        None, network.ranks.collect(_own_shard, list(network.units.parameters).index(id(tensor)))
    ):
        whole[block] = shard
    return whole


def _own_shard(network: ShardedNetwork, number: int) -> tuple[Block, Tensor] | None:
    tensor = list(network.units.parameters.values())[number]
    if not is_first_replica(tensor) or not local(tensor).numel():
        return None
    return block_of(tensor), local(tensor).detach().to("cpu", copy=True)
