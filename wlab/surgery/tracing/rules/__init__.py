"""The rules for how planes pass through each op. An op without a rule pins the labels of all its inputs."""

from typing import Any

import torch

from wlab.surgery.tracing.rules import along, layout, products
from wlab.surgery.tracing.rules.call import RULES, Rule, unknown


def rule_for(name: str, op: Any) -> Rule:
    if name in RULES:
        return RULES[name]
    if along.SPATIAL.fullmatch(name):
        return along.spatial
    if name.startswith("_scaled_dot_product"):
        return products.attention
    packet = getattr(torch.ops.aten, name, None)  # some in-place ops lack the tag that their plain form has
    overloads = [op] + ([getattr(packet, o) for o in packet.overloads()] if op._schema.is_mutable and packet else [])
    return layout.pointwise if any(torch.Tag.pointwise in o.tags for o in overloads) else unknown
