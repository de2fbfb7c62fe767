"""The dashboard's menu of weight operations, derived from the table in `wlab.operations`, and what they apply to."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from wlab import edit_commands
from wlab.client.values import parse_values
from wlab.errors import UsageError
from wlab.operations import WEIGHT_OPERATIONS, Argument, Operation
from wlab.parsing import parse_ids, parse_numbers, parse_ranges, parse_share_or_count
from wlab.text import plural, ranges


class Selection(NamedTuple):
    layer: int | str  # an id, or the name of a block
    neurons: list[int] | None  # None is the whole layer
    layout_version: int | None  # the layout in which these ids were chosen

    def __str__(self) -> str:
        if isinstance(self.layer, str):
            return f"all of {self.layer.removeprefix('name:')}"
        if self.neurons is None:
            return f"all of layer {self.layer}"
        return f"{plural(len(self.neurons), 'neuron')} {ranges(self.neurons, 4)} of layer {self.layer}"


class Question(NamedTuple):
    argument: str  # the keyword of `Client.operate` that takes the answer
    text: str
    parse: Callable[[str], Any]


class MenuEntry(NamedTuple):
    operation: Operation
    title: str
    questions: list[Question]
    uses_selection: bool  # whether it applies to the selected neurons, and not to the layer or its heads
    note: str = ""

    @property
    def label(self) -> str:
        return f"{self.title} ({self.note})" if self.note else self.title

    @property
    def needs_preview(self) -> bool:
        return self.operation.destroys_values or self.operation.changes_shapes


def one_number(text: str) -> float:
    if len(values := parse_numbers(text)) != 1:
        raise UsageError(f"{text[:40]!r} is not a single number. Give one number.", code="invalid_value")
    return values[0]


def one_whole_number(text: str) -> int:
    if sum(map(len, parse_ranges(text))) != 1:
        raise UsageError(f"{text[:40]!r} is not a single number. Give one whole number.", code="invalid_value")
    return parse_ids(text)[0]


def step_or_steps_back(text: str) -> dict[str, int]:
    """The keyword argument for `Client.restore`."""
    number = one_whole_number(text.replace(",", ""))
    return {"back": -number} if number < 0 else {"step": number}


# By the type of an argument.
PARSERS: dict[str, Callable[[str], Any]] = {
    "int": one_whole_number,
    "float": one_number,
    "text": str,
    "values": parse_values,
}
_HEADS = Question("heads", "Which attention heads? They count from 0, as in 0,2-3.", parse_ranges)
_WEAKEST = Question(
    "weakest", "How many? Give a share such as 25%, or a number.", lambda text: parse_share_or_count(text, "This")
)


def shrink_arguments(text: str) -> dict[str, Any]:
    """The keyword arguments for `Client.shrink`. A bare share at the start is one of the FLOPs."""
    words = edit_commands.split(text)
    return edit_commands.parse(["shrink", *["--flops"] * text[:1].isdigit(), *words]).arguments


def _question(argument: Argument) -> Question:
    return Question(argument.name, argument.question, PARSERS[argument.type])


def _required_questions(operation: Operation) -> list[Question]:
    return [_question(argument) for argument in operation.arguments if argument.required]


def _entries() -> Iterator[tuple[str, MenuEntry]]:
    """Yield every operation, then the variants for one incoming neuron, and then those for attention heads."""
    for name, operation in WEIGHT_OPERATIONS.items():
        questions = _required_questions(operation)
        yield name, MenuEntry(operation, operation.title, questions, operation.accepts("neurons"), operation.title_note)
    for name, operation in WEIGHT_OPERATIONS.items():
        for argument in operation.arguments:
            if argument.name == "incoming" and not argument.required:
                title = f"{operation.title}, for one incoming neuron"
                questions = [_question(argument), *_required_questions(operation)]
                yield f"{name}:incoming", MenuEntry(operation, title, questions, operation.accepts("neurons"))
    for name, operation in WEIGHT_OPERATIONS.items():
        if operation.accepts("heads"):
            title = f"{operation.title}, for attention heads"
            questions = [_HEADS, *_required_questions(operation)]
            yield f"{name}:heads", MenuEntry(operation, title, questions, uses_selection=False)
        if operation.accepts("weakest"):
            title = f"{operation.title} the least important neurons"
            yield f"{name}:weakest", MenuEntry(operation, title, [_WEAKEST], uses_selection=False)


# By the operation's name, which a variant follows with `:incoming`, `:heads` or `:weakest`.
MENU = dict(_entries())
