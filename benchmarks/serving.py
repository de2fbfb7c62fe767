"""A served run whose steps the benchmark takes itself."""

import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wlab.engine.control import training_loop
from wlab.engine.control.commands import Control
from wlab.engine.control.run import Run
from wlab.launch.model_run import Options, launch
from wlab.server.port import Access


@contextmanager
def served(target: str, seed: int = 0) -> Iterator[tuple[Run, str]]:
    """With every default: statistics, sample records, the fault guard, metrics and checkpoints on disk."""
    with tempfile.TemporaryDirectory() as folder:
        options = Options(str(Path(__file__).parent / target), Path(folder) / "run", seed, device="cpu")
        host = launch(options, Access(port=0)).host
        host.start_server()
        try:
            yield host.run, host.address
        finally:
            host.run.close(save=False)
            host.close()


def steps(run: Run, count: int) -> None:
    end = run.state.step + count
    for _ in range(count):
        run.before_step()
        training_loop.take_step(run)
    assert run.state.step == end


@contextmanager
def watched(target: str, count: int, seed: int = 0) -> Iterator[tuple[Run, str]]:
    """A run that has taken some steps and is paused, answering on a thread."""
    with served(target, seed) as (run, address):
        steps(run, count)
        run.submit(Control("pause"))
        thread = threading.Thread(target=training_loop.train, args=(run,))
        thread.start()
        try:
            yield run, address
        finally:
            run.request_stop()
            thread.join()
