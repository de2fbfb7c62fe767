"""Step time against a bare PyTorch loop, with one client streaming from another process."""

import itertools
import subprocess
import sys

import models
from pairs import compare
from serving import served, steps
from torch.utils.data import DataLoader

from wlab.engine.commands import Watch

CLIENT = """
import sys, grpc
from wlab.protocol import experiment_service_pb2 as pb
channel = grpc.insecure_channel(sys.argv[1])
stream = channel.unary_stream("/ExperimentService/StreamStatus", None, pb.TrainingStatusEx.FromString)(b"")
stream.initial_metadata()
print("ready", flush=True)
print(sum(1 for _ in stream))
"""


def measure(name: str, block: int, pairs: int, target: float, watched: tuple[str, ...] = ()) -> None:
    parts = getattr(models, name)()
    model, optimizer, loss = parts["model"], parts["optimizer"], parts["loss"]
    batches = itertools.chain.from_iterable(itertools.repeat(DataLoader(parts["train_data"], 64, shuffle=True)))

    def bare() -> None:
        for x, y in itertools.islice(batches, block):
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()

    with served(f"models.py:{name}") as (run, address):
        client = subprocess.Popen([sys.executable, "-c", CLIENT, address], stdout=subprocess.PIPE, text=True)
        client.stdout.readline()
        for condition in watched:
            run.submit(Watch(condition))
        compare(
            f"{name} step{f', watching {watched}' * bool(watched)}",
            lambda: steps(run, block),
            bare,
            pairs,
            target,
            per=block,
        )
    assert int(client.communicate()[0]) > 0


if __name__ == "__main__":
    # A block is a multiple of 16 steps, so that each has its share of the steps that measure trigger rates.
    measure("cnn", block=16, pairs=80, target=1.05)
    measure("mlp", block=96, pairs=60, target=1.30)
    measure("cnn", block=16, pairs=80, target=1.10, watched=("nan", "inf"))
