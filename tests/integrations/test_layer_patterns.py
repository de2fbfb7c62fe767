"""`--layer` with blocks, patterns and ranges."""

import json
import random

import pytest
import torch
from harness import command, refused

from wlab import layer_patterns
from wlab.errors import Refused

# Layer 0 is `embed`, layers 1 to 6 are the blocks', and layer 7 is `head`.
BLOCKS = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(8))
        self.norm = nn.LayerNorm(8)
        self.mlp = nn.ModuleDict({"up": nn.Linear(8, 12), "down": nn.Linear(12, 8)})

    def forward(self, x):
        return x + self.gain * self.mlp.down(self.mlp.up(self.norm(x)).tanh())

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.h, self.head = nn.Linear(36, 8), nn.Sequential(Block(), Block(), Block()), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.h(self.embed(x.flatten(1)).tanh()))

model = Net()
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
"""


def moved_by_steps(run):
    before = {name: parameter.detach().clone() for name, parameter in run.model.named_parameters()}
    run.step(2)
    return {name for name, parameter in run.model.named_parameters() if not torch.equal(parameter, before[name])}


def test_a_frozen_block_stands_still_with_its_norms_through_a_restart_and_one_undo_frees_it(serve):
    run = serve(BLOCKS)
    everything = moved_by_steps(run)
    run.freeze("h.0-1")
    outside = {name for name in everything if not name.startswith(("h.0.", "h.1."))}
    assert moved_by_steps(run) == outside and len(run.history().edits) == 1
    run = serve(resume=True)
    assert moved_by_steps(run) == outside and not run.freeze("h.1").changed
    run.unfreeze("h.1")
    assert moved_by_steps(run) == {name for name in everything if not name.startswith("h.0.")}
    run.undo()
    assert moved_by_steps(run) == outside
    run.undo()
    assert moved_by_steps(run) == everything
    run.operate("rate", "h.*.norm", factor=0)
    assert moved_by_steps(run) == {name for name in everything if ".norm." not in name}


ADAPTIVE_NORM = """
class AdaptiveNorm(nn.LayerNorm):
    def __init__(self, width):
        super().__init__(width)
        self.shift = nn.Linear(width, width)

    def forward(self, x):
        return super().forward(x) + self.shift(x)
"""


def test_a_layer_inside_a_norm_is_listed_and_frozen_with_its_block(serve):
    run = serve(ADAPTIVE_NORM + BLOCKS.replace("nn.LayerNorm", "AdaptiveNorm"))
    assert [layer.id for layer in run.layers("0-3")] == [0, 1, 2, 3]
    everything = moved_by_steps(run)
    run.freeze("h.0")
    assert moved_by_steps(run) == {name for name in everything if not name.startswith("h.0.")}


def test_a_tied_parameter_is_frozen_by_any_of_its_names_and_scaled_once(serve):
    ties = "a, b, c = model.h; b.gain, b.norm.weight, c.gain = a.gain, a.norm.weight, c.mlp.down.bias"
    run = serve(BLOCKS.replace("optimizer = torch.optim.AdamW", f"{ties}\noptimizer = torch.optim.SGD"))
    run.freeze("h.1")
    assert {"h.0.gain", "h.0.norm.weight", "h.0.norm.bias"} & moved_by_steps(run) == {"h.0.norm.bias"}
    run.unfreeze("h.1")
    run.operate("rate", "h", factor=0.5)
    tied = [run.model.h[0].gain, run.model.h[2].gain]
    before = [parameter.detach().clone() for parameter in tied]
    run.step(1)
    for old, parameter in zip(before, tied):
        torch.testing.assert_close(old - parameter, 0.005 * parameter.grad, atol=2e-7, rtol=0.01)


def test_what_each_form_selects_and_that_an_edit_is_whole_or_nothing(serve):
    run = serve(BLOCKS)
    run.step(2)
    for key, ids in {"0-2": [0, 1, 2], "h.*.mlp.up": [1, 3, 5], "h.2": [5, 6], "head, 1-2": [1, 2, 7]}.items():
        assert [layer.id for layer in run.layers(key)] == ids
        assert [change.layer for change in run.zero(key, [0], dry_run=True).layers] == ids
    before = run.bits()
    for key, code in {"0-8": "no_such_layer", "h.0,g.*": "no_such_layer", "3-1": "invalid_value"}.items():
        with refused(code):
            run.freeze(key)
    with refused("no_such_neuron"):
        run.zero("h.0", [10])
    with refused("no_such_neuron"):
        run.zero("h.0", "0-9999999")
    with pytest.raises(Refused):
        run.grow("5,7", 2)
    with refused("no_such_layer", "one layer"):
        run.neurons("h.0")
    assert run.bits() == before and not run.history().edits

    x = torch.rand(4, 1, 6, 6)
    outputs = run.model(x).detach()
    reply = run.grow("h.*.mlp.up", 3)
    assert [(c.layer, c.neurons_before, c.neurons_after) for c in reply.layers if c.neurons] == [
        (i, 12, 15) for i in (1, 3, 5)
    ]
    run.operate("sort", "h.*.mlp.up", by="weight_norm")
    torch.testing.assert_close(run.model(x), outputs)
    for block in run.model.h:
        norms = block.mlp.up.weight.norm(dim=1).tolist()
        assert norms == sorted(norms, reverse=True)
    run.prune("h.*.mlp.up", "0-4")
    assert [block.mlp.up.out_features for block in run.model.h] == [10] * 3
    for _ in range(3):
        run.undo()
    assert run.bits() == before

    run.step(1)
    listed = json.loads(command("layers", "--sort", "parameters", "--json", "--server", run.address).stdout)
    assert [layer["id"] for layer in listed] == [0, 1, 3, 5, 2, 4, 6, 7]
    assert "h.1.norm" in command("layers", "--layer", "h.1", "--server", run.address).stdout


def test_any_text_is_a_pattern_or_is_refused():
    chance, names, matched = random.Random(0), ["h.0.up", "h.1.up", "h.10.up", "head"], 0
    for _ in range(3000):
        key = "".join(
            chance.choices(["h", ".", "*", "0", "1", "-", "[", "]", ",", "up", " ", "?"], k=chance.randint(0, 7))
        )
        try:
            found = [layer_patterns.matching(item, names) for item in layer_patterns.items_of(key)]
        except Refused as error:
            assert error.code == "invalid_value"
        else:
            assert all(places == sorted(set(places)) for places in found)
            matched += any(found)
    assert matched > 100
    assert layer_patterns.matching("h.1", names) == [1] and layer_patterns.matching("h.1-10.up", names) == [1, 2]
