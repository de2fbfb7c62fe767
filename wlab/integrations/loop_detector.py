"""Passes on what the patches see: to `RunOpener` until a run is open, and from then on to that run's `StepTracker`."""

import inspect
import traceback
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from wlab.engine.api import Call
from wlab.errors import UsageError, WlabError
from wlab.integrations.batches.batch_loop import BatchLoop
from wlab.integrations.checks.loop_checks import LoopChecks
from wlab.integrations.checks.short_run import ShortRun
from wlab.integrations.data.loaders import Loaders, SamplerProxy, TrackedLoader
from wlab.integrations.evaluation.evaluations import Evaluations
from wlab.integrations.evaluation.recorder import EvaluationRecorder
from wlab.integrations.loop_state import Registered, Scalers
from wlab.integrations.loss_ops import Loss
from wlab.integrations.notices import Notices, explain
from wlab.integrations.opening.discovery import Discovery
from wlab.integrations.opening.loop_run import LoopRun, Owner, Script, device_of
from wlab.integrations.opening.run_opener import RunOpener
from wlab.integrations.patches import END, SKIP, Patches
from wlab.integrations.steps.loop_optimizers import plain_optimizer
from wlab.integrations.steps.step_tracker import StepTracker
from wlab.launch.own_loop import OwnLoopLauncher
from wlab.surgery.layers import unwrap

MAX_RUNS = 32  # of one script. One that makes a model for every task or client would otherwise fill the disk
_TORCH_LOSSES = frozenset(getattr(nn, name) for name in nn.modules.loss.__all__ if "Linear" not in name)
_EVALUATION = "the figures of your script's evaluation"
_RECORDING = "`wlab eval`"
_OUTSIDE_THE_LOOP = "The script trains outside its loop over `run.batches`, so wlab detaches. The script runs on."
_CAPTURED = (
    "The script has captured its training step in a CUDA graph. wlab cannot see the replays of a graph, so it "
    "detaches, and freezes, denials and `wlab set lr` end here. The script runs on."
)


class LoopDetector:
    def __init__(
        self,
        launcher: OwnLoopLauncher,
        discovery: Discovery | None,
        notices: Notices,
        owner: Owner,
        short_run: ShortRun | None,
    ) -> None:
        """Without a `discovery`, it waits for `follow`. There is a `short_run` under `wlab check`."""
        self._short_run = short_run
        self._launcher, self._notices, self._owner = launcher, notices, owner
        self._loaders = Loaders()
        self._loaders.on_pass = self._pass_begins
        self._checks = LoopChecks(self._loaders, notices)
        self.patches = Patches(self)
        self._recorder, self._scalers, self.registered = EvaluationRecorder(self._loaders), Scalers(), Registered()
        self._script = Script(
            self._loaders, notices, owner, self.patches, self._recorder, self._scalers, self.registered
        )
        self._opener = RunOpener(launcher, discovery, self._script, self._opened)
        self.follow = self._opener.follow
        self._members: set[nn.Module] = set()
        self._other_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # that have been looked at
        self._has_new_optimizer = False
        self._scaler: Any = None  # the GradScaler that was last used
        self._listeners: tuple[bool, bool] = (False, False)  # of the current forward pass: training, and evaluation
        self.tracker: StepTracker | None = None
        self._evaluations: Evaluations | None = None

    @property
    def saw_training(self) -> bool:
        """Or has said why it could not follow it."""
        return self._opener.runs > 0 or self._opener.has_explained

    def _evaluation(self, method: Callable[..., Any], *args: Any) -> Any:
        return self._notices.attempt(_EVALUATION, method, *args)

    def _record(self, method: Callable[..., Any], *args: Any) -> None:
        self._notices.attempt(_RECORDING, method, *args)

    def batch_loop(self, model: nn.Module, optimizer: Optimizer, loader: DataLoader[Any]) -> BatchLoop:
        loop = BatchLoop(model, optimizer, loader, self._script)
        self._opener.drive(loop, model)
        return loop

    # Loaders

    def sampler_for(self, loader: DataLoader[Any], sampler: Any) -> SamplerProxy:
        return self._loaders.proxy(loader, sampler)

    def _pass_begins(self, tracked: TrackedLoader) -> None:
        if self.tracker:
            self.patches.tell(self.tracker.batch_filter.pass_begins, tracked)

    def before_fetch(self, proxy: SamplerProxy) -> object:
        """Returns END if the pass over the loader is to end here."""
        self._before_fetch(proxy)
        return END if self._short_run and self._short_run.ends_pass(proxy, self.tracker) else None

    def _before_fetch(self, proxy: SamplerProxy) -> None:
        if not (self.tracker and self._evaluations):
            return
        if not proxy.tracked.trains:
            self.tracker.run.step_hooks.timer.interrupt_cycle()
            self._evaluation(self._evaluations.before_fetch, proxy.tracked, proxy.fresh)
            self.tracker.answer_while_idle()
            return
        if self._evaluations.is_under_way or self._recorder.is_under_way:
            self._end_evaluations()
        self.tracker.boundary()
        if self.tracker:
            self.tracker.run.step_hooks.timer.loading()

    def _end_evaluations(self) -> None:
        """Training goes on."""
        if self._recorder.is_under_way:
            self._record(self._recorder.end_round)
        if self.tracker and self._evaluations and self._evaluations.is_under_way:
            if self._evaluations.had_gradients:
                self.tracker.passes.forget()
            self._evaluation(self._evaluations.end_round)

    def fetched(self, proxy: SamplerProxy, data: Any) -> object:
        """Returns SKIP, or the batch that the loop gets in place of this one, or None for this one."""
        tracked, tracker, indices = proxy.tracked, self.tracker, proxy.take_ids()
        if tracker is None or tracked.trains:
            self._checks.fetched(proxy, indices)
        if tracker is None or not tracked.trains:
            tracked.has_ids &= indices is not None
            self._loaders.add(proxy, indices, data)
            return None
        if tracker.run.state.batches_to_skip and tracker.batch_filter.skips(proxy):
            return SKIP
        if proxy.fresh:
            tracker.new_pass()
        pairing = tracker.pairings.current
        if (given := (pairing.batches if pairing else tracker.batch_filter).hand_out(proxy, indices, data)) is None:
            return SKIP
        tracker.run.step_hooks.timer.loaded()
        if tracker.passes.blind:
            tracker.begin()
        return given[0]

    def fetch_failed(self, proxy: SamplerProxy, error: Exception) -> None:
        tracked = proxy.tracked
        if not isinstance(error, StopIteration):  # the user's loop may catch it and go on
            proxy.take_ids()
            return
        tracked.iterating, tracked.finished_a_pass = lambda: None, True
        if self._evaluations and self._evaluations.tracked is tracked and not tracked.held:
            self._evaluation(self._evaluations.end_pass)

    # The model

    def enters(self, module: nn.Module, args: Any, kwargs: Any) -> AbstractContextManager[Any] | None:
        """None for a module that is not the model's. Those that it calls come here in turn."""
        if type(module) in _TORCH_LOSSES or (
            module not in self._members and isinstance(module, DistributedDataParallel)
        ):
            return None
        if getattr(vars(module).get("forward"), "__name__", "") == "wrapped_forward":  # Lightning's way to its step
            return None
        inner = module if module in self._members or not module._modules else unwrap(module, checked=False)
        with_gradients = torch.is_grad_enabled() and not torch._C._is_tracing()
        if self._has_new_optimizer and with_gradients and self.tracker and self._is_next_model(inner):
            self._move_on("another model")
        if self.tracker and inner not in self._members:
            return self._enters_another(inner, args, kwargs)
        if self.tracker is None:
            if not self._opener.may_be_the_model(inner):
                return None
            if with_gradients and inner.training and self._recorder.is_under_way:
                self._end_evaluations()
            if with_gradients:
                self._opener.enters(Call.now(inner, args, kwargs, device_of(inner)), module)
            elif not torch._C._is_tracing():
                self._opener.enters_without_gradients(Call.now(inner, args, kwargs, device_of(inner)), module)
            if self.tracker is None or inner not in self._members:
                self._listeners = with_gradients and self.tracker is None, False
                if self.tracker is None and not (with_gradients and inner.training) and not torch._C._is_tracing():
                    self._record(self._recorder.enters, Call.now(inner, args, kwargs, device_of(inner)), inner, None)
                    self._checks.enters(Call.now(inner, args, kwargs, device_of(inner)), with_gradients)
                return nullcontext()
        if inner is not module and isinstance(module, nn.DataParallel):
            self.tracker.task.is_replicated = len(module.device_ids) > 1
        elif inner is not module and "_orig_mod" in module._modules and self.tracker.run.state.has("network"):
            self.tracker.run.state.network.compiled = True  # the run may have opened before this first call
        return self._enters_the_model(inner, args, kwargs, with_gradients=with_gradients)

    def _enters_the_model(
        self, module: nn.Module, args: Any, kwargs: Any, *, with_gradients: bool
    ) -> AbstractContextManager[Any]:
        tracker, evaluations = self.tracker, self._evaluations
        assert tracker and evaluations
        call = Call.now(module, args, kwargs, tracker.task.device)
        evaluating = evaluations.tracked is not None and not (with_gradients and module.training)
        self._listeners = with_gradients, evaluating
        if with_gradients and module.training and evaluations.tracked is None:
            self._checks.modes.trains = True
        elif not torch._C._is_tracing():
            self._checks.modes.trains |= with_gradients and module.training
            self._checks.enters(call, with_gradients)
        if (evaluating or not with_gradients) and tracker.main_run:
            self._record(self._recorder.enters, call, module, None)
        elif self._recorder.is_under_way:
            self._record(self._recorder.end_round)
        if evaluating:
            self._evaluation(evaluations.enters, None, call)
            evaluations.had_gradients |= with_gradients
        if not with_gradients:
            if self._recorder.is_under_way:
                tracker.run.step_hooks.timer.interrupt_cycle()
            if evaluating:
                return tracker.task.class_scores.capturing()
            tracker.answer_while_idle()
            return nullcontext()
        if evaluations.is_under_way and not evaluating:
            self._evaluation(evaluations.end_round)
        if module is not tracker.task.model and module not in tracker.task.examples:
            self._look_for_forward(tracker.task.model)
        return tracker.enters(call)

    def _enters_another(self, module: nn.Module, args: Any, kwargs: Any) -> AbstractContextManager[Any] | None:
        evaluations = self._evaluations
        if not (self.tracker and evaluations and evaluations.tracked) or (torch.is_grad_enabled() and module.training):
            return None
        if (name := self._evaluation(evaluations.copy_name, module)) is None:
            return None
        self._listeners = False, True
        call = Call.now(module, args, kwargs, self.tracker.task.device)
        if self.tracker.main_run and (original := evaluations.original_of(module)) is not None:
            self._record(self._recorder.enters, call, original, name)
        self._evaluation(evaluations.enters, name, call)
        return nullcontext()

    def _look_for_forward(self, model: nn.Module) -> None:
        """A loop may call `model.forward(x)`, and then it is the model's parts that show."""
        for root in (model, *model.children()):
            owner = next(kind for kind in type(root).__mro__ if "forward" in vars(kind))
            code = getattr(inspect.unwrap(vars(owner)["forward"]), "__code__", None)
            on_stack = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is code)
            if any(next(iter(frame.f_locals.values()), None) is root for frame in on_stack):
                self.patches.watch_forward(owner)

    def left(self, output: Any) -> None:
        training, evaluating = self._listeners
        if self._recorder.is_under_way:
            self._record(self._recorder.left, output)
        if evaluating and self._evaluations:
            self._evaluation(self._evaluations.left, output)
        if training and self.tracker:
            self.tracker.passes.left(output)
        elif training:
            self._opener.early.output = output

    def dict_returned(self, output: dict[Any, Any]) -> None:
        if self.tracker and torch.is_grad_enabled():
            self.tracker.passes.term_dicts.returned = output

    def loss(self, loss: Loss) -> None:
        if self._recorder.is_under_way:
            self._record(self._recorder.loss, loss)
        if self._evaluations and self._evaluations.tracked:
            self._evaluation(self._evaluations.loss, loss)
        self._checks.loss(loss)
        if loss.result.requires_grad:
            (self.tracker.passes if self.tracker else self._opener.early).loss(loss)

    # Gradients and updates

    def before_backward(self, loss: Tensor, retains_graph: bool, scaled: bool) -> object:
        if self._recorder.is_under_way:
            self._record(self._recorder.discard_round)
        if self.tracker is None:
            self._opener.at_backward()
        if (tracker := self.tracker) is None:
            if self._short_run and self._opener.has_explained:
                self._short_run.cannot_attach(self._opener.finding)
            return None
        if self._evaluations and self._evaluations.tracked:
            self._evaluations.discard()
            self._evaluations.had_gradients = False
        tracker.scaler = self._scaler
        if tracker.stale:
            tracker.passes.skip_backward()
            return SKIP
        tracker.before_backward(loss, retains_graph=retains_graph, scaled=scaled)
        self._checks.before_backward(loss)
        if self._short_run:
            self._short_run.before_backward(tracker)
        return None

    def after_backward(self) -> None:
        if self.tracker:
            self.tracker.after_backward()
            if self._checks.is_active:
                self._checks.after_backward()

    def optimizer_made(self, optimizer: Optimizer) -> None:
        self._opener.optimizer_made(optimizer)
        self._has_new_optimizer = self.tracker is not None
        self._other_modules.clear()

    def before_update(self, optimizer: Optimizer) -> None:
        if (tracker := self.tracker) is None or tracker.closed:
            return
        followed = tracker.optimizers.followed.get(optimizer)
        if (followed and followed.updating) or (followed is None and plain_optimizer(optimizer) is not optimizer):
            return  # LBFGS calls its closure again, or a subclass its parent's step; or it is a wrapper
        if tracker.is_driven and not tracker.is_in_loop:
            self._notices.warn(_OUTSIDE_THE_LOOP)
            self._owner.detach()
            self._opener.give_up()
        elif followed := tracker.optimizers.will_step(optimizer):
            self._checks.before_update(followed)
            tracker.before_update(followed)
        else:
            self._move_on("another model")

    def after_update(self, optimizer: Optimizer, around: list[Optimizer]) -> None:
        """`around` has the optimizers whose own steps this one is a part of."""
        if (tracker := self.tracker) is None:
            try:
                self._opener.after_update(optimizer, outermost=not around)
            finally:  # under --strict it raises
                if self._short_run and (self._opener.has_explained or self._opener.finding):
                    self._short_run.cannot_attach(self._opener.finding)
            return
        if optimizer not in around and (followed := tracker.optimizers.followed.get(optimizer)):
            was_checked = self._checks.is_active
            tracker.after_update(followed)
            if was_checked or self._checks.is_active:
                self._checks.after_update(followed, was_checked)
            if self._short_run:
                self._short_run.after_update(tracker)
        if not around:
            tracker.after_outermost_update()

    def scaler_used(self, scaler: Any) -> None:
        self._scalers.add(scaler)
        self._scaler = scaler

    def scaler_updated(self) -> None:
        if self.tracker:
            self.tracker.scaler_updated()

    def step_captured(self) -> None:
        """This comes ahead of the first replay, so the weights are still those of the last step that wlab saw."""
        self._opener.has_explained = True
        self._notices.warn(_CAPTURED)
        self._launcher.leave_ranks()
        self._owner.detach()
        self._opener.give_up()

    # From one run to the next

    def _opened(self, loop: LoopRun, called: nn.Module | None) -> None:
        self._members, self.tracker, self._evaluations = loop.members, loop.tracker, loop.evaluations
        self._has_new_optimizer, loop.tracker.end_evaluations = False, self._end_evaluations
        loop.evaluations.data_of = self._loaders.data_of
        loop.tracker.run.state.decoder.given = self._launcher.decode
        self._checks.opened(loop.tracker)
        self._owner.record({})
        if called is not None and called is not loop.tracker.task.model:
            self._look_for_forward(loop.tracker.task.model)

    def _is_next_model(self, module: nn.Module) -> bool:
        """Whether the script has left its model for this one, as for the next fold of a cross-validation."""
        assert self.tracker
        if module in self._other_modules or not module.training:
            return False
        self._other_modules.add(module)
        optimizers, model = self.tracker.optimizers, self.tracker.task.model
        new = [
            optimizer
            for optimizer in self._opener.optimizers.that_train(module)
            if optimizer not in optimizers.followed
        ]
        if new and module in self._members:
            return optimizers.has_other_parameters  # a new head, say
        if not new or not set(module.parameters()).isdisjoint(model.parameters()):
            return False
        return optimizers.main_is_gone or (type(module) is type(model) and optimizers.main_variable is None)

    def _move_on(self, what: str) -> None:
        assert self.tracker
        if self._opener.discovery is None or self._launcher.has_other_ranks or self._opener.runs == MAX_RUNS:
            limit = f" A script has at most {MAX_RUNS} runs." if self._opener.runs == MAX_RUNS else ""
            self._notices.warn(f"The loop has gone on with {what}, so wlab detaches.{limit}")
            self._owner.detach()
            self._opener.give_up()
            return
        self._notices.warn(f"The script has gone on with {what}, so this run ends and a new one starts.")
        optimizers, run = self.tracker.optimizers, self.tracker.main_run
        for optimizer in optimizers.followed:
            if optimizer not in optimizers.since_main:
                self._opener.optimizers.retire(optimizer)
        paused = run is not None and run.paused
        self.close_run()
        self._scalers.clear()
        self.registered.leave_run()
        self._launcher.start_another(paused=paused)

    def close_run(self, *, after_error: bool = False) -> None:
        tracker, evaluations = self.tracker, self._evaluations
        try:
            if evaluations:
                self._evaluation(evaluations.end_round)
            self._checks.closing()
            if self._short_run and tracker:
                self._short_run.closing(tracker)
        finally:
            self.tracker = self._evaluations = None
            self._members = set()
            try:
                if tracker:
                    tracker.close(after_error=after_error)
            finally:
                self._notices.use(None)

    def failed(self, error: Exception) -> None:
        """wlab's own code has raised. That ends the script only where the user asked for what cannot be done."""
        opening_failed = self.tracker is None and not self._opener.runs
        insisted = opening_failed and (self._launcher.resumes or isinstance(error, UsageError))
        lost = isinstance(error, WlabError) and error.code == "rank_lost" and not opening_failed
        if self._notices.strict or insisted or lost:
            raise error
        self._opener.has_explained = True
        what = "cannot attach" if opening_failed else "detaches, so freezes, denials, rules and `wlab set lr` end here"
        self._notices.warn(f"wlab {what}. The script runs on. {explain(error)}")
        self._launcher.leave_ranks()
        try:
            self._owner.detach()
        except Exception as second:
            self._notices.warn(f"The run could not be saved. {explain(second)}")
