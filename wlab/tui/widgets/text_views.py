"""A language model's samples as text, with each token shaded by its loss."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from wlab.client import shaded_text
from wlab.client.results import Text, Texts
from wlab.tui.widgets.canvas import Canvas, Line, placeholder, wrap


class SampleText(Canvas):
    """The text of the sample under the cursor."""

    shown: Text | None = None

    def draw(self, width: int, height: int) -> list[Line]:
        if self.shown is None:
            return []
        if self.shown.loss is None:
            return shaded_text.shaded_lines(self.shown, width)
        return [*shaded_text.shaded_lines(self.shown, width)[: max(1, height - 1)], shaded_text.LEGEND]


class WorstTexts(Canvas, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "scroll_by(-1)", "Up", show=False),
        Binding("down,j", "scroll_by(1)", "Down", show=False),
        Binding("pageup", "scroll_by(-12)", "A page up", show=False),
        Binding("pagedown", "scroll_by(12)", "A page down", show=False),
    ]

    def __init__(self) -> None:
        super().__init__("Worst texts", id="texts")
        self.texts: Texts | None = None
        self.problem = "Loading..."
        self.top = 0

    def action_scroll_by(self, lines: int) -> None:
        self.top = max(0, self.top + lines)
        self.redraw()

    def draw(self, width: int, height: int) -> list[Line]:
        if self.texts is None:
            return placeholder(self.problem, width)
        lines: list[Line] = [[(line, "dim")] for note in self.texts.notes for line in wrap(note, width)]
        for text in self.texts:
            if len(lines) >= self.top + height:
                break
            lines.append([(shaded_text.caption(text), "train bold"), (f"  {shaded_text.worst_tokens(text)}", "dim")])
            lines += [*shaded_text.shaded_lines(text, width), []]
        self.top = max(0, min(self.top, len(lines) - height + 1))
        return [*lines[self.top : self.top + height - 1], shaded_text.LEGEND]
