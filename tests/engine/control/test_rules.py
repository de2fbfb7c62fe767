"""Rules under `wlab serve`."""

import json
import threading

import numpy as np
import pytest
from harness import CNN, MLP, command, refused, wait_for, write_model
from spiking import corrupt

import wlab
from wlab import UsageError

# From batch 61 on, the loss grows by 4% a step. No single step is a spike.
RUNAWAY = """
gain = torch.ones(1600, 1)
gain[480:640, 0] = 1.04 ** (torch.arange(160) // 8 + 1)
train_data = DataLoader(TensorDataset(torch.cat([X, gain], 1), Y), 8)
eval_data = None
def step(model, batch):
    return 0.1 * F.cross_entropy(model(batch[0][:, :6]), batch[1]) + batch[0][:, 6].mean()
"""


def test_a_skip_leaves_the_bits_of_a_run_without_that_batch(serve):
    run = serve(corrupt(50, 51, 90), folder="by hand")
    run.step(49)
    run.deny(list(range(392, 408)) + list(range(712, 720)))
    run.step(51)
    expected = run.bits()

    run = serve(corrupt(50, 51, 90), rules=["spike => skip"])
    assert run.step(100).step == 100 and run.bits() == expected
    first, second, third = run.firings()
    assert [(f.rule, f.step, f.samples) for f in (first, second, third)] == [
        (1, 50, [393]),
        (1, 50, [401]),
        (1, 88, [713]),
    ]
    assert "layer 0" in first.evidence and run.rules() == [(1, "spike => skip", 3, None)]
    assert [entry.kind for entry in run.history().edits if first.evidence in entry.message] == ["skip"]
    assert [event.step for event in run.events() if event.kind == "rule"] == [49, 49, 87]
    assert max(run.metrics()["train-loss"].values()) < 2 and run.doctor() == []

    run.undo()
    run.step(1)
    assert run.status().metrics["train-loss"] > 10 and len(run.firings()) == 3


def test_firings_and_rules_survive_a_crash_and_replay_exactly(serve):
    rules = [
        "spike => rewind 10",
        "nan => skip",
        "every 30 => reinit --layer 0 --neurons 1",
        "step > 70 => set lr=0.01",
    ]
    parts = corrupt(50, 100), "X[641] = float('nan')"
    run = serve(*parts, folder="unbroken", rules=rules, checkpoint_every=30)
    run.step(110)
    expected, firings = run.bits(), [firing[1:4] for firing in run.firings()]
    assert {rule for rule, *_ in firings} == {1, 2, 3, 4}

    run = serve(*parts, rules=rules, checkpoint_every=30)
    for goal in (30, 45, 64, 71, 110):
        run.until("paused")
        run.step(goal - run.status().step)
        run.close(save=False)
        run = serve()
    run.until("paused")
    run.step(110 - run.status().step)
    assert run.bits() == expected and [firing[1:4] for firing in run.firings()] == firings
    run.close()
    assert wlab.replay(run.run_dir).same
    with wlab.open_run(run.run_dir) as ended:
        assert [rule.text for rule in ended.rules()] == rules and len(ended.firings()) == len(firings)


def test_a_rewind_goes_back_and_leaves_out_the_batches_since(serve):
    run = serve(corrupt(50), folder="by hand")
    run.step(29)
    run.deny(list(range(232, 400)))
    run.step(31)
    expected = run.bits()

    run = serve(corrupt(50), rules=["spike => rewind 20"])
    assert run.step(60).step == 60 and run.bits() == expected
    assert [(entry.kind, entry.step) for entry in run.history().edits] == [("restore", 29)]
    run.undo()
    assert run.status().step == 49
    run.step(1)
    assert run.status().metrics["train-loss"] > 10


def test_a_rewind_catches_a_loss_that_runs_away(serve):
    run = serve(corrupt(), RUNAWAY, rules=["spike => rewind 5"])
    run.step(64)
    run.step(30)
    first = run.firings()[0]
    assert 66 <= first.step <= 80 and run.history().edits[0].step < 61


def test_nan_skip_keeps_an_unattended_job_going(tmp_path):
    path = write_model(tmp_path, corrupt(1, 7, 8, factor="nan"))
    words = "serve", path, "--port", 0, "--steps", 20, "--exit", "--json", "--run-dir", tmp_path / "run"
    assert command(*words).returncode == 1
    assert command(*words, "--fresh", "--rule", "NaN=>Skip").returncode == 0
    listed = json.loads(command("rule", "firings", "--run-dir", tmp_path / "run", "--json").stdout)
    assert [firing["samples"] for firing in listed] == [[1], [49], [57]]
    # A rule that gives up must not leave the job waiting.
    result = command(*words, "--fresh", "--rule", "train-loss > 0 => skip", "--rule", "nan => skip")
    assert result.returncode == 1 and json.loads(result.stdout.splitlines()[-1])["code"] == "rule_gave_up"


def test_a_step_to_a_node_ends_the_pause_of_a_rule(serve):
    run = serve(MLP, rules=["step == 2 => pause"])
    run.resume()
    assert run.wait("pause").kind == "pause" and run.status().paused_by_rule == 1
    run.step_node()
    assert run.status().paused_by_rule is None


@pytest.mark.parametrize(
    ("rule", "firings"),
    [("loss > 0 => skip", 21), ("step > 12 and loss > 0 => rewind 3", 6), ("every 2 => prune -l 0 -n 0-4", 4)],
)
def test_a_rule_that_keeps_firing_gives_up_and_pauses(serve, rule, firings):
    run = serve(MLP, rules=[rule])
    run.resume()
    assert run.wait("pause").kind == "pause" and run.wait("rule").kind == "rule"
    (listed,) = run.rules()
    assert listed.gave_up and listed.firings == firings and run.status().paused_by_rule == 1
    step = run.status().step
    assert run.step(5).step == step + 5 and run.status().paused_by_rule is None
    assert run.add_rule("spike => skip").values["id"] == 2
    if "prune" not in rule:
        assert run.add_rule(rule).values["id"] == 1 and run.rules()[0].gave_up is None


def test_other_actions_fire_when_their_condition_becomes_true(serve):
    run = serve(MLP, "metrics = {'my_score': lambda output, target: 1.0}", eval_every=10)
    for rule in (
        "step >= 4 => pause",
        "Eval_Loss < 99 => checkpoint",
        "every 15 => checkpoint",
        "train-my_score > 0 and step > 17 => stop",
    ):
        run.add_rule(rule)
    assert not run.add_rule("step >= 4  =>  PAUSE").changed
    assert run.step(50).step == 4
    run.resume()
    assert run.wait("end").kind == "end"
    run.close()
    with wlab.open_run(run.run_dir) as ended:
        assert [(firing.rule, firing.step) for firing in ended.firings()] == [(1, 4), (2, 10), (3, 15), (4, 18)]
        assert [c.step for c in ended.checkpoints() if c.kind == "manual"] == [10, 15]
    run = serve(eval_every=10)
    assert run.step(3).step == 21
    with refused("nothing_to_undo"):
        run.undo()


def test_every_kind_of_edit_can_be_an_action(serve, tmp_path):
    (tmp_path / "recipe.config").write_text("gradient_clipping_by_norm: 2.0")
    np.save(tmp_path / "biases.npy", [0.25, 0.5])
    edits = [
        "freeze -l 0 -n 1 --bias",
        "lr --layer 1 --where 'weight_norm > 0' --factor 0.5",
        f"override --layer 2 --neurons 0,1 --biases {tmp_path / 'biases.npy'}",
        "grow --layer 1 --count 2",
        "sort --layer 1 --by weight_norm",
        "deny 3 5-6",
        "allow --where 'id == 5'",
        "relabel 7 2",
        "wlab set lr=0.05 --hold",
        "optimizer set adam lr=0.01",
        f"config set {tmp_path / 'recipe.config'}",
        "resume --skip-batches 2",
        "undo",
        "restore --back 2",
    ]
    run = serve(CNN, "Y[7] = 0")
    for edit in edits:
        run.add_rule(f"step == {run.status().step + 3} => {edit}")
        before = len(run.firings())
        run.step(3)
        run.until("paused")
        first = run.firings()[before]
        assert run.history().edits[first.entry - 1].kind != "firing", first
        if edit.startswith("override"):
            assert run.weights(2, [0, 1]).biases == [0.25, 0.5]
        run.remove_rules()


def test_a_rule_that_cannot_work_is_refused_when_it_is_added(serve):
    run = serve(MLP, "eval_data = None")
    before = run.bits()
    for rule, code in (
        ("grad-nrom > 1 => pause", "no_such_metric"),
        ("gpu-memory > 1 => pause", "no_such_metric"),
        ("eval-loss > 1 => pause", "no_such_metric"),
        ("every 5 => freeze --layer 99", "no_such_layer"),
        ("every 5 => prune --layer 2 --neurons 0", None),
        ("every 5 => reinit --layer 0 --neurons 500", "no_such_neuron"),
        ("every 5 => reinit --layer 0 --where daed", "no_such_column"),
        ("every 5 => set lr=-1", "invalid_value"),
        ("every 5 => deny 5000", "no_such_sample"),
        ("every 5 => restore 77", "no_such_checkpoint"),
        ("every 5 => config set nowhere.config", "file_unreadable"),
    ):
        with pytest.raises(wlab.WlabError) as caught:
            run.add_rule(rule)
        assert code in (None, caught.value.code), rule
    assert run.rules() == [] and run.add_rule("every 5 => prune --layer 0 --neurons 1").notes and run.bits() == before


def test_a_bad_rule_at_the_start_leaves_the_earlier_run_alone(serve):
    run = serve(MLP, rules=["spike => skip", "nan => skip"])
    run.add_rule("every 9 => checkpoint")
    run.step(2)
    with refused("no_such_layer", "--layer 9", kind=UsageError):
        serve(fresh=True, rules=["every 5 => freeze --layer 9"])
    run = serve(rules=["nan => skip", "nan => stop"])
    assert run.status().step == 2 and [rule.id for rule in run.rules()] == [2, 3, 4]
    with refused("no_such_rule"):
        run.remove_rules([2, 7])


def test_rules_change_no_bits_until_they_fire_and_rest_during_a_trial(serve):
    run = serve(corrupt(60), folder="plain")
    run.step(50)
    expected = run.bits()
    run = serve(corrupt(60), rules=["spike => rewind 5", "grad-norm > 1e3 => skip", "train-acc > 101 => stop"])
    run.step(50)
    assert run.bits() == expected
    run.try_edit(lambda run: run.freeze(0), 15)
    assert run.bits() == expected and run.firings() == []


def test_wait(serve):
    run = serve(corrupt(5, factor="nan"), rules=["every 3 => checkpoint"])
    with refused("timed_out"):
        run.wait(timeout=0.1)
    with refused("invalid_value", "fault", kind=UsageError):
        run.wait("falt")
    found = []
    waiter = threading.Thread(target=lambda: found.append(run.wait("rule", after=0)))
    waiter.start()
    run.resume()
    waiter.join(30)
    assert found[0][:2] == ("rule", 3)
    result = command("wait", "--for", "fault,end", "--json", "--server", run.address)
    assert result.returncode == 0 and json.loads(result.stdout)["kind"] == "fault"
    threading.Timer(1, run.close).start()
    with wlab.connect(run.address) as other, pytest.raises(wlab.NoServer):
        other.wait("eval")
    wait_for(lambda: run.host is None)
