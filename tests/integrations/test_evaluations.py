"""eval-loss and eval-acc, against the figures that the script works out for itself."""

import copy
import pickle
from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F
import transformers
from discovered import watched
from harness import bits
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, random_split


def blobs(size, seed):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(3, (size,), generator=generator)
    return TensorDataset(torch.randn(size, 8, generator=generator) + F.one_hot(y, 8), y)


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 3))


def train_epoch(model, optimizer, loader, loss_of=F.cross_entropy):
    model.train()
    for x, y in loader:
        optimizer.zero_grad()
        loss_of(model(x), y).backward()
        optimizer.step()


def evaluate(model, loader, loss_of=F.cross_entropy, gradients=False):
    model.eval()
    total = right = size = 0
    with torch.set_grad_enabled(gradients):
        for x, y in loader:
            scores = model(x)
            total = total + loss_of(scores, y) * len(x)
            right, size = right + int((scores.argmax(1) == y).sum()), size + len(x)
    return {"loss": total.item() / size, "acc": 100 * right / size}


def curves(results):
    """From {name: [figures of each epoch]}, for epochs of 6 steps."""
    return {
        f"{name}-{figure}": {6 * i: pytest.approx(epoch[figure], rel=1e-5) for i, epoch in enumerate(epochs, 1)}
        for name, epochs in results.items()
        for figure in epochs[0]
    }


def evaluations_in(metrics):
    return {name: points for name, points in metrics.items() if name not in ("train-loss", "train-acc", "model-params")}


class Rows(Dataset):
    def __init__(self, data, noise=0.0):
        (self.x, self.y), self.noise = data.tensors, noise

    def __len__(self):
        return len(self.y)

    def __getitem__(self, i):
        return self.x[i] + self.noise * torch.randn(8), self.y[i]


@pytest.mark.parametrize("kind", ["same", "subset", "rebuilt", "split"])
def test_the_held_out_set_is_eval_and_further_sets_have_their_own_names(kind, tmp_path):
    def script():
        model, results = classifier(), defaultdict(list)
        train, held_out, test = Rows(blobs(48, 0), noise=0.1), Rows(blobs(48, 1)), Rows(blobs(48, 2))
        if kind == "split":
            train, held_out, test = random_split(blobs(144, 0), [48, 48, 48])
        seen = {"subset": Subset(train, range(20)), "rebuilt": Rows(blobs(48, 0))}.get(kind, train)
        optimizer, train_loader = torch.optim.Adam(model.parameters(), 0.02), DataLoader(train, 8, shuffle=True)
        seen_loader, loaders = DataLoader(seen, 20), {"test": DataLoader(test, 20)}
        for _ in range(3):
            train_epoch(model, optimizer, train_loader)
            results["seen_loader"].append(evaluate(model, seen_loader))
            results["eval"].append(evaluate(model, DataLoader(copy.copy(held_out), 20, shuffle=True)))
            results["test"].append(evaluate(model, loaders["test"]))
        return results

    metrics, notes, results = watched(script, tmp_path)
    assert evaluations_in(metrics) == curves(results) and not notes


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*blobs(30, 1).tensors)


@pytest.mark.parametrize("kind", ["stream", "drawn", "gradients", "preloaded", "training samples"])
def test_ways_to_evaluate(kind, tmp_path):
    def script():
        model, results, held_out = classifier(), [], blobs(200, 1)
        optimizer, loader = torch.optim.Adam(model.parameters(), 0.02), DataLoader(blobs(48, 0), 8, shuffle=True)
        for _ in range(3):
            train_epoch(model, optimizer, loader)
            data = {
                "stream": Stream(),
                "drawn": Subset(held_out, torch.randperm(200)[:30].tolist()),
                "training samples": blobs(48, 0),
            }.get(kind, held_out)
            batches = list(DataLoader(data, 16)) if kind == "preloaded" else DataLoader(data, 16)
            results.append(evaluate(model, batches, gradients=kind == "gradients"))
        return {"eval": results}

    metrics, notes, results = watched(script, tmp_path)
    assert evaluations_in(metrics) == curves(results) and list(metrics["train-loss"]) == list(range(1, 19))
    assert notes == ({"eval_not_held_out"} if kind == "training samples" else set())


@pytest.mark.parametrize("evaluated", [["ema"], ["ema", "eval"], ["eval", "ema"]])
def test_an_ema_is_evaluated(evaluated, tmp_path):
    def script():
        model, results = classifier(), defaultdict(list)
        ema = torch.optim.swa_utils.AveragedModel(model)
        optimizer, loader = torch.optim.Adam(model.parameters(), 0.02), DataLoader(blobs(48, 0), 8, shuffle=True)
        held_out = DataLoader(blobs(40, 1), 16)
        for _ in range(3):
            train_epoch(model, optimizer, loader)
            ema.update_parameters(model)
            for name in evaluated:
                results[name].append(evaluate(ema if name == "ema" else model, held_out))
        return results

    metrics, notes, results = watched(script, tmp_path)
    if evaluated == ["ema"]:
        assert evaluations_in(metrics) == curves({"eval": results["ema"]}) and notes == {"eval_copy"}
    else:
        assert evaluations_in(metrics) == curves(results) and not notes


def dice(scores, y):
    return 1 - scores.softmax(1)[range(len(y)), y].mean()


def in_place(scores, y):
    loss = F.cross_entropy(scores, y)
    loss += 5 * dice(scores, y)
    assert f"{loss:.3f}" == f"{loss.item():.3f}" and repr(loss).startswith("tensor(")
    assert type(pickle.loads(pickle.dumps(loss.detach()))) is torch.Tensor
    return loss


def focal(scores, y):
    losses = F.cross_entropy(scores, y, reduction="none")
    return ((1 - torch.exp(-losses)) ** 2 * losses).mean()


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda scores, y: F.cross_entropy(scores, y) + 5 * dice(scores, y),
        lambda scores, y: 0.5 * (dice(scores, y) + 3 * F.cross_entropy(scores, y)),
        lambda scores, y: sum([F.cross_entropy(scores, y), dice(scores, y), scores.square().mean()]),
        lambda scores, y: F.cross_entropy(scores, y) + F.mse_loss(scores, F.one_hot(y, 3).float()),
        in_place,
        focal,
    ],
)
def test_eval_loss_has_all_the_terms(loss_of, tmp_path):
    def script():
        model, results = classifier(), []
        optimizer, loader = torch.optim.Adam(model.parameters(), 0.02), DataLoader(blobs(48, 0), 8, shuffle=True)
        for _ in range(3):
            train_epoch(model, optimizer, loader, loss_of)
            results.append(evaluate(model, DataLoader(blobs(40, 1), 16), loss_of))
        return {"eval": results}, bits(model)

    metrics, notes, (results, weights) = watched(script, tmp_path)
    assert evaluations_in(metrics) == curves(results) and notes == {"partial_sample_losses"}
    assert (results, weights) == script()


@pytest.mark.parametrize("divided", [False, True])
def test_a_vaes_eval_loss_has_its_kl_term(divided, tmp_path):
    def script():
        torch.manual_seed(0)
        encoder, decoder, results = nn.Linear(8, 4), nn.Linear(2, 8), []
        optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])
        loader, held_out = DataLoader(torch.rand(48, 8), 8), DataLoader(torch.rand(40, 8), 16)

        def loss_of(x):
            mean, log_variance = encoder(x).chunk(2, 1)
            rebuilt = decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
            kl = -0.5 * torch.sum(1 + log_variance - mean.pow(2) - log_variance.exp())
            loss = F.binary_cross_entropy_with_logits(rebuilt, x, reduction="sum") + kl
            return loss / len(x) if divided else loss

        for _ in range(3):
            for x in loader:
                optimizer.zero_grad()
                loss_of(x).backward()
                optimizer.step()
            with torch.no_grad():
                results.append({"loss": sum(loss_of(x).item() * (len(x) if divided else 1) for x in held_out) / 40})
        return {"eval": results}

    metrics, _, results = watched(script, tmp_path)
    assert evaluations_in(metrics) == curves(results)


def test_an_evaluation_without_the_other_terms_is_labelled(tmp_path):
    def script():
        model, results = classifier(), []
        optimizer, loader = torch.optim.Adam(model.parameters(), 0.02), DataLoader(blobs(48, 0), 8)
        for _ in range(2):
            train_epoch(model, optimizer, loader, lambda s, y: F.cross_entropy(s, y) + model[0].weight.abs().sum())
            total = torch.zeros(())
            with torch.no_grad():
                for x, y in DataLoader(blobs(48, 1), 16):
                    total = total + F.cross_entropy(model.eval()(x), y)
            results.append({"loss": total.item() / 3})
        return {"eval": results}

    metrics, notes, results = watched(script, tmp_path)
    assert metrics["eval-loss"] == curves(results)["eval-loss"] and "partial_eval_loss" in notes


def smoothed(scores, y):
    log_probability = scores.log_softmax(1)
    return (-0.9 * log_probability.gather(1, y[:, None])[:, 0] - 0.1 * log_probability.mean(1)).mean()


class TaskModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = classifier()

    def forward(self, x, y):
        return smoothed(self.net(x), y)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_hand_written_loss_gives_accuracy_and_cross_entropy(wrapped, tmp_path):
    def script():
        task, results = TaskModule(), []
        model = task if wrapped else task.net
        optimizer, loader = torch.optim.Adam(model.parameters(), 0.02), DataLoader(blobs(48, 0), 8, shuffle=True)
        held_out = blobs(40, 1)
        for _ in range(3):
            model.train()
            for x, y in loader:
                optimizer.zero_grad()
                (model(x, y) if wrapped else smoothed(model(x), y)).backward()
                optimizer.step()
            with torch.no_grad():
                for x, y in DataLoader(held_out, 16):
                    model.eval()(*((x, y) if wrapped else (x,)))
            figures = evaluate(copy.deepcopy(task.net), [held_out.tensors])
            results.append({"cross-entropy": figures["loss"], "acc": figures["acc"]})
        return {"eval": results}

    metrics, _, results = watched(script, tmp_path)
    assert evaluations_in(metrics) == curves(results)


class Table(Dataset):
    """Like a `datasets.Dataset`, of which the Trainer makes a new one for each evaluation."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, i):
        return {"input_ids": [i % 2 + 1, self.size % 7 + i % 5, 3], "labels": i % 2}


@pytest.mark.filterwarnings("ignore")
def test_eval_loss_follows_the_trainers(tmp_path):
    class Trainer(transformers.Trainer):
        def get_eval_dataloader(self, eval_dataset=None):
            return super().get_eval_dataloader(Table(20))

    def script():
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
        model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=16, **sizes))
        quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
        arguments = transformers.TrainingArguments(
            tmp_path / "out", max_steps=12, learning_rate=0.01, eval_strategy="steps", eval_steps=4, **quiet
        )
        trainer = Trainer(model, arguments, train_dataset=Table(64), eval_dataset=Table(20))
        trainer.train()
        trainer.evaluate()
        return {entry["step"]: entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry}

    metrics, _, losses = watched(script, tmp_path / "run")
    assert set(evaluations_in(metrics)) == {"eval-loss", "eval-acc"} and len(set(losses.values())) == 3
    assert metrics["eval-loss"] == {step: pytest.approx(loss, rel=1e-5) for step, loss in losses.items()}
