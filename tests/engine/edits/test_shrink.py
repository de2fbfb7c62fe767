"""`wlab shrink` and the importance behind it, judged by the model itself."""

import copy
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import ATTENTION, CNN, MLP, bits, command, refused, wait_for
from sampling import seeds
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import wlab
from wlab.text import code_of

RESIDUAL = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16)
        self.path = nn.Sequential(
            nn.Conv2d(16, 24, 1), nn.BatchNorm2d(24), nn.ReLU(), nn.Conv2d(24, 24, 3, padding=1, groups=24),
            nn.ReLU(), nn.Conv2d(24, 16, 1),
        )
        self.hidden, self.out = nn.Linear(16 * 9, 20), nn.Linear(20, 3)

    def forward(self, x):
        x = self.norm(self.stem(x)).relu()
        return self.out(self.hidden(F.avg_pool2d(x + self.path(x), 2).flatten(1)).relu())

model = Net()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
"""
# Neurons 0 to 3 of layer 0 have the largest weights, and nothing reads them.
USELESS = """
model = nn.Sequential(nn.Flatten(), nn.Linear(36, 16), nn.Tanh(), nn.Linear(16, 3))
model[1].weight.data[:4] *= 5
model[3].weight.data[:, :4] = 0
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
"""
# Four classes that take four hidden neurons to tell apart.
SEPARABLE = """
Y = torch.arange(200) % 4
X = 3 * F.one_hot(Y, 8) + 0.3 * torch.randn(200, 8)
train_data, eval_data = TensorDataset(X[:120], Y[:120]), TensorDataset(X[120:], Y[120:])
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.05)
"""


def copy_of(run):
    return run.read(lambda _: copy.deepcopy(run.model)).eval()


def flops(run):
    with FlopCounterMode(display=False) as counter:
        copy_of(run)(run.module.X[:1])
    return counter.get_total_flops()


def accuracy(run):
    x, y = run.module.eval_data.tensors
    return 100 * (copy_of(run)(x).argmax(1) == y).float().mean().item()


def widths(run):
    return [layer.neurons for layer in run.layers()]


def codes(reply):
    return set(map(code_of, reply.notes))


def test_at_once_it_does_what_its_dry_run_says_and_one_undo_takes_it_back(serve):
    run = serve(RESIDUAL)
    run.step(20)
    before, size, right = run.bits(), flops(run), accuracy(run)
    plan = run.shrink(flops="40%", dry_run=True)
    assert plan.dry_run and run.bits() == before and not run.history().edits

    reply = run.shrink(flops="40%")
    assert reply.layers == plan.layers and reply.step == 20
    assert (reply.values["flops_before"], reply.values["flops"]) == (size, flops(run))
    assert 0.35 * size < flops(run) <= 0.4 * size
    assert [reply.values["accuracy_before"], reply.values["accuracy"]] == pytest.approx([right, accuracy(run)])
    assert reply.values["inference_seconds"] > 0 < reply.values["inference_seconds_before"]
    assert run.status().metrics["eval-acc"] == reply.values["accuracy"]
    model = copy_of(run)
    gone = next(layer.neurons for layer in reply.layers if layer.name == "path.3")
    old = np.frombuffer(before["path.3.weight"][1], np.float32).reshape(before["path.3.weight"][0])
    assert np.array_equal(model.path[3].weight.detach(), np.delete(old, gone, 0))
    inputs = model.path[0](model.norm(model.stem(run.module.X[:80])).relu())
    assert torch.allclose(model.path[1].running_mean, inputs.mean((0, 2, 3)), atol=0.03)
    assert torch.allclose(model.path[1].running_var, inputs.var((0, 2, 3)), rtol=0.15)
    run.undo()
    assert run.bits() == before


def test_over_steps_it_passes_the_limit_resumes_after_a_crash_and_replays(serve, tmp_path):
    run = serve(RESIDUAL, folder="whole", steps=10)
    run.step(10)
    before, parameters = run.bits(), run.status().parameters
    reply = run.shrink(params=0.3, steps=130)
    now, whole = run.status(), run.bits()
    assert (now.state, now.step, now.shrink, reply.step) == ("paused", 140, None, 140)
    assert now.parameters == reply.values["parameters"] <= 0.3 * parameters
    assert [edit.step for edit in run.history().edits] == [10, 26, 42, 140]
    assert [x.neurons_after for x in reply.layers] == [widths(run)[x.layer] for x in reply.layers]
    assert all(len(x.neurons) == x.neurons_before - x.neurons_after for x in reply.layers)
    run.undo(yes=True)
    assert run.bits() == before and run.status().shrink is None

    crashing = """
    def pause_once(*_):
        if run and run[0].state.step == 30:
            run.pop().submit(Control("pause"))

    from wlab.engine.control.commands import Control
    run = []
    optimizer.register_step_post_hook(pause_once)
    """
    run = serve(RESIDUAL, crashing, steps=10)
    run.step(10)
    run.module.run.append(run.run)
    with refused("interrupted"):
        run.shrink(params=0.3, steps=130)
    assert run.status().shrink[2:] == (0.3, 21, 130)
    with refused("busy"):
        run.shrink(flops=0.5)
    run.close(save=False)
    run = serve(paused=False, steps=10)
    wait_for(lambda: (now := run.status()).step == 140 and now.state == "paused")
    assert run.bits() == whole
    run.close()
    assert command("replay", tmp_path / "a" / "run").returncode == 0


def test_what_is_frozen_or_kept_stays_and_widths_are_multiples(serve):
    run = serve(RESIDUAL)
    run.step(5)
    weakest = [neuron.id for neuron in run.neurons("path.0", sort="importance")][:3]
    run.freeze("path.0", weakest)
    frozen, norm = run.weights("path.0", weakest).weights, copy_of(run).path[1]
    with refused("cannot_reshape", "smallest size", "--keep", "frozen"):
        run.shrink(flops=0.05, keep=["st*"], round=8)
    run.shrink(flops=0.6, keep=["st*"], round=8)
    stem, inner, depthwise, last, hidden, _ = widths(run)
    assert stem == last == 16 and inner == depthwise < 24 and inner % 8 == hidden % 8 == 0
    now = [neuron.id for neuron in run.neurons("path.0", where="frozen")]
    assert sorted(run.weights("path.0", now).weights) == sorted(frozen)
    assert copy_of(run).path[1].running_var[now].equal(norm.running_var[sorted(weakest)])


@pytest.mark.parametrize("steps", [0, 40])
def test_max_drop_stops_at_the_last_size_within_it(serve, steps):
    run = serve(SEPARABLE)
    run.step(100)
    before = run.bits()
    assert accuracy(run) == 100
    reply = run.shrink(params="1%", max_drop=1, steps=steps)
    assert accuracy(run) == reply.values["accuracy"] == 100 and "stopped_at_max_drop" in codes(reply)
    assert 2 < widths(run)[0] <= 8 and reply.layers[0].neurons_after == widths(run)[0]
    assert run.status().state == "paused" and run.status().shrink is None
    run.undo()
    assert run.bits() == before


def test_a_trial_changes_nothing_and_a_kept_one_is_the_same_as_the_shrink(serve):
    run = serve(RESIDUAL)
    run.step(5)
    before = run.bits()
    with refused("cannot_try", "70"):
        run.try_edit(lambda run: run.shrink(flops=0.5, steps=70), 10)
    trial = run.try_edit(lambda run: run.shrink(flops=0.3, steps=8, max_drop=0), 8)
    assert trial.edited.metrics["eval-acc"] >= trial.edit.values["accuracy_before"] and run.bits() == before
    trial = run.try_edit(lambda run: run.shrink(flops=0.5, steps=70), 70, keep=True)
    kept = run.bits()
    assert trial.edited.flops == flops(run) <= trial.baseline.flops / 2
    assert [edit.step for edit in run.history().edits] == [5, 22, 75]
    run.undo()
    assert run.bits() == before
    run.shrink(flops=0.5, steps=70)
    assert run.bits() == kept


def test_cancelling_and_rules(serve):
    run = serve(RESIDUAL)
    size = flops(run)
    with ThreadPoolExecutor(1) as pool, wlab.connect(run.address) as other:
        shrinking = pool.submit(other.shrink, flops=0.3, steps=100_000)
        wait_for(lambda: (now := run.status().shrink) and now.steps_done)
        assert run.cancel_shrink().changed
        with refused("interrupted"):
            shrinking.result()
    assert run.until("paused").shrink is None and 0.3 * size < flops(run) < size
    assert not run.cancel_shrink().changed
    run.undo(yes=True)
    run.add_rule("every 4 => shrink --flops 70%")
    run.step(9)
    assert flops(run) <= 0.49 * size


def test_layers_that_fail_verification_are_left_alone(serve):
    fixed = RESIDUAL.replace(".flatten(1)", ".view(-1, 144)")
    run = serve(fixed)
    with refused("cannot_reshape", "layers 0,3 failed"):
        run.shrink(flops=0.1)
    reply = run.shrink(flops=0.25)
    assert widths(run)[0] == 16 and flops(run) <= 0.25 * reply.values["flops_before"]


def test_heads_and_recurrent_units(serve):
    run = serve(ATTENTION)
    reply = run.shrink(flops=0.3)
    assert reply.values["flops"] <= 0.3 * reply.values["flops_before"] and run.layers()[1].heads < 3
    assert run.step(2).step == 2


@pytest.mark.parametrize("seed", seeds(1, of=12))
def test_any_size_is_reached_or_refused_and_is_replayed_and_undone_exactly(serve, seed, tmp_path):
    chance = random.Random(seed)
    run, undone = serve(chance.choice([CNN, MLP, ATTENTION, RESIDUAL])), []
    for _ in range(3):
        run.step(chance.randint(1, 5))
        measure, share, before = chance.choice(["flops", "params"]), chance.uniform(0.2, 0.95), run.bits()
        try:
            reply = run.shrink(**{measure: share}, steps=chance.choice([0, 3]), round=chance.choice([None, 1, 2]))
        except wlab.Refused as refusal:
            assert refusal.code == "cannot_reshape" and run.bits() == before
            continue
        key = "flops" if measure == "flops" else "parameters"
        assert reply.values[key] <= share * reply.values[f"{key}_before"]
        undone.append(before)
    run.step(2)
    run.checkpoint()
    shutil.copytree(run.run_dir, tmp_path / "copy")
    assert command("replay", tmp_path / "copy").returncode == 0
    while undone:
        run.undo()
        assert run.bits() == undone.pop()


def test_importance_finds_what_weight_norms_miss(serve):
    run = serve(USELESS)
    with refused("not_enough_data"):
        run.prune(0, weakest="25%")
    plan = run.shrink(params=0.76, dry_run=True)
    assert plan.layers[0].neurons == [0, 1, 2, 3]
    run.step(5)
    assert [neuron.id for neuron in run.neurons(0, where="importance < 0.001")] == [0, 1, 2, 3]
    assert np.mean([neuron.importance for neuron in run.neurons(0)]) == pytest.approx(1)
    assert {neuron.importance for neuron in run.neurons(1)} == {None}
    assert run.prune(0, weakest="25%", dry_run=True).layers[0].neurons == [0, 1, 2, 3]
    run.freeze(0, [1])
    assert 1 not in run.prune(0, weakest=4, dry_run=True).layers[0].neurons
    assert sorted(run.sort(0, "importance").layers[0].neurons[-4:]) == [0, 1, 2, 3]


def test_importance_is_the_square_of_activation_times_gradient(serve):
    run = serve(MLP, "train_data = TensorDataset(X[:16], Y[:16])")
    model, x, y = copy_of(run), run.module.X[:16], run.module.Y[:16]
    gates = [torch.ones(width, requires_grad=True) for width in (10, 8)]
    loss = F.cross_entropy(model[5](model[3:5](model[:3](x) * gates[0]) * gates[1]), y)
    squares = torch.cat(torch.autograd.grad(loss, gates)).square()
    run.step(1)
    found = [neuron.importance for layer in (0, 1) for neuron in run.neurons(layer)]
    assert found == pytest.approx((squares / squares.mean()).tolist(), rel=1e-3, abs=1e-6)


def test_the_command(serve):
    run = serve(RESIDUAL)
    size = flops(run)

    def shrink(*words):
        return command("shrink", "--server", run.address, *words)

    for words in (["--flops", "33"], ["--flops", "0%"], ["--flops", "nan"], [], ["--flops", "5%", "--params", "5%"]):
        assert shrink(*words).returncode == 2
    with refused("no_such_layer"):
        run.shrink(flops=0.5, keep="nothing")
    with refused("invalid_value"):
        run.shrink(flops=0.5, max_drop=float("nan"))
    assert "layer 1 (path.0): neurons 24 ->" in shrink("--flops", "50%", "--steps", "5", "--dry-run").stdout
    values = json.loads(shrink("--flops", "50%", "--steps", "5", "--keep", "hidden", "--json").stdout)["values"]
    assert (values["flops_before"], values["flops"]) == (size, flops(run)) and run.status().step == 5


def test_an_array_with_its_axes_in_another_order_is_refused(serve, tmp_path):
    run = serve(CNN)
    before, kernel = run.bits(), np.arange(5 * 6 * 2 * 2.0).reshape(5, 6, 2, 2)
    np.save(tmp_path / "keras.npy", kernel.transpose(2, 3, 1, 0))
    for layer, array in ((1, kernel.transpose(2, 3, 1, 0)), (2, np.zeros((20, 12))), (2, [[0.0] * 12] * 20)):
        with refused("wrong_value_count", "row for each neuron"):
            run.override(layer, weights=array)
    with refused("wrong_value_count", "2x2x6x5"):
        run.add_rule(f"every 5 => override --layer 1 --weights {tmp_path / 'keras.npy'}")
    assert run.bits() == before
    for array in (kernel, kernel.reshape(5, -1), kernel.ravel(), torch.from_numpy(kernel)):
        run.override(1, weights=array)
        assert bits(copy_of(run))["4.weight"] == bits(nn.ParameterDict({"w": torch.tensor(kernel).float()}))["w"]


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_activation_checkpointing_does_not_change_the_plan(serve):
    def plan(call, folder):
        source = RESIDUAL.replace("self.path(x)", call)
        run = serve("from torch.utils.checkpoint import checkpoint", source, folder=folder)
        return run.shrink(params=0.9, keep=["hidden", "stem"], dry_run=True).layers

    assert plan("checkpoint(self.path, x, use_reentrant=True)", "reentrant") == plan("self.path(x)", "plain")
    assert "apply" not in vars(torch.utils.checkpoint.CheckpointFunction)


@pytest.mark.parametrize(
    "sampler", ["SubsetRandomSampler(range(40))", "WeightedRandomSampler([1, 2] * 20 + [0] * 80, 40)", "range(40)"]
)
def test_samples_that_the_sampler_holds_out_are_not_used(serve, sampler):
    held_out = f"""
    from torch.utils.data import DataLoader, SubsetRandomSampler, WeightedRandomSampler
    X[40:120] += 1000
    train_data = DataLoader(train_data, 8, sampler={sampler})
    model.insert(0, nn.BatchNorm1d(8))
    """
    run = serve(SEPARABLE, held_out)
    run.step(5)
    run.shrink(params=0.7)
    assert copy_of(run)[0].running_mean.max() < 2


def test_batches_that_only_the_batch_sampler_can_put_together(serve):
    buckets = """
    from torch.utils.data import DataLoader
    items = [(torch.randn(1, 6 + i % 2), i % 3) for i in range(40)]
    train_data = eval_data = DataLoader(items, batch_sampler=[list(range(odd, 40, 2)) for odd in (0, 1)])
    model = nn.Sequential(nn.Conv1d(1, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    """
    run = serve(buckets)
    run.step(2)
    assert run.shrink(params=0.6).changed and widths(run)[0] < 10


def test_frozen_statistics_keep_their_bits_in_float64(serve):
    doubles = """
    train_data = eval_data = TensorDataset(X.double(), Y)
    model.insert(1, nn.BatchNorm1d(16)).double()
    """
    run = serve(SEPARABLE, doubles)
    run.step(2)
    run.freeze(0, [0])
    before = copy_of(run)[1].running_var[0]
    run.shrink(params=0.6)
    assert copy_of(run)[1].running_var[0] == before


def test_going_back_for_max_drop_keeps_or_names_the_edits_since(serve):
    run = serve(SEPARABLE)
    run.step(100)
    run.add_rule("step == 139 => deny 1,2")
    run.add_rule("step == 139 => freeze --layer 0 --neurons 0")
    reply = run.shrink(params="1%", max_drop=1, steps=40)
    assert reply.step < 139 and {"shrink_went_back", "edits_made_again", "edits_taken_back"} <= codes(reply)
    assert f"over {reply.step - 100} steps." in reply.message
    assert [sample.id for sample in run.samples(where="denied")] == [1, 2]
    assert any("Froze neuron 0" in note for note in reply.notes) and not run.neurons(0, where="frozen")


def test_growing_meanwhile_is_not_called_the_smallest_size(serve):
    run = serve(SEPARABLE)
    run.add_rule("step == 2 => grow --layer 0 --count 4")
    (note,) = (note for note in run.shrink(params=0.5, steps=4).notes if code_of(note) == "size_not_reached")
    assert "The goal was 50%" in note


def test_a_watchpoint_returns_the_command(serve):
    run = serve(SEPARABLE)
    assert command("watch", "add", "max > 0", "--layer", "0", "--server", run.address).returncode == 0
    with refused("interrupted", "Watchpoint 1"):
        run.shrink(params=0.5, steps=3)
    assert run.status().shrink.steps == 3


def test_times_taken_while_the_model_waited_are_marked(serve):
    waiting = "import time\nmodel.register_forward_hook(lambda *_: time.sleep(0.005))"
    reply = serve(SEPARABLE, waiting).shrink(params=0.9, dry_run=True)
    assert "timing_disturbed" in codes(reply) and not any("waiting" in name for name in reply.values)


@pytest.mark.parametrize("steps", [0, 1])
def test_with_steps_the_remaining_neurons_stand_in_for_their_equals(serve, steps):
    twins = """
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.Tanh(), nn.Linear(8, 3))
    for parameter in model[1].parameters():
        parameter.data[4:] = parameter.data[:4]
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    """
    run = serve(twins)
    before, x = copy_of(run), run.module.X
    gone = run.shrink(params=0.51, steps=steps).layers[0].neurons
    if steps:
        assert sorted(neuron % 4 for neuron in gone) == [0, 1, 2, 3]
        assert torch.allclose(copy_of(run)(x), before(x), atol=0.01)
    else:
        assert np.array_equal(copy_of(run)[3].weight.detach(), np.delete(before[3].weight.detach().numpy(), gone, 1))


def test_a_model_without_hidden_neurons_is_not_told_to_take_a_step(serve):
    run = serve(SEPARABLE, "model = nn.Linear(8, 4)\noptimizer = torch.optim.SGD(model.parameters(), 0.05)")
    run.step(2)
    with refused("cannot_reshape"):
        run.shrink(flops=0.5)
