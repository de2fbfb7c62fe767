"""The `wlab.v1.Workbench` service. A method that raises a WlabError is answered with its text as `refusal`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from wlab.arrays import Columns
from wlab.engine.api import Exported, State, StoredNetwork, commands, describe_recipe, export, layer_table, reads
from wlab.errors import Refused, WlabError
from wlab.health import without_old
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.protocol.chunks import chunks_of
from wlab.server import tables, translation
from wlab.server.advice_service import AdviceService
from wlab.server.debugger_service import DebuggerService
from wlab.server.history_service import HistoryService
from wlab.server.run_handle import Context, RunHandle
from wlab.server.sample_service import SampleService
from wlab.surgery.layers import Ints
from wlab.text import code_of

_LAYER_FIELDS = ("id", "neurons", "inputs", "norm", "dead", "fixed", "heads", "frozen_heads")
_ROW_FIELDS = ("name", "type", "shape", "parameters", "trainable", "flops")


class WorkbenchService(HistoryService, SampleService, AdviceService, DebuggerService):
    def __init__(self, handle: RunHandle) -> None:
        super().__init__(handle.run.metrics_log)
        self._handle, self._run = handle, handle.run
        self._id = handle.run.history.database.meta()["id"]

    def _polls(self, context: Context, follow: bool, seconds: float = 0) -> Iterator[None]:
        return self._handle.polls(context, follow=follow, seconds=seconds)

    def GetStatus(self, request: pb.StatusRequest, context: Context) -> pb.Status:
        run, now = self._run, self._run.status
        sizes = {origin: None if s.source.stream else s.source.size for origin, s in run.state.samples.items()}
        fault = None
        if now.fault is not None:
            fault = pb.Fault(
                step=now.fault.step,
                message=translation.text(now.fault.message),
                module=now.fault.module,
                samples=now.fault.samples,
                frames=translation.text(now.fault.frames),
            )
        suspension = None
        if now.suspension is not None:
            suspension = now.suspension._asdict() | {"hits": [vars(hit) for hit in now.suspension.hits]}
        return pb.Status(
            run=now.settings.name,
            state=now.state,
            step=now.step,
            epoch=now.epoch,
            samples_seen=now.age,
            steps_left=now.steps_left,
            samples_per_second=now.samples_per_second,
            lr=now.lr,
            lr_scale=now.lr_scale,
            batch_size=now.settings.batch_size,
            eval_every=now.settings.eval_every,
            checkpoint_every=now.settings.checkpoint_every,
            metrics=now.metrics,
            parameters=int(now.metrics["model-params"]),
            train_samples=sizes["train"],
            eval_samples=sizes.get("eval", 0),
            denied=int(np.count_nonzero(now.denied)),
            branch=now.branch,
            layout_version=now.layout_version,
            device=str(run.state.device),
            exact=run.history.exact,
            run_dir=translation.text(str(run.history.database.folder.path)),
            fault=fault,
            notes=run.notes,
            note_codes=map(code_of, run.notes),
            run_id=self._id,
            relabelled=now.relabelled,
            suspension=suspension,
            old_metrics=now.old_metrics,
            lr_held=now.lr_held,
            trials_use_script_steps=not run.state.can_repeat_steps,
            health=without_old(run.metrics_log.health, now.old_metrics),
            tokens_seen=now.tokens_seen or None,
            paused_by_rule=now.paused_by_rule,
            classes=run.state.task.classes or 0,
            shrink=now.shrink and now.shrink._asdict(),
        )

    def GetLayers(self, request: pb.LayersRequest, context: Context) -> pb.Layers:
        only = translation.optional(request, "only")
        rows = self._handle.read(lambda state: layer_table.layer_table(state, only), context)
        return pb.Layers(layers=self._with_statistics([_layer(row) for row in rows if request.all or row.layer]))

    def GetNeurons(self, request: pb.NeuronsRequest, context: Context) -> pb.Table:
        journal = self._run.history.journal

        def read(state: State) -> tuple[Columns, Ints, int]:
            layer = state.network.layer(request.layer)
            return state.neurons.columns(layer, state.age), state.neurons.keys(layer), journal.layout_version

        columns, keys, version = self._handle.read(read, context)
        rows, sizes = tables.page(columns, request.query)
        table = tables.table({name: values[rows] for name, values in (columns | {"key": keys}).items()}, **sizes)
        table.layout_version = version
        return table

    def GetHistory(self, request: pb.HistoryRequest, context: Context) -> pb.History:
        history = super().GetHistory(request, context)
        recent = self._run.history.recent_states.on(self._run.metrics_log.lineage.path)
        history.recent_steps.extend(state.step for state in recent)
        return history

    def GetWeights(self, request: pb.WeightsRequest, context: Context) -> pb.Weights:
        ids = request.neurons.ids if request.HasField("neurons") else None
        found = self._handle.read(lambda state: reads.weights(state, request.layer, ids, request.gradients), context)
        return pb.Weights(
            layer=found.layer.id,
            name=found.layer.name,
            neurons=found.neurons.tolist(),
            shape=found.shape,
            values=found.rows.ravel().tolist(),
            biases=found.biases.ravel().tolist(),
        )

    def GetRecipe(self, request: pb.RecipeRequest, context: Context) -> pb.Recipe:
        return pb.Recipe(**self._handle.read(describe_recipe, context))

    def Edit(self, request: pb.EditRequest, context: Context) -> pb.Reply:
        return translation.reply(self._handle.ask(translation.edit(request), context))

    def Control(self, request: pb.ControlRequest, context: Context) -> pb.Reply:
        action = translation.member(pb.ControlRequest.Action, request.action, "action")
        if (origin := request.origin or "eval") not in ("train", "eval"):
            raise Refused(f"The origin is train or eval, not {origin!r}.", code="invalid_value")
        command = commands.Control(action, request.steps, request.node.strip(), force=request.force, origin=origin)
        return translation.reply(self._handle.ask(command, context))

    def Clean(self, request: pb.CleanRequest, context: Context) -> pb.Reply:
        command = commands.Clean(translation.optional(request, "budget"), request.dry_run)
        return translation.reply(self._handle.ask(command, context))

    def Export(self, request: pb.ExportRequest, context: Context) -> Iterator[pb.ExportChunk]:
        history = self._run.history
        ema = request.ema_name if request.ema or request.ema_name else None

        def write() -> Exported:
            folder, stored = history.database.path, None
            if request.HasField("checkpoint"):
                checkpoint = self._handle.read(lambda _: history.checkpoints.find(request.checkpoint), context)
                stored = StoredNetwork.read(folder, checkpoint)
            return self._handle.read_head(lambda state: export(state, request.format, folder, stored, ema), context)

        for _ in self._handle.polls(context, follow=False):
            try:
                file = write()
                data = file.data()
            except WlabError as error:
                yield pb.ExportChunk(**translation.refusal(error))
                return
            yield pb.ExportChunk(size=len(data), run=self._run.status.settings.name, step=file.step, notes=file.notes)
            for chunk in chunks_of(data):
                yield pb.ExportChunk(data=chunk)


def _layer(row: layer_table.LayerRow) -> pb.Layer:
    fields: dict[str, Any] = {"id": -1, "is_other": True, "frozen": int(row.is_frozen)}
    if layer := row.layer:
        fields = {name: getattr(layer, name) for name in _LAYER_FIELDS}
        fields |= {"incoming": int(layer.incoming.max()) + 1, "frozen": int(layer.rates.frozen.sum())}
    return pb.Layer(**fields, **{name: getattr(row, name) for name in _ROW_FIELDS})
