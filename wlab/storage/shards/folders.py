"""A checkpoint's folder of shards as bytes: its name, its size and its checksums. This needs no torch."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

from wlab.storage import headers
from wlab.storage.headers import Header

SHARDS = ".shards"
PARTIAL = ".shards-partial"  # while it is written or removed
KEY = "wlab.shards"  # in the header of the checkpoint's file

Manifest = dict[str, tuple[int, int]]  # each file's size and CRC-32


def manifest_of(header: Header | None) -> Manifest:
    """Empty for a checkpoint that has no shards."""
    manifest: Manifest = json.loads(header.metadata[KEY]) if header and KEY in header.metadata else {}
    return manifest


def beside(path: Path, header: Header) -> Path:
    """The folder goes by the checkpoint's own number, even if its file has been renamed."""
    return path.with_name(f"{header.record['id']:06d}{SHARDS}")


def first_bad_file(path: Path, header: Header, *, read: bool) -> Path | None:
    """One of the checkpoint's shards that is missing or has another size, or with `read` another content."""
    for name, (size, crc) in manifest_of(header).items():
        file = beside(path, header) / name
        if not (headers.matches(file, size, crc) if read else headers.size_of(file) == size):
            return file
    return None


def are_there(path: Path) -> bool:
    """Whether the shards of this checkpoint file, if it has any, are there in full. It does not read them."""
    header = headers.read(path)
    return header is None or first_bad_file(path, header, read=False) is None


def size_of(folder: Path, number: int) -> int:
    """What a checkpoint's shards take on the disk. `folder` is the run's."""
    try:
        return sum(headers.size_of(file) or 0 for file in headers.path_of(folder, number, SHARDS).iterdir())
    except OSError:
        return 0


def remove(folder: Path, number: int) -> None:
    """It is renamed first, so that the next start removes whatever a crash leaves of it."""
    with suppress(FileNotFoundError):
        headers.path_of(folder, number, SHARDS).rename(headers.path_of(folder, number, PARTIAL))
    discard(folder, number)


def discard(folder: Path, number: int) -> None:
    shutil.rmtree(headers.path_of(folder, number, PARTIAL), ignore_errors=True)
