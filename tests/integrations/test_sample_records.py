"""Labels, predictions and per-sample losses in a user's own loop, judged by the script's own record."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import refused
from loops import ids_in
from sampling import pairs
from torch import nn
from torch.utils.data import TensorDataset, default_collate
from witnessed import (
    BATCH,
    CLASSES,
    SIZE,
    Items,
    X,
    Y,
    check_records,
    copied,
    cross_entropy,
    epochs,
    loader_of,
    mlp,
    note_codes,
    smoothed,
    without_none,
    witnessed,
)

MOVES = [copied, iter]


def over(data=None, moved=iter, **options):
    return lambda model: moved(epochs(loader_of(data, **options)))


def check_relabel(run, witness, classes=Y):
    new, start = (int(classes[5]) + 1) % (int(classes.max()) + 1), len(witness.steps)
    run.relabel(5, new)
    run.step(9)
    wanted = {i: {new if i == 5 else int(label)} for i, label in enumerate(classes) if label >= 0}
    assert witness.labels(start) == wanted
    shown = run.sample(5)
    assert (shown.record.label, shown.original_label) == (new, classes[5])


def check_everything(run, witness, classes=Y, steps=40):
    run.step(steps)
    check_records(run, witness, classes)
    shown = run.sample(7)
    assert shown.record.label == classes[7] and "[8]" in shown.input
    assert len(run.suspects(top=3)) == 3
    assert not note_codes(run) & {"samples_mixed", "samples_reordered", "labels_replaced", "no_sample_losses"}
    check_relabel(run, witness, classes)


# Where the labels are

ITEMS = {
    "x, y, index": (lambda i: (X[i], Y[i], i), lambda batch: batch[:2]),
    "index, x, y": (lambda i: (i, X[i], Y[i]), lambda batch: batch[1:]),
    "x, index, y": (lambda i: (X[i], i, Y[i]), lambda batch: batch[::2]),
    "y, x": (lambda i: (Y[i], X[i]), lambda batch: batch[::-1]),
    "x, y, path": (lambda i: (X[i], int(Y[i]), f"{i}.png"), lambda batch: batch[:2]),
    "x, y, group": (lambda i: (X[i], Y[i], i % 3), lambda batch: batch[:2]),
    "x, y, weight": (lambda i: (X[i], Y[i], i / 7), lambda batch: batch[:2]),
    "dict": (lambda i: {"id": i, "image": X[i], "digit": Y[i]}, lambda batch: (batch["image"], batch["digit"])),
}


@pytest.mark.parametrize(("kind", "way"), pairs(ITEMS, [(cross_entropy, iter), (smoothed, copied)]))
def test_the_label_is_found_among_other_items(kind, way, tmp_path):
    (item, pick), (loss, moved) = ITEMS[kind], way
    with witnessed(tmp_path, lambda _: map(pick, moved(epochs(loader_of(Items(item))))), loss) as (run, witness):
        assert all(record.label in (None, Y[record.id]) for record in run.samples())
        check_everything(run, witness, steps=12)


@pytest.mark.parametrize("loss", [cross_entropy, smoothed])
def test_an_index_is_never_shown_as_a_label(loss, tmp_path):
    def batches(model):
        return ((x, Y[index]) for x, index in epochs(loader_of(Items(lambda i: (X[i], i)))))

    with witnessed(tmp_path, batches, loss) as (run, witness):
        run.step(2)
        assert all(record.label in (None, Y[record.id]) for record in run.samples())
        if loss is cross_entropy:
            run.step(2)
            check_records(run, witness)
        with refused("no_class_labels"):
            run.relabel(5, 0)


MAPPING = torch.tensor([7, 2, 30, 11])
LABELS = {
    "shifted": (Y + 1, lambda y: y - 1),
    "shifted in place": (Y + 1, lambda y: y.sub_(1)),
    "floats": (Y.float(), lambda y: y.long()),
    "a column": (Y[:, None], lambda y: y.squeeze(1)),
    "mapped": (MAPPING[Y], lambda y: (y[:, None] == MAPPING).long().argmax(1)),
    "permuted": ((Y + 1) % CLASSES, lambda y: (y - 1) % CLASSES),
}


@pytest.mark.parametrize(("kind", "loss"), pairs(LABELS, [cross_entropy, smoothed]))
def test_labels_are_shown_and_taken_as_the_classes_that_they_are_trained_as(kind, loss, tmp_path):
    labels, to_classes = LABELS[kind]
    stored = labels.clone()

    def batches(model):
        return ((x, to_classes(y)) for x, y in epochs(loader_of(TensorDataset(X, stored))))

    with witnessed(tmp_path, batches, loss) as (run, witness):
        check_everything(run, witness, steps=12)
    assert stored.equal(labels)


@pytest.mark.parametrize("start", [0, 6, 40])
def test_labels_that_the_loop_replaces(start, tmp_path):
    own = torch.arange(SIZE) // 2 % CLASSES

    def batches(model):
        for step, (x, y) in enumerate(epochs(loader_of())):
            yield x, own[ids_in(x)] if step >= start else y

    with witnessed(tmp_path, batches) as (run, witness):
        run.step(start + 20)
        check_records(run, witness, own)
        assert "labels_replaced" in note_codes(run)
        with refused("no_class_labels", "does not train on the labels"):
            run.relabel(5, 0)


@pytest.mark.parametrize("loss", [cross_entropy, smoothed])
def test_a_script_that_reuses_its_buffers_and_overwrites_its_outputs(loss, tmp_path):
    def batches(model):
        fixed, outputs = (torch.empty(BATCH, 8), torch.empty(BATCH, dtype=torch.long)), []
        model.register_forward_hook(lambda module, args, output: outputs.append(output))
        for x, y in epochs(loader_of()):
            yield fixed[0].copy_(x), fixed[1].copy_(y)
            for tensor in (x, y, outputs.pop().detach()):
                tensor.zero_()

    with witnessed(tmp_path, batches, loss) as (run, witness):
        check_everything(run, witness)


@pytest.mark.parametrize("loss", [cross_entropy, smoothed])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_collate_fn_that_drops_samples(shuffle, loss, tmp_path):
    data = [None if i in (0, 3, 40) else (X[i], Y[i]) for i in range(SIZE)]
    classes = Y.index_fill(0, torch.tensor([0, 3, 40]), -1)
    with witnessed(tmp_path, over(data, shuffle=shuffle, collate_fn=without_none), loss) as (run, witness):
        check_everything(run, witness, classes, steps=12)


# Losses and models


def focal(model, batch, saw):
    x, y = batch
    scores = model(x)
    own = scores.log_softmax(1).gather(1, y[:, None])[:, 0]
    saw(x, y, scores, losses := -((1 - own.exp()) ** 2) * own)
    return losses.mean()


def focal_from_cross_entropy(model, batch, saw):
    x, y = batch
    scores = model(x)
    entropies = F.cross_entropy(scores, y, reduction="none")
    saw(x, y, scores, losses := (1 - (-entropies).exp()) ** 2 * entropies)
    return losses.mean()


def one_hot_targets(model, batch, saw):
    x, y = batch
    scores, target = model(x), 0.9 * F.one_hot(y, CLASSES) + 0.1 / CLASSES
    saw(x, y, scores, -(scores.log_softmax(1) * target).sum(1))
    return F.cross_entropy(scores, target)


def distillation(model, batch, saw, hard=0.5):
    x, y = batch
    scores = model(x)
    soft = F.kl_div((scores / 2).log_softmax(1), (2 * x[:, 1:5]).softmax(1), reduction="batchmean")
    saw(x, y, scores)
    return 4 * soft + hard * F.cross_entropy(scores, y)


def hand_written_distillation(model, batch, saw):
    x, y = batch
    scores = model(x)
    target = 0.5 * (2 * x[:, 1:5]).softmax(1) + 0.5 * F.one_hot(y, CLASSES)
    saw(x, y, scores)
    return -(scores.log_softmax(1) * target).sum(1).mean()


HAND_WRITTEN = [smoothed, focal, focal_from_cross_entropy, one_hot_targets, distillation, hand_written_distillation]


@pytest.mark.parametrize(("loss", "moved"), pairs(HAND_WRITTEN, MOVES))
def test_hand_written_losses(loss, moved, tmp_path):
    with witnessed(tmp_path, over(moved=moved), loss) as (run, witness):
        check_everything(run, witness)


def test_a_hand_written_loss_on_inputs_that_the_loop_normalises(tmp_path):
    def loss(model, batch, saw):
        return smoothed(lambda x: model(2 * x - 1), batch, saw)

    with witnessed(tmp_path, over(), loss) as (run, witness):
        check_everything(run, witness, steps=100)


@pytest.mark.parametrize("kind", ["logits", "probabilities", "focal", "torch's focal"])
def test_two_classes_on_one_output(kind, tmp_path):
    def loss(model, batch, saw):
        x, y = batch
        output, target = model(x)[:, 0], y.float()
        logit = output.logit() if kind == "probabilities" else output
        own = F.logsigmoid(logit * (2 * target - 1))
        saw(x, y, torch.stack([torch.zeros_like(logit), logit], 1), -own)
        if kind == "focal":
            return (-((1 - own.exp()) ** 2) * own).mean()
        if kind == "torch's focal":
            return ((1 - own.exp()) ** 2 * F.binary_cross_entropy_with_logits(logit, target, reduction="none")).mean()
        return (F.binary_cross_entropy if kind == "probabilities" else F.binary_cross_entropy_with_logits)(
            output, target
        )

    def model():
        return mlp(1).append(nn.Sigmoid()) if kind == "probabilities" else mlp(1)

    with witnessed(tmp_path, over(TensorDataset(X, Y % 2)), loss, model) as (run, witness):
        check_everything(run, witness, Y % 2)


class TaskModule(nn.Module):
    def __init__(self, loss, returns):
        super().__init__()
        self.net, self.loss, self.returns = mlp(), loss, returns

    def forward(self, x, y):
        self.seen = []
        loss = self.loss(self.net, (x, y), lambda *seen: self.seen.extend(seen))
        return self.returns(loss, self.seen[2])


RETURNS = {
    "loss": (lambda loss, scores: loss, lambda output: output),
    "loss, logits": (lambda loss, scores: (loss, scores), lambda output: output[0]),
    "dict": (lambda loss, scores: {"loss": loss, "scores": scores.detach()}, lambda output: output["loss"]),
}


@pytest.mark.parametrize(("kind", "inner"), pairs(RETURNS, [cross_entropy, focal]))
def test_a_task_module(kind, inner, tmp_path):
    returns, loss_of = RETURNS[kind]

    def loss(model, batch, saw):
        output = model(*batch)
        saw(*model.seen)
        return loss_of(output)

    with witnessed(tmp_path, over(), loss, lambda: TaskModule(inner, returns)) as (run, witness):
        check_everything(run, witness)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.auxiliary, self.head = mlp(10), nn.Linear(10, CLASSES), nn.Linear(10, CLASSES)

    def forward(self, x):
        features = self.body(x)
        return self.head(features), self.auxiliary(features)


@pytest.mark.parametrize("inner", [cross_entropy, smoothed])
def test_an_auxiliary_head(inner, tmp_path):
    def loss(model, batch, saw):
        main, auxiliary = model(batch[0])
        return 0.4 * inner(lambda _: auxiliary, batch, lambda *_: None) + inner(lambda _: main, batch, saw)

    with witnessed(tmp_path, over(), loss, TwoHeads) as (run, witness):
        check_everything(run, witness)


@pytest.mark.parametrize("kind", ["nll of log", "by hand", "log softmax"])
def test_a_softmax_inside_the_model(kind, tmp_path):
    def loss(model, batch, saw):
        x, y = batch
        logs = model(x) if kind == "log softmax" else model(x).log()
        saw(x, y, logs, losses := -logs[range(len(y)), y])
        return losses.mean() if kind == "by hand" else F.nll_loss(logs, y)

    def model():
        return mlp().append(nn.LogSoftmax(1) if kind == "log softmax" else nn.Softmax(1))

    with witnessed(tmp_path, over(), loss, model) as (run, witness):
        check_everything(run, witness)


# Mixing


def mix(x, kind):
    """Returns the mixed inputs, each row's partner, and the share that is its own."""
    share, partner = float(0.2 + 0.6 * torch.rand(())), torch.arange(len(x)).flip(0)
    if kind == "in place":
        return x.mul_(share).add_(x.flip(0).mul_((1 - share) / share)), partner, share
    if kind == "cutmix":
        width = round(8 * (1 - share))
        x[:, :width] = x[partner, :width]
        return x, partner, 1 - width / 8
    partner = torch.randperm(len(x))
    return share * x + (1 - share) * x[partner], partner, share


def mixing(kind, criterion, when=lambda step: True):
    steps = itertools.count()

    def loss(model, batch, saw):
        (x, y), mixed = batch, when(next(steps))
        ids = ids_in(x)
        x, partner, share = mix(x, kind) if mixed else (x, None, 1.0)
        scores, other = model(x), y[partner] if mixed else y
        target = share * F.one_hot(y, CLASSES) + (1 - share) * F.one_hot(other, CLASSES)
        saw(ids, y, scores, losses := -(scores.log_softmax(1) * target).sum(1), mixed)
        if criterion == "by hand":
            return losses.mean()
        if criterion == "soft":
            return F.cross_entropy(scores, target if mixed else y)
        return share * F.cross_entropy(scores, y) + (1 - share) * F.cross_entropy(scores, other)

    return loss


MIXINGS = [
    ("mixup", "two"),
    ("cutmix", "two"),
    ("mixup", "soft"),
    ("cutmix", "soft"),
    ("mixup", "by hand"),
    ("in place", "by hand"),
]


@pytest.mark.parametrize(("way", "moved"), pairs(MIXINGS, MOVES[::-1]))
def test_mixed_samples_have_labels_but_no_results(way, moved, tmp_path):
    with witnessed(tmp_path, over(moved=moved), mixing(*way)) as (run, witness):
        run.step(40)
        check_records(run, witness)
        assert "samples_mixed" in note_codes(run)
        with refused("samples_mixed"):
            run.suspects()
        check_relabel(run, witness)


def at_times(step):
    return step % 3 == 1


def late(step):
    return step > 70


@pytest.mark.parametrize(
    ("way", "circumstances"), pairs(MIXINGS, [(late, copied), (at_times, iter), (at_times, copied), (late, iter)])
)
def test_unmixed_steps_give_the_results(way, circumstances, tmp_path):
    (kind, criterion), (when, moved) = way, circumstances
    with witnessed(tmp_path, over(moved=moved), mixing(kind, criterion, when)) as (run, witness):
        run.step(100)
        # With the same loss and on a copy of the batch, only a check shows that mixing has begun.
        unseen = range(72, 81) if (kind, criterion, moved) == ("mixup", "by hand", copied) and when(71) else ()
        check_records(run, witness, complete=False, unchecked=unseen)
        assert "samples_mixed" in note_codes(run) and len(run.metrics()["train-acc"]) > 60
        if not unseen:
            assert all(record.prediction is not None for record in run.samples()) and len(run.suspects()) <= 2


@pytest.mark.parametrize("criterion", ["soft", "two"])
@pytest.mark.parametrize("share_of_steps", [1.0, 0.3])
def test_mixing_in_the_collate_fn(share_of_steps, criterion, tmp_path):
    def collate(samples):
        x, y = default_collate(samples)
        ids, mixed = ids_in(x), bool(torch.rand(()) < share_of_steps)
        x, partner, share = mix(x, "mixup") if mixed else (x, torch.arange(len(x)), 1.0)
        known = {"ids": tuple(map(str, ids)), "mixed": mixed}
        if criterion == "two":
            return x, (y, y[partner], share), known
        return x, share * F.one_hot(y, CLASSES) + (1 - share) * F.one_hot(y[partner], CLASSES), known

    def loss(model, batch, saw):
        x, target, known = batch
        scores, ids = model(x), list(map(int, known["ids"]))
        saw(ids, Y[ids], scores, -scores.log_softmax(1)[range(len(x)), Y[ids]], known["mixed"])
        if criterion == "soft":
            return F.cross_entropy(scores, target)
        return target[2] * F.cross_entropy(scores, target[0]) + (1 - target[2]) * F.cross_entropy(scores, target[1])

    with witnessed(tmp_path, over(collate_fn=collate), loss) as (run, witness):
        run.step(40)
        labels = [-1 if record.label is None else Y[record.id] for record in run.samples()]
        check_records(run, witness, labels, complete=False)
        assert note_codes(run) & {"samples_mixed", "samples_reordered"}
        run.deny([3])
        run.step(8)
        assert set(witness.labels(40)) == set(range(SIZE)) - {3}


# Tasks that are no classification


def autoencoder(model, batch, saw):
    x, _ = batch
    output = model(x)
    saw(x, losses=(output - x).square().mean(1))
    return F.mse_loss(output, x)


def regression(model, batch, saw):
    x, y = batch
    output = model(x)[:, 0]
    saw(x, losses=(output - y).square())
    return F.mse_loss(output, y.float())


def regression_by_hand(model, batch, saw):
    x, y = batch
    saw(x)
    return (model(x)[:, 0] - y).abs().mean()


def contrastive(model, batch, saw):
    x, _ = batch
    similarities = model(x + 0.1 * torch.randn_like(x)) @ model(x).T
    saw(x, losses=-similarities.log_softmax(1).diagonal())
    return F.cross_entropy(similarities, torch.arange(len(x)))


def contrastive_with_a_queue(model, batch, saw):
    x, _ = batch
    similarities = model(x)
    saw(x, losses=-similarities.log_softmax(1)[:, 0])
    return F.cross_entropy(similarities, torch.zeros(len(x), dtype=torch.long))


def language_model(model, batch, saw):
    x, _ = batch
    saw(x)
    return F.cross_entropy(model(x).view(-1, 4), (x[:, 1:3] > 0).long().flatten())


OUTPUTS = {
    autoencoder: 8,
    regression: 1,
    regression_by_hand: 1,
    contrastive: 8,
    contrastive_with_a_queue: 8,
    language_model: 8,
}


@pytest.mark.parametrize(("loss", "shuffle"), pairs(OUTPUTS, [True, False]))
def test_other_tasks_show_no_classes(shuffle, loss, tmp_path):
    with witnessed(tmp_path, over(shuffle=shuffle), loss, lambda: mlp(OUTPUTS[loss])) as (run, witness):
        run.step(100)
        latest = {row.id: row.loss for row in witness.rows()}
        for record in run.samples():
            assert record.prediction is record.margin is None and record.label in (None, Y[record.id])
            assert record.loss == (latest[record.id] and pytest.approx(latest[record.id], abs=1e-4))
        assert "train-acc" not in run.metrics() and "samples_mixed" not in note_codes(run)
        with refused("no_class_labels"):
            run.suspects()
        with refused("no_class_labels"):
            run.relabel(5, 0)


# Resuming


@pytest.mark.parametrize(("kind", "loss"), pairs(["shifted in place", "mapped"], [cross_entropy, smoothed]))
def test_a_resumed_run_keeps_its_records_and_relabels(kind, loss, tmp_path):
    labels, to_classes = LABELS[kind]

    def batches(model):
        loader = loader_of(Items(lambda i: (X[i], labels[i], i)), shuffle=False)
        return ((x, to_classes(y)) for x, y, _ in epochs(loader))

    classes = Y.clone()
    classes[5] = (Y[5] + 1) % CLASSES
    with witnessed(tmp_path, batches, loss) as (run, witness):
        run.step(200)
        run.relabel(5, int(classes[5]))
        records, suspects = run.samples(), run.suspects(top=3)
    with witnessed(tmp_path, batches, loss, resume=True) as (run, witness):
        assert run.samples() == records and run.suspects(top=3) == suspects
        run.step(8)
        assert witness.labels() == {i: {int(label)} for i, label in enumerate(classes)}
        latest = {row.id: (row.label, row.prediction) for row in witness.rows()}
        assert {record.id: (record.label, record.prediction) for record in run.samples()} == latest
        assert set(range(201, 209)) <= run.metrics()["train-acc"].keys()


@pytest.mark.parametrize("criterion", ["two", "by hand"])
def test_a_resumed_run_still_knows_of_mixing(criterion, tmp_path):
    for resume in (False, True):
        with witnessed(tmp_path, over(), mixing("mixup", criterion), resume=resume) as (run, _):
            run.step(1 if resume else 200)
            assert "train-acc" not in run.metrics() and "samples_mixed" in note_codes(run)
            assert {(record.prediction, record.loss) for record in run.samples()} == {(None, None)}
