"""`wlab export --run-dir`: the model from a run's folder, which is only read."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from wlab.errors import Refused
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.protocol.chunks import chunks_of
from wlab.storage import headers, journal, queries
from wlab.storage.database import BranchPath, DatabaseReader
from wlab.storage.queries import Checkpoint
from wlab.text import count

_WEIGHTS = ("pt", "safetensors")
_WEIGHT_EDITS = ("weights", "recipe", queries.LOST)  # the kinds of journal entries that can change what is exported


class _File(NamedTuple):
    data: bytes
    step: int
    notes: list[str]


def chunks(
    reader: DatabaseReader, path: BranchPath, status: pb.Status, request: pb.ExportRequest
) -> Iterator[pb.ExportChunk]:
    export = _FolderExport(reader, request)
    if request.HasField("checkpoint"):
        file = export.of(_find(reader, request.checkpoint))
    else:
        file = export.latest(path, status)
    yield pb.ExportChunk(size=len(file.data), run=status.run, step=file.step, notes=file.notes)
    for chunk in chunks_of(file.data):
        yield pb.ExportChunk(data=chunk)


def _find(reader: DatabaseReader, number: int) -> Checkpoint:
    if not (found := queries.checkpoints(reader, "id = ?", number)):
        raise Refused(f"There is no checkpoint {number}. See `wlab checkpoints --run-dir`.", code="no_such_checkpoint")
    if found[0].gone and not headers.path_of(reader.path, number).exists():
        raise Refused(f"Checkpoint {number} {found[0].gone}. See `wlab checkpoints --run-dir`.", code="checkpoint_gone")
    return found[0]


class _FolderExport:
    def __init__(self, reader: DatabaseReader, request: pb.ExportRequest) -> None:
        self._reader, self._meta, self._format = reader, reader.meta(), request.format
        self._ema = request.ema_name if request.ema or request.ema_name else None
        self._has_model_file = self._meta.get("fingerprint", {}).get("loop", "wlab's") == "wlab's"

    def latest(self, path: BranchPath, status: pb.Status) -> _File:
        """The state that the run would resume with, or else its newest checkpoint. The notes say what is missing."""
        reader = self._reader
        if not (checkpoints := queries.on(queries.available(reader), path)):
            raise Refused(f"{reader.path} has no checkpoint, so it has no weights.", code="no_such_checkpoint")
        newest = checkpoints[-1]
        entries = journal.since(reader, newest.entry, path)
        missing = [entry for entry in entries if entry.kind in _WEIGHT_EDITS]
        reachable = [entry for entry in entries if entry.step == newest.step or "no_replay" not in self._meta]
        file, notes = None, []
        if self._has_model_file and any(entry.step > newest.step or entry in missing for entry in reachable):
            try:
                file = self._from_model_file(newest, reachable[-1].step)
                missing = [entry for entry in missing if entry not in reachable]
            except Refused as error:
                if self._format not in _WEIGHTS or error.code in ("unsupported_by_run", "ambiguous_name"):
                    raise
                notes.append(f"What came after checkpoint {newest.id} could not be repeated. {error}")
        file = file or self.of(newest)
        if file.step < status.step:
            notes.append(
                f"The run reached step {status.step:,}, but the folder has no weights after step {file.step:,}."
            )
        if missing:
            notes.append(f"The file lacks the last {count(len(missing), 'edit')} of the weights.")
        if (missing or file.step < status.step) and status.state == "running":
            notes.append("The run is still live. Export without --run-dir to get its present model.")
        elif missing:
            notes.append("Resume the run, and export from there, to get every edit.")
        return file._replace(notes=notes + file.notes)

    def of(self, checkpoint: Checkpoint) -> _File:
        if self._format in _WEIGHTS:
            return self._from_checkpoint(checkpoint)
        if not self._has_model_file:
            raise Refused(
                f"A .{self._format} file needs the model's code, and the folder of a script's own loop has only its "
                "weights. Export a .pt or .safetensors file, and give it to `wlab.load_into`. Or resume the run with "
                "`wlab run --resume --paused`, and export from there.",
                code="unsupported_by_run",
            )
        return self._from_model_file(checkpoint, None)

    def _from_checkpoint(self, checkpoint: Checkpoint) -> _File:
        from wlab.engine.api import StoredNetwork, export_stored  # which imports torch
        from wlab.surgery.exported_weights.stored_keys import META_KEY, StoredKeys

        notes = []
        if META_KEY not in self._meta:  # the folder is of an earlier version
            if self._has_model_file:
                try:
                    return self._from_model_file(checkpoint, None)
                except Refused as error:
                    notes.append(f"The model could not be built to tell its keys. {error}")
            notes.append(
                "The folder does not record the state dict's keys, so a tied weight has only its first name, and "
                "buffers that are not persistent are included. `wlab.load_into` accepts both."
            )
        stored = StoredNetwork.read(self._reader.path, checkpoint)
        exported = export_stored(stored, StoredKeys.from_dict(self._meta.get(META_KEY, {})), self._format, self._ema)
        return _File(bytes(exported.data()), exported.step, exported.notes + notes)

    def _from_model_file(self, checkpoint: Checkpoint, step: int | None) -> _File:
        """In a process of its own, since that imports the model file and seeds everything."""
        with tempfile.TemporaryDirectory(prefix="wlab-export-") as name:
            out, folder = Path(name), str(self._reader.path.absolute())
            order = {
                "folder": folder,
                "checkpoint": checkpoint.id,
                "step": step,
                "kind": self._format,
                "ema": self._ema,
            }
            command = [sys.executable, "-m", "wlab.run_folders.rebuilt_export", name, json.dumps(order)]
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
            if not (out / "result.json").exists():
                raise Refused(
                    f"The export ended with status {done.returncode}:\n{done.stderr[-2000:]}", code="export_failed"
                )
            result = json.loads((out / "result.json").read_text())
            if "error" in result:
                raise Refused(result["error"], code=result["code"])
            return _File((out / "model").read_bytes(), result["step"], result["notes"])
