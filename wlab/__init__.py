"""A debugger and workbench for a PyTorch run that is still training.

The names in `__all__` are the public Python interface. Everything else is free to move.
"""

from typing import TYPE_CHECKING

from wlab.errors import NoServer, Refused, UsageError, WlabError

if TYPE_CHECKING:
    from wlab.client.api import Client, connect

__version__ = "0.1.0"
__all__ = ["Client", "NoServer", "Refused", "UsageError", "WlabError", "connect"]


def __getattr__(name: str) -> object:
    if name in ("Client", "connect"):  # deferred, so that `import wlab` does not load gRPC
        from importlib import import_module

        return getattr(import_module("wlab.client.api"), name)
    raise AttributeError(f"module 'wlab' has no attribute {name!r}")
