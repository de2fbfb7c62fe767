"""Keeps the configs of Transformers models in step with the model's shapes."""

from typing import Any

from wlab.surgery.network import Network
from wlab.surgery.reshaping.config_fields import set_fields, size_fields, transformers_models
from wlab.surgery.reshaping.config_search import Proposal, is_described
from wlab.surgery.rollback.transaction import Transaction


def fits_config(network: Network) -> bool:
    """True if the model holds no Transformers model, or if their configs describe the present sizes."""
    return all(map(is_described, transformers_models(network.model).values()))


def update_configs(tx: Transaction, proposals: list[Proposal]) -> dict[str, tuple[Any, Any]]:
    """Returns the value before and after of each field that changed, by a name such as "bert.config.hidden_size"."""
    changed = {}
    for proposal in proposals:
        before = size_fields(proposal.config)
        set_fields(tx, proposal.config, proposal.fields)
        for name, value in proposal.fields.items():
            changed[f"{proposal.path}.config.{name}".lstrip(".")] = (before.get(name), value)
    return changed


def config_sizes(network: Network) -> dict[str, Any]:
    """By the names that `update_configs` uses."""
    return {
        f"{path}.config.{name}".lstrip("."): value
        for path, model in transformers_models(network.model).items()
        for name, value in size_fields(model.config).items()
    }
