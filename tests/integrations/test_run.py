"""`wlab run`, on scripts that do not know of wlab."""

import json
import signal
import subprocess
import sys
import textwrap

import pytest
import torch
from harness import ROOT, command
from loops import steer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

USUAL = ROOT / "tests" / "support" / "scripts" / "usual.py"
START = """
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
def data(size): return DataLoader(TensorDataset(torch.rand(size, 4), torch.rand(size, 4)), 4)
"""


def test_left_alone_a_script_ends_with_the_same_bits(tmp_path):
    plain = subprocess.run([sys.executable, USUAL], cwd=tmp_path, capture_output=True, text=True, check=True)
    weights = torch.load(tmp_path / "weights.pt")
    served = command("run", "--port", 0, "--tensorboard", USUAL, "--port", "mine", cwd=tmp_path, fresh=True)
    assert (served.returncode, served.stdout) == (0, plain.stdout), served.stderr
    assert all(tensor.equal(weights[name]) for name, tensor in torch.load(tmp_path / "weights.pt").items())

    events = EventAccumulator(str(tmp_path / "wlab-runs/usual/tensorboard/branch-1")).Reload()
    assert [point.step for point in events.Scalars("loss/train")] == list(range(1, 22))
    printed = [[float(word) for word in line.split()[1:]] for line in plain.stdout.splitlines()]
    for column, tag in enumerate(("loss/eval", "acc/eval")):
        assert [(p.step, p.value) for p in events.Scalars(tag)] == [
            (7 * epoch, pytest.approx(row[column], rel=1e-5)) for epoch, row in enumerate(printed, 1)
        ]


def test_a_script_is_steered_from_the_command_line(spawn, tmp_path):
    run = spawn("run", "--paused", "--tensorboard", USUAL, "--epochs", 1000)

    def seen():
        return [[int(i) for i in line.split()] for line in (tmp_path / "ids.txt").read_text().splitlines()]

    steer(run, seen, 1, 100)
    server = ("--server", run.address)
    pruned = command("prune", "--layer", "conv", "--neurons", 0, *server)
    assert "`wlab undo`" in pruned.stdout
    assert command("step", 2, *server).returncode == 0
    assert "does not offer `set batch-size`" in command("status", *server).stdout
    assert run.end(signal.SIGTERM) == 143 and "Traceback" not in run.err
    folder = tmp_path / "wlab-runs" / "usual"
    assert json.loads(command("checkpoints", "--run-dir", folder, "--json").stdout)[-1]["step"] == 41
    edits = (
        EventAccumulator(str(folder / "tensorboard/branch-1"), {"tensors": 0}).Reload().Tensors("edits/text_summary")
    )
    assert b"Removed neuron 0" in edits[-1].tensor_proto.string_val[0]


def test_the_main_optimizer_is_named_with_a_flag(spawn, tmp_path):
    script = tmp_path / "gan.py"
    script.write_text(
        START
        + textwrap.dedent("""
        maker, judge = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 4)), nn.Linear(4, 1)
        opt_maker, opt_judge = torch.optim.SGD(maker.parameters(), 0.1), torch.optim.Adam(judge.parameters())
        loader = data(40)
        while True:
            for real, noise in loader:
                opt_judge.zero_grad()
                (judge(maker(noise).detach()) - judge(real)).mean().backward()
                opt_judge.step()
                opt_maker.zero_grad()
                (-judge(maker(noise))).mean().backward()
                opt_maker.step()
        """)
    )
    refused = command("run", "--port", 0, "--optimizer", "opt_makr", script, cwd=tmp_path)
    assert refused.returncode == 2 and not (tmp_path / "wlab-runs" / "gan").exists() and "opt_maker" in refused.stderr
    run = spawn("run", "--paused", "--optimizer", "opt_maker", script)
    run.step(3)
    run.prune("name:0", [1])
    run.step(3)
    assert [layer.neurons for layer in run.layers()] == [4, 4, 1] and run.status().samples_seen == 24
    run.stop()
    assert run.end() == 0


def test_a_script_keeps_its_own_start_and_its_own_errors(tmp_path):
    script = tmp_path / "fails.py"
    script.write_text(
        'import os\nos.environ["OMP_NUM_THREADS"] = "2"'
        + START
        + textwrap.dedent("""
        print(torch.get_num_threads())
        model, peeked, labelled = nn.Linear(4, 4), data(12), data(20)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(next(iter(peeked))[0])
        for x, y in labelled:
            nn.MSELoss()(model(x), y).backward()
            optimizer.step()
        model(torch.rand(3))
        """)
    )
    result = command("run", "--port", 0, script, cwd=tmp_path, fresh=True)
    assert (result.returncode, result.stdout) == (1, "2\n")
    assert "20 samples" in result.stderr
    saved = command("checkpoints", "--run-dir", tmp_path / "wlab-runs" / "fails", "--json")
    assert [checkpoint["step"] for checkpoint in json.loads(saved.stdout)] == [0, 5]
    assert "model(torch.rand(3))" in result.stderr and "integrations" not in result.stderr
    script.write_text("print('nothing')")
    assert "saw no training" in command("run", script, cwd=tmp_path).stderr
    assert command("run", "absent.py").returncode == 2
