"""What `wlab serve` shows: a summary, then the event log, under a live progress line if there is a terminal."""

import json
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import IO

from rich.console import Console
from rich.live import Live
from rich.text import Text

from wlab.engine.control.status import Status, summary
from wlab.engine.data.dataset import DataSource
from wlab.launch.model_run import Launched
from wlab.protocol import DEFAULT_HOST, DEFAULT_PORT
from wlab.recipe import optimizer_choice
from wlab.server.grpc_server import GrpcServer
from wlab.storage.metrics_log import Event
from wlab.text import code_of, count, event_line, listed, printable

_REFRESH_SECONDS = 0.5
_PLAIN_SECONDS = 10.0
_STYLES = {"fault": "bold red", "warning": "yellow", "hit": "bold yellow", "edit": "cyan", "checkpoint": "dim"}


def describe(launched: Launched, host: GrpcServer) -> dict[str, str]:
    """The start-up summary: what was found, and under which name."""
    run, file, names = launched.run, launched.file, launched.file.names
    state, settings = run.state, run.state.settings

    def named(part: str, what: str) -> str:
        return f"{what}, from `{names[part]}`" if part in names else what

    def data(part: str, source: DataSource) -> str:
        size = source.stream or count(source.size, "sample")
        return named(part, size + (f", {count(source.workers, 'worker')}" if source.workers else ""))

    network, optimizer = state.network, type(state.optimizers.own).__name__
    size = f"{count(len(network.layers), 'layer')}, {count(network.count_parameters(), 'parameter')}"
    rows = {
        "run": f"{settings.name}, {'resumed' if launched.resumed else 'new'}, in {run.editor.database.folder.path}",
        "model": named("model", f"{type(network.model).__name__}, {size}"),
        "train": data("train_data", state.train.source),
        "eval": data("eval_data", state.samples["eval"].source) if "eval" in state.samples else "none",
        "loss": named("step" if file.step else "loss", state.task.loss_name),
    }
    own = [named("optimizer", f"{optimizer}{'' if file.optimizer else ' (default)'}")] * state.schedule.own_trains
    rows["optimizer"] = "; ".join(own + [optimizer_choice.title(group) for group in state.optimizers.groups])
    if recipe := state.active_recipe.recipe:
        rows["recipe"] = f"{listed(list(recipe.fields)) or 'the defaults'}; see `wlab config show`"
    if curve := optimizer_choice.curve_of(state.schedule.lead):
        rows["schedule"] = str(curve)
    if file.scheduler is not None and state.schedule.own_trains:
        rows["scheduler"] = named("scheduler", f"{type(file.scheduler).__name__}, each {state.schedule.interval}")
    if file.metrics:
        rows["metrics"] = ", ".join(file.metrics)
    rows["settings"] = (
        f"lr {state.schedule.rate:.4g}, batch size {settings.batch_size}, seed {state.seed}, on {network.device}"
    )
    flag = "" if host.address == f"{DEFAULT_HOST}:{DEFAULT_PORT}" else f" --server {host.address}"
    rows["serving"] = " with ".join(filter(None, [host.address, " and ".join(host.protection)]))
    rows["try"] = f"`wlab status{flag}` in another terminal. Ctrl-C here saves and exits."
    if run.rank_sync:
        rows["settings"] += f", on {run.rank_sync.control_group.size} ranks"
    if state.rewinds:
        return rows
    rows["model"] = f"{type(file.model).__name__}, {size if network.layers else 'with no layers in reach'}"
    rows["optimizer"] = f"{type(file.optimizer).__name__}, lr {state.schedule.rate:.4g}"
    rows["try"] = f"`wlab status{flag}` in another terminal, which also says what this run does not offer."
    return {label: text for label, text in rows.items() if label not in ("eval", "loss", "settings")}


def progress(now: Status) -> str:
    limit = "" if now.settings.limit is None else f" of {now.settings.limit:,}"
    speed = f", {now.samples_per_second:,.0f} samples/s" if now.samples_per_second else ""
    shown = ("train-loss", "eval-acc" if "eval-acc" in now.metrics else "eval-loss")
    metrics = summary({name: now.metrics[name] for name in shown if name in now.metrics})
    return f"{now.state}: step {now.step:,}{limit}{speed}{', ' if metrics else ''}{metrics}"


class Display:
    """Polls the run from a thread of its own, so that a slow terminal never holds up a step."""

    def __init__(
        self, launched: Launched, host: GrpcServer, json_out: IO[str] | None, remarks: Sequence[str] = ()
    ) -> None:
        self._run, self._json = launched.run, json_out
        self._address = host.address
        self._rows = describe(launched, host)
        self._guest = not self._run.state.rewinds  # the terminal is that of the user's own loop
        notes = [note for note in self._run.notes if not (self._guest and code_of(note) == "unsupported_by_run")]
        self._notes = [*launched.remarks, *notes, *remarks]
        self._cursor = launched.first_event - 1
        self._console = Console(file=sys.stderr, highlight=False, markup=False, emoji=False)
        self._terminal = sys.stderr.isatty() and not self._console.is_dumb_terminal and json_out is None
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._show, name="wlab-display", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._done.set()
        self._thread.join(5)

    def _show(self) -> None:
        with suppress(OSError):  # the terminal or the pipe has gone, which is no reason to stop training
            if self._json:
                self._emit({"kind": "serving", "address": self._address, "summary": self._rows, "notes": self._notes})
            for label, text in self._rows.items():
                self._line(f"{label:<10} {text}", label=len(label))
            for note in self._notes:
                self._line(note, "yellow")
            if self._terminal and not self._guest:
                with Live(console=self._console, auto_refresh=False, transient=True) as live:
                    self._follow(live)
            else:
                self._follow(None)

    def _follow(self, live: Live | None) -> None:
        due, ended, warned = time.monotonic() + _PLAIN_SECONDS, False, False
        while not ended:
            ended = self._done.wait(_REFRESH_SECONDS)
            while events := self._run.history.events_after(self._cursor):
                self._cursor = events[-1].id
                for event in events:
                    self._event(event)
            now = self._run.status
            if self._guest:
                continue
            if self._run.stopping and not ended and not warned and now.state != "stopped":
                warned = True
                self._line("Saving after this step. Another Ctrl-C quits without saving.", "yellow")
            if live:
                style = "bold red" if now.fault else "bold"
                live.update(Text(printable(progress(now)), style, no_wrap=True, overflow="ellipsis"), refresh=True)
            elif now.state in ("training", "recovering") and time.monotonic() > due:
                due = time.monotonic() + _PLAIN_SECONDS
                self._line(f"{time.strftime('%H:%M:%S')}  {progress(now)}")

    def _event(self, event: Event) -> None:
        if self._json:
            self._emit({name: value for name, value in event._asdict().items() if name != "age"})
        elif not (self._guest and event.kind in ("eval", "checkpoint")):
            self._line(event_line(event.time, event.step, event.kind, event.message), _STYLES.get(event.kind, ""))

    def _emit(self, document: dict[str, object]) -> None:
        print(json.dumps(document), file=self._json, flush=True)

    def _line(self, text: str, style: str = "", label: int = 0) -> None:
        text = printable(text, lines=True)
        if self._terminal:
            styled = Text(text, style)
            styled.stylize("bold", 0, label)
            self._console.print(styled)
        else:
            print(text, file=self._console.file, flush=True)  # an export redirects sys.stderr for a while
