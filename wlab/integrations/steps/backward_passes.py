"""The backward passes that lead up to an optimizer's update, and how they add up to one step."""

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from wlab.engine.api import Batch, Forward, TokenPass, join_results
from wlab.surgery.optimizers.combined import trained_by
from wlab.surgery.sharding.shards import local


@dataclass(eq=False)
class BackwardPass:
    result: Forward  # its loss is the value that was backpropagated
    batch: Batch | None = None  # None if no forward pass of the run's model came before it
    obeys: bool = True  # no denied sample and no outdated label is in it
    is_new_batch: bool = False
    is_skipped: bool = False  # by `--skip-batches`
    is_batch_mean: bool = False  # the value is a torch loss's mean, which the loop has not divided
    first_input: "weakref.ref[Tensor] | None" = None
    scaled: bool = False  # by a GradScaler
    tokens: TokenPass | None = None
    terms: dict[str, Tensor] | None = None  # of its loss
    pixels: Tensor | None = None  # the counts of a segmentation
    used: bool = False  # by an update
    is_main_loss: bool = False  # and by one of the main optimizer

    def repeats(self, other: "BackwardPass") -> bool:
        inputs = [ref and ref() for ref in (self.first_input, other.first_input)]
        is_another_batch = self.is_new_batch and self.batch is not None and self.batch.ids is not None
        return inputs[0] is not None and inputs[0] is inputs[1] and not is_another_batch


def total_loss(passes: list[BackwardPass]) -> Tensor:
    first, *others = (each.result.loss for each in passes)
    return torch.stack([loss.to(first.device).float() for loss in (first, *others)]).sum() if others else first


def mean_terms(passes: list[BackwardPass]) -> dict[str, Tensor] | None:
    found = [each.terms for each in passes if each.terms]
    if len(found) < 2:
        return found[0] if found else None
    names = dict.fromkeys(name for terms in found for name in terms)
    return {name: torch.stack([terms[name] for terms in found if name in terms]).mean() for name in names}


def join(passes: list[BackwardPass], epoch: int, *, averages: bool) -> tuple[Batch, Forward]:
    """A step's samples and their results. Its loss is the sum of what was backpropagated.

    With `averages`, it is the mean if the loop has accumulated the means of several batches without dividing them.
    """
    if len(passes) == 1 and (only := passes[0].batch):
        return Batch(only.data, only.ids, only.size, epoch, parts=[only]), passes[0].result
    by_batch: list[list[BackwardPass]] = []
    for each in passes:
        if each.batch and (each.is_new_batch or not by_batch):
            by_batch.append([each])
        elif each.batch:
            by_batch[-1].append(each)
    if not by_batch:
        return Batch(((), {}, None), None, 0, epoch), Forward(total_loss(passes), None, None, None)
    # Of several passes over one batch, the first that has results speaks for it.
    chosen = [max(same, key=lambda p: (p.result.output is not None, p.result.losses is not None)) for same in by_batch]
    batches, results = [each.batch for each in chosen if each.batch], [each.result for each in chosen]
    if len({result.sample_loss for result in results}) > 1:
        results = [_with_losses(result) for result in results]
    if len({tuple(value is None for value in result) for result in results}) > 1:
        results = [Forward(result.loss, None, None, None) for result in results]
    result = join_results(results, batches)
    if not (averages and len(chosen) == len(passes) and all(each.is_batch_mean for each in passes)):
        result = result._replace(loss=total_loss(passes))
    ids = [batch.ids for batch in batches if batch.ids is not None]
    all_ids = None
    if len(ids) == len(batches):
        all_ids = ids[0] if len(ids) == 1 else np.concatenate(ids)
    size = sum(batch.size for batch in batches)
    return Batch(batches[-1].data, all_ids, size, epoch, parts=[each.batch for each in passes if each.batch]), result


def _with_losses(result: Forward) -> Forward:
    if result.sample_loss is None:
        return result
    return result._replace(losses=result.sample_loss(result.output, result.target), sample_loss=None)


class PendingPasses:
    """The backward passes whose gradients are in an optimizer's parameters."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.passes: list[BackwardPass] = []
        self.has_gradients = False
        # A parameter, and its gradient's version after the last pass.
        self._last_gradient: tuple[Tensor, int] | None = None
        self._before: list[tuple[int, int]] | None = None
        self._cleared: list[BackwardPass] = []

    def before_backward(self, *, may_be_anothers: bool) -> None:
        self._cleared = []
        if self.passes and self._were_zeroed():
            self._cleared, self.passes = self.passes, []
        self._before = self._versions() if may_be_anothers else None

    def after_backward(self, new: BackwardPass) -> None:
        if self._before is not None and self._before == self._versions():
            return
        if self._cleared and new.repeats(self._cleared[-1]):
            # As in SAM, whose second pass is at perturbed weights. The step's loss is that of the first.
            self.passes = self._cleared
            self.passes[-1].obeys &= new.obeys
        else:
            self.passes.append(new)
        self._cleared = []
        self._last_gradient = self._last_with_gradient()
        self.has_gradients = self._last_gradient is not None

    def _last_with_gradient(self) -> tuple[Tensor, int] | None:
        for group in reversed(self.optimizer.param_groups):
            for parameter in reversed(group["params"]):
                if (gradient := parameter.grad) is not None:
                    return parameter, gradient._version
        return None

    def take(self) -> list[BackwardPass]:
        passes, self.passes = self.passes, []
        for each in passes:
            each.used = True
        return passes

    def _versions(self) -> list[tuple[int, int]]:
        return [(id(p.grad), p.grad._version) for p in trained_by(self.optimizer) if p.grad is not None]

    def _were_zeroed(self) -> bool:
        if self._last_gradient is None:  # FSDP keeps the gradients elsewhere until the last pass
            return False
        parameter, version = self._last_gradient
        if parameter.grad is not None and parameter.grad._version == version:
            return False
        gradients = (local(p.grad) for p in trained_by(self.optimizer) if p.grad is not None)
        return not any((gradient._values() if gradient.is_sparse else gradient).any() for gradient in gradients)


class _Marker:
    """Lives as long as the autograd node that has it as a hook."""

    def __init__(self, graphs: "PendingGraphs", module: object) -> None:
        self._graphs, self.module, self.age = weakref.ref(graphs), module, 0

    def __call__(self, gradients: Any) -> None:
        if (graphs := self._graphs()) and not graphs.retaining:
            graphs.markers.discard(self)


class PendingGraphs:
    """The outputs that may still be backpropagated, as a GAN's fake batch is after the discriminator's update.

    An edit must wait for them, since it would change the weights that their graphs have saved.
    """

    def __init__(self) -> None:
        self.markers: weakref.WeakSet[_Marker] = weakref.WeakSet()
        self.retaining = False  # the current backward pass keeps its graph

    def add(self, module: object, outputs: list[Tensor]) -> None:
        if node := next((output.grad_fn for output in outputs if output.grad_fn is not None), None):
            marker = _Marker(self, module)
            node.register_prehook(marker)
            self.markers.add(marker)

    def exist(self, apart_from: object = None) -> bool:
        return any(marker.module is not apart_from for marker in self.markers)

    def count_step(self) -> None:
        """A graph that has outlasted a whole step will not be used any more."""
        for marker in list(self.markers):
            marker.age += 1
            if marker.age > 1:
                self.markers.discard(marker)
