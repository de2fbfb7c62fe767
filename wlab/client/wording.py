"""Results in words, for the commands and the dashboard alike."""

from typing import Any

from wlab.client.results import LayerChange, Reply
from wlab.text import count, printable, ranges


def cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.4g}" if isinstance(value, float) else printable(str(value))


def reply_lines(reply: Reply) -> list[str]:
    place = printable(reply.run) if reply.step is None else f"{printable(reply.run)}, step {reply.step:,}"
    lines = [f"{place}: {'[dry run] ' if reply.dry_run else ''}{reply.message}"]
    for layer in reply.layers if "parameters_before" in reply.values or any(map(_changes, reply.layers)) else ():
        lines.append(f"layer {layer.layer} ({layer.name}): {_changes(layer) or _reordered(layer)}")
    for key, title in (("parameters", "parameters"), ("flops", "FLOPs for a sample")):
        old, new = reply.values.get(f"{key}_before"), reply.values.get(key)
        if old and new is not None and old != new:
            lines.append(f"{title} {old:,.0f} -> {new:,.0f} ({new / old - 1:+.1%})")
    lines += reply.notes
    if reply.dry_run and reply.tensors:
        lines.append(f"{count(len(reply.tensors), 'tensor')}, with their optimizer state:")
        for name, *shapes in reply.tensors:
            before, after = ("x".join(map(str, shape)) for shape in shapes)
            lines.append(f"  {name} {before}{', reordered' if before == after else f' -> {after}'}")
    return lines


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
