"""Computes a batch's loss, and each sample's loss, prediction and margin."""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from wlab import frames
from wlab.engine.data.dataset import DataSource
from wlab.engine.data.sample_records import SampleResults
from wlab.engine.training import class_results, loss_modes
from wlab.engine.training.losses import (
    MANY_CLASSES,
    default_loss,
    is_only_losses,
    is_torchs,
    name_of,
    sample_losses_in,
    terms_of,
    threshold_of,
    total_of,
    unreduced,
)
from wlab.engine.training.step_calls import LossCalls, first_call
from wlab.errors import Refused
from wlab.surgery.isolation import preserve_state
from wlab.surgery.layers import Ints, unwrap
from wlab.surgery.tracing.tracer import tensors_in
from wlab.vision.images import TARGET_KEYS, are_aligned, images_in, maps_in, sparse_pixels, stack_lists
from wlab.vision.pixel_counter import PixelCounter, SeenPass


class Forward(NamedTuple):
    loss: Tensor  # exactly as the user gave it
    output: Any
    target: Any
    losses: Tensor | None  # one for each sample, if the user's code gave them
    sample_loss: Callable[[Tensor, Tensor], Tensor] | None = None  # gives `losses` later, for many steps at once
    terms: dict[str, Tensor] | None = None  # of a loss that was returned as a dict
    # The counts of a segmentation, as [passes, 1, 3, classes]. Micro-batches are joined along the first axis.
    pixels: Tensor | None = None


class Call(NamedTuple):
    """One forward pass of the model, or of a part of it that the loop calls by itself."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: torch.dtype | None

    @classmethod
    def now(cls, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> "Call":
        casting = torch.is_autocast_enabled(device.type)
        return cls(module, args, kwargs, torch.get_autocast_dtype(device.type) if casting else None)

    def copied(self) -> "Call":
        """With copies of the tensors, since a model or a script may write into them."""
        args, kwargs = tree_map_only(Tensor, lambda t: t.detach().clone(), (self.args, self.kwargs))
        return self._replace(args=args, kwargs=kwargs)

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    @property
    def size(self) -> int:
        return next((tensor.size(0) for tensor in self.tensors if tensor.ndim), 1)


def scores_of(output: Any) -> Tensor | None:
    """The main tensor of a model's output."""
    if output is None or type(output) is Tensor:
        return output
    if isinstance(output, Mapping):
        output = output.get("logits", output.get("out", next(iter(output.values()), None)))
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    output = getattr(output, "logits", output)
    return output if isinstance(output, Tensor) else None


def has_replicas(module: nn.Module) -> bool:
    return isinstance(module, nn.DataParallel) and len(module.device_ids) > 1


class Task:
    is_replicated = False  # a script calls the model through nn.DataParallel, on several devices
    repeatable = True  # whether `forward` gives the loss that the step had
    has_loss = True  # False if a script makes its gradients without `backward`
    loss_is_cross_entropy = True  # as far as is known, it has no other terms and is a mean
    observed = False  # a script runs the step, so wlab learns the task by watching and can run only the model
    loss_measures_progress = True  # False with several optimizers, as in a GAN, where the loss need not fall

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        loss: Callable[..., Tensor] | None = None,
        metrics: Mapping[str, Callable[..., Any]] | None = None,
        step: Callable[..., Any] | None = None,
    ) -> None:
        """`step(model, batch)` returns the loss, and takes the place of `loss(model(inputs), target)`."""
        self.model, self.device, self.loss = model, device, loss
        self.metrics = {f"user-{k}" if k in ("loss", "acc") else k: v for k, v in (metrics or {}).items()}
        self.flatten = False  # whether images are flattened for a model that takes vectors
        self.loss_name = "step()" if step else name_of(loss)
        self._is_torchs_loss = is_torchs(loss)
        self.has_sample_losses = False
        self.classes: int | None = None
        self.penalised: list[Any] = []  # modules whose regularization_loss() is added in training
        self.around: Callable[[], AbstractContextManager[None]] = nullcontext  # wraps each forward pass
        self.pixels = PixelCounter()
        self.box_format: str | None = None  # a model file's
        self.is_in_step = False
        self._loss_modes: loss_modes.Choice | None = None  # set if the step gives no loss in eval mode
        self._term_names: set[str] = set()  # of the loss in training
        self._step = step
        self._signature = _signature_of(unwrap(model, checked=not self.observed))
        self._unpack: bool | None = None
        self._threshold: float | None = None  # set for binary classification on one output
        self._sample_loss: Callable[..., Tensor] | None = None

    def split(self, data: Any) -> tuple[Any, Any]:
        """A batch's input and target. The target is None if the batch has no recognisable one."""
        if isinstance(data, tuple | list) and len(data) > 1:
            inputs = data[0] if len(data) == 2 else tuple(data[:-1])
            return inputs, data[-1]
        if isinstance(data, Mapping) and (key := next((k for k in TARGET_KEYS if k in data), None)):
            # What `forward` cannot take, such as a file's path, is left out.
            others = {k: v for k, v in data.items() if k != key}
            usable = {k: v for k, v in others.items() if isinstance(v, Tensor) or k in self._signature.parameters}
            inputs = usable or others
            if len(inputs) == 1:
                (inputs,) = inputs.values()
            return inputs, data[key]
        return data, None

    def known_labels(self, source: DataSource) -> NDArray[np.int32] | None:
        """Every sample's label, where that is certain without loading the samples."""
        return self.labels(source.known_targets())

    def check_relabel(self, label: int) -> None:
        """Refuse a label that `with_labels` could not write."""

    def with_labels(self, data: Any, labels: NDArray[np.int32]) -> Any:
        """A copy of a batch with these labels in its target, where they are not negative."""
        target = self.split(data)[1]
        self._require_all_rows(target, labels)
        new = torch.from_numpy(labels).to(target.device).view(target.shape)
        target = torch.where(new >= 0, new.to(target.dtype), target)
        if isinstance(data, Mapping):
            changed: Any = copy.copy(data)
            changed[next(key for key in TARGET_KEYS if key in data)] = target
            return changed
        return getattr(data, "_make", type(data))([*data[:-1], target])

    @staticmethod
    def _require_all_rows(target: Tensor, labels: NDArray[np.int32]) -> None:
        if target.numel() != len(labels):
            raise Refused(
                "A batch has a relabelled sample, but the collate_fn has dropped others, so its row is unknown.",
                code="samples_reordered",
            )

    def place(self, data: Any) -> Any:
        if self.device.type == "cpu":
            return data
        if hasattr(data, "to"):
            return data.to(self.device)
        return tree_map_only(Tensor, lambda t: t.to(self.device, non_blocking=self.device.type == "cuda"), data)

    def call(self, inputs: Any) -> Any:
        if isinstance(inputs, Tensor):
            return self.model(inputs.flatten(1) if self.flatten else inputs)
        args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})
        if self._unpack is None:
            self._unpack = isinstance(inputs, Mapping | tuple | list) and self._binds(args, kwargs)
        return self.model(*args, **kwargs) if self._unpack else self.model(inputs)

    def run(self, call: Call) -> Any:
        """Repeat a forward pass, on copies of its inputs."""
        call = call.copied()
        with self.around():
            return call.module(*call.args, **call.kwargs)

    def _binds(self, args: Any, kwargs: Any) -> bool:
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def example(self, data: Any) -> Any:
        """The forward pass that the tracer runs. It includes a custom loss, since that may read hidden neurons."""
        data = tree_map_only(Tensor, Tensor.clone, self.place(data))  # a model may write into its input
        if self._step:
            return self._run_step(data)
        inputs, target = self.split(data)
        output = self.call(inputs)
        if self.loss is not None and not is_torchs(self.loss) and self.model.training:
            with preserve_state(self.loss, self.device) if isinstance(self.loss, nn.Module) else nullcontext():
                self.loss(output, target)
        return output

    def _run_step(self, data: Any) -> Any:
        assert self._step
        if self._loss_modes is None or self.model.training:
            return self._step(self.model, data)
        with loss_modes.giving_losses(self.model, self._loss_modes):
            return self._step(self.model, data)

    def predict(self, data: Any, image: Tensor) -> Any:
        """The output for a batch of one `image`. The caller sets eval mode, and preserves the model's state."""
        data = tree_map_only(Tensor, Tensor.clone, self.place(data))
        with self.around():
            if not self._step:
                return self.call(self.split(data)[0])
            with first_call(self.model) as call:
                self._run_step(data)
            given = images_in((call.args, call.kwargs), stacked=False)
            if given is None or given.shape[-3:] != image.shape:
                raise Refused("wlab did not see step() give the model this image", code="unsupported_by_run")
            if not are_aligned(sparse_pixels(image), sparse_pixels(given).cpu()):
                raise Refused("step() changes the image before the model gets it", code="unsupported_by_run")
            if self._loss_modes or is_only_losses(call.output):
                args, kwargs = self.without_targets(call.args, call.kwargs)
                return self.model(*args, **kwargs)
            return call.output

    def without_targets(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments of the model's call that hold its images, or that it cannot do without."""
        images, parameters = images_in((args, kwargs), stacked=False), self._signature.parameters.values()
        needed = [p.name for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
        kept = {k: v for k, v in kwargs.items() if k in needed or images_in(v, stacked=False) is images}
        return args[: max(1, len(needed))], kept

    def forward(self, data: Any) -> Forward:
        with self.around():
            result = self._counted_forward(data) if self.pixels.is_due else self._forward(data)
        if self.penalised and self.model.training:
            return result._replace(loss=result.loss + sum(module.regularization_loss() for module in self.penalised))
        return result

    def _counted_forward(self, data: Any) -> Forward:
        result, seen = self._seen_forward(self.place(data))
        if self.pixels.is_looking and self.model.training:
            self.pixels.look(seen)
        counts = self.pixels.count(seen)
        return result if counts is None else result._replace(pixels=counts[None, None])

    def _seen_forward(self, data: Any) -> tuple[Forward, SeenPass]:
        if not self._step:
            result, inputs = self._forward(data), self.split(data)[0]
            return result, SeenPass((images_in(inputs), result.target), inputs, scores_of(result.output))
        if hasattr(self._step, "_torchdynamo_orig_callable"):  # a hook would become a part of the compiled step
            return self._forward(data), SeenPass(data, None, None)
        with first_call(self.model) as call:
            result = self._forward(data)
        return result, SeenPass(data, (call.args, call.kwargs), scores_of(call.output))

    def _forward(self, data: Any) -> Forward:
        data = self.place(data)
        inputs, target = self.split(data)
        if self._step:
            result = self._run_step(data)
            loss, output = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
        else:
            assert self.loss is not None
            output = self.call(inputs)
            loss = self.loss(scores_of(output) if self._is_torchs_loss else output, target)
        terms = None
        if type(loss) is not Tensor and isinstance(loss, Mapping):
            output = loss if output is None and "logits" in loss else output
            loss, terms = total_of(loss), terms_of(loss)
        if not isinstance(loss, Tensor):
            raise Refused(
                f"{self.loss_name} returned {type(loss).__name__}. It must return a tensor of losses, or a dict of "
                "them.",
                code="invalid_model_file",
            )
        if loss.ndim == 0:
            is_plain = self._sample_loss and (self.classes or 0) >= MANY_CLASSES and self._is_torchs_loss
            return Forward(loss, output, target, sample_losses_in(loss) if is_plain else None, None, terms)
        return Forward(loss.mean(), output, target, _per_sample(loss.detach()), None, terms)

    def adapt(self, data: Any, size: int) -> None:
        """Learn from one batch what kind of task this is. The caller must preserve the model's state."""
        if not self._step:
            inputs, target = self.split(self.place(data))
            if target is None:
                raise Refused(
                    f"A sample must be (input, target), or a dict with one of the keys {', '.join(TARGET_KEYS)}. "
                    "For anything else, define `step(model, batch)` in the model file.",
                    code="invalid_model_file",
                )
            if self.loss is None:
                self.loss, self.loss_name = default_loss(scores_of(self.call(inputs)), target)
                self._is_torchs_loss = True
        result = self.forward(data)
        if not result.loss.requires_grad:
            raise Refused(
                f"The result of {self.loss_name} has no gradient, so it cannot train the model.",
                code="invalid_model_file",
            )
        scores, target = scores_of(result.output), result.target
        if scores is not None and isinstance(target, Tensor) and target.numel() == size:
            if scores.numel() == size and (threshold := threshold_of(self.loss)) is not None:
                self.classes, self._threshold = 2, threshold
            elif scores.ndim == 2 and len(scores) == size and scores.shape[1] > 1 and not target.is_floating_point():
                self.classes = scores.shape[1]
        if result.losses is None and not self._step:
            self._sample_loss = unreduced(self.loss)
        self._term_names = set(result.terms or ())
        self.loss_is_cross_entropy = not any((result.terms, self.sums, getattr(self.loss, "label_smoothing", 0)))
        losses = self.sample_losses(result)
        self.has_sample_losses = losses is not None and len(losses) == size
        if not self.has_sample_losses:
            self._sample_loss = None

    def stateful_modules(self) -> nn.Module:
        return nn.ModuleList(module for module in (self.model, self.loss) if isinstance(module, nn.Module))

    def look_for_masks(self, data: Any) -> None:
        """Learn from one batch whether this is a segmentation. It leaves the model as it is."""
        images = images_in(batch := stack_lists(data))
        if self.classes is not None or images is None or not maps_in(batch, images):
            self.pixels.stop_looking()
            return
        with preserve_state(self.stateful_modules(), self.device):
            with LossCalls() as losses:
                _, seen = self._seen_forward(self.place(tree_map_only(Tensor, Tensor.clone, data)))
            self.pixels.look(seen._replace(losses=losses.seen))

    def find_loss_modes(self, data: Any) -> None:
        """Learn in which modes the step gives its loss for an evaluation. It leaves the model as it is."""
        if not self._step:
            return
        failures = []
        for self._loss_modes in (None, *loss_modes.CHOICES):
            try:
                with preserve_state(self.stateful_modules(), self.device):
                    self.model.eval()
                    terms = self._forward(tree_map_only(Tensor, Tensor.clone, data)).terms
            except Exception as error:  # the user's step
                failures.append(error)
                continue
            if not (terms and self._term_names) or terms.keys() & self._term_names:  # and so are not detections
                return
        reason = frames.describe(failures[0]) if failures else "It returns other terms than in training."
        raise Refused(
            f"step() gives no loss with the model in eval mode, which wlab needs to trace and evaluate it:\n{reason}",
            code="user_code_failed",
        )

    @property
    def sums(self) -> bool:
        """Whether the loss of a batch is the sum of its samples', and not their mean."""
        return "sum" in (getattr(self.loss, "reduction", None), getattr(self.loss, "keywords", {}).get("reduction"))

    @property
    def pure_sample_loss(self) -> bool:
        """Whether per-sample losses can be worked out later, for many batches at once, with no user code."""
        return self._sample_loss is None or self._is_torchs_loss

    @torch.no_grad()
    def sample_losses(self, result: Forward) -> Tensor | None:
        """Each sample's loss. With class weights, the batch's loss is not the mean of these."""
        if result.sample_loss:
            return result.sample_loss(result.output, result.target)
        if result.losses is not None or self._sample_loss is None or result.output is None:
            return result.losses
        losses = self._sample_loss(scores_of(result.output) if is_torchs(self.loss) else result.output, result.target)
        return _per_sample(losses) if isinstance(losses, Tensor) and losses.ndim else None

    def labels(self, target: Any) -> NDArray[np.int32] | None:
        if not isinstance(target, Tensor) or not target.ndim or target.numel() != len(target):
            return None
        if target.is_floating_point() and self._threshold is None:
            return None
        labels = (target > 0.5 if target.is_floating_point() else target).reshape(-1).to("cpu", torch.int32)
        return labels.clamp(min=-1).numpy()  # an ignore_index is no class

    @torch.no_grad()
    def judge(self, result: Forward, ids: Ints | None = None) -> SampleResults:
        """Each sample's label, prediction, loss and margin. Given `ids`, also the evidence about its label."""
        losses = self.sample_losses(result) if self.has_sample_losses else None
        results = SampleResults(self.labels(result.target), None, None if losses is None else _floats(losses), None)
        scores = scores_of(result.output)
        if self.classes is None or scores is None or results.labels is None:
            return results
        if self._threshold is not None:
            above = scores.reshape(-1, 1).float() - self._threshold
            scores = torch.cat([torch.zeros_like(above), above], 1)
        return class_results.with_scores(results, scores, ids)

    @torch.no_grad()
    def user_metrics(self, output: Any, target: Any) -> dict[str, float]:
        output = tree_map_only(Tensor, Tensor.detach, output)
        return {name: float(metric(output, target)) for name, metric in self.metrics.items()}


def _signature_of(model: nn.Module) -> inspect.Signature:
    """TorchScript has none."""
    return inspect.Signature() if isinstance(model, torch.jit.ScriptModule) else inspect.signature(model.forward)


def _floats(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.detach().to("cpu", torch.float32).numpy()


def _per_sample(losses: Tensor) -> Tensor:
    return losses.flatten(1).mean(1) if losses.ndim > 1 else losses
