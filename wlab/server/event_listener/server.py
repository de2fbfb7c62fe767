"""The server end of `debugger.EventListener`, for one trainer at a time. It needs no torch."""

import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from wlab.errors import NoServer, Refused
from wlab.protocol import MAX_REQUEST_BYTES
from wlab.protocol import debug_graph_pb2 as graph_pb
from wlab.protocol import debug_grpc_pb2 as pb
from wlab.protocol.debugger import DONE_HEADER, REASON_HEADER, SERVICE, STEP_HEADER, joined

_POLL_SECONDS = 0.1
_OK, _FAILED = pb.EventReply(), pb.EventReply(status=pb.EventReply.FAILED)


@dataclass
class Trainer:
    """What is known about the connected trainer, since its last SendMetadata."""

    graph: graph_pb.GraphProto | None = None
    stop: pb.Metadata | None = None  # set while it waits for a command
    command: pb.EventReply | None = None
    gone: bool = False
    reason: str = ""  # why it stopped, if not because of our command
    hits: list[pb.WatchpointHit] = field(default_factory=list)  # since the last run command
    tensors: list[NDArray[Any] | None] = field(default_factory=list)
    watchpoints: dict[int, pb.SetCMD] = field(default_factory=dict)  # those that it has been sent


class EventListenerServer:
    """The capitalised methods are the RPCs. The others are for one controlling thread, and wait for the trainer."""

    def __init__(self, server: grpc.Server) -> None:
        self.trainer = Trainer()
        self.watchpoints: dict[int, pb.SetCMD] = {}
        self._changed = threading.Condition()
        unary = grpc.unary_unary_rpc_method_handler
        stream = grpc.stream_unary_rpc_method_handler
        reply = pb.EventReply.SerializeToString
        handlers: dict[str, Any] = {
            "WaitCMD": unary(self.WaitCMD, pb.Metadata.FromString, reply),
            "SendMetadata": unary(self.SendMetadata, pb.Metadata.FromString, reply),
            "SendGraph": stream(self.SendGraph, None, reply),  # on the wire, a unary call is a stream of one
            "SendTensors": stream(self.SendTensors, graph_pb.TensorProto.FromString, reply),
            "SendWatchpointHits": stream(self.SendWatchpointHits, pb.WatchpointHit.FromString, reply),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])

    def SendMetadata(self, request: pb.Metadata, context: grpc.ServicerContext) -> pb.EventReply:
        with self._changed:
            self.trainer = Trainer()
            self._changed.notify_all()
        return _OK

    def SendGraph(self, messages: Iterator[bytes], context: grpc.ServicerContext) -> pb.EventReply:
        trainer = self.trainer
        parts: list[bytes] = []
        for message in messages:
            parts.append(message)
            if sum(map(len, parts)) > MAX_REQUEST_BYTES:
                return _FAILED
        trainer.graph = _graph_of(parts)
        return _FAILED if trainer.graph is None else _OK

    def SendTensors(self, messages: Iterator[graph_pb.TensorProto], context: grpc.ServicerContext) -> pb.EventReply:
        self.trainer.tensors = [array for _, array in joined(messages)]
        return _OK

    def SendWatchpointHits(self, hits: Iterator[pb.WatchpointHit], context: grpc.ServicerContext) -> pb.EventReply:
        self.trainer.hits += hits
        return _OK

    def WaitCMD(self, request: pb.Metadata, context: grpc.ServicerContext) -> pb.EventReply:
        with self._changed:
            trainer = self.trainer
            if trainer.graph is None:
                return _FAILED
            headers: dict[str, Any] = dict(context.invocation_metadata())
            if re.fullmatch("[0-9]{1,9}", headers.get(STEP_HEADER, "")):
                request.cur_step = int(headers[STEP_HEADER])
            trainer.gone = DONE_HEADER in headers
            trainer.reason = headers.get(REASON_HEADER, b"").decode(errors="replace") or trainer.reason
            trainer.stop = None if trainer.gone else request
            self._changed.notify_all()
            while trainer.command is None and trainer.stop is request and trainer is self.trainer:
                if not context.is_active():
                    trainer.gone, trainer.stop = True, None
                    self._changed.notify_all()
                self._changed.wait(_POLL_SECONDS)
            command, trainer.command = trainer.command, None
            self._changed.notify_all()
        return command or _FAILED

    def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._changed.wait(_POLL_SECONDS)

    def stopped(self, *, patient: bool = False) -> Trainer:
        """Wait until the trainer asks for a command. If it has disconnected, raise, or if `patient` await another."""
        with self._changed:
            self._until(lambda: self.trainer.stop is not None or (self.trainer.gone and not patient))
            # It may only have hung up in order to ask again.
            if self.trainer.gone and not self._changed.wait_for(lambda: not self.trainer.gone, 1):
                raise NoServer("The trainer has disconnected.", code="server_gone")
            self._until(lambda: self.trainer.stop is not None)
            return self.trainer

    def send(self, **command: Any) -> Trainer:
        """Returns once the trainer has taken the command."""
        with self._changed:
            trainer = self.stopped()
            trainer.command, trainer.stop = pb.EventReply(**command), None
            self._changed.notify_all()
            self._until(lambda: trainer.command is None)
        return trainer

    def run(self, **command: Any) -> Trainer:
        """Bring the trainer's watchpoints up to date, and let it run to its next stop."""
        trainer = self.stopped()
        for number in trainer.watchpoints.keys() - self.watchpoints.keys():
            self.send(set_cmd={"id": number, "delete": True})
        for number, watchpoint in self.watchpoints.items():
            if trainer.watchpoints.get(number) != watchpoint:
                self.send(set_cmd=watchpoint)
        trainer.watchpoints = dict(self.watchpoints)
        trainer.hits = []
        trainer.reason = ""
        self.send(run_cmd=command)
        return self.stopped()

    def view(self, request: graph_pb.TensorProto) -> NDArray[Any]:
        self.stopped().tensors = []
        self.send(view_cmd={"tensors": [request]})
        if not (found := self.stopped().tensors) or found[0] is None:
            raise Refused(
                f"The trainer has no value of {request.node_name} for now. Run up to it first.",
                code="tensor_unavailable",
            )
        return found[0]


def _graph_of(messages: list[bytes]) -> graph_pb.GraphProto | None:
    """Parse a graph that was sent either as a stream of chunks or as one GraphProto.

    A GraphProto with a single node and nothing else also parses as a Chunk, but that chunk holds no named node.
    """
    try:
        pieces = [graph_pb.Chunk.FromString(message).buffer for message in messages]
        if all(graph_pb.Chunk(buffer=piece).SerializeToString() == m for piece, m in zip(pieces, messages)):
            graph = graph_pb.GraphProto.FromString(b"".join(pieces))
            if len(messages) != 1 or any(node.full_name for node in graph.node):
                return graph
    except DecodeError:
        pass  # so it is not a stream of chunks
    try:
        return graph_pb.GraphProto.FromString(messages[0]) if len(messages) == 1 else None
    except DecodeError:
        return None
