"""The places at which wlab sees a user's own loop. They are in torch, so the user's objects carry nothing of wlab's.

Each patch calls what it replaces with the same arguments. Other threads, forked processes, compiled code and wlab's
own passes go straight through.
"""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import wraps
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch._dynamo.eval_frame import skip_code
from torch.compiler import is_compiling
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from wlab.errors import Refused
from wlab.integrations.loss_ops import OPS, Loss
from wlab.integrations.sample_ids import SamplerProxy, TrackedLoader

F = TypeVar("F", bound=Callable[..., Any])
_compile_callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", object)


class Listener(Protocol):
    def before_fetch(self, tracked: TrackedLoader) -> None: ...
    def fetch(self, sampler_proxy: SamplerProxy, original: Callable[[], Any]) -> Any: ...
    def enters(self, module: nn.Module, args: Any, kwargs: Any) -> AbstractContextManager[Any] | None: ...
    def left(self, output: Any) -> None: ...
    def loss(self, loss: Loss, result: Tensor) -> None: ...
    def backward(self, loss: Tensor) -> None: ...
    def before_update(self, optimizer: Optimizer) -> None: ...
    def after_update(self, optimizer: Optimizer) -> None: ...
    def scaler_updated(self) -> None: ...


def _eager(function: F) -> F:
    """torch.compile leaves this function's own frame alone, and still compiles what it calls."""
    skip_code(function.__code__)
    return function


class Patches:
    _active: "Patches | None" = None

    def __init__(self, listener: Listener) -> None:
        Patches._active, self._listener = self, listener
        self._thread: int | None = threading.get_ident()  # None while wlab itself is at work
        self._inside = False  # a forward pass of the model
        self._scaled: tuple[object, Any] = (None, None)
        self._uncompiled = torch.compiler.disable(lambda method, *args: method(*args))
        self._undo = ExitStack()
        self._forwards: set[type] = set()
        self._replace(nn.Module, "__call__", self._watched(nn.Module.__call__))
        self._patch_losses()
        self._patch_loaders()
        self._undo.enter_context(register_optimizer_step_pre_hook(self._before_update))
        self._undo.enter_context(register_optimizer_step_post_hook(self._after_update))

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
    def ours(self) -> bool:
        return self._thread == threading.get_ident()

    @_eager
    def _tell(self, method: Callable[..., Any], *args: Any) -> Any:
        """Between two graphs of a compiled function, torch.compile would trace wlab's code as well."""
        before, self._thread = self._thread, None
        try:
            return self._uncompiled(method, *args) if _compile_callback() else method(*args)
        finally:
            self._thread = before if Patches._active is self else None

    @_eager
    def _muted_call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before, self._thread = self._thread, None
        try:
            return function(*args, **kwargs)
        finally:
            self._thread = before if Patches._active is self else None

    def _replace(self, owner: Any, name: str, new: Any) -> None:
        """If something else has patched it since, wlab's patch stays under that, and does nothing."""
        old = vars(owner)[name]
        setattr(owner, name, new)
        self._undo.callback(lambda: setattr(owner, name, old) if vars(owner)[name] is new else None)

    def watch_forward(self, owner: Any) -> None:
        if owner not in self._forwards:
            self._forwards.add(owner)
            self._replace(owner, "forward", wraps(owner.forward)(self._watched(owner.forward)))

    def _watched(self, original: Callable[..., Any]) -> Callable[..., Any]:
        listener, tell = self._listener, self._tell

        @_eager
        def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or self._inside or self._thread != threading.get_ident():
                return original(module, *args, **kwargs)
            if (around := tell(listener.enters, module, args, kwargs)) is None:
                return original(module, *args, **kwargs)
            self._inside = True
            try:
                with around:
                    output = original(module, *args, **kwargs)
            finally:
                self._inside = False
            tell(listener.left, output)
            return output

        return __call__

    def _patch_losses(self) -> None:
        listener, tell = self._listener, self._tell
        backward, scale, update = torch.autograd.backward, torch.amp.GradScaler.scale, torch.amp.GradScaler.update

        def seen(op: Callable[..., Tensor], place: int) -> Callable[..., Tensor]:
            @_eager
            def loss(*args: Any, **kwargs: Any) -> Tensor:
                result = op(*args, **kwargs)
                if not is_compiling() and self._thread == threading.get_ident() and type(result) is Tensor:
                    tell(listener.loss, Loss(op, args, kwargs, place), result)
                return result

            loss.__name__ = op.__name__
            torch.jit._builtins._register_builtin(loss, f"aten::{op.__name__}")  # so that TorchScript knows it
            return loss

        for (owner, name), place in OPS.items():
            self._replace(owner, name, seen(getattr(owner, name), place))

        @wraps(backward)
        @_eager
        def seen_backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            loss = tensors[0] if isinstance(tensors, tuple | list) and tensors else tensors
            # Activation checkpointing runs a backward pass within the backward pass.
            outermost = not is_compiling() and not self._inside and self._thread == threading.get_ident()
            if not outermost or not isinstance(loss, Tensor):
                return backward(tensors, *args, **kwargs)
            tell(listener.backward, self._scaled[1] if loss is self._scaled[0] else loss)
            self._scaled = (None, None)
            return self._muted_call(backward, tensors, *args, **kwargs)

        @wraps(scale)
        @_eager
        def seen_scale(scaler: Any, outputs: Any) -> Any:
            self._scaled = (scale(scaler, outputs), outputs)
            return self._scaled[0]

        @wraps(update)
        @_eager
        def seen_update(scaler: Any, *args: Any, **kwargs: Any) -> None:
            update(scaler, *args, **kwargs)
            if not is_compiling() and self._thread == threading.get_ident() and scaler.is_enabled():
                tell(listener.scaler_updated)

        self._replace(torch.autograd, "backward", seen_backward)
        self._replace(torch.amp.GradScaler, "scale", seen_scale)
        self._replace(torch.amp.GradScaler, "update", seen_update)

    def _patch_loaders(self) -> None:
        sampler, original = vars(DataLoader)["_index_sampler"], _BaseDataLoaderIter.__next__
        listener, tell = self._listener, self._tell

        def tapped(loader: DataLoader[Any]) -> Any:
            own = sampler.fget(loader)
            return SamplerProxy(TrackedLoader.of(loader), own) if self.ours else own

        @_eager
        def __next__(iterator: Any) -> Any:
            if (
                is_compiling()
                or not isinstance(sampler_proxy := iterator._index_sampler, SamplerProxy)
                or not self.ours
            ):
                return original(iterator)
            tell(listener.before_fetch, sampler_proxy.tracked)
            return tell(listener.fetch, sampler_proxy, lambda: original(iterator))

        self._replace(DataLoader, "_index_sampler", property(tapped))
        self._replace(_BaseDataLoaderIter, "__next__", __next__)

    @_eager
    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if is_compiling() or self._thread != threading.get_ident():
            return None
        closure = args[1] if len(args) > 1 and callable(args[1]) else kwargs.get("closure")
        if closure is None:
            self._tell(self._listener.before_update, optimizer)
            return None

        def guarded() -> Any:  # the forward and the backward pass are still to come
            loss = closure()
            self._tell(self._listener.before_update, optimizer)
            return loss

        return ((args[0], guarded, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": guarded})

    @_eager
    def _after_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not is_compiling() and self._thread == threading.get_ident():
            self._tell(self._listener.after_update, optimizer)


os.register_at_fork(after_in_child=Patches._forked)
