"""The sources of `--data`: the bundled digits, IDX files, an .npz, or folders of images."""

import gzip
import math
import zipfile
import zlib
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import TensorDataset

from wlab.engine.data.image_files import ImageFiles
from wlab.errors import Refused, UsageError

MAX_ARRAY_BYTES = 16 * 2**30
_EVAL_WORDS = ("eval", "val", "valid", "validation", "test", "t10k")
_INPUT_NAMES = ("x", "images", "inputs", "data", "features", "arr_0")
_TARGET_NAMES = ("y", "labels", "targets", "target", "arr_1")
_IMAGE_SUFFIXES = frozenset([".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".pgm", ".ppm"])
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


class Splits(NamedTuple):
    train: Any
    eval: Any = None
    class_names: list[str] | None = None


def load(source: str) -> Splits:
    path = Path(source).expanduser()
    if source.lower() == "digits" and not path.exists():
        return digits()
    try:
        if path.is_dir():
            return idx_folder(path) if any(map(_idx_role, _visible(path))) else image_folders(path)
        if path.is_file():
            return npz(path)
    except OSError as error:
        raise Refused(
            f"Cannot read {error.filename or source}: {error.strerror or error}.", code="file_unreadable"
        ) from None
    raise UsageError(
        f"--data {source} does not exist. Give `digits`, a folder of class folders, a folder of IDX files, or an .npz.",
        code="no_such_file",
    )


def digits() -> Splits:
    """The UCI handwritten digits as 1x8x8 images from 0 to 1. Every fifth is held out."""
    data = (resources.files("wlab.examples") / "digits.csv.gz").read_bytes()
    table = np.loadtxt(gzip.decompress(data).splitlines(), delimiter=",", dtype=np.float32)
    images = torch.from_numpy(table[:, :64] / 16).reshape(-1, 1, 8, 8)
    labels = torch.from_numpy(table[:, 64]).long()
    held_out = torch.arange(len(labels)) % 5 == 4
    train, test = (TensorDataset(images[rows], labels[rows]) for rows in (~held_out, held_out))
    return Splits(train, test)


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def _idx_role(path: Path) -> tuple[str, str] | None:
    """`train-images-idx3-ubyte.gz` is ("train", "images")."""
    name = path.name.lower()
    kind = next((kind for kind in ("images", "labels") if kind in name), None)
    if not kind or not path.is_file() or ("idx" not in name and "ubyte" not in name):
        return None
    return ("eval" if any(word in name for word in _EVAL_WORDS) else "train"), kind


def idx_folder(folder: Path) -> Splits:
    files: dict[tuple[str, str], Path] = {}
    for path in _visible(folder):
        if role := _idx_role(path):
            first = files.setdefault(role, path)  # sorted, so an unpacked file comes ahead of its .gz
            if path.name.lower().removesuffix(".gz") != first.name.lower().removesuffix(".gz"):
                raise Refused(
                    f"Both {first.name} and {path.name} could be the {' '.join(role)}. Keep one in {folder}.",
                    code="invalid_data",
                )
    splits: list[TensorDataset] = []
    for split in ("train", "eval"):
        missing = [kind for kind in ("images", "labels") if (split, kind) not in files]
        if len(missing) == 2 and splits:
            break
        if missing:
            raise Refused(
                f"{folder} has no IDX file of {split} {missing[0]}, such as train-images-idx3-ubyte.gz.",
                code="invalid_data",
            )
        splits.append(_to_dataset(read_idx(files[split, "images"]), read_idx(files[split, "labels"]), folder))
    return Splits(splits[0], splits[1] if len(splits) > 1 else None)


def read_idx(path: Path) -> NDArray[Any]:
    with path.open("rb") as raw:
        zipped = raw.read(2) == b"\x1f\x8b"  # browsers unpack a download and keep its name
    try:
        with gzip.open(path) if zipped else path.open("rb") as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES or not 0 < magic[3] <= 8:
                raise Refused(f"{path} is not an IDX file: it begins with {magic!r}.", code="invalid_data")
            shape = [int.from_bytes(file.read(4), "big") for _ in range(magic[3])]
            dtype = np.dtype(_IDX_TYPES[magic[2]])
            size = math.prod(shape) * dtype.itemsize
            _require_size(size, path)
            data = bytearray()
            while len(data) < size and (chunk := file.read(min(2**24, size - len(data)))):
                data += chunk
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise Refused(f"{path} is damaged ({error}). Download it again.", code="invalid_data") from None
    if len(data) < size or not size:
        raise Refused(
            f"{path} is cut short: its header promises {size:,} bytes, and it has {len(data):,}.", code="invalid_data"
        )
    return np.frombuffer(data, dtype).reshape(shape)


def _require_size(size: int, path: Path) -> None:
    if size > MAX_ARRAY_BYTES:
        raise Refused(
            f"{path} holds {size / 2**30:,.0f} GiB, and --data reads at most 16 GiB. Define `train_data` instead.",
            code="limit_exceeded",
        )


def npz(path: Path) -> Splits:
    if not zipfile.is_zipfile(path):
        raise Refused(
            f"{path} is not an .npz file. Save one with numpy.savez(path, x=inputs, y=targets).", code="invalid_data"
        )
    try:
        with zipfile.ZipFile(path) as archive:
            _require_size(sum(entry.file_size for entry in archive.infolist()), path)
        with np.load(path, allow_pickle=False) as file:
            arrays = {name.strip().lower(): file[name] for name in file.files}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise Refused(
            f"Cannot read {path}: {error}. It must hold plain arrays, with no Python objects.", code="invalid_data"
        ) from None

    def named(names: Sequence[str], word: str) -> NDArray[Any] | None:
        keys = (key.strip("_") for name in names for key in (f"{name}_{word}", f"{word}_{name}"))
        return next((arrays[key] for key in keys if key in arrays), None)

    def split(words: Sequence[str]) -> tuple[NDArray[Any], NDArray[Any]] | None:
        pairs = ((named(_INPUT_NAMES, word), named(_TARGET_NAMES, word)) for word in words)
        return next(((x, y) for x, y in pairs if x is not None and y is not None), None)

    train, held_out = split(("train", "")), split(_EVAL_WORDS)
    if train is None:
        raise Refused(
            f"{path} has the arrays {', '.join(arrays) or '(none)'}. "
            "wlab needs x and y, or x_train and y_train (with x_test and y_test to evaluate on).",
            code="invalid_data",
        )
    pairs = [train, held_out] if held_out else [train]
    names = None
    if train[1].dtype.kind in "US":  # class names in place of numbers
        names = sorted({name for _, y in pairs for name in y.astype(str).ravel().tolist()})
        pairs = [(x, np.searchsorted(names, y.astype(str))) for x, y in pairs]
    datasets = [_to_dataset(x, y, path) for x, y in pairs]
    return Splits(datasets[0], datasets[1] if held_out else None, names)


def _to_dataset(x: NDArray[Any], y: NDArray[Any], origin: Path) -> TensorDataset:
    """Bytes become images from 0 to 1, channels first. Whole-number targets become classes."""
    if x.ndim == 0 or y.ndim == 0 or len(x) != len(y):
        raise Refused(
            f"In {origin}, inputs of shape {x.shape} do not pair with targets of shape {y.shape}.", code="invalid_data"
        )
    if x.dtype.kind not in "buif" or y.dtype.kind not in "buif":
        raise Refused(
            f"In {origin}, inputs and targets must be numbers, not {x.dtype} and {y.dtype}.", code="invalid_data"
        )
    inputs = torch.from_numpy(x.astype(np.float32))
    if x.dtype == np.uint8:
        inputs /= 255
        if x.ndim == 3:
            inputs = inputs[:, None]
    if x.ndim == 4 and x.shape[3] in (1, 3, 4) and x.shape[1] > 4:
        inputs = inputs.permute(0, 3, 1, 2).contiguous()
    if y.dtype.kind == "f":
        return TensorDataset(inputs, torch.from_numpy(y.astype(np.float32)))
    return TensorDataset(inputs, torch.from_numpy(y.astype(np.int64)).squeeze(-1 if y.ndim == 2 else ()))


def image_folders(root: Path) -> Splits:
    """`root/CLASS/*.png`, or the same under `root/train` and `root/val` or `root/test`."""
    by_name = {path.name.lower(): path for path in _visible(root) if path.is_dir()}
    folders = [by_name.get("train", root)]
    if "train" in by_name:
        folders += [by_name[word] for word in _EVAL_WORDS if word in by_name][:1]
    found = [{c.name: files for c in _visible(folder) if c.is_dir() and (files := _images(c))} for folder in folders]
    if not found[0]:
        raise Refused(
            f"{folders[0]} has neither IDX files nor class folders with images, such as cats/1.png.",
            code="invalid_data",
        )
    names = list(found[0])
    if unknown := [name for classes in found for name in classes if name not in names]:
        raise Refused(
            f"The class {unknown[0]!r} is in {folders[1]} but not in {folders[0]}. Use the same names.",
            code="invalid_data",
        )
    labelled = [[(file, names.index(name)) for name, files in classes.items() for file in files] for classes in found]
    # A few images from across the training set decide the mode and the size of all.
    examples = [ImageFiles.open(file) for file, _ in labelled[0][:: max(1, len(labelled[0]) // 32)]]
    mode = "L" if all(image.mode in ("1", "L", "LA") or image.mode.startswith("I") for image in examples) else "RGB"
    sizes = [image.size for image in examples]
    datasets = [ImageFiles(files, mode, max(sizes, key=sizes.count)) for files in labelled if files]
    return Splits(datasets[0], datasets[1] if len(datasets) > 1 else None, names)


def _images(folder: Path) -> list[Path]:
    return sorted(p for p in folder.rglob("*") if p.suffix.lower() in _IMAGE_SUFFIXES and not p.name.startswith("."))
