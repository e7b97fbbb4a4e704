"""An httpx client on aiohttp's connections that raises httpx's exceptions. Imported only for `aiohttp=True`."""

import asyncio
import contextlib
from typing import Any

import aiohttp
import httpx
from httpx_aiohttp import HttpxAiohttpClient

from ..errors import ConfigurationError
from .cookieless import CookielessClient

_TLS_BUFFER_BYTES = 32 * 1024


class AiohttpClient(CookielessClient, HttpxAiohttpClient):
    def __init__(self, **options: Any) -> None:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise ConfigurationError("aiohttp=True requires asyncio. Omit it on trio.") from None
        super().__init__(**options)

    async def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        try:
            response = await super().send(request, **options)
        except httpx.ConnectError as error:
            if isinstance(error.__cause__, aiohttp.ClientConnectorError):
                raise
            raise httpx.ReadError(str(error)) from error  # connected, so the request may have been sent
        except aiohttp.ClientError:  # its message can quote the response, and its repr the request headers
            raise httpx.RemoteProtocolError("The response is not HTTP.") from None
        except ValueError as error:
            if "detected in headers" not in str(error):  # aiohttp has no class for a line break in a header
                raise
            raise httpx.LocalProtocolError(str(error)) from None
        if request.url.path.endswith("/stream"):
            _shrink_tls_buffer(response)
        return response


def _shrink_tls_buffer(response: Any) -> None:
    """Replace asyncio's 256 KiB receive buffer, which is most of an open stream's memory and has no public setting."""
    with contextlib.suppress(AttributeError):  # no TLS, a closed connection, or another event loop such as uvloop
        protocol = response.stream._stream._aiohttp_response.connection.transport._ssl_protocol
        protocol.max_size = _TLS_BUFFER_BYTES
        protocol._ssl_buffer = bytearray(_TLS_BUFFER_BYTES)
        protocol._ssl_buffer_view = memoryview(protocol._ssl_buffer)
