"""Several runs: listing them, naming them, comparing them, and reading them from their folders."""

import json

from harness import MLP, command, refused
from pytest import approx

import wlab
from wlab.launch.description import without_secrets


def test_live_and_ended_runs_side_by_side(serve, tmp_path):
    first, second = tmp_path / "runs" / "base", tmp_path / "runs" / "edited"
    run = serve(MLP, run_dir=first, eval_every=5)
    run.step(20)
    curves, samples, suspects, layers = run.metrics(), run.samples(), run.suspects(top=3), run.layers()

    run = serve(MLP, "batch_size = 8", folder="b", run_dir=second, eval_every=5)
    run.step(10)
    run.freeze(1, [2])
    with wlab.connect("edited") as named:
        assert named.status().step == 10
    listed = json.loads(command("runs", tmp_path / "runs", "--json").stdout)
    assert [(r["run"], r["state"], r["step"], r["address"]) for r in listed] == [
        ("edited", "paused", 10, run.address),
        ("base", "ended", 20, None),
    ]
    assert str(first) in [found.run_dir for found in wlab.list_runs()]
    run.set(name="renamed")
    assert json.loads(command("status", "--server", "renamed", "--json").stdout)["step"] == 10
    run.checkpoint()

    compared = json.loads(command("compare", second, first, "--json").stdout)
    assert [(each["step"], each["state"]) for each in compared] == [(10, "paused"), (20, "ended")]
    assert compared[1]["metrics"] == approx({name: values[max(values)] for name, values in curves.items()})
    step = min(curves["eval-loss"], key=curves["eval-loss"].get)
    assert compared[1]["best"]["eval-loss"] == {"value": approx(curves["eval-loss"][step]), "step": step}
    assert [each["differences"]["batch size"] for each in compared] == [8, 16]
    assert "Froze neuron 2" in compared[0]["edits"][0]["message"] and not compared[1]["edits"]
    text = command("compare", second, first).stdout
    assert all(part in text for part in ("batch size", "Froze neuron 2", "eval-loss", "2 base", "┤"))

    with wlab.open_run(first) as ended:
        assert (ended.metrics(), ended.samples(), ended.suspects(top=3)) == (curves, samples, suspects)
        assert [layer.grad_norm for layer in ended.layers()] == [layer.grad_norm for layer in layers]
        assert [(layer.name, layer.neurons) for layer in ended.layers("1-2")] == [("3", None), ("5", None)]
        with refused("unsupported_by_run"):
            ended.freeze(0)
    (plotted,) = json.loads(command("metrics", "grad-norm", "--run-dir", first, "--json").stdout)
    assert dict(zip(plotted["steps"], plotted["values"])) == curves["grad-norm"]
    assert "step-time (s)" in command("metrics", "--run-dir", first).stdout
    for words, mention in {
        ("metrics", "los", "--run-dir", first): "no metric",
        ("compare", tmp_path): "no run",
    }.items():
        failed = command(*words)
        assert failed.returncode == 1 and mention in failed.stderr


def test_a_folder_keeps_no_secret_of_the_command_line():
    words = ["--hf-token", "s1", "--api_key=s2", "--max-tokens", "5", "db=pg://me:s3@host/x", "--lr", "0.1"]
    kept = ["--hf-token", "***", "--api_key=***", "--max-tokens", "5", "db=pg://***@host/x", "--lr", "0.1"]
    assert without_secrets(words) == kept
