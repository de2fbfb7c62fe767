"""The places at which wlab sees a user's own loop. They are in torch, so the user's objects carry nothing of wlab's.

Each patch calls what it replaces with the same arguments. Other threads, forked processes, compiled code, the
capture of a CUDA graph and wlab's own passes go straight through. An error in the listener goes to its `failed`, and
not to the script.
"""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial, wraps
from types import FrameType
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch._dynamo.eval_frame import skip_code
from torch.compiler import is_compiling
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from wlab.errors import Refused
from wlab.integrations.data.loaders import SamplerProxy
from wlab.integrations.loss_ops import OPS, Loss

F = TypeVar("F", bound=Callable[..., Any])
SKIP = object()  # from a listener: the loop must not get this batch, or this backward pass must not run
END = object()  # from a listener: the pass over this loader ends here
_compile_callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", object)
_STEP_CODE = Optimizer.profile_hook_step(lambda: None).__code__  # of the wrapper that calls the step hooks


class Listener(Protocol):
    def sampler_for(self, loader: DataLoader[Any], sampler: Any) -> SamplerProxy: ...
    def before_fetch(self, proxy: SamplerProxy) -> object: ...
    def fetched(self, proxy: SamplerProxy, data: Any) -> object: ...
    def fetch_failed(self, proxy: SamplerProxy, error: Exception) -> None: ...
    def enters(self, module: nn.Module, args: Any, kwargs: Any) -> AbstractContextManager[Any] | None: ...
    def left(self, output: Any) -> None: ...
    def dict_returned(self, output: dict[Any, Any]) -> None: ...
    def loss(self, loss: Loss) -> None: ...
    def before_backward(self, loss: Tensor, retains_graph: bool, scaled: bool) -> object: ...
    def after_backward(self) -> None: ...
    def optimizer_made(self, optimizer: Optimizer) -> None: ...
    def before_update(self, optimizer: Optimizer) -> None: ...
    def after_update(self, optimizer: Optimizer, around: list[Optimizer]) -> None: ...
    def scaler_used(self, scaler: Any) -> None: ...
    def scaler_updated(self) -> None: ...
    def step_captured(self) -> None: ...
    def failed(self, error: Exception) -> None: ...


def eager(function: F) -> F:
    """torch.compile leaves this function's own frame alone, and still compiles what it calls."""
    skip_code(function.__code__)
    return function


class Patches:
    _active: "Patches | None" = None

    def __init__(self, listener: Listener) -> None:
        Patches._active, self._listener = self, listener
        self._thread: int | None = threading.get_ident()  # None while wlab itself is at work
        self.is_at_work = False  # wlab's own code is running
        self.after_telling: Callable[[], None] | None = None  # what it raises goes to the script
        # In a trial, this makes each call of a module. It gets the function that does, and whether that is the model.
        self.call_module: Callable[..., Any] | None = None
        self._inside = False  # a forward pass of the model
        self._capturing = False  # the loop's thread is capturing a CUDA graph, in which a sync is an error
        self._captured_step = False  # and that has a backward pass or an update in it
        self._steps_begun = 0  # of optimizers, since the last outermost one ended
        self._scaled: tuple[object, Any] = (None, None)
        self._uncompiled = torch.compiler.disable(lambda method, *args: method(*args))
        self._undo = ExitStack()
        self._forwards: set[type] = set()
        self._replace(nn.Module, "__call__", self._watched(nn.Module.__call__))
        self._patch_losses()
        self._patch_backward()
        self._patch_loaders()
        self._patch_optimizers()
        self._patch_graphs()

    @classmethod
    def require_free(cls) -> None:
        if cls._active:
            raise Refused(
                "wlab is attached already in this process. Detach first, and use no `wlab run` around it.",
                code="already_attached",
            )

    def close(self) -> None:
        self._thread = Patches._active = None
        self._undo.close()

    @classmethod
    def _forked(cls) -> None:
        if cls._active:
            cls._active.close()

    @property
    def is_listening(self) -> bool:
        """False on other threads, and while wlab itself is at work."""
        return self._thread == threading.get_ident()

    @eager
    def tell(self, method: Callable[..., Any], *args: Any) -> Any:
        """Call wlab's own code. Returns None if that failed."""
        was_at_work, self.is_at_work = self.is_at_work, True
        before, self._thread = self._thread, None
        try:
            # Between two graphs of a compiled function, torch.compile would trace wlab's code as well.
            return self._uncompiled(method, *args) if _compile_callback() else method(*args)
        except Exception as error:
            self._uncompiled(self._listener.failed, error)
            return None
        finally:
            self._thread = before if Patches._active is self else None
            self.is_at_work = was_at_work
            if self.after_telling and not was_at_work:
                self._uncompiled(self.after_telling)

    @eager
    def muted_call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before, self._thread = self._thread, None
        try:
            return function(*args, **kwargs)
        finally:
            self._thread = before if Patches._active is self else None

    def _replace(self, owner: Any, name: str, new: Any) -> None:
        old = vars(owner)[name]

        def undo() -> None:
            if vars(owner)[name] is new:  # under somebody else's later patch, wlab's stays and does nothing
                setattr(owner, name, old)

        setattr(owner, name, new)
        self._undo.callback(undo)

    def watch_forward(self, owner: Any) -> None:
        if owner not in self._forwards:
            self._forwards.add(owner)
            self._replace(owner, "forward", wraps(owner.forward)(self._watched(owner.forward)))

    def _watched(self, original: Callable[..., Any]) -> Callable[..., Any]:
        listener, tell = self._listener, self.tell

        @eager
        def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or self._inside or self._thread != threading.get_ident():
                return original(module, *args, **kwargs)
            around = tell(listener.enters, module, args, kwargs)
            call = original if self.call_module is None else partial(self.call_module, original, around is not None)
            if around is None:
                output = call(module, *args, **kwargs)
                if type(output) is dict and self._thread == threading.get_ident():
                    tell(listener.dict_returned, output)
                return output
            self._inside = True
            try:
                with around:
                    output = call(module, *args, **kwargs)
            finally:
                self._inside = False
            if self._thread == threading.get_ident():
                tell(listener.left, output)
            return output

        return __call__

    def _patch_losses(self) -> None:
        listener, tell = self._listener, self.tell

        def seen(op: Callable[..., Tensor], place: int) -> Callable[..., Tensor]:
            @eager
            def loss(*args: Any, **kwargs: Any) -> Tensor:
                result = op(*args, **kwargs)
                if not is_compiling() and self._thread == threading.get_ident() and type(result) is Tensor:
                    tell(listener.loss, Loss(op, args, kwargs, place, result, result.grad_fn))
                return result

            loss.__name__ = op.__name__
            torch.jit._builtins._register_builtin(loss, f"aten::{op.__name__}")  # so that TorchScript knows it
            return loss

        for (owner, name), place in OPS.items():
            self._replace(owner, name, seen(getattr(owner, name), place))

    def _patch_backward(self) -> None:
        listener, tell = self._listener, self.tell
        backward, scale, update = torch.autograd.backward, torch.amp.GradScaler.scale, torch.amp.GradScaler.update

        @wraps(backward)
        @eager
        def seen_backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            loss = tensors[0] if isinstance(tensors, tuple | list) and tensors else tensors
            # Activation checkpointing runs a backward pass within the backward pass.
            outermost = not is_compiling() and not self._inside and self._thread == threading.get_ident()
            if not outermost or not isinstance(loss, Tensor):
                if not is_compiling():
                    self._captured_step |= self._capturing
                return backward(tensors, *args, **kwargs)
            unscaled = self._scaled[1] if loss is self._scaled[0] else loss
            scaled = unscaled is not loss
            weights = args[0] if args else kwargs.get("grad_tensors")
            if weights is not None or (loss is not tensors and len(tensors) > 1):
                unscaled = _weighted_sum(tensors, weights, unscaled)
            self._scaled = (None, None)
            retains_graph = any((*args[1:3], kwargs.get("retain_graph"), kwargs.get("create_graph")))
            if tell(listener.before_backward, unscaled, retains_graph, scaled) is not SKIP:
                self.muted_call(backward, tensors, *args, **kwargs)
                if self._thread == threading.get_ident():
                    tell(listener.after_backward)
            return None

        @wraps(scale)
        @eager
        def seen_scale(scaler: Any, outputs: Any) -> Any:
            if is_compiling() or self._thread != threading.get_ident() or not scaler.is_enabled():
                self._scaled = (scale(scaler, outputs), outputs)
            else:  # muted, so that a trial does not take the scale for data
                tell(listener.scaler_used, scaler)
                self._scaled = (self.muted_call(scale, scaler, outputs), outputs)
            return self._scaled[0]

        @wraps(update)
        @eager
        def seen_update(scaler: Any, *args: Any, **kwargs: Any) -> None:
            update(scaler, *args, **kwargs)
            if not is_compiling() and self._thread == threading.get_ident() and scaler.is_enabled():
                tell(listener.scaler_updated)

        self._replace(torch.autograd, "backward", seen_backward)
        self._replace(torch.amp.GradScaler, "scale", seen_scale)
        self._replace(torch.amp.GradScaler, "update", seen_update)

    def _patch_loaders(self) -> None:
        index_sampler, fetch = vars(DataLoader)["_index_sampler"], _BaseDataLoaderIter.__next__
        listener, tell = self._listener, self.tell

        def sampler(loader: DataLoader[Any]) -> Any:
            own = index_sampler.fget(loader)
            proxy = tell(listener.sampler_for, loader, own) if self._thread == threading.get_ident() else None
            return own if proxy is None else proxy

        @eager
        def __next__(iterator: Any) -> Any:
            if is_compiling() or not isinstance(proxy := getattr(iterator, "_index_sampler", None), SamplerProxy):
                return fetch(iterator)
            if self._thread == threading.get_ident() and tell(listener.before_fetch, proxy) is END:
                tell(listener.fetch_failed, proxy, StopIteration())
                raise StopIteration
            while self._thread == threading.get_ident():
                try:
                    data = self.muted_call(fetch, iterator)
                except Exception as error:  # the end of the pass, or the user's dataset
                    tell(listener.fetch_failed, proxy, error)
                    raise
                if (given := tell(listener.fetched, proxy, data)) is not SKIP:
                    return data if given is None else given
            proxy.take_ids()
            return fetch(iterator)

        self._replace(DataLoader, "_index_sampler", property(sampler))
        self._replace(_BaseDataLoaderIter, "__next__", __next__)

    def _patch_optimizers(self) -> None:
        initialise = Optimizer.__init__

        @wraps(initialise)
        @eager
        def __init__(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            initialise(optimizer, *args, **kwargs)
            if self._thread == threading.get_ident():
                self.tell(self._listener.optimizer_made, optimizer)

        self._replace(Optimizer, "__init__", __init__)
        self._undo.enter_context(register_optimizer_step_pre_hook(self._before_update))
        self._undo.enter_context(register_optimizer_step_post_hook(self._after_update))

    def _patch_graphs(self) -> None:
        begin, end = torch.cuda.CUDAGraph.capture_begin, torch.cuda.CUDAGraph.capture_end

        @wraps(begin)
        @eager
        def capture_begin(*args: Any, **kwargs: Any) -> None:
            begin(*args, **kwargs)
            if self.is_listening and not self._inside:
                self._thread, self._capturing, self._captured_step = None, True, False

        @wraps(end)
        @eager
        def capture_end(*args: Any, **kwargs: Any) -> None:
            was_capturing, self._capturing = self._capturing, False
            if was_capturing and Patches._active is self:
                self._thread = threading.get_ident()
            end(*args, **kwargs)
            if was_capturing and self._captured_step and self.is_listening:
                self.tell(self._listener.step_captured)

        self._replace(torch.cuda.CUDAGraph, "capture_begin", capture_begin)
        self._replace(torch.cuda.CUDAGraph, "capture_end", capture_end)

    @eager
    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if is_compiling():
            return None
        if self._thread != threading.get_ident():
            self._captured_step |= self._capturing
            return None
        self._steps_begun += 1
        is_positional = len(args) > 1 and callable(args[1])
        closure = args[1] if is_positional else kwargs.get("closure")
        if closure is None:
            self.tell(self._listener.before_update, optimizer)
            return None

        def checked_closure() -> Any:  # the forward and the backward pass are still to come
            loss = closure()
            if self._thread == threading.get_ident():
                self.tell(self._listener.before_update, optimizer)
            return loss

        if is_positional:
            return (args[0], checked_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": checked_closure}

    @eager
    def _after_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not is_compiling() and self._thread == threading.get_ident():
            around = [] if self._steps_begun == 1 else _stepping(sys._getframe(1).f_back)
            if not around:
                self._steps_begun = 0
            self.tell(self._listener.after_update, optimizer, around)


@eager
def _weighted_sum(tensors: Any, weights: Any, first: Tensor) -> Tensor:
    """What `backward(-one)` or `autograd.backward([a, b])` minimises. `first` stands for the first of the tensors."""
    losses = [first, *tensors[1:]] if isinstance(tensors, tuple | list) else [first]
    weights = list(weights) if isinstance(weights, tuple | list) else [weights] * len(losses)
    given = [*losses, *(weight for weight in weights if weight is not None)]
    if not all(isinstance(tensor, Tensor) and tensor.numel() == 1 for tensor in given):
        return first
    terms = [(loss if w is None else loss * w.to(loss.device)).sum() for loss, w in zip(losses, weights)]
    return sum((term.to(first.device) for term in terms[1:]), terms[0])


@eager
def _stepping(frame: FrameType | None) -> list[Optimizer]:
    """The optimizers whose `step` is under way further out on the stack: a wrapper, or a subclass."""
    found = []
    while frame is not None:
        if frame.f_code is _STEP_CODE:
            found.append(frame.f_locals["args"][0])
        frame = frame.f_back
    return found


os.register_at_fork(after_in_child=Patches._forked)
