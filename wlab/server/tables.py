"""Filters, sorts and pages a table of columns, and encodes it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from wlab import sample_conditions, where
from wlab.arrays import Columns
from wlab.errors import Refused
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.sample_sources import Sources

MAX_ROWS = 2_000_000  # in one reply


def page(
    columns: Columns, query: pb.Query, names: sample_conditions.Names | None = None
) -> tuple[NDArray[Any], dict[str, Any]]:
    """A table of samples has `names`."""
    if query.offset < 0 or query.limit < 0:
        raise Refused(
            f"The offset and the limit must be 0 or more, not {min(query.offset, query.limit)}.",
            code="invalid_value",
        )
    condition: str | where.Condition | None = query.where if query.HasField("where") else None
    if names and condition is not None:
        condition, columns = sample_conditions.bind(query.where, columns, names, typed=query.typed)
    chosen = where.Selection(columns, condition, query.sort, query.descending)
    found = chosen.place_of(query.find) if query.HasField("find") else None
    sizes = {"total": len(columns["id"]), "matched": len(chosen.rows), "found": found}
    limit = min(query.limit or MAX_ROWS, MAX_ROWS)
    end = min(len(chosen.rows), query.offset + limit)
    return chosen.first(end)[query.offset :], sizes


def table(columns: Columns, **sizes: Any) -> pb.Table:
    listed = [pb.Column(name=name, values=values.astype(np.float64).tolist()) for name, values in columns.items()]
    return pb.Table(columns=listed, **sizes)


def of_samples(columns: Columns, sources: Sources | None, **fields: Any) -> pb.Table:
    return table(columns, sources=sources.of(columns["id"].tolist()) if sources else None, **fields)
