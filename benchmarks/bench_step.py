"""Step time against a bare PyTorch loop, with every default on and a dashboard attached.

`python bench_step.py cnn mlp` measures only the lines whose names hold one of those words.
"""

import gc
import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import models
import torch
from pairs import compare
from serving import served, steps
from terminal import dashboard
from torch.utils.data import DataLoader

from wlab.engine.control.commands import Watch
from wlab.integrations.attachment import Attachment, attach
from wlab.integrations.opening.discovery import Discovery
from wlab.integrations.patches import Patches
from wlab.launch.options import AttachOptions, VariableNames

# Steps in a block, and pairs. A block lasts about a second, so that each has its share of the periodic work.
SIZES = {"cnn": (64, 24), "resnet18": (8, 20), "transformer": (32, 24), "mlp": (400, 16), "mlp_tensors": (400, 16)}


def loop(name: str, block: int, *, gathering: bool = False) -> tuple[Callable[[], None], list[Any]]:
    """A block of steps as users write them, and its model, optimizer and loader."""
    parts = getattr(models, name)()
    model, optimizer, loss, data = (parts[key] for key in ("model", "optimizer", "loss", "train_data"))
    loader = DataLoader(data, parts.get("batch_size", 64), shuffle=True)

    def gathered() -> Iterator[list[torch.Tensor]]:
        for ids in torch.randperm(len(data)).split(64):
            yield [tensor.index_select(0, ids) for tensor in data.tensors]

    batches = itertools.chain.from_iterable(gathered() if gathering else loader for _ in itertools.count())

    def steps() -> None:
        for x, y in itertools.islice(batches, block):
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()

    return steps, [model, optimizer, loader]


def serve(title: str, name: str, *, gathering: bool = False, watched: tuple[str, ...] = ()) -> None:
    block, pairs = SIZES[name]
    with served(f"models.py:{name}") as (run, address), dashboard(address) as suspended:
        for condition in watched:
            run.submit(Watch(condition))
        steps(run, 70)  # past the start, where every step is measured
        bare = loop(name, block, gathering=gathering)[0]
        compare(title, lambda: steps(run, block), bare, pairs, per=block, around_theirs=suspended)


@contextmanager
def unpatched(run: Attachment, suspended: AbstractContextManager[None]) -> Iterator[None]:
    run._detector.patches.close()
    with suspended:
        yield
    run._detector.patches = Patches(run._detector)


def own_loop(title: str, name: str, *, found: bool = False) -> None:
    """`found`: as under `wlab run`. The patches are taken out while the bare loop runs."""
    block, pairs = SIZES[name]
    gc.collect()  # the optimizers of earlier lines
    ours, parts = loop(name, block)
    with tempfile.TemporaryDirectory() as folder:
        place = {"port": 0, "run_dir": Path(folder) / "run"}
        with (
            Attachment(AttachOptions(**place), Discovery(VariableNames())) if found else attach(*parts, **place) as run
        ):
            for _ in range(-(-70 // block)):
                ours()
            bare = loop(name, block)[0]
            with dashboard(run.address) as suspended:
                compare(title, ours, bare, pairs, per=block, around_theirs=lambda: unpatched(run, suspended()))


LINES: dict[str, Callable[[str], None]] = {
    "serve cnn": lambda title: serve(title, "cnn"),
    "serve resnet18": lambda title: serve(title, "resnet18"),
    "serve transformer": lambda title: serve(title, "transformer"),
    "serve mlp": lambda title: serve(title, "mlp"),
    "serve mlp on a TensorDataset": lambda title: serve(title, "mlp_tensors"),
    "serve mlp, against gathering": lambda title: serve(title, "mlp_tensors", gathering=True),
    "watching nan and inf, cnn": lambda title: serve(title, "cnn", watched=("nan", "inf")),
    "attach cnn": lambda title: own_loop(title, "cnn"),
    "attach mlp": lambda title: own_loop(title, "mlp"),
    "run cnn": lambda title: own_loop(title, "cnn", found=True),
    "run mlp": lambda title: own_loop(title, "mlp", found=True),
}

if __name__ == "__main__":
    for title, measure in LINES.items():
        if not sys.argv[1:] or any(word in title for word in sys.argv[1:]):
            measure(title)
