"""The dashboard: its frame, the keys that work everywhere, and the path of a request."""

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
from wlab.client.formatting import reply_lines
from wlab.client.results import Event, Reply, Status
from wlab.errors import NoServer, WlabError
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.text import code_of
from wlab.tui import help
from wlab.tui.connection import Connection
from wlab.tui.operations import one_whole_number
from wlab.tui.panes.base import Pane
from wlab.tui.panes.charts import ChartsPane
from wlab.tui.panes.data import DataPane
from wlab.tui.panes.debug import DebugPane
from wlab.tui.panes.doctor import DoctorPane
from wlab.tui.panes.history import HistoryPane
from wlab.tui.panes.model import ModelPane
from wlab.tui.panes.run import RunPane
from wlab.tui.run_log import MAX_EVENTS, RunLog
from wlab.tui.trials import Trials
from wlab.tui.typeahead import Typeahead
from wlab.tui.widgets.bars import KeyBar, NoticeBar, StatusBar, TabBar
from wlab.tui.widgets.dialogs import Confirm, Dialog, Prompt
from wlab.tui.widgets.grid import Grid

_SILENT_SECONDS = 5.0
_STEERING = ("pause", "step", "steps", "evaluate", "checkpoint", "skip", "deny_fault", "undo", "try")
# These notes of a reply name a command or a flag. The dashboard names its own key instead.
_NOTES = {
    "restore_exact_hint": "R restores those of the checkpoint too.",
    "zeroed_neuron_stays_dead": "A zeroed neuron that feeds a ReLU stays dead. r revives it.",
    "zeroed_weights_regrow": "A zeroed connection regrows unless it is frozen.",
    "zero_lr_factor": "Some of these neurons have a learning rate factor of 0, and still do not learn.",
}


def _lines(reply: Reply) -> list[str]:
    notes = [_NOTES.get(code_of(note), note) for note in reply.notes]
    return reply_lines(reply._replace(notes=notes))


class Dashboard(App[None]):
    TITLE = "wlab"
    CSS_PATH = "app.tcss"
    COMMAND_PALETTE_BINDING = "colon"
    BINDINGS: ClassVar[list[BindingType]] = [
        *(
            Binding(str(i + 1), f"pane({i})", f"Go to {name}", show=False)
            for i, name in enumerate(("Charts", "Model", "Data", "Run", "History", "Doctor", "Debug"))
        ),
        Binding("D", "deny_fault", "Deny it", tooltip="At a fault: deny the samples that caused it, and go on"),
        Binding("K", "skip", "Skip batch", tooltip="At a fault: drop the batch, and go on"),
        Binding("p", "pause", "Pause/resume", tooltip="Pause or resume"),
        Binding("n", "step", "Step", tooltip="Take one step"),
        Binding("N", "steps", "Take a number of steps", show=False),
        Binding("e", "evaluate", "Eval", tooltip="Evaluate now"),
        Binding("c", "checkpoint", "Save", tooltip="Save a checkpoint"),
        Binding("U", "undo", "Undo", tooltip="Go back to before the last edit"),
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
        handle: Callable[[], object]

    def __init__(self, client: Client, *, readonly: bool = False, welcome: str = "", seconds: float = 1.0) -> None:
        """The status is read every `seconds`, and while the run trains, the pane at half that rate."""
        super().__init__()
        self.readonly, self._welcome, self._seconds = readonly, welcome, seconds
        self.connection = Connection(client, lambda handle: self.post_message(self.Delivery(handle)))
        self.record = RunLog()
        self.status: Status | None = None
        self.trouble = ""  # why there is no connection
        self.panes: list[Pane] = [
            ChartsPane(id="charts"),
            ModelPane(id="model"),
            DataPane(id="data"),
            RunPane(id="run"),
            HistoryPane(id="history"),
            DoctorPane(id="doctor"),
            DebugPane(id="debug"),
        ]
        self.pane = self.panes[0]
        self.notice, self._status_bar, self._tabs, self._keys = NoticeBar(), StatusBar(), TabBar(), KeyBar()
        self._focused: dict[Pane, Widget | None] = {}
        self._shown: object = None  # what the pane was last brought up to date with
        self._answered = time.monotonic()
        self._polls = self.pending = 0
        self._previewing = False
        self.trials = Trials(self)
        self.typeahead = Typeahead(self, super().on_event)

    def compose(self) -> ComposeResult:
        yield from (self._status_bar, self._tabs, *self.panes, self.notice, self._keys)

    def on_mount(self) -> None:
        self.animation_level = "none"
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self._keys.redraw())
        self.action_pane(0)
        if self._welcome:
            self.notice.say("hint", self._welcome)
        reads, record = self.connection.reads, self.record
        self.connection.follow(
            lambda: reads.metrics(record.history, record.sequence, self._seconds), self._points, self.read_failed
        )
        self.connection.follow(lambda: reads.events(MAX_EVENTS), self._events, self.read_failed)
        self._poll()
        self.set_interval(self._seconds, self._poll)

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key) and not event.is_forwarded:
            await self.typeahead.take(event)
        else:
            await super().on_event(event)

    def on_unmount(self) -> None:
        self.connection.close()

    def on_dashboard_delivery(self, delivery: Delivery) -> None:
        if self.is_running and self.screen_stack:
            delivery.handle()

    # Hearing from the run

    def _poll(self) -> None:
        if self.status and not self.trouble and time.monotonic() - self._answered > _SILENT_SECONDS + self._seconds:
            self._lost(
                NoServer(
                    f"The server at {self.connection.client.address} does not answer.", code="server_not_answering"
                )
            )
        if not self.connection.busy("status"):
            self.connection.read("status", self.connection.client.status, self._heard, self._lost)

    def _heard(self, status: Status) -> None:
        old, returned = self.status, bool(self.trouble)
        self.status, self.trouble, self._answered = status, "", time.monotonic()
        if old and old.run_id != status.run_id:
            returned = True
            while len(self.screen_stack) > 1:
                self.pop_screen()
            self.record.abandoned.clear()
            for pane in self.panes:
                pane.forget()
            self.notice.say("hint", f"Another run is at this address now: {status.run}.")
        if old is None and status.step is None and not self.notice.latest:
            self.notice.say("hint", " ".join(status.notes))
        if status.suspension and (latest := self.notice.latest) and status.suspension.message in latest.text:
            self.notice.clear()  # the standing notice says the same
        if old is None or returned or (old.fault, old.suspension) != (status.fault, status.suspension):
            self.notice.redraw()
            self._keys.redraw()
        self._status_bar.redraw()
        self._polls += 1
        if old is None or returned or (old.branch, old.suspension) != (status.branch, status.suspension):
            self._update(routine=False)
        elif self._polls % 2 == 0 or status.state != "training":  # drawing competes with training for the same cores
            self._update(routine=True)

    def _lost(self, error: WlabError) -> None:
        gone = isinstance(error, NoServer) and error.code != "server_not_answering"
        self.trouble = f"The server at {self.connection.client.address} has gone." if gone else str(error)
        self._status_bar.redraw()
        self.notice.redraw()

    def _update(self, *, routine: bool) -> None:
        """Nothing is read or drawn while nothing happens."""
        now = (self.status, self.record.version, time.monotonic() if self.status and self.status.step is None else 0)
        if (not routine or repr(now) != self._shown) and self.pane.update(routine=routine):
            self._shown = repr(now)

    def _points(self, batch: pb.MetricBatch, first: bool) -> None:
        self.record.add_points(batch)
        if batch.reset and self.pane is self.panes[0]:
            self._update(routine=True)

    def _events(self, batch: list[Event], first: bool) -> None:
        self.record.add_events(batch, anew=first and batch[0].step is not None)

    def read_failed(self, error: WlabError) -> None:
        if not isinstance(error, NoServer) and not self.trouble:  # the status poll reports that
            self.notice.say("problem", str(error))

    # Steering

    def steer(
        self,
        title: str,
        call: Callable[..., Reply],
        *,
        preview: bool = False,
        slow: bool = False,
        applied: Callable[[Reply], object] = lambda reply: None,
        refused: Callable[[], object] = lambda: None,
    ) -> None:
        """Show a request as pending, then as applied or refused. With `preview`, ask first, on its dry run."""
        if self.readonly:
            return self.notice.say("refused", "This dashboard is read-only.")
        if self.trouble:  # whatever answers next may be another run
            return self.notice.say("refused", f"{title}: there is no connection.")
        if self.trials.takes(title, call, partial(self.steer, title, call, applied=applied, refused=refused)):
            return
        if preview and self._previewing:
            return
        self._previewing |= preview
        self.notice.say("pending", title)
        self.pending += 1

        def failed(error: WlabError) -> None:
            self.pending -= 1
            self._previewing &= not preview
            lost = isinstance(error, NoServer)
            self.notice.say("problem" if lost else "refused", f"{title}: {error}" if lost else str(error))
            refused()
            self._after_request()

        def done(reply: Reply) -> None:
            self.pending -= 1
            self._previewing &= not preview
            if preview and reply.changed:
                self.notice.clear()
                body = "\n".join(["Nothing has changed yet.", "", reply.message, *_lines(reply)[1:]])
                agreed = partial(call, entry=int(reply.values["entry"])) if "entry" in reply.values else call
                then = partial(self.steer, title, agreed, slow=slow, applied=applied, refused=refused)
                self.push_screen(Confirm(title, body, then))
                return
            self.notice.say("applied", "\n".join(_lines(reply._replace(dry_run=False))))
            applied(reply)
            self._after_request()

        self.connection.send(partial(call, dry_run=True) if preview else call, done, failed, slow=slow)

    def _after_request(self) -> None:
        self.connection.read("status", self.connection.client.status, self._heard, self._lost)
        self._update(routine=False)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "panel":  # in a dialog, Tab is the dialog's
            return len(self.screen_stack) == 1
        fault = self.status and self.status.fault
        if (action == "skip" and not fault) or (action == "deny_fault" and not (fault and fault.samples)):
            return False
        return not (self.readonly and action in _STEERING)

    def action_pause(self) -> None:
        state, client = self.status and self.status.state, self.connection.client
        if state is None:  # this server does not say, but a run that trains sends points
            state = "training" if time.monotonic() - self.record.heard < 2 else "paused"
        self.steer("Resume", client.resume) if state in ("paused", "suspended", "fault") else self.steer(
            "Pause", client.pause
        )

    def action_skip(self) -> None:
        self.steer("Skip the batch", partial(self.connection.client.resume, skip=True))

    def action_deny_fault(self) -> None:
        if self.status and self.status.fault:
            deny = partial(self.connection.client.deny, self.status.fault.samples)
            self.steer(
                "Deny the samples at fault", deny, applied=lambda _: self.steer("Resume", self.connection.client.resume)
            )

    def action_step(self, steps: int = 1) -> None:
        self.steer(
            "Step" if steps == 1 else f"{steps:,} steps", partial(self.connection.client.step, steps), slow=steps > 1
        )

    def action_steps(self) -> None:
        self.push_screen(
            Prompt("Step", "How many steps? The run then stays paused.", one_whole_number, self.action_step)
        )

    def action_evaluate(self) -> None:
        self.steer("Evaluate", self.connection.client.evaluate, slow=True)

    def action_undo(self) -> None:
        self.steer("Undo", partial(self.connection.client.undo, yes=True), preview=True, slow=True)

    def action_try(self) -> None:
        self.trials.ask()

    def show_suspects(self) -> None:
        self.action_pane(2)
        assert isinstance(self.pane, DataPane)
        self.pane.action_suspects()

    def action_checkpoint(self) -> None:
        self.steer("Save a checkpoint", self.connection.client.checkpoint)

    # Getting around

    def action_pane(self, number: int) -> None:
        self._focused[self.pane] = self.screen.focused if self.pane in self._focused else None
        self.pane = self.panes[number]
        if (latest := self.notice.latest) and latest.kind != "pending" and latest.text != self._welcome:
            self.notice.clear()
        for pane in self.panes:
            pane.display = pane is self.pane
        self.screen.set_focus(self._focused.setdefault(self.pane, None) or self._panels()[0])
        self._tabs.redraw()
        self._update(routine=False)

    def _panels(self) -> list[Widget]:
        return [widget for widget in self.pane.walk_children(Widget) if widget.can_focus and widget.display]

    def action_panel(self, by: int) -> None:
        """Past a pane's last panel comes the next pane."""
        panels = self._panels()
        place = panels.index(self.focused) + by if self.focused in panels else 0
        if place not in range(len(panels)):
            self.action_pane((self.panes.index(self.pane) + by) % len(self.panes))
            panels, place = self._panels(), min(by - 1, 0) // 2
        self.screen.set_focus(panels[place])

    def action_light(self) -> None:
        self.theme = "textual-light" if self.current_theme.dark else "textual-dark"

    def action_view_notice(self) -> None:
        if notices := self.notice.notices():
            self.push_screen(Dialog("Notice", "\n\n".join(notice.text for notice in notices)))

    def get_key_display(self, binding: Binding) -> str:
        return binding.key_display or help.key_name(binding.key)

    def _usable(self, owner: "Pane | Dashboard") -> list[Binding]:
        steering = owner.STEERING if isinstance(owner, Pane) else _STEERING
        listed = [binding for binding in owner.BINDINGS if isinstance(binding, Binding)]
        return [b for b in listed if not (self.readonly and b.action.partition("(")[0] in steering)]

    def action_help(self) -> None:
        sections = [help.section(pane.TITLE, pane.ABOUT, self._usable(pane)) for pane in self.panes]
        here = sections.pop(self.panes.index(self.pane))
        everywhere = help.section("Everywhere", "", self._usable(self))
        tables = help.section("Tables", "Click a column's title to sort by it.", Grid.BINDINGS)
        self.push_screen(Dialog("Keys (↑↓ scroll)", Text("\n").join([here, everywhere, tables, *sections])))

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        more = dict(self.pane.more_commands())
        for node, binding, *_ in {b.binding.action: b for b in reversed(screen.active_bindings.values())}.values():
            if (
                node in (self, self.pane)
                and help.meaning(binding)
                and not binding.action.startswith(("operate", "command_"))
            ):
                key = f"Key: {help.key_name(binding.key)}"
                yield SystemCommand(help.meaning(binding), key, partial(self.run_action, binding.action, node))
        for title, run in more.items():
            yield SystemCommand(title, self.pane.TITLE, run)
        yield SystemCommand("Choose a theme", "", self.action_change_theme)
