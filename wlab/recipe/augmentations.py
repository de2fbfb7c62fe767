"""Checks a recipe's augmentation steps and their parameters, without importing torch."""

import math
from typing import Any

from wlab.errors import Refused
from wlab.recipe.parsing import Fields, in_full

MAX_STEPS = 100
MAX_SIDE = 8192  # pixels, of any image that a step makes
MAX_FACTOR = 16  # by which a step may scale an image's side
_UNSUPPORTED = (
    "convert_class_logits_to_softmax random_self_concat_image autoaugment_image drop_label_probabilistically "
    "remap_labels random_jpeg_quality random_downscale_to_target_pixels random_patch_gaussian adjust_gamma".split()
)
_FRACTIONS = "probability random_coef min_object_covered overlap_thresh min_area max_area size_to_image_ratio".split()
_ABOVE_ZERO = (
    "aspect_ratio min_aspect_ratio max_aspect_ratio max_area min_scale_ratio scale_min num_scales output_size "
    "new_height new_width target_height target_width"
).split()
_FACTORS = "max_scale_ratio scale_max min_padded_size_ratio max_padded_size_ratio".split()
_SIGNED = "original_minval original_maxval target_minval target_maxval means pad_color".split()
_RANGES = [("minval", "maxval"), ("scale_min", "scale_max"), ("original_minval", "original_maxval")]
_RANGES += [(f"min_{what}", f"max_{what}") for what in ("delta", "area", "aspect_ratio", "scale_ratio")]
# The steps that fix an image's size, with the parameters that give its height and width.
SIZES = {
    "resize_image": ("new_height", "new_width"),
    "random_resize_method": ("target_height", "target_width"),
    "random_scale_crop_and_pad_to_square": ("output_size", "output_size"),
}
NEED_BOXES = ("random_jitter_boxes", "scale_boxes_to_pixel_coordinates")

Step = tuple[str, dict[str, Any]]


def checked(options: list[Fields]) -> list[Step]:
    """Check the steps, and return each one's name and parameters, with the defaults filled in."""
    if len(options) > MAX_STEPS:
        raise Refused(
            f"It has {len(options):,} augmentation steps, and the limit is {MAX_STEPS}.", code="limit_exceeded"
        )
    steps = []
    for option in options:
        name, given = option.chosen()
        if not name:
            raise Refused(
                "A data_augmentation_options block is empty. Name a step in it, or remove it.", code="invalid_recipe"
            )
        if name in _UNSUPPORTED:
            raise Refused(
                f"wlab does not support the augmentation {name}. Remove it, or do it in your Dataset.",
                code="invalid_recipe",
            )
        parameters = in_full(given)
        blocks = [(name, parameters)]
        blocks += [(f"an operation of {name}", operation) for operation in parameters.get("operations", ())]
        for place, own in blocks:
            if problem := _range_problem(own) or _problem(name, own):
                raise Refused(f"In {place}, {problem}.", code="invalid_recipe")
        steps.append((name, parameters))
    return steps


def _upper_limit(key: str) -> int:
    if key in _FRACTIONS:
        return 1
    if key in _FACTORS or "aspect" in key:
        return MAX_FACTOR
    return MAX_SIDE


def _range_problem(parameters: dict[str, Any]) -> str | None:
    for key, values in parameters.items():
        for value in values if isinstance(values, list) else [values]:
            if not isinstance(value, int | float) or (key in _SIGNED and math.isfinite(value)):
                continue
            most = _upper_limit(key)
            if not 0 <= value <= most or (key in _ABOVE_ZERO and value < 1 / MAX_SIDE):
                limits = f"above 0 and at most {most:,}" if key in _ABOVE_ZERO else f"from 0 to {most:,}"
                return f"{key} must be {limits}, not {value:g}"
    for low, high in _RANGES:
        if low in parameters and parameters[low] > parameters[high]:
            return f"{low} ({parameters[low]:g}) is above {high} ({parameters[high]:g})"
    return None


def _problem(name: str, p: dict[str, Any]) -> str | None:
    for key in ("min_padded_size_ratio", "max_padded_size_ratio"):
        if len(p.get(key, ())) not in (0, 2):
            return f"{key} needs two values, for the height and the width"
    if name == "random_pad_image":
        for side in ("min", "max"):
            if bool(p[f"{side}_image_height"]) != bool(p[f"{side}_image_width"]):
                return f"{side}_image_height and {side}_image_width must be set together"
    if len(p.get("pad_color", ())) not in (0, 1, 3):
        return "pad_color needs a value for each channel"
    if name == "normalize_image" and p["original_minval"] == p["original_maxval"]:
        return "original_maxval must be above original_minval. Pixel values range from 0 to 255 during augmentation"
    if name == "subtract_channel_mean" and not p["means"]:
        return "means needs a value for each channel"
    if p.get("color_ordering", 0) > 1:
        return f"color_ordering must be 0 or 1, not {p['color_ordering']}"
    if p.get("jitter_mode", "DEFAULT") != "DEFAULT":
        return f"wlab does not support the jitter_mode {p['jitter_mode']}. Use DEFAULT"
    return None
