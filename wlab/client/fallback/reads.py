"""The reads of `wlab.v1` that ExperimentService can answer."""

import math
from typing import Any

from wlab import where
from wlab.client.fallback.calls import ONLY, ExperimentCalls, require_ids, unsupported
from wlab.client.fallback.tables import table
from wlab.errors import Refused
from wlab.protocol import experiment_service_pb2 as old
from wlab.protocol import wlab_v1_pb2 as pb


class Reads(ExperimentCalls):
    def GetStatus(self, request: pb.StatusRequest) -> pb.Status:
        settings = self._settings()
        if settings.get("steps_left", 0) < 0:
            del settings["steps_left"]
        note = f"{ONLY}: it reports no state, step or metrics, and cannot evaluate, save, allow or stop on request."
        return pb.Status(run=settings.pop("name"), notes=[note], **settings)

    def GetLayers(self, request: pb.LayersRequest) -> pb.Layers:
        if request.HasField("only"):
            raise Refused(f"{ONLY}, which has no layer {request.only!r}.", code="no_such_layer")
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
        return table(self._neurons(self._layer(request.layer)), where.NEURON_FIELDS, request.query)

    def GetSamples(self, request: pb.SamplesRequest) -> pb.Table:
        if request.HasField("step"):
            raise unsupported("list the samples of a step")
        columns = self._samples(request.origin)
        if request.HasField("only"):
            places = {number: place for place, number in enumerate(columns["id"])}
            columns = {
                name: [values[places[i]] for i in request.only.ids if i in places] for name, values in columns.items()
            }
        return table(columns, where.SAMPLE_FIELDS, request.query)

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
        record = table(self._samples(request.origin), where.SAMPLE_FIELDS, pb.Query(where=f"id == {request.id}"))
        if not record.matched:
            raise Refused(f"There is no sample {request.id}.", code="no_such_sample")
        return pb.Sample(record=record, png=reply.data, input=reply.error_message)

    def GetWeights(self, request: pb.WeightsRequest) -> pb.Weights:
        layer = self._layer(request.layer)
        ids = list(dict.fromkeys(request.neurons.ids)) if request.HasField("neurons") else range(layer.neurons_count)
        require_ids(ids, layer)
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
        raise unsupported("list checkpoints. `wlab logs --follow` shows new ones")
