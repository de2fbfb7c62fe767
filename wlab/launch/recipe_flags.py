"""The flags --config, --optimizer, --fine-tune and --global-clip, for a new run and for one that is resumed."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from wlab.engine.edits.requests import OptimizerEdit, RecipeEdit
from wlab.errors import UsageError
from wlab.recipe import explain, files, fine_tuning, optimizer_arguments
from wlab.recipe.config import Recipe, recipe_of
from wlab.storage import checkpoint_files
from wlab.surgery.layers import plain_name
from wlab.surgery.network import Network
from wlab.surgery.reshaping.plan import why_fixed
from wlab.surgery.tracing.tracer import OUTPUT


@dataclass(frozen=True)
class StartingRecipe:
    """The flags with their files' contents, as the run folder stores them. None is a flag that was not given."""

    config: str | None = None
    global_clip: bool = False
    optimizer: dict[str, Any] | None = None  # "name" or "text", and "settings"
    fine_tune: str | None = None  # an absolute path

    def to_dict(self) -> dict[str, Any]:
        return {
            "config": self.config,
            "global_clip": self.global_clip,
            "optimizer": self.optimizer,
            "fine_tune": self.fine_tune,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "StartingRecipe":
        return cls(stored["config"], stored["global_clip"], stored["optimizer"], stored["fine_tune"])

    @classmethod
    def read(
        cls, config: str | None, optimizer: str | None, fine_tune: str | None, global_clip: bool
    ) -> "StartingRecipe":
        """Read the files that the flags name, so that a bad one is refused before anything else is done."""
        if config is None and (global_clip or fine_tune is not None):
            raise UsageError("--fine-tune and --global-clip go with --config FILE.", code="conflicting_options")
        text = path = chosen = None
        if config is not None:
            text = files.read(config)
            path = recipe_of(text, config)["fine_tune_checkpoint"]
            path = explain.checkpoint_path(path, config) if path else None
        if fine_tune is not None:
            path = None if fine_tune.strip().lower() in ("", "none") else os.path.abspath(os.path.expanduser(fine_tune))
        if optimizer is not None:
            words = [optimizer] if os.path.exists(os.path.expanduser(optimizer)) else optimizer.split() or [""]
            chosen = optimizer_arguments.optimizer(words[0], optimizer_arguments.settings_in(words[1:]))
        return cls(text, global_clip, chosen, path)

    def after(self, earlier: "StartingRecipe") -> "StartingRecipe":
        """Fill in the flags that were left out from the run's last start."""
        new = earlier if self.config is None else self
        optimizer = self.optimizer
        if not optimizer:  # an earlier --optimizer does not override a new recipe
            optimizer = earlier.optimizer if new.config == earlier.config else None
        return replace(new, optimizer=optimizer)

    @property
    def recipe(self) -> Recipe | None:
        return None if self.config is None else recipe_of(self.config)

    def edits(self, earlier: "StartingRecipe") -> list[RecipeEdit | OptimizerEdit]:
        """The edits that turn the `earlier` flags into these."""
        edits: list[RecipeEdit | OptimizerEdit] = []
        if self.config is not None and (self.config, self.global_clip) != (earlier.config, earlier.global_clip):
            edits.append(RecipeEdit(self.config, self.global_clip))
        if self.optimizer and (edits or self.optimizer != earlier.optimizer):  # the flag overrides the recipe
            chosen = self.optimizer
            edits.append(OptimizerEdit(chosen.get("name"), chosen.get("text"), chosen.get("settings", {})))
        return edits

    def fine_tuned(self, network: Network) -> list[str]:
        """Load the fine-tuning checkpoint into the model, if there is one. Returns remarks for the console."""
        if self.fine_tune is None or self.recipe is None:
            return []
        outputs = [plain_name(layer.name) for layer in network.layers if why_fixed(network.graph, layer) == OUTPUT]
        shared = checkpoint_files.shared_with(Path(self.fine_tune))
        return fine_tuning.load(network.model, self.fine_tune, self.recipe.checkpoint_scope, outputs, shared)


def stored(flags: Mapping[str, Any]) -> StartingRecipe:
    return StartingRecipe.from_dict(flags["recipe"]) if "recipe" in flags else StartingRecipe()
