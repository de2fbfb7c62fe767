"""The gRPC server: its services, and how errors become replies."""

from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from wlab import frames
from wlab.engine.api import Run
from wlab.errors import NoServer, Refused, WlabError
from wlab.protocol import (
    CODE_HEADER,
    experiment_service_pb2,
    wlab_v1_pb2,
)
from wlab.protocol.pool import POOL
from wlab.server import translation
from wlab.server.callers import Callers
from wlab.server.experiment_service import ExperimentService
from wlab.server.port import Port
from wlab.server.run_handle import Context, RunHandle
from wlab.server.workbench_service import WorkbenchService


class GrpcServer(Port):
    _handle: RunHandle | None = None

    def start(self, run: Run) -> None:
        callers = Callers(run, self.peer_of)
        self._handle = RunHandle(run, callers)
        services = {
            experiment_service_pb2.DESCRIPTOR.services_by_name["ExperimentService"]: ExperimentService(self._handle),
            wlab_v1_pb2.DESCRIPTOR.services_by_name["Workbench"]: WorkbenchService(self._handle),
        }
        self.server.add_generic_rpc_handlers(
            [_handlers(service, servicer, callers) for service, servicer in services.items()]
        )
        names = [service.full_name for service in services]
        checker = health.HealthServicer()
        for name in names:
            checker.set(name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(checker, self.server)
        for module in (health_pb2, reflection_pb2):
            POOL.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
        reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], self.server, POOL)
        self.server.start()

    def stop(self) -> None:
        if self._handle:
            self._handle.closing.set()
        else:
            self.server.start()  # gRPC releases the port only if the server has been started
        self.server.stop(grace=2).wait()


def _handlers(service: ServiceDescriptor, servicer: object, callers: Callers) -> grpc.GenericRpcHandler:
    handlers: dict[str, Any] = {}
    for method in service.methods:
        function = _greeting(callers, getattr(servicer, method.name))
        request, reply = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        if method.server_streaming:
            handlers[method.name] = grpc.unary_stream_rpc_method_handler(
                function, request.FromString, reply.SerializeToString
            )
        else:
            answer = _with_errors_as_replies(function, method, reply)
            handlers[method.name] = grpc.unary_unary_rpc_method_handler(
                answer, request.FromString, reply.SerializeToString
            )
    return grpc.method_handlers_generic_handler(service.full_name, handlers)


def _greeting(callers: Callers, function: Callable[[Any, Context], Any]) -> Callable[[Any, Context], Any]:
    def answer(request: Any, context: Context) -> Any:
        callers.greet(context)
        return function(request, context)

    return answer


def _with_errors_as_replies(
    function: Callable[[Any, Context], Any], method: MethodDescriptor, reply: Any
) -> Callable[[Any, Context], Any]:
    """Wrap a method so that its errors become replies. One gRPC error would end the web client's polling for good."""
    field = next(name for name in ("refusal", "error_message", "message") if name in method.output_type.fields_by_name)

    def answer(request: Any, context: Context) -> Any:
        try:
            return function(request, context)
        except NoServer as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        except WlabError as error:
            refusal = error
        except Exception as error:
            refusal = Refused(
                f"{method.name} failed in the server with {frames.headline(error)}", code="internal_error"
            )
        context.set_trailing_metadata(((CODE_HEADER, refusal.code),))
        if field == "refusal":
            return reply(**translation.refusal(refusal))
        return reply(**{field: translation.text(str(refusal))})

    return answer
