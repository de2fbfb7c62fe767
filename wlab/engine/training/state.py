"""Everything that a checkpoint holds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from wlab.engine.data.batches import Batch, BatchIterator
from wlab.engine.data.sample_records import Samples
from wlab.engine.training.active_recipe import ActiveRecipe
from wlab.engine.training.lr_schedule import Schedule
from wlab.engine.training.neuron_stats import NeuronStats
from wlab.engine.training.optimizers import Optimizers
from wlab.engine.training.task import Task
from wlab.errors import Refused
from wlab.storage import codec
from wlab.surgery.network import Network
from wlab.surgery.rng import RNGState
from wlab.surgery.transaction import Transaction


@dataclass(frozen=True)
class Settings:
    name: str
    batch_size: int
    eval_every: int
    checkpoint_every: int
    limit: int | None  # the step at which the run pauses

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "batch_size": self.batch_size,
            "eval_every": self.eval_every,
            "checkpoint_every": self.checkpoint_every,
            "limit": self.limit,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Settings":
        return cls(
            stored["name"], stored["batch_size"], stored["eval_every"], stored["checkpoint_every"], stored["limit"]
        )

    def updated(self, changes: dict[str, Any]) -> "Settings":
        return Settings.from_dict(self.to_dict() | changes)


@dataclass
class State:
    task: Task
    network: Network
    schedule: Schedule
    batch_iterator: BatchIterator
    neurons: NeuronStats
    samples: dict[str, Samples]  # by origin
    settings: Settings
    seed: int
    class_names: list[str] | None
    metrics: dict[str, float]  # the latest value of each
    optimizers: Optimizers
    active_recipe: ActiveRecipe
    step: int = 0  # updates done
    age: int = 0  # samples trained on
    draws: int = 0  # edits that drew random weights, so that no two draw the same
    eval_due: bool = False  # this step's scheduled evaluation has not finished
    watching: Callable[[], list[dict[str, Any]]] = list  # the watchpoints, which only an exact restore takes back
    rewinds: bool = True  # false in a user's own loop, whose data, schedule and random streams only go forward
    unsupported: dict[str, str] = field(default_factory=dict)  # see `abilities`
    outbox: list[Any] | None = None  # on rank 0 of several: changes that the others lack, with None for "everything"

    def tell_ranks(self, change: object = None) -> None:
        if self.outbox is not None:
            self.outbox.append(change)

    @property
    def train(self) -> Samples:
        return self.samples["train"]

    def stateful(self) -> nn.Module:
        """All the modules that a forward pass may change."""
        return nn.ModuleList(m for m in (self.network.model, self.task.loss) if isinstance(m, nn.Module))

    def next_batch(self) -> Batch:
        """The same one, until it is consumed. This may reseed the process's random streams."""
        batch = self.batch_iterator.next(self.settings.batch_size, self.train.denied)
        if self.train.relabels and batch.ids is not None:
            return batch._replace(data=self.train.relabelled(batch.ids, batch.data))
        return batch

    def split(self, origin: str) -> Samples:
        if origin not in ("train", "eval"):
            raise Refused(f"There is no origin {origin!r}. Use 'train' or 'eval'.", code="invalid_value")
        if origin not in self.samples:
            raise Refused("This run has no evaluation data. Define `eval_data` in the model file.", code="no_eval_data")
        return self.samples[origin]

    def capture(self) -> dict[str, Any]:
        """The tensors are the live ones: encode the result before anything changes."""
        recipe = {"optimizers": self.optimizers.layout(), "recipe": self.active_recipe.state()}
        return self._light() | recipe | {"network": self.network.state(), "watchpoints": self.watching()}

    def load(self, tx: Transaction, saved: dict[str, Any]) -> None:
        device = self.network.device
        live, rates = self._light(), [group["lr"] for group in self.network.optimizer.param_groups]
        old = codec.decode(*codec.encode(live), device)
        tx.on_rollback(lambda: self._load_light(old))
        self.optimizers.load_layout(tx, saved.get("optimizers", []))
        self.active_recipe.load_state(tx, saved.get("recipe"), saved["settings"]["batch_size"])
        network = saved["network"]
        for part in ("optimizer", "extra"):
            network[part] = codec.fill_opaque(network[part], self.network.state()[part])
        self.network.load_state(tx, network)
        if not self.rewinds:
            saved = saved | {"random": live["random"], "position": live["position"]}
            for group, rate in zip(self.network.optimizer.param_groups, rates):
                group["lr"] = rate
        self._load_light(saved)
        tx.on_commit(self.tell_ranks)

    def _light(self) -> dict[str, Any]:
        loss = self.task.loss
        return {
            "counters": (self.step, self.age, self.draws, self.eval_due),
            "position": (self.batch_iterator.epoch, self.batch_iterator.position),
            "settings": self.settings.to_dict(),
            "metrics": self.metrics,
            "schedule": self.schedule.state(),
            "neurons": self.neurons.state(),
            "samples": {origin: samples.saved() for origin, samples in self.samples.items()},
            "loss": loss.state_dict() if isinstance(loss, nn.Module) else None,
            "random": RNGState.capture(self.network.device).to_tuple(),
        }

    def _load_light(self, saved: dict[str, Any]) -> None:
        self.step, self.age, self.draws, self.eval_due = saved["counters"]
        self.batch_iterator.move_to(*saved["position"])
        self.settings = Settings.from_dict(saved["settings"])
        self.metrics = saved["metrics"]
        self.schedule.load_state(saved["schedule"])
        self.neurons.load_state(saved["neurons"])
        for origin, samples in self.samples.items():
            samples.load_state(saved["samples"][origin])
        if isinstance(loss := self.task.loss, nn.Module) and saved["loss"]:
            live = loss.state_dict()  # with --resume, the file may have another loss by now
            loss.load_state_dict(
                {k: v for k, v in saved["loss"].items() if k in live and live[k].shape == v.shape}, strict=False
            )
        RNGState.from_tuple(saved["random"]).restore(self.network.device)
