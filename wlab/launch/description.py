"""What a run's folder records about how it was started, for `wlab compare` and for reading it with no server."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from wlab.engine.api import State
from wlab.surgery.exported_weights import stored_keys

_SECRET = re.compile(r"(^|[^a-z])(token|key|apikey|secret|password|passwd|credentials?|auth)$", re.IGNORECASE)
_LOGIN = re.compile(r"(?<=://)[^/@\s]+@")
_HYPERPARAMETERS = ("weight_decay", "momentum", "betas", "eps")
_MAX_CLASS_NAMES = 100_000


def of(state: State, file: Path) -> dict[str, Any]:
    group = next(iter(state.optimizer.param_groups), {})
    values = {name.replace("_", " "): group.get(name) for name in _HYPERPARAMETERS}
    meta: dict[str, Any] = {
        "hyperparameters": {name: str(value) for name, value in values.items() if value is not None}
    }
    if state.class_names and len(state.class_names) <= _MAX_CLASS_NAMES:
        meta["class_names"] = state.class_names
    if state.has("network"):
        meta[stored_keys.META_KEY] = stored_keys.keys_of(state.network).to_dict()
    if sys.argv and os.path.basename(sys.argv[0]) == file.name:
        meta["arguments"] = without_secrets(sys.argv[1:])
    return meta


def without_secrets(arguments: list[str]) -> list[str]:
    """People share run folders."""
    kept = []
    for before, word in zip(["", *arguments], arguments):
        name, equals, _ = word.partition("=")
        if equals and _SECRET.search(name):
            kept.append(f"{name}=***")
        elif before.startswith("-") and "=" not in before and _SECRET.search(before) and not word.startswith("--"):
            kept.append("***")
        else:
            kept.append(_LOGIN.sub("***@", word))
    return kept
