"""Formats results as text, for both the CLI and the dashboard."""

import os
from collections.abc import Iterable
from typing import Any, Protocol

from wlab.client.results import Duplicates, Finding, Fix, LayerChange, Reply, ShrinkProgress, Suspects, Trial
from wlab.text import count, printable, ranges, title_of_finding


class Measured(Protocol):
    @property
    def metrics(self) -> dict[str, float]: ...
    @property
    def old_metrics(self) -> dict[str, float]: ...


def figure(measured: Measured, name: str) -> str:
    if name in measured.old_metrics:
        return f"old {cell(measured.old_metrics[name])}"
    return cell(measured.metrics.get(name))


def main_measure(rows: Iterable[Measured]) -> str:
    """The evaluation metric for a table with room for one."""
    return "eval-acc" if any("eval-acc" in row.metrics | row.old_metrics for row in rows) else "eval-loss"


def cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.4g}" if isinstance(value, float) else printable(str(value))


def short_count(number: float) -> str:
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= 0.9995 * size:
            return f"{number / size:.3g}{letter}"
    return f"{number:.0f}"


def class_name(label: int, name: str | None) -> str:
    return f"{label} {name}" if name else str(label)


def percent(probability: float | None) -> str:
    """No estimate is sure enough for 100%."""
    return "-" if probability is None else f"{min(probability, 0.99):.0%}"


def suspects_summary(found: Suspects) -> str:
    if not found and not found.handled:
        return "No label looks wrong."
    estimate = f"About {found.noise:.1%} of the {found.judged:,} labels that the run has seen look wrong."
    verb = "is" if found.handled == 1 else "are"
    handled = f" {found.handled:,} more {verb} denied or relabelled already." if found.handled else ""
    return f"{estimate} Listing {len(found):,}.{handled}"


def duplicates_summary(found: Duplicates) -> str:
    if not (groups := {member.group: member for member in found}.values()):
        return "No two samples are the same."
    return (
        f"{count(len(groups), 'group')} of equal samples: {sum(g.conflicting for g in groups):,} with conflicting "
        f"labels, and {sum(g.shared for g in groups):,} shared between the training and the evaluation data."
    )


def exported_fixes(fixes: list[Fix], path: str) -> str:
    denied = sum(fix.deny for fix in fixes)
    return f"Wrote {count(denied, 'denial')} and {count(len(fixes) - denied, 'relabel')} to {path}."


def trial_rows(trial: Trial) -> list[tuple[str, str, str, str]]:
    """Return a row for each measure: its name, its value without and with the edit, and the change."""
    arms = (trial.baseline, trial.edited)
    rows = []
    for name in sorted({name for arm in arms for name in arm.metrics}):
        old, new = (arm.metrics.get(name) for arm in arms)
        rows.append((name, cell(old), cell(new), "-" if old is None or new is None else f"{new - old:+.3g}"))
    times = [arm.step_seconds and 1000 * arm.step_seconds for arm in arms]
    for name, form, (old, new) in (
        ("parameters", "{:,.0f}", [arm.parameters for arm in arms]),
        ("FLOPs for a sample", "{:,.0f}", [arm.flops for arm in arms]),
        ("step time", "{:,.2f} ms", times),
    ):
        if old and new:
            rows.append((name, form.format(old), form.format(new), f"{new / old - 1:+.1%}"))
    return rows


def trial_notes(trial: Trial) -> list[str]:
    sides = (("Without the edit", trial.baseline), ("With the edit", trial.edited))
    faults = [
        f"{side} it hit a fault after {count(arm.steps, 'step')}. {arm.fault}" for side, arm in sides if arm.fault
    ]
    return faults + trial.edit.notes + trial.notes


def reply_lines(reply: Reply) -> list[str]:
    place = printable(reply.run) if reply.step is None else f"{printable(reply.run)}, step {reply.step:,}"
    marker = "[dry run] " if reply.dry_run else ""
    lines = [f"{place}: {marker}{reply.message}"]
    if "parameters_before" in reply.values or any(map(_changes, reply.layers)):
        for layer in reply.layers:
            lines.append(f"layer {layer.layer} ({layer.name}): {_changes(layer) or _reordered(layer)}")
    for key, title in (("parameters", "parameters"), ("flops", "FLOPs for a sample")):
        old, new = reply.values.get(f"{key}_before"), reply.values.get(key)
        if old and new is not None and old != new:
            lines.append(f"{title} {old:,.0f} -> {new:,.0f} ({new / old - 1:+.1%})")
    lines += _measured_changes(reply.values) + reply.notes
    if reply.dry_run and reply.tensors and "inference_seconds" not in reply.values:  # a shrink touches nearly all
        lines.append(f"{count(len(reply.tensors), 'tensor')}, with their optimizer state:")
        for name, *shapes in reply.tensors:
            before, after = ("x".join(map(str, shape)) for shape in shapes)
            lines.append(f"  {name} {before}, reordered" if before == after else f"  {name} {before} -> {after}")
    return lines


def _measured_changes(values: dict[str, float]) -> list[str]:
    lines = []
    for key, title in (("accuracy", "accuracy"), ("loss", "evaluation loss")):
        if f"{key}_before" in values and key in values:
            old, new = values[f"{key}_before"], values[key]
            lines.append(f"{title} {cell(old)} -> {cell(new)} ({new - old:+.3g})")
    if (old := values.get("inference_seconds_before", 0)) and (new := values.get("inference_seconds", 0)):
        lines.append(f"inference time for a batch {1000 * old:,.2f} ms -> {1000 * new:,.2f} ms ({new / old - 1:+.1%})")
    return lines


def shrink_progress(now: ShrinkProgress) -> str:
    size = f"{now.share:.0%} of the {'FLOPs' if now.measure == 'flops' else 'parameters'}, going to {now.target:.0%}"
    return f"{size}, step {now.steps_done:,} of {now.steps:,}" if now.steps else size


def _changes(layer: LayerChange) -> str:
    changes = []
    if layer.neurons_before != layer.neurons_after:
        which = "new" if layer.neurons_after > layer.neurons_before else "gone"
        which = f" ({which}: {ranges(layer.neurons)})" if layer.neurons else ""
        changes.append(f"neurons {layer.neurons_before:,} -> {layer.neurons_after:,}{which}")
    if layer.inputs_before != layer.inputs_after:
        changes.append(f"inputs {layer.inputs_before:,} -> {layer.inputs_after:,}")
    return ", ".join(changes)


def _reordered(layer: LayerChange) -> str:
    return "neurons reordered" if layer.neurons else "inputs reordered"


def finding_title(finding: Finding) -> str:
    return title_of_finding(finding.kind, finding.file and f"{os.path.basename(finding.file)}:{finding.line}")
