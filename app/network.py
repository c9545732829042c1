"""Addresses, for the server and the studio."""

import ipaddress
import os
import re
import socket


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_local_host(header: str) -> bool:
    """Checks a Host header. A web page can point its own domain at loopback, and could then read the replies."""
    return is_loopback(re.sub(r":[0-9]+$", "", header))


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host.strip("[]"), port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise OSError(f"cannot listen on {host} port {port} ({reason}); choose another --port or --host") from None
