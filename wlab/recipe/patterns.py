"""Regular expressions for the start of parameters' names."""

import re
import warnings
from collections.abc import Iterable

from wlab.errors import Refused

MAX_LENGTH = 1000
MAX_REPEATS = 4  # in one alternative. With these limits no pattern holds up training while it is matched


def compiled(pattern: str) -> re.Pattern[str]:
    signs = re.sub(r"\\.|\[\^?.[^\]]*\]", "x", pattern[:MAX_LENGTH])
    repeats = max(len(re.findall(r"[*+{]", part)) for part in signs.split("|"))
    if len(pattern) > MAX_LENGTH or repeats > MAX_REPEATS or re.search(r"\)[*+{]", signs):
        raise Refused(
            f"The pattern {pattern[:60]!r} could take very long to match. Use at most {MAX_LENGTH:,} characters and "
            f"{MAX_REPEATS} repeats, and repeat no group.",
            code="limit_exceeded",
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise Refused(
            f"{pattern[:60]!r} is not a regular expression: {error}. Write .* for any text.", code="invalid_value"
        ) from None


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """A name also counts with TensorFlow's slashes in place of its dots."""
    match = compiled(pattern).match
    return [name for name in names if match(name) or match(name.replace(".", "/"))]


def hint(pattern: str, names: list[str]) -> str:
    """For a pattern that matches nothing."""
    if inside := next((name for name in names if compiled(pattern).search(name)), None):
        return f"It must match from the start of a name: .*{pattern} would match {inside}."
    return f"The names are {', '.join(names[:6])}{', ...' if len(names) > 6 else '.'}"
