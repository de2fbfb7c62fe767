"""Ten times the samples, the metric points and the parameters, and fifty streams. Name parts to run only those."""

import statistics
import subprocess
import sys
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from bench_tui import add_points
from pairs import compare
from serving import served, steps, watched

import wlab
from wlab.client.dashboard_reads import DashboardReads
from wlab.engine.control.commands import Read
from wlab.engine.control.run import Run
from wlab.engine.edits.requests import Edit, Target, WeightEdit
from wlab.storage import headers
from wlab.tui.run_log import RunLog

# Fifty connections, half of them to each service. Five never read.
STREAMS = """
import sys, threading, collections, grpc
from wlab.protocol import wlab_v1_pb2 as pb
requests = [
    ("/ExperimentService/StreamStatus", b""),
    ("/wlab.v1.Workbench/StreamMetrics", pb.MetricsRequest(follow=True).SerializeToString()),
]
while sys.stdin.readline():
    channels = [grpc.insecure_channel(sys.argv[1], [("grpc.use_local_subchannel_pool", 1)]) for _ in range(50)]
    streams = [channel.unary_stream(path)(request) for channel, (path, request) in zip(channels, requests * 25)]
    def drain(stream):
        try:
            collections.deque(stream, 0)
        except grpc.RpcError:
            pass
    for i, stream in enumerate(streams):
        stream.initial_metadata()
        if i >= 5:
            threading.Thread(target=drain, args=(stream,), daemon=True).start()
    print(flush=True)
    sys.stdin.readline()
    for channel in channels:
        channel.close()
    print(flush=True)
"""


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def samples() -> None:
    with served("models.py:samples_1e5") as (few, _), served("models.py:samples_1e6") as (many, _):
        compare("step at 1e6 samples, against 1e5", lambda: steps(many, 200), lambda: steps(few, 200), 40, per=200)
    held = []
    for name in ("samples_1e5", "samples_1e6"):
        tracemalloc.start()  # it sees NumPy's arrays. Of torch's, wlab has only the orders of two epochs
        with watched(f"models.py:{name}", 100) as (run, address), wlab.connect(address) as client:
            held.append(tracemalloc.get_traced_memory()[0] + 2 * 8 * run.state.train.source.size)
            tracemalloc.stop()
            add_points(run, 0)
            page(run, client, name)
    print(f"memory: {(held[1] - held[0]) / 900_000:.0f} bytes a sample")


def page(run: Run, client: wlab.Client, name: str) -> None:
    records = run.state.train

    def ours() -> list[int]:
        return [row.id for row in client.samples(where="loss > 0.5 and label != 3", sort="margin", limit=50)]

    def numpy() -> list[int]:
        client.status()
        rows = np.flatnonzero((records.loss > 0.5) & (records.label != 3))
        return rows[np.argsort(records.margin[rows])[:50]].tolist()

    assert ours() == numpy()
    compare(f"a page of {name}, against NumPy and one call", ours, numpy, 40)


def points() -> None:
    def load(run: Run, address: str) -> None:
        record, last = RunLog(), run.metrics_log.last_point
        with wlab.connect(address) as client:
            for batch in DashboardReads(client).metrics("", 0, 0):
                record.add_points(batch)
                if batch.sequence >= last:
                    break
        assert record.curves["train-loss"].reading(np.inf).last >= last // 2 - 1

    with watched("models.py:mlp", 0) as short, watched("models.py:mlp", 0) as long:
        for (run, _), count in ((short, 10**5), (long, 10**6)):
            add_points(run, count)
        compare("loading 1e6 points, against 1e5", lambda: load(*long), lambda: load(*short), 6)
        sizes = [run.submit(Read(lambda _, run=run: _database_bytes(run))).result() for run, _ in (short, long)]
        print(f"disk: {(sizes[1] - sizes[0]) / 900_000:.0f} bytes a point")
        with wlab.connect(short[1]) as few, wlab.connect(long[1]) as many:
            compare("step at 1e6 points, against 1e5", lambda: many.step(200), lambda: few.step(200), 30, per=200)


def _database_bytes(run: Run) -> int:
    return run.history.database.read("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")[0][0]


def parameters() -> None:
    with served("models.py:huge") as (run, address), wlab.connect(address) as client:
        steps(run, 2)
        network, ratios, slowed = run.state.network, [], []
        state = [*network.model.parameters(), *(t for own in network.optimizer.state.values() for t in own.values())]
        for _ in range(7):
            plain = seconds(lambda: steps(run, 2))
            copy = min(seconds(lambda: [t.detach().clone() for t in state]) for _ in range(2))
            run._control.checkpoint_due = True
            stall = seconds(run.between_steps)
            slowed.append(seconds(lambda: steps(run, 2)) / plain)
            if pending := run.history.checkpoints._pending:
                pending[0].file.result()
            ratios.append((stall + seconds(run.history.checkpoints.wait)) / copy)
        print(f"a checkpoint of {network.count_parameters():,} parameters stalls training for ", end="")
        print(f"{statistics.median(ratios):.2f}x a copy ({copy:.2f} s).", end=" ")
        print(f"Steps beside the write take {statistics.median(slowed):.2f}x")
        stepping, waits = threading.Thread(target=steps, args=(run, 5)), []
        stepping.start()
        while stepping.is_alive():
            waits.append(seconds(client.status))
            time.sleep(0.02)
        print(f"status during steps of {plain / 2:.2f} s: median {statistics.median(waits) * 1000:.0f} ms, ", end="")
        print(f"at worst {max(waits) * 1000:.0f} ms")


def pause() -> None:
    with served("models.py:huge") as (run, _):
        steps(run, 2)
        network, file, rows = run.state.network, run.history.database.path / "bare.pt", []

        def save() -> None:
            torch.save([network.model.state_dict(), network.optimizer.state_dict()], file)
            headers.sync(file)

        for number in range(5):
            step, bare_save = seconds(lambda: steps(run, 2)) / 2, seconds(save)
            file.unlink()
            done = run.submit(Edit(WeightEdit("prune", [Target("4", [number])])))
            rows.append((step, bare_save, seconds(run.between_steps)))
            assert done.result(0).checkpoint
        step, bare_save, waited = np.median(rows, axis=0)
        print(f"pruning a neuron pauses training for {waited / step:.2f} steps of {step:.2f} s, ", end="")
        print(f"or {waited / bare_save:.2f}x a torch.save of the state with an fsync")


def streams() -> None:
    with watched("models.py:cnn", 70) as (run, address), wlab.connect(address) as client:
        line = [sys.executable, "-c", STREAMS, address]
        child = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

        def toggle() -> None:
            print(file=child.stdin, flush=True)
            child.stdout.readline()
            time.sleep(1)

        @contextmanager
        def streaming() -> Iterator[None]:
            toggle()
            yield
            toggle()

        def edits() -> list[tuple[float, int]]:
            """For each edit, the seconds to its reply, and the steps that ended between sending it and applying it."""
            client.resume()
            found = []
            for i in range(60):
                time.sleep(0.01 + 0.001 * i)
                start, step = time.perf_counter(), run.state.step
                reply = client.lr(2, [0], factor=1 + i % 2 / 2 + 0.1)
                found.append((time.perf_counter() - start, reply.step - step))
            client.pause()
            return found

        def train() -> None:
            client.step(96)

        compare("cnn step under 50 streams", train, lambda: train(), 24, per=96, around_ours=streaming)
        quiet = edits()
        with streaming():
            busy = edits()
        for title, found in (("no stream", quiet), ("50 streams", busy)):
            waits, late = zip(*found)
            print(f"an edit under {title}: {statistics.median(waits) * 1000:.0f} ms, ", end="")
            print(f"{np.mean(np.array(late) <= 1):.0%} within one step, at worst {max(late)}")
        child.communicate()


if __name__ == "__main__":
    for part in (samples, points, parameters, pause, streams):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
