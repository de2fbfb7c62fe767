"""The Doctor pane: what looks wrong with the run, and the remedy for each."""

import shlex
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from wlab.client.api import Client
from wlab.client.parsing import parse_settings
from wlab.client.results import Finding, Findings, Reply
from wlab.errors import NoServer, WlabError
from wlab.tui.panes.base import Pane
from wlab.tui.widgets.canvas import Canvas, Line, wrap
from wlab.tui.widgets.grid import Column, Grid, Row

_COLUMNS = (Column("kind", "finding", 19, left=True), Column("layer", "layer"), Column("what", "evidence", left=True))


def remedy(client: Client, command: str) -> Callable[..., Reply] | None:
    """The edit that a finding's command makes, if it is one."""
    name, *words = shlex.split(command.rpartition(" -- ")[2].removeprefix("wlab "))
    if name == "set":
        return partial(client.set, **parse_settings(words))
    if name == "restore":
        return partial(client.restore, int(words[0]))
    if name not in ("reinit", "lr", "deny"):
        return None
    options: dict[str, Any] = {flag[2:]: value for flag, value in zip(words[::2], words[1::2])}
    options |= {"factor": float(options["factor"])} if name == "lr" else {}
    return partial(getattr(client, name), *words[: len(words) % 2], **options)


class Details(Canvas):
    def __init__(self) -> None:
        super().__init__("Details", id="details")
        self.texts: list[tuple[str, str]] = []

    def draw(self, width: int, height: int) -> list[Line]:
        return [[(f" {line}", ink)] for text, ink in self.texts for line in [*wrap(text, width - 2), ""]]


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

    def __init__(self, *, id: str) -> None:
        super().__init__(id=id)
        self.findings: list[Finding] = []
        self._notes: list[str] = []
        self.grid, self.details = Grid("Findings", _COLUMNS, self._row, id="findings"), Details()
        self.grid.moved = self._show_details

    def compose(self) -> ComposeResult:
        yield from (self.grid, self.details)

    def update(self, *, routine: bool) -> bool:
        if not routine:
            self.board.connection.read("doctor", self.board.connection.client.doctor, self._show, self._failed)
        return True

    def action_examine(self) -> None:
        self.update(routine=False)

    def _failed(self, error: WlabError) -> None:
        self.findings, self._notes, self.grid.empty = [], [], "" if isinstance(error, NoServer) else str(error)
        self.grid.place(0, 0)
        self._show_details()

    def _show(self, findings: Findings) -> None:
        self.findings, self._notes, self.grid.empty = findings, findings.notes, "Nothing looks wrong."
        self.grid.note = f"at step {self.board.status.step or 0:,}" if self.board.status else ""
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
            self.board.show_suspects()
        elif call := remedy(self.board.connection.client, finding.command):
            self.board.steer(finding.command.rpartition(" -- ")[2], call, preview=True)
        else:
            self.board.notice.say("hint", finding.advice)
