"""Slices and summaries of a tensor's values, for the run's server and for `wlab debug` alike."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wlab.errors import Refused, UsageError

Columns = dict[str, NDArray[Any]]  # a table, by the names of its columns

BINS = 16
SHOWN = 256  # values in a summary


def parse_slice(text: str) -> tuple[Any, ...]:
    """Parse what goes between NumPy's brackets, such as `0, 2:5, ..., -1`."""
    if not text.strip():
        return ()
    items: list[Any] = []
    for word in text.strip().removeprefix("[").removesuffix("]").split(",")[:64]:
        parts = [part.strip() for part in word.split(":")]
        if parts == ["..."] and ... not in items:
            items.append(...)
        elif len(parts) > 3 or parts == [""] or not all(re.fullmatch(r"(-?[0-9]{1,18})?", part) for part in parts):
            raise UsageError(
                f"{word.strip()[:40]!r} is not an index or a range. Write a slice like 0,2:5,:.", code="invalid_value"
            )
        elif len(parts) == 3 and parts[2] and not int(parts[2]):
            raise UsageError(f"The range {word.strip()} has a step of 0. Give another step.", code="invalid_value")
        elif len(parts) == 1:
            items.append(int(parts[0]))
        else:
            items.append(slice(*(int(part) if part else None for part in parts)))
    return tuple(items)


def sliced(array: NDArray[Any], text: str) -> NDArray[Any]:
    try:
        return np.asarray(array[parse_slice(text)])
    except IndexError as error:
        raise Refused(
            f"The slice {text} does not fit the shape {list(array.shape)}: {error}.", code="invalid_value"
        ) from None


def summary(array: NDArray[Any]) -> dict[str, Any]:
    """The statistics and the histogram cover the finite values. Complex values count by their magnitudes."""
    values = (np.abs(array) if array.dtype.kind == "c" else array).astype(np.float64).ravel()
    finite = values[np.isfinite(values)]
    found = {
        "shape": list(array.shape),
        "dtype": array.dtype.name,
        "values": values[:SHOWN].tolist(),
        "nan": int(np.isnan(values).sum()),
        "inf": int(np.isinf(values).sum()),
        "zeros": int((values == 0).sum()),
        "histogram": [],
        "min": None,
        "max": None,
        "mean": None,
        "std": None,
    }
    if len(finite):
        low, high = float(finite.min()), float(finite.max())
        scale = max(-low, high) or 1.0  # so that nothing overflows
        unit = finite / scale
        bins = ((unit - low / scale) / (high / scale - low / scale or 1.0) * BINS).astype(np.int64).clip(0, BINS - 1)
        found |= {"min": low, "max": high, "mean": float(unit.mean() * scale), "std": float(unit.std() * scale)}
        found["histogram"] = np.bincount(bins, minlength=BINS).tolist()
    return found
