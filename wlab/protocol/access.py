"""Addresses, tokens and certificates, as both ends read them."""

import os

from wlab.errors import UsageError
from wlab.protocol import DEFAULT_HOST, DEFAULT_PORT


def is_loopback(host: str) -> bool:
    if host.lower() in ("localhost", "127.0.0.1"):  # the usual case, without the import
        return True
    import ipaddress

    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def bearer(token: str | None = None) -> str | None:
    """The header value for a token, by default that of WLAB_TOKEN."""
    token = (os.environ.get("WLAB_TOKEN", "") if token is None else token).strip()
    if not (token.isascii() and token.isprintable()):
        raise UsageError("The token (WLAB_TOKEN) may hold only printable ASCII characters.", code="invalid_credentials")
    return f"Bearer {token}" if token else None


def read_pem(path: str | os.PathLike[str], flag: str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(2**22)
    except OSError as error:
        raise UsageError(f"Cannot read {flag} {path}: {error.strerror}.", code="file_unreadable") from None
    if b"-----BEGIN" not in data:
        raise UsageError(f"{flag} {path} is not a PEM file: it has no '-----BEGIN' line.", code="invalid_credentials")
    return data.removeprefix(b"\xef\xbb\xbf")


def parse_address(text: str) -> tuple[str, int]:
    """`HOST:PORT`, where either may be left out."""
    address = text.strip()
    host, colon, port = address.rpartition(":")
    if not colon or address.endswith("]"):
        host, port = ("", address) if address.isdigit() else (address, str(DEFAULT_PORT))
    plain = host.startswith("[") or not any(c in host for c in "/: ")
    if not (plain and port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 65536):
        raise UsageError(
            f"{text!r} is not a server address. Write HOST:PORT, as in {DEFAULT_HOST}:{DEFAULT_PORT}.",
            code="invalid_value",
        )
    return host or DEFAULT_HOST, int(port)
