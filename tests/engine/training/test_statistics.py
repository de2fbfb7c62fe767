"""Trigger rates, dead neurons and sample records."""

import pytest
import torch
import torch.nn.functional as F
from harness import CNN, MLP, NOISY, SPY

KEEP_MARGIN = """
def keep(module, args, output):
    for scores in output[(args[0] == X[7]).flatten(1).all(1) & (len(output) > 3)].tolist():
        margins.append(scores.pop(Y[7]) - max(scores))
model.register_forward_hook(keep)
"""
RELUS = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(36, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.first, self.second = {}
        self.b.bias.data[2] = -50
        self.c.bias.data[1] = -50

    def forward(self, x):
        return self.c(self.second(self.b(self.first(self.a(x.flatten(1))))))
"""


def test_every_way_to_write_relu_gives_the_same_statistics(serve):
    results = []
    for i, pair in enumerate(
        ["nn.ReLU(), nn.ReLU()", "nn.ReLU(True), nn.ReLU(True)", "F.relu, torch.relu_", "[nn.ReLU()] * 2"]
    ):
        run = serve(RELUS.format(pair), folder=str(i))
        run.step(62)
        assert not any(layer.dead for layer in run.layers())  # 992 samples
        run.step(1)
        run.evaluate()
        results.append((run.bits(), [run.neurons(layer) for layer in range(3)]))
    assert all(result == results[0] for result in results)
    _, hidden, output = results[0][1]
    assert (hidden[2].dead, hidden[2].trigger_rate, hidden[2].age) == (True, 0, 1008)
    assert (output[1].dead, output[1].trigger_rate) == (False, 0)  # it feeds no ReLU


def test_the_trigger_rate_is_taken_after_the_norm(serve):
    run = serve(CNN)
    run.step(30)
    run.evaluate()
    expected = run.read(lambda _: (run.model[:2].eval()(run.module.X[80:]) > 0).double().mean((0, 2, 3)).tolist())
    assert [n.eval_trigger_rate for n in run.neurons(0)] == pytest.approx(expected)


def test_a_revived_neuron_is_no_longer_dead(serve):
    run = serve(CNN, "model[5].bias.data[1] = -30")
    run.step(70)
    assert [n.id for n in run.neurons(1, where="dead")] == [1]
    run.reinit(1, where="dead")
    run.step(70)
    assert run.neurons(1)[1].trigger_rate > 0.2


def test_weight_difference_is_the_relative_change_over_a_window(serve):
    run = serve(MLP)
    run.freeze(2, [0])
    run.step(50)
    old = torch.tensor(run.weights(2).weights)
    run.step(50)
    new = torch.tensor(run.weights(2).weights)
    expected = (new - old).norm(dim=1) / torch.maximum(old.norm(dim=1), new.norm(dim=1))
    assert [n.weight_difference for n in run.neurons(2)] == pytest.approx(expected.tolist())
    assert [n.bias_difference > 0 for n in run.neurons(2)] == [False, True, True]


def test_a_compiled_model_has_the_right_statistics(serve):
    results = []
    for folder, extra in (("eager", ""), ("compiled", "model = torch.compile(model, backend='eager')\nmodel(X[:16])")):
        run = serve(MLP, "model[3].bias.data[2] = -50", extra, folder=folder)
        run.step(70)
        run.freeze(0, [1])
        run.grow(1, 2)
        run.step(5)
        results.append((run.layers(), run.neurons(0), run.neurons(1)))
    assert results[0] == results[1]
    assert results[1][2][2].dead


def test_sample_records(serve):
    weighted = "loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 3.0]))"
    run = serve(MLP, NOISY, SPY, weighted, "optimizer = torch.optim.SGD(model.parameters(), 0)")
    accuracy = run.step(1).values["train-acc"]
    (ids,), (x,) = run.seen_ids(), run.module.seen
    scores, y = run.model(x).detach(), run.module.Y[ids]
    records = run.samples()
    assert [r.label for r in records] == run.module.Y[:80].tolist()
    assert sorted(ids) == [r.id for r in run.samples(where="encounters == 1")]
    assert all((r.loss, r.prediction, r.encounters) == (None, None, 0) for r in records if r.id not in ids)
    losses = F.cross_entropy(scores, y, run.module.loss.weight, reduction="none")
    assert [records[i].loss for i in ids] == pytest.approx(losses.tolist())
    assert [records[i].prediction for i in ids] == scores.argmax(1).tolist()
    assert [records[i].margin > 0 for i in ids] == (scores.argmax(1) == y).tolist()
    assert accuracy == 100 * (scores.argmax(1) == y).double().mean()

    page = run.samples(sort="loss", descending=True, offset=2, limit=3)
    assert [r.id for r in page] == [ids[i] for i in losses.argsort(descending=True)[2:5]]
    assert (page.total, page.matched) == (80, 80)


def test_the_margin_is_a_running_mean_however_steps_are_gathered(serve):
    run = serve(MLP, lr=0.05)
    for _ in range(12):
        run.step(5)
    one_at_a_time, expected = run.sample(7).record.margin, 0
    run = serve(MLP, "margins = []", KEEP_MARGIN, lr=0.05, folder="b")
    run.step(60)
    for epoch, margin in enumerate(run.module.margins, 1):
        expected += (margin - expected) / min(epoch, 10)
    assert run.sample(7).record.margin == one_at_a_time == pytest.approx(expected, rel=1e-5)


def test_a_user_metric_sees_the_whole_evaluation(serve):
    run = serve(MLP, "metrics = {'size': lambda output, target: len(target)}")
    assert run.step(1).values["train-size"] == 16
    assert run.evaluate().values["eval-size"] == 20
