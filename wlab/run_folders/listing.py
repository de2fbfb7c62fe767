"""`wlab.list_runs`: the user's live runs, and the ended ones that can be found."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from wlab import live_runs
from wlab.client import replies
from wlab.client.api import connect
from wlab.client.results import Status
from wlab.errors import Refused, WlabError
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.run_folders.opening import open_run
from wlab.storage.run_folder import DATABASE

_ANSWER_SECONDS = 2.0
DEFAULT_ROOT = Path("wlab-runs")


class RunSummary(NamedTuple):
    run: str
    state: str  # a live run's own, or starting, running, ended, killed or unreadable
    step: int | None
    metrics: dict[str, float]
    old_metrics: dict[str, float]
    address: str | None  # of a live run on this machine
    run_dir: str
    time: float | None  # when its folder was last written
    problem: str | None = None  # why it is unreadable


def list_runs(*roots: str | os.PathLike[str]) -> list[RunSummary]:
    """The live runs, and then the ended ones, newest first.

    It looks in `roots` and in the folders directly inside them. Without any, it lists the runs in ./wlab-runs, and
    those that this user has started on this machine.
    """
    live = {os.path.realpath(run.folder): run for run in live_runs.read()}
    places = [Path(root).expanduser() for root in roots]
    for place in places:
        if not place.is_dir():
            raise Refused(f"There is no folder {place}.", code="no_such_file")
    folders = [found for place in places or [DEFAULT_ROOT] for found in _runs_in(place)]
    if not roots:
        folders += map(Path, live_runs.known_folders())
    paths = dict.fromkeys(os.path.realpath(folder) for folder in folders if os.path.isfile(folder / DATABASE))
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(_live, [run for path, run in live.items() if not roots or path in paths]))
    ended = [_stored(path) for path in paths if path not in live]
    return found + sorted(ended, key=lambda summary: -(summary.time or 0))


def _runs_in(place: Path) -> list[Path]:
    return [place, *sorted(database.parent for database in place.glob(f"*/{DATABASE}"))]


def _live(run: live_runs.LiveRun) -> RunSummary:
    """Its server may want a token or TLS, or may not answer yet. The folder then has to do."""
    with suppress(WlabError), connect(run.address) as client:
        status = replies.read(Status, client._call("GetStatus", pb.StatusRequest(), pb.Status, _ANSWER_SECONDS))
        return _summary(status, run.folder, run.address)
    if (stored := _stored(run.folder)).state == "unreadable":
        return RunSummary(run.name, "starting", None, {}, {}, run.address, run.folder, None)
    return stored._replace(address=run.address)


def _stored(folder: str) -> RunSummary:
    try:
        with open_run(folder) as client:
            return _summary(client.status(), folder, None)
    except WlabError as error:
        return RunSummary(os.path.basename(folder), "unreadable", None, {}, {}, None, folder, _time(folder), str(error))


def _summary(status: Status, folder: str, address: str | None) -> RunSummary:
    figures = status.metrics, status.old_metrics
    return RunSummary(status.run, status.state or "", status.step, *figures, address, folder, _time(folder))


def _time(folder: str) -> float | None:
    with suppress(OSError):
        return max((file.stat().st_mtime for file in Path(folder).glob(f"{DATABASE}*")), default=None)
    return None
