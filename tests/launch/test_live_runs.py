"""A taken default port or run folder, and the record that keeps a command from reaching the wrong run."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest
from harness import MLP, command, refused, write_model
from loops import parts

import wlab
from wlab import live_runs
from wlab.server import port as server_port

SCRIPT = """
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
while True:
    model(torch.rand(4, 2)).square().mean().backward()
    optimizer.step()
"""
MOVED = live_runs.LiveRun("train-2", "127.0.0.1:1", "train.py", "wlab-runs/train-2", moved=True)


@pytest.fixture(autouse=True)
def own_record(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "runtime"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def taken(monkeypatch):
    """A socket on the port that this process takes for the default."""
    with socket.create_server(("127.0.0.1", 0)) as holder:
        for module in ("wlab.launch.options", "wlab.protocol.access"):
            monkeypatch.setattr(f"{module}.DEFAULT_PORT", holder.getsockname()[1])
        yield holder


def wlab_with_default(port):
    code = f"import wlab.protocol as p; p.DEFAULT_PORT = {port}; from wlab.cli.main import main; main()"
    return [sys.executable, "-c", code]


def test_two_runs_of_one_script_both_train_and_no_command_reaches_the_wrong_one(tmp_path, taken):
    (tmp_path / "train.py").write_text(SCRIPT)
    port = taken.getsockname()[1]
    taken.close()
    launcher = wlab_with_default(port)

    def start():
        line = [*launcher, "run", "--json", "--paused", "train.py"]
        process = stack.enter_context(subprocess.Popen(line, stdout=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        return process, json.loads(process.stdout.readline())

    def cli(*words):
        done = subprocess.run([*launcher, words[0], "--json", *words[1:]], capture_output=True, text=True)
        return json.loads(done.stdout)

    with ExitStack() as stack:
        first, at_default = start()
        assert at_default["address"] == f"127.0.0.1:{port}" and cli("status")["run"] == "train"
        second, moved = start()
        assert moved["address"] != at_default["address"]
        assert f"--server {moved['address']}" in " ".join(moved["notes"]) and "train-2" in " ".join(moved["notes"])
        assert cli("status", "--server", moved["address"])["run_dir"] == str(tmp_path / "wlab-runs" / "train-2")
        for words in (["status"], ["stop"], ["try", "--", "deny", "1"]):
            refusal = cli(*words)
            assert (refusal["code"], refusal["exit_status"]) == ("ambiguous_server", 1)
        for value in (at_default["address"], moved["address"], tmp_path / "train.py", tmp_path / "wlab-runs/train-2"):
            assert str(value) in refusal["error"]
        assert cli("tui", "--readonly")["code"] == "ambiguous_server"
        assert cli("serve", str(write_model(tmp_path, MLP)))["code"] == "port_taken"

        second.kill()
        second.wait()
        assert cli("status")["run"] == "train"
        cli("stop")
        assert first.wait(60) == 0 and list(tmp_path.glob("state/wlab/live-runs/*/*")) == []


def test_only_a_port_that_was_not_asked_for_gives_way(taken, monkeypatch):
    port = taken.getsockname()[1]
    with refused("port_taken"):
        wlab.attach(*parts(), port=port)
    with wlab.attach(*parts()) as run:
        assert [(live.address, live.moved) for live in live_runs.read()] == [(run.address, True)]
        with refused("ambiguous_server", run.address):  # although it is the only run
            wlab.connect()
        with monkeypatch.context() as patch:
            patch.setenv("WLAB_SERVER", run.address)
            with wlab.connect() as client:
                assert client.address == run.address
    with wlab.attach(*parts(), port=0), wlab.connect() as client:
        assert client.address == f"127.0.0.1:{port}" and len(live_runs.read()) == 1
    assert live_runs.read() == []


def test_a_run_that_loses_the_race_for_the_port_moves_too(taken, monkeypatch):
    monkeypatch.setattr(server_port, "_require_free", lambda host, port: None)
    with wlab.attach(*parts()):
        assert live_runs.read()[0].moved


def test_only_a_folder_that_was_not_asked_for_gives_way(spawn, tmp_path, monkeypatch):
    spawn("serve", "--paused", write_model(tmp_path, MLP, name="train.py"))
    assert [(live.name, live.script) for live in live_runs.read()] == [("train", str(tmp_path / "train.py"))]
    monkeypatch.setattr(sys, "argv", ["train.py"])
    for options in ({"resume": True}, {"run_dir": "wlab-runs/train"}):
        with refused("run_folder_in_use"):
            wlab.attach(*parts(), port=0, **options)
    (tmp_path / "wlab-runs" / "train-2").mkdir()
    with wlab.attach(*parts(), port=0):
        assert [live.name for live in live_runs.read()] == ["train", "train-3"]


def test_a_record_that_cannot_be_written_is_no_error(tmp_path, taken):
    (tmp_path / "state").write_text("a file, so no folder can be made in it")
    with wlab.attach(*parts()):
        assert len(live_runs.read()) == 1
    (tmp_path / "runtime").rename(tmp_path / "gone")
    (tmp_path / "runtime").write_text("")
    with wlab.attach(*parts()) as run:
        assert run.address and live_runs.read() == []


def test_a_forked_worker_does_not_keep_a_killed_run_on_the_record():
    code = f"""if True:
        import os, sys
        from wlab.live_runs import Entry, LiveRun
        entry = Entry({MOVED!r})
        if os.fork() == 0:
            print("forked", flush=True)
        sys.stdin.read()
    """
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        assert live_runs.read() == [MOVED]
        run.kill()
        run.wait()
        assert live_runs.read() == []


def test_other_machines_other_users_and_stray_files_do_not_count(tmp_path, monkeypatch):
    with closing(live_runs.Entry(MOVED)):
        (file,) = tmp_path.glob("state/wlab/live-runs/*/*")
        assert file.stat().st_mode & 0o077 == file.parent.stat().st_mode & 0o077 == 0
        file.with_name("stray.run").write_text("{")
        file.with_name("folder.run").mkdir()
        here, user = os.uname(), os.geteuid()
        for owner, name, value in (
            (os, "uname", lambda: os.uname_result((here[0], "elsewhere", *here[2:]))),
            (os, "geteuid", lambda: user + 1),
            (live_runs, "_network", lambda: "a container with the same host name"),
        ):
            with monkeypatch.context() as patch:
                patch.setattr(owner, name, value)
                assert live_runs.read() == []
        assert live_runs.read() == [MOVED]
        file.write_text("[]")
        assert live_runs.read() == []


def test_reading_a_run_folder_needs_no_server(serve):
    run = serve(MLP)
    with closing(live_runs.Entry(MOVED)):
        assert command("history", "--run-dir", run.run_dir).returncode == 0
