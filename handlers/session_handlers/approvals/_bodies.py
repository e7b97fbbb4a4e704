"""Reads HTTP request bodies, with limits on size and time."""

from contextlib import aclosing

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

_MAX_BODY_BYTES = 2**20
_BODY_TIMEOUT = 10.0


class BodyTimeoutError(HTTPException):
    """The request body did not arrive in full. A Starlette or FastAPI app turns this into a 408 response."""

    def __init__(self) -> None:
        super().__init__(408, f"The request body did not arrive within {_BODY_TIMEOUT:g} s.", {"Connection": "close"})


async def read_bounded_body(request: Request) -> bytes | None:
    """Return the body, or None if it exceeds `_MAX_BODY_BYTES`.

    Raises:
        BodyTimeoutError: After `_BODY_TIMEOUT` seconds, or if the client disconnects.
    """
    body = bytearray()
    try:
        with anyio.fail_after(_BODY_TIMEOUT):
            async with aclosing(request.stream()) as chunks:
                async for chunk in chunks:
                    body += chunk
                    if len(body) > _MAX_BODY_BYTES:
                        return None
    except TimeoutError, ClientDisconnect:
        raise BodyTimeoutError from None
    return bytes(body)
