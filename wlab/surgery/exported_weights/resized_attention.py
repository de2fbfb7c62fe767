"""Works out an attention module's number of heads from the shapes of its projections.

An edit removes or adds whole heads, so the number changes in proportion to the width of the queries.
"""

import re
from typing import NamedTuple

from torch import Tensor, nn

from wlab.surgery.exported_weights.attribute_uses import HEAD_COUNT

OldShapes = dict[int, tuple[int, ...]]  # by the id of each tensor that a load has resized

_HEAD_SIZE = re.compile(r"\w*head_?(dim|size|width)|dim_head|d_(head|k)|key_value_proj_dim")
_KEY_HEADS = re.compile(r"kv|key")
_QUERIES_PER_KEY = re.compile(r"num_key_value_groups|n_rep|(num_)?(q|queries)_per_kv")
_QUERY = re.compile(r"(^|[._])w?(q|query|queries|qkv|c_attn|in_proj)($|[._])")
_KEY = re.compile(r"(^|[._])w?(k|key|keys|kv)($|[._])")
_PROJECTION = re.compile(r"(^|[._])w?(q|query|queries|qkv|c_attn|in_proj|k|key|keys|kv|v|value|values)($|[._])")


class Size(NamedTuple):
    old: int
    new: int

    def scale(self, number: int) -> int:
        new, remainder = divmod(number * self.new, self.old)
        return number if remainder else new


class Attention(NamedTuple):
    queries: Size  # the width of all heads together
    keys: Size

    def head_counts(self, module: nn.Module) -> dict[str, int]:
        counts = {}
        for name, value in _integers(module).items():
            if HEAD_COUNT.fullmatch(name):
                counts[name] = (self.keys if _KEY_HEADS.search(name) else self.queries).scale(value)
            elif _QUERIES_PER_KEY.fullmatch(name):
                counts[name] = Size(self.queries.old * self.keys.new, self.queries.new * self.keys.old).scale(value)
        return counts


def size_along(tensor: Tensor, axis: int, old_shapes: OldShapes) -> Size:
    return Size(old_shapes.get(id(tensor), tensor.shape)[axis], tensor.shape[axis])


def attention_in(module: nn.Module, old_shapes: OldShapes) -> Attention | None:
    """None unless this module itself splits its projections into heads."""
    if isinstance(module, nn.MultiheadAttention):
        width = size_along(module.out_proj.weight, 1, old_shapes)
        return Attention(width, width)
    if not _has_heads(module) or any(_has_heads(inner) for inner in module.modules() if inner is not module):
        return None
    layers = _projections(module)
    names = list(layers)
    query = next(filter(_QUERY.search, names), names[0])
    queries = _features(layers[query], old_shapes)[0]
    key = next((name for name in names if name != query and _KEY.search(name)), None)
    if key:
        return Attention(queries, _features(layers[key], old_shapes)[0])
    after = [name for name in names[names.index(query) + 1 :] if not _PROJECTION.search(name)]
    merged = _features(layers[after[0]], old_shapes)[1] if after else Size(queries.old // 3, queries.new // 3)
    if merged.old >= queries.old or not merged.old:
        return Attention(queries, queries)
    # One layer makes the queries, keys and values, and the next one reads the heads.
    return Attention(merged, Size((queries.old - merged.old) // 2, (queries.new - merged.new) // 2))


def _has_heads(module: nn.Module) -> bool:
    names = _integers(module)
    return any(HEAD_COUNT.fullmatch(n) or _HEAD_SIZE.fullmatch(n) for n in names) and bool(_projections(module))


def _integers(module: nn.Module) -> dict[str, int]:
    return {name: value for name, value in vars(module).items() if type(value) is int}


def _projections(module: nn.Module) -> dict[str, nn.Module]:
    return {
        name.lower(): inner
        for name, inner in module.named_modules()
        if isinstance(inner, nn.Linear | nn.modules.conv._ConvNd) or "nf" in vars(inner)
        if "lora_" not in name
    }


def _features(layer: nn.Module, old_shapes: OldShapes) -> tuple[Size, Size]:
    """The outputs and the inputs. GPT-2's Conv1D, which has `nf`, keeps its weight transposed."""
    weight = layer.weight
    assert isinstance(weight, Tensor)
    rows, columns = size_along(weight, 0, old_shapes), size_along(weight, 1, old_shapes)
    return (columns, rows) if "nf" in vars(layer) else (rows, columns)
