"""A run's state: a dict of named parts, each with `state_dict` and `load_state_dict`.

A part's name is its key in a checkpoint. Kinds of run differ in which parts they have, and `control/capabilities.py`
derives from that what each kind offers.

| Part | `wlab serve` | `run.batches` | other own loops | own loop, if wlab cannot trace the model |
|---|---|---|---|---|
| counters, settings, metrics, schedule, samples, loss, tokens, spikes, rules, shrink | yes | yes | yes | yes |
| network, neurons | yes | yes | yes | no |
| position, random | yes | yes | no | no |
| optimizers, recipe | yes | no | no | no |
| labels, calls, scalers, registered | no | yes | yes | yes |
"""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar

import torch
from torch import nn

from wlab.engine.data.batches import Batch, BatchIterator
from wlab.engine.data.sample_records import Samples
from wlab.engine.training.active_recipe import ActiveRecipe
from wlab.engine.training.lr_schedule import Schedule
from wlab.engine.training.neuron_stats import NeuronStats
from wlab.engine.training.optimizers import Optimizers
from wlab.engine.training.parts import LossPart, NetworkPart, SamplesPart, with_layer_ids
from wlab.engine.training.script_trials import ScriptTrials
from wlab.engine.training.shrink_goal import ShrinkGoal
from wlab.engine.training.spikes import SpikeDetector
from wlab.engine.training.task import Task
from wlab.engine.training.tokens.counter import Tokens
from wlab.engine.training.tokens.decoding import Decoder
from wlab.errors import Refused
from wlab.storage import old_metrics
from wlab.surgery.layers import Layer, Mask
from wlab.surgery.network import Network
from wlab.surgery.rollback.transaction import Transaction
from wlab.surgery.sharding.network import ShardedNetwork

T = TypeVar("T")
OWN_LOOP = "your script has its own training loop and optimizer"
SHARDED_PARTS = ("network", "neurons")  # under FSDP2, each rank has its own share of these
# Each part needs those before it: the optimizer's state needs its parameter groups, and the schedule needs both.
_LOAD_ORDER = (
    "counters",
    "settings",
    "metrics",
    "position",
    "optimizers",
    "recipe",
    "network",
    "schedule",
    "neurons",
    "labels",
    "calls",
    "samples",
    "loss",
    "tokens",
    "spikes",
    "rules",
    "shrink",
    "scalers",
    "registered",
    "random",
)
# Older checkpoints lack these.
_OPTIONAL = ("labels", "calls", "tokens", "spikes", "rules", "shrink", "scalers", "registered")


class Part(Protocol):
    def state_dict(self) -> Any:
        """The tensors are the live ones, so encode the result before anything changes."""

    def load_state_dict(self, saved: Any, tx: Transaction) -> None:
        """Rolling back `tx` takes the load back."""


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


class _Attributes:
    """A part that is a few attributes of the state itself."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], None]) -> None:
        self._read, self._write = read, write

    def state_dict(self) -> Any:
        return self._read()

    def load_state_dict(self, saved: Any, tx: Transaction) -> None:
        tx.on_rollback(partial(self._write, self._read()))
        self._write(saved)


class State:
    def __init__(
        self,
        task: Task,
        schedule: Schedule,
        samples: dict[str, Samples],
        settings: Settings,
        seed: int,
        class_names: list[str] | None,
    ) -> None:
        """This makes the parts that every run has. Whoever builds the state adds the others to `parts`."""
        self.task, self.schedule, self.settings = task, schedule, settings
        self.samples = samples  # by origin: "train", and "eval" if the run has evaluation data
        self.train = samples["train"]
        self.evaluated_samples: Samples | None = None  # by `wlab eval` in an own loop. They are not saved
        self.seed, self.class_names = seed, class_names
        self.step = 0  # updates made
        self.age = 0  # samples trained on
        self.draws = 0  # edits that drew random weights, so that no two draw the same
        self.eval_due = False  # this step's scheduled evaluation has not finished
        self.why_no_network = ""  # if it has none
        self.observed_epoch = 0  # of an own loop, which has no position
        # These are for own loops, and are not saved.
        self.batches_to_skip = 0
        self.loop_began_at = -1  # the step at which a script began a further loop over `run.batches`
        self.drops_next_update = False  # as it did when the run first came this way
        self.script_trials = ScriptTrials()
        self.at_step_start: dict[str, Any] = {}  # state dicts that stand for parts which a step under way has moved
        self.tokens, self.decoder = Tokens(task.model, task.device), Decoder()
        self.spikes = SpikeDetector()
        self.rules_that_hold: frozenset[int] = frozenset()  # they fire again only once their condition has been false
        self.shrink: ShrinkGoal | None = None
        self.parts: dict[str, Part] = {
            "counters": _Attributes(self._counters, self._set_counters),
            "settings": _Attributes(lambda: self.settings.to_dict(), self._set_settings),
            "metrics": _Attributes(lambda: self.stored_metrics, self._set_metrics),
            "schedule": schedule,
            "samples": SamplesPart(samples),
            "loss": LossPart(task),
            "tokens": self.tokens,
            "spikes": self.spikes,
            "rules": _Attributes(lambda: sorted(self.rules_that_hold), self._set_rules),
            "shrink": _Attributes(lambda: self.shrink and self.shrink.to_dict(), self._set_shrink),
        }
        self.metrics: dict[str, float] = {"model-params": self.count_parameters()}  # the latest value of each
        self.old_metrics: dict[str, float] = {}  # those that have not been measured since an edit of the weights
        # What is derived from the state is keyed by these, so that nobody has to invalidate it.
        self._revisions = itertools.count(1)
        self.revision = 0  # new after a step, a scheduled evaluation, an edit or a load
        self.last_change = 0  # the revision that the latest edit or load made
        self.change_listeners: list[Callable[[Any], object]] = []

    # The parts that only some runs have. Asking for one that is absent refuses the request.

    def has(self, part: str) -> bool:
        return part in self.parts

    @cached_property
    def network(self) -> Network:
        return self._part("network", NetworkPart, self.why_no_network).network

    @property
    def sharded(self) -> ShardedNetwork | None:
        """The network, if each rank has only a shard of it."""
        return self.network if self.has("network") and isinstance(self.network, ShardedNetwork) else None

    @cached_property
    def neurons(self) -> NeuronStats:
        return self._part("neurons", NeuronStats, self.why_no_network)

    @cached_property
    def batches(self) -> BatchIterator:
        return self._part("position", BatchIterator, OWN_LOOP)

    @cached_property
    def optimizers(self) -> Optimizers:
        return self._part("optimizers", Optimizers, OWN_LOOP)

    @cached_property
    def recipe(self) -> ActiveRecipe:
        return self._part("recipe", ActiveRecipe, OWN_LOOP)

    def _part(self, name: str, kind: type[T], why_absent: str) -> T:
        if not isinstance(part := self.parts.get(name), kind):
            raise Refused(f"This run does not offer that: {why_absent}.", code="unsupported_by_run")
        return part

    @property
    def can_repeat_steps(self) -> bool:
        """A step can be taken again only if its batch and its RNG state are part of the state."""
        return "position" in self.parts and "random" in self.parts

    @property
    def can_rewind_data(self) -> bool:
        return self.can_repeat_steps and self.batches.can_rewind

    @property
    def can_leave_step(self) -> bool:
        """wlab can raise in the middle of a step only if the loop is its own."""
        return not self.task.observed

    # Saving and loading

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self.parts.items()} | self.at_step_start

    def load_state_dict(self, saved: dict[str, Any], tx: Transaction, without: Collection[str] = ()) -> None:
        names = self.parts.keys() - without
        if "network" in names and (ids := self.network.new_layer_ids(saved["network"])):
            saved = with_layer_ids(saved, ids)
        for name in sorted(names, key=_LOAD_ORDER.index):
            self.parts[name].load_state_dict(saved.get(name) if name in _OPTIONAL else saved[name], tx)
        tx.on_commit(self.record_change)

    def _counters(self) -> tuple[int, int, int, bool]:
        return self.step, self.age, self.draws, self.eval_due

    def _set_counters(self, saved: tuple[int, int, int, bool]) -> None:
        self.step, self.age, self.draws, self.eval_due = saved

    def _set_settings(self, saved: dict[str, Any]) -> None:
        self.settings = Settings.from_dict(saved)

    def _set_rules(self, saved: list[int] | None) -> None:
        self.rules_that_hold = frozenset(saved or ())

    def _set_shrink(self, saved: dict[str, Any] | None) -> None:
        self.shrink = ShrinkGoal.from_dict(saved)

    def _set_metrics(self, saved: dict[str, float]) -> None:
        self.metrics, self.old_metrics = old_metrics.split(saved)

    @property
    def stored_metrics(self) -> dict[str, float]:
        return old_metrics.stored(self.metrics, self.old_metrics)

    # Moving on

    def count_step(self) -> None:
        self.step += 1
        self.revision = next(self._revisions)

    def set_metrics(self, metrics: dict[str, float]) -> None:
        """The dicts are replaced, since a published status shares them."""
        self.metrics = self.metrics | metrics
        if self.old_metrics:
            self.old_metrics = {name: value for name, value in self.old_metrics.items() if name not in metrics}

    def outdate_metrics(self) -> None:
        self.metrics, self.old_metrics = old_metrics.outdated(self.metrics, self.old_metrics)

    def count_dropped_update(self) -> None:
        """An own loop has gone through a step without its update, which may have changed its EMA all the same."""
        self.drops_next_update = False
        self.revision = next(self._revisions)

    def finish_evaluation(self) -> None:
        self.eval_due = False
        self.revision = next(self._revisions)

    def record_change(self, change: object = None) -> None:
        """The state has changed between two steps. `change` is an edit that reproduces that, if there is one."""
        self.revision = self.last_change = next(self._revisions)
        for listener in self.change_listeners:
            listener(change)

    # What every run can tell

    @property
    def device(self) -> torch.device:
        return self.task.device

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.schedule.optimizer

    @property
    def epoch(self) -> int:
        return self.batches.epoch if "position" in self.parts else self.observed_epoch

    @property
    def layers(self) -> list[Layer]:
        return self.network.layers if self.has("network") else []

    def count_parameters(self) -> int:
        if self.has("network"):
            return self.network.count_parameters()
        return sum(parameter.numel() for parameter in self.task.model.parameters())

    def stateful_modules(self) -> nn.Module:
        """All the modules that a forward pass may change."""
        return nn.ModuleList(m for m in (self.network.model, self.task.loss) if isinstance(m, nn.Module))

    def has_batches(self, batch_size: int, denied: Mask) -> bool:
        """Whether anything would be left to train on."""
        if self.has("position"):
            return self.batches.has_batches(batch_size, denied)
        return not denied.size or not denied.all()

    def next_batch(self) -> Batch:
        """The same batch each time, until a step consumes it. Loading it may reseed the global RNGs."""
        batch = self.batches.next(self.settings.batch_size, self.train.denied)
        if self.train.relabels and batch.ids is not None:
            return batch._replace(data=self.train.relabelled(batch.ids, batch.data))
        return batch

    def split(self, origin: str) -> Samples:
        if origin not in ("train", "eval"):
            raise Refused(f"There is no origin {origin!r}. Use 'train' or 'eval'.", code="invalid_value")
        if origin not in self.samples and self.task.observed:
            if self.evaluated_samples:
                return self.evaluated_samples
            raise Refused(
                "In your own loop, the evaluation samples get their records from `wlab eval`, if they come from a "
                "DataLoader. Run that first.",
                code="no_eval_data",
            )
        if origin not in self.samples:
            raise Refused("This run has no evaluation data. Define `eval_data` in the model file.", code="no_eval_data")
        return self.samples[origin]
