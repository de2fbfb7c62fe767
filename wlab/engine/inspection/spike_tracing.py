"""Finds the layer at which a spike began, and the samples that caused it."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wlab.engine.data.batches import Batch
from wlab.engine.training.health.layer_probes import OutputProbe, Outputs
from wlab.engine.training.health.step_health import Measured
from wlab.engine.training.host_copies import wait_for
from wlab.engine.training.spikes import Spike
from wlab.engine.training.state import State
from wlab.engine.training.step_hooks import StepHooks
from wlab.engine.training.step_metrics import StepResult, arranged
from wlab.engine.training.task import Forward
from wlab.surgery.owners import Owner
from wlab.text import count, plural, ranges_to_end

FEATURE = "the search for the cause of a spike"
_UNUSUAL = 3  # times a layer's usual output, or the median loss of a batch's samples
_STEPS_FOR_A_PASS = 16  # on average, so that a wild run does not take each forward pass twice
_NAMES = {"train-loss": "loss", "grad-norm": "gradient norm"}


class TracedSpike(NamedTuple):
    step: int
    began: int  # earlier than `step` if the loss has run away
    severity: float
    evidence: str
    layer: int | None
    samples: list[int]  # those that stand out, or else the whole batch


class _Origin(NamedTuple):
    owner: Owner
    sentence: str


def ids_of(result: StepResult) -> list[int]:
    return [] if result.ids is None else sorted(set(result.ids.tolist()) - {-1})


class SpikeTracer:
    def __init__(self, state: State, hooks: StepHooks) -> None:
        self._state, self._hooks = state, hooks
        self._passes_allowed = 4.0

    def step_ended(self) -> None:
        self._passes_allowed = min(4.0, self._passes_allowed + 1 / _STEPS_FOR_A_PASS)

    def trace(self, spike: Spike, batch: Batch | None, result: StepResult) -> TracedSpike:
        """With the `batch`, the step must not have made its update yet."""
        step, what = result.step, _NAMES[spike.metric]
        if spike.steps:
            began = max(1, step - spike.steps + 1)
            sentences = [
                f"The loss has run away since step {began:,}: from about {spike.usual:.3g} to {spike.value:.3g} at "
                f"step {step:,}."
            ]
        else:
            began = step
            sentences = [f"The {what} of step {step:,} was {spike.value:.3g}, where about {spike.usual:.3g} is usual."]
        origin: _Origin | None = batch and self._hooks.attempt(FEATURE, self._origin, batch)
        sentences += [origin.sentence] if origin else []
        culprits: list[int] = [] if spike.steps else self._hooks.attempt(FEATURE, self._culprits, result) or []
        if culprits:
            sentences.append(f"It comes from {plural(len(culprits), 'sample')} {ranges_to_end(culprits)}")
        elif (ids := ids_of(result)) and not spike.steps:
            sentences.append(f"None of its {count(len(ids), 'sample')} stands out: {ranges_to_end(ids, 8)}")
        layer = origin.owner.layer if origin else None
        return TracedSpike(step, began, spike.severity, " ".join(sentences), layer, culprits or ids_of(result))

    def _culprits(self, result: StepResult) -> list[int]:
        """The fewest samples that make up most of the batch's loss above its median."""
        state = self._state
        if result.tokens:
            result = arranged(state, result)[0]
        losses = result.losses
        if losses is None and state.task.has_sample_losses and result.scores is not None:
            forward = Forward(torch.empty(()), result.scores, result.target, None, result.sample_loss)
            losses = state.task.sample_losses(forward)
        if losses is None or result.ids is None or len(losses) != len(result.ids) or not state.train.in_order:
            return []
        values = losses.detach().double().cpu().numpy()
        median = np.median(values)
        spread = np.median(np.abs(values - median))
        high = (values - median > 10 * spread) & (values - median > 0.2 * (values.max() - median))
        stands_out = values[high].sum() - median * high.sum() > 0.25 * abs(median) * len(values)
        return sorted(set(result.ids[high].tolist()) - {-1}) if stands_out else []

    def _origin(self, batch: Batch) -> _Origin | None:
        health = self._hooks.health
        if health is None or health.current is None or self._state.sharded:
            return None
        now, by_outputs = health.current, None
        usual = health.last_with_outputs
        if usual and _names(usual) == _names(now) and self._can_run(batch):
            self._passes_allowed -= 1
            by_outputs = _first_unusual_output(usual, self._outputs(batch, now))
        return by_outputs or _largest_gradient(health.last, now)

    def _can_run(self, batch: Batch) -> bool:
        """On several ranks, a forward pass may need the others."""
        return (
            self._passes_allowed >= 1 and self._state.task.repeatable and not self._hooks.has_ranks and batch.size > 0
        )

    def _outputs(self, batch: Batch, now: Measured) -> Outputs | None:
        state, probe = self._state, OutputProbe(lambda function, *args: function(*args))
        with self._hooks.as_at_start(), probe.attached(now.layout.owners), torch.no_grad():
            for part in batch.parts or [batch]:
                state.task.forward(part.data)
        outputs = probe.take(state.device)
        wait_for(state.device)
        return outputs


def _names(measured: Measured) -> list[str]:
    return [owner.name for owner in measured.layout.owners]


def _root_mean_squares(outputs: Outputs) -> dict[int, float]:
    """By module, in the order in which they ran."""
    found: dict[int, float] = {}
    for place, size, norm in zip(outputs.places, outputs.sizes, outputs.values[:, 0].tolist()):
        found[place] = max(found.get(place, 0.0), norm / math.sqrt(size))
    return found


def _first_unusual_output(usual: Measured, outputs: Outputs | None) -> _Origin | None:
    if outputs is None or usual.outputs is None:
        return None
    before = _root_mean_squares(usual.outputs)
    for place, now in _root_mean_squares(outputs).items():
        if before.get(place) and now > _UNUSUAL * before[place]:
            owner, times = usual.layout.owners[place], now / before[place]
            return _Origin(owner, f"It began at {_title(owner)}, whose output is {times:.3g} times its usual size.")
    return None


def _largest_gradient(earlier: Measured | None, now: Measured) -> _Origin | None:
    """With ordinary outputs, the trouble began in the loss or in the backward pass, which goes from the last layer."""
    if earlier is None or earlier.gradients is None or now.gradients is None:
        return None
    norms: list[dict[Tensor, float]] = [dict(zip(n.parameters, n.read())) for n in (earlier.gradients, now.gradients)]
    ratios = []
    for owner in now.layout.owners:
        before, after = (math.hypot(*(found.get(p, 0.0) for p in owner.parameters)) for found in norms)
        if before > 0 and owner.layer is not None:
            ratios.append((after / before, owner))
    if not ratios:
        return None
    largest = max(ratio for ratio, _ in ratios)
    ratio, owner = next(pair for pair in reversed(ratios) if pair[0] >= largest / 5)
    if ratio < 1.5:
        return None
    sentence = f"The gradient first jumps at {_title(owner)}, to {ratio:.3g} times the last step's."
    return _Origin(owner, sentence)


def _title(owner: Owner) -> str:
    return owner.name if owner.layer is None else f"layer {owner.layer} ({owner.name or owner.type})"
