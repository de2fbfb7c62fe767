"""Calls to ExperimentService, and its answers as settings, layers and columns."""

import math
from typing import Any

from wlab.client.channel import Channel, Unimplemented
from wlab.errors import Refused
from wlab.parsing import shortest_decimal
from wlab.protocol import experiment_service_pb2 as old
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.protocol.spelling import DESCRIPTORS, STATISTICS
from wlab.text import suggest

ONLY = "This server has only ExperimentService"


def unsupported(what: str) -> Refused:
    return Refused(f"{ONLY}, which cannot {what}.", code="unsupported_by_server")


def require_ids(ids: Any, layer: old.LayerRepresentation) -> None:
    if bad := [i for i in ids if not 0 <= i < layer.neurons_count]:
        raise Refused(
            f"There is no neuron {bad[0]} in layer {layer.layer_id}: the ids are 0 to {layer.neurons_count - 1}.",
            code="no_such_neuron",
        )


class ExperimentCalls:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def _call(self, method: str, request: Any, answer: Any) -> Any:
        try:
            reply = self._channel.call(f"/ExperimentService/{method}", request, answer)
        except Unimplemented:
            if method == "ExperimentCommand":
                raise
            raise Refused(f"{ONLY}, and does not implement its {method}.", code="unsupported_by_server") from None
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
        values = {setting: shortest_decimal(desc.numerical_value) for setting, desc in found.items()}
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
            columns[name] = [shortest_decimal(getattr(r, field)) if r.HasField(field) else math.nan for r in rows]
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
