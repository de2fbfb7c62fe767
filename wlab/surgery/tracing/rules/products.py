"""Matrix products, convolutions and attention."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from wlab.surgery.tracing.graph import NEURONS, Coupling
from wlab.surgery.tracing.planes import Plane, Planes
from wlab.surgery.tracing.rules.call import Call, Operand, produced, rule, unknown

_MATMULS = "mm addmm bmm baddbmm"


def flops(name: str, args: Sequence[Any], inputs: list[Tensor], out: Tensor) -> int:
    """The FLOPs of a product, a convolution or attention, counting a multiply-add as two. Other ops count as 0."""
    if name in _MATMULS.split():
        return 2 * out.numel() * inputs[-2].shape[-1]
    if name == "convolution":
        return 2 * (inputs[0] if args[6] else out).numel() * math.prod(inputs[1].shape[1:])
    if name.startswith("_scaled_dot_product"):
        return 2 * (inputs[0].numel() + out.numel()) * inputs[1].shape[-2]
    return 0


def factors(name: str, inputs: list[Tensor]) -> list[Tensor]:
    """Of an op that has FLOPs, the inputs to whose size those are proportional, with any weight first."""
    if name in _MATMULS.split():
        return [inputs[-1], inputs[-2]]
    return [inputs[1] if name == "convolution" else inputs[0]]


def _on(planes: Planes, dim: int) -> tuple[Plane | None, Planes]:
    """The plane on this axis, if any, and the other planes."""
    return next((p for p in planes if dim in p.dims), None), [p for p in planes if dim not in p.dims]


def _heads(call: Call, plane: Plane, dim: int) -> Plane:
    """Record each run of labels along this axis as an attention head. Returns a plane with a label per head."""
    rows = np.moveaxis(plane.labels, plane.dims.index(dim), -1)
    call.graph.heads.append(np.unique(np.sort(rows.reshape(-1, rows.shape[-1])), axis=0))
    rest = plane.first([dim])
    call.graph.join(plane.labels, rest.over(plane.dims).labels, Coupling.TOGETHER, "attention, which takes whole heads")
    return rest.mixed()._replace(head=True)


@rule(_MATMULS)
def matmul(call: Call) -> Planes:
    left, right = call.inputs[-2:]
    rows, columns = left.ndim - 2, left.ndim - 1
    a, lefts = _on(call.planes(left), columns)
    b, rights = _on(call.planes(right), rows)
    if a and b and a.active and b.active and (rows or len(a.dims) + len(b.dims) > 2):  # queries and keys
        if a.dims[:-1] == b.dims[:-1] and rows not in a.dims and columns not in b.dims:
            call.graph.join(a.labels, b.labels)
        lefts.append(_heads(call, a, columns))
        rights.append(_heads(call, b, rows))
    elif any(plane and len(plane.dims) > 1 for plane in (a, b)):  # such as one weight for all heads
        lefts, rights = call.without(left, [columns]), call.without(right, [rows])
    elif a or b:
        a, b = call.along(left, columns), call.along(right, rows)
        call.graph.join(a.labels, b.labels)
        if a.active == b.active:
            call.pin([a], "sums it against something other than a layer's weight", unless="sort")
        elif a.active:
            call.read(weight=b, activation=a)
        else:
            call.read(weight=a, activation=b)
    values = _on(rights, columns)[0]
    if values and values.active and (scores := next((p for p in lefts if p.head and rows not in p.dims), None)):
        heads = _heads(call, values, columns)
        if not scores.dims:
            call.graph.join(heads.labels, scores.labels, Coupling.TOGETHER)
            lefts = [plane for plane in lefts if plane is not scores]
    left_shape, right_shape = list(call.operand(left).shape), list(call.operand(right).shape)
    left_shape[columns] = right_shape[rows] = 1
    result = [produced(plane) for plane in call.merge([Operand(left_shape, lefts), Operand(right_shape, rights)])]
    return call.merge([Operand(call.out.shape, result), call.operand(call.x)]) if len(call.inputs) > 2 else result


def attention(call: Call) -> Planes:
    """The rule for fused attention. Each head is one unit, or with grouped queries, all heads that share keys."""
    query, key, value = call.inputs[:3]
    if query.ndim != 4 or not all(_on(call.planes(t), 3)[0] for t in (query, key, value)):
        return unknown(call)
    planes = []
    for tensor in (query, key, value):
        plane, others = _on(call.without(tensor, [0, 2]), 3)
        assert plane
        call.pin(others, "mixes it with another layer's")
        if 1 in plane.dims:
            plane = plane.take(1, np.arange(query.shape[1]) * tensor.shape[1] // query.shape[1])
        planes.append(plane)
    q, k, v = planes
    call.graph.join(q.over((1, 3)).labels, k.over((1, 3)).labels)
    heads = [_heads(call, plane, 3) for plane in planes]
    for other in heads[1:]:
        call.graph.join(heads[0].over((1,)).labels, other.over((1,)).labels, Coupling.TOGETHER)
    scores = Operand((*query.shape[:3], key.shape[2]), heads[:1])
    call.merge([scores, *map(call.operand, call.inputs[3:])])  # a mask, or a bias for each head
    return [v]


@rule("convolution")
def convolution(call: Call) -> Planes:
    """The rule for convolutions. `outputs` and `columns` are the weight's axes of output and input channels."""
    x, weight, bias, transposed, groups = (call.args[i] for i in (0, 1, 2, 6, 8))
    call.without(weight, range(2, weight.ndim))
    result = _on(call.without(x, range(2, x.ndim)), 1)[1]
    output_axis, input_axis = (1, 0) if transposed else (0, 1)
    inputs = call.along(x, 1)
    outputs = call.along(weight, output_axis)
    columns = call.along(weight, input_axis)
    depthwise = groups > 1 and groups == x.shape[1]  # each output is removed or added with its input
    if transposed and groups > 1:  # the graph has joined this layer's neurons to its weight
        slot = call.graph.whole_slot(columns.labels)
        if not slot or not (neurons := call.graph.slot(slot.tensor, NEURONS)):
            return unknown(call)
        if depthwise:
            call.pin([outputs], "is depthwise")
        outputs = Plane((1,), neurons.labels)
        call.graph.join(inputs.labels, columns.labels)
        call.read(columns, inputs)
    elif depthwise:
        call.graph.join(outputs.labels.reshape(groups, -1), inputs.labels[:, None])
        call.pin([columns], "is depthwise")
    else:  # the groups share the weight's columns, so a unit has an input channel in each
        call.graph.join(inputs.labels.reshape(groups, -1), columns.labels, reason=call.reason() if groups > 1 else "")
        call.graph.equal_pieces(outputs.labels.reshape(groups, -1), call.reason())
        call.read(columns, inputs)
    if bias is not None:
        call.graph.join(outputs.labels, call.along(bias, 0).labels)
    return [*result, produced(outputs)._replace(dims=(1,))]
