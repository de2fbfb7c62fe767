"""`python -m wlab ...`, forked from a process that has its imports done. A fresh one spends seconds on torch."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from importlib import import_module
from multiprocessing.connection import Connection

_CONTEXT = multiprocessing.get_context("forkserver")


def _main(module, words, cwd, env, source, out, err):
    os.dup2(out.fileno(), 1)
    os.dup2(err.fileno(), 2)
    out.close()
    err.close()
    multiprocessing.set_start_method("fork", force=True)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    if source:
        for name in [name for name in sys.modules if name.partition(".")[0] == "wlab"]:
            del sys.modules[name]
        sys.path.insert(0, str(source))
        assert import_module("wlab").__file__.startswith(str(source))
    sys.argv = [module, *words]
    runpy.run_module(module, run_name="__main__")


class ForkedCommand:
    """The part of `subprocess.Popen` that tests use. `source` is a folder with another release of wlab."""

    def __init__(self, words, cwd=".", env=None, source=None, module="wlab"):
        self.args = [*map(str, words)]
        reading, writing = os.pipe()
        self.stdout, self._err = os.fdopen(reading), tempfile.TemporaryFile("a+")  # noqa: SIM115
        with Connection(writing) as out, Connection(os.dup(self._err.fileno())) as err:
            arguments = (module, self.args, os.path.abspath(cwd), dict(env or os.environ), source, out, err)
            self._process = _CONTEXT.Process(target=_main, args=arguments)
            self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def send_signal(self, number):
        if self._process.is_alive():
            os.kill(self.pid, number)

    def kill(self):
        self._process.kill()

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def communicate(self, timeout=None):
        with self.stdout, self._err:
            out = self.stdout.read()
            self.wait(timeout)
            self._err.seek(0)
            return out, self._err.read()

    def finish(self):
        try:
            out, err = self.communicate()
        finally:
            self.kill()
        return subprocess.CompletedProcess(self.args, self.returncode, out, err)


def run_forked(line, **_):
    """Stands in for `subprocess.run` of `python -m MODULE ...` with captured text."""
    assert line[:2] == [sys.executable, "-m"]
    return ForkedCommand(line[3:], module=line[2]).finish()
