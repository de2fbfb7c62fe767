"""Every part of a model that has parameters: its layers, its norms, and the parameters that belong to neither."""

from typing import NamedTuple

from torch import Tensor, nn

from wlab import layer_patterns
from wlab.errors import Refused
from wlab.surgery.layers import Layer, class_of, is_norm, plain_name
from wlab.surgery.network import Network


class Owner(NamedTuple):
    name: str
    type: str
    layer: int | None  # its id, if it is a layer
    module: nn.Module | None  # None for a single parameter of a module that has others inside it
    parameters: list[Tensor]


def owners_of(network: Network) -> list[Owner]:
    """In the order of `named_modules`. A tied parameter has several owners."""
    layers = {layer.module: layer for layer in network.layers}
    owners: list[Owner] = []
    covered: set[nn.Module] = set()
    for path, module in network.model.named_modules():
        if module in covered or network.is_in_a_copy(module):
            continue
        name, own = plain_name(path), dict(module.named_parameters(recurse=False))
        if module in layers or is_norm(module) or (own and not module._modules and path):
            if layer := layers.get(module):  # a norm's children have rows of their own, since they may be layers
                covered.update(module.modules())
            parameters = [network.stored(parameter) for parameter in module.parameters(recurse=layer is not None)]
            kind = class_of(module).__name__
            owners.append(Owner(layer.name if layer else name, kind, layer.id if layer else None, module, parameters))
        else:
            named = ((f"{name}.{key}".lstrip("."), parameter) for key, parameter in own.items())
            owners += [Owner(key, "Parameter", None, None, [network.stored(parameter)]) for key, parameter in named]
    return owners


def select(network: Network, key: int | str) -> tuple[list[Layer], list[Owner]]:
    """The layers that ids, names, ranges, blocks and patterns stand for, and the other owners inside those blocks."""
    try:
        return [network.layer(key)], []
    except Refused:
        owners = owners_of(network)
    chosen: set[int] = set()
    places = {owner.layer: place for place, owner in enumerate(owners)}
    for item in layer_patterns.items_of(str(key)):
        if (ids := layer_patterns.ids_of(item)) is not None:
            network.layer(ids[-1])
            chosen.update(places[i] for i in ids)
            continue
        found = [] if item.lstrip("-").isdigit() else layer_patterns.matching(item, [owner.name for owner in owners])
        is_norm_of_layer = any(item.removeprefix("name:") == layer.norm_name for layer in network.layers)
        chosen.update(found if found and not is_norm_of_layer else [places[network.layer(item).id]])
    picked = [owners[place] for place in sorted(chosen)]
    layers = [network.layers[owner.layer] for owner in picked if owner.layer is not None]
    norms = {layer.norm_name for layer in layers}
    return layers, [owner for owner in picked if owner.layer is None and owner.parameters and owner.name not in norms]
