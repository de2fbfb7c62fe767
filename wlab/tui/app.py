"""The dashboard: its layout, the polling of the run, and the keys that work in every pane."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from rich.text import Text
from textual import events
from textual.app import App, ComposeResult, SystemCommand
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.screen import Screen
from textual.widget import Widget

from wlab.client.api import Client
from wlab.client.curves import Curve
from wlab.client.results import Event, Status
from wlab.errors import NoServer, WlabError
from wlab.operations import OPERATIONS
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.tui import help
from wlab.tui.operations import one_whole_number, step_or_steps_back
from wlab.tui.panes.base import Pane
from wlab.tui.panes.charts import ChartsPane
from wlab.tui.panes.data import DataPane
from wlab.tui.panes.debug import DebugPane
from wlab.tui.panes.doctor import DoctorPane
from wlab.tui.panes.history import HistoryPane
from wlab.tui.panes.model import ModelPane
from wlab.tui.panes.rules import RulesPane
from wlab.tui.panes.run import RunPane
from wlab.tui.request import Request
from wlab.tui.run_log import MAX_EVENTS
from wlab.tui.session import Session
from wlab.tui.typeahead import Typeahead
from wlab.tui.widgets.bars import KeyBar, NoticeBar, StatusBar, TabBar
from wlab.tui.widgets.dialogs import Confirm, Dialog, Prompt
from wlab.tui.widgets.grid import Grid

_SILENT_SECONDS = 5.0
_STEERING = (
    "pause",
    "step",
    "steps",
    "evaluate",
    "checkpoint",
    "skip",
    "deny_fault",
    "undo",
    "try",
    "go_back",
    "skip_batches",
)
_PANE_TITLES = ("Charts", "Model", "Data", "Run", "History", "Doctor", "Debug", "Rules")


class Dashboard(App[None]):
    TITLE = "wlab"
    CSS_PATH = "app.tcss"
    COMMAND_PALETTE_BINDING = "colon"
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(str(i + 1), f"pane({i})", f"Go to {title}", show=False) for i, title in enumerate(_PANE_TITLES)),
        Binding("D", "deny_fault", "Deny it", tooltip="At a fault: deny the samples that caused it, and resume"),
        Binding("K", "skip", "Skip batch", tooltip="At a fault: drop the batch, and resume"),
        Binding("p", "pause", "Pause/resume", tooltip="Pause or resume"),
        Binding("n", "step", "Step", tooltip="Take one step"),
        Binding("N", "steps", "Take a number of steps", show=False),
        Binding("e", "evaluate", "Eval", tooltip="Evaluate now"),
        Binding("c", "checkpoint", "Save", tooltip="Save a checkpoint"),
        Binding("U", "undo", "Undo", tooltip="Go back to before the last edit"),
        Binding("B", "go_back", "Go back to an earlier step", show=False),
        Binding("S", "skip_batches", "Leave out the next batches, and resume", show=False),
        Binding("T", "try", "Try", tooltip="Try the next edit for some steps, and compare"),
        Binding("tab", "panel(1)", "Panel", tooltip="Go to the next panel", priority=True),
        Binding("shift+tab", "panel(-1)", "Go to the previous panel", show=False, priority=True),
        Binding("v", "view_notice", "Read the whole notice", show=False),
        Binding("t", "light", "Switch between light and dark", show=False),
        Binding("colon,ctrl+p", "command_palette", "Search the commands", show=False),
        Binding("question_mark", "help", "Help"),
        Binding("q,ctrl+c", "quit", "Quit"),
    ]

    @dataclass
    class Delivery(Message):
        callback: Callable[[], object]

    def __init__(
        self,
        client: Client,
        *,
        readonly: bool = False,
        welcome: str = "",
        seconds: float = 1.0,
        is_folder: bool = False,
        others: dict[str, dict[str, Curve]] | None = None,
    ) -> None:
        """The status is polled every `seconds`. While the run trains, the pane is updated at every second poll.

        `others` has the curves of other runs, to overlay.
        """
        super().__init__()
        self.session = Session(client, self, readonly=readonly)
        self.session.run_log.others = others or {}
        self.session.connection.reopens_streams = not is_folder
        self._charts_pane = ChartsPane(self.session, id="charts")
        self._data_pane = DataPane(self.session, self._step_at_cursor, id="data")
        self.panes: list[Pane] = [
            self._charts_pane,
            ModelPane(self.session, id="model"),
            self._data_pane,
            RunPane(self.session, id="run"),
            HistoryPane(self.session, id="history"),
            DoctorPane(self.session, self._show_suspects, id="doctor"),
            DebugPane(self.session, id="debug"),
            RulesPane(self.session, id="rules"),
        ]
        self.pane = self.panes[0]
        self.typeahead = Typeahead(self, super().on_event)
        self._status_bar = StatusBar(self.session)
        self._tab_bar = TabBar(self.session, [pane.TITLE for pane in self.panes])
        self._notice_bar = NoticeBar(self.session)
        self._key_bar = KeyBar()
        self._welcome = welcome
        self._seconds = seconds
        self._focused: dict[Pane, Widget | None] = {}
        self._shown: object = None  # the state of the run when the pane was last updated
        self._last_answer = time.monotonic()
        self._polls = 0

    def compose(self) -> ComposeResult:
        yield self._status_bar
        yield self._tab_bar
        yield from self.panes
        yield self._notice_bar
        yield self._key_bar

    def on_mount(self) -> None:
        self.animation_level = "none"
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self._key_bar.redraw())
        self.action_pane(0)
        session = self.session
        if self._welcome:
            session.notices.show("welcome", self._welcome)
        reads = session.connection.reads
        session.connection.follow(
            lambda: reads.metrics(session.run_log.history, session.run_log.sequence, self._seconds),
            self._metrics_received,
            session.read_failed,
        )
        session.connection.follow(lambda: reads.events(MAX_EVENTS), self._events_received, session.read_failed)
        self._poll()
        self.set_interval(self._seconds, self._poll)

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key) and not event.is_forwarded:
            await self.typeahead.take(event)
        else:
            await super().on_event(event)

    def on_unmount(self) -> None:
        self.session.connection.close()

    def on_dashboard_delivery(self, delivery: Delivery) -> None:
        if self.is_running and self.screen_stack:
            delivery.callback()

    # The session's Display

    def deliver(self, callback: Callable[[], object]) -> None:
        self.post_message(self.Delivery(callback))

    def confirm(self, title: str, body: str, agreed: Callable[[], object]) -> None:
        self.push_screen(Confirm(title, body, agreed))

    def notices_changed(self) -> None:
        self._notice_bar.redraw()

    def request_finished(self) -> None:
        self._read_status()
        self._update_pane(routine=False)

    # Following the run

    def _poll(self) -> None:
        session = self.session
        overdue = time.monotonic() - self._last_answer > _SILENT_SECONDS + self._seconds
        if overdue and session.status and not session.connection_error:
            message = f"The server at {session.client.address} does not answer."
            self._status_failed(NoServer(message, code="server_not_answering"))
        if not session.connection.busy("status"):
            self._read_status()

    def _read_status(self) -> None:
        self.session.connection.read("status", self.session.client.status, self._status_received, self._status_failed)

    def _status_received(self, status: Status) -> None:
        session = self.session
        old = session.status
        newly_connected = bool(session.connection_error)
        session.status = status
        session.connection_error = ""
        self._last_answer = time.monotonic()
        if old and old.run_id != status.run_id:
            newly_connected = True
            self._forget_run()
            session.notices.show("hint", f"Another run is at this address now: {status.run}.")
        if old is None and status.step is None and not session.notices.latest:  # it has only ExperimentService
            session.notices.show("hint", " ".join(status.notes))
        latest = session.notices.latest
        if status.suspension and latest and status.suspension.message in latest.text:
            session.notices.clear()  # the bar shows the suspension's message anyway
        if old is None or newly_connected or (old.fault, old.suspension) != (status.fault, status.suspension):
            self._notice_bar.redraw()
            self._key_bar.redraw()
        elif old.shrink != status.shrink:
            self._notice_bar.redraw()
        self._status_bar.redraw()
        self._polls += 1
        if old is None or newly_connected or (old.branch, old.suspension) != (status.branch, status.suspension):
            self._update_pane(routine=False)
        elif self._polls % 2 == 0 or status.state != "training":  # drawing competes with training for the same cores
            self._update_pane(routine=True)

    def _forget_run(self) -> None:
        while len(self.screen_stack) > 1:
            self.pop_screen()
        self.session.run_log.abandoned.clear()
        for pane in self.panes:
            pane.forget()

    def _status_failed(self, error: WlabError) -> None:
        if isinstance(error, NoServer) and error.code != "server_not_answering":
            self.session.connection_error = f"The server at {self.session.client.address} has gone."
        else:
            self.session.connection_error = str(error)
        self._status_bar.redraw()
        self._notice_bar.redraw()

    def _update_pane(self, *, routine: bool) -> None:
        """A routine update is skipped if the run has not changed since the last one."""
        status = self.session.status
        # A server with only ExperimentService reports no step, so its run must always count as changed.
        clock = time.monotonic() if status and status.step is None else 0
        state = repr((status, self.session.run_log.version, clock))  # as text, in which NaN equals NaN
        if (not routine or state != self._shown) and self.pane.update(routine=routine):
            self._shown = state

    def _metrics_received(self, batch: pb.MetricBatch, first: bool) -> None:
        self.session.run_log.add_points(batch)
        if (batch.reset or not self.session.connection.reopens_streams) and isinstance(self.pane, ChartsPane):
            self._update_pane(routine=True)

    def _events_received(self, batch: list[Event], first: bool) -> None:
        session = self.session
        shown = max((event.id for event in session.run_log.events), default=0)
        session.run_log.add_events(batch, anew=first and batch[0].step is not None)
        # Of what happened before the dashboard was opened, only a finding is still news.
        kinds = ("finding",) if first else ("finding", "rule")
        news = [event for event in batch if event.kind in kinds and event.id > shown]
        latest = session.notices.latest
        if news and session.connection.reopens_streams and not (latest and latest.kind in ("pending", "welcome")):
            pane = "6 Doctor" if news[-1].kind == "finding" else "8 Rules"
            session.notices.show("news", f"{news[-1].message} See {pane}.")

    # Steering

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "panel":  # in a dialog, Tab moves between the dialog's own controls
            return len(self.screen_stack) == 1
        fault = self.session.status and self.session.status.fault
        if (action == "skip" and not fault) or (action == "deny_fault" and not (fault and fault.samples)):
            return False
        return not (self.session.readonly and action in _STEERING)

    def action_pause(self) -> None:
        state = self.session.status and self.session.status.state
        if state is None:  # this server does not report its state, but a run that trains sends metrics
            state = "training" if time.monotonic() - self.session.run_log.last_received < 2 else "paused"
        if state in ("paused", "suspended", "fault"):
            self._resume()
        else:
            self.session.steer(Request("Pause", None, self.session.client.pause))

    def _resume(self) -> None:
        self.session.steer(Request("Resume", None, self.session.client.resume))

    def action_skip(self) -> None:
        self.session.steer(Request("Skip the batch", OPERATIONS["skip"], self.session.client.resume, {"skip": True}))

    def action_deny_fault(self) -> None:
        status = self.session.status
        if status and status.fault:
            title = "Deny the samples that caused the fault"
            request = Request(title, OPERATIONS["deny"], self.session.client.deny, {"ids": status.fault.samples})
            self.session.steer(request, applied=lambda _: self._resume())

    def action_step(self, steps: int = 1) -> None:
        title = "Step" if steps == 1 else f"{steps:,} steps"
        self.session.steer(Request(title, None, self.session.client.step, {"steps": steps}), slow=steps > 1)

    def action_steps(self) -> None:
        self.push_screen(
            Prompt("Step", "How many steps? The run then stays paused.", one_whole_number, self.action_step)
        )

    def action_evaluate(self) -> None:
        self.session.steer(Request("Evaluate", None, self.session.client.evaluate), slow=True)

    def action_checkpoint(self) -> None:
        self.session.steer(Request("Save a checkpoint", None, self.session.client.checkpoint))

    def action_undo(self) -> None:
        request = Request("Undo", OPERATIONS["undo"], self.session.client.undo, {"yes": True})
        self.session.steer(request, preview=True, slow=True)

    def action_go_back(self) -> None:
        def go(goal: dict[str, int]) -> None:
            request = Request("Go back", OPERATIONS["restore"], self.session.client.restore, goal)
            self.session.steer(request, preview=True, slow=True)

        hint = "To which step? -200 goes back 200 steps. The chart's cursor fills this in."
        self.push_screen(Prompt("Go back", hint, step_or_steps_back, go, self._step_at_cursor()))

    def _step_at_cursor(self) -> str:
        cursor = self._charts_pane.charts.cursor
        return "" if cursor is None else f"{cursor:.0f}"

    def action_skip_batches(self) -> None:
        def skip(batches: int) -> None:
            arguments = {"skip_batches": batches}
            self.session.steer(Request("Skip batches", OPERATIONS["skip"], self.session.client.resume, arguments))

        self.push_screen(Prompt("Skip batches", "Leave out how many? The run then resumes.", one_whole_number, skip))

    def action_try(self) -> None:
        if self.session.trial_steps is not None:
            return self.session.arm_trial(None)
        hint = "Your next edit is only tried. The run takes this many steps without it and with it, and rolls back."
        if self.session.status and self.session.status.trials_use_script_steps:
            hint += " That uses up twice as many of your script's steps."
        self.push_screen(Prompt("Try an edit", hint, one_whole_number, self.session.arm_trial, "100"))

    # Navigation

    def action_pane(self, number: int) -> None:
        self._focused[self.pane] = self.screen.focused if self.pane in self._focused else None
        self.pane = self.panes[number]
        latest = self.session.notices.latest
        if latest and latest.kind not in ("pending", "welcome"):
            self.session.notices.clear()
        for pane in self.panes:
            pane.display = pane is self.pane
        self._key_bar.pane_can_steer = bool(self.pane.STEERING)
        self.screen.set_focus(self._focused.setdefault(self.pane, None) or self._panels()[0])
        self._tab_bar.select(number)
        self._update_pane(routine=False)

    def _show_suspects(self) -> None:
        self.action_pane(self.panes.index(self._data_pane))
        self._data_pane.action_suspects()

    def _panels(self) -> list[Widget]:
        return [widget for widget in self.pane.walk_children(Widget) if widget.can_focus and widget.display]

    def action_panel(self, by: int) -> None:
        """Focus the next or the previous panel. After a pane's last panel comes the next pane."""
        panels = self._panels()
        place = panels.index(self.focused) + by if self.focused in panels else 0
        if place not in range(len(panels)):
            self.action_pane((self.panes.index(self.pane) + by) % len(self.panes))
            panels = self._panels()
            place = 0 if by > 0 else -1
        self.screen.set_focus(panels[place])

    def action_light(self) -> None:
        self.theme = "textual-light" if self.current_theme.dark else "textual-dark"

    def action_view_notice(self) -> None:
        if notices := self._notice_bar.notices():
            self.push_screen(Dialog("Notice", "\n\n".join(notice.text for notice in notices)))

    def get_key_display(self, binding: Binding) -> str:
        return binding.key_display or help.key_name(binding.key)

    def _usable(self, owner: "Pane | Dashboard") -> list[Binding]:
        steering = owner.STEERING if isinstance(owner, Pane) else _STEERING
        listed = [binding for binding in owner.BINDINGS if isinstance(binding, Binding)]
        return [b for b in listed if not (self.session.readonly and b.action.partition("(")[0] in steering)]

    def action_help(self) -> None:
        sections = [help.section(pane.TITLE, pane.ABOUT, self._usable(pane)) for pane in self.panes]
        here = sections.pop(self.panes.index(self.pane))
        everywhere = help.section("Everywhere", "", self._usable(self))
        tables = help.section("Tables", "Click a column's title to sort by it.", Grid.BINDINGS)
        self.push_screen(Dialog("Keys (↑↓ scroll)", Text("\n").join([here, everywhere, tables, *sections])))

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        by_action = {active.binding.action: active for active in reversed(screen.active_bindings.values())}
        for action, active in by_action.items():
            meaning = help.meaning(active.binding)
            # The operations are among the pane's own commands, and the palette does not list itself.
            if active.node in (self, self.pane) and meaning and not action.startswith(("operate", "command_")):
                key = f"Key: {help.key_name(active.binding.key)}"
                yield SystemCommand(meaning, key, partial(self.run_action, action, active.node))
        for title, run in self.pane.more_commands():
            yield SystemCommand(title, self.pane.TITLE, run)
        yield SystemCommand("Choose a theme", "", self.action_change_theme)
