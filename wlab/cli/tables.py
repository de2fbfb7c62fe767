"""Tables and progress lines for the terminal. Rich is imported only when one is drawn."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wlab.cli.session import say
from wlab.client.formatting import cell
from wlab.text import printable

if TYPE_CHECKING:
    from rich.console import Console

    from wlab.client.results import Page

Sort = Annotated[str, typer.Option(metavar="COLUMN", help="Sort by this column, highest first.")]
Ascending = Annotated[bool, typer.Option("--ascending", help="Sort lowest first.")]
Offset = Annotated[int, typer.Option(min=0, metavar="N", help="Skip this many rows.")]
Limit = Annotated[int | None, typer.Option(min=0, metavar="N", help="Show this many rows; 0 is all, as with --json.")]
Csv = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write all of the rows to a CSV file.")]

_COLOURS = {
    "train": "dodger_blue1",
    "eval": "dark_orange",
    "good": "green",
    "warning": "yellow",
    "error": "red",
    "cursor": "magenta",
    "faint": "dim",
}


def console() -> "Console":
    from rich.console import Console

    terminal = Console(highlight=False, markup=False, emoji=False)
    if not terminal.is_terminal:
        terminal.width = 1000  # nothing is cut short in a file or a pipe
    return terminal


def styled(lines: Iterable[Iterable[tuple[str, str]]]) -> None:
    """Print lines that are made for the dashboard: pieces of text, each with the names of its styles."""
    from rich.text import Text

    terminal = console()
    for line in lines:
        pieces = ((printable(text), " ".join(_COLOURS.get(s, s) for s in style.split())) for text, style in line)
        text = Text.assemble(*pieces)
        text.rstrip()
        terminal.print(text, soft_wrap=True)


def width() -> int:
    terminal = console()
    return terminal.width if terminal.is_terminal else 100


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]], left: Sequence[str] = ()) -> None:
    from rich import box
    from rich.table import Table
    from rich.text import Text

    terminal = console()
    body = [[cell(value) for value in row] for row in rows]
    widths = [max((len(row[i]) for row in body), default=0) for i in range(len(headers))]
    cramped = sum(max(width, len(header)) + 2 for width, header in zip(widths, headers)) > terminal.width
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for header in headers:
        title = _stacked(header) if cramped else header
        grid.add_column(
            Text(printable(title, lines=True)), justify="left" if header in left else "right", overflow="fold"
        )
    for row in body:
        grid.add_row(*map(Text, row))
    terminal.print(grid)


def _stacked(header: str) -> str:
    return header.replace("_", "\n").replace("difference", "diff.")


def without_room(columns: Mapping[str, Sequence[Any]], spare: Sequence[str]) -> list[str]:
    """The first of the `spare` columns, as many as must go so that `table` breaks no word and no number."""
    widths = {
        header: 2 + max(map(len, [*_stacked(header).split("\n"), *map(cell, values)]))
        for header, values in columns.items()
    }
    excess, left_out = sum(widths.values()) - 2 - console().width, []
    for header in spare:
        if excess > 0:
            excess -= widths[header]
            left_out.append(header)
    return left_out


def with_sources(headers: Sequence[str], rows: Sequence[Sequence[Any]], left: Sequence[str] = ()) -> None:
    """A table of samples. Its last column, the source, is left out if it only repeats the ids."""
    ids = headers.index("id")
    width = len(headers) - all(row[-1] in (None, "", str(row[ids])) for row in rows)
    table(headers[:width], [row[:width] for row in rows], [*left, "source"])


def save_csv(path: Path | None, headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    if path is not None:
        from wlab.client import spreadsheets

        spreadsheets.write(path.expanduser(), headers, rows)


@contextmanager
def progress_line() -> Iterator[Callable[[float, str], None]]:
    """Report progress on stderr. A terminal gets one line that is redrawn, and a pipe a new line every few seconds."""
    terminal = sys.stderr.isatty()
    due = 0.0

    def show(share: float, text: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + (0.1 if terminal else 5)
            sys.stderr.write(f"\r\033[K[{'#' * int(20 * min(share, 1)):<20}] {text}" if terminal else f"{text}\n")
            sys.stderr.flush()

    try:
        yield show
    finally:
        if terminal:
            sys.stderr.write("\r\033[K")
        sys.stderr.flush()


@contextmanager
def progress(phases: Sequence[str]) -> Iterator[Callable[[int, int], None]]:
    """For steps that fall into phases of equal length."""

    def show(done: int, total: int) -> None:
        if total:
            steps_per_phase = max(1, total // len(phases))
            phase = min(len(phases) - 1, done // steps_per_phase)
            line(done / total, f"{phases[phase]}: step {done - phase * steps_per_phase:,} of {total // len(phases):,}")

    with progress_line() as line:
        yield show


def paging(sort: str, ascending: bool, offset: int, limit: int | None, default: int) -> dict[str, Any]:
    descending = sort != "" and sort != "id" and not ascending
    return {"sort": sort, "descending": descending, "offset": offset, "limit": default if limit is None else limit}


def footer(page: "Page[Any]", what: str) -> None:
    matching = "" if page.matched == page.total else f" that match, of {page.total:,}"
    more = " Use --offset or --limit for more." if len(page) < page.matched else ""
    say(f"{len(page):,} of {page.matched:,} {what}{matching}.{more}", err=True)
    for note in page.notes:
        say(note, err=True)
