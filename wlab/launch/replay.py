"""`wlab replay`: trains a run again from its model file and journal, and compares with what it recorded.

The run's folder is only read, so the run may still be going.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wlab.engine.control import capabilities, training_loop
from wlab.engine.control.run import Run
from wlab.engine.history.recovery import JournalledEdit, RecoveryPlan, edits_since
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.launch.data_option.run_data import stored_reading
from wlab.launch.fingerprints import environment_changes
from wlab.launch.model_run import Options, launch
from wlab.storage import checkpoint_files, queries
from wlab.storage.database import DatabaseReader
from wlab.storage.metrics_log import MetricsReader
from wlab.storage.queries import Checkpoint
from wlab.surgery.stored_tensors import as_bytes
from wlab.text import code_of, count


@dataclass
class Replayed:
    same: bool = True
    message: str = ""
    steps: int = 0  # that were trained again
    edits: int = 0
    checkpoints: int = 0  # that were compared
    first_difference: int | None = None  # the step
    distance: float | None = None  # the largest difference in a weight, at the last checkpoint compared
    warnings: list[str] = field(default_factory=list)


class _Action(NamedTuple):
    """Something for the recovery to do at a step: apply a journalled edit, or compare with a checkpoint."""

    id: int  # of the journal entry, or of the last one that the checkpoint includes
    step: int
    eval_due: bool
    function: Callable[[], None]

    def run(self, state: State) -> None:
        self.function()


def replay(
    run_dir: Path,
    file: str | None = None,
    device: str | None = None,
    warn: Callable[[str], object] = lambda text: None,
    progress: Callable[[int, int], object] = lambda step, steps: None,
) -> Replayed:
    """Replay a run. This sets the process's directory, thread count and RNG state, as the run's own start did."""
    with closing(DatabaseReader.of(run_dir)) as reader:
        metrics = MetricsReader(reader)
        meta = reader.meta()
        saved = queries.checkpoints_on(reader, metrics.lineage.path)
        if reason := meta.get("no_replay"):
            capabilities.require({"replay": reason}, "replay")
        entries = edits_since(reader, 0, metrics.lineage.path)
        losses = metrics.curve("train-loss")
    if not saved:
        raise Refused(f"{run_dir} has no checkpoint, so there is nothing to compare with.", code="no_such_checkpoint")
    end = max([*(edit.step for edit in entries), *(checkpoint.step for checkpoint in saved), *losses])
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="wlab-replay-")))
        options = options_of(meta, scratch / "run", file, device)
        host = launch(options).host
        stack.callback(host.close)
        stack.callback(host.run.close, save=False)
        run = host.run
        result = Replayed()
        first_digest = meta.get("launch", {}).get("digest", meta["fingerprint"]["file"])
        if run.history.database.meta()["fingerprint"]["file"] != first_digest:
            result.warnings.append(f"The model file has changed since the run began: {options.file}.")
        result.warnings += environment_changes(meta["environment"], run.state.device)
        result.warnings += [note for note in run.notes if code_of(note) == "not_exact"]
        result.warnings += [remark for remark in host.remarks if code_of(remark) == "old_data_reading"]
        for warning in result.warnings:
            warn(warning)
        _Replay(run, reader.path, losses, result, warn).follow(entries, saved, end, progress)
    return result


def options_of(meta: dict[str, Any], run_dir: Path, file: str | None, device: str | None) -> Options:
    """How the run was started. This also goes to its directory, and sets its thread count."""
    launched = meta.get("launch", {"file": meta["file"], "flags": meta["flags"]})
    target = launched["file"] if file is None else os.path.abspath(file)
    if not os.path.isfile(target) and not os.path.isfile(target.rpartition(":")[0]):
        raise Refused(f"The run's model file is not at {target}. Say where it is with --file.", code="no_such_file")
    if os.path.isdir(launched.get("directory", "")):
        os.chdir(launched["directory"])
    torch.set_num_threads(meta["environment"]["threads"])
    flags = launched["flags"]
    return Options(
        file=target,
        run_dir=run_dir,
        seed=meta["fingerprint"]["seed"],
        device=device or meta["environment"]["device"],
        data=launched.get("data"),
        label_column=launched.get("label_column"),
        data_reading=stored_reading(meta),
        deterministic=launched.get("deterministic", False),
        exit=True,
        lr=flags["lr"],
        batch_size=flags["batch_size"],
        eval_every=flags["eval_every"],
        checkpoint_every=flags["checkpoint_every"],
        steps=flags["steps"],
        recipe=flags.get("recipe"),
    )


class _Replay:
    def __init__(
        self, run: Run, folder: Path, losses: dict[int, float], result: Replayed, warn: Callable[[str], object]
    ) -> None:
        self._run, self._folder, self._losses, self._result, self._warn = run, folder, losses, result, warn
        self._points = run.metrics_log.aside = []
        self._step_compared = self._edits_compared = 0  # as of the last checkpoint

    def follow(
        self,
        edits: list[JournalledEdit],
        checkpoints: list[Checkpoint],
        end: int,
        progress: Callable[[int, int], object],
    ) -> None:
        run, result = self._run, self._result
        actions = [_Action(edit.id, edit.step, edit.eval_due, partial(self._apply, edit)) for edit in edits]
        # An evaluation changes no tensor, so a comparison need not wait for it.
        actions += [_Action(saved.entry, saved.step, True, partial(self._compare, saved)) for saved in checkpoints]
        actions.sort(key=lambda action: (action.step, action.id))  # stable, so an edit stays ahead of its checkpoint
        run.recover(RecoveryPlan(actions, end), lambda arrived: run.request_stop())
        while run.before_step():
            training_loop.take_step(run)
            self._compare_losses()
            progress(run.state.step, end)
        self._compare_losses()
        if fault := run.status.fault:
            self._differs(fault.step, f"the replay stopped at a fault. {fault.in_full}")
        result.steps = run.state.step
        if result.same:
            if not result.checkpoints:
                raise Refused(
                    "No checkpoint of this run can be read, so its weights cannot be compared.",
                    code="checkpoint_damaged",
                )
            result.message = self._success_message(end)
        elif not run.history.exact and result.distance is not None:
            result.message += f" At step {self._step_compared:,} the weights differ by up to {result.distance:.3g}."

    def _success_message(self, end: int) -> str:
        message = (
            f"The replay matches: after {count(self._step_compared, 'step')} and "
            f"{count(self._edits_compared, 'edit')}, the weights and optimizer state are bit-identical."
        )
        if self._step_compared < end:
            message += f" From there to step {end:,} only the losses were recorded, and they match too."
        if later := self._result.edits - self._edits_compared:
            message += f" No checkpoint follows the last {count(later, 'edit')}."
        return message

    def _differs(self, step: int, how: str) -> None:
        result = self._result
        if result.same:
            result.same = False
            result.first_difference = step
            result.message = f"The replay does not match the run, first at step {step:,}: {how.rstrip('.')}."
        if self._run.history.exact:  # otherwise a difference is expected, and its size at the end is what counts
            self._run.request_stop()

    def _compare_losses(self) -> None:
        for step, _, metrics in self._points:
            if (recorded := self._losses.get(step)) is not None and metrics.get("train-loss", recorded) != recorded:
                self._differs(step, f"the loss was {recorded!r}, and is now {metrics['train-loss']!r}")
        self._points.clear()

    def _apply(self, edit: JournalledEdit) -> None:
        self._compare_losses()
        edit.run(self._run.state)
        if edit.change.row.name != "undo":
            self._result.edits += 1

    def _compare(self, checkpoint: Checkpoint) -> None:
        self._compare_losses()
        network, result = self._run.state.network, self._result
        try:
            saved = checkpoint_files.read(self._folder, checkpoint, torch.device("cpu"))["network"]
        except checkpoint_files.Damaged as error:
            result.warnings.append(f"{error.problem} It is left out.")
            self._warn(result.warnings[-1])
            return
        then, now = dict(_tensors(saved)), dict(_tensors(network.state_dict()))
        different = [
            name for name in then | now if name not in then or name not in now or not _same(then[name], now[name])
        ]
        weights = [name for name in saved["tensors"] if name in now and now[name].shape == then[name].shape]
        gaps = [float((then[name] * 1.0 - now[name] * 1.0).abs().max()) for name in weights if then[name].numel()]
        result.checkpoints += 1
        result.distance = max(gaps, default=0.0)
        self._step_compared = checkpoint.step
        self._edits_compared = result.edits
        if different:
            self._differs(checkpoint.step, f"{different[0]} differs from checkpoint {checkpoint.id}")


def _tensors(network: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """The weights, optimizer state and EMA in a network's state dict, each with a name for messages."""
    named = list(network["tensors"].items())
    for i, optimizer_state in network["optimizer"]["state"].items():
        named += [(f"the optimizer's {key}[{i}]", value) for key, value in optimizer_state.items()]
    named += [(f"the EMA of {name}", average) for name, average in network.get("averages", {}).items()]
    for name, value in named:
        if isinstance(value, Tensor):
            yield name, value.detach().to_dense().cpu()


def _same(a: Tensor, b: Tensor) -> bool:
    """Compares bytes, so that NaN equals itself and 0.0 differs from -0.0."""
    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(as_bytes(a), as_bytes(b))
