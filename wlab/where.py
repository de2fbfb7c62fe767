"""The `--where` language, and the paging of tables that it filters.

A table is a mapping from column name to a NumPy array. NaN stands for "not measured", which matches nothing,
even under `not`. Nothing here is passed to `eval`.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from wlab.errors import Refused, UsageError
from wlab.text import suggest

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Columns = Mapping[str, NDArray[Any]]

MAX_LENGTH = 4096
MAX_DEPTH = 32

NEURON_FIELDS = (
    "id",
    "age",
    "trigger_rate",
    "eval_trigger_rate",
    "dead",
    "frozen",
    "lr",
    "weight_norm",
    "weight_difference",
    "bias_difference",
    "frozen_weights",
    "frozen_bias",
    "frozen_inputs",
    "importance",
)
SAMPLE_FIELDS = ("id", "label", "prediction", "loss", "margin", "encounters", "denied")
SAMPLE_CONDITION_FIELDS = (*SAMPLE_FIELDS, "relabelled", "source")
CLASS_FIELDS = ("label", "prediction")
FLAGS = frozenset({"relabelled", "dead", "frozen", "frozen_weights", "frozen_bias", "denied"})

_COMPARE: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "=": operator.eq,
    "!=": operator.ne,
}
_CONSTANTS = {"true": 1.0, "false": 0.0}
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?"
_TOKEN = rf"{_NUMBER}|[a-z_][a-z0-9_]*|[<>=!]=|\S"
_METRIC_TOKEN = rf"""{_NUMBER}|[^\W\d][\w./@-]*|"[^"]+"|'[^']+'|[<>=!]=|\S"""
_SAMPLE_TOKEN = rf"""(?:name|number):[^\s()"']+|{_NUMBER}(?![^\W\d])|\w+|"[^"]*"|'[^']*'|[<>=!]=|\S"""
_QUOTES = "\"'"


class Comparison(NamedTuple):
    left: str | float  # a string is a field
    op: str
    right: str | float


class TextComparison(NamedTuple):
    """With a class's name, or with a pattern of sources. `sample_conditions.bind` makes it a `Comparison`."""

    field: str
    op: str
    text: str


class Logic(NamedTuple):
    op: str
    operands: tuple[Condition, ...]


Condition = Comparison | TextComparison | Logic


def parse(text: str, fields: Collection[str] | None) -> Condition:
    """Without `fields`, it is a condition on metrics. Any name is then taken, and one in quotes keeps them."""
    if len(text) > MAX_LENGTH:
        raise UsageError(
            f"The condition has {len(text):,} characters; the limit is {MAX_LENGTH:,}.", code="limit_exceeded"
        )
    return _Parser(text, fields).whole()


def fields_of(condition: Condition) -> set[str]:
    if isinstance(condition, Comparison):
        return {side for side in (condition.left, condition.right) if isinstance(side, str)}
    if isinstance(condition, TextComparison):
        return {condition.field}
    return set().union(*map(fields_of, condition.operands))


def holds(condition: Condition, values: Mapping[str, float]) -> bool | None:
    """For one row of plain numbers. None if that depends on a value that is missing or NaN."""
    if isinstance(condition, Comparison):
        left, right = (values.get(s, math.nan) if isinstance(s, str) else s for s in (condition.left, condition.right))
        return None if math.isnan(left) or math.isnan(right) else bool(_COMPARE[condition.op](left, right))
    assert isinstance(condition, Logic)
    results = [holds(operand, values) for operand in condition.operands]
    if condition.op == "not":
        return None if results[0] is None else not results[0]
    deciding = condition.op == "or"
    return deciding if deciding in results else None if None in results else not deciding


def matches(condition: Condition, columns: Columns) -> NDArray[Any]:
    """A mask of the rows for which the condition is known to hold."""
    return _truth(condition, columns)[0]


def select(columns: Columns, where: str | None, sort: str = "", descending: bool = False) -> NDArray[Any]:
    """The numbers of the rows that match, in order. Ties keep their order and unmeasured values come last."""
    return Selection(columns, where, sort, descending).first(len(columns["id"]))


class Selection:
    """The rows that `select` returns, sorted only as far as they are asked for."""

    def __init__(
        self, columns: Columns, where: str | Condition | None, sort: str = "", descending: bool = False
    ) -> None:
        import numpy as np

        mask = None if where is None else matches(parse(where, columns) if isinstance(where, str) else where, columns)
        self.rows = np.arange(len(columns["id"])) if mask is None else np.flatnonzero(mask)
        if (sort := sort or "id") not in columns:
            raise UsageError(f"There is no column {sort!r} to sort by. {suggest(sort, columns)}", code="no_such_column")
        if sort == "id":
            keys = self.rows
        elif mask is None:
            keys = columns[sort]
        else:
            keys = columns[sort][self.rows]
        if keys.dtype.kind not in "fi":
            keys = keys.astype(np.int64)
        self._keys = -keys if descending else keys

    def first(self, number: int) -> NDArray[Any]:
        import numpy as np

        keys, rows = self._keys, self.rows
        if 0 < number < len(rows) // 2:
            ahead, tied = map(np.flatnonzero, self._around(np.partition(keys, number - 1)[number - 1]))
            chosen = np.concatenate([ahead, tied[: number - len(ahead)]])
            keys, rows = keys[chosen], rows[chosen]
        return rows[np.argsort(keys, kind="stable")[:number]]

    def place_of(self, row: int) -> int | None:
        place = int(self.rows.searchsorted(row))
        if self.rows[place : place + 1].tolist() != [row]:
            return None
        ahead, tied = self._around(self._keys[place])
        return int(ahead.sum() + tied[:place].sum())

    def _around(self, key: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        """Masks of the rows that come ahead of this key, and of those that tie with it."""
        keys = self._keys
        if key != key:  # NaN sorts last
            return keys == keys, keys != keys
        return keys < key, keys == key


def confusion(columns: Columns) -> dict[str, list[int]]:
    """Each pair of label and prediction that occurs in a table of samples, with its count."""
    import numpy as np

    known = ~(np.isnan(columns["label"]) | np.isnan(columns["prediction"]))
    labels, predictions = (columns[name][known].astype(np.int64) for name in ("label", "prediction"))
    pairs, counts = np.unique(labels << 32 | predictions, return_counts=True)
    return {"labels": (pairs >> 32).tolist(), "predictions": (pairs & 2**32 - 1).tolist(), "counts": counts.tolist()}


def _truth(condition: Condition, columns: Columns) -> tuple[NDArray[Any], NDArray[Any]]:
    """Masks of the rows known to be true and known to be false."""
    import numpy as np

    if isinstance(condition, Comparison):
        left, right = (columns[s] if isinstance(s, str) else s for s in (condition.left, condition.right))
        known = np.logical_and.reduce([side == side for side in (left, right) if np.ndim(side)])
        with np.errstate(over="ignore"):  # a constant beyond a float32 column's range compares as infinite
            holds = _COMPARE[condition.op](left, right)
        return holds & known, ~holds & known
    if isinstance(condition, TextComparison):
        raise Refused(f"This server knows no names, such as {condition.text!r}.", code="unsupported_by_server")
    true, false = _truth(condition.operands[0], columns)
    if condition.op == "not":
        return false, true
    for operand in condition.operands[1:]:
        yes, no = _truth(operand, columns)
        true, false = (true & yes, false | no) if condition.op == "and" else (true | yes, false & no)
    return true, false


class _Parser:
    def __init__(self, text: str, fields: Collection[str] | None) -> None:
        self._text = text
        self._fields = fields
        pattern = _METRIC_TOKEN if fields is None else _SAMPLE_TOKEN if "label" in fields else _TOKEN
        self._written: list[str] = re.findall(pattern, text, re.IGNORECASE)[::-1]
        self._tokens = [token.lower() for token in self._written]

    def whole(self) -> Condition:
        condition = self._any(0)
        if self._tokens:
            raise self._expected("'and', 'or' or the end")
        return condition

    def _any(self, depth: int) -> Condition:
        return self._joined("or", lambda: self._joined("and", lambda: self._single(depth)))

    def _joined(self, word: str, operand: Callable[[], Condition]) -> Condition:
        operands = [operand()]
        while self._take(word):
            operands.append(operand())
        return operands[0] if len(operands) == 1 else Logic(word, tuple(operands))

    def _single(self, depth: int) -> Condition:
        if depth > MAX_DEPTH:
            raise UsageError(f"The condition is nested more than {MAX_DEPTH} deep. Flatten it.", code="limit_exceeded")
        if self._take("not"):
            return Logic("not", (self._single(depth + 1),))
        if self._take("("):
            inner = self._any(depth + 1)
            if not self._take(")"):
                raise self._expected("')'")
            return inner
        if compared := self._with_text():
            return compared
        left = self._value()
        links: list[Condition] = []
        while self._tokens and self._tokens[-1] in _COMPARE:  # `1 < loss < 2` chains, as in Python
            op = self._tokens.pop()
            right = self._value()
            if not isinstance(left, str) and not isinstance(right, str):
                raise UsageError(
                    f"The condition {self._text!r} compares two numbers. One side must be a field.",
                    code="invalid_condition",
                )
            links.append(Comparison(left, op, right))
            left = right
        if links:
            return links[0] if len(links) == 1 else Logic("and", tuple(links))
        if left not in FLAGS:
            raise self._expected("a comparison (<, <=, >, >=, == or !=)")
        return Comparison(left, "!=", 0.0)

    def _with_text(self) -> TextComparison | None:
        """`label == cat`, `prediction != "T-shirt"` or `source == "cats/*"`."""
        field, op, token = [*self._tokens[:-4:-1], "", "", ""][:3]
        if self._fields is None or field not in self._fields or field not in (*CLASS_FIELDS, "source"):
            return None
        is_quoted = len(token) > 1 and token[0] in _QUOTES
        is_word = bool(re.match(r"\w", token)) and token not in (*self._fields, *_CONSTANTS, "and", "or", "not")
        if field == "source":  # a pattern without quotes falls apart at its slashes and dots
            is_text = is_quoted or (is_word and self._tokens[-4:-3] in ([], ["and"], ["or"], [")"]))
        else:
            is_text = is_quoted or (is_word and not re.fullmatch(_NUMBER, token))
        if op not in ("==", "=", "!=") or not is_text:
            if field == "source":
                raise UsageError(
                    f'Cannot read the condition {self._text!r}: write source == "PATTERN", or with !=.',
                    code="invalid_condition",
                )
            return None
        written = self._written[len(self._tokens) - 3]
        del self._tokens[-3:]
        if field != "source" and is_quoted and not re.match(r"(name|number):", token[1:]):
            return TextComparison(field, op, f"name:{written[1:-1]}")
        return TextComparison(field, op, written[1:-1] if is_quoted else written)

    def _value(self) -> str | float:
        token = self._tokens[-1] if self._tokens else ""
        if re.fullmatch(_NUMBER, token):
            return float(self._tokens.pop())
        is_quoted = len(token) > 2 and token[0] in _QUOTES
        if not (token[:1].isidentifier() or is_quoted) or token in ("and", "or", "not"):
            raise self._expected("a field or a number")
        self._tokens.pop()
        if token == "source" and self._fields is not None and token in self._fields:
            raise UsageError(
                f'Cannot read the condition {self._text!r}: write source == "PATTERN".', code="invalid_condition"
            )
        if self._fields is not None and token not in self._fields and token not in _CONSTANTS:
            raise UsageError(
                f"The condition names an unknown field, {token!r}. {suggest(token, self._fields)}",
                code="no_such_column",
            )
        return _CONSTANTS.get(token, token)

    def _take(self, token: str) -> bool:
        if self._tokens[-1:] != [token]:
            return False
        self._tokens.pop()
        return True

    def _expected(self, what: str) -> UsageError:
        found = repr(self._tokens[-1]) if self._tokens else "the end"
        return UsageError(
            f"Cannot read the condition {self._text!r}: expected {what}, found {found}.", code="invalid_condition"
        )


def require_measured(columns: Mapping[str, NDArray[Any]], fields: Iterable[str]) -> None:
    """Refuse a condition on a column that no sample has a value in, although samples have been through the model."""
    import numpy as np

    for name in sorted(fields):
        if name not in ("id", "source", "relabelled") and columns["encounters"].any() and np.isnan(columns[name]).all():
            raise Refused(
                f"This run has no `{name}` for its samples, so a condition on it cannot select any. "
                "`wlab samples` shows which columns it has, and `wlab status` says what it cannot measure.",
                code="column_not_measured",
            )
