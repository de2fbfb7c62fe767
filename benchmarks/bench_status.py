"""`wlab status` against a bare Python process that makes one gRPC call to the same server."""

import subprocess
import sys
from pathlib import Path

from pairs import compare
from serving import served

BARE = """
import sys, grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
health_pb2_grpc.HealthStub(grpc.insecure_channel(sys.argv[1])).Check(health_pb2.HealthCheckRequest())
"""


def run(*line: object) -> None:
    subprocess.run(list(map(str, line)), check=True, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    wlab = Path(sys.executable).with_name("wlab")
    with served("models.py:mlp") as (_, address):
        compare(
            "wlab status",
            lambda: run(wlab, "status", "--server", address),
            lambda: run(sys.executable, "-c", BARE, address),
            40,
        )
