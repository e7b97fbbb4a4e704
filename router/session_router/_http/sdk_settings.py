"""Reads the arguments of `Client` from an official SDK client. Imported only by `Client.from_sdk`."""

import contextlib
import functools
from collections.abc import AsyncIterator, Iterator
from typing import Any

import anthropic
import httpx
import httpx2
from anthropic._base_client import BaseClient, build_headers

from .._logging import Log
from ..errors import ConfigurationError
from .sdk_auth import SdkAuth

_CREDENTIAL_OPTIONS = frozenset({"api_key", "auth", "auth_token", "base_url", "trust_env"})
# These describe the SDK and its connections, not the application.
_SDK_HEADERS = ("accept", "accept-encoding", "connection", "content-type", "user-agent")


def read_sdk_settings(sdk: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments for a `Client` that is equivalent to `sdk`, with `options` applied."""
    if not isinstance(sdk, BaseClient):
        raise ConfigurationError(f"from_sdk takes a client such as anthropic.AsyncAnthropic(), got {type(sdk)}.")
    if isinstance(sdk, anthropic.AnthropicVertex | anthropic.AsyncAnthropicVertex):
        raise ConfigurationError("Vertex AI has no sessions, and its own Messages routes. Use AnthropicGoogleCloud.")
    if sdk.middleware:
        raise ConfigurationError(
            "The SDK client has middleware, which only the SDK can run. Pass sdk_client.with_options(middleware=[])."
        )
    if conflicts := options.keys() & _CREDENTIAL_OPTIONS:
        raise ConfigurationError(f"{min(conflicts)}= does not apply to from_sdk. Configure the SDK client instead.")
    if sdk._client.event_hooks["response"]:
        Log().warning("the response hooks of the SDK client's http_client do not run for this client's requests")
    headers, omitted_headers = _read_headers(sdk)
    for name, value in (options.get("headers") or {}).items():
        is_joined = name.lower() == "anthropic-beta" and name in headers
        headers[name] = f"{headers[name]},{value}" if is_joined else value
    if options.get("workspace_id"):
        headers.pop("anthropic-workspace-id", None)
    network_settings = {} if "transport" in options else _read_network_settings(sdk)
    return {
        **network_settings,
        **options,
        "base_url": str(sdk.base_url),
        "headers": dict(headers),
        "auth": SdkAuth(sdk, omitted_headers),
        "trust_env": False,  # the SDK has applied the environment already
    }


def _read_headers(sdk: Any) -> tuple[httpx2.Headers, frozenset[str]]:
    """Return the SDK client's headers, and the names of those that the user removed."""
    all_headers, omitted_headers = build_headers(sdk._client.headers, sdk.default_headers, sdk._custom_headers)
    try:
        sdk._validate_headers(all_headers, omitted_headers)
    except TypeError:
        raise ConfigurationError("The SDK client has no credentials. Give it api_key= or credentials=.") from None
    headers = {
        name: value
        for name, value in all_headers.items()
        if name not in _SDK_HEADERS and not name.startswith("x-stainless-")
    }
    return build_headers(headers, sdk._custom_headers)[0], omitted_headers


def _read_network_settings(sdk: Any) -> dict[str, Any]:
    """Copy a standard transport's settings, because streams would exhaust its pool. Use any other as it is."""
    transport = sdk._client._transport_for_url(sdk.base_url)
    if type(transport) not in (httpx2.HTTPTransport, httpx2.AsyncHTTPTransport):
        if not isinstance(transport, httpx2.AsyncBaseTransport):
            raise ConfigurationError(
                f"The SDK client's {type(transport).__name__} is synchronous. Use an async client, or pass transport=."
            )
        return {"transport": _SdkTransport(transport)}
    pool = transport._pool
    settings = {"verify": pool._ssl_context}
    if proxy_url := getattr(pool, "_proxy_url", None):
        credentials = getattr(pool, "_proxy_auth", None)  # for SOCKS; an HTTP proxy's are among its headers
        settings["proxy"] = httpx.Proxy(
            httpx.URL(scheme=proxy_url.scheme.decode(), host=proxy_url.host.decode(), port=proxy_url.port),
            ssl_context=getattr(pool, "_proxy_ssl_context", None),
            auth=credentials and (credentials[0].decode(), credentials[1].decode()),
            headers=getattr(pool, "_proxy_headers", None),
        )
    if pool._uds or pool._local_address:
        settings |= {"uds": pool._uds, "local_address": pool._local_address}
        return {"transport": functools.partial(httpx.AsyncHTTPTransport, **settings)}
    return settings


class _SdkTransport(httpx.AsyncBaseTransport):
    """Adapts a transport of httpx2, which the SDK uses. The SDK client owns it, so it is never closed here."""

    def __init__(self, transport: httpx2.AsyncBaseTransport) -> None:
        self._transport = transport

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        sdk_request = httpx2.Request(
            request.method,
            str(request.url),
            headers=request.headers.raw,
            stream=_StreamAdapter(request.stream),
            extensions=request.extensions,
        )
        with _convert_transport_errors():
            response = await self._transport.handle_async_request(sdk_request)
        return httpx.Response(
            response.status_code, headers=response.headers.raw, stream=_StreamAdapter(response.stream)
        )


class _StreamAdapter(httpx.AsyncByteStream, httpx2.AsyncByteStream):
    """Presents a body of either library to the other."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _convert_transport_errors():
            async for chunk in self._stream:
                yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


@contextlib.contextmanager
def _convert_transport_errors() -> Iterator[None]:
    try:
        yield
    except httpx2.RequestError as error:
        raise getattr(httpx, type(error).__name__, httpx.TransportError)(str(error)) from error
