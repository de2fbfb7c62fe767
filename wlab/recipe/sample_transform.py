"""Applies a recipe to samples: augments them, merges equal boxes, and collates the boxes into a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import default_collate

from wlab.errors import Refused
from wlab.recipe import colour, geometry
from wlab.recipe.augmentations import NEED_BOXES, SIZES, Step
from wlab.recipe.geometry import Picture
from wlab.recipe.sample_layout import SampleLayout, at, channels_last, replaced

BOX_FORMATS = ("yxyx", "xyxy")  # TensorFlow's, as fractions of the image; and torchvision's, in pixels
_SLACK = 0.02  # resizing leaves values a little outside their range


@dataclass(frozen=True)
class SampleTransform:
    layout: SampleLayout
    box_format: str = "yxyx"
    steps: Sequence[Step] = ()
    merged_classes: int | None = None  # the width of the multi-hot labels, if equal boxes are merged
    max_boxes: int | None = None
    padded: bool = False

    def __post_init__(self) -> None:
        layout = self.layout
        names = [name for name, _ in self.steps]
        if names and layout.image is None:
            raise Refused(
                "The recipe augments images, but the training samples have none. A sample must begin with a tensor of "
                "2 or 3 axes, float or uint8, or be a dict with one under 'image'.",
                code="invalid_recipe",
            )
        if names and layout.holder is not None and self.box_format not in BOX_FORMATS:
            raise Refused(
                f"wlab cannot move boxes of the box_format {self.box_format!r}. Use 'yxyx' or 'xyxy'.",
                code="invalid_recipe",
            )
        if layout.spatial and (moving := [name for name in names if name in geometry.STEPS and name not in NEED_BOXES]):
            raise Refused(
                f"{moving[0]} would move the image and leave {layout.spatial} of each sample behind. wlab moves only "
                "the 'boxes' of a dict. Remove that step, and do it in your Dataset.",
                code="invalid_recipe",
            )
        clamping = [name for name in names if name in colour.STEPS and name not in colour.ANY_RANGE]
        if clamping and (layout.low < -_SLACK * max(1, layout.high) or layout.high > (1 + _SLACK) * self._full_scale):
            raise Refused(
                f"{clamping[0]} needs images from 0 to 1 or from 0 to 255, but these range from {layout.low:.3g} to "
                f"{layout.high:.3g}. Normalise them in the model, after the augmentation.",
                code="invalid_recipe",
            )
        if self.merged_classes and "labels" not in layout.per_box:
            raise Refused(
                "merge_multiple_label_boxes needs 'labels' beside the 'boxes', with one for each box.",
                code="invalid_recipe",
            )

    @property
    def _full_scale(self) -> float:
        return 255.0 if self.layout.high > 2 else 1.0

    def __call__(self, sample: Any, training: bool) -> Any:
        holder = self.layout.holder
        if holder is not None:
            target = dict(at(sample, holder))
            target |= {name: torch.as_tensor(target[name]) for name in self.layout.per_box}
            if not len(target["boxes"]):  # from empty lists, whose shape and type say nothing
                target["boxes"] = target["boxes"].reshape(0, 4).float()
                if "labels" in self.layout.per_box and target["labels"].ndim == 1:
                    target["labels"] = target["labels"].long()
            sample = replaced(sample, holder, target)
        if training and self.steps:
            sample = self._augmented(sample)
        if holder is not None and self.merged_classes:
            sample = replaced(sample, holder, self._merged(at(sample, holder), self.merged_classes))
        if holder is not None and self.max_boxes and (boxes := len(at(sample, holder)["boxes"])) > self.max_boxes:
            raise Refused(
                f"It has {boxes:,} boxes, and max_number_of_boxes is {self.max_boxes:,}. Raise that limit.",
                code="invalid_data",
            )
        return sample

    def _augmented(self, sample: Any) -> Any:
        place, holder = self.layout.image, self.layout.holder
        assert place is not None
        given = torch.as_tensor(at(sample, place))
        image = _to_channels_first(given)
        names = [name for name, _ in self.steps]
        # Scaling to 0..255 and back rounds the pixels, so it is done only for steps that need it.
        changes_values = any(name in colour.STEPS or "pad" in name for name in names)
        scale = 255 / self._full_scale if given.is_floating_point() and changes_values else 1.0
        size = (image.shape[1], image.shape[2])
        boxes = torch.empty(0, 4) if holder is None else self._as_fractions(at(sample, holder)["boxes"], size)
        picture = Picture(image.float() * scale, boxes.double(), torch.arange(len(boxes)))
        for name, parameters in self.steps:
            if name in colour.STEPS:
                picture = picture._replace(image=colour.STEPS[name](picture.image, **parameters))
            elif name in geometry.STEPS:
                picture = geometry.STEPS[name](picture, **parameters)
            if name in SIZES:
                size = picture.size
        image = geometry.resized(picture, *size).image
        if "normalize_image" not in names:  # that step sets the range itself
            image = image / scale
        if given.is_floating_point():
            image = image.to(given.dtype)
        elif not {"normalize_image", "subtract_channel_mean"} & set(names):
            image = image.round().clamp(0, 255).to(given.dtype)
        sample = replaced(sample, place, _to_layout_of(given, image).contiguous())
        if holder is None:
            return sample
        target, boxes = at(sample, holder), picture.boxes
        if self.box_format == "xyxy" or "scale_boxes_to_pixel_coordinates" in names:
            boxes = boxes * boxes.new_tensor(size * 2)
        boxes = boxes[:, [1, 0, 3, 2]] if self.box_format == "xyxy" else boxes
        moved = {name: target[name][picture.rows] for name in self.layout.per_box}
        moved["boxes"] = boxes.to(target["boxes"].dtype if target["boxes"].is_floating_point() else torch.float32)
        return replaced(sample, holder, target | moved)

    def _as_fractions(self, boxes: Tensor, size: tuple[int, int]) -> Tensor:
        if boxes.shape[1:] != (4,):
            raise Refused(
                f"Its boxes have the shape {list(boxes.shape)}. Give a row of 4 numbers for each.", code="invalid_data"
            )
        if self.box_format == "xyxy":
            boxes = boxes[:, [1, 0, 3, 2]].double() / torch.tensor(size * 2)
        if len(boxes) and ((self.box_format == "yxyx" and boxes.max() > 1.5) or (boxes[:, :2] > boxes[:, 2:]).any()):
            raise Refused(
                "Its boxes are not (ymin, xmin, ymax, xmax) from 0 to 1, or with `box_format = 'xyxy'` in the model "
                "file (xmin, ymin, xmax, ymax) in pixels.",
                code="invalid_data",
            )
        return boxes

    def _merged(self, target: dict[str, Any], classes: int) -> dict[str, Any]:
        """Merge equal boxes into one with multi-hot labels. Its other fields come from the first of them."""
        boxes, labels = target["boxes"], target["labels"]
        if labels.ndim == 1 and len(labels) and not 0 <= labels.min() <= labels.max() < classes:
            raise Refused(
                f"It has the labels {labels.tolist()}, and `class_names` has only {classes} classes.",
                code="invalid_data",
            )
        equal = (boxes[:, None] == boxes).all(2)
        first = ~equal.tril(-1).any(1)
        hot = F.one_hot(labels.long(), classes) if labels.ndim == 1 else labels
        merged = {name: target[name][first] for name in self.layout.per_box}
        return target | merged | {"labels": (equal[first].float() @ hot.float()).clamp(max=1)}

    def collate(self, samples: list[Any]) -> Any:
        """Collate a batch. Each per-box field becomes a list of tensors, or one tensor padded with zeros.

        A new field, `num_boxes`, gives the number of boxes in each sample.
        """
        holder, per_box = self.layout.holder, self.layout.per_box
        assert holder is not None
        targets = [at(sample, holder) for sample in samples]
        rest = [{k: v for k, v in t.items() if k not in per_box} | {"num_boxes": len(t["boxes"])} for t in targets]
        batch = default_collate([replaced(sample, holder, others) for sample, others in zip(samples, rest)])
        for name in per_box:
            columns = [target[name] for target in targets]
            at(batch, holder)[name] = _padded(columns, self.max_boxes or 0) if self.padded else columns
        return batch


def _to_channels_first(image: Tensor) -> Tensor:
    if image.ndim == 2:
        return image[None]
    return image.permute(2, 0, 1) if channels_last(image) else image


def _to_layout_of(original: Tensor, image: Tensor) -> Tensor:
    """The inverse of `_to_channels_first`."""
    if original.ndim == 2:
        return image[0]
    return image.permute(1, 2, 0) if channels_last(original) else image


def _padded(columns: list[Tensor], length: int) -> Tensor:
    longest = max(columns, key=len)
    padded = longest.new_zeros(len(columns), length, *longest.shape[1:])
    for row, column in zip(padded, columns):
        if len(column):
            row[: len(column)] = column
    return padded
