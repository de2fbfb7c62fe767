"""Who is at the other end of a call, and the check behind `--owner-only`."""

import os
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

import grpc

from wlab.errors import Refused, UsageError
from wlab.server import socket_owners
from wlab.server.socket_owners import Address, Endpoint, address_of
from wlab.text import printable

_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("", "0", "false", "no", "off"), False)


class Peer(NamedTuple):
    address: Address | None
    uid: int | None  # None if it is on another machine, or if the system cannot tell

    @property
    def is_owner(self) -> bool:
        return self.uid is not None and self.uid == os.geteuid()

    @property
    def name(self) -> str:
        if self.uid is not None:
            return user_name(self.uid)
        return "an unknown user" + (f" at {self.address}" if self.address and not self.address.is_loopback else "")


def identify(peer: str, host: str, port: int) -> Peer:
    """Look up a client of the server at this host and port. `peer` is in gRPC's form, such as `ipv6:[::1]:40000`."""
    client_host, _, client_port = unquote(peer).partition(":")[2].rpartition(":")
    try:
        client = Endpoint(address_of(client_host.strip("[]")), int(client_port))
    except ValueError:
        return Peer(None, None)
    try:
        bound = address_of(host)
    except ValueError:  # a host name
        bound = client.address
    # A client on this machine has the address that it connects to as its own.
    server = Endpoint(client.address if bound.is_unspecified else bound, port)
    return Peer(client.address, socket_owners.client_uid(client, server))


@lru_cache(maxsize=256)
def user_name(uid: int) -> str:
    import pwd

    try:
        return printable(pwd.getpwuid(uid).pw_name)
    except KeyError:
        return f"user {uid}"


def owner_only_is_set() -> bool:
    """Read WLAB_OWNER_ONLY. A misspelt value is an error, since taking it for "off" would leave the run open."""
    text = os.environ.get("WLAB_OWNER_ONLY", "")
    if (value := _SWITCH.get(text.strip().lower())) is None:
        raise UsageError(f"WLAB_OWNER_ONLY must be 1 or 0, not {text[:40]!r}.", code="invalid_value")
    return value


def require_lookup(host: str) -> None:
    if not socket_owners.can_tell(address_of(host)):
        raise Refused(
            "--owner-only (or WLAB_OWNER_ONLY) needs Linux to say which user is behind a connection, and this system "
            "does not. Leave it out, and set WLAB_TOKEN to a secret instead.",
            code="owner_only_unavailable",
        )


def require_own_listener(host: str, port: int) -> None:
    """Refuse a loopback address at which this user does not listen, or another user does."""
    hosts = ("127.0.0.1", "::1") if host.lower() == "localhost" else (host.strip("[]"),)
    uids = {uid for one in hosts if (uid := socket_owners.listener_uid(Endpoint(address_of(one), port))) is not None}
    if others := uids - {os.geteuid()}:
        raise Refused(f"it belongs to {user_name(min(others))}, and the run has --owner-only.", code="not_owner")
    if not uids:
        raise Refused("no program of yours listens there, and the run has --owner-only.", code="not_owner")


class OwnerCheck(grpc.ServerInterceptor):
    """Refuses each call, to any service, that is not known to come from the user who runs the server."""

    def __init__(self, peer_of: Callable[[grpc.ServicerContext], Peer]) -> None:
        self._peer_of = peer_of

    def intercept_service(self, continuation: Callable[[Any], Any], handler_call_details: Any) -> Any:
        if (handler := continuation(handler_call_details)) is None:
            return None
        method = handler.unary_unary or handler.unary_stream or handler.stream_unary or handler.stream_stream

        def checked(requests: Iterator[Any], context: grpc.ServicerContext) -> Any:
            if not (peer := self._peer_of(context)).is_owner:
                context.abort(
                    grpc.StatusCode.PERMISSION_DENIED,
                    f"It was started with --owner-only by {user_name(os.geteuid())}, and this call is from "
                    f"{peer.name}. Connect as that user, on its machine or through that user's SSH forward.",
                )
            if handler.request_streaming:
                return method(requests, context)
            if (request := next(requests, None)) is None:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The call has no request.")
            return method(request, context)

        # Every request is taken as a stream, so that a stranger's is never read.
        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(
                checked, handler.request_deserializer, handler.response_serializer
            )
        return grpc.stream_unary_rpc_method_handler(checked, handler.request_deserializer, handler.response_serializer)
