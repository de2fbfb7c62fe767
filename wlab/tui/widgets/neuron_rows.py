"""The rows of the table of neurons."""

import math

from wlab.client.dashboard_reads import NeuronTable
from wlab.tui.widgets.grid import Column, Row

COLUMNS = (
    Column("id", "id", 3),
    Column("dead", "state", 6, left=True),
    Column("trigger_rate", "trigger"),
    Column("eval_trigger_rate", "in eval", spare=2),
    Column("importance", "importance", spare=1),
    Column("lr", "lr", 3),
    Column("weight_norm", "norm", 6, spare=1),
    Column("weight_difference", "Δweight", 8, spare=3),
    Column("bias_difference", "Δbias", 8, spare=5),
    Column("age", "age", 7, spare=4),
)
_FORMATS = {"id": ".0f", "age": ",.0f", "trigger_rate": ".1%", "eval_trigger_rate": ".1%"}


def _cell(column: str, value: float) -> str:
    return "-" if math.isnan(value) else format(value, _FORMATS.get(column, ".3g"))


def row(table: NeuronTable, neuron: int, *, marked: bool) -> Row:
    values = {name: float(column[neuron]) for name, column in table.columns.items()}
    state = []
    style = ""
    if values["frozen"]:
        state.append("frozen")
        style = "good"
    elif any(values.get(f"frozen_{part}", 0) > 0 for part in ("weights", "bias", "inputs")):
        state.append("part frozen")
        style = "good"
    if values.get("dead") == 1:
        state.insert(0, "dead")
        style = "error"
    cells = [_cell(column.key, values.get(column.key, math.nan)) for column in COLUMNS]
    cells[1] = ", ".join(state)
    return Row(cells, style, marked)
