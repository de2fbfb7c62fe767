"""Does to the copies of the weights what an edit or a load does to the model."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wlab.errors import Refused
from wlab.surgery.copies.counters import counters_of, load_counters
from wlab.surgery.copies.evidence import memory_of
from wlab.surgery.copies.search import Copy
from wlab.surgery.layers import Ints, Part, index_on
from wlab.surgery.reshaping.config_fields import changes_between, config_of, set_fields, size_fields
from wlab.surgery.reshaping.sizes import is_size
from wlab.surgery.rollback.transaction import Transaction, laid_out_like
from wlab.surgery.stored_tensors import read
from wlab.text import Note, listed


class Reindexing(NamedTuple):
    axis: int
    origins: Ints  # for each new position, the old one that it is taken from
    new: Ints  # the positions that did not exist


class Followers:
    """The copies as one search found them. It serves for one edit or one load, and is made before that."""

    def __init__(self, copies: Collection[Copy] = ()) -> None:
        self.copies = copies
        self._own: dict[int, list[tuple[Copy, Tensor]]] = defaultdict(list)  # by the id of the model's tensor
        self._aliases: list[tuple[Copy, Tensor, Tensor]] = []  # each with the tensor whose memory it shares
        self._followed: dict[str, None] = {}
        owners = {memory_of(pair.source): pair.source for copy in copies for pair in copy.pairs}
        for copy in sorted(copies, key=lambda copy: copy.kind == "alias"):
            for source, tensor in copy.pairs:
                if copy.kind == "unclear" or owners.setdefault(memory_of(tensor), tensor) is tensor:
                    self._own[id(source)].append((copy, tensor))
                else:
                    self._aliases.append((copy, tensor, owners[memory_of(tensor)]))
        modules = [pair for copy in copies for pair in copy.modules]
        self._sizes = [(ours, theirs, _equal_sizes(ours, theirs)) for ours, theirs in modules]
        configs = {id(config_of(theirs)): (config_of(ours), config_of(theirs)) for ours, theirs in modules}
        self._configs = [
            (ours, theirs)
            for ours, theirs in configs.values()
            if ours is not None and theirs is not None and size_fields(ours) == size_fields(theirs)
        ]

    def of(self, source: Tensor) -> list[tuple[Copy, Tensor]]:
        """The tensors that must change with this one of the model. Refuses if that is unclear."""
        for copy, _ in self._own.get(id(source), ()):
            if copy.kind == "unclear":
                raise Refused(
                    f"The script's `{copy.name}` may be a copy of these weights, but {copy.doubt}. So wlab cannot tell "
                    "how to change it with them, and nothing was changed. Keep a copy as a module or a state dict, "
                    "with the name of what it copies and `ema` or `target` in its own name.",
                    code="unclear_copy",
                )
        return self._own.get(id(source), [])

    def notes(self) -> list[str]:
        if not (names := [f"`{name}`" for name in self._followed if name]):
            return []
        return [Note(f"The script's copies of the weights change with them: {listed(names, 8)}.", "copies_followed")]

    def reindex(self, tx: Transaction, source: Tensor, steps: list[Reindexing]) -> None:
        """Call this once the model's tensor has its new values. A copy keeps its own, except at new positions."""
        for copy, tensor in self.of(source):
            values = tensor.detach()
            for axis, index, _ in steps:
                values = values.index_select(axis, index_on(values, index))
            for axis, _, new in steps:
                fresh = source.detach().index_select(axis, index_on(source, new)).to(values)
                values.index_copy_(axis, index_on(values, new), fresh if copy.kind == "weights" else fresh.zero_())
            values = laid_out_like(tensor, values)
            _replace(tx, tensor, values)
            self._followed[copy.name] = None

    def write(
        self, tx: Transaction, part: Part, index: Tensor, mask: Tensor | None = None, *, slow_only: bool = False
    ) -> None:
        """Give the copies the model's values in these rows, or only where `mask` is set in them."""
        for copy, tensor in self._own.get(id(part.tensor), []) if slow_only else self.of(part.tensor):
            if copy.kind != "weights" or (slow_only and not copy.writes_back):
                continue
            there = index.to(tensor.device)
            rows = part.take(index).to(tensor)
            if mask is not None:
                rows = torch.where(mask.to(tensor.device), rows, part.take(there, tensor))
            _back_up(tx, tensor)
            with _writing(tensor):
                part.put(there, rows, tensor)
            self._followed[copy.name] = None

    def change(self, tx: Transaction, sources: list[Tensor], change: Callable[..., None]) -> None:
        """Call `change` with each copy's own tensors for these of the model. A copy may lack all but the first."""
        for copy, first in self.of(sources[0]):
            if copy.kind == "weights":
                others = [tensor for source in sources[1:] for owner, tensor in self.of(source) if owner is copy]
                for tensor in (first, *others):
                    _back_up(tx, tensor)
                with _writing(first):
                    change(first.detach(), *(tensor.detach() for tensor in others))

    def settle(self, tx: Transaction) -> None:
        """After a change of shape, update the sizes and configs of the copies, and join aliases to their tensors."""
        for config, copied in self._configs:
            set_fields(tx, copied, changes_between(size_fields(copied), size_fields(config)))
        for ours, theirs, equal in self._sizes:
            for name, size in _sizes(ours).items():
                if name in equal and size != vars(theirs).get(name):
                    tx.set_attribute(theirs, name, size)
            if isinstance(theirs, nn.RNNBase):
                tx.on_commit(theirs.flatten_parameters)
        for copy, tensor, owner in self._aliases:
            if memory_of(tensor) != memory_of(owner):
                _replace(tx, tensor, owner.detach(), alias=True)
                self._followed[copy.name] = None

    def state_dict(self, named: dict[str, Tensor]) -> dict[str, dict[str, Any]]:
        """By each copy's name, its kind and its tensors. Those among the model's `named` tensors are left out."""
        stored: dict[str, dict[str, Any]] = {}
        for name, copy, tensor in self._outside(named, named):
            stored.setdefault(copy.name, {"kind": copy.kind, "tensors": {}})["tensors"][name] = tensor
        for copy in self.copies:
            if copy.name in stored and (counters := counters_of(copy.averager)):
                stored[copy.name]["counters"] = counters
        return stored

    def load_state_dict(
        self,
        tx: Transaction,
        saved: dict[str, dict[str, Any]],
        named: dict[str, Tensor],
        loaded: Collection[str],
        left_alone: Collection[str] = (),
    ) -> None:
        """Call this once the model has its `loaded` tensors. A copy that is not in `saved` takes their values."""
        for name, copy, tensor in self._outside(named, loaded):
            if copy.name in left_alone:
                continue
            source, values = named[name], saved.get(copy.name, {}).get("tensors", {}).get(name)
            if values is None or values.shape != source.shape:
                if copy.kind == "statistics" and tensor.shape == source.shape:
                    continue
                values = source.detach() if copy.kind == "weights" else torch.zeros_like(source)
            if tensor.shape == values.shape:
                _back_up(tx, tensor)
                with _writing(tensor):
                    tensor.detach().copy_(read(values))
            else:
                _replace(tx, tensor, laid_out_like(tensor, read(values).to(tensor.dtype)))
        for copy in self.copies:
            if copy.name not in left_alone:
                load_counters(tx, copy.averager, saved.get(copy.name, {}).get("counters", {}))
        self.settle(tx)

    def _outside(self, named: dict[str, Tensor], left_out: Iterable[str]) -> Iterator[tuple[str, Copy, Tensor]]:
        skipped = {id(named[name]) for name in left_out if name in named}
        for name, source in named.items():
            for copy, tensor in self._own.get(id(source), ()):
                if copy.kind in ("weights", "statistics") and not copy.in_optimizer and id(tensor) not in skipped:
                    yield name, copy, tensor


def _sizes(module: nn.Module) -> dict[str, Any]:
    return {k: v for k, v in vars(module).items() if k != "training" and (is_size(v) or isinstance(v, bool))}


def _equal_sizes(ours: nn.Module, theirs: nn.Module) -> set[str]:
    copied = _sizes(theirs)
    return {name for name, size in _sizes(ours).items() if copied.get(name) == size}


@contextmanager
def _writing(tensor: Tensor) -> Iterator[None]:
    """A copy that was made in inference mode can be written only in that mode."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        yield


def _back_up(tx: Transaction, tensor: Tensor) -> None:
    put_back = tx.backups.keep(tensor)

    def undo() -> None:
        with _writing(tensor):
            put_back(tensor)

    tx.on_rollback(undo)


def _replace(tx: Transaction, tensor: Tensor, values: Tensor, *, alias: bool = False) -> None:
    """Give the tensor the memory of `values`. It stays the same object, so it does not matter who holds it.

    An alias keeps its old memory until the commit, so that after a rollback its owner shares that again.
    """

    def put(make: Callable[[], Tensor], grad: Tensor | None) -> None:
        with _writing(tensor):
            tensor.set_(tensor.new_empty(0))  # type: ignore[call-overload]
            tensor.set_(make())  # type: ignore[call-overload]
        if tensor.is_leaf:
            tensor.grad = grad

    old = tensor.detach().detach if alias else tx.backups.set_aside(tensor.detach())
    tx.on_rollback(partial(put, old, tensor.grad if tensor.is_leaf else None))
    if not tensor.is_leaf and not tensor._is_view():  # a clone that was never detached leads back to the old shape
        tx.on_commit(tensor.detach_)
    put(lambda: values, None)
