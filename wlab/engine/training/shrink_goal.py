"""The shrink that is under way. It is a part of the run's state, so it goes on after a crash."""

from dataclasses import dataclass, field
from typing import Any

from wlab.surgery.shrinking.costs import Measure


@dataclass(frozen=True)
class ShrinkGoal:
    measure: Measure
    share: float  # of the size at the start
    start_step: int
    steps: int
    round_steps: list[int]  # the step of each round, counted from the start
    multiple: int | None
    kept: list[int]  # layer ids
    max_drop: float | None
    uniform: bool
    before: dict[str, float]  # the model's figures at the start
    # How those were measured, so that the later ones can be compared with them.
    batch_size: int = 0  # 0 if wlab could not make the run's batches
    on_training_data: bool = False
    rounds_done: int = 0
    # What has been learnt about the groups, by their names.
    square: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)  # with the reason

    @property
    def start_size(self) -> float:
        return self.before["flops" if self.measure == "flops" else "parameters"]

    @property
    def final_size(self) -> float:
        return self.share * self.start_size

    @property
    def has_rounds(self) -> bool:
        return self.rounds_done < len(self.round_steps)

    @property
    def next_size(self) -> float:
        """Each round keeps the same share of what the one before has left."""
        return float(self.start_size * self.share ** ((self.rounds_done + 1) / len(self.round_steps)))

    def allows(self, accuracy: float | None) -> bool:
        if self.max_drop is None:
            return True
        return accuracy is not None and self.before["accuracy"] - accuracy <= self.max_drop + 1e-9

    def to_dict(self) -> dict[str, Any]:
        return {
            "measure": self.measure,
            "share": self.share,
            "start_step": self.start_step,
            "steps": self.steps,
            "round_steps": self.round_steps,
            "multiple": self.multiple,
            "kept": self.kept,
            "max_drop": self.max_drop,
            "uniform": self.uniform,
            "before": self.before,
            "batch_size": self.batch_size,
            "on_training_data": self.on_training_data,
            "rounds_done": self.rounds_done,
            "square": self.square,
            "refused": self.refused,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any] | None) -> "ShrinkGoal | None":
        return cls(**stored) if stored else None
