"""Finds where a non-finite value arose, and which samples caused it, by running the batch again."""

from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from wlab.engine.data.batch_slicing import rows_of
from wlab.engine.data.batches import Batch
from wlab.engine.inspection.module_graph import ROOT, Modules, parameters_of
from wlab.engine.training import micro_batches
from wlab.engine.training.nan_guard import Fault, NonFinite, checked_loss
from wlab.engine.training.state import State
from wlab.surgery.combined_optimizer import trained_by
from wlab.surgery.isolation import preserve_state
from wlab.surgery.tracing.tracer import tensors_in
from wlab.text import ranges

MOST_PASSES = 64  # in search of the samples
_UNTRACED = "It arises in code of your own loop, which wlab cannot run again."


def by_sample(tensor: Tensor, size: int) -> Tensor | None:
    """A row for each sample, if the tensor has an axis for the batch: its first, or a sequence's second."""
    if not tensor.numel() or not tensor.ndim:
        return None
    if len(tensor) != size and tensor.ndim > 2 and tensor.shape[1] == size:
        tensor = tensor.transpose(0, 1)
    return tensor.reshape(size, -1) if len(tensor) == size else None


def bad_rows(value: object, size: int) -> list[int] | None:
    """None if all is finite. Otherwise the rows that are not, of the tensors that have one for each sample."""
    rows: set[int] | None = None
    for tensor in tensors_in(value):
        if tensor.is_floating_point() and not tensor.is_nested:
            bad = ~(tensor._values() if tensor.is_sparse else tensor).detach().isfinite()
            if bad.any():
                rows, found = rows or set(), None if tensor.is_sparse else by_sample(bad, size)
                rows.update([] if found is None else found.any(dim=1).nonzero().flatten().tolist())
    return None if rows is None else sorted(rows)


def sample_ids(state: State, batch: Batch, rows: list[int]) -> list[int]:
    return [] if batch.ids is None or not state.train.in_order else sorted(set(batch.ids[rows].tolist()))


class _Origin(NamedTuple):
    module: nn.Module | None
    rows: list[int]
    words: str


class _Watcher:
    """Looks at each module's output, and at the result of each op of the backward pass."""

    def __init__(self, modules: Modules, size: int, data_is_bad: bool) -> None:
        self._modules, self._size, self._data_is_bad = modules, size, data_is_bad
        self._running: list[tuple[nn.Module, bool]] = []  # and whether its input was finite
        self._owners: dict[Any, nn.Module | None] = {}
        self.forward: _Origin | None = None
        self.backward: _Origin | None = None
        # Minus infinity may be there on purpose. It is not the origin if later outputs are finite again.
        self._maybe_a_mask = self._mask_is_gone = False

    @property
    def only_masks(self) -> bool:
        return self._maybe_a_mask

    def before(self, module: nn.Module, args: object) -> None:
        if module in self._modules.names:
            self.own(args, self._running[-1][0] if self._running else None)
            self._running.append((module, bad_rows(args, self._size) is None))

    def after(self, module: nn.Module, args: object, output: object) -> None:
        if module not in self._modules.names:
            return
        self.own(output, module)
        came_finite, self._data_is_bad = self._running.pop()[1] or self._data_is_bad, False
        rows = bad_rows(output, self._size) if self.forward is None or self._maybe_a_mask else None
        self._mask_is_gone |= self._maybe_a_mask and rows is None
        if rows is not None and (self.forward is None or self._mask_is_gone):
            worse = (t.isnan() | t.isposinf() for t in tensors_in(output) if t.is_floating_point() and not t.is_nested)
            self._maybe_a_mask, self._mask_is_gone = not any(mask.any() for mask in worse), False
            words = f"The first non-finite value is in the output of {self._modules.title(module)}."
            if not came_finite:
                outer = self._modules.title(self._running[-1][0]) if self._running else "the step"
                words += f" It is in its input already, and arises in the code of {outer}."
            elif bad_rows(list(module.parameters()), 0) is not None:
                words += " Its own weights are not finite."
            self.forward = _Origin(module, rows, words)

    def own(self, values: object, module: nn.Module | None) -> None:
        """The ops behind these tensors that have no owner yet are this module's, or with None the loss's."""
        waiting = [tensor.grad_fn for tensor in tensors_in(values)]
        while waiting:
            if (op := waiting.pop()) is not None and op not in self._owners and op.next_functions:
                self._owners[op] = module
                op.register_hook(partial(self._op_ran, op.name(), module))
                waiting += [earlier for earlier, _ in op.next_functions]

    def _op_ran(self, op: str, module: nn.Module | None, results: Any, given: Any) -> None:
        if self.backward is None and (rows := bad_rows(results, self._size)) is not None:
            where = "the loss function" if module is None else self._modules.title(module)
            self.backward = _Origin(module, rows, f"The first non-finite value is a gradient from {op}, in {where}.")
        # "The model" says little, so for an op in its own forward pass name the first node that is reached.
        in_root = self.backward and self.backward.module and self._modules.names[self.backward.module] == ROOT
        if self.backward and in_root and module in self._modules.nodes and bad_rows(given, self._size) is not None:
            assert module
            words = f"{self.backward.words} It first reaches the gradient of {self._modules.title(module)}."
            self.backward = _Origin(module, self.backward.rows, words)


def diagnose(state: State, batch: Batch, error: NonFinite) -> Fault:
    """Call with the buffers and random streams as at the step's start."""
    *earlier, guilty = micro_batches.of(state, batch)
    if state.task.observed and not (state.task.repeatable and any(_spoils(state, p.data) for p in (*earlier, guilty))):
        rows = [i for part in (*earlier, guilty) for i in sample_ids(state, part, bad_rows(part.data, part.size) or [])]
        cause = f"The data of sample{'s' * (len(rows) > 1)} {ranges(rows)} is itself not finite." if rows else _UNTRACED
        return Fault(state.step + 1, f"Step {state.step + 1:,}: {error}. {cause}", None, rows, non_finite=True)
    with preserve_state(state.stateful_modules(), state.device) if earlier else nullcontext():
        for part in earlier:
            if _spoils(state, part.data):
                guilty = part
                break
            state.task.forward(part.data)  # so that the next one finds buffers and random streams as it did
        return _diagnose(state, Modules(state.network), guilty, error)


def _spoils(state: State, data: Any) -> bool:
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
    in_data = bad_rows(batch.data, batch.size)
    watcher = _Watcher(modules, batch.size, in_data is not None)
    with ExitStack() as stack:
        stack.enter_context(preserve_state(state.stateful_modules(), state.device))
        with register_module_forward_pre_hook(watcher.before), register_module_forward_hook(watcher.after):
            result = state.task.forward(batch.data)
        watcher.own(result.loss, None)
        losses, finite = state.task.sample_losses(result), bool(result.loss.isfinite())
        state.network.optimizer.zero_grad()
        result.loss.backward()
    gradients = [(p, p.grad) for group in state.network.optimizer.param_groups for p in group["params"]]

    origin = (watcher.backward or watcher.forward) if finite else watcher.forward or watcher.backward
    if watcher.forward and in_data and set(in_data) & set(watcher.forward.rows):
        origin = watcher.forward
    elif not finite and (watcher.forward is None or (watcher.only_masks and bad_rows(result.output, 0) is None)):
        words = "The model's outputs are finite, so it arises in the loss function."
        origin = _Origin(None, bad_rows(losses, batch.size) or [], words)
    elif origin is None:  # no op made it, so a hook did
        name = next((n for n, p in parameters_of(state.network).items() if bad_rows(p.grad, 0) is not None), None)
        origin = _Origin(modules.owner(name), [], f"It is the gradient of {name}.") if name else None
    rows = origin.rows if origin else []
    if len(rows) in (0, batch.size) and batch.size > 1:
        rows = _search(state, batch) or in_data or []
    # Data may have harmless NaNs, as for targets that are missing.
    own_fault = bool(rows) and set(rows) <= set(in_data or ())
    for parameter, gradient in gradients:  # the whole batch's, for `wlab tensor`
        parameter.grad = gradient

    message, samples = f"Step {state.step + 1:,}: {error}. {origin.words if origin else ''}".strip(), []
    if not rows:
        message += " The whole batch is affected, so the weights may have diverged."
    elif samples := sample_ids(state, batch, rows):
        which = f"sample{'s' * (len(samples) > 1)} {ranges(samples)}"
        message += f" The data of {which} is itself not finite." if own_fault else f" It comes from {which}."
    return Fault(
        state.step + 1,
        message,
        modules.names[origin.module] if origin and origin.module else None,
        samples,
        non_finite=True,
    )


def _search(state: State, batch: Batch) -> list[int]:
    """The rows that spoil the step among harmless ones, as where a BatchNorm has spread the damage. Or none."""
    size = batch.size
    passes: Iterator[int] = iter(range(MOST_PASSES))

    def spoiled(kept: range, filler: int) -> bool:
        """The other rows are copies of the filler, so that shapes and random draws stay the same."""
        index = [row if row in kept else filler for row in range(size)]
        return _spoils(state, rows_of(batch.data, index, size, lists=state.train.source.has_lists))

    tables = [by_sample(tensor, size) for tensor in tensors_in(batch.data) if tensor.is_floating_point()]
    order = sum((t.abs().amax(1).cpu().double() for t in tables if t is not None), torch.zeros(size)).argsort().tolist()
    filler = next((row for row in (order[size // 2], order[size // 4], order[0]) if not spoiled(range(0), row)), None)
    guilty, waiting = list[int](), [range(size)]
    while waiting and filler is not None:
        if next(passes, None) is None:
            return []
        if len(rows := waiting.pop()) == size or spoiled(rows, filler):
            guilty += [*rows] * (len(rows) == 1)
            waiting += [rows[len(rows) // 2 :], rows[: len(rows) // 2]] * (len(rows) > 1)
    return guilty if len(guilty) <= size // 2 else []
