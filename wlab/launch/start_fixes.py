"""The file of fixes that a run is started with, by --fixes or by `attach(fixes=...)`."""

import hashlib
import os
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from wlab.client import fixes_file
from wlab.engine.control.run import Run
from wlab.engine.edits import changes
from wlab.engine.edits.requests import Edit, Fix, Fixes
from wlab.engine.training.state import State
from wlab.errors import WlabError

_MAX_STEPS = 100  # that a script gets to show where it keeps its labels


def read(path: str | os.PathLike[str] | None) -> Fixes | None:
    return None if path is None else Fixes([Fix(*fix) for fix in fixes_file.read(Path(path).expanduser())])


def apply(run: Run, fixes: Fixes) -> None:
    """Ahead of the first step, or as soon after it as a script has shown its classes.

    A resumed run that has had this file keeps what was edited since.
    """
    history, state = run.history, run.state
    digest, last_step = hashlib.sha256(repr(fixes).encode()).hexdigest(), state.step + _MAX_STEPS
    if history.database.meta().get("fixes") == digest:
        return

    def attempt() -> None:
        run.submit(Edit(fixes)).add_done_callback(report)

    def report(done: Future[Any]) -> None:
        error = done.exception()
        if isinstance(error, WlabError) and error.code == "not_enough_data" and state.step < last_step:
            run.boundary.after_next_step = attempt
        elif error:
            history.log("warning", f"The fixes were not applied. {error}")
        else:
            history.database.set_meta_soon({"fixes": digest})
            for note in done.result().notes:
                history.log("warning", note)

    attempt()


def check(state: State, fixes: Fixes) -> None:
    """A model file's run refuses to start with fixes that it could not apply."""
    if not state.task.observed:
        changes.resolve(state, fixes)
