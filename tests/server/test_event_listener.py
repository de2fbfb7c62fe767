"""Each end of debugger.EventListener against a peer that is written here, from the protos alone."""

import json
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.descriptor_pool import DescriptorPool
from harness import ROOT, WLAB, command, wait_for, write_model

PROTO = ROOT / "proto"
ORIGINAL = ROOT.parent / "shared" / "protocols"
SERVICE = "debugger.EventListener"
# Layer 1's weight has 4.7 MiB.
MODEL = """
model = nn.Sequential(nn.Flatten(), nn.Linear(36, 34000), nn.ReLU(), nn.Linear(34000, 3))
train_data = DataLoader(train_data, 16)
X[41, 0, 0, 0] = float("nan")
"""


def compiled(folder, *includes):
    """The files' descriptors, fresh from protoc."""
    paths = [f"-I{path}" for path in includes]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", *paths, "--include_imports", f"-o{folder}/set"]
    subprocess.run([*protoc, "debug_grpc.proto"], check=True)
    return descriptor_pb2.FileDescriptorSet.FromString((folder / "set").read_bytes()).file


@pytest.fixture(scope="module")
def pb(tmp_path_factory):
    messages = message_factory.GetMessages(compiled(tmp_path_factory.mktemp("proto"), PROTO), DescriptorPool())
    return SimpleNamespace(**{name.removeprefix("debugger."): kind for name, kind in messages.items()})


@pytest.mark.skipif(not ORIGINAL.is_dir(), reason="the original debug_grpc.proto is not beside the project")
def test_our_proto_is_the_original(tmp_path):
    ours, theirs = (compiled(tmp_path, *folders)[-1] for folders in ([PROTO], [ORIGINAL, PROTO]))
    for method in theirs.service[0].method:
        method.ClearField("options")
    assert ours == theirs


class Listener:
    """With gRPC's default limit of 4 MiB a message."""

    def __init__(self, pb, chunked=False, port=0):
        self.pb, self.received, self.commands = pb, queue.Queue(), queue.Queue()
        handlers = {}
        for name, kind, streams in (
            ("WaitCMD", pb.Metadata, False),
            ("SendMetadata", pb.Metadata, False),
            ("SendTensors", pb.TensorProto, True),
            ("SendWatchpointHits", pb.WatchpointHit, True),
            ("SendGraph", pb.Chunk if chunked else pb.GraphProto, chunked),
        ):
            make = grpc.stream_unary_rpc_method_handler if streams else grpc.unary_unary_rpc_method_handler
            handlers[name] = make(self.handler(name, streams), kind.FromString, pb.EventReply.SerializeToString)
        self.server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler(SERVICE, handlers)])
        self.port = self.server.add_insecure_port(f"127.0.0.1:{port}")
        self.server.start()

    def handler(self, name, streams):
        def handle(request, context):
            self.received.put((name, list(request) if streams else request))
            while name == "WaitCMD" and context.is_active():
                try:
                    return self.commands.get(timeout=0.02)
                except queue.Empty:
                    continue
            return self.pb.EventReply()

        return handle

    def expect(self, *names):
        received = [self.received.get(timeout=60) for _ in names]
        assert tuple(name for name, _ in received) == names
        return [message for _, message in received]

    def order(self, *then, **fields):
        self.commands.put(self.pb.EventReply(**fields))
        return self.expect(*then, "WaitCMD")


@pytest.mark.parametrize("chunked", [False, True])
def test_our_trainer_carries_out_a_listeners_commands(pb, spawn, tmp_path, chunked):
    listener = Listener(pb, chunked)
    flags = ["--debugger", f"127.0.0.1:{listener.port}"]
    if chunked:
        flags.append("--debugger-chunks")
    run = spawn("serve", write_model(tmp_path, MODEL), *flags)
    metadata, graph, first = listener.expect("SendMetadata", "SendGraph", "WaitCMD")
    graph = pb.GraphProto.FromString(b"".join(chunk.buffer for chunk in graph)) if chunked else graph
    assert (metadata.cur_step, metadata.backend, first.cur_node, run.status().state) == (0, "GPU", "", "paused")
    _, linear, relu, last = graph.node
    assert (linear.full_name, [i.name for i in linear.input]) == ("Default/1/Linear-op2", ["1", "1.weight", "1.bias"])
    assert (linear.output_type.data_type, linear.output_type.tensor_type.elem_type) == (14, 11)

    listener.order(status=2)  # PENDING
    weight = run.tensor("1.weight", data=True).array
    assert listener.order(run_cmd={"run_level": "step", "run_steps": 1})[0].cur_step == 1
    asked = [{"node_name": "Default/1/1.weight", "slot": "0", "truncate": True, "iter": "prev"}, {"node_name": "none"}]
    (*chunks, unknown), _ = listener.order("SendTensors", view_cmd={"tensors": asked})
    assert [(c.finished, c.iter, list(c.dims), c.data_type) for c in chunks] == [
        (f, "prev", [34000, 36], 11) for f in (0, 1)
    ]
    assert b"".join(chunk.tensor_content for chunk in chunks) == weight.tobytes()
    assert unknown == pb.TensorProto(node_name="none", finished=True)

    assert listener.order(run_cmd={"run_level": "node"})[0].cur_node == graph.node[0].full_name
    (stop,) = listener.order(run_cmd={"run_level": "node", "node_name": relu.full_name})
    assert (stop.cur_step, stop.cur_node) == (2, relu.full_name)
    (output,), _ = listener.order("SendTensors", view_cmd={"tensors": [{"node_name": relu.full_name, "slot": "0"}]})
    assert output.tensor_content == run.tensor("2", data=True).array.tobytes()

    listener.order(set_cmd={"id": 1, "watch_nodes": [{"node_name": "*", "node_type": "scope"}]})
    listener.order(set_cmd={"id": 2, "watch_nodes": [{"node_name": last.full_name, "node_type": "leaf"}]})
    listener.order(set_cmd={"id": 1, "delete": True})
    (hit,), stop = listener.order("SendWatchpointHits", run_cmd={"run_level": "step", "run_steps": 50})
    assert (hit.id, hit.tensor, stop.cur_step) == (
        2,
        pb.TensorProto(node_name=last.full_name, slot="0", finished=True),
        3,
    )

    run.prune(0, [0])
    _, graph = listener.expect("SendMetadata", "SendGraph")
    wait_for(lambda: not run.watchpoints())
    if not chunked:
        assert graph.node[1].output_type.tensor_type.shape.dim[1].size == 33999
    listener.commands.put(pb.EventReply(exit=False))
    assert run.end() == 0
    saved = json.loads(command("checkpoints", "--json", "--run-dir", tmp_path / "wlab-runs" / "model").stdout)
    assert saved[-1]["kind"] == "exit"
    listener.server.stop(0)


def test_losing_the_listener_leaves_the_run_paused_and_reachable(pb, spawn, tmp_path):
    listener = Listener(pb)
    run = spawn("serve", write_model(tmp_path, MODEL), "--debugger", f"127.0.0.1:{listener.port}")
    listener.expect("SendMetadata", "SendGraph", "WaitCMD")
    listener.order(set_cmd={"id": 1, "watch_nodes": [{"node_name": "Default/", "node_type": "scope"}]})
    listener.order(run_cmd={"run_level": "node"})
    listener.server.stop(0).wait()
    wait_for(lambda: any(event.kind == "warning" and f":{listener.port}" in event.message for event in run.events()))
    assert (run.status().state, run.watchpoints(), run.step(1).step) == ("paused", [], 1)
    again = Listener(pb, port=listener.port)
    assert again.expect("SendMetadata", "SendGraph", "WaitCMD")[2].cur_step == 1
    again.server.stop(0)


def debug(script, folder):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen([*WLAB, "debug", "--port", "0", "--json"], text=True, cwd=folder, **pipes)
    process.stdin.write(script)
    process.stdin.close()
    return process, json.loads(process.stdout.readline())["address"]


@pytest.mark.parametrize("chunked", [False, True])
def test_our_listener_steers_a_trainer(pb, tmp_path, chunked):
    script = (
        "\ufeffgraph\r\n\nwatch inf fc1 # a scope\nwatch nan\nstep 2\ndelete 2\nnext fc2\nsave fc1.weight w.npy prev\n"
    )
    process, address = debug(script + "p fc2[0]\nprint fc1\nnonsense\ncontinue\nkill\n", tmp_path)
    channel, weight = grpc.insecure_channel(address), np.random.rand(1100, 1000).astype("<f4")

    def send(name, request, streams=False):
        method = channel.stream_unary if streams else channel.unary_unary
        call = method(f"/{SERVICE}/{name}", lambda message: message.SerializeToString(), pb.EventReply.FromString)
        return call(iter(request) if streams else request, timeout=60)

    def wait(step, node=""):
        return send("WaitCMD", pb.Metadata(cur_step=step, cur_node=node))

    nodes = [
        {
            "name": f"{i}",
            "scope": f"Default/fc{i}",
            "full_name": f"Default/fc{i}/MatMul-op{i}",
            "input": [{"name": source}],
        }
        for i, source in ((1, "fc1.weight"), (2, "1"))
    ]
    graph = pb.GraphProto(node=nodes, parameters=[{"name": "fc1.weight"}])
    data = graph.SerializeToString()
    send("SendMetadata", pb.Metadata())
    assert wait(0).status == 1  # FAILED, before any graph
    send("SendGraph", [pb.Chunk(buffer=data[:9]), pb.Chunk(buffer=data[9:])] if chunked else graph, chunked)

    scope = {"node_name": "Default/fc1/", "node_type": "scope"}
    assert wait(0).set_cmd == pb.SetCMD(id=1, watch_nodes=[scope], watch_condition={"condition": 1})
    assert wait(0).set_cmd.watch_nodes[0].node_name == "*"
    assert [wait(step).run_cmd for step in (0, 1)] == [pb.RunCMD(run_level="step", run_steps=1)] * 2
    assert wait(2).set_cmd == pb.SetCMD(id=2, delete=True)
    assert wait(2).run_cmd == pb.RunCMD(run_level="node", node_name=nodes[1]["full_name"])
    (asked,) = wait(3, nodes[1]["full_name"]).view_cmd.tensors
    assert (asked.node_name, asked.truncate, asked.iter) == ("Default/fc1/fc1.weight", True, "prev")
    data = weight.tobytes()
    pieces = [pb.TensorProto(tensor_content=data[:3_000_001])]
    pieces.append(pb.TensorProto(tensor_content=data[3_000_001:], dims=weight.shape, data_type=11, finished=True))
    send("SendTensors", pieces, True)
    for answer in ({"tensor_content": np.arange(6, dtype="<i2").tobytes(), "dims": [2, 3], "data_type": 3}, {}):
        assert wait(3).view_cmd.tensors[0].slot == "0"
        send("SendTensors", [pb.TensorProto(**answer, finished=True)], True)
    assert all(wait(step).HasField("run_cmd") for step in (3, 4, 5))
    send("SendWatchpointHits", [pb.WatchpointHit(id=1, tensor={"node_name": nodes[0]["full_name"]})], True)
    assert wait(6).WhichOneof("cmd") == "exit"

    answers = [json.loads(line) for line in process.stdout]
    assert (process.wait(30), [answer["kind"] for answer in answers].count("error")) == (1, 2)
    assert next(answer for answer in answers if answer["kind"] == "print")["values"] == [0, 1, 2]
    assert (answers[-2]["step"], answers[-2]["hits"][0]["id"]) == (6, 1)
    assert np.array_equal(np.load(tmp_path / "w.npy"), weight)


def test_both_ends_of_ours_together(spawn, tmp_path):
    process, address = debug("watch nan\ncontinue\nprint 0\nsave 1.weight w.npy\nstep\n", tmp_path)
    run = spawn("serve", write_model(tmp_path, MODEL), "--debugger", address)
    _, hit, tensor, *_ = [json.loads(line) for line in process.stdout]
    assert (process.wait(30), hit["step"], hit["hits"][0]["node"], tensor["nan"]) == (0, 3, "Default/0/Flatten-op1", 1)
    assert np.array_equal(np.load(tmp_path / "w.npy"), run.tensor("1.weight", data=True).array)
    assert run.status().fault.samples == [41]

    process, address = debug("continue\n", tmp_path)
    words = (
        "serve",
        "model.py",
        "--debugger",
        address,
        "--steps",
        2,
        "--exit",
        "--fresh",
        "--run-dir",
        "b",
        "--port",
        0,
    )
    assert command(*words, cwd=tmp_path).returncode == 0
    last = process.stdout.read()
    assert (process.wait(30), "steps-left" in last, "server_gone" in last) in ((0, True, False), (1, False, True))


def test_continue_stops_at_what_the_listener_did_not_ask_for(spawn, tmp_path):
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([*WLAB, "debug", "--port", "0", "--json"], text=True, bufsize=1, **pipes) as process:
        address = json.loads(process.stdout.readline())["address"]
        run = spawn("serve", write_model(tmp_path, MODEL.replace("34000", "8")), "--debugger", address)

        def reason(meanwhile=lambda: None):
            process.stdin.write("continue\n")
            meanwhile()
            return json.loads(process.stdout.readline())["reason"]

        assert reason() == run.status().fault.message
        assert run.status().fault.samples == [41]
        run.deny([41])
        run.watch("max > 0", "2")
        assert reason() == run.hits()[-1].message
        run.unwatch()
        run.prune(0, [0])
        wait_for(lambda: sum(event.kind == "run" and address in event.message for event in run.events()) == 2)
        assert reason(lambda: wait_for(lambda: run.status().step > 10) and run.pause())
        assert run.status().state == "paused"
        run.set(steps_left=3)
        assert ("steps-left" in reason(), run.status().steps_left) == (True, 0)


def test_an_open_port_needs_a_token_and_the_flags_need_a_debugger(tmp_path):
    result = command("debug", "--host", "0.0.0.0", "--port", 0)
    assert (result.returncode, "WLAB_TOKEN" in result.stderr) == (2, True)
    result = command("serve", write_model(tmp_path, MODEL), "--debugger-chunks", "--port", 0, "--json")
    assert (result.returncode, json.loads(result.stdout)["code"]) == (2, "conflicting_options")
