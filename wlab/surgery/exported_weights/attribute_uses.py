"""How a module's code uses its attributes once it is built, as far as its source tells."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

_SHAPE_CALLS = frozenset("view reshape split unflatten expand narrow zeros ones empty new_zeros rearrange".split())
_SETUP_METHODS = ("__init__", "extra_repr", "__repr__", "_init_weights", "init_weights", "reset_parameters")
HEAD_COUNT = re.compile(r"_?((n|num)_?\w*heads?|(\w+_)?heads|heads?_(num|count)|n?h)")


class Uses(NamedTuple):
    read: set[str]
    shapes: set[str]  # given to a function such as `view` or `split`
    scales: set[str]  # as in `x * math.sqrt(self.width)`, where another value would change the outputs


def uses_in(kind: type) -> Uses:
    uses = Uses(set(), set(), set())
    for node in (node for method in _methods(kind) for node in ast.walk(method)):
        if isinstance(node, ast.Attribute):
            uses.read.add(node.attr)
        elif _called(node) in _SHAPE_CALLS:
            assert isinstance(node, ast.Call)
            uses.shapes.update(*map(_attributes_in, (*node.args, *node.keywords)))
        elif _called(node) in ("sqrt", "rsqrt", "pow") or isinstance(getattr(node, "op", None), ast.Pow):
            names = _attributes_in(node)
            if not any(map(HEAD_COUNT.fullmatch, names)):  # a width over the number of heads stays the same
                uses.scales.update(names)
    return uses


def _methods(kind: type) -> Iterator[ast.AST]:
    for base in kind.__mro__:
        if base in nn.Module.__mro__ or base.__name__ == "PreTrainedModel" or base.__name__.endswith("Mixin"):
            continue
        for name, member in vars(base).items():
            function = getattr(member, "fget", member)
            if inspect.isfunction(function) and name not in _SETUP_METHODS:
                try:
                    yield ast.parse(textwrap.dedent(inspect.getsource(function)))
                except (OSError, SyntaxError):  # without the source, only the names that it reads are known
                    for used in inspect.unwrap(function).__code__.co_names:
                        yield ast.Attribute(ast.Name("self"), used)


def _called(node: ast.AST) -> str | None:
    if not isinstance(node, ast.Call):
        return None
    return getattr(node.func, "attr", None) or getattr(node.func, "id", None)


def _attributes_in(node: ast.AST) -> set[str]:
    found = (inner for inner in ast.walk(node) if isinstance(inner, ast.Attribute))
    return {inner.attr for inner in found if isinstance(inner.value, ast.Name) and inner.value.id == "self"}
