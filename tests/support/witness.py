"""Records what a script really does, without wlab: what it backpropagates, updates and loads, and its weights."""

import json
import os
import random
import sys
import threading
import zlib

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data._utils.fetch import _MapDatasetFetcher


def _variables(script):
    """Those of the script's frames on the main thread. An inner frame's hide an outer one's."""
    found, frame = {}, sys._current_frames()[threading.main_thread().ident]
    while frame:
        if os.path.basename(frame.f_code.co_filename) == script:
            found = frame.f_globals | dict(frame.f_locals) | found
        frame = frame.f_back
    return found


def _digest(modules):
    digest = zlib.crc32(torch.get_rng_state().numpy().tobytes() + repr(random.getstate()).encode())
    for tensor in (tensor for module in modules for tensor in (*module.parameters(), *module.buffers())):
        if not is_lazy(tensor):
            digest = zlib.crc32(tensor.detach().contiguous().numpy().tobytes(), digest)
    return digest


def install(script, path, questions):
    """Seeds the process, and writes events to `path`. Returns a function to call when the script has ended.

    Each expression that comes through the pipe `questions` is evaluated among the script's variables.
    """
    seed = int(os.environ.get("RANK", 0))
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    backward, fetch, modules = torch.Tensor.backward, _MapDatasetFetcher.fetch, []

    def write(*event):
        with open(path, "a") as file:
            print(json.dumps(event), file=file)

    def seen_backward(loss, *args, **kwargs):
        if "wlab" not in sys._getframe(1).f_globals["__name__"]:
            variables = _variables(script)
            modules[:] = [variables[name] for name in sorted(variables) if isinstance(variables[name], nn.Module)]
            write("bits", _digest(modules))
            write("backward", loss.item() * float(args[0] if args else 1))
            del variables
        return backward(loss, *args, **kwargs)

    def seen_update(optimizer, args, kwargs):
        if not hasattr(optimizer, "base_optimizer"):  # in SAM, that one makes the update
            ours = {name: v for name, v in _variables(script).items() if isinstance(v, torch.optim.Optimizer)}
            named = ((name, getattr(v, "base_optimizer", v)) for name, v in ours.items())
            write("update", next((name for name, value in named if value is optimizer), type(optimizer).__name__))

    def seen_fetch(fetcher, indices):
        write("fetch", np.asarray(indices).tolist())
        return fetch(fetcher, indices)

    def evaluate(expression):
        try:
            with torch.no_grad():
                value = eval(expression, {"torch": torch, "digest": _digest} | _variables(script))
            return value.tolist() if isinstance(value, torch.Tensor) else value
        except Exception as error:
            return error

    def answer():
        while True:
            questions.send(evaluate(questions.recv()))

    torch.Tensor.backward, _MapDatasetFetcher.fetch = seen_backward, seen_fetch
    register_optimizer_step_post_hook(seen_update)
    threading.Thread(target=answer, daemon=True).start()
    return lambda: write("bits", _digest(modules))
