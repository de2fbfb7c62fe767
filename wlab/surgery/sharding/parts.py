"""The neurons of a layer whose tensors are sharded. Neuron ids and rows always mean those of the whole tensor."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from wlab.errors import Refused
from wlab.surgery.layers import Ints, Layer, Part, class_of
from wlab.surgery.sharding.shards import Block, block_of, is_first_replica, is_sharded, is_sharded_like, local


@dataclass(frozen=True, eq=False)
class LocalPart(Part):
    """A window on this rank's shard, in which each neuron has one slice. Its neurons count from 0."""

    window: Block = ()

    def _view(self, tensor: Tensor | None) -> Tensor:
        return local(self.tensor if tensor is None else tensor).data[self.window].movedim(self.axis, 0)

    def has_rows_in(self, state: Tensor) -> bool:
        return is_sharded_like(state, self.tensor)


class Piece(NamedTuple):
    """What a rank has of one gate or one group of a tensor."""

    part: LocalPart
    neurons: slice
    gate: tuple[int, ...]  # empty in a tensor without gates
    others: Block  # its range on each of a row's other axes, of which the first is the columns

    def among(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """The positions in `index` of this piece's neurons, and their ids within the piece."""
        positions = ((index >= self.neurons.start) & (index < self.neurons.stop)).nonzero()[:, 0]
        return positions, index[positions] - self.neurons.start

    def of_rows(self, rows: Tensor) -> Tensor:
        """A view of what this piece has of each whole row."""
        index: tuple[Any, ...] = (slice(None), *self.gate, *self.others)
        return rows[index]


def _overlaps(held: slice, length: int, blocks: int) -> Iterator[tuple[int, slice, slice]]:
    """For each of the equal blocks that `held` meets: its number, and the overlap in the block and in `held`."""
    for number in range(blocks):
        first = number * length
        start, stop = max(held.start, first), min(held.stop, first + length)
        if start < stop:
            yield number, slice(start - first, stop - first), slice(start - held.start, stop - held.start)


@dataclass(frozen=True, eq=False)
class ShardedPart(Part):
    """`take` and `put` touch only this rank's shard, while `rows` and `read` ask all ranks."""

    layer: Any = None
    place: int = 0  # among the layer's parts

    def pieces(self) -> list[Piece]:
        block, shape, axis = block_of(self.tensor), self.tensor.shape, self.axis
        if not local(self.tensor).numel():
            return []
        pieces = []
        if self.groups > 1:
            for group, columns, window in _overlaps(block[0], shape[0] // self.groups, self.groups):
                neurons = slice(group * shape[1] + block[1].start, group * shape[1] + block[1].stop)
                pieces.append(Piece(self._local((window,)), neurons, (), (columns, *block[2:])))
            return pieces
        others = block[:axis] + block[axis + 1 :]
        for gate, neurons, window in _overlaps(block[axis], shape[axis] // self.gates, self.gates):
            part = self._local((*[slice(None)] * axis, window))
            pieces.append(Piece(part, neurons, (gate,) if self.gates > 1 else (), others))
        return pieces

    def _local(self, window: Block) -> LocalPart:
        return LocalPart(self.tensor, self.role, self.axis, linked=self.linked, window=window)

    def on_this_rank(self, *settings: NDArray[Any]) -> list[tuple[Part, list[NDArray[Any]]]]:
        return [
            (piece.part, [values[(piece.neurons, *piece.others)[: values.ndim]] for values in settings])
            for piece in self.pieces()
        ]

    def take(self, index: Tensor, tensor: Tensor | None = None) -> Tensor:
        """The values that other ranks have are 0."""
        rows = local(self.tensor if tensor is None else tensor).new_zeros((len(index), *self.row_shape))
        for piece in self.pieces():
            positions, ids = piece.among(index)
            piece.of_rows(rows).index_copy_(0, positions, piece.part.take(ids, tensor))
        return rows

    def put(self, index: Tensor, rows: Tensor | float, tensor: Tensor | None = None) -> None:
        for piece in self.pieces():
            positions, ids = piece.among(index)
            piece.part.put(ids, piece.of_rows(rows)[positions] if isinstance(rows, Tensor) else rows, tensor)

    def rows(self, tensor: Tensor | None = None) -> Tensor:
        assert tensor is None
        return self.read(self.layer.network.neuron_ids(self.layer, None))

    def read(self, neurons: Ints, *, gradients: bool = False) -> Tensor:
        found = self.layer.network.ranks.collect(_own_rows, self.layer.id, self.place, neurons, gradients)
        pieces = [piece for of_one_rank in found for piece in of_one_rank]
        rows = torch.zeros((len(neurons), *self.row_shape), dtype=self.tensor.dtype, device="cpu")
        for positions, place, values in pieces:
            rows[(slice(None), *place)].index_copy_(0, positions, values.to(rows.dtype))
        return rows


def _own_rows(network: Any, layer: int, place: int, neurons: Ints, gradients: bool) -> list[tuple[Tensor, Any, Tensor]]:
    part = network.by_id[layer].parts()[place]
    tensor = part.tensor.grad if gradients else part.tensor
    if tensor is None:
        raise Refused(f"There are no gradients for {network.by_id[layer]}.", code="tensor_unavailable")
    found = []
    for piece in part.pieces() if is_first_replica(part.tensor) else ():
        positions, ids = piece.among(torch.from_numpy(neurons))
        found.append((positions, (*piece.gate, *piece.others), piece.part.take(ids.to(tensor.device), tensor).cpu()))
    return found


@dataclass(eq=False)
class ShardedLayer(Layer):
    """Its tensors are the sharded parameters, even while FSDP has put gathered ones into the module."""

    network: Any = field(default=None, repr=False)

    @property
    def weight(self) -> Tensor:
        weight: Tensor = self.network.units.sharded(super().weight)
        return weight

    def parts(self) -> list[Part]:
        parts = super().parts()
        for place, part in enumerate(parts):
            if is_sharded(tensor := self.network.units.sharded(part.tensor)):
                parts[place] = ShardedPart(**vars(part) | {"tensor": tensor}, layer=self, place=place)
        return parts

    def weight_norms(self) -> Tensor:
        if not is_sharded(self.weight):
            return super().weight_norms()
        return torch.stack(self.network.ranks.collect(_own_squares, self.id)).sum(0).sqrt()

    def fresh_parts(self) -> list[Part]:
        """Each rank draws the whole layer, and so gets the values that a single process would."""
        parts = super().fresh_parts()
        if any(part.tensor.isnan().any() for part in parts):
            raise Refused(
                f"Cannot reinitialise {self} under FSDP: its `reset_parameters` does not set all of its weights.",
                code="unsupported_layer",
            )
        return parts

    def _copy_on_cpu(self) -> nn.Module:
        return _blank_copy(self.module, self.network.units)


def _own_squares(network: Any, layer_id: int) -> Tensor:
    """For each neuron, the sum of the squares of those of its weights that this rank has."""
    layer = network.by_id[layer_id]
    squares = torch.zeros(layer.neurons, dtype=torch.float64, device="cpu")
    for part in layer.parts():
        if part.role == "weight" and isinstance(part, ShardedPart) and is_first_replica(part.tensor):
            for piece in part.pieces():
                rows = piece.part.rows().flatten(1).cpu()
                squares[piece.neurons] += torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64).square()
    return squares


def _blank_copy(module: Any, units: Any) -> nn.Module:
    """The module without FSDP, and with whole parameters that are NaN."""
    blank: Any = object.__new__(class_of(module))
    vars(blank).update(vars(module))
    blank._modules = {name: _blank_copy(child, units) for name, child in module.named_children()}
    blank._buffers = {name: b if b is None else b.to("cpu", copy=True) for name, b in module._buffers.items()}
    blank._parameters = dict(module._parameters)
    for name, parameter in module._parameters.items():
        if parameter is not None:
            values = torch.full(parameter.shape, torch.nan, dtype=units.sharded(parameter).dtype, device="cpu")
            blank._parameters[name] = nn.Parameter(values)
    copy: nn.Module = blank
    return copy
