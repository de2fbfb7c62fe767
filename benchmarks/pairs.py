"""Timing by interleaved pairs, so that a machine's drift falls on both sides alike."""

import ctypes
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

# Left alone, glibc hands freed tensors back to the system, and the page faults that follow depend on the heap's layout
# by more than what is measured here. These are M_TRIM_THRESHOLD and M_MMAP_THRESHOLD.
for option, size in ((-1, 2**30), (-3, 2**25)):
    ctypes.CDLL(None).mallopt(option, size)


def compare(
    name: str,
    ours: Callable[[], object],
    theirs: Callable[[], object],
    pairs: int,
    *,
    per: int = 1,
    around_theirs: Callable[[], AbstractContextManager[object]] = nullcontext,
    around_ours: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> None:
    """Print the median ratio of `ours` to `theirs` with its quartiles. `per` is how many units one call does."""
    times: dict[object, list[float]] = {ours: [], theirs: []}
    for pair in range(-2, pairs):  # two rounds to warm up
        for side in (ours, theirs) if pair % 2 else (theirs, ours):
            with around_theirs() if side is theirs else around_ours():
                start = time.perf_counter()
                side()
                seconds = time.perf_counter() - start
            if pair >= 0:
                times[side].append(seconds)
    low, median, high = statistics.quantiles([a / b for a, b in zip(times[ours], times[theirs])], n=4)
    print(
        f"{name}: {median:.3f}x (quartiles {low:.3f} to {high:.3f}, all time summed "
        f"{sum(times[ours]) / sum(times[theirs]):.3f}x, {pairs} pairs; "
        f"baseline {1000 * statistics.median(times[theirs]) / per:.2f} ms)",
        flush=True,
    )
