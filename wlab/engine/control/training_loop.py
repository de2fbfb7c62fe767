"""wlab's own training loop, on rank 0 and on the others."""

from collections.abc import Callable

import torch
from torch import Tensor

from wlab.engine.control.debugger import Interrupted
from wlab.engine.control.run import Run
from wlab.engine.data.batches import Batch
from wlab.engine.distributed.worker_run import Follower
from wlab.engine.training import micro_batches
from wlab.engine.training.task import Forward
from wlab.recipe.gradients import Mean

Boundary = Run | Follower


def train(run: Boundary) -> None:
    """Returns when the run is to end. The caller closes it."""
    while run.before_step():  # commands take effect here, and a pause waits here
        take_step(run)


def take_step(run: Boundary) -> None:
    optimizer, regimen = run.state.network.optimizer, run.state.regimen
    try:
        batch = run.next_batch()
        optimizer.zero_grad()
        result = _gradients(run, batch) if batch.size else None  # a short batch may leave a rank without samples
        run.before_update(batch, result)
        if run.team:
            run.team.average(batch.size)
            if regimen.shaping and regimen.micro_batches == 1:
                regimen.shaping.apply()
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
    task, regimen = run.state.task, run.state.regimen
    if regimen.shaping is None or (run.team and regimen.micro_batches == 1):
        result = task.forward(batch.data)
        result.loss.backward()
        return result
    mean, parts, results = Mean(regimen.shaping), micro_batches.of(run.state, batch), []
    for part in parts:
        run.next_part(part)
        results.append(task.forward(part.data))
        mean.backward(results[-1].loss, part.size / batch.size)
    mean.finish()
    return micro_batches.joined(results, parts)


def _closure(run: Boundary, batch: Batch, first: Tensor) -> Callable[[], Tensor]:
    """LBFGS asks for the loss again and again. Its first answer is the one that the guard has seen."""
    known = [first]

    def closure() -> Tensor:
        if known:
            return known.pop()
        run.state.network.optimizer.zero_grad()
        return _gradients(run, batch).loss

    return closure
