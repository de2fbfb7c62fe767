"""Scripts that keep their own record of what they train on, against which wlab's account is judged."""

from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from loops import Background, ids_in
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from wlab.integrations.attachment import Attachment
from wlab.integrations.opening.discovery import Discovery
from wlab.launch.options import AttachOptions, VariableNames
from wlab.text import code_of

SIZE, CLASSES, BATCH = 64, 4, 16


def blobs(size=SIZE, classes=CLASSES, seed=0):
    """Classes that are easy to learn. A sample's first value tells its id."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randperm(size, generator=generator) % classes
    x = 0.3 * torch.randn(size, 8, generator=generator) + F.one_hot(y + 1, 8)
    x[:, 0] = torch.arange(size) / 128
    return x, y


X, Y = blobs()


def mlp(outputs=CLASSES):
    return nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, outputs))


class Items(Dataset):
    def __init__(self, item):
        self.item = item

    def __len__(self):
        return SIZE

    def __getitem__(self, i):
        return self.item(i)


def loader_of(data=None, shuffle=True, **options):
    return DataLoader(TensorDataset(X, Y) if data is None else data, BATCH, shuffle=shuffle, **options)


def without_none(samples):
    return default_collate([sample for sample in samples if sample is not None])


def epochs(loader):
    while True:
        yield from loader


def copied(batches):
    """As a move to a GPU does it. The loader's own tensors are freed."""
    for batch in batches:
        if isinstance(batch, dict):
            batch = {key: item.clone() if torch.is_tensor(item) else item for key, item in batch.items()}
        else:
            batch = [item.clone() if torch.is_tensor(item) else item for item in batch]
        yield batch


def prefetched(batches):
    batches = iter(batches)
    ahead = next(batches)
    for batch in batches:
        current, ahead = ahead, batch
        yield current
    yield ahead


class Row(NamedTuple):
    id: int
    label: int | None  # the class that it was trained toward
    prediction: int | None
    loss: float | None
    cross_entropy: float | None
    mixed: bool


class Witness:
    """`steps` has the rows of each update that had gradients."""

    def __init__(self, optimizer):
        self.steps, self._rows = [], []
        optimizer.register_step_post_hook(self._stepped)

    def saw(self, x, classes=None, scores=None, losses=None, mixed=False):
        """`x` is the input as it was loaded, or its ids. `scores` are logits, with a column for each class."""
        ids = x if isinstance(x, list) else ids_in(x)
        predictions = entropies = None
        if scores is not None:
            predictions, entropies = scores.argmax(1), -scores.log_softmax(1).gather(1, classes[:, None])[:, 0]
        columns = [[None] * len(ids) if c is None else c.tolist() for c in (classes, predictions, losses, entropies)]
        self._rows += [Row(*values, mixed) for values in zip(ids, *columns, strict=True)]

    def _stepped(self, optimizer, args, kwargs):
        rows, self._rows = self._rows, []
        if any(p.grad is not None for group in optimizer.param_groups for p in group["params"]):
            self.steps.append(rows)

    def rows(self, start=0):
        return [row for step in self.steps[start:] for row in step]

    def labels(self, start=0):
        """By sample, the classes that it has been trained toward since that step."""
        found = {}
        for row in self.rows(start):
            found.setdefault(row.id, set()).add(row.label)
        return found


def cross_entropy(model, batch, saw):
    x, y = batch
    scores = model(x)
    saw(x, y, scores, -scores.log_softmax(1)[range(len(y)), y])
    return F.cross_entropy(scores, y)


def smoothed(model, batch, saw):
    x, y = batch
    scores = model(x)
    logs = scores.log_softmax(1)
    losses = -0.9 * logs.gather(1, y[:, None])[:, 0] - 0.1 * logs.mean(1)
    saw(x, y, scores, losses)
    return losses.mean()


@contextmanager
def discovered(folder, script, **options):
    """Runs a function as `wlab run --paused` runs a script, and yields a client."""
    runs = []

    def work():
        attach_options = AttachOptions(port=0, run_dir=folder, paused=True, **options)
        with Attachment(attach_options, Discovery(VariableNames())) as run:
            runs.append(run)
            script()

    with Background(work, lambda: runs and runs[0]) as client:
        yield client


@contextmanager
def witnessed(folder, batches, loss=cross_entropy, make_model=mlp, **options):
    """A usual loop over `batches(model)`. Yields a client of the paused run, and the script's own record."""
    witnesses = []

    def script():
        torch.manual_seed(0)
        model = make_model()
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        witnesses.append(witness := Witness(optimizer))
        for batch in batches(model):
            optimizer.zero_grad()
            loss(model, batch, witness.saw).backward()
            optimizer.step()

    with discovered(folder, script, **options) as client:
        yield client, witnesses[0]


def note_codes(run):
    return set(map(code_of, run.status().notes))


def check_records(run, witness, classes=Y, *, complete=True, unchecked=()):
    """What is shown is that of a sample's latest unmixed step. Unless `complete`, it may be missing or older."""
    records, rows = run.samples(), witness.rows()
    assert {record.id: record.encounters for record in records if record.encounters} == Counter(r.id for r in rows)
    is_own_loss = "partial_sample_losses" not in note_codes(run)
    for record in records:
        unmixed = [row for row in rows if row.id == record.id and not row.mixed]
        true = [
            (row.prediction, pytest.approx(row.loss if is_own_loss else row.cross_entropy, abs=1e-4)) for row in unmixed
        ]
        allowed = true[-1:] if complete and true else [*true, (None, None)]
        assert (record.prediction, record.loss) in allowed, record
        assert record.label == classes[record.id] or (classes[record.id] < 0 and record.label is None), record
    accuracies = run.metrics().get("train-acc", {})
    for number, step in enumerate(witness.steps, 1):
        if any(row.mixed for row in step):
            assert number not in accuracies or number in unchecked, f"step {number} is mixed"
        elif number in accuracies or (complete and number > 4):
            right = sum(row.prediction == row.label for row in step)
            assert accuracies[number] == pytest.approx(100 * right / len(step), abs=1e-3), f"step {number}"
