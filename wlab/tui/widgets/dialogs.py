"""Questions, menus and longer texts. Esc leaves each of them with nothing done."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Button, Input, OptionList, Static

from wlab.errors import WlabError
from wlab.text import printable


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text, lines=True), style)


class Dialog(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "Back")]
    KEYS = "Esc goes back"

    def __init__(self, title: str, body: str | Text = "") -> None:
        super().__init__()
        self.heading = title
        self.body = plain(body) if isinstance(body, str) else body

    def compose(self) -> ComposeResult:
        with Vertical() as box:
            box.border_title = plain(self.heading)
            box.border_subtitle = plain(self.KEYS)
            if self.body:
                yield VerticalScroll(Static(self.body))
            yield from self.controls()

    def controls(self) -> list[Widget]:
        return []


class Confirm(Dialog):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("y", "agree", "Yes"), Binding("n", "dismiss", "No")]
    KEYS = "Enter or y applies, Esc goes back"
    AUTO_FOCUS = "#apply"

    def __init__(self, title: str, body: str, agreed: Callable[[], object]) -> None:
        super().__init__(title, body)
        self._agreed = agreed

    def controls(self) -> list[Widget]:
        return [Horizontal(Button("Apply", "primary", id="apply", compact=True), Button("Cancel", compact=True))]

    def on_button_pressed(self, event: Button.Pressed) -> None:
        if event.button.id == "apply":
            self.action_agree()
        else:
            self.dismiss()

    def action_agree(self) -> None:
        if self.is_active:  # a second key may already be on its way
            self.dismiss()
            self._agreed()


class Prompt(Dialog):
    """`read` turns the text into a value for `then`. If it raises a WlabError, the prompt shows it and stays open."""

    KEYS = "Enter accepts, Esc goes back"
    AUTO_FOCUS = "Input"

    def __init__(
        self, title: str, hint: str, read: Callable[[str], Any], then: Callable[[Any], object], text: str = ""
    ) -> None:
        super().__init__(title, hint)
        self._read = read
        self._then = then
        self._text = text

    def controls(self) -> list[Widget]:
        field = Input(printable(self._text), compact=True)
        field.cursor_blink = False
        return [field, Static(id="problem")]

    def on_input_submitted(self, event: Input.Submitted) -> None:
        try:
            value = self._read(event.value.strip())
        except WlabError as error:
            self.query_one("#problem", Static).update(plain(f"✗ {error}"))
        else:
            if self.is_active:
                self.dismiss()
                self._then(value)


class Menu(Dialog):
    KEYS = "Enter chooses, Esc goes back"

    def __init__(self, title: str, choices: Sequence[tuple[str, Callable[[], object]]]) -> None:
        super().__init__(title)
        self.choices = choices

    def controls(self) -> list[Widget]:
        return [OptionList(*(plain(label) for label, _ in self.choices), compact=True)]

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        if self.is_active:
            self.dismiss()
            self.choices[event.option_index][1]()
