"""The gRPC server: its port, who may use it, and how errors become replies."""

import errno
import hmac
import socket
import ssl
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from wlab import frames
from wlab.engine.run import Run
from wlab.errors import NoServer, Refused, UsageError, WlabError
from wlab.protocol import (
    DEFAULT_HOST,
    DEFAULT_PORT,
    MAX_REQUEST_BYTES,
    TOKEN_HEADER,
    experiment_service_pb2,
    wlab_v1_pb2,
)
from wlab.protocol.access import bearer, is_loopback, read_pem
from wlab.protocol.pool import POOL
from wlab.server.desk import MAX_STREAMS, Context, Desk
from wlab.server.experiment import Experiment
from wlab.server.workbench import Workbench

_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second server would share the port without a word
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.max_send_message_length", -1),
    ("grpc.keepalive_time_ms", 60_000),  # frees the streams of clients that vanished
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)


@dataclass(frozen=True)
class Access:
    host: str = DEFAULT_HOST
    port: int = DEFAULT_PORT
    tls_cert: Path | None = None
    tls_key: Path | None = None
    insecure: bool = False


class Host:
    """Takes the port when it is made, so that a clash shows before any work is done, and answers from `start` on."""

    def __init__(self, access: Access, token: str | None = None) -> None:
        self._bearer, credentials = bearer(token), _credentials(access)
        host = DEFAULT_HOST if access.host.lower() == "localhost" else access.host.strip("[]")
        if not is_loopback(host):
            if not self._bearer:
                raise UsageError(
                    f"--host {host} lets other machines steer the run, so it needs a token. Set WLAB_TOKEN."
                )
            if not credentials and not access.insecure:
                raise UsageError(
                    f"--host {host} needs --tls-cert and --tls-key, or --insecure to send the token in clear."
                )
        _require_free(host, access.port)
        gate: list[grpc.ServerInterceptor] = [_Gate(self._bearer)] if self._bearer else []
        self._server = grpc.server(ThreadPoolExecutor(2 * MAX_STREAMS, "wlab-rpc"), interceptors=gate, options=_OPTIONS)
        self._desk: Desk | None = None
        name = f"[{host}]" if ":" in host else host
        try:
            address = f"{name}:{access.port}"
            port = (
                self._server.add_secure_port(address, credentials)
                if credentials
                else self._server.add_insecure_port(address)
            )
        except RuntimeError:
            raise Refused(f"Cannot listen on {address}. Give another --port.") from None
        self.address = f"{name}:{port}"
        self.protection = [word for word, on in (("TLS", credentials), ("token", self._bearer)) if on]

    def start(self, run: Run) -> None:
        self._desk = Desk(run)
        services = {
            experiment_service_pb2.DESCRIPTOR.services_by_name["ExperimentService"]: Experiment(self._desk),
            wlab_v1_pb2.DESCRIPTOR.services_by_name["Workbench"]: Workbench(self._desk),
        }
        self._server.add_generic_rpc_handlers([_handlers(service, servicer) for service, servicer in services.items()])
        names = [service.full_name for service in services]
        checker = health.HealthServicer()
        for name in names:
            checker.set(name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(checker, self._server)
        for module in (health_pb2, reflection_pb2):
            POOL.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
        reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server, POOL)
        self._server.start()

    def stop(self) -> None:
        if self._desk:
            self._desk.closing.set()
        else:
            self._server.start()  # gRPC lets go of a port only for a server that has run
        self._server.stop(grace=2).wait()


def _credentials(access: Access) -> grpc.ServerCredentials | None:
    if access.tls_cert is None and access.tls_key is None:
        return None
    if access.tls_cert is None or access.tls_key is None or access.insecure:
        raise UsageError("Give --tls-cert and --tls-key together, and not with --insecure.")
    pair = read_pem(access.tls_key, "--tls-key"), read_pem(access.tls_cert, "--tls-cert")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(access.tls_cert, access.tls_key, password="")
    except ssl.SSLError:
        raise UsageError(f"{access.tls_key} is not the unencrypted key of the certificate {access.tls_cert}.") from None
    return grpc.ssl_server_credentials([pair])


def _require_free(host: str, port: int) -> None:
    """gRPC does not say why it could not bind."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, TypeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise Refused(
                f"Port {port} is taken, perhaps by another run (`wlab status --server {DEFAULT_HOST}:{port}` tells). "
                "Give another --port."
            ) from None
        raise Refused(f"Cannot listen on {host}:{port}: {error}. Give another --host or --port.") from None


class _Gate(grpc.ServerInterceptor):
    def __init__(self, expected: str) -> None:
        self._expected = expected.encode()

    def intercept_service(self, continuation: Callable[[Any], Any], handler_call_details: Any) -> Any:
        given = dict(handler_call_details.invocation_metadata).get(TOKEN_HEADER, "")
        if hmac.compare_digest(given.encode(), self._expected):
            return continuation(handler_call_details)
        # Handled as a stream, so that the request's body is never read.
        return grpc.stream_stream_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, "The token is missing or wrong.")
        )


def _handlers(service: ServiceDescriptor, servicer: object) -> grpc.GenericRpcHandler:
    handlers: dict[str, Any] = {}
    for method in service.methods:
        function = getattr(servicer, method.name)
        request, reply = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        if method.server_streaming:
            handlers[method.name] = grpc.unary_stream_rpc_method_handler(
                function, request.FromString, reply.SerializeToString
            )
        else:
            answer = _refusing(function, method, reply)
            handlers[method.name] = grpc.unary_unary_rpc_method_handler(
                answer, request.FromString, reply.SerializeToString
            )
    return grpc.method_handlers_generic_handler(service.full_name, handlers)


def _refusing(
    function: Callable[[Any, Context], Any], method: MethodDescriptor, reply: Any
) -> Callable[[Any, Context], Any]:
    """Errors are replies: one gRPC error would end the web client's polling for good."""
    field = next(name for name in ("refusal", "error_message", "message") if name in method.output_type.fields_by_name)

    def answer(request: Any, context: Context) -> Any:
        try:
            return function(request, context)
        except NoServer as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        except WlabError as error:
            text = str(error)
        except Exception as error:
            text = f"{method.name} failed in the server with {frames.headline(error)}"
        return reply(**{field: text.encode(errors="backslashreplace").decode()})

    return answer
