"""The entry point. Only the module of the command that was typed is imported."""

import gc
import os
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer._click import Context, HelpFormatter, exceptions
from typer.core import TyperGroup

import wlab
from wlab.cli.commands import COMMANDS
from wlab.cli.session import Invocation, execute, print_error_json, reporting
from wlab.errors import UsageError
from wlab.operations import WEIGHT_COMMANDS

_BY_NAME = {name: command for group in COMMANDS.values() for name, command in group.items()}
_ANSWERED_BY_ROOT = ("-h", "--help", "--version")
_LONG_FORMS = {"-l": "--layer", "-n": "--neurons"}
_SINGLE_OPTIONS = (
    "--layer",
    "--neurons",
    "--where",
    "--heads",
    "--weakest",
    "--flops",
    "--params",
    "--incoming",
    "--match",
    "--config",
    "--optimizer",
)


class _Commands(TyperGroup):
    def format_commands(self, ctx: Context, formatter: HelpFormatter) -> None:
        width = max(map(len, _BY_NAME))
        for heading, group in COMMANDS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), command.summary) for name, command in group.items()])

    def invoke(self, ctx: Context) -> Any:
        """Give a command line that Typer cannot parse the same JSON form as every other error."""
        try:
            return super().invoke(ctx)
        except exceptions.UsageError as error:
            if "--json" in sys.argv:
                code = "missing_argument" if isinstance(error, exceptions.MissingParameter) else "invalid_value"
                print_error_json(UsageError(error.format_message(), code=code))
            raise


def _version(asked: bool) -> None:
    if asked:
        print(f"wlab {wlab.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", is_eager=True, callback=_version)
    ] = False,
) -> None:
    """Watch, debug and steer a PyTorch run while it trains.

    `wlab run train.py` runs your training script unchanged. From another terminal you can then see what is wrong with
    the run, pause it, and edit its model and its data.

    \b
    Example:
      wlab run train.py                      in one terminal
      wlab tui                               in another, for the dashboard
      wlab freeze --layer 3 --neurons 1,2    or any other command

    `wlab COMMAND --help` has a command's options and an example.

    Exit status: 0 done, 1 refused, 2 bad usage, 3 no server.
    """


def build(only: str | None = None) -> typer.Typer:
    """Build the app. `only` is the first word typed, and the commands that it does not need are not imported."""
    app = typer.Typer(
        cls=_Commands,
        add_completion=only not in _BY_NAME,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_root)
    for name in _needed_commands(only):
        module, summary = _BY_NAME[name]
        command = _load(module, name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, short_help=summary)
        else:
            # Options after the edit to try, or after the script to run, belong to that edit or script.
            settings = {"allow_interspersed_args": name not in ("try", "run", "check")}
            app.command(name, short_help=summary, context_settings=settings)(command)
    return app


def _needed_commands(first_word: str | None) -> list[str]:
    if first_word in _ANSWERED_BY_ROOT:
        return []
    return [first_word] if first_word in _BY_NAME else list(_BY_NAME)


def _load(module_name: str, name: str) -> Any:
    """Find a command's function or group. Where Python has taken the name, the function's ends in an underscore."""
    module = import_module(f"wlab.cli.{module_name}")
    if name in WEIGHT_COMMANDS:
        return module.weight_command(name)
    return getattr(module, f"{name}_", None) or getattr(module, name)


def _refuse_repeated_options(words: list[str]) -> None:
    """Typer keeps only an option's last value, so `--neurons 1 --neurons 2` would silently edit one neuron."""
    options = [_LONG_FORMS.get(word, word.partition("=")[0]) for word in words]
    for option in _SINGLE_OPTIONS:
        if options.count(option) > 1:
            raise UsageError(
                f"{option} is given twice. Give it once, and write several ids as 1,2,8-15.", code="conflicting_options"
            )


def _split_node_option(words: list[str]) -> list[str]:
    """Accept `--node=NAME`, although --node is a flag so that the name can be left out."""
    split = []
    for word in words:
        split += word.split("=", 1) if word.startswith("--node=") else [word]
    return split


def _first_word() -> str | None:
    """None while the shell completes a line, which may need any command."""
    if "_WLAB_COMPLETE" in os.environ:
        return None
    return sys.argv[1] if len(sys.argv) > 1 else "--help"


def _execute_quickly(invocation: Invocation) -> None:
    """Keep the garbage collector off the imported modules. Its passes, above all at exit, take a quarter of a call."""
    gc.disable()
    import_module("wlab.client.api")
    gc.freeze()
    gc.enable()
    execute(invocation)


def main() -> None:
    name = _first_word()
    if name not in ("run", "check"):
        with reporting("--json" in sys.argv):
            _refuse_repeated_options(sys.argv[2:])
    if name == "step":
        sys.argv[2:] = _split_node_option(sys.argv[2:])
    build(name)(prog_name="wlab", obj=_execute_quickly)
