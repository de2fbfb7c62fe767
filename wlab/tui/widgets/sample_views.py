"""Pictures of the data: one sample, and the confusion matrix."""

from dataclasses import dataclass
from typing import ClassVar

from rich.console import Group
from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.widgets import Static

from wlab.client.dashboard_reads import Confusion
from wlab.client.formatting import cell, class_name
from wlab.client.marks import has_marks, in_words
from wlab.client.picture import marked_picture, picture
from wlab.client.results import Sample, Suspect
from wlab.client.shaded_text import worst_tokens
from wlab.text import printable
from wlab.tui.widgets.canvas import Canvas, Line, fit, placeholder, scrolled, wrap
from wlab.tui.widgets.dialogs import plain

_LARGEST_SIDE = 56  # of a picture, in pixels
_LEAST_PICTURE_LINES = 14  # which the list of boxes and the notes leave to it


class Caption(Canvas):
    """The heading of the sample under the cursor, with its label and prediction."""

    def __init__(self) -> None:
        super().__init__("Sample", id="caption")
        self.sample: Sample | None = None
        self.suspect: Suspect | None = None

    def draw(self, width: int, height: int) -> list[Line]:
        if (sample := self.sample) is None:
            self.note = ""
            return []
        record = sample.record
        self.note = f"{record.id}, denied" if record.denied else str(record.id)
        label, guess = (
            cell(value) + (f" {name}" if name else "")
            for value, name in ((record.label, sample.label_name), (record.prediction, sample.prediction_name))
        )
        if record.label is None and sample.text:
            worst = worst_tokens(sample.text, 3) or "-"
            return [[("loss    ", "dim"), (cell(record.loss), "bold")], [("highest ", "dim"), (worst, "")]]
        if record.label is None and sample.boxes:
            true = sum(box.score is None for box in sample.boxes)
            boxes = f"{true} true" + (f", {len(sample.boxes) - true} predicted" if true < len(sample.boxes) else "")
            return [[("boxes  ", "dim"), (boxes, "bold")], [("loss   ", "dim"), (cell(record.loss), "bold")]]
        if record.label is None:
            return [[("target ", "dim"), (sample.target, "bold")], [("loss   ", "dim"), (cell(record.loss), "bold")]]
        verdict = ("", "")
        if record.prediction is not None:
            verdict = ("✓ ", "good") if label == guess else ("✗ ", "error")
        if self.suspect and self.suspect.label == record.label:
            likely = class_name(self.suspect.likely_label, self.suspect.likely_name)
            return [[("label  ", "dim"), (label, "bold")], [("likely ", "dim"), (likely, "error bold")]]
        if sample.original_label is not None:
            label += f" (was {sample.original_label})"
        return [
            [("label       ", "dim"), (label, "bold")],
            [("predicted ", "dim"), verdict, (guess, "bold")],
        ]


class Picture(Static):
    _content: bytes | str | Sample = ""

    def show(self, content: bytes | str | Sample) -> None:
        """Show a PNG, a text in its place, or a sample that has boxes or masks."""
        if content != self._content:
            self._content = content
            self.on_resize()

    def show_sample(self, sample: Sample) -> None:
        self.show(sample if has_marks(sample) else sample.png or sample.input)

    def on_resize(self) -> None:
        content, colour = self._content, not self.app.no_color
        if isinstance(content, str):
            self.update(plain(content), layout=False)
        elif not self.size.area:
            return
        elif isinstance(content, bytes):
            width, height = min(self.size.width, _LARGEST_SIDE), min(2 * self.size.height, _LARGEST_SIDE)
            self.update(Group(picture(content, width, height, colour=colour)), layout=False)
        else:
            below = self._lines_below(content)
            drawn = marked_picture(
                content, self.size.width, self.size.height - len(below), _LARGEST_SIDE, colour=colour
            )
            self.update(Group(drawn, *below), layout=False)

    def _lines_below(self, sample: Sample) -> list[Text]:
        """The notes, and as many boxes as there is room for."""
        width = self.size.width
        notes = [line for note in sample.notes for line in wrap(note, width)][: self.size.height // 4]
        room = max(0, min(self.size.height // 4, self.size.height - _LEAST_PICTURE_LINES - len(notes)))
        boxes = [f"{'true' if box.score is None else 'predicted':<9} {in_words(box)}" for box in sample.boxes]
        if len(boxes) > room:
            boxes = [*boxes[: room - 1], f"and {len(boxes) - room + 1} more"] if room > 1 else []
        return [Text(fit(printable(line), width)) for line in boxes] + [Text(line, "dim") for line in notes]


class Matrix(Canvas, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "move(0, -1)", "Left", show=False),
        Binding("right", "move(0, 1)", "Right", show=False),
        Binding("up,k", "move(-1, 0)", "Up", show=False),
        Binding("down,j", "move(1, 0)", "Down", show=False),
        Binding("enter", "choose", "List these", tooltip="List the samples of this cell"),
    ]

    @dataclass
    class Chosen(Message):
        label: int
        prediction: int

    def __init__(self) -> None:
        super().__init__("Confusion", id="matrix")
        self.note = "↓ label, → predicted"
        self.confusion = Confusion({}, [])
        self.problem = "Loading..."
        self.label = self.prediction = self._top = self._left = self._count = 0
        self._cell = self._margin = 1

    def show(self, confusion: Confusion) -> None:
        self.confusion = confusion
        self.problem = "No sample has both a class and a prediction yet."
        self._count = 1 + max(map(max, confusion.counts), default=-1)
        self._cell = 1 + max(len(str(self._count)), len(str(max(confusion.counts.values(), default=0))))
        self.action_move(0, 0)

    def action_move(self, down: int, across: int) -> None:
        self.label = max(0, min(self.label + down, self._count - 1))
        self.prediction = max(0, min(self.prediction + across, self._count - 1))
        self.redraw()

    def action_choose(self) -> None:
        self.post_message(self.Chosen(self.label, self.prediction))

    def on_click(self, event: events.Click) -> None:
        if event.y >= 2 and event.x >= self._margin:
            self.label = self._top + event.y - 2
            self.prediction = self._left + (event.x - self._margin) // self._cell
            self.action_move(0, 0)
            if event.chain == 2:
                self.action_choose()

    def _class_name(self, number: int) -> str:
        return " ".join([str(number), *self.confusion.class_names[number : number + 1]])

    def draw(self, width: int, height: int) -> list[Line]:
        counts = self.confusion.counts
        classes = self._count
        size = self._cell
        if not counts:
            return placeholder(self.problem, width)
        rows = min(classes, max(1, height - 2))
        self._top = scrolled(self._top, self.label, rows, classes)
        labels = range(self._top, self._top + rows)
        longest = min(16, max(len(self._class_name(label)) for label in labels))
        self._margin = max(len(str(classes)), min(longest, width - classes * size))
        columns = min(classes, max(1, (width - self._margin) // size))
        self._left = scrolled(self._left, self.prediction, columns, classes)
        guesses = range(self._left, self._left + columns)
        lines: list[Line] = [[(" " * self._margin + "".join(f"{guess:>{size}}" for guess in guesses), "dim")]]
        for label in labels:
            line = [(fit(self._class_name(label), self._margin), "dim")]
            for guess in guesses:
                number = counts.get((label, guess), 0)
                style = "dim"
                if number:
                    style = "good" if label == guess else "error bold"
                if self.has_focus and (label, guess) == (self.label, self.prediction):
                    style += " reverse"
                line.append((f"{number or '·':>{size}}", style))
            lines.append(line)
        pair = f"labelled {self._class_name(self.label)}, predicted {self._class_name(self.prediction)}"
        return [*lines, [(f"{counts.get((self.label, self.prediction), 0):,} {pair}", "dim")]]
