"""The sample records of a run that has ended, from its newest checkpoint and the edits since."""

from typing import Any

import numpy as np
import torch

from wlab import sample_conditions, where
from wlab.arrays import Columns
from wlab.engine.api import LabelEvidence, Renumbering, fixes, reads, suspects
from wlab.errors import Refused
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.server import tables
from wlab.server.advice_service import suspects_reply
from wlab.server.translation import optional
from wlab.storage import checkpoint_files, journal, source_files
from wlab.storage.database import BranchPath, DatabaseReader
from wlab.storage.queries import Checkpoint


class StoredSamples:
    def __init__(self, reader: DatabaseReader, checkpoints: list[Checkpoint], path: BranchPath) -> None:
        """`checkpoints` are the newest first."""
        if not checkpoints:
            raise Refused(f"{reader.path} has no checkpoint, so it has no sample records.", code="no_such_checkpoint")
        newest = checkpoints[0]
        renumbering, points = Renumbering(lambda: reader.path), source_files.points(reader.path)
        saved = checkpoint_files.read(reader.path, newest, torch.device("cpu"), to_load=True)["samples"]
        self._splits = renumbering.samples(newest.id, saved)
        numbering = source_files.read(reader.path, points[-1]) if points else None
        self._sources = numbering.sources if numbering else {}
        self._class_names = reader.meta().get("class_names")
        self._notes = [f"These are the records of checkpoint {newest.id}, at step {newest.step:,}."]
        for entry in journal.since(reader, newest.entry, path):
            self._apply(*renumbering.change(entry.id, entry.kind, entry.change))

    def _apply(self, kind: str, change: dict[str, Any]) -> None:
        train = self._splits["train"]
        if kind == "samples":
            train["denied"][change["ids"]] = change["deny"]
        elif kind == "relabel":
            self._relabel([[change["sample"], change["label"], change["original"]]])
        elif kind in ("fixes", "restore") and change["denied"] is not None:
            if kind == "restore":  # it has all that are in force
                train["denied"][:] = False
                self._relabel([[sample, old, old] for sample, (_, old) in train["relabels"].items()])
            train["denied"][change["denied"]] = True
            self._relabel(change["relabels"])

    def _relabel(self, relabels: list[list[int]]) -> None:
        train = self._splits["train"]
        for sample, label, original in relabels:
            train["label"][sample], train["relabels"][sample] = label, (label, original)
            if label == original:
                del train["relabels"][sample]

    def _names(self, origin: str) -> sample_conditions.Names:
        return sample_conditions.Names(
            self._class_names or (), self._sources.get(origin), self._records(origin)["relabels"]
        )

    def _records(self, origin: str) -> dict[str, Any]:
        if origin not in ("train", "eval"):
            raise Refused(f"There is no origin {origin!r}. Use 'train' or 'eval'.", code="invalid_value")
        if origin not in self._splits:
            raise Refused("The run kept no records of evaluation samples.", code="no_eval_data")
        if not len(self._splits[origin]["label"]):
            raise Refused(f"The run's {origin} samples had no ids.", code="no_sample_ids")
        return self._splits[origin]  # type: ignore[no-any-return]

    def _columns(self, origin: str) -> Columns:
        records = self._records(origin)
        return reads.as_table({name: records[name] for name in where.SAMPLE_FIELDS[1:]})

    def table(self, request: pb.SamplesRequest) -> pb.Table:
        if request.HasField("step"):
            raise Refused("Only a live run knows the samples of a step.", code="no_such_step")
        columns, names = self._columns(request.origin or "train"), self._names(request.origin or "train")
        fields: dict[str, Any]
        if request.HasField("only"):
            rows, fields = np.array(request.only.ids, dtype=np.int64), {"total": len(request.only.ids)}
        else:
            where.require_measured(columns, sample_conditions.fields_of(optional(request.query, "where")))
            rows, fields = tables.page(columns, request.query, names)
            fields["notes"] = self._notes
        return tables.of_samples({name: values[rows] for name, values in columns.items()}, names.sources, **fields)

    def fixes(self) -> pb.Fixes:
        found = fixes.in_force(self._records("train"), self._sources.get("train"), self._class_names or ())
        return pb.Fixes(fixes=[fix._asdict() for fix in found])

    def confusion(self, origin: str) -> pb.Confusion:
        pairs: dict[str, Any] = where.confusion(self._columns(origin))
        return pb.Confusion(**pairs, class_names=self._class_names)

    def suspects(self, request: pb.SuspectsRequest) -> pb.Suspects:
        origin = request.origin or "train"
        saved = self._records(origin)
        if saved["encounters"].any() and not saved["judged"].any() and "means" not in saved:
            raise Refused(f"The run kept no class scores for its {origin} samples.", code="no_class_labels")
        columns = {name: saved[name] for name in where.SAMPLE_FIELDS[1:]}
        records = suspects.records_of(columns, LabelEvidence.from_state_dict(saved), saved["relabels"])
        reply = suspects_reply(request, lambda: records, 0, lambda: self._names(origin))
        reply.notes.extend(self._notes)
        return reply
