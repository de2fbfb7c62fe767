"""`wlab doctor`: from measurements to findings. docs/advice.md lists the thresholds."""

import math
from collections.abc import Iterator
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from wlab.engine.inspection import suspects
from wlab.engine.inspection.doctor_stats import DoctorStats
from wlab.engine.training.nan_guard import Fault
from wlab.errors import Refused
from wlab.storage import queries
from wlab.storage.metrics_log import MetricsReader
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
    stats: DoctorStats, fault: Fault | None, waiting: tuple[float, float], past: MetricsReader
) -> tuple[list[Finding], list[str]]:
    """The findings, and notes on what could not be checked."""
    train, evaluated = (past.curve(name) for name in ("train-loss", "eval-loss"))
    losses = Losses([v for v in train.values() if math.isfinite(v)], {k: v for k, v in evaluated.items() if v == v})
    findings = list(_fault(stats, fault, losses) if fault and fault.non_finite else _gradients(stats, losses))
    if stats.ruined:
        evidence = f"{stats.ruined[0]} is not finite, so the model is wrong in eval mode. A huge sample does that."
        advice = "Watch for it, and restore a checkpoint from before."
        findings.append(Finding("non_finite", None, evidence, advice, 'wlab watch add "absmax > 1e12"'))
    findings += _neurons(stats)
    imbalance = [] if stats.records is None else list(_imbalance(stats))
    if losses.train:
        findings += [*_updates(stats, losses), *_plateau(stats, losses, stats.accuracy)]
        findings += imbalance or _overfitting(losses, past)  # which an imbalance would look like
    if stats.records is not None:
        findings += _wrong_labels(stats)
    findings += _waiting(*waiting)

    unchecked = {
        f"a plateau, before step {FEWEST_STEPS}": len(losses.train) < FEWEST_STEPS,
        "overfitting, before an evaluation": not losses.eval,
        "dead neurons, before 1,000 samples": stats.age < 1000,
        "gradients, until the next step": all(layer.gradient is None for layer in stats.layers),
        "labels, since the samples have no classes on record": stats.records is None,
    }
    skipped = [what for what, applies in unchecked.items() if applies]
    return findings, [f"Not checked: {'; '.join(skipped)}."] * bool(skipped)


def _rounded(lr: float) -> str:
    return f"{float(f'{lr:.1g}') or 1e-3:g}"


def _set_lr(lr: float) -> str:
    return f"wlab set lr={_rounded(lr)}"


def _neurons(stats: DoctorStats) -> Iterator[Finding]:
    for layer in stats.layers:
        share = 1 / 3 if stats.step >= FEWEST_STEPS else 1 / 2  # some that start dead come back by themselves
        if layer.dead >= max(2, layer.neurons * share) or layer.buried >= max(1, layer.neurons / 20):
            yield Finding(
                *("dead_neurons", layer.id),
                f"{layer.dead:,} of the {layer.neurons:,} neurons of {layer.title} trigger on under 0.1% of samples"
                f"{f', and {layer.buried:,} lie far below zero' * bool(layer.buried)}.",
                "Give them fresh weights. If they die again, lower the rate.",
                f"wlab reinit --layer {layer.id} --where dead",
            )
        flat = layer.saturation
        if flat is not None and (flat.mean() > 0.5 or (flat > 0.95).mean() >= 0.1):
            ids = np.flatnonzero(flat > 0.5).tolist()
            which = f" --neurons {ranges(ids, len(ids))}" * (len(ids) < layer.neurons and len(ids) <= 200)
            yield Finding(
                *("saturated_neurons", layer.id),
                f"{flat.mean():.0%} of the outputs of {layer.title} lie where its {layer.saturating_activation} is flat, and "
                f"{count(int((flat > 0.95).sum()), 'neuron')} hardly ever leave there.",
                "Give them fresh, smaller weights. If that does not help, scale the layer's inputs.",
                f"wlab reinit --layer {layer.id}{which}",
            )


def _fault(stats: DoctorStats, fault: Fault, losses: Losses) -> Iterator[Finding]:
    diverged = bool(losses.train) and abs(losses.train[-1]) > 100 * abs(losses.first)
    if fault.samples and not diverged:
        deny = f"wlab deny {ranges(fault.samples, 100)}"
        yield Finding("non_finite", None, fault.message, "Leave those samples out, then resume.", deny)
    else:
        course = f" The loss had gone from {losses.first:.3g} to {losses.train[-1]:.3g}." if losses.train else ""
        advice = "Restore a checkpoint from before, or undo the edit that caused it, and lower the rate."
        yield Finding("exploding_gradients", None, fault.message + course, advice, _set_lr(stats.lr / 10))


def _gradients(stats: DoctorStats, losses: Losses) -> Iterator[Finding]:
    measured = [layer for layer in stats.layers if layer.gradient is not None]
    if not measured or not losses.train:
        return
    first, largest = measured[0], max(measured, key=lambda layer: layer.gradient or 0)
    low, high = first.gradient or 0, largest.gradient or 0
    # A regression's gradients have the scale of its targets, and a classifier's stay well under 1.
    regression = stats.records is None
    if high > (30 if regression else 3) and not (regression and losses.fell_to(0.1)):
        yield Finding(
            *("exploding_gradients", largest.id),
            f"The gradients of {largest.title} have a mean magnitude of {high:.3g}.",
            "Lower the rate. Look at the scale of the inputs, the targets and the first weights too.",
            _set_lr(stats.lr / 10),
        )
    if low < min(1e-5, 1e-3 * high) and not losses.fell_to(0.5):
        cut_off = "No gradient reaches it. Revive the layers after it, or go back to before they died."
        yield Finding(
            *("vanishing_gradients", first.id),
            f"The gradients of {first.title} have a mean magnitude of {low:.2g}, and those of {largest.title} "
            f"{high:.2g}.",
            "Give it a larger share of the update. Norms or skip connections would cure the cause." if low else cut_off,
            f"wlab lr --layer {first.id} --factor 100" if low else "wlab history",
        )


def _typical_update(stats: DoctorStats) -> float | None:
    ratios = [layer.update for layer in stats.layers if layer.update is not None]
    return median(ratios) if ratios and stats.step >= 16 else None


def _peak_now(stats: DoctorStats) -> float:
    """What the largest update so far would be at the present rate, if that is lower."""
    peak, lr, _ = stats.peak_update
    return peak * min(1.0, stats.lr / lr) if lr else peak


def _higher_rate(stats: DoctorStats, typical: float) -> float:
    """One that would change the weights by 0.2% a step. A rate that is next to nothing tells nothing."""
    return min(1.0, stats.lr * 2e-3 / typical) if typical > 1e-9 else max(stats.peak_update[1], 1e-3)


def _updates(stats: DoctorStats, losses: Losses) -> Iterator[Finding]:
    if (typical := _typical_update(stats)) is None:
        return
    peak, (largest, _, when) = _peak_now(stats), stats.peak_update
    course = f"The training loss went from {losses.first:.3g} to {losses.recent:.3g}."
    # An excessive rate soon makes the weights large, or kills the neurons, and then the ratio looks harmless.
    harmed = not losses.fell_to(0.3) or any(layer.dead > 0.75 * layer.neurons for layer in stats.layers)
    cut_off = any(layer.gradient == 0 for layer in stats.layers)
    if typical > 0.1 or (peak > 0.3 and harmed and (stats.step >= FEWEST_STEPS or not losses.fell_to(0.8))):
        step, ratio = ("One step", typical) if typical > 0.1 else (f"Step {when:,}", largest)
        yield Finding(
            *("updates_too_large", None),
            f"{step} changed a typical layer's weights by {ratio:.0%} of their size. {course}",
            "Lower the rate, and restore an early checkpoint if the loss does not recover.",
            _set_lr(stats.lr * min(0.1, 0.02 / max(typical, peak))),
        )
    elif typical < 1e-4 and peak < 0.01 and not cut_off and not losses.fell_to(0.9 if typical > 1e-7 else 0.25):
        yield Finding(
            *("updates_too_small", None),
            f"One step changes a typical layer's weights by {typical:.1g} of their size. {course}",
            "Raise the rate, unless it is still warming up.",
            _set_lr(_higher_rate(stats, typical)),
        )


def _plateau(stats: DoctorStats, losses: Losses, accuracy: float) -> Iterator[Finding]:
    quarter = len(losses.train) // 4
    if len(losses.train) < FEWEST_STEPS or losses.fell_to(0.25) or accuracy >= 90:
        return
    back = 2 if quarter >= 200 else 3  # a short curve is noisy, so look further back
    earlier, later = np.array(losses.train[-back * quarter : (1 - back) * quarter]), np.array(losses.train[-quarter:])
    gain, noise = earlier.mean() - later.mean(), math.sqrt((earlier.var() + later.var()) / quarter)
    if gain < 0.01 * abs(earlier.mean()) and (gain <= 2 * noise or quarter >= 100):
        typical = _typical_update(stats)
        creeping = typical is not None and typical < 1e-4 and _peak_now(stats) < 0.01
        rate = _higher_rate(stats, typical or 0) if creeping else 0.3 * stats.lr
        yield Finding(
            *("plateau", None),
            f"The training loss averaged {later.mean():.4g} over the last {count(quarter, 'step')}, and "
            f"{earlier.mean():.4g} {(back - 1) * quarter:,} steps before. It began at {losses.first:.3g}.",
            "Unless that is as good as the data allows, try another rate, or more neurons.",
            f"wlab try --steps 200 -- set lr={_rounded(rate)}",
        )


def _overfitting(losses: Losses, past: MetricsReader) -> Iterator[Finding]:
    if not losses.eval:
        return
    best, (step, latest) = min(losses.eval, key=losses.eval.__getitem__), max(losses.eval.items())
    trained = fmean(losses.train[:step][-20:] or losses.train[:3])
    rose = best < step and latest > losses.eval[best] + 0.05 * abs(losses.eval[best])
    if latest - trained > 0.2 * abs(losses.first) and losses.fell_to(0.8) and (rose or latest > 3 * trained):
        saved = [c for c in queries.checkpoints_on(past.reader, past.lineage.path) if "eval-loss" in c.metrics]
        better = min(saved, key=lambda c: c.metrics["eval-loss"], default=None)
        better = better if better and better.metrics["eval-loss"] < latest else None
        course = f", up from {losses.eval[best]:.3g} at step {best:,}" * rose
        yield Finding(
            *("overfitting", None),
            f"The evaluation loss is {latest:.3g}{course}, while the training loss is {trained:.3g}.",
            f"{'Go back to the best checkpoint' if better else 'Stop here'}. More data, or regularising, would help.",
            f"wlab restore {better.id}" if better else "wlab pause",
        )


def _imbalance(stats: DoctorStats) -> Iterator[Finding]:
    """By encounters, so that a sampler which evens the classes out is given its due."""
    assert stats.records is not None
    labels, encounters = stats.records["label"], stats.records["encounters"]
    seen = (labels >= 0) & (encounters > 0) & ~stats.records["denied"]
    met = np.bincount(labels[seen], encounters[seen])
    if stats.weighted or np.count_nonzero(met) < 2 or met.max() < 100:
        return
    common, rare = int(met.argmax()), int(np.where(met > 0, met, np.inf).argmin())
    many, few = (np.flatnonzero(seen & (labels == label)) for label in (common, rare))
    if met[common] > 6 * met[rare] and len(many) > 4 * len(few):
        a, b = (f"{label} ({name})" if (name := stats.class_names.get(label)) else label for label in (common, rare))
        most = 3 * len(few)
        large = [c for c in np.argsort(-met)[:30] if np.count_nonzero(seen & (labels == c)) > most]
        surplus = " or ".join(f"label == {c} and id >= {np.flatnonzero(seen & (labels == c))[most]}" for c in large)
        right = np.mean(stats.records["prediction"][few] == rare)
        yield Finding(
            *("class_imbalance", None),
            f"Class {a} has {count(len(many), 'sample')} and class {b} has {len(few):,}, of which the model gets "
            f"{right:.0%} right.",
            "Thin out the large classes, or give the model file class weights or a WeightedRandomSampler.",
            f'wlab deny --where "{surplus}"',
        )


def _wrong_labels(stats: DoctorStats) -> Iterator[Finding]:
    assert stats.records is not None
    try:
        found = suspects.rank(stats.records)
    except Refused:  # the model has learnt too little to judge
        return
    labels = stats.records["label"]
    sizes = np.bincount(labels[labels >= 0])
    common = sizes[labels[found.ids]] * 10 > sizes.max()  # a rare class is learnt late, and looks wrong until then
    if np.count_nonzero(common & (found.scores > 1)) >= max(10, 0.015 * found.judged) and not found.notes:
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
