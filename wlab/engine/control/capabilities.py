"""What a run cannot do, given whose loop it is and how many processes it has. docs/own-loop.md has the table."""

from collections import defaultdict
from collections.abc import Iterator

from wlab.engine.control import commands as c
from wlab.errors import Refused
from wlab.text import Note

Unsupported = dict[str, str]  # from the name of a command or a setting to the reason

OWN_LOOP: Unsupported = (
    dict.fromkeys(("undo", "try", "replay"), "wlab cannot rewind your own loop. `wlab restore` brings back weights")
    | dict.fromkeys(("eval", "set eval-every"), "your own loop decides when and how to evaluate")
    | dict.fromkeys(("set batch-size", "optimizer set", "config set"), "your own loop owns its loader and optimizer")
)
RANKS: Unsupported = dict.fromkeys(
    ("watch add", "step --node"), "one rank cannot stop within a step while the others go on"
)
RANKS["replay"] = "a replay has one process, and the run has several"
WEIGHT_EDITS = "edits of weights"
SHARDED: Unsupported = dict.fromkeys(
    (WEIGHT_EDITS, "layers", "checkpoint", "restore", "export", "watch add", "step --node"),
    "under FSDP no rank has the whole model",
)
_EDITS = {
    c.Undo: "undo",
    c.Restore: "restore",
    c.OptimizerEdit: "optimizer set",
    c.RecipeEdit: "config set",
}
_ACTIONS = {"evaluate": "eval", "node": "step --node", "checkpoint": "checkpoint"}


def require(unsupported: Unsupported, name: str) -> None:
    if name in unsupported:
        raise Refused(_sentence([name], unsupported[name]), code="unsupported_by_run")


def check(unsupported: Unsupported, command: c.Command) -> None:
    for name in _needs(command) if unsupported else ():
        require(unsupported, name)


def notes(unsupported: Unsupported) -> list[str]:
    by_reason = defaultdict(list)
    for name, reason in unsupported.items():
        by_reason[reason].append(name)
    return [Note(_sentence(names, reason), "unsupported_by_run") for reason, names in by_reason.items()]


def _sentence(names: list[str], reason: str) -> str:
    listed = ", ".join(name if name == WEIGHT_EDITS else f"`{name}`" for name in names)
    return f"This run does not offer {listed}: {reason}."


def _needs(command: c.Command) -> Iterator[str]:
    match command:
        case c.Together():
            for edit in command.edits:
                yield from _needs(edit)
        case c.Edit(change=c.SettingsEdit() as settings):
            yield from ["set batch-size"] * (settings.batch_size is not None)
            yield from ["set eval-every"] * bool(settings.eval_every)
        case c.Edit(change=c.WeightEdit(operation=operation)):
            yield from (WEIGHT_EDITS, operation)
        case c.Edit():
            yield _EDITS.get(type(command.change), "")
        case c.Control():
            yield _ACTIONS.get(command.action, "")
        case c.Watch(condition=str()):
            yield "watch add"
        case c.Try():
            yield "try"
