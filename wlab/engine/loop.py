"""wlab's own training loop."""

from collections.abc import Callable

import torch
from torch import Tensor

from wlab.engine import micro_batches
from wlab.engine.debugger import Interrupted
from wlab.engine.feed import Batch
from wlab.engine.run import Run
from wlab.engine.task import Forward
from wlab.recipe.gradients import Mean


def train(run: Run) -> None:
    """Returns when the run is to end. The caller closes it."""
    while run.before_step():  # commands take effect here, and a pause waits here
        take_step(run)


def take_step(run: Run) -> None:
    optimizer = run.state.network.optimizer
    try:
        batch = run.next_batch()
        optimizer.zero_grad()
        result = _gradients(run, batch)
        run.before_update(batch, result)
        if isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(_closure(run, batch, result.loss))
        else:
            optimizer.step()
    except (
        Exception,
        SystemExit,
        Interrupted,
    ) as error:  # the user's code, or a non-finite value: shown as the run's fault
        run.abandon_step(error)
    else:
        run.after_step(batch)


def _gradients(run: Run, batch: Batch) -> Forward:
    """The forward and the backward pass, and what the recipe does to the gradients."""
    task, shaping = run.state.task, run.state.regimen.shaping
    if shaping is None:
        result = task.forward(batch.data)
        result.loss.backward()
        return result
    mean, parts, results = Mean(shaping), micro_batches.of(run.state, batch), []
    for part in parts:
        run.debugger.next_part(part)
        results.append(task.forward(part.data))
        mean.backward(results[-1].loss, part.size / batch.size)
    mean.finish()
    return micro_batches.joined(results, parts)


def _closure(run: Run, batch: Batch, first: Tensor) -> Callable[[], Tensor]:
    """LBFGS asks for the loss again and again. Its first answer is the one that the guard has seen."""
    known = [first]

    def closure() -> Tensor:
        if known:
            return known.pop()
        run.state.network.optimizer.zero_grad()
        return _gradients(run, batch).loss

    return closure
