"""What checkpoints take on disk: after one-neuron edits of a 40 MB model, and for an adapter on a frozen base."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import wlab

DATA = """
import torch
from torch import nn
train_data, batch_size = (torch.randn(64, 1024), torch.arange(64) % 10), 8
"""
DENSE = """
model = nn.Sequential(nn.Linear(1024, 2700), nn.ReLU(), nn.Linear(2700, 2700), nn.ReLU(), nn.Linear(2700, 10))
optimizer = torch.optim.Adam(model.parameters(), 1e-4)
"""
LORA = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.ModuleList(nn.Linear(1024, 1024, bias=False) for _ in range(104)).requires_grad_(False)
        self.down, self.up = nn.Linear(1024, 72, bias=False), nn.Linear(72, 10)

    def forward(self, x):
        for layer in self.base:
            x = x + 0.1 * layer(x)
        return self.up(self.down(x))

model = Net()
optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-4)
"""


@contextmanager
def served(model: str) -> Iterator[tuple[wlab.Client, Path]]:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "model.py").write_text(DATA + model)
        line = [sys.executable, "-m", "wlab", "serve", "model.py", "--paused", "--port", "0", "--json"]
        with subprocess.Popen(line, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            try:
                with wlab.connect(json.loads(process.stdout.readline())["address"]) as run:
                    yield run, Path(folder) / "wlab-runs" / "model" / "checkpoints"
            finally:
                process.kill()


def mebibytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.iterdir()) / 2**20


def edits(steps_between: int) -> None:
    with served(DENSE) as (run, files):
        run.step(2)
        waits = []
        for neuron in range(24):
            began = time.perf_counter()
            run.reinit(neuron % 2, [neuron])
            waits.append(time.perf_counter() - began)
            if steps_between:
                run.step(steps_between)
        print(f"24 edits, {steps_between} steps apart: {mebibytes(files):,.0f} MiB in ", end="")
        print(f"{len(run.checkpoints())} checkpoints, and a median of {sorted(waits)[12]:.2f} s for an edit")


def adapter() -> None:
    with served(LORA) as (run, files):
        start, waits = mebibytes(files), []
        for _ in range(5):
            run.step(1)
            began = time.perf_counter()
            run.checkpoint()
            waits.append(time.perf_counter() - began)
        each = (mebibytes(files) - start) / 5
        print(f"adapter: {start:,.0f} MiB at the start, then {each:,.1f} MiB and {sorted(waits)[2]:.2f} s a checkpoint")


if __name__ == "__main__":
    edits(0)
    edits(1)
    adapter()
