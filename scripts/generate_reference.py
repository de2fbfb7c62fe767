"""Writes docs/commands.md from the commands' own help."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typer.main import get_command

from wlab.cli.commands import COMMANDS, Command
from wlab.cli.main import build

PAGE = Path(__file__).parent.parent / "docs" / "commands.md"
SHARED = ("--server", "--tls-ca", "--json")
HEAD = """# Commands

`make reference` writes this page from the commands' help. The exit status is 0 for done, 1 for refused, 2 for bad
usage and 3 for no server. Every command except `wlab tui` takes `--json`, and those that talk to a server take
`--server HOST:PORT` and `--tls-ca FILE`.
"""


def sections(name: str, command: Any) -> Iterator[str]:
    if hasattr(command, "commands"):
        for inner, child in command.commands.items():
            yield from sections(f"{name} {inner}", child)
        return
    yield f"### {name}"
    for paragraph in inspect.cleandoc(command.help).split("\n\n"):
        literal = textwrap.dedent(paragraph.removeprefix("\b\n").removeprefix("Example:\n"))
        yield textwrap.indent(literal, "    ") if paragraph.startswith("\b") else paragraph
    if rows := [row(parameter) for parameter in command.params if parameter.opts[0] not in SHARED]:
        yield "\n".join(["| Argument | Meaning |", "|---|---|", *rows])


def row(parameter: Any) -> str:
    value = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "option":
        flags = ", ".join(parameter.opts)
        value = flags if parameter.is_flag else f"{flags} {value}"
    default = f"Default: {parameter.default}." if parameter.default not in (None, False, "") else ""
    required = "Required." if parameter.required else ""
    meaning = " ".join(sentence for sentence in (parameter.help, required, default) if sentence)
    meaning = re.sub(r"[<*]", r"\\\g<0>", meaning)
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in (f"`{value}`", meaning)) + " |"


def overview(group: dict[str, Command], commands: dict[str, Any]) -> str:
    lines = ["| Command | What it does |", "|---|---|"]
    for name, command in group.items():
        first_subcommand = list(getattr(commands[name], "commands", ()))[:1]
        anchor = "-".join(["wlab", name, *first_subcommand])
        lines.append(f"| [`{name}`](#{anchor}) | {command.summary} |")
    return "\n".join(lines)


def page() -> str:
    commands = get_command(build()).commands
    parts = []
    for heading, group in COMMANDS.items():
        parts += [f"## {heading}", overview(group, commands)]
        for name in group:
            parts += sections(f"wlab {name}", commands[name])
    return HEAD + "\n" + "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
