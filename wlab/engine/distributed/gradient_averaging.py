"""Averages the gradients of `wlab serve` over the ranks, during the backward pass where it can.

As in DistributedDataParallel, large gradients travel in buckets, and autograd hooks start each bucket's `all_reduce`
once it is full. Unlike there, a rank whose step has raised still sends its remaining buckets, so that no rank is left
waiting, and the gradients are replaced only after all ranks have agreed on the update.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from wlab.engine.training.state import State
from wlab.surgery.optimizers.combined import trained_by

BUCKET_BYTES = 25 * 2**20  # DistributedDataParallel's default
_NONE, _DENSE, _SPARSE = range(3)  # the kinds of gradient that a parameter can have


def gradient_kinds(state: State) -> bytes:
    kinds = bytearray()
    for parameter in trained_by(state.optimizer):
        if (gradient := parameter.grad) is None:
            kinds.append(_NONE)
        else:
            kinds.append(_SPARSE if gradient.is_sparse else _DENSE)
    return bytes(kinds)


class _Bucket:
    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        sizes = [parameter.numel() for parameter in parameters]
        self.flat = torch.zeros(sum(sizes), dtype=parameters[0].dtype, device=parameters[0].device)
        self.views = [piece.view(p.shape) for piece, p in zip(self.flat.split(sizes), parameters)]
        self.work: Any = None
        self._sent: list[tuple[Tensor | None, int]] = []  # each gradient, with its `_version`

    @property
    def is_current(self) -> bool:
        """Whether the gradients are still those that were sent."""
        pairs = zip(self.parameters, self._sent)
        return all(p.grad is sent and (sent is None or sent._version == version) for p, (sent, version) in pairs)

    def send(self, weight: float | None) -> None:
        """With no weight, this rank has no gradients to give, and only takes part."""
        with torch.no_grad():
            for parameter, view in zip(self.parameters, self.views):
                if weight is None or parameter.grad is None or parameter.grad.is_sparse:
                    view.zero_()
                else:
                    torch.mul(parameter.grad, weight, out=view)
        self._sent = [(p.grad, 0 if p.grad is None else p.grad._version) for p in self.parameters]
        self.work = dist.all_reduce(self.flat, async_op=True)

    def wait(self) -> None:
        work, self.work, self._sent = self.work, None, []
        if work is not None:
            work.wait()


class GradientAverager:
    """Every rank makes the same calls, so all have the same buckets. They follow from the last step's gradients."""

    def __init__(self, state: State, rank: int) -> None:
        self._state, self._rank = state, rank
        self.bucket_bytes: int | None = None  # with None, all gradients of one type go together, after the pass
        self._kinds = b""
        self._buckets: list[_Bucket] = []
        self._sent = 0  # how many buckets this step has sent
        self._may_overlap = True
        self._size = 0
        self._failure: RuntimeError | None = None

    def forget(self) -> None:
        """The parameters may have changed."""
        self._discard()
        self._kinds, self._buckets, self._may_overlap = b"", [], True

    def _discard(self) -> None:
        for bucket in self._buckets:
            with suppress(RuntimeError):  # a lost rank shows in the control group too
                bucket.wait()
        self._sent, self._failure = 0, None

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        """Wraps a step from loading its batch to the end of its backward pass. Call `expect` once it has the batch."""
        self._discard()
        self._size = 0
        if not self._buckets or not self._may_overlap or self._state.recipe.micro_batches > 1:
            yield
            return
        ready: set[int] = set()

        def send_full_buckets(parameter: Tensor) -> None:
            ready.add(id(parameter))
            while self._sent < len(self._buckets) and all(id(p) in ready for p in self._buckets[self._sent].parameters):
                self._send_next(self._weight(self._size))

        weight = None
        try:
            with ExitStack() as hooks:
                for parameter in (p for bucket in self._buckets for p in bucket.parameters if p.requires_grad):
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(send_full_buckets))
                yield
            weight = self._weight(self._size)
        finally:
            while self._sent < len(self._buckets):
                self._send_next(weight)

    def expect(self, size: int) -> None:
        """This rank has that many samples in the step."""
        self._size = size

    def _send_next(self, weight: float | None) -> None:
        self._sent += 1
        try:
            self._buckets[self._sent - 1].send(weight)
        except RuntimeError as error:  # the backend's, which `average` raises once the ranks have agreed
            self._failure = self._failure or error

    def _weight(self, size: int) -> float:
        """The size of the whole batch is not known yet, so the batch size setting stands in for it."""
        return 1.0 if self._state.task.sums else size / self._state.settings.batch_size

    @property
    def is_outdated(self) -> bool:
        """Whether a gradient has changed since it was sent, as under reentrant activation checkpointing."""
        return not all(bucket.is_current for bucket in self._buckets[: self._sent])

    def average(self, total: int, kinds: bytes, *, outdated: bool) -> None:
        """Replace the gradients by their average over `total` samples, and the buffers by those of rank 0.

        `kinds` has the kind of each gradient on any rank, and `outdated` says whether `is_outdated` on any rank.
        """
        if self._failure:
            raise self._failure
        parameters = trained_by(self._state.network.optimizer)
        if kinds != self._kinds:
            self._discard()
            self._buckets = []  # which frees their memory first
            self._kinds, self._buckets = kinds, [_Bucket(group) for group in self._full_groups(parameters, kinds)]
        elif outdated:
            self._discard()
            self._may_overlap = False
        for parameter, kind in zip(parameters, kinds):
            if kind and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        for bucket in self._buckets[self._sent :]:
            bucket.send(self._weight(self._size))
        bucketed = {id(parameter) for bucket in self._buckets for parameter in bucket.parameters}
        with torch.no_grad():
            self._average_the_rest([(p, kind) for p, kind in zip(parameters, kinds) if id(p) not in bucketed], total)
            for bucket in self._buckets:
                bucket.wait()
                if (weight := self._weight(total)) != 1:
                    bucket.flat.div_(weight)
                torch._foreach_copy_([p.grad for p in bucket.parameters], bucket.views)  # type: ignore[misc]

    def _full_groups(self, parameters: list[Tensor], kinds: bytes) -> Iterator[list[Tensor]]:
        """The last parameters come first, as their gradients do. What fills no bucket is left over."""
        if self.bucket_bytes is None:
            return
        groups: dict[object, list[Tensor]] = defaultdict(list)
        for parameter, kind in reversed(list(zip(parameters, kinds))):
            if kind == _DENSE:
                key = parameter.dtype, parameter.device
                groups[key].append(parameter)
                if sum(member.nbytes for member in groups[key]) >= self.bucket_bytes:
                    yield groups.pop(key)

    def _average_the_rest(self, parameters: list[tuple[Tensor, int]], total: int) -> None:
        share = 1.0 if self._state.task.sums else self._size / total
        by_type: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for parameter, kind in parameters:
            if (gradient := parameter.grad) is not None and kind == _DENSE:
                by_type[parameter.dtype][0].append(gradient)
            elif gradient is not None and kind == _SPARSE:
                parameter.grad = _sum_sparse(gradient * share)
        for buffer in self._state.network.model.buffers():
            if buffer.is_floating_point() and buffer.layout == torch.strided and 0 not in buffer.stride():
                by_type[buffer.dtype][1].append(buffer)
        for gradients, buffers in by_type.values():
            tensors = gradients + buffers
            flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
            end = sum(gradient.numel() for gradient in gradients)
            flat[:end].mul_(share)
            if self._rank:
                flat[end:].zero_()
            dist.all_reduce(flat)
            pieces = flat.split([tensor.numel() for tensor in tensors])
            torch._foreach_copy_(tensors, [piece.view(t.shape) for piece, t in zip(pieces, tensors)])


def _sum_sparse(gradient: Tensor) -> Tensor:
    """NCCL reduces only dense tensors, so the ranks agree on the rows that any of them has, and add up those."""
    if not gradient.is_sparse or gradient.sparse_dim() != 1:
        gradient = gradient.to_dense().to_sparse(1)
    gradient = gradient.coalesce()
    own = gradient.indices()[0]
    has_row = torch.zeros(len(gradient), dtype=torch.int32, device=gradient.device).index_fill_(0, own, 1)
    dist.all_reduce(has_row)
    rows = has_row.nonzero()[:, 0]
    values = gradient.values().new_zeros((len(rows), *gradient.shape[1:]))
    values.index_copy_(0, torch.searchsorted(rows, own), gradient.values())
    dist.all_reduce(values)
    return torch.sparse_coo_tensor(rows[None], values, gradient.shape, is_coalesced=True, check_invariants=False)
