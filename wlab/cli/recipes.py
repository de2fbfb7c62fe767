"""`wlab optimizer` and `wlab config`."""

import shutil
import textwrap
from typing import TYPE_CHECKING, Annotated

import typer

from wlab.cli.session import DryRun, Json, Session, client_command, print_json, reporting, say
from wlab.text import count, listed

if TYPE_CHECKING:
    from wlab.client.results import OptimizerGroup

optimizer = typer.Typer(
    help="""Show or change the optimizer of the live run.

\b
Example:
  wlab optimizer set ftrl lr=0.1 l1=0.01 --match embedding
""",
    no_args_is_help=True,
    rich_markup_mode=None,
)
config = typer.Typer(
    help="""Check a recipe's file, or show or change the recipe of the live run.

\b
Example:
  wlab config check pipeline.config
""",
    no_args_is_help=True,
    rich_markup_mode=None,
)
File = Annotated[str, typer.Argument(metavar="FILE", help="In protobuf's text format, or in JSON.")]
# What `config check` prints in place of these keys of its JSON.
_EFFECT_TITLES = {"rate": "learning rate"}


@optimizer.command("show", short_help="Show which optimizer trains which parameters, and how.")
@client_command
def show_optimizer(session: Session) -> None:
    """Show which optimizer trains which parameters, and with what settings.

    \b
    Example:
      wlab optimizer show
    """
    groups = session.client.optimizers()
    session.show(groups, lambda: say("\n\n".join(_aligned(_rows(group)) for group in groups)))


def _rows(group: "OptimizerGroup") -> dict[str, str]:
    from wlab.recipe.optimizer_choice import in_words

    tag = "" if group.tag is None else f", dynamic: `wlab set lr.{group.tag}=X`"
    origin = "" if group.origin == "wlab" else ", from the model file"
    return {
        "optimizer": f"{group.optimizer}{origin}",
        "trains": f"{listed(group.parameters)} ({count(group.size, 'value')})",
        "lr": f"{group.lr:.6g}{tag}",
        "schedule": group.schedule or "",
        "settings": in_words(group.settings),
    }


def _aligned(rows: dict[str, str]) -> str:
    indent = max(map(len, rows)) + 2
    width = max(60, shutil.get_terminal_size((120, 0)).columns)
    wrapper = textwrap.TextWrapper(
        width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(wrapper.fill(f"{title:<{indent}}{text}") for title, text in rows.items() if text)


@optimizer.command("set")
@client_command
def set_optimizer(
    session: Session,
    choice: Annotated[str, typer.Argument(metavar="FILE|NAME", help="One of the names above, or a file.")],
    settings: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="lr, or any field of the optimizer's message.")
    ] = None,
    match: Annotated[
        str | None, typer.Option(metavar="REGEX", help="Only the parameters whose names start with a match.")
    ] = None,
    dry_run: DryRun = False,
) -> None:
    """Change the optimizer, for the whole model or a part. The weights stay as they are.

    \b
    sgd, momentum, adam, adamw, rms_prop, centered_rms_prop, adadelta,
    adagrad, bounded_adagrad, proximal_adagrad, adagrad_momentum, ftrl,
    online_yogi, proximal_yogi, frequency_estimator, assign;
    or file, to go back to the model file's own optimizer.

    A FILE holds an OptimizationParameters, or a TrainConfig with an optimizer.

    \b
    Example:
      wlab optimizer set ftrl lr=0.1 l1=0.01 --match embedding
    """
    from wlab.recipe.optimizer_arguments import settings_in

    session.reply(session.client.set_optimizer(choice, settings_in(settings or []), match=match, dry_run=dry_run))


@config.command("check", short_help="Explain what a recipe's or an optimizer's file will do.")
def check(file: File, as_json: Json = False) -> None:
    """Explain what a recipe's or an optimizer's file will do, and which of its fields have no effect.

    It needs no run.

    \b
    Example:
      wlab config check pipeline.config
    """
    from wlab.recipe import explain, files

    with reporting(as_json):
        found = explain.explain(files.read(file), file)
    if as_json:
        return print_json(found)
    effects = {_EFFECT_TITLES.get(key, key): text for key, text in found.effects.items()}
    say(f"{file} is a valid {found.kind}.\n\n{_aligned(effects)}")
    if found.no_effect:
        say("\nNo effect:\n" + "\n".join(f"  {name}: {why}" for name, why in found.no_effect.items()))
    for warning in found.warnings:
        say(f"Warning: {warning}", err=True)


@config.command("show", short_help="Print the active recipe.")
@client_command
def show_config(session: Session) -> None:
    """Print the active recipe, including changes by flags and edits, in the format that --config reads.

    \b
    Example:
      wlab config show > recipe.config
    """
    found = session.client.config()
    session.show(found, lambda: say("".join(f"# {note}\n" for note in found.notes) + found.text))


@config.command("set")
@client_command
def set_config(session: Session, file: File, dry_run: DryRun = False) -> None:
    """Change the recipe of the live run. It applies completely or not at all, and its fine_tune_checkpoint is not read.

    \b
    Example:
      wlab config set recipe.config
    """
    session.reply(session.client.set_config(file, dry_run=dry_run))
