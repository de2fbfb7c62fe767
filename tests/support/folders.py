"""Run folders with some history, to damage."""

import hashlib

# Most of its 1.3 MB is a frozen layer, so its checkpoints share tensors.
FROZEN_BASE = """
model = nn.Sequential(nn.Flatten(), nn.Linear(36, 8000), nn.ReLU(), nn.Linear(8000, 3))
model[1].requires_grad_(False)
optimizer = torch.optim.SGD(model[3].parameters(), 0.001)
"""


def contents(folder, pattern="*.safetensors"):
    """The digests of the files, wherever in the folder they are."""
    return {hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.rglob(pattern) if path.is_file()}


def file_of(run, number):
    return run.run_dir / "checkpoints" / f"{number:06d}.safetensors"


def disk_use(run):
    return sum(path.stat().st_size for path in (run.run_dir / "checkpoints").iterdir())


def warnings(run):
    return " ".join(event.message for event in run.events() if event.kind == "warning")
