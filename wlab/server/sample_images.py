"""Shows a sample: as a PNG where it is an image, and in words."""

import io
import math
from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from wlab.engine.api import sample_view
from wlab.surgery.stored_tensors import dtype_name
from wlab.vision.segmentation import IGNORED

_SMALLEST_SQUARE = 8  # a shorter vector that happens to be a square is more likely a row of a table
_MOST_NAMED_CLASSES = 12


def png(tensor: Tensor | None) -> bytes | None:
    """Encode an image as a PNG. Values that are neither bytes nor within 0 to 1, as after normalising, are rescaled."""
    pixels = None if tensor is None else _as_image(tensor)
    if pixels is None:
        return None
    if pixels.dtype != torch.uint8:
        pixels = pixels.float()
        finite = pixels[pixels.isfinite()]
        low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 1.0)
        if low < 0 or high > 1:
            pixels = (pixels - low) / (high - low or 1)
        pixels = (pixels.nan_to_num(0).clamp(0, 1) * 255).round().to(torch.uint8)
    out = io.BytesIO()
    Image.fromarray(pixels.squeeze(2).contiguous().numpy()).save(out, "PNG")
    return out.getvalue()


def _as_image(tensor: Tensor) -> Tensor | None:
    """The tensor as [height, width, 1 or 3 channels], or None if it does not look like an image."""
    if not tensor.numel() or not (tensor.is_floating_point() or tensor.dtype == torch.uint8):
        return None
    if tensor.ndim == 1:
        side = math.isqrt(len(tensor))
        return tensor.reshape(side, side, 1) if side >= _SMALLEST_SQUARE and side * side == len(tensor) else None
    if tensor.ndim == 2:
        return tensor[:, :, None]
    if tensor.ndim != 3:
        return None
    if len(tensor) <= 4 or tensor.shape[2] not in (1, 3, 4):
        tensor = tensor.permute(1, 2, 0)
    return tensor[:, :, :3] if tensor.shape[2] >= 3 else tensor[:, :, :1]


def mask_png(classes: Tensor | None) -> bytes | None:
    """A grey PNG whose values are the classes, in 8 bits or else in 16. The highest value means no class."""
    if classes is None:
        return None
    no_class, dtype = (255, "uint8") if classes.max() < 255 else (65535, "uint16")
    values = classes.where(classes >= 0, no_class).numpy().astype(dtype)
    out = io.BytesIO()
    Image.fromarray(values).save(out, "PNG")
    return out.getvalue()


def _mask_in_words(classes: Tensor, class_names: dict[int, str]) -> str:
    """The largest classes, each with its share of the pixels."""
    values, counts = classes.unique(return_counts=True)
    largest = sorted(zip(values.tolist(), counts.tolist()), key=lambda pair: -pair[1])
    shares = []
    for value, pixels in largest[:_MOST_NAMED_CLASSES]:
        name = f" ({class_names[value]})" if value in class_names else ""
        label = "no class" if value == IGNORED else f"class {value}{name}"
        shares.append(f"{label} {100 * pixels / classes.numel():.3g}%")
    return "a mask with " + ", ".join(shares) + (", ..." if len(largest) > _MOST_NAMED_CLASSES else "")


def in_words(value: Any) -> str:
    if isinstance(value, Mapping):
        return "; ".join(f"{key}: {in_words(item)}" for key, item in value.items())[:1000]
    if not isinstance(value, Tensor):
        return "" if value is None else f"{value!r:.200}"
    first = ", ".join(f"{v:.4g}" if isinstance(v, float) else str(v) for v in value.flatten()[:12].tolist())
    if value.ndim == 0:
        return first
    if value.numel() > 12:
        first += ", ..."
    return f"{dtype_name(value.dtype)} {list(value.shape)}: {first}"


def fields(sample: sample_view.SampleView, class_names: dict[int, str]) -> dict[str, Any]:
    """Those of a `Sample` message that show what the sample holds."""
    marks, picture = sample.marks, png(sample.input)
    shown = {"png": picture, "input": in_words(sample.input), "target": in_words(sample.target)}
    if picture is None:
        return shown
    if marks.mask is not None and not marks.boxes:
        shown["target"] = _mask_in_words(marks.mask, class_names)
    boxes = [box._asdict() | {"name": None if box.label is None else class_names.get(box.label)} for box in marks.boxes]
    return shown | {"boxes": boxes, "mask": mask_png(marks.mask), "predicted_mask": mask_png(marks.predicted_mask)}
