"""Commands for a run's past: its tree, undoing, and replaying."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wlab.cli import tables
from wlab.cli.session import (
    DryRun,
    Json,
    Session,
    client_command,
    folder_command,
    has_terminal,
    print_json,
    reporting,
    say,
)
from wlab.errors import Refused
from wlab.text import count

if TYPE_CHECKING:
    from wlab.client.results import History, Reply

_MAX_REWIND_WITHOUT_ASKING = 100


@client_command
def undo(
    session: Session,
    dry_run: DryRun = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Rewind more than 100 steps without asking.")] = False,
) -> None:
    """Go back to the moment before the last edit. Repeat it to undo earlier edits.

    The steps since then are rewound too, and stay in `wlab history`.

    \b
    Example:
      wlab undo
    """
    client = session.client

    def edit(preview: "Reply | None", *, dry_run: bool = False, **_: Any) -> "Reply":
        entry = int(preview.values["entry"]) if preview else None
        return client.undo(yes=yes or preview is not None, entry=entry, dry_run=dry_run)

    far = not yes and has_terminal() and client.undo(dry_run=True).values["steps_rewound"] > _MAX_REWIND_WITHOUT_ASKING
    session.confirm(edit, dry_run=dry_run, ask=far)


@folder_command
def history(
    session: Session,
    csv: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write every branch's metrics to this file; - is stdout.")
    ] = None,
) -> None:
    """Show the tree of branches, checkpoints and edits.

    \b
    Example:
      wlab history --run-dir wlab-runs/model
      wlab history --csv metrics.csv
    """
    found = session.client.history()
    if csv is None:
        return session.show(found, lambda: _draw(found))
    from wlab.client.files import replacing
    from wlab.client.metrics_csv import write_csv

    if csv == "-":
        write_csv(session.client, found, sys.stdout)
        return
    with replacing(Path(csv).expanduser()) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        rows = write_csv(session.client, found, file)
    session.show({"path": csv, "rows": rows}, lambda: say(f"Wrote {count(rows, 'row')} to {csv}."))


def _draw(found: "History") -> None:
    from wlab.client import history_tree
    from wlab.client.formatting import figure, main_measure

    lines = history_tree.lines(found)
    measure = main_measure(line.node for line in lines)
    rows = (
        (node.step, node.branch, figure(node, "train-loss"), figure(node, measure), f"{drawing} {node.text}")
        for node, _, drawing in lines
    )
    tables.table(("step", "branch", "train-loss", measure, "what"), rows, left=("what",))
    if found.recent_steps:
        steps = " ".join(map(str, found.recent_steps))
        say(f"`wlab restore --step N` can also go to the recent states of these steps: {steps}")


def replay(
    run_dir: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="The run's folder. It is only read.")],
    file: Annotated[str | None, typer.Option(metavar="F", help="The model file, if it has moved.")] = None,
    device: Annotated[str | None, typer.Option(metavar="D", help="Default: the kind that the run started on.")] = None,
    as_json: Json = False,
) -> None:
    """Train a run again from the start, with its edits, and check that the result is bit-identical.

    It runs the model file that the folder names. The exit status is 1 if the result differs.

    \b
    Example:
      wlab replay wlab-runs/model
    """
    with reporting(as_json):
        from wlab.launch.replay import replay

        with redirect_stdout(sys.stderr), tables.progress(("replaying",)) as progress:
            result = replay(run_dir, file, device, lambda text: say(f"Warning: {text}", err=True), progress)
    if as_json:
        print_json(vars(result))
    else:
        say(result.message)
    if not result.same:
        raise typer.Exit(Refused.exit_status)
