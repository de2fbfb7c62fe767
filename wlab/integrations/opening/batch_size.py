"""How many samples a call of the model has, in a loop without a DataLoader that could tell."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from wlab.engine.api import Call, scores_of
from wlab.integrations.loop_task import LoopTask
from wlab.integrations.parallel_wrappers import is_under_fsdp1
from wlab.surgery.isolation import preserve_state
from wlab.surgery.sharding.units import units_of


def samples_in(task: LoopTask, call: Call) -> int:
    """They are on the first axis, unless the model's recurrent and attention layers find them on the second."""
    first = next((tensor for tensor in call.tensors if tensor.ndim), None)
    layers = [module for module in call.module.modules() if isinstance(module, nn.RNNBase | nn.MultiheadAttention)]
    if not layers or first is None or first.is_nested or first.ndim not in (2, 3):
        return call.size
    if units_of(task.model) or is_under_fsdp1(task.model):  # an extra pass would need the other ranks
        return call.size
    sizes: set[int] = set()

    def note(layer: Any, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor) and args[0].ndim == 3:
            sizes.add(args[0].size(0 if layer.batch_first else 1))

    try:
        with ExitStack() as hooks, preserve_state(task.model, task.device), torch.no_grad():
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(note))
            scores = scores_of(task.run(call))
    except Exception:  # the user's model. `LoopTask.learn` runs it next, and reports that
        return call.size
    # A row of scores for each index of the first axis shows a layer that lacks `batch_first=True` by mistake.
    has_row_for_each = scores is not None and scores.ndim in (1, 2) and len(scores) == call.size
    return first.size(1) if sizes == {first.size(1)} and not has_row_for_each else call.size
