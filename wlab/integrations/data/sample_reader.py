"""Reads each sample's label, scores and loss off a backward pass, and checks them against what was really trained."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wlab.engine.api import MANY_CLASSES, Forward, State, reordered_note, sample_losses_in, scores_of
from wlab.integrations.data.class_gradients import ClassGradient, log_probabilities
from wlab.integrations.data.class_scores import Source
from wlab.integrations.data.fetched_batch import FetchedBatch
from wlab.integrations.loop_task import LoopTask
from wlab.integrations.loss_ops import THRESHOLDS, Loss
from wlab.integrations.notices import Notices
from wlab.text import Note
from wlab.vision.images import sent_to

# After the first passes only one in so many is checked. On an accelerator a check costs two syncs.
_FIRST_PASSES, _CHECK_EVERY, _CHECK_EVERY_ON_DEVICE = 32, 16, 32
_FIRST_OF_A_FORM = 8  # passes that are checked when a loop starts to work in another way
_NO_LOSSES = Note(
    "There is no per-sample loss: wlab saw neither class scores nor a single torch loss with a value for each sample.",
    "no_sample_losses",
)
_CROSS_ENTROPY = Note(
    "The per-sample loss is the cross-entropy of the model's scores and the label, and not your script's own loss.",
    "partial_sample_losses",
)
_TOKENS_ONLY = Note(
    "The per-sample loss is the mean cross-entropy of a sample's tokens, without your loss's other terms.",
    "partial_sample_losses",
)
_MIXED = "the loop mixes the samples of a batch, as mixup and CutMix do"
_OWN_LABELS = "the loop does not train on the labels that its DataLoader gives"


@dataclass
class Reading:
    """What is known of a pass before its gradients are."""

    inputs: Callable[[], list[Tensor]]  # of its forward passes
    batch: FetchedBatch | None
    size: int
    checked: bool
    alone: bool  # it is the only pass over its batch, so that it must be about the batch's samples
    loss: Loss | None = None  # the torch loss that has a value for each sample
    torch_losses: int = 0
    is_whole_loss: bool = False
    has_token_losses: bool = False  # which the engine sorts into samples
    targets: list[Tensor] = field(default_factory=list)  # the class labels that the loss's scores are trained toward
    scores: dict[Source, Tensor] = field(default_factory=dict)  # candidates, if the loss has no class labels
    gradients: dict[Source, Tensor] = field(default_factory=dict)

    @cached_property
    def is_intact(self) -> bool:
        """Whether the model has got the inputs as they were loaded."""
        return self.batch is not None and self.batch.is_intact_in(self.inputs())

    @property
    def is_reordered(self) -> bool:
        inputs = self.inputs()
        if not self.targets and len(inputs) == 1 and self.is_intact:  # which the gradient's check asks anyway
            return False
        return self.batch is not None and self.batch.is_reordered_in(inputs)


class _Usual(NamedTuple):
    """A pass with one torch loss on class labels, which is what most loops have."""

    op: Callable[..., Tensor]
    settings: list[Any]  # the loss's arguments after its weight, of which it has none
    shape: torch.Size  # of the scores
    sample_loss: Callable[[Tensor, Tensor], Tensor]


def main_loss(losses: list[Loss], output: Any, size: int) -> Loss | None:
    """The torch loss that says most about the samples: one with class labels, or else the only one."""
    if len(losses) == 1:
        return losses[0]
    if labelled := [loss for loss in losses if loss.has_labels(size)]:
        own = scores_of(output)
        return next((loss for loss in labelled if loss.scores is own), labelled[0])
    return None


def _targets_of(scores: Tensor, losses: list[Loss], size: int) -> list[Tensor]:
    targets = [loss.target for loss in losses if loss.scores is scores and loss.has_labels(size)]
    return list({id(target): target for target in targets}.values())


class SampleReader:
    def __init__(self, state: State, task: LoopTask, notices: Notices) -> None:
        self._samples, self._task, self._notices = state.train, task, notices
        self._column, self._class_scores = task.label_column, task.class_scores
        self._passes = 0
        self._check_every = _CHECK_EVERY if task.device.type == "cpu" else _CHECK_EVERY_ON_DEVICE
        self._forms: Counter[object] = Counter()
        self._passes_of_form = 0  # that the latest pass has
        self._usual: _Usual | None = None  # the latest pass that was read in full, if later ones may be like it
        self._saw_unmixed = False  # a pass with intact inputs, or with a torch loss and one label for each row
        self.shows_cross_entropy = False
        self.passes_loaded_inputs: bool | None = None  # unchanged, to the model. None until a pass has shown it
        self._column.on_change = self._samples.forget_labels
        if task.mixes:  # the run has been resumed
            self._note_mixing()

    @property
    def mixes(self) -> bool:
        return self._task.mixes

    @property
    def checks_next(self) -> bool:
        return self._passes < _FIRST_PASSES or self._passes % self._check_every == 0

    @property
    def is_among_first(self) -> bool:
        return self._passes < _FIRST_OF_A_FORM

    def as_usual(self, loss: Loss, batch: FetchedBatch, value: Tensor) -> Forward | None:
        """The result of an unchecked pass that is like the last one, at a fraction of the cost. Otherwise None."""
        usual = self._usual
        if usual is None or loss.op is not usual.op or self.checks_next or batch.relabels or loss.kwargs:
            return None
        scores, target, weight, *settings = loss.args
        if weight is not None or settings != usual.settings or scores.dtype is not torch.float32:
            return None
        if scores.shape != usual.shape or target.shape != (batch.size,):
            return None
        self._passes += 1
        losses = sample_losses_in(loss.result) if usual.shape[-1] >= MANY_CLASSES else None
        return Forward(
            value, scores.data.clone(), target.clone(), losses, usual.sample_loss if losses is None else None
        )

    def before_backward(self, reading: Reading, output: Any, losses: list[Loss]) -> None:
        loss, size, self._usual = reading.loss, reading.size, None
        self._passes += 1
        if reading.has_token_losses:
            self._class_scores.searching = False
        elif loss and loss.has_labels(size):
            reading.targets = [loss.target] if len(losses) == 1 else _targets_of(loss.scores, losses, size)
            self._class_scores.searching = False
            self._class_scores.forget()
        elif reading.batch and reading.batch.columns and (reading.checked or self._task.classes is not None):
            if self._column.confirmed:
                reading.checked |= self._is_new_form(reading, losses) | self._has_new_labels(reading.batch)
            reading.scores = self._class_scores.take(output, size)
            for source, scores in reading.scores.items():
                if reading.checked and scores.requires_grad:
                    scores.register_hook(partial(_keep_gradient, reading.gradients, source))
        if self._passes == _FIRST_PASSES:
            self._class_scores.searching = False

    def _is_new_form(self, reading: Reading, losses: list[Loss]) -> bool:
        """Mixing that starts late mostly shows, without a sync, in the kinds of loss or in how the inputs were made."""
        assert reading.batch
        form = (*((loss.name, loss.target.ndim) for loss in losses), *reading.batch.origins_of(reading.inputs()))
        self._forms[form] = self._passes_of_form = self._forms[form] + 1
        return self._passes_of_form <= _FIRST_OF_A_FORM

    def _has_new_labels(self, batch: FetchedBatch) -> bool:
        labels = batch.columns.get(self._column.key)  # type: ignore[arg-type]
        return not self._column.is_plain and labels is not None and bool((self._column.to_classes(labels) < 0).any())

    def after_backward(self, reading: Reading, value: Tensor) -> Forward:
        """The tensors of the result are copies, since the script may write into its own."""
        if reading.batch and reading.batch.disobeyed:  # the loop has trained on an older state of it
            return Forward(value, None, None, None)
        if reading.checked and reading.batch and not self.passes_loaded_inputs and self._passes <= _FIRST_PASSES:
            self.passes_loaded_inputs = reading.is_intact
        checks_order = reading.checked and reading.alone and self._samples.in_order
        if checks_order and reading.is_reordered:
            self._stop_records()
        if reading.has_token_losses:
            self._notices.note("losses", None if reading.is_whole_loss else _TOKENS_ONLY)
            return Forward(value, None, None, None)
        if reading.targets:
            scores, classes, unmixed = self._from_torch_loss(reading)
        else:
            scores, classes, unmixed = self._from_gradient(reading)
        if not unmixed:
            return Forward(value, None, None, None)
        if scores is None or classes is None:
            return Forward(value, None, None, self._losses(reading, scores, classes))
        loss, losses, device = reading.loss, None, self._task.device
        deferred = loss.deferred() if loss and reading.targets else None
        if loss and deferred:
            self._note_losses(_partial_note(reading))
            if self._column.is_plain and scores.device == device:
                self._usual = _Usual(loss.op, list(loss.args[3:]), scores.shape, deferred)
        else:
            losses = self._losses(reading, scores, classes)
        return Forward(value, _copy(scores, device), _copy(classes, device), losses, deferred)

    def _is_about_the_batch(self, reading: Reading) -> bool:
        """A GAN's second pass has as many rows as the batch, but they are not its samples."""
        return reading.alone or (reading.batch is not None and reading.batch.has_values_of(reading.inputs()))

    # A torch loss with class labels

    def _from_torch_loss(self, reading: Reading) -> tuple[Tensor | None, Tensor | None, bool]:
        """Returns the scores, the classes, and whether each row is one sample of the batch."""
        loss, batch, task = reading.loss, reading.batch, self._task
        assert loss
        threshold = THRESHOLDS.get(loss.name)
        is_open = task.classes is None or (not self._column.confirmed and task.fits(loss.scores))
        if is_open and reading.checked and self._is_classification(reading, binary=threshold is not None):
            task.set_classes(loss.scores, threshold)
        if len(reading.targets) > 1 and not all(map(loss.target.equal, reading.targets)):
            self._note_mixing()
            return None, None, False
        if task.classes is None or not task.fits(loss.scores):
            return None, None, reading.alone or (reading.torch_losses == 1 and self._is_about_the_batch(reading))
        must_check = reading.checked or not reading.alone or not self._column.is_plain or bool(batch and batch.relabels)
        can_check = self._column.confirmed and self._samples.in_order and not task.why_no_relabel
        if batch and must_check and can_check and not self._column.explains(batch, loss.target):
            if not reading.alone:
                return None, None, False
            self._labels_differ(reading)
        self._saw_unmixed = True
        return loss.scores, loss.target, True

    def _is_classification(self, reading: Reading, *, binary: bool) -> bool:
        """A contrastive loss and a GAN have class labels too, but those are no property of the samples."""
        batch, targets = reading.batch, reading.targets
        if batch is None or not self._samples.in_order:
            return reading.alone and (not binary or len(targets[0].unique()) > 1)
        if self._column.confirmed:
            return any(self._column.explains(batch, target) for target in targets)
        if any(self._column.find(batch, target, binary=binary) for target in targets):
            self._task.why_no_relabel = None
            self._notices.note("labels", None)
            return True
        if not reading.alone or not _could_be_classes(targets[0]):
            return False
        if batch.is_reordered_in(targets) and not reading.is_intact:
            self._stop_records()
        elif batch.columns and not self._task.why_no_relabel:
            self._note_own_labels()
        return True

    def _labels_differ(self, reading: Reading) -> None:
        if reading.is_intact:
            self._note_own_labels()
        else:
            self._stop_records()

    def _note_own_labels(self) -> None:
        self._column.drop_guess()
        self._task.why_no_relabel = _OWN_LABELS
        message = f"`wlab relabel` has no effect in this run: {_OWN_LABELS}."
        self._notices.note("labels", Note(message, "labels_replaced"))
        if self._samples.relabels:
            self._notices.warn(message)

    def _stop_records(self) -> None:
        self._samples.in_order = False
        self._samples.forget_results()
        self._notices.note("order", reordered_note("loop"))

    def _note_mixing(self) -> None:
        self._task.mixes = True
        if not self._task.has_sample_losses:
            self._notices.note("losses", None)
        self._samples.why_no_results = _MIXED
        message = f"Only steps with unmixed samples give predictions, per-sample losses and train-acc: {_MIXED}."
        self._notices.note("mixing", Note(message, "samples_mixed"))

    # Any other loss

    def _from_gradient(self, reading: Reading) -> tuple[Tensor | None, Tensor | None, bool]:
        batch, task = reading.batch, self._task
        if batch is None or not self._samples.in_order or task.why_no_relabel:
            return None, None, reading.alone and not self.mixes
        gradients = {source: ClassGradient(reading.scores[source], g) for source, g in reading.gradients.items()}
        if self._class_scores.source is None:
            self._find_scores(reading, batch, gradients)
        source, key = self._class_scores.source, self._column.key
        if source is None or source not in reading.scores or key is None or key not in batch.columns:
            return None, None, task.classes is None and not self.mixes and self._is_about_the_batch(reading)
        scores, labels, gradient = reading.scores[source], batch.columns[key].reshape(-1), gradients.get(source)
        if not self._is_about_the_batch(reading) or not task.fits(scores):
            return None, None, False
        if self.mixes and not reading.is_intact:
            return None, None, False
        if gradient and not self._is_trained_toward(labels.cpu(), gradient, intact=reading.is_intact):
            return None, None, False
        return scores, self._column.to_classes(labels), True

    def _find_scores(self, reading: Reading, batch: FetchedBatch, gradients: dict[Source, ClassGradient]) -> None:
        task, scores = self._task, reading.scores
        likely = {s: gradients[s] for s in scores if s in gradients and gradients[s].could_be_of_classes()}
        if self._column.confirmed and task.classes is not None:  # an earlier loss has shown them, or an earlier run
            if (source := next((s for s in likely if task.fits(scores[s])), None)) is not None:
                self._class_scores.use(source, scores[source])
        elif found := self._class_scores.search(batch, likely):
            self._class_scores.use(found.source, own := scores[found.source])
            threshold = 0.5 if self._class_scores.probability else 0.0
            task.set_classes(own, threshold if own.numel() == len(own) else None)
            if not self._column.confirmed:
                self._column.confirm(found.key, found.mapping)

    def _is_trained_toward(self, labels: Tensor, gradient: ClassGradient, *, intact: bool) -> bool:
        """The check of a pass. `intact` says whether the model has got the inputs as they were loaded."""
        trained, classes = gradient.clear_classes(), self._column.to_classes(labels)
        if not self._column.is_plain:
            new = (classes < 0) & (trained >= 0)
            self._column.learn(dict(zip(labels[new].tolist(), trained[new].tolist())))
            classes = self._column.to_classes(labels)
        if intact:
            self._saw_unmixed = True
            if (differ := int(((trained >= 0) & (trained != classes)).sum())) >= 4 and differ > len(classes) / 2:
                self._note_own_labels()
            return not self._task.why_no_relabel
        if gradient.has_other_targets(classes) or (self._saw_unmixed and gradient.favours_a_second_class(classes)):
            if self._passes_of_form > 1 or not self._saw_unmixed:  # earlier passes may have been mixed too
                self._samples.forget_results()
            self._note_mixing()
        return not self.mixes

    # Losses

    def _losses(self, reading: Reading, scores: Tensor | None, classes: Tensor | None) -> Tensor | None:
        loss, losses, note = reading.loss, None, None
        if loss and (reading.is_whole_loss or reading.targets or scores is None):
            losses = loss.by_sample(reading.size)
            note = _partial_note(reading)
        if losses is None and scores is not None and classes is not None:
            log_probability = log_probabilities(scores, probability=self._class_scores.probability)
            losses, note = cross_entropies(log_probability, classes), _CROSS_ENTROPY
            self.shows_cross_entropy = True
        if losses is not None:
            self._note_losses(note)
        elif not self._task.has_sample_losses:
            self._notices.note("losses", _NO_LOSSES)
        return losses

    def _note_losses(self, note: Note | None) -> None:
        self._task.has_sample_losses = True
        self._notices.note("losses", note)


def _partial_note(reading: Reading) -> Note | None:
    if reading.is_whole_loss or reading.loss is None:
        return None
    text = f"The per-sample loss is only the {reading.loss.title} in your script's loss, without its other terms."
    return Note(text, "partial_sample_losses")


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor.clone() if tensor.device == device else sent_to(device, tensor)


def _could_be_classes(target: Tensor) -> bool:
    """The target of a contrastive loss is a row's position, or the same for all rows."""
    target = target.detach().reshape(-1)
    return len(target.diff().unique()) > 1 and target.equal(target.round() if target.is_floating_point() else target)


def cross_entropies(log_probability: Tensor, classes: Tensor) -> Tensor:
    """0 for a row whose class is out of range, as with an ignore_index."""
    classes = sent_to(log_probability.device, classes.reshape(-1, 1).long())
    known = classes.clamp(0, log_probability.shape[1] - 1)
    return torch.where(classes == known, -log_probability.gather(1, known), 0.0)[:, 0]


def _keep_gradient(gradients: dict[Source, Tensor], source: Source, gradient: Tensor | None) -> None:
    if gradient is not None:
        gradients[source] = gradient.detach().clone()
