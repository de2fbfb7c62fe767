"""Finds the model, the optimizer and the loader of a script that names none of them."""

import gc
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from wlab import frames
from wlab.errors import UsageError
from wlab.integrations.sample_ids import TrackedLoader
from wlab.launch.options import VariableNames
from wlab.surgery.combined_optimizer import trained_by
from wlab.surgery.layers import unwrap
from wlab.text import suggest

T = TypeVar("T")


def plain_optimizer(optimizer: Any) -> Optimizer:
    """The one inside Accelerate's and Lightning's wrappers."""
    while isinstance(inner := vars(optimizer).get("optimizer", vars(optimizer).get("_optimizer")), Optimizer):
        optimizer = inner
    return optimizer  # type: ignore[no-any-return]


def plain_loader(loader: Any) -> Any:
    return getattr(loader, "base_dataloader", loader)


def alive(kind: type[T]) -> list[T]:
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def _variables() -> Iterator[tuple[str, Any]]:
    """Of the user's frames on the stack, from the inside out, and the attributes of a `self` among them."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frames.is_users(frame.f_code.co_filename):
            for name, value in (*frame.f_locals.items(), *frame.f_globals.items()):
                yield name, value
                if name == "self" and hasattr(value, "__dict__"):
                    own = vars(value) | vars(value).get("_modules", {})
                    yield from ((f"self.{key}", item) for key, item in own.items())


def _named(name: str, kind: type[T], flag: str) -> T:
    known: dict[str, T] = {key: value for key, value in reversed(list(_variables())) if issubclass(type(value), kind)}
    if name not in known:
        raise UsageError(
            f"{flag} {name}: the script has no {kind.__name__} of that name. {suggest(name, known)}",
            code="no_such_variable",
        )
    return known[name]


def _one(found: Sequence[T], what: str, flag: str, plain: Any) -> T:
    if len(found) == 1:
        return found[0]
    kinds = (nn.Module, Optimizer, DataLoader)
    names = {id(plain(v)): key for key, v in _variables() if issubclass(type(v), kinds) and _has(found, plain, v)}
    seen = [f"{names.get(id(item), 'one without a name')} ({type(item).__name__})" for item in found]
    raise UsageError(
        f"wlab cannot tell which {what}. It saw {', '.join(sorted(seen))}. Name one with {flag} NAME.",
        code="ambiguous_name",
    )


def _has(found: Iterable[Any], plain: Any, value: Any) -> bool:
    kind = next((k for k in (nn.Module, Optimizer, DataLoader) if isinstance(value, k)), object)
    return any(isinstance(item, kind) and plain(value) is item for item in found)


class Discovery:
    def __init__(self, variables: VariableNames) -> None:
        self._variables = variables

    def optimizer(self) -> Optimizer | None:
        """None while the script has none."""
        if not (found := list({id(p): p for p in map(plain_optimizer, alive(Optimizer))}.values())):
            return None
        if self._variables.optimizer:
            return plain_optimizer(_named(self._variables.optimizer, Optimizer, "--optimizer"))
        if len(found) > 1:
            del found
            gc.collect()  # a scheduler and its optimizer keep each other alive
            found = list({id(p): p for p in map(plain_optimizer, alive(Optimizer))}.values())
        if self._variables.model:
            own = set(_named(self._variables.model, nn.Module, "--model").parameters())
            found = [optimizer for optimizer in found if own & set(trained_by(optimizer))] or found
        return _one(found, "optimizer to follow", "--optimizer", plain_optimizer)

    def model(self, optimizer: Optimizer, called: nn.Module | None) -> nn.Module:
        """The module that is being called if it has all that is trained; otherwise the smallest one that has."""
        if self._variables.model:
            return unwrap(_named(self._variables.model, nn.Module, "--model"))
        trained = {p for p in trained_by(optimizer) if p.requires_grad}
        if called is not None and trained <= set(called.parameters()):
            return unwrap(called)
        modules = [m for m in alive(nn.Module) if "_parameters" in vars(m) and not trained.isdisjoint(m.parameters())]
        if whole := [m for m in modules if trained <= set(m.parameters()) and (not called or called in m.modules())]:
            inner = {child for module in whole for child in module.children()}
            return unwrap(next(m for m in whole if m not in inner))
        inner = {child for module in modules for child in module.children()}
        found = list(dict.fromkeys(unwrap(module) for module in modules if module not in inner))
        if not found:
            raise UsageError(
                f"The {type(optimizer).__name__} trains no nn.Module, so wlab has no model to follow.",
                code="cannot_attach",
            )
        return _one(found, "of the modules that the optimizer trains is the model", "--model", unwrap)

    def tracked(self, tensors: Sequence[Tensor]) -> TrackedLoader | None:
        if self._variables.loader:
            return TrackedLoader.of(plain_loader(_named(self._variables.loader, DataLoader, "--loader")))
        every = [tracked for tracked in TrackedLoader.every.values() if tracked.held and tracked.loader]
        for found in (
            [t for t in every if any(h.among(tensors, by_value=False) for h in t.held)],
            [t for t in every if any(h.among(tensors, by_value=True) for h in t.held)],
            [t for t in every if t.sampler_proxy()],
        ):
            if found:
                loaders: list[Any] = [tracked.loader for tracked in found]
                return TrackedLoader.of(_one(loaders, "DataLoader has the training data", "--loader", plain_loader))
        return None
