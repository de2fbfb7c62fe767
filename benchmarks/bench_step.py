"""A step's CPU time under wlab, with every default on, relative to that of a bare PyTorch loop.

Both sides run at once on one core, so whatever else the machine does falls on both alike. The time is that of all the
process's threads. `python bench_step.py "run cnn" mlp` measures only the lines whose names hold one of those texts.
"""

import argparse
import os
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from public_scripts import PUBLIC, SCRIPTS

import wlab

HERE = Path(__file__).parent
WARM_UP = 130  # steps. The first hundred are all measured, and some are checked by the doctor
WINDOWS = 8  # in which the ratio is taken, for its range
# Left alone, glibc hands freed tensors back to the system, and the page faults that follow depend on the heap's layout
# by more than what is measured here.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
NANOGPT = (
    "--dataset=small --device=cpu --compile=False --n_layer=4 --n_head=4 --n_embd=128 --block_size=64 --batch_size=12 "
    "--gradient_accumulation_steps=1 --eval_interval=100000 --eval_iters=1 --log_interval=100 --max_iters=1000000"
)
# What a user would make of nanoGPT's lines to get wlab's curves, at wlab's intervals.
TENSORBOARD = {
    "# training loop\n": "from torch.utils.tensorboard import SummaryWriter\nwriter = SummaryWriter('logs')\n",
    "    # clip the gradient\n": """\
    if iter_num % 32 == 0:
        for name, parameter in model.named_parameters():
            writer.add_scalar(f'grad_norm/{name}', parameter.grad.norm(), iter_num)
            writer.add_scalar(f'weight_norm/{name}', parameter.norm(), iter_num)
""",
    "        torch.nn.utils.clip_grad_norm_(model.parameters(), grad_clip)\n": """\
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), grad_clip)
        for name, value in {'loss': loss, 'perplexity': loss.exp(), 'grad-norm': norm, 'lr': lr}.items():
            writer.add_scalar(name, value, iter_num)
""",
}


def times_in(path: Path) -> np.ndarray:
    """A row for each step: the clock, and the CPU time so far."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return np.array([line.split() for line in lines], dtype=float).reshape(-1, 2)


def compare(
    title: str,
    ours: Sequence[str],
    theirs: Sequence[str],
    folder: Path,
    seconds: float,
    then: Callable[[], object] = list,
) -> None:
    """Each side is what follows `python` on a command line. `then` is called once both have begun to train."""
    paths = folder / "ours.txt", folder / "theirs.txt"
    pin = partial(os.sched_setaffinity, 0, {max(os.sched_getaffinity(0))})
    with ExitStack() as stack:
        processes = []
        for path, line in zip(paths, (ours, theirs)):
            command = [sys.executable, HERE / "clocked.py", path, *line]
            log = stack.enter_context(path.with_suffix(".log").open("w"))
            options = {"cwd": folder, "env": os.environ | ENVIRONMENT, "stdout": log, "stderr": log, "preexec_fn": pin}
            processes.append(stack.enter_context(subprocess.Popen(command, **options)))
            stack.callback(processes[-1].kill)
        while min(len(times_in(path)) for path in paths) < WARM_UP:
            assert all(process.poll() is None for process in processes), [
                p.with_suffix(".log").read_text() for p in paths
            ]
            time.sleep(0.5)
        then()
        edges = time.monotonic() + np.linspace(0, seconds, WINDOWS + 1)
        time.sleep(seconds + 1)
    steps, spent = [], []
    for clock, cpu in (times_in(path).T for path in paths):
        ends = np.searchsorted(clock, edges).clip(max=len(clock) - 1)
        steps.append(np.diff(ends))
        spent.append(np.diff(cpu[ends]))
    ratios = spent[0] / steps[0] / (spent[1] / steps[1])
    ours_step, theirs_step = (cpu.sum() / count.sum() for cpu, count in zip(spent, steps))
    low, median, high = statistics.quantiles(ratios)
    print(
        f"{title}: {ours_step / theirs_step:.3f}x (windows: median {median:.3f}, quartiles {low:.3f} to {high:.3f}; "
        f"{steps[0].sum():,} steps; bare step {1000 * theirs_step:.2f} ms)",
        flush=True,
    )


def free_port() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def of_model(how: str, name: str, *, watch: str | None = None) -> Callable[[str, Path, float], None]:
    def measure(title: str, folder: Path, seconds: float) -> None:
        bare, port = [str(HERE / "plain_loop.py"), name], free_port()
        target = [f"{HERE / 'models.py'}:{name}", "--device", "cpu"] if how == "serve" else bare

        def add_watchpoint() -> None:
            if watch:
                with wlab.connect(f"127.0.0.1:{port}") as run:
                    run.watch(watch)

        ours = bare if how == "bare" else ["-m", "wlab", how, "--port", port, *target]
        compare(title, ours, bare, folder, seconds * (2 if name == "resnet18" else 1), add_watchpoint)

    return measure


def of_nanogpt(title: str, folder: Path, seconds: float) -> None:
    if not PUBLIC.is_dir():
        print(f"{title}: left out, since the public scripts are not in {PUBLIC}")
        return
    script = SCRIPTS["nanoGPT"].copy(folder)
    bare = [str(script), *shlex.split(NANOGPT)]
    ours = ["-m", "wlab", "run", "--port", "0", *bare]
    if "TensorBoard" in title:
        source = script.read_text()
        for place, replacement in TENSORBOARD.items():
            assert source.count(place) == 1
            source = source.replace(place, replacement)
        ours = [str(logging := script.with_name("logging_train.py")), *bare[1:]]
        logging.write_text(source)
    compare(title, ours, bare, script.parent, 2 * seconds)


LINES = {
    "a bare loop against itself": of_model("bare", "cnn"),
    **{
        f"{how} {name}": of_model(how, name)
        for name in ("cnn", "resnet18", "transformer", "mlp")
        for how in ("serve", "run")
    },
    **{f"{how}, watching nan": of_model(how, "cnn", watch="nan") for how in ("serve", "run")},
    "run nanoGPT": of_nanogpt,
    "nanoGPT with TensorBoard": of_nanogpt,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seconds", type=float, default=30)
    given = parser.parse_args()
    for title, measure in LINES.items():
        if not given.names or any(text in title for text in given.names):
            with tempfile.TemporaryDirectory() as scratch:
                measure(title, Path(scratch), given.seconds)
