"""A checkpoint file as bytes: its name, its header and its checksums. This needs no torch."""

import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

CHECKPOINTS = "checkpoints"
WHOLE = ".safetensors"
REMAINS = ".tensors"  # what other checkpoints still need of one that was removed
BLOCK = 2**22
_MAX_HEADER = 10**8  # as in safetensors


class Shared(NamedTuple):
    """A tensor that is in an earlier checkpoint's file, but for the patch that this file may have."""

    base: int
    dtype: str
    shape: list[int]
    size: int
    crc32: int  # of its bytes, with the patch applied


class Header(NamedTuple):
    start: int  # of the tensors' bytes in the file
    tensors: dict[str, Any]  # as safetensors lists them
    metadata: dict[str, str]
    record: dict[str, Any]  # what the index needs. It is empty in a file of the first release
    shared: dict[str, Shared]

    def span(self, name: str) -> tuple[int, int]:
        """A tensor's offset in the file, and its length."""
        begin, end = self.tensors[name]["data_offsets"]
        return self.start + begin, end - begin

    @property
    def has_others(self) -> bool:
        """Whether some of the checkpoint's tensors are in other files, which takes format 2."""
        return self.metadata["wlab.format"] != "1"

    @property
    def bases(self) -> set[int]:
        return {tensor.base for tensor in self.shared.values()}


def path_of(folder: Path, number: int, suffix: str = WHOLE) -> Path:
    return folder / CHECKPOINTS / f"{number:06d}{suffix}"


def numbers(folder: Path, suffix: str = WHOLE) -> list[int]:
    """The numbers of the files that are there, in order."""
    try:
        names = os.listdir(folder / CHECKPOINTS)
    except OSError:
        return []
    pattern = re.compile(rf"([0-9]{{6}}|[1-9][0-9]{{6,15}}){re.escape(suffix)}")
    return sorted(int(found[1]) for name in names if (found := pattern.fullmatch(name)))


def size_of(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:
        return None


def read(path: Path) -> Header | None:
    """None if the file is absent, or does not begin like one of wlab's. Do not change the result."""
    try:
        found = path.stat()
        return _read(path, (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        return None


@lru_cache(maxsize=64)
def _read(path: Path, version: object) -> Header:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        tensors = json.loads(file.read(min(length, _MAX_HEADER)))
    metadata = tensors.pop("__metadata__")
    int(metadata["wlab.format"])
    shared = {name: Shared(*fields) for name, fields in json.loads(metadata.get("wlab.shared", "{}")).items()}
    header = Header(8 + length, tensors, metadata, dict(json.loads(metadata.get("wlab.index", "{}"))), shared)
    if any(min(header.span(name)) < 0 or "shape" not in tensors[name] for name in tensors):
        raise ValueError(path)
    return header


def holder(files: Path, base: int) -> tuple[Path, Header] | None:
    """The file among `files` that has a checkpoint's tensors, whether or not the checkpoint has been removed."""
    for suffix in (WHOLE, REMAINS):
        if header := read(path := files / f"{base:06d}{suffix}"):
            return path, header
    return None


def blocks(path: Path, offset: int, length: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(offset)
        while length:
            if len(block := file.read(min(length, BLOCK))) < min(length, BLOCK):
                raise OSError(0, "it is cut short")
            length -= len(block)
            yield block


def crc32(path: Path) -> int:
    crc = 0
    for block in blocks(path, 0, path.stat().st_size):
        crc = zlib.crc32(block, crc)
    return crc


def matches(path: Path, size: int, crc: int) -> bool:
    try:
        return path.stat().st_size == size and crc32(path) == crc
    except OSError:
        return False


def content_crc(metadata: dict[str, str], tensors: dict[str, tuple[list[int], Iterable[Any]]]) -> str:
    """The checksum that a file carries of itself. Each tensor is given as its shape, and its bytes in pieces."""
    crc = zlib.crc32(json.dumps({k: v for k, v in metadata.items() if k != "wlab.crc32"}, sort_keys=True).encode())
    for name in sorted(tensors):
        shape, pieces = tensors[name]
        crc = zlib.crc32(json.dumps([name, shape]).encode(), crc)
        for piece in pieces:
            crc = zlib.crc32(piece, crc)
    return str(crc)


def is_intact(path: Path, header: Header) -> bool:
    """Judges a file without the index. One of the first release has no checksum, so only its length tells."""
    if "wlab.state" not in header.metadata:
        return False
    if size_of(path) != max((sum(header.span(name)) for name in header.tensors), default=header.start):
        return False
    if header.metadata.keys() == {"wlab.format", "wlab.state"}:
        return True
    tensors: dict[str, tuple[list[int], Iterable[Any]]] = {
        name: (entry["shape"], blocks(path, *header.span(name))) for name, entry in header.tensors.items()
    }
    try:
        return content_crc(header.metadata, tensors) == header.metadata.get("wlab.crc32")
    except OSError:
        return False


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
