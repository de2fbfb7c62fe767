"""The task of a user's own loop, as far as wlab has seen it: how the model is called, and which loss follows."""

import copy
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from wlab import frames
from wlab.engine.api import Call, DataSource, Forward, Task, rows_of, scores_of
from wlab.errors import Refused
from wlab.integrations.data.class_scores import ClassScores
from wlab.integrations.data.fetched_batch import items_of
from wlab.integrations.data.label_column import LabelColumn
from wlab.integrations.loss_ops import Loss
from wlab.surgery.isolation import preserve_state
from wlab.surgery.rollback.transaction import Transaction
from wlab.surgery.tracing.tracer import tensors_in
from wlab.vision.image_scaling import ImageScaling
from wlab.vision.images import images_in

_EXAMPLE_SIZE = 3


def sum_of_losses(output: Any) -> Tensor | None:
    """None unless the output is a dict of numbers."""
    values = list(output.values()) if isinstance(output, dict) else []
    if not values or not all(isinstance(value, Tensor) and not value.ndim for value in values):
        return None
    return torch.stack([value.detach().float() for value in values]).sum()


class LoopTask(Task):
    """The data of a step is `(args, kwargs, target)`."""

    observed = True

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__(model, device)
        self.loss_name, self.repeatable = "your loop's", False
        self.examples: dict[nn.Module, Call] = {}
        self.example_size = 1
        # For each tensor of the latest example, where it first comes in that call. `model(x, labels=x)` has one twice.
        self.first_places: list[int] = []
        self.label_column = LabelColumn()
        self.class_scores = ClassScores(model)
        self.image_scaling = ImageScaling()
        self.sums_its_losses = False  # the model returns a dict of losses, and the loop trains on their plain sum
        self.why_no_relabel: str | None = None
        self.mixes = False  # the samples of a batch, at least on some steps
        self._moves_inputs = False  # nn.DataParallel takes inputs on any device, and the model inside it does not
        self._call: Call | None = None  # the latest
        self._loss: Loss | None = None

    def _autocast_of(self, call: Call) -> torch.autocast:
        return torch.autocast(self.device.type, call.autocast, enabled=call.autocast is not None)

    def learn(self, call: Call, size: int) -> None:
        """Keep a copy of the call for the tracer, cut down to a few samples if the model takes that."""
        places: dict[int, int] = {}
        first_places = [places.setdefault(id(tensor), place) for place, tensor in enumerate(call.tensors)]
        call = call.copied()
        whole = call.args, call.kwargs
        few = rows_of(whole, slice(_EXAMPLE_SIZE), size, lists=False)
        failures = []
        attempts = [(few, min(size, _EXAMPLE_SIZE)), (whole, size)]
        ways = [self._moves_inputs] if self.device.type == "cpu" else [self._moves_inputs, True]
        for moves, ((args, kwargs), samples) in product(ways, attempts):
            example, moved_before = call._replace(args=args, kwargs=kwargs), self._moves_inputs
            self._moves_inputs = moves
            try:
                with preserve_state(self.model, self.device), torch.no_grad():
                    self.run(example)
            except Exception as error:  # the user's model
                self._moves_inputs = moved_before
                failures.append(error)
            else:
                if call.module is self.model and self.model not in self.examples:  # what showed were its own calls
                    self.examples = {}
                self.examples[call.module], self.example_size = example, samples
                self.first_places = first_places
                return
        raise Refused(
            f"wlab ran the model once more on its first batch, and that failed:\n{frames.describe(failures[1])}",
            code="user_code_failed",
        )

    def run(self, call: Call) -> Any:
        _, args, kwargs, _ = call.copied()
        if self._moves_inputs:
            args, kwargs = self.place((args, kwargs))
        with self._autocast_of(call):
            return call.module(*args, **kwargs)

    def example(self, data: Any = None) -> Any:
        outputs = [self.run(call) for call in self.examples.values()]
        return outputs[0] if len(outputs) == 1 else outputs

    def predict(self, data: Any, image: Tensor) -> Any:
        """Gives the model the image in the form in which the loop gave it those of its first batch."""
        if (call := self.examples.get(self.model)) is None:
            raise Refused("the loop calls the model's parts one by one", code="unsupported_by_run")
        if not self.image_scaling.is_known:
            why = "no step has shown yet how" if self.image_scaling.is_looking else "wlab cannot repeat how"
            raise Refused(f"{why} the loop prepares its images for the model", code="unsupported_by_run")
        arguments = self.without_targets(call.args, call.kwargs)
        example = images_in(arguments, stacked=False)
        assert example is not None
        image = self.image_scaling.apply(image).to(self.device, example.dtype, copy=True)

        def replaced(value: Any) -> Any:
            if value is example:
                return image[None]
            if isinstance(value, list | tuple) and value and value[0] is example:
                return [image]
            if tensors_in(value):
                raise Refused("the model takes further inputs beside the image", code="unsupported_by_run")
            return value

        args, kwargs = [replaced(arg) for arg in arguments[0]], {k: replaced(v) for k, v in arguments[1].items()}
        with torch.autocast(self.device.type, call.autocast, enabled=call.autocast is not None, cache_enabled=False):
            return self.model(*args, **kwargs)

    def own_loss(self, output: Any) -> Tensor | None:
        """The loss that the model has returned, as a Transformers model does, or a detector in training mode."""
        if isinstance(own := getattr(output, "loss", None), Tensor):
            return own
        return sum_of_losses(output) if self.sums_its_losses else None

    def guess(self, data: Any) -> Call:
        """The usual call for a batch, where the real one is hidden in compiled code or is yet to come."""
        inputs = self.split(self.place(data))[0]
        if isinstance(inputs, dict):
            return Call(self.model, (), inputs, None)
        return Call(self.model, inputs if type(inputs) is tuple else (inputs,), {}, None)

    def saw(self, call: Call, loss: Loss | None, *, repeatable: bool = True) -> None:
        """`loss` is the torch loss of the call's own output, if there was one."""
        self._call, self._loss = call, loss and loss.settings()
        self.repeatable = repeatable and call.module in self.examples

    def saw_again(self, call: Call, loss: Loss) -> None:
        """Like `saw`, for a loss with the same settings as that of the pass before."""
        self._call, self._loss = call, self._loss or loss.settings()
        self.repeatable = call.module in self.examples

    def set_classes(self, scores: Tensor, threshold: float | None) -> None:
        """With a threshold, there is one score for two classes."""
        if threshold is not None:
            self.classes, self._threshold = 2, threshold
        elif scores.shape[1] > 1:
            self.classes = scores.shape[1]

    def state_dict(self) -> dict[str, Any]:
        """What the loop has shown of its labels. A resumed run needs it ahead of its first step."""
        task = {"classes": self.classes, "threshold": self._threshold, "mixes": self.mixes}
        return self.label_column.state_dict() | task

    def load_state_dict(self, saved: dict[str, Any] | None, tx: Transaction) -> None:
        if saved and self.classes is None and saved.get("classes"):
            tx.preserve_attributes(self)
            self.classes, self._threshold, self.mixes = saved["classes"], saved["threshold"], saved["mixes"]
        self.label_column.load_state_dict(saved, tx)

    def labels(self, target: Any) -> NDArray[np.int32] | None:
        """A dataset may keep its classes as floats."""
        has_classes = self.classes is not None and self._threshold is None and isinstance(target, Tensor)
        return super().labels(target.long() if has_classes else target)

    def fits(self, scores: Tensor) -> bool:
        """Whether these could be the task's class scores."""
        if self._threshold is not None:
            return bool(scores.ndim) and scores.numel() == len(scores)
        return scores.shape[1:] == (self.classes,)

    def split(self, data: Any) -> tuple[Any, Any]:
        """The target of a classification is in classes, whatever labels the dataset has for them."""
        column, items = self.label_column, dict(items_of(data))
        inputs, target = super().split(data)
        if column.key is None or not isinstance(labels := items.get(column.key), Tensor):
            if isinstance(target, Tensor) and target.ndim == 1 and not target.is_floating_point():
                return inputs, None  # it may be an index, or one of several labels
            return inputs, target
        if labels is not target and isinstance(column.key, int):
            has_inputs_first = any(tensor.ndim > 1 for tensor in tensors_in(data[: column.key]))
            others = data[: column.key] if has_inputs_first else [*data[: column.key], *data[column.key + 1 :]]
            inputs = others[0] if len(others) == 1 else tuple(others)
        return inputs, column.to_classes(labels)

    def known_labels(self, source: DataSource) -> NDArray[np.int32] | None:
        key = self.label_column.key
        targets = source.known_targets(key) if isinstance(key, int) else None
        return None if targets is None else self.labels(self.label_column.to_classes(targets))

    def check_relabel(self, label: int) -> None:
        if self.why_no_relabel or not self.label_column.confirmed:
            why = self.why_no_relabel or "wlab cannot tell where a batch keeps its labels"
            raise Refused(f"Samples cannot be relabelled: {why}.", code="no_class_labels")
        if self.label_column.to_label(label) is None:
            raise Refused(
                f"The loop maps the dataset's labels to classes, and wlab has not yet seen which label gives {label}.",
                code="not_enough_data",
            )

    def with_labels(self, data: Any, labels: NDArray[np.int32]) -> Any:
        key = self.label_column.key
        if key is None:  # a run of an earlier release has been resumed
            return super().with_labels(data, labels)
        self._require_all_rows(data[key], labels)
        target = data[key].clone(memory_format=torch.contiguous_format)
        for row in np.flatnonzero(labels >= 0):
            target.view(-1)[row] = self.label_column.to_label(int(labels[row]))
        if isinstance(key, str):
            changed = copy.copy(data)
            changed[key] = target
            return changed
        return getattr(data, "_make", type(data))([*data[:key], target, *data[key + 1 :]])

    def forward(self, data: Any) -> Forward:
        """Without the loop's loss, one that is finite if the outputs are."""
        assert self._call
        args, kwargs, target = data
        output = self.run(call := self._call._replace(args=args, kwargs=kwargs))
        scores, own = scores_of(output), getattr(output, "loss", None)
        if self._loss and scores is not None and target is not None and own is None:
            with self._autocast_of(call):
                loss = self._loss._replace(args=(scores, target, *self._loss.args[2:]))
                return Forward(loss.on(scores, target).mean(), output, target, loss.by_sample(len(scores)))
        parts = [own] if isinstance(own, Tensor) else [t for t in tensors_in(output) if t.requires_grad]
        total = sum((part.float().mean() for part in parts), torch.zeros((), requires_grad=True))
        return Forward(total, output, target, None)
