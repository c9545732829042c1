"""What a request has to pass before its body is looked at."""

import hashlib
import secrets

from fastapi import Request
from starlette.requests import ClientDisconnect

from .errors import ApiError

MAX_BODY_BYTES = 2**20


def check_key(sent: str, key: str) -> None:
    # Digests are equally long, so the time does not tell the key's length either.
    if not secrets.compare_digest(*(hashlib.sha256(text.encode()).digest() for text in (sent, key))):
        raise ApiError(401, "invalid_api_key", "the API key is missing or wrong; send 'Authorization: Bearer KEY'")


async def read_body(request: Request) -> bytes:
    # Browsers let any page post the other types to any server.
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "not_json", "send the body with 'Content-Type: application/json'")
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > MAX_BODY_BYTES:
                raise ApiError(413, "body_too_large", f"the body is over the limit of {MAX_BODY_BYTES // 2**20} MiB")
    except ClientDisconnect:
        raise ApiError(400, "invalid_request", "the body is cut off") from None
    return bytes(body)
