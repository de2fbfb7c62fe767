"""Matches regular expressions against the start of parameter names."""

import re
import warnings
from collections.abc import Iterable

from wlab.errors import Refused

MAX_LENGTH = 1000
MAX_REPEATS = 4  # in one alternative. With these limits matching cannot stall training


def compiled(pattern: str) -> re.Pattern[str]:
    # Escapes and character classes become a plain letter, so that only real operators are counted.
    operators = re.sub(r"\\.|\[\^?.[^\]]*\]", "x", pattern[:MAX_LENGTH])
    repeats = max(len(re.findall(r"[*+{]", part)) for part in operators.split("|"))
    if len(pattern) > MAX_LENGTH or repeats > MAX_REPEATS or re.search(r"\)[*+{]", operators):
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
    """The names that the pattern matches, written with dots or with TensorFlow's slashes."""
    match = compiled(pattern).match
    return [name for name in names if match(name) or match(name.replace(".", "/"))]


def hint(pattern: str, names: list[str]) -> str:
    """Advice for a pattern that matches no name."""
    if inside := next((name for name in names if compiled(pattern).search(name)), None):
        return f"It must match from the start of a name: .*{pattern} would match {inside}."
    return f"The names are {', '.join(names[:6])}{', ...' if len(names) > 6 else '.'}"
