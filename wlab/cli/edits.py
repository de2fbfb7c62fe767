"""The commands for weight operations. Each is built from its rows in `wlab.operations`."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wlab.cli.session import (
    DryRun,
    NeuronsOption,
    Session,
    Where,
    Yes,
    client_command,
    keyword_parameter,
    set_parameters,
)
from wlab.client.values import parse_values
from wlab.operations import WEIGHT_COMMANDS, Argument, Operation, choose_operation

if TYPE_CHECKING:
    from wlab.client.results import LayerChange, Reply

Layers = Annotated[
    str, typer.Option("--layer", "-l", metavar="L", help="An id, a name, a block, a pattern or a range, as in 0-11.")
]
Heads = Annotated[str | None, typer.Option(metavar="IDS", help="Whole attention heads, as in 0,1.")]

Weakest = Annotated[
    str | None, typer.Option(metavar="SHARE", help="The neurons of the lowest importance, as in 25%, or so many.")
]

_SELECTORS = {"neurons": NeuronsOption, "where": Where, "heads": Heads, "weakest": Weakest}
_TYPES = {"int": int, "float": float, "text": str, "values": str}


def weight_command(name: str) -> Callable[..., None]:
    """Build the command of this name, with the options of every operation that it offers."""
    operations = WEIGHT_COMMANDS[name]

    def command(session: Session, layer: str, dry_run: bool, yes: bool, **options: Any) -> None:
        given = {key: value for key, value in options.items() if value is not None and value is not False}
        operation = choose_operation(name, given)
        selection = {key: given[key] for key in _SELECTORS if key in given}
        arguments: dict[str, Any] = {
            argument.name: parse_values(given[argument.name]) if argument.type == "values" else given[argument.name]
            for argument in operation.arguments
            if argument.name in given
        }

        def edit(preview: "Reply | None", **safeguards: Any) -> "Reply":
            chosen = selection
            # Edit the neurons that the user saw, even if others match by now.
            if preview and selection.keys() & {"where", "weakest"} and _is_one_layer(layer, preview.layers[0]):
                chosen = {"neurons": preview.layers[0].neurons}
            return session.client.operate(operation.name, layer, **chosen, **arguments, **safeguards)

        has_ids = "neurons" in selection or "heads" in selection
        asks = operation.asks == "always" or (operation.asks == "without_ids" and not has_ids)
        session.confirm(edit, dry_run=dry_run, ask=asks and not yes)

    command.__doc__ = operations[0].help
    set_parameters(command, [keyword_parameter("session", Session), *_options(operations)])
    return client_command(command)


def _is_one_layer(key: str, first: "LayerChange") -> bool:
    key = key.strip()
    return key.isdigit() or f".{first.name}".endswith(f".{key.removeprefix('name:')}")


def _options(operations: list[Operation]) -> list[inspect.Parameter]:
    arguments = {argument.name: argument for operation in operations for argument in operation.arguments}
    required = [
        name
        for name, argument in arguments.items()
        if argument.required and all(operation.accepts(name) for operation in operations)
    ]
    options = [keyword_parameter("layer", Layers)]
    options += [keyword_parameter(name, _annotation(arguments[name])) for name in required]
    for name, annotation in _SELECTORS.items():
        if any(operation.accepts(name) for operation in operations):
            options.append(keyword_parameter(name, annotation, None))
    for operation in operations:
        if operation.switch:
            flag = typer.Option(f"--{operation.switch.name}", help=operation.switch.help)
            options.append(keyword_parameter(operation.switch.name, Annotated[bool, flag], False))
    for name, argument in arguments.items():
        if name not in required:
            options.append(keyword_parameter(name, _annotation(argument), None))
    return [*options, keyword_parameter("dry_run", DryRun, False), keyword_parameter("yes", Yes, False)]


def _annotation(argument: Argument) -> Any:
    return Annotated[_TYPES[argument.type], typer.Option(metavar=argument.metavar, help=argument.help)]
