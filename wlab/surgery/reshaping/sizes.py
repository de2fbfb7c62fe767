"""Works out new values for the module attributes that repeat a tensor's size, such as `out_features`."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor, nn

from wlab.surgery.isolation import is_users, own_attributes
from wlab.surgery.layers import is_norm

# The size attributes of torch's own modules. A checkpoint stores all of them.
SIZES = (
    "in_features out_features in_channels out_channels groups embedding_dim nf nx "
    "num_features num_channels normalized_shape num_parameters hidden_size input_size "
    "embed_dim kdim vdim num_heads use_nested_tensor unflattened_size d_model nhead"
).split()
MAX_GUESSES = 8

_HEAD_COUNT = re.compile(r"_?((n|num)_?\w*heads?|(\w+_)?heads|h)")
_HEADS_WIDTH = re.compile(r"all_head_size|inner_dim|split_size")
_WIDTH = re.compile(r"dim|size|emb|chan|feat|width|hid|model|planes|filters|units|flat|shape|split|^(\w|ch|n_?\w)$")
_NO_WIDTH = re.compile(r"head|kernel|patch|window|shift|im(a?)g|batch|vocab|block|seq|len|stride|pool|^dim$")

Setting = tuple[str, str]  # a module's path, and an attribute
Changes = dict[int, set[int]]  # for each old size, the new sizes that the edit turned it into


def is_size(value: object) -> bool:
    items = value if isinstance(value, tuple | list) and value else (value,)
    return all(type(item) is int for item in items)


def stored_sizes(module: nn.Module) -> dict[str, Any]:
    found = {name: vars(module).get(name) for name in SIZES}
    return {name: size for name, size in found.items() if is_size(size) or isinstance(size, bool)}


def plain_attributes(model: nn.Module) -> dict[Setting, Any]:
    """The numbers and tensors in plain attributes of the user's modules, such as a counter or a hidden state."""
    return {
        (path, name): value
        for path, module in model.named_modules()
        for name in own_attributes(module)
        if name not in SIZES and _is_plain(value := vars(module)[name])
    }


def _is_plain(value: object) -> bool:
    items = value if type(value) is tuple else (value,)
    return is_size(value) or all(item is None or isinstance(item, int | float | Tensor) for item in items)


def from_tensors(module: Any) -> dict[str, Any]:
    """The size attributes of a standard module that no longer match its tensors, with their new values."""
    weight = module._parameters.get("weight")
    sizes: dict[str, Any] = {}
    if isinstance(module, nn.MultiheadAttention):
        width = module.out_proj.weight.shape[0]
        keys, values = (width if w is None else w.shape[1] for w in (module.k_proj_weight, module.v_proj_weight))
        sizes = {"embed_dim": width, "num_heads": width // module.head_dim, "kdim": keys, "vdim": values}
    elif isinstance(module, nn.TransformerEncoder | nn.Transformer):
        shapes = [
            (len(m.out_proj.weight), m.head_dim) for m in module.modules() if isinstance(m, nn.MultiheadAttention)
        ]
        sizes = {"d_model": shapes[0][0], "nhead": shapes[0][0] // shapes[0][1]} if shapes else {}
        if any(width // head % 2 for width, head in shapes):  # nested tensors need an even number of heads
            sizes["use_nested_tensor"] = False
    elif isinstance(module, nn.RNNBase | nn.RNNCellBase) and not getattr(module, "proj_size", 0):
        first = "_l0" if isinstance(module, nn.RNNBase) else ""
        inputs, hidden = (getattr(module, f"weight_{kind}{first}").shape[1] for kind in ("ih", "hh"))
        sizes = {"input_size": inputs, "hidden_size": hidden}
    elif is_norm(module):
        if (tensor := getattr(module, "running_mean", None) if weight is None else weight) is not None:
            sizes = of_norm(module, len(tensor))
    elif weight is None:
        pass
    elif isinstance(module, nn.modules.conv._ConvNd):
        whole, part = weight.shape[:2]
        groups = module.groups
        if groups > 1 and groups == module.in_channels:  # depthwise
            groups = whole if module.transposed else whole * groups // module.out_channels
        outputs, inputs = (part * groups, whole) if module.transposed else (whole, part * groups)
        sizes = {"out_channels": outputs, "in_channels": inputs, "groups": groups}
    elif isinstance(module, nn.PReLU):
        sizes = {"num_parameters": len(weight)}
    elif isinstance(module, nn.Linear | nn.Embedding | nn.EmbeddingBag) or hasattr(module, "nf"):
        rows, columns = weight.shape
        sizes = {"out_features": rows, "in_features": columns, "embedding_dim": columns, "nx": rows, "nf": columns}
    return {name: size for name, size in sizes.items() if vars(module).get(name, size) != size}


def of_norm(norm: nn.Module, size: int) -> dict[str, Any]:
    sizes: dict[str, Any] = {"num_features": size, "num_channels": size}
    if is_size(shape := vars(norm).get("normalized_shape")):
        sizes["normalized_shape"] = size if isinstance(shape, int) else (size, *shape[1:])  # type: ignore[index]
    return {name: value for name, value in sizes.items() if name in vars(norm)}


class Guesses(NamedTuple):
    options: list[dict[Setting, Any]]  # the sets of changes to try, in order
    likely: dict[Setting, Any]  # the changes to attributes that are named like a width


def guesses(
    model: nn.Module,
    settled: Collection[Setting],
    widths: Mapping[int, Changes],
    heads: Mapping[int, list[tuple[int, int, int]]],
) -> Guesses:
    """Guess new values for the size attributes of the user's own modules, with the fewest and likeliest changes first.

    An attribute is a candidate if it equals the old size of a changed tensor inside its module. `widths` and `heads`
    are keyed by the id of a tensor. `heads` gives the old number of heads, the new number, and the size of a head.
    """
    certain: dict[Setting, Any] = {}
    # Each module of a class runs the same code, so their attributes are tried together.
    likely: dict[tuple[type, str, int], dict[Setting, Any]] = defaultdict(dict)
    unlikely: dict[tuple[type, str, int], dict[Setting, Any]] = defaultdict(dict)
    modules = dict(model.named_modules())
    for path, module in modules.items():
        if not is_users(module) and not isinstance(module, nn.Unflatten):
            continue
        inside = path
        while not (tensors := [*modules[inside].parameters(), *modules[inside].buffers()]) and inside:
            inside = inside.rpartition(".")[0]
        counts = {old: new for t in tensors for old, new, _ in heads.get(id(t), ())}
        spans = {old * size: new * size for t in tensors for old, new, size in heads.get(id(t), ())}
        changes: Changes = defaultdict(set, {old: {new} for old, new in counts.items()})
        for old, news in (pair for t in tensors for pair in widths.get(id(t), {}).items()):
            changes[old] |= news
        if not changes:
            continue
        # In a module with several attention blocks, a number of heads is a default, and may not be this block's.
        single_attention = sum(t.ndim > 1 for t in tensors) <= 8
        read = _names_used(type(module)) | _names_used(type(modules[path.rpartition(".")[0]]))
        for name, value in vars(module).items():
            if not is_size(value) or (path, name) in settled:
                continue
            if _HEAD_COUNT.fullmatch(name):
                known = counts
            elif _HEADS_WIDTH.fullmatch(name):
                known = spans
            else:
                known = {}
            if single_attention and isinstance(value, int) and value in known:
                certain[path, name] = known[value]
            elif name in read:
                named_like_width = _WIDTH.search(name.lower()) and not _NO_WIDTH.search(name.lower())
                for number, new in enumerate(_replacements(value, changes)):
                    tier = likely if named_like_width and number == 0 else unlikely
                    tier[type(module), name, number][path, name] = new
    everything = {setting: value for group in likely.values() for setting, value in group.items()}
    options = [certain, certain | everything]
    options += [certain | {k: v for k, v in everything.items() if k not in group} for group in likely.values()]
    options += [certain | base | group for base in ({}, everything) for group in (*likely.values(), *unlikely.values())]
    return Guesses([option for i, option in enumerate(options) if option not in options[:i]][:MAX_GUESSES], everything)


def _replacements(value: Any, changes: Changes) -> list[Any]:
    """The values that a size, or a sequence of sizes, may have become."""
    if isinstance(value, int):
        return sorted(changes.get(value, ()))
    new = [min(changes.get(item) or [item]) for item in value]
    options = [new] + [[*value[:i], item, *value[i + 1 :]] for i, item in enumerate(new)]
    return [type(value)(o) for i, o in enumerate(options) if o != list(value) and o not in options[:i]]


def _names_used(kind: type) -> frozenset[str]:
    """The attributes that a class's code may read once it is built."""
    codes: list[object] = []
    for name, member in (item for base in kind.__mro__ if base not in nn.Module.__mro__ for item in vars(base).items()):
        function = getattr(member, "fget", member)
        while hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        if name not in ("__init__", "extra_repr", "__repr__", "_init_weights", "reset_parameters"):
            codes.append(getattr(function, "__code__", None))
    names: set[str] = set()
    while codes:
        if isinstance(code := codes.pop(), CodeType):
            names.update(code.co_names)
            codes += code.co_consts
    return frozenset(names)
