"""A heat map of one statistic of every layer, with depth down the screen and time across it."""

import warnings
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from textual.binding import Binding, BindingType

from wlab.client.dashboard_reads import LayerGrid
from wlab.errors import NoServer, WlabError
from wlab.health import LAYER_STATISTICS
from wlab.tui.widgets import plot
from wlab.tui.widgets.canvas import Canvas, Line, fit, placeholder
from wlab.tui.widgets.charts import Charts
from wlab.tui.widgets.lines import runs

# By level: not measured, five levels from low to high, and not finite.
_CHARACTERS = np.array(list(" ·░▒▓█!"))
_STYLES = ("", "train", "faint", "warning", "eval", "error", "error bold")
_RATIOS = (0.2, 2, 4, 10)  # between the levels, as multiples of what is usual for the layer


def _short_name(name: str, width: int) -> str:
    """Keeps the number of the block, and the end."""
    if len(name) <= width:
        return name
    words = name.removesuffix(".default").removesuffix(".base_layer").split(".")
    words = words[next((place for place, word in enumerate(words) if word.isdigit()), 0) :]
    if len(name := ".".join(words)) <= width:
        return name
    block = words[0] if words[0].isdigit() else ""
    return f"{block}…{name[len(block) + 1 - width :]}"


class DepthMap(Canvas, can_focus=True):
    """A row that stands for several layers shows their highest level, and is named for the layer that has it."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", "Layer", key_display="↑↓", tooltip="Read the layer above"),
        Binding("down,j", "move(1)", "Read the layer below", show=False),
        Binding("m", "statistic", "Statistic", tooltip="Show the next statistic"),
        Binding("a", "absolute", "Absolute", tooltip="Compare the layers with each other, or each with its own past"),
    ]

    def __init__(self, charts: Charts) -> None:
        super().__init__("Layers", id="depth")
        self._charts, self._session = charts, charts.session
        self.statistic, self.absolute = LAYER_STATISTICS[0], False
        self.grid: LayerGrid | None = None
        self.chosen: int | None = None  # None follows the highest value
        self._hottest = 0
        self._problem = "Loading..."

    def read(self, *, routine: bool) -> bool:
        def show(grid: LayerGrid) -> None:
            self.grid, self._problem = grid, "No layer has been measured in these steps."
            self.redraw()

        def failed(error: WlabError) -> None:
            if not isinstance(error, NoServer):
                self.grid, self._problem = None, str(error)
                self.redraw()

        connection, view = self._session.connection, self._charts.view()
        end = None if self._charts.end is None else int(view.end)
        call = partial(connection.reads.layer_grid, self.statistic, int(view.start), end, max(40, self.size.width))
        return connection.read("depth", call, show, failed, routine=routine)

    def action_move(self, by: int) -> None:
        if self.grid:
            place = (self._hottest if self.chosen is None else self.chosen) + by
            self.chosen = max(0, min(place, len(self.grid.names) - 1))
            self.redraw()

    def action_statistic(self) -> None:
        self.statistic = LAYER_STATISTICS[(LAYER_STATISTICS.index(self.statistic) + 1) % len(LAYER_STATISTICS)]
        self.read(routine=False)

    def action_absolute(self) -> None:
        self.absolute = not self.absolute
        self.redraw()

    def _scores(self, values: NDArray[Any]) -> tuple[NDArray[Any], list[float]]:
        """What the colours stand for, and the limits between the levels."""
        usable = np.where(np.isfinite(values) & (values > 0), values, np.nan)
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")  # about a layer that has no values
            if not self.absolute:
                place = (0.4 * (~np.isnan(usable)).sum(axis=1, keepdims=True)).astype(int)  # NaN is sorted last
                usual = np.nan_to_num(np.take_along_axis(np.sort(usable, axis=1), place, axis=1), nan=1.0)
                return values / usual, list(_RATIOS)
            low, high = np.nan_to_num([np.nanpercentile(usable, 2), np.nanmax(usable)], nan=1.0)
            return values, np.geomspace(low, max(high, 2 * low), 6)[1:-1].tolist()

    def draw(self, width: int, height: int) -> list[Line]:
        grid, view = self.grid, self._charts.view()
        title = (grid.statistic if grid else self.statistic).replace("_", " ")
        self.note = f"{title}, {'absolute' if self.absolute else 'against what is usual for each'}"
        if grid is None or not grid.values.size:
            return placeholder(self._problem, width)
        scores, limits = self._scores(grid.values)
        levels = np.where(np.isnan(scores), 0, np.where(np.isinf(scores), 6, 1 + np.searchsorted(limits, scores)))
        ranked = np.nan_to_num(scores, nan=-1)
        ranked[:, : ranked.shape[1] // 20] = -1  # the first steps of any run are unusual
        peaks = ranked.max(axis=1)
        self._hottest = int(peaks.argmax())
        chosen = self._hottest if self.chosen is None else min(self.chosen, len(grid.names) - 1)

        margin = min(2 + max(map(len, grid.names)), 34, width // 3)
        across = max(1, width - margin)
        edges = np.linspace(view.start, view.end, across + 1)
        # A cell has the measurements of its steps, or else the one before them.
        ends = np.searchsorted(grid.steps, edges[1:], "right")
        starts = np.minimum(np.searchsorted(grid.steps, edges[:-1]), np.maximum(ends - 1, 0))
        lines: list[Line] = []
        for members in np.array_split(np.arange(len(grid.names)), max(1, min(len(grid.names), height - 2))):
            highest = levels[members].max(axis=0)
            cells = np.array([highest[a:b].max(initial=0) for a, b in zip(starts, ends)])
            text = _CHARACTERS[cells]
            if view.cursor is not None and view.start <= view.cursor <= view.end:
                text[view.column(view.cursor, across)] = "│"
            is_chosen = chosen in members
            more = f" +{len(members) - 1}" * (len(members) > 1)
            name = grid.names[chosen if is_chosen else members[peaks[members].argmax()]]
            name = _short_name(name, margin - 2 - len(more)) + more
            label = (f"{'▶' if is_chosen else ' '}{fit(name, margin - 2)} ", "bold" if is_chosen else "dim")
            lines.append([label, *runs("".join(text), cells, _STYLES)])
        return [*lines, self._legend(limits, margin, width), self._reading(grid, scores, ranked, chosen)]

    def _legend(self, limits: list[float], margin: int, width: int) -> Line:
        view, times = self._charts.view(), "" if self.absolute else "x"
        line: Line = [(fit("step ", margin, right=True) + f"{view.start:,.0f}   ", "dim")]
        for level, limit in enumerate([*limits, None], 1):
            line += [(_CHARACTERS[level], _STYLES[level]), ("" if limit is None else f" {limit:.2g}{times} ", "dim")]
        used = sum(len(text) for text, _ in line)
        return [*line, (fit(f"{view.end:,.0f}", max(0, width - used), right=True), "dim")]

    def _reading(self, grid: LayerGrid, scores: NDArray[Any], ranked: NDArray[Any], layer: int) -> Line:
        cursor = self._charts.cursor
        at = int(ranked[layer].argmax()) if cursor is None else int(np.abs(grid.steps - cursor).argmin())
        value = float(grid.values[layer, at])
        if np.isnan(value):
            return [(grid.names[layer], "bold"), (" was not measured there, or has no such value.", "dim")]
        text = "not finite" if np.isinf(value) else plot.number(value)
        if not self.absolute and np.isfinite(value):
            text += f" ({scores[layer, at]:.3g}x)"
        return [(grid.names[layer], "bold"), (f" {'peak ' * (cursor is None)}{text} at step {grid.steps[at]:,}", "")]
