"""Commands that save the model, and go back to what was saved."""

import os
import time
from typing import Annotated

import typer

from wlab.cli import tables
from wlab.cli.session import (
    DryRun,
    Session,
    Yes,
    client_command,
    folder_command,
    has_terminal,
    require_consent,
    say,
)
from wlab.errors import Refused, WlabError

_MAX_UNCONFIRMED_OVERSHOOT = 100  # steps by which a restore may go back further than it was asked to


@client_command
def checkpoint(session: Session) -> None:
    """Save a checkpoint that is never removed automatically.

    \b
    Example:
      wlab checkpoint
    """
    session.reply(session.client.checkpoint(), undo_hint=False)


@folder_command
def checkpoints(session: Session) -> None:
    """List the checkpoints that can be restored.

    \b
    Example:
      wlab checkpoints
    """
    from wlab.client.formatting import figure, main_measure

    found = session.client.checkpoints()
    measure = main_measure(found)
    rows = (
        (
            c.id,
            c.step,
            c.branch,
            c.kind,
            time.strftime("%b %d %H:%M", time.localtime(c.time)),
            f"{c.size / 2**20:,.1f}",
            figure(c, "train-loss"),
            figure(c, measure),
        )
        for c in found
    )
    headers = ("id", "step", "branch", "kind", "saved", "MiB", "train-loss", measure)
    session.show(found, lambda: tables.table(headers, rows, left=("kind", "saved")))


@client_command
def restore(
    session: Session,
    id: Annotated[int | None, typer.Argument(metavar="[ID]", help="From `wlab checkpoints`.")] = None,
    step: Annotated[int | None, typer.Option(metavar="N", help="Go back to step N.")] = None,
    back: Annotated[int | None, typer.Option(metavar="N", help="Go back N steps.")] = None,
    exact: Annotated[bool, typer.Option("--exact", help="Also restore its denials, relabels and step limit.")] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Go back to a checkpoint, or to an earlier step. The current state is saved first.

    Under `wlab serve` and with `run.batches`, the run retrains to exactly that step. An unchanged script goes to its
    nearest saved state at or before it, and asks first if that is over 100 steps further back.

    \b
    Example:
      wlab restore 3
      wlab restore --back 200
    """
    if id is None and not (yes or dry_run):
        preview = session.client.restore(step=step, back=back, exact=exact, dry_run=True)
        now, goal = preview.step or 0, preview.values.get("to_step")
        asked = now - (back or 0) if step is None else step
        if goal is not None and asked - goal > _MAX_UNCONFIRMED_OVERSHOOT:
            if not has_terminal():
                raise Refused(
                    f"The nearest saved state before step {asked:,} is of step {goal:,.0f}, so that would go back "
                    f"{now - goal:,.0f} steps. Confirm that with --yes.",
                    code="confirmation_needed",
                )
            require_consent(preview)
            step, back = int(goal), None  # the step that was shown, though the run trains on
    session.reply(session.client.restore(id, step=step, back=back, exact=exact, dry_run=dry_run))


@folder_command
def export(
    session: Session,
    out: Annotated[
        str, typer.Argument(metavar="OUT", help="A file on this machine: .onnx, .pt2, .pt or .safetensors.")
    ],
    checkpoint: Annotated[
        int | None, typer.Option(metavar="ID", help="The model as it was at this checkpoint.")
    ] = None,
    ema: Annotated[bool, typer.Option("--ema", help="Take the moving average of the weights.")] = False,
    ema_name: Annotated[str | None, typer.Option(metavar="NAME", help="Which average, if there are several.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Replace an existing file without asking.")] = False,
) -> None:
    """Write the model to a file, for use without wlab.

    A .onnx file runs in ONNX Runtime, and a .pt2 file needs only torch. A .pt or .safetensors file is the state dict.

    \b
    Example:
      wlab export pruned.onnx
      wlab export best.pt --run-dir wlab-runs/model --checkpoint 4 --ema
    """
    from wlab.client.files import describe_export

    asking = os.path.isfile(out) and not yes and has_terminal()
    if asking and not typer.confirm("That file exists. Replace it?", err=True):
        raise WlabError("Nothing was written.", code="cancelled")
    file = session.client.export(out, checkpoint=checkpoint, ema=ema_name or ema)
    session.show(file, lambda: say("\n  ".join(describe_export(file))))
