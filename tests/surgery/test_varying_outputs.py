"""Models whose number of outputs depends on their weights, judged by copies with the removed neurons left unread."""

import copy

import pytest
import torch
import zoo
from harness import refused
from torch import nn

from wlab.surgery.network import Network

X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))


class Thresholded(nn.Module):
    """`mistake` names the place of a scale that depends on a width."""

    def __init__(self, threshold, mistake="", in_python=False):
        super().__init__()
        torch.manual_seed(0)
        self.threshold, self.mistake, self.in_python = threshold, mistake, in_python
        self.hidden, self.score = nn.Linear(4, 8), nn.Linear(8, 1)
        self.refine, self.box = nn.Linear(8, 6), nn.Linear(6, 2)

    def scaled(self, place, values, by):
        return values / by.shape[1] ** 0.5 if place == self.mistake else values

    def forward(self, x):
        h = self.hidden(x).relu()
        scores = self.scaled("after", self.score(self.scaled("before", h, h)), h)[:, 0]
        if self.training:
            kept = h
        elif self.in_python:
            kept = h[[i for i, score in enumerate(scores.tolist()) if score > self.threshold]]
        else:
            kept = h[scores > self.threshold]
        refined = self.refine(kept).relu()
        boxes = self.box(self.scaled("second stage", refined, refined))
        return boxes.sum() + scores.sum() if self.training else boxes


def network_of(model):
    return Network(model, torch.optim.SGD(model.parameters(), 0.1), lambda: model(X))


MEDIAN = float((lambda m: m.score(m.hidden(X).relu()).quantile(0.5).detach())(Thresholded(0)))


@pytest.mark.parametrize("in_python", [False, True])
@pytest.mark.parametrize("threshold", [MEDIAN, 99.0])
def test_edits_keep_the_detections(threshold, in_python):
    network = network_of(model := Thresholded(threshold, in_python=in_python))
    unread = copy.deepcopy(model)
    unread.score.weight.data[:, :4] = unread.refine.weight.data[:, :4] = 0
    assert threshold == 99 or len(zoo.outputs(unread, X)) != len(zoo.outputs(model, X))
    zoo.remove(network, "hidden", [0, 1, 2, 3])
    zoo.grow(network, "refine", 2)
    zoo.shuffle(network, "hidden")
    torch.testing.assert_close(zoo.outputs(model, X), zoo.outputs(unread, X))


@pytest.mark.parametrize("threshold", [-99.0, 99.0])
@pytest.mark.parametrize(("mistake", "layer"), [("before", "hidden"), ("after", "hidden"), ("second stage", "refine")])
def test_a_scale_that_depends_on_a_width_is_caught_even_without_detections(mistake, layer, threshold):
    network = network_of(Thresholded(threshold, mistake))
    before = zoo.everything(network)
    with refused("reshape_check_failed"):
        zoo.remove(network, layer, [0])
    assert zoo.everything(network) == before
