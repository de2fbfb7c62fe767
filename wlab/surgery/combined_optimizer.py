"""Several optimizers over different parameters, seen as one."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    return optimizer.parts if isinstance(optimizer, Combined) else [optimizer]


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class _States(Mapping[Tensor, Any]):
    def __init__(self, parts: list[Optimizer]) -> None:
        self._parts = parts

    def __getitem__(self, parameter: Tensor) -> Any:
        for part in self._parts:
            if parameter in part.state:
                return part.state[parameter]
        raise KeyError(parameter)

    def __iter__(self) -> Iterator[Tensor]:
        return (parameter for part in self._parts for parameter in part.state)

    def __len__(self) -> int:
        return sum(len(part.state) for part in self._parts)


class Combined(Optimizer):
    """It has no groups and no state of its own. A part may have no parameters, and then keeps its settings."""

    def __init__(self, *parts: Optimizer) -> None:
        self.parts = list(parts)
        self.state = _States(self.parts)  # type: ignore[assignment]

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
        """The state is numbered through all the parts, like one optimizer's. The groups keep their part's numbers."""
        state, groups, first = dict[Any, Any](), [], 0
        for part in self.parts:
            own = part.state_dict()
            state |= {i + first if isinstance(i, int) else i: slots for i, slots in own["state"].items()}
            groups += own["param_groups"]
            first += len(trained_by(part))
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups, first = state_dict["param_groups"], 0
        for part in self.parts:
            size, saved = len(trained_by(part)), state_dict["state"]
            state = {i: saved[i + first] for i in range(size) if i + first in saved}
            state |= {key: value for key, value in saved.items() if not isinstance(key, int) and part is self.parts[0]}
            part.load_state_dict({"state": state, "param_groups": groups[: len(part.param_groups)]})
            groups, first = groups[len(part.param_groups) :], first + size
