"""Wording shared by the server and its clients."""

import sys
import time
from collections.abc import Iterable

Line = list[tuple[str, str]]  # pieces of text, each with the names of its styles


class Note(str):
    """A remark for the user that code needs to recognise. Code looks at `code`, and never at the words."""

    code: str

    def __new__(cls, text: str, code: str = "") -> "Note":
        note = super().__new__(cls, text)
        note.code = code
        return note


def code_of(note: str) -> str:
    return note.code if isinstance(note, Note) else ""


def printable(text: str, *, lines: bool = False) -> str:
    """Spell out control characters, so that a name cannot move the cursor or recolour a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or (lines and c == "\n") else repr(c)[1:-1] for c in text)


def say(message: str) -> None:
    """On standard error, among the lines of a user's script."""
    named = message if message.startswith("wlab ") else f"wlab: {message}"
    print(printable(named, lines=True), file=sys.stderr, flush=True)


def plural(number: int, noun: str) -> str:
    """The noun alone, in the form that goes with this number."""
    return noun if number == 1 else f"{noun}s"


def count(number: int, noun: str) -> str:
    return f"{number:,} {plural(number, noun)}"


def listed(names: list[str], most: int = 4) -> str:
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def ranges(ids: Iterable[int], most: int = 12) -> str:
    """Write ids as `1,2,8-15`, cut short after `most` items."""
    runs: list[list[int]] = []
    for i in sorted(set(ids)):
        if runs and runs[-1][1] == i - 1:
            runs[-1][1] = i
        elif len(runs) == most:
            return _join(runs) + ",..."
        else:
            runs.append([i, i])
    return _join(runs)


def ranges_to_end(ids: Iterable[int], most: int = 12) -> str:
    """The same at the end of a sentence, with its full stop unless the list ends in dots."""
    return ranges(ids, most).removesuffix(".") + "."


def _join(runs: list[list[int]]) -> str:
    parts = []
    for first, last in runs:
        if last - first > 1:
            parts.append(f"{first}-{last}")
        else:
            parts += map(str, range(first, last + 1))
    return ",".join(parts)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or lists them."""
    from difflib import get_close_matches

    known = list(known)
    if near := get_close_matches(word.lower(), known, n=1):
        return f"Did you mean {near[0]!r}?"
    return f"Choose from: {', '.join(known[:32])}{', ...' if len(known) > 32 else '.'}"


def title_of_finding(kind: str, place: str | None) -> str:
    title = kind.replace("_", " ").capitalize()
    return f"{title}, at {place}" if place else title


def finding_line(kind: str, place: str | None, evidence: str, advice: str) -> str:
    return f"{title_of_finding(kind, place)}. {evidence} {advice}"


def event_line(when: float, step: int | None, kind: str, message: str) -> str:
    place = "" if step is None else f"step {step:<7,} "
    return f"{time.strftime('%H:%M:%S', time.localtime(when))}  {place}{kind:<10} {message}"
