"""Edits without a break, with streams coming and going: `python soak.py [MINUTES]`. Linux only."""

import contextlib
import os
import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))

from harness import CNN, NOISY, Process, write_model
from sample_edits import random_edit

import wlab

WORKERS = "train_data = DataLoader(train_data, 16, shuffle=True, num_workers=1)"


def soak(folder: Path, minutes: float) -> None:
    server = Process("serve", write_model(folder, CNN, NOISY, WORKERS), "--checkpoint-every", 200, cwd=folder)
    os.set_blocking(server.process.stdout.fileno(), False)
    process, run_dir = Path(f"/proc/{server.process.pid}"), folder / "wlab-runs" / "model"
    chance, start, edits = random.Random(0), time.monotonic(), 0
    print("minute  edits   step  MiB resident  threads  open files  checkpoints  their MiB  database MiB")
    for tenth in range(1, 11):
        while time.monotonic() - start < 6 * minutes * tenth:
            with contextlib.suppress(wlab.Refused), wlab.connect(server.address) as run:
                next(run.events(last=1, follow=True))
                edits += random_edit(run, chance).changed
                run.samples(sort="loss", limit=5)
            server.process.stdout.buffer.read()  # its log
        now, saved = server.status(), [file.stat().st_size for file in run_dir.glob("checkpoints/*.safetensors")]
        assert now.fault is None, now.fault
        resident = int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
        threads, files = (len(os.listdir(process / name)) for name in ("task", "fd"))
        database = sum(file.stat().st_size for file in run_dir.glob("run.db*")) / 2**20
        print(f"{minutes * tenth / 10:6.1f} {edits:6} {now.step:6} {resident:13.0f} {threads:8} {files:11}", end="")
        print(f" {len(saved):12} {sum(saved) / 2**20:10.1f} {database:13.1f}", flush=True)
    server.stop()
    os.set_blocking(server.process.stdout.fileno(), True)
    assert server.end() == 0


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        soak(Path(scratch), float(sys.argv[1]) if sys.argv[1:] else 20)
