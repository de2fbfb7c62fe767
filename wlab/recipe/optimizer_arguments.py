"""Parses an optimizer as the user types it: a name or a file, followed by KEY=VALUE settings."""

import os
from collections.abc import Sequence
from typing import Any

from wlab.errors import UsageError
from wlab.recipe import files, optimizer_choice
from wlab.recipe.parsing import parse
from wlab.text import suggest


def settings_in(pairs: Sequence[str]) -> dict[str, str]:
    settings: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals or not value:
            raise UsageError(
                f"{pair[:60]!r} is not a setting. Write KEY=VALUE, with no spaces around the '='.", code="invalid_value"
            )
        if key in settings:
            raise UsageError(f"{key} is given twice. Give it once.", code="conflicting_options")
        settings[key] = value
    return settings


def optimizer(word: str | os.PathLike[str], settings: dict[str, str]) -> dict[str, Any]:
    """The `name` or the file's `text`, with the `settings`, checked as far as is possible without a run."""
    if isinstance(word, str) and optimizer_choice.known_name(word) and not set(word) & set("./~"):
        optimizer_choice.by_name(word, settings)
        return {"name": word, "settings": settings}
    if isinstance(word, str) and not os.path.exists(word) and not set(word) & set("./~"):
        raise UsageError(
            f"{word[:60]!r} is neither an optimizer nor a file. {suggest(word, optimizer_choice.NAMES)}",
            code="no_such_optimizer",
        )
    text = files.read(word)
    optimizer_choice.from_file(parse(text, str(word)), str(word), settings)
    return {"text": text, "settings": settings}
