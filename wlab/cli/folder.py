"""Commands that look after a run folder."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import wlab
from wlab.cli.session import DryRun, Json, Server, Session, TlsCa, Yes, print_json, reporting, say
from wlab.errors import UsageError


def clean(
    folder: Annotated[
        str | None, typer.Argument(metavar="[RUN_DIR]", help="The folder of a run that has ended. Default: a live run.")
    ] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Remove only until the checkpoints fit in this, such as 2G.")
    ] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    run_dir: Annotated[str | None, typer.Option(metavar="DIR", help="The same as RUN_DIR.")] = None,
    server: Server = None,
    tls_ca: TlsCa = None,
    as_json: Json = False,
) -> None:
    """Free disk space by removing automatic checkpoints.

    It keeps the start, the manual checkpoints and the newest one. Without --budget it also keeps the heads of the
    branches that you left.

    \b
    Example:
      wlab clean --dry-run
      wlab clean wlab-runs/model --budget 2G
    """
    with reporting(as_json), ExitStack() as stack:
        if sum(place is not None for place in (folder, run_dir, server)) > 1:
            raise UsageError("Give one of RUN_DIR, --run-dir and --server.", code="conflicting_options")
        path = run_dir if folder is None else folder
        call = (
            stack.enter_context(wlab.connect(server, tls_ca=tls_ca)).clean
            if path is None
            else partial(wlab.clean, path)
        )
        Session(None, as_json).confirm(  # type: ignore[arg-type]  # it only asks and prints
            lambda _, dry_run=False, **__: call(budget=budget, dry_run=dry_run), dry_run=dry_run, ask=not yes
        )


def repair(
    run_dir: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="The run's folder.")], as_json: Json = False
) -> None:
    """Rebuild a run's database from its checkpoint files.

    It takes over what can be read of the old database, keeps that in a folder of its own, and deletes nothing.

    \b
    Example:
      wlab repair wlab-runs/model
    """
    with reporting(as_json):
        result = wlab.repair(run_dir)
    if as_json:
        print_json(result)
    else:
        say("\n  ".join([result.message, *result.warnings]))
