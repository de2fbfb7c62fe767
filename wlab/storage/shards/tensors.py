"""Writes shards through `torch.distributed.checkpoint`, and reads any block of a tensor back from them.

The folder is an ordinary checkpoint of that package. Its `.metadata` is a pickle, which wlab never loads: `index.json`
says the same. The package's own `save` is not used, since its collectives would hang if one rank failed.
"""

import io
import json
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wlab.storage import headers
from wlab.storage.shards.folders import Manifest
from wlab.surgery.sharding.shards import Block, has_plain_layout, is_first_replica, local
from wlab.surgery.stored_tensors import StoredTensor, dtype_name

_INDEX = "index.json"
_CPU = torch.device("cpu")


class Written(NamedTuple):
    """What one rank has written."""

    plan: Any
    results: list[Any]
    files: Manifest


def write(folder: Path, rank: int, shards: dict[str, Tensor]) -> Written:
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
    from torch.distributed.checkpoint.filesystem import FileSystemWriter

    if odd := next((name for name, tensor in shards.items() if not has_plain_layout(tensor)), None):
        raise RuntimeError(f"{odd} is neither replicated nor sharded along one axis")
    own = {name: t.detach() for name, t in shards.items() if is_first_replica(t) and local(t).numel()}
    planner, writer = DefaultSavePlanner(flatten_state_dict=False), FileSystemWriter(folder)
    planner.set_up_planner(own, is_coordinator=rank == 0)
    plan = writer.prepare_global_plan([planner.create_local_plan()] * (rank + 1))[rank]  # which names the rank's file
    results = writer.write_data(plan, planner).wait() if own else []
    return Written(plan, results, _manifest(folder, {result.storage_data.relative_path for result in results}))


def finish(folder: Path, written: list[Written]) -> Manifest:
    """On rank 0, once every rank has written."""
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
    from torch.distributed.checkpoint.filesystem import FileSystemWriter

    _, metadata = DefaultSavePlanner(flatten_state_dict=False).create_global_plan([each.plan for each in written])
    FileSystemWriter(folder).finish(metadata, [each.results for each in written])
    index: dict[str, Any] = {}
    for each in written:
        places = {result.index: result.storage_data for result in each.results}
        for item in each.plan.items:
            data, place = item.tensor_data, places[item.index]
            dtype = dtype_name(data.properties.dtype)
            entry = index.setdefault(item.index.fqn, {"dtype": dtype, "shape": list(data.size), "chunks": []})
            chunk = {"offsets": list(data.chunk.offsets), "sizes": list(data.chunk.sizes)}
            entry["chunks"].append(chunk | {"file": place.relative_path, "start": place.offset, "bytes": place.length})
    (folder / _INDEX).write_text(json.dumps(index))
    headers.sync(folder / _INDEX)
    headers.sync(folder)
    files = {name: sums for each in written for name, sums in each.files.items()}
    for name, (size, _) in files.items():
        if headers.size_of(folder / name) != size:
            raise OSError(0, f"rank 0 cannot see the {name} that another rank has written")
    return files | _manifest(folder, {_INDEX, ".metadata"})


def _manifest(folder: Path, names: set[str]) -> Manifest:
    return {name: ((folder / name).stat().st_size, headers.crc32(folder / name)) for name in sorted(names)}


def stored_in(folder: Path) -> dict[str, StoredTensor]:
    """The folder's tensors. Their values are read when they are asked for."""
    tensors = {}
    for name, entry in json.loads((folder / _INDEX).read_text()).items():
        read_block = partial(_read_block, folder, entry)
        whole = partial(read_block, tuple(slice(0, size) for size in entry["shape"]))
        tensors[name] = StoredTensor(
            torch.Size(entry["shape"]), getattr(torch, entry["dtype"]), _CPU, whole, read_block
        )
    return tensors


def _read_block(folder: Path, entry: dict[str, Any], block: Block) -> Tensor:
    sizes = [span.stop - span.start for span in block]
    values = torch.empty(sizes, dtype=getattr(torch, entry["dtype"]), device=_CPU)
    for chunk in entry["chunks"]:
        offsets = chunk["offsets"]
        ends = [offset + size for offset, size in zip(offsets, chunk["sizes"])]
        overlap = [(max(span.start, a), min(span.stop, b)) for span, a, b in zip(block, offsets, ends)]
        if all(start < stop for start, stop in overlap):
            data = b"".join(headers.blocks(folder / chunk["file"], chunk["start"], chunk["bytes"]))
            stored = torch.load(io.BytesIO(data), map_location=_CPU, weights_only=True)
            values[_from(overlap, [span.start for span in block])] = stored[_from(overlap, offsets)]
    return values


def _from(spans: list[tuple[int, int]], origin: list[int]) -> Block:
    return tuple(slice(start - first, stop - first) for (start, stop), first in zip(spans, origin))
