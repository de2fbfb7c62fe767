"""The table of operations: each edit that a run accepts, with its arguments and its traits.

The CLI builds its weight commands from this table, and the dashboard its menu. `wlab try` reads which edits can be
tried, and the engine which ones need a snapshot or change the layout, both when it first applies them and when it
replays them. `engine/edits/` has the code of each row. This module imports nothing heavy, since every command loads it.
"""

from collections.abc import Collection
from typing import Literal, NamedTuple

from wlab.errors import UsageError

Selector = Literal["neurons", "where", "heads", "weakest"]


class Argument(NamedTuple):
    """An argument of a weight operation."""

    name: str  # the client's keyword, and with two dashes the CLI's option
    field: str  # the field of the WeightEdit message that carries it
    type: Literal["int", "float", "text", "values"]
    metavar: str
    help: str
    question: str  # what the dashboard asks
    required: bool = True


class Switch(NamedTuple):
    """A flag that picks one operation among those that share a command."""

    name: str
    help: str


class Operation(NamedTuple):
    name: str  # as the journal stores it; in upper case, a weight operation's name on the wire
    command: str  # as it is typed after `wlab`
    kind: str = "weights"  # the kind of its journal entry, and its field in an EditRequest

    destroys_values: bool = False  # the run saves a snapshot first
    changes_shapes: bool = False  # neuron ids may mean other neurons afterwards
    can_be_tried: bool = True
    can_be_typed: bool = True  # otherwise wlab journals it by itself

    # The rest is for weight operations only.
    title: str = ""  # in the dashboard
    title_note: str = ""  # follows the title in the dashboard's menu
    selectors: tuple[Selector, ...] = ("neurons", "where", "heads")  # if none is given, the whole layer is edited
    arguments: tuple[Argument, ...] = ()
    switch: Switch | None = None
    asks: Literal["never", "without_ids", "always"] = "never"  # whether the CLI shows a dry run and asks first
    help: str = ""  # of the command; where several rows share a command, the first has it

    @property
    def is_weights(self) -> bool:
        return self.kind == "weights"

    @property
    def writes_weights(self) -> bool:
        return self.kind in ("weights", "shrink") and (self.destroys_values or self.changes_shapes)

    @property
    def outdates_metrics(self) -> bool:
        """Whether figures from before the edit may no longer hold. A recipe decides how the model is evaluated."""
        return self.writes_weights or self.kind == "recipe"

    def accepts(self, argument: str) -> bool:
        return argument in self.selectors or any(argument == own.name for own in self.arguments)


_INCOMING = Argument(
    "incoming",
    "incoming",
    "int",
    "N",
    "Only the weights that read this incoming neuron.",
    "Which incoming neuron? They count from 0.",
    required=False,
)
_FACTOR = Argument(
    "factor",
    "factor",
    "float",
    "X",
    "The learning rate factor. It is 0 or more, and 1 is normal.",
    "Which learning rate factor? 1 is normal, and 0.1 is a tenth.",
)
_WEIGHTS = Argument(
    "weights",
    "values",
    "values",
    "V",
    "A row of weights for each neuron, as numbers or a .npy file.",
    "Give a row for each neuron, in order of id, as numbers or the path of a .npy file.",
)
_BIASES = Argument(
    "biases",
    "values",
    "values",
    "V",
    "A bias for each neuron, as numbers or a .npy file.",
    "Give a bias for each neuron, in order of id, as numbers or the path of a .npy file.",
)
_COUNT = Argument("count", "count", "int", "N", "How many neurons to add.", "How many neurons?")
_STATISTIC = Argument(
    "by",
    "statistic",
    "text",
    "STAT",
    "A column of `wlab neurons`.",
    "By which column, highest first? For example trigger_rate or weight_norm.",
)

_ROWS = (
    Operation(
        "freeze",
        "freeze",
        title="Freeze",
        help="""Keep neurons bit-identical, under any optimizer.

        Their norm layer's values and their optimizer state are frozen too. Without --neurons, --where or --heads,
        the whole layer is frozen.

        \b
        Example:
          wlab freeze --layer 3 --neurons 1,2
        """,
    ),
    Operation("freeze_bias", "freeze", title="Freeze only the bias", switch=Switch("bias", "Freeze only the bias.")),
    Operation(
        "freeze_incoming",
        "freeze",
        title="Freeze only the weights",
        arguments=(_INCOMING,),
        switch=Switch("weights", "Freeze only the weights."),
    ),
    Operation(
        "unfreeze",
        "unfreeze",
        title="Unfreeze",
        arguments=(_INCOMING,),
        help="""Lift every kind of freeze. A learning rate factor that was set earlier applies again.

        \b
        Example:
          wlab unfreeze --layer 3 --where frozen
        """,
    ),
    Operation(
        "rate",
        "lr",
        title="Set a learning rate factor",
        arguments=(_FACTOR, _INCOMING),
        help="""Scale the learning rate of some neurons.

        To change the learning rate of the whole run, use `wlab set lr=X`.

        \b
        Example:
          wlab lr --layer 3 --neurons 0-7 --factor 0.1
        """,
    ),
    Operation(
        "zero",
        "zero",
        destroys_values=True,
        title="Zero",
        arguments=(_INCOMING,),
        asks="without_ids",
        help="""Set the weights and biases of neurons to zero. With --incoming, zero only the weights from that neuron.

        \b
        Example:
          wlab zero --layer 3 --neurons 4 --incoming 7
        """,
    ),
    Operation(
        "reinit",
        "reinit",
        destroys_values=True,
        title="Reinitialise",
        title_note="revives dead neurons",
        asks="without_ids",
        help="""Give neurons new random weights. This revives dead ones.

        \b
        Example:
          wlab reinit --layer 3 --where dead
        """,
    ),
    Operation(
        "override_weights",
        "override",
        destroys_values=True,
        title="Write weights",
        selectors=("neurons",),
        arguments=(_WEIGHTS,),
        help="""Write your own weights or biases, in the order of --neurons.

        \b
        Example:
          wlab override --layer 3 --neurons 2,5 --biases 0.1,-0.5
        """,
    ),
    Operation(
        "override_biases",
        "override",
        destroys_values=True,
        title="Write biases",
        selectors=("neurons",),
        arguments=(_BIASES,),
    ),
    Operation(
        "prune",
        "prune",
        destroys_values=True,
        changes_shapes=True,
        title="Prune",
        selectors=("neurons", "where", "heads", "weakest"),
        asks="always",
        help="""Remove neurons, and everything that is coupled to them.

        \b
        Example:
          wlab prune --layer 3 --where dead --dry-run
          wlab prune --layer 3 --weakest 25%
          wlab prune --layer transformer.h.0.attn.c_attn --heads 0,1
        """,
    ),
    Operation(
        "grow",
        "grow",
        changes_shapes=True,
        title="Grow the layer",
        selectors=(),
        arguments=(_COUNT,),
        help="""Add neurons. The model's outputs stay the same.

        An attention layer grows by whole heads. If a norm layer normalises across the neurons, the outputs do
        change, and the reply says by how much.

        \b
        Example:
          wlab grow --layer 3 --count 8
        """,
    ),
    Operation(
        "sort",
        "sort",
        changes_shapes=True,
        title="Reorder the layer by a statistic",
        selectors=(),
        arguments=(_STATISTIC,),
        help="""Reorder a layer's neurons by a statistic, highest first.

        \b
        Example:
          wlab sort --layer 3 --by trigger_rate
        """,
    ),
    Operation("shrink", "shrink", "shrink", destroys_values=True, changes_shapes=True),
    Operation("end_shrink", "shrink --cancel", "shrink", can_be_tried=False, can_be_typed=False),
    Operation("deny", "deny", "samples"),
    Operation("allow", "allow", "samples"),
    Operation("relabel", "relabel", "relabel"),
    Operation("fixes", "fixes import", "fixes", can_be_typed=False),
    Operation("set", "set", "settings"),
    Operation("set_optimizer", "optimizer set", "optimizer", destroys_values=True),
    Operation("set_config", "config set", "recipe", destroys_values=True),
    Operation("skip", "resume --skip", "skip", can_be_tried=False),
    Operation("dropped", "resume", "dropped", can_be_tried=False, can_be_typed=False),
    Operation("restore", "restore", "restore", changes_shapes=True, can_be_tried=False),
    Operation("undo", "undo", "undo", changes_shapes=True, can_be_tried=False),
)

OPERATIONS = {operation.name: operation for operation in _ROWS}
WEIGHT_OPERATIONS = {name: operation for name, operation in OPERATIONS.items() if operation.is_weights}
WEIGHT_COMMANDS = {
    first.command: [operation for operation in WEIGHT_OPERATIONS.values() if operation.command == first.command]
    for first in WEIGHT_OPERATIONS.values()
}


def choose_operation(command: str, options: Collection[str]) -> Operation:
    """Return the first operation of a weight command that takes all of these options and needs no others."""
    operations = WEIGHT_COMMANDS[command]
    choices = {option for operation in operations for option in _own_options(operation)}
    given = choices.intersection(options)
    for operation in operations:
        required = {argument.name for argument in operation.arguments if argument.required}
        if required <= given <= set(_own_options(operation)):
            return operation
    forms = [" ".join(f"--{option}" for option in _own_options(operation)) for operation in operations]
    raise UsageError(
        f"`wlab {command}` takes either {' or '.join(form for form in forms if form)}. Give only one of them.",
        code="conflicting_options",
    )


def _own_options(operation: Operation) -> list[str]:
    names = [argument.name for argument in operation.arguments]
    return [operation.switch.name, *names] if operation.switch else names
