"""Results in words, for the commands and the dashboard alike."""

from typing import Any

from wlab.client.results import Reply
from wlab.text import printable


def cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.4g}" if isinstance(value, float) else printable(str(value))


def reply_lines(reply: Reply) -> list[str]:
    place = printable(reply.run) if reply.step is None else f"{printable(reply.run)}, step {reply.step:,}"
    lines = [f"{place}: {'[dry run] ' if reply.dry_run else ''}{reply.message}"]
    for layer in reply.layers:
        sizes = (
            ("neurons", layer.neurons_before, layer.neurons_after),
            ("inputs", layer.inputs_before, layer.inputs_after),
        )
        if changes := [f"{what} {old:,} -> {new:,}" for what, old, new in sizes if old != new]:
            lines.append(f"layer {layer.layer} ({layer.name}): {', '.join(changes)}")
    if reply.values.get("parameters_before") != reply.values.get("parameters"):
        lines.append(f"parameters {reply.values['parameters_before']:,.0f} -> {reply.values['parameters']:,.0f}")
    return lines + reply.notes
