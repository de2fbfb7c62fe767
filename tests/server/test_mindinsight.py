"""The trainer against a listener that is written here, and has the habits of MindInsight 1.0's server."""

import queue
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from harness import MLP, wait_for

from wlab.protocol import debug_graph_pb2 as graph_pb
from wlab.protocol import debug_grpc_pb2 as pb
from wlab.server.event_listener.client import DebuggerOptions, EventListenerClient

STEP = {"run_level": "step", "run_steps": 1}


class Listener:
    """It reads a graph only as chunks, caches tensors until `cur_step` rises, and continues until it is sent hits."""

    def __init__(self):
        self.commands, self.stops = queue.Queue(), queue.Queue()
        self.step, self.cache, self.hits, self.continuing, self.heeds_hits = 0, {}, [], False, True
        unary, stream = grpc.unary_unary_rpc_method_handler, grpc.stream_unary_rpc_method_handler
        out = pb.EventReply.SerializeToString
        handlers = {
            "WaitCMD": unary(self.wait, pb.Metadata.FromString, out),
            "SendMetadata": unary(lambda *_: pb.EventReply(), pb.Metadata.FromString, out),
            "SendGraph": stream(self.take_graph, graph_pb.Chunk.FromString, out),
            "SendTensors": stream(self.take_tensors, graph_pb.TensorProto.FromString, out),
            "SendWatchpointHits": stream(self.take_hits, pb.WatchpointHit.FromString, out),
        }
        service = grpc.method_handlers_generic_handler("debugger.EventListener", handlers)
        self.server = grpc.server(ThreadPoolExecutor(4), [service])
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def wait(self, request, context):
        if request.cur_step > self.step:
            self.step, self.cache = request.cur_step, {}
        if self.continuing:
            return pb.EventReply(run_cmd=STEP)
        self.stops.put(request)
        while context.is_active():
            try:
                return self.commands.get(timeout=0.02)
            except queue.Empty:
                continue
        return pb.EventReply()

    def take_graph(self, chunks, context):
        self.graph = graph_pb.GraphProto.FromString(b"".join(chunk.buffer for chunk in chunks))
        return pb.EventReply()

    def take_tensors(self, tensors, context):
        self.cache |= {tensor.node_name: tensor.tensor_content for tensor in tensors}
        return pb.EventReply()

    def take_hits(self, hits, context):
        self.continuing, self.hits = self.continuing and not self.heeds_hits, list(hits)
        return pb.EventReply()

    def order(self, **command):
        self.hits = []
        self.commands.put(pb.EventReply(**command))
        return self.stops.get(timeout=30)

    def weight(self):
        if "Default/1/1.weight" not in self.cache:
            self.order(view_cmd={"tensors": [{"node_name": "Default/1/1.weight", "slot": "0", "truncate": True}]})
        return self.cache["Default/1/1.weight"]

    def watch(self, number, value, node):
        condition = pb.WatchCondition.FromString(bytes([8, number, 21]) + struct.pack("<f", value))
        self.order(set_cmd={"id": 1, "watch_condition": condition, "watch_nodes": [{"node_name": node}]})
        return condition


@pytest.fixture
def connect(serve):
    listener = Listener()
    trainer = EventListenerClient(DebuggerOptions(listener.address))

    def start(*parts):
        run = serve(MLP, *parts)
        trainer.start(run.run)
        listener.stops.get(timeout=30)
        return run, listener

    yield start
    trainer.stop()
    listener.server.stop(0)


def test_the_graph_falls_back_to_chunks_and_every_comparison_is_tested(connect):
    run, listener = connect("X.fill_(-3); X[:, 0, :3] = 1")  # the maximum is 1, the minimum -3 and the mean -1
    assert len(listener.graph.node) == 6
    node = listener.graph.node[0].full_name
    for greater, measure in ((3, 1), (5, -3), (7, 4), (9, -1)):
        for number, offset, hits in ((0, -0.5, True), (0, 0.5, False), (1, 0.5, True), (1, -0.5, False)):
            condition = listener.watch(greater + number, measure + offset, node)
            listener.order(run_cmd=STEP)
            sent = [(hit.id, hit.tensor.node_name, hit.watch_condition) for hit in listener.hits]
            assert sent == ([(1, node, condition)] if hits else []), (greater + number, offset)
            if hits:
                listener.order(run_cmd=STEP)
    listener.watch(3, 0, "Default/1/1.weight")
    listener.order(run_cmd=STEP)
    assert [hit.tensor.node_name for hit in listener.hits] == ["Default/1/1.weight"]
    assert not any(event.kind == "warning" for event in run.events())
    listener.watch(2, 0, node)  # an overflow of Ascend hardware
    assert (run.watchpoints(), list(run.events())[-1].kind) == ([], "warning")


def test_a_cached_weight_is_never_stale(connect):
    run, listener = connect()

    def is_current():
        return listener.weight() == run.tensor("1.weight", data=True).array.tobytes()

    listener.order(run_cmd={"run_level": "node"})
    assert [listener.order(run_cmd=STEP).cur_step for _ in range(2)] == [1, 2]  # nothing is cached, so it is the step
    for command in ({"run_level": "node"}, STEP, STEP):  # the second finishes the step that the first began
        listener.order(run_cmd=command)
        assert is_current()
    for change in (lambda: run.zero(0, [1]), run.undo, lambda: run.step(2), lambda: run.restore(1)):
        change()
        wait_for(is_current, 10)
    for _ in range(2):
        listener.order(run_cmd=STEP)
        assert is_current()


@pytest.mark.parametrize("heeds_hits", [True, False])
def test_continue_does_not_retry_a_fault(connect, heeds_hits):
    run, listener = connect("train_data = DataLoader(train_data, 16); X[41] = float('nan')")
    listener.continuing, listener.heeds_hits = True, heeds_hits
    listener.commands.put(pb.EventReply(run_cmd=STEP))
    run.until("fault")
    if not heeds_hits:
        time.sleep(0.5)
        listener.heeds_hits = True
    assert (listener.stops.get(timeout=30).cur_step, listener.hits) == (2, [])
    assert sum(event.kind == "fault" for event in run.events()) == 1
    run.deny([41])
    run.set(steps_left=4)
    listener.continuing = True
    assert listener.order(run_cmd=STEP).cur_step == 6  # the step limit ends it too
