"""What a run answers to an edit or another command."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class LayerChange(NamedTuple):
    layer: int
    name: str
    neurons: list[int]
    neurons_before: int
    neurons_after: int
    inputs_before: int
    inputs_after: int


class TensorChange(NamedTuple):
    name: str
    shape_before: list[int]
    shape_after: list[int]


@dataclass
class Reply:
    message: str = ""
    changed: bool = True
    notes: list[str] = field(default_factory=list)
    layers: list[LayerChange] = field(default_factory=list)
    samples: list[int] = field(default_factory=list)
    values: dict[str, float] = field(default_factory=dict)
    checkpoint: int | None = None
    dry_run: bool = False
    run: str = ""
    step: int = 0
    layout_version: int = 0
    tensors: list[TensorChange] = field(default_factory=list)
    dry_run_message: str = ""  # replaces `message` in a dry run

    def describe(self, done: str, verb: str, what: str) -> "Reply":
        """Set the message and its dry-run form, as in "Froze neuron 3." and "Would freeze neuron 3."."""
        self.message, self.dry_run_message = f"{done} {what}", f"Would {verb} {what}"
        return self

    def as_dry_run(self) -> "Reply":
        self.dry_run = True
        self.message = self.dry_run_message or self.message
        return self

    def to_dict(self) -> dict[str, Any]:
        """The form that the journal stores."""
        layers = [
            [c.layer, c.name, c.neurons, c.neurons_before, c.neurons_after, c.inputs_before, c.inputs_after]
            for c in self.layers
        ]
        return {
            "message": self.message,
            "changed": self.changed,
            "notes": self.notes,
            "layers": layers,
            "samples": self.samples,
            "values": self.values,
            "checkpoint": self.checkpoint,
            "dry_run": self.dry_run,
            "run": self.run,
            "step": self.step,
            "layout_version": self.layout_version,
            "tensors": [[c.name, c.shape_before, c.shape_after] for c in self.tensors],
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Reply":
        return cls(
            message=stored["message"],
            changed=stored["changed"],
            notes=stored["notes"],
            layers=[LayerChange(*layer) for layer in stored["layers"]],
            samples=stored["samples"],
            values=stored["values"],
            checkpoint=stored["checkpoint"],
            dry_run=stored["dry_run"],
            run=stored["run"],
            step=stored["step"],
            layout_version=stored["layout_version"],
            tensors=[TensorChange(*tensor) for tensor in stored["tensors"]],
        )
