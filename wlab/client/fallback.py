"""Answers `wlab.v1` requests through a server that has only ExperimentService, as far as that protocol can.

Such a server may toggle on FREEZE and replace the denied set on a denial, so requests are put in the form that means
the same either way.
"""

import math
import time
from collections.abc import Iterator
from itertools import count as numbers
from typing import Any

from wlab import where
from wlab.client.channel import Channel, Unimplemented
from wlab.errors import Refused
from wlab.operations import WEIGHT_OPERATIONS
from wlab.protocol import experiment_service_pb2 as old
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.protocol.spelling import DESCRIPTORS, OPERATIONS, SETTINGS, STATISTICS, decimal
from wlab.text import count, ranges, suggest

_ONLY = "This server has only ExperimentService"
_UNCHECKED = f"{_ONLY}, so it has not checked this."
_STALL_SECONDS = 120
_LACKING = {
    "Clean": "clean its run folder",
    "Export": "export the model",
    "GetHistory": "show the history",
    "GetSuspects": "find wrong labels. Try `wlab samples --sort loss`",
    "GetLayerHistory": "show the layers' statistics",
    "GetTexts": "show texts",
    "GetDuplicates": "find duplicates",
    "GetFixes": "list its fixes",
    "GetFindings": "examine the run",
    "Try": "try an edit",
    **dict.fromkeys(("Watch", "GetWatchpoints"), "watch tensors"),
    **dict.fromkeys(("ChangeRules", "GetRules"), "follow rules"),
    "GetRecipe": "show the optimizer or the recipe",
    "GetGraph": "show the graph",
    "GetTensor": "show tensors. Try `wlab weights`",
}

_LACKING_ACTIONS = {
    "skip": "skip a batch",
    "skip_batches": "skip batches",
    "node": "stop at a node",
    "checkpoint": "save a checkpoint on request",
}


def _missing(what: str) -> Refused:
    return Refused(f"{_ONLY}, which cannot {what}.", code="unsupported_by_server")


class Fallback:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def call(self, method: str, request: Any) -> Any:
        if method in _LACKING:
            raise _missing(_LACKING[method])
        try:
            return getattr(self, method)(request)
        except ValueError as error:  # protobuf's, for a number out of range
            raise Refused(f"{_ONLY}, whose numbers have 32 bits: {error}", code="limit_exceeded") from None

    def _call(self, method: str, request: Any, answer: Any) -> Any:
        try:
            reply = self._channel.call(f"/ExperimentService/{method}", request, answer)
        except Unimplemented:
            if method == "ExperimentCommand":
                raise
            raise Refused(f"{_ONLY}, and does not implement its {method}.", code="unsupported_by_server") from None
        # Some servers leave `success` unset when they answer a question.
        answered = answer is old.CommandResponse and any(f.name != "message" for f, _ in reply.ListFields())
        if not getattr(reply, "success", True) and not answered:
            raise Refused(
                getattr(reply, "message", "") or getattr(reply, "error_message", "") or "The server refused.",
                code="refused",
            )
        return reply

    def _command(self, **fields: Any) -> old.CommandResponse:
        reply: old.CommandResponse = self._call("ExperimentCommand", old.TrainerCommand(**fields), old.CommandResponse)
        return reply

    def _settings(self) -> dict[str, Any]:
        given = {desc.name: desc for desc in self._command(get_hyper_parameters=True).hyper_parameters_descs}
        found = {setting: given[name] for setting, (name, _) in DESCRIPTORS.items() if name in given}
        values = {setting: decimal(desc.numerical_value) for setting, desc in found.items()}
        settings: dict[str, Any] = {key: value if key == "lr" else int(value) for key, value in values.items()}
        return settings | {"name": found["name"].string_value if "name" in found else self._channel.address}

    def _change(self, **fields: Any) -> old.CommandResponse:
        return self._command(hyper_parameter_change={"hyper_parameters": fields})

    def _reply(self, message: str, *notes: str, changed: bool = True, **fields: Any) -> pb.Reply:
        return pb.Reply(
            run=self._settings()["name"],
            message=message,
            changed=changed,
            notes=[note for note in notes if note],
            **fields,
        )

    def _layer(self, key: str) -> old.LayerRepresentation:
        layers = self._command(get_interactive_layers=True).layer_representations
        by_id = key.strip().removeprefix("-").isdigit()
        found = [x for x in layers if (x.layer_id == int(key) if by_id else x.layer_name == key.removeprefix("name:"))]
        if len(found) != 1:
            problem = f"Several layers are named {key!r}" if found else f"There is no layer {key}"
            raise Refused(f"{problem}. {suggest('', (str(layer.layer_id) for layer in layers))}", code="no_such_layer")
        return found[0]

    def _neurons(self, layer: old.LayerRepresentation) -> dict[str, list[float]]:
        rows = layer.neurons_statistics
        columns: dict[str, list[float]] = {"id": [row.neuron_id.neuron_id for row in rows]}
        for name, field in STATISTICS.items():
            columns[name] = [decimal(getattr(r, field)) if r.HasField(field) else math.nan for r in rows]
        return columns | {"age": [row.neuron_age for row in rows], "frozen": [row.learning_rate == 0 for row in rows]}

    def _samples(self, origin: str) -> dict[str, list[float]]:
        reply = self._command(get_data_records=origin or "train")
        if not reply.HasField("sample_statistics"):
            raise Refused(reply.message or f"The server has no {origin} samples.", code="no_eval_data")
        records = reply.sample_statistics
        ids = sorted(records.sample_label)
        maps: dict[str, Any] = {
            "label": records.sample_label,
            "prediction": records.sample_prediction,
            "loss": records.sample_last_loss,
        }
        return {
            "id": list(ids),
            **{name: [math.nan if (v := field.get(i, -1)) == -1 else v for i in ids] for name, field in maps.items()},
            "encounters": [records.sample_encounters.get(i, 0) for i in ids],
            "denied": [records.sample_discarded.get(i, False) for i in ids],
        }

    def GetStatus(self, request: pb.StatusRequest) -> pb.Status:
        settings = self._settings()
        if settings.get("steps_left", 0) < 0:
            del settings["steps_left"]
        note = f"{_ONLY}: it reports no state, step or metrics, and cannot evaluate, save, allow or stop on request."
        return pb.Status(run=settings.pop("name"), notes=[note], **settings)

    def GetLayers(self, request: pb.LayersRequest) -> pb.Layers:
        if request.HasField("only"):
            raise Refused(f"{_ONLY}, which has no layer {request.only!r}.", code="no_such_layer")
        reply = pb.Layers()
        for layer in self._command(get_interactive_layers=True).layer_representations:
            reply.layers.add(
                id=layer.layer_id,
                name=layer.layer_name,
                type=layer.layer_type,
                neurons=layer.neurons_count,
                inputs=layer.incoming_neurons_count,
                frozen=sum(row.learning_rate == 0 for row in layer.neurons_statistics),
            )
        return reply

    def GetNeurons(self, request: pb.NeuronsRequest) -> pb.Table:
        return _table(self._neurons(self._layer(request.layer)), where.NEURON_FIELDS, request.query)

    def GetSamples(self, request: pb.SamplesRequest) -> pb.Table:
        if request.HasField("step"):
            raise _missing("list the samples of a step")
        columns = self._samples(request.origin)
        if request.HasField("only"):
            places = {number: place for place, number in enumerate(columns["id"])}
            columns = {
                name: [values[places[i]] for i in request.only.ids if i in places] for name, values in columns.items()
            }
        return _table(columns, where.SAMPLE_FIELDS, request.query)

    def GetConfusion(self, request: pb.ConfusionRequest) -> pb.Confusion:
        import numpy as np

        pairs: dict[str, Any] = where.confusion(
            {k: np.array(v, dtype=float) for k, v in self._samples(request.origin).items()}
        )
        return pb.Confusion(**pairs)

    def GetSample(self, request: pb.SampleRequest) -> pb.Sample:
        asked = old.SampleRequest(sample_id=request.id, origin=request.origin or "train")
        reply = self._call("GetSample", asked, old.SampleRequestResponse)
        if reply.error_message and not reply.HasField("label"):
            raise Refused(reply.error_message, code="no_such_sample")
        record = _table(self._samples(request.origin), where.SAMPLE_FIELDS, pb.Query(where=f"id == {request.id}"))
        if not record.matched:
            raise Refused(f"There is no sample {request.id}.", code="no_such_sample")
        return pb.Sample(record=record, png=reply.data, input=reply.error_message)

    def GetWeights(self, request: pb.WeightsRequest) -> pb.Weights:
        layer = self._layer(request.layer)
        ids = list(dict.fromkeys(request.neurons.ids)) if request.HasField("neurons") else range(layer.neurons_count)
        _require_ids(ids, layer)
        reply = pb.Weights(layer=layer.layer_id, name=layer.layer_name, neurons=ids)
        for i in ids:
            neuron = old.NeuronId(layer_id=layer.layer_id, neuron_id=i)
            asked = old.WeigthsRequest(neuron_id=neuron, with_bias=True, include_gradients=request.gradients)
            row = self._call("GetWeights", asked, old.WeightsResponse)
            reply.values.extend(row.weights)
            if row.HasField("bias"):
                reply.biases.append(row.bias)
            square = [row.incoming, row.kernel_size, row.kernel_size]
            reply.shape[:] = square if math.prod(square) == len(row.weights) else [len(row.weights)]
        return reply

    def GetCheckpoints(self, request: pb.CheckpointsRequest) -> pb.Checkpoints:
        raise _missing("list checkpoints. `wlab logs --follow` shows new ones")

    def Edit(self, request: pb.EditRequest) -> pb.Reply:
        if request.HasField("layout_version"):
            raise _missing("check a layout version")
        if (kind := request.WhichOneof("edit")) in ("undo", "relabel", "fixes", "shrink"):
            raise _missing("apply fixes" if kind == "fixes" else kind)
        if kind in ("optimizer", "recipe") or request.settings.tags:
            raise _missing("change dynamic learning rates" if kind == "settings" else f"change the {kind}")
        if request.weights.HasField("weakest"):
            raise _missing("tell the weakest neurons")
        if request.HasField("weights"):
            return self._edit_weights(request.weights, request.dry_run)
        if request.HasField("samples"):
            return self._deny(request.samples, request.dry_run)
        if request.HasField("restore"):
            if request.restore.exact:
                raise _missing("restore with --exact")
            if request.restore.HasField("step") or request.restore.HasField("back"):
                raise _missing("restore to a step")
            number = request.restore.checkpoint
            server_message = _UNCHECKED
            if not request.dry_run:
                server_message = self._command(load_checkpoint_operation={"checkpoint_id": number}).message
            return self._reply(
                f"{'Would restore' if request.dry_run else 'Restored'} checkpoint {number}.",
                server_message,
                dry_run=request.dry_run,
            )
        if request.dry_run:
            raise _missing("try settings without applying them")
        given = {field.name: value for field, value in request.settings.ListFields()}
        if "hold" in given:
            raise _missing("hold the learning rate")
        if "lr_scale" in given:
            raise _missing("set lr-scale. Set lr")
        if not 0 <= given.get("lr", 0) < 1e30:
            raise Refused(
                f"The learning rate must be a finite number, 0 or more, not {given['lr']:g}.", code="invalid_value"
            )
        server_message = self._change(**{SETTINGS[name]: value for name, value in given.items()}).message
        changes = ", ".join(f"{name.replace('_', '-')}={value}" for name, value in given.items())
        return self._reply(f"Set {changes}.", server_message)

    def _edit_weights(self, edit: pb.WeightEdit, dry_run: bool) -> pb.Reply:
        if edit.HasField("heads"):
            raise _missing("choose attention heads. Give their neurons")
        name = pb.WeightEdit.Operation.Name(edit.operation).lower()
        if name not in OPERATIONS:
            raise _missing(f"apply the operation {name!r}")
        selects_neurons = WEIGHT_OPERATIONS[name].accepts("neurons")
        layer = self._layer(edit.layer)
        columns = self._neurons(layer)
        ids = list(edit.neurons.ids)
        if edit.HasField("where"):
            ids = _matching(columns, where.NEURON_FIELDS, edit.where)
        elif not edit.HasField("neurons") and selects_neurons:
            if name == "prune":
                raise Refused(f"Say which neurons to remove from layer {layer.layer_id}.", code="missing_argument")
            ids = list(range(layer.neurons_count))
        _require_ids(ids, layer)
        if name == "freeze":
            frozen = {i for i, is_frozen in zip(columns["id"], columns["frozen"]) if is_frozen}
            ids = [i for i in dict.fromkeys(ids) if i not in frozen]
        if not ids and selects_neurons:
            return self._reply("No neuron is left to change, so nothing changed.", changed=False, dry_run=dry_run)
        operation = old.WeightOperation(
            op_type=OPERATIONS[name],
            layer_id=layer.layer_id,
            neuron_ids=[old.NeuronId(layer_id=layer.layer_id, neuron_id=i) for i in ids],
            incoming_neuron_id={"layer_id": layer.layer_id, "neuron_id": edit.incoming}
            if edit.HasField("incoming")
            else None,
            override_values=edit.values,
            individual_learning_rate=edit.factor if edit.HasField("factor") else None,
            sorting_statistic_name=STATISTICS.get(edit.statistic, edit.statistic) or None,
            neurons_to_add=edit.count,
        )
        server_message = _UNCHECKED
        if not dry_run:
            request = old.WeightsOperationRequest(weight_operation=operation)
            server_message = self._call("ManipulateWeights", request, old.WeightsOperationResponse).message
        after = layer if dry_run else self._layer(str(layer.layer_id))
        change = pb.LayerChange(
            layer=layer.layer_id,
            name=layer.layer_name,
            neurons=ids,
            neurons_before=layer.neurons_count,
            neurons_after=after.neurons_count,
            inputs_before=layer.incoming_neurons_count,
            inputs_after=after.incoming_neurons_count,
        )
        which = f"neurons {ranges(ids)} of " if ids else ""
        message = f"Applied {name.replace('_', ' ')} to {which}layer {layer.layer_id}."
        return self._reply(message, server_message, layers=[change], dry_run=dry_run)

    def _deny(self, edit: pb.SampleEdit, dry_run: bool) -> pb.Reply:
        if not edit.deny:
            raise _missing("allow a denied sample again")
        columns = self._samples("train")
        ids = set(_matching(columns, where.SAMPLE_FIELDS, edit.where) if edit.HasField("where") else edit.samples.ids)
        if unknown := ids.difference(columns["id"]):
            raise Refused(f"There is no train sample {min(unknown)}.", code="no_such_sample")
        denied = {int(i) for i, is_denied in zip(columns["id"], columns["denied"]) if is_denied}
        if not (new := sorted(ids - denied)):
            return self._reply("No sample is left to deny, so nothing changed.", changed=False, dry_run=dry_run)
        if not dry_run:
            self._command(deny_samples_operation={"sample_ids": sorted(ids | denied)})
        verb = "Would deny" if dry_run else "Denied"
        return self._reply(f"{verb} {count(len(new), 'sample')} ({ranges(new)}).", samples=new, dry_run=dry_run)

    def Control(self, request: pb.ControlRequest) -> pb.Reply:
        if request.origin == "train":
            raise _missing("score the training samples")
        action = pb.ControlRequest.Action.Name(request.action).lower()
        if action in ("pause", "resume"):
            self._change(is_training=action == "resume")
            return self._reply(f"{action.capitalize()}d.")
        if action != "step":
            raise _missing(_LACKING_ACTIONS.get(action, f"{action} on request"))
        if request.steps < 1:
            raise Refused(f"Cannot take {request.steps} steps. Give 1 or more.", code="invalid_value")
        self._change(is_training=False)
        limit = self._settings().get("steps_left", -1)
        left = request.steps
        last_progress = time.monotonic()
        try:
            self._change(training_steps_to_do=left, is_training=True)
            while left > 0:
                time.sleep(0.05)
                if (now := self._settings()["steps_left"]) != left:
                    left = now
                    last_progress = time.monotonic()
                elif time.monotonic() - last_progress > _STALL_SECONDS:
                    raise Refused(
                        f"The run took no step for {_STALL_SECONDS} seconds, with {left:,} to go. It is paused.",
                        code="interrupted",
                    )
        finally:
            self._change(is_training=False)
            self._change(training_steps_to_do=limit if limit < 0 else max(0, limit - request.steps + left))
        return self._reply(f"Took {count(request.steps, 'step')}, and paused.")

    def _statuses(self, follow: bool) -> Iterator[old.TrainingStatusEx]:
        if not follow:
            raise _missing("report past events. Use --follow for new ones")
        return self._channel.stream("/ExperimentService/StreamStatus", old.Empty(), old.TrainingStatusEx)

    def StreamEvents(self, request: pb.EventsRequest) -> Iterator[pb.EventBatch]:
        ids = numbers(request.after + 1)
        for status in self._statuses(request.follow):
            metric = status.metrics_status
            note = status.annotat_status
            at = f"at {count(status.model_age, 'sample')}"
            if "checkpoint_id" in note.metadata:
                number = int(note.metadata["checkpoint_id"])
                event = pb.Event(kind="checkpoint", message=f"Saved checkpoint {number} {at}.", checkpoint=number)
            elif metric.name.startswith("eval"):
                event = pb.Event(kind="eval", message=f"{metric.name} {metric.value:.4g} {at}")
            else:
                continue
            event.id = next(ids)
            event.time = time.time()
            yield pb.EventBatch(events=[event])

    def StreamMetrics(self, request: pb.MetricsRequest) -> Iterator[pb.MetricBatch]:
        """The protocol counts samples and not steps, so these curves do too."""
        for status in self._statuses(request.follow):
            if status.HasField("metrics_status"):
                metric = status.metrics_status
                yield pb.MetricBatch(
                    series=[pb.Series(name=metric.name, steps=[status.model_age], values=[metric.value])]
                )


def _require_ids(ids: Any, layer: old.LayerRepresentation) -> None:
    if bad := [i for i in ids if not 0 <= i < layer.neurons_count]:
        raise Refused(
            f"There is no neuron {bad[0]} in layer {layer.layer_id}: the ids are 0 to {layer.neurons_count - 1}.",
            code="no_such_neuron",
        )


def _table(columns: dict[str, list[float]], fields: tuple[str, ...], query: pb.Query) -> pb.Table:
    import numpy as np

    condition = query.where if query.HasField("where") else None
    used = {query.sort} | (set() if condition is None else where.fields_of(where.parse(condition, fields)))
    if absent := used.intersection(fields).difference(columns):
        raise _missing(f"report {min(absent)}")
    arrays = {name: np.array(values, dtype=np.float64) for name, values in columns.items()}
    rows = where.select(arrays, condition, query.sort, query.descending)
    page = rows[query.offset :][: query.limit or None]
    found = np.flatnonzero(arrays["id"][rows] == query.find)
    return pb.Table(
        columns=[pb.Column(name=name, values=values[page].tolist()) for name, values in arrays.items()],
        total=len(columns["id"]),
        matched=len(rows),
        found=int(found[0]) if query.HasField("find") and len(found) else None,
        notes=[f"{_ONLY}, which does not report {', '.join(f for f in fields if f not in columns)}."],
    )


def _matching(columns: dict[str, list[float]], fields: tuple[str, ...], condition: str) -> list[int]:
    return [int(i) for i in _table(columns, fields, pb.Query(where=condition)).columns[0].values]
