"""A table that draws only the rows in view, however many there are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from rich.cells import cell_len
from textual import events
from textual.binding import Binding, BindingType
from textual.message import Message

from wlab.text import printable
from wlab.tui.widgets.canvas import Canvas, Line, fit, placeholder, scrolled


class Column(NamedTuple):
    key: str
    title: str
    width: int = 0  # the minimum
    left: bool = False
    spare: int = 0  # when space runs out, the column with the highest is dropped first; 0 is never dropped


class Row(NamedTuple):
    cells: Sequence[str]
    style: str = ""
    marked: bool = False


def _cell(text: str, width: int, column: Column) -> str:
    if column.key in ("name", "source") and len(text) > width > 4:  # dotted names and paths differ at their ends
        text = "…" + text[1 - width :]
    return fit(text, width, right=not column.left)


class Grid(Canvas, can_focus=True):
    """`row` returns the row at an index, or None while that row is still loading."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", "Up", show=False),
        Binding("down,j", "move(1)", "Down", show=False),
        Binding("pageup", "page(-1)", "A page up", show=False),
        Binding("pagedown", "page(1)", "A page down", show=False),
        Binding("home", "page(-1e18)", "First row", show=False),
        Binding("end", "page(1e18)", "Last row", show=False),
    ]

    @dataclass
    class Chosen(Message):
        grid: "Grid"

    @dataclass
    class SortAsked(Message):
        grid: "Grid"
        key: str

    def __init__(self, title: str, columns: Sequence[Column], row: Callable[[int], Row | None], *, id: str) -> None:
        super().__init__(title, id=id)
        self.columns = columns
        self.row = row
        self.moved: Callable[[], object] = lambda: None  # called at once: a message could arrive after the next key
        self.count = self.cursor = self.top = 0
        self.empty = "Loading..."
        self.sorted_by: tuple[str, bool] | None = None  # the key, and whether the order is descending
        self._spans: list[tuple[int, str]] = []

    @property
    def in_view(self) -> range:
        return range(self.top, min(self.count, self.top + self.rows - 1))

    def place(self, cursor: int, count: int | None = None) -> None:
        """Set the cursor and the number of rows, without calling `moved`."""
        self.count = self.count if count is None else count
        self.cursor = max(0, min(cursor, self.count - 1))
        self.redraw()

    def action_move(self, rows: int) -> None:
        self.place(self.cursor + rows)
        self.moved()

    def action_page(self, pages: float) -> None:
        self.action_move(int(pages * max(1, self.rows - 2)))

    def on_mouse_scroll_down(self) -> None:
        self.action_move(3)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-3)

    def on_click(self, event: events.Click) -> None:
        if event.y == 1 and (key := next((key for end, key in self._spans if event.x <= end), None)):
            self.post_message(self.SortAsked(self, key))
        elif (row := self.top + event.y - 2) in self.in_view:
            self.action_move(row - self.cursor)
            if event.chain == 2:
                self.post_message(self.Chosen(self))

    def draw(self, width: int, height: int) -> list[Line]:
        self.top = scrolled(self.top, self.cursor, max(1, height - 1), self.count)
        if not self.count:
            return placeholder(self.empty, width)
        rows = [self.row(i) for i in self.in_view]
        titles = [c.title + self._arrow(c.key) for c in self.columns]
        widths = {
            i: max(column.width, len(titles[i]), *(cell_len(printable(row.cells[i])) for row in rows if row), 0)
            for i, column in enumerate(self.columns)
        }
        self._squeeze(widths, width - 2)
        self._spans = []
        end = 1
        for i, size in widths.items():
            end += size + 1
            self._spans.append((end, self.columns[i].key))

        def joined(cells: Sequence[str]) -> str:
            return " ".join(_cell(printable(cells[i]), size, self.columns[i]) for i, size in widths.items())

        lines: list[Line] = [[("  " + joined(titles), "dim")]]
        for i, row in zip(self.in_view, rows):
            here = i == self.cursor
            text = f"{'▶' if here else ' '}{'●' if row and row.marked else ' '}{joined(row.cells) if row else '…'}"
            style = row.style if row else ""
            if row and row.marked:
                style = "warning"
            if here:
                style += " bold reverse" if self.has_focus else " bold"
            lines.append([(fit(text, width), style)])
        return lines

    def _arrow(self, key: str) -> str:
        if not self.sorted_by or self.sorted_by[0] != key:
            return ""
        return "▼" if self.sorted_by[1] else "▲"

    def _squeeze(self, widths: dict[int, int], room: int) -> None:
        """Drop spare columns and shorten text until the table fits; spread it a little if there is room."""
        while (excess := sum(widths.values()) + len(widths) - 1 - room) > 0:
            long = max((i for i in widths if self.columns[i].left), key=widths.__getitem__, default=None)
            spare = [i for i in widths if self.columns[i].spare and not self._arrow(self.columns[i].key)]
            if long is not None and widths[long] > (24 if spare else 4):
                widths[long] = max(24 if spare else 4, widths[long] - excess)
            elif spare:
                del widths[max(spare, key=lambda i: self.columns[i].spare)]
            else:
                return
        for i in widths:
            widths[i] += min(2, -excess // len(widths))
