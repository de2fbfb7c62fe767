"""Finds the models, the optimizers and the loader of a script that names none of them."""

import gc
import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from wlab.errors import UsageError
from wlab.integrations.data.loaders import Loaders, TrackedLoader, plain_loader
from wlab.integrations.steps.loop_optimizers import plain_optimizer
from wlab.integrations.variables import name_of, variables
from wlab.launch.options import VariableNames
from wlab.surgery.layers import ModelGroup, unwrap
from wlab.surgery.optimizers.combined import trained_by
from wlab.text import suggest

T = TypeVar("T")


class Trained(NamedTuple):
    model: nn.Module
    optimizers: list[Optimizer]
    main_is_named: bool  # it is the first


def alive(kind: type[T]) -> list[T]:
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def _plain_module(module: nn.Module) -> nn.Module:
    return unwrap(module, checked=False)


def _named(name: str, kind: type[T], flag: str) -> T:
    known: dict[str, T] = {key: value for key, value in reversed(list(variables())) if issubclass(type(value), kind)}
    if name not in known:
        raise UsageError(
            f"{flag} {name}: the script has no {kind.__name__} of that name. {suggest(name, known)}",
            code="no_such_variable",
        )
    return known[name]


class Optimizers:
    """The optimizers that the script has made, oldest first, without those that an earlier run followed."""

    def __init__(self, made_earlier: Iterable[Optimizer]) -> None:
        self._known: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        for optimizer in made_earlier:
            self.add(optimizer)

    def add(self, optimizer: Optimizer) -> None:
        self._known[optimizer] = None

    def retire(self, optimizer: Optimizer) -> None:
        for known in list(self._known):
            if plain_optimizer(known) is optimizer:
                del self._known[known]

    def __len__(self) -> int:
        return len(self._known)

    def plain(self) -> list[Optimizer]:
        found = dict.fromkeys(map(plain_optimizer, list(self._known)))
        return [o for o in found if vars(o).get("param_groups") and not hasattr(o, "parts") and trained_by(o)]

    def that_train(self, module: nn.Module) -> list[Optimizer]:
        if not (optimizers := self.plain()):
            return []
        parameters = set(module.parameters())
        return [optimizer for optimizer in optimizers if not parameters.isdisjoint(trained_by(optimizer))]

    def collect(self) -> None:
        if len(self._known) > 1:
            gc.collect()  # a scheduler and its optimizer keep each other alive


def with_other_optimizers(model: nn.Module, main: Optimizer, optimizers: Optimizers) -> Trained:
    if any(other is not main for other in optimizers.that_train(model)):
        optimizers.collect()
    return Trained(model, [main, *(other for other in optimizers.that_train(model) if other is not main)], True)


class Discovery:
    def __init__(self, names: VariableNames) -> None:
        self._names = names

    def trained(self, optimizers: Optimizers, called: nn.Module | None, earlier: set[str]) -> Trained | None:
        """None while no optimizer trains a module. `earlier` has the parameter names of the run to be resumed."""
        optimizers.collect()
        found, main = optimizers.plain(), None
        if self._names.optimizer:
            main = plain_optimizer(_named(self._names.optimizer, Optimizer, "--optimizer"))
            found = [main, *(other for other in found if other is not main)]
        if self._names.model:
            model = _plain_module(_named(self._names.model, nn.Module, "--model"))
            if main:
                return with_other_optimizers(model, main, optimizers)
            return Trained(model, own, False) if (own := optimizers.that_train(model)) else None
        if not (models := _models(found, called)):
            return None
        if len(models) == 1:
            return Trained(models[0], found, main is not None)
        if main and earlier and earlier >= dict(models[0].named_parameters()).keys():
            return with_other_optimizers(models[0], main, optimizers)  # format 1 followed only the named optimizer
        return Trained(_group(models), found, main is not None)

    def loader(self, loaders: Loaders, inputs: Sequence[Tensor]) -> TrackedLoader | None:
        """The one whose batch the model has been given; or else the one that is being iterated over."""
        if self._names.loader:
            return loaders.track(plain_loader(_named(self._names.loader, DataLoader, "--loader")))
        with_batches = [tracked for tracked in loaders if tracked.held]
        for found in (
            [tracked for tracked, _ in loaders.batches_with(inputs)],
            [tracked for tracked in with_batches if any(batch.has_values_of(inputs) for batch in tracked.held)],
            [tracked for tracked in with_batches if tracked.in_pass],
            [tracked for tracked in with_batches if tracked.held[-1].has_shape_of(inputs)],  # next(iter(loader))
        ):
            if found:
                return min(found, key=_rank_of)
        return None


def _rank_of(tracked: TrackedLoader) -> tuple[bool, int]:
    """Of two loaders, as in semi-supervised training, take the one with labels, and then the one that came first."""
    return not (tracked.held and tracked.held[-1].columns), tracked.number


def _models(optimizers: list[Optimizer], called: nn.Module | None) -> list[nn.Module]:
    """The smallest module that has all that is trained. Or else the separate ones, in the optimizers' order."""
    order = {p: i for i, p in enumerate(dict.fromkeys(p for o in optimizers for p in trained_by(o)))}
    if called is not None and {p for p in order if p.requires_grad} <= set(called.parameters()):
        return [called]
    holders: dict[nn.Module, set[Tensor]] = {}
    for module in alive(nn.Module):
        is_ours = type(module) is ModelGroup
        if "_modules" in vars(module) and not is_ours and (own := order.keys() & set(module.parameters())):
            holders[module] = own
    in_modules = set().union(*holders.values())
    whole = [m for m, own in holders.items() if own == in_modules and (called is None or called in m.modules())]
    if whole:
        return [_plain_module(min(whole, key=lambda module: len(list(module.modules()))))]
    inner = {child for module in holders for child in module.children()}
    outermost = sorted((m for m in holders if m not in inner), key=lambda m: min(map(order.__getitem__, holders[m])))
    models: list[nn.Module] = []
    for module in outermost:  # a model may be in several wrappers
        if not any(holders[module] <= holders[other] for other in models):
            models = [*(other for other in models if not holders[other] < holders[module]), module]
    return list(map(_plain_module, models))


def _group(models: list[nn.Module]) -> ModelGroup:
    group = ModelGroup()
    for number, model in enumerate(models, 1):
        names = (name_of(model, nn.Module, _plain_module), type(model).__name__, f"model{number}", f"_model{number}")
        group[next(name for name in names if name and "." not in name and not hasattr(group, name))] = model
    return group
