"""What the panes share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, ClassVar, cast

from textual.containers import Container

from wlab import where
from wlab.tui.widgets.dialogs import Menu, Prompt

if TYPE_CHECKING:
    from wlab.tui.app import Dashboard


class Pane(Container):
    TITLE: ClassVar[str]
    ABOUT: ClassVar[str]  # for the help
    STEERING: ClassVar[tuple[str, ...]] = ()  # the actions that --readonly takes away

    @property
    def board(self) -> "Dashboard":
        return cast("Dashboard", self.app)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return not (self.board.readonly and action in self.STEERING)

    def update(self, *, routine: bool) -> bool:
        """Bring the pane up to date. A `routine` update may put off its reads, and then returns False."""
        raise NotImplementedError

    def forget(self) -> None:
        """Another run is at this address now."""

    def more_commands(self) -> list[tuple[str, Callable[[], object]]]:
        """For the palette, beyond those that have a key."""
        return []


class TablePane(Pane):
    """A pane whose main table can be filtered, sorted and marked."""

    EXAMPLES: ClassVar[str]

    def __init__(self, *, id: str) -> None:
        super().__init__(id=id)
        self.condition: str | None = None
        self.order = ("id", False)  # the column, and whether it falls
        self.marks: set[int] = set()

    @property
    def fields(self) -> Sequence[str]:
        raise NotImplementedError

    def relist(self) -> None:
        """The filter or the order has changed."""
        raise NotImplementedError

    def show_marks(self) -> None:
        raise NotImplementedError

    def filter_by(self, condition: str | None) -> None:
        self.condition, self.marks = condition, set()  # a mark out of sight would be edited unseen
        self.relist()

    def sort_by(self, key: str) -> None:
        """Highest first, but for ids; the same column again turns the order round."""
        self.order = key, not self.order[1] if key == self.order[0] else key != "id"
        self.relist()

    def action_filter(self) -> None:
        def read(text: str) -> str | None:
            if text:
                where.parse(text, self.fields)
            return text or None

        hint = f"For example: {self.EXAMPLES}\nColumns: {', '.join(self.fields)}\nLeave it empty to show all."
        self.app.push_screen(Prompt("Filter", hint, read, self.filter_by, self.condition or ""))

    def action_sort(self) -> None:
        labels = {key: key + (" (again turns it round)" if key == self.order[0] else "") for key in self.fields}
        self.app.push_screen(Menu("Sort the table by", [(labels[key], partial(self.sort_by, key)) for key in labels]))

    def action_back(self) -> None:
        if self.marks:
            self.marks = set()
            self.show_marks()
        elif self.condition:
            self.filter_by(None)
        else:
            self.board.notice.clear()

    def summary(self, matched: int, total: int) -> str:
        parts = [f"{total:,}" if self.condition is None else f"{matched:,} of {total:,}"]
        parts += [f"{len(self.marks):,} marked"] * bool(self.marks)
        return "".join(f"· {part} " for part in parts) + f"/{self.condition}" * bool(self.condition)
