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

from wlab.engine.control.run import Run
from wlab.errors import Refused
from wlab.integrations import parallel_wrappers
from wlab.integrations.batch_filter import Supply, hand_out
from wlab.integrations.discovery import Discovery, alive, plain_loader, plain_optimizer
from wlab.integrations.evaluations import Evaluations
from wlab.integrations.extra_optimizers import Others
from wlab.integrations.loop_task import Call, LoopTask
from wlab.integrations.loss_ops import Loss
from wlab.integrations.opening import Venue
from wlab.integrations.sample_ids import Tagger, Tap
from wlab.integrations.step_tracker import Escort
from wlab.surgery.layers import unwrap
from wlab.surgery.tracing.tracer import tensors_in

_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")  # its loop goes by len(loader), as Accelerate's does


class Observer:
    def __init__(
        self,
        venue: Venue,
        discovery: Discovery | None,
        stop: Callable[[], object],
        log: Callable[..., None],
        detach: Callable[[], None],
    ) -> None:
        self._venue, self._discovery, self._stop, self._log = venue, discovery, stop, log
        self._detach = detach
        self._model: nn.Module | None = None
        self._members: set[nn.Module] = set()
        self._optimizer: Optimizer | None = None
        self._tagger: Tagger | None = None
        self._early: list[Any] = []  # a forward pass and its losses, while it is unsure whether training has begun
        self._training = False  # of the forward pass at hand
        self.watch_forward: Callable[[type], object] = lambda owner: None
        self.escort: Escort | None = None
        self.evaluations: Evaluations | None = None

    def follow(self, model: nn.Module, optimizer: Any, loader: Any) -> None:
        self._model, self._optimizer = unwrap(model), plain_optimizer(optimizer)
        self._members = set(self._model.modules())
        self._tagger = None if loader is None else Tagger.of(plain_loader(loader))

    # Loaders

    def before_fetch(self, tagger: Tagger) -> None:
        if (escort := self.escort) and self.evaluations:
            training = tagger is escort.supply.tagger
            self.evaluations.fetches(None if training else tagger)
            if training:
                escort.boundary()
            elif isinstance(escort.run, Run) and not escort.begun:
                escort.run.answer_reads()

    def fetch(self, tap: Tap, original: Callable[[], Any]) -> Any:
        if (escort := self.escort) is None or tap.tagger is not escort.supply.tagger:
            try:
                return hand_out(tap, original)
            except StopIteration:
                self.evaluations.fetches(None) if self.evaluations and not tap.tagger.held else None
                raise
        if tap.fresh:
            escort.new_pass()
        data = hand_out(tap, original, escort.supply)
        escort.run.stepper.speedometer.loaded()
        escort.begin() if escort.blind else None
        return data

    # The model

    def enters(self, module: nn.Module, args: Any, kwargs: Any) -> AbstractContextManager[Any] | None:
        """None for a module that is not the model's. Those that it calls come here in turn."""
        if isinstance(module, DistributedDataParallel):
            return None
        if self.escort is None and self._discovery and next(module.parameters(), None) is None:
            return None
        inner = module if module in self._members or not module._modules else unwrap(module, checked=False)
        if (self._model is not None or not self._discovery) and inner not in self._members:
            return None
        if getattr(vars(module).get("forward"), "__name__", "") == "wrapped_forward":  # Lightning's way to its step
            return None
        self._training = torch.is_grad_enabled() and not torch._C._is_tracing()
        if not self._training:
            return nullcontext()
        device = self.escort.task.device if self.escort else _device(inner)
        call = Call.now(inner, args, kwargs, device)
        if self.escort is None:
            self._early = [(call, module)]
            sure = self._model is not None or any(t.held and t.tap() for t in Tagger.every.values())
            if not (sure and module.training and self._open(call, module)):
                return nullcontext()
        assert self.escort
        self._training = inner in self._members
        if self._training and inner is not self._model and inner not in self.escort.task.examples:
            self._look_for_forward()
        return self.escort.enters(call) if self._training else nullcontext()

    def _look_for_forward(self) -> None:
        """A loop may call `model.forward(x)`, and then it is the model's parts that show."""
        owner = next(kind for kind in type(self._model).__mro__ if "forward" in vars(kind))
        code = getattr(inspect.unwrap(vars(owner)["forward"]), "__code__", None)
        if any(frame.f_code is code for frame, _ in traceback.walk_stack(None)):
            self.watch_forward(owner)

    def left(self, output: Any) -> None:
        if self.escort is None:
            self._early += [output] * self._training
        elif self._training:
            self.escort.left(output)
        elif self.evaluations:
            self.evaluations.left(output)

    def loss(self, loss: Loss, result: Tensor) -> None:
        if self.escort is None:
            self._early += [(loss, result)] * (1 < len(self._early) < 4)
        elif result.requires_grad:
            self.escort.loss(loss, result)
        elif self.evaluations:
            self.evaluations.loss(loss, result)

    def backward(self, loss: Tensor) -> None:
        if self.escort is None:
            early, self._early = self._early, []
            if not self._open(*(early[0] if len(early) > 1 else (None, None))):
                return
            assert self.escort
            if len(early) > 1 and early[0][0].module in self._members:
                self.escort.enters(early[0][0])
                self.escort.left(early[1])
                for seen in early[2:]:
                    self.escort.loss(*seen)
        self.escort.backward(loss)

    # The optimizer

    def before_update(self, optimizer: Optimizer) -> None:
        if self.escort and optimizer is self.escort.optimizer:
            self.escort.before_update()

    def after_update(self, optimizer: Optimizer) -> None:
        if self.escort and optimizer is self.escort.optimizer:
            self._others.stepped(None)
            self.escort.after_update()
        elif (escort := self.escort) and plain_optimizer(optimizer) is optimizer:
            if what := self._others.stepped(optimizer):
                escort.warn(f"The loop has gone on with {what}, so wlab detaches.")
                self._detach()
            elif not escort.begun:  # the script is training something else, and commands need their turn
                escort.due = True
                escort.boundary()

    def scaler_updated(self) -> None:
        if self.escort:
            self.escort.scaler_updated()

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
            self._tagger = self._discovery.tagger(tensors_in((call.args, call.kwargs)) if call else [])
        assert self._optimizer
        self._early, tagger = [], self._tagger
        task, blind = LoopTask(self._model, _device(self._model)), call is None
        if call is None:
            if tagger is None or tagger.last is None:
                raise Refused(
                    "wlab saw a backward pass, but no call of the model and no batch to try it on.",
                    code="cannot_attach",
                )
            call = task.guess(tagger.last)
        size = tagger.held[0].size if tagger and tagger.held else call.size
        if not parallel_wrappers.is_sharded(self._model):
            task.learn(call, size)
        self._others = Others(self._model, self._optimizer)
        run = self._venue.open(task, self._optimizer, tagger, size, self._others.lacks)
        state = run.state
        state.network.compiled |= blind or (
            called is not None and any("_orig_mod" in m._modules for m in called.modules())
        )
        if run.team:
            around = [ddp for ddp in alive(DistributedDataParallel) if self._members & set(ddp.modules())]
            run.team.after_resize = lambda: parallel_wrappers.rebuild(around)
        counts = run.team is not None or any(name in sys.modules for name in _LIGHTNING) or _accelerated(tagger)
        self.escort = Escort(run, task, self._optimizer, Supply(state, tagger, keeps_count=counts), self._stop)
        self.escort.blind = blind
        self.evaluations = Evaluations(task, lambda metrics: self._log(metrics, own=True), lambda: state.train.in_order)
        self._log({})
        if call.module is not self._model:
            self._look_for_forward()
        return True


def _device(module: nn.Module) -> torch.device:
    return next((p.device for p in module.parameters()), torch.device("cpu"))


def _accelerated(tagger: Tagger | None) -> bool:
    wrapped = getattr(sys.modules.get("accelerate.data_loader"), "DataLoaderShard", None)
    return bool(tagger and wrapped and any(plain_loader(outer) is tagger.loader for outer in alive(wrapped)))
