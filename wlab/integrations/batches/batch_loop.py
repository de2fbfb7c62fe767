"""`run.batches`: wlab makes the batches of a user's own loop, and the step boundary lies between two of them.

So the position in the data and the RNG state are parts of the run's state, and the loop can be made to retrain.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, DistributedSampler

from wlab.engine.api import Batch, BatchIterator, DataSource, Part, RNGPart, WorkerRun, launched_ranks
from wlab.integrations.batches.goals import AfterEpoch, Goal
from wlab.integrations.batches.positions import LoopPosition, StreamPosition
from wlab.integrations.batches.progress import Progress
from wlab.integrations.data.loaders import SamplerProxy
from wlab.integrations.loop_state import Registered, copied
from wlab.integrations.opening.discovery import alive
from wlab.integrations.opening.loop_run import LoopRun, Script, device_of
from wlab.integrations.steps.loop_optimizers import plain_optimizer
from wlab.integrations.steps.step_tracker import StepTracker
from wlab.surgery.rng import fork_rng
from wlab.surgery.rollback.transaction import Transaction

_OTHER_LOOP = (
    "The run goes on from a state that another loop over `run.batches` had. wlab cannot take the script to that loop, "
    "so the code between its loops runs at other steps than in an unbroken run. Use one loop, with `after_epoch`."
)


def why_not_rewindable(loader: DataLoader[Any]) -> str | None:
    source, on_ranks = DataSource.of_script(loader), launched_ranks()[1] > 1
    if source.stream and on_ranks:
        return "each rank has its own position in a stream"
    if source.stream and not hasattr(loader, "load_state_dict"):
        return f"the training data is {source.stream}. Give it to a StatefulDataLoader from torchdata"
    if on_ranks and (source.own_batches or not isinstance(source.sampler, DistributedSampler)):
        return "on several ranks, the loader needs a DistributedSampler"
    return None


class BatchLoop:
    def __init__(self, model: nn.Module, optimizer: Any, loader: DataLoader[Any], script: Script) -> None:
        self._loaders, self._patches, self._device = script.loaders, script.patches, device_of(model)
        self._proxy = SamplerProxy(script.loaders.track(loader), None, lambda tracked: None)
        self._position = _position_in(loader, model)
        self.batch_size = self._position.source.batch_size or 0  # on this rank; 0 if the loader's own code decides
        self.parts: dict[str, Part] = {"position": self._position, "random": RNGPart(self._device)}
        self._rewound: dict[str, Part] = self.parts | {"registered": script.registered, "scalers": script.scalers}
        _register_schedulers(script.registered, plain_optimizer(optimizer))
        self._progress, self._registered = Progress(), script.registered
        self._take_schedule_back: Callable[[], None] | None = None  # after a pass of the loop without an update
        script.registered.add("run.batches", self._progress)
        self._loops = 0  # how many the script has begun
        self._loop = self._progress.loop  # the one that the script is in
        self._is_new_loop = False  # it is not the first, and has not come to a boundary yet
        self._saved_in_epoch = -1  # for a new loop
        self.open_early: Callable[[Any], object] = lambda data: None  # opens the run, if the model takes this batch
        self._tracker: StepTracker | None = None
        self._before_first_batch: dict[str, Any] | None = None  # until the run is open
        self._after_first_boundary: dict[str, Any] | None = None  # while a first step is discarded
        self._batches_alone = 0  # given since wlab has detached
        self.epoch = 0

    @property
    def step(self) -> int:
        """It goes on counting when wlab has detached, since the loop must still come to its end."""
        if tracker := self._tracker:
            return tracker.run.state.step + self._batches_alone // tracker.matcher.batches_per_step
        return self._batches_alone

    @property
    def _live(self) -> StepTracker | None:
        return None if self._tracker is None or self._tracker.closed else self._tracker

    def iterate(self, goal: Goal, after_epoch: AfterEpoch) -> Iterator[Any]:
        tell, muted = self._patches.tell, self._patches.muted_call
        self._loops += 1
        if self._loops == 1:
            tell(self._begin, muted(self._load))
        else:
            self._begin_another(goal)
        try:
            while True:
                self._finish_epochs(self._position.epoch, after_epoch)  # so that the boundary saves what that does
                tell(self._boundary)
                self._finish_epochs(self._position.epoch, after_epoch)  # batches may have been skipped
                if self._ends(goal, self._position.epoch):
                    break
                if tracker := self._live:
                    tracker.is_at_boundary = False
                    tracker.run.step_hooks.timer.loading()
                batch = muted(self._load)
                self._finish_epochs(batch.epoch, after_epoch)  # only now does a stream show its end
                if self._ends(goal, batch.epoch):
                    break
                muted(self._position.consume, batch)
                given, step = tell(self._hand_out, batch), self.step
                yield given[0] if given else batch.data
                take_back, self._take_schedule_back = self._take_schedule_back, None
                if take_back and goal.steps is not None:  # or a schedule of so many steps would run out early
                    muted(take_back)
                if self._live is None and not self._patches.is_listening and self.step == step:
                    self._batches_alone += 1
        finally:
            muted(self._leave)  # not through `tell`, since a signal's exception would be lost here

    def _ends(self, goal: Goal, epoch: int) -> bool:
        """A trial goes past the goal, and comes back. The script may have no further loop to do that in."""
        self.epoch, tracker = epoch, self._live
        if not goal.is_reached(self.step, epoch):
            return False
        if tracker and tracker.main_run and (job := tracker.main_run.job):
            job.passed_end_of_loop = True
        return tracker is None or not (tracker.run.is_on_a_job or tracker.discards_step)

    def _finish_epochs(self, epoch: int, after_epoch: AfterEpoch) -> None:
        """Those before this one."""
        progress = self._progress
        while progress.finished_epochs < epoch:
            tracker = self._live
            if tracker and tracker.discards_step:
                return
            if after_epoch:
                self.epoch, was_at_boundary = progress.finished_epochs, bool(tracker and tracker.is_at_boundary)
                if tracker:
                    tracker.is_in_loop, tracker.is_at_boundary = True, False
                after_epoch()
                if tracker:
                    tracker.is_at_boundary = was_at_boundary
                    if not (tracker.due or tracker.begun):  # the boundary has passed
                        tracker.run.state.at_step_start["random"] = self.parts["random"].state_dict()
            progress.finished_epochs += 1

    def _begin_another(self, goal: Goal) -> None:
        """The script has run code of its own since its last loop, and nothing can make it do so again."""
        self._loop = self._progress.loop = [self._loops, *goal]
        self._is_new_loop = True
        if tracker := self._live:
            tracker.run.state.loop_began_at = self.step

    def _load(self) -> Batch:
        """An error in the dataset goes to the script, as a DataLoader's would."""
        position = self._position
        if tracker := self._tracker:
            size, denied = tracker.run.state.settings.batch_size, tracker.run.state.train.denied
        else:
            size, denied = max(1, self.batch_size) * position.ranks, np.zeros(position.source.size, dtype=bool)
        if position.source.plain:
            return position.next(size, denied)
        with fork_rng(device=self._device):
            return position.next(size, denied)

    def _hand_out(self, batch: Batch) -> tuple[Any] | None:
        self._proxy.tracked.held.clear()
        if (tracker := self._live) is None:
            self._loaders.add(self._proxy, batch.ids, batch.data)
            return None
        tracker.is_in_loop, tracker.update_left_out = True, self._hold_schedule
        given = tracker.batch_filter.hand_out(self._proxy, batch.ids, batch.data)
        tracker.run.step_hooks.timer.loaded()
        if tracker.passes.blind:
            tracker.begin()
        return given

    def _hold_schedule(self) -> None:
        self._take_schedule_back = self._registered.schedule_as_now()

    # The boundary

    def _boundary(self) -> None:
        if (tracker := self._live) is None or not tracker.due:
            return
        state = tracker.run.state
        tracker.end_evaluations()
        if self._after_first_boundary:
            self._load_states(self._after_first_boundary)
            self._after_first_boundary, tracker.due, tracker.discards_step = None, False, False
        else:
            state.at_step_start = {}
            self._save_for_a_new_loop(tracker)
            tracker.boundary(from_loop=True)
        self._check_loop(tracker)
        if isinstance(tracker.run, WorkerRun):
            tracker.run.seed_step(self._position.seed)
        state.at_step_start = {name: part.state_dict() for name, part in self.parts.items()}
        tracker.is_at_boundary = True

    def _save_for_a_new_loop(self, tracker: StepTracker) -> None:
        """So that going back within this loop need not retrain the one before. It saves at most once in an epoch."""
        is_due = self._is_new_loop and self._saved_in_epoch != self.epoch
        self._is_new_loop = False
        if is_due and tracker.main_run and tracker.run.state.settings.checkpoint_every:
            self._saved_in_epoch = self.epoch
            tracker.main_run.request_checkpoint()

    def _check_loop(self, tracker: StepTracker) -> None:
        """After a restore, an undo or a restart."""
        if self._progress.loop != self._loop:
            self._progress.loop = self._loop
            if tracker.main_run and not tracker.closed:
                tracker.main_run.history.log("warning", _OTHER_LOOP)

    def _leave(self) -> None:
        """What the script does after its loop is no part of the run."""
        if (tracker := self._live) is None:
            return
        state, tracker.is_in_loop = tracker.run.state, False
        if tracker.due:  # by `break`, after an update
            state.at_step_start = {name: part.state_dict() for name, part in self.parts.items()}
        elif not tracker.begun:
            tracker.is_at_boundary = True

    # Opening the run. That needs a call of the model, which the script may have to show first.

    def _begin(self, first: Batch) -> None:
        self._loaders.add(self._proxy, first.ids, first.data)
        self.open_early(first.data)
        self._proxy.tracked.held.clear()
        if self._tracker is None:
            self._before_first_batch = self._states()

    @contextmanager
    def opening(self) -> Iterator[Callable[[LoopRun], None]]:
        """Gives a function to call with the open run. In a first step, the run opens as if ahead of that."""
        before, self._before_first_batch = self._before_first_batch, None
        in_step = self._states() if before else None
        if before:
            self._load_states(before)

        def opened(loop: LoopRun) -> None:
            tracker = self._tracker = loop.tracker
            tracker.is_driven = True
            if before is None or in_step is None:
                self._check_loop(tracker)
                return
            state, revision = tracker.run.state, tracker.run.state.revision
            tracker.is_in_loop = True
            was_resumed = loop.boundary_changes_weights()
            if was_resumed or revision != state.revision or tracker.run.is_on_a_job or tracker.run.rank_sync:
                self._after_first_boundary, tracker.discards_step = self._states(), True
            state.at_step_start = {name: part.state_dict() for name, part in self.parts.items()}
            if not tracker.discards_step:
                self._load_states(in_step)

        try:
            yield opened
        finally:
            if self._tracker is None and in_step:
                self._before_first_batch = before
                self._load_states(in_step)

    def _states(self) -> dict[str, Any]:
        return {name: copied(part.state_dict()) for name, part in self._rewound.items()}

    def _load_states(self, states: dict[str, Any]) -> None:
        with Transaction() as tx:
            for name, part in self._rewound.items():
                part.load_state_dict(states[name], tx)


def _position_in(loader: DataLoader[Any], model: nn.Module) -> BatchIterator:
    source = DataSource.of_script(loader)
    seed = (loader.generator or torch.default_generator).initial_seed() % 2**63
    if source.stream:
        return StreamPosition(source, seed, loader)
    has_norm = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())
    position = LoopPosition(source, seed, smallest_batch=2 if has_norm else 1)
    position.rank, position.ranks = launched_ranks()
    return position


def _register_schedulers(registered: Registered, optimizer: Any) -> None:
    """A scheduler that the script has forgotten would move on while the run goes back."""
    registered.has_schedule, registered.groups = True, lambda: optimizer.param_groups
    found = [s for s in alive(LRScheduler) if "optimizer" in vars(s) and plain_optimizer(s.optimizer) is optimizer]
    inner = [part for scheduler in found for part in vars(scheduler).get("_schedulers", ())]
    for scheduler in found:
        if not any(scheduler is other for other in (*inner, *registered.objects.values())):
            name = type(scheduler).__name__
            registered.add(f"{name} {sum(known.startswith(name) for known in registered.objects)}", scheduler)
