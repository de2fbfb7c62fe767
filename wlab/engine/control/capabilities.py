"""Which commands a run does not offer, and why. docs/own-loop.md has the table for users.

That follows from the parts that its state lacks, from whether its model is sharded, and from its number of ranks.
"""

from collections import defaultdict
from collections.abc import Iterator

from wlab.engine.control.commands import Command, Control, Together, Try, Watch
from wlab.engine.edits.requests import Edit, SettingsEdit
from wlab.engine.training.state import OWN_LOOP, State
from wlab.errors import Refused
from wlab.operations import WEIGHT_OPERATIONS
from wlab.surgery.sharding.network import RESHAPING, RUNNING_ALONE
from wlab.text import Note

Unsupported = dict[str, str]  # from a command, as it is typed after `wlab`, to the reason

WEIGHT_EDITS = "edits of weights"
# Each row is a part of the state, the commands that need it, and the reason to give where it is absent.
_NEEDS = (
    ("position", ("set batch-size",), "it needs a loop over `run.batches`, with a dataset that has a length"),
    ("optimizers", ("optimizer set", "replay", "set eval-every"), OWN_LOOP),
    ("recipe", ("config set",), OWN_LOOP),
)
_NEEDS_NETWORK = (
    *(WEIGHT_EDITS, "layers", "checkpoint", "restore", "undo", "try", "shrink"),
    *("eval", "export", "watch add", "step --node"),
)
_NEEDS_ONE_PROCESS = (
    (("step --node",), "one rank cannot stop within a step while the others go on"),
    (("replay",), "a replay has one process, and the run has several"),
)
_RESHAPING = [row.command for row in WEIGHT_OPERATIONS.values() if row.changes_shapes] + ["shrink"]
_CONTROL_COMMANDS = {"evaluate": "eval", "node": "step --node", "checkpoint": "checkpoint"}


def unsupported_by(state: State, ranks: int) -> Unsupported:
    unsupported = {command: reason for part, commands, reason in _NEEDS if not state.has(part) for command in commands}
    if not state.has("network"):
        unsupported |= dict.fromkeys(_NEEDS_NETWORK, state.why_no_network)
    if state.sharded:
        unsupported |= dict.fromkeys(_RESHAPING, RESHAPING)
        unsupported |= dict.fromkeys(("step --node", "graph", "eval"), RUNNING_ALONE)
    if ranks > 1:
        for commands, reason in _NEEDS_ONE_PROCESS:
            for command in commands:
                unsupported.setdefault(command, reason)
    return unsupported


def require(unsupported: Unsupported, name: str) -> None:
    if name in unsupported:
        raise Refused(_sentence([name], unsupported[name]), code="unsupported_by_run")


def check(unsupported: Unsupported, command: Command) -> None:
    for name in _names_of(command):
        require(unsupported, name)


def notes(unsupported: Unsupported) -> list[str]:
    by_reason = defaultdict(list)
    for name, reason in unsupported.items():
        by_reason[reason].append(name)
    return [Note(_sentence(names, reason), "unsupported_by_run") for reason, names in by_reason.items()]


def _sentence(names: list[str], reason: str) -> str:
    listed = ", ".join(name if name == WEIGHT_EDITS else f"`{name}`" for name in names)
    return f"This run does not offer {listed}: {reason}."


def _names_of(command: Command) -> Iterator[str]:
    match command:
        case Together():
            for edit in command.edits:
                yield from _names_of(edit)
        case Edit(request=SettingsEdit() as settings):
            if settings.batch_size is not None:
                yield "set batch-size"
            if settings.eval_every:
                yield "set eval-every"
        case Edit():
            if command.request.row.kind == "weights":
                yield WEIGHT_EDITS
            yield command.request.row.command
        case Control() if command.action in _CONTROL_COMMANDS:
            yield _CONTROL_COMMANDS[command.action]
        case Watch(condition=str()):
            yield "watch add"
        case Try():
            yield "try"
