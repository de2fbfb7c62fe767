"""Exporting a checkpoint, an EMA, and a run that has ended."""

import copy
import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
import zoo
from harness import ATTENTION, bits, command, refused
from sampling import one_in
from scripted import X, mlp, scripted
from torch import nn

import wlab

STORED = Path(__file__).parents[2] / "compatibility" / "stored"
RECIPE = """optimizer {
  adam_optimizer { learning_rate { constant_learning_rate { learning_rate: 0.01 } } }
  use_moving_average: true
  moving_average_decay: 0.5
}"""


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "run.db-" not in path.name}


def assert_holds(path, tensors):
    torch.testing.assert_close(dict(torch.load(path, weights_only=True)), dict(tensors), rtol=0, atol=0)


def test_a_served_runs_checkpoint_and_ema_while_it_is_live_and_after_it_is_killed(serve, tmp_path):
    (tmp_path / "recipe.config").write_text(RECIPE)
    run, out = serve(ATTENTION, config=str(tmp_path / "recipe.config")), tmp_path / "model.pth"
    run.step(2)
    number, then = run.checkpoint().checkpoint, copy.deepcopy(run.model.state_dict())
    run.step(1)
    run.prune("attention", heads=[1])
    now, x = copy.deepcopy(run.model.state_dict()), run.module.X[:5]
    averages = {name: run.state.network.ema.of[p].clone() for name, p in run.model.named_parameters()}
    expected = zoo.outputs(run.model, x)

    assert (run.export(out, checkpoint=number).step, run.status().step) == (2, 3)
    assert_holds(out, then)
    run.export(out, ema=True)
    assert_holds(out, averages)
    assert not torch.equal(averages["out.weight"], now["out.weight"])
    with refused("no_such_checkpoint", "99"):
        run.export(out, checkpoint=99)
    run.step(2)
    run.close(save=False)

    before = files_in(run.run_dir)
    with wlab.open_run(run.run_dir) as ended:
        file = ended.export(tmp_path / "model.pt2")
        assert file.step == 3 and any("step 5" in note for note in file.notes)
        torch.testing.assert_close(torch.export.load(file.path).module()(x), expected)
        assert ended.export(out, checkpoint=number).notes == []
        assert_holds(out, then)
        with refused("no_such_checkpoint", "99"):
            ended.export(out, checkpoint=99)
    assert files_in(run.run_dir) == before


def tied_model():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), *mlp())
    model[2].weight = model[0].weight
    model.register_buffer("cache", torch.ones(2), persistent=False)
    return model


def test_an_own_loops_emas_while_it_is_live_and_after_it_has_ended(tmp_path):
    model, out = tied_model(), tmp_path / "model.pt"
    fast_ema, slow_ema = (copy.deepcopy(model).requires_grad_(False) for _ in range(2))

    def average(step):
        for weight, fast, slow in zip(model.parameters(), fast_ema.parameters(), slow_ema.parameters()):
            fast.lerp_(weight.detach(), 0.5)
            slow.lerp_(weight.detach(), 0.1)

    with scripted(tmp_path / "run", model, torch.optim.Adam(model.parameters()), average) as run:
        run.step(3)
        run.prune("name:3", [0])
        with refused("ambiguous_name", "fast_ema", "slow_ema") as caught:
            run.export(out, ema=True)
        name = next(word for word in str(caught.value).split("`") if word.endswith("slow_ema"))
        run.export(out, ema=name)
        assert_holds(out, slow_ema.state_dict())
        with refused("unsupported_by_run", "other", "fast_ema"):
            run.export(out, ema="other")

    written = command("export", out, "--run-dir", tmp_path / "run", "--ema-name", name, "--json")
    assert (json.loads(written.stdout)["step"], json.loads(written.stdout)["format"]) == (3, "pt")
    assert_holds(out, slow_ema.state_dict())
    with wlab.open_run(tmp_path / "run") as ended:
        ended.export(out)
        assert_holds(out, model.state_dict())
        ended.export(tmp_path / "model.safetensors")
        with refused("unsupported_by_run", r"\.pt ", "--resume"):
            ended.export(tmp_path / "model.onnx")
    fresh = wlab.load_into(tied_model(), tmp_path / "model.safetensors")
    assert torch.equal(zoo.outputs(fresh, X), zoo.outputs(model, X))


class WithEMA(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()
        self.ema = copy.deepcopy(self.net).requires_grad_(False)

    def forward(self, x):
        return self.net(x)


def test_an_ema_inside_the_model(tmp_path):
    model = WithEMA()
    with scripted(tmp_path / "run", model, torch.optim.Adam(model.net.parameters())) as run:
        run.step(2)
    with wlab.open_run(tmp_path / "run") as ended:
        ended.export(tmp_path / "model.pt", ema=True)
    assert bits(wlab.load_into(mlp(1), tmp_path / "model.pt", key="net")) == bits(model.ema) != bits(model.net)


@pytest.mark.parametrize("version", one_in(2, [1, 2]))
@pytest.mark.fresh_subcommands
def test_a_released_folder(serve, tmp_path, version):
    """The first was killed after its last edit. Both have moved, with their model files."""
    if version == 1:
        shutil.copytree(STORED / "1", tmp_path / "a")
    else:
        shutil.unpack_archive(STORED / "2.tar.gz", tmp_path / "a")
    with wlab.open_run(tmp_path / "a" / "run") as ended:
        step = ended.export(tmp_path / "model.pt").step
    run = serve(eval_every=None)
    assert run.until("paused").step == step
    assert_holds(tmp_path / "model.pt", run.model.state_dict())
    with refused("unsupported_by_run", "use_moving_average"):
        run.export(tmp_path / "model.pt", ema=True)
    wlab.load_into(runpy.run_path(tmp_path / "a" / "model.py")["model"], tmp_path / "model.pt")
