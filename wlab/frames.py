"""Tells the user's stack frames from those of wlab, torch and Python."""

import linecache
import os
import re
import sys
import sysconfig
import traceback
from functools import cache
from types import FrameType
from typing import NamedTuple

PACKAGE = os.path.dirname(__file__) + os.sep


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line)


@cache
def is_users(filename: str) -> bool:
    if filename.startswith(PACKAGE):
        return filename.startswith(PACKAGE + "examples")
    torch = sys.modules.get("torch")
    if filename.startswith("<") or (torch and filename.startswith(torch.__path__[0] + os.sep)):
        return False
    return "-packages" in filename or not filename.startswith(sysconfig.get_path("stdlib"))


def is_scripts(filename: str) -> bool:
    """It is the user's own, and not a library's."""
    return is_users(filename) and "-packages" not in filename


def script_frame(*, or_library: bool = False) -> FrameType | None:
    """The innermost frame of the user's own code. With `or_library`, that of any library but torch counts too."""
    frame: FrameType | None = sys._getframe()
    is_wanted = is_users if or_library else is_scripts
    while frame and not is_wanted(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def here() -> Place | None:
    frame = script_frame()
    return frame and Place(frame.f_code.co_filename, frame.f_lineno)


def user_files() -> list[str]:
    """The user's own files on the stack, from the innermost out."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    return list(filter(is_scripts, dict.fromkeys(files)))


def headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def out_of_memory(error: BaseException) -> bool:
    """On the CPU, torch raises a plain RuntimeError, which only its message tells from any other."""
    if isinstance(error, RuntimeError):
        return bool(re.search("allocate memory|out of memory|bad_alloc", str(error)))
    return isinstance(error, MemoryError)


def user_frames(error: BaseException) -> str:
    """The traceback, without the frames that the user cannot change."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users(f.filename)]
    return "".join(traceback.format_list(frames[-20:])).rstrip()


def describe(error: BaseException) -> str:
    """The user's frames, then the error."""
    return f"{user_frames(error)}\n{''.join(traceback.format_exception_only(error)).rstrip()}".lstrip("\n")


def user_line(error: BaseException | None = None) -> str:
    """` at file.py:12` for the user's innermost frame, of an error or of the current stack; empty if there is none."""
    stack = reversed(list(traceback.walk_tb(error.__traceback__))) if error else traceback.walk_stack(sys._getframe())
    for frame, line in stack:
        if frame.f_code.co_name == "trace" and frame.f_code.co_filename.startswith(PACKAGE):
            break  # the frames further out called wlab, and are not the model's
        if is_users(frame.f_code.co_filename):
            return f" at {os.path.basename(frame.f_code.co_filename)}:{line}"
    return ""
