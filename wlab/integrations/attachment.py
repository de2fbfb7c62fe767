"""`wlab.attach`, and the handle that it returns."""

import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from types import TracebackType
from typing import IO, Any, SupportsFloat

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from wlab.engine.api import format_metrics
from wlab.errors import Refused, UsageError
from wlab.integrations.data.loaders import plain_loader
from wlab.integrations.loop_detector import LoopDetector
from wlab.integrations.metric_names import MAX_METRIC_NAME, MAX_METRICS, is_metric_name, stored_name
from wlab.integrations.notices import Notices, explain
from wlab.integrations.opening.discovery import Discovery
from wlab.integrations.opening.loop_run import Owner
from wlab.integrations.patches import Patches
from wlab.integrations.script_loggers import ScriptLoggers
from wlab.integrations.signals import Activity, Signals
from wlab.launch.options import AttachOptions
from wlab.launch.own_loop import OwnLoopLauncher
from wlab.text import say


def attach(
    model: nn.Module, optimizer: Optimizer, loader: DataLoader[Any] | None = None, **options: Any
) -> "Attachment":
    """Serve the training loop that follows. The model, the optimizer and the loader stay as they are.

        run = wlab.attach(model, optimizer, loader)
        for x, y in loader:
            ...
        run.log(accuracy=0.93)

    The options are those of `wlab run`: host, port, run_dir, paused, resume, strict, tensorboard, tls_cert, tls_key,
    insecure, owner_only and disk_budget.
    """
    for value, kind in ((model, nn.Module), (optimizer, Optimizer), (plain_loader(loader), DataLoader)):
        if not isinstance(value, kind) and not (value is None and kind is DataLoader):
            raise UsageError(
                f"attach(model, optimizer, loader) got a {type(value).__name__} for its {kind.__name__}.",
                code="invalid_value",
            )
    attachment = Attachment(AttachOptions(**options))
    try:
        attachment._detector.follow(model, optimizer, loader)
    except BaseException:
        attachment.detach()
        raise
    return attachment


class Attachment:
    """A served loop. `address` is its server's, and None on a rank other than 0.

    It detaches at the end of a `with` block, or of the process.
    """

    def __init__(
        self,
        options: AttachOptions,
        discovery: Discovery | None = None,
        stop: Callable[[], object] = sys.exit,
        json_out: IO[str] | None = None,
    ) -> None:
        self._pid, self._stop, self._attached = os.getpid(), stop, True
        self._waiting: dict[str, float] = {}  # logged ahead of the first step
        self._names: set[str] = set()
        self._logger_names: set[str] = set()  # apart from `_names`, so that they never make `log` raise
        Patches.require_free()
        self._launcher = OwnLoopLauncher(options, json_out)
        self.address = self._launcher.address
        self._notices = Notices(strict=options.strict)
        owner = Owner(self._stopped, self._record, self.detach)
        self._detector = LoopDetector(self._launcher, discovery, self._notices, owner)
        self._loggers = ScriptLoggers(
            self._record_logged, partial(self._notices.turn_off, "the script's logged scalars")
        )
        # Ahead of Python's wait for other threads, which an open stream would hold up.
        threading._register_atexit(_at_exit, weakref.ref(self))  # type: ignore[attr-defined]
        is_main_thread = threading.current_thread() is threading.main_thread()
        self._signals = Signals(_SignalledLoop(self._detector)) if is_main_thread else None

    @property
    def started(self) -> bool:
        """Whether training has begun. The server answers from then on."""
        return self._detector.tracker is not None

    def log(self, metrics: Mapping[str, SupportsFloat] | None = None, /, **named: SupportsFloat) -> None:
        """Record numbers at the present step. Names that begin with `train-` and `eval-` share a chart."""
        values = {}
        for name, value in (dict(metrics or {}) | named).items():
            if not is_metric_name(name):
                raise UsageError(
                    f"A metric's name is 1 to {MAX_METRIC_NAME} printable characters, not {name!r:.80}.",
                    code="invalid_value",
                )
            try:
                number = float(value.detach() if hasattr(value, "detach") else value)
            except (TypeError, ValueError, RuntimeError, OverflowError):
                raise UsageError(
                    f"The metric {name} must be one number, not {value!r:.80}.", code="invalid_value"
                ) from None
            values[stored_name(name)] = number
        if len(self._names | values.keys()) > MAX_METRICS:
            raise UsageError(
                f"A run has at most {MAX_METRICS:,} metrics. Keep the step out of their names.", code="limit_exceeded"
            )
        self._names |= values.keys()
        self._record(values)

    def _record_logged(self, metrics: dict[str, float]) -> None:
        """What the model logs while wlab runs it for a trace or a check is left out."""
        in_backward = torch._C._current_graph_task_id() != -1
        if self._detector.patches.is_listening or in_backward:
            self._logger_names |= metrics.keys()
            self._record(metrics)

    def _record(self, metrics: dict[str, float], own: bool = False) -> None:
        """What wlab has read off an evaluation itself gives way to what the user logs."""
        if own:
            metrics = {k: v for k, v in metrics.items() if k not in self._names and k not in self._logger_names}
        metrics = self._waiting | metrics
        tracker = self._detector.tracker
        self._waiting = metrics if tracker is None else {}
        if metrics and tracker and (run := tracker.main_run):
            run.record(metrics)
            if own:
                run.history.log("eval", format_metrics(metrics))

    def detach(self) -> None:
        """Save, close the server, and leave torch as it was. Freezes, factors and denials end, and shapes stay."""
        if not self._attached or os.getpid() != self._pid:
            return
        self._attached, patches = False, self._detector.patches
        patches.is_at_work = True  # so that a signal waits for the checkpoint
        try:
            self._loggers.close()
            patches.close()
            self._detector.close_run()
        except Exception as error:  # as when the disk is full
            if self._notices.strict:
                raise
            say(f"The run could not be saved. {explain(error)}")
        finally:
            self._launcher.close()
            if self._signals:
                self._signals.close()

    def _stopped(self) -> None:
        tracker = self._detector.tracker
        lost = getattr(tracker and tracker.run.rank_sync, "lost", None)
        self.detach()
        if lost:
            sharded = tracker and tracker.run.state.sharded
            then = "can be resumed from its last checkpoint and edit" if sharded else "is saved, and can be resumed"
            raise Refused(f"{lost} The run {then}.", code="rank_lost")
        self._stop()

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.detach()


def _at_exit(attachment: "weakref.ref[Attachment]") -> None:
    if alive := attachment():
        alive.detach()


class _SignalledLoop:
    """What `Signals` needs to know of the run, and to do with it."""

    def __init__(self, detector: LoopDetector) -> None:
        self._detector = detector

    def activity(self) -> Activity:
        tracker = self._detector.tracker
        if tracker and any(followed.updating for followed in tracker.optimizers.followed.values()):
            return "updating"
        if tracker and tracker.main_run and tracker.main_run.is_waiting:
            return "waiting"
        if self._detector.patches.is_at_work:
            return "busy"
        if tracker and tracker.run.state.sharded and (rank_sync := tracker.run.rank_sync):
            return "between steps" if rank_sync.checkpoint_request.is_met() else "unsaved"
        return "in a step" if tracker and tracker.begun else "between steps"

    def save(self, number: int, *, script_goes_on: bool) -> None:
        if (tracker := self._detector.tracker) and (run := tracker.main_run):
            patches = self._detector.patches
            after_telling, patches.after_telling = patches.after_telling, None
            # A script that ends by itself after a SIGTERM must get to the place where it does that.
            resume = script_goes_on and number == signal.SIGTERM
            patches.tell(partial(run.save_for_signal, signal.Signals(number).name, resume=resume))
            patches.after_telling = after_telling

    def after_each_patch(self, function: Callable[[], None] | None) -> None:
        self._detector.patches.after_telling = function
