"""Commands about several runs: `wlab runs` and `wlab compare`."""

import os
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wlab.cli import curves, tables
from wlab.cli.session import Json, print_json, reporting, say
from wlab.client.formatting import cell, figure, main_measure
from wlab.health import curve_of, with_unit

if TYPE_CHECKING:
    from wlab.run_folders.comparison import ComparedRun

_SHOWN_EDITS = 8
_COMPARED_CURVES = ("train-perplexity", "eval-perplexity", "step-time", "tokens-per-second", "memory", "gpu-memory")


def runs(
    roots: Annotated[list[str] | None, typer.Argument(metavar="[DIR]...", help="Look only in these folders.")] = None,
    as_json: Json = False,
) -> None:
    """List your live and ended runs.

    Any command takes a live run's name as its --server.

    \b
    Example:
      wlab runs
    """
    from wlab.run_folders.listing import list_runs

    with reporting(as_json):
        found = list_runs(*roots or ())
    if as_json:
        return print_json(found)
    if not found:
        return say("There are no runs yet. `wlab run train.py` starts one.", err=True)
    names = ("train-loss", main_measure(found))
    rows = (
        [
            run.run,
            run.state,
            run.step,
            *(figure(run, n) for n in names),
            run.address or _ago(run.time),
            _short(run.run_dir),
        ]
        for run in found
    )
    tables.table(("run", "state", "step", *names, "where", "folder"), rows, left=("run", "state", "where", "folder"))
    for problem in (run.problem for run in found if run.problem):
        say(problem, err=True)
    return None


def _ago(moment: float | None) -> str | None:
    if moment is None:
        return None
    if (minutes := (time.time() - moment) / 60) < 1:
        return "just now"
    size, unit = next((size, unit) for size, unit in ((1440, "d"), (60, "h"), (1, "min")) if minutes >= size)
    return f"{minutes / size:.0f} {unit} ago"


def _short(folder: str) -> str:
    return min(folder, os.path.relpath(folder), key=len)


def compare(
    run_dirs: Annotated[list[str], typer.Argument(metavar="RUN_DIR...", help="Run folders, or live runs' names.")],
    metric: Annotated[str, typer.Option(metavar="NAME", help="The metric whose curves are overlaid.")] = "loss",
    log: Annotated[bool, typer.Option("--log", help="Plot on a log scale.")] = False,
    as_json: Json = False,
) -> None:
    """Compare runs: their final and best figures, what differed, and their curves.

    \b
    Example:
      wlab compare wlab-runs/base wlab-runs/pruned --metric acc
    """
    from wlab.client.curves import read_curves
    from wlab.run_folders import comparison
    from wlab.run_folders.opening import open_run

    with reporting(as_json):
        found = comparison.compare(*run_dirs)
        if as_json:
            return print_json(found)
        all_curves = []
        for run_dir in run_dirs:
            with open_run(comparison.folder_of(run_dir)) as client:
                all_curves.append(read_curves(client))
        known = list({name: None for each in all_curves for name in each})
        has_loss = any(name in known for name in ("loss", "train-loss", "eval-loss"))
        plotted = curves.named(metric, known) if metric != "loss" or has_loss else []
        labels = comparison.labels_of([run.run for run in found], [run.run_dir for run in found])
        _print_table(found, labels)
        for name in plotted:
            say(f"\n{name}")
            listed = [(label, each[name]) for label, each in zip(labels, all_curves) if name in each]
            curves.chart(listed, log=log, numbered=True)
    return None


def _print_table(found: "list[ComparedRun]", labels: list[str]) -> None:
    rows: list[list[Any]] = [["state", *(run.state for run in found)], ["step", *(run.step for run in found)]]
    for name in sorted({name for run in found for name in run.metrics | run.old_metrics}, key=curves.place_of):
        if name != "model-params" and curve_of(name) in (None, *_COMPARED_CURVES):
            rows.append([name, *(_last(run, name) for run in found)])
        if any(bests := [run.best.get(name) for run in found]):
            rows.append(["  best", *(best and f"{cell(best.value)} at {best.step:,}" for best in bests)])
    differing = [[name, *(run.differences[name] for run in found)] for name in found[0].differences]
    tables.table(("", *labels), rows + [[""] * (1 + len(found))] * bool(differing) + differing, left=("",))
    if not differing and len(found) > 1:
        say("wlab knows of no setting in which they differ.")
    for label, run in zip(labels, found):
        if run.edits:
            say(f"\nEdits of {label}")
            for edit in run.edits[-_SHOWN_EDITS:]:
                say(f"  step {edit.step:,}: {edit.message}")
            if len(run.edits) > _SHOWN_EDITS:
                say(f"  and {len(run.edits) - _SHOWN_EDITS:,} earlier ones, which --json lists.")


def _last(run: "ComparedRun", name: str) -> str:
    return with_unit(name, run.metrics[name]) if curve_of(name) and name in run.metrics else figure(run, name)
