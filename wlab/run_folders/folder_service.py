"""Answers the reads of `wlab.v1` from a run's folder, as far as that holds them."""

import json
import math
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from wlab import layer_patterns
from wlab.errors import Refused
from wlab.health import PREFIX, without_old
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.run_folders import exporting
from wlab.server.history_service import HistoryService
from wlab.storage import headers, old_metrics, queries
from wlab.storage.database import DatabaseReader
from wlab.storage.layer_log import Module
from wlab.storage.metrics_log import MetricsReader
from wlab.storage.queries import Checkpoint
from wlab.storage.run_folder import is_in_use

if TYPE_CHECKING:
    from wlab.run_folders.stored_samples import StoredSamples

_NEWEST_POINTS = 20_000


class FolderService(HistoryService):
    def __init__(self, reader: DatabaseReader) -> None:
        super().__init__(MetricsReader(reader))
        self.reader = reader

    @cached_property
    def _checkpoints(self) -> list[Checkpoint]:
        """Those of the current branch whose files are there, newest first."""
        return queries.on(queries.available(self.reader), self._metrics_log.lineage.path)[::-1]

    @cached_property
    def saved(self) -> dict[str, Any]:
        """The plain values in the newest checkpoint's header, by part."""
        for checkpoint in self._checkpoints:
            header = headers.read(headers.path_of(self.reader.path, checkpoint.id))
            if header and "wlab.state" in header.metadata:
                with self.reader.decoding("checkpoints"):
                    parts = json.loads(header.metadata["wlab.state"])["dict"]
                    return {name: _plain(value) for name, value in parts if name in ("settings", "counters", "tokens")}
        return {}

    def GetStatus(self, request: pb.StatusRequest, context: Any) -> pb.Status:
        return self._status

    @cached_property
    def _status(self) -> pb.Status:
        reader, log, meta = self.reader, self._metrics_log, self.reader.meta()
        entries = queries.journal(reader)
        head, newest = queries.branches(reader, entries)[-1], next(iter(self._checkpoints), None)
        metrics, old = old_metrics.split(head.metrics)
        points = filter(log.lineage.holds, log.points_after(max(0, log.last_point - _NEWEST_POINTS)))
        health = {p.name.removeprefix(PREFIX): p.value for p in points if p.name.startswith(PREFIX)}
        settings = self.saved.get("settings", {})
        is_saved = newest is not None and newest.step == head.step
        # The steps after a periodic checkpoint leave no trace if the run is killed before their metrics are written.
        has_ended = newest is not None and is_saved and (newest.kind != "periodic" or queries.stood_at(reader, newest))
        return pb.Status(
            run=settings.get("name", reader.path.name),
            state="running" if is_in_use(reader.path) else "ended" if has_ended else "killed",
            step=head.step,
            samples_seen=self.saved["counters"][1] if is_saved and "counters" in self.saved else None,
            tokens_seen=(self.saved.get("tokens") or None) if is_saved else None,
            lr=health.get("lr"),
            batch_size=settings.get("batch_size"),
            eval_every=settings.get("eval_every"),
            checkpoint_every=settings.get("checkpoint_every"),
            metrics=metrics,
            old_metrics=old,
            health=without_old(health, old),
            parameters=int(size) if math.isfinite(size := metrics.get("model-params", math.nan)) else None,
            train_samples=meta.get("fingerprint", {}).get("train_samples") or None,
            branch=head.id,
            device=meta.get("environment", {}).get("device"),
            run_dir=str(reader.path).encode(errors="backslashreplace").decode(),
            run_id=meta.get("id"),
        )

    def GetLayers(self, request: pb.LayersRequest, context: Any) -> pb.Layers:
        with self._layer_reader.table() as table:
            if not (modules := table.modules):
                raise Refused(f"{self.reader.path} has no statistics of layers.", code="not_enough_data")
        if request.HasField("only"):
            modules = _selected(modules, request.only)
        layers = [
            pb.Layer(id=-1 if m.layer is None else m.layer, is_other=m.layer is None, name=m.name, type=m.type)
            for m in modules
        ]
        return pb.Layers(layers=self._with_statistics([x for x in layers if request.all or not x.is_other]))

    def Export(self, request: pb.ExportRequest, context: Any) -> Iterator[pb.ExportChunk]:
        return exporting.chunks(self.reader, self._metrics_log.lineage.path, self._status, request)

    @cached_property
    def _samples(self) -> "StoredSamples":
        from wlab.run_folders.stored_samples import StoredSamples  # which imports torch

        return StoredSamples(self.reader, self._checkpoints, self._metrics_log.lineage.path)

    def GetSamples(self, request: pb.SamplesRequest, context: Any) -> pb.Table:
        return self._samples.table(request)

    def GetConfusion(self, request: pb.ConfusionRequest, context: Any) -> pb.Confusion:
        return self._samples.confusion(request.origin or "train")

    def GetFixes(self, request: pb.FixesRequest, context: Any) -> pb.Fixes:
        return self._samples.fixes()

    def GetSuspects(self, request: pb.SuspectsRequest, context: Any) -> pb.Suspects:
        return self._samples.suspects(request)


def _selected(modules: list[Module], key: str) -> list[Module]:
    chosen: set[int] = set()
    for item in layer_patterns.items_of(key):
        if ids := layer_patterns.ids_of(f"{item}-{item}" if item.isdigit() else item):
            found = [place for place, module in enumerate(modules) if module.layer is not None and module.layer in ids]
        else:
            found = layer_patterns.matching(item, [module.name for module in modules])
        if not found:
            raise Refused(f"There is no layer {item!r}. See `wlab layers`.", code="no_such_layer")
        chosen.update(found)
    return [modules[place] for place in sorted(chosen)]


def _plain(value: Any) -> Any:
    """Takes the tags off a checkpoint's dicts and tuples."""
    if not isinstance(value, dict):
        return value
    ((tag, items),) = value.items()
    return {key: _plain(item) for key, item in items} if tag == "dict" else items
