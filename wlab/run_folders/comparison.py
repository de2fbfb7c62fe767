"""`wlab.compare`: the final and the best figures of some runs, and what differed between them."""

import math
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from wlab import live_runs
from wlab.client.api import Client
from wlab.client.curves import read_curves
from wlab.client.results import History
from wlab.errors import UsageError
from wlab.health import curve_of, without_old
from wlab.run_folders.listing import DEFAULT_ROOT, list_runs
from wlab.run_folders.opening import FolderChannel
from wlab.storage.database import BranchPath, entry_is_on
from wlab.storage.queries import SHRINK
from wlab.storage.run_folder import DATABASE

MAX_RUNS = 32
_HIGHER = re.compile(r"acc|f1|auc|precision|recall|iou|map|bleu|rouge|reward|return|psnr|dice|score")
_LOWER = re.compile(r"loss|perplexity|ppl|error|mse|mae|wer|entropy")


class Best(NamedTuple):
    value: float
    step: int


class EditMade(NamedTuple):
    step: int
    message: str


class ComparedRun(NamedTuple):
    run: str
    run_dir: str
    state: str
    step: int
    metrics: dict[str, float]  # the last value of each curve, unless it is old
    old_metrics: dict[str, float]  # those that were last measured before an edit of the weights
    best: dict[str, Best]  # for the metrics whose name says which way is better
    settings: dict[str, Any]
    differences: dict[str, Any]  # those of its settings that are not the same in all the runs
    edits: list[EditMade]  # that are in force


def folder_of(name: str | os.PathLike[str]) -> Path:
    """A live run, or one in ./wlab-runs, can be named in place of its folder."""
    path = Path(name).expanduser()
    if (path / DATABASE).exists():
        return path
    if live := live_runs.named(str(name)):
        return Path(live.folder)
    return DEFAULT_ROOT / path if (DEFAULT_ROOT / path / DATABASE).exists() else path


def compare(*run_dirs: str | os.PathLike[str]) -> list[ComparedRun]:
    """One result for each run, in the order given. The runs may be live or ended.

    for run in wlab.compare("wlab-runs/a", "wlab-runs/b"):
        print(run.differences, run.best["eval-loss"].value)
    """
    if not 1 <= len(run_dirs) <= MAX_RUNS:
        raise UsageError(f"Give 1 to {MAX_RUNS} run folders, not {len(run_dirs)}.", code="invalid_value")
    runs = [_read(folder_of(run_dir)) for run_dir in run_dirs]
    names = dict.fromkeys(name for run in runs for name in run.settings)
    differing = [name for name in names if any(run.settings.get(name) != runs[0].settings.get(name) for run in runs)]
    return [run._replace(differences={name: run.settings.get(name) for name in differing}) for run in runs]


def labels_of(names: Sequence[str], folders: Sequence[str]) -> list[str]:
    """The runs' names, or as much of their paths as tells them apart."""
    candidates = [list(names), *(["/".join(Path(f).parts[-depth:]) for f in folders] for depth in (1, 2, 3))]
    return next((labels for labels in candidates if len(set(labels)) == len(labels)), list(folders))


def _read(folder: Path) -> ComparedRun:
    channel = FolderChannel(folder)
    with Client(channel) as client:  # type: ignore[arg-type]
        status, history, curves = client.status(), client.history(), read_curves(client)
        last = {name: curve.reading(math.inf).mean for name, curve in curves.items()}
        old = set(status.old_metrics) | (last.keys() - without_old(last, status.old_metrics).keys())
        best = {}
        for name, curve in curves.items():
            highest = bool(_HIGHER.search(name.lower())) and not _LOWER.search(name.lower())
            is_figure = curve_of(name) is None or name.endswith("perplexity")
            if is_figure and (highest or _LOWER.search(name.lower())) and (found := curve.extreme(highest=highest)):
                best[name] = Best(value=found[1], step=found[0])
        lr = curves["lr"].extreme(highest=True) if "lr" in curves else None
        settings = {"batch size": status.batch_size, "parameters": status.parameters, "peak lr": lr and lr[1]}
        return ComparedRun(
            run=status.run,
            run_dir=status.run_dir or str(folder),
            state=_state_of(folder, status.state or ""),
            step=status.step or 0,
            metrics={name: value for name, value in last.items() if name not in old},
            old_metrics={name: value for name, value in last.items() if name in old},
            best=best,
            settings=settings | _origin(channel.service.reader.meta()),
            differences={},
            edits=_edits_in_force(history, channel.service.reader.path_to(history.branch)),
        )


def _edits_in_force(history: History, path: BranchPath) -> list[EditMade]:
    """A shrink has the step of its first round, and the message of its last."""
    edits: dict[int, EditMade] = {}
    shrink = None
    for entry in history.edits:
        if entry.in_force:
            edits[entry.id] = EditMade(entry.step, entry.message)
            shrink = entry.id if entry.kind == SHRINK else shrink
        elif entry.kind == SHRINK and shrink and entry_is_on(path, entry.branch, entry.id):
            edits[shrink] = edits[shrink]._replace(message=entry.message)
    return list(edits.values())


def _state_of(folder: Path, stored: str) -> str:
    """A folder shows only that a process holds it. A live run can say whether it is paused."""
    if stored != "running":
        return stored
    return next((run.state for run in list_runs(folder) if run.address), stored)


def _options(arguments: list[str]) -> dict[str, str]:
    """A script's command line by option, so that only those that differ are shown."""
    options: dict[str, list[str]] = {}
    name = "arguments"
    for word in arguments:
        if re.match(r"--?[A-Za-z]|[\w.+]+=", word):
            name, equals, value = word.partition("=")
            options[name] = [value] if equals else []
        else:
            options.setdefault(name, []).append(word)
    return {name: shlex.join(values) or "given" for name, values in options.items()}


def _origin(meta: dict[str, Any]) -> dict[str, Any]:
    fingerprint, file = meta.get("fingerprint", {}), meta.get("file")
    origin = {
        "file": file and os.path.basename(file),
        "content of the file": fingerprint.get("file", "")[:8] or None,
        "seed": fingerprint.get("seed"),
        "optimizer": fingerprint.get("optimizer", "").partition(" over ")[0] or None,
        "scheduler": fingerprint.get("scheduler"),
        "train samples": fingerprint.get("train_samples") or None,
    }
    flags = {f"--{name.replace('_', '-')}": value for name, value in meta.get("flags", {}).items()}
    origin |= _options(meta.get("arguments", []))
    return origin | meta.get("hyperparameters", {}) | flags | meta.get("environment", {})  # type: ignore[no-any-return]
