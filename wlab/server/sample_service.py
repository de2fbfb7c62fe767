"""The part of `wlab.v1` that reads samples."""

from typing import Any

import numpy as np

from wlab import sample_conditions, where
from wlab.arrays import Columns
from wlab.engine.api import Run, State, duplicates, fixes, names_of, reads, sample_view, sources_of, texts
from wlab.errors import Refused
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.sample_sources import Sources
from wlab.server import sample_images, tables, translation
from wlab.server.run_handle import Context, RunHandle
from wlab.text import code_of

_SAMPLE_NOTES = ("no_sample_losses", "partial_sample_losses", "samples_reordered", "samples_mixed", "batches_unmatched")
_SLICE_SECONDS = 0.05  # of a search, between two steps


class SampleService:
    _handle: RunHandle
    _run: Run

    def GetSamples(self, request: pb.SamplesRequest, context: Context) -> pb.Table:
        handle = self._handle
        origin, query = request.origin or "train", request.query
        if request.HasField("only"):
            rows = np.array(request.only.ids[: tables.MAX_ROWS], dtype=np.int64)
            return self._table(origin, handle.sample_columns(origin, context, rows), total=len(rows), matched=len(rows))
        if request.HasField("step"):
            return self._samples_of_step(request, context)
        fields = sample_conditions.fields_of(translation.optional(query, "where"))
        needed = fields | {query.sort} | ({"encounters"} if fields else set())
        notes = handle.read_labels(origin, None, context) if "label" in needed else []
        arrays, names = handle.read(lambda state: (state.split(origin).lent(needed), names_of(state, origin)), context)
        columns = reads.as_table(arrays, needed)
        where.require_measured(columns, fields)
        rows, sizes = tables.page(columns, query, names)
        page = reads.as_table({name: values[rows] for name, values in arrays.items()}) | {"id": rows}
        if not notes and np.isnan(page["label"]).any():
            notes = handle.read_labels(origin, rows, context)
            page["label"] = handle.sample_columns(origin, context, rows)["label"]
        return self._table(origin, page, notes=notes + self._notes, **sizes)

    @property
    def _notes(self) -> list[str]:
        return [note for note in self._run.notes if code_of(note) in _SAMPLE_NOTES]

    def _table(self, origin: str, columns: Columns, **fields: Any) -> pb.Table:
        return tables.of_samples(columns, self._run.state.split(origin).sources, **fields)

    def _samples_of_step(self, request: pb.SamplesRequest, context: Context) -> pb.Table:
        if request.origin not in ("", "train"):
            raise Refused("A step has only training samples. Leave out the origin.", code="conflicting_options")

        def read(state: State) -> tuple[Columns, list[str], sample_conditions.Names]:
            state.train.require_ids()
            of_step, notes = self._run.step_samples.find(request.step, self._run.metrics_log.lineage.path)
            return reads.as_table(state.train.copy_columns(of_step["id"]) | of_step), notes, names_of(state, "train")

        columns, notes, names = self._handle.read_head(read, context)
        rows, sizes = tables.page(columns, request.query, names)
        page = {name: values[rows] for name, values in columns.items()}
        return self._table("train", page, notes=notes + self._notes, **sizes)

    def GetSample(self, request: pb.SampleRequest, context: Context) -> pb.Sample:
        origin, path = request.origin or "train", self._run.metrics_log.lineage.path

        def read(state: State) -> tuple[sample_view.SampleView, dict[int, float], texts.Decoded | None, list[str]]:
            sample = sample_view.sample(state, origin, request.id)
            losses = state.split(origin).losses_of(request.id)
            return sample, losses, *texts.of_sample(state, self._run.texts(origin), path, request.id, sample.input)

        sample, losses, decoded, notes = self._handle.read(read, context)
        names = dict(enumerate(self._run.state.class_names or ()))
        return pb.Sample(
            record=self._table(origin, reads.as_table(sample.record), total=1, matched=1),
            **sample_images.fields(sample, names),
            label_name=names.get(sample.record["label"][0]),
            prediction_name=names.get(sample.record["prediction"][0]),
            original_label=sample.original_label,
            text=decoded and _text(decoded),
            notes=[*notes, *sample.notes],
            losses=[pb.EpochLoss(encounter=n, loss=loss) for n, loss in losses.items()],
        )

    def GetTexts(self, request: pb.TextsRequest, context: Context) -> pb.Texts:
        origin, step = request.origin or "train", translation.optional(request, "step")
        limit = request.limit if request.HasField("limit") else 10
        if origin not in ("train", "eval"):
            raise Refused(f"The origin is train or eval, not {origin!r}.", code="invalid_value")
        found, notes = self._handle.read_head(
            lambda state: texts.worst(state, self._run.texts(origin), self._run.metrics_log.lineage.path, limit, step),
            context,
        )
        return pb.Texts(texts=map(_text, found), notes=notes)

    def GetConfusion(self, request: pb.ConfusionRequest, context: Context) -> pb.Confusion:
        pairs: dict[str, Any] = where.confusion(self._handle.sample_columns(request.origin or "train", context))
        return pb.Confusion(**pairs, class_names=self._run.state.class_names)

    def GetFixes(self, request: pb.FixesRequest, context: Context) -> pb.Fixes:
        state = self._run.state
        state.train.require_ids()
        if state.task.classes is not None:
            self._handle.read_labels("train", np.flatnonzero(self._run.status.denied), context)

        def read(state: State) -> dict[str, Any]:
            return {"denied": state.train.denied, "label": state.train.label.copy(), "relabels": state.train.relabels}

        found = fixes.in_force(self._handle.read_head(read, context), state.train.sources, state.class_names or ())
        return pb.Fixes(fixes=[fix._asdict() for fix in found])

    def GetDuplicates(self, request: pb.DuplicatesRequest, context: Context) -> pb.Duplicates:
        def start(state: State) -> duplicates.Search:
            state.train.require_ids()
            splits = {"train": duplicates.Split(state.train.source, state.train.sources)}
            if (data := self._run.evaluation_data()) and not data.stream:
                splits["eval"] = duplicates.Split(data, Sources(sources_of(data.dataset)))
            return duplicates.Search(state, splits)

        search = self._handle.read(start, context)
        while not self._handle.read(lambda _: search.advance(_SLICE_SECONDS), context):
            pass
        return pb.Duplicates(duplicates=[member._asdict() for member in search.members], notes=search.notes)


def _text(decoded: texts.Decoded) -> pb.Text:
    text = decoded.text
    arrays = {"tokens": text.tokens.tolist(), "losses": text.losses.tolist()}
    return pb.Text(**text._asdict() | arrays, pieces=map(translation.text, decoded.pieces))
