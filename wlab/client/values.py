"""The values of an override, typed out or in a .npy file."""

from typing import Any

from wlab.errors import UsageError
from wlab.parsing import parse_rows


def parse_values(text: str) -> list[Any]:
    """Numbers, or nested rows of them."""
    return _read_npy(text) if text.lower().endswith(".npy") else parse_rows(text)


def _read_npy(path: str) -> list[Any]:
    import numpy as np

    from wlab.protocol import MAX_REQUEST_BYTES

    try:
        array = np.lib.format.open_memmap(path, mode="r")  # mapped, so that its size is known before it is read
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", code="file_unreadable") from None
    except (ValueError, EOFError) as error:
        raise UsageError(f"{path} is not a .npy file of numbers: {error}", code="invalid_value") from None
    if array.dtype.kind not in "biuf" or array.size * 8 >= MAX_REQUEST_BYTES:
        limit = MAX_REQUEST_BYTES // 8
        raise UsageError(
            f"{path} holds {array.size:,} values of type {array.dtype}. Give under {limit:,} real numbers.",
            code="limit_exceeded",
        )
    rows: list[Any] = np.atleast_1d(array).astype(np.float64).tolist()
    return rows
