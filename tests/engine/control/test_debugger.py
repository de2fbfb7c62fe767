"""Tracing a non-finite value, watchpoints, stepping by node, and looking at tensors."""

import json
import random
import re

import numpy as np
import pytest
import torch
from harness import ATTENTION, CNN, MLP, NOISY, OnlyExperimentService, command, refused
from sampling import one_in

import wlab
from wlab import Refused, UsageError, arrays
from wlab.engine.inspection.watchpoints import parse_condition
from wlab.text import code_of

# Sample 41 is the only one that is not within 0 to 1.
STAGED = """
class Stage(nn.Module):
    def forward(self, x):
        return {stage}

X[41] = {value}
model = nn.Sequential(
    nn.Flatten(), nn.Linear(36, 8, bias=False), Stage(), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 3)
)
"""
# The stage's code, the value of sample 41, the module at fault, and a name that the message must give.
FAULTS = {
    "a NaN in a sample": ("x", "float('nan')", "0", "Flatten"),
    "an overflow": ("(x * x).exp()", "500", "2", "2 (Stage)"),
    "an overflow that a norm spreads": ("x", "3e38", "1", "41"),
    "a gradient": ("x.abs().sqrt()", "0", "2", "SqrtBackward0"),
}


def refused_edit(run):
    with refused("no_such_neuron"):
        run.prune(0, [999])


def until_fault(run):
    for _ in range(6):
        before = run.bits()
        try:
            run.step()
        except Refused:
            return before
    pytest.fail("no fault")


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize("remedy", ["deny", "skip"])
def test_a_fault_is_traced_and_does_no_harm(serve, name, remedy):
    stage, value, module, mention = FAULTS[name]
    positive_weights = "model[1].weight.data.abs_()" if module == "1" else ""  # so that the sum overflows
    run = serve(STAGED.format(stage=stage, value=value), positive_weights)
    before = until_fault(run)
    fault = run.status().fault
    assert (fault.module, fault.samples, run.bits()) == (module, [41], before)
    assert mention in fault.message
    assert re.search(r"\b41\b", fault.message)
    assert fault.message in " ".join(command("status", "--server", run.address).stdout.split())
    if remedy == "deny":
        run.deny(fault.samples)
        assert np.isfinite(run.step(12).values["train-loss"])
    else:
        run.set(steps_left=1)
        run.resume(skip=True)
        assert run.until("paused").step == fault.step


def test_samples_are_found_though_the_first_bad_output_is_bad_for_all(serve):
    run = serve(STAGED.format(stage="x - (x * x).mean(0)", value="1e25"))
    until_fault(run)
    assert (run.status().fault.module, run.status().fault.samples) == ("2", [41])
    assert run.tensor("2").inf == 16 * 8
    assert run.tensor("1").max < 1e27


def test_harmless_nans_and_masks_are_not_taken_for_the_cause(serve):
    stages = """
        class Clean(nn.Module):
            def forward(self, x):
                return x.nan_to_num(0)

        class Mask(nn.Module):
            def forward(self, x):
                return x.masked_fill(torch.arange(8) == 0, -torch.inf)

        X[::2, 0, 0, 0] = float("nan")
        model = nn.Sequential(Clean(), *model[:2], Mask(), nn.ReLU(), *model[2:])
    """
    run = serve(STAGED.format(stage="(x * x).exp()", value="500"), stages)
    until_fault(run)
    fault = run.status().fault
    assert (fault.module, fault.samples) == ("5", [41])
    assert run.tensor("(input)").nan > 0


def test_non_finite_running_statistics_are_seen(serve):
    run = serve(CNN, "X[41] = 1e25")
    run.watch("nonfinite", on="weights")
    run.step(7)
    assert run.hits()[0].tensor == "1.running_var"
    assert "non_finite" in [finding.kind for finding in run.doctor()]


def test_code_between_modules_is_named(serve):
    run = serve("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b = nn.Linear(36, 4, bias=False), nn.Linear(4, 3)

            def forward(self, x):
                return self.b(self.a(x.flatten(1)).abs().log())
        X[41] = 0
    """)
    until_fault(run)
    assert run.status().fault.samples == [41]
    assert "(Net)" in run.status().fault.message


WATCHES = [
    ("X[41, 0, 0, 0] = float('nan')", ("nan",), {}, "0", "0", [41]),
    ("X[41, 0, 0, 0] = float('nan')", ("nan", "8"), {}, "8", "8", [41]),
    ("X[41, 0, 0, 0] = float('inf')", ("inf",), {"layer": 0}, "0", "0", [41]),
    ("X[41, 0, 0, 0] = float('nan')", ("non-finite",), {"on": "gradients"}, "11", "11.weight", [41]),
    ("X[41] *= 1e4", ("max>500",), {}, "0", "0", [41]),
    ("X[41] *= 1e4", ("min < -500",), {}, "0", "0", [41]),
    ("X[41] *= 1e4", ("mean > 20",), {}, "0", "0", [41]),
    ("model[8].bias.data[:] = -99", ("zero",), {}, "9", "9", []),
    ("model[8].bias.data[:] = -99", ("mean < 1e-9", "4"), {"on": "gradient"}, "4", "4.weight", []),
    ("model[8].bias.data[:] = -99", ("absmax > 50",), {"on": "weights"}, "8", "8.bias", []),
    ("model[8].bias.data[:] = -99", ("unchanged",), {}, "9", "9", []),
    ("model[4].weight.requires_grad_(False)", ("unchanged",), {"on": "weights"}, "4", "4.weight", []),
]


@pytest.mark.parametrize(("planted", "watch", "options", "module", "tensor", "samples"), WATCHES)
def test_a_hit_suspends_before_the_update(serve, planted, watch, options, module, tensor, samples):
    run = serve(CNN, planted)
    number = run.watch(*watch, **options).values["id"]
    reply = run.step(10)
    status, (hit,) = run.status(), run.hits()
    assert (status.state, status.suspension.hits, hit.message in reply.message) == ("suspended", [hit], True)
    assert (hit.watchpoint, hit.step, hit.module, hit.tensor, hit.samples) == (
        number,
        status.step + 1,
        module,
        tensor,
        samples,
    )
    assert code_of(run.pause().notes[0]) == "step_abandoned_first"
    held = run.bits()
    run = serve(CNN, planted, folder="unwatched")
    if status.step:
        run.step(status.step)
    assert run.bits() == held


def test_watchpoints_survive_surgery_restores_and_restarts(serve):
    run = serve(CNN, "X[41] *= 1e4")
    run.watch("max > 500", layer=0)
    assert not run.watch("MAX>5e2", "0").changed
    run.prune(0, [1])
    run.restore(1)
    run.grow(0, 2)
    run.close(save=False)
    run = serve()
    run.step(10)
    assert [hit.samples for hit in run.hits()] == [[41]]
    run = serve()
    assert (len(run.hits()), run.status().state) == (1, "paused")
    run.restore(1, exact=True)
    assert run.watchpoints() == []
    assert run.watch("nan").values["id"] == 2
    run.unwatch("2")
    assert serve().watchpoints() == []


def test_an_unattended_run_fails_at_a_hit(serve):
    run = serve(MLP, "X[41] *= 1e4")
    run.watch("max > 500")
    run.close()
    result = command(
        "serve", run.run_dir.parent / "model.py", "--run-dir", run.run_dir, "--exit", "--steps", 9, "--port", 0
    )
    assert result.returncode == 1 and re.search(r"max > 500.* 41\b", result.stderr), result.stderr


ENCODER = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True).eval().requires_grad_(False)
        self.block = nn.Sequential(nn.Linear(36, 9), nn.Dropout(), nn.ReLU(True))
        self.norm, self.out = nn.BatchNorm1d(9), nn.Linear(9, 3)

    def forward(self, x):
        with torch.autocast("cpu"):
            x = torch.utils.checkpoint.checkpoint(self.block, self.frozen(x[:, 0]).flatten(1), use_reentrant=False)
            return self.out(self.norm(x)).float()

import torch.utils.checkpoint
model = Net()
"""


STEPPED = {
    "compiled": CNN + "model = torch.compile(model, backend='eager')",
    "cnn": CNN,
    "attention": ATTENTION,
    "encoder": ENCODER,
}


@pytest.mark.parametrize("name", one_in(2, STEPPED))
def test_a_run_stepped_node_by_node_has_the_same_bits(serve, name):
    model = STEPPED[name]
    run = serve(model, NOISY, folder="plain", eval_every=2)
    run.step(4)
    expected = run.bits(), run.metrics()["train-loss"], run.neurons(1)
    run = serve(model, NOISY, eval_every=2)
    chance = random.Random(0)
    visited = []
    run.watch("nonfinite")
    run.watch("unchanged", on="gradients")
    looks = [
        run.layers,
        run.graph,
        run.doctor,
        run.evaluate,
        run.checkpoint,
        lambda: run.sample(3),
        lambda: run.deny([1], dry_run=True),
        lambda: run.try_edit(lambda run: run.set(lr=0.5), 1),
        lambda: run.export(run.run_dir / "model.safetensors"),
        lambda: refused_edit(run),
    ]
    while len(visited) < 3 or visited[-1][0] < 4:
        run.step_node()
        place = run.status().suspension[:2]
        chance.choice(looks)()
        assert (run.status().suspension[:2], run.tensor(place[1]).step) == (place, place[0])
        visited.append(place)
    assert [node for step, node in visited if step == 2] == [node.name for node in run.graph()]
    run.step_node("update")
    run.step()
    assert (run.bits(), run.metrics()["train-loss"]) == expected[:2]
    assert [n.trigger_rate for n in run.neurons(1)] == [n.trigger_rate for n in expected[2]]


def test_an_edit_abandons_the_step_and_says_so(serve):
    run = serve(CNN, NOISY, folder="plain")
    run.step(2)
    run.prune(1, [0])
    run.step(2)
    expected = run.bits()
    run = serve(CNN, NOISY)
    run.step(2)
    run.step_node("name:10")
    note = run.prune(1, [0]).notes[-1]
    assert (code_of(note), re.findall(r"\d+", note)) == ("step_abandoned_first", ["3"])
    assert run.status().state == "paused"
    run.step(1)
    run.step_node("5")
    run = serve()  # stopping leaves the step too
    run.step(1)
    assert run.bits() == expected


def test_tensors_now_and_a_step_ago(serve, tmp_path):
    spy = """
        model[2].inplace = True
        outputs = []
        model[1].register_forward_hook(lambda *seen: outputs.append(seen[2].detach().clone()))
    """
    run = serve(CNN, spy)
    ahead = run.tensor("1", data=True)
    run.step(1)
    assert (ahead.step, np.array_equal(ahead.array, run.module.outputs[-1])) == (1, True)
    run.step(3)
    weight, gradient, output = (
        t.detach().clone() for t in (run.model[8].weight, run.model[8].weight.grad, run.module.outputs[-1])
    )
    run.step(1)
    for name, options, expected, step in (
        ("1", {}, run.module.outputs[-1], 5),
        ("1", {"previous": True}, output, 4),
        ("8.weight", {}, run.model[8].weight, 5),
        ("8.weight", {"previous": True}, weight, 4),
        ("8.weight.grad", {}, run.model[8].weight.grad, 5),
        ("8", {"gradient": True, "previous": True}, gradient, 4),
        ("1.running_var", {"slice": "::2"}, run.model[1].running_var[::2], 5),
    ):
        found = run.tensor(name, data=True, **options)
        assert (found.step, np.array_equal(found.array, expected.detach())) == (step, True), (name, options)
    assert found.mean == pytest.approx(expected.mean().item())
    assert sum(found.histogram) == 3

    words = ("tensor", "1[0,:2]", "--save", tmp_path / "x.npy", "--json", "--server", run.address)
    assert json.loads(command(*words).stdout)["shape"] == [2, 6, 6]
    assert torch.equal(torch.from_numpy(np.load(tmp_path / "x.npy")), run.module.outputs[-1][0, :2])


def test_the_graph_follows_skip_connections(serve):
    graph = serve(ATTENTION).graph()
    assert [(node.name, node.inputs) for node in graph] == [
        ("embed", ["(input)"]),
        ("attention", ["embed"]),
        ("lstm", ["embed", "attention"]),
        ("out", ["lstm"]),
    ]
    assert [output.shape for output in graph[1].outputs] == [[-1, 6, 12], [-1, 6, 6]]


def test_bad_requests_are_refused_by_name(serve):
    run = serve(CNN, "model[0].unused = nn.Linear(50, 2); model[2].unused = nn.Tanh()")
    for call, code, mention in (
        (lambda: run.watch("nann"), "invalid_condition", "'nan'"),
        (lambda: run.watch("max"), "invalid_condition", "max > 100"),
        (lambda: run.watch("nan > 3"), "invalid_condition", "nan > 3"),
        (lambda: run.watch("nan", "nothing"), "no_such_module", "'nothing'"),
        (lambda: run.watch("nan", "3", on="weights"), "invalid_value", "3"),
        (lambda: run.watch("nan", on="biases"), "invalid_value", "'biases'"),
        (lambda: run.unwatch([4]), "no_such_watchpoint", "4"),
        (lambda: run.step_node("2.unused"), "module_not_called", "2.unused"),
        (lambda: run.tensor("8.wieght"), "no_such_module", "'8.weight'"),
        (lambda: run.tensor("8.weight", previous=True), "tensor_unavailable", "wlab step"),
        (lambda: run.tensor("8", slot=1), "tensor_unavailable", "1"),
        (lambda: run.tensor("8", slice="0,0,0"), "invalid_value", "0,0,0"),
    ):
        with refused(code, mention):
            call()
    assert (run.watchpoints(), run.status().state) == ([], "paused")
    with OnlyExperimentService(run.address) as older, wlab.connect(older.address) as client:
        for call in (
            client.graph,
            client.hits,
            client.step_node,
            lambda: client.tensor("0"),
            lambda: client.watch("nan"),
        ):
            with refused("unsupported_by_server"):
                call()


def test_slices_and_conditions_are_read_or_refused():
    chance, array, read = random.Random(0), np.arange(120.0).reshape(4, 5, 6), 0
    for _ in range(3000):
        text = "".join(chance.choices(["0", "2", "-1", ":", ",", "...", " ", "x", "9"], k=chance.randint(1, 6)))
        try:
            found = arrays.sliced(array, text)
        except (Refused, UsageError):
            continue
        if text.strip() and not any(
            word.strip("- ")[:1] == "0" != word.strip("- ") for word in text.replace(":", ",").split(",")
        ):
            read += 1
            assert np.array_equal(found, eval(f"array[{text}]")), text
    assert read > 300
    for _ in range(2000):
        text = "".join(chance.choices(["max", "nan", " ", ">", "<", "1e3", "-", "inf", "."], k=chance.randint(1, 4)))
        try:
            assert parse_condition(parse_condition(text)) == parse_condition(text)
        except Refused:
            continue
    assert arrays.summary(np.array([1e308, -1e308, np.nan]))["histogram"] == [1, *[0] * 14, 1]
