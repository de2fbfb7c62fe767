"""Two gloo ranks on loopback, against plain DistributedDataParallel on the same global batch of 64.

The ranks wait for each other, which CPU time would not show. So the two sides take turns, and the clock times them.
"""

import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path

import models
import torch
from pairs import compare
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import wlab
from wlab.engine.control import training_loop
from wlab.engine.distributed.control_group import ControlGroup
from wlab.integrations.attachment import Attachment
from wlab.integrations.patches import Patches
from wlab.launch.model_run import Options, join, launch

BLOCK = 16
PAIRS = {"cnn": 60, "resnet18": 10}  # only the second has gradients that fill a bucket


def plain(name: str) -> tuple[Callable[[], None], list[object]]:
    parts = getattr(models, name)()
    model, optimizer, data = DistributedDataParallel(parts["model"]), parts["optimizer"], parts["train_data"]
    loader = DataLoader(data, 32, sampler=DistributedSampler(data))
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def steps() -> None:
        for x, y in itertools.islice(batches, BLOCK):
            optimizer.zero_grad()
            parts["loss"](model(x), y).backward()
            optimizer.step()

    return steps, [model, optimizer, loader]


@contextmanager
def unpatched(run: Attachment) -> Iterator[None]:
    run._detector.patches.close()
    yield
    run._detector.patches = Patches(run._detector)


def measure(name: str, pairs: int, folder: Path) -> None:
    control_group = ControlGroup()
    options, bare = Options(f"{models.__file__}:{name}", folder / "served", device="cpu"), plain(name)[0]
    run = join(options, control_group) if control_group.rank else launch(options, None, control_group).host.run

    def served() -> None:
        for _ in range(BLOCK):
            run.before_step()
            training_loop.take_step(run)

    with redirect_stdout(None) if control_group.rank else nullcontext():
        compare(f"serve {name}, two ranks", served, bare, pairs, per=BLOCK)
        ours, parts = plain(name)
        with wlab.attach(*parts, port=0, run_dir=folder / "attached") as attached:
            ours()
            compare(
                f"attach {name}, two ranks", ours, bare, pairs, per=BLOCK, around_theirs=lambda: unpatched(attached)
            )


if __name__ == "__main__" and "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    for model, count in PAIRS.items():
        with tempfile.TemporaryDirectory() as scratch:
            measure(model, count, Path(scratch))
    torch.distributed.destroy_process_group()
elif __name__ == "__main__":
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    line = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *meeting, __file__]
    sys.exit(subprocess.run(line, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}).returncode)
