"""Gives the class names and the sources in a condition on samples their meaning."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from wlab import class_labels, where
from wlab.arrays import Columns
from wlab.errors import Refused
from wlab.sample_sources import Sources
from wlab.where import Comparison, Condition, Logic


class Names(NamedTuple):
    """What a split's samples are called, and which have been relabelled."""

    classes: Sequence[str]
    sources: Sources | None
    relabelled: Collection[int]


def fields_of(text: str | None) -> set[str]:
    return set() if text is None else where.fields_of(where.parse(text, where.SAMPLE_CONDITION_FIELDS))


def bind(text: str, columns: Columns, names: Names, *, typed: bool = False) -> tuple[Condition, Columns]:
    """A condition on numbers alone, and the columns with those that it needs. `typed` is as for a class's label."""
    parsed, columns = where.parse(text, where.SAMPLE_CONDITION_FIELDS), dict(columns)
    if "relabelled" in where.fields_of(parsed):
        columns["relabelled"] = np.isin(columns["id"], list(names.relabelled))

    def bound(part: Condition) -> Condition:
        if isinstance(part, Logic):
            return part._replace(operands=tuple(map(bound, part.operands)))
        if isinstance(part, Comparison):
            return _with_digits_read(part, names.classes) if typed else part
        if part.field != "source":
            return Comparison(part.field, part.op, float(class_labels.read(part.text, names.classes, None)))
        if names.sources is None:
            raise Refused("This run does not know the sources of its samples.", code="column_not_measured")
        columns[name := f"source {part.text}"] = np.array(names.sources.matching(part.text))[columns["id"]]
        return Comparison(name, part.op, 1.0)

    return bound(parsed), columns


def _with_digits_read(part: Comparison, classes: Sequence[str]) -> Comparison:
    for field, number in ((part.left, part.right), (part.right, part.left)):
        is_class = field in where.CLASS_FIELDS and part.op in ("==", "=", "!=")
        if is_class and isinstance(number, float) and number.is_integer() and f"{number:.0f}" in classes:
            return Comparison(field, part.op, float(class_labels.read(f"{number:.0f}", classes, len(classes))))
    return part
