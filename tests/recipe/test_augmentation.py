"""The augmentation steps, and the handling of boxes."""

import colorsys
import random

import pytest
import torch
from harness import refused

from wlab.protocol import preprocessor_pb2
from wlab.recipe import colour, geometry
from wlab.recipe.config import recipe_of
from wlab.recipe.sample_layout import survey
from wlab.recipe.sample_transform import SampleTransform

OPERATION = "operations { min_aspect_ratio: 0.5 max_aspect_ratio: 2 min_area: 0.3 max_area: 0.8 %s }"
MOVING = [
    *(
        f"{name} {{}}"
        for name in geometry.STEPS
        if "resize" not in name and "jitter" not in name and "square" not in name and "absolute" not in name
    ),
    "resize_image { new_height: 90 new_width: 70 method: NEAREST_NEIGHBOR }",
    "random_resize_method { target_height: 80 target_width: 100 }",
    "random_square_crop_by_scale {}",
    "random_scale_crop_and_pad_to_square { output_size: 96 scale_min: 0.7 }",
    "random_crop_image { min_object_covered: 0.2 overlap_thresh: 0 }",
    "random_crop_to_aspect_ratio { aspect_ratio: 2 }",
    "random_absolute_pad_image { max_height_padding: 30 max_width_padding: 50 pad_color: [0, 0, 0] }",
    f"ssd_random_crop_pad {{ {OPERATION % 'max_padded_size_ratio: [1.5, 1.2]'} }}",
    "ssd_random_crop_pad_fixed_aspect_ratio { aspect_ratio: 0.6 }",
]


def steps_of(*steps):
    return recipe_of(" ".join(f"data_augmentation_options {{ {step} }}" for step in steps)).steps


def applied(sample, *steps, **options):
    return SampleTransform(survey([sample]), steps=steps_of(*steps), **options)(sample, True)


def painted(box_format):
    """Box i is a filled rectangle in channel i."""
    height, width = random.randint(90, 130), random.randint(90, 130)
    image, boxes = torch.zeros(3, height, width), []
    for channel in image:
        top, left = random.randint(0, height - 45), random.randint(0, width - 45)
        bottom, right = top + random.randint(25, 45), left + random.randint(25, 45)
        channel[top:bottom, left:right] = 1
        boxes.append(
            [left, top, right, bottom]
            if box_format == "xyxy"
            else [top / height, left / width, bottom / height, right / width]
        )
    return image, {"boxes": torch.tensor(boxes), "labels": torch.arange(3), "image_id": 7}


def test_all_steps_up_to_27_and_those_of_the_sample_files_exist():
    fields = preprocessor_pb2.PreprocessingStep.DESCRIPTOR.fields
    known = {*colour.STEPS, *geometry.STEPS, "scale_boxes_to_pixel_coordinates"}
    assert [field.number for field in fields if field.name in known] == [*range(1, 28), 29, 37, 38]
    for field in (field for field in fields if field.name not in known):
        with refused("invalid_recipe", field.name):
            steps_of(f"{field.name} {{}}")


@pytest.mark.parametrize("first", MOVING)
def test_boxes_follow_every_geometric_step(first):
    random.seed(first)
    moved = False
    for trial in range(24):
        box_format = ("yxyx", "xyxy")[trial % 2]
        sample = painted(box_format)
        steps = [first, *random.sample(MOVING[:3], trial % 3)]
        untouched = sample[0].clone(), sample[1]["boxes"].clone()
        image, target = applied(sample, *steps, box_format=box_format)
        assert sample[0].equal(untouched[0]) and sample[1]["boxes"].equal(untouched[1]) and target["image_id"] == 7
        size = torch.tensor(image.shape[1:] * 2)
        boxes = target["boxes"][:, [1, 0, 3, 2]] if box_format == "xyxy" else target["boxes"] * size
        moved |= image.shape != sample[0].shape or not image.equal(sample[0])
        for (top, left, bottom, right), label in zip(boxes.tolist(), target["labels"], strict=True):
            if min(bottom - top, right - left) > 4:  # of a sliver, resampling may leave nothing
                rows, columns = (image[label] > 0.75).nonzero().T  # above the mean colour, which fills the padding
                seen = [rows.min(), columns.min(), rows.max() + 1, columns.max() + 1]
                assert seen == pytest.approx([top, left, bottom, right], abs=2.6), steps
    assert moved


def test_a_crop_keeps_its_promises():
    random.seed(0)
    boxes = torch.tensor([[0.1, 0.1, 0.4, 0.4], [0.3, 0.3, 0.8, 0.8]], dtype=torch.float64)
    ((_, parameters),) = steps_of(
        "random_crop_image { min_area: 0.2 max_area: 0.5 overlap_thresh: 0.5 clip_boxes: false }"
    )
    counts = set()
    for _ in range(200):
        crop = geometry.random_crop_image(
            geometry.Picture(torch.zeros(1, 100, 100), boxes, torch.arange(2)), **parameters
        )
        (height, width), inside = crop.size, crop.boxes.clamp(0, 1)
        shares = (inside[:, 2:] - inside[:, :2]).prod(1) / (crop.boxes[:, 2:] - crop.boxes[:, :2]).prod(1)
        assert 2000 <= height * width <= 5000 and 0.73 < width / height < 1.35
        assert shares.max() > 0.999 and shares.min() >= 0.499
        counts.add(len(shares))
    assert counts == {1, 2}


def test_without_boxes_the_whole_image_is_the_box():
    random.seed(0)
    sample = (torch.rand(3, 20, 30), 4)
    assert all(applied(sample, "random_crop_image {}")[0].equal(sample[0]) for _ in range(20))
    crops = [applied(sample, "ssd_random_crop {}") for _ in range(20)]
    assert {(image.shape, label) for image, label in crops} == {(sample[0].shape, 4)}
    assert any(not image.equal(sample[0]) for image, _ in crops)


def test_the_values_of_the_colour_steps(monkeypatch):
    monkeypatch.setattr(random, "uniform", lambda low, high: high)
    torch.manual_seed(0)
    image = torch.rand(3, 4, 5)
    mean, gray = image.mean((1, 2), True), (0.2989 * image[0] + 0.587 * image[1] + 0.114 * image[2])[None]

    def through_hsv(turn, factor):
        pixels = [colorsys.rgb_to_hsv(*pixel) for pixel in image.flatten(1).T.tolist()]
        return torch.tensor(
            [colorsys.hsv_to_rgb((h + turn) % 1, min(1, s * factor), v) for h, s, v in pixels]
        ).T.view_as(image)

    for step, expected in {
        "random_adjust_brightness {}": (image + 0.2).clamp(0, 1),
        "random_adjust_contrast {}": ((image - mean) * 1.25 + mean).clamp(0, 1),
        "random_adjust_hue { max_delta: 0.3 }": through_hsv(0.3, 1),
        "random_adjust_saturation {}": through_hsv(0, 1.25),
        "rgb_to_gray {}": gray,
        "random_rgb_to_gray { probability: 1 }": gray.expand(3, 4, 5),
        "normalize_image { original_maxval: 255 target_minval: -1 }": 2 * image - 1,
        "subtract_channel_mean { means: [51, 0, 255] }": image - torch.tensor([0.2, 0, 1]).view(3, 1, 1),
    }.items():
        torch.testing.assert_close(applied((image, 0), step)[0], expected, msg=step)
    turned = applied((image, 0), "random_rotation90 { probability: 1 }", "resize_image { new_height: 5 new_width: 4 }")
    assert turned[0].equal(image.flip(2).mT)
    factors = applied((image / 2, 0), "random_pixel_value_scale {}")[0] / (image / 2)
    assert 0.9 <= factors.min() < factors.max() <= 1.1 and len(factors.unique()) > 50
    patched = applied(
        (torch.ones(1, 10, 20), 0),
        "random_black_patches { max_black_patches: 1 probability: 1 size_to_image_ratio: 0.3 }",
    )
    assert (patched[0] == 0).sum() == 9
    orders = [applied((image, 0), f"random_distort_color {{ color_ordering: {i} }}")[0] for i in (0, 1)]
    assert not orders[0].allclose(orders[1])


@pytest.mark.parametrize("shape", [(3, 8, 9), (8, 9, 3), (8, 9), (1, 8, 9)])
def test_an_image_keeps_its_layout_and_type(shape):
    image = torch.randint(256, shape, dtype=torch.uint8)
    flipped = applied({"image": image, "label": 1}, "random_horizontal_flip { probability: 1 }")["image"]
    assert flipped.equal(image.flip(shape.index(9)))
    changed = applied((image.numpy(), 1), "random_distort_color {}", "random_pad_image {}")[0]
    assert (changed.shape, changed.dtype) == (shape, torch.uint8)


def test_the_steps_that_move_boxes_alone():
    sample = (torch.zeros(1, 10, 20), {"boxes": torch.tensor([[0.2, 0.2, 0.6, 1.0]]).repeat(500, 1)})
    assert applied(sample, "scale_boxes_to_pixel_coordinates {}")[1]["boxes"][0].tolist() == pytest.approx(
        [2, 4, 6, 20]
    )
    shifts = applied(sample, "random_jitter_boxes { ratio: 0.1 }")[1]["boxes"] - sample[1]["boxes"]
    assert shifts.amax(0).tolist() == pytest.approx([0.04, 0.08, 0.04, 0], abs=0.003)


def test_merging_padding_and_unpadding():
    a, b = [0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1]
    samples = [
        (torch.zeros(1, 4, 4), {"boxes": boxes, "labels": labels})
        for boxes, labels in (([b, a, b], [0, 1, 2]), ([], []))
    ]
    for padded in (False, True):
        transform = SampleTransform(survey(samples), merged_classes=3, max_boxes=4, padded=padded)
        _, targets = transform.collate([transform(sample, False) for sample in samples])
        padding = 2 if padded else 0
        assert targets["num_boxes"].tolist() == [2, 0] and len(targets["boxes"][1]) == (4 if padded else 0)
        assert targets["boxes"][0].tolist() == [b, a] + [[0, 0, 0, 0]] * padding
        assert targets["labels"][0].tolist() == [[1, 0, 1], [0, 1, 0]] + [[0, 0, 0]] * padding
    with refused("invalid_data", "3 .*max_number_of_boxes.* 2"):
        SampleTransform(survey(samples), max_boxes=2)(samples[0], False)


@pytest.mark.parametrize(
    ("sample", "step", "code", "mention"),
    [
        ((torch.rand(8), 0), "rgb_to_gray {}", "invalid_recipe", ""),
        ((torch.rand(3, 8, 8), torch.zeros(8, 8)), "random_horizontal_flip {}", "invalid_recipe", "item 1"),
        ((torch.rand(3, 8, 8), {"boxes": [], "masks": []}), "ssd_random_crop {}", "invalid_recipe", "'masks'"),
        ((torch.linspace(-0.4, 2.8, 64).view(1, 8, 8), 0), "random_adjust_contrast {}", "invalid_recipe", "-0.4.*2.8"),
        ((torch.rand(3, 8, 8), {"boxes": [[1, 1, 5, 5]]}), "random_vertical_flip {}", "invalid_data", "box_format"),
        ((torch.rand(3, 8, 8), 0), "subtract_channel_mean { means: 1 }", "invalid_recipe", "subtract_channel_mean"),
    ],
)
def test_what_cannot_be_augmented_is_refused(sample, step, code, mention):
    with refused(code, mention):
        applied(sample, step)
