"""`future_leak` and `labels_shifted`, for a model whose targets are its own inputs, moved along in time."""

from typing import NamedTuple

import torch
from torch import Tensor

from wlab.engine.inspection.doctor.changed_inputs import (
    changed_ops,
    changed_values,
    is_plain,
    main_output,
    mapped,
    places_along,
)
from wlab.engine.inspection.doctor.findings import Finding, mistake
from wlab.engine.inspection.doctor.probes import ProbeFailed, Prober
from wlab.engine.training.task import Call
from wlab.frames import Place
from wlab.vision.images import TARGET_KEYS

_MIN_POSITIONS = 12


class _Match(NamedTuple):
    inputs: Tensor
    time: int  # the axis of the inputs
    shift: int  # the target at position t is the input at t + shift
    counted: Tensor  # (samples, positions): which targets show that


def check(prober: Prober, call: Call, targets: list[Tensor], loss_place: Place | None) -> tuple[Finding | None, bool]:
    """Also returns whether the probe could tell."""
    without_targets = {name: value for name, value in call.kwargs.items() if name not in TARGET_KEYS}
    given = call._replace(kwargs=without_targets).tensors
    matches = (_match(inputs, target, shift) for shift in (1, 0, 2) for target in targets for inputs in given)
    match = next((match for match in matches if match and not _is_the_target(match, call)), None)
    if match is None:
        return None, True
    if match.shift == 2:
        evidence = "The target at each position is the input two positions later, and not the next one."
        advice = (
            "Shift the labels only once. A model from Transformers shifts them itself, so give it labels=input_ids."
        )
        return mistake("labels_shifted", evidence, advice, loss_place), True
    if (found := _positions_before(prober, call, match)) is None:
        return None, False
    reach, place = found
    if match.shift == 0 and reach == 0:
        evidence = "The model is causal, but the target at each position is its own input there, so it learns to copy."
        advice = "Shift the targets by one, as in inputs[:, :-1] and targets[:, 1:]."
        return mistake("future_leak", evidence, advice, loss_place), True
    if match.shift == 1 and reach:
        how_far = "the output just before it" if reach == 1 else f"outputs up to {reach:,} positions before it"
        evidence = (
            f"The model is trained to predict its next input, but changing one input changes {how_far}. "
            "So it can read its targets."
        )
        advice = "Give every attention a causal mask, as with is_causal=True. A convolution pads only on the left."
        if reach == 1:
            advice = "Check for a mask that is off by one, and for a convolution that pads on both sides."
        return mistake("future_leak", evidence, advice, place), True
    return None, True


def _is_the_target(match: _Match, call: Call) -> bool:
    """A model that computes its own loss is given its targets too."""
    return match.shift == 0 and match.inputs is not next(t for t in call.tensors if t.ndim > 1)


def _match(inputs: Tensor, target: Tensor, shift: int) -> _Match | None:
    if not is_plain(inputs) or inputs.ndim < 2 or inputs.is_floating_point() != target.is_floating_point():
        return None
    if inputs.dtype == torch.bool or (shift != 1 and inputs.is_floating_point()):  # an autoencoder, or a forecast
        return None
    for time in (1, 0):
        by_sample = inputs.detach().movedim(time, 1).cpu()
        samples, length = by_sample.shape[:2]
        by_sample = by_sample.reshape(samples, length, -1)
        positions, rest = divmod(target.numel(), samples * by_sample.shape[2])
        if rest or not length - 2 <= positions <= length or length < 4:
            continue
        flat = target.cpu().reshape(*((samples, positions) if time else (positions, samples)), -1).movedim(time, 1)
        common = min(positions, length - shift)
        given, wanted = by_sample[:, shift : shift + common], flat[:, :common]
        counted = (wanted >= 0).all(2) if not wanted.is_floating_point() else torch.ones(samples, common).bool()
        equal = (given == wanted.to(given.dtype)).all(2)
        varies = (by_sample[:, 1:] != by_sample[:, :-1]).any(2).float().mean() > 0.25
        if varies and counted.sum() >= _MIN_POSITIONS and equal[counted].float().mean() > 0.97:
            is_masked_lm = shift == 0 and counted.float().mean() < 0.5
            return None if is_masked_lm else _Match(inputs, time, shift, counted & equal)
    return None


def _positions_before(prober: Prober, call: Call, match: _Match) -> tuple[int, Place | None] | None:
    """How far back a change of one input reaches among the outputs that have a target, and the line at which it
    first does. None if that cannot be told."""
    inputs, time = match.inputs, match.time
    samples, length = inputs.shape[1 - time], inputs.shape[time]
    counted: list[int] = match.counted[0].nonzero().flatten().tolist()
    if len(counted) < 3:
        return None
    position = counted[len(counted) // 2] + 1
    row = inputs.select(1 - time, 0)
    other = next((value for value in row if not torch.equal(value, row[position])), None)
    if other is None:
        return None

    def changed(tensor: Tensor) -> Tensor:
        if tensor is not inputs:
            return tensor
        tensor = tensor.clone()
        tensor.select(1 - time, 0)[position] = other
        return tensor

    def first_two(tensor: Tensor) -> Tensor:
        fits = is_plain(tensor) and tensor.ndim > 1 and tensor.shape[1 - time] == samples
        return tensor.narrow(1 - time, 0, min(2, samples)).contiguous() if fits else tensor

    calls, rows = [call, mapped(call, changed)], samples
    try:
        fewer = [mapped(each, first_two) for each in calls]
        before, after = (main_output(prober.evaluate(each), length) for each in fewer)
        calls, rows = fewer, min(2, samples)
    except ProbeFailed:
        before, after = (main_output(prober.evaluate(each), length) for each in calls)
    if (mask := changed_values(before, after)) is None or (places := _positions(mask, time, rows, length)) is None:
        return None
    earlier: list[int] = [place for place in places.tolist() if place < position and place in counted]
    for op, mask in changed_ops(prober, *calls) if earlier and match.shift == 1 else ():
        if (places := _positions(mask, time, rows, length)) is not None and places.min() < position:
            return position - min(earlier), op.place
    return position - min(earlier, default=position), None


def _positions(changed: Tensor, time: int, rows: int, length: int) -> Tensor | None:
    """Those in time at which the output has changed. Where the layout is ambiguous, the one that shows no leak."""
    axes = [axis for axis, size in enumerate(changed.shape) if size in (length, length - 1) and changed.ndim > 2]
    found = [places_along(changed, axis) for axis in axes]
    if not found and changed.shape[:2] in ((rows, length), (length, rows)):
        found = [places_along(changed, changed.shape.index(length))]
    if not found and len(changed) == rows * length:
        found = [places_along(changed, 0) % length if time else places_along(changed, 0) // rows]
    return max(found, key=lambda places: int(places.min()), default=None)
