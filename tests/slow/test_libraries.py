"""Models from torchvision and Transformers. `make test-zoo` installs those, and runs this."""

import runpy

import pytest
import torch
from harness import command, outputs_without_wlab

import wlab

pytest.importorskip("torchvision", reason="it needs the second environment: make test-zoo")
pytest.importorskip("transformers", reason="it needs the second environment: make test-zoo")

import zoo_surgery

RESNET = """
import torch, torchvision
model = torchvision.models.resnet18(num_classes=4)
labels = torch.arange(256) % 4
images = torch.randn(256, 3, 32, 32) + 0.15 * torch.randn(4, 3, 32, 32)[labels]
train_data = torch.utils.data.TensorDataset(images, labels)
optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
batch_size, example = 16, images[:5]
"""
GPT2 = """
import torch, transformers
model = transformers.GPT2LMHeadModel(
    transformers.GPT2Config(vocab_size=30, n_embd=32, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
)
text = (torch.randint(30, (256, 1)) + 7 * torch.arange(12)) % 30
train_data = torch.utils.data.TensorDataset(text)
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
batch_size, example = 16, text[:5, :9]

def step(model, batch):
    return model(input_ids=batch[0], labels=batch[0]).loss
"""
EDITS = {
    RESNET: [
        "prune --layer layer2.0.conv1 --neurons 0-15",
        "prune --layer conv1 --neurons 3,4",
        "grow --layer layer4.1.conv2 --count 8",
        "sort --layer layer1.0.conv1 --by trigger_rate",
    ],
    GPT2: [
        "prune --layer transformer.h.0.attn.c_attn --heads 0,1",
        "grow --layer transformer.h.1.attn.c_attn --count 1",
        "prune --layer transformer.h.0.mlp.c_fc --neurons 0-9",
        "grow --layer transformer.wte --count 4",
    ],
}


@pytest.mark.parametrize("source", EDITS, ids=["resnet18", "gpt2"])
def test_a_real_model_is_edited_mid_run_and_exported(spawn, tmp_path, source):
    (tmp_path / "model.py").write_text(source)
    run = spawn("serve", "model.py", "--paused")
    run.step(5)
    for line in EDITS[source]:
        result = command(*line.split(), "--server", run.address)
        assert result.returncode == 0, result.stderr
    run.step(45)
    losses = list(run.metrics()["train-loss"].values())
    assert sum(losses[-8:]) < 0.5 * sum(losses[5:13])

    for name in ("model.pt2", "model.safetensors"):
        run.export(tmp_path / name)
    file = runpy.run_path(tmp_path / "model.py")
    model, x = wlab.load_into(file["model"], tmp_path / "model.safetensors").eval(), file["example"]
    assert sum(p.numel() for p in model.parameters()) == run.status().parameters
    assert next(model.parameters()).flatten(1).T.tolist() == (
        run.weights(0).weights if source is GPT2 else torch.tensor(run.weights(0).weights).T.tolist()
    )
    (found,) = outputs_without_wlab(tmp_path / "model.pt2", x)
    if source is GPT2:
        assert [block.attn.num_heads for block in model.transformer.h] == [2, 5]
        text = (1 + 7 * torch.arange(12)[None]) % 30  # without a 0, at which generating would end
        assert model.generate(text[:, :9], max_new_tokens=3, pad_token_id=0).equal(text)
        torch.testing.assert_close(found, {"logits": model(x).logits})
    else:
        torch.testing.assert_close(found, model(x))


QUICK = {
    **dict.fromkeys(["gpt2", "bert", "llama", "vit", "transformer_encoder", "lstm", "mixed"], 5),
    **dict.fromkeys(["resnet18", "mobilenet_v3_small", "shufflenet_v2_x0_5", "squeezenet1_1"], 3),
}


@pytest.mark.parametrize("name", QUICK)
def test_a_quick_part_of_the_zoo(name):
    subject = zoo_surgery.Subject(name, QUICK[name])
    for layer in subject.layers:
        for operation in zoo_surgery.OPERATIONS:
            outcome, detail = subject.ours(layer, operation)
            shuffled = name.startswith("shuffle") and operation != "sort" and layer.name.endswith("branch2.5")
            assert outcome == "works" or (outcome == "refused" and shuffled), (str(layer), operation, detail)


def test_a_model_file_with_timms_lookahead_resumes_to_the_same_bits(serve):
    pytest.importorskip("timm", reason="it needs the second environment: make test-zoo")
    source = """
        from timm.optim import create_optimizer_v2
        model = nn.Sequential(nn.Flatten(), nn.Linear(36, 10), nn.ReLU(), nn.Linear(10, 3))
        optimizer = create_optimizer_v2(model, "lookahead_adam", lr=0.01)
    """

    def weights(run):
        return [parameter.tolist() for parameter in run.model.parameters()]

    unbroken = serve(source, folder="unbroken")
    unbroken.step(16)
    wanted = weights(unbroken)
    serve(source).step(8)
    resumed = serve()
    resumed.step(8)
    assert resumed.status().step == 16 and weights(resumed) == wanted
