"""A language model's sample as lines of text, with each token in a style that says how high its loss is."""

from bisect import bisect_right

from rich.cells import cell_len

from wlab.client.results import Text
from wlab.text import Line, printable

_LIMITS = (1.5, 3.0, 6.0)
_STYLES = ("", "warning", "eval bold", "error bold reverse")
LEGEND: Line = [("loss ", "dim"), *zip(("<1.5 ", "<3 ", "<6 ", "6+"), _STYLES), (" none", "dim")]


def _shown(piece: str) -> str:
    return printable(piece.replace("\n", "↵").replace("\t", "→"))


def shaded_lines(text: Text, width: int) -> list[Line]:
    lines: list[Line] = [[]]
    used = 0
    for piece, loss in zip(text.pieces, text.losses):
        style = "dim" if loss is None else _STYLES[bisect_right(_LIMITS, loss)]
        shown = _shown(piece)
        for part in [shown] if cell_len(shown) <= width else shown:
            if used + cell_len(part) > width and used:
                lines.append([])
                used = 0
            lines[-1].append((part, style))
            used += cell_len(part)
    return lines


def worst_tokens(text: Text, most: int = 4) -> str:
    scored = sorted((-loss, place) for place, loss in enumerate(text.losses) if loss is not None)
    return ", ".join(f'"{_shown(text.pieces[place])}" {-loss:.3g}' for loss, place in scored[:most])


def caption(text: Text) -> str:
    parts = [("sample {}", text.id), ("step {:,}", text.step), ("loss {:.3g}", text.loss)]
    return ", ".join(form.format(value) for form, value in parts if value is not None)
