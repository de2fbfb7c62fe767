"""The recipe in force, and its hold on a run's data, parameters and gradients."""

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
from wlab.surgery.transaction import Transaction
from wlab.text import count, listed


class ActiveRecipe:
    def __init__(
        self, task: Task, network: Network, preprocessing: Preprocessing, batch_size: Callable[[], int]
    ) -> None:
        self._batch_size = batch_size
        self._task, self._network, self._preprocessing = task, network, preprocessing
        self._learning = {name: p for name, p in network.trained().items() if p.requires_grad}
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
        """One automatic checkpoint in this time is spared; 0 spares none."""
        return 3600.0 * self.recipe["keep_checkpoint_every_n_hours"] if self.recipe else 0.0

    def adopt(self, tx: Transaction, recipe: Recipe | None, global_clip: bool) -> None:
        """All but the optimizer and the settings, which other edits change too."""
        frozen = recipe.frozen(list(self._learning))[0] if recipe else []
        if frozen and len(frozen) == len(self._learning):
            raise Refused(
                "The recipe freezes every parameter. Narrow freeze_variables, or widen update_trainable_variables.",
                code="invalid_recipe",
            )
        for name in set(frozen) ^ set(self.frozen):
            tx.set_attribute(self._learning[name], "requires_grad", name not in frozen)
        learning, model = [p for p in self._learning.values() if p.requires_grad], self._network.model
        gradient_transform, decay = None, recipe and recipe.average_decay
        if recipe and (
            recipe["bias_grad_multiplier"] or recipe["gradient_clipping_by_norm"] > 0 or recipe.micro_batches > 1
        ):
            own = (item for m in model.modules() if not is_norm(m) for item in m.named_parameters(recurse=False))
            biases: list[Tensor] = list({p: None for name, p in own if "bias" in name.split("_")})
            gradient_transform = GradientTransform(
                learning, biases, recipe["bias_grad_multiplier"], recipe["gradient_clipping_by_norm"], global_clip
            )
        self._network.ema.track(tx, [] if decay is None else learning, decay or 0.0)
        self._preprocessing.arrange(tx, recipe, self._batch_size())
        tx.set_attribute(
            self._task, "penalised", _penalised(model) if recipe and recipe["add_regularization_loss"] else []
        )
        new = {"recipe": recipe, "global_clip": global_clip, "gradient_transform": gradient_transform, "frozen": frozen}
        for name, value in (new | {"micro_batches": recipe.micro_batches if recipe else 1}).items():
            tx.set_attribute(self, name, value)

    def notes(self) -> list[str]:
        """What the recipe comes to with this model and this data, where that may be a surprise."""
        if (recipe := self.recipe) is None:
            return []
        idle = explain.idle(recipe) | self._preprocessing.idle(recipe)
        if "add_regularization_loss" in recipe.fields and not _penalised(self._network.model):
            idle["add_regularization_loss"] = "no module has a regularization_loss()"
        notes = [f"The recipe freezes {count(len(self.frozen), 'tensor')}: {listed(self.frozen)}."] * bool(self.frozen)
        notes += recipe.frozen(list(self._network.trained()))[1] + explain.warnings_of(recipe)
        return notes + [f"No effect: {name}, since {why}." for name, why in idle.items()]

    def state_dict(self) -> dict[str, Any] | None:
        return {"text": self.recipe.text, "global_clip": self.global_clip} if self.recipe else None

    def load_state_dict(self, saved: dict[str, Any] | None, tx: Transaction) -> None:
        if saved:
            self.adopt(tx, recipe_of(saved["text"]), saved["global_clip"])
        else:
            self.adopt(tx, None, global_clip=False)


def _penalised(model: nn.Module) -> list[nn.Module]:
    """The outermost modules with a penalty. One that has its own answers for those inside it."""
    if callable(getattr(model, "regularization_loss", None)):
        return [model]
    return list(dict.fromkeys(module for child in model.children() for module in _penalised(child)))
