"""`wlab shrink`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wlab.cli import tables
from wlab.cli.session import DryRun, Session, Yes, client_command, print_interruption_json
from wlab.errors import UsageError, WlabError

if TYPE_CHECKING:
    from wlab.client.api import Client
    from wlab.client.results import Reply

_POLL_SECONDS = 0.25


@client_command
def shrink(
    session: Session,
    flops: Annotated[
        str | None, typer.Option(metavar="SHARE", help="The share of its FLOPs to keep, as in 33%.")
    ] = None,
    params: Annotated[str | None, typer.Option(metavar="SHARE", help="The share of its parameters to keep.")] = None,
    steps: Annotated[int, typer.Option(min=0, metavar="N", help="Shrink and recover over N training steps.")] = 0,
    multiple: Annotated[
        int | None, typer.Option("--round", min=1, metavar="N", help="Make the layers' widths multiples of N.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="L", help="A layer, block or pattern that keeps its neurons. Repeatable."),
    ] = None,
    max_drop: Annotated[
        float | None, typer.Option(metavar="POINTS", help="Stop at the last size within so many points of accuracy.")
    ] = None,
    uniform: Annotated[
        bool, typer.Option("--uniform", help="Keep all blocks alike, so that a Transformers config describes them.")
    ] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="End the shrink that is under way, at its size.")] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Remove the least important neurons across the model, until it has a share of its present size.

    It returns when that is done. One `wlab undo` takes it all back. Ctrl-C ends it at the size that it has reached.

    \b
    Example:
      wlab shrink --flops 33% --steps 400
      wlab shrink --params 50% --keep "stem.*" --dry-run
    """
    client = session.client
    if cancel:
        if flops or params:
            raise UsageError("--cancel takes no size. Give one or the other.", code="conflicting_options")
        return session.reply(client.cancel_shrink(dry_run=dry_run), undo_hint=False)
    options: dict[str, Any] = {"steps": steps, "round": multiple, "max_drop": max_drop, "uniform": uniform}

    def edit(preview: "Reply | None", **safeguards: Any) -> "Reply":
        layout_version = client.status().layout_version
        try:
            with _showing_progress(client):
                return client.shrink(flops=flops, params=params, keep=keep or (), **options, **safeguards)
        except KeyboardInterrupt:
            if not safeguards.get("dry_run"):
                reply = client.cancel_shrink()
                if reply.changed:
                    session.tell(" ".join([reply.message, *reply.notes]))
                elif reply.layout_version != layout_version:
                    session.tell("The model had already been shrunk. `wlab undo` takes that back.")
                else:
                    session.tell("Interrupted.")
            if session.json:
                print_interruption_json("The shrink was interrupted.")
            raise

    return session.confirm(edit, dry_run=dry_run, ask=not yes)


@contextmanager
def _showing_progress(client: "Client") -> Iterator[None]:
    from wlab.client.formatting import shrink_progress

    done = threading.Event()

    def follow() -> None:
        with tables.progress_line() as show, suppress(WlabError):  # the shrink's own call reports a lost server
            while not done.wait(_POLL_SECONDS):
                if now := client.status().shrink:
                    share = now.steps_done / now.steps if now.steps else (1 - now.share) / (1 - now.target)
                    show(share, f"shrinking: {shrink_progress(now)}")

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
