"""Runs the model of a user's own loop on batches of its training data, for `wlab eval --origin train`."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from wlab.engine.api import Forward, RunBatch, scores_of
from wlab.errors import Refused
from wlab.integrations.data.class_gradients import log_probabilities
from wlab.integrations.data.fetched_batch import items_of, tensors_of
from wlab.integrations.data.sample_reader import SampleReader, cross_entropies
from wlab.integrations.loop_task import LoopTask
from wlab.surgery.layers import Ints


def _refusal(why: str) -> Refused:
    return Refused(f"wlab cannot score the training samples: {why}.", code="unsupported_by_run")


def runner(task: LoopTask, reader: SampleReader) -> RunBatch:
    if reader.passes_loaded_inputs is None:
        raise Refused(
            "wlab learns the task from your loop's first step. Take one with `wlab step`.", code="not_enough_data"
        )
    if list(task.examples) != [task.model]:
        raise _refusal("the loop calls parts of the model by themselves")
    if not reader.passes_loaded_inputs:
        raise _refusal("the loop changes a batch before the model gets it, which only the script can do")

    def run(data: Any, ids: Ints) -> Forward:
        target = task.place(task.split(data)[1])
        result = task.forward((*_arguments(task, data, len(ids)), target))
        scores = scores_of(result.output)
        if task.classes is None:
            return result
        if scores is None or not task.fits(scores) or not isinstance(target, Tensor):
            raise _refusal("the model does not return its class scores")
        if result.losses is None and not task.why_no_relabel:
            log_probability = log_probabilities(scores, probability=task.class_scores.probability)
            losses = cross_entropies(log_probability, target)
            return result._replace(loss=losses.mean(), losses=losses)
        return result

    return run


def _arguments(task: LoopTask, data: Any, size: int) -> tuple[Any, Any]:
    """Those of the call that wlab has kept, with this batch's tensors in the place of that batch's."""
    call, named, unused = task.examples[task.model], dict(items_of(data)), tensors_of(data)

    first_places = dict(zip(map(id, call.tensors), task.first_places))
    taken: dict[int, Tensor] = {}  # by those places

    def counterpart(old: Tensor, new: Tensor | None = None) -> Tensor:
        place = first_places[id(old)]
        if new is None and (new := taken.get(place)) is None:
            if old.shape[:1] != (task.example_size,):
                return old
            alike = (t for t in unused if t.numel() * len(old) == old.numel() * size)
            padded = (t for t in unused if t.ndim == old.ndim and t.dtype == old.dtype)
            if (new := next(alike, next(padded, None))) is None:
                raise _refusal("the model gets a tensor that the loop has computed")
        taken[place] = new
        unused[:] = [tensor for tensor in unused if tensor is not new]
        return new.to(old.device, old.dtype).reshape(new.shape if new.ndim == old.ndim else (size, *old.shape[1:]))

    by_name = {
        name: counterpart(old, named[name])
        for name, old in call.kwargs.items()
        if isinstance(old, Tensor) and isinstance(named.get(name), Tensor)
    }
    others = {name: value for name, value in call.kwargs.items() if name not in by_name}
    args, kwargs = tree_map_only(torch.Tensor, counterpart, (call.args, others))
    return args, kwargs | by_name
