"""Finds a tokenizer among the user's objects, and turns tokens into the pieces of a text."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from wlab import frames
from wlab.engine.training.tokens.texts import SEPARATOR
from wlab.surgery.copies.walk import attributes_of
from wlab.text import Note

Decode = Callable[[list[int]], Any]
Named = Iterable[tuple[str, Any]]
_TOKENIZERS = ("Tokenizer", "SentencePieceProcessor")  # parts of class names
_TABLES = frozenset(
    {"itos", "idx2word", "idx2char", "id2word", "id2token", "idx_to_token", "idx_to_char", "ix_to_char"}
)
_DEPTH, _MAX_ATTRIBUTES, _MAX_OBJECTS = 3, 256, 20_000
_NO_TOKENIZER = Note(
    "wlab has found no tokenizer, so these are token ids. Define `decode(ids)` in the script or the model file, or "
    "give `wlab.attach(..., decode=tokenizer.decode)`.",
    "no_tokenizer",
)


class Decoder:
    def __init__(self) -> None:
        self.given: Decode | None = None
        self.variables: Callable[[], Named] = tuple  # where to look for one otherwise
        self._pieces: dict[int, str] = {}

    def pieces(self, texts: Sequence[list[int]]) -> tuple[list[list[str]], list[str]]:
        """A piece of text for each token, and notes. It runs the user's code, so call it on the training thread."""
        self.given = decode = self.given or find_decoder(self.variables())
        note: str = _NO_TOKENIZER
        if decode:
            try:
                return [self._decoded(tokens, decode) for tokens in texts], []
            except Exception as error:  # the user's tokenizer
                note = f"These are token ids, since decoding them raised {frames.headline(error)}"
        return [[" →" if token == SEPARATOR else f" {token}" for token in tokens] for tokens in texts], [note]

    def _decoded(self, tokens: list[int], decode: Decode) -> list[str]:
        for token in set(tokens) - self._pieces.keys() - {SEPARATOR}:
            # Decoded alone, a token would lack the space that it has after another.
            once, twice = str(decode([token])), str(decode([token, token]))
            self._pieces[token] = twice.removeprefix(once) if twice.startswith(once) else once
        pieces = []
        for is_partial, group in groupby(tokens, lambda token: "\ufffd" in self._pieces.get(token, "")):
            run = list(group)
            if is_partial:  # each has a part of a character's bytes
                pieces += [str(decode(run)), *[""] * (len(run) - 1)]
            else:
                pieces += [self._pieces.get(token, " → ") for token in run]
        return pieces


def find_decoder(named: Named) -> Decode | None:
    """A function named `decode` comes first, then a tokenizer, and then a table such as nanoGPT's `itos`."""
    found = list(_within(named))
    for name, value in found:
        if name == "decode" and isinstance(value, FunctionType) and frames.is_users(value.__code__.co_filename):
            return value
    for _, value in found:
        if _is_tokenizer(value):
            return value.decode  # type: ignore[no-any-return]
    for name, value in found:
        if name in _TABLES and type(value) in (dict, list) and value:
            words = value if isinstance(value, dict) else dict(enumerate(value))
            gap = "" if all(len(str(word)) == 1 or str(word).startswith("<") for word in words.values()) else " "
            return lambda ids: gap.join(str(words.get(i, f"<{i}>")) for i in ids)
    return None


def _is_tokenizer(value: Any) -> bool:
    kind = type(value)
    is_named_so = any(word in base.__name__ for base in kind.__mro__ for word in _TOKENIZERS)
    return (is_named_so or kind.__module__ == "tiktoken.core") and callable(getattr(kind, "decode", None))


def _within(named: Named) -> Iterator[tuple[str, Any]]:
    """The variables, then their attributes and items, and so on. No property is run."""
    level = [(name.rpartition(".")[2], value) for name, value in named]
    seen: set[int] = set()
    for _ in range(_DEPTH + 1):
        inner: list[tuple[str, Any]] = []
        for name, value in level:
            yield name, value
            if id(value) in seen or len(seen) > _MAX_OBJECTS:
                continue
            seen.add(id(value))
            if not issubclass(type(value), (ModuleType, type, FunctionType, Tensor, nn.Module)):
                items: Mapping[Any, Any] = value if type(value) is dict else attributes_of(value)
                if len(items) <= _MAX_ATTRIBUTES and not name.startswith("__"):
                    inner += [(key, item) for key, item in items.items() if isinstance(key, str)]
        level = inner
