"""Augmentations that change pixel values. Images are float tensors, channels first, with values from 0 to 255."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wlab.errors import Refused

STEPS: dict[str, Callable[..., Tensor]] = {}  # each takes the image, and its message's fields by name
# The steps that do not clamp to 0..255, and so also work on normalised images.
ANY_RANGE = ("normalize_image", "subtract_channel_mean", "random_rgb_to_gray", "rgb_to_gray", "random_black_patches")


def _step(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    STEPS[function.__name__] = function
    return function


@_step
def normalize_image(
    image: Tensor, original_minval: float, original_maxval: float, target_minval: float, target_maxval: float
) -> Tensor:
    scale = (target_maxval - target_minval) / (original_maxval - original_minval)
    return (image - original_minval) * scale + target_minval


@_step
def subtract_channel_mean(image: Tensor, means: list[float]) -> Tensor:
    if len(means) != len(image):
        raise Refused(
            f"subtract_channel_mean has {len(means)} means for {len(image)} channels. Give one for each.",
            code="invalid_recipe",
        )
    return image - image.new_tensor(means).view(-1, 1, 1)


@_step
def random_pixel_value_scale(image: Tensor, minval: float, maxval: float) -> Tensor:
    return (image * torch.empty_like(image).uniform_(minval, maxval)).clamp(0, 255)


@_step
def rgb_to_gray(image: Tensor) -> Tensor:
    if len(image) == 1:
        return image
    return (_rgb(image) * image.new_tensor([0.2989, 0.587, 0.114]).view(3, 1, 1)).sum(0, keepdim=True)


@_step
def random_rgb_to_gray(image: Tensor, probability: float) -> Tensor:
    return rgb_to_gray(image).expand_as(image) if random.random() < probability else image


@_step
def random_adjust_brightness(image: Tensor, max_delta: float) -> Tensor:
    return (image + 255 * random.uniform(-max_delta, max_delta)).clamp(0, 255)


@_step
def random_adjust_contrast(image: Tensor, min_delta: float, max_delta: float) -> Tensor:
    mean = image.mean((1, 2), keepdim=True)
    return ((image - mean) * random.uniform(min_delta, max_delta) + mean).clamp(0, 255)


@_step
def random_adjust_hue(image: Tensor, max_delta: float) -> Tensor:
    turn = random.uniform(-max_delta, max_delta)
    if len(image) == 1:
        return image.clamp(0, 255)
    red, green, blue = _rgb(image)
    value = image.amax(0)
    chroma = value - image.amin(0)
    safe = chroma.clamp(min=1e-12)
    sixths = torch.where(value == green, (blue - red) / safe + 2, (red - green) / safe + 4)
    sixths = torch.where(value == red, (green - blue) / safe, sixths) + 6 * turn
    place = (image.new_tensor([5.0, 3.0, 1.0]).view(3, 1, 1) + sixths) % 6
    return (value - chroma * torch.minimum(place, 4 - place).clamp(0, 1)).clamp(0, 255)


@_step
def random_adjust_saturation(image: Tensor, min_delta: float, max_delta: float) -> Tensor:
    value = image.amax(0)
    max_factor = value / (value - image.amin(0)).clamp(min=1e-12)  # the factor at which the saturation is 1
    return (value - (value - image) * max_factor.clamp(max=random.uniform(min_delta, max_delta))).clamp(0, 255)


@_step
def random_distort_color(image: Tensor, color_ordering: int) -> Tensor:
    steps: list[tuple[Callable[..., Tensor], tuple[Any, ...]]] = [
        (random_adjust_brightness, (32 / 255,)),
        (random_adjust_saturation, (0.5, 1.5)),
        (random_adjust_hue, (0.2,)),
    ]
    steps.insert(1 if color_ordering else 3, (random_adjust_contrast, (0.5, 1.5)))
    for step, arguments in steps:
        image = step(image, *arguments)
    return image


@_step
def random_black_patches(
    image: Tensor, max_black_patches: int, probability: float, size_to_image_ratio: float
) -> Tensor:
    image = image.clone()
    _, height, width = image.shape
    side = int(size_to_image_ratio * min(height, width))
    for _ in range(max_black_patches):
        if random.random() < probability:
            top, left = random.randint(0, height - side), random.randint(0, width - side)
            image[:, top : top + side, left : left + side] = 0
    return image


def _rgb(image: Tensor) -> Tensor:
    if len(image) != 3:
        raise Refused(
            f"The hue and gray steps need 1 or 3 channels, but the image has {len(image)}. Remove those steps.",
            code="invalid_recipe",
        )
    return image
