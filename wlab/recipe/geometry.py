"""Augmentations that move pixels, and the boxes with them."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wlab.errors import Refused
from wlab.recipe.augmentations import MAX_SIDE

_METHODS = {"AREA": "area", "BICUBIC": "bicubic", "BILINEAR": "bilinear", "NEAREST_NEIGHBOR": "nearest-exact"}
_CROP_TRIES = 100
_SSD = [
    {"min_object_covered": share, "overlap_thresh": share, "min_aspect_ratio": 0.5, "max_aspect_ratio": 2.0}
    | {"min_area": 0.1, "max_area": 1.0, "random_coef": 0.15, "clip_boxes": True}
    for share in (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
]


class Picture(NamedTuple):
    image: Tensor  # channels, height, width
    boxes: Tensor  # a row of ymin, xmin, ymax, xmax for each, as fractions of the image's size
    rows: Tensor  # for each box, its row in the original sample

    @property
    def size(self) -> tuple[int, int]:
        return self.image.shape[1], self.image.shape[2]


STEPS: dict[str, Callable[..., Picture]] = {}  # each takes the picture, and its message's fields by name


def _step(function: Callable[..., Picture]) -> Callable[..., Picture]:
    STEPS[function.__name__] = function
    return function


def _bounded(height: float, width: float) -> tuple[int, int]:
    if height * width > MAX_SIDE**2:
        raise Refused(
            f"Augmentation would make an image of {height:,.0f} by {width:,.0f} pixels. Scale and pad less.",
            code="limit_exceeded",
        )
    return max(1, int(height)), max(1, int(width))


def resized(picture: Picture, height: float, width: float, method: str = "BILINEAR") -> Picture:
    if (size := _bounded(height, width)) == picture.size:
        return picture
    return picture._replace(image=F.interpolate(picture.image[None], size, mode=_METHODS[method])[0])


def _fractions_inside(boxes: Tensor, frame: Tensor) -> Tensor:
    """The fraction of each box's area that is inside the frame. A box with no area is inside if it touches."""
    inside = torch.minimum(boxes[:, 2:], frame[2:]) - torch.maximum(boxes[:, :2], frame[:2])
    sides = boxes[:, 2:] - boxes[:, :2]
    return torch.where(sides > 0, inside.clamp(min=0) / sides, (inside >= 0).to(boxes.dtype)).prod(1)


def _frame(picture: Picture, top: int, left: int, height: int, width: int) -> Tensor:
    """A window given in pixels, in the form of a box."""
    pixels = picture.boxes.new_tensor([top, left, top + height, left + width])
    return pixels / picture.boxes.new_tensor(picture.size * 2)


def _window(picture: Picture, top: int, left: int, height: int, width: int, fill: Sequence[float] = (0.0,)) -> Picture:
    """Cut out a window. Any part outside the image gets the colour `fill`, or the mean colour if that is empty."""
    image = picture.image
    rows, columns = picture.size
    seen = image[:, max(top, 0) : top + height, max(left, 0) : left + width]
    if top < 0 or left < 0 or top + height > rows or left + width > columns:
        colour = image.new_tensor(fill) if fill else image.mean((1, 2))
        colour = colour if len(colour) == len(image) else colour.mean().expand(len(image))
        canvas = colour.view(-1, 1, 1).repeat(1, *_bounded(height, width))
        canvas[:, max(-top, 0) :, max(-left, 0) :][:, : seen.shape[1], : seen.shape[2]] = seen
        seen = canvas
    frame = _frame(picture, top, left, height, width)
    return Picture(seen, (picture.boxes - frame[:2].repeat(2)) / (frame[2:] - frame[:2]).repeat(2), picture.rows)


def _crop(picture: Picture, window: tuple[int, int, int, int], overlap: float = 0.0, clip: bool = True) -> Picture:
    """Crop to the window, dropping boxes that lie outside it or have less than `overlap` of their area inside."""
    fractions = _fractions_inside(picture.boxes, _frame(picture, *window))
    kept = (fractions > 1e-9) & (fractions >= overlap - 1e-9)
    image, boxes, rows = _window(picture, *window)
    return Picture(image, boxes[kept].clamp(0, 1) if clip else boxes[kept], rows[kept])


def _pad(picture: Picture, least: Sequence[float], most: Sequence[float], fill: Sequence[float]) -> Picture:
    """Pad to a random size from `least` up to but not including `most`, and never below the image's own size."""
    lows = [max(side, int(low)) for side, low in zip(picture.size, least)]
    height, width = (random.randrange(low, max(low + 1, int(high))) for low, high in zip(lows, most))
    top, left = (random.randint(0, new - old) for new, old in zip((height, width), picture.size))
    return _window(picture, -top, -left, height, width, fill)


def _mirrored(picture: Picture, image: Tensor, columns: list[int], flipped: list[int]) -> Picture:
    boxes = picture.boxes[:, columns]
    boxes[:, flipped] = 1 - boxes[:, flipped]
    return Picture(image, boxes, picture.rows)


@_step
def random_horizontal_flip(picture: Picture, probability: float, **keypoints: Any) -> Picture:
    return _mirrored(picture, picture.image.flip(2), [0, 3, 2, 1], [1, 3]) if random.random() < probability else picture


@_step
def random_vertical_flip(picture: Picture, probability: float, **keypoints: Any) -> Picture:
    return _mirrored(picture, picture.image.flip(1), [2, 1, 0, 3], [0, 2]) if random.random() < probability else picture


@_step
def random_rotation90(picture: Picture, probability: float, **keypoints: Any) -> Picture:
    if random.random() >= probability:
        return picture
    return _mirrored(picture, picture.image.rot90(1, (1, 2)), [3, 0, 1, 2], [0, 2])


@_step
def random_image_scale(picture: Picture, min_scale_ratio: float, max_scale_ratio: float) -> Picture:
    factor = random.uniform(min_scale_ratio, max_scale_ratio)
    return resized(picture, factor * picture.size[0], factor * picture.size[1])


@_step
def resize_image(picture: Picture, new_height: int, new_width: int, method: str) -> Picture:
    return resized(picture, new_height, new_width, method)


@_step
def random_resize_method(picture: Picture, target_height: float, target_width: float) -> Picture:
    return resized(picture, target_height, target_width, random.choice(list(_METHODS)))


@_step
def random_jitter_boxes(picture: Picture, ratio: float, jitter_mode: str) -> Picture:
    boxes = picture.boxes
    sides = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    boxes = (boxes + torch.empty_like(boxes).uniform_(-ratio, ratio) * sides).clamp(0, 1)
    return picture._replace(boxes=boxes.view(-1, 2, 2).sort(1).values.view(-1, 4))  # edges may have crossed


@_step
def random_crop_image(picture: Picture, **p: Any) -> Picture:
    if random.random() < p["random_coef"]:
        return picture
    rows, columns = picture.size
    area = rows * columns
    targets = picture.boxes.tolist() or [[0.0, 0.0, 1.0, 1.0]]
    for _ in range(_CROP_TRIES):
        aspect = random.uniform(p["min_aspect_ratio"], p["max_aspect_ratio"])
        least = max(1, round(math.sqrt(p["min_area"] * area / aspect)))
        most = min(rows, int((columns + 0.499) / aspect), round(math.sqrt(p["max_area"] * area / aspect)))
        height = random.randint(least, most) if least <= most else 0
        width = round(height * aspect)
        if not width or not p["min_area"] * area <= height * width <= p["max_area"] * area:
            continue
        top, left = random.randint(0, rows - height), random.randint(0, columns - width)
        y0, x0, y1, x1 = top / rows, left / columns, (top + height) / rows, (left + width) / columns
        if any(
            max(0, min(c, y1) - max(a, y0)) * max(0, min(d, x1) - max(b, x0))
            >= p["min_object_covered"] * (c - a) * (d - b) - 1e-12
            for a, b, c, d in targets
        ):
            return _crop(picture, (top, left, height, width), p["overlap_thresh"], p["clip_boxes"])
    return picture


@_step
def random_pad_image(picture: Picture, pad_color: list[float], **p: float) -> Picture:
    if p["max_image_height"]:
        most = [p["max_image_height"], p["max_image_width"]]
    else:
        most = [2 * side for side in picture.size]
    return _pad(picture, (p["min_image_height"], p["min_image_width"]), most, pad_color)


@_step
def random_absolute_pad_image(
    picture: Picture, max_height_padding: int, max_width_padding: int, pad_color: list[float]
) -> Picture:
    height, width = picture.size
    return _pad(picture, picture.size, (height + max_height_padding, width + max_width_padding), pad_color)


def _padded_sizes(picture: Picture, p: dict[str, Any]) -> list[list[float]]:
    ratios = (p.get("min_padded_size_ratio") or (1, 1), p.get("max_padded_size_ratio") or (2, 2))
    return [[ratio * side for ratio, side in zip(pair, picture.size)] for pair in ratios]


@_step
def random_crop_pad_image(picture: Picture, pad_color: Sequence[float] = (), **p: Any) -> Picture:
    least, most = _padded_sizes(picture, p)
    return _pad(random_crop_image(picture, **p), least, most, pad_color)


@_step
def random_crop_to_aspect_ratio(
    picture: Picture, aspect_ratio: float, overlap_thresh: float = 0.3, clip_boxes: bool = True
) -> Picture:
    rows, columns = picture.size
    height, width = _bounded(min(rows, round(columns / aspect_ratio)), min(columns, round(rows * aspect_ratio)))
    window = (random.randint(0, rows - height), random.randint(0, columns - width), height, width)
    return _crop(picture, window, overlap_thresh, clip_boxes)


@_step
def ssd_random_crop(picture: Picture, operations: list[dict[str, Any]]) -> Picture:
    return random_crop_image(picture, **random.choice(operations or _SSD))


@_step
def ssd_random_crop_pad(picture: Picture, operations: list[dict[str, Any]]) -> Picture:
    operation = random.choice(operations or _SSD[1:])
    colour = [operation[f"pad_color_{channel}"] for channel in "rgb"] if operations else []
    return random_crop_pad_image(picture, colour, **operation)


@_step
def ssd_random_crop_fixed_aspect_ratio(
    picture: Picture, operations: list[dict[str, Any]], aspect_ratio: float
) -> Picture:
    operation = random.choice(operations or _SSD) | {"min_aspect_ratio": aspect_ratio, "max_aspect_ratio": aspect_ratio}
    cropped = random_crop_image(picture, **operation)
    return random_crop_to_aspect_ratio(cropped, aspect_ratio, clip_boxes=operation["clip_boxes"])


@_step
def ssd_random_crop_pad_fixed_aspect_ratio(
    picture: Picture, operations: list[dict[str, Any]], aspect_ratio: float, **p: Any
) -> Picture:
    picture = ssd_random_crop(picture, operations)
    rows, columns = picture.size
    tight = (max(rows, columns / aspect_ratio), max(columns, rows * aspect_ratio))
    least, most = ([max(1.0, size / side) for size, side in zip(pair, tight)] for pair in _padded_sizes(picture, p))
    scale = random.uniform(min(*most, max(least)), min(most))
    return _window(picture, 0, 0, round(scale * tight[0]), round(scale * tight[1]))


@_step
def random_square_crop_by_scale(
    picture: Picture, max_border: int, scale_min: float, scale_max: float, num_scales: int
) -> Picture:
    scale = scale_min + (scale_max - scale_min) * random.randrange(num_scales) / max(1, num_scales - 1)
    side = max(1, int(scale * max(picture.size)))
    corner = []
    for length in picture.size:
        border = max_border
        while border and 2 * border >= length:
            border //= 2
        corner.append(random.randint(border, length - max(border, 1)) - side // 2)
    return _crop(picture, (corner[0], corner[1], side, side))


@_step
def random_scale_crop_and_pad_to_square(
    picture: Picture, output_size: int, scale_min: float, scale_max: float
) -> Picture:
    factor = random.uniform(scale_min, scale_max) * output_size / max(picture.size)
    picture = resized(picture, round(factor * picture.size[0]), round(factor * picture.size[1]))
    top, left = (random.randint(0, max(0, side - output_size)) for side in picture.size)
    return _crop(picture, (top, left, output_size, output_size))
