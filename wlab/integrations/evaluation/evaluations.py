"""Reads a loss and an accuracy off the evaluation that a user's own loop does. It runs nothing of its own."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.data import DataLoader

from wlab.engine.api import Call, Forward, SampleResults, State, accuracy, scores_of
from wlab.integrations.data.class_gradients import log_probabilities
from wlab.integrations.data.dataset_identity import is_subset_of, share_in
from wlab.integrations.data.fetched_batch import FetchedBatch, Key
from wlab.integrations.data.loaders import TrackedLoader, plain_loader
from wlab.integrations.data.pixel_reader import seen_pass
from wlab.integrations.data.sample_reader import SampleReader, cross_entropies, main_loss
from wlab.integrations.evaluation.loss_terms import LossFollower, TrainingLoss
from wlab.integrations.loop_task import LoopTask, sum_of_losses
from wlab.integrations.loss_ops import SUM, Loss
from wlab.integrations.notices import Notices
from wlab.integrations.variables import CallSite, name_of
from wlab.surgery.layers import unwrap
from wlab.text import Note
from wlab.vision.pixel_counter import pixel_metrics

MAX_DATASETS = 16
_MAX_LOSSES = 8  # for one batch
_SAME_DATA = 0.9  # the share of its samples that a dataset must have in common with another
_TRAINING_SAMPLES = Note(
    "eval-* is not of held-out data: its samples are in the training data too.", "eval_not_held_out"
)


@dataclass
class _Dataset:
    own_name: str
    # 0 for the training data itself, 1 for another dataset with its samples, and 2 for held-out data.
    rank: int
    dataset: Any
    site: CallSite
    variable: str | None
    revision: int = -1  # of the run's state at its latest evaluation. A run may come to one step many times
    latest: list[dict[str, float]] = field(default_factory=list)  # the model's results in that state
    model_was_evaluated: bool = False  # and not only a copy of it
    has_more_terms: bool = False  # in its loss than one torch loss
    figures: dict[str, float] = field(default_factory=dict)  # the latest, by their recorded names


@dataclass
class _Seen:
    """What one model did with the current batch."""

    module: nn.Module | None = None
    inputs: Any = None  # of a segmentation
    output: Any = None
    scores: Tensor | None = None
    losses: list[Loss] = field(default_factory=list)
    # Of each loss by id, since the script may add to it in place.
    means: dict[int, Tensor] = field(default_factory=dict)
    # By id, each tensor with its copy. The next call of a CUDA graph takes the memory of its last outputs.
    copies: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def keep(self, tensor: object) -> None:
        if isinstance(tensor, Tensor) and not tensor.is_cpu and tensor.ndim <= 2 and id(tensor) not in self.copies:
            self.copies[id(tensor)] = tensor, tensor.detach().clone()

    def kept(self, tensor: Tensor) -> Tensor:
        return self.copies[id(tensor)][1] if id(tensor) in self.copies else tensor.detach()


class _Result(NamedTuple):
    dataset: _Dataset
    model: str | None
    values: dict[str, float]
    partial: Loss | None  # the torch loss that is all of its loss, though the training loss has more


class Means:
    def __init__(self) -> None:
        self._sums: dict[str, tuple[float, int]] = {}
        self._pixels: Tensor | None = None  # a segmentation's counts, on the device

    def add(self, name: str, total: float, number: int) -> None:
        before, counted = self._sums.get(name, (0.0, 0))
        self._sums[name] = before + total, counted + number

    def add_pixels(self, counts: Tensor | None) -> None:
        if counts is not None:
            self._pixels = counts if self._pixels is None else self._pixels + counts

    def values(self) -> dict[str, float]:
        means = {name: total / number for name, (total, number) in self._sums.items() if number}
        return means if self._pixels is None else means | pixel_metrics(self._pixels.cpu().numpy())


class Evaluations:
    """A model is named by its variable if it is a copy of the run's, such as an EMA, and otherwise by None."""

    def __init__(
        self,
        state: State,
        task: LoopTask,
        reader: SampleReader,
        training_loss: TrainingLoss,
        notices: Notices,
        record: Callable[[dict[str, float]], None],
    ) -> None:
        self._state, self._task, self._reader, self._training_loss = state, task, reader, training_loss
        self._notices, self._record = notices, record
        self._datasets: list[_Dataset] = []
        self.held_out: _Dataset | None = None  # whose figures are eval-*
        self._copies: weakref.WeakKeyDictionary[nn.Module, str | None] = weakref.WeakKeyDictionary()
        self._follower = LossFollower()
        self._waiting: list[_Result] = []  # whose names are not yet certain
        self.data_of: Callable[[FetchedBatch], Any] = lambda batch: None
        self.had_gradients = False  # the script has evaluated without `no_grad`
        # The pass that is under way.
        self.tracked: TrackedLoader | None = None
        self._dataset: _Dataset | None = None
        self._means: dict[str | None, Means] = {}
        self._partial: Loss | None = None
        # Its current batch.
        self._batch: FetchedBatch | None = None
        self._data: Any = None  # of a segmentation
        self._seen: dict[str | None, _Seen] = {}
        self._current: _Seen | None = None

    @property
    def is_under_way(self) -> bool:
        return self.tracked is not None or bool(self._waiting) or self.had_gradients

    # What the script does

    def before_fetch(self, tracked: TrackedLoader, first: bool) -> None:
        if first or tracked is not self.tracked:
            self.end_pass()
        else:
            self._end_batch()
        self.tracked = tracked

    def original_of(self, module: nn.Module) -> nn.Module | None:
        model = self._task.model
        return next((original for original in (model, *model.children()) if _is_copy(module, original)), None)

    def copy_name(self, module: nn.Module) -> str | None:
        """None unless the module has the class and the shapes of the run's model, or of one of its models."""
        if module not in self._copies:
            self._copies[module] = None if self.original_of(module) is None else _copy_variable(module)
        return self._copies[module]

    def enters(self, model: str | None, call: Call) -> None:
        assert self.tracked
        held = self.tracked.held
        batch = next((batch for batch in held if batch.has_values_of(call.tensors)), None) if held else None
        if batch is None and held and self._batch is None:
            batch = held[0]
        if batch is not None:
            self._end_batch()
            while held.popleft() is not batch:
                pass
            self._batch, self._data = batch, self.data_of(batch) if self._task.pixels.kind else None
        if self._batch is None:
            return
        self._dataset = self._dataset or self._recognise(self.tracked)
        seen = self._seen.setdefault(model, _Seen())
        # The last of a model's parts gives its output. A second call, as for a flipped image, is not looked at.
        self._current = seen if seen.module is not call.module or seen.output is None else None
        seen.module = call.module
        if self._task.pixels.kind and seen.inputs is None:
            seen.inputs = call.args, call.kwargs

    def left(self, output: Any) -> None:
        if (seen := self._current) and self._batch:
            found = self._task.class_scores.take(output, self._batch.size)
            is_known = self._task.class_scores.source is not None
            seen.output, seen.scores = output, next(iter(found.values()), None) if is_known else scores_of(output)
            if self._task.classes is not None:
                seen.keep(seen.scores)
            seen.keep(getattr(output, "loss", None))

    def loss(self, loss: Loss) -> None:
        if not self._seen or loss.reduction is None:
            return
        *_, latest = self._seen.values()
        seen = next((seen for seen in self._seen.values() if seen.scores is loss.scores), self._current or latest)
        if len(seen.losses) < _MAX_LOSSES:
            seen.losses.append(loss)
            seen.means[id(loss)] = loss.result.detach().mean()
            training = self._training_loss
            if not training.is_whole and training.template and loss.name == training.name:
                self._follower.follow(loss.result)

    def discard(self) -> None:
        """The loop has trained on what looked like an evaluation."""
        self._follower.release()
        self.tracked = self._dataset = self._batch = self._data = self._current = self._partial = None
        self._means, self._seen = {}, {}

    def end_pass(self) -> None:
        self._end_batch()
        dataset, means, partial = self._dataset, self._means, self._partial
        self.discard()
        for model, mean in means.items():
            if dataset and (values := mean.values()):
                result = _Result(dataset, model, values, partial)
                dataset.model_was_evaluated |= model is None
                if model is None and (dataset.rank != 1 or self.held_out):
                    self._record_result(result)
                else:
                    self._waiting.append(result)

    def end_round(self) -> None:
        """Training goes on. Only now is it known which models have been evaluated, and on which datasets."""
        self.had_gradients = False
        if self.tracked:
            self.end_pass()
        self._waiting.sort(key=lambda result: -result.dataset.rank)
        while self._waiting:
            self._record_result(self._waiting.pop(0))

    # Names

    def _record_result(self, result: _Result) -> None:
        dataset, model, values, partial = result
        if dataset.rank > (self.held_out.rank if self.held_out else 0):
            if self.held_out:
                self._notices.warn("From here on, eval-* is of held-out data. Until now it was of training samples.")
            self.held_out = dataset
        name = "eval" if dataset is self.held_out else dataset.own_name
        if model is None:
            name = self._name_for_repeat(name, dataset, values)
        elif dataset.model_was_evaluated or any(other.dataset is dataset for other in self._waiting):
            name = model if dataset is self.held_out else f"{model}-{name}"
        if name == "eval":
            self._notices.note("eval terms", partial and _partial_note(partial))
            self._notices.note("eval copy", None if model is None else _copy_note(model))
            self._notices.note("eval data", _TRAINING_SAMPLES if dataset.rank == 1 else None)
        figures = {f"{name}-{figure}": value for figure, value in values.items()}
        dataset.figures |= figures
        self._record(figures)

    def _name_for_repeat(self, name: str, dataset: _Dataset, values: dict[str, float]) -> str:
        """A script may evaluate again at the same step, with other weights loaded into the model."""
        if values not in dataset.latest:
            dataset.latest.append(values)
        number = dataset.latest.index(values) + 1
        return name if number == 1 else f"{name}-{min(number, MAX_DATASETS)}"

    def _recognise(self, tracked: TrackedLoader) -> _Dataset | None:
        data, revision = tracked.dataset, self._state.revision
        found = next((known for known in self._datasets if known.dataset is data), None)
        found = found or next((known for known in self._datasets if _are_the_same(data, known.dataset)), None)
        if found is None:
            variable = name_of(tracked.original(), DataLoader, plain_loader)
            in_same_place = (k for k in self._datasets if (k.site, k.variable) == (tracked.site, variable))
            found = next((known for known in in_same_place if known.revision != revision), None)  # drawn anew each time
        if found is None:
            if len(self._datasets) == MAX_DATASETS:
                self._notices.warn_once(f"wlab follows the evaluations on the first {MAX_DATASETS} datasets only.")
                return None
            rank = self._rank_of(data)
            found = _Dataset(self._new_name(variable, rank), rank, data, tracked.site, variable)
            self._datasets.append(found)
        if found.revision != revision:
            found.revision, found.latest = revision, []
        found.dataset = data
        return found

    def _rank_of(self, data: Any) -> int:
        training_data = self._state.train.source.dataset
        if share_in(data, training_data) < _SAME_DATA:
            return 2
        return 0 if is_subset_of(data, training_data) else 1

    def _new_name(self, variable: str | None, rank: int) -> str:
        taken = {"train", "eval", *(known.own_name for known in self._datasets)}
        numbered = (f"eval{number}" for number in range(len(self._datasets) + 1, 2 * MAX_DATASETS + 2))
        names = [variable, "train_set" if rank < 2 else None, *numbered]
        return next(name for name in names if name and name not in taken)

    # Figures

    def _end_batch(self) -> None:
        batch, data, seen_by_model = self._batch, self._data, self._seen
        self._batch, self._data, self._current, self._seen = None, None, None, {}
        try:
            for model, seen in seen_by_model.items():
                if batch and seen.output is not None:
                    means = self._means.setdefault(model, Means())
                    loss = main_loss(seen.losses, seen.output, batch.size)
                    loss = loss or next((x for x in seen.losses if x.name == self._training_loss.name), None)
                    has_loss = self._add_loss(means, seen, loss, batch.size)
                    scores = None if seen.scores is None else seen.kept(seen.scores)
                    loss = loss and loss._replace(args=(seen.kept(loss.scores), *loss.args[1:]))
                    self.add_accuracy(means, scores, loss, batch.columns, batch.size, has_loss=has_loss)
                    if self._task.pixels.kind:
                        means.add_pixels(
                            self._task.pixels.count(seen_pass(data, seen.inputs, seen.output, seen.losses))
                        )
        finally:
            self._follower.release()

    def _add_loss(self, means: Means, seen: _Seen, loss: Loss | None, size: int) -> bool:
        training, value = self._training_loss, None
        if (own := self._task.own_loss(seen.output)) is not None:
            value = float(seen.kept(own).mean())
        elif loss is None or sum_of_losses(seen.output) is not None:  # one of a detector's terms is not its loss
            return False
        elif not training.is_whole and not self._reader.mixes:
            value = self._follower.whole_loss(loss, training.template or (), size)
            if value is None:
                self._partial = loss.detached()
            elif self._dataset:
                self._dataset.has_more_terms = True
        if value is None:
            assert loss
            value = float(seen.means[id(loss)]) / (size if loss.reduction == SUM else 1)
        means.add("loss", value * size, size)
        return True

    def add_accuracy(
        self,
        means: Means,
        scores: Tensor | None,
        loss: Loss | None,
        columns: dict[Key, Tensor],
        size: int,
        *,
        has_loss: bool,
    ) -> SampleResults | None:
        """Returns the result of each sample."""
        task = self._task
        if task.classes is None:
            return None
        if loss and loss.has_labels(size) and task.fits(loss.scores):
            scores, classes = loss.scores, loss.target
        elif scores is not None and (labels := self._labels_of(columns)) is not None:
            classes = labels
            if not task.fits(scores) or len(scores) != size:
                return None
            is_known = self._training_loss.of_output or task.class_scores.source is not None
            if scores.numel() == len(scores) and not is_known:
                return None  # a sigmoid may be missing
        else:
            return None
        results = task.judge(Forward(scores, scores, classes.reshape(-1), None))
        correct, labelled = accuracy(results)
        means.add("acc", 100.0 * correct, labelled)
        if not has_loss and self._reader.shows_cross_entropy:
            log_probability = log_probabilities(scores, probability=task.class_scores.probability)
            means.add("cross-entropy", float(cross_entropies(log_probability, classes).sum()), labelled)
        return results

    def _labels_of(self, columns: dict[Key, Tensor]) -> Tensor | None:
        column = self._task.label_column
        if not self._state.train.in_order or self._task.why_no_relabel:
            return None
        if column.confirmed and column.key in columns:
            return column.to_classes(columns[column.key])
        only = list(columns.values())
        return column.to_classes(only[0]) if len(only) == 1 else None


def _are_the_same(a: Any, b: Any) -> bool:
    return share_in(a, b) >= _SAME_DATA and share_in(b, a) >= _SAME_DATA


def _is_copy(module: nn.Module, original: nn.Module) -> bool:
    if type(module) is not type(original):
        return False
    shapes = [parameter.shape for parameter in module.parameters()]
    return bool(shapes) and shapes == [parameter.shape for parameter in original.parameters()]


def _copy_variable(module: nn.Module) -> str:
    def held_by(holder: nn.Module) -> nn.Module | None:
        """An EMA often wraps its copy."""
        inner = unwrap(holder, checked=False)
        return module if inner is module or module in inner.children() else None

    name = name_of(module, nn.Module, held_by)
    return name if name and name not in ("train", "eval") else "copy"


def _copy_note(name: str) -> Note:
    return Note(f"The script evaluates only `{name}`, a copy of the model, so eval-* is of that.", "eval_copy")


def _partial_note(loss: Loss) -> Note:
    text = (
        f"eval-loss is only the {loss.title} of the evaluation. The training loss has other terms, "
        "and wlab did not see the evaluation add them."
    )
    return Note(text, "partial_eval_loss")
