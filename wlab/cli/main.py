"""The entry point. Only the module of the command that was typed is imported."""

import os
import sys
from importlib import import_module
from typing import Annotated

import typer

import wlab

# Each command is the function of its name, or of its name and an underscore, in its module.
COMMANDS = {
    "start": ("demo", "serve", "run"),
    "dashboard": ("tui",),
    "run": ("status", "logs", "pause", "resume", "step", "eval", "set", "stop"),
    "model": ("layers", "neurons", "weights"),
    "edits": ("freeze", "unfreeze", "lr", "zero", "reinit", "override", "prune", "grow", "sort"),
    "data": ("samples", "sample", "deny", "allow", "relabel"),
    "recipes": ("optimizer", "config"),
    "advice": ("doctor", "suspects", "try"),
    "history": ("undo", "history", "replay"),
    "debugging": ("watch", "tensor", "graph", "debug"),
    "checkpoints": ("checkpoint", "checkpoints", "restore", "export"),
}
_SHORT = {"-l": "--layer", "-n": "--neurons"}


def _version(asked: bool) -> None:
    if asked:
        print(f"wlab {wlab.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", is_eager=True, callback=_version)
    ] = False,
) -> None:
    """Watch and steer a PyTorch run while it trains.

    \b
    Example:
      wlab serve model.py                    in one terminal
      wlab freeze --layer 3 --neurons 1,2    in another

    Exit status: 0 done, 1 refused, 2 bad usage, 3 no server.
    """


def build(only: str | None = None) -> typer.Typer:
    """The app, with just the command `only` if there is one of that name."""
    if not any(only in names for names in COMMANDS.values()):
        only = None
    app = typer.Typer(
        add_completion=only is None,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_root)
    for module, names in COMMANDS.items():
        for name in names:
            if only in (None, name):
                functions = vars(import_module(f"wlab.cli.{module}"))
                if isinstance(functions.get(name), typer.Typer):
                    app.add_typer(functions[name], name=name)
                    continue
                # What follows the name of the edit to try, or of the script to run, belongs to that.
                app.command(name, context_settings={"allow_interspersed_args": name not in ("try", "run")})(
                    functions.get(f"{name}_") or functions[name]
                )
    return app


def main() -> None:
    typed = sys.argv[1] if len(sys.argv) > 1 and "_WLAB_COMPLETE" not in os.environ else None
    # Of a repeated option only the last would count, and `--neurons 1 --neurons 2` would freeze one neuron.
    options = [_SHORT.get(word, word.partition("=")[0]) for word in sys.argv[2:] if typed != "run"]
    if twice := next(
        (
            o
            for o in ("--layer", "--neurons", "--where", "--heads", "--incoming", "--match", "--config", "--optimizer")
            if options.count(o) > 1
        ),
        None,
    ):
        print(f"wlab: {twice} is given twice. Give it once; several neurons are written 1,2,8-15.", file=sys.stderr)
        sys.exit(2)
    if typed == "step":  # --node is a flag, so that its name can be left out
        sys.argv[2:] = [p for word in sys.argv[2:] for p in (word.split("=", 1) if word[:7] == "--node=" else [word])]
    build(typed)(prog_name="wlab")
