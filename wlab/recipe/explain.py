"""Explains what a recipe will do, and which of its fields have no effect."""

import os
from typing import Any, NamedTuple

from wlab.recipe import config, optimizer_choice
from wlab.recipe.augmentations import SIZES
from wlab.recipe.config import Recipe
from wlab.recipe.parsing import in_full, parse
from wlab.text import count

BOX_FIELDS = ("merge_multiple_label_boxes", "max_number_of_boxes", "unpad_groundtruth_tensors")
QUEUE_FIELDS = ("num_batch_queue_threads", "batch_queue_capacity", "prefetch_queue_capacity")
_CHECKPOINT_FIELDS = ("from_detection_checkpoint", "load_all_detection_checkpoint_vars", "fine_tune_checkpoint_type")
_NEVER_USED = {
    "startup_delay_steps": "it staggers asynchronous workers, which wlab does not have",
    "use_bfloat16": "it applies on a TPU. Use torch.autocast in the model",
    "retain_original_images": "`wlab sample` always shows the original",
    "use_multiclass_scores": "the targets are whatever the dataset gives",
    "summarize_gradients": "`wlab tensor NAME --gradient` shows any gradient",
    "fine_tune_checkpoint_version": "wlab reads torch's checkpoints, not TensorFlow's",
    "run_fine_tune_checkpoint_dummy_computation": "a torch model has its weights from the start",
}
_SCOPES = {
    "classifier": "a classifier's weights, into the backbone",
    "backbone": "the backbone's weights, out of a whole model's",
    "all": "every weight whose name and shape fit",
}


class Explanation(NamedTuple):
    kind: str  # TrainConfig or OptimizationParameters
    effects: dict[str, str]
    no_effect: dict[str, str]  # by field, with the reason
    warnings: list[str]
    fields: dict[str, Any]  # with all the defaults


def explain(text: str, source: str) -> Explanation:
    parsed = parse(text, source)
    if parsed.is_train_config:
        recipe = config.checked(parsed, text, source)
        warnings = warnings_of(recipe)
        if (path := recipe["fine_tune_checkpoint"]) and not os.path.isfile(checkpoint_path(path, source)):
            warnings.append(
                f"The fine_tune_checkpoint {path} does not exist. Serve with --fine-tune FILE, or --fine-tune none."
            )
        if recipe["gradient_clipping_by_norm"] > 0 and recipe["fine_tune_checkpoint_version"] == "V2":
            warnings.append(
                "This file is for TensorFlow 2, whose trainer applies gradient_clipping_by_norm to the global norm. "
                "wlab clips each tensor by itself. Serve with --global-clip to train as TensorFlow 2 does."
            )
        if recipe.optimizer is None:
            warnings.append("It has no optimizer, so the model file or --optimizer must give one.")
        return Explanation("TrainConfig", effects(recipe), idle(recipe), warnings, in_full(parsed.fields))
    group, unused = optimizer_choice.from_file(parsed, source, {})
    assert group
    rows = {"optimizer": optimizer_choice.title(group), "rate": optimizer_choice.describe_lr(group)}
    return Explanation("OptimizationParameters", rows, unused, [], in_full(parsed.fields))


def checkpoint_path(path: str, source: str) -> str:
    """Resolve the path against the working directory, or against the recipe's folder if it exists only there."""
    path = os.path.expanduser(path)
    beside = os.path.join(os.path.dirname(os.path.expanduser(source)), path)
    return os.path.abspath(beside if os.path.exists(beside) and not os.path.exists(path) else path)


def effects(recipe: Recipe) -> dict[str, str]:
    """What the recipe does, as a phrase for each topic. The keys appear in `--json` output."""
    given = recipe.fields
    rows = {}
    rows["batch"] = count(recipe["batch_size"], "sample") + " for each update"
    if "batch_size" not in given:
        rows["batch"] += ", unless the model file sets a batch size"
    if recipe.micro_batches > 1:
        rows["batch"] += f", in {recipe.micro_batches} micro-batches"
    rows["steps"] = f"until step {recipe['num_steps']:,}" if recipe["num_steps"] else "no limit"
    if recipe.optimizer:
        rows |= {
            "optimizer": optimizer_choice.title(recipe.optimizer),
            "rate": optimizer_choice.describe_lr(recipe.optimizer),
        }
    if recipe.average_decay is not None:
        use = "evaluation uses it" if recipe.eval_averages else "it is unused without eval_config.use_moving_averages"
        rows["average"] = f"an EMA of the weights, with decay {recipe.average_decay:g}; {use}"
    if recipe["bias_grad_multiplier"]:
        rows["biases"] = f"their gradients are multiplied by {recipe['bias_grad_multiplier']:g}, except in norms"
    for title, field in (("trains only", "update_trainable_variables"), ("freezes", "freeze_variables")):
        if any(recipe[field]):
            rows[title] = "parameters whose names begin with " + " or ".join(filter(None, recipe[field]))
    if recipe["gradient_clipping_by_norm"] > 0:
        rows["clipping"] = (
            f"each gradient to a norm of {recipe['gradient_clipping_by_norm']:g}; "
            "TensorFlow 2's trainer clips by the global norm instead, as --global-clip does"
        )
    if recipe["fine_tune_checkpoint"]:
        rows["fine-tuning"] = f"{_SCOPES[recipe.checkpoint_scope]}, from {recipe['fine_tune_checkpoint']}"
    if recipe.steps:
        sized = [name for name, _ in recipe.steps if name in SIZES]
        size = f"end at the size of {sized[-1]}" if sized else "keep their size"
        rows["augmentation"] = f"{', '.join(name for name, _ in recipe.steps)}; training images {size}"
    rows["penalty"] = "adds the model's regularization_loss(), if any" if recipe["add_regularization_loss"] else "none"
    if hours := recipe["keep_checkpoint_every_n_hours"]:
        rows["retention"] = f"one checkpoint every {hours:g} hours is kept permanently"
    if queues := [f"{name} {recipe[name]}" for name in QUEUE_FIELDS if name in given]:
        rows["loading"] = f"{', '.join(queues)}; none of these changes the result"
    rows["boxes"] = _box_handling(recipe)
    return rows


def _box_handling(recipe: Recipe) -> str:
    most = recipe["max_number_of_boxes"]
    phrases = []
    if recipe["merge_multiple_label_boxes"]:
        phrases.append("equal ones merged with multi-hot labels")
    if not recipe["unpad_groundtruth_tensors"]:
        phrases.append(f"padded to {most:,}")
    elif "max_number_of_boxes" in recipe.fields:
        phrases.append(f"at most {most:,} per image, in lists")
    else:
        phrases.append("in lists")
    phrases.append("no effect on data without boxes")
    return "; ".join(phrases)


def idle(recipe: Recipe) -> dict[str, str]:
    """The fields in the file that have no effect on any model, each with the reason."""
    reasons = dict(_NEVER_USED)
    if not recipe["sync_replicas"]:
        reasons["replicas_to_aggregate"] = "sync_replicas is off"
    elif recipe.micro_batches == 1:
        reasons["sync_replicas"] = "replicas_to_aggregate is 1"
    if not recipe["fine_tune_checkpoint"]:
        reasons |= dict.fromkeys(_CHECKPOINT_FIELDS, "there is no fine_tune_checkpoint")
    else:
        if recipe["fine_tune_checkpoint_type"]:
            reasons["from_detection_checkpoint"] = "fine_tune_checkpoint_type replaces it"
        if recipe.checkpoint_scope == "classifier":
            reasons["load_all_detection_checkpoint_vars"] = "the checkpoint is a classifier's"
    found = {name: reasons[name] for name in recipe.fields if name in reasons}
    if recipe.average_decay is None and "moving_average_decay" in (recipe["optimizer"] or ()):
        found["moving_average_decay"] = "use_moving_average is off"
    for _, parameters in recipe.steps:
        found |= {
            key: "wlab does not transform keypoints" for key, value in parameters.items() if "keypoint" in key and value
        }
    if blocks := [name for name in recipe.other_blocks if not (name == "eval_config" and recipe.eval_averages)]:
        found[", ".join(blocks)] = "the model and its data come from the model file"
    return found


def warnings_of(recipe: Recipe) -> list[str]:
    found = []
    names = [name for name, _ in recipe.steps]
    if recipe["sync_replicas"] and recipe["startup_delay_steps"] > 0:
        found.append(
            "TensorFlow's original trainer refuses sync_replicas with a startup_delay_steps above 0. wlab allows it."
        )
    if recipe.eval_averages and recipe.average_decay is None:
        found.append(
            "eval_config.use_moving_averages is set, but there is no moving average. Evaluation uses the weights."
        )
    preprocessing = ("normalize_image", "subtract_channel_mean", "rgb_to_gray", "scale_boxes_to_pixel_coordinates")
    if training_only := [name for name in preprocessing if name in names]:
        found.append(f"As with all augmentation, wlab does not apply {' or '.join(training_only)} to evaluation data.")
    return found
