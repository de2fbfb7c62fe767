"""Tells the user's stack frames from those of wlab, torch and Python."""

import os
import re
import sys
import sysconfig
import traceback
from functools import cache

PACKAGE = os.path.dirname(__file__) + os.sep


@cache
def is_users(filename: str) -> bool:
    if filename.startswith(PACKAGE):
        return filename.startswith(PACKAGE + "examples")
    torch = sys.modules.get("torch")
    if filename.startswith("<") or (torch and filename.startswith(torch.__path__[0] + os.sep)):
        return False
    return "-packages" in filename or not filename.startswith(sysconfig.get_path("stdlib"))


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
