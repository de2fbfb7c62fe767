"""Copies the scalars that a script gives to TensorBoard's `SummaryWriter` or to wandb. It imports neither."""

import inspect
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial, wraps
from numbers import Real
from types import FunctionType, MethodType
from typing import Any

from wlab.integrations.import_hook import AfterImport
from wlab.integrations.metric_names import MAX_METRICS, is_metric_name, stored_name

_MAX_DEPTH = 8  # of nested dicts, which may also contain themselves
_ABSENT = object()

Entries = Iterator[tuple[object, object]]  # names and values, as the script gave them
Reader = Callable[[tuple[Any, ...], dict[str, Any]], Entries]


class ScriptLoggers:
    """Passes each call's scalars to `record`, under the names that wlab stores, until `close`.

    Only the thread and the process that made it are followed, which leaves out wlab's own `--tensorboard` thread.
    After an error in wlab's code it closes, and calls `on_error`.
    """

    def __init__(self, record: Callable[[dict[str, float]], object], on_error: Callable[[Exception], object]) -> None:
        self._record, self._on_error = record, on_error
        self._thread, self._pid = threading.current_thread(), os.getpid()
        self._open = True
        self._inside = False  # one logging function may call another
        self._names: set[str] = set()
        self._wrappers: set[object] = set()
        self._undo = ExitStack()
        for name, patch in (
            ("torch.utils.tensorboard", self._patch_tensorboard),
            ("tensorboardX", self._patch_tensorboard),
            ("wandb", self._patch_wandb),
        ):
            self._undo.callback(AfterImport(name, partial(self._guarded, patch)).close)

    def close(self) -> None:
        """A wrapper that the script still holds goes on calling the real function, and does nothing else."""
        self._open = False
        self._undo.close()

    def _guarded(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args) if self._open else None
        except Exception as error:  # wlab's own, and no reason to end the script
            self.close()
            self._on_error(error)
            return None

    def _patch_tensorboard(self, module: Any) -> None:
        writer = getattr(module, "SummaryWriter", None)
        self._watch_method(writer, "add_scalar", _add_scalar_entries)
        self._watch_method(writer, "add_scalars", _add_scalars_entries)

    def _patch_wandb(self, wandb: Any) -> None:
        def watching(init: Any) -> Any:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                run = init(*args, **kwargs)
                self._guarded(self._patch_run, wandb, run)
                return run

            return wrapper

        self._undo.callback(self._rebind_log, wandb)
        self._replace(wandb, "init", watching)
        self._watch_method(getattr(wandb, "Run", None), "log", _log_entries)  # for an `init` imported by name earlier
        self._patch_run(wandb, getattr(wandb, "run", None))

    def _patch_run(self, wandb: Any, run: Any) -> None:
        """`wandb.init` rebinds `wandb.log`. The run is patched through its class if it can be, so that it pickles."""
        watching = partial(self._watching, _log_entries, 0)
        self._replace(wandb, "log", watching)
        if "log" in getattr(run, "__dict__", ()) or not self._watch_method(type(run), "log", _log_entries):
            self._replace(run, "log", watching)

    def _rebind_log(self, wandb: Any) -> None:
        """`wandb.init` may have bound `wandb.log` to a wrapper in the run's class."""
        log = getattr(wandb, "log", None)
        if isinstance(log, MethodType) and self._is_wrapper(log):
            wandb.log = MethodType(inspect.unwrap(log.__func__, stop=lambda f: not self._is_wrapper(f)), log.__self__)

    def _watch_method(self, owner: Any, name: str, read: Reader) -> bool:
        """Returns whether the class has such a method."""
        found = isinstance(owner, type) and isinstance(inspect.getattr_static(owner, name, None), FunctionType)
        if found:
            self._replace(owner, name, partial(self._watching, read, 1))
        return found

    def _is_wrapper(self, function: Any) -> bool:
        function = function.__func__ if isinstance(function, MethodType) else function
        return isinstance(function, FunctionType) and function in self._wrappers

    def _replace(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        original = getattr(owner, name, None)
        if not callable(original) or not hasattr(owner, "__dict__") or self._is_wrapper(original):
            return
        before, wrapper = vars(owner).get(name, _ABSENT), wraps(original)(wrap(original))
        setattr(owner, name, wrapper)
        self._wrappers.add(wrapper)
        self._undo.callback(_restore, owner, name, wrapper, before)

    def _watching(self, read: Reader, skipped: int, original: Any) -> Any:
        """`skipped` is 1 for a method, whose first argument is `self`."""

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._inside or threading.current_thread() is not self._thread or os.getpid() != self._pid:
                return original(*args, **kwargs)
            scalars = self._guarded(_scalars, read(args[skipped:], kwargs))  # first, as the logger may change them
            self._inside = True
            try:
                result = original(*args, **kwargs)
            finally:
                self._inside = False
            self._guarded(self._pass_on, scalars)
            return result

        return wrapper

    def _pass_on(self, scalars: dict[str, float]) -> None:
        for name in scalars:
            if len(self._names) < MAX_METRICS:
                self._names.add(name)
        if kept := {name: value for name, value in scalars.items() if name in self._names}:
            self._record(kept)


def _restore(owner: Any, name: str, wrapper: Any, before: Any) -> None:
    if vars(owner).get(name) is not wrapper:  # it has been replaced since
        return
    if before is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, before)


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], index: int, name: str) -> Any:
    return args[index] if index < len(args) else kwargs.get(name)


def _add_scalar_entries(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entries:
    yield _argument(args, kwargs, 0, "tag"), _argument(args, kwargs, 1, "scalar_value")


def _add_scalars_entries(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entries:
    main_tag = _argument(args, kwargs, 0, "main_tag")
    yield from _flattened(_argument(args, kwargs, 1, "tag_scalar_dict"), f"{main_tag}/", 1)


def _log_entries(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entries:
    yield from _flattened(_argument(args, kwargs, 0, "data"), "", _MAX_DEPTH)


def _flattened(data: object, prefix: str, depth: int) -> Entries:
    """Nested keys are joined with a dot, as wandb shows them."""
    if not isinstance(data, Mapping) or depth == 0:
        return
    for key, value in data.items():
        if not isinstance(key, str | int):
            continue
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.", depth - 1)
        else:
            yield f"{prefix}{key}", value


def _scalars(entries: Entries) -> dict[str, float]:
    scalars = {}
    for name, value in entries:
        if is_metric_name(name) and (number := _number(value)) is not None:
            scalars[stored_name(f"{name}")] = number
    return scalars


def _number(value: Any) -> float | None:
    """None for anything but a real number, or a tensor or an array that holds just one."""
    with suppress(TypeError, ValueError, RuntimeError, OverflowError, AttributeError):
        if hasattr(type(value), "item") and math.prod(value.shape) == 1:
            value = value.item()
        if isinstance(value, Real):
            return float(value)
    return None
