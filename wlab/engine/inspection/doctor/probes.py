"""Runs the model once more on a batch that it has trained on, and leaves the run as it was."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from wlab import frames
from wlab.engine.data.batch_slicing import rows_of
from wlab.engine.training.state import State
from wlab.engine.training.task import Call, scores_of
from wlab.surgery.isolation import preserve_state
from wlab.surgery.layers import unwrap

OnOp = Callable[[str, tuple[Any, ...], dict[str, Any], Any], object]  # gets an op's name, arguments and result
_FEW = 5  # samples


class ProbeFailed(Exception):
    """The user's model has raised, or needs the other ranks."""


class SeenPass(NamedTuple):
    """One backward pass of the training, with copies of what went into it."""

    data: Any  # as `Task.forward` takes it
    size: int | None  # the number of samples, where a DataLoader has told it
    calls: list[Call]  # empty under `wlab serve`, where `Task.forward` makes them
    targets: list[Tensor]  # of its torch losses
    loss_place: frames.Place | None


def copied(value: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), value)


class _Ops(TorchFunctionMode):
    def __init__(self, on_op: OnOp) -> None:
        super().__init__()
        self._on_op = on_op

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        self._on_op(getattr(func.__self__, "__name__", "") if name == "__get__" else name, args, kwargs or {}, result)
        return result


class _NoCollectives(TorchDispatchMode):
    """Only rank 0 probes, so a collective would wait for ever."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in getattr(func, "namespace", ""):
            raise RuntimeError("the forward pass needs the other ranks")
        return func(*args, **(kwargs or {}))


class Prober:
    def __init__(self, state: State) -> None:
        self._task, self._device = state.task, state.device
        self.model: nn.Module = state.task.model

    @contextmanager
    def isolated(self, *, gradients: bool, on_op: OnOp = lambda *op: None) -> Iterator[None]:
        """Every pass gets the same RNG state. `on_op` is always set, since it also turns off fused paths."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(preserve_state(self._task.stateful_modules(), self._device))
            # The script may be inside an autocast region, whose cache must not get weights without gradients.
            stack.enter_context(torch.autocast(self._device.type, enabled=False, cache_enabled=False))
            stack.enter_context(torch.set_grad_enabled(gradients))
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                stack.enter_context(_NoCollectives())  # type: ignore[no-untyped-call]
            try:
                with _Ops(on_op):
                    yield
            except Exception as error:  # the user's model
                raise ProbeFailed(frames.headline(error).splitlines()[0][:200]) from error

    def evaluate(self, call: Call, on_op: OnOp = lambda *op: None) -> Any:
        """A forward pass in eval mode."""
        with self.isolated(gradients=False, on_op=on_op):
            self.model.eval()
            return self._task.run(call)

    def train(self, seen: SeenPass, on_op: OnOp = lambda *op: None, first: Callable[[], object] = list) -> list[Tensor]:
        """The forward passes with gradients. Returns what the loss is made from. `first` may write to the weights."""
        with self.isolated(gradients=True, on_op=on_op):
            first()
            if not seen.calls:
                return [self._task.forward(copied(seen.data)).loss]
            outputs = [self._task.run(call) for call in seen.calls]
            found = (part for output in outputs for part in (scores_of(output), getattr(output, "loss", None)))
            return [part for part in found if isinstance(part, Tensor)]

    def loss(self, seen: SeenPass) -> Tensor:
        """With its graph, which compiled code hides from the training pass."""
        with self.isolated(gradients=True):
            return self._task.forward(copied(seen.data)).loss

    def calls_of(self, seen: SeenPass) -> list[Call]:
        if seen.calls:
            return seen.calls
        calls: list[Call] = []

        def note(module: nn.Module, args: Any, kwargs: Any) -> None:
            calls.append(Call(module, args, kwargs, None).copied())

        hook = unwrap(self.model, checked=False).register_forward_pre_hook(note, with_kwargs=True)
        with hook, self.isolated(gradients=False):
            self._task.forward(copied(seen.data))
        return calls[:1]

    def smaller(self, seen: SeenPass, size: int) -> SeenPass:
        """With only a few samples, if the model takes that, so that a pass with gradients needs little memory."""
        if size <= _FEW:
            return seen

        def cut(value: Any) -> Any:
            return rows_of(value, slice(_FEW), size, lists=False)

        calls = [call._replace(args=cut(call.args), kwargs=cut(call.kwargs)) for call in seen.calls]
        few = seen._replace(data=cut(seen.data), size=seen.size and _FEW, calls=calls, targets=[])
        try:
            self.train(few)
        except ProbeFailed:
            return seen
        return few
