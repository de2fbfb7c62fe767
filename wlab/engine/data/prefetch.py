"""Loads a planned sequence of batches, on this thread or ahead of time in the DataLoader's workers."""

import ctypes
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils.pin_memory import pin_memory

from wlab.engine.data.dataset import DataSource, LoadFailure
from wlab.surgery.layers import Ints
from wlab.surgery.rng import built_for_accelerator

_PR_SET_PDEATHSIG = 1


class BatchSpec(NamedTuple):
    """Everything that determines a batch."""

    ids: Ints
    seed: int
    epoch: int = 0
    end: int = 0  # the position in the epoch's order after this batch
    last: bool = False  # of its epoch


class Prefetcher:
    def __init__(self, source: DataSource) -> None:
        self._source = source
        self._plan: Iterator[BatchSpec] = iter(())
        self._generation, self._pins = 0, False
        self._workers: Any = None
        self._recipe: object = None  # the recipe's transform and loader options, as the workers have them

    def follow(self, plan: Iterator[BatchSpec]) -> None:
        """Switch to this plan, and drop what was prefetched. The workers live on, unless the recipe has changed."""
        if self._recipe != (recipe := (self._source.transform, self._source.loading)):
            self._recipe = recipe
            self.close()
        self._plan = plan
        self._pins = bool(self._source.worker_options().get("pin_memory")) and _can_pin()
        self._generation += 1

    def next(self) -> tuple[BatchSpec, Any] | None:
        """The plan's next batch, or None at its end. This may reseed the global RNGs."""
        if not self._source.workers:
            spec = next(self._plan, None)
            if spec is None:
                return None
            data = self._source.load(spec.ids, spec.seed, augment=True)
            return spec, pin_memory(data) if self._pins else data
        try:
            generation = None
            while generation != self._generation:
                generation, fields, data = next(self._start() if self._workers is None else self._workers)
        except BaseException as error:  # a dead worker or a failed sampler leaves the iterator unusable
            self.close()
            if isinstance(error, ConnectionError | EOFError):  # it died while handing over a batch
                raise RuntimeError("a DataLoader worker exited unexpectedly") from error
            raise
        if isinstance(data, LoadFailure):
            raise data
        return None if fields is None else (BatchSpec(*fields), data)

    def close(self) -> None:
        workers, self._workers = self._workers, None
        if workers is not None:
            workers._shutdown_workers()

    def _start(self) -> Any:
        def jobs() -> Iterator[tuple[int, BatchSpec | None]]:
            while True:
                yield self._generation, next(self._plan, None)

        options = self._source.worker_options()
        options["worker_init_fn"] = partial(_prepare_worker, options.get("worker_init_fn"))
        handler = signal.getsignal(signal.SIGCHLD)
        fetcher = _Fetcher(self._source)
        self._workers = iter(
            DataLoader(fetcher, None, sampler=jobs(), collate_fn=_as_is, generator=torch.Generator(), **options)
        )
        if threading.current_thread() is threading.main_thread() and handler is not None:
            # torch's handler would raise in the middle of an update or a save. Its iterator notices a death anyway.
            signal.signal(signal.SIGCHLD, handler)
        return self._workers


class _Fetcher(Dataset[Any]):
    def __init__(self, source: DataSource) -> None:
        self._source = source

    def __getitem__(self, job: tuple[int, BatchSpec | None]) -> tuple[int, BatchSpec | None, Any]:
        generation, spec = job
        try:
            return generation, spec, spec and self._source.load(spec.ids, spec.seed, augment=True)
        except LoadFailure as failure:  # sent as a value, since this batch may be dropped before its turn
            return generation, spec, failure


def _can_pin() -> bool:
    device = built_for_accelerator()
    return device is not None and device.type in ("cuda", "xpu") and torch.accelerator.is_available()


def _as_is(value: Any) -> Any:
    return value


def _prepare_worker(user_init_fn: Callable[[int], None] | None, worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the trainer ends its workers
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # and so may Slurm's warning
    if sys.platform == "linux":  # an orphan would hold the port for seconds after the server was killed
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if user_init_fn:
        user_init_fn(worker)
