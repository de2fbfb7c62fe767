"""A served run whose steps the benchmark takes itself."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wlab.engine import loop
from wlab.engine.launch import Options, launch
from wlab.engine.run import Run
from wlab.server.host import Access, Host


@contextmanager
def served(target: str, seed: int = 0) -> Iterator[tuple[Run, str]]:
    """With every default: statistics, sample records, the fault guard, metrics and checkpoints on disk."""
    with tempfile.TemporaryDirectory() as folder:
        launched = launch(Options(str(Path(__file__).parent / target), Path(folder) / "run", seed, device="cpu"))
        host = Host(Access(port=0))
        host.start(launched.run)
        try:
            yield launched.run, host.address
        finally:
            launched.run.close(save=False)
            host.stop()
            launched.release()


def steps(run: Run, count: int) -> None:
    end = run.state.step + count
    for _ in range(count):
        run.before_step()
        loop.take_step(run)
    assert run.state.step == end
