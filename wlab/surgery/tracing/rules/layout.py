"""Ops that work element by element, or only move elements: views, slices, splits, joins and look-ups."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from wlab.surgery.layers import Ints
from wlab.surgery.tracing.planes import Plane, Planes
from wlab.surgery.tracing.rules.call import UNTRACED, Call, Operand, dropped, inserted, produced, rule, unknown

_BY_POSITION = "picks from that axis by position"


@rule(
    "detach alias clone _to_copy lift_fresh bernoulli native_dropout hardswish hardsigmoid hardtanh gelu silu mish "
    "elu celu leaky_relu softplus log_sigmoid_forward rrelu_with_noise threshold hardshrink softshrink"
)
def same(call: Call) -> Planes:
    return call.planes(call.x)


@rule("_prelu_kernel copy masked_fill where")
def pointwise(call: Call) -> Planes:
    return call.merge([call.operand(tensor) for tensor in call.inputs])


@rule("view _unsafe_view _reshape_alias")
def view(call: Call) -> Planes:
    if call.x.dtype != call.out.dtype:
        return unknown(call)
    # An empty axis counts as two, since the input of an expert that got no token is empty.
    old, new = ([size or 2 for size in tensor.shape] for tensor in (call.x, call.out))
    if math.prod(old) != math.prod(new):
        call.pin(call.planes(call.x), "reshapes a tensor that is empty on the example batch")
        return []
    result: Planes = []
    for before in call.planes(call.x):
        plane = before.viewed(old, new)
        if not plane.dims and not plane.head:
            call.pin([before], "drops that axis")
        elif crossed := [other for other in result if set(other.dims) & set(plane.dims)]:
            call.pin([plane, *crossed], "folds that axis into another layer's")
        else:
            result.append(plane)
            if len(plane.dims) > len(before.dims):
                call.graph.spread.append(plane.labels)
    return result


@rule("permute t transpose")
def permute(call: Call) -> Planes:
    rank = max(call.x.ndim, 1)
    order = [d % rank for d in call.args[1]] if call.name == "permute" else list(range(rank))
    if call.name != "permute":
        a, b = call.arg(1, 0), call.arg(2, -1)
        order[a], order[b] = order[b], order[a]
    return [plane.moved(order.index) for plane in call.planes(call.x)]


@rule("unsqueeze")
def unsqueeze(call: Call) -> Planes:
    return inserted(call.planes(call.x), call.args[1] % call.out.ndim)


@rule("squeeze")
def squeeze(call: Call) -> Planes:
    dims = [d for d in call.dims() if call.x.shape[d : d + 1] == (1,)]
    return dropped(call.without(call.x, dims, _BY_POSITION), dims)


def _picked(call: Call, dim: int, index: Ints | int, *, cut: bool) -> Planes:
    """The planes after indexing one axis. The chosen labels are marked, so no edit moves a neuron in or out of them.

    With `cut`, the chosen indices are also recorded as a piece of a split.
    """
    result = []
    for plane in call.planes(call.x):
        if dim in plane.dims:
            if not np.size(index):
                continue
            plane = plane.take(dim, index)
            call.graph.mark(plane.labels, 0, call.reason())
            if cut:
                call.graph.cuts.append(int(plane.labels.min()))
            if not plane.dims:
                call.pin([plane], _BY_POSITION)
                continue
        result.append(plane)
    return dropped(result, [dim]) if isinstance(index, int) else result


@rule("select")
def select(call: Call) -> Planes:
    return _picked(call, call.dims()[0], int(call.args[2]), cut=True)


@rule("slice")
def slice_(call: Call) -> Planes:
    if call.x.shape == call.out.shape:
        return same(call)
    dim = call.dims(1, 0)[0]
    return _picked(call, dim, np.arange(call.x.shape[dim])[call.arg(2) : call.arg(3) : call.arg(4)], cut=False)


@rule("unbind")
def unbind(call: Call) -> Planes:
    for i, piece in enumerate(call.outputs):
        call.label(piece, _picked(call, call.dims(1, 0)[0], i, cut=True))
    return call.planes(call.out)


@rule("split unsafe_split split_with_sizes unsafe_split_with_sizes")
def split(call: Call) -> Planes:
    dim = call.dims(2, 0)[0]
    sizes = [piece.shape[dim] for piece in call.outputs]
    for piece, index in zip(call.outputs, np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        call.label(piece, _picked(call, dim, index, cut=True))
    for plane in call.planes(call.x):
        if dim in plane.dims and len(set(sizes)) == 1:
            call.graph.equal_pieces(np.stack(np.split(plane.labels, len(sizes), plane.dims.index(dim))), call.reason())
    return call.planes(call.out)


@rule("glu")
def glu(call: Call) -> Planes:
    dim = call.dims(1, -1)[0]
    halves = np.arange(call.x.shape[dim]).reshape(2, -1)
    return call.merge([Operand(call.out.shape, _picked(call, dim, half, cut=True)) for half in halves])


@rule("channel_shuffle native_channel_shuffle")
def channel_shuffle(call: Call) -> Planes:
    groups = np.arange(call.x.shape[1]).reshape(call.args[1], -1)
    channels = call.along(call.x, 1)
    call.graph.spread.append(channels.labels[groups])
    return [plane for plane in call.planes(call.x) if 1 not in plane.dims] + [channels.take(1, groups.T.ravel())]


@rule("pixel_shuffle pixel_unshuffle")
def pixel_shuffle(call: Call) -> Planes:
    dim = call.x.ndim - 3
    pixels = call.args[1] ** 2
    others = [plane for plane in call.without(call.x, [-2, -1]) if dim not in plane.dims]
    channels = call.along(call.x, dim)
    if call.name == "pixel_unshuffle":
        return [*others, channels.take(dim, np.arange(call.out.shape[dim]) // pixels)]
    blocks = channels.changed((dim, dim + 1), lambda array: array.reshape(-1, pixels))
    return [*others, call.collapse(blocks, [dim + 1]).mixed()]


@rule("constant_pad_nd as_strided")
def resized(call: Call) -> Planes:
    x, out = call.x, call.out
    if x.ndim != out.ndim or (call.name == "as_strided" and (x.shape != out.shape or x.shape[2:].numel() > 1)):
        return unknown(call)  # as_strided is supported only as global pooling uses it, to keep channels_last
    padded = [] if call.name == "as_strided" else [-1 - i // 2 for i, amount in enumerate(call.args[1]) if amount]
    return call.without(x, padded, _BY_POSITION)


@rule("expand repeat")
def expand(call: Call) -> Planes:
    added = call.out.ndim - call.x.ndim
    result = []
    for plane in (plane.moved(lambda d: d + added) for plane in call.planes(call.x)):
        for dim, size in zip(plane.dims, plane.labels.shape):
            if size != call.out.shape[dim]:
                plane = plane.take(dim, np.arange(call.out.shape[dim]) % size)
        result.append(plane)
    return result


@rule("cat stack")
def cat(call: Call) -> Planes:
    dim = call.arg(1, 0) % call.out.ndim
    if not call.out.numel():
        return unknown(call)
    operands = [call.operand(t) for t in call.inputs if t.numel()]
    sizes = [1 if call.name == "stack" else t.shape[dim] for t in call.inputs if t.numel()]
    if call.name == "stack":
        return inserted(call.merge(operands), dim)
    on_axis = [next((plane for plane in operand.planes if dim in plane.dims), None) for operand in operands]
    dims = sorted({d for plane in on_axis if plane for d in plane.dims})
    others = []
    for shape, planes, _ in operands:
        call.pin([p for p in planes if dim not in p.dims and set(p.dims) & set(dims)], "mixes layouts of that axis")
        shape = [1 if d == dim or d in dims else size for d, size in enumerate(shape)]
        others.append(Operand(shape, [plane for plane in planes if not set(plane.dims) & set(dims)]))
    result = call.merge(others)
    if dims:
        parts = []
        for plane, size in zip(on_axis, sizes):
            shape = [size if d == dim else call.out.shape[d] for d in dims]
            part = (plane or call.graph.fixed(tuple(dims), tuple(shape), call.reason(UNTRACED))).over(dims)
            part = part if part.active else part.mixed()
            parts.append([np.broadcast_to(np.asarray(array), shape) for array in (part.labels, part.sources)])
        labels, sources = (np.concatenate(arrays, dims.index(dim)) for arrays in zip(*parts))
        active = any(plane and plane.active for plane in on_axis)
        result.append(Plane(tuple(dims), labels, sources if active else None, any(p and p.head for p in on_axis)))
    return result


def _looked_up(call: Call, dims: Sequence[int], indices: Sequence[Tensor]) -> Planes:
    """The planes after a look-up, which replaces these adjacent axes with the axes of the indices."""
    for index in indices:
        call.pin(call.planes(index), "uses it as an index")
    added = call.out.ndim - call.x.ndim
    planes = call.without(call.x, dims, "looks up that axis by position")
    return [plane.moved(lambda d: d + added if d > dims[0] else d) for plane in planes]


@rule("embedding _embedding_bag _embedding_bag_forward_only")
def embedding(call: Call) -> Planes:
    return [produced(plane) for plane in _looked_up(call, [0], call.inputs[1:])]


@rule("embedding_renorm")
def renorm(call: Call) -> Planes:
    call.pin(call.planes(call.x), "rescales each row by its length", unless="sort")
    return same(call)


@rule("index_select")
def index_select(call: Call) -> Planes:
    return _looked_up(call, call.dims(), call.inputs[1:])


@rule("index")
def index(call: Call) -> Planes:
    widths = [i.ndim if i is not None and i.dtype == torch.bool else 1 for i in call.args[1]]
    dims = [d for d, used in enumerate(np.repeat([i is not None for i in call.args[1]], widths)) if used]
    return _looked_up(call, dims, call.inputs[1:]) if dims[-1] - dims[0] == len(dims) - 1 else unknown(call)


@rule("index_add index_copy index_put _index_put_impl")
def write_rows(call: Call) -> Planes:
    """Rows written into a tensor by index, as where the outputs of experts are gathered."""
    rows, indices = call.inputs[-1], call.inputs[1:-1]
    used = sum(index.ndim if index.dtype == torch.bool else 1 for index in indices)
    leading = all(index is not None for index in call.args[1]) if "put" in call.name else call.dims() == [0]
    if not leading or any(map(call.planes, indices)):
        return unknown(call)
    operands = []
    for tensor in (call.x, rows):
        picked = range(max(0, tensor.ndim - call.x.ndim + used))
        shape = call.operand(tensor).shape
        planes = call.without(tensor, picked, _BY_POSITION)
        operands.append(Operand(shape[len(picked) :], dropped(planes, picked)))
    return [plane.moved(lambda d: d + used) for plane in call.merge(operands)]


@rule("gather")
def gather(call: Call) -> Planes:
    dims = [d for d in range(call.x.ndim) if d in call.dims() or call.x.shape[d] != call.out.shape[d]]
    planes = _looked_up(call, dims, call.inputs[1:])
    indices = call.operand(call.inputs[1])
    return call.merge([Operand(call.out.shape, planes), Operand(indices.shape, [])])
