"""The weight operations as the dashboard offers them: what each asks for, and which are shown first."""

from collections.abc import Callable
from typing import Any, NamedTuple

from wlab.client.parsing import parse_ids, parse_values
from wlab.errors import UsageError


class Question(NamedTuple):
    argument: str  # of the client's method
    hint: str
    read: Callable[[str], Any]


class Operation(NamedTuple):
    title: str
    method: str  # of the client
    questions: tuple[Question, ...] = ()
    fixed: tuple[tuple[str, Any], ...] = ()
    preview: bool = False
    whole_layer: bool = False


def one_number(text: str) -> float:
    if len(values := parse_values(text)) != 1:
        raise UsageError("Give one number.", code="invalid_value")
    return values[0]


def one_whole_number(text: str) -> int:
    if len(ids := parse_ids(text)) != 1:
        raise UsageError("Give one whole number.", code="invalid_value")
    return ids[0]


_INCOMING = Question("incoming", "Which incoming neuron? They count from 0.", one_whole_number)
_FACTOR = Question("factor", "The factor on their updates: 1 is normal, 0.1 a tenth.", one_number)
_HEADS = Question("heads", "Which attention heads? They count from 0, as in 0,2-3.", parse_ids)
_VALUES = "in order of id: numbers, or the path of a .npy file."

OPERATIONS = {
    "freeze": Operation("Freeze", "freeze"),
    "unfreeze": Operation("Unfreeze", "unfreeze"),
    "rate": Operation("Set a rate factor", "lr", (_FACTOR,)),
    "reinit": Operation("Reinitialise (revives dead neurons)", "reinit", preview=True),
    "zero": Operation("Zero", "zero", preview=True),
    "prune": Operation("Prune", "prune", preview=True),
    "grow": Operation(
        "Grow the layer",
        "grow",
        (Question("count", "How many neurons?", one_whole_number),),
        preview=True,
        whole_layer=True,
    ),
    "sort": Operation(
        "Reorder the layer by a statistic",
        "sort",
        (Question("by", "By which column, highest first? For example trigger_rate or weight_norm.", str),),
        preview=True,
        whole_layer=True,
    ),
    "freeze_bias": Operation("Freeze only the bias", "freeze", fixed=(("bias", True),)),
    "freeze_weights": Operation("Freeze only the weights", "freeze", fixed=(("weights", True),)),
    "freeze_incoming": Operation("Freeze one input", "freeze", (_INCOMING,)),
    "unfreeze_incoming": Operation("Unfreeze one input", "unfreeze", (_INCOMING,)),
    "rate_incoming": Operation("Set a rate factor for one input", "lr", (_INCOMING, _FACTOR)),
    "zero_incoming": Operation("Zero one input", "zero", (_INCOMING,), preview=True),
    "prune_heads": Operation("Prune attention heads", "prune", (_HEADS,), preview=True, whole_layer=True),
    "freeze_heads": Operation("Freeze attention heads", "freeze", (_HEADS,), whole_layer=True),
    "unfreeze_heads": Operation("Unfreeze attention heads", "unfreeze", (_HEADS,), whole_layer=True),
    "override_weights": Operation(
        "Write weights",
        "override",
        (Question("weights", f"A row for each neuron, {_VALUES}", parse_values),),
        preview=True,
    ),
    "override_biases": Operation(
        "Write biases",
        "override",
        (Question("biases", f"A bias for each neuron, {_VALUES}", parse_values),),
        preview=True,
    ),
}
