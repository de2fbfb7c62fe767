"""Reads an edit as it is typed after `wlab`, where there is no command line: in a rule, and in a doctor's remedy."""

import argparse
import shlex
from typing import Any, NamedTuple, NoReturn

from wlab.errors import UsageError
from wlab.operations import OPERATIONS, WEIGHT_COMMANDS, Operation, choose_operation
from wlab.parsing import parse_settings, parse_share
from wlab.text import suggest

_OTHER_COMMANDS = {
    row.command.split()[0]: row for row in OPERATIONS.values() if row.can_be_typed and not row.is_weights
}
COMMANDS = (*WEIGHT_COMMANDS, *_OTHER_COMMANDS)
_SHORT_FORMS = {"layer": ["-l"], "neurons": ["-n"]}
_TYPES = {"int": int, "float": float}


class EditCommand(NamedTuple):
    row: Operation
    arguments: dict[str, Any]  # by the keywords of the client's method. Ids, values and paths are still text


class _Once(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, option: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            raise UsageError(f"{option} is given twice. Give it once.", code="conflicting_options")
        setattr(namespace, self.dest, values)


class _Parser(argparse.ArgumentParser):
    def __init__(self, command: str) -> None:
        super().__init__(prog=command, add_help=False, allow_abbrev=False)
        self.add_argument("--yes", "-y", action="store_true")

    def option(self, name: str, kind: type = str, *, required: bool = False) -> None:
        self.add_argument(f"--{name}", *_SHORT_FORMS.get(name, ()), type=kind, required=required, action=_Once)

    def flag(self, name: str) -> None:
        self.add_argument(f"--{name}", action="store_true")

    def given(self, words: list[str]) -> dict[str, Any]:
        found = vars(self.parse_intermixed_args(words))
        return {key: value for key, value in found.items() if key != "yes" and value is not None and value is not False}

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"In `{self.prog}`: {message}. See `wlab {self.prog} --help`.", code="invalid_value")


def split(text: str) -> list[str]:
    """As a shell would, and without a leading `wlab`."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UsageError(f"Cannot read {text[:80]!r}: {str(error).lower()}.", code="invalid_value") from None
    return words[1:] if words[:1] == ["wlab"] else words


def parse(words: list[str]) -> EditCommand:
    name, *rest = words
    if name in WEIGHT_COMMANDS:
        return _weight_edit(name, rest)
    if name not in _OTHER_COMMANDS:
        raise UsageError(f"There is no edit {name[:40]!r}. {suggest(name, COMMANDS)}", code="no_such_command")
    row = _OTHER_COMMANDS[name]
    if row.command.endswith(" set") and rest[:1] != ["set"]:
        raise UsageError(f"Of `wlab {name}`, only `{row.command}` is an edit.", code="no_such_command")
    if row.command.endswith(" set"):
        return EditCommand(row, _arguments(row, _Parser(row.command), rest[1:]))
    return EditCommand(row, _arguments(row, _Parser(name), rest))


def _weight_edit(name: str, words: list[str]) -> EditCommand:
    parser, rows = _Parser(name), WEIGHT_COMMANDS[name]
    parser.option("layer", required=True)
    for selector in dict.fromkeys(selector for row in rows for selector in row.selectors):
        parser.option(selector)
    for argument in {argument.name: argument for row in rows for argument in row.arguments}.values():
        parser.option(argument.name, _TYPES.get(argument.type, str))
    switches = [row.switch.name for row in rows if row.switch]
    for switch in switches:
        parser.flag(switch)
    given = parser.given(words)
    if len(given.keys() & {"neurons", "where", "heads", "weakest"}) > 1:
        raise UsageError("Choose the neurons with one option only.", code="conflicting_options")
    return EditCommand(choose_operation(name, given), {k: v for k, v in given.items() if k not in switches})


def _arguments(row: Operation, parser: _Parser, words: list[str]) -> dict[str, Any]:
    match row.kind:
        case "samples":
            parser.add_argument("ids", nargs="*")
            parser.option("where")
            given = parser.given(words)
            if bool(given["ids"]) == ("where" in given):
                raise UsageError("Choose the samples either by id or by a condition.", code="conflicting_options")
            return {"ids": " ".join(given["ids"])} if given["ids"] else {"where": given["where"]}
        case "settings":
            parser.add_argument("settings", nargs="+")
            parser.flag("hold")
            given = parser.given(words)
            return parse_settings(given.pop("settings")) | given
        case "shrink":
            for name, kind in (("flops", str), ("params", str), ("steps", int), ("round", int), ("max-drop", float)):
                parser.option(name, kind)
            parser.add_argument("--keep", action="append")
            parser.flag("uniform")
            given = parser.given(words)
            if len(sizes := given.keys() & {"flops", "params"}) != 1:
                parser.error("give exactly one of --flops and --params")
            return given | {name: parse_share(given[name], f"--{name}") for name in sizes}
        case "relabel":
            parser.add_argument("id", type=int)
            parser.add_argument("label")
        case "optimizer":
            parser.add_argument("optimizer")
            parser.add_argument("settings", nargs="*", default=[])
            parser.option("match")
        case "recipe":
            parser.add_argument("path")
        case "skip":
            parser.option("skip-batches", int, required=True)
        case "restore":
            parser.add_argument("checkpoint", type=int, nargs="?")
            parser.option("step", int)
            parser.option("back", int)
            parser.flag("exact")
            if len(parser.given(words).keys() - {"exact"}) != 1:
                parser.error("give exactly one of a checkpoint's id, --step N and --back N")
    return parser.given(words)
