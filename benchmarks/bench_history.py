"""What the recent states of an own loop cost, and how near to a step they let `wlab restore --back` come."""

import itertools
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import models
from torch.utils.data import DataLoader

import wlab
from wlab.engine.history.recent_states import RecentStates

SECONDS = 60


def measure(name: str) -> None:
    parts = getattr(models, name)()
    model, optimizer, loader = parts["model"], parts["optimizer"], DataLoader(parts["train_data"], 64, shuffle=True)
    saves: list[float] = []

    def timed(states: RecentStates, save: Any = RecentStates.save) -> None:
        began = time.perf_counter()
        save(states)
        saves.append(time.perf_counter() - began)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(RecentStates, "save", timed),
        wlab.attach(model, optimizer, loader, port=0, run_dir=Path(folder) / "run") as run,
    ):
        began = time.perf_counter()
        for x, y in itertools.chain.from_iterable(itertools.repeat(loader)):
            optimizer.zero_grad()
            parts["loss"](model(x), y).backward()
            optimizer.step()
            if (seconds := time.perf_counter() - began) > SECONDS:
                break
        with wlab.connect(run.address) as client:
            ages = [run.step - step for step in reversed(client.history().recent_steps)]
        print(
            f"{name}: {len(saves)} states took {sum(saves) / seconds:.2%} of {run.step:,} steps' time. "
            f"Those that are kept are so many steps old: {ages}",
            flush=True,
        )


if __name__ == "__main__":
    for model in ("cnn", "transformer", "resnet18"):
        measure(model)
