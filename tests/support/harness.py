"""Real runs for tests: a model file on disk, a training thread and a loopback server."""

import json
import os
import re
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest
import torch
from forked_command import ForkedCommand
from safetensors.numpy import load_file

import wlab
from wlab.engine.control import training_loop
from wlab.engine.control.commands import Read
from wlab.health import PREFIX, curve_of
from wlab.launch.model_run import Options, launch
from wlab.server.port import Access

ROOT = Path(__file__).resolve().parents[2]
WLAB = [sys.executable, "-m", "wlab"]
# The codes of an exception that wlab did not foresee, and caught at a boundary.
UNEXPECTED = ("request_failed", "internal_error")
PRELUDE = """
import os, random, time
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

X = torch.rand(100, 1, 6, 6)
Y = (X.flatten(1)[:, :12].reshape(-1, 3, 4).sum(2)).argmax(1)
train_data = TensorDataset(X[:80], Y[:80])
eval_data = TensorDataset(X[80:], Y[80:])
batch_size = 16
"""
# Layers 0 to 3 are the modules named 0, 4, 8 and 11.
CNN = """
model = nn.Sequential(
    nn.Conv2d(1, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2),
    nn.Conv2d(6, 5, 2), nn.BatchNorm2d(5), nn.ReLU(), nn.Flatten(),
    nn.Linear(20, 12), nn.ReLU(), nn.Dropout(0.2), nn.Linear(12, 3),
)
"""
MLP = """
model = nn.Sequential(nn.Flatten(), nn.Linear(36, 10), nn.ReLU(), nn.Linear(10, 8), nn.ReLU(), nn.Linear(8, 3))
"""
# Reads an image's rows as a sequence.
ATTENTION = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.attention = nn.Linear(6, 12), nn.MultiheadAttention(12, 3, batch_first=True)
        self.lstm, self.out = nn.LSTM(12, 5), nn.Linear(5, 3)

    def forward(self, x):
        x = self.embed(x[:, 0])
        x = x + self.attention(x, x, x)[0]
        return self.out(self.lstm(x.transpose(0, 1))[0][-1])

model = Net()
"""
# An ordinary Dataset that augments with all three global RNGs. A sample's first pixel tells its id.
NOISY = """
class Noisy(Dataset):
    def __len__(self):
        return 80

    def __getitem__(self, i):
        x = X[i] + 0.01 * (torch.randn(1, 6, 6) + np.random.randn() + random.random())
        x[0, 0, 0] = i / 128
        return x, int(Y[i])

train_data = Noisy()
"""
# Keeps what the model is given in each training step.
SPY = """
seen = []
def spy(module, args):
    if module.training and len(args[0]) > 3 and torch.is_grad_enabled():
        seen.append(args[0].clone())
model.register_forward_pre_hook(spy)
"""


def write_model(folder, *parts, name="model.py"):
    path = Path(folder) / name
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text(PRELUDE + "".join(textwrap.dedent(part) + "\n" for part in parts))
    return path


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


class Served:
    """A run in this process. Runs share the process's RNG state, so only one may be open at a time."""

    def __init__(self, path, access=None, token=None, **options):
        options = {"run_dir": path.parent / "run", "paused": True, "eval_every": 0, "device": "cpu"} | options
        self.host, self.file = launch(Options(str(path), **options), access or Access(port=0), token=token)
        self.run, self.state, self.run_dir = self.host.run, self.host.run.state, options["run_dir"]
        self.model, self.optimizer = self.state.network.model, self.state.network.optimizer
        self.module = sys.modules.get(Path(str(path).split(":")[0]).stem)
        self.host.start_server()
        self.address = self.host.address
        self.client = wlab.connect(self.address, token=token)
        self._save = True
        self._thread = threading.Thread(target=self._train, daemon=True)
        self._thread.start()

    def _train(self):
        training_loop.train(self.run)
        self.run.close(save=self._save)

    def __getattr__(self, name):
        return getattr(self.client, name)

    def read(self, function):
        return self.run.submit(Read(function)).result(60)

    def bits(self):
        """Weights, buffers and optimizer state, to compare with ==."""
        return self.read(lambda _: bits(self.model, self.optimizer))

    def until(self, state):
        return wait_for(lambda: (now := self.client.status()).state == state and now)

    def seen_ids(self):
        return [(batch[:, 0, 0, 0] * 128).round().long().tolist() for batch in self.module.seen]

    def close(self, save=True):
        """Without `save` it leaves the folder as a crash would, but for metrics not yet written."""
        if self.host:
            self._save = save
            self.run.request_stop()
            self._thread.join(60)
            self.host.close()
            self.client.close()
            self.host = None


def bits(model, optimizer=None):
    tensors = dict(model.state_dict())
    for i, state in ({} if optimizer is None else optimizer.state_dict()["state"]).items():
        tensors |= {f"{i}.{key}": value for key, value in state.items() if isinstance(value, torch.Tensor)}
    return {name: (tuple(t.shape), t.detach().to_dense().numpy().tobytes()) for name, t in tensors.items()}


def without_health(curves):
    """A script's own `lr` stays."""
    return {name: values for name, values in curves.items() if not curve_of(name) or PREFIX + name in curves}


def untimed(curves):
    """Without the curves whose values, or whose steps, depend on the clock."""
    timed = ("step-time", "data-wait", "memory", "per-second", "grad-clipped", "lr", "tokens-seen")
    return {name: values for name, values in curves.items() if not name.rstrip("-0123456789").endswith(timed)}


def bits_of_file(path):
    """The tensors of a safetensors file, to compare with ==."""
    return {name: (array.shape, array.tobytes()) for name, array in load_file(path).items()}


@contextmanager
def refused(code, *mentions, kind=wlab.Refused):
    """The block must raise an error of this kind and code. `mentions` are patterns for values that it must name."""
    with pytest.raises(kind) as caught:
        yield caught
    assert caught.value.code == code, f"{caught.value.code}: {caught.value}"
    for pattern in mentions:
        assert re.search(pattern, str(caught.value)), f"{pattern!r} is not in {str(caught.value)!r}"


def command(*arguments, env=None, fresh=False, **options):
    """Runs `wlab ...` to its end. It is forked, unless the test is about the start of a `fresh` interpreter."""
    env = os.environ | (env or {})
    if fresh:
        line = [*WLAB, *map(str, arguments)]
        return subprocess.run(line, capture_output=True, text=True, stdin=subprocess.DEVNULL, env=env, **options)
    return ForkedCommand(arguments, env=env, **options).finish()


def outputs_without_wlab(path, *inputs):
    """What an exported program gives in a process that can import neither wlab nor the model's libraries."""
    script = """if True:
        import sys
        sys.modules.update(wlab=None, torchvision=None, transformers=None)
        import torch
        program = torch.export.load(sys.argv[1]).module()
        with torch.no_grad():
            torch.save([program(x) for x in torch.load(sys.argv[2])], sys.argv[2])
    """
    torch.save(inputs, values := f"{path}.values")
    result = subprocess.run([sys.executable, "-c", script, path, values], capture_output=True, text=True, cwd="/")
    assert result.returncode == 0, result.stderr
    return torch.load(values)


class Process:
    """`wlab serve` or `wlab run` as a process of its own. It is forked, unless there is a `launcher`, such as WLAB."""

    def __init__(self, command, *arguments, launcher=None, **options):
        line = [command, "--port", "0", "--json", *map(str, arguments)]
        if launcher:
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            self.process = subprocess.Popen([*launcher, *line], text=True, **pipes, **options)
        else:
            self.process = ForkedCommand(line, **options)
        first = json.loads(self.process.stdout.readline() or pytest.fail(self.process.communicate()[1]))
        assert "address" in first, first
        self.address = first["address"]
        self.client = wlab.connect(self.address)

    def __getattr__(self, name):
        return getattr(self.client, name)

    def end(self, signal=None):
        if signal:
            self.process.send_signal(signal)
        self.out, self.err = self.process.communicate(timeout=120)
        self.client.close()
        return self.process.returncode


class OnlyExperimentService(grpc.GenericRpcHandler):
    """A server that passes ExperimentService on to a real one, and has nothing else."""

    def __init__(self, target):
        self.channel = grpc.insecure_channel(target)
        self.requests = []
        self.server = grpc.server(ThreadPoolExecutor(8), handlers=[self])
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def service(self, details):
        method = details.method
        if method == "/ExperimentService/StreamStatus":
            return grpc.unary_stream_rpc_method_handler(lambda request, _: self.channel.unary_stream(method)(request))

        def forward(request, _):
            self.requests.append((method, request))
            return self.channel.unary_unary(method)(request)

        return grpc.unary_unary_rpc_method_handler(forward) if method.startswith("/ExperimentService/") else None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.channel.close()
        self.server.stop(0).wait()
