"""The commands that open the dashboard. They import Textual only when they run."""

import json
import signal
import subprocess
import sys
import tempfile
import threading
from typing import IO, TYPE_CHECKING, Annotated, Any

import typer

import wlab
from wlab.cli.session import Server, TlsCa, has_terminal, reporting, say
from wlab.errors import Refused, UsageError

if TYPE_CHECKING:
    from wlab.client.api import Client
    from wlab.client.curves import Curve
    from wlab.client.results import Status

_MAX_OVERLAID = 8
WELCOME = "This demo has dead neurons and 40 wrong labels on purpose. Press 6 to find them. Data: UCI digits."


def tui(
    run_dirs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RUN_DIR]...", help="Open the first of these runs, and overlay the others' curves."),
    ] = None,
    readonly: Annotated[bool, typer.Option("--readonly", help="Only watch; allow no edits.")] = False,
    server: Server = None,
    tls_ca: TlsCa = None,
    as_json: Annotated[bool, typer.Option("--json", hidden=True)] = False,
) -> None:
    """Open the dashboard, on a live run or on run folders.

    Press ? there for the keys. Quitting leaves the run training. With --server, all the folders are overlaid on
    that run.

    \b
    Example:
      wlab tui --readonly
      wlab tui wlab-runs/base wlab-runs/pruned
    """
    from wlab import live_runs
    from wlab.client.api import connect

    with reporting(as_json):
        others, folder = list(run_dirs or ()), None
        if others and server is None:
            first = others.pop(0)
            live = live_runs.named(first)
            server, folder = (live.address, None) if live else (None, first)
        with connect(server, tls_ca=tls_ca) if folder is None else wlab.open_run(folder) as client:
            if as_json:
                raise UsageError(
                    "The dashboard has no JSON form. Use `wlab status --json` or `wlab logs --follow --json`.",
                    code="conflicting_options",
                )
            status = client.status()  # report a wrong address or token before the dashboard takes over the terminal
            overlaid = _read_others(status, others) if others else {}
            if not has_terminal():
                raise UsageError("The dashboard needs a terminal. Over SSH, connect with `ssh -t`.", code="no_terminal")
            _open(client, readonly=readonly or folder is not None, is_folder=folder is not None, others=overlaid)


def _read_others(shown: "Status", run_dirs: list[str]) -> "dict[str, dict[str, Curve]]":
    from wlab.client.curves import read_curves
    from wlab.run_folders.comparison import folder_of, labels_of

    if len(run_dirs) > _MAX_OVERLAID:
        raise UsageError(f"At most {_MAX_OVERLAID} runs can be overlaid. Try `wlab compare`.", code="limit_exceeded")
    statuses, curves = [shown], []
    for run_dir in run_dirs:
        with wlab.open_run(folder_of(run_dir)) as client:
            statuses.append(client.status())
            curves.append(read_curves(client))
    return dict(zip(labels_of([s.run for s in statuses], [s.run_dir or "" for s in statuses])[1:], curves))


def _open(client: "Client", **options: Any) -> None:
    from wlab.tui.app import Dashboard

    app = Dashboard(client, **options)
    app.run()
    if app.return_code:
        raise typer.Exit(app.return_code)


def _drain(pipe: IO[str]) -> None:
    """Discard a process's output, so that it never blocks on a full pipe."""
    for _ in pipe:
        pass


def demo_with_dashboard(flags: dict[str, Any]) -> None:
    """The run gets a process of its own, so that drawing never waits for a step, nor a step for drawing."""
    from wlab.client.api import connect

    line = [sys.executable, "-m", "wlab", "demo", "--json"]
    for name, value in flags.items():
        option = f"--{name.replace('_', '-')}"
        if value is True:
            line.append(option)
        elif value is not None and value is not False:
            line.append(f"{option}={value}")
    say("Starting the demo...", err=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(line, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, text=True)
        assert server.stdout
        try:
            first = json.loads(server.stdout.readline() or "{}")
            if "address" not in first:
                log.seek(0)
                kind = UsageError if first.get("exit_status") == UsageError.exit_status else Refused
                raise kind(
                    first.get("error") or f"The demo did not start:\n{log.read()}",
                    code=first.get("code", "internal_error"),
                )
            threading.Thread(target=_drain, args=(server.stdout,), daemon=True).start()
            with connect(first["address"]) as client:
                folder = client.status().run_dir
                _open(client, welcome=WELCOME)
        finally:
            server.terminate()
            server.wait()
    say(f"The demo has stopped. Its run is in {folder}.", err=True)
