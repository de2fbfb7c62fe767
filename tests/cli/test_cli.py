"""The commands, as processes."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import CNN, MLP, NOISY, WLAB, OnlyExperimentService, command, wait_for, write_model
from sampling import one_in
from typer.testing import CliRunner

import wlab
from wlab.cli.commands import COMMANDS
from wlab.cli.main import build
from wlab.protocol import experiment_service_pb2 as old
from wlab.run_folders.opening import FolderChannel

NAMES = [name for names in COMMANDS.values() for name in names]
# What either kind of server can do, in an order that works.
SHARED = [
    *("status", "step 3", "layers", "neurons --layer 1 --where trigger_rate>0 --sort trigger_rate"),
    *("weights --layer name:8 --neurons 0-2", "samples --where loss>0 --sort loss --limit 3", "sample 7"),
    *("freeze --layer 2 --neurons 1,2", "freeze --layer 2 --neurons 2,3", "unfreeze --layer 2 --neurons 1"),
    *("freeze --layer 1 --bias", "freeze --layer 2 --incoming 1", "lr --layer 0 --neurons 4 --factor 0.5"),
    *("zero --layer 0 --neurons 0", "reinit --layer 0 --where id==0", "override --layer 3 --neurons 2,0 --biases -1,2"),
    *("prune --layer 1 --neurons 0 --dry-run", "prune --layer 1 --neurons 4", "grow --layer 2 --count 2"),
    *("sort --layer 2 --by trigger_rate", "deny 1,2 8-9", "deny --where id==30", "set lr=3e-4 batch-size=8", "step 2"),
]


def one_message(result, status, *words):
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    assert all(word in result.stderr for word in words), result.stderr


def one_error(result, status, code, *values):
    """The command, run with --json, must have failed with this code and a message that names these values."""
    one_message(result, status, *values)
    assert strict(result.stdout)["code"] == code


def strict(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def test_commands_do_the_same_through_either_service(serve):
    run = serve(CNN)
    for line in SHARED:
        result = command(*line.split(), "--server", run.address)
        assert (result.returncode, bool(result.stdout)) == (0, True), result.stderr
    expected = run.bits(), run.status()._replace(run_dir=None, run_id=None, health={}), run.neurons(2)
    assert ([n.id for n in run.neurons(0, where="lr == 0.5")], expected[1].denied, expected[1].lr) == ([4], 5, 3e-4)

    run = serve(CNN, folder="b")
    with OnlyExperimentService(run.address) as bare:
        for line in SHARED:
            result = command(*line.split(), "--json", env={"WLAB_SERVER": bare.address})
            assert (result.returncode, bool(strict(result.stdout))) == (0, True), result.stderr
        assert (run.bits(), run.status()._replace(run_dir=None, run_id=None, health={}), run.neurons(2)) == expected
        for line in ("resume", "pause", "restore 1"):
            assert command(*line.split(), "--server", bare.address).returncode == 0
        assert (run.status().step, run.status().state) == (0, "paused")
        for line in ("allow 1", "eval", "checkpoint", "checkpoints", "stop", "logs", "prune --layer 1 --where dead"):
            one_error(command(*line.split(), "--json", "--server", bare.address), 1, "unsupported_by_server")

    # An older backend toggles a freeze and replaces the denied set.
    def sent(method, kind):
        return [kind.FromString(data) for path, data in bare.requests if path.endswith(method)]

    operations = [request.weight_operation for request in sent("ManipulateWeights", old.WeightsOperationRequest)]
    assert [[n.neuron_id for n in op.neuron_ids] for op in operations if op.op_type == old.FREEZE] == [[1, 2], [3]]
    denials = [list(request.deny_samples_operation.sample_ids) for request in sent("Command", old.TrainerCommand)]
    assert list(filter(None, denials)) == [[1, 2, 8, 9], [1, 2, 8, 9, 30]]


def test_the_other_commands(serve, tmp_path):
    run = serve(CNN, "metrics = {'odd': lambda output, target: float('inf')}")

    def ask(line):
        result = command(*line.split(), "--json", "--server", run.address)
        assert result.returncode == 0, result.stderr
        assert command(*line.split(), "--server", run.address).stdout
        return strict(result.stdout)

    assert ask("step")["values"]["train-odd"] is None
    assert ask("eval")["values"]["eval-loss"] > 0
    assert ask("checkpoint")["checkpoint"] == 2
    assert [c["id"] for c in ask("checkpoints")] == [1, 2, 3]
    assert ask("allow 3")["changed"] is False
    np.save(tmp_path / "row.npy", np.arange(9).reshape(1, 3, 3))
    reply = ask(f"override --layer 0 --neurons 5 --weights {tmp_path}/row.npy")
    assert (reply["run"], reply["step"], run.weights(0, 5).weights) == ("run", 2, [list(range(9))])
    assert ask("restore 2")["step"] == 2
    assert ask("logs --last 1")[0]["kind"] == "edit"
    assert ask(f"sample 3 --origin eval --save {tmp_path}/3.png")["encounters"] == 2
    assert (tmp_path / "3.png").read_bytes().startswith(b"\x89PNG")
    assert len(ask("samples")) == 80
    assert len(ask("samples --step 2")) == 16 and ask("restore --step 1")["step"] == 1
    assert ask("set lr=0.5 --hold steps-left=2")["values"]["lr"] == 0.5 and run.status().lr_held
    assert ask("try --dry-run -- set lr=1")["script_steps"] == 0
    assert (
        len(strict(command("resume", "--skip-batches", 2, "--json", "--server", run.address).stdout)["samples"]) == 32
    )
    run.until("paused")

    follower = subprocess.Popen(
        [*WLAB, "logs", "-f", "--last", "1", "--json", "--server", run.address], stdout=subprocess.PIPE
    )
    follower.stdout.readline()
    run.deny([4])
    event = strict(follower.stdout.readline())
    assert (event["kind"], event["id"]) == ("edit", list(run.events())[-1].id)
    run.close()
    last = strict(follower.communicate()[0].splitlines()[-1])
    assert (last["kind"], follower.returncode) == ("run", 0)


def test_mistakes_give_one_message_and_lose_nothing(serve):
    run = serve(CNN)
    run.step(2)
    before = run.bits(), run.status()
    for line, status, code, *values in [
        ("freeze --layer 9", 1, "no_such_layer", "9", "3"),
        ("freeze --layer 1 --neurons 1,77", 1, "no_such_neuron", "77", "4"),
        ("freeze --layer 1 --neurons 1,x", 2, "invalid_value", "'x'"),
        ("freeze --layer 1 --neurons 1 --where dead", 2, "conflicting_options", "neurons", "where"),
        ("freeze --layer 1 --bias --incoming 0", 2, "conflicting_options", "--bias", "--incoming"),
        ("prune --layer 1 --where daed", 2, "no_such_column", "'dead'"),
        ("set lr=nan", 1, "invalid_value", "nan"),
        ("set lr=-1", 1, "invalid_value", "-1"),
        ("set lr=fast", 2, "invalid_value", "'fast'"),
        ("set batchsize=3", 2, "no_such_setting", "'batch-size'"),
        ("lr --layer 1 --factor -2", 1, "invalid_value", "-2"),
        ("override --layer 0 --neurons 0 --weights none.npy", 2, "file_unreadable", "none.npy"),
        ("override --layer 0 --neurons 0", 2, "conflicting_options", "--weights", "--biases"),
        ("deny", 2, "conflicting_options"),
        ("sample 99999999999999999999", 2, "invalid_value"),
        ("samples --sort los", 2, "no_such_column", "'loss'"),
        ("restore 7", 1, "no_such_checkpoint", "7"),
        ("try -- restore 1", 2, "cannot_try", "'restore'"),
        ("freeze", 2, "missing_argument", "--layer"),
        ("try -- freeze", 2, "missing_argument", "--layer"),
        ("lr --layer 1 --factor big", 2, "invalid_value", "'big'"),
        ("status --verbose", 2, "invalid_value", "--verbose"),
        ("freeze --layer 1 -n 1 --neurons=2", 2, "conflicting_options", "--neurons"),
    ]:
        name, *words = line.split()
        one_error(command(name, "--json", "--server", run.address, *words), status, code, *values)
    for line, status, value in [
        ("freeze --layer 9", 1, "9"),
        ("freeze", 2, "--layer"),
        ("freeze --layer 1 -n 1 --neurons=2", 2, "--neurons"),
    ]:
        result = command(*line.split(), "--server", run.address)
        one_message(result, status, value)
        assert result.stdout == ""
    assert (run.bits(), run.status()) == before


def test_no_server():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        result = command("status", "--json", "--server", address, fresh=True)
    one_error(result, 3, "no_server", address, "wlab serve")
    assert strict(result.stdout)["exit_status"] == 3
    one_message(command("status", "--server", "host:port"), 2, "HOST:PORT")


def test_mistakes_in_serving(serve, tmp_path):
    def attempt(*arguments):
        return command("serve", *arguments, "--json", cwd=tmp_path)

    one_error(attempt("missing.py"), 2, "no_such_file", "missing.py")
    one_error(attempt(write_model(tmp_path, MLP), "--lr", "nan"), 2, "invalid_value", "--lr", "nan")
    one_error(attempt(write_model(tmp_path), "--port", 0), 1, "invalid_model_file")
    result = attempt(write_model(tmp_path, "def build():\n    return {}['size']\nbuild()"), "--port", 0)
    one_error(result, 1, "user_code_failed", "model.py", "in build", "KeyError: 'size'")
    assert "wlab/engine" not in result.stderr
    assert not list(tmp_path.glob("wlab-runs/*"))

    run = serve(MLP)
    port = run.address.split(":")[1]
    one_error(attempt(write_model(tmp_path, MLP), "--port", port), 1, "port_taken", port)
    one_error(attempt("model.py", "--port", 0, "--run-dir", run.run_dir, "--fresh"), 1, "run_folder_in_use")
    assert run.step(1).step == 1


@pytest.mark.parametrize("number", one_in(2, [signal.SIGINT, signal.SIGTERM]))
def test_a_signal_saves_and_exits(spawn, serve, tmp_path, number):
    path = write_model(tmp_path / "a", MLP, NOISY, "train_data = DataLoader(train_data, 8, num_workers=2)\nprint('hi')")
    server = spawn("serve", path, "--run-dir", tmp_path / "a" / "run", launcher=WLAB, start_new_session=True)
    step = wait_for(lambda: server.status().step)
    os.killpg(server.process.pid, number)  # the workers get it too, as from a terminal
    assert server.end() == 0
    assert "Traceback" not in server.err
    last = strict(server.out.splitlines()[-1])
    assert (last["kind"], last["step"] >= step) == ("run", True)
    assert serve().status().step == last["step"]


def test_exit_finishes_the_same_run_and_fails_at_a_fault(tmp_path):
    path = write_model(tmp_path, MLP, "X[70] = float('inf')\ntrain_data = DataLoader(train_data, 8)")
    results = [command("serve", path, "--port", 0, "--exit", "--steps", n, cwd=tmp_path) for n in (5, 20)]
    one_message(results[0], 0, "80", "train_data", "Adam")
    one_message(results[1], 1, "70")
    with wlab.Client(FolderChannel(tmp_path / "wlab-runs" / "model")) as folder:
        assert [checkpoint.step for checkpoint in folder.checkpoints()][-2:] == [5, 8]
    assert "\x1b" not in results[0].stderr


def test_a_prompt_appears_only_on_a_terminal(serve):
    run = serve(MLP)
    for answer, options, status, width in (("n", [], 1, 10), ("y", [], 0, 9), ("", ["--yes"], 0, 8)):
        keyboard, terminal = os.openpty()
        os.write(keyboard, f"{answer}\n".encode())
        line = [*WLAB, "prune", "--layer", "0", "--where", "id == 0", "--server", run.address, *options]
        assert subprocess.run(line, stdin=terminal, stdout=terminal, stderr=terminal, timeout=60).returncode == status
        assert (b"[y/N]" in os.read(keyboard, 9999), run.layers()[0].neurons) == (not options, width)
        os.close(keyboard)
        os.close(terminal)


def test_an_interrupted_step_command_pauses_the_run(serve):
    run = serve(MLP)
    stepping = subprocess.Popen([*WLAB, "step", "100000000", "--server", run.address])
    wait_for(lambda: run.status().step)
    stepping.kill()
    stepping.wait()
    assert run.until("paused").step < 100_000_000


def test_names_are_shown_as_text(serve):
    nasty = "[red]x[/]\x1b[2J"
    run = serve(
        f"model = nn.Sequential(nn.Flatten())\nmodel.add_module({nasty!r}, nn.Linear(36, 3))",
        f"class_names = [{nasty!r}] * 3",
    )
    run.set(name=nasty)
    for line in ("status", "layers", "logs", "sample 0", "freeze --layer 0"):
        shown = command(*line.split(), "--server", run.address).stdout
        assert ("[red]x[/]\\x1b[2J" in shown, "\x1b" in shown) == (True, False)


def test_client_commands_import_neither_torch_nor_textual(serve):
    ended = serve(CNN, folder="ended").run_dir
    run = serve(CNN)
    script = """if True:
        import sys
        from wlab.cli.main import build
        for line in sys.argv[1:]:
            build(line.split()[0])(line.split(), standalone_mode=False)
            assert not {"torch", "textual"} & set(sys.modules), line
            assert line != "status" or not {"rich", "numpy"} & set(sys.modules)
    """
    lines = [
        *SHARED,
        "logs",
        "resume",
        "pause",
        "eval",
        "allow 1",
        "checkpoint",
        "checkpoints",
        *("restore 1", "undo", "history", "relabel 1 2", "doctor", "suspects --top 3", "try --steps 1 -- deny 5"),
        *("watch add nan", "watch list", "watch hits", "watch remove --all", "step --node", "tensor 0", "graph"),
        *("rule add nan=>skip", "rule list", "rule firings", "rule remove --all", "wait --for pause"),
        "shrink --flops 0.9",
        *("duplicates", f"fixes export {ended}/fixes.csv", f"fixes import {ended}/fixes.csv"),
        *("optimizer show", "optimizer set adagrad", "config show", "shrink --flops 90% --dry-run"),
        f"config check {Path(wlab.__file__).parent}/examples/boxes.config",
        f"history --run-dir {run.run_dir}",
        f"export {run.run_dir}/model.safetensors",
        *("metrics", "metrics loss", "runs", f"compare {ended} {run.run_dir}", f"status --run-dir {ended}"),
        *("clean", f"clean {ended}", f"repair {ended}"),
        "--help",
        "stop",
    ]
    assert {line.split()[0] for line in lines} >= set(NAMES) - {
        "demo",
        "serve",
        "run",
        "tui",
        "replay",
        "check",
        "debug",
        "texts",
    }
    environment = os.environ | {"WLAB_SERVER": run.address}
    result = subprocess.run(
        [sys.executable, "-c", script, *lines], env=environment, capture_output=True, stdin=subprocess.DEVNULL
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", NAMES)
def test_each_help_has_an_example(name):
    assert f"Example:\n    wlab {name}" in CliRunner().invoke(build(name), [name, "--help"], prog_name="wlab").stdout


def test_shell_completion():
    words = {"_WLAB_COMPLETE": "complete_bash", "COMP_WORDS": "wlab fre", "COMP_CWORD": "1"}
    assert command(env=words, fresh=True).stdout.split() == ["freeze"]
    assert command(env=words | {"COMP_WORDS": "wlab freeze --neu", "COMP_CWORD": "2"}).stdout.split() == ["--neurons"]


def test_status_lists_many_metrics_on_short_lines(serve):
    run = serve(MLP)
    run.step(1)
    logged = {f"charts/episodic_return_{i}": i for i in range(30)}
    run.read(lambda _: run.run.record(logged))
    text = command("status", "--server", run.address).stdout
    lines = [line for line in text.splitlines() if "charts/" in line]
    assert max(map(len, lines)) <= 100 and text.index("train-loss") < text.index("charts/")
    assert all(f"{name} {value}" in text for name, value in logged.items())


def test_neurons_fit_into_a_narrow_terminal(serve):
    run = serve(MLP, eval_every=50)
    run.step(100)

    def listed(*options, env):
        done = command("neurons", "--layer", 0, "--server", run.address, *options, env=env)
        return re.sub(r"\x1b\[[\d;]*m", "", done.stdout), done.stderr

    narrow = {"COLUMNS": "72", "FORCE_COLOR": "1", "TERM": "xterm"}
    table, remarks = listed("--sort", "bias_difference", env=narrow)
    header, rows = re.split("─+\n", table)
    assert {"importance", "bias"} <= set(header.split()) and len(rows.splitlines()) == 10
    assert max(map(len, table.splitlines())) <= 72 and "age" not in header and "--all" in remarks
    assert "age" in listed("--all", env=narrow)[0] and "age" in listed(env={"COLUMNS": "72"})[0]
