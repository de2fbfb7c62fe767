"""An error in wlab's own code, or a loop that it cannot follow, does not end the script unless it is strict."""

import os
import textwrap
from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from discovered import watched
from forked_command import ForkedCommand
from forked_ranks import rank_environments
from harness import bits, command, refused
from loops import data, parts
from torch import nn
from torch.utils.data import DataLoader

import wlab
from wlab.engine.training.neuron_stats import ActivationCounter, NeuronStats
from wlab.engine.training.step_hooks import StepHooks
from wlab.integrations.attachment import Attachment
from wlab.integrations.data.batch_filter import BatchFilter
from wlab.integrations.data.batch_matcher import BatchMatcher
from wlab.integrations.data.loaders import Loaders
from wlab.integrations.data.sample_reader import SampleReader
from wlab.integrations.evaluation.evaluations import Evaluations
from wlab.integrations.opening.discovery import Discovery
from wlab.integrations.steps.pass_recorder import PassRecorder
from wlab.integrations.steps.step_tracker import StepTracker
from wlab.launch.options import AttachOptions, VariableNames
from wlab.run_folders.opening import FolderChannel
from wlab.surgery.network import Network


def script(wrap=lambda model: model):
    model, optimizer, loader = parts(48)
    called, held_out = wrap(model), DataLoader(torch.utils.data.TensorDataset(*(-t for t in data(8).tensors[:1])), 8)
    for _ in range(3):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(called(x), y).backward()
            optimizer.step()
        with torch.no_grad():
            for (x,) in held_out:
                called(x)
    return bits(model, optimizer), torch.rand(1).item()


def break_at(monkeypatch, owner, name, call):
    original, calls = getattr(owner, name), []

    def broken(*args, **kwargs):
        calls.append(name)
        if len(calls) >= call:
            raise ZeroDivisionError("planted")
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, broken)
    return calls


FEATURES = [
    (SampleReader, "before_backward", 3),
    (SampleReader, "after_backward", 3),
    (Evaluations, "enters", 2),
    (ActivationCounter, "_count", 5),
    (NeuronStats, "after_step", 3),
    (Network, "__init__", 1),
]
CORE = [
    (Discovery, "trained", 1),
    (Loaders, "add", 9),
    (Loaders, "proxy", 3),
    (BatchFilter, "pass_begins", 1),
    (BatchMatcher, "claim", 4),
    (StepTracker, "enters", 4),
    (PassRecorder, "after_backward", 4),
    (StepHooks, "before_update", 4),
    (StepHooks, "after_update", 4),
]


@pytest.mark.parametrize(("owner", "name", "call"), FEATURES)
def test_a_feature_that_fails_is_turned_off(owner, name, call, monkeypatch, tmp_path, capsys):
    calls = break_at(monkeypatch, owner, name, call)
    metrics, notes, result = watched(script, tmp_path, strict=False)
    assert result == script() and len(calls) == call
    assert "feature_off" in notes and list(metrics["train-loss"]) == list(range(1, 19))
    assert capsys.readouterr().err.count("ZeroDivisionError: planted") == 1


@pytest.mark.parametrize(("owner", "name", "call"), CORE)
def test_after_any_other_error_wlab_detaches(owner, name, call, monkeypatch, tmp_path, capsys):
    calls, unpatched = break_at(monkeypatch, owner, name, call), nn.Module.__call__
    with Attachment(AttachOptions(port=0, run_dir=tmp_path, strict=False), Discovery(VariableNames())):
        result = script()
        assert nn.Module.__call__ is unpatched
    assert result == script() and len(calls) == call
    assert capsys.readouterr().err.count("ZeroDivisionError: planted") == 1
    if owner is not Discovery:
        assert len(wlab.Client(FolderChannel(tmp_path)).metrics()["train-loss"]) >= 3


@pytest.mark.parametrize(("owner", "name", "call"), [FEATURES[0], FEATURES[3], CORE[0], CORE[-1]])
def test_strict_makes_it_fatal(owner, name, call, monkeypatch, tmp_path):
    break_at(monkeypatch, owner, name, call)
    with pytest.raises(ZeroDivisionError):
        watched(script, tmp_path, strict=True)


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_model_has_metrics_but_no_layers(tmp_path):
    metrics, notes, result = watched(lambda: script(torch.jit.script), tmp_path, strict=False)
    assert result == script(torch.jit.script) and "feature_off" in notes and len(metrics["train-acc"]) == 18


def by_hand(steps):
    model = nn.Linear(2, 1)
    for _ in range(20):
        model.zero_grad()
        model(torch.ones(2)).sum().backward()
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad, alpha=-0.1)
        steps.append(1)


def without_a_module(steps):
    image = torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.SGD([image], 0.1)
    for _ in range(20):
        (image - 1).square().sum().backward()
        optimizer.step()
        steps.append(1)


@pytest.mark.parametrize(("loop", "code"), [(by_hand, "no_training"), (without_a_module, "cannot_attach")])
def test_a_loop_that_cannot_be_followed_is_named_within_its_first_steps(loop, code, tmp_path, capsys):
    def run(steps, strict):
        with Attachment(AttachOptions(port=0, run_dir=tmp_path, strict=strict), Discovery(VariableNames())):
            loop(steps)

    run(steps := [], strict=False)
    assert len(steps) == 20 and capsys.readouterr().err.count("The script runs on.") == 1
    with refused(code):
        run(steps := [], strict=True)
    assert len(steps) < 10


def test_a_folder_that_cannot_be_made_ends_the_script_only_if_it_was_asked_for(tmp_path, monkeypatch):
    monkeypatch.delenv("WLAB_STRICT")
    (tmp_path / "wlab-runs").write_text("a file")
    (tmp_path / "train.py").write_text("import torch\nprint('trained')")
    result = command("run", "train.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "trained\n") and "cannot attach" in result.stderr
    result = command("run", "--port", 0, "--run-dir", "wlab-runs/mine", "train.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "") and "Traceback" not in result.stderr


@pytest.mark.parametrize("rank", [0, 1])
def test_after_an_error_on_one_rank_all_train_on(rank, tmp_path, monkeypatch):
    monkeypatch.delenv("WLAB_STRICT")
    (tmp_path / "train.py").write_text(
        textwrap.dedent(f"""
        import torch
        from wlab.integrations.steps.pass_recorder import PassRecorder
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(9):
            if step == 4 and torch.distributed.get_rank() == {rank}:
                PassRecorder.after_backward = None
            optimizer.zero_grad()
            model(torch.rand(4, 2)).sum().backward()
            optimizer.step()
        open(f"rank{{torch.distributed.get_rank()}}.txt", "w").write(str(model.module.weight.tolist()))
        torch.distributed.destroy_process_group()
        """)
    )
    line = ["run", "--port", 0, "train.py"]
    with ExitStack() as stack:
        ranks = [ForkedCommand(line, tmp_path, os.environ | own) for own in rank_environments(2)]
        for process in ranks:
            stack.callback(process.kill)
        results = [process.finish() for process in ranks]
    assert [result.returncode for result in results] == [0, 0] and "TypeError" in results[rank].stderr, results
    assert (tmp_path / "rank0.txt").read_text() == (tmp_path / "rank1.txt").read_text()
