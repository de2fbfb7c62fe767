"""The process that builds an ended run from its model file, and exports it. `exporting.py` starts it."""

import json
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from wlab.engine.api import StoredNetwork, export
from wlab.errors import WlabError
from wlab.launch import rebuilding
from wlab.launch.fingerprints import environment_changes
from wlab.storage import queries
from wlab.storage.database import DatabaseReader


def write(file: Path, folder: str, checkpoint: int, step: int | None, kind: str, ema: str | None) -> dict[str, Any]:
    """With a `step`, the run goes on from the checkpoint to that step, with the journal's edits."""
    with closing(DatabaseReader.of(Path(folder))) as reader, rebuilding.rebuilt(reader) as (run, notes):
        (start,) = queries.checkpoints(reader, "id = ?", checkpoint)
        if step is not None:
            rebuilding.recover(run, reader, start, step)
        if step is not None and step > start.step:
            notes.append(
                f"The run was trained again from checkpoint {start.id}, at step {start.step:,}, to its last edit."
            )
            notes += environment_changes(reader.meta()["environment"], run.state.device)
            if not run.history.exact:
                notes.append("The run is not exact, so these weights may differ from those that it had.")
        stored = StoredNetwork.read(reader.path, start) if step is None else None
        exported = export(run.state, kind, stored=stored, ema=ema)
        file.write_bytes(exported.data())
    return {"step": exported.step, "notes": notes + exported.notes}


def main(out: Path, order: dict[str, Any]) -> None:
    try:
        result = write(out / "model", **order)
    except WlabError as error:
        result = {"error": str(error), "code": error.code}
    (out / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
