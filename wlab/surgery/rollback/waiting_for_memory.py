"""For work that puts a run back as it was. It needs only memory that the run had before, and it cannot be left out."""

import gc
import itertools
import sys
import time
from collections.abc import Callable

from wlab.frames import out_of_memory

_WAITING = "wlab is putting the run back as it was, and waits for memory that something else has taken."


def repeat_until_it_fits(work: Callable[[], object]) -> None:
    """To give up would leave the run with some of its tensors missing. `work` must be safe to repeat."""
    for attempt in itertools.count():
        try:
            work()
            return
        except Exception as error:
            if not out_of_memory(error):
                raise
        gc.collect()
        if attempt == 1:
            print(_WAITING, file=sys.stderr)
        if attempt:
            time.sleep(0.5)
