"""`wlab export model.onnx`."""

import sys

import onnxruntime
import pytest
import torch
import zoo
from harness import ATTENTION, refused
from language_models import logits_of
from sampling import one_in
from scripted import X, mlp, scripted

DEPTHWISE = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Sequential(nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 6, 3, groups=6))
        self.drop, self.out = nn.Dropout(), nn.Linear(24, 3)

    def forward(self, image):
        with torch.autocast("cpu", enabled=AUTOCAST):
            return self.out(self.drop(self.conv(image).view(len(image), -1))).float()

AUTOCAST = True
model = Net()
"""
TOKENS = """
import language_models
train_data, eval_data = TensorDataset(torch.randint(1, 20, (32, 8))), None
def step(model, batch):
    logits = language_models.logits_of(model({}))
    return F.cross_entropy(logits.transpose(1, 2), batch[0])
"""
ENCODER = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(20, 16), nn.Linear(16, 20)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 24, batch_first=True), 1)

    def forward(self, ids):
        mask = torch.ones(ids.size(1), ids.size(1), dtype=torch.bool).triu(1)
        return self.out(self.encoder(self.embed(ids), mask, ids == 0))

model = Net()
"""
NAMED = "input_ids=batch[0], attention_mask=batch[0] > 0"


def run_onnx(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    outputs = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    return {value.name: torch.tensor(array) for value, array in zip(session.get_outputs(), outputs)}


def test_a_pruned_cnn_and_its_checkpoint_take_any_batch_and_training_goes_on_unchanged(serve, tmp_path):
    def edited(run):
        run.step(2)
        number = run.checkpoint().checkpoint
        run.module.AUTOCAST = False
        then = zoo.outputs(run.model, run.module.X[:7])
        run.module.AUTOCAST = True
        run.prune(0, [1])
        return number, then

    edited(run := serve(DEPTHWISE, folder="twin"))
    run.step(2)
    unwatched = run.bits()
    number, then = edited(run := serve(DEPTHWISE))
    takes, checked = run.export(tmp_path / "now.onnx").notes
    assert "image=float32 [batch, 1, 6, 6]" in takes and "batch sizes 1, 3, 5" in checked
    run.export(tmp_path / "then.onnx", checkpoint=number)
    x, run.module.AUTOCAST = run.module.X[:7], False
    torch.testing.assert_close(run_onnx(tmp_path / "now.onnx", image=x), {"output": zoo.outputs(run.model, x)})
    torch.testing.assert_close(run_onnx(tmp_path / "then.onnx", image=x), {"output": then})
    run.module.AUTOCAST = True
    run.step(2)
    assert run.bits() == unwatched
    assert not list(tmp_path.glob("*.data")) and b"model.py" not in (tmp_path / "now.onnx").read_bytes()


SEQUENCES = [
    pytest.param("model = language_models.gpt2()", NAMED, "transformer.h.0.attn.c_attn", id="gpt2"),
    pytest.param("model = language_models.llama()", NAMED, "model.layers.0.self_attn.k_proj", id="llama"),
    pytest.param("model = torch.compile(language_models.GPT(), backend='eager')", "batch[0]", "attn.c_attn", id="gpt"),
    pytest.param(ENCODER, "batch[0]", 2, id="encoder"),
]


@pytest.mark.parametrize(("model", "arguments", "layer"), one_in(4, SEQUENCES))
def test_a_pruned_transformer_takes_any_batch_and_length(serve, tmp_path, model, arguments, layer):
    run = serve(TOKENS.format(arguments), model)
    run.prune(layer, heads=[1])
    assert "int64 [batch, sequence]" in run.export(tmp_path / "model.onnx").notes[0]
    ids = torch.randint(1, 20, (4, 11))
    names = [value.name for value in onnxruntime.InferenceSession(tmp_path / "model.onnx").get_inputs()]
    inputs = dict(zip(names, (ids, ids > 0)))
    (found,) = run_onnx(tmp_path / "model.onnx", **inputs).values()
    torch.testing.assert_close(found, logits_of(run.model.eval()(**inputs)), rtol=1e-3, atol=1e-3)


def test_an_lstm(serve, tmp_path):
    run = serve(ATTENTION)
    run.prune("lstm", [0])
    run.export(tmp_path / "model.onnx")
    x = run.module.X[:9]
    torch.testing.assert_close(run_onnx(tmp_path / "model.onnx", x=x), {"output": zoo.outputs(run.model, x)})


def test_an_own_loop(tmp_path):
    model = mlp()
    with scripted(tmp_path / "run", model, torch.optim.Adam(model.parameters())) as run:
        run.step(2)
        run.prune(0, [0])
        run.export(tmp_path / "model.onnx")
    torch.testing.assert_close(run_onnx(tmp_path / "model.onnx", input=X), {"output": zoo.outputs(model, X)})


def test_a_branch_on_values_and_a_missing_package_are_refused(serve, tmp_path, monkeypatch):
    run = serve("""
        class Net(nn.Linear):
            def forward(self, x):
                x = super().forward(x.flatten(1))
                return x if x.abs().sum() > 0 else 2 * x + 1

        model = Net(36, 3)
    """)
    with refused("export_failed", r"model\.py:\d+"):
        run.export(tmp_path / "model.onnx")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with refused("missing_package", "pip install onnx onnxruntime onnxscript"):
        run.export(tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()
