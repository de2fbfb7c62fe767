"""Recurrent layers and packed sequences. These rules cover a whole torch function, since its ops vary by backend."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from wlab.surgery.tracing.graph import NEURONS
from wlab.surgery.tracing.planes import Plane, Planes
from wlab.surgery.tracing.rules.call import Call, Operand, Rule, unknown


def weights_of(call: Call) -> list[Tensor]:
    """For each layer and direction: the input weights, the hidden weights, and any biases."""
    if call.name.endswith("cell"):
        return [tensor for tensor in call.args[2:] if tensor is not None]
    return list(call.args[2 if isinstance(call.args[3], bool) else 3])  # a packed sequence has one argument more


def flops(call: Call) -> list[tuple[int, Tensor]]:
    """The FLOPs of each weight matrix."""
    if "packed" in call.name or "padded" in call.name:
        return []
    return [(2 * call.x.shape[:-1].numel() * w.numel(), w) for w in weights_of(call) if w.ndim == 2]


def _recurrent(call: Call) -> Planes:
    """The rule for RNNs and their cells. A neuron is one hidden index across all gates, layers and directions."""
    weights, graph = weights_of(call), call.graph
    first = graph.whole_slot(call.along(weights[0], 0).labels)
    if not first or not (slot := graph.slot(first.tensor, NEURONS)):
        return unknown(call)
    last = call.x.ndim - 1
    call.without(call.x, range(last))
    hidden = Plane((last,), slot.labels, slot.labels)
    directions = call.out.shape[-1] // slot.size
    output = hidden.take(last, np.tile(np.arange(slot.size), directions))
    for weight in weights:
        graph.join(call.along(weight, 0).labels.reshape(-1, slot.size), slot.labels)
    for i, matrix in enumerate(weight for weight in weights if weight.ndim == 2):
        if i % 2:  # weight_hh
            read = hidden
        elif i < 2 * directions:  # weight_ih of the first layer
            read = call.along(call.x, last)
        else:
            read = output
        graph.join(call.along(matrix, 1).labels, read.labels)
        call.read(call.along(matrix, 1), read)
    states = call.inputs[1 : len(call.inputs) - len(weights)]
    for state in states:
        if state.is_floating_point():
            call.merge([Operand([slot.size], [hidden._replace(dims=(0,))]), call.operand(state)])
    for state in call.outputs[1:]:
        call.label(state, [hidden._replace(dims=(state.ndim - 1,))])
    return [output]


def _packing(call: Call) -> Planes:
    added = call.out.ndim - call.x.ndim
    sequence_axes = [0, 1] if added < 0 else [0]  # packing merges the batch and time axes into one
    return [plane.moved(lambda d: d + added) for plane in call.without(call.x, sequence_axes)]


_KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
FUNCTIONS: dict[Any, Rule] = {
    **{getattr(torch, kind + suffix): _recurrent for kind in _KINDS for suffix in ("", "_cell")},
    torch._pack_padded_sequence: _packing,
    torch._pad_packed_sequence: _packing,
}
