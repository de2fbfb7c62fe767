"""The rows of the table of samples."""

from collections.abc import Iterable

from wlab.client.formatting import cell
from wlab.client.results import SampleRecord
from wlab.tui.widgets.grid import Column, Row

COLUMNS = (
    Column("id", "id", 4),
    Column("label", "label"),
    Column("prediction", "pred"),
    Column("loss", "loss", 7),
    Column("margin", "margin", 7, spare=1),
    Column("encounters", "seen", spare=2),
    Column("denied", "denied"),
)
_SOURCE = Column("source", "source", left=True)


def columns_for(records: Iterable[SampleRecord]) -> tuple[Column, ...]:
    """The sources get a column only if they say more than the ids."""
    has_sources = any(record.source not in (None, str(record.id)) for record in records)
    return (*COLUMNS, _SOURCE) if has_sources else COLUMNS


def row(record: SampleRecord, columns: int, *, marked: bool) -> Row:
    cells = [f"{value:.3g}" if isinstance(value, float) else cell(value) for value in record[:-2]]
    wrong = None not in (record.label, record.prediction) and record.label != record.prediction
    style = "error" if wrong else ""
    if record.denied:
        style = "dim"
    cells += ["yes" if record.denied else "", record.source or ""]
    return Row(cells[:columns], style, marked)
