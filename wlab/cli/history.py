"""Commands for a run's past: its tree, undoing, and replaying."""

import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wlab.cli import tables
from wlab.cli.session import DryRun, Json, Session, client_command, folder_command, print_json, reporting, say
from wlab.errors import Refused
from wlab.text import count, printable

if TYPE_CHECKING:
    from wlab.client.results import History, Reply

_MAX_REWIND_WITHOUT_ASKING = 100
_FIRST_COLUMNS = ("branch", "step", "current")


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

    far = (
        not yes
        and sys.stdin.isatty()
        and client.undo(dry_run=True).values["steps_rewound"] > _MAX_REWIND_WITHOUT_ASKING
    )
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
    if csv == "-":
        _write_csv(session, found, sys.stdout)
        return
    from wlab.client.files import replacing

    with replacing(Path(csv).expanduser()) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        rows = _write_csv(session, found, file)
    session.show({"path": csv, "rows": rows}, lambda: say(f"Wrote {count(rows, 'row')} to {csv}."))


def _draw(found: "History") -> None:
    from wlab.client import history_tree

    lines = history_tree.lines(found)
    measure = "eval-acc" if any("eval-acc" in line.node.metrics for line in lines) else "eval-loss"
    rows = (
        (node.step, node.branch, node.metrics.get("train-loss"), node.metrics.get(measure), f"{drawing} {node.text}")
        for node, _, drawing in lines
    )
    tables.table(("step", "branch", "train-loss", measure, "what"), rows, left=("what",))


def _column_name(metric: str) -> str:
    """A leading apostrophe keeps a name from being read as a formula, or as one of the first three columns."""
    name = printable(metric)
    # Spreadsheets also split cells at semicolons, and ignore spaces and quotes ahead of a formula.
    # Some take the full-width forms of these signs for the plain ones.
    name = re.sub(r"(^|;)(?=[\s\"]*[-=+@\uff0d\uff1d\uff0b\uff20])", r"\1'", name)
    return f"'{name}" if name in _FIRST_COLUMNS else name


def _write_csv(session: Session, found: "History", file: Any) -> int:
    """Write a row for each step of each branch. `current` is 1 for the steps that led to the current state."""
    import csv

    curves = {branch.id: session.client.metrics(branch=branch.id) for branch in found.branches}
    names = sorted({name for own in curves.values() for name in own})
    branches = {branch.id: branch for branch in found.branches}
    ends = {found.branch: float("inf")}  # for each ancestor of the current branch, the last step that they share
    branch = found.branches[-1]
    while branch.parent is not None:
        ends[branch.parent] = branch.start
        branch = branches[branch.parent]
    writer = csv.writer(file, lineterminator="\n")
    rows = 0
    writer.writerow([*_FIRST_COLUMNS, *map(_column_name, names)])
    for number, own in curves.items():
        for step in sorted({step for curve in own.values() for step in curve}):
            values = (own.get(name, {}).get(step) for name in names)
            writer.writerow([number, step, int(step <= ends.get(number, -1)), *values])
            rows += 1
    return rows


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
