"""`wlab serve --debugger`: connects to a `debugger.EventListener`, and carries out its commands on a thread.

It steers the run by the same commands as any client, so the run stays reachable whatever the listener does.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import grpc

from wlab import frames
from wlab.engine.api import Run, State, Watchpoint, commands, module_graph
from wlab.errors import NoServer, Refused, UsageError
from wlab.protocol import TOKEN_HEADER
from wlab.protocol import debug_graph_pb2 as graph_pb
from wlab.protocol import debug_grpc_pb2 as pb
from wlab.protocol.access import bearer, is_loopback, parse_address, read_pem
from wlab.protocol.debugger import CHUNK_BYTES, DONE_HEADER, REASON_HEADER, SERVICE, STEP_HEADER, chunks
from wlab.server import peers
from wlab.server.callers import log_soon
from wlab.server.event_listener.conditions import condition_of
from wlab.server.event_listener.graph import WireGraph
from wlab.server.event_listener.listener_cache import ListenerCache
from wlab.surgery.stored_tensors import dtype_name

_POLL_SECONDS = 0.05
_RETRY_SECONDS = 1.0
_ENDLESS = 2**53
# How a listener that wants the graph in chunks answers a whole one: it cannot parse it, or finds it too large.
_WANTS_CHUNKS = (
    grpc.StatusCode.UNKNOWN,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
)

_Headers = tuple[tuple[str, str | bytes], ...]


@dataclass(frozen=True)
class DebuggerOptions:
    address: str
    chunked_graph: bool = False
    tls_ca: Path | None = None
    insecure: bool = False
    owner_only: bool = False  # a listener on this machine must belong to this user


class EventListenerClient:
    _graph: WireGraph
    _layout: int
    _cache: ListenerCache
    _conditions: dict[int, pb.WatchCondition]  # as the listener sent them, by its ids
    _ahead = False  # the listener's `cur_step` is higher than the run's step
    _reason = ""  # why the run last stopped, if not because of the listener's command
    # Of the last run command: when it ended, and the run's count of pauses when it began.
    _last_run_ended = 0.0
    _last_run_pauses = 0
    _last_refusal: tuple[object, float] = (None, 0.0)  # of a run command: the run's moment, and the time

    def __init__(self, debugger_options: DebuggerOptions) -> None:
        host, port = parse_address(debugger_options.address)
        if not is_loopback(host) and debugger_options.tls_ca is None and not debugger_options.insecure:
            raise UsageError(
                f"--debugger {debugger_options.address} needs --debugger-ca, or --insecure to send tensors in clear.",
                code="insecure_connection",
            )
        self.address = f"{host}:{port}"
        self._must_own = (host, port) if debugger_options.owner_only and is_loopback(host) else None
        self._chunked = debugger_options.chunked_graph
        self._headers = ((TOKEN_HEADER, header),) if (header := bearer()) else ()
        options = [
            ("grpc.enable_http_proxy", 0 if is_loopback(host) else 1),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.keepalive_time_ms", 300_000),
        ]
        if debugger_options.tls_ca is None:
            self._channel: Any = grpc.insecure_channel(self.address, options)
        else:
            credentials = grpc.ssl_channel_credentials(read_pem(debugger_options.tls_ca, "--debugger-ca"))
            self._channel = grpc.secure_channel(self.address, credentials, options)
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._connection_loop, name="wlab-debugger", daemon=True)

    def start(self, run: Run) -> None:
        self._run = run
        self._thread.start()

    def stop(self) -> None:
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join(5)
        self._channel.close()

    def _connection_loop(self) -> None:
        last_error = ""
        with suppress(NoServer):  # the run has ended
            while True:
                try:
                    self._handshake()
                    last_error = ""
                    while True:
                        self._carry_out(self._next_command())
                except NoServer:
                    raise
                except Exception as error:  # the connection, or the user's model. Neither may end the run
                    if (text := self._describe_error(error)) != last_error:
                        last_error = text
                        self._disconnect(f"{text} wlab keeps trying to connect. `wlab resume` trains without it.")
                if self._ended.wait(_RETRY_SECONDS):
                    break
        if self._run.debugger.listening:
            with suppress(grpc.RpcError, Refused):
                self._method("WaitCMD")(self._metadata(), timeout=0.5, metadata=(*self._headers, (DONE_HEADER, "1")))

    def _describe_error(self, error: Exception) -> str:
        debugger = f"The debugger at {self.address}"
        if not isinstance(error, grpc.RpcError):
            return f"{debugger} cannot be served: {error if isinstance(error, Refused) else frames.headline(error)}"
        if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            return f"{debugger} does not answer."
        return f"{debugger} answered {error.code().name}: {(error.details() or '')[:200].rstrip('.')}."

    def _ask(self, command: commands.Command) -> Any:
        future = self._run.submit(command)
        while not wait([future], 1).done:
            if self._ended.is_set():
                raise NoServer("The run has ended.", code="run_stopped")
        return future.result()

    def _read(self, function: Callable[[State], Any]) -> Any:
        return self._ask(commands.Read(function, runs_model=False))

    def _method(self, name: str, *, streams: bool = False) -> Any:
        if self._must_own:  # for each call, since gRPC reconnects unasked
            peers.require_own_listener(*self._must_own)
        kind = self._channel.stream_unary if streams else self._channel.unary_unary
        return kind(f"/{SERVICE}/{name}", lambda message: message.SerializeToString(), pb.EventReply.FromString)

    def _send(
        self, name: str, request: Any, headers: _Headers = (), meanwhile: Callable[[], object] = lambda: None
    ) -> pb.EventReply:
        """Call a method of the listener, and wait for its reply. `meanwhile` is called again and again until then."""
        method = self._method(name, streams=isinstance(request, Iterator))
        call = method.future(request, metadata=(*self._headers, *headers))
        try:
            while True:
                if self._ended.is_set():
                    raise NoServer("The run has ended.", code="run_stopped")
                meanwhile()
                with suppress(grpc.FutureTimeoutError):
                    reply: pb.EventReply = call.result(_POLL_SECONDS)
                    return reply
        finally:
            call.cancel()

    def _next_command(self) -> pb.EventReply:
        """Wait for a command, and tell the listener of what other clients change in the meantime.

        The call stays open all the while, or a command could be lost.
        """
        headers: _Headers = ((STEP_HEADER, str(self._position()[0])),)
        if self._reason:
            headers += ((REASON_HEADER, self._reason.encode(errors="replace")[:2000]),)
            self._reason = ""
        graph = self._graph
        reply = self._send("WaitCMD", self._metadata(), headers, self._pass_on_changes)
        # A new handshake makes the listener fail the call that was waiting.
        return pb.EventReply() if graph is not self._graph and reply.status == pb.EventReply.FAILED else reply

    def _pass_on_changes(self) -> None:
        stale = self._cache.stale(self._moment()) if self._run.status.state in ("paused", "suspended", "fault") else []
        if stale:
            self._read(lambda _: None)  # an edit reaches the journal first, and the status after that
        layout = self._run.status.layout_version
        if layout != self._layout and layout > 0:  # it is negative during a trial
            self._layout = layout
            if self._current_graph().proto != self._graph.proto:
                self._handshake()
                return
        if stale:  # the listener will not ask for these again, but it replaces a tensor that it is sent
            self._send_tensors(stale)

    def _current_graph(self) -> WireGraph:
        def read(state: State) -> Any:
            shapes = {
                n: (dtype_name(p.dtype), list(p.shape)) for n, p in module_graph.parameters_of(state.network).items()
            }
            return type(state.network.model).__name__, self._run.debugger.modules.graph(), shapes

        return WireGraph(*self._ask(commands.Read(read, runs_model=True)))

    def _handshake(self) -> None:
        self._send("SendMetadata", pb.Metadata(device_name="0:0", backend="GPU"))
        if not self._run.debugger.listening:
            self._ask(commands.Control("pause"))
        self._layout = self._run.status.layout_version
        self._graph = self._current_graph()
        self._cache, self._conditions, self._ahead = ListenerCache(), {}, False
        if self._chunked or not self._takes_whole_graph():
            data = self._graph.proto.SerializeToString()
            starts = range(0, len(data), CHUNK_BYTES)
            self._send("SendGraph", (graph_pb.Chunk(buffer=data[start : start + CHUNK_BYTES]) for start in starts))
        self._set_listening(True, "run", f"The debugger at {self.address} is connected, and controls the run.")

    def _takes_whole_graph(self) -> bool:
        """Send the graph as one message, as our version of the protocol does. MindInsight fails on that."""
        try:
            return self._send("SendGraph", self._graph.proto).status != pb.EventReply.FAILED
        except grpc.RpcError as error:
            if error.code() not in _WANTS_CHUNKS:
                raise
            return False

    def _disconnect(self, why: str) -> None:
        if self._run.debugger.listening:
            self._ask(commands.Control("pause"))
        self._set_listening(False, "warning", why)

    def _set_listening(self, listening: bool, kind: str, message: str) -> None:
        """Record that the listener has connected or disconnected. In both cases its watchpoints are removed."""
        debugger = self._run.debugger

        def change(state: State) -> None:
            debugger.listening = listening
            debugger.watchpoints.all = [point for point in debugger.watchpoints.all if point.listener is None]
            self._run.history.log(kind, message)

        self._read(change)

    def _position(self) -> tuple[int, str | None]:
        """The step that is suspended or was last taken, and the node that has just run."""
        status = self._run.status
        return status.suspension[:2] if status.suspension else (status.step, None)

    def _moment(self) -> object:
        """A value that changes whenever a tensor may have, other than by being computed later in the same step."""
        status = self._run.status
        return status.step, status.suspension is None, status.fault is None, self._run.history.journal.last

    def _metadata(self) -> pb.Metadata:
        step, node = self._position()
        cur_step = self._cache.cur_step(step, self._moment())
        if cur_step > step and not self._ahead:
            self._ahead = True
            log_soon(
                self._run,
                "run",
                f"The debugger was told that this is step {cur_step:,}, since it reads tensors again only at a higher "
                "step. Its count may stay ahead of the run's.",
            )
        full_name = self._graph.full_names.get(node or "", "")
        return pb.Metadata(device_name="0:0", cur_step=min(cur_step, 2**31 - 1), backend="GPU", cur_node=full_name)

    def _carry_out(self, reply: pb.EventReply) -> None:
        if reply.status == pb.EventReply.FAILED:
            raise Refused("it answered FAILED.", code="rpc_failed")
        match reply.WhichOneof("cmd") if reply.status == pb.EventReply.OK else None:
            case "exit":
                self._read(lambda _: self._run.history.log("run", "The debugger has ended the run."))
                self._run.debugger.listening = False
                self._run.request_stop()
                raise NoServer("The run has ended.", code="run_stopped")
            case "run_cmd":
                self._advance(reply.run_cmd)
            case "set_cmd":
                self._read(lambda _: self._set_watchpoint(reply.set_cmd))
            case "view_cmd":
                self._send_tensors(list(reply.view_cmd.tensors))
            case _:
                self._ended.wait(_POLL_SECONDS)

    def _advance(self, run: pb.RunCMD) -> None:
        if run.run_level == "node":
            name = self._graph.node(run.node_name) or ""
            if run.node_name and not name:
                name = f"/{run.node_name}"  # matches no module, so the run goes on until something else stops it
            command = commands.Control("node", node=name, strict=False)
        else:
            steps = _ENDLESS if run.run_steps < 0 else max(1, run.run_steps)
            command = commands.Control("step", min(steps, self._run.status.steps_left or steps))
        ended, pauses = self._last_run_ended, self._last_run_pauses
        self._last_run_ended, self._last_run_pauses = 0.0, self._run.pauses
        try:
            # A listener that counts the steps itself leaves the run paused between them, where a pause would be lost.
            if pauses != self._run.pauses and time.monotonic() < ended + _RETRY_SECONDS:
                raise Refused("The run was paused.", code="interrupted")
            if self._run.status.steps_left == 0 and not self._run.status.suspension:
                raise Refused(
                    "The run is at its step limit. `wlab set steps-left=none` lifts it.", code="at_step_limit"
                )
            moment, when = self._last_refusal
            fault = self._run.status.fault
            if fault and fault.non_finite and moment == self._moment() and time.monotonic() < when + _RETRY_SECONDS:
                raise Refused("The same batch would fail again.", code="fault")
            self._ask(command)
        except Refused as refusal:
            fault = self._run.status.fault
            self._reason = fault.in_full if fault else str(refusal)
            self._last_refusal = self._moment(), time.monotonic()
            self._send_hits([])
            self._ended.wait(_POLL_SECONDS)
            return
        self._last_run_ended = time.monotonic()
        self._report_hits()

    def _report_hits(self) -> None:
        """Send the hits of the listener's own watchpoints. Any other hit becomes the reason for the stop."""
        suspension = self._run.status.suspension
        hits = suspension.hits if suspension else []
        points = self._run.debugger.watchpoints.all
        listener_ids = {point.id: point.listener for point in points if point.listener is not None}
        messages = [
            pb.WatchpointHit(
                tensor={"node_name": self._graph.full_names[hit.tensor], "slot": str(hit.slot), "finished": True},
                watch_condition=self._conditions.get(listener_ids[hit.watchpoint]),
                id=listener_ids[hit.watchpoint],
            )
            for hit in hits
            if hit.watchpoint in listener_ids
        ]
        self._reason = " ".join(hit.message for hit in hits if hit.watchpoint not in listener_ids)
        if hits:
            self._send_hits(messages)

    def _send_hits(self, hits: list[pb.WatchpointHit]) -> None:
        """This call ends MindInsight's "continue", even with no hit in it. Nothing else that a trainer sends does."""
        self._send("SendWatchpointHits", iter(hits))

    def _set_watchpoint(self, command: pb.SetCMD) -> None:
        points = self._run.debugger.watchpoints
        points.all = [point for point in points.all if point.listener != command.id]
        if command.delete:
            return
        if (condition := condition_of(command.watch_condition)) is None:
            self._run.history.log(
                "warning",
                f"The debugger's watchpoint {command.id} will never hit, since wlab cannot test its condition "
                f"(number {command.watch_condition.condition}).",
            )
            return
        self._conditions[command.id] = command.watch_condition
        point = Watchpoint(0, condition, "", listener=command.id)
        for target, names in zip(("activations", "weights"), self._graph.matching(command.watch_nodes)):
            if names:
                points.add(replace(point, target=target, only=tuple(names)))

    def _send_tensors(self, requests: list[graph_pb.TensorProto]) -> None:
        self._cache.answered(requests, self._moment())
        self._send("SendTensors", (chunk for one in requests for chunk in chunks(one, self._tensor(one))))

    def _tensor(self, request: graph_pb.TensorProto) -> Any:
        name = None if request.truncate else self._graph.node(request.node_name)  # `truncate` marks a parameter
        name = name or self._graph.parameter(request.node_name)
        slot, previous = request.slot or "0", request.iter == "prev"
        if name and slot.isascii() and slot.isdigit() and len(slot) < 10:
            with suppress(Refused):
                debugger = self._run.debugger
                return self._read(
                    lambda _: debugger.tensor(name, "", int(slot), previous=previous, recorded=True)
                ).array
        return None
