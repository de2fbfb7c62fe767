"""The debugger's commands."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wlab.cli import tables
from wlab.cli.session import Json, OwnerOnly, Session, client_command, reporting, say
from wlab.errors import UsageError
from wlab.protocol import DEFAULT_HOST

if TYPE_CHECKING:
    from wlab.client.results import Tensor

watch = typer.Typer(
    help="""Suspend the run when a tensor meets a condition.

\b
Example:
  wlab watch add nan
  wlab watch add "max > 1e4" --module encoder --on gradients
""",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@watch.command("add")
@client_command
def add(
    session: Session,
    condition: Annotated[list[str], typer.Argument(metavar="CONDITION", help="One of the conditions above.")],
    module: Annotated[
        str | None, typer.Option("--module", "-m", metavar="NAME", help="This module and its submodules. Default: all.")
    ] = None,
    layer: Annotated[
        str | None, typer.Option("--layer", "-l", metavar="L", help="A layer instead of a module.")
    ] = None,
    on: Annotated[str, typer.Option(metavar="WHAT", help="activations, weights or gradients.")] = "activations",
) -> None:
    """Add a watchpoint. It persists across edits and restarts.

    \b
    nan, inf, nonfinite   any such value
    zero                  all values are 0
    unchanged             no value has changed since the previous step
    "max > X"             or <; also min, mean (of the magnitudes) and absmax

    \b
    Example:
      wlab watch add "mean < 1e-7" --layer 0 --on gradients
    """
    session.reply(session.client.watch(" ".join(condition), module, on=on, layer=layer))


@watch.command("list")
@client_command
def list_(session: Session) -> None:
    """List the watchpoints.

    \b
    Example:
      wlab watch list
    """
    found = session.client.watchpoints()
    headers = ("id", "condition", "on", "module")
    rows = [watchpoint[:4] for watchpoint in found]
    session.show(found, lambda: tables.table(headers, rows, left=headers[1:]) if rows else say("No watchpoints."))


@watch.command("remove")
@client_command
def remove(
    session: Session,
    ids: Annotated[list[str] | None, typer.Argument(metavar="[IDS]...", help="From `wlab watch list`.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Remove them all.")] = False,
) -> None:
    """Remove watchpoints.

    \b
    Example:
      wlab watch remove 1,3
    """
    if bool(ids) == every:
        raise UsageError("Give either the ids of the watchpoints to remove, or --all.", code="missing_argument")
    session.reply(session.client.unwatch(" ".join(ids) if ids else None))


@watch.command("hits")
@client_command
def hits(session: Session) -> None:
    """List the latest hits.

    \b
    Example:
      wlab watch hits
    """
    found = session.client.hits()
    lines = [f"{time.strftime('%H:%M:%S', time.localtime(hit.time))}  {hit.message}" for hit in found]
    session.show(found, lambda: say("\n".join(lines) or "No hits."))


@client_command
def tensor(
    session: Session,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A module, for its output; or a parameter or buffer.")],
    gradient: Annotated[bool, typer.Option("--gradient", "--grad", help="Show the parameter's gradient.")] = False,
    previous: Annotated[bool, typer.Option("--previous", "--prev", help="Show it as it was a step ago.")] = False,
    slice: Annotated[str, typer.Option(metavar="S", help="Show only a slice, as in NumPy: 0,2:5.")] = "",
    slot: Annotated[int, typer.Option(min=0, metavar="N", help="Which of a module's outputs.")] = 0,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the values as a .npy file.")] = None,
) -> None:
    """Show an activation, a parameter or a gradient.

    \b
    Example:
      wlab tensor conv1 --slice 0,3
      wlab tensor conv1.weight --gradient --save gradient.npy
    """
    if name.endswith("]") and "[" in name and not slice:
        name, _, slice = name[:-1].partition("[")
    found = session.client.tensor(name, gradient=gradient, previous=previous, slot=slot, slice=slice, data=bool(save))
    if save:
        from wlab.client.files import save_array

        save_array(save, found.array)
    session.show({key: value for key, value in found._asdict().items() if key != "array"}, lambda: _draw(found))
    for note in found.notes:
        session.tell(note)
    if save:
        session.tell(f"Wrote {save}.")


def _draw(found: "Tensor") -> None:
    from wlab.client.tensor_formatting import tensor_lines

    slots = f" (it has {found.slots} outputs; choose one with --slot)" if found.slots > 1 else ""
    when = f"after step {found.step:,}" if found.kind == "parameter" else f"in step {found.step:,}"
    lines = tensor_lines(found._asdict(), min(100, tables.console().width - 2))
    say("\n  ".join([f"{found.name}: {found.kind}, {when}{slots}", *lines]))


@client_command
def graph(session: Session) -> None:
    """List the innermost modules in the order in which they run, and what feeds each.

    \b
    Example:
      wlab graph
    """
    from wlab.client.tensor_formatting import shapes

    nodes = session.client.graph()
    suspension = session.client.status().suspension
    rows = [
        (
            ">" if suspension and suspension.node == node.name else "",
            node.name,
            node.type,
            node.layer,
            shapes(node),
            ", ".join(node.inputs),
        )
        for node in nodes
    ]
    headers = ("", "node", "type", "layer", "output", "inputs")
    session.show(nodes, lambda: tables.table(headers, rows, left=("node", "type", "output", "inputs")))


def debug(
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free port.")] = 50052,
    host: Annotated[
        str, typer.Option(metavar="H", help="A non-loopback host needs WLAB_TOKEN, and TLS or --insecure.")
    ] = DEFAULT_HOST,
    tls_cert: Annotated[Path | None, typer.Option(metavar="FILE", help="The listener's certificate, as PEM.")] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="Its private key, as PEM.")] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Allow another --host without TLS.")] = False,
    owner_only: OwnerOnly = False,
    as_json: Json = False,
) -> None:
    """Wait for a trainer that speaks debugger.EventListener, and steer it from a prompt.

    Commands may come from a pipe too. `help` at the prompt lists them.

    \b
    Example:
      wlab debug                                         in one terminal
      wlab serve model.py --debugger 127.0.0.1:50052     in another
    """
    with reporting(as_json):
        from wlab.cli.debug_prompt import run_prompt
        from wlab.server.port import Access

        failures = run_prompt(Access(host, port, tls_cert, tls_key, insecure, owner_only), as_json=as_json)
    if failures:
        raise typer.Exit(1)
