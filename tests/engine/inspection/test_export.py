"""`wlab export` and `wlab.load_into`."""

import json
import os
import runpy

import architectures
import pytest
import torch
import zoo
from harness import ATTENTION, CNN, MLP, command, outputs_without_wlab, refused
from safetensors.torch import load_file, save_file
from sampling import one_in
from torch import nn

import wlab
from wlab import UsageError
from wlab.surgery.exported_weights import writing


def edited(run):
    run.step(3)
    run.prune(1, [1])
    run.grow(2, 2)
    run.step(3)
    return run


@pytest.mark.parametrize("model", one_in(2, [pytest.param(ATTENTION, id="attention"), pytest.param(CNN, id="cnn")]))
def test_both_files_give_the_models_outputs_and_leave_the_run_alone(serve, tmp_path, model):
    run = edited(serve(model, folder="twin"))
    run.step(3)
    unwatched = run.bits()
    run = edited(serve(model))
    x = run.module.X[:7]
    expected = zoo.outputs(run.model, x)
    written = json.loads(command("export", "model.pt2", "--json", "--server", run.address, cwd=tmp_path).stdout)
    assert (written["step"], written["size"]) == (6, os.path.getsize(tmp_path / "model.pt2"))
    run.export(tmp_path / "model.SafeTensors")
    assert load_file(tmp_path / "model.SafeTensors").keys() == run.model.state_dict().keys()
    run.step(3)
    assert run.bits() == unwatched

    torch.testing.assert_close(outputs_without_wlab(tmp_path / "model.pt2", x, x[:1]), [expected, expected[:1]])
    fresh = runpy.run_path(tmp_path / "a" / "model.py")["model"]
    parameters = list(fresh.parameters())
    assert wlab.load_into(fresh, tmp_path / "model.SafeTensors") is fresh
    assert torch.equal(zoo.outputs(fresh, x), expected)
    assert all(a is b for a, b in zip(parameters, fresh.parameters()))
    assert repr(fresh) == repr(run.model)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", architectures.MODELS)
def test_every_architecture_loads_into_a_fresh_model(tmp_path, name):
    model, x = zoo.randomised(architectures.MODELS[name])
    network = zoo.network_of(model, x)
    for layer in network.layers[:-1]:
        zoo.grow(network, layer.id, 1)
    (tmp_path / "model.safetensors").write_bytes(writing.as_safetensors(writing.contents(network)))
    (tmp_path / "model.pt").write_bytes(writing.as_pt(writing.contents(network)))
    torch.save(model.state_dict(), tmp_path / "without_sizes.pt")
    for file in ("model.safetensors", "model.pt", "without_sizes.pt"):
        fresh = wlab.load_into(architectures.MODELS[name]().double(), tmp_path / file)
        assert torch.equal(zoo.outputs(fresh, x), zoo.outputs(model, x)), file


def test_a_compiled_model_and_named_inputs(serve, tmp_path):
    run = serve("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b = torch.compile(nn.Linear(36, 5), backend="eager"), nn.Linear(5, 3)

            def forward(self, image, scale, labels=None, squash=False):
                scores = self.b(self.a(image.flatten(1)) * scale)
                scores = scores.tanh() if squash else scores
                return {"scores": scores, "loss": None if labels is None else F.cross_entropy(scores, labels)}

        model = torch.compile(Net(), backend="eager")

        def step(model, batch):
            return model(image=batch[0], scale=batch[0][:, 0, 0, :1], labels=batch[1], squash=True)["loss"]
    """)
    run.prune(0, [0])
    assert "image=float32 [any, 1, 6, 6], scale=float32 [any, 1]" in run.export(tmp_path / "model.pt2").notes[0]
    inputs = {"image": torch.rand(5, 1, 6, 6), "scale": torch.rand(5, 1)}
    found = torch.export.load(tmp_path / "model.pt2").module()(**inputs)
    torch.testing.assert_close(found, {"scores": run.model(**inputs, squash=True)["scores"]})
    run.export(tmp_path / "model.safetensors")
    assert load_file(tmp_path / "model.safetensors").keys() == {"a.weight", "a.bias", "b.weight", "b.bias"}
    assert wlab.load_into(run.module.Net(), tmp_path / "model.safetensors").b.in_features == 4


def test_positional_targets_are_left_out_and_a_fixed_batch_size_is_reported(serve, tmp_path):
    run = serve("""
        class Net(nn.Linear):
            def forward(self, x, targets=None):
                scores = super().forward(x.view(int(x.size(0)), -1))
                return scores, None if targets is None else F.cross_entropy(scores, targets)

        model = Net(36, 3)

        def step(model, batch):
            return model(*batch)[1]
    """)
    (tmp_path / "model.pt2").touch(0o600)
    takes, warning = run.export(tmp_path / "model.pt2").notes
    assert "float32 [3, 1, 6, 6]" in takes
    assert "only this batch size" in warning
    assert (tmp_path / "model.pt2").stat().st_mode & 0o777 == 0o600
    (tmp_path / "loop.pt2").symlink_to("loop.pt2")
    with refused("file_unwritable"):
        run.export(tmp_path / "loop.pt2")


def test_a_failed_export_leaves_the_old_file(serve, tmp_path):
    run = serve("""
        class Net(nn.Linear):
            def forward(self, x):
                x = super().forward(x.flatten(1))
                return x if x.sum() > 0 else 2 * x

        model = Net(36, 3)
    """)
    folder = tmp_path / "out"
    folder.mkdir()
    (folder / "model.pt2").write_text("older")
    with refused("export_failed", r"model\.py:\d+.*safetensors"):
        run.export(folder / "model.pt2")
    with refused("invalid_value", r"\.pt2.*\.safetensors", kind=UsageError):
        run.export(folder / "model.h5")
    with refused("file_unwritable", "model.safetensors"):
        run.export(folder / "missing" / "model.safetensors")
    assert [(path.name, path.read_text()) for path in folder.iterdir()] == [("model.pt2", "older")]


def test_a_file_that_does_not_fit_leaves_the_model_alone(serve, tmp_path):
    run = edited(serve(CNN))
    path = tmp_path / "model.safetensors"
    run.export(path)
    other = runpy.run_path(tmp_path / "a" / "model.py")["model"]
    other[11] = nn.Conv1d(12, 3, 1)
    before = {name: tensor.clone() for name, tensor in other.state_dict().items()}
    (tmp_path / "cut.safetensors").write_bytes(path.read_bytes()[:-9])
    for file, code, mention in (
        (path, "weights_mismatch", r"11\.weight.*\[3, 12, 1\]"),
        (tmp_path / "cut.safetensors", "file_unreadable", "cut.safetensors"),
        (tmp_path / "none.safetensors", "no_such_file", "none.safetensors"),
        (tmp_path / "model.pt2", "file_unreadable", "torch.export.load"),
        (run.run_dir / "checkpoints" / "000001.safetensors", "file_unreadable", "wlab export"),
    ):
        with refused(code, mention):
            wlab.load_into(other, file)
    torch.testing.assert_close(other.state_dict(), before, rtol=0, atol=0)
    with refused("weights_mismatch", r"0\.bias"):
        wlab.load_into(nn.Linear(2, 2), path)


def test_a_file_without_sizes_is_read_by_its_shapes(serve, tmp_path):
    run = serve(MLP)
    run.prune(0, [1])
    save_file(run.model.state_dict(), tmp_path / "plain.safetensors")
    fresh = wlab.load_into(runpy.run_path(tmp_path / "a" / "model.py")["model"], tmp_path / "plain.safetensors")
    assert repr(fresh) == repr(run.model)
