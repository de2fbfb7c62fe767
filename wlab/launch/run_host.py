"""The one start-up of `wlab serve`, `wlab run` and `wlab.attach`.

1. `RunHost(...)` takes the port and the run folder, so that a clash shows before any work is done.
2. The caller builds the state: `model_run.py` from a model file, and `own_loop.py` from a script's objects.
3. `open` starts a new run with that state, or resumes the one in the folder.
4. `serve` starts to answer requests, and to print the event log.
"""

import gc
import os
import shlex
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import IO, Any

from wlab import live_runs
from wlab.engine.control import capabilities
from wlab.engine.control.commands import AddRule
from wlab.engine.control.run import Run
from wlab.engine.distributed.control_group import ControlGroup
from wlab.engine.edits.requests import Fixes
from wlab.engine.edits.settings import MAX_NAME
from wlab.engine.history.run_history import RunHistory
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.launch import description, fingerprints, start_fixes, start_rules, start_sources
from wlab.launch.console import Display, server_rows
from wlab.server.grpc_server import GrpcServer
from wlab.server.port import Access
from wlab.server.tensorboard import TensorBoardWriter, require_tensorboard
from wlab.storage import checkpoint_index
from wlab.storage.database import DatabaseReader
from wlab.storage.run_folder import Folder
from wlab.storage.writer import Database


@dataclass
class Origin:
    """What a run is started from."""

    file: Path  # the model file, or the script
    fingerprint: dict[str, Any]
    first_event: str  # of a new run's log
    exact: bool = False
    notes: list[str] = field(default_factory=list)  # for `wlab status`
    meta: dict[str, Any] = field(default_factory=dict)  # more for a new run's `meta` table


def name_from(text: str) -> str:
    return text.encode(errors="replace").decode()[:MAX_NAME] or "run"


def _folder_unless_in_use(path: Path) -> Folder | None:
    try:
        return Folder(path)
    except Refused as error:
        if error.code != "run_folder_in_use":
            raise
        return None


class RunHost:
    """Holds a run's port and folder until `close`. Nothing in the folder changes before `open`."""

    run: Run

    def __init__(
        self,
        run_dir: Path,
        access: Access | None,
        *,
        fresh: bool,
        resume: bool,
        may_start: bool = False,
        tensorboard: bool = False,
        token: str | None = None,
        script: Path,
        may_change_port: bool = False,
        may_change_folder: bool = False,
        port_changed: bool = False,
        disk_budget: int | None = None,
    ) -> None:
        """With `fresh`, an earlier run is moved aside. With `resume`, there must be one unless `may_start` is set,
        and its model file may have changed.

        Without `access` there is no server, and the run is temporary, as in a replay.
        `may_change_port` and `may_change_folder` are for defaults that the user did not ask for. If one is in use, the
        run takes another, and a remark says so.
        """
        self._resume, self._tensorboard = resume, tensorboard
        self._fresh, self._disk_budget = fresh, disk_budget
        self._database: Database | None = None
        self._server: GrpcServer | None = None
        self.port_changed = port_changed  # from the default, which was taken
        self.earlier: dict[str, Any] = {}  # the `meta` table of the run that will be resumed
        self.remarks: list[str] = []  # about this start, for the console
        if tensorboard:
            require_tensorboard()
        with ExitStack() as stack:
            self._storage = stack.enter_context(ExitStack())  # closed last, since requests read from it
            if access:
                self._server = self._take_port(access, token, may_change=may_change_port)
                stack.callback(self._server.stop)
            self._folder = self._take_folder(run_dir, may_change=may_change_folder and not resume)
            self._storage.callback(self._folder.close, tidy=True)
            if self.folder.has_run and not fresh:
                self.earlier = checkpoint_index.examine(self.folder.path)
            if resume and not (self.earlier or may_start):
                raise Refused(
                    f"There is no run to resume in {self.folder.path}. Start without resuming.", code="no_such_run"
                )
            self._entry = self._record_as_live(script) if access else None
            if self._entry:
                stack.callback(self._entry.close)
            self._stack = stack.pop_all()

    def _take_port(self, access: Access, token: str | None, *, may_change: bool) -> GrpcServer:
        try:
            return GrpcServer(access, token)
        except Refused as error:
            # Of two runs that start together, the slower may find the port free and then fail to listen on it.
            if not may_change or error.code not in ("port_taken", "cannot_listen"):
                raise
        server = GrpcServer(replace(access, port=0), token)
        self.port_changed = True
        self.remarks.append(
            f"Port {access.port} is taken, so this run serves on {server.address}. "
            f"Give each command `--server {server.address}`, or set WLAB_SERVER to that address."
        )
        return server

    def _take_folder(self, path: Path, *, may_change: bool) -> Folder:
        if not may_change:
            return Folder(path)
        folder = _folder_unless_in_use(path)
        others = (path.with_name(f"{path.name}-{number}") for number in count(2))
        while folder is None:
            other = next(others)
            if not os.path.lexists(other) and (folder := _folder_unless_in_use(other)):
                self.remarks.append(
                    f"Another live run is using {path}, so this run is in {other}. "
                    f"To resume it later, give `--run-dir {shlex.quote(str(other))}`."
                )
        return folder

    def _record_as_live(self, script: Path) -> live_runs.Entry:
        run = live_runs.LiveRun(
            name=name_from(self.folder.path.name),
            address=self.address,
            script=str(script.absolute()) if script.is_file() else "no script file",
            folder=str(self.folder.path),
            moved=self.port_changed,
        )
        entry = live_runs.Entry(run)
        live_runs.remember_folder(run.folder)
        if self.port_changed and not entry.recorded:
            self.remarks.append(
                "wlab cannot write its record of live runs, so a command without --server goes to the default port, "
                "and not to this run. Set XDG_STATE_HOME to a folder that you can write."
            )
        return entry

    @property
    def address(self) -> str:
        assert self._server
        return self._server.address

    @property
    def folder(self) -> Folder:
        """Where the run is now."""
        return self._database.folder if self._database else self._folder

    @property
    def knows_origin(self) -> bool:
        """Whether there is an earlier run that says what it was started from. A repair cannot always tell."""
        return "file" in self.earlier.get("fingerprint", {})

    def check_resumable(self, state: State, origin: Origin) -> None:
        if not self.earlier:
            return
        old = self.earlier["fingerprint"]
        if not self.knows_origin:  # then only the shapes in its first checkpoint can tell
            shapes = origin.fingerprint["shapes"]
            old = origin.fingerprint | {"shapes": {name: old["shapes"].get(name) or shapes[name] for name in shapes}}
        fingerprints.require_match(old, origin.fingerprint, self.folder, state, resume=self._resume)

    def open(
        self,
        state: State,
        origin: Origin,
        control_group: ControlGroup | None,
        *,
        paused: bool,
        unattended: bool = False,
        rules: Sequence[AddRule] = (),
        fixes: Fixes | None = None,
    ) -> Run:
        ranks = control_group.size if control_group else 1
        unsupported = capabilities.unsupported_by(state, ranks)
        if self.earlier:
            capabilities.require(unsupported, "restore")
            self.check_resumable(state, origin)
        else:
            start_rules.check(state, unsupported, rules, origin.file, None)
        self.remarks += start_sources.read(state)
        if fixes:
            start_fixes.check(state, fixes)
        if not self.folder.locate():
            self._folder = self.folder.successor()
            self._storage.callback(self._folder.close, tidy=True)
        if self.earlier:
            self._require_same_run()
        if self._fresh and self.folder.has_run:
            self.remarks.append(f"The earlier run is now in {self.folder.move_aside()}.")
        database = self._database = Database(self.folder)
        self._storage.callback(database.close)
        history = RunHistory(state, database, exact=origin.exact)
        history.checkpoints.budget = self._disk_budget
        self._first_event = history.metrics_log.last_event + 1
        self.run = Run(
            history, origin.notes, unsupported, paused=paused, unattended=unattended, control_group=control_group
        )
        self.run.is_temporary = self._server is None
        self.remarks += start_sources.store(history)
        if "replay" in unsupported:
            database.set_meta_soon({"no_replay": unsupported["replay"]})
        if self.earlier:
            self.run.resume_from_disk()
            start_rules.check(state, unsupported, rules, origin.file, history)
            database.set_meta({"fingerprint": origin.fingerprint})
            if not self.knows_origin:
                self.remarks.append("The repair could not tell the run's model file and seed, so they are not checked.")
                environment = fingerprints.environment(state.device, ranks)
                database.set_meta({"environment": environment, "file": str(origin.file.resolve())})
        else:
            self._start_new(history, origin, ranks)
        self.remarks += start_rules.store(history, rules)
        if fixes:
            start_fixes.apply(self.run, fixes)
        for warning in history.checkpoints.warnings:
            history.log("warning", warning)
        self._storage.callback(history.metrics_log.close)
        if entry := self._entry:
            entry.rename(state.settings.name)
            state.change_listeners.append(lambda _: entry.rename(state.settings.name))
        return self.run

    def _require_same_run(self) -> None:
        """Building the model can take minutes, in which the folder may have been replaced."""
        with closing(DatabaseReader.of(self.folder.path)) as reader:
            if reader.meta().get("id") != self.earlier["id"]:
                raise Refused(f"The run in {self.folder.path} was replaced just now.", code="run_folder_lost")

    def _start_new(self, history: RunHistory, origin: Origin, ranks: int) -> None:
        state = history.state
        meta = {
            "id": uuid.uuid4().hex,
            "fingerprint": origin.fingerprint,
            "flags": {},
            "environment": fingerprints.environment(state.device, ranks),
            "file": str(origin.file.resolve()),
        }
        history.database.set_meta(meta | description.of(state, origin.file) | origin.meta)
        history.metrics_log.record(state.step, 0, state.metrics)
        history.log("run", origin.first_event)
        if not self.run.is_temporary:
            history.checkpoints.save("start")
            history.checkpoints.return_memory()

    def start_server(self) -> None:
        assert self._server
        gc.collect()  # the imports and the trace have made a full collection due, which would fall into a step
        self._server.start(self.run)

    def serve(
        self, summary: dict[str, str], json_out: IO[str] | None, remarks: Sequence[str] = (), *, owns_terminal: bool
    ) -> None:
        """`summary` says what the run was built from. wlab does not own the terminal of a user's own loop."""
        assert self._server
        self.start_server()
        remarks = list(remarks)
        if self._tensorboard:
            writer = TensorBoardWriter(self.run)
            self._stack.callback(writer.stop)
            remarks.append(f"`tensorboard --logdir {writer.folder}` shows this run.")
        name = f"{self.run.state.settings.name}, {'resumed' if self.earlier else 'new'}, in {self.folder.path}"
        if active := [stored.text for stored in self.run.history.rules.all if stored.gave_up is None]:
            summary = summary | {"rules": "; ".join(active)}
        rows = {"run": name} | summary | server_rows(self._server, owns_terminal=owns_terminal)
        display = Display(
            self.run, self.address, rows, json_out, first_event=self._first_event, owns_terminal=owns_terminal
        )
        display.start(self.remarks, remarks)
        self._stack.callback(display.stop)

    def close(self) -> None:
        """Call this after the run is closed."""
        self._stack.close()
