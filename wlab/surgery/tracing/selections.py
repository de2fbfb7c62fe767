"""Recognises the ops by which a model chooses among its results, as a detector's threshold and NMS do."""

import os
import sys
import traceback
from collections.abc import Sequence

import torch
from torch import Tensor

from wlab.frames import PACKAGE

# Their results, or the path that the code takes after them, have a size that depends on the values of their inputs.
_VARYING = frozenset("nonzero masked_select nms _unique2 unique_dim unique_consecutive _local_scalar_dense".split())
# Their floating-point inputs are the scores and the candidates.
SELECTING = frozenset("gt ge lt le topk sort argmax max nms index masked_select".split())
_TORCH = os.path.dirname(torch.__file__) + os.sep


def deciding_inputs(name: str, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """The inputs whose values decide the size of what follows this op."""
    if name == "index":
        return [index for index in inputs[1:] if index.dtype == torch.bool]
    return inputs if name in _VARYING else ()


def call_site(name: str) -> str:
    """Names an op by the line that called it, which is the same in every pass, however many times it runs."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not frame.f_code.co_filename.startswith((PACKAGE, _TORCH)):
            return f"`{name}` at {os.path.basename(frame.f_code.co_filename)}:{line}"
    return f"`{name}`"
