"""The Charts pane: every metric, train and eval together, over one shared range of steps."""

import math
from collections.abc import Collection
from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from wlab.text import printable
from wlab.tui.curve import Curve, Reading
from wlab.tui.panes.base import Pane
from wlab.tui.widgets import plot
from wlab.tui.widgets.canvas import Canvas, Line, fit, scrolled, width_of
from wlab.tui.widgets.dialogs import Prompt
from wlab.tui.widgets.plot import BRANCH_INKS, GUTTER, Trace, View

_SMOOTHING = (0.0, 0.01, 0.03, 0.1)
_LEAST_HEIGHT = 7
_SMALL_HEIGHT = 4
_FEWEST_STEPS = 4
_MOST_BRANCHES = 6
_MARKS = {"checkpoint": ("▲", "good"), "edit": ("◆", "cursor"), "fault": ("✗", "error")}


def _value(reading: Reading) -> str:
    text = "not finite" if math.isnan(reading.mean) else plot.number(reading.mean)
    if reading.first != reading.last and not math.isnan(reading.mean):
        text += f" ({plot.number(reading.low)} to {plot.number(reading.high)}{', some not finite' * bool(reading.bad)})"
    return text


class Charts(Canvas, can_focus=True):
    def __init__(self, id: str = "plots") -> None:
        super().__init__(id=id)
        self.branches: list[int] = []  # abandoned ones, drawn behind the current one
        self.length: float | None = None  # of the visible steps; None is all of them
        self.end: float | None = None  # None follows the run
        self.cursor: float | None = None
        self.smoothing = 0
        self.logarithmic: set[str] = set()
        self.chosen, self.alone, self.only = "loss", False, ""
        self._top = 0
        self._owners: list[str] = []  # the chart on each line

    def show_branches(self, branches: Collection[int]) -> None:
        board = self.board
        self.branches = sorted(branch for branch in branches if board.status and branch != board.status.branch)
        if (missing := next((b for b in self.branches if b not in board.record.abandoned), None)) is not None:

            def fetch() -> dict[str, Curve]:
                curves: dict[str, Curve] = {}
                for series in (series for batch in board.connection.reads.branch(missing) for series in batch.series):
                    curves.setdefault(series.name, Curve()).extend(list(series.steps), list(series.values))
                return curves

            def fetched(curves: dict[str, Curve]) -> None:
                board.record.abandoned[missing] = curves
                self.show_branches(self.branches)

            board.connection.read(f"branch of {self.id}", fetch, fetched, board.read_failed)
        self.redraw()

    def choose(self, by: int) -> None:
        if self.chosen in (names := list(self.groups())):
            self.chosen = names[(names.index(self.chosen) + by) % len(names)]
            self.redraw()

    def groups(self) -> dict[str, list[Trace]]:
        found: dict[str, list[Trace]] = {}
        record = self.board.record
        for i, branch in enumerate([*self.branches, None]):
            curves = record.curves if branch is None else record.abandoned.get(branch, {})
            for name, curve in sorted(curves.items(), key=lambda item: item[0].startswith("eval-")):
                split, _, rest = name.partition("-")
                title = rest if split in ("train", "eval") and rest else name
                ink = BRANCH_INKS[i % len(BRANCH_INKS)] if branch else "eval" if split == "eval" else "train"
                if self.only.lower() in title.lower() and curve.table.size:
                    found.setdefault(title, []).append(Trace(curve, ink, split != "train", branch))
        rank = {"loss": 0, "acc": 1, "model-params": 3}
        return dict(sorted(found.items(), key=lambda item: (rank.get(item[0], 2), item[0])))

    def view(self) -> View:
        first, last = self.board.record.steps(self.branches)
        length = min(self.length or math.inf, last - first)
        end = last if self.end is None else max(first + length, min(self.end, last))
        return View(end - length, end, False, _SMOOTHING[self.smoothing], self.cursor)

    def show_range(self, length: float, end: float) -> None:
        first, last = self.board.record.steps(self.branches)
        self.length = None if length >= last - first else length
        self.end = None if end >= last or self.length is None else end
        self.redraw()

    def zoom(self, factor: float, around: float | None = None) -> None:
        """About the cursor; without one, about the newest step while following, and else the middle."""
        view = self.view()
        if around is None:
            around = (
                self.cursor
                if self.cursor is not None
                else view.end
                if self.end is None
                else (view.start + view.end) / 2
            )
        length = max(_FEWEST_STEPS, (view.end - view.start) * factor)
        self.show_range(length, around + (view.end - around) * length / (view.end - view.start))

    def move_cursor(self, step: float) -> None:
        view, (first, last) = self.view(), self.board.record.steps(self.branches)
        self.cursor = float(round(max(first, min(step, last))))
        length = view.end - view.start
        self.show_range(length, min(max(view.end, self.cursor), self.cursor + length))

    @property
    def steps_per_column(self) -> float:
        view = self.view()
        return (view.end - view.start) / max(1, self.size.width - GUTTER)

    def _step_at(self, x: int) -> float:
        return self.view().start + (x - GUTTER + 0.5) * self.steps_per_column

    def on_click(self, event: events.Click) -> None:
        self.chosen = self._owners[event.y] if event.y < len(self._owners) else self.chosen
        self.move_cursor(self._step_at(event.x)) if event.x >= GUTTER else self.redraw()

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self.zoom(0.8, self._step_at(max(GUTTER, event.x)))

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self.zoom(1.25, self._step_at(max(GUTTER, event.x)))

    def draw(self, width: int, height: int) -> list[Line]:
        groups, view = self.groups(), self.view()
        self._owners = []
        if not groups:
            waiting = "No metrics yet. They appear as the run trains."
            return [
                [],
                [(f"  {f'No metric has {self.only!r} in its name. Esc shows all.' if self.only else waiting}", "dim")],
            ]
        names = list(groups)
        self.chosen = self.chosen if self.chosen in groups else names[0]
        room = max(2, height - 3)
        fitting = 1 if self.alone else max(1, min(len(names), room // _LEAST_HEIGHT))
        self._top = scrolled(self._top, names.index(self.chosen), fitting, len(names))
        lines: list[Line] = []
        shown = names[self._top : self._top + fitting]
        small = _SMALL_HEIGHT * (fitting > 1 and shown[-1] == "model-params")  # it seldom moves
        large, room = fitting - bool(small), room - small
        for i, name in enumerate(shown):
            rows = room * (i + 1) // large - room * i // large if i < large else small
            lines.append(self._title(name, groups[name], f"{names.index(name) + 1}/{len(names)}", width))
            lines += plot.draw(groups[name], view._replace(log=name in self.logarithmic), width, rows - 1)
            self._owners += [name] * rows
        return lines + self._axis(view, max(1, width - GUTTER))

    def _title(self, name: str, traces: list[Trace], place: str, width: int) -> Line:
        rule, ink = ("━", "train bold") if name == self.chosen else ("─", "dim")
        line = [(f"{rule} ", ink), (f"{printable(name)} ", ink if name == self.chosen else "bold")]
        for trace in (trace for trace in traces if trace.branch is None):
            reading = trace.curve.reading(math.inf if self.cursor is None else self.cursor)
            elsewhere = self.cursor is not None and not reading.first <= self.cursor <= reading.last
            label = "eval " if trace.ink == "eval" else "" if trace.points else "train "
            at = f" at {reading.last:,}" * elsewhere
            line.append((f" {plot.POINT if trace.points else '⠒'} {label}{_value(reading)}{at} ", trace.ink))
        for branch, trace in {trace.branch: trace for trace in reversed(traces) if trace.branch}.items():
            reading = trace.curve.reading(math.inf if self.cursor is None else self.cursor)
            line.append((f" branch {branch} {plot.number(reading.mean)} ", trace.ink))
        line += [(" log scale ", "warning")] * (name in self.logarithmic)
        return [*line, (rule * (width - width_of(line) - len(place) - 1), ink), (f" {place}", "dim")]

    def _axis(self, view: View, width: int) -> list[Line]:
        marks = {
            view.column(step, width): e
            for step, e in self.board.record.marks().items()
            if view.start <= step <= view.end
        }
        rule: Line = [(" " * (GUTTER - 1) + "└", "dim")]
        for column in sorted(marks):
            rule += [("─" * (column + GUTTER - width_of(rule)), "dim"), _MARKS[marks[column].kind]]
        rule.append(("─" * (width + GUTTER - width_of(rule)), "dim"))

        unit = "samples" if self.board.status and self.board.status.step is None else "step"
        rough = max(1.0, (view.end - view.start) / max(1, width // 14))
        gap = next(g for m in (1, 2, 5, 10) if (g := m * 10 ** math.floor(math.log10(rough))) >= rough)
        labels = fit(unit, GUTTER - 1, right=True) + " "
        for step in range(math.ceil(view.start / gap) * gap, int(view.end) + 1, gap):
            text = f"{step:,}"
            start = min(GUTTER + max(0, view.column(step, width) - len(text) // 2), GUTTER + width - len(text))
            if start >= len(labels):
                labels = labels.ljust(start) + text + " "

        if self.cursor is None:
            last: Line = [("▲ checkpoint  ◆ edit  ✗ fault  ! not finite", "dim")]
        else:
            mark = marks.get(view.column(self.cursor, width))
            last = [(f"{unit} {self.cursor:,.0f}", "cursor bold")]
            last += [(f"  {_MARKS[mark.kind][0]} step {mark.step:,}: {mark.message}", "")] if mark else []
        modes = [f"smoothed over {max(1, view.smoothing * (view.end - view.start)):,.0f}"] * bool(view.smoothing)
        modes += ["zoomed"] * (self.length is not None) + [f"/ {self.only}"] * bool(self.only)
        return [rule, [(labels.rstrip(), "dim")], [*last, ("".join(f"  · {mode}" for mode in modes), "warning")]]


class ChartsPane(Pane):
    TITLE = "Charts"
    ABOUT = "Each column spans its lowest and highest value, so no spike is hidden. Click to read; the wheel zooms."
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "cursor(-1)", "Cursor", key_display="←→", tooltip="Move the cursor left, and read values"),
        Binding("right", "cursor(1)", "Move the cursor right", show=False),
        Binding("up,k", "choose(-1)", "Chart", key_display="↑↓", tooltip="Choose the chart above"),
        Binding("down,j", "choose(1)", "Choose the chart below", show=False),
        Binding("plus,equals_sign", "zoom(0.5)", "Zoom", key_display="+-", tooltip="Zoom in"),
        Binding("minus", "zoom(2)", "Zoom out", show=False),
        Binding("left_square_bracket,shift+left", "pan(-1)", "Pan", key_display="[]", tooltip="Pan left"),
        Binding("right_square_bracket,shift+right", "pan(1)", "Pan right", show=False),
        Binding("s", "smooth", "Smooth", tooltip="More smoothing, then none"),
        Binding("l", "log", "Log", tooltip="Log scale for the chosen chart"),
        Binding("b", "branches", "Branches", tooltip="Overlay the latest branches that were left, or hide them"),
        Binding("enter", "alone", "Enlarge", tooltip="Show the chosen chart alone, or all again"),
        Binding("slash", "filter", "Filter", tooltip="Show only some metrics"),
        Binding("escape", "back", "Reset", tooltip="Drop the cursor, then the zoom, then the filter"),
    ]

    def compose(self) -> ComposeResult:
        self.charts = Charts()
        yield self.charts

    def update(self, *, routine: bool) -> bool:
        self.charts.redraw()
        return True

    def action_cursor(self, columns: int) -> None:
        charts = self.charts
        step = max(1.0, charts.steps_per_column) * columns
        charts.move_cursor(charts.view().end if charts.cursor is None else charts.cursor + step)

    def action_choose(self, by: int) -> None:
        self.charts.choose(by)

    def action_branches(self) -> None:
        newest = self.board.status.branch or 1 if self.board.status else 1
        if newest == 1:
            self.board.notice.say("hint", "There is one branch. A restore or an undo starts another.")
        self.charts.show_branches(() if self.charts.branches else range(max(1, newest - _MOST_BRANCHES), newest))

    def forget(self) -> None:
        self.charts.branches = []

    def action_zoom(self, factor: float) -> None:
        self.charts.zoom(factor)

    def action_pan(self, by: int) -> None:
        view = self.charts.view()
        self.charts.cursor = None
        self.charts.show_range(view.end - view.start, view.end + by * (view.end - view.start) / 4)

    def action_smooth(self) -> None:
        self.charts.smoothing = (self.charts.smoothing + 1) % len(_SMOOTHING)
        self.charts.redraw()

    def action_log(self) -> None:
        self.charts.logarithmic ^= {self.charts.chosen}
        self.charts.redraw()

    def action_alone(self) -> None:
        self.charts.alone = not self.charts.alone
        self.charts.redraw()

    def action_filter(self) -> None:
        def show(text: str) -> None:
            self.charts.only = text
            self.charts.redraw()

        self.app.push_screen(
            Prompt("Filter", "Part of a metric's name. Leave it empty to show all.", str, show, self.charts.only)
        )

    def action_back(self) -> None:
        charts = self.charts
        if charts.cursor is not None:
            charts.cursor = None
        elif charts.length is not None or charts.alone:
            charts.length, charts.end, charts.alone = None, None, False
        elif charts.only:
            charts.only = ""
        else:
            self.board.notice.clear()
        charts.redraw()
