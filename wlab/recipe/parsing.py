"""Parses a recipe, in protobuf's text format or JSON, into plain dicts. Errors give the line number."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from google.protobuf import json_format, text_encoding, text_format

from wlab.errors import Refused
from wlab.parsing import shortest_decimal
from wlab.protocol import optimization_parameters_pb2, train_pb2
from wlab.recipe.files import MAX_BYTES
from wlab.text import suggest

MAX_DEPTH = 32  # a whole pipeline has about 8 levels
MAX_TOKENS = 50_000
_TRAIN, _OPTIMIZER = train_pb2.TrainConfig, optimization_parameters_pb2.OptimizationParameters
_WRAPPERS: dict[str, Any] = {"train_config": _TRAIN, "optimization_parameters": _OPTIMIZER}
_OTHER_BLOCKS = ("model", "train_input_reader", "eval_config", "eval_input_reader", "graph_rewriter")
_HOURS = "keep_checkpoint_every_n_hours"  # a whole number in our version of the message, and a float later
_TOKEN = re.compile(
    r"""(?P<gap>[\s\ufeff\u200b]+|\#.*|//.*|/\*(?s:.*?)(?:\*/|\Z))|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?|[\w.+-]+|.""",
)
_CLOSERS = {"{": "}", "<": ">", "[": "]"}


class Fields(dict[str, Any]):
    """A parsed message. It contains the fields that the file gives, and indexing any other returns its default.

    A nested message that is left out is None.
    """

    def __init__(self, given: dict[str, Any], defaults: dict[str, Any]) -> None:
        super().__init__(given)
        self.defaults = defaults

    def __missing__(self, name: str) -> Any:
        return self.defaults[name]

    def chosen(self, among: Any = None) -> tuple[str, Any]:
        """The name and value of a oneof's member, or "" and None."""
        return next(((name, value) for name, value in self.items() if among is None or name in among), ("", None))


class Parsed(NamedTuple):
    is_train_config: bool  # or else an OptimizationParameters
    fields: Fields
    eval_averages: bool  # eval_config.use_moving_averages
    other_blocks: list[str]  # the names of a pipeline's blocks that wlab does not use


class _Token(NamedTuple):
    text: str
    line: int
    depth: int


def parse(text: str, source: str) -> Parsed:
    """Parse a recipe. `source` is the name that errors give the text."""
    return _Parser(text, source).parse()


class _Parser:
    def __init__(self, text: str, source: str) -> None:
        self._source = source
        if len(text) > MAX_BYTES:
            self._fail(None, "It is larger than the limit of 1 MiB.", code="limit_exceeded")
        if "\0" in text:
            self._fail(None, "It is not text. Give a recipe in protobuf's text format, or in JSON.")
        self._tokens = list(self._scan(text.encode(errors="replace").decode()))

    def _fail(self, line: int | None, problem: str, code: str = "invalid_recipe") -> NoReturn:
        place = f"{self._source}, line {line}" if line else self._source
        raise Refused(f"{place}: {problem}", code=code) from None

    def _scan(self, text: str) -> Iterator[_Token]:
        opened: list[_Token] = []
        line = 1
        for number, match in enumerate(_TOKEN.finditer(text)):
            word = match[0]
            if number > MAX_TOKENS:
                self._fail(line, f"It has more than the limit of {MAX_TOKENS:,} tokens.", code="limit_exceeded")
            if match["gap"]:
                line += word.count("\n")
                continue
            if word in "\u201c\u201d\u2018\u2019":
                self._fail(line, f'{word} is a typographic quote. Write " in its place.')
            if word[0] in "\"'" and (len(word) < 2 or word[-1] != word[0]):
                self._fail(line, f"The string {word[:40]} has no closing quote.")
            if word in _CLOSERS.values() and (not opened or _CLOSERS[opened.pop().text] != word):
                self._fail(line, f"This {word} closes nothing. Look for a missing or an extra bracket.")
            token = _Token(word, line, len(opened))
            yield token
            if word in _CLOSERS:
                opened.append(token)
                if len(opened) > MAX_DEPTH:
                    self._fail(
                        line, f"It is nested more deeply than the limit of {MAX_DEPTH} levels.", code="limit_exceeded"
                    )
        if opened:
            self._fail(opened[-1].line, f"This {opened[-1].text} is never closed.")

    def parse(self) -> Parsed:
        if not self._tokens:
            self._fail(None, "It is empty. Write a field such as `batch_size: 32`.")
        as_json = self._tokens[0].text == "{"
        if as_json:
            self._json(self._tokens)  # reject malformed JSON first, so that the code below need not handle it
        tokens = self._tokens[1:-1] if as_json else self._tokens
        entries = _entries(tokens)
        names = [name for name, _ in entries]
        wrapper = next((name for name in names if name in _WRAPPERS), None)
        others = [name for name in names if name in _OTHER_BLOCKS]
        if wrapper or others:
            for name, entry in entries:
                if name not in (wrapper, *_OTHER_BLOCKS):
                    hint = "Move it into train_config." if name in _TRAIN.DESCRIPTOR.fields_by_name else ""
                    hint = hint or suggest(name, ("train_config", *_OTHER_BLOCKS))
                    self._fail(entry[0].line, f"A pipeline has no block {name[:60]!r}. {hint}")
            blocks = [entry for name, entry in entries if name == wrapper]
            if len(blocks) != 1 or not any(token.text in "{<" for token in blocks[0]):
                self._fail(blocks[-1][0].line if blocks else None, "A pipeline needs one train_config { ... } block.")
            kind, tokens = _WRAPPERS[wrapper or ""], _inside(blocks[0])
        else:
            known = (k for k in (_TRAIN, _OPTIMIZER) for name in names if name in k.DESCRIPTOR.fields_by_name)
            if (kind := next(known, None)) is None:
                every = [*_WRAPPERS, *_TRAIN.DESCRIPTOR.fields_by_name, *_OPTIMIZER.DESCRIPTOR.fields_by_name]
                first = names[0] if names else ""
                self._fail(self._tokens[0].line, f"A recipe has no field {first[:60]!r}. {suggest(first, every)}")
        self._check_names(tokens, kind.DESCRIPTOR, as_json)
        hours, tokens = self._take_hours(tokens)
        fields = _plain(self._message(kind, tokens, as_json))
        if hours is not None:
            fields[_HOURS] = hours
        return Parsed(kind is _TRAIN, fields, _evaluates_averages(entries), list(dict.fromkeys(others)))

    def _check_names(self, tokens: list[_Token], descriptor: Any, as_json: bool) -> None:
        """Check the field names. protobuf's own errors suggest no correction, and give no line for JSON."""
        oneof_fields: dict[str, str] = {}
        for name, entry in _entries(tokens):
            if (field := descriptor.fields_by_name.get(name)) is None:
                hint = suggest(name, descriptor.fields_by_name) if descriptor.fields else "It takes none."
                self._fail(entry[0].line, f"{descriptor.name} has no field {_name_as_written(entry)!r}. {hint}")
            if not as_json and entry[0].text != name:
                self._fail(entry[0].line, f"Write {entry[0].text} as {name}.")
            if field.containing_oneof and (first := oneof_fields.setdefault(field.containing_oneof.name, name)) != name:
                is_step = descriptor.name == "PreprocessingStep"
                way_out = "Give each its own data_augmentation_options." if is_step else "Keep one."
                self._fail(entry[0].line, f"{first} and {name} exclude each other. {way_out}")
            if field.message_type and field.message_type.name != "FloatValue":
                for inside in _messages(entry):
                    self._check_names(inside, field.message_type, as_json)
            if name == "program":
                self._fail(entry[0].line, XLA_PROGRAM)

    def _take_hours(self, tokens: list[_Token]) -> tuple[float | None, list[_Token]]:
        """Read keep_checkpoint_every_n_hours as a float. Returns it, and the tokens with 0 in its place."""
        for name, entry in _entries(tokens):
            if name == _HOURS and len(entry) > 2:
                try:
                    hours = float(entry[2].text.strip('"'))
                except ValueError:
                    break
                if 0 <= hours < math.inf:
                    return hours, [t._replace(text="0") if t is entry[2] else t for t in tokens]
        return None, tokens

    def _json(self, tokens: list[_Token]) -> Any:
        try:
            return json.loads(_joined(tokens))
        except ValueError as error:
            self._fail(
                getattr(error, "lineno", None), f"It is not valid JSON: {getattr(error, 'msg', 'a huge number')}."
            )

    def _message(self, kind: Any, tokens: list[_Token], as_json: bool) -> Any:
        try:
            if as_json:
                return json_format.Parse(f"{{{_joined(tokens)}}}", kind())
            return text_format.Parse(_joined(tokens), kind())
        except text_format.ParseError as error:
            problem = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error))[:300].rstrip(".")
            problem = re.sub(r'^Message type .* multiple "(\w+)" fields$', r"\1 is given twice. Give it once", problem)
            self._fail(error.GetLine(), f"{problem}.")
        except (json_format.ParseError, ValueError, OverflowError) as error:
            problem = re.split(r"Failed to (?:parse \w+ field|load JSON): ", str(error))[-1][:300].rstrip(".")
            path = re.findall(r"Failed to parse (\w+) field", str(error))
            name = path[-1] if path else ""
            line = next((t.line for t in tokens if t.text.strip('"') == name), None)
            self._fail(line, f"{name}: {problem}." if name else f"{problem}.")


XLA_PROGRAM = (
    "user_defined_program is an XLA program, which only a TPU runs. Write it as a Python function, and use "
    "wlab.optim.UserDefined in the model file."
)


def _joined(tokens: list[_Token]) -> str:
    """The tokens as text, each on the line that it had in the original."""
    words = []
    line = 1
    for token in tokens:
        words.append("\n" * (token.line - line) + token.text)
        line = token.line
    return " ".join(words)


def _entries(tokens: list[_Token]) -> list[tuple[str, list[_Token]]]:
    """A message's fields: each name in snake case, and the tokens from the name on."""
    entries: list[tuple[str, list[_Token]]] = []
    for i, token in enumerate(tokens):
        named = token.depth == tokens[0].depth and (token.text[0].isalpha() or token.text[0] in '"_')
        followed = i + 1 < len(tokens) and tokens[i + 1].text in ":{<"
        if not i or (named and followed and tokens[i - 1].text != ":"):
            name = token.text.strip('"')
            entries.append((re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower(), []))
        entries[-1][1].append(token)
    return entries


def _evaluates_averages(pipeline: list[tuple[str, list[_Token]]]) -> bool:
    """Whether a pipeline turns on eval_config.use_moving_averages."""
    for block_name, block in pipeline:
        if block_name == "eval_config":
            for name, entry in _entries(_inside(block)):
                if name == "use_moving_averages" and any(token.text.lower() in ("true", "t", "1") for token in entry):
                    return True
    return False


def _messages(entry: list[_Token]) -> Iterator[list[_Token]]:
    """What stands between the braces of a field's value, or of each value in its list."""
    start = None
    for i, token in enumerate(entry):
        if start is None and token.text in "{<":
            start = i
        elif start is not None and token.depth == entry[start].depth:
            yield entry[start + 1 : i]
            start = None


def _inside(entry: list[_Token]) -> list[_Token]:
    return next(_messages(entry), [])


def _plain(message: Any) -> Any:
    descriptor = message.DESCRIPTOR
    if descriptor.name == "FloatValue":
        return shortest_decimal(message.value)

    def plain(field: Any, value: Any) -> Any:
        if not isinstance(value, str | bytes) and hasattr(value, "__len__"):
            return [plain(field, item) for item in value]
        if field.enum_type:
            return getattr(field.enum_type.values_by_number.get(value), "name", value)
        if field.message_type:
            return _plain(value)
        return shortest_decimal(value) if isinstance(value, float) else value

    empty = type(message)()
    defaults = {
        field.name: None if field.message_type and field.has_presence else plain(field, getattr(empty, field.name))
        for field in descriptor.fields
    }
    return Fields({field.name: plain(field, value) for field, value in message.ListFields()}, defaults)


def as_text(fields: dict[str, Any], indent: str = "") -> str:
    """Write fields in protobuf's text format."""
    lines = []
    for name, values in fields.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, dict):
                inside = as_text(value, indent + "  ")
                lines.append(f"{indent}{name} {{\n{inside}\n{indent}}}" if inside else f"{indent}{name} {{}}")
            elif isinstance(value, str) and name not in ("method", "jitter_mode", "fine_tune_checkpoint_version"):
                lines.append(f'{indent}{name}: "{text_encoding.CEscape(value.encode(), as_utf8=False)}"')
            else:
                lines.append(f"{indent}{name}: {str(value).lower() if isinstance(value, bool) else value}")
    return "\n".join(lines)


def in_full(value: Any) -> Any:
    """The value with all defaults filled in."""
    if isinstance(value, Fields):
        return {name: in_full(item) for name, item in (value.defaults | value).items() if item is not None}
    return [in_full(item) for item in value] if isinstance(value, list) else value


def _name_as_written(entry: list[_Token]) -> str:
    return entry[0].text.strip('"')[:60]
