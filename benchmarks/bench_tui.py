"""The dashboard in a real terminal: the time to draw a key, its memory, and its cost to training. Linux only."""

import os
import signal
import sys
import time

import numpy as np
from pairs import compare
from serving import served, steps, watched
from terminal import Terminal

from wlab.engine.control.commands import Read
from wlab.engine.control.run import Run
from wlab.engine.training.state import State

UP, DOWN, RIGHT, LEFT, PAGE_DOWN, PAGE_UP = "\x1b[A", "\x1b[B", "\x1b[C", "\x1b[D", "\x1b[6~", "\x1b[5~"
CLICK_LOSS = "\x1b[<0;31;4M\x1b[<0;31;4m"  # on that column's title
# The keys that lead there, then the two that are timed in turn.
SCENES = {
    "charts, cursor": ("1" + LEFT * 3, LEFT, RIGHT),
    "charts, zoom": ("s", "+", "-"),
    "model, next neuron": ("2\r", DOWN, UP),
    "model, page": ("", PAGE_DOWN, PAGE_UP),
    "model, next layer": ("\x1b[Z\x1b[Z" + DOWN, UP, DOWN),
    "data, next sample": ("3w", DOWN, UP),
    "data, page": ("", PAGE_DOWN, PAGE_UP),
    "data, sort": ("", CLICK_LOSS, CLICK_LOSS),
}


def add_points(run: Run, count: int) -> None:
    def add(state: State) -> None:
        for loss, accuracy in np.random.default_rng(0).random((count // 2, 2)).tolist():
            state.step += 1
            run.metrics_log.record(state.step, 0, {"train-loss": loss, "train-acc": 100 * accuracy})
            if state.step % 2000 == 0:
                run.metrics_log.save(state.step, 0)
        rng = np.random.default_rng(1)
        records = state.train
        records.loss[:] = rng.random(len(records.loss))
        records.margin[:] = rng.normal(size=len(records.loss))
        records.prediction[:] = rng.integers(10, size=len(records.loss))

    run.submit(Read(add)).result()


def keys_and_memory() -> None:
    with watched("../wlab/examples/demo.py", 600) as (_, demo), watched("models.py:large", 20) as (run, large):
        add_points(run, 10**6)
        small = Terminal(demo)
        began = time.perf_counter()
        big = Terminal(large)
        big.wait_until_idle()
        print(f"a million points loaded within {big.writes[-1] - began:.1f} s of starting", flush=True)
        for name, (lead, *keys) in SCENES.items():
            for terminal in (small, big):
                terminal.press(lead, quiet=1.5)
            times = np.array([[terminal.press(keys[i % 2]) for terminal in (big, small)] for i in range(12)])
            first, last = np.median(times[:, 0] / times[:, 1], axis=0)
            base_first, base_last = np.median(times[:, 1], axis=0)
            print(
                f"{name}: first frame {first:.2f}x of {1000 * base_first:.0f} ms, "
                f"complete {last:.2f}x of {1000 * base_last:.0f} ms",
                flush=True,
            )
        big.press("1")
        sizes = [big.usage()[1]]
        for _ in range(3):
            add_points(run, 10**6)
            big.wait_until_idle()
            sizes.append(big.usage()[1])
        print(
            f"resident MiB after 1, 2, 3 and 4 million points: {', '.join(f'{size:.0f}' for size in sizes)}", flush=True
        )
        small.close()
        big.close()


def cost_to_training() -> None:
    """For the baseline, the dashboard's process is suspended."""
    block = 96
    pairs = 16
    with served("models.py:cnn") as (run, address):
        terminal = Terminal(address)
        attached: list[float] = []

        def train(sign: int) -> None:
            terminal.process.send_signal(sign)
            start = time.perf_counter()
            steps(run, block)
            if sign == signal.SIGCONT:
                attached.append(time.perf_counter() - start)

        for key, pane in enumerate(("Charts", "Model", "Data"), 1):
            os.write(terminal.fd, str(key).encode())
            train(signal.SIGCONT)
            attached.clear()
            used = terminal.usage()[0]
            compare(
                f"cnn step under {pane}",
                lambda: train(signal.SIGCONT),
                lambda: train(signal.SIGSTOP),
                pairs,
                per=block,
            )
            print(f"  the dashboard used {(terminal.usage()[0] - used) / sum(attached):.1%} of one core", flush=True)
        terminal.process.send_signal(signal.SIGCONT)
        terminal.close()


if __name__ == "__main__":
    for part in (keys_and_memory, cost_to_training):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
