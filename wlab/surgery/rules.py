"""How labels pass through each ATen op. An op without a rule pins all that it touches."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wlab.frames import user_line
from wlab.surgery.graph import MIXED, Axis, Graph
from wlab.surgery.layers import Ints

Axes = dict[int, Axis]
Operand = tuple[Sequence[int], Axes]  # a shape, with 1 where it fixes no size, and its labelled axes


@dataclass
class Call:
    """One op, with the labels of its inputs. A rule returns the labels of its first output."""

    name: str
    args: Sequence[Any]
    inputs: list[Tensor]
    out: Tensor
    graph: Graph
    labels: dict[int, Axes]  # by id of tensor
    uniform: set[int]  # ids of tensors, such as dropout masks, that take their size from another and treat all alike

    @property
    def x(self) -> Tensor:
        return self.inputs[0]

    def arg(self, position: int, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) and self.args[position] is not None else default

    def axes(self, tensor: Tensor) -> Axes:
        return self.labels.get(id(tensor), {})

    def operand(self, tensor: Tensor) -> Operand:
        return ([1] * tensor.ndim if id(tensor) in self.uniform else tensor.shape), self.axes(tensor)

    def reason(self, what: str) -> str:
        return f"`{self.name}`{user_line()} {what}"

    def pin(self, axes: Iterable[Axis], what: str) -> None:
        for axis in axes:
            self.graph.pin(axis.labels, self.reason(what))

    def without(self, tensor: Tensor, dims: Iterable[int], what: str = "works along that axis") -> Axes:
        """Pin these axes of a tensor, and return the others."""
        gone = {d % max(tensor.ndim, 1) for d in dims}
        self.pin((axis for d, axis in self.axes(tensor).items() if d in gone), what)
        return {d: axis for d, axis in self.axes(tensor).items() if d not in gone}

    def along(self, tensor: Tensor, dim: int) -> Axis:
        return self.axes(tensor).get(dim) or self.graph.fixed(tensor.shape[dim], self.reason(_UNTRACED))

    def merge(self, operands: Sequence[Operand]) -> Axes:
        """Join the labels of operands that broadcast against each other."""
        rank = max(len(shape) for shape, _ in operands)
        merged: Axes = {}
        for dim in {d + rank - len(shape) for shape, axes in operands for d in axes}:
            sides = [(shape[d], axes.get(d)) for shape, axes in operands if (d := dim - rank + len(shape)) >= 0]
            size = max(size for size, _ in sides)
            self.pin((axis for n, axis in sides if axis and n != size), "broadcasts it")
            found = [axis for n, axis in sides if axis and n == size]
            if not found:
                continue
            for axis in found[1:]:
                self.graph.join(found[0].labels, axis.labels)
            active = [axis for axis in found if axis.sources is not None]
            sources = active[0].sources if active else None
            for axis in active[1:]:
                sources = np.where(sources == axis.sources, axis.sources, MIXED)  # type: ignore[arg-type]
            if size > 1 and any(n == size and axis is None for n, axis in sides):
                self.pin(found[:1], _UNTRACED)
                sources = None if sources is None else np.full(size, MIXED)
            merged[dim] = Axis((active or found)[0].labels, sources)
        return merged

    def read(self, weight: Axis, activation: Axis) -> None:
        """Note that a weight's axis is summed against an activation."""
        if slot := self.graph.whole_slot(weight.labels):
            earlier = self.graph.reads.setdefault(slot.start, activation)
            if earlier.sources is not None and not np.array_equal(earlier.sources, activation.sources):  # type: ignore[arg-type]
                self.graph.reads[slot.start] = Axis(earlier.labels, np.full(len(earlier.labels), MIXED))
        else:
            self.pin([weight], "uses a rearranged weight")


_UNTRACED = "ties it to values that no layer of the model controls"
Rule = Callable[[Call], Axes]
_RULES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def rule_for(name: str, op: Any) -> Rule:
    if name in _RULES:
        return _RULES[name]
    if _SPATIAL.fullmatch(name):
        return _spatial
    packet = getattr(torch.ops.aten, name, None)  # some in-place ops lack the tag that their plain form has
    overloads = [op] + ([getattr(packet, o) for o in packet.overloads()] if op._schema.is_mutable and packet else [])
    return _pointwise if any(torch.Tag.pointwise in o.tags for o in overloads) else unknown


def unknown(call: Call) -> Axes:
    for tensor in call.inputs:
        call.pin(call.axes(tensor).values(), "is an op that wlab cannot edit through")
    return {}


@_rule(
    "detach alias clone _to_copy lift_fresh bernoulli native_dropout hardswish hardsigmoid hardtanh gelu silu mish "
    "elu celu leaky_relu softplus log_sigmoid_forward rrelu_with_noise threshold hardshrink softshrink"
)
def _same(call: Call) -> Axes:
    return call.axes(call.x)


@_rule("_prelu_kernel copy")
def _pointwise(call: Call) -> Axes:
    return call.merge([call.operand(tensor) for tensor in call.inputs])


@_rule("view _unsafe_view _reshape_alias")
def _view(call: Call) -> Axes:
    before, after = ([1, *accumulate(t.shape, mul)] for t in (call.x, call.out))  # elements ahead of each axis
    result: Axes = {}
    for dim, axis in call.axes(call.x).items():
        # The output axes first..last are the fewest that hold this one.
        outer, upto = before[dim], before[dim + 1]
        first = max(d for d, n in enumerate(after) if outer % n == 0)
        last = min(d for d, n in enumerate(after) if n % upto == 0)
        if outer == upto:  # a width of 1 leaves no mark, so take the axis that begins where it did
            varying = [d for d, n in enumerate(after[:-1]) if n == outer][:1]
            index = np.zeros(call.out.shape[varying[0]] if varying else 0, dtype=np.int64)
        else:
            flat = np.tile(np.repeat(np.arange(len(axis.labels)), after[last] // upto), outer // after[first])
            block = flat.reshape(call.out.shape[first:last])
            varying = [first + d for d in range(block.ndim) if np.ptp(axis.labels[block], axis=d).any()]
            index = block[tuple(slice(None) if first + d in varying else 0 for d in range(block.ndim))]
        if len(varying) != 1:
            call.pin([axis], "splits that axis into several")
        elif varying[0] in result:
            call.pin([axis, result[varying[0]]], "folds that axis into another layer's")
        else:
            result[varying[0]] = _take(axis, index)
    return result


def _take(axis: Axis, index: Ints) -> Axis:
    return Axis(axis.labels[index], None if axis.sources is None else axis.sources[index])


@_rule("permute t transpose")
def _permute(call: Call) -> Axes:
    rank = max(call.x.ndim, 1)
    order = [d % rank for d in call.args[1]] if call.name == "permute" else list(range(rank))
    if call.name != "permute":
        a, b = call.arg(1, 0), call.arg(2, -1)
        order[a], order[b] = order[b], order[a]
    return {order.index(d): axis for d, axis in call.axes(call.x).items()}


@_rule("unsqueeze")
def _unsqueeze(call: Call) -> Axes:
    return _inserted(call.axes(call.x), call.args[1] % call.out.ndim)


def _inserted(axes: Axes, dim: int) -> Axes:
    return {d + (d >= dim): axis for d, axis in axes.items()}


def _dropped(axes: Axes, dims: Sequence[int]) -> Axes:
    return {d - sum(gone < d for gone in dims): axis for d, axis in axes.items() if d not in dims}


def _dims(call: Call, position: int = 1) -> list[int]:
    dims = call.arg(position, [])
    return [d % max(call.x.ndim, 1) for d in ([dims] if isinstance(dims, int) else dims or range(call.x.ndim))]


@_rule("squeeze select")
def _drop_axes(call: Call) -> Axes:
    dims = [d for d in _dims(call) if call.name == "select" or call.x.shape[d : d + 1] == (1,)]
    return _dropped(call.without(call.x, dims, "picks from that axis by position"), dims)


@_rule("slice constant_pad_nd as_strided")
def _resized(call: Call) -> Axes:
    x, out = call.x, call.out
    if x.ndim != out.ndim or (call.name == "as_strided" and (x.shape != out.shape or x.shape[2:].numel() > 1)):
        return unknown(call)  # as_strided is known only as global pooling uses it, to restate channels_last
    dims = [d for d in range(x.ndim) if x.shape[d] != out.shape[d]]
    if call.name == "constant_pad_nd":
        dims += [x.ndim - 1 - i // 2 for i, amount in enumerate(call.args[1]) if amount]
    return call.without(x, dims, "picks from that axis by position")


@_rule("expand repeat")
def _expand(call: Call) -> Axes:
    added = call.out.ndim - call.x.ndim
    return {
        d + added: _take(axis, np.arange(call.out.shape[d + added]) % len(axis.labels))
        for d, axis in call.axes(call.x).items()
    }


_SPATIAL = re.compile(r"_?(?:(?:adaptive_)?(?:max|avg)_pool|upsample_\w*?|re\w+ion_pad)([123])d(?:_with_indices|_aa)?")


def _spatial(call: Call) -> Axes:
    match = _SPATIAL.fullmatch(call.name)
    assert match
    return call.without(call.x, range(-int(match[1]), 0))


@_rule("_softmax _safe_softmax _log_softmax")
def _softmax(call: Call) -> Axes:
    call.without(call.x, _dims(call), "mixes the values along that axis")
    return call.axes(call.x)  # still labelled, so that being the model's output can be given as the better reason


@_rule("mean sum amax amin var std linalg_vector_norm")
def _reduce(call: Call) -> Axes:
    if isinstance(call.arg(1), bool):  # var(x, unbiased)
        return unknown(call)
    dims, axes = _dims(call, 2 if call.name == "linalg_vector_norm" else 1), call.axes(call.x)
    if call.out.ndim == 0:  # a penalty on weights or activations minds neither their order nor their number
        return {}
    if call.out.ndim != call.x.ndim or any(axes[d].sources is None for d in dims if d in axes):
        axes = call.without(call.x, dims, "reduces that axis")
    else:  # kept as an axis of size 1, to be broadcast back: a norm written by hand
        call.graph.normalised += [axes[d].labels for d in dims if d in axes]
        axes = {d: axis for d, axis in axes.items() if d not in dims}
    return axes if call.out.ndim == call.x.ndim else _dropped(axes, dims)


@_rule("cat stack")
def _cat(call: Call) -> Axes:
    dim = call.arg(1, 0) % call.out.ndim
    tensors = [t for t in call.inputs if t.numel()]
    if call.name == "stack":
        return _inserted(call.merge([call.operand(t) for t in tensors]), dim)
    result = call.merge(
        [(shape, {d: a for d, a in axes.items() if d != dim}) for shape, axes in map(call.operand, tensors)]
    )
    if any(dim in call.axes(t) for t in tensors):
        parts = [call.along(t, dim) for t in tensors]
        sources = [np.full(len(p.labels), MIXED) if p.sources is None else p.sources for p in parts]
        result[dim] = Axis(np.concatenate([p.labels for p in parts]), np.concatenate(sources))
    return result


def _produced(axis: Axis) -> Axis:
    """The axis of a product: where it comes from a weight, each index is a neuron's output."""
    return axis if axis.sources is not None else Axis(axis.labels, axis.labels)


@_rule("mm addmm bmm")
def _matmul(call: Call) -> Axes:
    left, right = call.inputs[-2:]
    rows, columns = left.ndim - 2, left.ndim - 1
    a, b = call.along(left, columns), call.along(right, rows)
    call.graph.join(a.labels, b.labels)
    if (a.sources is None) == (b.sources is None):
        call.pin([a], "sums it against something other than a layer's weight")
    else:
        call.read(*((a, b) if a.sources is None else (b, a)))
    result = call.merge([(t.shape[:rows], {d: x for d, x in call.axes(t).items() if d < rows}) for t in (left, right)])
    result |= {d: _produced(call.axes(t)[d]) for t, d in ((left, rows), (right, columns)) if d in call.axes(t)}
    return call.merge([(call.out.shape, result), call.operand(call.x)]) if call.name == "addmm" else result


@_rule("convolution")
def _convolution(call: Call) -> Axes:
    x, weight, bias, transposed, groups = (call.args[i] for i in (0, 1, 2, 6, 8))
    if transposed and groups > 1:
        return unknown(call)
    call.without(weight, range(2, weight.ndim))
    result = call.without(x, range(2, x.ndim))
    inputs, made, reads = call.along(x, 1), call.along(weight, int(transposed)), call.along(weight, 1 - transposed)
    by_group = made.labels.reshape(groups, -1)
    if groups > 1 and groups == x.shape[1]:  # depthwise: the outputs come and go with their input
        call.graph.join(by_group, inputs.labels[:, None])
        call.pin([reads], "is depthwise")
    else:  # groups stay equal, so a unit has one channel in each
        call.graph.join(inputs.labels.reshape(groups, -1), reads.labels)
        call.graph.join(by_group, by_group[0])
        call.read(reads, inputs)
    if bias is not None:
        call.graph.join(made.labels, call.along(bias, 0).labels)
    return result | {1: _produced(made)}


@_rule(
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training _batch_norm_with_update "
    "_batch_norm_no_update cudnn_batch_norm miopen_batch_norm native_group_norm"
)
def _channel_norm(call: Call) -> Axes:
    spatial = (1,) * (call.x.ndim - 2)
    operands: list[Operand] = [(call.x.shape, call.without(call.x, [0, *range(2, call.x.ndim)]))]
    result = call.merge(operands + [((*t.shape, *spatial), call.axes(t)) for t in call.inputs[1:]])
    if call.name == "native_group_norm" and 1 in result:
        by_group = result[1].labels.reshape(call.args[6], -1)
        call.graph.join(by_group, by_group[0])
        call.graph.normalised.append(result[1].labels)
    return result


@_rule("native_layer_norm _fused_rms_norm")
def _layer_norm(call: Call) -> Axes:
    result = _pointwise(call)
    call.graph.normalised += [axis.labels for d, axis in result.items() if d >= call.x.ndim - len(call.args[1])]
    return result


@_rule("embedding")
def _embedding(call: Call) -> Axes:
    axes = call.without(call.x, [0], "looks up that axis by position")
    return {call.out.ndim - 1: _produced(axes[1])} if 1 in axes else {}
