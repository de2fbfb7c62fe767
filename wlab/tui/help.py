"""The help and the palette's commands, both made from the key bindings."""

from collections.abc import Iterable

from rich.text import Text
from textual.binding import Binding, BindingType

_NAMES = {
    "question_mark": "?",
    "slash": "/",
    "plus": "+",
    "minus": "-",
    "equals_sign": "=",
    "colon": ":",
    "left_square_bracket": "[",
    "right_square_bracket": "]",
    "escape": "Esc",
    "pageup": "PgUp",
    "pagedown": "PgDn",
    "left": "←",
    "right": "→",
    "up": "↑",
    "down": "↓",
}


def key_name(key: str) -> str:
    return "+".join(_NAMES.get(part, part.capitalize() if len(part) > 1 else part) for part in key.split("+"))


def meaning(binding: Binding) -> str:
    return binding.tooltip or binding.description


def section(title: str, about: str, bindings: Iterable[BindingType]) -> Text:
    text = Text.assemble((title, "bold underline"), "\n", (f"{about}\n" if about else "", "italic"))
    for binding in bindings:
        assert isinstance(binding, Binding)
        text.append(f"  {' '.join(map(key_name, binding.key.split(','))):<13}", "bold")
        text.append(f"{meaning(binding)}\n")
    return text
