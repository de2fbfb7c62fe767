"""What the fork server imports, so that its children start at once."""

import gc
from contextlib import suppress
from importlib import import_module

from wlab.cli.main import COMMANDS

MODULES = """
    wlab.launch.serve wlab.launch.replay wlab.integrations.attachment wlab.integrations.script
    numpy.ma rich.table torch._dynamo torchvision forks forked_command forked_scripts
"""

gc.disable()
for name in (*MODULES.split(), *(f"wlab.cli.{module}" for module in COMMANDS)):
    with suppress(ImportError):
        import_module(name)
gc.freeze()  # otherwise each child copies all these objects in its first collection
gc.enable()
