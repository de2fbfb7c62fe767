"""Commands that read the model."""

import math
import re
import shutil
from operator import attrgetter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wlab.cli import tables
from wlab.cli.session import LayerOption, NeuronsOption, Session, Where, client_command, folder_command, say
from wlab.cli.tables import Ascending, Limit, Offset, Sort
from wlab.errors import UsageError
from wlab.health import LAYER_STATISTICS
from wlab.text import ranges, suggest

if TYPE_CHECKING:
    from wlab.client.results import Layer, Neuron

_SHOWN_WEIGHTS = 4
_LAYER_COLUMNS = (
    *("id", "name", "type", "neurons", "inputs", "parameters", "trainable", "flops", "dead", "frozen", "norm", "heads"),
    *LAYER_STATISTICS,
)
# In a narrow terminal.
_DROPPED_FIRST = ("trainable", "norm", "inputs", "output_rms", "weight_norm", "flops", "type", "update_ratio", "heads")
_DROPPED_FIRST_OF_NEURONS = ("bias_difference", "age", "eval_trigger_rate", "weight_difference", "lr", "weight_norm")


@folder_command
def layers(
    session: Session,
    only: Annotated[
        str | None, typer.Option("--layer", "-l", metavar="L", help="Only this block, pattern or range of ids.")
    ] = None,
    sort: Sort = "",
    ascending: Ascending = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Show every column, and with --json the norms too.")
    ] = False,
) -> None:
    """List the layers and norms, with their size and their latest statistics.

    \b
    Columns: id, name, type, neurons, inputs, parameters, trainable, flops, dead, frozen, norm, heads,
    grad_norm, weight_norm, update_ratio, output_rms, output_max.

    \b
    Example:
      wlab layers --sort grad_norm
      wlab layers --layer "transformer.h.*.mlp"
    """
    key = sort.strip().lower().replace("-", "_")
    if key and key not in _LAYER_COLUMNS:
        raise UsageError(f"There is no column {sort!r}. {suggest(key, _LAYER_COLUMNS)}", code="no_such_column")
    found = session.client.layers(only, all=everything or not session.json)
    if key:
        known = [layer for layer in found if getattr(layer, key) is not None]
        known.sort(key=attrgetter(key), reverse=not ascending and key not in ("id", "name", "type", "norm"))
        found = known + [layer for layer in found if getattr(layer, key) is None]
    session.show(found, lambda: _print_layers(found, key, everything=everything))


def _print_layers(found: "list[Layer]", sort: str, *, everything: bool) -> None:
    from wlab.client.formatting import cell

    cells = {name: [_layer_cell(layer, name) for layer in found] for name in _LAYER_COLUMNS}
    if not everything:
        for name in ("heads", "trainable", "flops", *LAYER_STATISTICS):
            if name != sort and all(value is None for value in cells[name]):
                del cells[name]
        sizes = {name: 2 + max([6, *(len(cell(value)) for value in values)]) for name, values in cells.items()}
        spare = [name for name in _DROPPED_FIRST if name in cells and name != sort]
        while spare and sum(sizes[name] for name in cells) > shutil.get_terminal_size((1000, 0)).columns:
            del cells[spare.pop(0)]
    tables.table(list(cells), zip(*cells.values()), left=("name", "type", "norm"))
    if step := next((layer.measured_at for layer in found if layer.measured_at), None):
        say(f"The statistics are of step {step:,}. --all shows every column.", err=True)


def _layer_cell(layer: "Layer", name: str) -> Any:
    if name == "heads":
        return _heads(layer)
    if name == "frozen" and layer.trainable == 0 and layer.parameters:
        return "no grad"
    if name == "frozen" and layer.id < 0 and layer.frozen is not None:
        return "all" if layer.frozen else 0
    if (name == "id" and layer.id < 0) or (name in ("neurons", "inputs") and not layer.neurons):
        return None
    value = getattr(layer, name)
    return f"{value:.3g}" if isinstance(value, float) else value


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
    everything: Annotated[bool, typer.Option("--all", help="Show every column, also in a narrow terminal.")] = False,
) -> None:
    """List a layer's neurons and their statistics.

    \b
    Columns: id, age, trigger_rate, eval_trigger_rate, dead, frozen, lr,
    weight_norm, weight_difference, bias_difference, importance.

    \b
    Example:
      wlab neurons --layer 3 --where "dead or trigger_rate < 0.05"
    """
    paging = tables.paging(sort, ascending, offset, limit, 0 if session.json else 128)
    page = session.client.neurons(layer, where=where, **paging)

    def draw() -> None:
        from wlab.where import NEURON_FIELDS

        headers = (*NEURON_FIELDS[:10], "importance")
        cells = {h: [_frozen(n) if h == "frozen" else getattr(n, h) for n in page] for h in headers}
        asked = re.findall(r"\w+", f"{sort.replace('-', '_')} {where or ''}".lower())
        spare = [] if everything else [name for name in _DROPPED_FIRST_OF_NEURONS if name not in asked]
        spare.sort(key=lambda name: any(value is not None for value in cells[name]))  # the empty ones go first
        left_out = tables.without_room(cells, spare)
        shown = [name for name in headers if name not in left_out]
        tables.table(shown, zip(*(cells[name] for name in shown)))
        tables.footer(page, "neurons")
        if left_out:
            say(f"There is no room for {', '.join(left_out)}. --all shows every column.", err=True)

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
