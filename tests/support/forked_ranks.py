"""Any number of gloo ranks on loopback, with the variables that torchrun would give them."""

import os
import socket

import numpy as np
from forked_command import ForkedCommand
from forked_scripts import Witnessed
from harness import Process


def rank_environments(count):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(count)}
    return [common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


class TwoProcesses(Process):
    """A `Process` as rank 0, and the same command as rank 1. `stack` ends them."""

    def __init__(self, stack, command, *arguments, cwd):
        first, second = (os.environ | own for own in rank_environments(2))
        self._other = ForkedCommand([command, "--port", 0, "--json", *arguments], cwd, second)
        stack.callback(self._other.kill)
        super().__init__(command, *arguments, cwd=cwd, env=first)
        stack.callback(self.process.kill)

    def end(self):
        status = super().end()
        self.err += self._other.communicate(120)[1]
        return status or self._other.returncode


class Ranks:
    """A script on `count` ranks, or with None in a process that is no rank. `stack` ends them."""

    def __init__(self, stack, script, count, arguments=(), flags=None):
        environments = [{}] if count is None else rank_environments(count)
        self.all = [stack.enter_context(Witnessed(script, arguments, flags, **own)) for own in environments]
        self.folder = script.parent / "wlab-runs" / script.stem

    def connect(self):
        self.run = self.all[0].connect()
        return self

    def tensors(self):
        """The script's own `shards()`, put together."""
        return joined([rank.peek("shards()") for rank in self.all])

    def finish(self, status=0):
        for rank in self.all:
            rank.finish(status)

    def stop(self):
        self.run.stop()
        self.finish()

    def kill(self):
        for rank in self.all:
            rank.process.kill()
        for rank in self.all:
            rank.process.join()


def joined(shards):
    return {name: np.concatenate([own[name] for own in shards]) for name in shards[0]}
