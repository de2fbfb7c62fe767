"""The Doctor pane: what looks wrong with the run, and the remedy for each."""

import shlex
from collections.abc import Callable
from itertools import pairwise
from typing import Any, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from wlab.client.api import Client
from wlab.client.parsing import parse_settings
from wlab.client.results import Finding, Findings
from wlab.errors import NoServer, WlabError
from wlab.operations import OPERATIONS, WEIGHT_COMMANDS, choose_operation
from wlab.tui.operations import PARSERS
from wlab.tui.panes.base import Pane
from wlab.tui.request import Request, weight_request
from wlab.tui.session import Session
from wlab.tui.widgets.canvas import Canvas, Line, wrap
from wlab.tui.widgets.grid import Column, Grid, Row

_COLUMNS = (Column("kind", "finding", 19, left=True), Column("layer", "layer"), Column("what", "evidence", left=True))


def remedy(client: Client, command: str) -> Request | None:
    """Return the edit that a finding's command makes or tries. Return None if the command is not an edit."""
    title = command.rpartition(" -- ")[2]
    name, *words = shlex.split(title.removeprefix("wlab "))
    if name in WEIGHT_COMMANDS:
        options = _options(words)
        operation = choose_operation(name, options)
        arguments: dict[str, Any] = {key: options[key] for key in ("layer", *operation.selectors) if key in options}
        for argument in operation.arguments:
            if argument.name in options:
                arguments[argument.name] = PARSERS[argument.type](options[argument.name])
        return weight_request(client, title, operation, **arguments)
    if name == "set":
        return Request(title, OPERATIONS[name], client.set, parse_settings(words))
    if name == "restore":
        return Request(title, OPERATIONS[name], client.restore, {"checkpoint": int(words[0])})
    if name == "deny":
        return Request(title, OPERATIONS[name], client.deny, _options(words) or {"ids": words[0]})
    return None


def _options(words: list[str]) -> dict[str, str]:
    """Map each option's name to the word that follows it."""
    return {word[2:]: value for word, value in pairwise([*words, ""]) if word.startswith("--")}


class Details(Canvas):
    def __init__(self) -> None:
        super().__init__("Details", id="details")
        self.texts: list[tuple[str, str]] = []

    def draw(self, width: int, height: int) -> list[Line]:
        return [[(f" {line}", style)] for text, style in self.texts for line in [*wrap(text, width - 2), ""]]


class DoctorPane(Pane):
    TITLE = "Doctor"
    ABOUT = (
        "The run is examined when you come here, after an edit, and on R. Press T before Enter to try a remedy first."
    )
    STEERING = ("apply",)
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "apply", "Remedy", tooltip="Preview the remedy"),
        Binding("R", "examine", "Examine again"),
    ]

    def __init__(self, session: Session, show_suspects: Callable[[], object], *, id: str) -> None:
        super().__init__(session, id=id)
        self._show_suspects = show_suspects
        self.findings: list[Finding] = []
        self._notes: list[str] = []
        self.grid = Grid("Findings", _COLUMNS, self._row, id="findings")
        self.details = Details()
        self.grid.moved = self._show_details

    def compose(self) -> ComposeResult:
        yield from (self.grid, self.details)

    def update(self, *, routine: bool) -> bool:
        if not routine:
            self.session.connection.read("doctor", self.session.client.doctor, self._show, self._failed)
        return True

    def action_examine(self) -> None:
        self.update(routine=False)

    def _failed(self, error: WlabError) -> None:
        self.findings = []
        self._notes = []
        self.grid.empty = "" if isinstance(error, NoServer) else str(error)
        self.grid.place(0, 0)
        self._show_details()

    def _show(self, findings: Findings) -> None:
        self.findings = findings
        self._notes = findings.notes
        self.grid.empty = "Nothing looks wrong."
        self.grid.note = f"at step {self.session.status.step or 0:,}" if self.session.status else ""
        self.grid.place(self.grid.cursor, len(findings))
        self._show_details()

    def _row(self, place: int) -> Row:
        finding = self.findings[place]
        return Row(
            (finding.kind.replace("_", " "), "" if finding.layer is None else str(finding.layer), finding.evidence)
        )

    def _show_details(self) -> None:
        self.details.texts = [(note, "dim") for note in self._notes]
        if self.findings:
            finding = self.findings[self.grid.cursor]
            self.details.texts[:0] = [(finding.evidence, "bold"), (finding.advice, ""), (finding.command, "train")]
        self.details.redraw()

    def on_grid_chosen(self) -> None:
        self.app.simulate_key("enter")

    def action_apply(self) -> None:
        if not self.findings:
            return
        finding = self.findings[self.grid.cursor]
        if finding.kind == "wrong_labels":
            self._show_suspects()
        elif request := remedy(self.session.client, finding.command):
            self.session.steer(request, preview=True)
        else:
            self.session.notices.show("hint", finding.advice)
