"""The variables of a script, from which `surgery/copies` looks for copies of the weights."""

import sys
from types import FrameType
from typing import Any

from wlab import frames


class ScriptVariables:
    """Call it on the training thread. It lists the variables of the user's frames, from the outermost in."""

    def __init__(self) -> None:
        # By id. They are kept for the checkpoint at exit, when the script's frames are gone.
        self._globals: dict[int, dict[str, Any]] = {}

    def __call__(self) -> list[tuple[str, object]]:
        stack = _user_frames()
        for frame in stack:
            if "-packages" not in frame.f_code.co_filename:  # a library keeps no model in its globals
                self._globals[id(frame.f_globals)] = frame.f_globals
        scopes = [*self._globals.values(), *(frame.f_locals for frame in stack)]
        found: dict[str, object] = {}
        for scope in scopes:
            for name, value in list(scope.items()):
                if name.startswith("__"):
                    continue
                while found.setdefault(name, value) is not value:  # another frame has a variable of this name
                    name += "'"
        return list(found.items())


def _user_frames() -> list[FrameType]:
    found = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if frames.is_users(frame.f_code.co_filename) or _is_interactive(frame):
            found.append(frame)
        frame = frame.f_back
    return found[::-1]


def _is_interactive(frame: FrameType) -> bool:
    """Code that was typed at a prompt or into a notebook has no file."""
    return frame.f_code.co_filename.startswith("<") and frame.f_globals.get("__name__") == "__main__"
