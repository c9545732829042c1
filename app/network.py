"""Where the server and the studio listen, and the one rule for who may use them."""

import hashlib
import ipaddress
import os
import re
import secrets
import socket
from argparse import ArgumentParser
from typing import TYPE_CHECKING

from ..common.errors import RequestError

if TYPE_CHECKING:
    from starlette.requests import HTTPConnection

KEY_VARIABLE = "YUE2_API_KEY"
# A proxy or a tunnel connects from loopback on behalf of anybody, and says so in one of these.
PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
LOCAL_ONLY = "without a key, this answers only as localhost, and to no proxy or other site; start it with --api-key"


def add_address_options(parser: ArgumentParser, port: int) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, default=port, help=f"0 takes a free one (default: {port})")
    parser.add_argument(
        "--api-key",
        metavar="KEY",
        help=f"that clients must have (default: ${KEY_VARIABLE}; without it, one is made if --host is not loopback)",
    )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_local_host(header: str) -> bool:
    """Checks a Host header. A web page can point its own domain at loopback, and could then read the replies."""
    return is_loopback(re.sub(r":[0-9]+$", "", header))


def read_key(flag: str | None) -> str | None:
    """The key that the user has set, if any."""
    key = os.environ.get(KEY_VARIABLE) if flag is None else flag
    # An empty key is most likely an unset shell variable, and must not open the server.
    if key is not None and not re.fullmatch(r"[!-~]+", key.strip()):
        raise RequestError(f"the API key (--api-key or {KEY_VARIABLE}) must be ASCII, without spaces, and not empty")
    return key and key.strip()


def make_key(address: str) -> str | None:
    """A new key for an address that other machines can reach. Loopback needs none."""
    return None if is_loopback(address) else secrets.token_hex(24)


def is_from_another_site(connection: "HTTPConnection") -> bool:
    """Any web page can post a form to any address, and from another port of the same host it has the cookies too."""
    origin, headers = connection.headers.get("origin"), connection.headers
    return origin is not None and origin.partition("://")[2] not in (
        headers.get("host"),
        headers.get("x-forwarded-host"),
    )


def is_allowed(connection: "HTTPConnection", key: str | None, offered: str) -> bool:
    """With a key, whoever offers it is let in. Without one, only this machine is, under its own name."""
    if key is not None:
        # Digests are equally long, so the time does not tell the key's length either.
        return secrets.compare_digest(*(hashlib.sha256(text.encode()).digest() for text in (offered, key)))
    headers, client = connection.headers, connection.client
    is_direct = client is not None and is_loopback(client.host) and not any(name in headers for name in PROXY_HEADERS)
    return is_direct and is_local_host(headers.get("host", "")) and not is_from_another_site(connection)


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host.strip("[]"), port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise OSError(f"cannot listen on {host} port {port} ({reason}); choose another --port or --host") from None


def make_url(address: str, port: int) -> str:
    """Nobody can connect to "every address", so the machine's name stands for it."""
    host = socket.gethostname() if address in ("0.0.0.0", "::") else address
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"
