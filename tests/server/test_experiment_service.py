"""ExperimentService, through a client generated from the protocol's file alone."""

import importlib
import io
import math
import sys
import threading
import time

import grpc
import pytest
import torch
from google.protobuf import descriptor_pb2
from grpc_tools import protoc
from harness import CNN, MLP, ROOT, wait_for
from PIL import Image

from wlab.protocol import experiment_service_pb2 as ours

ORIGINAL = ROOT.parent / "shared" / "protocols" / "experiment_service.proto"


@pytest.fixture(scope="module")
def pb(tmp_path_factory):
    """It loads into protobuf's default pool, beside wlab's own copy."""
    out = tmp_path_factory.mktemp("generated")
    source = ORIGINAL if ORIGINAL.exists() else ROOT / "proto" / ORIGINAL.name
    assert (
        protoc.main(["protoc", f"-I{source.parent}", f"--python_out={out}", f"--grpc_python_out={out}", source.name])
        == 0
    )
    sys.path.insert(0, str(out))
    module = importlib.import_module("experiment_service_pb2")
    module.Stub = importlib.import_module("experiment_service_pb2_grpc").ExperimentServiceStub
    sys.path.remove(str(out))
    return module


class Web:
    """Sends what the web client sends."""

    def __init__(self, pb, run):
        self.pb = pb
        self.stub = pb.Stub(grpc.insecure_channel(run.address, [("grpc.max_receive_message_length", 32 * 2**20)]))

    def command(self, **fields):
        return self.stub.ExperimentCommand(self.pb.TrainerCommand(**fields))

    def change(self, **fields):
        return self.command(hyper_parameter_change={"hyper_parameters": fields})

    def settings(self):
        descriptors = sorted(self.command(get_hyper_parameters=True).hyper_parameters_descs, key=lambda d: d.name)
        return {d.name: d.numerical_value if d.type == "number" else d.string_value for d in descriptors}

    def layer(self, number):
        (layer,) = self.command(get_single_layer_info_id=number).layer_representations
        return layer

    def operate(self, op=None, neurons=(), **fields):
        ids = [{"layer_id": layer, "neuron_id": neuron} for layer, neuron in neurons]
        operation = self.pb.WeightOperation(op_type=op, neuron_ids=ids, **fields)
        return self.stub.ManipulateWeights(self.pb.WeightsOperationRequest(weight_operation=operation))

    def weights(self, layer, neuron, **fields):
        return self.stub.GetWeights(
            self.pb.WeigthsRequest(neuron_id={"layer_id": layer, "neuron_id": neuron}, **fields)
        )

    def subscribe(self):
        stream, received = self.stub.StreamStatus(self.pb.Empty()), []
        stream.initial_metadata()
        threading.Thread(target=lambda: [received.append(message) for message in stream], daemon=True).start()
        return received


def test_our_copy_of_the_protocol_is_the_original(pb):
    if not ORIGINAL.exists():
        pytest.skip("the original file is not beside the checkout")
    theirs, mine = (descriptor_pb2.FileDescriptorProto.FromString(m.DESCRIPTOR.serialized_pb) for m in (pb, ours))
    assert theirs == mine


def test_all_twelve_operations(pb, serve):
    run = serve(CNN)
    run.step(5)
    web, used = Web(pb, run), set()

    def apply(op, neurons=(), **fields):
        reply = web.operate(op, neurons, **fields)
        assert reply.success, reply.message
        assert reply.message.startswith(f"run, step {run.status().step}: ")
        used.add(op)

    def moves(layer, neuron):
        before = web.weights(layer, neuron, with_bias=True)
        run.step(3)
        after = web.weights(layer, neuron, with_bias=True)
        return [a != b for a, b in zip(before.weights, after.weights)], before.bias != after.bias

    apply("FREEZE", [(3, 0)])
    assert not any(moves(3, 0)[0])
    apply("CHANGE_LEARNING_RATE", [(3, 0), (3, 1)], individual_learning_rate=0.1)
    assert dict(web.layer(3).per_neuron_learning_rates) == {0: 0, 1: pytest.approx(0.1)}
    apply("UNFREEZE", layer_id=3)
    assert web.weights(3, 0, with_learning_rate=True).learning_rate == pytest.approx(0.1)
    assert run.neurons(3)[0].lr == 0.1
    apply("FREEZE_BIAS", [(3, 2)])
    weights, bias = moves(3, 2)
    assert (any(weights), bias) == (True, False)
    apply("FREEZE_INCOMING", layer_id=1, incoming_neuron_id={"layer_id": 0, "neuron_id": 2})
    assert moves(1, 0)[0] == [True] * 8 + [False] * 4 + [True] * 12
    apply("CHANGE_LEARNING_RATE", [(1, 3)], incoming_neuron_id={"neuron_id": 5}, individual_learning_rate=2)
    assert dict(web.layer(1).per_incoming_neuron_learning_rates) == {2: 0}
    assert dict(web.layer(1).neurons_statistics[3].incoming_learning_rate) == {2: 0, 5: 2}
    assert dict(web.weights(1, 3, with_incoming_learning_rates=True).incoming_learning_rates) == {2: 0, 5: 2}
    apply("ZEROFY", [(0, 1)])
    assert list(web.weights(0, 1).weights) == [0] * 9
    apply("REINITIALIZE", [(0, 1)])
    assert all(web.weights(0, 1).weights)
    apply("OVERRIDE_WEIGHTS", [(0, 4), (3, 1), (0, 2)], override_values=range(30))
    assert [list(web.weights(*n).weights) for n in [(0, 4), (3, 1), (0, 2)]] == [
        [*range(9)],
        [*range(9, 21)],
        [*range(21, 30)],
    ]
    apply("OVERIIDE_BIASSES", [(2, 7), (2, 1)], override_values=[0.5, -4])
    assert [web.weights(2, n, with_bias=True).bias for n in (7, 1)] == [0.5, -4]
    apply("SORT_BY_STAT", layer_id=2, sorting_statistic_name="train_trigger_rate")
    rates = [n.train_trigger_rate for n in web.layer(2).neurons_statistics]
    assert rates == sorted(rates, reverse=True)
    apply("REMOVE_NEURONS", [(1, 0)])
    apply("ADD_NEURONS", layer_id=2, neurons_to_add=3)
    assert (web.layer(2).neurons_count, web.layer(2).incoming_neurons_count) == (15, 16)
    assert used == set(pb.WeightOperationType.keys())
    assert run.step(3).changed


def test_reads(pb, serve):
    run = serve(CNN)
    web = Web(pb, run)
    too_early = web.weights(0, 0, include_gradients=True)
    assert too_early.error_message and not too_early.success
    run.step(2)
    run.evaluate()
    layer = web.layer(1)
    assert (layer.layer_name, layer.layer_type, layer.kernel_size, layer.stride) == ("4", "Conv2d", 2, 1)
    neuron = layer.neurons_statistics[4]
    assert {field.name for field, _ in neuron.ListFields()} == set(neuron.DESCRIPTOR.fields_by_name) - {
        "incoming_learning_rate"
    }
    assert (neuron.neuron_id.layer_id, neuron.neuron_id.neuron_id, neuron.neuron_age) == (1, 4, 32)

    whole = web.weights(1, -1, with_bias=True, with_learning_rate=True)
    assert list(whole.weights) == run.model[4].weight.flatten().tolist()
    assert (whole.outgoing, whole.incoming, whole.kernel_size) == (5, 6, 2)
    assert not whole.HasField("bias")
    assert not whole.HasField("learning_rate")
    assert list(web.weights(3, 1, include_gradients=True).weights) == run.model[11].weight.grad[1].tolist()

    sample = web.stub.GetSample(pb.SampleRequest(sample_id=3, origin="eval"))
    assert (sample.sample_id, sample.origin, sample.label) == (3, "eval", run.module.Y[83])
    assert list(Image.open(io.BytesIO(sample.data)).tobytes()) == (run.module.X[83] * 255).round().flatten().tolist()
    assert web.command(get_data_records="eval").sample_statistics.sample_encounters == dict.fromkeys(range(20), 1)


def test_refusals_are_replies_and_change_nothing(pb, serve):
    run = serve(CNN)
    web, before = Web(pb, run), (run.bits(), run.status())
    refused = [
        web.operate(layer_id=0),  # an unset op_type reads as ZEROFY
        web.operate(99, layer_id=0),
        web.operate("ZEROFY"),
        web.operate("ZEROFY", [(0, 0), (7, 0)]),
        web.operate("ZEROFY", [(0, 0), (1, -1)]),
        web.operate("ZEROFY", [(1, 0)], layer_id=0),
        web.operate("ZEROFY", layer_id=3, incoming_neuron_id={"layer_id": 1}),
        web.operate("REMOVE_NEURONS", layer_id=0),
        web.operate("REMOVE_NEURONS", [(0, 0), (3, 0)]),
        web.operate("CHANGE_LEARNING_RATE", layer_id=0),
        web.change(learning_rate=math.nan),
        web.change(batch_size=4, experiment_name=""),
        web.command(
            deny_samples_operation={"sample_ids": [1]}, hyper_parameter_change={"hyper_parameters": {"batch_size": 0}}
        ),
        web.command(deny_samples_operation={"sample_ids": [1]}, get_data_records="test"),
        web.command(load_checkpoint_operation={}),
        web.command(get_single_layer_info_id=-1),
    ]
    assert [(reply.success, bool(reply.message)) for reply in refused] == [(False, True)] * 16
    assert not any(event.kind == "warning" for event in run.events())  # which an unforeseen exception would leave
    for method, request, code in (
        (web.stub.GetWeights, pb.WeigthsRequest(neuron_id={"layer_id": 0, "neuron_id": 6}), "no_such_neuron"),
        (web.stub.GetSample, pb.SampleRequest(sample_id=80, origin="train"), "no_such_sample"),
    ):
        reply, call = method.with_call(request)
        assert reply.error_message and dict(call.trailing_metadata())["wlab-code"] == code
    assert (run.bits(), run.status()) == before


def test_the_web_clients_first_request(pb, serve):
    web = Web(pb, serve(CNN))
    first = web.command(get_hyper_parameters=True, get_interactive_layers=True, get_data_records="train")
    assert first.success
    assert list(web.settings().items()) == [
        ("batch_size", 16),
        ("checkpooint_frequency", 1000),
        ("eval_frequency", 0),
        ("experiment_name", "run"),
        ("learning_rate", pytest.approx(0.001)),
        ("training_left", -1),
    ]
    assert [layer.layer_id for layer in first.layer_representations] == [0, 1, 2, 3]
    assert {n.learning_rate for layer in first.layer_representations for n in layer.neurons_statistics} == {1}
    records = first.sample_statistics
    assert (records.origin, records.sample_count, sorted(records.sample_label)) == ("train", 80, list(range(80)))
    maps = (records.sample_prediction, records.sample_last_loss, records.sample_encounters, records.sample_discarded)
    assert [set(field.values()) for field in maps] == [{-1}, {-1}, {0}, {False}]


def test_the_web_client_types_one_key_at_a_time(pb, serve):
    run = serve(MLP, "model.insert(2, nn.BatchNorm1d(10))")
    web = Web(pb, run)
    web.change(is_training=True)
    web.change(batch_size=1)
    stuck = run.until("fault").step
    for fields in ({"batch_size": 12}, {"batch_size": 128}, {"learning_rate": 0}, {"learning_rate": 0.02}):
        assert web.change(**fields).success
    wait_for(lambda: run.status().step > stuck)
    web.change(is_training=False)
    web.change(full_eval_frequency=2, checkpont_frequency=3, experiment_name="mine", training_steps_to_do=6)
    assert list(web.settings().values()) == [128, 3, 2, "mine", pytest.approx(0.02), 6]
    start = run.status()
    assert start.lr == 0.02
    web.change(is_training=True)
    assert (run.until("paused").step, web.settings()["training_left"]) == (start.step + 6, 0)
    assert len(run.metrics()["eval-loss"]) >= 3
    wait_for(lambda: [c.kind for c in run.checkpoints()].count("periodic") >= 2)  # they are written in the background


def test_the_web_clients_buttons_and_queries(pb, serve):
    run = serve(CNN)
    web = Web(pb, run)
    assert web.operate("ADD_NEURONS", layer_id=0, neurons_to_add=1).success
    assert [web.operate("REMOVE_NEURONS", [(0, 6)]).success for _ in range(2)] == [True, False]  # the stale id
    assert all(web.operate("FREEZE", layer_id=0).success for _ in range(2))  # the snowflake does not toggle
    assert [layer.frozen for layer in run.layers()] == [6, 0, 0, 0]
    assert not web.operate("FREEZE").success  # a query that matched nothing

    kept = torch.tensor(run.weights(2).weights)[[0, 2, 3, 4, 5, 6, 7, 8, 10, 11]][:, 4:16]
    assert web.operate("REMOVE_NEURONS", [(2, 9), (1, 4), (2, 1), (1, 0)]).success
    assert run.weights(2).weights == kept.tolist()
    run.step(1)
    assert web.operate("REINITIALIZE", [(2, 3), (1, 1)]).success
    assert web.operate("FREEZE", [(2, 3), (1, 1)]).success
    assert [[n.id for n in run.neurons(i, where="age == 0 and frozen")] for i in (1, 2)] == [[1], [3]]

    for ids in ([5], [9, 7], [], []):  # denials add up, and each table refresh sends an empty one
        assert web.command(deny_samples_operation={"sample_ids": ids}).success
    discarded = web.command(get_data_records="train").sample_statistics.sample_discarded
    assert (len(discarded), sorted(i for i in discarded if discarded[i])) == (80, [5, 7, 9])


def test_the_web_client_restores_on_every_hover(pb, serve):
    run = serve(MLP, checkpoint_every=5)
    run.step(12)
    run.deny([1])
    run.resume()
    web = Web(pb, run)
    for _ in range(5):
        assert web.command(load_checkpoint_operation={"checkpoint_id": 3}).success
    now, saved = run.status(), run.checkpoints()
    assert (now.state, now.step, now.branch, now.denied) == ("paused", 10, 2, 1)
    for number in (2, 3, 2):
        assert web.command(load_checkpoint_operation={"checkpoint_id": number}).success
    assert run.checkpoints() == saved


def test_every_subscriber_gets_the_stream(pb, serve):
    nan_once = """
        values = iter([1.0] * 97 + [float("nan")] + [1.0] * 999)
        metrics = {"it's": lambda output, target: next(values)}
    """
    run = serve(MLP, nan_once, eval_every=100, checkpoint_every=100)
    web = Web(pb, run)
    subscribers = [web.subscribe(), web.subscribe()]
    began = time.monotonic()
    run.step(200)
    for received in subscribers:
        wait_for(lambda: sum(m.HasField("annotat_status") for m in received) == 2)  # noqa: B023
        assert all(m.HasField("metrics_status") != m.HasField("annotat_status") and m.timestamp for m in received)
        notes = [
            (m.annotat_status.name, dict(m.annotat_status.metadata), m.model_age)
            for m in received
            if m.HasField("annotat_status")
        ]
        assert notes == [("checkpoint", {"checkpoint_id": 2}, 1600), ("checkpoint", {"checkpoint_id": 3}, 3200)]
        points = {}
        for m in received:
            points.setdefault(m.metrics_status.name, []).append((m.model_age, m.metrics_status.value))
        assert set(points) - {""} == {"train-loss", "train-acc", "eval-loss", "eval-acc", "model-params"} | {
            f"{split}-it\N{RIGHT SINGLE QUOTATION MARK}s" for split in ("train", "eval")
        }
        assert [age for age, _ in points["eval-acc"]] == [1600, 3200]
        assert points["train-loss"][-1] == (3200, pytest.approx(run.status().metrics["train-loss"]))
        assert len(points["train-loss"]) <= 2 + 10 * (time.monotonic() - began)
        assert [age for age, value in points["train-it\N{RIGHT SINGLE QUOTATION MARK}s"] if math.isnan(value)] == [
            98 * 16
        ]


def test_large_replies(pb, serve):
    run = serve(
        "model = nn.Sequential(nn.Linear(2, 1024), nn.ReLU(), nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 3))",
        "train_data, eval_data = TensorDataset(torch.rand(500_000, 2), torch.arange(500_000) % 3), None",
        paused=False,
    )
    web, start = Web(pb, run), run.status().step
    records = web.command(get_data_records="train").sample_statistics
    assert (len(records.sample_last_loss), records.sample_label[499_999]) == (500_000, 1)
    assert len(web.weights(1, -1).weights) == 2**21
    page = run.samples(where="label == 2", offset=166_000)
    assert (len(page), page.matched, page[-1].id) == (666, 166_666, 499_997)
    assert run.status().step > start
