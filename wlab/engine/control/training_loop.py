"""wlab's own training loop, on rank 0 and on the others."""

from collections.abc import Callable

import torch
from torch import Tensor

from wlab.engine.control.debugger import Interrupted
from wlab.engine.control.run import Run
from wlab.engine.data.batches import Batch
from wlab.engine.distributed.worker_run import WorkerRun
from wlab.engine.training import micro_batches
from wlab.engine.training.task import Forward
from wlab.recipe.gradients import Mean

Boundary = Run | WorkerRun


def train(run: Boundary) -> None:
    """Returns when the run is to end. The caller closes it."""
    while run.before_step():  # commands take effect here, and a pause waits here
        take_step(run)


def take_step(run: Boundary) -> None:
    optimizer, active_recipe = run.state.network.optimizer, run.state.active_recipe
    try:
        batch = run.next_batch()
        optimizer.zero_grad()
        result = _gradients(run, batch) if batch.size else None  # a short batch may leave a rank without samples
        run.before_update(batch, result)
        if run.rank_sync:
            run.rank_sync.average(batch.size)
            if active_recipe.gradient_transform and active_recipe.micro_batches == 1:
                active_recipe.gradient_transform.apply()
        if result and isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(_closure(run, batch, result.loss))
        else:
            optimizer.step()
    except (Exception, SystemExit, Interrupted) as error:  # the user's code, or a non-finite value: the run's fault
        run.abandon_step(error)
    else:
        run.after_step(batch)


def _gradients(run: Boundary, batch: Batch) -> Forward:
    """The forward and the backward pass, and what the recipe does to the gradients of each micro-batch."""
    task, active_recipe = run.state.task, run.state.active_recipe
    if active_recipe.gradient_transform is None or (run.rank_sync and active_recipe.micro_batches == 1):
        result = task.forward(batch.data)
        result.loss.backward()
        return result
    mean, components, results = Mean(active_recipe.gradient_transform), micro_batches.of(run.state, batch), []
    for part in components:
        run.next_part(part)
        results.append(task.forward(part.data))
        mean.backward(results[-1].loss, part.size / batch.size)
    mean.finish()
    return micro_batches.joined(results, components)


def _closure(run: Boundary, batch: Batch, first: Tensor) -> Callable[[], Tensor]:
    """LBFGS asks for the loss again and again. Its first answer is the one that the guard has seen."""
    known = [first]

    def closure() -> Tensor:
        if known:
            return known.pop()
        run.state.network.optimizer.zero_grad()
        return _gradients(run, batch).loss

    return closure
