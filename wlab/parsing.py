"""Ids, numbers and settings as people type them."""

import json
import math
import re
import struct
from typing import Any

from wlab.errors import UsageError
from wlab.text import suggest

MAX_IDS = 10_000_000
SETTINGS = ("lr", "lr-scale", "batch-size", "eval-every", "checkpoint-every", "steps-left", "name")
_SETTING_ALIASES = {"learning-rate": "lr", "experiment-name": "name", "training-left": "steps-left"}


def parse_ids(text: str) -> list[int]:
    return [i for run in parse_ranges(text) for i in run]


def parse_ranges(text: str) -> list[range]:
    """`1,2,8-15`, in the order given. Spaces and line breaks separate too, and a range includes both ends."""
    ranges: list[range] = []
    total = 0
    for item in re.sub(r"(?<=\d)(?:\s*-\s+|-)(?=\d)", "-", text.strip("[] \r\n\t\ufeff")).replace(",", " ").split():
        match = re.fullmatch(r"(-?[0-9]{1,18})|([0-9]{1,18})-([0-9]{1,18})", item)
        if not match:
            raise UsageError(f"{item[:40]!r} is not an id or a range. Write ids like 1,2,8-15.", code="invalid_value")
        first, last = int(match[1] or match[2]), int(match[1] or match[3])
        if last < first:
            raise UsageError(f"The range {item} runs backwards. Write {last}-{first}.", code="invalid_value")
        total += last - first + 1
        if total > MAX_IDS:
            raise UsageError(f"{item} makes more than {MAX_IDS:,} ids. Use --where for so many.", code="limit_exceeded")
        ranges.append(range(first, last + 1))
    return ranges


def parse_numbers(text: str) -> list[float]:
    """Numbers with commas or spaces between them."""
    values = []
    for item in re.sub(r"[\[\],;]", " ", text).split():
        try:
            values.append(float(item))
        except ValueError:
            raise UsageError(
                f"{item[:40]!r} is not a number. Give numbers like 0.5,-1, or a .npy file.", code="invalid_value"
            ) from None
    return values


def shortest_decimal(value: float) -> float:
    """The number that was meant by a 32-bit float in a message: 0.02, not 0.019999999552965164."""
    guesses = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next((g for g in guesses if abs(g) < 3.4e38 and struct.pack("f", g) == struct.pack("f", value)), value)


def parse_rows(text: str) -> list[Any]:
    """Like `parse_numbers`, but rows in brackets stay rows, so that their shape can be checked."""
    numbers = parse_numbers(text)
    try:
        rows = json.loads(text)
    except (ValueError, RecursionError):
        return numbers
    return rows if len(shape_of(rows)) > 1 else numbers


def shape_of(values: Any) -> list[int]:
    """Of an array, or of nested lists. It is empty if their lengths differ."""
    if hasattr(values, "shape"):
        return list(values.shape)
    if not isinstance(values, list | tuple) or not values:
        return []
    if isinstance(values[0], int | float):
        return [len(values)]
    first, *others = map(shape_of, values)
    return [len(values), *first] if first and all(other == first for other in others) else []


def parse_share(given: str | float, option: str) -> float:
    """`33%` or 0.33. It is above 0 and below 1."""
    text = str(given).strip()
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not 0 < share < 1:
        example = f"{text}%" if 1 < share < 100 and not text.endswith("%") else "33%"
        raise UsageError(
            f"{option} takes a share above 0% and below 100%, as in {example}, and not {text[:40]!r}.",
            code="invalid_value",
        )
    return share


def parse_share_or_count(given: str | float, option: str) -> float | int:
    """A whole number is a count."""
    text = str(given).strip()
    return int(text) if re.fullmatch(r"[1-9][0-9]{0,9}", text) else parse_share(text, option)


def parse_settings(pairs: list[str]) -> dict[str, Any]:
    """`lr=3e-4 batch-size=128`, as arguments for `Client.set`."""
    settings: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        key = key.lower().replace("_", "-")
        key = _SETTING_ALIASES.get(key, key)
        if tag := re.fullmatch(r"lr\.([0-9]{1,9})", key):
            if int(tag[1]) in settings.setdefault("tags", {}):
                raise UsageError(f"{key} is given twice. Give it once.", code="conflicting_options")
            settings["tags"][int(tag[1])] = _setting(key, text)
            continue
        if key not in SETTINGS:
            raise UsageError(f"There is no setting {key!r}. {suggest(key, SETTINGS)}", code="no_such_setting")
        if not equals:
            raise UsageError(
                f"{key} needs a value, with no spaces around the '=': {key}=VALUE.", code="missing_argument"
            )
        if key.replace("-", "_") in settings:
            raise UsageError(f"{key} is given twice. Give it once.", code="conflicting_options")
        settings[key.replace("-", "_")] = _setting(key, text)
    return settings


def _setting(key: str, text: str) -> str | float:
    if key == "name":
        return text
    if text.lower() in ("none", "off") and key in ("steps-left", "eval-every", "checkpoint-every"):
        return -1 if key == "steps-left" else 0
    try:
        number = float(text)
    except ValueError:
        raise UsageError(f"{key} must be a number, not {text!r}.", code="invalid_value") from None
    if key.startswith("lr"):
        return number
    if not number.is_integer() or abs(number) > 2**53:
        raise UsageError(f"{key} must be a whole number below 2**53, not {text!r}.", code="invalid_value")
    return int(number)
