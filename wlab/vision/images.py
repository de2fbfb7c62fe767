"""Finds the images and the masks in a batch, and compares images with what the model was given."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

_IMAGE_KEYS = ("pixel_values", "image", "images", "img")
TARGET_KEYS = ("target", "targets", "label", "labels", "y")
_OTHER_MASKS = ("pixel_mask", "attention_mask", "mask_labels")
_SMALLEST_SIDE = 4
_LARGEST_STRIDE = 32
_COMPARED_SIDE = 16  # two images are compared on a grid of about so many pixels a side


def named_tensors(value: Any, name: object = None) -> Iterator[tuple[object, Tensor]]:
    """Each tensor in a batch, with the key of the innermost dict around it."""
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not value.is_nested:
            yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_tensors(item, key)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from named_tensors(item, name)


def stack_lists(data: Any) -> Any:
    """The batch with its lists of images or masks stacked, where a collate_fn has left that to the step."""

    def stacked(item: Any) -> Any:
        if not isinstance(item, list | tuple) or not all(isinstance(each, Tensor) for each in item):
            return item
        are_alike = len({(each.shape, each.dtype, each.device) for each in item}) == 1 and item[0].ndim in (2, 3)
        return torch.stack([each.detach().as_subclass(Tensor) for each in item]) if are_alike else item

    if isinstance(data, Mapping):
        return {key: stacked(item) for key, item in data.items()}
    return [stacked(item) for item in data] if isinstance(data, list | tuple) else data


def images_in(value: Any, *, stacked: bool = True) -> Tensor | None:
    """The batch of images, [B, C, H, W]. Unless it must be `stacked`, the first of a list of [C, H, W] will do."""
    found = [
        (name, tensor)
        for name, tensor in named_tensors(value)
        if (tensor.ndim == 4 or (tensor.ndim == 3 and not stacked))
        and (tensor.is_floating_point() or tensor.dtype == torch.uint8)
        and min(tensor.shape[-2:]) >= _SMALLEST_SIDE
        and tensor.numel()
    ]
    named = [tensor for name, tensor in found if name in _IMAGE_KEYS]
    return named[0] if named else found[0][1] if found else None


def covers(small: Tensor, large: Tensor) -> bool:
    """Whether the two have the same height and width, or differ by a stride. Anything else may be a crop."""
    for stride in range(1, _LARGEST_STRIDE + 1):
        sides = zip(small.shape[-2:], large.shape[-2:])
        if all(side in (whole // stride, -(-whole // stride)) for side, whole in sides):
            return True
    return False


def is_map_of(tensor: Tensor, images: Tensor) -> bool:
    """Whether it has something for each pixel of each of the images, at their resolution or another."""
    if tensor.ndim not in (3, 4) or len(tensor) != len(images) or min(tensor.shape[-2:]) < 2:
        return False
    return covers(tensor, images) or covers(images, tensor)


def maps_in(data: Any, images: Tensor) -> list[Tensor]:
    """The tensors of a batch that could be its masks. Of several, one that is named as the target is taken."""
    found = [
        (name, tensor)
        for name, tensor in named_tensors(data)
        if tensor is not images and name not in _OTHER_MASKS and is_map_of(tensor, images)
    ]
    return [tensor for name, tensor in found if name in TARGET_KEYS] or [tensor for _, tensor in found]


def sparse_pixels(images: Tensor) -> Tensor:
    """A few pixels of each channel, as [B, C, pixels]."""
    down, across = (max(1, side // _COMPARED_SIDE) for side in images.shape[-2:])
    pixels = images.detach().as_subclass(Tensor)[..., ::down, ::across].flatten(-2).float()
    return pixels if pixels.ndim == 3 else pixels[None]


def are_aligned(loaded: Tensor, given: Tensor) -> Tensor:
    """Whether images of one shape differ only in brightness and contrast. Both are `sparse_pixels`. It has no sync."""
    loaded, given = (pixels - pixels.mean(2, keepdim=True) for pixels in (loaded, given))
    lengths = (loaded.square().sum(2) * given.square().sum(2)).sqrt()
    return ((loaded * given).sum(2) >= 0.999 * lengths - 1e-6).all()


def sent_to(device: torch.device, tensor: Tensor) -> Tensor:
    """Without a sync where that is safe. CUDA has read pageable memory by the time that it returns, and MPS has not."""
    if tensor.device == device:
        return tensor
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps" and not tensor.is_pinned())
