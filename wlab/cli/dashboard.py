"""The commands that open the dashboard. They import Textual only when they run."""

import json
import signal
import subprocess
import sys
import tempfile
import threading
from typing import IO, TYPE_CHECKING, Annotated, Any

import typer

from wlab.cli.session import Session, client_command, say
from wlab.errors import Refused, UsageError

if TYPE_CHECKING:
    from wlab.client.api import Client

WELCOME = "This demo has dead neurons and 40 wrong labels on purpose. Press 6 to find them. Data: UCI digits."


@client_command
def tui(
    session: Session, readonly: Annotated[bool, typer.Option("--readonly", help="Only watch; allow no edits.")] = False
) -> None:
    """Open the live dashboard.

    Press ? there for the keys. Quitting leaves the run training.

    \b
    Example:
      wlab tui --readonly
    """
    if session.json:
        raise UsageError(
            "The dashboard has no JSON form. Use `wlab status --json` or `wlab logs --follow --json`.",
            code="conflicting_options",
        )
    session.client.status()  # report a wrong address or token before the dashboard takes over the terminal
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        raise UsageError("The dashboard needs a terminal. Over SSH, connect with `ssh -t`.", code="no_terminal")
    _open(session.client, readonly=readonly)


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
