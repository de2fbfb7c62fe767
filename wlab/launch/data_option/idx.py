"""Reads a folder of IDX files, the format of MNIST."""

import gzip
import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wlab.launch.data_option.arrays import Pair, contents_of, require_size
from wlab.launch.data_option.contents import Contents, invalid

EVAL_WORDS = ("eval", "val", "valid", "validation", "test", "t10k")
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def role_of(path: Path) -> tuple[str, str] | None:
    """`train-images-idx3-ubyte.gz` is ("train", "images")."""
    name = path.name.lower()
    kind = next((kind for kind in ("images", "labels") if kind in name), None)
    if not kind or not path.is_file() or ("idx" not in name and "ubyte" not in name):
        return None
    return ("eval" if any(word in name for word in EVAL_WORDS) else "train"), kind


def read(folder: Path, paths: list[Path]) -> Contents:
    return contents_of(read_pairs(folder, paths), folder)


def read_pairs(folder: Path, paths: list[Path]) -> list[Pair]:
    files: dict[tuple[str, str], Path] = {}
    for path in paths:
        if role := role_of(path):
            first = files.setdefault(role, path)  # sorted, so an unpacked file comes ahead of its .gz
            if path.name.lower().removesuffix(".gz") != first.name.lower().removesuffix(".gz"):
                raise invalid(f"Both {first.name} and {path.name} could be the {' '.join(role)}. Keep one in {folder}.")
    splits: list[Pair] = []
    for split in ("train", "eval"):
        missing = [kind for kind in ("images", "labels") if (split, kind) not in files]
        if len(missing) == 2 and splits:
            break
        if missing:
            raise invalid(f"{folder} has no IDX file of {split} {missing[0]}, such as train-images-idx3-ubyte.gz.")
        splits.append((_read_file(files[split, "images"]), _read_file(files[split, "labels"])))
    return splits


def _read_file(path: Path) -> NDArray[Any]:
    with path.open("rb") as raw:
        zipped = raw.read(2) == b"\x1f\x8b"  # browsers unpack a download and keep its name
    try:
        with gzip.open(path) if zipped else path.open("rb") as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES or not 0 < magic[3] <= 8:
                raise invalid(f"{path} is not an IDX file: it begins with {magic!r}.")
            shape = [int.from_bytes(file.read(4), "big") for _ in range(magic[3])]
            dtype = np.dtype(_IDX_TYPES[magic[2]])
            size = math.prod(shape) * dtype.itemsize
            require_size(size, path)
            data = bytearray()
            while len(data) < size and (chunk := file.read(min(2**24, size - len(data)))):
                data += chunk
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise invalid(f"{path} is damaged ({error}). Download it again.") from None
    if len(data) < size or not size:
        raise invalid(f"{path} is cut short: its header promises {size:,} bytes, and it has {len(data):,}.")
    return np.frombuffer(data, dtype).reshape(shape)
