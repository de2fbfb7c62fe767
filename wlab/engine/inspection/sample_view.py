"""Loads one sample to show it. This runs on the training thread, and returns copies."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import DataLoader

from wlab.arrays import Columns
from wlab.engine.data.dataset import DataSource, LoadFailure
from wlab.engine.inspection.sample_marks import Marks, marks_of
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.recipe.sample_layout import channels_last
from wlab.surgery.layers import Ints
from wlab.surgery.rng import derive_seed, fork_rng
from wlab.surgery.tracing.tracer import tensors_in
from wlab.vision.boxes import stated_boxes
from wlab.vision.images import images_in, named_tensors


class SampleView(NamedTuple):
    record: Columns
    input: Tensor | None  # the image, or else the first tensor of the input that is more than one number
    target: Any
    original_label: int | None  # the dataset's, if the run has another
    marks: Marks

    @property
    def notes(self) -> list[str]:
        return list(self.marks.notes)


def sample(state: State, origin: str, number: int, *, predicts: bool = True) -> SampleView:
    """Without `predicts` it does not run the model, and so has only the true boxes and masks."""
    samples = state.split(origin)
    source, ids = samples.source, samples.checked([number])
    seed = derive_seed(state.seed, "view", number)
    try:
        with fork_rng():
            data = source.load(ids, seed)
            stated = _stated_boxes(source, data, ids, seed)
    except LoadFailure as failure:
        raise Refused(f"Loading {origin} sample {number} failed:\n{failure}", code="user_code_failed") from None
    inputs, target = state.task.split(samples.relabelled(ids, data) if samples.relabels else data)
    samples.read_labels(ids, 1.0)
    first, marks = _first_tensor(inputs), Marks()
    if first is not None and (image := _as_channels(first)) is not None:
        whole = _unbatched(data, lists=source.has_lists)
        marks = marks_of(state, data, whole, image, stated, predicts=predicts)
    target = _unbatched(target, lists=source.has_lists)
    _, original_label = samples.relabels.get(number, (0, None))
    return SampleView(samples.copy_columns(ids) | {"id": ids}, first, target, original_label, marks)


def _first_tensor(inputs: Any) -> Tensor | None:
    tensors = [tensor for tensor in tensors_in(inputs) if tensor.ndim]
    first = min(tensors, key=lambda tensor: tensor.numel() == 1, default=None)  # a single number may be an index
    if isinstance(inputs, Mapping) and (images := images_in(inputs)) is not None:
        first = images
    if first is None:
        return None
    # The batch has one sample, on its first axis or, in a sequence, on its second.
    batch_axis = 1 if len(first) > 1 and first.ndim > 1 else 0
    return first.detach().as_subclass(Tensor).squeeze(batch_axis).to("cpu", copy=True)


def _as_channels(first: Tensor) -> Tensor | None:
    """As [C, H, W], if it could be an image."""
    if first.ndim not in (2, 3):
        return None
    image = first[None] if first.ndim == 2 else first.permute(2, 0, 1) if channels_last(first) else first
    return images_in(image, stacked=False)


def _unbatched(value: Any, *, lists: bool) -> Any:
    """What a batch of one has for its sample. With `lists`, a list of one item is a list of samples."""
    if isinstance(value, Tensor):
        return _copied(value[0] if value.shape[:1] == (1,) else value)
    if isinstance(value, Mapping):
        return {key: _unbatched(item, lists=lists) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return _copied(value[0]) if lists and len(value) == 1 else [_unbatched(item, lists=lists) for item in value]
    return value


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list | tuple) else value


def _stated_boxes(source: DataSource, data: Any, ids: Ints, seed: int) -> Tensor | None:
    """Stacking torchvision's BoundingBoxes drops their format, so the sample is loaded once more by itself."""
    may_have_boxes = any(tensor.ndim == 3 and tensor.shape[::2] == (1, 4) for _, tensor in named_tensors(data))
    if source.gathers or not may_have_boxes or images_in(data, stacked=False) is None:
        return None
    unstacked = DataSource(DataLoader(source.dataset, collate_fn=list), "dataset", shuffle=False, borrowed=True)
    return stated_boxes(unstacked.load(ids, seed))
