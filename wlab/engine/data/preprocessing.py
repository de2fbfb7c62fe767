"""Fits a recipe to a run's datasets: augmentation, boxes and loader queues."""

import os
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from wlab import frames
from wlab.engine.data.dataset import DataSource
from wlab.errors import Refused
from wlab.recipe import explain
from wlab.recipe.augmentations import NEED_BOXES
from wlab.recipe.config import Recipe
from wlab.recipe.sample_layout import SampleLayout, find_boxes, survey
from wlab.recipe.sample_transform import SampleTransform
from wlab.surgery.rng import fork_rng
from wlab.surgery.rollback.transaction import Transaction

_SURVEY_SIZE = 16  # samples that are loaded to learn their layout


class Preprocessing:
    """Sets up each split's sample transform and DataLoader options, from a recipe or for a run without one."""

    def __init__(self, sources: dict[str, DataSource], box_format: str, class_names: list[str] | None) -> None:
        self._sources, self._box_format, self._class_names = sources, box_format, class_names
        self._surveys: dict[str, SampleLayout] = {}
        self._boxed: dict[str, bool] = {}

    def arrange(self, tx: Transaction, recipe: Recipe | None, batch_size: int) -> None:
        for origin, source in self._sources.items():
            loading = self._loader_options(source, recipe, batch_size) if recipe and origin == "train" else {}
            source.prepare(tx, self._transform(origin, recipe), loading)

    def idle(self, recipe: Recipe) -> dict[str, str]:
        """The recipe's fields that have no effect with this data, each with the reason."""
        source = self._sources["train"]
        reasons: dict[str, str] = {}
        if source.transform is None or source.transform.layout.holder is None:
            reasons |= dict.fromkeys((*explain.BOX_FIELDS, *NEED_BOXES), "the samples have no 'boxes'")
        elif source.own_collate:
            reasons |= dict.fromkeys(explain.BOX_FIELDS[1:], "the DataLoader's own collate_fn makes the batches")
        if source.stream:
            reasons |= dict.fromkeys(explain.QUEUE_FIELDS, "data without sample ids keeps its DataLoader's workers")
        elif not source.workers:
            reasons |= dict.fromkeys(explain.QUEUE_FIELDS[1:], "there are no loader workers to fill a queue")
        given = [*recipe.fields, *(name for name, _ in recipe.steps)]
        return {name: reasons[name] for name in given if name in reasons}

    def _transform(self, origin: str, recipe: Recipe | None) -> SampleTransform | None:
        source = self._sources[origin]
        steps = recipe.steps if recipe and origin == "train" else []
        if steps and source.batched:
            raise Refused(
                f"The recipe augments single samples, but the training data is {source.stream} that yields batches.",
                code="invalid_recipe",
            )
        unwanted = source.batched or (recipe is None and (source.stream or source.own_collate))
        if not steps and (unwanted or source.gathers or not self._has_boxes(origin)):
            return None
        found = self._survey(origin)
        transform = SampleTransform(found, self._box_format, steps)
        if recipe is None:
            return transform if found.ragged else None  # torch's own collation would fail
        if found.holder is not None and recipe["merge_multiple_label_boxes"]:
            if not self._class_names:
                raise Refused(
                    "merge_multiple_label_boxes needs the number of classes. List `class_names` in the model file.",
                    code="invalid_recipe",
                )
            transform = replace(transform, merged_classes=len(self._class_names))
        padded = not recipe["unpad_groundtruth_tensors"]
        if not source.own_collate and (padded or "max_number_of_boxes" in recipe.fields):
            transform = replace(transform, max_boxes=recipe["max_number_of_boxes"], padded=padded)
        return transform

    def _has_boxes(self, origin: str) -> bool:
        if origin not in self._boxed:
            samples, _ = _load_some(self._sources[origin], 1)
            self._boxed[origin] = any(find_boxes(sample) is not None for sample in samples)
        return self._boxed[origin]

    def _survey(self, origin: str) -> SampleLayout:
        if origin not in self._surveys:
            samples, error = _load_some(self._sources[origin], _SURVEY_SIZE)
            if not samples:
                cause = f" The last one raised:\n{frames.describe(error)}" if error else ""
                raise Refused(
                    f"No training sample can be loaded, so the recipe cannot be fitted to them.{cause}",
                    code="invalid_data",
                )
            self._surveys[origin] = survey(samples)
        return self._surveys[origin]

    @staticmethod
    def _loader_options(source: DataSource, recipe: Recipe, batch_size: int) -> dict[str, Any]:
        """Only fields that the recipe sets count, since its default of 8 threads is no reason to start 8 processes."""
        threads, samples, batches = (recipe.fields.get(name) for name in explain.QUEUE_FIELDS)
        if source.stream or (threads, samples, batches) == (None, None, None):
            return {}
        workers = source.own_workers if threads is None else min(threads, os.cpu_count() or 1)
        if not workers or (samples, batches) == (None, None):
            return {"num_workers": workers}
        ahead = min(
            recipe["prefetch_queue_capacity"],
            recipe["batch_queue_capacity"] // batch_size if samples is not None else 1024,
        )
        return {"num_workers": workers, "prefetch_factor": max(1, ahead // workers)}


def _load_some(source: DataSource, number: int) -> tuple[list[Any], Exception | None]:
    """A few samples, as the dataset gives them, and the error of the last one that failed to load."""
    samples: list[Any] = []
    last_error = None
    with fork_rng(0):
        if source.stream:
            return list(islice(source.dataset, number)), None
        for i in np.unique(np.linspace(0, source.size - 1, _SURVEY_SIZE).astype(np.int64)).tolist():
            if len(samples) >= number:
                break
            try:
                samples.append(source.dataset[i])
            except Exception as error:  # the user's dataset. Training loads this sample too, and reports its error
                last_error = error
    return samples, last_error
