"""`wlab shrink` in a user's own loop, judged by the script's own objects."""

import copy
import itertools
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from harness import bits, refused
from loops import Background, data
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import wlab
from wlab.text import code_of

X, Y = data().tensors


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(8, 24),
        nn.BatchNorm1d(24),
        nn.ReLU(),
        nn.Linear(24, 16),
        nn.BatchNorm1d(16),
        nn.ReLU(),
        nn.Linear(16, 3),
    )


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


@contextmanager
def looping(folder, model, batches, loss_of, loader=None, after_step=lambda: None, frees_batch=False):
    runs, optimizer = [], torch.optim.Adam(model.parameters(), 0.01)

    def work():
        with wlab.attach(model, optimizer, loader, port=0, run_dir=folder, paused=True) as run:
            runs.append(run)
            for batch in batches(run):
                optimizer.zero_grad()
                loss_of(*batch).backward()
                if frees_batch:
                    batch[0].zero_()
                optimizer.step()
                after_step()

    with Background(work, lambda: runs and runs[0]) as client:
        yield client


@pytest.mark.parametrize("style", ["loader", "batches", "changed batch", "own loss", "no loader", "freed batch"])
def test_each_style_of_loop(style, tmp_path):
    model, loader = mlp(), DataLoader(data(), 32, shuffle=True)
    ema = copy.deepcopy(model)

    def batches(run):
        if style == "batches":
            yield from run.batches(steps=10_000)
        while True:
            yield from loader if has_loader else [(X.clone(), Y)]

    def loss_of(x, y):
        scores = model(x * 2 if style == "changed batch" else x)
        return -scores.log_softmax(1)[range(len(y)), y].mean() if style == "own loss" else F.cross_entropy(scores, y)

    @torch.no_grad()
    def average():
        for ours, theirs in zip(model.parameters(), ema.parameters()):
            theirs.lerp_(ours, 0.1)

    has_loader = style not in ("no loader", "freed batch")
    with looping(
        tmp_path, model, batches, loss_of, loader if has_loader else None, average, style == "freed batch"
    ) as run:
        assert run.shrink(params=0.5, dry_run=True).changed
        run.step(20)
        before, parameters = bits(model), size(model)
        reply = run.shrink(params=0.5)
        assert size(model) == size(ema) == reply.values["parameters"] <= parameters / 2
        can_draw = style in ("loader", "batches", "own loss")
        assert ("accuracy" in reply.values) == can_draw
        assert ("norms_not_recalibrated" in map(code_of, reply.notes)) != can_draw
        inputs = copy.deepcopy(model)[:4](X * 2 if style == "changed batch" else X)
        assert torch.allclose(model[4].running_mean, inputs.mean(0), atol=0.05) == (style != "freed batch")
        assert model[1].running_var.min() > 1e-3
        run.undo()
        assert bits(model) == before

        trial = run.try_edit(lambda run: run.shrink(params=0.5, steps=4), 4)
        assert trial.edited.parameters <= parameters / 2 and bits(model) == before
        assert run.shrink(params=0.4, steps=70).step == 90
        assert size(model) == size(ema) <= 0.4 * parameters and run.status().state == "paused"
        assert (copy.deepcopy(model).eval()(X * 2 if style == "changed batch" else X).argmax(1) == Y).sum() > 70
        run.undo()
        assert bits(model) == before


def test_a_script_that_ends_first(tmp_path):
    model = mlp()
    batches = lambda run: itertools.repeat((X, Y), 6)  # noqa: E731
    with looping(tmp_path, model, batches, lambda x, y: F.cross_entropy(model(x), y)) as run:
        run.step(1)
        with refused("no_eval_data"):
            run.shrink(flops=0.5, max_drop=1)
        with refused("interrupted", "5 of 200 steps"):
            run.shrink(flops=0.5, steps=200)


LOADING = """
import sys
sys.modules["wlab"] = None
import torch, transformers
for folder in sys.argv[1:]:
    tokens, logits = torch.load(f"{folder}/outputs.pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(model(tokens).logits, logits)
"""


def test_uniformly_shrunk_language_models_load_with_from_pretrained_alone(tmp_path):
    import transformers

    sizes = {"vocab_size": 32, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
    configs = {
        "gpt2": transformers.GPT2Config(n_positions=8, n_embd=32, n_layer=2, n_head=4, **sizes),
        "llama": transformers.LlamaConfig(
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            **sizes,
        ),
    }
    torch.manual_seed(0)
    tokens = torch.randint(32, (8, 8))
    for name, config in configs.items():
        model = transformers.AutoModelForCausalLM.from_config(config).train()
        batches = lambda run: itertools.repeat([tokens])  # noqa: E731
        with looping(tmp_path / f"run-{name}", model, batches, lambda x, m=model: m(input_ids=x, labels=x).loss) as run:
            run.step(2)
            reply = run.shrink(flops=0.3, steps=2, uniform=True)
            assert reply.values["flops"] <= 0.3 * reply.values["flops_before"]
            assert "needs_load_into" not in map(code_of, reply.notes)
        model.save_pretrained(tmp_path / name)
        torch.save((tokens, model.eval()(tokens).logits.detach()), tmp_path / name / "outputs.pt")
    done = subprocess.run([sys.executable, "-c", LOADING, *configs], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_both_accuracies_are_of_the_same_data(tmp_path):
    model, loader = mlp(), DataLoader(data(), 32, shuffle=True)
    wrong_labels, steps = DataLoader(TensorDataset(X, (Y + 1) % 3), 48), itertools.count(1)

    @torch.no_grad()
    def evaluate():
        if next(steps) == 32:
            model.eval()
            for x, y in wrong_labels:
                F.cross_entropy(model(x), y)
            model.train()

    def batches(run):
        while True:
            yield from loader

    with looping(tmp_path, model, batches, lambda x, y: F.cross_entropy(model(x), y), loader, evaluate) as run:
        run.step(30)
        reply = run.shrink(params=0.9, steps=5, max_drop=20)
        assert reply.changed and reply.values["accuracy"] > 70 and "no_eval_data" in map(code_of, reply.notes)
        assert run.shrink(params=0.9, dry_run=True).values["accuracy_before"] < 30


def test_a_model_that_gets_one_tensor_twice_is_run_on_further_batches(tmp_path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 5))

        def forward(self, ids, labels, mask):
            seen.append(mask.all() and not (labels == 1).all())
            return F.cross_entropy(self.layers(ids)[:, :-1].mT, labels[:, 1:])

    torch.manual_seed(0)
    seen, model, tokens = [], Net(), torch.randint(5, (64, 6))
    loader = DataLoader(TensorDataset(tokens, torch.ones_like(tokens)), 8)
    batches = lambda run: itertools.chain.from_iterable(itertools.repeat(loader))  # noqa: E731
    with looping(tmp_path, model, batches, lambda x, mask: model(x, labels=x, mask=mask), loader) as run:
        run.step(2)
        before = model.layers[3].weight.detach().clone()
        gone = run.shrink(params=0.6, steps=1, keep=["layers.0"]).layers[0].neurons
    kept = before[:, [neuron for neuron in range(16) if neuron not in gone]]
    assert (model.layers[3].weight - kept).abs().max() > 0.05  # more than a step, so it was refitted
    assert all(seen)
