"""The History pane: the tree of branches, and the curves of the one under the cursor beside the current one's."""

import os
from functools import partial
from pathlib import Path
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from wlab.client import files, history_tree
from wlab.client.formatting import figure, main_measure
from wlab.client.replay import replay
from wlab.client.results import Export, History, Replay
from wlab.errors import NoServer, WlabError
from wlab.operations import OPERATIONS
from wlab.sizes import byte_size
from wlab.tui.panes.base import Pane
from wlab.tui.request import Request
from wlab.tui.session import Session
from wlab.tui.widgets.charts import Charts
from wlab.tui.widgets.dialogs import Confirm, Dialog, Menu, Prompt
from wlab.tui.widgets.grid import Column, Grid, Row

_COLUMNS = (
    Column("step", "step"),
    Column("branch", "branch"),
    Column("loss", "train loss", spare=1),
    Column("eval", "eval acc"),
    Column("what", "what", left=True),
)


class HistoryPane(Pane):
    TITLE = "History"
    ABOUT = "The trunk leads to the current state. The chart adds the branch under the cursor, and the marked ones."
    STEERING = ("restore", "clean")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter,r", "restore", "Restore", tooltip="Go back to the checkpoint, or read the edit"),
        Binding("space", "mark", "Overlay", tooltip="Keep this branch in the chart, or drop it"),
        Binding("m", "metric", "Metric", tooltip="Chart the next metric"),
        Binding("x", "export", "Export", tooltip="Write the model, or the checkpoint's, to a file"),
        Binding("X", "clean", "Clean", tooltip="Free disk space by removing automatic checkpoints"),
        Binding("P", "replay", "Replay", tooltip="Train the run again, and check that the result is bit-identical"),
    ]

    def __init__(self, session: Session, *, id: str) -> None:
        super().__init__(session, id=id)
        self.lines: list[history_tree.Line] = []
        self.marks: set[int] = set()
        self._measure = "eval-acc"
        self.grid = Grid("History", _COLUMNS, self._row, id="tree")
        self.grid.moved = self._overlay
        self.charts = Charts(session, id="overlay")
        self.charts.can_focus = False
        self.charts.alone = True

    def compose(self) -> ComposeResult:
        yield from (self.grid, self.charts)

    def update(self, *, routine: bool) -> bool:
        connection = self.session.connection
        return connection.read("history", self.session.client.history, self._show, self._failed, routine=routine)

    def forget(self) -> None:
        self.lines = []
        self.marks = set()
        self.grid.note = ""
        self.grid.place(0, 0)

    def _failed(self, error: WlabError) -> None:
        if not isinstance(error, NoServer):
            self.grid.empty = str(error)
            self.grid.redraw()

    def _show(self, history: History) -> None:
        held = self.lines[self.grid.cursor].node[:2] if self.lines else None
        self.lines = history_tree.lines(history)
        self.grid.note = "" if history.disk_bytes is None else f"checkpoints take {byte_size(history.disk_bytes)}"
        self._measure = main_measure(line.node for line in self.lines)
        self.grid.columns = (*_COLUMNS[:3], Column("eval", self._measure.replace("-", " ")), _COLUMNS[4])
        keys = [line.node[:2] for line in self.lines]
        self.grid.place(keys.index(held) if held in keys else len(keys) - 1, len(keys))
        self._overlay()

    def _row(self, place: int) -> Row:
        node, depth, drawing = self.lines[place]
        values = (figure(node, name) for name in ("train-loss", self._measure))
        cells = (f"{node.step:,}", str(node.branch), *values, f"{drawing} {node.text}")
        return Row(cells, "dim" if depth else "", node.branch in self.marks)

    def _overlay(self) -> None:
        branches = set(self.marks)
        if self.lines and self.lines[self.grid.cursor].depth:
            branches.add(self.lines[self.grid.cursor].node.branch)
        self.charts.show_branches(branches)

    def on_grid_chosen(self) -> None:
        self.app.simulate_key("enter")

    def action_mark(self) -> None:
        if self.lines:
            self.marks ^= {self.lines[self.grid.cursor].node.branch}
            self.grid.redraw()
            self._overlay()

    def action_metric(self) -> None:
        self.charts.choose(1)

    def action_restore(self) -> None:
        node = self.lines[self.grid.cursor].node if self.lines else None
        if node and node.kind == "checkpoint":
            title = f"Restore checkpoint {node.id}"
            request = Request(title, OPERATIONS["restore"], self.session.client.restore, {"checkpoint": node.id})
            self.session.steer(request, preview=True)
        elif node and node.kind == "edit":
            self.app.push_screen(Dialog(f"Edit {node.id}, at step {node.step:,}", node.text))

    def action_export(self) -> None:
        node = self.lines[self.grid.cursor].node if self.lines else None
        sources: dict[str, int | None] = {"The model now": None}
        if node and node.kind == "checkpoint":
            sources = {f"Checkpoint {node.id}, at step {node.step:,}": node.id} | sources
        choices = [
            (f"{source}{', with its EMA weights' if ema else ''}", checkpoint, ema)
            for source, checkpoint in sources.items()
            for ema in (False, True)
        ]
        self.app.push_screen(Menu("Export", [(choice[0], partial(self._ask_for_file, *choice)) for choice in choices]))

    def _ask_for_file(self, title: str, checkpoint: int | None, ema: bool) -> None:
        session = self.session

        def checked(text: str) -> str:
            files.format_of(Path(text))
            return text

        def done(file: Export) -> None:
            session.notices.show("applied", " ".join(files.describe_export(file)))

        def start(path: str) -> None:
            session.notices.show("pending", f"Export {path}")
            call = partial(session.client.export, path, checkpoint=checkpoint, ema=ema)
            session.connection.send(call, done, session.read_failed, slow=True)

        def confirm(path: str) -> None:
            if os.path.isfile(os.path.expanduser(path)):
                self.app.push_screen(Confirm("Replace the file", f"{path} exists.", partial(start, path)))
            else:
                start(path)

        hint = "A file on this machine, ending in .onnx, .pt2, .pt or .safetensors."
        self.app.push_screen(Prompt(title, hint, checked, confirm, "model.pt"))

    def action_clean(self) -> None:
        self.session.steer(Request("Clean the run folder", None, self.session.client.clean), preview=True)

    def action_replay(self) -> None:
        session = self.session
        folder = session.status.run_dir if session.status else None
        if not folder or not os.path.isdir(folder):
            return session.notices.show(
                "refused", "The run's folder is not on this machine. Use `wlab replay` where it is."
            )

        def done(result: Replay) -> None:
            session.notices.show("applied" if result.same else "problem", " ".join([result.message, *result.warnings]))

        def start() -> None:
            session.notices.show("pending", "Replay")
            session.connection.send(partial(replay, folder), done, session.read_failed, slow=True)

        question = f"This runs the model file of {folder} on this machine, and takes as long as the training did."
        self.app.push_screen(Confirm("Replay the run", question, start))
