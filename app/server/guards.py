"""What a request has to pass before its body is looked at."""

import hashlib
import secrets
from urllib.parse import urlsplit

from fastapi import Request
from starlette.requests import ClientDisconnect

from ..network import is_loopback
from .errors import ApiError

MAX_BODY_BYTES = 2**20


def check_key(sent: str, key: str) -> None:
    # Digests are equally long, so the time does not tell the key's length either.
    if not secrets.compare_digest(*(hashlib.sha256(text.encode()).digest() for text in (sent, key))):
        raise ApiError(401, "invalid_api_key", "the API key is missing or wrong; send 'Authorization: Bearer KEY'")


def check_local_host(header: str) -> None:
    """A web page can point its own domain at loopback, and would then be allowed to read the replies."""
    try:
        local = is_loopback(urlsplit(f"//{header}").hostname or "")
    except ValueError:
        local = False
    if not local:
        raise ApiError(403, "host_not_allowed", "without an API key, this server answers only as localhost")


async def read_body(request: Request) -> bytes:
    # Browsers let any page post the other types to any server.
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "not_json", "send the body with 'Content-Type: application/json'")
    too_large = ApiError(413, "body_too_large", f"the body is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ApiError(400, "invalid_request", "the body is cut off") from None
    return bytes(body)
