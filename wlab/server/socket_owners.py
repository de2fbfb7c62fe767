"""Asks Linux which user owns a TCP socket on this machine.

Nothing is cached, since a port can pass to another user at any moment.
"""

import os
import socket
import struct
import sys
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import NamedTuple

PROC = Path("/proc")
_ESTABLISHED, _LISTEN = 1, 10
# From linux/netlink.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, _NO_COOKIE = 4, 20, 1, 0xFFFFFFFF
_HEADER = struct.Struct("=IHHII")
_ANSWER = struct.Struct("=xB62xII")  # of inet_diag_msg: the state, the uid and the inode
_EVERY_UID = ["0", "0", "4294967295"]  # the uid_map of a process outside any user namespace

Address = IPv4Address | IPv6Address


class Endpoint(NamedTuple):
    address: Address
    port: int


class _Socket(NamedTuple):
    state: int
    uid: int
    inode: int  # 0 once its process has closed it. The uid may then read as root's


def address_of(text: str | bytes) -> Address:
    """An IPv4 address that is written as IPv6 comes back as IPv4."""
    address = ip_address(text)
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def client_uid(client: Endpoint, server: Endpoint) -> int | None:
    """The user who holds the client's end of this connection, or None if that cannot be told."""
    return _uid(client, server, _ESTABLISHED)


def listener_uid(server: Endpoint) -> int | None:
    """The user who would get a connection to this address, or None if nobody would or it cannot be told."""
    return _uid(server, Endpoint(server.address, 0), _LISTEN)


def can_tell(address: Address) -> bool:
    """Whether the lookup works on this system, judged by a connection from this process to itself."""
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    with (
        suppress(OSError),
        socket.create_server((str(address), 0), family=family) as server,
        socket.create_connection(server.getsockname()[:2], timeout=5) as client,
    ):
        ends = (Endpoint(address_of(host), port) for host, port, *_ in (client.getsockname(), server.getsockname()))
        return (uid := client_uid(*ends)) is not None and uid == os.geteuid()
    return False


def _uid(local: Endpoint, remote: Endpoint, state: int) -> int | None:
    if sys.platform != "linux" or local.address.version != remote.address.version:
        return None
    found = _from_netlink(local, remote)
    if not found and local.address.is_loopback:  # some sandboxes have only the tables, which take far longer to read
        found = _from_tables(local, remote)
    uids = {one.uid for one in found if one.state == state and one.inode}
    if len(uids) != 1 or _stands_for_many(uid := uids.pop()):
        return None
    return uid


def _from_netlink(local: Endpoint, remote: Endpoint) -> list[_Socket]:
    """The connection with exactly these ends, or else the socket that listens at `local`."""
    family = socket.AF_INET if local.address.version == 4 else socket.AF_INET6
    request = (
        struct.pack("=BB2xI", family, socket.IPPROTO_TCP, 0xFFFFFFFF)
        + struct.pack("!HH16s16s", local.port, remote.port, local.address.packed, remote.address.packed)
        + struct.pack("=III", 0, _NO_COOKIE, _NO_COOKIE)
    )
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 1, 0)
    with suppress(OSError, struct.error), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as link:
        link.settimeout(5)
        link.sendto(header + request, (0, 0))
        reply, (sender, _) = link.recvfrom(8192)
        if sender == 0 and _HEADER.unpack_from(reply)[1] == _SOCK_DIAG_BY_FAMILY:  # 0 is the kernel
            return [_Socket(*_ANSWER.unpack_from(reply, _HEADER.size))]
    return []


def _from_tables(local: Endpoint, remote: Endpoint) -> list[_Socket]:
    found = []
    port = f":{local.port:04X} "
    for table in ("tcp", "tcp6"):  # gRPC makes its IPv4 connections from IPv6 sockets
        with suppress(OSError, ValueError, IndexError):
            for row in (line.split() for line in (PROC / "net" / table).read_text().splitlines() if port in line):
                near, far = _endpoint(row[1]), _endpoint(row[2])
                listens = near.port == local.port and (near == local or near.address.is_unspecified) and not far.port
                if (near, far) == (local, remote) or (listens and not remote.port):
                    found.append(_Socket(int(row[3], 16), int(row[7]), int(row[9])))
    return found


def _endpoint(text: str) -> Endpoint:
    """The tables write an address as 32-bit words in the machine's byte order."""
    address, port = text.split(":")
    words = (int(address[i : i + 8], 16).to_bytes(4, sys.byteorder) for i in range(0, len(address), 8))
    return Endpoint(address_of(b"".join(words)), int(port, 16))


def _stands_for_many(uid: int) -> bool:
    """In a user namespace, all users from outside it are shown under one id."""
    try:
        shared = int((PROC / "sys/kernel/overflowuid").read_text())
    except (OSError, ValueError):
        shared = 65534
    try:
        return uid == shared and (PROC / "self/uid_map").read_text().split() != _EVERY_UID
    except OSError:
        return True
