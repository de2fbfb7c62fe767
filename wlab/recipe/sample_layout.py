"""Finds where a dataset's samples keep their image and boxes, by looking at a few of them."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Path = tuple[Any, ...]  # keys and indices, from a sample inwards
_IMAGE_KEYS = ("image", "img", "pixel_values", "input", "inputs", "x")


class SampleLayout(NamedTuple):
    image: Path | None
    low: float  # the smallest and the largest value in the images
    high: float
    holder: Path | None  # the path of the dict that has "boxes"
    per_box: list[str]  # that dict's keys that have a row for each box
    ragged: bool  # the samples differ in their number of boxes
    spatial: str | None  # the name of anything else that would have to move with the image, such as a mask


def at(sample: Any, path: Path) -> Any:
    for key in path:
        sample = sample[key]
    return sample


def replaced(sample: Any, path: Path, value: Any) -> Any:
    """A copy of the sample with `value` at `path`. The dataset's own objects are not modified."""
    if not path:
        return value
    changed = list(sample) if isinstance(sample, tuple) else copy.copy(sample)
    changed[path[0]] = replaced(sample[path[0]], path[1:], value)
    if isinstance(sample, tuple):
        return getattr(sample, "_make", tuple)(changed)  # a NamedTuple keeps its type
    return changed


def _parts(sample: Any) -> dict[Any, Any]:
    if isinstance(sample, Mapping):
        return dict(sample)
    if isinstance(sample, tuple | list):
        return dict(enumerate(sample))
    return {}


def find_boxes(sample: Any) -> Path | None:
    """The path of the dict that has "boxes": the sample itself, or one of its items."""
    places: dict[Path, Any] = {(): sample} | {(key,): part for key, part in _parts(sample).items()}
    return next((path for path, part in places.items() if isinstance(part, Mapping) and "boxes" in part), None)


def channels_last(image: Tensor) -> bool:
    return image.ndim == 3 and image.shape[0] > 4 and image.shape[2] <= 4


def survey(samples: list[Any]) -> SampleLayout:
    """Work out the layout from a few samples."""
    parts = _parts(samples[0])
    holder = find_boxes(samples[0])
    key = next((k for k in (0, *_IMAGE_KEYS) if k in parts), None)
    first = parts.get(key)
    image = size = None
    low = high = 0.0
    if isinstance(first, Tensor | np.ndarray) and first.ndim in (2, 3):
        images = [torch.as_tensor(sample[key]) for sample in samples]
        if images[0].is_floating_point() or images[0].dtype == torch.uint8:
            values = torch.cat([i.flatten().float() for i in images]).nan_to_num(0, 0, 0)
            image = (key,)
            low, high = float(values.min()), float(values.max())
            size = tuple(first.shape[:2] if channels_last(images[0]) else first.shape[-2:])
    per_box = []
    counts = [0]
    if holder is not None:
        targets = [at(sample, holder) for sample in samples]
        counts = [len(target["boxes"]) for target in targets]
        per_box = [
            name
            for name in targets[0]
            if (*holder, name) != image
            and name not in ("image_id", "size", "orig_size")
            and [_rows(target.get(name)) for target in targets] == counts
        ]
    others = {name: part for name, part in parts.items() if name != key}
    others |= {name: part for inner in parts.values() if isinstance(inner, Mapping) for name, part in inner.items()}
    return SampleLayout(image, low, high, holder, per_box, len(set(counts)) > 1, _first_spatial(others, size))


def _first_spatial(parts: dict[Any, Any], image_size: tuple[int, ...] | None) -> str | None:
    """The name of the first part that looks like a mask, keypoints or another set of boxes."""
    for name, part in parts.items():
        shape = tuple(getattr(part, "shape", ()))
        if name in ("masks", "keypoints") or shape[-2:] == image_size or (name != "boxes" and shape[1:] == (4,)):
            return repr(name) if isinstance(name, str) else f"item {name}"
    return None


def _rows(value: Any) -> int | None:
    if isinstance(value, list | tuple):
        return None if any(isinstance(item, str) for item in value) else len(value)
    return len(value) if isinstance(value, Tensor | np.ndarray) and value.ndim else None
