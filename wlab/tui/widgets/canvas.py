"""The base of every panel: lines of plain text in named styles. Nothing drawn here is ever read as markup."""

import textwrap

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual.color import Color
from textual.geometry import Region
from textual.strip import Strip
from textual.theme import Theme
from textual.widget import Widget

from wlab.text import Line as Line
from wlab.text import printable

# For a dark and for a light background.
_COLOURS = {
    "train": ("#5fafff", "#005fd7"),
    "eval": ("#ffaf5f", "#af5f00"),
    "good": ("#5fd787", "#00753a"),
    "warning": ("#ffd75f", "#875f00"),
    "error": ("#ff6b6b", "#c00000"),
    "cursor": ("#d7afff", "#8700af"),
    "dim": ("#9e9e9e", "#626262"),
    "faint": ("#3d5a78", "#a8c0dc"),
}


def named_styles(theme: Theme) -> dict[str, Style]:
    colours = {
        name: Style(color=Color.parse(dark if theme.dark else light).rich_color)
        for name, (dark, light) in _COLOURS.items()
    }
    return colours | {name: Style.parse(name) for name in ("bold", "reverse", "underline", "strike")}


def fit(text: str, width: int, *, right: bool = False) -> str:
    """Pad or cut a text to exactly `width` cells. A text that is cut ends in an ellipsis."""
    size = cell_len(text)
    if size > width:
        return set_cell_size(text, width - 1) + "…" if width > 0 else ""
    return " " * (width - size) + text if right else text + " " * (width - size)


def wrap(text: str, width: int) -> list[str]:
    return [part for line in text.splitlines() for part in textwrap.wrap(printable(line), max(1, width)) or [""]]


def placeholder(text: str, width: int) -> list[Line]:
    """What a panel shows while it has no content."""
    return [[], *([(f"  {line}", "dim")] for line in wrap(text, width - 2))]


def width_of(line: Line) -> int:
    return sum(cell_len(text) for text, _ in line)


def clip(line: Line, width: int) -> Line:
    clipped: Line = []
    for i, (text, style) in enumerate(line):
        if cell_len(text) >= width and width_of(line[i:]) > width:
            return [*clipped, (fit(text + " ", width), style)]
        clipped.append((text, style))
        width -= cell_len(text)
    return clipped


def scrolled(top: int, cursor: int, visible: int, total: int) -> int:
    """The first visible row that keeps the cursor in view and moves least."""
    return max(0, min(max(top, cursor - visible + 1), cursor, total - visible))


class Canvas(Widget):
    """Subclasses implement `draw`, and call `redraw` when their content changes. Only changed lines are repainted."""

    ALLOW_SELECT = False

    def __init__(self, title: str | None = None, *, id: str | None = None) -> None:
        super().__init__(id=id)
        self.heading = title
        self.note = ""  # follows the heading
        self.lines: list[Line] = []
        self._styles: dict[str, Style] = {}

    @property
    def text(self) -> str:
        return "\n".join("".join(text for text, _ in line).rstrip() for line in self.lines)

    @property
    def rows(self) -> int:
        """The height below the heading."""
        heading_rows = 0 if self.heading is None else 1
        return max(1, self.size.height - heading_rows)

    def draw(self, width: int, height: int) -> list[Line]:
        raise NotImplementedError

    def redraw(self) -> None:
        width = self.size.width
        if not width or not self.size.height:
            return
        body = self.draw(width, self.rows)
        lines = ([] if self.heading is None else [self._heading(width)]) + body
        lines = [clip([(printable(text), style) for text, style in line], width) for line in lines[: self.size.height]]
        old, self.lines = self.lines, lines
        changed = [y for y in range(max(len(old), len(lines))) if old[y : y + 1] != lines[y : y + 1]]
        if changed:
            self.refresh(*(Region(0, y, width, 1) for y in changed))

    def _heading(self, width: int) -> Line:
        rule, style = ("━", "train bold") if self.has_focus else ("─", "dim")
        line = [(f"{rule} ", style), (f"{printable(self.heading or '')} ", style if self.has_focus else "bold")]
        if self.note:
            line.append((f"{printable(self.note).rstrip()} ", "dim"))
        return [*line, (rule * (width - width_of(line)), style)]

    def render_line(self, y: int) -> Strip:
        line = self.lines[y] if y < len(self.lines) else []
        strip = Strip([Segment(text, self._style(style)) for text, style in line])
        return strip.adjust_cell_length(self.size.width, self._style(""))

    def _style(self, style: str) -> Style:
        if style not in self._styles:
            known = named_styles(self.app.current_theme)
            self._styles[style] = sum((known[name] for name in style.split()), self.rich_style)
        return self._styles[style]

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._styles = {}
        self.refresh()

    def on_resize(self) -> None:
        self.redraw()

    def on_show(self) -> None:
        self.redraw()

    def watch_has_focus(self, _has_focus: bool) -> None:
        self.redraw()  # no style depends on focus, so Textual need not work them all out again


class Paragraphs(Canvas):
    """A few wrapped texts, each with its style."""

    def __init__(self, heading: str, *, id: str) -> None:
        super().__init__(heading, id=id)
        self.texts: list[tuple[str, str]] = []

    def draw(self, width: int, height: int) -> list[Line]:
        return [[(f" {line}", style)] for text, style in self.texts for line in [*wrap(text, width - 2), ""]]
