"""Finds where a non-finite value arose, and which samples caused it, by running the batch again."""

from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from wlab.engine.data.batch_slicing import rows_of
from wlab.engine.data.batches import Batch
from wlab.engine.inspection.module_graph import ROOT, Modules, parameters_of
from wlab.engine.training import micro_batches
from wlab.engine.training.nan_guard import Fault, NonFinite, checked_loss
from wlab.engine.training.state import State
from wlab.surgery.isolation import preserve_state
from wlab.surgery.optimizers.combined import trained_by
from wlab.surgery.tracing.tracer import tensors_in
from wlab.text import plural, ranges

MAX_SEARCH_STEPS = 64  # of the bisection that looks for the samples
_UNTRACED = "It arises in code of your own loop, which wlab cannot run again."
_SHARDED = "Under FSDP, wlab cannot run the batch again to find the cause."


def by_sample(tensor: Tensor, size: int) -> Tensor | None:
    """Reshape to [size, -1], a row per sample. None if neither the first axis nor a sequence's second is the batch."""
    if not tensor.numel() or not tensor.ndim:
        return None
    if len(tensor) != size and tensor.ndim > 2 and tensor.shape[1] == size:
        tensor = tensor.transpose(0, 1)
    return tensor.reshape(size, -1) if len(tensor) == size else None


def non_finite_rows(value: object, size: int) -> list[int] | None:
    """The batch rows that hold a non-finite value. None if all is finite, and empty if the rows cannot be told."""
    rows: set[int] | None = None
    for tensor in tensors_in(value):
        if tensor.is_floating_point() and not tensor.is_nested:
            bad = ~(tensor._values() if tensor.is_sparse else tensor).detach().isfinite()
            if bad.any():
                rows = rows or set()
                table = None if tensor.is_sparse else by_sample(bad, size)
                if table is not None:
                    rows.update(table.any(dim=1).nonzero().flatten().tolist())
    return None if rows is None else sorted(rows)


def sample_ids(state: State, batch: Batch, rows: list[int]) -> list[int]:
    return [] if batch.ids is None or not state.train.in_order else sorted(set(batch.ids[rows].tolist()) - {-1})


class _Origin(NamedTuple):
    module: nn.Module | None
    rows: list[int]
    explanation: str


class _OriginFinder:
    """Finds the first non-finite module output of a forward pass, and the first such gradient of a backward pass."""

    def __init__(self, modules: Modules, size: int, data_is_non_finite: bool) -> None:
        self._modules = modules
        self._size = size
        self._data_is_non_finite = data_is_non_finite  # cleared after the first module, which is the one that reads it
        self._running: list[tuple[nn.Module, bool]] = []  # the call stack, and whether each input was finite
        self._owners: dict[Any, nn.Module | None] = {}
        self.forward: _Origin | None = None
        self.backward: _Origin | None = None
        # Minus infinity may be a deliberate mask. It is not the origin if later outputs are finite again.
        self.may_be_a_mask = self._mask_is_gone = False

    def before(self, module: nn.Module, args: object) -> None:
        if module in self._modules.names:
            self.claim_ops(args, self._running[-1][0] if self._running else None)
            self._running.append((module, non_finite_rows(args, self._size) is None))

    def after(self, module: nn.Module, args: object, output: object) -> None:
        if module not in self._modules.names:
            return
        self.claim_ops(output, module)
        _, input_was_finite = self._running.pop()
        reads_bad_data, self._data_is_non_finite = self._data_is_non_finite, False
        rows = non_finite_rows(output, self._size) if self.forward is None or self.may_be_a_mask else None
        if self.may_be_a_mask and rows is None:
            self._mask_is_gone = True
        if rows is None or (self.forward is not None and not self._mask_is_gone):
            return
        floats = (t for t in tensors_in(output) if t.is_floating_point() and not t.is_nested)
        self.may_be_a_mask = not any((t.isnan() | t.isposinf()).any() for t in floats)
        self._mask_is_gone = False
        title = self._modules.title(module)
        if input_was_finite or reads_bad_data:
            explanation = f"The first non-finite value is in the output of {title}."
            if non_finite_rows(list(module.parameters()), 0) is not None:
                explanation += " Its own weights are not finite."
        else:
            caller = f"forward() of {self._modules.title(self._running[-1][0])}" if self._running else "training step"
            explanation = (
                f"The input of {title} is already non-finite, so look at the code before that call, in the {caller}."
            )
        self.forward = _Origin(module, rows, explanation)

    def claim_ops(self, values: object, module: nn.Module | None) -> None:
        """Attribute the unclaimed autograd ops behind these tensors to a module, or with None to the loss function."""
        waiting = [tensor.grad_fn for tensor in tensors_in(values)]
        while waiting:
            if (op := waiting.pop()) is not None and op not in self._owners and op.next_functions:
                self._owners[op] = module
                op.register_hook(partial(self._op_ran, op.name(), module))
                waiting += [earlier for earlier, _ in op.next_functions]

    def _op_ran(self, op: str, module: nn.Module | None, results: Any, given: Any) -> None:
        if self.backward is None and (rows := non_finite_rows(results, self._size)) is not None:
            where = "the loss function" if module is None else self._modules.title(module)
            self.backward = _Origin(module, rows, f"The first non-finite value is a gradient from {op}, in {where}.")
        # "The model" is too vague, so for an op in the root module also name the first node that the gradient reaches.
        in_root = self.backward and self.backward.module and self._modules.names[self.backward.module] == ROOT
        if (
            self.backward
            and in_root
            and module in self._modules.nodes
            and non_finite_rows(given, self._size) is not None
        ):
            assert module
            explanation = f"{self.backward.explanation} It first reaches the gradient of {self._modules.title(module)}."
            self.backward = _Origin(module, self.backward.rows, explanation)


def diagnose(state: State, batch: Batch, error: NonFinite) -> Fault:
    """Trace a non-finite step to its module and samples. The buffers and RNG state must be as at the step's start."""
    parts = micro_batches.of(state, batch)
    task = state.task
    repeatable = task.repeatable and not state.sharded
    if task.observed and not (repeatable and any(_is_non_finite_on(state, part.data) for part in parts)):
        ids = [i for part in parts for i in sample_ids(state, part, non_finite_rows(part.data, part.size) or [])]
        untraced = _SHARDED if state.sharded else _UNTRACED
        cause = f"The data of {_name_samples(ids)} is itself not finite." if ids else untraced
        return Fault(state.step + 1, f"Step {state.step + 1:,}: {error}. {cause}", None, ids, non_finite=True)
    *earlier, failing = parts
    with preserve_state(state.stateful_modules(), state.device) if earlier else nullcontext():
        for part in earlier:
            if _is_non_finite_on(state, part.data):
                failing = part
                break
            task.forward(part.data)  # so that the next micro-batch has the buffers and RNG state that it had
        return _diagnose(state, Modules(state.network), failing, error)


def _name_samples(ids: list[int]) -> str:
    return f"{plural(len(ids), 'sample')} {ranges(ids)}"


def _is_non_finite_on(state: State, data: Any) -> bool:
    """Whether a forward and a backward pass over this data give a non-finite loss or gradient."""
    state.network.optimizer.zero_grad()
    with preserve_state(state.stateful_modules(), state.device):
        loss = state.task.forward(data).loss
        loss.backward()
    try:
        checked_loss(loss, trained_by(state.network.optimizer))
    except NonFinite:
        return True
    return False


def _diagnose(state: State, modules: Modules, batch: Batch, error: NonFinite) -> Fault:
    in_data = non_finite_rows(batch.data, batch.size)
    finder = _OriginFinder(modules, batch.size, in_data is not None)
    with preserve_state(state.stateful_modules(), state.device):
        with register_module_forward_pre_hook(finder.before), register_module_forward_hook(finder.after):
            result = state.task.forward(batch.data)
        finder.claim_ops(result.loss, None)
        losses = state.task.sample_losses(result)
        finite = bool(result.loss.isfinite())
        state.network.optimizer.zero_grad()
        result.loss.backward()
    gradients = [(p, p.grad) for p in trained_by(state.network.optimizer)]

    origin = (finder.backward or finder.forward) if finite else finder.forward or finder.backward
    if finder.forward and in_data and set(in_data) & set(finder.forward.rows):
        origin = finder.forward
    elif not finite and (not finder.forward or (finder.may_be_a_mask and non_finite_rows(result.output, 0) is None)):
        explanation = "The model's outputs are finite, so it arises in the loss function."
        origin = _Origin(None, non_finite_rows(losses, batch.size) or [], explanation)
    elif origin is None:  # no op made it, so a hook did
        name = next(
            (n for n, p in parameters_of(state.network).items() if non_finite_rows(p.grad, 0) is not None), None
        )
        origin = _Origin(modules.owner(name), [], f"It is the gradient of {name}.") if name else None
    rows = origin.rows if origin else []
    if len(rows) in (0, batch.size) and batch.size > 1:
        rows = _bisect_rows(state, batch) or in_data or []
    # Data may have harmless NaNs, as for targets that are missing.
    data_is_the_cause = bool(rows) and set(rows) <= set(in_data or ())
    for parameter, gradient in gradients:  # the whole batch's, for `wlab tensor`
        parameter.grad = gradient

    message = f"Step {state.step + 1:,}: {error}."
    if origin:
        message += f" {origin.explanation}"
    samples = []
    if not rows:
        affected = (
            "All of this rank's samples are" if dist.is_available() and dist.is_initialized() else "The whole batch is"
        )
        message += f" {affected} affected, so the weights may have diverged."
    elif samples := sample_ids(state, batch, rows):
        which = _name_samples(samples)
        message += f" The data of {which} is itself not finite." if data_is_the_cause else f" It comes from {which}."
    return Fault(
        state.step + 1,
        message,
        modules.names[origin.module] if origin and origin.module else None,
        samples,
        non_finite=True,
    )


def _bisect_rows(state: State, batch: Batch) -> list[int]:
    """Bisect for the rows that make the step non-finite, for when a BatchNorm has spread the value to every row.

    The result is empty if the search fails, or finds more than half of the batch.
    """
    size = batch.size

    def fails_with(kept: range, filler: int) -> bool:
        """The rows that are not kept become copies of the filler, so that shapes and random draws stay the same."""
        index = [row if row in kept else filler for row in range(size)]
        return _is_non_finite_on(state, rows_of(batch.data, index, size, lists=state.train.source.has_lists))

    # A row of ordinary magnitude is the likeliest to be harmless.
    tables = [by_sample(tensor, size) for tensor in tensors_in(batch.data) if tensor.is_floating_point()]
    magnitudes = sum((t.abs().amax(1).cpu().double() for t in tables if t is not None), torch.zeros(size))
    order = magnitudes.argsort().tolist()
    candidates = order[size // 2], order[size // 4], order[0]
    filler = next((row for row in candidates if not fails_with(range(0), row)), None)
    if filler is None:
        return []

    found: list[int] = []
    pending = [range(size)]
    for _ in range(MAX_SEARCH_STEPS):
        rows = pending.pop()
        if len(rows) == size or fails_with(rows, filler):
            if len(rows) == 1:
                found.append(rows[0])
            else:
                middle = len(rows) // 2
                pending += [rows[middle:], rows[:middle]]
        if not pending:
            return found if len(found) <= size // 2 else []
    return []
