"""Hears what the patches see. It opens the run when training starts, and from then on tells the escort."""

import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from wlab.engine.api import Run
from wlab.errors import Refused
from wlab.integrations import parallel_wrappers
from wlab.integrations.batch_filter import BatchFilter, fetch_batch
from wlab.integrations.discovery import Discovery, alive, plain_loader, plain_optimizer
from wlab.integrations.evaluations import Evaluations
from wlab.integrations.extra_optimizers import ExtraOptimizers
from wlab.integrations.loop_task import Call, LoopTask
from wlab.integrations.loss_ops import Loss
from wlab.integrations.sample_ids import SamplerProxy, TrackedLoader
from wlab.integrations.step_tracker import StepTracker
from wlab.integrations.weight_copies import ScriptVariables
from wlab.launch.own_loop import LoopObjects, OwnLoopLauncher
from wlab.surgery.layers import unwrap
from wlab.surgery.tracing.tracer import tensors_in

_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")  # its loop goes by len(loader), as Accelerate's does


class LoopDetector:
    def __init__(
        self,
        launcher: OwnLoopLauncher,
        discovery: Discovery | None,
        stop: Callable[[], object],
        log: Callable[..., None],
        detach: Callable[[], None],
    ) -> None:
        self._launcher, self._discovery, self._stop, self._log = launcher, discovery, stop, log
        self._detach = detach
        self._model: nn.Module | None = None
        self._members: set[nn.Module] = set()
        self._optimizer: Optimizer | None = None
        self._tracked: TrackedLoader | None = None
        self._early: list[Any] = []  # a forward pass and its losses, while it is unsure whether training has begun
        self._training = False  # of the forward pass at hand
        self.watch_forward: Callable[[type], object] = lambda owner: None
        self.tracker: StepTracker | None = None
        self.evaluations: Evaluations | None = None

    def follow(self, model: nn.Module, optimizer: Any, loader: Any) -> None:
        self._model, self._optimizer = unwrap(model), plain_optimizer(optimizer)
        self._members = set(self._model.modules())
        self._tracked = None if loader is None else TrackedLoader.of(plain_loader(loader))

    # Loaders

    def before_fetch(self, tracked: TrackedLoader) -> None:
        if (tracker := self.tracker) and self.evaluations:
            training = tracked is tracker.batch_filter.tracked
            self.evaluations.fetches(None if training else tracked)
            if training:
                tracker.boundary()
            elif isinstance(tracker.run, Run) and not tracker.begun:
                tracker.run.answer_reads()

    def fetch(self, sampler_proxy: SamplerProxy, original: Callable[[], Any]) -> Any:
        if (tracker := self.tracker) is None or sampler_proxy.tracked is not tracker.batch_filter.tracked:
            try:
                return fetch_batch(sampler_proxy, original)
            except StopIteration:
                self.evaluations.fetches(None) if self.evaluations and not sampler_proxy.tracked.held else None
                raise
        if sampler_proxy.fresh:
            tracker.new_pass()
        data = fetch_batch(sampler_proxy, original, tracker.batch_filter)
        tracker.run.step_hooks.timer.loaded()
        tracker.begin() if tracker.blind else None
        return data

    # The model

    def enters(self, module: nn.Module, args: Any, kwargs: Any) -> AbstractContextManager[Any] | None:
        """None for a module that is not the model's. Those that it calls come here in turn."""
        if isinstance(module, DistributedDataParallel):
            return None
        if self.tracker is None and self._discovery and next(module.parameters(), None) is None:
            return None
        inner = module if module in self._members or not module._modules else unwrap(module, checked=False)
        if (self._model is not None or not self._discovery) and inner not in self._members:
            return None
        if getattr(vars(module).get("forward"), "__name__", "") == "wrapped_forward":  # Lightning's way to its step
            return None
        self._training = torch.is_grad_enabled() and not torch._C._is_tracing()
        if not self._training:
            return nullcontext()
        device = self.tracker.task.device if self.tracker else _device(inner)
        call = Call.now(inner, args, kwargs, device)
        if self.tracker is None:
            self._early = [(call, module)]
            sure = self._model is not None or any(t.held and t.sampler_proxy() for t in TrackedLoader.every.values())
            if not (sure and module.training and self._open(call, module)):
                return nullcontext()
        assert self.tracker
        self._training = inner in self._members
        if self._training and inner is not self._model and inner not in self.tracker.task.examples:
            self._look_for_forward()
        return self.tracker.enters(call) if self._training else nullcontext()

    def _look_for_forward(self) -> None:
        """A loop may call `model.forward(x)`, and then it is the model's parts that show."""
        owner = next(kind for kind in type(self._model).__mro__ if "forward" in vars(kind))
        code = getattr(inspect.unwrap(vars(owner)["forward"]), "__code__", None)
        if any(frame.f_code is code for frame, _ in traceback.walk_stack(None)):
            self.watch_forward(owner)

    def left(self, output: Any) -> None:
        if self.tracker is None:
            self._early += [output] * self._training
        elif self._training:
            self.tracker.left(output)
        elif self.evaluations:
            self.evaluations.left(output)

    def loss(self, loss: Loss, result: Tensor) -> None:
        if self.tracker is None:
            self._early += [(loss, result)] * (1 < len(self._early) < 4)
        elif result.requires_grad:
            self.tracker.loss(loss, result)
        elif self.evaluations:
            self.evaluations.loss(loss, result)

    def backward(self, loss: Tensor) -> None:
        if self.tracker is None:
            early, self._early = self._early, []
            if not self._open(*(early[0] if len(early) > 1 else (None, None))):
                return
            assert self.tracker
            if len(early) > 1 and early[0][0].module in self._members:
                self.tracker.enters(early[0][0])
                self.tracker.left(early[1])
                for seen in early[2:]:
                    self.tracker.loss(*seen)
        self.tracker.backward(loss)

    # The optimizer

    def before_update(self, optimizer: Optimizer) -> None:
        if self.tracker and optimizer is self.tracker.optimizer:
            self.tracker.before_update()

    def after_update(self, optimizer: Optimizer) -> None:
        if self.tracker and optimizer is self.tracker.optimizer:
            self._others.stepped(None)
            self.tracker.after_update()
        elif (tracker := self.tracker) and plain_optimizer(optimizer) is optimizer:
            if what := self._others.stepped(optimizer):
                tracker.warn(f"The loop has gone on with {what}, so wlab detaches.")
                self._detach()
            elif not tracker.begun:  # the script is training something else, and commands need their turn
                tracker.due = True
                tracker.boundary()

    def scaler_updated(self) -> None:
        if self.tracker:
            self.tracker.scaler_updated()

    # Opening

    def _open(self, call: Call | None, called: nn.Module | None) -> bool:
        """Without a call, the forward pass was hidden in compiled code."""
        if self._model is None:
            if self._discovery is None or (optimizer := self._discovery.optimizer()) is None:
                return False
            model = self._discovery.model(optimizer, called)
            self._model, self._optimizer, self._members = model, optimizer, set(model.modules())
        if call and call.module not in self._members:
            return False
        if self._discovery:
            self._tracked = self._discovery.tracked(tensors_in((call.args, call.kwargs)) if call else [])
        assert self._optimizer
        self._early, tracked = [], self._tracked
        task, blind = LoopTask(self._model, _device(self._model)), call is None
        if call is None:
            if tracked is None or tracked.last is None:
                raise Refused(
                    "wlab saw a backward pass, but no call of the model and no batch to try it on.",
                    code="cannot_attach",
                )
            call = task.guess(tracked.last)
        size = tracked.held[0].size if tracked and tracked.held else call.size
        sharded = parallel_wrappers.is_sharded(self._model)
        if not sharded:
            task.learn(call, size)
        self._others = ExtraOptimizers(self._model, self._optimizer)
        found = LoopObjects(
            task=task,
            optimizer=self._optimizer,
            example_size=None if sharded else task.example_size,
            loader=tracked.loader if tracked else None,
            has_ids=tracked is None or tracked.has_ids,
            first_batch=tracked.last if tracked else None,
            batch_size=size,
            unsupported=self._others.unsupported,
            variables=ScriptVariables(),
        )
        run = self._launcher.open(found)
        state = run.state
        compiled = blind or (called is not None and any("_orig_mod" in m._modules for m in called.modules()))
        if compiled and not sharded:
            state.network.compiled = True
        if run.rank_sync:
            around = [ddp for ddp in alive(DistributedDataParallel) if self._members & set(ddp.modules())]
            run.rank_sync.after_resize = lambda: parallel_wrappers.rebuild(around)
        counts = run.rank_sync is not None or any(name in sys.modules for name in _LIGHTNING) or _accelerated(tracked)
        self.tracker = StepTracker(
            run, task, self._optimizer, BatchFilter(state, tracked, keeps_count=counts), self._stop
        )
        self.tracker.blind = blind
        self.evaluations = Evaluations(task, lambda metrics: self._log(metrics, own=True), lambda: state.train.in_order)
        self._log({})
        if call.module is not self._model:
            self._look_for_forward()
        return True


def _device(module: nn.Module) -> torch.device:
    return next((p.device for p in module.parameters()), torch.device("cpu"))


def _accelerated(tracked: TrackedLoader | None) -> bool:
    wrapped = getattr(sys.modules.get("accelerate.data_loader"), "DataLoaderShard", None)
    return bool(tracked and wrapped and any(plain_loader(outer) is tracked.loader for outer in alive(wrapped)))
