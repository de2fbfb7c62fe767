"""Builds an ended `wlab serve` run again from its model file. Its folder is only read."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from wlab.engine.control import training_loop
from wlab.engine.control.run import Run
from wlab.engine.history.recovery import RecoveryPlan, edits_since
from wlab.engine.history.renumbering import Renumbering
from wlab.errors import Refused
from wlab.launch.model_file import Target
from wlab.launch.model_run import launch, pick_device
from wlab.launch.replay import options_of
from wlab.storage import checkpoint_files
from wlab.storage.database import DatabaseReader
from wlab.storage.metrics_log import MetricsReader
from wlab.storage.queries import Checkpoint
from wlab.surgery.rollback.transaction import Transaction


@contextmanager
def rebuilt(reader: DatabaseReader) -> Iterator[tuple[Run, list[str]]]:
    """A temporary run at step 0, and warnings. This sets the process's directory, thread count and RNG state."""
    meta = reader.meta()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="wlab-rebuilt-")))
        options = options_of(meta, scratch / "run", _model_file(meta, reader.path), _device(meta))
        host = launch(options).host
        stack.callback(host.close)
        stack.callback(host.run.close, save=False)
        is_changed = host.run.history.database.meta()["fingerprint"]["file"] != meta["fingerprint"]["file"]
        yield host.run, [f"The model file has changed since the run used it: {options.file}."] if is_changed else []


def recover(run: Run, reader: DatabaseReader, checkpoint: Checkpoint, step: int) -> None:
    """Load the checkpoint, and train on to `step` with the journal's edits, as a resumed run does."""
    saved = checkpoint_files.read(reader.path, checkpoint, run.state.device, to_load=True)
    saved["samples"] = Renumbering(lambda: reader.path).samples(checkpoint.id, saved["samples"])
    with Transaction() as tx:
        run.state.load_state_dict(saved, tx)
    edits = edits_since(reader, checkpoint.entry, MetricsReader(reader).lineage.path)
    run.recover(RecoveryPlan([edit for edit in edits if edit.step <= step], step), lambda arrived: run.request_stop())
    while run.before_step():
        training_loop.take_step(run)
    if fault := run.status.fault:
        raise Refused(
            f"Training again from checkpoint {checkpoint.id} failed. {fault.in_full}", code="user_code_failed"
        )


def _model_file(meta: dict[str, Any], folder: Path) -> str:
    """A file that has moved is looked for near the run's folder and in this directory, and known by its content."""
    recorded = str(meta.get("launch", meta).get("file", ""))
    if os.path.isfile(recorded) or os.path.isfile(recorded.rpartition(":")[0]):
        return recorded
    name = os.path.basename(recorded)
    for place in (*folder.parents[:2], Path.cwd()):
        file = str(place / name)
        if (place / name.partition(":")[0]).is_file() and Target.parse(file).digest == meta["fingerprint"].get("file"):
            return file
    raise Refused(
        f"The run's model file is not at {recorded}. Put it back, or export from the directory that has it now.",
        code="no_such_file",
    )


def _device(meta: dict[str, Any]) -> str:
    """The run's own kind of device, if this machine has it."""
    kind = pick_device("auto").type
    return kind if kind == meta["environment"]["device"] else "cpu"
