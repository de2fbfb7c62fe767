"""Turns the server's messages into results."""

import math
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

from wlab.client.results import (
    Arm,
    Box,
    Branch,
    Checkpoint,
    ClassCount,
    EpochLoss,
    Fault,
    Hit,
    JournalEntry,
    Layer,
    LayerChange,
    LayerHistory,
    Output,
    Page,
    Reply,
    Row,
    ShrinkProgress,
    Suspect,
    Suspects,
    Suspension,
    TensorChange,
    Text,
)
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.text import Note

_NESTED = {
    kind.__name__: kind
    for kind in (
        Fault,
        LayerChange,
        TensorChange,
        Branch,
        Checkpoint,
        JournalEntry,
        Reply,
        Arm,
        Hit,
        Suspension,
        Output,
        Box,
        EpochLoss,
        ShrinkProgress,
    )
}
_COLUMN_TYPES = dict.fromkeys(("id", "age", "frozen_inputs", "label", "prediction", "encounters"), int)


def read(kind: type[Row], message: Any, **given: Any) -> Row:
    """Build a result from a message whose fields have the same names."""
    fields: tuple[str, ...] = kind._fields  # type: ignore[attr-defined]
    return kind(*(given[name] if name in given else _field(message, name) for name in fields))


def _field(message: Any, name: str) -> Any:
    field = message.DESCRIPTOR.fields_by_name[name]
    value = getattr(message, name)
    nested = _NESTED.get(field.message_type.name) if field.message_type else None
    if field.has_presence and not message.HasField(name):
        return None
    if isinstance(value, str | bytes | int | float):
        return value
    if hasattr(value, "items"):
        return dict(sorted(value.items()))
    if name == "notes" and getattr(message, "note_codes", None):
        return list(map(Note, value, message.note_codes))
    if field.has_presence:
        return read(nested, value) if nested else value
    return [read(nested, item) for item in value] if nested else list(value)


def read_layer(layer: pb.Layer) -> Layer:
    """A run's folder has only the names and the statistics of its layers."""
    is_stored = not layer.neurons and not layer.HasField("parameters")
    return read(Layer, layer, **dict.fromkeys(("neurons", "inputs", "frozen") if is_stored else ()))


def read_text(text: pb.Text) -> Text:
    return read(Text, text, text="".join(text.pieces), losses=_known(text.losses))


def read_layer_history(reply: pb.LayerHistory) -> LayerHistory:
    values, width = _known(reply.values), len(reply.steps)
    return read(LayerHistory, reply, values=[values[i * width : (i + 1) * width] for i in range(len(reply.names))])


def _known(values: Iterable[float]) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values]


def read_suspects(reply: pb.Suspects) -> Suspects:
    from collections import Counter

    names = dict(enumerate(reply.class_names))
    names_of_rows = map(names.get, reply.labels), map(names.get, reply.likely_labels)
    more = _known(reply.probabilities), _known(reply.confidences), reply.sources  # which an older server lacks
    columns = reply.ids, reply.labels, reply.scores, reply.likely_labels, *names_of_rows, *more
    found = Suspects(map(Suspect._make, zip_longest(*columns)))
    allowed = dict(enumerate(reply.allowed_sizes))
    given = Counter(reply.labels)
    likely = Counter(reply.likely_labels)
    found.classes = [
        ClassCount(i, names.get(i), size, given[i], likely[i], allowed.get(i))
        for i, size in enumerate(reply.class_sizes)
    ]
    found.noise = reply.noise
    found.judged = reply.judged
    found.handled = reply.handled
    found.notes = list(reply.notes)
    return found


def read_table(kind: type[Row], table: pb.Table) -> Page[Row]:
    from wlab.where import FLAGS

    given = {column.name: column.values for column in table.columns}

    def column(name: str) -> Iterable[Any]:
        if name == "source":
            return table.sources or [None] * len(given["id"])
        cast = bool if name in FLAGS else _COLUMN_TYPES.get(name, float)
        values = given.get(name, [math.nan] * len(given["id"]))
        return (None if math.isnan(value) else cast(value) for value in values)

    page = Page(map(kind, *map(column, kind._fields)))  # type: ignore[attr-defined]
    page.total = table.total
    page.matched = table.matched
    page.notes = list(table.notes)
    page.layout_version = _field(table, "layout_version")
    return page
