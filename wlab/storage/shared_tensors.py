"""Tensors that a checkpoint takes from an earlier file, with a patch for the few values that have changed.

A tensor is compared with the bytes on disk, and not with a hash of what was once written. So a new checkpoint is whole
even if the earlier file has been damaged. A reference always leads to the tensor itself, never to another reference.
"""

import json
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wlab.storage import headers
from wlab.storage.headers import Header

Bytes = NDArray[np.uint8]
PATCH = "wlab.patch/"
MIN_SAVING = 2**20  # a checkpoint that would save less than this, or than a tenth of its size, stays self-contained
_MIN_TENSOR = 2**12
_MAX_CHANGED = 1 / 32  # of a tensor's 4-byte words. A patch takes 16 bytes for each


class Match(NamedTuple):
    base: int
    patch: NDArray[np.int64]  # (2, n): the places of the words that differ, and their values


def find(folder: Path, tensors: dict[str, Bytes], earlier: Iterable[int]) -> dict[str, Match]:
    """The tensors that need not be written, since the `earlier` checkpoints have them, or nearly so."""
    total = sum(data.size for data in tensors.values())
    if total < MIN_SAVING:
        return {}
    files = folder / headers.CHECKPOINTS
    known = {number: found[1] for number in earlier if (found := headers.holder(files, number))}
    holders = {base: headers.holder(files, base) for n, header in known.items() for base in (n, *header.bases)}
    matches = {}
    for name, data in tensors.items():
        bases = (header.shared[name].base if name in header.shared else number for number, header in known.items())
        for base in dict.fromkeys(bases) if data.size >= _MIN_TENSOR else ():
            if (holder := holders[base]) and (patch := _patch(*holder, name, data)) is not None:
                matches[name] = Match(base, patch)
                break
    saving = sum(tensors[name].size - match.patch.nbytes for name, match in matches.items())
    return matches if saving >= max(MIN_SAVING, total // 10) else {}


def _words(data: Bytes, size: int) -> NDArray[Any]:
    return data if size % 4 else data.view("<u4")


def _patch(path: Path, header: Header, name: str, data: Bytes) -> NDArray[np.int64] | None:
    """It stops reading as soon as too much differs, so a tensor that is being trained costs little."""
    if name not in header.tensors or header.span(name)[1] != data.size:
        return None
    words = _words(data, data.size)
    places, done, allowed = [], 0, int(data.size / 4 * _MAX_CHANGED)
    try:
        for block in headers.blocks(path, *header.span(name)):
            old = _words(np.frombuffer(block, np.uint8), data.size)
            differs = old != words[done : done + old.size]
            if (allowed := allowed - int(np.count_nonzero(differs))) < 0:
                return None
            places.append(np.flatnonzero(differs) + done)
            done += old.size
    except OSError:
        return None
    changed = np.concatenate(places)
    return np.stack([changed, words[changed]]).astype(np.int64)


def read(path: Path, header: Header, name: str) -> Bytes:
    offset, length = header.span(name)
    return np.fromfile(path, np.uint8, min(length, path.stat().st_size), offset=offset)


def load(path: Path, header: Header, name: str, stand_in: Bytes | None = None) -> Bytes | None:
    """A shared tensor of the checkpoint at `path`, or None if its bytes are not to be had.

    With `stand_in`, that is used in place of the earlier file. The checksum decides whether it is the right tensor.
    """
    shared = header.shared[name]
    try:
        if stand_in is not None:
            data = stand_in.copy()
        elif holder := headers.holder(path.parent, shared.base):
            data = read(*holder, name)
        else:
            return None
        if data.size != shared.size:
            return None
        if PATCH + name in header.tensors:
            places, values = read(path, header, PATCH + name).view("<i8").reshape(2, -1)
            _words(data, data.size)[places] = values
    except (OSError, LookupError, ValueError):
        return None
    return data if zlib.crc32(data.data) == shared.crc32 else None


def keep_only(path: Path, header: Header, names: Collection[str]) -> None:
    """Write the remains of a removed checkpoint again, with only these tensors."""
    listed: dict[str, Any] = {"__metadata__": {"wlab.format": "2"}}
    kept, end = [name for name in header.tensors if name in names], 0
    for name in kept:
        listed[name] = header.tensors[name] | {"data_offsets": [end, end := end + header.span(name)[1]]}
    text = json.dumps(listed).encode()
    text += b" " * (-len(text) % 8)
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for name in kept:
                file.writelines(headers.blocks(path, *header.span(name)))
        headers.sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
