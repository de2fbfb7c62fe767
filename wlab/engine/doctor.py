"""`wlab doctor`: from measurements to findings. docs/advice.md lists the thresholds."""

import math
from collections.abc import Iterator
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from wlab.engine import records, suspects
from wlab.engine.history import Past
from wlab.engine.status import Status
from wlab.engine.vitals import Vitals
from wlab.errors import Refused
from wlab.text import count, ranges

FEWEST_STEPS = 100  # for anything that is read from the curves


class Finding(NamedTuple):
    kind: str
    layer: int | None
    evidence: str
    advice: str
    command: str


class Losses(NamedTuple):
    train: list[float]
    eval: dict[int, float]

    @property
    def first(self) -> float:
        return self.train[0]

    @property
    def recent(self) -> float:
        return fmean(self.train[-max(5, min(200, len(self.train) // 5)) :])

    def fell_to(self, share: float) -> bool:
        return self.recent < self.first - (1 - share) * abs(self.first)


def diagnose(
    vitals: Vitals, status: Status, waiting: tuple[float, float], past: Past
) -> tuple[list[Finding], list[str]]:
    """The findings, and notes on what could not be checked."""
    train, evaluated = (past.curve(name) for name in ("train-loss", "eval-loss"))
    losses = Losses([v for v in train.values() if math.isfinite(v)], {k: v for k, v in evaluated.items() if v == v})
    findings = [*_gradients(vitals, status), *_neurons(vitals)]
    if losses.train:
        findings += [*_updates(vitals, losses), *_plateau(vitals, losses), *_overfitting(losses, past)]
    if vitals.records is not None:
        findings += [*_imbalance(vitals), *_wrong_labels(vitals)]
    findings += _waiting(*waiting)

    unchecked = {
        f"a plateau, before step {FEWEST_STEPS}": len(losses.train) < FEWEST_STEPS,
        "overfitting, before an evaluation": not losses.eval,
        "dead neurons, before 1,000 samples": status.age < 1000,
        "gradients, until the next step": all(layer.gradient is None for layer in vitals.layers),
        "labels, since the samples have no classes on record": vitals.records is None,
    }
    skipped = [what for what, applies in unchecked.items() if applies]
    return findings, [f"Not checked: {'; '.join(skipped)}."] * bool(skipped)


def _set_lr(vitals: Vitals, factor: float) -> str:
    return f"wlab set lr={vitals.lr * factor or 1e-3:.2g}"


def _neurons(vitals: Vitals) -> Iterator[Finding]:
    for layer in vitals.layers:
        if layer.dead >= max(2, layer.neurons / 3) or layer.buried >= max(1, layer.neurons / 20):
            yield Finding(
                *("dead_neurons", layer.id),
                f"{layer.dead:,} of the {layer.neurons:,} neurons of {layer.title} trigger on under 0.1% of samples"
                f"{f', and {layer.buried:,} lie far below zero' * bool(layer.buried)}.",
                "Give them fresh weights. If they die again, lower the rate.",
                f"wlab reinit --layer {layer.id} --where dead",
            )
        if layer.saturation is not None and layer.saturation.mean() > 0.5:
            ids = np.flatnonzero(layer.saturation > 0.5).tolist()
            which = f" --neurons {ranges(ids, len(ids))}" * (len(ids) < layer.neurons and len(ids) <= 200)
            yield Finding(
                *("saturated_neurons", layer.id),
                f"{layer.saturation.mean():.0%} of the outputs of {layer.title} lie where its {layer.squash} is flat.",
                "Give them fresh, smaller weights. If that does not help, scale the layer's inputs.",
                f"wlab reinit --layer {layer.id}{which}",
            )


def _gradients(vitals: Vitals, status: Status) -> Iterator[Finding]:
    measured = sorted((layer for layer in vitals.layers if layer.gradient), key=lambda layer: layer.gradient or 0)
    if status.fault and ("not finite" in status.fault.message or "the loss is" in status.fault.message):
        ids = ranges(status.fault.samples, 100)
        yield Finding(
            *("non_finite" if ids else "exploding_gradients", None, status.fault.message),
            "Leave those samples out, then resume." if ids else "Restore a checkpoint from before, and lower the rate.",
            f"wlab deny {ids}" if ids else _set_lr(vitals, 0.1),
        )
    elif measured:
        smallest, largest = measured[0], measured[-1]
        low, high = smallest.gradient or 0, largest.gradient or 0
        if high > 30:
            yield Finding(
                *("exploding_gradients", largest.id),
                f"The gradients of {largest.title} have a mean magnitude of {high:.2g}.",
                "Lower the rate. Look at the scale of the inputs, the targets and the first weights too.",
                _set_lr(vitals, 0.1),
            )
        if low < min(1e-6, 1e-4 * high):
            yield Finding(
                *("vanishing_gradients", smallest.id),
                f"The gradients of {smallest.title} have a mean magnitude of {low:.2g}, and those of "
                f"{largest.title} {high:.2g}.",
                "Give it a larger share of the update. Norms or skip connections would cure the cause.",
                f"wlab lr --layer {smallest.id} --factor 100",
            )


def _updates(vitals: Vitals, losses: Losses) -> Iterator[Finding]:
    if not (ratios := [layer.update for layer in vitals.layers if layer.update is not None]):
        return
    typical, (peak, peak_lr, peak_step) = median(ratios), vitals.peak_update
    course = f"The training loss went from {losses.first:.3g} to {losses.recent:.3g}."
    # An excessive rate soon makes the weights large, or kills the neurons, and then the ratio looks harmless.
    lately, once = typical > 0.1 and vitals.step >= 16, peak > 0.7 and vitals.lr > peak_lr / 3
    if lately or (once and not losses.fell_to(0.3) and vitals.step >= 16):
        when, ratio = ("One step", typical) if lately else (f"Step {peak_step:,}", peak)
        yield Finding(
            *("updates_too_large", None),
            f"{when} changed a typical layer's weights by {ratio:.0%} of their size. {course}",
            "Lower the rate, and restore an early checkpoint if the loss does not recover.",
            _set_lr(vitals, min(0.1, 0.02 / ratio)),
        )
    elif max(ratios) < 1e-3 and typical < 1e-4 and vitals.step >= 16 and not losses.fell_to(0.9):
        yield Finding(
            *("updates_too_small", None),
            f"One step changes a typical layer's weights by {typical:.1g} of their size. {course}",
            "Raise the rate, unless it is still warming up.",
            _set_lr(vitals, min(1e4, 2e-3 / max(typical, 1e-12))),
        )


def _plateau(vitals: Vitals, losses: Losses) -> Iterator[Finding]:
    quarter = len(losses.train) // 4
    if len(losses.train) < FEWEST_STEPS or losses.fell_to(0.25):
        return
    back = 2 if quarter >= 200 else 3  # a short curve is noisy, so look further back
    earlier, later = fmean(losses.train[-back * quarter : (1 - back) * quarter]), fmean(losses.train[-quarter:])
    if earlier - later < 0.01 * abs(earlier):
        yield Finding(
            *("plateau", None),
            f"The training loss averaged {later:.4g} over the last {count(quarter, 'step')}, and {earlier:.4g} "
            f"{(back - 1) * quarter:,} steps before. It began at {losses.first:.3g}.",
            "Try another rate, or more neurons.",
            _set_lr(vitals, 0.3).replace("wlab", "wlab try --steps 200 --"),
        )


def _overfitting(losses: Losses, past: Past) -> Iterator[Finding]:
    if not losses.eval:
        return
    best, (step, latest) = min(losses.eval, key=losses.eval.__getitem__), max(losses.eval.items())
    trained = fmean(losses.train[:step][-20:] or losses.train[:3])
    rose = best < step and latest > losses.eval[best] + 0.05 * abs(losses.eval[best])
    if latest - trained > 0.2 * abs(losses.first) and losses.fell_to(0.8) and (rose or latest > 3 * trained):
        saved = [c for c in records.checkpoints_on(past.reader, past.lineage.path) if "eval-loss" in c.metrics]
        better = min(saved, key=lambda c: c.metrics["eval-loss"], default=None)
        better = better if better and better.metrics["eval-loss"] < latest else None
        course = f", up from {losses.eval[best]:.3g} at step {best:,}" * rose
        yield Finding(
            *("overfitting", None),
            f"The evaluation loss is {latest:.3g}{course}, while the training loss is {trained:.3g}.",
            f"{'Go back to the best checkpoint' if better else 'Stop here'}. More data, or regularising, would help.",
            f"wlab restore {better.id}" if better else "wlab pause",
        )


def _imbalance(vitals: Vitals) -> Iterator[Finding]:
    """By encounters, so that a sampler which evens the classes out is given its due."""
    assert vitals.records is not None
    labels, encounters = vitals.records["label"], vitals.records["encounters"]
    seen = (labels >= 0) & (encounters > 0) & ~vitals.records["denied"]
    met = np.bincount(labels[seen], encounters[seen])
    if vitals.weighted or np.count_nonzero(met) < 2 or met.max() < 100:
        return
    common, rare = int(met.argmax()), int(np.where(met > 0, met, np.inf).argmin())
    many, few = (np.flatnonzero(seen & (labels == label)) for label in (common, rare))
    if met[common] > 10 * met[rare] and len(many) > 5 * len(few):
        a, b = (f"{label} ({name})" if (name := vitals.class_names.get(label)) else label for label in (common, rare))
        most = 5 * len(few)
        large = [c for c in np.argsort(-met)[:30] if np.count_nonzero(seen & (labels == c)) > most]
        surplus = " or ".join(f"label == {c} and id >= {np.flatnonzero(seen & (labels == c))[most]}" for c in large)
        right = np.mean(vitals.records["prediction"][few] == rare)
        yield Finding(
            *("class_imbalance", None),
            f"Class {a} has {count(len(many), 'sample')} and class {b} has {len(few):,}, of which the model gets "
            f"{right:.0%} right.",
            "Thin out the large classes, or give the model file class weights or a WeightedRandomSampler.",
            f'wlab deny --where "{surplus}"',
        )


def _wrong_labels(vitals: Vitals) -> Iterator[Finding]:
    assert vitals.records is not None
    try:
        found = suspects.rank(vitals.records)
    except Refused:  # the model has learnt too little to judge
        return
    labels = vitals.records["label"]
    sizes = np.bincount(labels[labels >= 0])
    common = sizes[labels[found.ids]] * 10 > sizes.max()  # a rare class is learnt late, and looks wrong until then
    if np.count_nonzero(common & (found.scores > 1)) >= max(5, 0.01 * found.judged) and not found.notes:
        yield Finding(
            *("wrong_labels", None),
            f"{count(len(found.ids), 'label')} of {found.judged:,} look like wrong ones, such as those of samples "
            f"{', '.join(map(str, found.ids[:3]))}.",
            "`wlab suspects` lists them. Check some, then deny or relabel them.",
            "wlab suspects --deny",
        )


def _waiting(seconds: float, share: float) -> Iterator[Finding]:
    if share > 0.5 and seconds > 0.005:
        yield Finding(
            *("waiting_on_data", None),
            f"A step waits {1000 * seconds:,.0f} ms for its batch, which is {share:.0%} of its time.",
            "Stop, give the model file a DataLoader with more workers, and serve it again with --resume.",
            "wlab stop",
        )
