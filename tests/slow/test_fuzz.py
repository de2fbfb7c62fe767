"""Random and extreme values in every field of every RPC, from several clients at once. WLAB_TEST_FUZZ=N sends more."""

import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from forks import Forked, cap_memory
from google.protobuf.message_factory import GetMessageClass
from harness import CNN, UNEXPECTED, write_model

import wlab
from wlab.protocol import experiment_service_pb2, wlab_v1_pb2

REQUESTS = int(os.environ.get("WLAB_TEST_FUZZ", 1000))
METHODS = [
    method
    for module in (experiment_service_pb2, wlab_v1_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
    for _ in range(12 if method.name in ("Edit", "ManipulateWeights") else 1)
]
FLOATS = [0.0, -0.0, -1.0, 1e-45, 1e-320, 1e29, 3e38, -3e38, 1e308, float("inf"), float("-inf"), float("nan")]
PLAUSIBLE = {
    "layer": ["0", "1", "2", "3", "8", "name:4"],
    "where": ["dead", "id < 2", "loss > 1 and label == 1", "not denied", "weight_norm > 1e999", "id == id"],
    "sort": ["id", "loss", "label", "denied", "age", "dead"],
    "statistic": ["weight_norm", "trigger_rate", "neuron_age"],
    "origin": ["train", "eval"],
    "name": ["0", "8.weight", "adam", "ftrl", "file", "(input)"],
    "node": ["0", "update"],
    "condition": ["nan", "max > 1e30", "unchanged"],
    "text": ["batch_size: 8", "adagrad {} learning_rate { constant: 0.1 }", "freeze_variables: '0'"],
    "slice": ["0", ":2, 1", "::-1", "..., 0"],
    "label": ["0", "1"],
    "match": ["0", "8.w"],
    "format": ["safetensors"],
}
TEXTS = [
    "",
    " ",
    "\0",
    "-1",
    "9" * 5000,
    "\x1b[2J",
    "[b]'\";--",
    "%s{0}",
    "../x",
    "٣²",
    "(" * 5000,
    "a{99999}",
    "1e999",
]


def value(field, chance):
    wild = chance.random() < 0.25
    if field.enum_type:  # all but STOP
        return chance.choice([v.number for v in field.enum_type.values if v.name != "STOP"])
    if field.cpp_type in (field.CPPTYPE_FLOAT, field.CPPTYPE_DOUBLE):
        return chance.choice(FLOATS) if wild else chance.random() / 10
    if field.cpp_type == field.CPPTYPE_BOOL:
        return chance.random() < 0.4
    if field.cpp_type == field.CPPTYPE_STRING:
        return chance.choice(TEXTS if wild else PLAUSIBLE.get(field.name, [str(chance.randrange(10**6))]))
    top = 2 ** (31 if field.cpp_type in (field.CPPTYPE_INT32, field.CPPTYPE_UINT32) else 63)
    extremes = [top - 1, 2**31 - 1, 2**20 + 1]
    if field.cpp_type in (field.CPPTYPE_INT32, field.CPPTYPE_INT64):
        extremes += [-1, -top]
    return chance.choice(extremes) if wild else chance.randrange(4)


def fill(message, chance):
    groups = [oneof.fields for oneof in message.DESCRIPTOR.oneofs if len(oneof.fields) > 1]
    chosen = [chance.choice(fields) for fields in groups]
    for field in message.DESCRIPTOR.fields:
        needed = field in chosen or field.name in ("layer", "layer_id", "operation", "op_type", "edit", "action")
        rare = field.name in ("layout_version", "dry_run", "heads", "incoming", "where")
        if not needed and (any(field in fields for fields in groups) or chance.random() > (0.15 if rare else 0.5)):
            continue
        held, length = getattr(message, field.name), chance.choice([0, 1, 1, 2, 9])
        if field.message_type and field.message_type.GetOptions().map_entry:
            held.update({value(field.message_type.fields[0], chance): value(field.message_type.fields[1], chance)})
        elif field.message_type:
            for part in [held.add() for _ in range(length)] if hasattr(held, "add") else [held]:
                part.SetInParent()
                fill(part, chance)
        elif hasattr(held, "extend"):
            held.extend(value(field, chance) for _ in range(length))
        else:
            setattr(message, field.name, value(field, chance))
    return message


def send(address, seed):
    chance, outcomes = random.Random(seed), Counter()
    with grpc.insecure_channel(address) as channel:
        for _ in range(REQUESTS // 4):
            method = chance.choice(METHODS)
            request = fill(GetMessageClass(method.input_type)(), chance)
            path, answer = f"/{method.containing_service.full_name}/{method.name}", GetMessageClass(method.output_type)
            call = channel.unary_stream(path, type(request).SerializeToString, answer.FromString)
            endless = method.name in ("StreamStatus", "StreamMetrics", "StreamEvents")
            try:
                for reply in (replies := call(request, timeout=0.02 if endless else 0.4)):
                    assert getattr(reply, "code", "") not in UNEXPECTED, (request, reply)
                    assert bool(getattr(reply, "code", "")) == bool(getattr(reply, "refusal", "")), (request, reply)
                    if getattr(reply, "changed", False):
                        outcomes["changed"] += 1
                assert dict(replies.trailing_metadata()).get("wlab-code") not in UNEXPECTED, request
            except grpc.RpcError as error:
                assert error.code() == grpc.StatusCode.DEADLINE_EXCEEDED, (method.name, request, error)
            outcomes[method.name] += 1
    return outcomes


@pytest.mark.timeout(120 + REQUESTS // 10)
def test_no_request_ends_the_run_or_leaves_half_an_edit(tmp_path):
    with Forked(write_model(tmp_path, CNN)) as server, ThreadPoolExecutor(4) as pool:
        run = server.connect()
        cap_memory(server.process.pid, 4 * 2**30)
        outcomes = sum(pool.map(send, [server.address] * 4, range(4)), Counter())
        assert outcomes["changed"] > REQUESTS / 40 and {method.name for method in METHODS} <= outcomes.keys()
        run.pause()
        run.unwatch()
        run.checkpoint()
        # Half an edit would not be in the journal. Extreme but valid ones may have made the weights NaN.
        replayed = wlab.replay(server.run_dir)
        assert replayed.same, replayed.message
        run.restore(1, exact=True)
        assert run.step(5).step == 5
        run.stop()
        assert server.end() == 0 and "Traceback" not in server.err
    print(outcomes["changed"], "of", REQUESTS, "requests changed the run.", replayed.message)
