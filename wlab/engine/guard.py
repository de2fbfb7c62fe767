"""Catches a non-finite loss or gradient before the update, and finds where it came from."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from wlab import frames
from wlab.engine.feed import Batch
from wlab.engine.source import LoadFailure
from wlab.engine.state import State
from wlab.errors import WlabError
from wlab.surgery.isolation import undisturbed
from wlab.surgery.trace import tensors_in
from wlab.text import ranges


class NonFinite(WlabError):
    """The loss or a gradient is NaN or infinite."""


@dataclass(frozen=True)
class Fault:
    step: int
    message: str
    module: str | None = None
    samples: list[int] = field(default_factory=list)
    frames: str = ""
    skippable: bool = True

    @property
    def in_full(self) -> str:
        return f"{self.message}\n{self.frames}".rstrip()

    @classmethod
    def of(cls, step: int, doing: str, error: BaseException) -> "Fault":
        if isinstance(error, LoadFailure):
            what = f"sample {ranges(error.samples)}" if error.samples else "a batch"
            return cls(step, f"{doing}: loading {what} raised {error.message}", None, error.samples, error.user_frames)
        text = str(error) if isinstance(error, WlabError) else frames.headline(error)
        return cls(step, f"{doing}: {text}", frames=frames.user_frames(error))


def checked_loss(loss: Tensor, parameters: Iterable[Tensor]) -> float:
    """The loss as a number, if it and every gradient are finite. One device sync for all of them."""
    gradients = [g._values() if g.is_sparse else g for p in parameters if (g := p.grad) is not None]
    if loss.is_cpu:  # nothing to wait for, and sums cost less than norms
        value, sizes = loss.item(), [abs(g.sum().item()) for g in gradients]
    else:
        value, *sizes = torch.stack([loss.detach(), *torch._foreach_norm(gradients or [loss.detach()])]).tolist()
    if not math.isfinite(value):
        raise NonFinite(f"the loss is {value}")
    # A sum of finite values can overflow, so it only raises the suspicion.
    if not math.isfinite(sum(sizes)) and not all(g.isfinite().all() for g in gradients):
        raise NonFinite("a gradient is not finite")
    return float(value)


def diagnose(state: State, batch: Batch, error: NonFinite) -> Fault:
    """Run the batch again, from the step's own random state, to name the first module and the samples at fault."""
    model = state.network.model
    names = {module: name for name, module in model.named_modules() if not module._modules}
    names |= {layer.module: str(layer) for layer in state.network.layers}
    forward: list[tuple[nn.Module, list[int]]] = []
    backward: list[tuple[nn.Module, list[int]]] = []

    def check(found: list[tuple[nn.Module, list[int]]], module: nn.Module, value: object) -> None:
        if not found and (rows := _bad_rows(value, batch.size)) is not None:
            found.append((module, rows))

    def after(module: nn.Module, args: object, output: object) -> None:
        check(forward, module, output)
        for tensor in tensors_in(output):
            if tensor.requires_grad:
                tensor.register_hook(partial(check, backward, module))

    rows = _bad_rows(batch.data, batch.size)
    in_data = rows is not None
    with ExitStack() as stack:
        for module in names:
            stack.enter_context(module.register_forward_hook(after))
        stack.enter_context(undisturbed(model, state.network.device))
        result = state.task.forward(batch.data)
        losses = state.task.sample_losses(result)
        if loss_is_finite := bool(result.loss.isfinite()):
            state.network.optimizer.zero_grad()
            result.loss.backward()

    culprit = next(iter(backward or forward if loss_is_finite else forward), None)
    if culprit is None and loss_is_finite:
        owners = [m for m in model.modules() if _bad_rows([p.grad for p in m.parameters(False)], 0) is not None]
        culprit = (owners[-1], []) if owners else None
    rows = rows or (culprit[1] if culprit else _bad_rows(losses, batch.size)) or []
    samples = [] if batch.ids is None or not state.train.in_order else sorted(set(batch.ids[rows].tolist()))

    message = f"Step {state.step + 1:,}: {error}."
    name = None
    if culprit:
        name = next(name for name, module in model.named_modules() if module is culprit[0])
        side = "gradient" if loss_is_finite and culprit not in forward else "output"
        message += f" The first non-finite value is in the {side} of {names.get(culprit[0]) or name or 'the model'}."
    elif not loss_is_finite:
        message += " The model's outputs are finite, so it arises in the loss function."
    if len(rows) == batch.size > 1 and not in_data:
        message, samples = f"{message} The whole batch is affected, so the weights may have diverged.", []
    elif samples:
        which = f"sample{'s' * (len(samples) > 1)} {ranges(samples)}"
        message += f" The data of {which} is itself not finite." if in_data else f" It comes from {which}."
    return Fault(state.step + 1, message, name, samples)


def _bad_rows(value: object, size: int) -> list[int] | None:
    """None if all is finite. Otherwise the rows that are not, of the tensors that have one for each sample."""
    rows: set[int] | None = None
    for tensor in tensors_in(value):
        if tensor.is_floating_point() and not tensor.is_sparse and (bad := ~tensor.detach().isfinite()).any():
            rows = rows or set()
            if tensor.shape[:1] == (size,):
                rows.update(bad.reshape(size, -1).any(dim=1).nonzero().flatten().tolist())
    return None if rows is None else sorted(rows)
