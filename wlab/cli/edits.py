"""The weight operations."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wlab.cli.session import DryRun, LayerOption, NeuronsOption, Session, Where, Yes, client_command
from wlab.client.parsing import parse_values

if TYPE_CHECKING:
    from wlab.client.results import Reply

Heads = Annotated[str | None, typer.Option(metavar="IDS", help="Whole attention heads, as in 0,1.")]
Incoming = Annotated[int | None, typer.Option(metavar="N", help="Only the weights that read this incoming neuron.")]


def _confirmed(
    session: Session,
    operation: Callable[..., "Reply"],
    layer: str,
    neurons: str | None,
    where: str | None,
    *,
    dry_run: bool,
    ask: bool,
    **more: Any,
) -> None:
    def edit(preview: "Reply | None", **safeguards: Any) -> "Reply":
        if preview and where is not None:  # the neurons that were shown, not those that match by now
            return operation(layer, preview.layers[0].neurons, **more, **safeguards)
        return operation(layer, neurons, where=where, **more, **safeguards)

    session.confirm(edit, dry_run=dry_run, ask=ask)


@client_command
def freeze(
    session: Session,
    layer: LayerOption,
    neurons: NeuronsOption = None,
    where: Where = None,
    heads: Heads = None,
    bias: Annotated[bool, typer.Option("--bias", help="Only the bias.")] = False,
    weights: Annotated[bool, typer.Option("--weights", help="Only the weights.")] = False,
    incoming: Incoming = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Hold neurons bit-identical, under any optimizer.

    Their norm and optimizer state are held too. With no --neurons, --where or --heads, it is the whole layer.

    \b
    Example:
      wlab freeze --layer 3 --neurons 1,2
    """
    freeze = session.client.freeze
    session.reply(
        freeze(layer, neurons, where=where, heads=heads, bias=bias, weights=weights, incoming=incoming, dry_run=dry_run)
    )


@client_command
def unfreeze(
    session: Session,
    layer: LayerOption,
    neurons: NeuronsOption = None,
    where: Where = None,
    heads: Heads = None,
    incoming: Incoming = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Lift every kind of freeze. A custom rate comes back.

    \b
    Example:
      wlab unfreeze --layer 3 --where frozen
    """
    session.reply(session.client.unfreeze(layer, neurons, where=where, heads=heads, incoming=incoming, dry_run=dry_run))


@client_command
def lr(
    session: Session,
    layer: LayerOption,
    factor: Annotated[float, typer.Option(metavar="X", help="0 or more; 1 is normal.")],
    neurons: NeuronsOption = None,
    where: Where = None,
    heads: Heads = None,
    incoming: Incoming = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Scale the updates of some neurons.

    For the whole run's rate, use `wlab set lr=X`.

    \b
    Example:
      wlab lr --layer 3 --neurons 0-7 --factor 0.1
    """
    session.reply(
        session.client.lr(layer, neurons, factor=factor, where=where, heads=heads, incoming=incoming, dry_run=dry_run)
    )


@client_command
def zero(
    session: Session,
    layer: LayerOption,
    neurons: NeuronsOption = None,
    where: Where = None,
    heads: Heads = None,
    incoming: Incoming = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Set neurons, or one of their connections, to zero.

    \b
    Example:
      wlab zero --layer 3 --neurons 4 --incoming 7
    """
    ask = neurons is None and heads is None and not yes
    _confirmed(
        session, session.client.zero, layer, neurons, where, heads=heads, dry_run=dry_run, ask=ask, incoming=incoming
    )


@client_command
def reinit(
    session: Session,
    layer: LayerOption,
    neurons: NeuronsOption = None,
    where: Where = None,
    heads: Heads = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Give neurons fresh weights. This revives dead ones.

    \b
    Example:
      wlab reinit --layer 3 --where dead
    """
    _confirmed(
        session,
        session.client.reinit,
        layer,
        neurons,
        where,
        heads=heads,
        dry_run=dry_run,
        ask=neurons is None and heads is None and not yes,
    )


@client_command
def override(
    session: Session,
    layer: LayerOption,
    neurons: NeuronsOption = None,
    weights: Annotated[
        str | None, typer.Option(metavar="V", help="A row for each neuron: numbers, or a .npy file.")
    ] = None,
    biases: Annotated[str | None, typer.Option(metavar="V", help="A bias for each neuron, likewise.")] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Write weights or biases, in the order of --neurons.

    \b
    Example:
      wlab override --layer 3 --neurons 2,5 --biases 0.1,-0.5
    """
    rows, numbers = (None if text is None else parse_values(text) for text in (weights, biases))
    session.reply(session.client.override(layer, neurons, weights=rows, biases=numbers, dry_run=dry_run))


@client_command
def prune(
    session: Session,
    layer: LayerOption,
    neurons: NeuronsOption = None,
    where: Where = None,
    heads: Heads = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Remove neurons, and all that is coupled to them.

    \b
    Example:
      wlab prune --layer 3 --where dead --dry-run
      wlab prune --layer transformer.h.0.attn.c_attn --heads 0,1
    """
    _confirmed(session, session.client.prune, layer, neurons, where, heads=heads, dry_run=dry_run, ask=not yes)


@client_command
def grow(
    session: Session,
    layer: LayerOption,
    count: Annotated[int, typer.Option(metavar="N", help="How many neurons to add.")],
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Add neurons. The model's outputs stay the same.

    Attention grows by whole heads. Under a norm across the neurons, outputs do change: the reply says how far.

    \b
    Example:
      wlab grow --layer 3 --count 8
    """
    session.reply(session.client.grow(layer, count, dry_run=dry_run))


@client_command
def sort(
    session: Session,
    layer: LayerOption,
    by: Annotated[str, typer.Option(metavar="STAT", help="A column of `wlab neurons`.")],
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Reorder a layer's neurons by a falling statistic.

    \b
    Example:
      wlab sort --layer 3 --by trigger_rate
    """
    session.reply(session.client.sort(layer, by, dry_run=dry_run))
