"""Runs a script or a module, and writes the clock and the process's CPU time after each optimizer step to a file.

python clocked.py TIMES.txt train.py ...
python clocked.py TIMES.txt -m wlab run train.py ...
"""

import os
import runpy
import sys
import time

from torch.optim.optimizer import register_optimizer_step_post_hook

if __name__ == "__main__":
    _, path, *line = sys.argv
    times = os.open(path, os.O_WRONLY | os.O_CREAT)
    register_optimizer_step_post_hook(lambda *_: os.write(times, b"%f %f\n" % (time.monotonic(), time.process_time())))
    if line[0] == "-m":
        sys.argv = line[1:]
        runpy.run_module(line[1], run_name="__main__")
    else:
        sys.argv, sys.path[0] = line, os.path.dirname(os.path.abspath(line[0]))
        runpy.run_path(line[0], run_name="__main__")
