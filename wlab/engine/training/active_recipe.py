"""The active recipe, and what it does to a run's data, parameters and gradients."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from wlab.engine.data.preprocessing import Preprocessing
from wlab.engine.training.task import Task
from wlab.errors import Refused
from wlab.recipe import explain
from wlab.recipe.config import Recipe, recipe_of
from wlab.recipe.gradients import GradientTransform
from wlab.surgery.layers import is_norm
from wlab.surgery.network import Network
from wlab.surgery.rollback.transaction import Transaction
from wlab.text import Note, count, listed


class ActiveRecipe:
    def __init__(
        self, task: Task, network: Network, preprocessing: Preprocessing, batch_size: Callable[[], int]
    ) -> None:
        self._batch_size = batch_size
        self._task, self._network, self._preprocessing = task, network, preprocessing
        self._trainable = {name: p for name, p in network.trained().items() if p.requires_grad}
        self.recipe: Recipe | None = None
        self.global_clip = False
        self.gradient_transform: GradientTransform | None = None  # None while there is nothing to do to gradients
        self.micro_batches = 1
        self.frozen: list[str] = []

    @property
    def eval_averages(self) -> bool:
        return self.recipe is not None and self.recipe.eval_averages

    @property
    def keep_seconds(self) -> float:
        """One automatic checkpoint per this many seconds is kept for good. 0 turns that off."""
        return 3600.0 * self.recipe["keep_checkpoint_every_n_hours"] if self.recipe else 0.0

    def adopt(self, tx: Transaction, recipe: Recipe | None, global_clip: bool) -> None:
        """Make this the active recipe. Its optimizer and settings are left to the caller, which has edits for them."""
        frozen = recipe.frozen(list(self._trainable))[0] if recipe else []
        if frozen and len(frozen) == len(self._trainable):
            raise Refused(
                "The recipe freezes every parameter. Narrow freeze_variables, or widen update_trainable_variables.",
                code="invalid_recipe",
            )
        for name in set(frozen) ^ set(self.frozen):
            tx.set_attribute(self._trainable[name], "requires_grad", name not in frozen)
        model = self._network.model
        learning = [p for p in self._trainable.values() if p.requires_grad]
        gradient_transform = None
        if recipe and (
            recipe["bias_grad_multiplier"] or recipe["gradient_clipping_by_norm"] > 0 or recipe.micro_batches > 1
        ):
            gradient_transform = GradientTransform(
                learning,
                _biases(model),
                recipe["bias_grad_multiplier"],
                recipe["gradient_clipping_by_norm"],
                global_clip,
            )
        ema_decay = recipe.average_decay if recipe else None
        self._network.ema.track(tx, [] if ema_decay is None else learning, ema_decay or 0.0)
        self._preprocessing.arrange(tx, recipe, self._batch_size())
        penalised = _penalised(model) if recipe and recipe["add_regularization_loss"] else []
        tx.set_attribute(self._task, "penalised", penalised)
        tx.set_attribute(self, "recipe", recipe)
        tx.set_attribute(self, "global_clip", global_clip)
        tx.set_attribute(self, "gradient_transform", gradient_transform)
        tx.set_attribute(self, "frozen", frozen)
        tx.set_attribute(self, "micro_batches", recipe.micro_batches if recipe else 1)

    def notes(self) -> list[str]:
        """Anything surprising that the recipe does, or does not do, with this model and this data."""
        if (recipe := self.recipe) is None:
            return []
        unused = explain.idle(recipe) | self._preprocessing.idle(recipe)
        if "add_regularization_loss" in recipe.fields and not _penalised(self._network.model):
            unused["add_regularization_loss"] = "no module has a regularization_loss()"
        notes = []
        if self.frozen:
            notes.append(f"The recipe freezes {count(len(self.frozen), 'tensor')}: {listed(self.frozen)}.")
        notes += recipe.frozen(list(self._network.trained()))[1] + explain.warnings_of(recipe)
        notes += [Note(f"{name} has no effect, because {why}.", "no_effect") for name, why in unused.items()]
        return notes

    def state_dict(self) -> dict[str, Any] | None:
        return {"text": self.recipe.text, "global_clip": self.global_clip} if self.recipe else None

    def load_state_dict(self, saved: dict[str, Any] | None, tx: Transaction) -> None:
        if saved:
            self.adopt(tx, recipe_of(saved["text"]), saved["global_clip"])
        else:
            self.adopt(tx, None, global_clip=False)


def _biases(model: nn.Module) -> list[Tensor]:
    """Each bias once, apart from those of normalisation layers."""
    named = (item for m in model.modules() if not is_norm(m) for item in m.named_parameters(recurse=False))
    return list(dict.fromkeys(p for name, p in named if "bias" in name.split("_")))


def _penalised(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that have a regularization_loss(). A module's loss is taken to cover its children."""
    if callable(getattr(model, "regularization_loss", None)):
        return [model]
    return list(dict.fromkeys(module for child in model.children() for module in _penalised(child)))
