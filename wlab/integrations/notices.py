"""What wlab has to tell the user about a script, and the guard that keeps wlab's own errors away from it."""

import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from wlab import frames
from wlab.engine.api import RankLost, Run
from wlab.errors import WlabError
from wlab.text import Note, say

T = TypeVar("T")


class Notices:
    def __init__(self, *, strict: bool) -> None:
        self.strict = strict
        self._run: Run | None = None
        self._notes: dict[str, Note] = {}  # by subject
        self._said: set[str] = set()
        self._off: set[str] = set()

    def use(self, run: Run | None) -> None:
        """From now on, notes go to this run's status and warnings to its log. None means that there is no run."""
        self._run = run
        if run:
            run.notes += self._notes.values()
        else:
            self._notes.clear()
            self._off.clear()

    def note(self, subject: str, note: Note | None) -> None:
        """Set what `wlab status` says about a subject, or with None take it back."""
        old = self._notes.get(subject)
        if old == note:
            return
        if note is None:
            del self._notes[subject]
        else:
            self._notes[subject] = note
        if self._run:  # a new list, since the server's threads read the old one
            others = [other for other in self._run.notes if other is not old]
            self._run.notes = [*others, note] if note else others

    def warn(self, message: str) -> None:
        if self._run:
            self._run.history.log("warning", message)
        else:
            say(message)

    def warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.warn(message)

    def attempt(self, feature: str, function: Callable[..., T], *args: Any) -> T | None:
        """Call wlab's own code for a feature that the run can do without. After an error, it is not called again."""
        if feature in self._off:
            return None
        try:
            return function(*args)
        except Exception as error:
            self.turn_off(feature, error)
            return None

    def turn_off(self, feature: str, error: Exception) -> None:
        if self.strict or isinstance(error, RankLost):
            raise error
        self._off.add(feature)
        message = f"wlab has turned off {feature}, and training goes on. {explain(error)}"
        self.note(feature, Note(message, "feature_off"))
        self.warn(message)


def explain(error: Exception) -> str:
    if isinstance(error, WlabError):
        return str(error)
    ours = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(frames.PACKAGE)]
    if not ours:
        return f"Its code raised {frames.headline(error)}."
    place = f"{ours[-1].filename.removeprefix(frames.PACKAGE)}:{ours[-1].lineno}"
    return f"Its code at {place} raised {frames.headline(error)}. With --strict, you get the traceback."
