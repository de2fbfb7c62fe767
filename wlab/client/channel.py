"""The connection to a server, and the wording of what can go wrong with it."""

import os
from collections.abc import Iterator
from typing import Any, TypeVar

import grpc

from wlab.client.default_server import default_server
from wlab.errors import NoServer, Refused, UsageError, WlabError
from wlab.protocol import MAX_REQUEST_BYTES, TOKEN_HEADER
from wlab.protocol.access import bearer, is_loopback, parse_address, read_pem

Answer = TypeVar("Answer")


class Unimplemented(NoServer):
    """Something answers, but it does not have this service."""

    code = "unsupported_by_server"


class Channel:
    def __init__(self, server: str | None, token: str | None, tls_ca: str | os.PathLike[str] | None) -> None:
        host, port = parse_address(server or default_server())
        self.address = f"{host}:{port}"
        header = bearer(token)
        self._metadata = ((TOKEN_HEADER, header),) if header else ()
        self._tls = tls_ca is not None
        self._reached = False
        options = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.use_local_subchannel_pool", 1),  # or a new client inherits another's wait before it retries
            ("grpc.enable_http_proxy", int(not is_loopback(host))),  # http_proxy would capture even loopback
        ]
        if tls_ca is None:
            self._channel = grpc.insecure_channel(self.address, options)
        else:
            credentials = grpc.ssl_channel_credentials(read_pem(tls_ca, "--tls-ca"))
            self._channel = grpc.secure_channel(self.address, credentials, options)

    def call(self, path: str, request: Any, answer: type[Answer], timeout: float | None = None) -> Answer:
        data = request.SerializeToString()
        if len(data) > MAX_REQUEST_BYTES:
            raise UsageError(
                f"The request is {len(data) / 2**20:,.0f} MiB, and the limit is 256. Send it in parts.",
                code="limit_exceeded",
            )
        method: Any = self._channel.unary_unary(path, None, answer.FromString)  # type: ignore[attr-defined]
        try:
            result: Answer = method(data, timeout=timeout, metadata=self._metadata)
        except grpc.RpcError as error:
            raise self._explain(error) from None
        self._reached = True
        return result

    def stream(self, path: str, request: Any, answer: type[Answer]) -> Iterator[Answer]:
        method: Any = self._channel.unary_stream(path, None, answer.FromString)  # type: ignore[attr-defined]
        call = method(request.SerializeToString(), metadata=self._metadata)
        try:
            for item in call:
                self._reached = True
                yield item
        except grpc.RpcError as error:
            raise self._explain(error) from None
        finally:
            call.cancel()

    def close(self) -> None:
        self._channel.close()

    def _explain(self, error: grpc.RpcError) -> WlabError:
        code = error.code()
        details = error.details() or ""
        address = self.address
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return Unimplemented(f"The server at {address} does not offer that. Is it a wlab server?")
        if code == grpc.StatusCode.UNAUTHENTICATED:
            problem = "rejects this token" if self._metadata else "needs a token"
            return Refused(
                f"The server at {address} {problem}. Set WLAB_TOKEN to the one that it was started with.",
                code="unauthenticated",
            )
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return NoServer(
                f"The server at {address} does not answer. It may be starting up, or suspended.",
                code="server_not_answering",
            )
        if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
            return Refused(f"The server at {address} answered {code.name}: {details}", code="limit_exceeded")
        if code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            return Refused(f"The server at {address} answered {code.name}: {details}", code="rpc_failed")
        # gRPC has one status for every failure to connect, and gives the cause only in its own text.
        if "Connection refused" in details:
            return NoServer(
                f"No server at {address}. Start one with `wlab serve model.py`, or give --server HOST:PORT.",
                code="no_server",
            )
        if "resol" in details.lower():
            return NoServer(
                f"No server at {address}: the host name is not known. Check --server or WLAB_SERVER.",
                code="unknown_host",
            )
        if self._reached or "failed to connect" not in details:
            return NoServer(f"The server at {address} went away before it answered.", code="server_gone")
        if self._tls:
            hint = "Check that it uses TLS, with a certificate for this name that --tls-ca signed."
        else:
            hint = "If it uses TLS, give --tls-ca."
        cause = details.split("last error: ")[-1][:200]
        return NoServer(
            f"Cannot connect to {address}. {hint} ({cause})",
            code="connection_failed",
        )
