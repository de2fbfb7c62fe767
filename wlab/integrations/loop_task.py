"""The task of a user's own loop, as far as wlab has seen it: how the model is called, and which loss follows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from wlab import frames
from wlab.engine.api import Forward, Task, rows_of, scores_of
from wlab.errors import Refused
from wlab.integrations.loss_ops import THRESHOLDS, Loss
from wlab.surgery.isolation import preserve_state
from wlab.surgery.tracing.tracer import tensors_in

_EXAMPLE_SIZE = 3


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

    @property
    def size(self) -> int:
        return next((len(t) for t in tensors_in((self.args, self.kwargs)) if t.ndim), 1)


class LoopTask(Task):
    """The data of a step is `(args, kwargs, target)`."""

    observed = True

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__(model, device)
        self.loss_name, self.repeatable = "your loop's", False
        self.examples: dict[nn.Module, Call] = {}
        self.example_size = 1
        self._call: Call | None = None  # the latest
        self._loss: Loss | None = None

    @contextmanager
    def _as_then(self, call: Call) -> Iterator[None]:
        with torch.autocast(self.device.type, call.autocast, enabled=call.autocast is not None):
            yield

    def learn(self, call: Call, size: int) -> None:
        """Keep a copy of the call for the tracer, cut down to a few samples if the model takes that."""
        args, kwargs = tree_map_only(Tensor, lambda t: t.detach().clone(), (call.args, call.kwargs))
        few = rows_of((args, kwargs), slice(_EXAMPLE_SIZE), size, lists=False)
        for (args, kwargs), samples in ((few, min(size, _EXAMPLE_SIZE)), ((args, kwargs), size)):  # noqa: B020
            example = call._replace(args=args, kwargs=kwargs)
            try:
                with preserve_state(self.model, self.device), torch.no_grad():
                    self._run(example)
            except Exception as error:  # the user's model
                failure = error
            else:
                if call.module is self.model and self.model not in self.examples:  # what showed were its own calls
                    self.examples = {}
                self.examples[call.module], self.example_size = example, samples
                return
        raise Refused(
            f"wlab ran the model once more on its first batch, and that failed:\n{frames.describe(failure)}",
            code="user_code_failed",
        )

    def _run(self, call: Call) -> Any:
        args, kwargs = tree_map_only(Tensor, lambda t: t.detach().clone(), (call.args, call.kwargs))
        with self._as_then(call):
            return call.module(*args, **kwargs)

    def example(self, data: Any = None) -> Any:
        outputs = [self._run(call) for call in self.examples.values()]
        return outputs[0] if len(outputs) == 1 else outputs

    def guess(self, data: Any) -> Call:
        """The usual call for a batch, where the real one is hidden in compiled code."""
        inputs = self.split(self.place(data))[0]
        args, kwargs = (
            ((), inputs) if isinstance(inputs, dict) else (inputs if type(inputs) is tuple else (inputs,), {})
        )
        return Call(self.model, args, kwargs, None)

    def saw(self, call: Call, loss: Loss | None, *, direct: bool) -> None:
        """`direct`: the loss was of the call's own output, or came with it."""
        self._call, self._loss, self.repeatable = call, loss if direct else None, call.module in self.examples

    def classify(self, scores: Tensor, target: Tensor, loss: Loss | None) -> None:
        if target.ndim and target.numel() == len(target):
            if loss and loss.op.__name__ in THRESHOLDS and scores.numel() == len(target):
                self.classes, self._threshold = 2, THRESHOLDS[loss.op.__name__]
            elif scores.ndim == 2 and len(scores) == len(target) and not target.is_floating_point():
                self.classes = scores.shape[1] if scores.shape[1] > 1 else None

    def forward(self, data: Any) -> Forward:
        """Without the loop's loss, one that is finite if the outputs are."""
        assert self._call
        args, kwargs, target = data
        output = self._run(call := self._call._replace(args=args, kwargs=kwargs))
        scores, own = scores_of(output), getattr(output, "loss", None)
        if self._loss and scores is not None and target is not None and own is None:
            with self._as_then(call):
                loss = self._loss._replace(args=(scores, target, *self._loss.args[2:]))
                return Forward(loss.on(scores, target).mean(), output, target, loss.by_sample(len(scores)))
        parts = [own] if isinstance(own, Tensor) else [t for t in tensors_in(output) if t.requires_grad]
        return Forward(
            sum((t.float().mean() for t in parts), torch.zeros((), requires_grad=True)), output, target, None
        )
