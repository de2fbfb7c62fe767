"""Reads a recipe file as text."""

import json
import os

from wlab.errors import Refused, UsageError

MAX_BYTES = 2**20  # a whole pipeline has a few thousand


def read(path: str | os.PathLike[str]) -> str:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and with any line endings."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(
            f"Cannot read {path}: {error.strerror}. Give the path of a recipe.", code="file_unreadable"
        ) from None
    if len(data) > MAX_BYTES:
        raise Refused(
            f"{path} is larger than the limit of 1 MiB. Give the recipe alone, in text format or JSON.",
            code="limit_exceeded",
        )
    text = data.decode(json.detect_encoding(data), errors="replace")  # comments may be in any encoding
    return text.replace("\r\n", "\n").replace("\r", "\n")
