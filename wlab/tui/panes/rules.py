"""The Rules pane: what the run does by itself, and what it has done."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from wlab import rules
from wlab.client.results import Firing, Rule
from wlab.errors import NoServer, WlabError
from wlab.text import ranges
from wlab.tui.panes.base import Pane
from wlab.tui.request import Request
from wlab.tui.session import Session
from wlab.tui.widgets.canvas import Paragraphs
from wlab.tui.widgets.dialogs import Prompt
from wlab.tui.widgets.grid import Column, Grid, Row

_RULES = (
    Column("id", "id"),
    Column("firings", "firings"),
    Column("state", "state", 7, left=True),
    Column("text", "rule", left=True),
)
_FIRINGS = (Column("step", "step"), Column("rule", "rule"), Column("evidence", "evidence", left=True))
_HINT = (
    "CONDITION => ACTION, as in:\n  spike => skip\n  spike => rewind 100\n  nan => skip\n  grad-norm > 100 => pause\n"
    "  every 1000 => reinit --layer '*' --where dead"
)


class RulesPane(Pane):
    TITLE = "Rules"
    ABOUT = "The charts mark each firing with ϟ. U takes back the last one, if it was an edit."
    STEERING = ("add", "remove")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("a", "add", "Add", tooltip="Add a rule"),
        Binding("x", "remove", "Remove", tooltip="Remove the rule under the cursor"),
    ]

    def __init__(self, session: Session, *, id: str) -> None:
        super().__init__(session, id=id)
        self.rules: list[Rule] = []
        self.firings: list[Firing] = []  # newest first
        self.grid = Grid("Rules", _RULES, self._rule_row, id="rule-list")
        self.firing_grid = Grid("Firings", _FIRINGS, self._firing_row, id="firings")
        self.details = Paragraphs("Details", id="firing")
        self.firing_grid.moved = self._show_details

    def compose(self) -> ComposeResult:
        yield from (self.grid, self.firing_grid, self.details)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return (action != "remove" or self.screen.focused is self.grid) and super().check_action(action, parameters)

    def forget(self) -> None:
        self._show(([], []))

    def update(self, *, routine: bool) -> bool:
        client = self.session.client
        return self.session.connection.read(
            "rules", lambda: (client.rules(), client.firings()), self._show, self._failed, routine=routine
        )

    def _failed(self, error: WlabError) -> None:
        if not isinstance(error, NoServer):
            self.forget()
            self.grid.empty = self.firing_grid.empty = str(error)
            self.grid.redraw()
            self.firing_grid.redraw()

    def _show(self, found: tuple[list[Rule], list[Firing]]) -> None:
        chosen = self.firings[self.firing_grid.cursor] if self.firing_grid.cursor else None
        self.rules, self.firings = found[0], found[1][::-1]
        self.grid.empty = "No rules." if self.session.readonly else "No rules. Press a to add one."
        self.firing_grid.empty = "No rule has fired."
        self.grid.place(self.grid.cursor, len(self.rules))
        self.firing_grid.place(self.firings.index(chosen) if chosen in self.firings else 0, len(self.firings))
        self._show_details()

    def _rule_row(self, place: int) -> Row:
        rule = self.rules[place]
        cells = str(rule.id), f"{rule.firings:,}", "gave up" if rule.gave_up else "on", rule.text
        return Row(cells, "warning" if rule.gave_up else "")

    def _firing_row(self, place: int) -> Row:
        firing = self.firings[place]
        return Row((f"{firing.step:,}", str(firing.rule), firing.evidence))

    def _show_details(self) -> None:
        self.details.texts = []
        if self.firings:
            firing = self.firings[self.firing_grid.cursor]
            self.details.texts = [(f"{firing.evidence} {firing.action}", "")]
            if firing.samples:
                self.details.texts.append((f"Samples: {ranges(firing.samples, 32)}", "dim"))
        self.details.redraw()

    def action_add(self) -> None:
        def add(text: str) -> None:
            self.session.steer(Request(f"Add the rule {text}", None, self.session.client.add_rule, {"rule": text}))

        self.app.push_screen(Prompt("Add a rule", _HINT, lambda text: rules.parse(text).text, add))

    def action_remove(self) -> None:
        if self.rules:
            rule = self.rules[self.grid.cursor]
            self.session.steer(
                Request(f"Remove rule {rule.id}", None, self.session.client.remove_rules, {"ids": rule.id})
            )
