"""`wlab status` and `wlab freeze` against a bare Python process that makes one gRPC call to the same server.

The figure is the ratio of the two processes' CPU time, which other work on the machine disturbs less than wall time.
"""

import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from serving import watched

PAIRS = 40
BARE = """
import sys, grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
health_pb2_grpc.HealthStub(grpc.insecure_channel(sys.argv[1])).Check(health_pb2.HealthCheckRequest())
"""
# An installed package has its bytecode, as gRPC does here. Without it, wlab alone would be compiled at each call.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


class Seconds(NamedTuple):
    cpu: float
    wall: float


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(line: Sequence[str]) -> Seconds:
    cpu, wall = children_cpu_seconds(), time.perf_counter()
    subprocess.run(line, check=True, stdout=subprocess.DEVNULL, env=ENVIRONMENT)
    return Seconds(children_cpu_seconds() - cpu, time.perf_counter() - wall)


def compare(name: str, commands: Iterator[list[str]], bare: list[str]) -> None:
    """Run the two in interleaved pairs, so that the machine's drift falls on both alike."""
    ours, theirs = [], []
    for pair in range(2 + PAIRS):
        sides = [(ours, next(commands)), (theirs, bare)]
        for times, line in sides if pair % 2 else reversed(sides):
            times.append(timed(line))
    del ours[:2], theirs[:2]  # these warmed up the caches
    report(f"{name}, CPU time", [each.cpu for each in ours], [each.cpu for each in theirs])
    report(f"{name}, wall time", [each.wall for each in ours], [each.wall for each in theirs])


def report(name: str, ours: list[float], theirs: list[float]) -> None:
    low, median, high = statistics.quantiles([a / b for a, b in zip(ours, theirs)], n=4)
    baseline = f"baseline {1000 * statistics.median(theirs):.0f} ms"
    print(f"{name}: {median:.3f}x (quartiles {low:.3f} to {high:.3f}, {PAIRS} pairs; {baseline})", flush=True)


if __name__ == "__main__":
    wlab = str(Path(sys.executable).with_name("wlab"))
    with watched("models.py:mlp", 10) as (_, address):
        bare = [sys.executable, "-c", BARE, address]
        compare("wlab status", cycle([[wlab, "status", "--server", address]]), bare)
        neurons = ["--layer", "0", "--neurons", "1,2", "--server", address]
        # They take turns, so that every call changes something.
        compare("wlab freeze and unfreeze", cycle([[wlab, "freeze", *neurons], [wlab, "unfreeze", *neurons]]), bare)
