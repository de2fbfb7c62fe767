import atexit
import functools
import gc
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import tempfile
from types import SimpleNamespace

os.environ["OMP_NUM_THREADS"] = "1"  # tiny models, and two test processes to a pair of cores
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # tests import grpc ahead of wlab
os.environ["WLAB_STRICT"] = "1"  # an error in wlab's own code fails the test
# The last is removed because hundreds of processes import wlab.
for variable in ("WLAB_SERVER", "WLAB_TOKEN", "WLAB_OWNER_ONLY", "PYTHONDONTWRITEBYTECODE"):
    os.environ.pop(variable, None)
# The record of live runs. It is set here, and not in a fixture, so that fork servers inherit it too.
os.environ["XDG_STATE_HOME"] = os.environ["XDG_RUNTIME_DIR"] = tempfile.mkdtemp(prefix="wlab-tests-")
atexit.register(shutil.rmtree, os.environ["XDG_STATE_HOME"], ignore_errors=True)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it, and so would our children
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the same goes for nohup
# The fork server does not get this process's sys.path, and silently leaves out a module that it cannot find.
_paths = [os.environ.get("PYTHONPATH"), os.path.join(os.path.dirname(__file__), "support")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))
multiprocessing.set_forkserver_preload(["preloaded"])
# A run waits for the disk at each edit and checkpoint, so the tests' folders are in memory if there is room.
if os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 2**32:
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")
gc.disable()  # until the first test, since imports leave little garbage

import pytest  # noqa: E402

pytest.register_assert_rewrite("harness", "loops", "styles", "witnessed", "forked_scripts")
from forked_command import run_forked  # noqa: E402
from harness import Process, Served, write_model  # noqa: E402

from wlab import frames  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def runner_is_no_script():
    """Otherwise each search among the variables of a loop on the main thread would walk pytest's whole session."""
    is_users, runner = frames.is_users, re.compile(r"-packages/(_?pytest|pluggy|xdist|execnet)/")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(frames, "is_users", functools.cache(lambda file: is_users(file) and not runner.search(file)))
        yield


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Keeps imports, and what earlier files have left, out of each collection and each search for a script's model."""
    gc.collect()
    gc.freeze()
    gc.enable()


@pytest.fixture(autouse=True)
def forked_subcommands(request):
    """A replay, a check and an export from a folder each start an interpreter. It is forked in unmarked tests."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("fresh_subcommands"):
            forking = SimpleNamespace(run=run_forked, DEVNULL=subprocess.DEVNULL)
            for module in ("wlab.client.subcommand", "wlab.run_folders.exporting"):
                patch.setattr(f"{module}.subprocess", forking)
        yield


@pytest.fixture
def serve(tmp_path):
    """Starts a paused run of a model file made of the given parts, after closing the one before."""
    runs = []

    def start(*parts, folder="a", **options):
        if runs:
            runs[-1].close()
        path = write_model(tmp_path / folder, *parts) if parts else tmp_path / folder / "model.py"
        runs.append(Served(path, **options))
        return runs[-1]

    yield start
    if runs:
        runs[-1].close()


@pytest.fixture
def spawn(tmp_path):
    processes = []

    def start(*arguments, **options):
        processes.append(Process(*arguments, cwd=tmp_path, **options))
        return processes[-1]

    yield start
    for started in processes:
        started.process.kill()
        started.process.wait()
