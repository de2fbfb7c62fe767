"""Builds a line of styled text. It needs no Textual, so that the commands can draw charts too."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wlab.text import Line


def runs(text: str, codes: NDArray[Any], names: Sequence[str]) -> Line:
    """Build a line from one character for each cell and, in `codes`, the index of each cell's style."""
    edges = [0, *(np.flatnonzero(np.diff(codes)) + 1).tolist(), len(text)]
    return [(text[a:b], names[codes[a]]) for a, b in zip(edges, edges[1:]) if a < b]  # noqa: RUF007
