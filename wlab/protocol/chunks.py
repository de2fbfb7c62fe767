"""Cuts a file or a tensor into the chunks that `wlab.v1` streams."""

from collections.abc import Iterator
from mmap import mmap

_CHUNK_BYTES = 2**20


def chunks_of(data: bytes | mmap) -> Iterator[bytes]:
    for start in range(0, len(data), _CHUNK_BYTES):
        yield data[start : start + _CHUNK_BYTES]
