"""The optimizers of a user's own loop. The updates of the main one are the run's steps."""

import weakref
from statistics import fmean
from typing import Any

from torch import nn
from torch.optim import Optimizer

from wlab.integrations.steps.backward_passes import PendingPasses
from wlab.integrations.variables import CallSite, call_site, in_one_loop, name_of
from wlab.surgery.optimizers.combined import CombinedOptimizer, trained_by
from wlab.surgery.optimizers.wrapped import innermost
from wlab.text import Note

# Updates of other optimizers in a row, after which the script is taken to have left the main one. One that was there
# from the start may be a GAN's critic.
_PATIENCE, _PATIENCE_IF_NEW = 1000, 20


def plain_optimizer(optimizer: Any) -> Optimizer:
    """The one that makes the update, inside wrappers such as Accelerate's, Lightning's, SAM and Lookahead."""
    while isinstance(inner := vars(optimizer).get("optimizer", vars(optimizer).get("_optimizer")), Optimizer):
        optimizer = inner
    return innermost(optimizer) if "param_groups" in vars(optimizer) else optimizer


def variable_of(optimizer: Optimizer) -> str | None:
    return name_of(optimizer, Optimizer, plain_optimizer)


class FollowedOptimizer:
    def __init__(self, optimizer: Optimizer, name: str, *, in_network: bool) -> None:
        self.optimizer, self.name = optimizer, name
        self.in_network = in_network  # edits and checkpoints cover its state
        self.patience, self.groups = _PATIENCE, len(optimizer.param_groups)
        self.pending = PendingPasses(optimizer)
        self.losses: list[float] = []  # of its updates since the last step, unless it is the main one
        self.leads = False  # in the loop its updates come ahead of the main one's, so they belong to the next step
        self.updating = False

    @property
    def parameters(self) -> set[Any]:
        return set(trained_by(self.optimizer))


class LoopOptimizers:
    def __init__(self, optimizers: list[Optimizer], model: nn.Module, *, main_is_named: bool) -> None:
        """Unless the user has named the first as the main one, that is whichever makes the first update."""
        self._model, self._model_parameters = model, set(model.parameters())
        self.followed: dict[Optimizer, FollowedOptimizer] = {}
        self.several = False  # more than one is followed
        self.main, *_ = (self._add(optimizer, in_network=True) for optimizer in optimizers)
        self.main_variable = variable_of(self.main.optimizer)
        self._decided = main_is_named
        self._main_site: CallSite = ()  # of its first update
        self._replaced: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.since_main: list[Optimizer] = []  # the others, in the order in which they have stepped since it did
        self.updates_since_main = 0
        self.revision = 0  # changes with `combined`, or with the main one

    def combined(self) -> Optimizer:
        parts = [followed.optimizer for followed in self.followed.values() if followed.in_network]
        return parts[0] if len(parts) == 1 else CombinedOptimizer(*parts)

    @property
    def main_is_gone(self) -> bool:
        """Whether the script has dropped it, or given its variable to another."""
        return self.main_variable is not None and variable_of(self.main.optimizer) is None

    @property
    def has_other_parameters(self) -> bool:
        """Whether the model has gained or lost some since the run began."""
        return set(self._model.parameters()) != self._model_parameters

    @property
    def has_lost_parameters(self) -> bool:
        return not self._model_parameters <= set(self._model.parameters())

    def note(self, *, on_ranks: bool) -> Note | None:
        """What `wlab status` says about them."""
        if not (others := [followed for followed in self.followed.values() if followed is not self.main]):
            return None
        text = (
            f"Steps, train-loss and `wlab set lr` are those of `{self.main.name}`. wlab also follows "
            f"{', '.join(f'`{followed.name}`' for followed in others)}."
        )
        if on_ranks:
            text += " Their losses are those of rank 0."
        if outside := [f"`{followed.name}`" for followed in others if not followed.in_network]:
            text += f" What {', '.join(outside)} trains is not among the layers, nor in the checkpoints."
        return Note(text, "several_optimizers")

    def losses(self, *, leading: bool) -> dict[str, float]:
        """The mean loss of each other optimizer that leads, or that does not."""
        chosen = (followed for followed in self.followed.values() if followed.losses and followed.leads == leading)
        return {f"train-loss-{followed.name}": fmean(followed.losses) for followed in chosen}

    def _add(self, optimizer: Optimizer, *, in_network: bool) -> FollowedOptimizer:
        taken = {followed.name for followed in self.followed.values()}
        names = [variable_of(optimizer), *(f"optimizer{len(taken) + i}" for i in range(1, len(taken) + 2))]
        name = next(name for name in names if name and name not in taken)
        self.followed[optimizer] = FollowedOptimizer(optimizer, name, in_network=in_network)
        self.several = len(self.followed) > 1
        return self.followed[optimizer]

    def will_step(self, optimizer: Optimizer) -> FollowedOptimizer | None:
        """None if the script has gone on to another model."""
        followed = self.followed.get(optimizer)
        if followed is None or followed.groups != len(optimizer.param_groups):
            if self.has_lost_parameters if followed else self.has_other_parameters:  # a new head, say
                self.since_main = [optimizer]
                return None
            followed = followed or self._adopt(optimizer)
            followed.groups = len(optimizer.param_groups)
        elif followed is not self.main:
            takes_over = optimizer in self.since_main and followed.parameters >= self.main.parameters
            if not self._decided or takes_over:
                self._make_main(followed)
        self._decided = True
        if followed is self.main:
            self.since_main, self.updates_since_main = [], 0
            self._main_site = self._main_site or call_site()
            return followed
        followed.leads |= not self._main_site
        self.updates_since_main += 1
        if optimizer not in self.since_main:
            self.since_main.append(optimizer)
        if self.updates_since_main % followed.patience:
            return followed
        will_come_back = not self.main_is_gone and in_one_loop(self._main_site, call_site())  # as from a linear probe
        return followed if will_come_back else None

    def _make_main(self, followed: FollowedOptimizer) -> None:
        self.main, self.revision = followed, self.revision + 1
        self.main_variable = variable_of(followed.optimizer)

    def _adopt(self, optimizer: Optimizer) -> FollowedOptimizer:
        parameters, main = set(trained_by(optimizer)), self.main
        for earlier in [f.optimizer for f in self.followed.values() if not f.in_network and f is not main]:
            if earlier not in self.since_main and variable_of(earlier) is None:
                del self.followed[earlier]  # the script has dropped it, and this one may take its name
        trains_the_model = not parameters.isdisjoint(self._model_parameters)
        old = next((f for f in (main, *self.followed.values()) if not parameters.isdisjoint(f.parameters)), None)
        if old is None and trains_the_model and self.main_is_gone:
            old = main
        if old is not None and optimizer not in self._replaced:  # otherwise the two take turns
            self._replaced.add(old.optimizer)
            del self.followed[old.optimizer]
        new = self._add(optimizer, in_network=trains_the_model or (old is not None and old.in_network))
        if old is not None:
            new.pending.passes = old.pending.take()
        elif trains_the_model:
            new.pending.passes = list(main.pending.passes)
        else:
            if not main.pending.has_gradients:  # the passes were this one's all along
                new.pending.passes = main.pending.take()
            if any(isinstance(parameter, nn.Parameter) and parameter.ndim > 1 for parameter in parameters):
                new.patience = _PATIENCE_IF_NEW
        if old is main:
            self._make_main(new)
        self.revision += 1
        return new
