"""Presents several optimizers as one."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from wlab.surgery.optimizers.wrapped import innermost


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    return optimizer.parts if isinstance(optimizer, CombinedOptimizer) else [optimizer]


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def trainers_of(optimizer: Optimizer, parameter: Tensor) -> list[Optimizer]:
    """The parts that update this parameter, each with state of its own. A script may give it to several."""
    if not isinstance(optimizer, CombinedOptimizer):
        return [optimizer]
    return [part for part in optimizer.parts if any(p is parameter for p in trained_by(part))]


class _CombinedState(Mapping[Tensor, Any]):
    def __init__(self, parts: list[Optimizer]) -> None:
        self._outermost = parts

    @property
    def _parts(self) -> Iterator[Optimizer]:
        return map(innermost, self._outermost)

    def __getitem__(self, parameter: Tensor) -> Any:
        for part in self._parts:
            if parameter in part.state:
                return part.state[parameter]
        raise KeyError(parameter)

    def __iter__(self) -> Iterator[Tensor]:
        return (parameter for part in self._parts for parameter in part.state)

    def __len__(self) -> int:
        return sum(len(part.state) for part in self._parts)


class CombinedOptimizer(Optimizer):
    """An optimizer whose parameter groups and state are views of those of its parts.

    A part may have no parameters. It is then never stepped, and keeps its settings.
    """

    def __init__(self, *parts: Optimizer) -> None:
        self.parts = list(parts)
        self.state = _CombinedState(self.parts)  # type: ignore[assignment]

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for part in self.parts for group in part.param_groups]

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in self.parts:
            part.zero_grad()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        for part in self.parts:
            if any(group["params"] for group in part.param_groups):
                part.step()

    def state_dict(self) -> dict[str, Any]:
        """Parameters in `state` are numbered across all parts. Those in `param_groups` are numbered per part."""
        state: dict[Any, Any] = {}
        groups = []
        offset = 0
        for part in self.parts:
            own = innermost(part).state_dict()
            state |= {i + offset if isinstance(i, int) else i: values for i, values in own["state"].items()}
            groups += own["param_groups"]
            offset += len(trained_by(part))
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved, groups = state_dict["state"], state_dict["param_groups"]
        offset = 0
        for part in self.parts:
            size = len(trained_by(part))
            state = {i: saved[i + offset] for i in range(size) if i + offset in saved}
            if part is self.parts[0]:  # state that belongs to no parameter
                state |= {key: value for key, value in saved.items() if not isinstance(key, int)}
            innermost(part).load_state_dict({"state": state, "param_groups": groups[: len(part.param_groups)]})
            groups = groups[len(part.param_groups) :]
            offset += size
