"""`wlab try` and `wlab replay`."""

import json
import signal
import subprocess
import time

import pytest
from harness import CNN, MLP, NOISY, WLAB, command, refused, untimed, wait_for
from sample_edits import EDITS, SCHEDULED
from sampling import one_in

import wlab
from wlab import Refused, UsageError
from wlab.engine.control.commands import Control, Read

WORKERS = "train_data = DataLoader(train_data, 16, shuffle=True, num_workers=2)"
TRIED = {name: edit for name, edit in EDITS.items() if name != "restore"}


def test_a_trial_that_is_not_kept_leaves_no_trace(serve):
    found = []
    for folder in ("plain", "tried"):
        run = serve(CNN, NOISY, WORKERS, SCHEDULED, folder=folder, eval_every=4, checkpoint_every=5)
        for i, edit in enumerate(TRIED.values()):
            run.step(3)
            if folder == "tried":
                assert not run.try_edit(edit, i).kept
        run.step(3)
        status = run.status()._replace(samples_per_second=0, run_id="", run_dir="")
        status = status._replace(health=untimed(status.health))
        found.append(
            (run.bits(), untimed(run.metrics()), run.neurons(2), status, len(run.checkpoints()), run.history().edits)
        )
    assert found[0] == found[1]


@pytest.mark.parametrize("name", one_in(2, ["prune", "lr", "deny"]))
def test_the_two_sides_are_the_runs_with_and_without_the_edit(serve, name):
    def start(folder):
        run = serve(CNN, NOISY, SCHEDULED, folder=folder, eval_every=4)
        run.step(5)
        return run

    sides = []
    for folder in ("without", "with"):
        run = start(folder)
        if folder == "with":
            EDITS[name](run)
        run.step(9)
        sides.append((run.evaluate().values["eval-loss"], run.status().parameters))
    expected, curve = run.bits(), run.metrics()["train-loss"]

    run = start("a")
    before = run.bits()
    trial = run.try_edit(EDITS[name], 9, keep=True)
    assert [(arm.metrics["eval-loss"], arm.parameters) for arm in (trial.baseline, trial.edited)] == sides
    assert trial.edited.step_seconds > 0
    assert (run.bits(), run.metrics()["train-loss"], run.history().edits[0].step) == (expected, curve, 5)
    run.close(save=False)
    run = serve(eval_every=4)
    run.step(14 - run.until("paused").step or 1)
    run.undo()
    assert run.bits() == before


def test_no_steps_shows_the_immediate_effect(serve):
    run = serve(MLP)
    run.step(30)
    words = ("try", "--steps", "0", "--", "zero", "--layer", "2", "--json", "--server", run.address)
    trial = json.loads(command(*words).stdout)
    assert trial["baseline"]["metrics"]["eval-loss"] == run.evaluate().values["eval-loss"]
    assert trial["edited"]["metrics"]["eval-loss"] == pytest.approx(1.0986123)
    assert (trial["kept"], trial["edited"]["step_seconds"]) == (False, None)


def test_a_fault_is_a_result_and_is_never_kept(serve):
    run = serve(MLP)
    run.step(2)
    before = run.bits()
    result = command("try", "--keep", "--steps", "20", "--json", "--server", run.address, "set", "lr=1e30")
    trial = json.loads(result.stdout)
    assert (result.returncode, trial["kept"], trial["baseline"]["fault"]) == (1, False, None)
    assert trial["edited"]["fault"]
    assert (run.status().state, run.bits()) == ("paused", before)


def test_a_remedy_can_be_tried_at_a_fault(serve):
    run = serve(MLP, "X[7] = float('nan')")
    with refused("fault"):
        run.step(10)
    trial = run.try_edit(lambda run: run.deny([7]), 10)
    assert (trial.baseline.fault, trial.edited.fault) == (run.status().fault.message, None)
    assert (run.status().state, run.status().fault.samples) == ("fault", [7])
    run.try_edit(lambda run: run.deny([7]), 10, keep=True)
    assert run.status().state == "paused"


def test_what_cannot_be_tried_is_refused(serve):
    run = serve(MLP)
    for edit, kind, code in (
        (lambda run: run.prune(2, [0]), Refused, "cannot_reshape"),
        (lambda run: run.prune(0, where="dead"), Refused, "nothing_to_try"),
        (lambda run: run.restore(1), Refused, "cannot_try"),
        (lambda run: run.step(), UsageError, "cannot_try"),
        (lambda run: (run.freeze(0), run.freeze(1)), UsageError, "cannot_try"),
    ):
        with refused(code, kind=kind):
            run.try_edit(edit, 5)
    assert (run.status().step, run.history().edits) == (0, [])
    for words in (["stop"], ["prune"], ["prune", "--layer", "0", "-n", "1", "--dry-run"]):
        assert command("try", "--server", run.address, "--", *words).returncode == 2


@pytest.mark.parametrize("steps", [2**63 - 1, -(2**63), -1])
def test_a_trial_that_waits_to_be_refused_reports_no_progress(serve, steps):
    run, reports = serve(MLP), []
    run.run.submit(Read(lambda _: time.sleep(0.5)))  # the trial waits behind this
    with refused("invalid_value"):
        run.try_edit(lambda run: run.freeze(0), steps, progress=lambda *report: reports.append(report))
    assert reports == []


@pytest.mark.parametrize("way", ["ctrl-c", "pause", "stop"])
def test_an_interrupted_trial_goes_back(serve, way):
    run = serve(CNN, NOISY)
    run.step(3)
    before, version = run.bits(), run.status().layout_version
    words = ["try", "--keep", "--steps", "100000", "--server", run.address, "--", "prune", "-l", "1", "-n", "0"]
    with subprocess.Popen([*WLAB, *words], stderr=subprocess.PIPE, text=True) as process:
        assert "100,000" in process.stderr.readline()  # the first line of progress
        wait_for(lambda: run.status().step > 5)
        assert run.status().state == "trying"
        with refused("busy"):
            run.freeze(0)
        with refused("busy"):
            run.export(run.run_dir / "model.safetensors")
        if way == "ctrl-c":
            process.send_signal(signal.SIGINT)
        else:
            getattr(run, way)()
        assert process.wait(60) == (130 if way == "ctrl-c" else 1)
    if way == "stop":
        run = serve()
    status = run.status()
    assert (status.state, status.step, status.layout_version, run.bits()) == ("paused", 3, version, before)


def test_a_run_that_was_training_trains_on(serve):
    run = serve(MLP, paused=False)
    evaluation = run.run.submit(Control("evaluate"))
    start = run.try_edit(lambda run: run.freeze(0), 20).edit.step
    assert "eval-loss" in evaluation.result(0).values
    wait_for(lambda: run.status().step > start + 50)


@pytest.mark.fresh_subcommands
def test_replay_reaches_the_same_bits(serve):
    run = serve(CNN, NOISY, WORKERS, SCHEDULED, eval_every=4, checkpoint_every=9, lr=0.02, seed=3)
    for name, edit in TRIED.items():
        run.step(3)
        edit(run)
        if name == "grow":
            run.step(1)
            saved = run.checkpoint().checkpoint
            run.step(2)
            run.zero(0, [0])
            run.restore(saved)
    run.allow([3, 6])
    run.step(2)
    run.zero(1, [0])
    run.undo()
    run.try_edit(lambda run: run.lr(0, factor=0.5), 3, keep=True)
    run.step(4)
    end = run.checkpoint().step
    replayed = wlab.replay(run.run_dir)  # while it is still being served
    assert (replayed.same, replayed.steps, replayed.edits, replayed.distance) == (True, end, 12, 0)
    assert (replayed.checkpoints > 5, replayed.warnings) == (True, [])


def test_replay_names_the_first_step_that_differs(serve, tmp_path):
    unrepeatable = """
        calls = []
        def loss(output, target):
            calls.append(len(target))
            return F.cross_entropy(output, target) * (1.001 if os.environ.get("DIVERGE") and calls.count(16) > 6 else 1)
        def build():
            return dict(model=model, train_data=train_data, loss=loss, batch_size=16)
    """
    path = serve(MLP, unrepeatable).run_dir.parent / "model.py"
    serve().close()
    assert command("serve", "model.py:build", "--steps", 12, "--exit", "--port", 0, cwd=path.parent).returncode == 0
    folder = path.parent / "wlab-runs" / "model"
    files = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    result = command("replay", folder, "--json", env={"DIVERGE": "1"})
    assert (result.returncode, json.loads(result.stdout)["first_difference"]) == (1, 7)

    moved = path.rename(tmp_path / "moved.py")
    assert "--file" in command("replay", folder).stderr
    moved.write_text(moved.read_text() + "# a remark\n")
    result = command("replay", folder, "--file", f"{moved}:build")
    assert (result.returncode, str(moved) in result.stderr) == (0, True)
    moved.write_text(moved.read_text() + "model[1].bias.data += 1e-3\n")
    result = command("replay", folder, "--file", f"{moved}:build", "--json")
    replayed = json.loads(result.stdout)
    assert (result.returncode, replayed["first_difference"]) == (1, 0)
    assert "1.bias" in replayed["message"]
    assert files == {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
