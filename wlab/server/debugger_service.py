"""The part of `wlab.v1` that is the debugger."""

from collections.abc import Iterator

from wlab import arrays
from wlab.engine.api import commands
from wlab.errors import Refused, WlabError
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.protocol.chunks import chunks_of
from wlab.server import translation
from wlab.server.run_handle import Context, RunHandle


class DebuggerService:
    _handle: RunHandle

    def GetWatchpoints(self, request: pb.WatchpointsRequest, context: Context) -> pb.Watchpoints:
        points = self._handle.run.debugger.watchpoints
        reply = pb.Watchpoints()
        for point in points.all:
            module = point.module if point.only is None else ", ".join(point.only)
            reply.watchpoints.add(
                id=point.id, condition=point.condition, target=point.target, module=module, listener=point.listener
            )
        reply.hits.extend(pb.Hit(**vars(hit)) for hit in points.hits)
        return reply

    def Watch(self, request: pb.WatchRequest, context: Context) -> pb.Reply:
        if request.HasField("condition"):
            command = commands.Watch(
                request.condition, request.target, request.module, translation.optional(request, "layer")
            )
        elif request.HasField("remove") or request.remove_all:
            command = commands.Watch(remove=None if request.remove_all else request.remove.ids)
        else:
            raise Refused("The request has neither a condition nor watchpoints to remove.", code="invalid_request")
        return translation.reply(self._handle.ask(command, context))

    def GetGraph(self, request: pb.GraphRequest, context: Context) -> pb.Graph:
        nodes = self._handle.read(lambda _: self._handle.run.debugger.modules.graph(), context, runs_model=True)
        outputs = [[{"dtype": dtype, "shape": shape} for dtype, shape in node.outputs] for node in nodes]
        return pb.Graph(nodes=[node._asdict() | {"outputs": own} for node, own in zip(nodes, outputs)])

    def GetTensor(self, request: pb.TensorRequest, context: Context) -> Iterator[pb.TensorChunk]:
        debugger = self._handle.run.debugger
        kind = "gradient" if request.gradient else ""
        for _ in self._handle.polls(context, follow=False):
            try:
                found = self._handle.read(
                    lambda _: debugger.tensor(request.name, kind, request.slot, previous=request.previous), context
                )
                array = arrays.sliced(found.array, request.slice)
            except WlabError as error:
                yield pb.TensorChunk(**translation.refusal(error))
                return
            about = {name: value for name, value in found._asdict().items() if name != "array"}
            yield pb.TensorChunk(tensor=about | arrays.summary(array))
            data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes() if request.data else b""
            for chunk in chunks_of(data):
                yield pb.TensorChunk(data=chunk)
