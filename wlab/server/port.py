"""A gRPC server's port, and who may use it."""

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

from wlab.errors import Refused, UsageError
from wlab.protocol import (
    DEFAULT_HOST,
    DEFAULT_PORT,
    MAX_REQUEST_BYTES,
    TOKEN_HEADER,
)
from wlab.protocol.access import bearer, is_loopback, read_pem
from wlab.server import peers

_THREADS = 128  # twice as many as may hold a stream
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.max_send_message_length", -1),
    ("grpc.keepalive_time_ms", 60_000),  # frees the streams of clients that vanished
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),  # clients ping every 10 seconds during a call
)


@dataclass(frozen=True)
class Access:
    host: str = DEFAULT_HOST
    port: int = DEFAULT_PORT
    tls_cert: Path | None = None
    tls_key: Path | None = None
    insecure: bool = False
    owner_only: bool = False

    @property
    def admits_only_owner(self) -> bool:
        return peers.owner_only_is_set() or self.owner_only


class Port:
    """Binds the port on construction, so that a port in use is reported before any work is done."""

    def __init__(self, access: Access, token: str | None = None) -> None:
        self._bearer = bearer(token)
        credentials = _credentials(access)
        host = DEFAULT_HOST if access.host.lower() == "localhost" else access.host.strip("[]")
        owner_only = access.admits_only_owner
        if not is_loopback(host):
            if owner_only:
                raise UsageError(
                    f"--owner-only (or WLAB_OWNER_ONLY) admits only clients on this machine, and --host {host} is for "
                    "others. Leave out --host and forward the port with SSH, or use WLAB_TOKEN instead.",
                    code="conflicting_options",
                )
            if not self._bearer:
                raise UsageError(
                    f"--host {host} lets other machines steer the run, so it needs a token. Set WLAB_TOKEN.",
                    code="token_required",
                )
            if not credentials and not access.insecure:
                raise UsageError(
                    f"--host {host} needs --tls-cert and --tls-key, or --insecure to send the token in clear.",
                    code="insecure_connection",
                )
        _require_free(host, access.port)
        interceptors: list[grpc.ServerInterceptor] = [_TokenCheck(self._bearer)] if self._bearer else []
        if owner_only:
            peers.require_lookup(host)
            interceptors.append(peers.OwnerCheck(self.peer_of))
        self.server = grpc.server(ThreadPoolExecutor(_THREADS, "wlab-rpc"), interceptors=interceptors, options=_OPTIONS)
        name = f"[{host}]" if ":" in host else host
        address = f"{name}:{access.port}"
        try:
            if credentials:
                port = self.server.add_secure_port(address, credentials)
            else:
                port = self.server.add_insecure_port(address)
        except RuntimeError:
            raise Refused(f"Cannot listen on {address}. Give another --port.", code="cannot_listen") from None
        self.address = f"{name}:{port}"
        self._host, self._port = host, port
        guards = (("TLS", credentials), ("token", self._bearer), ("owner-only access", owner_only))
        self.protection = [word for word, on in guards if on]

    def peer_of(self, context: grpc.ServicerContext) -> peers.Peer:
        return peers.identify(context.peer(), self._host, self._port)


def _credentials(access: Access) -> grpc.ServerCredentials | None:
    if access.tls_cert is None and access.tls_key is None:
        return None
    if access.tls_cert is None or access.tls_key is None or access.insecure:
        raise UsageError("Give --tls-cert and --tls-key together, and not with --insecure.", code="conflicting_options")
    pair = read_pem(access.tls_key, "--tls-key"), read_pem(access.tls_cert, "--tls-cert")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(access.tls_cert, access.tls_key, password="")
    except ssl.SSLError:
        raise UsageError(
            f"{access.tls_key} is not the unencrypted key of the certificate {access.tls_cert}.",
            code="invalid_credentials",
        ) from None
    return grpc.ssl_server_credentials([pair])


def _require_free(host: str, port: int) -> None:
    """Check that the port can be bound, since gRPC does not say why binding failed."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, TypeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise Refused(
                f"Port {port} is taken, perhaps by another run (`wlab status --server {DEFAULT_HOST}:{port}` tells). "
                "Give another --port.",
                code="port_taken",
            ) from None
        raise Refused(
            f"Cannot listen on {host}:{port}: {error}. Give another --host or --port.", code="cannot_listen"
        ) from None


class _TokenCheck(grpc.ServerInterceptor):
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
