"""The simulator as an httpx transport."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self
from urllib.parse import parse_qs

import anyio
import httpx

from .._state.protocol import ConnectionLost, Request, Unreachable
from .._state.streams import Stream
from .gateway import Gateway


@contextmanager
def _simulate_network(request: httpx.Request) -> Iterator[None]:
    """Apply the request's read timeout, and convert connection errors to httpx's exceptions."""
    try:
        with anyio.fail_after(request.extensions.get("timeout", {}).get("read")):
            yield
    except TimeoutError:
        raise httpx.ReadTimeout("The simulator sent nothing in time.", request=request) from None
    except Unreachable:
        raise httpx.ConnectError("The simulator refused the connection.", request=request) from None
    except ConnectionLost:
        raise httpx.RemoteProtocolError("The simulator dropped the connection.", request=request) from None


class _StreamBody(httpx.AsyncByteStream):
    # Not an async generator, which would need closing when a reader stops early.
    def __init__(self, stream: Stream, request: httpx.Request) -> None:
        self._stream = stream
        self._request = request

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        with _simulate_network(self._request):
            chunk = await self._stream.read()
        if not chunk:
            raise StopAsyncIteration
        return chunk

    async def aclose(self) -> None:
        self._stream.close()


class Transport(httpx.AsyncBaseTransport):
    """Holds no connections, so any number of clients can share it and close it."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        query = parse_qs(request.url.query.decode())
        received = Request(request.method, request.url.path, query, dict(request.headers), await request.aread())
        with _simulate_network(request):
            response = await self._gateway.handle_request(received)
        body = (
            _StreamBody(response.body, request)
            if isinstance(response.body, Stream)
            else httpx.ByteStream(response.body)
        )
        return httpx.Response(response.status, headers=response.headers, stream=body)
