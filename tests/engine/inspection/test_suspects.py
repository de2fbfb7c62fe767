"""The estimate of wrong labels, on data whose wrong labels are known."""

import numpy as np
import pytest
import torch
from harness import refused

from wlab.engine.data.sample_records import SampleResults
from wlab.engine.training import class_results

BLOBS = """
Y = torch.arange(900) % 5
X = torch.randn(5, {width})[Y] * {distance} + torch.randn(900, {width})
{flips}
train_data, eval_data, batch_size = TensorDataset(X[:750], Y[:750]), TensorDataset(X[750:], Y[750:]), 75
model = nn.Sequential(nn.Linear({width}, 256), nn.ReLU(), nn.Linear(256, 6))
optimizer = torch.optim.Adam(model.parameters(), 2e-3)
"""


def test_labels_that_all_go_to_one_other_class_are_found_and_corrected(serve):
    run = serve(BLOBS.format(width=16, distance=1.5, flips="Y[:150] = (Y[:150] + 1) % 5; Y[750:765] = (Y[:15]) % 5"))
    run.step(80)
    found = run.suspects()
    right = [suspect for suspect in found if suspect.id < 150]
    assert 2 * len(right) / (len(found) + 150) > 0.9
    assert all(suspect.likely_label == suspect.id % 5 for suspect in right)
    assert all(0.5 < suspect.probability <= 1 and suspect.confidence <= suspect.probability for suspect in found)
    losses = run.sample(found[0].id).losses
    assert [each.encounter for each in losses] == [1, 2, 3, 5, 8] and losses[-1].loss > 0.7

    run.evaluate()
    assert sum(suspect.id < 15 for suspect in run.suspects(origin="eval", top=15)) >= 13

    reply = run.relabel_suspects(confidence=0.8)
    assert reply.samples == sorted(s.id for s in found if s.confidence >= 0.8) and len(reply.samples) > 100
    assert len(run.history().edits) == 1 and run.suspects().handled == len(reply.samples)


def test_the_count_holds_while_the_model_memorises(serve):
    flips = "Y[:60] = (Y[:60] + 1 + torch.arange(60) // 5 % 4) % 5"
    run = serve(BLOBS.format(width=128, distance=0.7, flips=flips))
    for steps in (30, 170):
        run.step(steps)
        assert 54 <= sum(suspect.id < 60 for suspect in run.suspects()) <= len(run.suspects()) <= 70
    assert run.status().metrics["train-acc"] == 100


def test_a_rare_class_is_spared_and_clean_labels_are_not_flagged(serve):
    run = serve(BLOBS.format(width=16, distance=1.5, flips="Y[:25:5] = 5"))
    run.step(50)
    assert len(run.suspects()) <= 7
    reply = run.deny_suspects(run.suspects(top=5))
    assert not reply.changed and [note.code for note in reply.notes] == ["class_spared"]
    assert "class_emptied" in [note.code for note in run.deny(where="label == 5").notes]


def test_a_loss_that_has_blown_up_makes_no_clean_label_a_suspect(serve):
    run = serve(BLOBS.format(width=16, distance=1.5, flips=""))
    run.step(20)
    run.set(lr=3)
    run.step(8)
    with refused("not_enough_data", "wlab restore"):
        run.relabel_suspects()
    assert run.suspects(top=5).notes
    run.restore(step=20)
    run.step(20)
    assert len(found := run.suspects()) <= 7 and not found.notes


@pytest.mark.parametrize("classes", [2, 3, 50, 2100, 5000])
def test_the_best_classes_are_those_of_a_full_sort(classes):
    torch.manual_seed(classes)
    scores, labels = 8 * torch.randn(40, classes), torch.randint(classes, (40,))
    scores[0], scores[1, -1], labels[2] = 0, 99, scores[2].argmax()
    results = class_results.with_scores(SampleResults(labels.int().numpy(), None, None, None), scores, np.arange(40))
    others = scores.scatter(1, labels[:, None], -torch.inf)
    assert results.predictions.tolist() == scores.argmax(1).tolist()
    assert results.margins == pytest.approx((scores[range(40), labels] - others.amax(1)).numpy())
    assert results.observed.others[1:, 0].tolist() == others.argmax(1)[1:].tolist()
    expected = scores.softmax(1)[range(40), others.argmax(1)]
    assert results.observed.probabilities[1:, 1] == pytest.approx(expected[1:].numpy(), abs=0.06)


def test_with_many_classes_each_sample_has_its_own_loss_and_prediction(serve):
    run = serve("model = nn.Sequential(nn.Flatten(), nn.Linear(36, 20000)); Y[:] = torch.arange(100) * 199", lr=0)
    run.step(5)
    scores, rows = run.read(lambda state: state.task.model(run.module.X[:80]).detach()), run.samples()
    losses = torch.nn.functional.cross_entropy(scores, run.module.Y[:80], reduction="none")
    assert [row.loss for row in rows] == pytest.approx(losses.tolist())
    assert [row.prediction for row in rows] == scores.argmax(1).tolist()
