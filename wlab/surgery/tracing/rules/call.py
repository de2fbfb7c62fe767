"""What a rule works with: one op's tensors, their planes, and helpers that join and pin labels."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wlab.frames import user_line
from wlab.surgery.layers import Ints, index_on
from wlab.surgery.tracing.graph import Coupling, Graph
from wlab.surgery.tracing.planes import MIXED, Plane, Planes

UNTRACED = "ties it to values that no layer of the model controls"


@dataclass
class Known:
    """What the tracer knows of the tensors so far, by their ids."""

    planes: dict[int, Planes] = field(default_factory=dict)
    # A uniform tensor, such as a dropout mask, takes its size from another tensor and treats all indices alike.
    uniform: set[int] = field(default_factory=set)
    # Pins that count only if the tensor is used. Attention weights, say, are often averaged and thrown away.
    pins_if_used: dict[int, list[tuple[Ints, str, str]]] = field(default_factory=dict)


class Operand(NamedTuple):
    shape: Sequence[int]  # with 1 on each axis whose size it does not constrain
    planes: Planes
    values: Tensor | None = None


@dataclass
class Call:
    """One op, with the planes of its inputs. A rule takes a Call, and returns the planes of its first output."""

    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    inputs: list[Tensor]
    outputs: list[Tensor]
    graph: Graph
    known: Known

    @property
    def x(self) -> Tensor:
        return self.inputs[0]

    @property
    def out(self) -> Tensor:
        return self.outputs[0]

    def arg(self, position: int, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) and self.args[position] is not None else default

    def dims(self, position: int = 1, default: Any = ()) -> list[int]:
        """Read an argument that names axes of the first input. None or an empty list means all axes."""
        dims = self.arg(position, self.kwargs.get("dim", default))
        if isinstance(dims, int):
            dims = [dims]
        return [d % max(self.x.ndim, 1) for d in dims or range(self.x.ndim)]

    def planes(self, tensor: Tensor) -> Planes:
        return self.known.planes.get(id(tensor), [])

    def label(self, tensor: Tensor, planes: Planes) -> None:
        self.known.planes[id(tensor)] = planes

    def operand(self, tensor: Tensor) -> Operand:
        planes = self.planes(tensor)
        if id(tensor) in self.known.uniform:
            return Operand([1] * tensor.ndim, planes)
        if tensor.layout != torch.strided:
            return Operand(tensor.shape, planes)
        covered = {d for plane in planes for d in plane.dims}
        shape = [size if tensor.stride(d) or d in covered else 1 for d, size in enumerate(tensor.shape)]
        return Operand(shape, planes, tensor)

    def reason(self, what: str = "") -> str:
        """The op's name and the user's line that called it, followed by `what`, for a refusal."""
        return f"`{self.name}`{user_line()} {what}".rstrip()

    def pin(self, planes: Iterable[Plane], what: str, unless: str = "") -> None:
        for plane in planes:
            self.graph.pin(plane.labels, self.reason(what), unless)

    def collapse(self, plane: Plane, dims: Collection[int]) -> Plane:
        """Join the labels along these axes into units. Returns a plane with one label for each unit."""
        rest = plane.first(dims)
        self.graph.join(plane.labels, rest.over(plane.dims).labels, Coupling.TOGETHER, self.reason())
        return rest

    def tie(self, plane: Plane, dims: Collection[int], what: str) -> Plane | None:
        """Forbid changes along these axes.

        Returns the plane on its other axes, such as whole heads. If it has none, its labels are pinned and this returns
        None.
        """
        if not any(d in dims for d in plane.dims):
            return plane
        rest = self.collapse(plane, dims)
        if not rest.dims:
            self.pin([plane], what, unless="lone head")
        return rest if rest.dims else None

    def without(self, tensor: Tensor, dims: Iterable[int], what: str = "works along that axis") -> Planes:
        """Tie these axes of a tensor, and return the planes on the others."""
        gone = {d % max(tensor.ndim, 1) for d in dims}
        return [rest for plane in self.planes(tensor) if (rest := self.tie(plane, gone, what)) is not None]

    def along(self, tensor: Tensor, dim: int) -> Plane:
        """The plane of an axis whose indices the op treats as separate neurons. Without one, it gets fixed labels."""
        for plane in self.planes(tensor):
            if dim in plane.dims:
                rest = self.tie(plane, [d for d in plane.dims if d != dim], "")
                assert rest is not None
                return rest
        return self.graph.fixed((dim,), (tensor.shape[dim],), self.reason(UNTRACED))

    def read(self, weight: Plane, activation: Plane) -> None:
        """Note that a weight's axis is summed against an activation."""
        if slot := self.graph.whole_slot(weight.labels):
            earlier = self.graph.reads.setdefault(slot.start, activation)
            if earlier.active and not np.array_equal(earlier.sources, activation.sources):  # type: ignore[arg-type]
                self.graph.reads[slot.start] = earlier.mixed()
        else:
            self.pin([weight], "uses a rearranged weight")

    def merge(self, operands: Sequence[Operand]) -> Planes:
        """Join the labels of operands that broadcast against each other."""
        rank = max(len(operand.shape) for operand in operands)
        operands = [_lifted(operand, rank) for operand in operands]
        shape = [max(operand.shape[d] for operand in operands) for d in range(rank)]
        merged: Planes = []
        for plane in (plane for operand in operands for plane in operand.planes):
            if any(size < shape[d] for d, size in zip(plane.dims, plane.labels.shape)):
                self.pin([plane], "broadcasts it")
                continue
            for other in [other for other in merged if set(other.dims) & set(plane.dims) or other.dims == plane.dims]:
                merged = [kept for kept in merged if kept is not other]
                plane = self._meet(other, plane)
            merged.append(plane)
        result = []
        for plane in merged:
            fixed = {d for operand in operands for d in _fixed_by(operand, plane)}
            if self.tie(plane, fixed, UNTRACED) is not None:
                result.append(plane)
            elif plane.active:
                result.append(plane.mixed())
            elif not any(other.active for other in merged):  # beside an activation, it is a table's position axis
                result.append(plane)
        return result

    def _meet(self, a: Plane, b: Plane) -> Plane:
        """Join two planes that overlap in a broadcast, and return the plane of the result."""
        if a.dims == b.dims:
            self.graph.join(a.labels, b.labels, Coupling.TOGETHER if a.head or b.head else Coupling.SAME)
            if a.sources is None or b.sources is None:
                return b if b.active else a
            return a._replace(sources=np.where(a.sources == b.sources, a.sources, MIXED))
        small, big = sorted((a, b), key=lambda plane: len(plane.dims))
        if not set(small.dims) < set(big.dims):
            self.pin([a, b], "lays one layer's neurons across another's")
        elif small.dims == (big.inner,) and not small.active:  # one weight for all heads, as in a norm of the queries
            self.pin([small], "shares it between heads")
            self.collapse(big, small.dims)
        else:
            self.graph.join(big.labels, small.over(big.dims).labels, Coupling.TOGETHER, self.reason())
        return big.mixed() if small.active and not small.head else big


def _lifted(operand: Operand, rank: int) -> Operand:
    """The operand with leading axes of size 1 added, up to this rank."""
    if not (added := rank - len(operand.shape)):
        return operand
    planes = [plane.moved(lambda d: d + added) for plane in operand.planes]
    return Operand([1] * added + list(operand.shape), planes, operand.values)


def _fixed_by(operand: Operand, plane: Plane) -> list[int]:
    """The plane's axes on which this operand has values of its own, but no labels."""
    covered = {d for own in operand.planes for d in own.dims}
    dims = [d for d in plane.dims if operand.shape[d] > 1 and d not in covered]
    if dims and plane.head and len(plane.dims) == 1 and operand.values is not None:  # a mask, copied for each head
        values = operand.values.movedim(dims[0] - len(operand.shape), 0)
        heads = len(np.unique(plane.labels))
        if len(values) % heads == 0:
            by_head = values[index_on(values, np.argsort(plane.labels, kind="stable"))].unflatten(0, (heads, -1))
            return [] if bool((by_head == by_head[0]).all()) else dims
    return dims


def inserted(planes: Planes, dim: int) -> Planes:
    """The planes after a new axis is inserted at `dim`."""
    return [plane.moved(lambda d: d + 1 if d >= dim else d) for plane in planes]


def dropped(planes: Planes, dims: Sequence[int]) -> Planes:
    """The planes after these axes are removed."""
    return [plane.moved(lambda d: d - sum(gone < d for gone in dims)) for plane in planes]


def produced(plane: Plane) -> Plane:
    """The plane as it appears in a product's output. If it came from a weight, each label is now its own source."""
    return plane if plane.active else plane._replace(sources=plane.labels)


Rule = Callable[[Call], Planes]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """Register a function as the rule for the ops with these space-separated names."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def unknown(call: Call) -> Planes:
    for tensor in call.inputs:
        call.pin(call.planes(tensor), "is an op that wlab cannot edit through")
    return []
