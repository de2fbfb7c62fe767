"""Commands that read the model."""

import math
from typing import TYPE_CHECKING, Annotated

import typer

from wlab.cli import tables
from wlab.cli.session import LayerOption, NeuronsOption, Session, Where, client_command, say
from wlab.cli.tables import Ascending, Limit, Offset, Sort
from wlab.text import ranges

if TYPE_CHECKING:
    from wlab.client.results import Layer, Neuron

_SHOWN_WEIGHTS = 4


@client_command
def layers(session: Session) -> None:
    """List the layers, with their dead and frozen neurons.

    \b
    Example:
      wlab layers
    """
    found = session.client.layers()
    headers: tuple[str, ...] = ("id", "name", "type", "neurons", "inputs", "parameters", "dead", "frozen", "norm")
    if any(layer.heads for layer in found):
        headers += ("heads",)
    rows = ([_heads(layer) if name == "heads" else getattr(layer, name) for name in headers] for layer in found)
    session.show(found, lambda: tables.table(headers, rows, left=("name", "type", "norm")))


def _heads(layer: "Layer") -> str | int | None:
    return f"{layer.heads} ({ranges(layer.frozen_heads)} frozen)" if layer.frozen_heads else layer.heads


def _frozen(neuron: "Neuron") -> str | bool | None:
    parts = {"weights": neuron.frozen_weights, "bias": neuron.frozen_bias, "inputs": neuron.frozen_inputs}
    return neuron.frozen or "+".join(name for name, frozen in parts.items() if frozen) or neuron.frozen


@client_command
def neurons(
    session: Session,
    layer: LayerOption,
    where: Where = None,
    sort: Sort = "",
    ascending: Ascending = False,
    offset: Offset = 0,
    limit: Limit = None,
) -> None:
    """List a layer's neurons and their statistics.

    \b
    Columns: id, age, trigger_rate, eval_trigger_rate, dead, frozen, lr,
    weight_norm, weight_difference, bias_difference.

    \b
    Example:
      wlab neurons --layer 3 --where "dead or trigger_rate < 0.05"
    """
    paging = tables.paging(sort, ascending, offset, limit, 0 if session.json else 128)
    page = session.client.neurons(layer, where=where, **paging)

    def draw() -> None:
        from wlab.where import NEURON_FIELDS

        headers = NEURON_FIELDS[:10]
        tables.table(headers, ([_frozen(n) if h == "frozen" else getattr(n, h) for h in headers] for n in page))
        tables.footer(page, "neurons")

    session.show(page, draw)


@client_command
def weights(
    session: Session,
    layer: LayerOption,
    neurons: NeuronsOption = None,
    gradients: Annotated[bool, typer.Option("--gradients", help="Show the last step's gradients instead.")] = False,
) -> None:
    """Show neurons' weights. --json has every value.

    \b
    Example:
      wlab weights --layer 3 --neurons 1,2 --json
    """
    found = session.client.weights(layer, neurons, gradients=gradients)

    def draw() -> None:
        biases = found.biases if len(found.biases) == len(found.neurons) else [None] * len(found.neurons)
        rows = [
            [i, bias, math.hypot(*row), min(row), max(row), " ".join(f"{v:.3g}" for v in row[:_SHOWN_WEIGHTS])]
            for i, bias, row in zip(found.neurons, biases, found.weights)
        ]
        tables.table(("id", "bias", "norm", "min", "max", "first values"), rows, left=("first values",))
        kind = "gradients" if gradients else "weights"
        say(f"Each neuron of layer {found.layer} ({found.name}) has {kind} of shape {found.shape}.", err=True)

    session.show(found, draw)
