"""`ExperimentService`. A method that raises a WlabError is answered with `success=false` and its text."""

import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from wlab.arrays import Columns
from wlab.engine.api import Reply, State, commands, reads, requests, sample_view
from wlab.errors import Refused
from wlab.health import PREFIX
from wlab.parsing import shortest_decimal
from wlab.protocol import CODE_HEADER
from wlab.protocol import experiment_service_pb2 as pb
from wlab.protocol.spelling import DESCRIPTORS, OPERATIONS, SETTINGS, STATISTICS
from wlab.server import sample_images
from wlab.server.callers import log_soon
from wlab.server.resent_clicks import ResentClicks
from wlab.server.run_handle import Context, RunHandle
from wlab.storage.metrics_log import PAGE, Point

_INT32 = 2**31 - 1
_OPERATIONS: dict[int, Any] = {number: name for name, number in OPERATIONS.items()}


class ExperimentService:
    def __init__(self, handle: RunHandle) -> None:
        self._handle, self._run = handle, handle.run
        self._clicks = ResentClicks()
        self._last_ignored: tuple[str, int] | None = None

    def ExperimentCommand(self, request: pb.TrainerCommand, context: Context) -> pb.CommandResponse:
        if ignored := self._ignored_resend(request, context):
            return pb.CommandResponse(success=True, message=ignored)
        handle = self._handle
        reply = pb.CommandResponse(success=True)
        origin = request.get_data_records if request.HasField("get_data_records") else None
        single = request.get_single_layer_info_id if request.HasField("get_single_layer_info_id") else None
        # These raise for an unknown split or layer, which must happen before any of the request's changes is made.
        if origin is not None:
            self._run.state.split(origin)
        if single is not None:
            self._run.state.network.layer(single)
        notes = []
        changes = _changes(request)
        if changes.edits or changes.then:
            notes.append(_message(handle.ask(changes, context)))
        if request.get_hyper_parameters:
            self._describe_hyper_parameters(reply)
        if request.get_interactive_layers or single is not None:

            def read(state: State) -> list[tuple[reads.LayerView, Columns]]:
                ids = range(len(state.layers)) if request.get_interactive_layers else [single or 0]
                return [reads.neurons(state, i) for i in ids]

            for layer, columns in handle.read(read, context):
                _describe_layer(reply.layer_representations.add(), layer, columns)
        if origin is not None:
            try:
                notes += handle.read_labels(origin, None, context)
                _describe_samples(reply.sample_statistics, origin, handle.sample_columns(origin, context))
            except Refused as error:  # the web client asks for everything at once, and needs the rest
                reply.success = False
                context.set_trailing_metadata(((CODE_HEADER, error.code),))
                notes.append(str(error))
        reply.message = " ".join(notes)
        return reply

    def _ignored_resend(self, request: pb.TrainerCommand, context: Context) -> str | None:
        """If the request is the web client's timed repeat of a checkpoint click, the message that says so."""
        if [field.name for field, value in request.ListFields() if value is not False] != ["load_checkpoint_operation"]:
            return None
        click = context.peer(), request.load_checkpoint_operation.checkpoint_id
        if not self._clicks.is_resend(*click):
            return None
        message = (
            f"Ignored a repeated request to restore checkpoint {click[1]}, since the web client sends its last click "
            f"again every 30 seconds. To restore it, click again or run `wlab restore {click[1]}`."
        )
        if click != self._last_ignored:  # the web client shows no replies
            self._last_ignored = click
            log_soon(self._run, "run", message)
        return message

    def _describe_hyper_parameters(self, reply: pb.CommandResponse) -> None:
        now = self._run.status
        values = vars(now.settings) | {"lr": now.lr, "steps_left": -1 if now.steps_left is None else now.steps_left}
        for setting, (name, label) in DESCRIPTORS.items():
            if setting == "name":
                reply.hyper_parameters_descs.add(label=label, name=name, type="text", string_value=values[setting])
            else:
                reply.hyper_parameters_descs.add(label=label, name=name, type="number", numerical_value=values[setting])

    def ManipulateWeights(self, request: pb.WeightsOperationRequest, context: Context) -> pb.WeightsOperationResponse:
        operation = request.weight_operation
        if not operation.HasField("op_type") or operation.op_type not in _OPERATIONS:
            raise Refused("The request has no op_type that this server knows.", code="invalid_request")
        targets = [requests.Target(n.layer_id, [n.neuron_id]) for n in operation.neuron_ids]
        if operation.HasField("layer_id"):
            if stray := [target.layer for target in targets if target.layer != operation.layer_id]:
                raise Refused(
                    f"layer_id is {operation.layer_id}, but a listed neuron is in layer {stray[0]}.",
                    code="invalid_request",
                )
            targets = [requests.Target(operation.layer_id, [n.neuron_id for n in operation.neuron_ids] or None)]
        incoming = operation.incoming_neuron_id if operation.HasField("incoming_neuron_id") else None
        has_factor = operation.HasField("individual_learning_rate")
        edit = requests.WeightEdit(
            _OPERATIONS[operation.op_type],
            targets,
            incoming=None if incoming is None else incoming.neuron_id,
            incoming_layer=None if incoming is None else incoming.layer_id,
            values=list(operation.override_values),
            factor=shortest_decimal(operation.individual_learning_rate) if has_factor else None,
            statistic=operation.sorting_statistic_name,
            count=operation.neurons_to_add,
        )
        return pb.WeightsOperationResponse(
            success=True, message=_message(self._handle.ask(requests.Edit(edit), context))
        )

    def GetSample(self, request: pb.SampleRequest, context: Context) -> pb.SampleRequestResponse:
        origin = request.origin if request.HasField("origin") else "train"
        if not request.HasField("sample_id"):
            raise Refused("The request has no sample_id.", code="invalid_request")
        sample = self._handle.read(
            lambda state: sample_view.sample(state, origin, request.sample_id, predicts=False), context
        )
        png = sample_images.png(sample.input)
        return pb.SampleRequestResponse(
            sample_id=request.sample_id,
            origin=origin,
            label=max(-1, int(sample.record["label"][0])),
            data=png,
            error_message=None if png else f"The sample is not an image. It is {sample_images.in_words(sample.input)}",
        )

    def GetWeights(self, request: pb.WeigthsRequest, context: Context) -> pb.WeightsResponse:
        if not request.HasField("neuron_id"):
            raise Refused(
                "The request has no neuron_id. For a whole layer, give its layer_id and neuron_id -1.",
                code="invalid_request",
            )
        key, neuron = request.neuron_id.layer_id, request.neuron_id.neuron_id
        ids = None if neuron < 0 else [neuron]
        found = self._handle.read(lambda state: reads.weights(state, key, ids, request.include_gradients), context)
        layer = found.layer
        reply = pb.WeightsResponse(
            neuron_id=request.neuron_id,
            layer_name=layer.name,
            layer_type=layer.type,
            incoming=found.shape[0],
            outgoing=layer.neurons,
            kernel_size=layer.kernel_size,
            weights=found.rows.ravel().tolist(),
            success=True,
        )
        if ids and request.with_bias and found.biases.size:
            reply.bias = found.biases.sum()  # a recurrent unit has several
        if ids and request.with_learning_rate:
            reply.learning_rate = layer.rates.reported()[neuron]
        if request.with_incoming_learning_rates and (rates := layer.incoming_rates()):
            reply.incoming_learning_rates.update(rates[neuron] if ids else _shared(rates))
        return reply

    def StreamStatus(self, request: pb.Empty, context: Context) -> Iterator[pb.TrainingStatusEx]:
        log = self._run.metrics_log
        point_cursor, event_cursor = log.last_point, log.last_event
        last_finite: dict[str, Point] = {}
        non_finite: set[str] = set()  # the metrics whose latest value is NaN or infinite
        for _ in self._handle.polls(context):
            events = log.events_after(event_cursor)  # first, so that a marker never comes ahead of its metrics
            due: dict[object, Point] = {}  # of a finite training metric, only the latest point is sent
            more = True
            while more and (points := log.points_after(point_cursor)):
                point_cursor, more = points[-1].id, len(points) >= PAGE
                for point in (point for point in points if not point.name.startswith(PREFIX)):
                    key = point.name if point.name.startswith("train-") and math.isfinite(point.value) else point.id
                    due.pop(key, None)
                    due[key] = point
            for point in due.values():
                if math.isfinite(point.value):
                    last_finite[point.name] = point
                    non_finite.discard(point.name)
                else:
                    non_finite.add(point.name)
                yield self._metric(point)
            for event in events:
                event_cursor = event.id
                if event.checkpoint is not None:
                    # The web client draws a marker at each metric's latest value, and stops plotting if that is NaN.
                    yield from (self._metric(last_finite[name]) for name in non_finite if name in last_finite)
                    non_finite.clear()
                    note = pb.AnnotatStatus(name="checkpoint", metadata={"checkpoint_id": event.checkpoint})
                    yield self._status(event.age, annotat_status=note)

    def _metric(self, point: Point) -> pb.TrainingStatusEx:
        return self._status(point.age, metrics_status=pb.MetricsStatus(name=_unquoted(point.name), value=point.value))

    def _status(self, age: int, **content: Any) -> pb.TrainingStatusEx:
        name, now = _unquoted(self._run.status.settings.name), time.strftime("%Y-%m-%d %H:%M:%S")
        return pb.TrainingStatusEx(timestamp=now, experiment_name=name, model_age=min(age, _INT32), **content)


def _unquoted(name: str) -> str:
    """Replace apostrophes, which break the web client's plots."""
    return name.replace("'", "\N{RIGHT SINGLE QUOTATION MARK}")


def _message(reply: Reply) -> str:
    return " ".join([f"{reply.run}, step {reply.step:,}: {reply.message}", *reply.notes])


def _changes(request: pb.TrainerCommand) -> commands.Together:
    changes: list[Any] = []
    if request.HasField("load_checkpoint_operation"):
        changes.append(requests.Restore(request.load_checkpoint_operation.checkpoint_id, pause=True))
    if request.HasField("deny_samples_operation"):
        changes.append(requests.SampleEdit(True, request.deny_samples_operation.sample_ids))
    given = request.hyper_parameter_change.hyper_parameters
    settings = {name: getattr(given, field) for name, field in SETTINGS.items() if given.HasField(field)}
    if "lr" in settings:
        settings["lr"] = shortest_decimal(settings["lr"])
    if settings:
        changes.append(requests.SettingsEdit(**settings))
    then = None
    if given.HasField("is_training"):
        then = commands.Control("resume" if given.is_training else "pause")
    return commands.Together([requests.Edit(change) for change in changes], then)


def _shared(rates: list[dict[int, float]]) -> dict[int, float]:
    """The learning rate factors, by incoming neuron, that all neurons of a layer have in common."""
    return {key: factor for key, factor in rates[0].items() if all(other.get(key) == factor for other in rates)}


def _describe_layer(out: pb.LayerRepresentation, layer: reads.LayerView, columns: Columns) -> None:
    out.MergeFrom(
        pb.LayerRepresentation(
            layer_id=layer.id,
            layer_name=layer.name,
            layer_type=layer.type,
            neurons_count=layer.neurons,
            incoming_neurons_count=layer.inputs,
            kernel_size=layer.kernel_size,
            stride=layer.stride,
            per_neuron_learning_rates={i: rate for i, rate in enumerate(columns["lr"].tolist()) if rate != 1},
        )
    )
    if incoming := layer.incoming_rates():
        out.per_incoming_neuron_learning_rates.update(_shared(incoming))
    columns = columns | {"age": np.minimum(columns["age"], _INT32)}
    for i, row in enumerate(zip(*(columns[name].tolist() for name in STATISTICS))):
        out.neurons_statistics.add(
            neuron_id=pb.NeuronId(layer_id=layer.id, neuron_id=i),
            incoming_learning_rate=incoming[i] if incoming else None,
            **{field: value for field, value in zip(STATISTICS.values(), row) if not math.isnan(value)},
        )


def _describe_samples(out: pb.SampleStatistics, origin: str, columns: Columns) -> None:
    out.origin, out.sample_count = origin, len(columns["id"])
    maps: list[tuple[Any, str, type]] = [
        (out.sample_label, "label", int),
        (out.sample_prediction, "prediction", int),
        (out.sample_last_loss, "loss", float),
        (out.sample_encounters, "encounters", int),
        (out.sample_discarded, "denied", bool),
    ]
    for field, name, kind in maps:
        for i, value in enumerate(np.where(np.isnan(columns[name]), -1, columns[name]).astype(kind).tolist()):
            field[i] = value
