"""Sizes in bytes, as users write them."""

import re

from wlab.errors import UsageError

_MAX = 2**62


def parse_size(size: int | str | None, name: str) -> int | None:
    """Read a number of bytes, or a text such as 500M or 1.5GiB. The units are powers of 1024."""
    if size is None:
        return None
    found = re.fullmatch(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*(?:([kmgt])i?)?b?\s*", str(size), re.IGNORECASE)
    if not found:
        raise UsageError(f"{name} must be a size such as 500M or 20G, not {size!r:.40}.", code="invalid_value")
    return min(_MAX, int(float(found[1]) * 1024 ** " kmgt".index((found[2] or " ").lower())))


def byte_size(size: float) -> str:
    if size < 2**20:
        return f"{size / 2**10:,.0f} KiB"
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
