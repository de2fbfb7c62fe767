"""`wlab.replay`. It runs in a process of its own, since it imports the model file and seeds everything."""

import json
import os
import subprocess
import sys

from wlab.client.results import Replay
from wlab.errors import Refused


def replay(run_dir: str | os.PathLike[str], *, file: str | os.PathLike[str] | None = None) -> Replay:
    """Train a run again from its folder, and say whether the result is bit-identical. `file` is the model file.

    assert wlab.replay("wlab-runs/model").same
    """
    options = [] if file is None else [f"--file={os.fspath(file)}"]
    command = [sys.executable, "-m", "wlab", "replay", "--json", *options, "--", os.fspath(run_dir)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    try:
        document = json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        raise Refused(
            f"The replay ended with status {done.returncode}:\n{done.stderr[-2000:]}", code="replay_failed"
        ) from None
    if "error" in document:
        raise Refused(document["error"], code=document["code"])
    return Replay(**document)
