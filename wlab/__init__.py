"""A debugger and workbench for a PyTorch run that is still training.

The names in `__all__` are the public Python interface. Everything else is free to move.
"""

from typing import TYPE_CHECKING

from wlab.errors import NoServer, Refused, UsageError, WlabError

if TYPE_CHECKING:
    from wlab.client.api import Client, connect
    from wlab.client.check import check
    from wlab.client.folders import clean
    from wlab.client.replay import replay
    from wlab.integrations.attachment import attach
    from wlab.run_folders.comparison import compare
    from wlab.run_folders.listing import list_runs
    from wlab.run_folders.opening import open_run
    from wlab.storage.repair import repair
    from wlab.surgery.exported_weights.loading import load_into
    from wlab.surgery.sharding.shapes import load_shapes

__version__ = "0.1.0"
__all__ = [
    "Client",
    "NoServer",
    "Refused",
    "UsageError",
    "WlabError",
    "attach",
    "check",
    "clean",
    "compare",
    "connect",
    "list_runs",
    "load_into",
    "load_shapes",
    "open_run",
    "repair",
    "replay",
]

# Deferred, so that `import wlab` loads neither gRPC nor torch.
_HOMES = {
    "Client": "wlab.client.api",
    "attach": "wlab.integrations.attachment",
    "check": "wlab.client.check",
    "clean": "wlab.client.folders",
    "compare": "wlab.run_folders.comparison",
    "connect": "wlab.client.api",
    "list_runs": "wlab.run_folders.listing",
    "load_into": "wlab.surgery.exported_weights.loading",
    "load_shapes": "wlab.surgery.sharding.shapes",
    "open_run": "wlab.run_folders.opening",
    "repair": "wlab.storage.repair",
    "replay": "wlab.client.replay",
}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        from importlib import import_module

        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'wlab' has no attribute {name!r}")
