"""Draws curves in braille dots. Each column of dots spans its lowest and highest value, so no spike is lost."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wlab.client.curves import BAD, COUNT, FIRST, HIGH, LAST, LOW, SUM, Curve, Table, merge
from wlab.text import Line
from wlab.tui.widgets.lines import runs

GUTTER = 9  # columns for the values' labels
POINT = "●"
NOT_FINITE = "!"
_DOTS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])
_STYLES = ("", "faint", "train", "eval", "error", "cursor", "warning", "good", "dim")
BRANCH_STYLES = ("warning", "good", "dim")
RUN_STYLES = ("train", "eval", "good", "cursor", "warning", "error", "dim")


class View(NamedTuple):
    start: float
    end: float
    log: bool = False
    smoothing: float = 0.0  # the window, as a share of the visible steps
    cursor: float | None = None

    def column(self, step: float, width: int) -> int:
        return min(width - 1, int((step - self.start) / (self.end - self.start) * width))


class Trace(NamedTuple):
    curve: Curve
    style: str
    points: bool  # drawn as marks on a line, as evaluations are
    branch: int | None = None  # None for the current branch
    split: str = ""  # "train" or "eval", if the metric's name begins with one
    run: str = ""  # the name of another run, whose number is then in `branch`


def number(value: float) -> str:
    """Format a number in at most eight characters."""
    if 1e4 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return next(text for digits in (4, 3, 2, 1) if len(text := f"{value:.{digits}g}") <= 8)


def _binned(curve: Curve, view: View, dots: int) -> tuple[Table, Table]:
    """The visible entries merged by column of dots, with one neighbour on each side, and their places in dots."""
    table = curve.table
    visible = curve.span(view.start, view.end)
    edges = np.searchsorted(table[FIRST], np.linspace(view.start, view.end, dots, endpoint=False)[1:])
    first, last = max(0, visible.start - 1), min(table.shape[1], visible.stop + 1)
    starts = np.unique(np.concatenate([[first, visible.start, visible.stop], edges]))
    merged = merge(table[:, first:last], starts[(starts >= first) & (starts < last)] - first)
    places = np.floor((merged[FIRST] - view.start) / (view.end - view.start) * dots)
    inside = (merged[LAST] >= view.start) & (merged[FIRST] <= view.end)
    return merged, np.where(inside, places.clip(0, dots - 1), places)


class _Plot:
    def __init__(self, view: View, width: int, height: int, low: float, high: float) -> None:
        self.view = view
        self.width, self.height = width, height
        self.low, self.high = low, high
        self.chars = np.full((height, width), ord(" "))
        self.styles = np.zeros((height, width), dtype=np.int64)

    def rows(self, values: Table) -> Table:
        """In dots from the top."""
        if self.view.log:
            values = np.log10(np.maximum(values, 10.0**self.low))
        span = self.high - self.low
        return np.asarray((self.high - values).clip(-1e6 * span, 1e6 * span) / span * (4 * self.height - 1))

    def line(self, places: Table, middle: Table, top: Table, bottom: Table, style: str) -> None:
        """A line through `middle`, widened at each place to reach from `top` to `bottom`."""
        known = ~np.isnan(middle)
        if not known.any():
            return
        x = np.arange(2 * self.width)
        here = np.interp(x, places[known], middle[known], left=np.nan, right=np.nan)
        before = np.fmin(here, np.append(here[:1], here[:-1])), np.fmax(here, np.append(here[:1], here[:-1]))
        upper, lower = (np.where(np.isnan(here), np.nan, side) for side in before)
        shown = known & (places >= 0) & (places < len(x))
        at = places[shown].astype(int)
        upper[at], lower[at] = np.fmin(upper[at], top[shown]), np.fmax(lower[at], bottom[shown])
        y = np.arange(4 * self.height)[:, None]
        lit = ((y >= np.rint(upper)) & (y <= np.rint(lower))).reshape(self.height, 4, self.width, 2)
        cells = (lit * _DOTS[None, :, None, :]).sum(axis=(1, 3))
        self.put(cells > 0, 0x2800 + cells[cells > 0], style)

    def put(self, where: Any, chars: int | NDArray[np.int64], style: str) -> None:
        self.chars[where] = chars
        self.styles[where] = _STYLES.index(style)


def draw(traces: Sequence[Trace], view: View, width: int, height: int) -> list[Line]:
    width = max(1, width - GUTTER)
    binned = [(trace, *_binned(trace.curve, view, 2 * width)) for trace in traces if trace.curve.table.size]
    values = np.concatenate([[]] + [m[LOW : HIGH + 1, (p >= 0) & (p < 2 * width)].ravel() for _, m, p in binned])
    if np.isnan(values).all():  # zoomed in between two points
        values = np.concatenate([[]] + [merged[LOW : HIGH + 1].ravel() for _, merged, _ in binned])
    values = np.log10(values[values > 0]) if view.log else values[~np.isnan(values)]
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
    if high - low < 1e-300:
        margin = 0.5 if view.log else max(abs(low) / 10, 1e-12)
        low, high = low - margin, high + margin
    plot = _Plot(view, width, height, low, high)
    if view.cursor is not None and view.start <= view.cursor <= view.end:
        plot.put(np.s_[:, view.column(view.cursor, width)], ord("│"), "cursor")

    for trace, merged, places in binned:
        middle = plot.rows(merged[SUM] / np.where(merged[COUNT] > 0, merged[COUNT], np.nan))
        smooth = view.smoothing > 0 and not trace.points
        plot.line(places, middle, plot.rows(merged[HIGH]), plot.rows(merged[LOW]), "faint" if smooth else trace.style)
        if smooth:
            near = np.abs(places[:, None] - places) <= max(1, view.smoothing * width)
            total, count = (np.where(near, merged[row], 0).sum(axis=1) for row in (SUM, COUNT))
            middle = plot.rows(total / np.where(count > 0, count, np.nan))
            plot.line(places, middle, middle, middle, trace.style)
        if trace.branch is not None and not trace.points and 0 <= places[-1] < 2 * width and not np.isnan(middle[-1]):
            end = int(np.clip(round(middle[-1]), 0, 4 * height - 1)) // 4, int(places[-1]) // 2
            plot.put(end, ord(str(trace.branch)[-1]), trace.style)
        if trace.points:
            shown = ~np.isnan(middle) & (places >= 0) & (places < 2 * width)
            mark = ord(POINT) if trace.branch is None else ord(str(trace.branch)[-1])
            at_one_step = merged[FIRST] == merged[LAST]  # an evaluation before an edit, and one after it
            for extreme in (LOW, HIGH):
                rows = np.where(at_one_step, plot.rows(merged[extreme]), middle)[shown]
                cells = np.rint(rows).clip(0, 4 * height - 1).astype(int) // 4, places[shown].astype(int) // 2
                plot.put(cells, mark, trace.style)
    for _, merged, places in binned:
        bad = places[(merged[BAD] > 0) & (places >= 0) & (places < 2 * width)]
        plot.put((0, bad.astype(int) // 2), ord(NOT_FINITE), "error")

    lines = []
    for row in range(height):
        label = " " * (GUTTER - 1) + "│"
        if row in (0, height - 1) or (row % 3 == 0 and row < height - 2):
            value = high - (high - low) * row / max(1, height - 1)
            label = f"{number(10**value if view.log else value):>{GUTTER - 1}}┤"
        text = plot.chars[row].astype("<u4").tobytes().decode("utf-32-le")
        lines.append([(label, "dim"), *runs(text, plot.styles[row], _STYLES)])
    return lines
