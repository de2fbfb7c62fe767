"""Opens a run for the objects of a user's own loop, with everything that follows the loop from then on."""

import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from wlab.engine.api import Call, Part, Run, ShardedRankSync
from wlab.errors import Refused
from wlab.integrations import parallel_wrappers
from wlab.integrations.data.batch_filter import BatchFilter
from wlab.integrations.data.batch_matcher import BatchMatcher
from wlab.integrations.data.loaders import Loaders, TrackedLoader, plain_loader
from wlab.integrations.evaluation import training_data
from wlab.integrations.evaluation.evaluations import Evaluations
from wlab.integrations.evaluation.recorder import EvaluationRecorder
from wlab.integrations.evaluation.repeating import SeenEvaluation
from wlab.integrations.loop_state import Registered, Scalers
from wlab.integrations.loop_task import LoopTask
from wlab.integrations.notices import Notices
from wlab.integrations.opening.batch_size import samples_in
from wlab.integrations.opening.discovery import Trained, alive
from wlab.integrations.patches import Patches
from wlab.integrations.steps.known_calls import KnownCalls
from wlab.integrations.steps.loop_optimizers import LoopOptimizers
from wlab.integrations.steps.step_tracker import StepTracker
from wlab.integrations.trials.pairing import Pairings
from wlab.integrations.variables import ScriptVariables
from wlab.launch.own_loop import LoopObjects, OwnLoopLauncher
from wlab.surgery.isolation import keeping_graphs_valid
from wlab.surgery.network import Network
from wlab.surgery.sharding.network import ShardedNetwork, why_unsupported
from wlab.surgery.sharding.units import Units, units_of

_LIGHTNING_LOOPS = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")
_LAYERS = "layers, edits of weights and checkpoints"


class Owner(NamedTuple):
    """What a run calls of its attachment."""

    stopped: Callable[[], None]
    record: Callable[..., None]
    detach: Callable[[], None]
    logs_its_own: Callable[[str, float | None], bool]


class Script(NamedTuple):
    """What wlab keeps of a script from before its run opens."""

    loaders: Loaders
    notices: Notices
    owner: Owner
    patches: Patches
    recorder: EvaluationRecorder
    scalers: Scalers
    registered: Registered


class LoopParts(NamedTuple):
    """What a loop over `run.batches` adds to its run."""

    parts: dict[str, Part]
    batch_size: int  # on this rank, or 0


def device_of(module: nn.Module) -> torch.device:
    return next((parameter.device for parameter in module.parameters()), torch.device("cpu"))


class LoopRun:
    def __init__(
        self,
        launcher: OwnLoopLauncher,
        trained: Trained,
        script: Script,
        tracked: TrackedLoader | None,
        calls: list[tuple[Call, nn.Module]],
        loop_parts: LoopParts,
        *,
        steps_taken: int,
        provisional: bool,
    ) -> None:
        """Each call comes with the module as it was called. There is none if compiled code has hidden them.

        `provisional` calls did not come from the loop's training, and give way to the first that do.
        """
        loaders, notices, owner, registered = script.loaders, script.notices, script.owner, script.registered
        model, self._resumes = trained.model, launcher.resumes
        self.members = set(model.modules())
        task = LoopTask(model, device_of(model))
        optimizers = LoopOptimizers(trained.optimizers, model, main_is_named=trained.main_is_named)
        first_batch = tracked.held[0] if tracked and tracked.held else None
        if first_batch:
            task.label_column.guess(first_batch)
        examples = [call for call, _ in calls] or [_guess_call(task, loaders, tracked)]
        size = first_batch.size if first_batch else samples_in(task, examples[0])
        network, why_no_network = _network_or_reason(task, optimizers, examples, size, notices)
        if network:
            network.compiled |= not calls or any("_orig_mod" in m._modules for _, c in calls for m in c.modules())
        # The search takes gradients through the model's outputs, which FSDP would take for the backward pass.
        may_search = network is not None and not network.compiled and not isinstance(network, ShardedNetwork)
        task.class_scores.searching = bool(first_batch and first_batch.columns and may_search)
        network = launcher.join_ranks(network, is_sharded=bool(units_of(model)))
        known_calls = KnownCalls(task, network)
        if provisional:
            known_calls.provisional.update(task.examples)
        registered.groups = lambda: optimizers.combined().param_groups
        parts: dict[str, Part] = {
            "labels": task,
            "calls": known_calls,
            "scalers": script.scalers,
            "registered": registered,
        }
        run = launcher.open(
            LoopObjects(
                task=task,
                main_optimizer=lambda: optimizers.main.optimizer,
                network=network,
                why_no_network=why_no_network,
                loader=tracked.loader if tracked else None,
                has_ids=tracked is None or tracked.has_ids,
                has_labels=task.label_column.key is not None,
                parts=parts | loop_parts.parts,
                batch_size=loop_parts.batch_size or size,
                steps_taken=steps_taken,
            )
        )
        notices.use(run if isinstance(run, Run) else None)
        run.step_hooks.attempt = notices.attempt
        run.state.decoder.variables = ScriptVariables()
        if isinstance(run.rank_sync, ShardedRankSync):
            run.rank_sync.attempt = notices.attempt
        if run.rank_sync:
            wrappers = [ddp for ddp in alive(DistributedDataParallel) if not self.members.isdisjoint(ddp.modules())]
            run.rank_sync.after_resize = partial(parallel_wrappers.rebuild, wrappers)
        registered.on_change = lambda: setattr(run.state.schedule, "is_saved", registered.has_schedule)
        registered.on_change()
        counts = _is_in_lightnings_loop() or _is_accelerates(tracked)
        batch_filter = BatchFilter(
            run.state, task, loaders, tracked, notices, counts_batches=counts, on_ranks=bool(run.rank_sync)
        )
        matcher = BatchMatcher(batch_filter, loaders)
        pairings = Pairings(run.state, optimizers, matcher, loaders, script.patches)
        self.tracker = tracker = StepTracker(
            run, task, optimizers, matcher, known_calls, pairings, notices, owner.stopped
        )
        passes = tracker.passes
        passes.blind = not calls or (provisional and bool(loop_parts.parts))
        record = partial(owner.record, own=True)
        self.evaluations = Evaluations(run.state, task, passes.reader, passes.training_loss, notices, record)
        script.recorder.keep_only(self.members)
        if isinstance(run, Run):
            seen = SeenEvaluation(run.state, task, script.recorder, self.evaluations, owner.logs_its_own)
            run.evaluate_as(seen, lambda: training_data.runner(task, passes.reader))

    def boundary_changes_weights(self) -> bool:
        """The first boundary of a run that was opened after a forward pass."""
        changes: list[Any] = []
        listeners = self.tracker.run.state.change_listeners
        listeners.append(changes.append)
        try:
            with keeping_graphs_valid(self.tracker.task.model):
                self.tracker.boundary(from_loop=True)
        finally:
            listeners.remove(changes.append)
        return self._resumes or any(change is None or change.row.is_weights for change in changes)


def _guess_call(task: LoopTask, loaders: Loaders, tracked: TrackedLoader | None) -> Call:
    if loaders.newest is None or loaders.newest[0] is not tracked:
        raise Refused(
            "wlab saw a backward pass, but no call of the model and no batch to try it on.", code="cannot_attach"
        )
    return task.guess(loaders.newest_data)


def _network_or_reason(
    task: LoopTask, optimizers: LoopOptimizers, calls: list[Call], size: int, notices: Notices
) -> tuple[Network | None, str]:
    """The reason is the one to give if the run has no network."""
    if parallel_wrappers.is_under_fsdp1(task.model):
        return None, "wlab cannot reach the weights under FSDP1, but only under `fully_shard`"
    if not units_of(task.model):
        return notices.attempt(_LAYERS, _network, task, optimizers, calls, size), "wlab cannot trace the model"
    units = Units(task.model)
    if reason := why_unsupported(units, optimizers.combined()):
        return None, reason
    network = notices.attempt(_LAYERS, _sharded_network, task, optimizers, calls, size, units)
    return network, "wlab cannot trace the model, or the ranks under FSDP have different ones"


def _learn(task: LoopTask, calls: list[Call], size: int) -> None:
    for call in calls:
        task.learn(call, size if len(calls) == 1 else call.size)


def _sharded_network(task: LoopTask, optimizers: LoopOptimizers, calls: list[Call], size: int, units: Units) -> Network:
    with units.with_placeholders():
        _learn(task, calls, size)
    return ShardedNetwork(task.model, optimizers.combined(), task.example, task.device, task.example_size, units)


def _network(task: LoopTask, optimizers: LoopOptimizers, calls: list[Call], size: int) -> Network:
    _learn(task, calls, size)
    return Network(task.model, optimizers.combined(), task.example, task.device, task.example_size, ScriptVariables())


def _is_in_lightnings_loop() -> bool:
    """A script may import Lightning, or use its modules, and still have a loop of its own."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(isinstance(name, str) and name.startswith(_LIGHTNING_LOOPS) for name in modules)


def _is_accelerates(tracked: TrackedLoader | None) -> bool:
    wrapper = getattr(sys.modules.get("accelerate.data_loader"), "DataLoaderShard", None)
    return bool(tracked and wrapper and any(plain_loader(outer) is tracked.original() for outer in alive(wrapper)))
