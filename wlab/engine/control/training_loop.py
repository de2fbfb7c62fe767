"""wlab's own training loop, on rank 0 and on the others."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from wlab.engine.control.debugger import Interrupted
from wlab.engine.control.run import Run
from wlab.engine.data.batches import Batch
from wlab.engine.distributed.worker_run import WorkerRun
from wlab.engine.training import micro_batches
from wlab.engine.training.task import Forward
from wlab.recipe.gradients import MicroBatchMean

AnyRun = Run | WorkerRun


def train(run: AnyRun) -> None:
    """Returns when the run is to end. The caller closes it."""
    while run.before_step():  # commands take effect here, and a pause waits here
        take_step(run)


def take_step(run: AnyRun) -> None:
    optimizer, recipe = run.state.optimizer, run.state.recipe
    try:
        if run.rank_sync:
            with run.rank_sync.averager.overlapping():
                batch, result = _passes(run)
        else:
            batch, result = _passes(run)
        run.before_update(batch, result)
        if run.rank_sync:
            run.rank_sync.average()
            run.step_hooks.gradients_ready()
            if run.rank_sync.judges_average:
                run.judge_average()
            if recipe.gradient_transform and recipe.micro_batches == 1:
                recipe.gradient_transform.apply()
            run.step_hooks.gradients_changed()
        if result and isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(_closure(run, batch, result.loss))
        else:
            optimizer.step()
    except (Exception, SystemExit, Interrupted) as error:  # the user's code, or a non-finite value: the run's fault
        run.abandon_step(error)
    else:
        run.after_step(batch)


def _passes(run: AnyRun) -> tuple[Batch, Forward | None]:
    batch = run.next_batch()
    run.state.optimizer.zero_grad()
    if run.rank_sync:
        run.rank_sync.averager.expect(batch.size)
    if not batch.size:  # a short batch may leave a rank without samples
        return batch, None
    with run.step_hooks.measured():
        return batch, _gradients(run, batch)


def _gradients(run: AnyRun, batch: Batch) -> Forward:
    """The forward and the backward pass, and what the recipe does to the gradients of each micro-batch."""
    recipe = run.state.recipe
    if recipe.gradient_transform is None or (run.rank_sync and recipe.micro_batches == 1):
        result = _forward(run, batch)
        result.loss.backward()
        return result
    mean = MicroBatchMean(recipe.gradient_transform, partial(_before_clipping, run))
    parts = micro_batches.of(run.state, batch)
    results = []
    for part in parts:
        run.next_micro_batch(part)
        result = _forward(run, part)
        mean.backward(result.loss, part.size / batch.size)
        if len(parts) > 1 and run.state.network.compiled and not result.loss.is_cpu:
            result = tree_map_only(Tensor, lambda t: t.detach().clone(), result)  # CUDA graphs reuse their memory
        results.append(result)
    mean.finish()
    return micro_batches.join_results(results, parts)


def _forward(run: AnyRun, batch: Batch) -> Forward:
    result = run.state.task.forward(batch.data)
    if tokens := run.step_hooks.read_tokens(batch.data, result.loss, batch.ids, batch.size):
        run.step_hooks.tokens.append(tokens)
    run.before_backward(result.loss, batch)
    return result


def _before_clipping(run: AnyRun) -> None:
    """If each micro-batch is clipped on its own, the watchpoints test each, and grad-norm is that of the last."""
    run.step_hooks.gradients_ready()
    run.test_gradients(adds=True)


def _closure(run: AnyRun, batch: Batch, first: Tensor) -> Callable[[], Tensor]:
    """The closure for LBFGS. Its first call returns the loss that the NaN guard has already checked."""
    known = [first]

    def closure() -> Tensor:
        if known:
            return known.pop()
        run.state.optimizer.zero_grad()
        return _gradients(run, batch).loss

    return closure
