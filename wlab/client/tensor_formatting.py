"""Formats a tensor's summary and a graph's nodes as text."""

import math
from collections.abc import Mapping
from typing import Any

from wlab.client.results import Node

_ROWS = 8
_COLUMNS = 8


def shapes(node: Node) -> str:
    return ", ".join("x".join("N" if n < 0 else str(n) for n in output.shape) or "scalar" for output in node.outputs)


def tensor_lines(found: Mapping[str, Any], width: int = 80) -> list[str]:
    """`found` has the keys of `wlab.arrays.summary`."""
    shape = found["shape"]
    size = math.prod(found["shape"])
    counts = ", ".join(
        f"{found[key]:,} {word}" for key, word in (("nan", "NaN"), ("inf", "infinite"), ("zeros", "zero"))
    )
    lines = [f"{found['dtype']} {list(shape)}: {counts}"]
    if found["min"] is not None:
        lines.append("  ".join(f"{key} {found[key]:.5g}" for key in ("min", "max", "mean", "std")))
    if found["histogram"] and found["min"] < found["max"]:
        tallest = max(found["histogram"])
        repeat = max(1, min(3, (width - 24) // len(found["histogram"])))
        bars = "".join(" ▁▂▃▄▅▆▇█"[math.ceil(8 * n / tallest)] * repeat for n in found["histogram"])
        lines.append(f"{found['min']:.3g} |{bars}| {found['max']:.3g}")
    values = found["values"]
    row = max(1, shape[-1] if shape else 1)
    columns = max(1, min(_COLUMNS, (width - 4) // 11))
    stride, taken = (columns, columns) if len(shape) < 2 else (row, min(row, columns))
    starts = range(0, len(values), stride)[:_ROWS]
    ellipsis = " ..." if taken < stride else ""
    for start in starts:
        lines.append(" ".join(f"{v:>10.4g}" for v in values[start : start + taken]) + ellipsis)
    if len(starts) * stride < size:
        lines.append("       ...")
    return lines
