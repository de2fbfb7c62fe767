"""The labels that a tensor carries through the forward pass.

A *plane* is an array of labels laid over some axes of a tensor. A layer's output has a plane on its feature axis, and a
view as (heads, head size) spreads that plane over two axes. Two planes of one tensor never share an axis.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

import numpy as np

from wlab.surgery.layers import Ints

MIXED = -1  # in `Plane.sources`: no single neuron produced the element


class Plane(NamedTuple):
    """The labels along some axes of a tensor."""

    dims: tuple[int, ...]  # the tensor's axes, in ascending order
    labels: Ints  # an axis for each of `dims`
    # For each element, the label of the one neuron that produced it, or MIXED. None while it is still a parameter.
    sources: Ints | None = None
    head: bool = False  # attention scores, with a label for each head; a single head's plane has no axis

    @property
    def active(self) -> bool:
        """Whether the tensor is an activation rather than a parameter."""
        return self.sources is not None

    @property
    def inner(self) -> int:
        """The axis along which consecutive labels lie."""
        steps = [np.abs(np.diff(self.labels, axis=i)).min(initial=2**62) for i in range(len(self.dims))]
        return self.dims[int(np.argmin(steps))]

    def changed(self, dims: Sequence[int], change: Callable[[Ints], Ints]) -> "Plane":
        sources = None if self.sources is None else np.asarray(change(self.sources))
        return Plane(tuple(dims), np.asarray(change(self.labels)), sources, self.head)

    def moved(self, to: Callable[[int], int]) -> "Plane":
        """The plane after each axis `d` of its tensor has become axis `to(d)`."""
        dims = [to(d) for d in self.dims]
        if dims == sorted(dims):
            return self._replace(dims=tuple(dims))
        return self.changed(sorted(dims), lambda array: array.transpose(np.argsort(dims)))

    def take(self, dim: int, index: Ints | int) -> "Plane":
        """Index one axis. An int drops that axis from the plane, and so does a single index if it has other axes."""
        if not isinstance(index, int) and len(index) == 1 and len(self.dims) > 1:
            index = int(index[0])
        dims = [d for d in self.dims if d != dim or not isinstance(index, int)]
        return self.changed(dims, lambda array: np.take(array, index, self.dims.index(dim)))

    def first(self, dims: Collection[int]) -> "Plane":
        """The plane at index 0 of these axes."""
        index = tuple(0 if d in dims else slice(None) for d in self.dims)
        return self.changed([d for d in self.dims if d not in dims], lambda array: array[index])

    def over(self, dims: Sequence[int]) -> "Plane":
        """The plane on `dims`, with size 1 on the axes that it lacked, ready to broadcast."""
        sizes = dict(zip(self.dims, self.labels.shape))
        return self.changed(dims, lambda array: array.reshape([sizes.get(d, 1) for d in dims]))

    def mixed(self) -> "Plane":
        return self._replace(sources=np.full(self.labels.shape, MIXED))

    def viewed(self, old: Sequence[int], new: Sequence[int]) -> "Plane":
        """The plane after its tensor is reshaped."""
        before, after = ([1, *accumulate(shape, mul)] for shape in (old, new))  # elements ahead of each axis
        if self.labels.shape == (1,):  # an axis of size 1 is ambiguous, so take the axis that begins where it did
            found = [d for d, n in enumerate(after[:-1]) if n == before[self.dims[0]]][:1]
            return self.changed(found, lambda array: np.full([new[d] for d in found], array[0]))
        # Both shapes fall into the same blocks of axes. Only the blocks that hold the plane are written out.
        edges = sorted(set(before) & set(after))
        starts = [max(edge for edge in edges if edge <= before[d]) for d in self.dims]
        blocks = [(start, end) for start, end in pairwise(edges) if start in starts]
        source, target = (
            [d for d, size in enumerate(shape) if size > 1 and any(a <= ahead[d] < b for a, b in blocks)]
            for shape, ahead in ((old, before), (new, after))
        )

        def reshaped(array: Ints) -> Ints:
            return np.broadcast_to(array, [old[d] for d in source]).reshape([new[d] for d in target])

        plane = self.over(source).changed(target, reshaped)
        varying = plane.labels
        if varying.size and not np.ptp(varying):  # copies of a single neuron: follow their positions
            varying = reshaped(self._replace(labels=np.indices(self.labels.shape).sum(0)).over(source).labels)
        return plane.first([d for i, d in enumerate(target) if not np.ptp(varying, axis=i).any()])


Planes = list[Plane]
