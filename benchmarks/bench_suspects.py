"""How well `wlab suspects` finds flipped labels in Fashion-MNIST, beside cleanlab.

It needs Debian's dataset-fashion-mnist. Without cleanlab it leaves out the comparison.
"""

import importlib.util
import os
from contextlib import contextmanager
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from serving import served, steps
from torch import nn
from torch.utils.data import TensorDataset

from wlab.engine.control.commands import Read
from wlab.engine.edits.requests import Edit, SampleEdit
from wlab.engine.inspection import suspects

SIZE, EPOCHS, BATCH, FOLDS = 20_000, 10, 128, 3
SIMILAR = torch.tensor([6, 3, 4, 0, 2, 7, 0, 9, 5, 7])  # T-shirt to shirt, pullover to coat, sandal to sneaker, ...


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


def data(noise, seed):
    from wlab.examples import fashion_mnist

    images, labels = fashion_mnist.train_data[:SIZE]
    chance = torch.Generator().manual_seed(seed)
    flipped = torch.randperm(SIZE, generator=chance)[: 0 if noise == "none" else SIZE // 5]
    labels, shift = labels.clone(), torch.randint(1, 10, flipped.shape, generator=chance)
    labels[flipped] = SIMILAR[labels[flipped]] if noise == "similar" else (labels[flipped] + shift) % 10
    return images, labels, flipped.numpy(), fashion_mnist.eval_data.tensors


def build():
    noise, seed = os.environ["SUSPECTS_CASE"].split()
    return {"model": mlp(), "train_data": TensorDataset(*data(noise, int(seed))[:2]), "batch_size": BATCH}


def trained(images, labels):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(labels)).split(BATCH):
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    return model


def cleanlab(images, labels):
    """With its defaults, on cross-validated probabilities of the same model."""
    from cleanlab.filter import find_label_issues

    probabilities, fold = torch.empty(SIZE, 10), torch.arange(SIZE) % FOLDS
    for i in range(FOLDS):
        model = trained(images[fold != i], labels[fold != i])
        probabilities[fold == i] = model(images[fold == i]).detach().softmax(1)
    return np.flatnonzero(find_label_issues(labels.numpy(), probabilities.numpy(), n_jobs=1))


def f1(found, flipped):
    return 2 * len(np.intersect1d(found, flipped)) / max(1, len(found) + len(flipped))


def case(noise, seed):
    images, labels, flipped, (held_out, truth) = data(noise, seed)
    os.environ["SUSPECTS_CASE"], figures = f"{noise} {seed}", {}

    def accuracy(model):
        return 100 * (model(held_out).argmax(1) == truth).float().mean().item()

    @contextmanager
    def run_without(denied):
        with served("bench_suspects.py:build", seed) as (run, _):
            run.submit(Edit(SampleEdit(True, denied)))
            while run.state.epoch < EPOCHS:
                steps(run, 1)
            yield run

    with run_without([]) as run:
        figures["accuracy"], records = accuracy(run.state.network.model), run.submit(Read(suspects.evidence))
        run.before_step()
    found, told = (suspects.rank(records.result(0), top).ids for top in (None, max(1, len(flipped))))
    with run_without(found.tolist()) as run:
        figures["accuracy with the suspects denied"] = accuracy(run.state.network.model)
    figures |= {
        "flagged %": 100 * len(found) / SIZE,
        "F1": f1(found, flipped),
        "F1 if told how many are wrong": f1(told, flipped),
    }
    if importlib.util.find_spec("cleanlab"):
        theirs = cleanlab(images, labels)
        figures |= {"cleanlab flagged %": 100 * len(theirs) / SIZE, "cleanlab F1": f1(theirs, flipped)}
    return figures


if __name__ == "__main__":
    if not os.path.isdir("/usr/share/datasets/fashion-mnist"):
        print("suspects: skipped, since Debian's dataset-fashion-mnist is not installed")
    else:
        for noise in ("random", "none", "similar"):
            cases = [case(noise, seed) for seed in range(3)]
            for name in cases[0]:
                values = [figures[name] for figures in cases]
                print(f"{noise}: {name} {fmean(values):.3f} ({min(values):.3f} to {max(values):.3f})", flush=True)
