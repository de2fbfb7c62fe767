"""Ops that work along some axes and leave the others alone: pooling, reductions and norms."""

import re

from wlab.surgery.tracing.planes import Planes
from wlab.surgery.tracing.rules.call import Call, Operand, dropped, rule, unknown
from wlab.surgery.tracing.rules.layout import pointwise

SPATIAL = re.compile(r"_?(?:(?:adaptive_)?(?:max|avg)_pool|upsample_\w*?|re\w+ion_pad)([123])d(?:_with_indices|_aa)?")
REDUCTIONS = "mean sum amax amin var std var_mean std_mean linalg_vector_norm logsumexp"


def spatial(call: Call) -> Planes:
    match = SPATIAL.fullmatch(call.name)
    assert match
    return call.without(call.x, range(-int(match[1]), 0))


@rule("roi_align roi_pool")
def pool_regions(call: Call) -> Planes:
    """torchvision's ops, which give a crop of every channel for each box."""
    call.pin(call.planes(call.inputs[1]), "uses it as coordinates")
    return call.without(call.x, [0, 2, 3])


@rule("roll flip cumsum cumprod tril triu")
def reorder(call: Call) -> Planes:
    dims = [-2, -1] if call.name.startswith("tri") else call.dims(2 if call.name == "roll" else 1)
    return call.without(call.x, dims)


@rule("max min argmax argmin")
def extreme(call: Call) -> Planes:
    if len(call.inputs) > 1:
        return pointwise(call)
    dims = call.dims()
    planes = call.without(call.x, dims, "picks from that axis by position")
    planes = planes if call.out.ndim == call.x.ndim else dropped(planes, dims)
    call.label(call.outputs[-1], planes)
    return planes


@rule("_softmax _safe_softmax _log_softmax")
def softmax(call: Call) -> Planes:
    (dim,) = call.dims()
    for plane in call.planes(call.x):
        if plane.dims == (dim,):
            call.pin([plane], "mixes the values along that axis", unless="sort")
        elif dim in plane.dims:
            call.collapse(plane, [dim])
    # Scores with no head axis come from single-head attention, whose values are not coupled to its queries and keys.
    return [plane for plane in call.planes(call.x) if plane.dims or call.x.ndim > 3]


@rule(REDUCTIONS)
def reduce(call: Call) -> Planes:
    if isinstance(call.arg(1), bool):  # var(x, unbiased)
        return unknown(call)
    if call.out.ndim == 0:  # a penalty on weights or activations works for any order and number of neurons
        return []
    dims = call.dims(2 if call.name == "linalg_vector_norm" else 1)
    keepdim = call.out.ndim == call.x.ndim
    result = []
    for plane in call.planes(call.x):
        if not set(plane.dims) & set(dims):
            result.append(plane)
        elif not set(plane.dims) <= set(dims):
            result.append(call.collapse(plane, dims))
        elif keepdim and plane.active and not plane.head:  # it will be broadcast back, as in a custom norm
            call.graph.normalised.append(plane.labels)
        else:
            for out in call.outputs:
                pin = (plane.labels, call.reason("reduces that axis"), "sort")
                call.known.pins_if_used.setdefault(id(out), []).append(pin)
    result = result if keepdim else dropped(result, dims)
    call.label(call.outputs[-1], result)
    return result


@rule(
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training _batch_norm_with_update "
    "_batch_norm_no_update cudnn_batch_norm miopen_batch_norm native_group_norm"
)
def channel_norm(call: Call) -> Planes:
    ones = (1,) * (call.x.ndim - 2)
    operands = [Operand(call.x.shape, call.without(call.x, [0, *range(2, call.x.ndim)]))]
    result = call.merge(operands + [Operand((*t.shape, *ones), call.planes(t)) for t in call.inputs[1:]])
    if call.name == "native_group_norm":
        for plane in result:
            call.graph.equal_pieces(plane.labels.reshape(call.args[6], -1), call.reason())
            call.graph.normalised.append(plane.labels)
    return result


@rule("native_layer_norm _fused_rms_norm")
def layer_norm(call: Call) -> Planes:
    result = pointwise(call)
    dims = set(range(call.x.ndim - len(call.args[1]), call.x.ndim))
    for plane in result:
        if set(plane.dims) <= dims:
            call.graph.normalised.append(plane.labels)
        elif set(plane.dims) & dims:
            call.collapse(plane, dims)
    return result
