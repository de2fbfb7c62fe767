"""Finds the terms of a loss that a model, a criterion or the script has put into a dict."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from wlab import frames
from wlab.engine.api import terms_of

_SEARCHES = 4  # backward passes at which the script's variables are looked through
_MAX_ITEMS = 64


def _terms(value: Any) -> dict[str, Tensor] | None:
    """A term is a number that has a graph."""
    if not isinstance(value, Mapping) or not issubclass(type(value), dict) or len(value) > _MAX_ITEMS:
        return None
    with_graph = {key: item for key, item in value.items() if isinstance(item, Tensor) and item.grad_fn is not None}
    return terms_of(with_graph, only_scalars=True)


class TermDicts:
    def __init__(self) -> None:
        self.returned: Any = None  # by a module other than the model, since the last backward pass
        self._searches_left = _SEARCHES
        self._variable: tuple[object, str] | None = None  # with the code that has it

    def take(self, output: Any) -> dict[str, Tensor] | None:
        """Call this as a backward pass begins."""
        returned, self.returned = self.returned, None
        if type(output) is not Tensor and (terms := _terms(output)):
            return terms
        if returned is not None and (terms := _terms(returned)):
            return terms
        return self._among_variables() if self._variable or self._searches_left else None

    def _among_variables(self) -> dict[str, Tensor] | None:
        self._searches_left = max(0, self._searches_left - 1)
        if (frame := frames.script_frame(or_library=True)) is None:
            return None
        variables = frame.f_locals
        is_known = self._variable is not None and self._variable[0] is frame.f_code
        for name in [self._variable[1]] if self._variable and is_known else list(variables):
            if issubclass(type(value := variables.get(name)), dict) and (terms := _terms(value)):
                self._variable = frame.f_code, name
                return terms
        return None
