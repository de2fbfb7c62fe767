"""Filters, sorts and pages a table here, since such a server cannot."""

from wlab import where
from wlab.client.fallback.calls import ONLY, unsupported
from wlab.protocol import wlab_v1_pb2 as pb


def table(columns: dict[str, list[float]], fields: tuple[str, ...], query: pb.Query) -> pb.Table:
    import numpy as np

    condition = query.where if query.HasField("where") else None
    used = {query.sort} | (set() if condition is None else where.fields_of(where.parse(condition, fields)))
    if absent := used.intersection(fields).difference(columns):
        raise unsupported(f"report {min(absent)}")
    arrays = {name: np.array(values, dtype=np.float64) for name, values in columns.items()}
    rows = where.select(arrays, condition, query.sort, query.descending)
    page = rows[query.offset :][: query.limit or None]
    found = np.flatnonzero(arrays["id"][rows] == query.find)
    return pb.Table(
        columns=[pb.Column(name=name, values=values[page].tolist()) for name, values in arrays.items()],
        total=len(columns["id"]),
        matched=len(rows),
        found=int(found[0]) if query.HasField("find") and len(found) else None,
        notes=[f"{ONLY}, which does not report {', '.join(f for f in fields if f not in columns)}."],
    )


def matching(columns: dict[str, list[float]], fields: tuple[str, ...], condition: str) -> list[int]:
    return [int(i) for i in table(columns, fields, pb.Query(where=condition)).columns[0].values]
